"""Tracing, running, editing and binding `mg.Graph`."""

import copy
import gc
import math
import operator
import random
import weakref

import numpy as np
import pytest

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn
from minigrad.core.interpreter import run
from minigrad.core.sizes import Size, least, most, resolved
from minigrad.passes.specialization import specialized


def floats(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def assert_runs_as_eager(graph, fn, *arrays, requires_grad=False):
    mg.random.seed(1)
    expected = fn(*[mg.tensor(x, requires_grad=requires_grad and x.dtype.kind == "f") for x in arrays])
    mg.random.seed(1)
    results = graph.run(*arrays).values()
    for result, wanted in zip(results, expected if isinstance(expected, tuple | list) else [expected], strict=True):
        np.testing.assert_array_equal(result, wanted.numpy(), strict=True)


@pytest.fixture
def graph():
    return mg.Graph.trace(lambda a, b: (a + b) * 2, floats(2), floats(2), output_names=["o"])


class Cube(mg.Op):
    def forward(self, x):
        return np.asarray(x) ** 3

    def backward(self, grad, out, x):
        return 3 * np.asarray(x) ** 2 * grad


# Tracing and running


def test_inputs_go_by_order_or_by_name(graph):
    for results in graph.run([1, 2], [3, 4]), graph.run(b=mg.tensor([3.0, 4.0]), a=np.float32([1, 2])):
        assert {name: x.tolist() for name, x in results.items()} == {"o": [8, 12]}


@pytest.mark.parametrize(
    "inputs, named, error, message",
    [
        ([floats(2)], {}, TypeError, "'b' is missing"),
        ([floats(2)] * 3, {}, TypeError, "got 3"),
        ([floats(2)] * 2, {"a": floats(2)}, TypeError, "'a' was given twice"),
        ([floats(2)] * 2, {"c": floats(2)}, TypeError, "'c' is not there"),
        ([floats(2), floats(1)], {}, ValueError, r"'b' must have shape \(2,\), not \(1,\)"),
        ([floats(2), floats(2, 1)], {}, ValueError, r"not \(2, 1\)"),
        ([floats(2), np.ones(2)], {}, TypeError, "must be float32, not float64"),
    ],
)
def test_wrong_inputs_are_named(graph, inputs, named, error, message):
    with pytest.raises(error, match=message):
        graph.run(*inputs, **named)


def test_default_names_follow_parameters_keys_and_fields():
    graph = mg.Graph.trace(lambda x, pair: {"top": mg.topk(x, 1), "sum": sum(pair)}, floats(2), (floats(1), floats(1)))
    assert list(graph.inputs) == ["x", "pair_0", "pair_1"]
    assert list(graph.outputs) == ["top.values", "top.indices", "sum"]


def test_default_names_that_clash_lose_no_value():
    def fn(x, x_0):
        return {1: x[0], "1": x_0}

    with pytest.raises(ValueError, match="input_names must be 2 different"):
        mg.Graph.trace(fn, [floats(1)], floats(1))
    with pytest.raises(ValueError, match="output_names must be 2 different"):
        mg.Graph.trace(fn, [floats(1)], floats(1), input_names=["a", "b"])
    graph = mg.Graph.trace(fn, [floats(1)], floats(1), input_names=["a", "b"], output_names=["c", "d"])
    assert graph.run([1], [2]) == {"c": 1, "d": 2}


def test_numpy_scalars_adapt_to_an_input():
    graph = mg.Graph.trace(mg.multiply, 1.0, 1)
    assert graph.run(np.sqrt(4), np.int32(3))["output"] == 6


def test_a_run_drops_no_gradient_unasked(graph):
    with pytest.raises(TypeError, match=r"gradient of 'a'.*detach"):
        mg.grad(lambda x: (x * graph.run(x, x)["o"]).sum())(floats(2))
    assert mg.grad(lambda x: (x * graph.run(x.detach(), [0, 0])["o"]).sum())(mg.ones(2)).tolist() == [2, 2]


def test_a_graph_does_not_keep_its_model_alive():
    model = nn.Linear(2, 2)
    graph, model = mg.Graph.trace(model, floats(1, 2)), weakref.ref(model)
    assert graph.find("weight") and model() is None


def test_constants_and_results_are_the_graphs_own():
    weight, array = mg.ones(2), np.ones(2, "float32")
    graph = mg.Graph.trace(lambda x: (x * weight * array, weight), floats(2))
    weight[0] = array[1] = 5
    graph.run([1, 1])["output_1"][...] = 7
    assert [x.tolist() for x in graph.run([1, 1]).values()] == [[1, 1], [1, 1]]


def test_tracing_leaves_the_model_and_the_generator_as_they_were():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout())
    before, state = model.state_dict(), mg.random.get_state()

    def step(x):
        model(x).square().sum().backward()
        return model[0].weight.grad, model[1].running_mean

    graph = mg.Graph.trace(step, floats(4, 3), dynamic_axes={"x": [0]})
    assert mg.random.get_state() == state and model[0].weight.grad is None
    assert all(mg.array_equal(x, before[name]) for name, x in model.state_dict().items())
    assert_runs_as_eager(graph, step, floats(6, 3))


