"""Loops and branches in an `mg.Graph`: at other sizes than the traced ones, in files, and in ONNX Runtime."""

import io
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from onnx_checks import assert_agrees, exported, model_of

import minigrad as mg

W = mg.tensor(np.linspace(-1, 1, 4).reshape(2, 2), mg.float32)
GRU = mg.nn.GRU(2, 2).requires_grad_(False)


class Straight(mg.Op):
    """Its gradient is not that of its `forward`."""

    slope: float

    def forward(self, x):
        return np.floor(4 * x) / 4 + x.shape[0]

    def backward(self, grad, out, x):
        return self.slope * grad


# Each takes an `x` of shape (time, batch, 2). In eager mode they are plain Python loops.


def recurrence(x, reverse=False):
    return mg.scan(lambda h, item: (mg.tanh(h @ W + item), h * item), mg.ones(x.shape[1:]), x, reverse=reverse)


def backwards(x):
    return recurrence(x, True)


def counted(x):
    (count, last), ys = mg.scan(lambda c, _: ((c[0] + 1, mg.sin(c[1])), c[1]), (0, x.sum(0)), length=x.shape[0])
    return count, last, ys


def derived_sizes(x):
    """No input of the body has `time` or `batch` alone as a size."""
    time, batch, _ = x.shape

    def step(h, item):
        return mg.sin(h + item) / (time + 1), h.reshape(batch, 2).sum(1) * mg.arange(batch)

    return mg.scan(step, mg.zeros(2 * batch), mg.concatenate([x, x]).reshape(2 * time, 2 * batch))


def halved(x):
    return mg.while_loop(lambda s: (s[1] ** 2).sum() > 1, lambda s: (s[0] + 1, s[1] / 2), (0, x), max_steps=6)


def chosen(x):
    return (
        mg.cond(x.sum() > 0, lambda: mg.sin(x) * x.shape[1], lambda: mg.ones(x.shape)),
        mg.cond(x.shape[0] > 2, mg.sin, mg.cos, x),
    )


def nested(x):
    def step(h, item):
        inner = mg.scan(lambda total, row: (mg.sin(total + row), None), h, item)[0]
        return mg.cond(inner.sum() > 0, lambda: halved(3 * inner)[1], lambda: -inner), inner

    return mg.scan(step, mg.ones(2), x)


def mapped(x):
    def one(item):
        return mg.cond(
            item[0] > 0, lambda: halved(item)[1], lambda: mg.scan(lambda h, _: (h * h, None), item, length=2)[0]
        )

    return (mg.vmap(one)(x.sum(0) + 0.5),)


def with_a_layer(x):
    return mg.scan(lambda h, item: (GRU(h + item)[0], None), mg.ones((3, *x.shape[1:])), x)[:1]


def with_a_custom_op(x):
    return mg.scan(lambda h, item: (Straight(0.5)(h + item), h), mg.ones(x.shape[1:]), x)


def score(results):
    return sum(mg.sin(y).sum() for y in results if y.dtype.kind == "f")


def with_gradient(function):
    def both(x):
        results = function(x := x.detach().requires_grad_())
        return *results, *mg.gradients(score(results), [x], zeros=True)

    return both


def data(time, batch):
    return mg.tensor(np.random.default_rng(time).normal(size=(time, batch, 2)), mg.float32)


def traced(function):
    return mg.Graph.trace(function, data(3, 4), input_names=["x"], dynamic_axes={"x": {0: "time", 1: "batch"}})


def reloaded(graph):
    graph.save(file := io.BytesIO())
    return mg.Graph.load(io.BytesIO(file.getvalue()), ops=[Straight])


def assert_close(results, expected):
    for result, wanted in zip(results.values(), expected, strict=True):
        assert_allclose(result, wanted.numpy(), rtol=2e-5, atol=2e-5, strict=True)


PROGRAMS = [recurrence, backwards, counted, derived_sizes, halved, chosen, nested, mapped, with_a_layer]
PROGRAMS += [with_a_custom_op]
SIZES = [(5, 2), (1, 1), (0, 3), (2, 0)]


@pytest.mark.parametrize("function", PROGRAMS)
def test_a_loaded_graph_runs_and_has_gradients_at_other_sizes(function):
    graph = reloaded(original := traced(function))
    assert repr(graph) == repr(original) and "0x" not in repr(graph) + mg.to_dot(graph)
    graph.optimize()
    for x in [data(*sizes) for sizes in SIZES]:
        *expected, gradient = with_gradient(function)(x)
        assert_close(graph.run(x), expected)
        bound = graph.bind(x=x.shape)
        assert_close(results := bound.forward(x), expected)
        assert_close(bound.backward(*[np.cos(y) for y in results.values() if y.dtype.kind == "f"]), [gradient])


