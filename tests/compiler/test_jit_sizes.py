"""Once a size has varied, one program that is compiled for a bound serves the others."""

import tracemalloc

import numpy as np
import pytest
from jit_checks import assert_same, compilations, eager, run, strict, way

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn
from minigrad.compiler.frontend import budget, graphs
from minigrad.compiler.frontend.deferred import branches

EARLY = [20, 21, 22, 24, 14, 27, 18]  # three for programs of their own, and four that lead to a bound of 32
LATER = [13, 31, 32, 3, 17, 26]
AWKWARD = [0, 1, 2, 33]


def text(rng, length):
    return mg.tensor(rng.integers(7, size=(3, length))), mg.tensor(rng.integers(7, size=3 * length))


def recurrent():
    layers = nn.ModuleList([nn.Embedding(7, 4), nn.GRU(4, 4, batch_first=True, bidirectional=True), nn.Linear(8, 7)])

    def loss(ids, labels):
        return F.cross_entropy(layers[2](layers[1](layers[0](ids))[0]).reshape(-1, 7), labels)

    return layers, loss, text


def transformer():
    layers = nn.ModuleList([nn.Embedding(7, 8), nn.Embedding(40, 8), nn.LayerNorm(8), nn.Linear(8, 7)])

    def loss(ids, labels):
        x = layers[2](layers[0](ids) + layers[1].weight[: ids.shape[1]])
        x = x + F.dropout(F.scaled_dot_product_attention(x, x, x, is_causal=True), 0.25)
        return F.cross_entropy(layers[3](x).reshape(-1, 7), labels) + x[:, -1].var()

    return layers, loss, text


def message_passing():
    layers = nn.ModuleList([nn.Linear(3, 4), nn.BatchNorm1d(4)])

    def loss(x, sources, targets):
        x = layers[1](layers[0](x))
        return mg.scatter_add(x, mg.broadcast_to(targets[:, None], (len(targets), 4)), x[sources], 0).max()

    def draw(rng, nodes):
        return mg.tensor(rng.normal(size=(nodes, 3)), "float32"), *mg.tensor(
            rng.integers(nodes or 1, size=(2, 3 * nodes))
        )

    return layers, loss, draw


def selection():
    layer = nn.Linear(3, 3)

    def loss(x, chosen):
        out = x.copy()
        out[chosen] = mg.tanh(layer(x[chosen]))
        return (out**2).mean()

    def draw(rng, count):
        return mg.tensor(rng.normal(size=(40, 3)), "float32"), mg.tensor(rng.permutation(40) < count)

    return layer, loss, draw


@pytest.mark.native
@pytest.mark.parametrize("guarded", [True, pytest.param(False, marks=pytest.mark.large)])
@pytest.mark.parametrize(
    "make", [recurrent, selection, *[pytest.param(x, marks=pytest.mark.large) for x in (transformer, message_passing)]]
)
def test_training_on_many_sizes(make, guarded, monkeypatch):
    monkeypatch.setenv("MINIGRAD_CHECK_BUFFERS", str(int(guarded)))

    def program(jit):
        (model, loss_of, draw), rng = make(), np.random.default_rng(0)
        optimizer = mg.optim.SGD(model.parameters(), lr=0.05)

        @jit
        def step(*batch):
            optimizer.zero_grad()
            loss = loss_of(*batch)
            loss.backward()
            optimizer.step()
            return loss

        yield [step(*draw(rng, size)) for size in EARLY + EARLY[-4:] * 3]
        before = jit is not eager and compilations(step)
        for size in LATER:
            yield step(*draw(rng, size))
            assert jit is eager or (way(step), compilations(step)) == ("deferred", before), step.explain()
        for size in AWKWARD:
            try:
                yield step(*draw(rng, size))
            except (ValueError, IndexError) as error:
                yield str(error)
        yield model.state_dict()

    assert_same(run(program, strict), run(program, eager))


def settled(function, draw):
    jitted = strict(function)
    for size in EARLY + EARLY[-4:]:
        jitted(*draw(size))
    assert "for any sizes up to" in jitted.explain()
    return jitted