def test_a_module_keeps_no_symbolic_tensor():
    class Remembering(nn.Module):
        def forward(self, x):
            self.last = x * 2
            return self.last

    model = Remembering()
    mg.Graph.trace(model, floats(2))
    assert not hasattr(model, "last")
    model(mg.ones(1))
    mg.Graph.trace(model, floats(2))
    assert model.last.tolist() == [2]


@pytest.mark.parametrize("optimized", [False, True])
def test_each_run_draws_the_next_numbers(optimized):
    graph = mg.Graph.trace(lambda x: x + mg.random.normal(size=x.shape), floats(3), dynamic_axes={"x": [0]})
    if optimized:
        graph.optimize()
    mg.random.seed(5)
    drawn = [graph.run(np.zeros(n, "float32"))["output"].tolist() for n in (2, 4)]
    mg.random.seed(5)
    assert drawn == [mg.random.normal(size=n).tolist() for n in (2, 4)]


@pytest.mark.parametrize(
    "fn", [lambda x: x if x.sum() > 0 else -x, lambda x: x * x[0].item(), lambda x: mg.tensor(np.asarray(x))]
)
def test_values_cannot_leave_for_python(fn):
    with pytest.raises(TypeError, match=r"test_graph.py:\d+ needs a value"):
        mg.Graph.trace(fn, floats(2))


def test_captured_tensors_can_be_branched_on():
    scale = mg.tensor([2.0, 3.0])
    graph = mg.Graph.trace(lambda x: x * scale.sum().item() if scale[0] > 0 else x, floats(1))
    assert graph.run([1])["output"] == 5


def test_a_step_of_an_optimizer_is_refused_and_leaves_no_state():
    model = nn.Linear(2, 1)
    optimizer = mg.optim.Adam(model.parameters())

    def step(x):
        model(x).sum().backward()
        optimizer.step()
        return x

    with pytest.raises(TypeError, match="optimizer"):
        mg.Graph.trace(step, floats(1, 2))
    assert not optimizer.state_dict()["state"]


def selected(x):
    picked = x[x > 0]
    values, indices = mg.cond_take(x < 0.5, x)
    y = x.copy()
    y[x > 0] = picked * 2
    score = (picked * picked).sum() / (picked.shape[0] + 1) + mg.logsumexp(values) + (y * x).sum()
    return picked.cumsum(), indices, mg.unique(x), y, *mg.gradients(score, x)


@pytest.mark.parametrize("dynamic_axes", [None, {"x": [0, 1]}])
@pytest.mark.parametrize("example", [floats(2, 3), -np.ones((2, 3), "float32")])
def test_sizes_may_depend_on_the_data(example, dynamic_axes):
    graph = mg.Graph.trace(selected, mg.tensor(example, requires_grad=True), dynamic_axes=dynamic_axes)
    for x in floats(2, 3, seed=1), abs(example) + 1, -abs(example):
        assert_runs_as_eager(graph, selected, x, requires_grad=True)


