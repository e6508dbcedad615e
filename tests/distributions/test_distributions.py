"""Distributions, their transforms and divergences, against PyTorch's."""

import copy
import itertools
import pickle

import numpy as np
import pytest
from jit_checks import assert_same, compilations, eager, strict, way
from numpy.testing import assert_allclose
from peers import torch

import minigrad as mg
from minigrad import distributions as D

rng = np.random.default_rng(0)
REAL, POSITIVE, LARGER = rng.normal(size=(2, 3)), rng.uniform(0.5, 3, 3), rng.uniform(2.5, 5, (2, 1))
UNIT, ROOTS = rng.uniform(0.1, 0.9, (2, 3)), np.tril(rng.normal(size=(2, 3, 3)), -1) + np.diag(POSITIVE)
SQUARES = ROOTS @ ROOTS.mT


def moved(transforms):
    """A normal distribution, after transforms that may use a parameter."""
    return lambda D, loc, x: D.TransformedDistribution(D.Normal(loc, 0.5), transforms(D, x)), REAL, POSITIVE


# By name: how to make one from either library's module and tensors, and the values of those.
CASES = {
    "Normal": (lambda D, *x: D.Normal(*x), REAL, POSITIVE),
    "LogNormal": (lambda D, *x: D.LogNormal(*x), REAL, POSITIVE),
    "Uniform": (lambda D, *x: D.Uniform(*x), REAL, 2 + POSITIVE),
    "Uniform within one": (lambda D, *x: D.Uniform(*x), UNIT / 2, 0.5 + UNIT / 2),
    "Exponential": (lambda D, x: D.Exponential(x), POSITIVE),
    "Laplace": (lambda D, *x: D.Laplace(*x), REAL[::-1], POSITIVE),
    "StudentT": (lambda D, *x: D.StudentT(*x), LARGER, REAL, POSITIVE),
    "Gamma": (lambda D, *x: D.Gamma(*x), POSITIVE, LARGER),
    "Beta": (lambda D, *x: D.Beta(*x), POSITIVE, LARGER),
    "Dirichlet": (lambda D, x: D.Dirichlet(x), POSITIVE * LARGER),
    "Bernoulli": (lambda D, x: D.Bernoulli(x), UNIT),
    "Bernoulli of logits": (lambda D, x: D.Bernoulli(logits=x), REAL),
    "Categorical": (lambda D, x: D.Categorical(x), UNIT),
    "Categorical of logits": (lambda D, x: D.Categorical(logits=x), REAL),
    "Poisson": (lambda D, x: D.Poisson(x), POSITIVE * LARGER),
    "MultivariateNormal": (lambda D, *x: D.MultivariateNormal(*x), REAL[0], SQUARES),
    "MultivariateNormal of precision": (lambda D, m, x: D.MultivariateNormal(m, precision_matrix=x), REAL, SQUARES[0]),
    "MultivariateNormal of a root": (
        lambda D, m, x: D.MultivariateNormal(m, scale_tril=D.LowerCholeskyTransform()(x)),
        *(REAL, ROOTS / 2),
    ),
    "Independent": (lambda D, *x: D.Independent(D.Normal(*x), 1), REAL, POSITIVE),
    "MixtureSameFamily": (lambda D, w, *x: D.MixtureSameFamily(D.Categorical(w), D.Normal(*x)), UNIT, REAL, POSITIVE),
    "mixture of vectors": (
        lambda D, w, *x: D.MixtureSameFamily(D.Categorical(logits=w), D.MultivariateNormal(*x)),
        *(REAL[0, :2], REAL, SQUARES),
    ),
    "affine": moved(lambda D, x: [D.ExpTransform(), D.AffineTransform(x, -x)]),
    "affine events": moved(lambda D, x: D.AffineTransform(1.0, x, event_dim=1)),
    "squashed": moved(lambda D, x: [D.AffineTransform(x / 9, 0.5), D.TanhTransform(cache_size=1)]),
    "composed": moved(lambda D, x: D.ComposeTransform([D.SoftplusTransform(), D.PowerTransform(x)])),
    "inverse": moved(lambda D, x: [D.SigmoidTransform(), D.PowerTransform(x), D.ExpTransform().inv]),
    "sticks": moved(lambda D, x: [D.IndependentTransform(D.AffineTransform(0.0, x), 1), D.StickBreakingTransform()]),
    "reshaped": moved(lambda D, x: [D.AffineTransform(x, 2.0), D.ReshapeTransform((3,), (1, 3))]),
}
every_case = pytest.mark.parametrize("name", CASES)


def made(lib, name, dtype=np.float64):
    make, *values = CASES[name]
    leaves = [lib.tensor(x.astype(dtype), requires_grad=True) for x in values]
    return make(lib.distributions, *leaves), leaves


