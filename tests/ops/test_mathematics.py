"""Accuracy, special values and hard gradients of the mathematical functions."""

import math
from decimal import ROUND_HALF_DOWN, ROUND_HALF_EVEN, ROUND_HALF_UP, Decimal

import ml_dtypes
import mpmath
import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import minigrad as mg

FLOATS = ["float32", "float64"]
EDGES = [0.0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2, -2, 2.5, -2.5, 1e-30, -1e-30, 30, -30.5, 1e30, inf, -inf, nan]
UNARY = ["reciprocal", "positive", "nan_to_num", "real", "imag", "conj", "expm1", "exp2", "log1p", "log2", "log10"]
UNARY += ["tan", "arcsin", "arccos", "arctan", "sinh", "cosh", "arcsinh", "arccosh", "arctanh", "radians", "degrees"]
UNARY += ["erf", "erfc", "erfinv", "gammaln", "digamma", "round", "rint", "floor", "ceil", "trunc", "signbit"]
BINARY = ["hypot", "copysign", "logaddexp", "xlogy", "arctan2", "isclose"]


def natively(function):
    def run(*inputs):
        jitted = mg.jit(function, strict=True)
        results = jitted(*inputs)
        assert "NumPy" not in jitted.explain()
        return results

    return run


eager_and_native = pytest.mark.parametrize("mode", [lambda function: function, natively], ids=["eager", "native"])


def slopes(function, *inputs, dtype="float32"):
    leaves = [mg.tensor(x, dtype, requires_grad=True) for x in inputs]
    return np.squeeze([grad.numpy() for grad in mg.gradients(function(*leaves).sum(), leaves)])


def reference(name, *inputs):
    with np.errstate(all="ignore"):
        return (getattr(np, name, None) or getattr(special, name))(*inputs)


def edges(name, dtype):
    x = np.array(EDGES, dtype)
    return (x[:, None], x) if name in BINARY else (x,)


def spread(low, high, count=1000):
    return np.geomspace(low, high, count)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", UNARY + BINARY)
@pytest.mark.sampled(2)
def test_special_values(name, dtype):
    inputs = edges(name, dtype)
    expected = reference(name, *inputs)
    if name == "gammaln":
        expected[inputs[0] == -inf] = inf  # as in C
    for function in (getattr(mg, name), mg.jit(getattr(mg, name), strict=True)):
        actual = function(*map(mg.tensor, inputs)).numpy()
        assert_allclose(actual, expected, rtol=30 * np.finfo(dtype).eps, strict=True)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_floats(dtype):
    for name in UNARY + BINARY:
        x = np.array([1.25, 3] if name == "arccosh" else [0.25, 0.75], dtype)
        inputs = [x, x[::-1]][: 1 + (name in BINARY)]
        actual, expected = getattr(mg, name)(*inputs), reference(name, *[x.astype(float) for x in inputs])
        assert actual.dtype == (bool if expected.dtype == bool else dtype), name
        assert_allclose(actual.numpy().astype(float), expected, rtol=0.01, err_msg=name)
        if expected.dtype != bool:
            function = getattr(mg, name)
            assert_allclose(slopes(function, *inputs, dtype=dtype).astype(float), slopes(function, *inputs), rtol=0.03)


@pytest.mark.parametrize("name", UNARY + BINARY)
def test_a_large_broadcast_stays_one(name):
    x = mg.broadcast_to(mg.tensor([0.25, 0.5]), (1 << 20, 2))
    assert getattr(mg, name)(*[x] * (1 + (name in BINARY))).numpy().strides[0] == 0


def test_a_large_broadcast_stays_one_with_options():
    x = mg.broadcast_to(mg.tensor([0.25, 15]), (1 << 20, 2))
    results = [mg.round(x, 1, ties="away"), mg.round(x.astype(int), -1), mg.imag(x * 1j), mg.nan_to_num(x * 1j)]
    assert [y.numpy().strides[0] for y in results] == [0] * 4


# Accuracy


def exactly(function):
    """For where SciPy loses digits: the tail of erfc, the zeros of gammaln and the poles of digamma."""
    return np.vectorize(mpmath.workdps(30)(lambda x: float(function(x).real)))