@pytest.mark.parametrize(
    "options, ks",
    [
        ({}, [0, 1, 4, -2]),
        ({"overflow": "clamp", "descending": False}, [2, 9, -9]),
        ({"overflow": "pad", "flat_indices": True}, [2, 6]),
        ({"overflow": "pad", "kth_only": True}, [2, -1, 6]),
    ],
)
def test_k_can_be_an_input(options, ks):
    def top(x, k):
        results = mg.topk(x, k, **options)
        return *results, *mg.gradients(results.values.square().sum(), x)

    graph = mg.Graph.trace(top, mg.tensor(floats(2, 4), requires_grad=True), mg.tensor([2]))
    for k in ks:
        assert_runs_as_eager(graph, top, floats(2, 4), np.array([k]), requires_grad=True)


def test_too_large_a_k_is_refused_by_the_run():
    with pytest.raises(ValueError, match="has only 4 elements"):
        mg.Graph.trace(mg.topk, floats(4), 2).run(floats(4), 5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", mg.qint4(0.5), mg.quint8(0.25, 3), mg.intb2])
def test_small_types(dtype):
    dtype = mg.bfloat16 if dtype == "bfloat16" else dtype
    x = mg.tensor([[1, -1], [3, 1]]).astype(dtype)
    graph = mg.Graph.trace(lambda x: (x.T[::-1], x.astype("float32").astype(dtype)), x, dynamic_axes={"x": [0]})
    assert graph.outputs["output_0"].dtype == dtype
    for given in x, x.numpy():
        assert [y.tolist() for y in graph.run(given).values()] == [x.T[::-1].numpy().tolist(), x.numpy().tolist()]


def test_custom_ops_follow_dynamic_sizes():
    def fn(x):
        y = Cube()(x)
        return y @ floats(2, 2), *mg.gradients(y.sum(), x)

    graph = mg.Graph.trace(fn, mg.tensor(floats(2, 2), requires_grad=True), dynamic_axes={"x": [0]})
    assert_runs_as_eager(graph, fn, floats(5, 2), requires_grad=True)
    graph.add_output("again", Cube()(graph.inputs["x"]))
    assert graph.run([[1, 2]])["again"].tolist() == [[1, 8]]


# Dynamic sizes

TABLE = mg.tensor(floats(8, 3))


def test_sizes_compute_as_numbers_do():
    rng, sizes = random.Random(0), [Size("a"), Size("b")]
    functions = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, least, most, operator.le]
    functions += [lambda a, b: math.ceil(a / b), lambda a, b: math.floor(1.5 * a)]

    def expression(depth):
        if not depth or rng.random() < 0.2:
            leaf = rng.choice([0, 1, None, None])
            number = rng.randint(-4, 5)
            return lambda *names: number if leaf is None else names[leaf]
        function, left, right = rng.choice(functions), expression(depth - 1), expression(depth - 1)
        return lambda *names: function(left(*names), right(*names))

    for _ in range(1000):
        compute, a, b = expression(3), rng.randrange(12), rng.randrange(12)
        try:
            expected = compute(a, b)
        except ZeroDivisionError:
            continue
        assert resolved(compute(*sizes), {"a": a, "b": b}) == expected


def test_windows_give_plain_sizes():
    x = mg.Graph().input("x", (1, 1, "height", "width"))
    assert str(F.max_pool2d(x, 2).shape) == "(1, 1, height // 2, width // 2)"
    assert F.avg_pool2d(x, x.shape[2:]).shape == (1, 1, 1, 1)


def test_a_size_is_named_by_a_string():
    with pytest.raises(TypeError, match=r"dynamic_axes\['x'\]"):
        mg.Graph.trace(lambda x: x, floats(2), dynamic_axes={"x": {0: 5}})


def written(x):
    y = mg.zeros((x.shape[0] + 1, *x.shape[1:]))
    y[1:] = x
    y[-1, ::2] += 1
    return y