def with_gradients(result, leaves):
    found = [result.detach().numpy()]
    if result.requires_grad:
        grad = mg.gradients if isinstance(result, mg.Tensor) else torch.autograd.grad
        options = {"zeros": True} if isinstance(result, mg.Tensor) else {"materialize_grads": True}
        finite = result[abs(result) < np.inf]
        return found + [x.numpy() for x in grad(finite.sin().sum(), leaves, retain_graph=True, **options)]
    return found + [np.zeros(x.shape) for x in leaves]


def assert_all_close(ours, theirs, what):
    for a, b in zip(ours, theirs, strict=True):
        assert_allclose(a, b, rtol=1e-6, atol=1e-8, err_msg=what, strict=True)


def test_no_distribution_is_left_out():
    classes = {name for name in D.__all__ if name[0].isupper() and not name.endswith("Transform")}
    assert classes - CASES.keys() == {"Distribution", "TransformedDistribution"}


@every_case
def test_values_and_gradients_are_pytorchs(name):
    mg.random.seed(0)
    (ours, leaves), (theirs, their_leaves) = made(mg, name), made(torch, name)
    for flag in "batch_shape", "event_shape", "has_rsample", "has_enumerate_support":
        assert getattr(ours, flag) == getattr(theirs, flag), flag
    x, expected = ours.sample((4,)), theirs.sample((4,)).numpy()
    assert (x.shape, x.dtype, x.requires_grad) == (expected.shape, expected.dtype, False)
    calls = {"log_prob": [x.numpy()], "cdf": [x.numpy()], "icdf": [UNIT], "entropy": [], "enumerate_support": []}
    matrices = "scale_tril", "covariance_matrix", "precision_matrix"
    for member in *calls, "mean", "mode", "variance", "stddev", "probs", "logits", *matrices:

        def of(lib, distribution, member=member):
            found = getattr(distribution, member)
            return found(*map(lib.tensor, calls[member])) if member in calls else found

        try:
            wanted = of(torch, theirs)
        except (NotImplementedError, AttributeError, AssertionError):
            continue
        if (name, member) == ("Gamma", "cdf") or wanted.isnan().all():  # PyTorch has no gradient there
            assert_allclose(of(mg, ours).numpy(), wanted.detach().numpy())
        else:
            assert_all_close(with_gradients(of(mg, ours), leaves), with_gradients(wanted, their_leaves), member)


def test_divergences_are_pytorchs():
    ours, theirs = ({name: made(lib, name) for name in CASES} for lib in (mg, torch))
    compared = 0
    for p, q in itertools.product(list(CASES)[:19], repeat=2):
        try:
            wanted = torch.distributions.kl_divergence(theirs[p][0], theirs[q][0])
        except NotImplementedError:
            continue
        wanted = wanted.expand(np.broadcast_shapes(ours[p][0].batch_shape, ours[q][0].batch_shape))
        found = with_gradients(D.kl_divergence(ours[p][0], ours[q][0]), ours[p][1] + ours[q][1])
        expected = with_gradients(wanted, theirs[p][1] + theirs[q][1])
        count = 1 if any(np.isnan(x).any() for x in expected) else None  # its gradient, beside an infinity
        assert_all_close(found[:count], expected[:count], f"{p}, {q}")
        compared += 1
    assert compared > 60


@pytest.mark.parametrize(
    "make",
    [
        *[getattr(D, name) for name in ("Normal", "LogNormal", "Laplace", "Gamma", "Beta")],
        lambda a, b: D.Exponential(a * b),
        lambda a, b: D.Poisson(a * b),
        lambda a, b: D.Dirichlet([a, b]),
        lambda a, b: D.Independent(D.Normal([a, b], b), 1),
    ],
)
def test_a_divergence_within_a_family_is_the_mean_log_ratio(make):
    mg.random.seed(0)
    p, q = make(1.5, 2.0), make(0.7, 3.0)
    ratios = (p.log_prob(x := p.sample(10_000)) - q.log_prob(x)).numpy()
    assert abs(D.kl_divergence(p, q).item() - ratios.mean()) < 4 * ratios.std() / 100


def results(name, *values):
    distribution = CASES[name][0](D, *values)
    x = distribution.rsample((2,)) if distribution.has_rsample else distribution.sample((2,))
    return (distribution.log_prob(x).sum() + x.astype(values[0].dtype).sin().sum()), x


def draw_with_gradients(name):
    argnums = tuple(range(len(CASES[name]) - 1))
    return mg.value_and_grad(lambda *values: results(name, *values), argnums, has_aux=True)


