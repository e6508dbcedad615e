"""Reads and writes at any index, and broadcasting, against NumPy."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.testing import assert_array_equal

import minigrad as mg
from minigrad.testing import strategies


def counting(shape, start=0):
    return np.arange(start, start + math.prod(shape), dtype=float).reshape(shape)


@st.composite
def indexed_shapes(draw):
    """A shape and an index into it, which now and then is one that NumPy refuses."""
    shape = tuple(draw(st.lists(st.sampled_from([3, 2, 4, 1, 3, 2, 0]), max_size=4)))
    return shape, draw(strategies.indices(shape, valid=False))


def spelled(index, spelling):
    return tuple(spelling(part) if isinstance(part, np.ndarray) and part.size else part for part in index)


SPELLINGS = st.sampled_from([np.array, mg.tensor, np.ndarray.tolist])
REFUSALS = IndexError, DeprecationWarning  # older NumPy only warns of a bad index if the result is empty


@settings(max_examples=400)
@given(indexed_shapes(), SPELLINGS)
def test_read(case, spelling):
    shape, index = case
    x = mg.tensor(counting(shape), requires_grad=True)
    try:
        sources = np.asarray(counting(shape)[index])
    except REFUSALS as refusal:
        with pytest.raises((IndexError, type(refusal))):
            x[spelled(index, spelling)]
        return
    y, weights = x[spelled(index, spelling)], counting(sources.shape, 1)
    assert_array_equal(y.numpy(), sources, strict=True)
    expected = np.bincount(sources.ravel().astype(int), weights.ravel(), x.size).reshape(shape)
    for create_graph in (True, False):
        assert_array_equal(mg.gradients(y, x, weights, create_graph=create_graph)[0].numpy(), expected)


@settings(max_examples=400)
@given(indexed_shapes(), SPELLINGS, st.data())
def test_write(case, spelling, data):
    shape, index = case
    x = mg.tensor(counting(shape), requires_grad=True)
    y = x.copy()
    try:
        targets = np.asarray(counting(shape)[index]).astype(int)
    except REFUSALS as refusal:
        with pytest.raises((IndexError, type(refusal))):
            y[spelled(index, spelling)] = 1
        assert_array_equal(y.numpy(), counting(shape))
        return
    sizes = [data.draw(st.sampled_from([size, size, 1])) for size in targets.shape]
    v = mg.tensor(counting(sizes[data.draw(st.integers(0, len(sizes))) :], x.size), requires_grad=True)
    # Each element of `x` and `v` is its own serial number, so the result shows where it came from.
    sources = counting(shape)
    for target, value in zip(targets.flat, np.broadcast_to(v.numpy(), targets.shape).flat):
        sources.flat[target] = value
    y[spelled(index, spelling)] = v
    assert_array_equal(y.numpy(), sources, strict=True)
    weights = counting(shape, 1)
    expected = np.bincount(sources.ravel().astype(int), weights.ravel(), x.size + v.size)
    for create_graph in (True, False):
        grads = mg.gradients(y, [x, v], weights, create_graph=create_graph)
        assert_array_equal(np.concatenate([grad.numpy().ravel() for grad in grads]), expected)


@given(hnp.mutually_broadcastable_shapes(num_shapes=3, max_dims=4, min_side=0, max_side=3))
def test_broadcasting(shapes):
    arrays = [counting(shape) for shape in shapes.input_shapes]
    a, b, c = tensors = [mg.tensor(array, requires_grad=True) for array in arrays]
    y, weights = a * b - c, counting(shapes.result_shape, 1)
    assert_array_equal(y.numpy(), np.asarray(arrays[0] * arrays[1] - arrays[2]), strict=True)
    for array, slope, grad in zip(arrays, (arrays[1], arrays[0], -1), mg.gradients(y, tensors, weights)):
        places = np.broadcast_to(array, y.shape).ravel().astype(int)
        expected = np.bincount(places, np.ravel(weights * slope), array.size).reshape(array.shape)
        assert_array_equal(grad.numpy(), expected.astype(float), strict=True)


def test_a_large_broadcast_stays_one(allocated):
    x = mg.broadcast_to(mg.arange(4.0), (10**6, 4))
    results = []
    assert allocated(lambda: results.append(mg.where(x > 1, mg.exp(x) * 2, x).astype("float64"))) < 10**5
    assert results[0][-1].tolist() == pytest.approx([0, 1, 2 * math.e**2, 2 * math.e**3])


@pytest.mark.parametrize(
    "index",
    [
        np.s_[:, [3, 0], 1],
        np.s_[5::2, None, [[1], [2]]],
        np.s_[[7, 7]],
        np.s_[..., [2, -1]],
        np.s_[:0, [1]],
        np.s_[:, [True, False, True, True]],
        np.s_[3, np.broadcast_to([1, 2], (10**5, 2))],
    ],
)
def test_a_large_broadcast_stays_one_through_indexing(index, allocated):
    x, results = mg.broadcast_to(mg.tensor(counting((4, 3))), (10**5, 4, 3)), []
    assert allocated(lambda: results.append(x[index])) < 10**5
    assert_array_equal(results[0].numpy(), x.numpy()[index], strict=True)


def test_an_empty_ellipsis_keeps_arrays_apart_in_a_large_broadcast():
    x = np.broadcast_to(counting((4, 3)), (10**4, 4, 3))
    assert_array_equal(mg.tensor(x)[:, [0, 1], ..., [2, 0]].numpy(), x[:, [0, 1], ..., [2, 0]], strict=True)


def test_the_gradient_of_many_repeated_reads_keeps_every_term():
    x = mg.zeros(3, requires_grad=True)
    assert mg.gradients((0.1 * x[np.ones(10**6, int)]).sum(), x)[0].tolist() == [0, 10**5, 0]


def read_rows(x):
    return sum((row * row).sum() for row in x)


def gather_rows(x):
    return sum(x[[i, i]].sum() for i in range(len(x)))


def unstack_rows(x):
    return mg.stack([row * row for row in mg.unstack(x)]).sum()


def split_rows(x):
    return mg.concatenate([row * row for row in mg.split(x, len(x))]).sum()


def write_rows(x):
    y = mg.zeros_like(x)
    for i, row in enumerate(x):
        y[i] = 2 * row
    return y.sum()


def recur_over_rows(x):
    y = x.copy()
    for i in range(1, len(x)):
        y[i] += mg.tanh(y[i - 1]) * y[i - 1]
    return y.sum()


def overwrite_rows(x):
    y = x.copy()
    for i in range(1, len(x)):
        y[i] = mg.tanh(y[i - 1])
    return y.sum()


READING, WRITING = [read_rows, gather_rows, unstack_rows, split_rows], [write_rows, recur_over_rows, overwrite_rows]


@pytest.mark.parametrize("loop", READING + WRITING)
@pytest.mark.parametrize(("dtype", "create_graph"), [("float32", False), ("float32", True), ("float16", False)])
@pytest.mark.sampled(2)
def test_a_loop_over_rows_is_linear(loop, dtype, create_graph, allocated):
    def cost(rows):
        x = mg.zeros((rows, 4096), dtype, requires_grad=True)
        return allocated(lambda: loop(x).backward(create_graph=create_graph))

    assert cost(40) < 5 * cost(10)  # 16 times, were it quadratic