USES_OF_SIZES = {
    "reshape": lambda x: x.reshape(x.shape[0] * x.shape[1], 3).reshape(x.shape[1], x.shape[0], 3),
    "rest": lambda x: x.reshape(-1, 3) / x.shape[0] * x.shape[1] ** -0.5 + (1 - x.size),
    "slices": lambda x: x[1:, : x.shape[1] // 2] + x[:-1, x.shape[1] - x.shape[1] // 2 :][:, ::-1],
    "halves": lambda x: x[:, : math.ceil(x.shape[1] / 2)] + x[:, math.floor(x.shape[1] * 0.5) :],
    "start on a fixed axis": lambda x: x.sum() + mg.arange(9.0)[x.shape[0] :].sum(),
    "stop on a fixed axis": lambda x: x.sum() + mg.arange(9.0)[: x.shape[0]].sum(),
    "step on a fixed axis": lambda x: x.sum() + mg.arange(9.0)[:: x.shape[0] + 1].sum(),
    "last": lambda x: x[:, x.shape[1] - 1] + x[:, -1] + x[:, -2::-2].sum(1),
    "table": lambda x: x + TABLE[: x.shape[1]] * TABLE[mg.arange(x.shape[1])],
    "makers": lambda x: x * mg.ones((x.shape[0], 1, 1)) + mg.full(x.shape[1:], 0.5) + mg.zeros_like(x),
    "broadcast": lambda x: mg.concatenate([mg.broadcast_to(TABLE[0], (x.shape[0], 1, 3)), x], 1),
    "mask": lambda x: (mg.tril(mg.ones((x.shape[1], x.shape[1]))) + mg.eye(x.shape[1])) @ x,
    "compare": lambda x: x * (mg.arange(x.shape[1]) < x.shape[0])[:, None],
    "repeat": lambda x: mg.repeat(x, x.shape[0], 2) + mg.tile(x, (1, 1, x.shape[0])),
    "assign": written,
    "vmap": lambda x: mg.vmap(mg.grad(lambda row: mg.tanh(row @ TABLE.T).sum()))(x),
    "checkpoint": lambda x: mg.checkpoint(mg.sin, x).mean(1),
}


def with_gradients(fn, *others):
    def both(x):
        y = fn(x)
        y = y[0] if isinstance(y, tuple) else y
        return y, *mg.gradients(mg.sin(y).sum(), [x, *others], zeros=True)

    return both


@pytest.mark.parametrize("fn", USES_OF_SIZES.values(), ids=USES_OF_SIZES)
@pytest.mark.parametrize("traced", [(3, 3), (1, 1)])
def test_python_may_compute_with_sizes(fn, traced):
    fn = with_gradients(fn)
    graph = mg.Graph.trace(fn, mg.tensor(floats(*traced, 3), requires_grad=True), dynamic_axes={"x": [0, 1]})
    for sizes in (2, 5), (1, 1), (0, 4):
        assert_runs_as_eager(graph, fn, floats(*sizes, 3), requires_grad=True)


class Causal(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x, is_causal=True)


def image_model():
    return nn.Sequential(
        *[nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Upsample(scale_factor=2)],
        *[nn.ConvTranspose2d(4, 4, 2, 2), nn.GroupNorm(2, 4), nn.AvgPool2d(2), nn.Conv2d(4, 2, 1, stride=2)],
        *[nn.Upsample(scale_factor=2, mode="bilinear"), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2, 2)],
    )


SEQUENCES = [0, 1], [(4, 4, 4), (2, 5, 4), (1, 1, 4), (0, 3, 4)]
IMAGES = [0, 2, 3], [(4, 4, 4, 4), (2, 4, 7, 5), (1, 4, 2, 3), (0, 4, 4, 4)]
LAYERS = {
    "linear": (lambda: nn.Linear(4, 4), *SEQUENCES),
    "attention": (lambda: Causal(4, 2, batch_first=True), *SEQUENCES),
    "transformer": (lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), *SEQUENCES),
    "lstm": (lambda: nn.LSTM(4, 4, 2, batch_first=True, bidirectional=True), *SEQUENCES),
    "gru": (lambda: nn.GRU(4, 3, batch_first=True), *SEQUENCES),
    "patches": (lambda: nn.Conv2d(4, 4, 2, 2), *IMAGES),
    "images": (image_model, *IMAGES),
    "images in eval mode": (lambda: image_model().eval(), *IMAGES),
}


@pytest.mark.parametrize("make, axes, shapes", LAYERS.values(), ids=LAYERS)
def test_layers_and_their_gradients_run_at_other_sizes(make, axes, shapes):
    model = make()
    fn = with_gradients(model, *model.parameters())
    graph = mg.Graph.trace(fn, mg.tensor(floats(*shapes[0]), requires_grad=True), dynamic_axes={"x": axes})
    for shape in shapes[1:]:
        assert_runs_as_eager(graph, fn, floats(*shape), requires_grad=True)