NEAR_ONE = 1 - spread(1e-16, 0.9)
RANGES = {
    "erf": (special.erf, [spread(1e-300, 30), np.linspace(0, 6, 5000), -spread(0.01, 6)]),
    "erfc": (exactly(mpmath.erfc), [spread(1e-300, 26), np.linspace(-6, 26, 1000)]),
    "erfinv": (special.erfinv, [spread(1e-300, 0.9), NEAR_ONE, -NEAR_ONE, np.linspace(0, 0.99, 1000)]),
    "gammaln": (exactly(mpmath.loggamma), [spread(1e-300, 1e300), np.linspace(0.1, 15, 1000), -spread(1e-300, 0.9)]),
    "digamma": (special.digamma, [spread(1e-300, 1e300), np.linspace(0.01, 15, 5000), -spread(1e-300, 0.3)]),
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", RANGES)
def test_special_functions_are_within_a_few_ulps(name, dtype):
    exact, parts = RANGES[name]
    x, info = np.concatenate(parts), np.finfo(dtype)
    x = x[(abs(x) > float(info.tiny)) & (abs(x) < float(info.max) / 1000)].astype(dtype)
    assert_allclose(getattr(mg, name)(x).numpy(), exact(x.astype(float)), rtol=6 * info.eps, atol=info.tiny)


def test_special_functions_of_large_strided_arrays():
    x = np.linspace(-3, 3, 30_000).reshape(100, 300).T
    assert_allclose(mg.erfc(x).numpy(), special.erfc(x), rtol=1e-14, strict=True)


def test_gammaln_is_relatively_accurate_beside_its_zeros():
    step = np.array([2.0**-40, -(2.0**-40), 2.0**-52 * 4])
    curvature = np.pi**2 / 12
    assert_allclose(mg.gammaln(1 + step).numpy(), step * (curvature * step - np.euler_gamma), rtol=1e-15)
    assert_allclose(mg.gammaln(2 + step).numpy(), step * ((curvature - 0.5) * step + 1 - np.euler_gamma), rtol=1e-15)


def test_gamma_functions_between_and_beside_the_poles():
    x = np.concatenate([np.linspace(-40, 3, 500)[1:-1] + 1e-4, -np.arange(1, 9) + 1e-12, [-1e15 - 0.5]])
    assert_allclose(mg.gammaln(x).numpy(), special.gammaln(x), rtol=4e-15, atol=4e-15)
    assert_allclose(mg.digamma(x).numpy(), exactly(mpmath.digamma)(x), rtol=4e-15, atol=4e-15)


def test_higher_derivatives_of_digamma():
    x = mg.tensor(np.concatenate([spread(1e-5, 1e8, 200), [-0.3, -1.2, -7.9, -30.25]]), requires_grad=True)
    y = mg.digamma(x)
    for order in range(1, 9):
        (y,) = mg.gradients(y.sum(), x, create_graph=True)
        assert_allclose(y.numpy(), special.polygamma(order, x.numpy()), rtol=1e-13)


@pytest.mark.parametrize(
    ("name", "dtype"), [*[(name, dtype) for name in ("expm1", "log1p") for dtype in FLOATS], ("erf", "float32")]
)
def test_native_forms_are_within_a_few_ulps(name, dtype):
    x = np.concatenate([spread(1e-36, 80, 5000), -spread(1e-36, 0.999, 5000), np.linspace(0, 5, 9000)], dtype=dtype)
    actual = natively(getattr(mg, name))(mg.tensor(x)).numpy()
    assert_allclose(actual, reference(name, x.astype(float)), rtol=5 * np.finfo(dtype).eps)


# Gradients


@pytest.mark.parametrize(
    ("function", "inputs", "expected"),
    [
        (mg.hypot, ([0, 3e30, 3e-30], [0, 4e30, 4e-30]), [[0, 0.6, 0.6], [0, 0.8, 0.8]]),
        (mg.arctan2, ([0, 3e30, 1], [0, 4e30, inf]), [[0, 1.6e-31, 0], [0, -1.2e-31, 0]]),
        (
            mg.logaddexp,
            ([-inf, -inf, inf, inf, 1e30], [-inf, 0, 0, inf, 1e30]),
            [[0, 0, 1, 0.5, 0.5], [0, 1, 0, 0.5, 0.5]],
        ),
        (mg.xlogy, ([0, 0, 0], [0, -1, math.e]), [[0, 0, 1], [0, 0, 0]]),
        (mg.copysign, ([0, -2, 2], [1, 1, -0.0]), [[0, -1, -1], [0, 0, 0]]),
        (mg.maximum, ([nan, nan, 1], [nan, 1, 1]), [[0.5, 1, 0.5], [0.5, 0, 0.5]]),
        (mg.max, ([nan, 1, nan],), [0.5, 0, 0.5]),
        (mg.arcsinh, ([1e30, -1e30],), [1e-30, 1e-30]),
        (mg.arccosh, ([1e30, 1],), [1e-30, inf]),
        (mg.expm1, ([-40],), math.exp(-40)),
        (mg.tanh, ([-20, 20, 200, inf],), [4 * math.exp(-40), 4 * math.exp(-40), 0, 0]),
        (mg.sigmoid, ([-60, 60, 1000, -inf],), [math.exp(-60), math.exp(-60), 0, 0]),
        (mg.nan_to_num, ([nan, inf, -inf, 2],), [0, 0, 0, 1]),
        (lambda x: mg.round(x, 2, ties="away"), ([0.125, 1e38, nan],), [0, 0, 0]),
        (lambda x: mg.where(abs(x) < 1, mg.arcsin(x) + mg.erfinv(x), 0), ([1, 5],), [0, 0]),
        (mg.std, ([3e20, -3e20],), [0.5, -0.5]),
        (mg.std, ([3e38, -3e38, 3e38],), np.array([1, -2, 1]) / 18**0.5),
        (lambda x: x.std(1)[1], ([[nan, 1], [1, 2]],), [[0, 0], [-0.5, 0.5]]),
        (mg.cummax, ([1, 3, 3, 2, 4],), [1, 2, 1, 0, 1]),
        (lambda x: mg.cummin(x, reverse=True), ([0, nan, 2, 2],), [0, 2, 0.5, 1.5]),
        (mg.logcumsumexp, ([-inf, -inf, 0, -inf, 0],), [0, 0, 2.5, 0, 0.5]),
        (mg.logcumsumexp, ([-1e30, 1e30, 1e30],), [1, 1.5, 0.5]),
        (lambda x: mg.logcumsumexp(x)[:2], ([0, 0, inf, nan],), [1.5, 0.5, 0, 0]),
    ],
)
def test_hard_gradients(function, inputs, expected):
    assert_allclose(slopes(function, *inputs), expected, rtol=1e-6)


# Rounding


@eager_and_native
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("ties", ["even", "away", "down"])
def test_round_is_exact(ties, dtype, mode):
    top = 2.0 ** np.finfo(dtype).nmant
    x = np.array([0.5, 1.5, 2.5, top - 0.5, top - 1.5, top + 1, 2 * top - 1], dtype)
    x = np.concatenate([x, np.nextafter(x, 0), np.nextafter(x, inf)])
    x = np.concatenate([x, -x])
    expected = [decimal_round(value, 0, ties) for value in x.tolist()]
    assert mode(lambda x: mg.round(x, ties=ties))(mg.tensor(x)).tolist() == expected


def decimal_round(value, decimals, ties):
    rule = ROUND_HALF_EVEN if ties == "even" else ROUND_HALF_UP if ties == "away" or value < 0 else ROUND_HALF_DOWN
    return Decimal(value).quantize(Decimal(f"1e{-decimals}"), rule)


@pytest.mark.parametrize("ties", ["even", "away", "down"])
def test_round_of_integers_is_exact(ties):
    x = [15, 25, -15, -25, 14, -16, 250, -250, 2**62 + 1, -(2**62) - 1]
    for decimals in (-1, -2, -25):
        assert mg.round(x, decimals, ties=ties).tolist() == [decimal_round(value, decimals, ties) for value in x]
    assert mg.round(np.int8([120, -49]), -3, ties=ties).tolist() == [0, 0]


def test_round_does_not_overflow():
    assert_array_equal(mg.round(np.float16([60000, 1.2344]), 2).numpy(), np.float16([60000, 1.23]), strict=True)
    x = np.float32([3e38, 1.5, 1e-40, inf])
    assert_array_equal(mg.round(x, 5).numpy(), x * np.float32([1, 1, 0, 1]), strict=True)
    assert_array_equal(mg.round(x, 400).numpy(), x, strict=True)
    assert mg.round(x, -400).tolist() == [0, 0, 0, inf]


# Closeness


def test_numpy_gives_python_bools():
    x = mg.tensor([1.0, nan], requires_grad=True)
    assert np.allclose(x, x) is False
    assert np.allclose(x, x + 1e-6, equal_nan=True) is True
    assert np.array_equal(x, x, equal_nan=True) is True
    assert np.array_equal(x[:1], [[1.0]]) is False


def test_isclose_neither_rounds_nor_wraps_integers():
    assert mg.isclose([2**30, 5], [2**30 + 1, 5], rtol=0).tolist() == [False, True]
    assert mg.isclose(np.uint8([0, 255]), np.uint8([1, 0]), atol=1).tolist() == [True, False]


def test_nan_to_num_of_complex_numbers():
    x = np.array([complex(nan, 1), complex(2, -inf), complex(inf, nan)])
    assert_array_equal(mg.nan_to_num(x).numpy(), np.nan_to_num(x), strict=True)


# Reductions and scans


@eager_and_native
@pytest.mark.parametrize("dtype", FLOATS)
def test_averages_keep_the_range_of_their_type(dtype, mode):
    top, tiny = 0.9 * float(np.finfo(dtype).max), float(np.finfo(dtype).tiny)
    x = mg.tensor([[top, top, top], [top, -top, top], [tiny, -tiny, tiny], [1, 2, 3], [inf, 1, 1]], dtype)
    mean, std = mode(lambda x: (x.mean(1), x.std(1)))(x)
    assert_allclose(mean.numpy(), [top, top / 3, tiny / 3, 2, inf], rtol=1e-6)
    assert_allclose(std.numpy(), [0, top * (8 / 9) ** 0.5, tiny * (8 / 9) ** 0.5, (2 / 3) ** 0.5, nan], rtol=1e-6)
    assert mode(mg.var)(mg.tensor([top**0.5, -(top**0.5)], dtype)).item() == pytest.approx(top)


def test_scans_at_special_values():
    x = np.array([-inf, -inf, -1e4, -1e4, 0, 1e4, 3, inf, 5, inf, nan, 1], np.float32)
    for function, ufunc in (mg.logcumsumexp, np.logaddexp), (mg.cummax, np.maximum), (mg.cummin, np.minimum):
        with np.errstate(all="ignore"):
            expected = ufunc.accumulate(x)
        assert_allclose(function(x).numpy(), expected, rtol=1e-6, strict=True)
        wide = np.tile(x[::-1, None], 200)  # scanned a row at a time
        assert_allclose(function(wide, 0, reverse=True).numpy()[::-1, -1], expected, rtol=1e-6)


def test_exclusive_scans_start_at_the_identity():
    assert mg.logcumsumexp([2.0, 3.0], exclusive=True).tolist() == [-inf, 2]
    assert mg.cummin([2.0, 3.0], exclusive=True, reverse=True).tolist() == [3, inf]
    assert mg.cummax(np.int8([2, 3]), exclusive=True).tolist() == [-128, 2]
    assert mg.cummin([False, True], exclusive=True).tolist() == [True, False]


def test_a_long_logcumsumexp_does_not_drift():
    x = np.linspace(0, 30, 100_000, dtype=np.float32)
    assert_allclose(mg.logcumsumexp(x).numpy(), np.log(np.cumsum(np.exp(x.astype(float)))), rtol=2e-7)
    assert slopes(lambda x: mg.logcumsumexp(x)[-1], x).sum(dtype=float) == pytest.approx(1, rel=1e-6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: mg.round(x, ties="up"), ValueError, "round: ties.*'up'"),
        (lambda x: mg.round(x, 1.5), TypeError, "round: decimals"),
        (lambda x: np.var(x, ddof=1, correction=1), ValueError, "ddof"),
        (lambda x: np.mean(x, dtype=int), TypeError, "mean: dtype"),
        (lambda x: mg.clip(x, 0, a_min=1), TypeError, "clip: a_min"),
        (lambda x: np.nan_to_num(x, copy=False), TypeError, "copy"),
        (lambda x: mg.erf(x * 1j), TypeError, "erf is not defined for complex64"),
        (lambda x: mg.logcumsumexp(x * 1j), TypeError, "logcumsumexp is not defined"),
        (lambda x: mg.cummax(x, 1), mg.AxisError, "cummax: axis 1"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call(mg.ones(2))
