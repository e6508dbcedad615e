"""The options and edges of NumPy's smaller functions, which the table of cases has room for only once."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minigrad as mg

CUBE = np.cos(np.arange(24.0) ** 2).reshape(2, 3, 4)
LABELS, NONE = np.array([3, 0, 3, 255], np.uint8), np.zeros(0, int)
HUGE = np.array([2**64 - 1, 0], np.uint64)
WILD = np.array([[1, np.nan, 2], [3, 5, 4]])
CALLS = {
    "constants": lambda m: m.asarray(np.array([m.pi, m.e, m.inf, m.nan]))[m.newaxis],
    "where alone": lambda m: m.where(CUBE > 0),
    "bincount of bytes": lambda m: m.bincount(LABELS),
    "bincount of booleans": lambda m: m.bincount(LABELS > 0, minlength=3),
    "bincount of nothing": lambda m: (m.bincount(NONE), m.bincount(NONE, minlength=2)),
    "bincount with weights": lambda m: m.bincount(LABELS, CUBE[0, 0]),
    "argwhere": lambda m: (m.argwhere(CUBE > 0), m.argwhere(2.0), m.argwhere(0), m.argwhere(NONE)),
    "unravel_index": lambda m: m.unravel_index(m.argmax(CUBE), CUBE.shape),
    "isin": lambda m: (m.isin(WILD, [np.nan, 4, 1]), m.isin(LABELS, [-1, 3], invert=True), m.isin(3, LABELS)),
    "isin of other types": lambda m: (m.isin(LABELS, []), m.isin(LABELS, 259), m.isin([2**24 + 1], [2.0**24])),
    "isin of both signs": lambda m: (m.isin(HUGE, np.array([-1, 1, 5])), m.isin(np.array([-1, 0, 1]), HUGE)),
    "average": lambda m: (m.average(CUBE, 1), m.average(CUBE, (2, 0), CUBE[:, 0].T + 2, keepdims=True)),
    "average of integers": lambda m: (m.average(LABELS, None, LABELS), m.average([2**24 + 1, -(2**24)], 0, [1, 1])),
    "quantile": lambda m: m.quantile(CUBE, [[0, 0.4], [0.5, 1]], (0, 2), keepdims=True),
    "percentile": lambda m: (m.percentile(WILD, [0, 30], 1), m.percentile(LABELS, 90), m.percentile(7.0, 20)),
    "order statistics of integers": lambda m: (m.median([2**24 + 1, -(2**24)]), m.quantile([2**24 + 1, -(2**24)], 0.5)),
    "only in NumPy": lambda m: (np.append(x := m.asarray(WILD), 7), np.append(x, x, 1), np.fliplr(x), np.flipud(x)),
    "vecdot along an axis": lambda m: np.vecdot(m.asarray(CUBE), CUBE, axis=1),
    "column_stack": lambda m: (m.column_stack([1, 2]), m.column_stack([CUBE, CUBE])),
    "kron": lambda m: (m.kron(CUBE, WILD), m.kron(2, WILD), m.kron(LABELS, CUBE[0])),
    "cross": lambda m: m.cross(CUBE, CUBE[:1, ::-1], axis=1),
    "cross with three axes": lambda m: np.cross(m.asarray(CUBE[0]), CUBE[1].T, 0, axisb=1, axisc=0),
    "matrix_power": lambda m: tuple(m.linalg.matrix_power(CUBE[..., :3], n) for n in (-2, 0, 1, 6)),
    "matrix_rank": lambda m: (m.linalg.matrix_rank(np.ones((3, 4))), m.linalg.matrix_rank(CUBE, rtol=0.5)),
    "pinv": lambda m: (m.linalg.pinv(np.ones((3, 4))), m.linalg.pinv(CUBE, rtol=0.5), m.linalg.pinv(CUBE, 0.5)),
    "ranks of integers": lambda m: (m.linalg.matrix_rank(a := np.diag([10**8, 1])), m.linalg.pinv(a)),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_as_in_numpy(call):
    ours, theirs = (result if type(result) is tuple else (result,) for result in (call(mg), call(np)))
    for actual, expected in zip(ours, map(np.asarray, theirs), strict=True):
        assert (actual.shape, actual.dtype.kind) == (expected.shape, expected.dtype.kind)
        assert_allclose(actual.numpy(), expected, rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mg.bincount([1, -2]), ValueError, "bincount.*negative.*-2"),
        (lambda: mg.bincount([0.5]), TypeError, "bincount.*float32"),
        (lambda: mg.bincount([[1]]), ValueError, r"bincount.*\(1, 1\)"),
        (lambda: mg.bincount([1, 2], [1.0]), ValueError, r"bincount.*\(2,\) and \(1,\)"),
        (lambda: mg.quantile(CUBE, 50), ValueError, "quantile.*0 to 1, not 50"),
        (lambda: mg.average(CUBE, weights=[1, 2]), ValueError, r"average.*\(2,\)"),
        (lambda: mg.unravel_index(6, (2, 3)), ValueError, "unravel_index.*6"),
        (lambda: mg.linalg.pinv(WILD, 0.1, rtol=0.1), ValueError, "pinv.*both"),
        (lambda: mg.where([True], 1), ValueError, "where.*both"),
        (lambda: mg.linspace(0, 1, retstep=True), TypeError, "linspace.*retstep"),
        (lambda: mg.deg2rad, AttributeError, "np.deg2rad"),
        (lambda: mg.random.categorical([[0, 1], [np.nan, 0]]), ValueError, "categorical.*nan"),
        (lambda: mg.random.categorical([-np.inf, -np.inf]), ValueError, "categorical.*-inf"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    "call",
    [
        lambda m, wide: m.clip(0.1, -wide, wide),
        lambda m, wide: m.clip([0.1, 0.7], None, wide),
        lambda m, wide: m.dot(0.1, wide) + m.dot(wide, [0.1, 0.7]),
        lambda m, wide: m.average([0.1, 0.7], weights=wide),
        lambda m, wide: m.diff([0.1, 0.7], append=wide),
        lambda m, wide: np.add([0.1, 0.7], wide) if m is np else mg.scatter_add([0.1, 0.7], [0, 1], wide, 0),
    ],
)
def test_python_floats_keep_their_digits_beside_float64(call):
    wide = np.array([2.0, 3.0])
    assert_allclose(call(mg, mg.tensor(wide)).numpy(), call(np, wide), rtol=1e-15)


def test_the_slope_of_a_quantile_on_an_element_is_that_of_a_segment():
    assert mg.grad(lambda q: mg.quantile([4.0, 0, 1], q).sum())(np.array([0, 0.25, 0.5, 1])).tolist() == [2, 2, 6, 6]
    assert mg.grad(lambda x: mg.quantile(x, 0.5))(np.array([1, 2, np.inf])).tolist() == [0, 1, 0]


def test_a_complex_logsumexp_is_on_the_principal_branch():
    z = np.array([1 + 7j, 2 - 9j])
    assert_allclose(mg.logsumexp(z).numpy(), np.log(np.exp(z).sum()))


def test_a_jitted_bincount_follows_the_data():
    count = mg.jit(lambda x: mg.bincount(x, minlength=3), strict=True)
    for x in [0, 1, 1], [2, 2, 0], [5, 0, 5]:
        assert count(mg.tensor(x)).tolist() == np.bincount(x, minlength=3).tolist()
    with pytest.raises(ValueError, match="negative"):
        count(mg.tensor([0, -1, 1]))


def test_a_permutation_of_a_count_in_a_tensor():
    assert sorted(mg.random.permutation(mg.tensor(4)).tolist()) == [0, 1, 2, 3]