def test_the_mean_loss_of_an_empty_batch_is_still_zero():
    graph = mg.Graph.trace(lambda x: F.mse_loss(x, -x), floats(2), dynamic_axes={"x": [0]})
    assert [graph.run(x)["output"] for x in ([], [1, 2])] == [0, 10]


def test_two_inputs_with_one_batch():
    def loss(x, labels):
        return F.cross_entropy(x, labels), x[mg.arange(x.shape[0]), labels]

    graph = mg.Graph.trace(loss, floats(3, 3), np.arange(3), dynamic_axes={"x": [0], "labels": [0]})
    assert_runs_as_eager(graph, loss, floats(2, 3), np.array([2, 0]))
    with pytest.raises(ValueError, match="labels_0 == x_0"):
        graph.run(floats(2, 3), [0])


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x if x.shape[0] > 2 else -x,
        lambda x: x if x.shape[0] == 1 else -x,
        lambda x: x if x.shape[0] % 2 else -x,
        lambda x: x.reshape(len(x), -1),
        lambda x: sum(row for row in x),
        lambda x: x * float(x.shape[0]),
        lambda x: x + np.ones(x.shape),
        lambda x: x + mg.ones((4, 2)),
        lambda x: x.reshape(8),
    ],
)
def test_what_would_fix_a_size_is_refused_when_tracing(fn):
    with pytest.raises(TypeError, match=r"test_graph.py:\d+"):
        mg.Graph.trace(fn, floats(4, 2), dynamic_axes={"x": [0]})


def test_an_assertion_on_sizes_is_checked_by_each_run():
    def fn(x):
        if x.shape[0] > 4:
            raise ValueError("too long")
        return x

    graph = mg.Graph.trace(fn, floats(2), dynamic_axes={"x": {0: "time"}})
    assert graph.run(floats(4))["output"].shape == (4,)
    with pytest.raises(ValueError, match=r"time <= 4.*too long"):
        graph.run(floats(5))


@pytest.mark.parametrize("module", ["minigrad.nn.x", "minigrad", "numpy.x", "__main__"])
@pytest.mark.parametrize("condition", ["x.shape[0] == 1", "not x.size", "x.shape[0] > 2"])
def test_a_branch_on_a_size_is_refused_wherever_it_is_written(module, condition):
    fn = eval(f"lambda x: -x if {condition} else x", {"__name__": module})
    with pytest.raises(TypeError, match="depends on whether"):
        mg.Graph.trace(fn, floats(3), dynamic_axes={"x": [0]})
    with pytest.raises(TypeError, match="not known until the graph runs"):
        fn(mg.Graph().input("x", [None]))


@pytest.mark.parametrize("traced", [2, 3])
def test_array_equal_compares_the_sizes_of_each_run(traced):
    graph = mg.Graph.trace(mg.array_equal, mg.ones(2), mg.ones(traced), dynamic_axes={"a1": [0], "a2": [0]})
    for a, b in ([1, 2], [1, 2]), ([1, 2], [1, 3]), ([1, 2], [1, 2, 3]), ([1, 1], [1]), ([], []), ([], [1]):
        assert graph.run(a, b)["output"] == np.array_equal(a, b)


@pytest.mark.parametrize("traced", [2, 16])
@pytest.mark.parametrize("mode, factor", [("nearest", 1.25), ("nearest", 2.125), ("bilinear", 1.25)])
def test_a_side_that_a_factor_keeps_or_doubles_by_rounding(mode, factor, traced):
    fn = nn.Upsample(scale_factor=factor, mode=mode)
    graph = mg.Graph.trace(fn, floats(1, 1, traced, traced), input_names=["x"], dynamic_axes={"x": [2, 3]})
    for sides in (3, 3), (3, 9), (6, 2):
        assert_runs_as_eager(graph, fn, floats(1, 1, *sides))


