"""`stage`, and an op that holds the graph that it gives."""

import io

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minigrad as mg
from minigrad.core.graph import Graph, Node, Value
from minigrad.core.interpreter import run
from minigrad.core.op import Effect
from minigrad.ops.base.call import Call
from minigrad.transforms.staging import stage


def through_a_graph(function, *inputs):
    """`function(*inputs)`, with its writes, as one op."""
    graph, captured, written, _ = stage(function, inputs)
    graph.outputs += written.values()
    result, *new = Call(graph)(*inputs, *captured)
    for tensor, value in zip(written, new, strict=True):
        tensor[...] = value
    return result


def test_outside_tensors_become_inputs_and_stay_as_they_were():
    w, total = mg.tensor([1.0, 2.0]), mg.tensor(5.0)

    def f(x):
        total[...] = total + x.sum()
        return {"y": w * x, "w": w}

    graph, captured, written, structure = stage(f, [mg.ones(2)])
    assert [id(x) for x in captured] == [id(total), id(w)] and [id(x) for x in written] == [id(total)]
    assert (total.item(), structure[1]) == (5, ("y", "w"))
    graph.outputs.append(written[total])
    results = run(graph, [np.float32([3, 4]), np.float32(1), np.float32([10, 20])])
    assert [y.tolist() for y in results] == [[30, 80], [10, 20], 8]


def traced(f):
    return lambda x: mg.tensor(*mg.Graph.trace(f, x[:2], input_names=["x"], dynamic_axes={"x": [0]}).run(x).values())


TRANSFORMS = {
    "jit": mg.jit(strict=True),
    "vmap": mg.vmap,
    "hessian": lambda f: mg.hessian(lambda x: f(x).sum()),
    "graph": traced,
    "stage": lambda f: lambda x: through_a_graph(f, x),
    "checkpoint": lambda f: mg.grad(lambda x: mg.checkpoint(f, x).sum()),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_it_works_inside_another_trace(transform):
    w = mg.tensor([1.0, -2.0])

    def outer(apply):
        def f(x):
            y = mg.sin(x)  # made by the enclosing trace
            return apply(lambda z: mg.grad(lambda z: (z * z * y * w).sum())(z) + y, x)

        return TRANSFORMS[transform](f)(mg.arange(6.0).reshape(3, 2)).numpy()

    assert_allclose(outer(through_a_graph), outer(lambda f, x: f(x)), atol=1e-5)


@pytest.mark.parametrize("jit", [lambda f: f, mg.jit(strict=True)])
def test_random_draws_are_a_captured_write(jit):
    def noisy(x):
        return x + mg.random.uniform(size=2)

    def draws(f):
        mg.random.seed(0)
        return [f(mg.ones(2)).tolist() for _ in range(3)]

    assert draws(jit(lambda x: through_a_graph(noisy, x))) == draws(noisy)


def test_an_op_on_an_outside_size_joins_the_staged_graph():
    def f(x, w):
        n = x.shape[0]
        return through_a_graph(lambda w: (mg.broadcast_to(np.float32([1, 2]), (n, 2)) * w).sum(0) + n, w)

    graph = mg.Graph.trace(f, mg.ones(3), mg.ones(2), dynamic_axes={"x": [0]})
    assert not graph.find(op="sum")
    for n in 0, 1, 4:
        assert graph.run(mg.ones(n), [3, 5])["output"].tolist() == [4 * n, 11 * n]


def test_a_branch_on_a_captured_tensor_is_refused():
    flag = mg.tensor(True)
    with pytest.raises(TypeError, match="not known until the graph runs"):
        stage(lambda x: x if flag else -x, [mg.ones(2)])


def test_a_call_has_the_side_effects_of_its_graph():
    class Logged(mg.Op):
        def forward(self, x):
            print(x)
            return x

    functions = mg.sin, lambda x: x[x.argsort()], Logged()
    effects = [Call(stage(f, [mg.ones(2)]).graph)._effect for f in functions]
    assert effects == [Effect.NONE, Effect.MAY_FAIL, Effect.EXTERNAL]


def nested(depth):
    return mg.sin if not depth else lambda x: through_a_graph(nested(depth - 1), x)


def test_graphs_within_graphs_are_saved_and_verified():
    graph, file = mg.Graph.trace(nested(3), mg.ones(2)), io.BytesIO()
    graph.save(file)
    assert_allclose(*mg.Graph.load(io.BytesIO(file.getvalue())).run([1, 2]).values(), np.sin([1, 2]), rtol=1e-6)
    with pytest.raises(ValueError, match="nested past"):
        mg.Graph.trace(nested(20), mg.ones(2)).save(io.BytesIO())

    inner = stage(mg.sin, [mg.ones(2)]).graph
    op, inputs, _ = inner.nodes[0]
    longer = Value(inner, np.ones(3, np.float32))
    forged = Call(Graph(inner.inputs, [Node(op, inputs, (longer,))], [longer]))
    with pytest.raises(ValueError, match=r"would not load.*sin"):
        mg.Graph.trace(forged, mg.ones(2)).save(io.BytesIO())
