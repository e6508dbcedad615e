"""A padded graph computes the true one whatever its padding holds, and is the same graph at other sizes."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from op_cases import CASES
from op_cases.makers import Data, N

import minigrad as mg
import minigrad.nn.functional as F
from minigrad.core.interpreter import run
from minigrad.passes.padding.builder import Unpaddable
from minigrad.passes.padding.graphs import Examples, form, pad, simplified
from minigrad.transforms.control.bodies import interned
from minigrad.transforms.staging import stage


def with_gradients(function, differentiable=True):
    def outcome(*inputs):
        inputs = [x.detach().requires_grad_(x.dtype.kind == "f") for x in inputs]
        results = function(*inputs)
        results = list(results) if isinstance(results, tuple) else [results]
        scores = [mg.sin(y).sum() for y in results if y.requires_grad and differentiable]
        floats = [x for x in inputs if x.requires_grad]
        return [*results, *(mg.gradients(sum(scores), floats, zeros=True) if scores else ())]

    return outcome


def run_padded(padded, arrays, shapes):
    """With values in the padding that would show in any result, and that no index may have."""
    inputs = [np.full(x.shape, np.nan if x.dtype.kind in "fc" else 99).astype(x.dtype) for x in padded.graph.inputs]
    for target, x in zip(inputs, arrays):
        target[tuple(map(slice, x.shape))] = x
    results = run(padded.graph, [*inputs[: len(arrays)], *padded.given])
    return [np.asarray(y)[tuple(map(slice, shape))] for y, shape in zip(results, shapes, strict=True)]


def padded_graphs(function, arrays_for, sizes, seen=(6, 9, 11)):
    """The distinct padded graphs at some sizes. Each is compared with eager mode."""
    graphs = {n: simplified(stage(function, arrays_for(n)).graph) for n in seen}
    if len({form(graphs[n]) for n in seen}) > 1:
        raise Unpaddable("its ops depend on the size")
    if not all(x.size for node in graphs[seen[0]].nodes for x in (*node.inputs, *node.outputs)):
        raise Unpaddable("it has an empty value")
    examples, distinct = Examples([graphs[n] for n in seen]), set()
    for n in sizes:
        try:
            graph = simplified(stage(function, arrays_for(n)).graph)
        except (ValueError, IndexError):  # too small for the function
            continue
        if form(graph) == form(graphs[seen[0]]) and all(y.size for node in graph.nodes for y in node.outputs):
            padded = pad(graph, examples, lambda past: max(past) + 2)
            expected = [y.numpy() for y in function(*map(mg.tensor, arrays_for(n)))]
            for y, wanted in zip(run_padded(padded, arrays_for(n), [y.shape for y in expected]), expected):
                np.testing.assert_allclose(y, wanted, rtol=1e-6, atol=1e-8, strict=True)
            distinct |= {interned(padded.graph)} if n >= min(seen) else set()
    return distinct


SIZED = [case for case in CASES if case.fixed_size and any(type(x) is Data and N in x.shape for x in case.inputs)]


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=pytest.mark.large if at % 12 else ()) for at, case in enumerate(SIZED)],
    ids=lambda case: case.name,
)
def test_the_table_of_ops(case):
    dtype = {"f": "float64", "i": "int64", "b": "bool"}[case.kinds[0]]
    function = with_gradients(case.function, case.differentiable)
    try:
        stage(function, case.arrays(dtype, 6))
    except (ValueError, IndexError, TypeError):
        pytest.skip("the case is for one size")
    try:
        assert len(padded_graphs(function, lambda n: case.arrays(dtype, n), (1, 2, 7, 10))) == 1
    except Unpaddable as reason:
        pytest.skip(f"it has no padded form: {reason}")


def assigned(x, index, values):
    x = x.copy()
    x[index] = values
    return x


def rows(x):
    return np.arange(2 * len(x)) ** 2 % (2 * len(x)) - len(x)


# Each takes and gives three axes.
STEPS = {
    "rotate axes": lambda x: x.transpose(1, 2, 0),
    "swap axes": lambda x: x.swapaxes(0, 1),
    "join axes": lambda x: x.reshape(-1, 1, x.shape[2]),
    "join and split": lambda x: mg.cumsum(x.ravel()).reshape(x.shape[::-1]),
    "reverse": lambda x: x[::-1],
    "stride": lambda x: x[:, ::2],
    "last": lambda x: x * x[-1],
    "second half": lambda x: x[len(x) // 2 :],
    "difference": lambda x: mg.diff(x, axis=0, prepend=x[:1]),
    "concatenate": lambda x: mg.concatenate([x, x[:1], mg.cos(x)]),
    "roll": lambda x: mg.roll(x, 1, 0),
    "pad": lambda x: mg.pad(x, ((1, 2), (0, 0), (0, 1)), constant_values=0.5),
    "pad in front": lambda x: mg.pad(x, ((max(12 - len(x), 0), 0), (x.shape[2], 1), (0, 0)), constant_values=0.5),
    "gather": lambda x: x[rows(x)],
    "gather apart": lambda x: x[rows(x), :, -1][None],
    "scatter": lambda x: assigned(x, rows(x), mg.concatenate([x, -x])),
    "write the end": lambda x: assigned(x, (slice(None), -1), x[:, 0] * 2),
    "write a half": lambda x: assigned(x, slice(len(x) // 2, None), 0.25),
    "centre": lambda x: x - x.mean(0),
    "extremes": lambda x: x.max(0) + x.argmin(1)[:, None] + x,
    "softmax": lambda x: F.softmax(x, 0),
    "cumsum": lambda x: mg.cumsum(x, 0, reverse=True),
    "cumprod": lambda x: mg.cumprod(mg.cos(x), 0) + mg.cummax(x, 0),
    "sort": lambda x: mg.sort(x, 0).values,
    "topk": lambda x: x + mg.topk(x, 1, 1).values,
    "product": lambda x: mg.tanh(x @ x.mT),
    "solve": lambda x: mg.linalg.solve(mg.tanh(x[0, 0, 0]) + 3 * np.eye(2), mg.stack([x.sum(1), x.max(1)], 1)),
    "search": lambda x: x + mg.searchsorted(mg.sort(x[:, 0, 0]).values, mg.where(x > 1, np.nan, x), "right"),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "labels": lambda x: x * F.cross_entropy(x[0], np.arange(x.shape[1]) % x.shape[2]),
    "convolution": lambda x: F.conv1d(x.reshape(-1, 1, x.shape[2]), np.cos(np.ones((2, 1, 3)).cumsum(2)), None, 2, 1),
    "scan": lambda x: mg.scan(lambda h, row: (mg.tanh(h + row - h.mean()), h), x[0], x)[1],
    "scan with a counter": lambda x: mg.scan(lambda at, row: (at + 1, x[at] * row), mg.tensor(0), x)[1],
    "cond": lambda x: mg.cond(x.sum() > 0, lambda: x - x.max(), lambda: x[::-1]),
}


def check_steps(names, shape_for):
    def function(x):
        for name in names:
            x = STEPS[name](x)
        return x

    def arrays_for(n):
        return [np.random.default_rng(n).normal(size=shape_for(n))]

    return padded_graphs(with_gradients(function), arrays_for, (1, 3, 7, 10))


SHAPES = [lambda n: (n, 2, 3), lambda n: (2, n, 3), lambda n: (n, n + 1, 2), lambda n: (3, 2, n)]


@pytest.mark.parametrize("name", STEPS)
def test_one_graph_serves_all_sizes(name):
    for shape_for in SHAPES[2:]:
        assert len(check_steps([name], shape_for)) == 1


@pytest.mark.parametrize("examples", [15, pytest.param(150, marks=pytest.mark.large)])
def test_random_programs(examples):
    @settings(max_examples=examples, derandomize=True, deadline=None, database=None)
    @given(st.lists(st.sampled_from(list(STEPS)), min_size=2, max_size=4), st.sampled_from(SHAPES))
    def check(names, shape_for):
        with contextlib.suppress(Unpaddable):
            check_steps(names, shape_for)

    check()


@pytest.mark.parametrize("wrong", [7, -8, 11])
def test_an_index_in_the_padding_is_out_of_range(wrong):
    def graph(n):
        return simplified(stage(lambda x, at: x[at], [np.zeros(n), np.zeros(2, int)]).graph)

    padded = pad(graph(7), Examples([graph(6), graph(9)]), lambda past: 12)
    assert run_padded(padded, [np.arange(7.0), np.array([-1, -7])], [(2,)])[0].tolist() == [6, 0]
    with pytest.raises(IndexError):
        run_padded(padded, [np.arange(7.0), np.array([0, wrong])], [(2,)])
