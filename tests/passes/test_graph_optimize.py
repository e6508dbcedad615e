"""`graph.optimize`, and drawing a graph."""

import copy
import io
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx_checks import assert_agrees, exported, model_of

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def ops(graph):
    return [node.op._name for node in graph._form.nodes]


def optimized(graph, *inputs):
    """The ops that are left, once the results are seen to be the same."""
    before = graph.run(*inputs)
    graph.optimize()
    np.testing.assert_equal(graph.run(*inputs), before)
    assert list(graph.outputs) == list(before)
    return ops(graph)


def test_dead_code_repeats_and_constants():
    graph = mg.Graph()
    x, unused = graph.input("x", [None, 2]), graph.input("unused", [])
    scale = mg.exp(graph.constant([1.0, 2.0]))
    scale.name = "scale"
    graph.add_output("a", mg.sin(x + np.float32([1, 2])) * scale)
    graph.add_output("b", mg.sin(x + np.float32([1, 2])))
    graph.add_output("fixed", scale + 1)
    graph.add_output("dead", x[x > unused])
    graph.remove_output("dead")
    assert optimized(graph, normal(3, 2), 0) == ["add", "sin", "multiply"]
    assert len(graph.find("scale", op="constant")) == 1
    graph.add_output("later", scale * x)
    assert_array_equal(graph.run(np.ones((1, 2), "float32"), 0)["later"][0], np.exp(np.float32([1, 2])))


def test_zeros_of_either_sign_stay_apart():
    graph = mg.Graph.trace(lambda x: [mg.copysign(x, np.float32([zero])) for zero in (0.0, -0.0)], normal(2))
    assert optimized(graph, normal(2)) == ["copysign", "copysign"]


def test_sizes_that_depend_on_the_data_are_still_found():
    graph = mg.Graph.trace(lambda x: (x[x > 0].reshape(-1, 1), x * x[x > 0].shape[0]), normal(9))
    assert optimized(graph, normal(9)).count("greater") == 1


def test_equal_factors_stay_two_arrays():
    graph = mg.Graph.trace(lambda x: mg.exp(x) @ mg.exp(x).T, normal(33, 300))
    assert optimized(graph, normal(33, 300)).count("exp") == 2


def test_folded_constants_keep_their_layout_in_a_file():
    graph = mg.Graph()
    x, weight = graph.input("x", [70, 90]), graph.constant(normal(90, 70))
    graph.add_output("turned", (x * mg.exp(weight.T)).sum(axis=0) + x[0] @ weight.T.T @ weight.T)
    graph.add_output("strided", x[0, :45] @ weight[::2, ::-1])
    before = graph.run(normal(70, 90))
    assert "exp" not in optimized(graph, normal(70, 90))
    graph.save(file := io.BytesIO())
    np.testing.assert_equal(mg.Graph.load(io.BytesIO(file.getvalue())).run(normal(70, 90)), before)


