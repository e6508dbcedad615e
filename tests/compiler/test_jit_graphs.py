"""`jit` of a graph gives what `run` does."""

import numpy as np
import pytest
from jit_checks import assert_identical, assert_same

import minigrad as mg
from minigrad import nn
from minigrad.compiler.frontend import graphs


def rows(count, width=4):
    return np.random.default_rng(count).normal(size=(count, width)).astype(np.float32)


def classifier():
    model = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.ReLU(), nn.Linear(6, 2))
    function = lambda x: (model(x).reshape(2 * x.shape[0]) / x.shape[0], x)  # noqa: E731
    return mg.Graph.trace(function, mg.tensor(rows(3)), output_names=["y", "same"], dynamic_axes={"x": [0]})


def test_each_size_is_compiled_once_into_a_bounded_cache(monkeypatch):
    built, build = [], graphs.build
    monkeypatch.setattr(graphs, "build", lambda graph, _: built.append(graph.inputs[0].shape[0]) or build(graph, {}))
    monkeypatch.setattr(graphs, "_SIZES", 2)
    graph, counts = classifier(), (3, 5, 3, 0, 3, 5)
    fast = mg.jit(graph)
    assert_same([fast(x=rows(n)[::-1]) for n in counts], [graph.run(rows(n)[::-1]) for n in counts])
    assert built == [3, 5, 0, 5]


@pytest.mark.native
def test_explain():
    fast = mg.jit(classifier())
    assert "not compiled" in fast.explain()
    fast(rows(2))
    assert "multiply sum" in fast.explain() and "NumPy" not in fast.explain()


def test_it_follows_edits():
    graph = mg.Graph()
    x, fast = graph.input("x", [2]), mg.jit(graph)
    assert fast([1, 2]) == {}
    graph.add_output("y", (double := x * 2) + 1)
    assert fast([1, 2])["y"].tolist() == [3, 5]
    graph.replace(double, x * graph.input("z", []))
    graph.add_output("constant", graph.constant([7.0]))
    graph.optimize()
    assert_identical(fast([1, 2], 10), {"y": np.float32([11, 21]), "constant": np.float32([7])})
    graph.remove_output("y")
    assert list(fast([1, 2], 10)) == ["constant"]


def test_sizes_that_depend_on_the_data():
    def function(x):
        kept = x[mg.tanh(x) > 0]
        return kept * 2, mg.exp(x) + kept.sum()

    graph = mg.Graph.trace(function, mg.tensor(rows(3)), dynamic_axes={"x": [0]})
    fast = mg.jit(graph)
    for x in rows(3), -rows(3), -abs(rows(3)), rows(6):
        assert_same(fast(x), graph.run(x))


def test_sources_and_sinks_are_called_once_a_run_and_in_order():
    graph, queue = mg.Graph(), [rows(2)]
    first = graph.source(queue.pop, [None, 4])
    graph.sink(queue.append, mg.concatenate([first, first + 1]))
    graph.add_output("size", mg.ones_like(graph.source(lambda: queue[0], [None, 4])).sum())
    fast = mg.jit(graph)
    assert [fast()["size"] for _ in range(3)] == [16, 32, 64] and len(queue) == 1


@pytest.mark.parametrize(
    ("table", "index", "error"),
    [
        (rows(3), [3], IndexError),
        (rows(0), [0], IndexError),
        (rows(3, 5), [0], ValueError),
        (rows(3).astype(float), [0], TypeError),
    ],
)
def test_it_refuses_what_run_does(table, index, error):
    graph = mg.Graph()
    graph.add_output("y", graph.input("table", [None, 4])[graph.input("index", [None], "int64")])
    messages = []
    for call in graph.run, mg.jit(graph):
        with pytest.raises(error) as caught:
            call(table, index)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]