def test_results_and_errors_have_the_true_sizes():
    def draw(size, last=-1):
        return mg.arange(2.0 * size).reshape(2, size), mg.tensor([0, last])

    def function(x, at):
        return mg.sin(x), mg.cos(x)[:, at + 0 * x.argmax()]

    jitted = settled(function, draw)
    assert_same(jitted(*draw(15)), function(*draw(15)))
    with pytest.raises(IndexError, match="index 15 is out of bounds for axis 1 with size 15"):
        jitted(*draw(15, 15))


def test_sizes_that_do_not_come_back_are_forgotten(monkeypatch):
    monkeypatch.setattr(branches, "_ON_TRIAL", 10)
    made = []
    monkeypatch.setattr(branches.SizeBranch, "__init__", _noting(branches.SizeBranch.__init__, made))
    jitted = settled(lambda x: mg.sin(x).sum(), lambda size: [mg.ones(size)])
    for size in range(3, 14):
        assert_same(jitted(mg.ones(size)), mg.sin(mg.ones(size)).sum())
    assert len(made) >= 15 > 11 >= sum(each.key in each.siblings for each in made)


@pytest.mark.parametrize("is_graph", [False, True])
def test_the_index_tables_of_old_sizes_are_let_go(is_graph, monkeypatch):
    monkeypatch.setattr(branches, "_ON_TRIAL", 500)
    monkeypatch.setattr(graphs, "_KILOBYTES", 500)

    def function(x):
        return mg.sin(x).ravel().max()

    graph = mg.Graph.trace(function, mg.ones((1000, 9)), input_names=["x"], dynamic_axes={"x": [1]})
    jitted = mg.jit(graph) if is_graph else strict(function)
    for size in EARLY + EARLY[-4:]:
        jitted(mg.ones((1000, size)))
    tracemalloc.start()
    for size in 15, 16, 17, 19, 23, 25, 26, 28, 29, 30, 31:  # each has a table of 256 kB
        jitted(mg.ones((1000, size)))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert "for any sizes" in jitted.explain() and held < 1_700_000


def test_a_scan_takes_no_step_that_could_fail_in_the_padding():
    def function(x):
        return mg.scan(lambda at, row: (at + 1, x[at] * row), mg.tensor(0), x)[1]

    jitted = strict(function)
    for size in 20, 21, 22, 24, 17, 27, 18, 23, 25, 19:
        x = mg.random.normal(size=(size, 3))
        assert_same(jitted(x), x * x)
    assert "for any sizes" in jitted.explain()


def test_an_empty_batch_does_not_keep_a_graph_from_its_bound():
    jitted = mg.jit(mg.Graph.trace(mg.sin, mg.ones(9), input_names=["x"], dynamic_axes={"x": [0]}))
    for size in 20, 21, 22, 0, 24, 14:
        jitted(mg.ones(size))
    assert "for any sizes" in jitted.explain()


def _noting(init, made):
    return lambda self, *arguments: made.append(self) or init(self, *arguments)


def test_a_graph_with_dynamic_axes():
    model = nn.Sequential(nn.Conv1d(2, 3, 3, 2, 1), nn.ReLU(), nn.Softmax(-1))
    graph = mg.Graph.trace(model, mg.ones((2, 2, 9)), input_names=["x"], dynamic_axes={"x": [2]})
    jitted = mg.jit(graph)
    for size in EARLY + LATER + [1, 33]:
        x = mg.random.normal(size=(2, 2, size))
        assert_same(jitted(x), graph.run(x))
        assert size not in LATER or "for any sizes" in jitted.explain()


@pytest.mark.parametrize("is_closed", [True, False])
def test_a_size_that_keeps_coming_earns_a_program_of_its_own(is_closed, monkeypatch):
    jitted = settled(lambda x: mg.exp(x).sum() if is_closed else mg.exp(x).sum().item(), lambda size: [mg.zeros(size)])
    monkeypatch.setattr(budget, "_MARKUP", 1e-7)
    assert [float(jitted(mg.zeros(25))) for _ in range(12)] == [25] * 12
    assert "for any sizes" not in jitted.explain() and way(jitted) == ("whole" if is_closed else "deferred")


@pytest.mark.parametrize(("width", "expected"), [(1, "eagerly"), (40_000, "deferred")])
def test_only_a_call_that_is_long_enough_to_gain_gets_a_bound(width, expected):
    jitted = mg.jit(lambda x: mg.exp(x).sum())
    for size in EARLY + EARLY[-4:]:
        assert jitted(mg.zeros((size, width))) == size * width
    assert way(jitted) == expected