def every_case_but_quickly(*names):
    cases = [pytest.param(name, marks=() if name in names else pytest.mark.large) for name in CASES]
    return pytest.mark.parametrize("name", cases)


@pytest.mark.native
@every_case_but_quickly("Categorical of logits")
def test_they_compile_whole(name):
    def run(function):
        mg.random.seed(0)
        return [function(*map(mg.tensor, CASES[name][1:])) for _ in range(3)]

    jitted = strict(function := draw_with_gradients(name))
    assert_same(run(jitted), run(function), 1e-8, 1e-10)
    assert (way(jitted), compilations(jitted)) == ("whole", 1)
    assert "NumPy" not in jitted.explain()


@every_case_but_quickly("Gamma", "mixture of vectors", "squashed")
def test_vmap_gives_each_example_its_draw_and_gradient(name):
    """Each example is checked at its own sample."""
    values = [mg.tensor(np.stack([x, x])) for x in CASES[name][1:]]

    def of_example(*values):
        distribution = CASES[name][0](D, *values)
        return distribution.log_prob(x := distribution.sample((8,))).sum(), x

    (total, x), grad = mg.vmap(mg.value_and_grad(of_example, has_aux=True))(*values)
    distribution, leaves = made(mg, name)
    expected = distribution.log_prob(x[1]).sum()
    assert not mg.array_equal(x[0], x[1])
    assert_same([total[1], grad[1]], [expected.detach(), mg.gradients(expected, leaves)[0]], 1e-6, 1e-8)


@every_case_but_quickly("Bernoulli", "Independent", "mixture of vectors", "sticks")
@pytest.mark.parametrize("dtype", [np.float32, mg.bfloat16])
def test_expanded_copies_keep_their_type(name, dtype):
    if dtype != np.float32 and name in ("MultivariateNormal of precision", "mixture of vectors", "MultivariateNormal"):
        dtype = np.float16  # 8 digits leave these matrices indefinite
    mg.random.seed(0)
    distribution = made(mg, name, dtype)[0]
    larger = pickle.loads(pickle.dumps(copy.copy(distribution))).expand((2, *distribution.batch_shape))
    x = larger.sample()
    assert x.shape == (2, *distribution.batch_shape, *distribution.event_shape)
    assert x.dtype == (np.int64 if name.startswith("Categorical") else dtype)
    assert_allclose(larger.log_prob(x).astype(float).numpy(), distribution.log_prob(x).astype(float).numpy(), 0.01)
    assert larger.log_prob(x).dtype == dtype
    assert larger.sample((0,)).shape == (0, *x.shape)


@every_case_but_quickly("Categorical", "Poisson")
def test_on_a_gpu(name, gpu):
    def run(device):
        mg.random.seed(0)
        return draw_with_gradients(name)(*[mg.tensor(x, device=device) for x in CASES[name][1:]])

    assert_same(mg.tree.map(lambda x: x.to("cpu"), run(gpu)), run("cpu"))


@pytest.mark.parametrize("wrapper", [eager, strict])
def test_a_distribution_made_once_follows_its_parameters(wrapper):
    loc = mg.nn.Parameter([0.0])
    model, optimizer = D.Normal(loc, mg.ones(2)), mg.optim.SGD([loc], lr=0.25)

    @wrapper
    def step():
        optimizer.zero_grad()
        (-model.log_prob(4.0).sum()).backward()
        optimizer.step()

    assert [step() or model.mean[0].item() for _ in range(3)] == [2, 3, 3.5]
    assert wrapper is eager or way(step) == "whole"
    model.scale = mg.full(2, 0.5)
    assert step() or loc.item() == 4.5


def test_impossible_and_rare_classes():
    logits = mg.tensor([0.0, -np.inf, -200, 0], requires_grad=True)
    masked, even = D.Categorical(logits=logits), D.Categorical(mg.ones(4))
    for result, value in (masked.entropy(), np.log(2)), (D.kl_divergence(masked, even), np.log(2)):
        assert result.item() == pytest.approx(value)
        assert mg.isfinite(*mg.gradients(result, logits)).all()
    assert D.kl_divergence(even, masked) == np.inf
    assert masked.log_prob([1, 2]).tolist() == [-np.inf, pytest.approx(-200 - np.log(2))]
    assert D.Categorical([1e-20, 1]).log_prob(0).item() == pytest.approx(np.log(1e-20))
    assert D.Bernoulli(logits=[-np.inf, np.inf]).log_prob([0, 1]).tolist() == [0, 0]

    def at_the_ends(lib):
        probs = lib.tensor([0.0, 1.0, 0.0, 1.0], requires_grad=True)
        return lib.distributions.Bernoulli(probs).log_prob(lib.tensor([0.0, 0.0, 1.0, 1.0])).detach().numpy()

    assert_allclose(at_the_ends(mg), at_the_ends(torch), atol=1e-5)