@pytest.mark.parametrize("function", PROGRAMS)
def test_a_graph_of_a_gradient_is_saved_and_exported(function):
    graph = reloaded(traced(with_gradient(function)))
    session = exported(graph)
    for x in [data(*sizes) for sizes in SIZES]:
        assert_close(graph.run(x), expected := with_gradient(function)(x))
        assert_agrees(session, [x.numpy()], expected)


@pytest.mark.parametrize(
    "function", [pytest.param(f, marks=() if f is derived_sizes else pytest.mark.large) for f in PROGRAMS]
)
def test_a_loaded_graph_is_compiled(function):
    jitted = mg.jit(reloaded(traced(with_gradient(function))))
    for x in [data(*sizes) for sizes in SIZES]:
        assert_close(jitted(x), with_gradient(function)(x))


def test_loops_become_onnx_loops():
    def kinds(nodes):
        inner = [kinds(x.g.node) for node in nodes for x in node.attribute if x.HasField("g")]
        return {node.op_type for node in nodes}.union(*inner)

    assert kinds(model_of(traced(nested)).graph.node) >= {"Scan", "Loop", "If"}


@pytest.mark.parametrize("is_used", [True, False])
def test_going_past_max_steps_fails_wherever_the_loop_is(is_used):
    def function(x):
        def step(total, item):
            return total + mg.cond(item.sum() > 0, lambda: halved(item)[0], lambda: 0), None

        total, _ = mg.scan(step, 0, x)
        return (total if is_used else x.sum(),)

    (graph := reloaded(traced(function))).optimize()
    session, x = exported(graph), mg.ones((3, 2, 2))
    for x[1, 0, 0] in 60, -np.inf:  # it takes all 6 steps; the branch is not taken
        assert_agrees(session, [x.numpy()], function(x))
    for x[1, 0, 0] in 70, np.inf:  # it needs one more; it would never end
        with pytest.raises(RuntimeError, match="after max_steps=6 steps"):
            graph.run(x)
        with pytest.raises(Exception, match="check_of_sizes_and_values"):
            session.run(None, {"x": x.numpy()})


def test_an_op_without_an_onnx_form_is_named_in_a_body():
    with pytest.raises(NotImplementedError, match="the op inv has no ONNX form"):
        exported(traced(lambda x: mg.scan(lambda h, _: (mg.linalg.inv(h), None), W, x)))


def test_a_body_draws_anew_in_each_step_and_each_run():
    def noisy(x, source=mg.random):
        return mg.scan(lambda h, item: (h + source.uniform(size=item.shape), h), mg.zeros(x.shape[1:]), x)

    graph, x = reloaded(traced(noisy)), data(4, 3)
    for run in graph.run, mg.jit(graph):
        mg.random.seed(0)
        results = [run(x), run(x)]
        mg.random.seed(0)
        for each in results:
            assert_close(each, noisy(x))
    own = mg.random.default_rng(0)
    with pytest.raises(TypeError, match="each run would repeat those numbers"):
        traced(lambda x: noisy(x, own))


def test_a_loaded_loop_is_edited_and_another_added():
    graph, x = reloaded(traced(recurrence)), data(5, 2)
    graph.replace(graph.inputs["x"], 2 * graph.inputs["x"])
    for at, y in enumerate([*derived_sizes(graph.outputs["output_1"]), *halved(graph.inputs["x"])]):
        graph.add_output(f"new_{at}", y)
    first = recurrence(2 * x)
    expected = [*first, *derived_sizes(first[1]), *halved(x)]
    assert_close(reloaded(graph).run(x), expected)
    (run := graph.start()).feed("x", x)
    assert_close(run.wait(), expected)


def test_sequences_of_two_dynamic_lengths_must_agree():
    def function(a, b):
        return mg.scan(lambda total, pair: (total + pair[0] * pair[1], None), 0.0, (a, b))[:1]

    graph = reloaded(mg.Graph.trace(function, mg.ones(3), mg.ones(3), dynamic_axes={"a": [0], "b": [0]}))
    for run in graph.run, mg.jit(graph):
        assert run([1, 2], [3, 4])["output_0"] == 11
        with pytest.raises(ValueError, match="a_0 == b_0"):
            run([1, 2], [3, 4, 5])


def sample(x):
    """What tests/samples/graph-1-loops.safetensors holds. The file must never be written again."""
    return *with_gradient(nested)(x), *derived_sizes(x), *counted(x), *backwards(x), *with_a_custom_op(x)


def test_a_file_of_version_1_with_loops_still_loads():
    graph = mg.Graph.load(Path(__file__).parents[1] / "samples" / "graph-1-loops.safetensors", ops=[Straight])
    assert_close(graph.run(data(5, 2)), sample(data(5, 2)))
