"""Custom ops with `inline = True` in graphs: compiled, exported and saved."""

import io

import numpy as np
import pytest
from numpy.testing import assert_allclose
from onnx_checks import assert_agrees, exported
from scipy import special

import minigrad as mg


class Softplus(mg.Op):
    beta: float = 2.0
    inline = True

    def forward(self, x):
        return np.logaddexp(0, self.beta * x) / self.beta

    def backward(self, grad, out, x):
        return grad / (1 + np.exp(-self.beta * x))


class Clipped(mg.Op):
    """It has two results, and its gradient is not that of its forward."""

    inline = True

    def forward(self, x, scale, how):
        return x * scale * np.sqrt(4.0), getattr(x, how)()

    def backward(self, grad, out, x, scale, how):
        return np.clip(grad[0], -0.25, 0.25), grad[0] * x, None


class Nested(mg.Op):
    inline = True

    def forward(self, x):
        return Softplus(3.0)(x - x.sum() / x.shape[0]) * np.float32([1, 2, 3])


def inline(forward):
    return type("Mine", (mg.Op,), {"inline": True, "forward": staticmethod(forward)})()


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def reloaded(graph):
    graph.save(file := io.BytesIO())
    return mg.Graph.load(io.BytesIO(file.getvalue()), ops=[Softplus, Clipped, Nested])


def total(x):
    return (Softplus()(x) ** 2).sum()


FUNCTIONS = {
    "plain": Softplus(),
    "plain arguments": lambda x: Clipped()(x, 3.0, "argmax"),
    "twice the same": lambda x: Clipped()(x, x, "argmin"),
    "nested": Nested(),
    "grad": mg.grad(total),
    "grad of grad": mg.grad(lambda x: mg.grad(total)(x).sum()),
    "vmap": mg.vmap(Softplus()),
    "vmap of nested": mg.vmap(Nested()),
    "vmap of vmap": mg.vmap(mg.vmap(Softplus())),
    "vmap with shared": lambda x: mg.vmap(lambda row: Clipped()(row, np.float32([1, 2, 3]), "argmax"))(x),
    "vmap of grad": mg.vmap(mg.grad(total)),
    "grad of vmap": mg.grad(lambda x: mg.vmap(total)(x).sum()),
}


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_saved_compiled_and_exported(name, is_dynamic):
    function, x = FUNCTIONS[name], normal(5 if is_dynamic else 2, 3)
    graph = reloaded(mg.Graph.trace(function, x[:2], input_names=["x"], dynamic_axes={"x": [0] * is_dynamic}))
    expected, compiled = function(mg.tensor(x)), mg.jit(graph)
    for results in graph.run(x), compiled(x):
        for result, wanted in zip(results.values(), expected if type(expected) is tuple else [expected], strict=True):
            assert_allclose(result, wanted.numpy(), rtol=1e-5, atol=1e-6, strict=True)
    assert not any(word in compiled.explain() for word in ("Softplus", "Clipped", "Nested"))
    assert_agrees(exported(graph), [x], expected)


def test_a_compiled_graph_follows_the_settings():
    op, x = Softplus(), normal(2, 3)
    compiled = mg.jit(mg.Graph.trace(op, x))
    for op.beta in 2.0, 5.0:
        assert_allclose(compiled(x)["output"], np.log1p(np.exp(op.beta * x)) / op.beta, atol=1e-6)


@pytest.mark.parametrize("mapper", [lambda op: op, mg.vmap])
def test_each_application_keeps_its_settings(mapper):
    def function(x):
        total = 0
        for op.beta in 2.0, 5.0:
            total += mapper(op)(x)
        op.beta = 1.0
        return total

    op, x, edited = Softplus(), normal(3), mg.Graph()
    edited.add_output("output", function(edited.input("x", [3])))
    for graph in mg.Graph.trace(function, x), edited:
        assert_allclose(graph.run(x)["output"], sum(np.log1p(np.exp(k * x)) / k for k in (2, 5)), rtol=1e-5)
    slope = mg.grad(lambda x: function(x).sum())(mg.tensor(x))
    assert_allclose(slope.numpy(), special.expit(2 * x) + special.expit(5 * x), rtol=1e-5)


def test_backward_still_defines_the_gradient_of_a_loaded_graph():
    graph = mg.Graph.trace(mg.vmap(lambda x: Clipped()(x, 3.0, "argmax")[0]), normal(2, 3), input_names=["x"])
    executor = reloaded(graph).bind()
    executor.forward(normal(2, 3))
    assert executor.backward(np.ones((2, 3)))["x"].tolist() == [[0.25] * 3] * 2


def test_sizes_within_an_exported_op():
    op, a = inline(lambda a, b: (a + b, a[a > 0].sum(), np.concatenate([a, b]))), normal(7)
    graph = mg.Graph.trace(lambda a, b: (*op(a[1:], b[1:]), b[b < 0]), a, a, dynamic_axes={"a": [0], "b": [0]})
    a = mg.tensor(normal(9))
    assert_agrees(exported(graph), [a, a], (*op(a[1:], a[1:]), a[a < 0]))
    assert_allclose(mg.jit(graph)(a, a)["output_1"], np.maximum(a[1:].numpy(), 0).sum(), rtol=1e-6)


@pytest.mark.parametrize(
    "forward",
    [
        special.cbrt,
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x * (2 if x.shape[0] > 4 else 3),
        lambda x: x + mg.random.uniform(size=()),
    ],
)
def test_an_op_that_cannot_be_traced_is_called_back_and_not_exported(forward):
    graph = mg.Graph()
    graph.add_output("output", inline(forward)(graph.input("x", [None])))
    compiled = mg.jit(graph)
    for seed, x in enumerate([normal(6), -normal(6), normal(3)]):
        mg.random.seed(seed)
        result = compiled(x)["output"]
        mg.random.seed(seed)
        assert_allclose(result, forward(x), rtol=1e-6)
    with pytest.raises(NotImplementedError, match="Mine has inline = True, but its forward cannot be traced"):
        graph.to_onnx(io.BytesIO())