@pytest.mark.parametrize("wrapper", [eager, strict])
def test_a_cache_inverts_a_saturated_tanh_until_the_sample_is_written(wrapper):
    @wrapper
    def score(loc):
        squashed = D.TransformedDistribution(D.Normal(loc, 1e-4), D.TanhTransform(cache_size=1))
        y = squashed.rsample()
        assert y.item() == 1
        before = squashed.log_prob(y)
        y *= 0
        return before, squashed.log_prob(y)

    for _ in range(2):
        before, after = score(mg.tensor(20.0))
        assert 35 < before < 50 and after < -1e9


def test_a_users_distribution_and_divergence():
    class Shifted(D.Normal):
        pass

    D.register_kl(Shifted, D.Normal)(lambda p, q: p.loc * 7)
    assert (D.kl_divergence(Shifted(1, 1), Shifted(0, 1)), D.kl_divergence(D.Normal(1, 1), Shifted(0, 1))) == (7, 0.5)


REFUSED = [
    (lambda: D.Normal(0, [1, -2]), "Normal: scale must be finite and greater than 0, not -2"),
    (lambda: D.Normal(np.nan, 1), "loc must be finite, not nan"),
    (lambda: D.Normal(mg.ones(2), mg.ones(3)), r"Normal.*\(2,\).*\(3,\)"),
    (lambda: D.Normal(0, 1).icdf(1.5), "from 0 to 1, not 1.5"),
    (lambda: D.Normal(mg.ones(2), 1).expand((3,)), "does not broadcast"),
    (lambda: D.Uniform(1, 1), "less than high"),
    (lambda: D.Uniform(0, 1).log_prob(2), "within its bounds, not 2"),
    (lambda: D.Gamma(0, 1), "concentration"),
    (lambda: D.Poisson(np.inf), "finite"),
    (lambda: D.Poisson(1).log_prob(0.5), "a whole number from 0 on, not 0.5"),
    (lambda: D.Dirichlet([1, 0]), "greater than 0, not 0"),
    (lambda: D.Dirichlet([1, 1]).log_prob([0.5, 0.6]), "add up to 1"),
    (lambda: D.Bernoulli(1.5), "probs must be from 0 to 1"),
    (lambda: D.Bernoulli(0.5, 0.0), "either probs or logits"),
    (lambda: D.Categorical([2, -1]), "from 0 on, not -1"),
    (lambda: D.Categorical([0, 0]), "no odds"),
    (lambda: D.Categorical(logits=[0, np.nan]), "no odds"),
    (lambda: D.Categorical([1, 1]).log_prob(-1), "from 0 to 1, not -1"),
    (lambda: D.MultivariateNormal([0, 0], [[1, 2], [2, 1]]), "positive definite"),
    (lambda: D.MultivariateNormal([0, 0], [[1, 0.5], [0, 1]]), "symmetric"),
    (lambda: D.MultivariateNormal([0, 0], scale_tril=[[1, 0.5], [0, 1]]), "lower triangular"),
    (lambda: D.MultivariateNormal([0, 0], mg.eye(2), validate_args=False).log_prob([0]), "event shape"),
    (lambda: D.Independent(D.Normal(0, 1), 1), "no 1 axes"),
    (lambda: D.MixtureSameFamily(D.Categorical([1, 1]), D.Normal(mg.ones(3), 1)), "same last axis"),
    (lambda: D.LogNormal(0, 1).log_prob(0), "greater than 0"),
    (lambda: D.AffineTransform(0, 0).inv(1.0), "no inverse"),
    (lambda: D.kl_divergence(D.Categorical([1]), D.Categorical([1, 1])), "classes"),
]


@pytest.mark.parametrize(("call", "message"), REFUSED)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_compiled_and_batched_code_refuses_too():
    for transform in strict, mg.vmap:
        entropy = transform(lambda scale: D.Normal(0, scale).entropy())
        for _ in range(2):
            entropy(mg.ones(2))
        with pytest.raises(ValueError, match="greater than 0, not -1"):
            entropy(mg.tensor([1.0, -1]))


def test_a_mixture_has_a_gradient_for_a_weight_of_zero():
    weights, means = mg.tensor([0.0, 1.0], "float64", requires_grad=True), np.array([0.0, 1.0])
    D.MixtureSameFamily(D.Categorical(weights), D.Normal(means, 1.0)).log_prob(0.25).backward()
    densities = np.exp(-((0.25 - means) ** 2) / 2)
    np.testing.assert_allclose(weights.grad, densities / densities[1] - 1, atol=1e-12)