def test_a_specialized_graph_has_only_numbers():
    fn, x = USES_OF_SIZES["rest"], floats(2, 5, 3)
    plain = specialized(mg.Graph.trace(fn, floats(3, 3, 3), dynamic_axes={"x": [0, 1]})._form, [x.shape])
    assert not any(node.size_names for node in plain.nodes) and plain.outputs[0].shape == (10, 3)
    np.testing.assert_array_equal(run(plain, [x])[0], fn(mg.tensor(x)).numpy())


# Editing


def test_outputs_can_be_added_and_removed(graph):
    a, b = graph.inputs.values()
    joined = mg.stack([a, b])
    joined[0, 1] = 9
    graph.add_output("joined", joined[:, ::-1] + graph.constant([10.0, 20.0]))
    graph.remove_output("o")
    assert {name: x.tolist() for name, x in graph.run([1, 2], [3, 4]).items()} == {"joined": [[19, 21], [14, 23]]}


def test_values_are_found_by_path_and_op():
    model = nn.Sequential(nn.Sequential(nn.Linear(2, 2), nn.ReLU()), nn.Linear(2, 1, bias=False))
    graph = mg.Graph.trace(model, floats(1, 2))
    assert [x.name for x in graph.find(op="matmul")] == ["0.0.affine", "1.matmul"]
    assert [x.name for x in graph.find("0.*", op="constant")] == ["0.0.weight", "0.0.bias"]
    graph.find(op="relu")[0].name = "hidden"
    assert "hidden: float32[1, 2] = relu(0.0.affine)" in str(graph)
    graph.replace(graph.find("1.weight")[0], [[0, 1]])
    graph.add_output("hidden", graph.find("hidden")[0])
    results = graph.run([[1, -2]])
    assert results["output"] == results["hidden"][0, 1]


def test_replace_reaches_nodes_and_outputs(graph):
    (total,), (a, b) = graph.find(op="add"), graph.inputs.values()
    graph.add_output("total", total)
    graph.add_output("late", a - b)
    graph.replace(total, total * graph.outputs["late"])
    assert [x.tolist() for x in graph.run([1, 2], [3, 4]).values()] == [[-16, -24], [-8, -12], [-2, -2]]


def other():
    return mg.Graph().input("a", [2])


@pytest.mark.parametrize(
    "edit, error, message",
    [
        (lambda g: g.replace(g.inputs["a"], g.outputs["o"] + 1), ValueError, "cycle"),
        (lambda g: g.replace(g.inputs["a"], g.inputs["b"][:1]), ValueError, "shape"),
        (lambda g: g.replace(g.inputs["a"], g.inputs["b"] > 0), TypeError, "type"),
        (lambda g: g.replace(g.inputs["a"], other()), ValueError, "another graph"),
        (lambda g: g.replace(mg.ones(2), g.inputs["a"]), ValueError, "no part"),
        (lambda g: g.add_output("p", other()), ValueError, "another graph"),
        (lambda g: g.add_output("p", g.inputs["a"] + other()), ValueError, "another graph"),
        (lambda g: g.add_output("p", g.inputs["a"].exp() + mg.ones(3)), ValueError, "broadcast"),
        (lambda g: g.add_output("o", g.inputs["a"] + 1), ValueError, "already"),
        (lambda g: g.remove_output("p"), KeyError, "no output"),
        (lambda g: g.input("a", [None]), ValueError, "already"),
        (lambda g: g.input("c", [2 * Size("n")]), ValueError, "a number, a name or None"),
        (lambda g: g.input("c", [-2]), ValueError, "negative"),
        (lambda g: setattr(g.outputs["o"], "name", "a"), ValueError, "already"),
    ],
)
def test_a_failed_edit_changes_nothing(graph, edit, error, message):
    before = str(graph)
    with pytest.raises(error, match=message):
        edit(graph)
    assert str(graph) == before
    assert graph.run([1, 2], [3, 4])["o"].tolist() == [8, 12]


def test_layers_apply_to_symbolic_tensors_and_keep_their_state():
    graph, model = mg.Graph(), image_model()
    before = model.state_dict()
    graph.add_output("y", model(graph.input("x", (None, 4, "height", "width"))))
    assert all(mg.array_equal(x, before[name]) for name, x in model.state_dict().items())
    assert_runs_as_eager(graph, model, floats(2, 4, 5, 6))


