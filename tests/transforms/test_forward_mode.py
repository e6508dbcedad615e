"""Forward mode: its memory, its place among the other transforms, and custom rules. The table of ops has each op."""

import tracemalloc
from itertools import product

import numpy as np
import pytest
from jit_checks import assert_same, eager, strict, way
from scipy import special

import minigrad as mg
from minigrad import nn

X = mg.tensor([0.3, -0.7, 1.1], mg.float64)


def peak(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("step", [mg.sin, mg.grad(lambda y: -mg.cos(y).sum())], ids=["plain", "a gradient"])
def test_it_keeps_no_tape(step):
    def f(x):
        for _ in range(100):
            x = step(x)
        return x

    x = mg.ones(10_000, mg.float64)
    (_, tangent), memory = peak(lambda: mg.jvp(f, (x,), (x,)))
    assert memory < 30 * x.size * 8 and not tangent.requires_grad
    assert tangent[0].item() == pytest.approx(mg.grad(f)(X[0] * 0 + 1).item())


@pytest.mark.parametrize("mode", ["auto", "forward"])
def test_a_tall_jacobian_takes_memory_for_its_own_size(mode):
    t = mg.linspace(0, 1, 20_000, dtype=mg.float64)
    found, memory = peak(lambda: mg.jacobian(lambda p: p[0] * mg.exp(-p[1] * t), mode=mode)(X[:2]))
    assert memory < 30 * found.size * 8
    assert_same(found, mg.stack([mg.exp(0.7 * t), -0.3 * t * mg.exp(0.7 * t)], 1), 1e-12, 1e-12)


@pytest.mark.parametrize("jit", [eager, strict])
def test_the_modes_agree_on_pytrees_draws_and_writes(jit):
    def f(tree, n, z):
        calls[...] += 1
        y = mg.outer(tree["a"], mg.random.normal(size=6, dtype=mg.float64)) * tree["b"] * abs(z) ** n
        return {"y": y, "sign": y > 0, "none": None}, n

    results = []
    for mode in "reverse", "auto", "forward":
        mg.random.seed(0)
        calls = mg.zeros(())
        arguments = {"a": X, "b": mg.tensor(2.0, mg.float64)}, 2, mg.tensor(1 + 2j, mg.complex128)
        results.append((jit(mg.jacobian(f, (0, 1, 2), True, mode=mode))(*arguments), calls))
    assert_same(results[1:], results[:1] * 2, 1e-12, 1e-12)
    assert calls == 1
    with pytest.raises(ValueError, match="'forward' or 'reverse', not 'fast'"):
        mg.jacobian(f, mode="fast")


def looped(x):
    def times_a_root(y, k):
        return y * mg.cond(k > 0, mg.sqrt, lambda e: e / mg.sqrt(e), mg.exp(x)), None

    y, _ = mg.scan(times_a_root, mg.ones_like(x), mg.arange(2))
    return mg.while_loop(lambda s: s[1] < 1, lambda s: (s[0] * mg.exp(x), s[1] + 1), (y, 0), max_steps=1)[0]


TRANSFORMS = {  # each with the number of derivatives that it takes
    "jvp": (lambda f: lambda x: mg.jvp(f, (x,), (mg.ones_like(x),))[1], 1),
    "grad": (mg.grad, 1),
    "forward": (lambda f: mg.jacobian(f, mode="forward"), 1),
    "vmap": (lambda f: lambda x: mg.vmap(f)(mg.stack([x, x + 1]))[0], 0),
    "jit": (mg.jit, 0),
}
NESTS = [nest for nest in product(TRANSFORMS, repeat=3) if {"jvp", "forward"} & set(nest)]


@pytest.mark.parametrize(
    ("nest", "f"),
    [
        pytest.param(nest, f, marks=pytest.mark.large if at % stride else (), id="-".join([*nest, f.__name__]))
        for at, nest in enumerate(NESTS)
        for f, stride in ((lambda x: mg.exp(x) ** 2, 1), (looped, 7))
    ],
)
def test_any_order_of_transforms(nest, f):
    order = 0
    for name in nest:
        f, order = TRANSFORMS[name][0](f), order + TRANSFORMS[name][1]
    assert f(X[0]).item() == pytest.approx(2**order * np.exp(0.6), 1e-12)


LAYERS = {
    "elman": lambda: nn.RNN(4, 3, bidirectional=True),
    "gru": lambda: nn.GRU(4, 3, bidirectional=True),
    "lstm": lambda: nn.LSTM(4, 3, 2),
    "projected lstm": lambda: nn.LSTM(4, 3, bidirectional=True, proj_size=2),
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 5, 0.0, "gelu"),
    "pooling": lambda: nn.Sequential(nn.Conv1d(2, 2, 1), nn.MaxPool1d(3, 2, 1), nn.SiLU(), nn.Softmax(-1)),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("order", ["value", "gradient", "slope"])
def test_fused_layers_against_differences(name, order):
    """The tangent of a gradient needs those of the results that only `backward` reads."""
    mg.random.seed(0)
    model, x = LAYERS[name]().astype(mg.float64), mg.random.normal(size=(3, 2, 4), dtype=mg.float64)
    params = {key: value.detach() for key, value in model.named_parameters()}
    along = {key: mg.random.normal(size=value.shape, dtype=mg.float64) for key, value in params.items()}

    def value(params):
        return sum(mg.sin(y).sum() for y in mg.tree.leaves(mg.functional_call(model, params, (x,))))

    f = {
        "value": value,
        "gradient": lambda params: sum(mg.sin(g).sum() for g in mg.grad(value)(params).values()),
        "slope": lambda params: mg.jvp(value, (params,), (along,))[1],
    }[order]
    up, down = (f({key: p + step * along[key] for key, p in params.items()}).item() for step in (1e-6, -1e-6))
    slopes = mg.grad(f)(params)
    for slope in mg.jvp(f, (params,), (along,))[1], sum((slopes[key] * along[key]).sum() for key in params):
        assert slope.item() == pytest.approx((up - down) / 2e-6, rel=1e-6)


@pytest.mark.parametrize("name", ["gru", "projected lstm", "pooling"])
def test_the_tangents_of_fused_layers_map_and_compile(name):
    model, x = LAYERS[name](), mg.random.normal(size=(3, 2, 4))

    def f(x):
        return mg.tree.leaves(model(x))[0]

    step, expected = mg.jit(lambda x: mg.jvp(f, (x,), (x,))[1]), (mg.jacobian(f, mode="reverse")(x) * x).sum((3, 4, 5))
    for found in (mg.jacobian(f, mode="forward")(x) * x).sum((3, 4, 5)), *[step(x) for _ in range(3)]:
        np.testing.assert_allclose(found.numpy(), expected.numpy(), atol=1e-5)


def test_levels_do_not_confuse_their_tangents():
    d = TRANSFORMS["jvp"][0]
    assert d(lambda x: x * d(lambda y: x + y)(mg.tensor(1.0)))(mg.tensor(1.0)) == 1
    assert d(lambda x: x * mg.grad(lambda y: x * y)(1.0))(mg.tensor(3.0)) == 6
    each = mg.vmap(lambda w: d(lambda x: mg.grad(lambda y: w * x * y * y)(1.0))(mg.tensor(1.0)))
    assert each(mg.tensor([1.0, 2.0])).tolist() == [2, 4]
    assert mg.grad(lambda v: mg.jvp(mg.grad(lambda x: x**3), (2.0,), (v,))[1])(1.0) == 12


def test_a_pullback_from_outside_takes_a_tangent():
    def f(x):
        pullback = mg.vjp(mg.sin, x)[1]
        return mg.jvp(pullback, (x,), (x,))[1][0]

    assert_same(mg.vmap(f)(X).detach(), mg.cos(X) * X)


def test_what_stops_a_gradient_stops_a_tangent():
    def f(x):
        with mg.no_grad():
            frozen = x * x
        rounded, leaf = x * 2, x.detach().requires_grad_()
        with mg.no_grad():
            rounded[...] = mg.round(rounded)
        (cut,) = mg.gradients((leaf**2 * x).sum(), leaf)
        (kept,) = mg.gradients((leaf**2 * x).sum(), leaf, create_graph=True)
        return frozen * x + x.detach() * x + rounded**2 + cut + kept * (x[0].item() if x[0] > 0 else 0)

    assert_same(mg.jacobian(f, mode="forward")(X).detach(), mg.jacobian(f, mode="reverse")(X).detach())
    for lose in float, np.asarray, lambda x: mg.gradients(x * x, x):
        with pytest.raises(TypeError, match=r"drop its gradient|requires_grad_\(\)"):
            mg.jvp(lose, (X[0],), (X[0],))


@pytest.mark.parametrize("jit", [eager, strict])
def test_a_model_keeps_plain_state_and_its_parameters_get_gradients(jit):
    mg.random.seed(0)
    model, x = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.GELU()), mg.random.normal(size=(5, 3))
    last, kept = mg.zeros((5, 4)), []

    def f(x):
        last[...] = (y := model(x)).detach() + 0 * x[:, :1]
        kept.append(y)
        return y

    (found,) = mg.gradients((jit(lambda x: mg.jvp(f, (x,), (x * x,))[1])(x) ** 2).sum(), model[0].weight)
    (expected,) = mg.gradients((mg.tensordot(mg.jacobian(model, mode="reverse")(x), x * x) ** 2).sum(), model[0].weight)
    assert_same([found, (last + 0).numpy(), (kept[0] + 0).numpy()], [expected, *[model(x).numpy()] * 2], 1e-3, 1e-3)
    with mg.no_grad():
        assert not any(y.requires_grad for y in mg.jvp(model, (x,), (x,)))


