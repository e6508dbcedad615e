"""`sort` and `topk` against Python's `sorted`."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.testing import assert_array_equal
from op_cases import core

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
    assert_results(mg.sort(mg.tensor(x), axis, descending=descending), core.sort(x, axis, descending))


OPTIONS = st.fixed_dictionaries(
    {"descending": st.booleans(), "kth_only": st.booleans(), "overflow": st.sampled_from(["pad", "clamp", "error"])}
)


@settings(max_examples=400)
@given(arrays_with_axes(), st.integers(-4, 4) | st.integers(-12, 12), OPTIONS, st.sampled_from([int, mg.tensor]))
def test_topk(case, k, options, spelling):
    array, axis = case
    x = mg.tensor(array, requires_grad=array.dtype.kind == "f")
    try:
        expected = core.topk(array, k, axis, flat_indices=True, **options)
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
    assert_results(mg.topk(x, k, axis, overflow="pad"), core.topk(x, k, axis, overflow="pad"))


@settings(max_examples=40)
@given(st.sampled_from(["f4", "f8", "f2", "i4", "u2"]), st.integers(-40, 40), st.integers(0, 1), st.integers(0, 99))
def test_a_few_of_many_with_ties_and_nan_among_them(dtype, k, axis, seed):
    """The rare tie, unlike one everywhere, leaves the search by groups in use."""
    rng = np.random.default_rng(seed)
    x = rng.integers(1, 60_000, (2, 8200 + seed)).astype(dtype)
    for special in 0, 60_000, *[np.nan] * (x.dtype.kind == "f" and seed % 2):
        x[rng.integers(0, 2, 4), [*rng.integers(0, 8200, 3), -1]] = special
    x = x.swapaxes(axis, 1)
    assert_results(mg.topk(x, k, axis), core.topk(x, k, axis))


def test_unsorted_topk_gives_the_same_elements():
    values, indices = mg.topk([4, 9, 1, 9, 7, 4, 0], mg.tensor([4]), sorted=False)
    assert sorted(zip(indices.tolist(), values.tolist())) == [(0, 4), (1, 9), (3, 9), (4, 7)]


def test_numpy_sort_gives_the_values_alone():
    x = mg.tensor([3.0, 1.0, 2.0], requires_grad=True)
    np.sort(x).backward([10, 20, 30])
    assert (np.sort(x).tolist(), np.argsort(x).tolist(), x.grad.tolist()) == ([1, 2, 3], [1, 2, 0], [30, 10, 20])


@pytest.mark.parametrize("part", [np.s_[:, 3], np.s_[5:7], np.s_[:, 5:7], np.s_[::100, ::-1]])
def test_topk_of_a_slice_does_not_copy_the_source(part, allocated):
    x = mg.zeros((2000, 2000), requires_grad=True)
    assert allocated(lambda: mg.topk(x[part], 2)) < x.size / 2


def test_k_gets_a_null_gradient():
    x, k = mg.tensor([1.0, 3.0, 2.0], requires_grad=True), mg.tensor([2])
    for zeros in False, True:
        for_x, for_k = mg.gradients(mg.topk(x, k).values.sum(), [x, k], zeros=zeros)
        assert (for_x.tolist(), for_k) == ([0, 1, 1], None)