def test_a_real_tensor_can_take_symbolic_elements(graph):
    y = mg.zeros(3)
    y[1:] = graph.inputs["a"]
    y[0] += 1
    graph.add_output("y", y)
    assert [graph.run(a, a)["y"].tolist() for a in ([1, 2], [3, 4])] == [[1, 1, 2], [1, 3, 4]]


# Binding


@pytest.fixture
def scaled():
    graph = mg.Graph()
    x, gain = graph.input("x", (None, "channels")), graph.input("gain", ["channels"])
    graph.add_output("y", x * gain + graph.input("shift", (None, 1)))
    return graph


def test_bind_fills_in_sizes_and_runs_both_ways(scaled):
    executor = scaled.bind(x=(2, 3))
    assert executor.shapes == {"x": (2, 3), "gain": (3,), "shift": (2, 1), "y": (2, 3)}
    x, gain, shift, grad = floats(2, 3), floats(3), floats(2, 1), floats(2, 3, seed=1)
    np.testing.assert_array_equal(executor.forward(x=x, gain=gain, shift=shift)["y"], x * gain + shift)
    for grads in executor.backward(grad), executor.backward(grad):
        for name, expected in {"x": grad * gain, "gain": (grad * x).sum(0), "shift": grad.sum(1)[:, None]}.items():
            np.testing.assert_array_equal(grads[name], expected)


@pytest.mark.parametrize(
    "use, error, message",
    [
        (lambda g: g.bind(gain=3), ValueError, "nothing tells the shape"),
        (lambda g: g.bind(x=(2, 3), gain=4), ValueError, "channels = 3"),
        (lambda g: g.bind(x=(2, 3), shift=(4, 1)), ValueError, "shift_0 == x_0"),
        (lambda g: g.bind(z=1), TypeError, "'z' is not there"),
        (lambda g: g.bind(x=(2, 3)).backward(), RuntimeError, "forward first"),
        (lambda g: g.bind(x=(2, 3)).forward(floats(1, 3), floats(3), floats(1, 1)), ValueError, "bound to shape"),
    ],
)
def test_misuse_of_bind(scaled, use, error, message):
    with pytest.raises(error, match=message):
        use(scaled)


@mg.no_grad()
def unrecorded(x):
    return x * 1


@pytest.mark.parametrize("optimized", [False, True])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.detach() * x,
        lambda x: unrecorded(x) * x,
        lambda x: mg.grad(lambda y: (y**3).sum())(x),
        lambda x: mg.vjp(mg.sin, x)[0],
        lambda x: mg.jvp(mg.sin, (x,), (mg.ones(3),))[1],
    ],
)
def test_a_bound_graph_stops_gradients_where_eager_mode_does(fn, optimized):
    graph, x = mg.Graph.trace(fn, floats(3)), floats(3, seed=1)
    if optimized:
        graph.optimize()
    executor = graph.bind()
    executor.forward(x=x)
    np.testing.assert_allclose(executor.backward(np.ones(3))["x"], mg.grad(lambda x: fn(x).sum())(x), rtol=1e-6)


def test_a_graph_that_was_traced_under_no_grad_goes_backward():
    with mg.no_grad():
        executor = mg.Graph.trace(lambda x: (x * x).sum(), floats(2)).bind()
    executor.forward(x=[1, 2])
    assert executor.backward()["x"].tolist() == [2, 4]


def test_a_jitted_function_becomes_part_of_a_graph(graph):
    triple = mg.jit(lambda x: 3 * x, strict=True)
    triple(mg.ones(2))
    graph.add_output("p", triple(graph.inputs["a"]))
    assert graph.run([1, 2], [0, 0])["p"].tolist() == [3, 6]
    assert mg.Graph.trace(triple, floats(2)).run([1, 2])["output"].tolist() == [3, 6]


def test_a_chosen_name_is_taken_before_its_value_joins_the_graph(graph):
    first, second = graph.constant([1, 2], name="w"), graph.inputs["a"].exp()
    second.name = "e"
    with pytest.raises(ValueError, match="already has a value named 'w'"):
        graph.constant([3, 4], name="w")
    with pytest.raises(ValueError, match="already has a value named 'e'"):
        first.name = "e"
    graph.add_output("p", second)
    graph.remove_output("p")
    graph.optimize()
    first.name = "e"