def test_repeated_eigenvalues():
    a, t = mg.eye(2, dtype=mg.float64), mg.tensor([[1, 2], [2, 3]], mg.float64)
    assert mg.jvp(lambda a: mg.linalg.eigh(a).eigenvalues.sum(), (a,), (t,))[1] == 4
    assert_same(mg.jvp(lambda a: mg.linalg.matrix_function(a, mg.exp), (a,), (t,))[1], np.e * t)
    with pytest.raises(ValueError, match="repeat"):
        mg.jvp(lambda a: mg.linalg.eigh(a).eigenvectors, (a,), (t,))


class Bessel(mg.Op):
    def forward(self, x, scale):
        return scale * special.j0(x)

    def backward(self, grad, out, x, scale):
        return -grad * scale * special.j1(x), grad * special.j0(x)


class WithRule(Bessel):
    sign: int = -1

    def jvp(self, tangents, out, x, scale):
        return self.sign * tangents[0] * scale * special.j1(x) + tangents[1] * special.j0(x)


class OnlyForward(mg.Op):
    def forward(self, x):
        return np.sin(x)

    def jvp(self, tangents, out, x):
        return tangents[0] * np.cos(x)


@pytest.mark.parametrize("op", [Bessel(), WithRule()], ids=["no rule", "a rule"])
@pytest.mark.parametrize("jit", [eager, strict])
def test_an_op_in_scipy(op, jit):
    for mode in "forward", "auto":
        found = jit(mg.jacobian(lambda s: op(X, s) + op(X * s, 1.0), mode=mode))(X[2])
        assert_same(found, mg.tensor(special.j0(X.numpy()) - X.numpy() * special.j1(1.1 * X.numpy())), 1e-12, 1e-12)


def test_a_rule_is_used_under_every_transform():
    op, d = OnlyForward(), TRANSFORMS["jvp"][0]
    in_a_loop = strict(d(lambda x: mg.scan(lambda y, _: (op(y), None), x, length=1)[0]))
    assert_same([d(op)(X), mg.vmap(d(op))(X), d(mg.vmap(op))(X), in_a_loop(X)], [mg.cos(X)] * 4)
    assert_same(d(d(op))(X), -mg.sin(X))
    assert way(in_a_loop) == "whole"


def test_a_wrong_rule_is_caught_and_a_missing_one_is_named():
    scale = nn.Parameter(X[0])
    assert mg.gradcheck(WithRule(), X, X[0]) and not mg.gradcheck(lambda x: WithRule()(x * scale, scale), X).skipped
    with pytest.raises(mg.GradientError, match="forward mode"):
        mg.gradcheck(WithRule(sign=1), X, X[0])
    with pytest.raises(AssertionError, match="by jvp"):
        mg.testing.check_op(WithRule(sign=1), X, X[0])
    with pytest.raises(NotImplementedError, match=r"5000 results.*define jvp"):
        mg.jvp(Bessel(), (mg.ones(5000), 1.0), (mg.ones(5000), 0.0))
