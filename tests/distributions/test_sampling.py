"""Samplers against SciPy's distribution functions, and the gradients of reparameterized draws."""

import numpy as np
import pytest
from jit_checks import assert_same, strict, way
from numpy.testing import assert_allclose
from peers import torch
from scipy import special, stats

import minigrad as mg
from minigrad import distributions as D

DRAWS = pytest.mark.parametrize("count", [4_000, pytest.param(400_000, marks=pytest.mark.large)])
LEVEL = 1e-4  # of significance


@pytest.fixture(autouse=True)
def seeded():
    mg.random.seed(0)


def wide(x):
    return mg.tensor(x, mg.float64)


CONTINUOUS = [
    ("Normal", (1e6, 1e-3), stats.norm(1e6, 1e-3)),
    ("LogNormal", (1, 20), stats.lognorm(20, scale=np.e)),
    ("Uniform", (-1e300, 1e300), stats.uniform(-1e300, 2e300)),
    ("Exponential", (1e-30,), stats.expon(scale=1e30)),
    ("Laplace", (2, 3), stats.laplace(2, 3)),
    *[("StudentT", (df, 1, 2), stats.t(df, 1, 2)) for df in (0.1, 3, 1e9, np.inf)],
    *[("Gamma", (a, 3), stats.gamma(a, scale=1 / 3)) for a in (0.02, 0.9, 1, 2.5, 1e4)],
    ("Gamma", (1e20, 1), stats.norm(1e20, 1e10)),
    *[("Beta", pair, stats.beta(*pair)) for pair in [(0.02, 5), (0.5, 0.5), (2, 1e9), (1e5, 1e5)]],
]


@DRAWS
@pytest.mark.parametrize(("name", "parameters", "reference"), CONTINUOUS, ids=lambda x: str(x).partition("<")[0])
def test_continuous_draws_have_the_right_distribution(name, parameters, reference, count):
    draws = getattr(D, name)(*map(wide, parameters)).sample(count)
    assert stats.kstest(draws.numpy(), reference.cdf).pvalue > LEVEL


def assert_counts_fit(draws, reference):
    """A discrete draw, spread over its step of the distribution function, is uniform."""
    below, above = reference.cdf(draws - 1), reference.cdf(draws)
    assert (above > below).all()
    assert stats.kstest(np.random.default_rng(0).uniform(below, above), "uniform").pvalue > LEVEL


@DRAWS
def test_poisson_draws_have_the_right_distribution(count):
    rates = [0, 1e-3, 1, 9.9, 10, 15, 300, 1e6, 1e15]
    for rate, draws in zip(rates, D.Poisson(wide(rates)).sample(count).numpy().T):
        assert_counts_fit(draws, stats.poisson(rate) if rate < 1e9 else stats.norm(rate, rate**0.5))


@DRAWS
@pytest.mark.parametrize("probs", [[1], [0, 1], [0.2, 0, 0.3, 0.5, 0], np.arange(1000) / 499500], ids=len)
def test_choices_have_the_right_distribution(probs, count):
    draws = D.Categorical(wide(probs) * 3).sample(count).numpy()
    assert_counts_fit(draws, stats.rv_discrete(values=(range(len(probs)), probs)))
    mg.random.seed(0)
    assert D.Categorical(wide([probs] * 50) * 3).sample().tolist() == draws[:50].tolist()
    assert_counts_fit(D.Bernoulli(probs[0]).sample(count).numpy(), stats.bernoulli(probs[0]))


@DRAWS
def test_vectors_and_mixtures_have_the_right_distribution(count):
    covariance, direction = np.array([[2, -1.2], [-1.2, 1]]), np.array([1, 2])
    draws = D.MultivariateNormal(wide([1, 3]), covariance).sample(count).numpy() @ direction
    assert stats.kstest(draws, stats.norm(7, (direction @ covariance @ direction) ** 0.5).cdf).pvalue > LEVEL
    assert stats.kstest(D.Dirichlet([0.1, 2, 5]).sample(count)[:, 0].numpy(), stats.beta(0.1, 7).cdf).pvalue > LEVEL
    mixture = D.MixtureSameFamily(D.Categorical([1, 3]), D.Normal([[-5, 5], [-5, 5]], 1))
    first, second = mixture.sample(count).numpy().T
    assert stats.kstest(first, lambda x: (special.ndtr(x + 5) + 3 * special.ndtr(x - 5)) / 4).pvalue > LEVEL
    assert stats.pearsonr(first, second).pvalue > LEVEL