def test_sizes_that_do_not_fit_are_given_as_numbers():
    graph = mg.Graph()
    x, y = graph.input("x", ["m"]), graph.input("y", ["n"])
    graph.add_output("sum", x + y + graph.source(lambda: [1, 2, 3], ["m"]))
    with pytest.raises(ValueError, match=r"'source' is float32\[3\], not float32\[m\] with m = 2"):
        graph.run([1, 2], [1, 2])
    with pytest.raises(ValueError, match="m = 3, n = 2, but the graph needs sizes with m == n"):
        graph.run([1, 2, 3], [1, 2])


@pytest.mark.parametrize("x", [[1, 4, 2], [1, -4, 2], [-1, -4, -2]])
def test_the_median_of_what_a_mask_leaves(x):
    def fn(x):
        return mg.median(x[x > 0])

    assert_runs_as_eager(mg.Graph.trace(fn, mg.ones(3)), fn, np.array(x, "float32"))


def test_a_value_that_was_folded_away_comes_back_under_a_free_name():
    graph = mg.Graph.trace(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).eval(), floats(2, 3))
    (before_norm,) = graph.find(op="affine")
    graph.optimize(fold_norms=True)
    graph.add_output("before_norm", before_norm)
    names = [x.name for x in graph.find()]
    assert len(set(names)) == len(names)


def test_a_branch_on_a_dynamic_size_is_refused_outside_a_trace_too():
    x = mg.Graph().input("x", ["batch", 3])
    assert x.shape == ("batch", 3) == (x + 1).shape
    for branch in lambda n: 2 if n == 1 else 3, lambda n: 2 if n != 1 else 3:
        with pytest.raises(TypeError, match="not known until the graph runs"):
            branch(x.shape[0])


def test_a_check_of_sizes_goes_with_the_value_that_needs_it_whatever_the_line():
    graph = mg.Graph()
    x, y = graph.input("x", ["m", 2]), graph.input("y", ["n", 2])
    total, joined, top = x + y, mg.concatenate([x, y]), mg.topk(x, 2, 0).values
    for failing in lambda: x + y[:, :0], lambda: F.binary_cross_entropy(x, y[:, :1]):
        with pytest.raises(ValueError):
            failing()
    graph.add_output("joined", mg.concatenate([joined, y]))
    assert graph.run(floats(1, 2), floats(3, 2))["joined"].shape == (7, 2)
    for value, check in (total, "m == n"), (top, "2 <= m"):
        graph.add_output(check, value)
        with pytest.raises(ValueError, match=check):
            graph.run(floats(1, 2), floats(3 if value is total else 1, 2))


def test_a_copy_of_a_graph_takes_ops_on_its_sizes():
    graph = copy.deepcopy(mg.Graph.trace(mg.sin, floats(2), input_names=["x"], dynamic_axes={"x": [0]}))
    gc.collect()  # the original is gone
    graph.add_output("table", TABLE[: graph.inputs["x"].shape[0]])
    np.testing.assert_array_equal(graph.run(floats(5))["table"], TABLE.numpy()[:5])


def test_names_do_not_depend_on_the_module_that_traces(graph):
    class Tracer(nn.Sequential):
        def forward(self, x):
            return mg.Graph.trace(self[0], x)

    traced = Tracer(nn.Sequential(nn.ReLU(), nn.Linear(2, 2)))(floats(1, 2))
    assert [x.name for x in traced.find("1.*")] == ["1.weight", "1.bias", "1.affine"]


def test_a_generator_whose_draws_would_repeat_is_refused():
    def seeded(x):
        generator.seed(1)
        return x + generator.normal(size=2)

    generator = mg.random.Generator(0)
    with pytest.raises(TypeError, match="repeat those numbers"):
        mg.Graph.trace(lambda x: x + generator.normal(size=2), mg.ones(2))
    assert generator.normal(size=2).tolist() == mg.random.Generator(0).normal(size=2).tolist()
    for function in seeded, lambda x: x + mg.random.Generator(1).normal(size=2):
        assert mg.Graph.trace(function, mg.ones(2)).run([1, 1])["output"].tolist() == function(mg.ones(2)).tolist()
