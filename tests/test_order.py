"""`sort` and `topk` against Python's `sorted`."""

import numpy as np
import op_cases
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.testing import assert_array_equal

import minigrad as mg

TYPES = ["bool", *[f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)], "f2", "f4", "f8"]


@st.composite
def arrays_with_axes(draw):
    """Drawn from a few values, so that ties are the rule."""
    dtype = np.dtype(draw(st.sampled_from(TYPES)))
    pool = draw(st.lists(hnp.from_dtype(dtype), min_size=1, max_size=6))
    if dtype.kind == "f":
        pool += draw(st.lists(st.sampled_from([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0]), max_size=4))
    shape = draw(st.lists(st.sampled_from([5, 9, 2, 3, 1, 0]), min_size=1, max_size=3))
    x = np.random.default_rng(draw(st.integers(0, 99))).choice(np.array(pool, dtype), shape)
    return x, draw(st.sampled_from([*range(-x.ndim, x.ndim), None]))


def assert_results(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert_array_equal(a.numpy(), b, strict=True)


@settings(max_examples=200)
@given(arrays_with_axes(), st.booleans())
def test_sort(case, descending):
    x, axis = case
    assert_results(mg.sort(mg.tensor(x), axis, descending=descending), op_cases.sort(x, axis, descending))


OPTIONS = st.fixed_dictionaries(
    {"descending": st.booleans(), "kth_only": st.booleans(), "overflow": st.sampled_from(["pad", "clamp", "error"])}
)


@settings(max_examples=400)
@given(arrays_with_axes(), st.integers(-4, 4) | st.integers(-12, 12), OPTIONS, st.sampled_from([int, mg.tensor]))
def test_topk(case, k, options, spelling):
    array, axis = case
    x = mg.tensor(array, requires_grad=array.dtype.kind == "f")
    try:
        expected = op_cases.topk(array, k, axis, flat_indices=True, **options)
    except (ValueError, IndexError):
        with pytest.raises(ValueError, match=f"topk.*k={k}"):
            mg.topk(x, spelling(k), axis, **options)
        return
    result = mg.topk(x, spelling(k), axis, flat_indices=True, **options)
    assert_results(result, expected)
    if x.requires_grad:
        result.values.backward(mg.ones_like(result.values))
        assert_array_equal(x.grad.numpy().ravel(), np.isin(np.arange(x.size), expected[2]))


@settings(max_examples=20)
@given(st.sampled_from(TYPES), st.sampled_from([1, 100, 10_001, -12_000, 29_999, 40_000]), st.sampled_from([0, 1]))
def test_topk_of_long_rows(dtype, k, axis):
    x = np.random.default_rng(0).integers(-500, 500, (30_000, 2)).astype(dtype).swapaxes(0, axis)
    if x.dtype.kind == "f":
        x[x == 7] = np.nan
    assert_results(mg.topk(x, k, axis, overflow="pad"), op_cases.topk(x, k, axis, overflow="pad"))


def test_unsorted_topk_gives_the_same_elements():
    values, indices = mg.topk([4, 9, 1, 9, 7, 4, 0], mg.tensor([4]), sorted=False)
    assert sorted(zip(indices.tolist(), values.tolist())) == [(0, 4), (1, 9), (3, 9), (4, 7)]


def test_numpy_sort_gives_the_values_alone():
    x = mg.tensor([3.0, 1.0, 2.0], requires_grad=True)
    np.sort(x).backward([10, 20, 30])
    assert (np.sort(x).tolist(), np.argsort(x).tolist(), x.grad.tolist()) == ([1, 2, 3], [1, 2, 0], [30, 10, 20])


def test_topk_of_a_slice_does_not_copy_the_source(allocated):
    x = mg.zeros((1000, 1000), requires_grad=True)
    assert allocated(lambda: mg.topk(x[:, 3], 5)) < x.size