@pytest.mark.parametrize("tiny", [1e-3, 1e-30])
def test_tiny_concentrations_stay_inside_the_support_and_keep_their_odds(tiny):
    a = mg.tensor([tiny, 3 * tiny], requires_grad=True)
    for distribution in D.Gamma(a, 1), D.Beta(*a), D.Dirichlet(a):
        x = distribution.rsample(2000)
        assert mg.isfinite(distribution.log_prob(x)).all()
        assert mg.isfinite(*mg.gradients(x.sum(), a, retain_graph=True)).all()
    assert x[:, 0].mean().item() == pytest.approx(0.25, abs=0.04)


def test_a_gamma_draw_has_the_derivatives_of_its_quantile():
    a = wide(np.repeat([0.01, 0.3, 1, 7, 500], 8)).requires_grad_()
    x = D.Gamma(a, 1).rsample()
    [first] = mg.gradients(x.log().sum(), a, create_graph=True)
    [second] = mg.gradients(first.sum(), a)
    shape, level = a.numpy(), special.gammainc(a.numpy(), x.numpy())
    left, middle, right = (np.log(special.gammaincinv(shape * (1 + k * 1e-3), level)) for k in (-1, 0, 1))
    assert_allclose(first.numpy(), (right - left) / (2e-3 * shape), rtol=1e-4)
    assert_allclose(second.numpy(), (right - 2 * middle + left) / (1e-3 * shape) ** 2, rtol=1e-3)
    theirs = torch.ops.aten._standard_gamma_grad(torch.tensor(shape), torch.tensor(x.numpy()))
    assert_allclose((first * x).numpy(), theirs, rtol=2e-3)
    mg.random.seed(0)
    assert_allclose(mg.jvp(lambda a: D.Gamma(a, 1).rsample().log(), (a,), (mg.ones_like(a),))[1].numpy(), first.numpy())


@pytest.mark.parametrize(
    "name", ["Normal", "LogNormal", "Laplace", "Uniform", "Gamma", "Beta", "StudentT", "Dirichlet"]
)
def test_reparameterized_gradients_are_unbiased(name):
    def make(a, b):
        if name == "Dirichlet":
            return D.Dirichlet(mg.stack([a, b, a], -1))
        return D.StudentT(a + 9, b, b) if name == "StudentT" else getattr(D, name)(a / 2, b)

    leaves = [mg.full(4000, value, mg.float64, requires_grad=True) for value in (0.8, 0.6)]
    estimates = mg.gradients(make(*leaves).rsample().square().sum(), leaves)
    exact = mg.gradients((make(*leaves).variance + make(*leaves).mean.square()).sum(), leaves)
    for estimate, wanted in zip(estimates, exact):
        assert abs(estimate.mean() - wanted[0]) < 4 * estimate.std() / 4000**0.5


@pytest.mark.large
@pytest.mark.native
@pytest.mark.parametrize("make", [lambda x: D.Gamma(x, 1), D.Poisson, D.Dirichlet, D.StudentT])
def test_rejection_runs_natively_also_under_vmap(make):
    x, draw = wide([[0.5, 30], [4, 12], [100, 1]]), mg.vmap(lambda x: make(x).sample(50))
    expected, jitted = [draw(x) for _ in range(3)], strict(draw)
    mg.random.seed(0)
    assert_same([jitted(x) for _ in range(3)], expected, 1e-9, 0)
    assert way(jitted) == "whole" and "NumPy" not in jitted.explain()


def test_without_validation_a_bad_parameter_gives_nan_and_no_endless_loop():
    for distribution in D.Gamma([-0.5, np.nan], 1, False), D.Poisson([-1, np.nan], False):
        assert mg.isnan(distribution.sample()).all()


@pytest.mark.large
def test_the_gradient_of_a_loop_that_draws_compiles_whole():
    def total(a):
        return mg.scan(lambda x, _: (x + D.Gamma(a, 1.0).rsample() * D.Poisson(a).sample(), None), 0.0, length=40)[0]

    expected, jitted = mg.grad(total)(mg.tensor(2.0)), strict(mg.grad(total))
    mg.random.seed(0)
    assert_same(jitted(mg.tensor(2.0)), expected)
    assert way(jitted) == "whole"