class Tied(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.embedding, self.linear, self.head = nn.Embedding(200, 32), nn.Linear(32, 200, bias=False), head
        self.linear.weight = self.embedding.weight

    def forward(self, ids):
        return self.head(self, self.embedding(ids))


HEADS = {
    "linear": lambda model, h: model.linear(h),
    "transposed": lambda model, h: h @ model.embedding.weight.T,
    "detached": lambda model, h: h @ model.embedding.weight.detach().T,
    "copied": lambda model, h: h @ model.embedding.weight.T.copy(),
    "cast": lambda model, h: h.astype("float64") @ model.embedding.weight.astype("float64").T,
    "sliced": lambda model, h: h @ model.embedding.weight[1:].T,
    "strided": lambda model, h: h[:, ::2] @ model.embedding.weight.T[::2],
    "reshaped": lambda model, h: h @ model.embedding.weight.T.reshape(-1).reshape(32, 200),
    "einsum": lambda model, h: mg.einsum("bd,vd->bv", h, model.embedding.weight),
}


@pytest.mark.parametrize(
    ("head", "is_traced"), [*[(head, True) for head in HEADS], ("linear", False), ("transposed", False)]
)
def test_a_tied_weight_is_stored_once(head, is_traced):
    model, ids = Tied(HEADS[head]), np.array([3, 199, 0])
    if is_traced:
        graph = mg.Graph.trace(model, ids)
    else:
        graph = mg.Graph()
        graph.add_output("output", model(graph.input("ids", [3], "int64")))
    expected = model(ids).detach()
    for _ in range(3):
        graph.save(file := io.BytesIO())
        assert max(file.tell(), model_of(graph).ByteSize()) < 1.3 * 200 * 32 * 4
        graph = mg.Graph.load(io.BytesIO(file.getvalue()))
        assert_array_equal(graph.run(ids)["output"], expected.numpy())
        assert_agrees(exported(graph), [ids], expected)
        graph.optimize()


def test_views_that_are_no_second_copy_are_folded():
    weight = mg.tensor(normal(6, 4))
    graph = mg.Graph.trace(lambda x: x @ weight[:3].T + x @ weight[3:].T, normal(2, 4))
    assert optimized(graph, normal(2, 4)) == ["matmul", "matmul", "add"]


def test_an_array_is_one_constant_until_it_changes():
    def function(x):
        cube = np.arange(8, dtype="float32").reshape(2, 2, 2).transpose(0, 2, 1)
        results = [x * cube, x * cube.transpose(1, 2, 0), x * cube]
        cube[0, 1] = -0.0
        return [*results, x * cube]

    graph = mg.Graph.trace(function, normal(2))
    assert len(graph.find(op="constant")) == 2
    np.testing.assert_equal(list(copy.deepcopy(graph).run(normal(2)).values()), function(normal(2)))


def test_a_huge_result_is_not_folded():
    graph = mg.Graph()
    line = graph.constant(normal(10**5))
    graph.add_output("table", line[:, None] + line)
    graph.add_output("repeated", mg.broadcast_to(line, (10**5, 10**5)))
    graph.optimize()
    assert ops(graph) == ["add", "broadcast_to"]


def test_sources_sinks_and_custom_ops_all_still_run():
    calls = []

    class Noted(mg.Op):
        def forward(self, x):
            calls.append("op")
            return x + 1

    graph = mg.Graph()
    one, sources = graph.constant(1.0), [graph.source(lambda: calls.append("source") or 1.0, []) for _ in range(2)]
    graph.add_output("y", Noted()(one) + Noted()(one) + sum(sources))
    graph.sink(lambda _: calls.append("sink"), one + 1)
    calls.clear()
    graph.optimize()
    assert not calls
    assert graph.run()["y"] == 6
    assert sorted(calls) == ["op", "op", "sink", "source", "source"]


def test_random_numbers_are_still_drawn_anew():
    graph = mg.Graph.trace(lambda x: F.dropout(x) + 2 * F.dropout(x), normal(9))

    def draws():
        mg.random.seed(0)
        return [graph.run(normal(9)) for _ in range(2)]

    before = draws()
    graph.optimize()
    np.testing.assert_equal(draws(), before)


def test_an_error_among_constants_is_left_to_the_run():
    graph = mg.Graph()
    graph.add_output("y", graph.constant([1.0])[graph.constant([5])])
    graph.optimize()
    with pytest.raises(IndexError):
        graph.run()


def test_jit_keeps_the_check_of_an_unused_power_of_integers():
    first = mg.jit(lambda x, n: (x**n, x)[1], strict=True)
    assert first(mg.tensor([2]), mg.tensor([3])).tolist() == [2]
    with pytest.raises(ValueError, match="negative integer powers"):
        first(mg.tensor([2]), mg.tensor([-1]))


def with_norm(layer, channels, shape):
    model = nn.Sequential(layer, (nn.BatchNorm2d if len(shape) == 4 else nn.BatchNorm1d)(channels, momentum=1))
    for parameter in model[1].parameters():
        nn.init.normal_(parameter)
    model(normal(*shape) + 1)
    return model.eval()


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    ("make", "options", "shape", "folds"),
    [
        (nn.Linear, {}, (5, 4), True),
        (nn.Linear, {}, (5, 6, 4), False),  # the norm runs along another axis than the features
        (nn.Conv1d, {"kernel_size": 2}, (5, 4, 7), True),
        (nn.Conv2d, {"kernel_size": 3, "groups": 2, "padding": 1}, (5, 4, 6, 6), True),
        (nn.ConvTranspose2d, {"kernel_size": 3, "groups": 2, "stride": 2}, (5, 4, 3, 3), True),
    ],
)
def test_folding_norms(make, options, shape, folds, bias):
    model, x = with_norm(make(4, 6, bias=bias, **options), 6, shape), normal(*shape)
    graph = mg.Graph.trace(model, x[:2], input_names=["x"], output_names=["y"], dynamic_axes={"x": [0]})
    assert "batch_norm" in optimized(graph, x)
    graph.optimize(fold_norms=True)
    assert ("batch_norm" not in ops(graph)) == folds
    assert_allclose(graph.run(x)["y"], model(x).numpy(), rtol=1e-4, atol=1e-5)


def test_a_norm_stays_if_the_layer_has_another_user_and_shared_weights_stay_too():
    model, x = with_norm(nn.Linear(4, 6), 6, (5, 4)), normal(5, 4)

    def function(x):
        hidden = model[0](x)
        return model[1](hidden), F.relu(hidden), model[1](model(2 * x))

    graph = mg.Graph.trace(function, x)
    graph.optimize(fold_norms=True)
    assert ops(graph).count("batch_norm") == 2
    for result, expected in zip(graph.run(x).values(), function(mg.tensor(x)), strict=True):
        assert_allclose(result, expected.numpy(), rtol=1e-4, atol=1e-5)
    names = [x.name for x in graph.find()]
    assert len(set(names)) == len(names)


def test_drawing_a_graph():
    graph = mg.Graph()
    x = graph.input('say "x"', ["batch", 2])
    graph.add_output("y", (x * graph.constant([1.0, 2.0], name="w")).sum(axis=1) + 3)
    text = mg.to_dot(graph)
    labels = [label.split(r"\n")[0] for label in re.findall(r'^  n\d+ \[label="(.*?[^\\])"', text, re.MULTILINE)]
    assert labels == [r"say \"x\"", "w", "multiply", "sum", "3.0", "add", "y"]
    assert re.findall(r"n(\d) -> n(\d)", text) == [tuple(pair) for pair in ["02", "12", "23", "35", "45", "56"]]
    assert 'n0 -> n2 [label="float32 (batch, 2)"]' in text
