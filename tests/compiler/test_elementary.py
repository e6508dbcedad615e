"""The SIMD forms of the elementary functions: accurate, right at the edges, and exact where libm is."""

import math

import numpy as np
import pytest
from jit_checks import assert_identical, strict

import minigrad as mg

pytestmark = [pytest.mark.native, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
floats = pytest.mark.parametrize("dtype", ["float32", "float64"])
# The references are in long doubles. Where those are doubles, they have an error of their own.
ULPS = 4 if np.finfo(np.longdouble).nmant > 52 else 5
UNARY = ["exp2", "expm1", "log2", "log10", "log1p", "tan", "arcsin", "arccos", "arctan", "sinh", "cosh", "arcsinh"]
UNARY += ["arccosh", "arctanh", "cbrt", "erfc"]


def natively(function, *inputs):
    jitted = strict(function)
    results = jitted(*map(mg.tensor, inputs))
    assert "NumPy" not in jitted.explain()
    return mg.tree.map(lambda y: y.numpy(), results)


def edges(dtype):
    info = np.finfo(dtype)
    x = np.array([0, 0.5, 1, 2, 3, 2.5, 1e30, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal], dtype)
    return np.concatenate([x, -x])


def samples(dtype, seed=0, count=2000):
    rng, top = np.random.default_rng(seed), math.log(np.finfo(dtype).max)
    parts = [rng.uniform(0, limit, count) for limit in (1, 3, 30, 1.5 * top)]
    parts += [1 + rng.normal(size=count) * 10 ** rng.uniform(-16, 0, count), 10 ** rng.uniform(-20, 20, count)]
    parts += [np.pi / 2 * rng.integers(100_000, size=count), top + rng.uniform(-1, 1, count)]
    x = np.concatenate([*parts, np.frombuffer(rng.bytes(8 * count), dtype)], dtype=dtype)
    return np.concatenate([x, -x])


def assert_accurate(actual, exact, ulps=ULPS):
    rounded = exact.astype(actual.dtype)
    finite, known = np.isfinite(rounded), ~np.isnan(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    assert np.array_equal(np.signbit(actual[known]), np.signbit(rounded[known]))
    unit = np.spacing(np.minimum(abs(rounded), np.finfo(actual.dtype).max / 1.5))
    assert (abs(actual - exact) / unit)[finite].max() <= ulps


@floats
@pytest.mark.parametrize("name", UNARY)
def test_functions_of_one_number(name, dtype):
    x = np.concatenate([samples(dtype), edges(dtype)])
    exact = np.vectorize(math.erfc)(x.astype(float)) if name == "erfc" else getattr(np, name)(x.astype(np.longdouble))
    assert_accurate(natively(getattr(mg, name), x), exact, 6 if name == "erfc" else ULPS)


def test_erf_in_float64():
    x = np.concatenate([samples("float64"), edges("float64")])
    assert_accurate(natively(mg.erf, x), np.vectorize(math.erf)(x))


@floats
def test_the_normal_distribution(dtype):
    x = np.concatenate([samples(dtype), edges(dtype)])
    assert_accurate(natively(mg.ndtr, x), mg.ndtr(x.astype(float)).numpy(), 10)  # the eager one is a few off too


def pairs(dtype):
    a, b = samples(dtype), np.random.default_rng(2).permutation(samples(dtype, 1))
    in_range = np.random.default_rng(3).uniform(-1.1, 1.1, a.size) * math.log(np.finfo(dtype).max) / np.log(abs(a))
    left, right = (x.ravel() for x in np.meshgrid(edges(dtype), edges(dtype)))
    return np.concatenate([a, a, a, a, left]), np.concatenate([b, in_range, np.rint(b), a * 0.7, right], dtype=dtype)


@floats
@pytest.mark.parametrize("name", ["power", "hypot", "arctan2"])
def test_functions_of_two_numbers(name, dtype):
    a, b = (np.where(x == x, x, np.nan) for x in pairs(dtype))  # for libm, a signalling NaN is another case
    assert_accurate(natively(getattr(mg, name), a, b), getattr(np, name)(a.astype(np.longdouble), b))


@floats
@pytest.mark.parametrize("name", ["floor_divide", "remainder", "nextafter"])
def test_exact_functions_of_two_numbers(name, dtype):
    a, b = pairs(dtype)
    a, b = np.concatenate([a, np.arange(4096) * 0.1], dtype=dtype), np.concatenate([b, [0.1, -0.1] * 2048], dtype=dtype)
    assert_accurate(natively(getattr(np, name), a, b), getattr(np, name)(a, b), 0)


@floats
def test_constant_powers(dtype):
    x, counts = np.concatenate([samples(dtype), edges(dtype)]), [-33, -8, -2, -1, 0, 1, 3, 8, 9, 32, 1.5]
    x = np.where(x == x, x, np.nan)
    for count, actual in zip(counts, natively(lambda x: [x**n for n in counts], x)):
        exact = x.astype(np.longdouble) ** count
        is_normal = ~((exact != 0) & (abs(exact) < np.finfo(dtype).tiny))
        for each in actual, (mg.tensor(x) ** count).numpy():
            assert_accurate(each[is_normal], exact[is_normal], 8)  # a rounding for each factor


@floats
def test_whole_results_are_exact(dtype):
    def function(n, tens, base, exponent):
        return mg.cbrt(n * n * n), mg.hypot(3 * n, 4 * n), mg.log2(mg.exp2(n)), mg.log10(tens), base**exponent

    n, digits = np.arange(120, dtype=dtype), np.arange(11 if dtype == "float32" else 23)
    cases = [(b, e, b**e) for b in range(-99, 200) for e in range(40) if abs(b**e) < 2 ** np.finfo(dtype).nmant]
    base, exponent, powers = np.array(cases, dtype).T.copy()
    results = natively(function, n, np.array([10 ** int(k) for k in digits], dtype), base, exponent)
    assert_identical(results, (n, 5 * n, n, digits.astype(dtype), powers))


@pytest.mark.parametrize("dtype", ["int64", "uint8"])
def test_powers_of_integers(dtype):
    base, exponent = np.arange(-9, 10).astype(dtype)[:, None], np.arange(130).astype(dtype)
    assert_identical(natively(lambda a, b: (a**b, a**5, a**0), base, exponent), (base**exponent, base**5, base**0))


def test_a_negative_power_of_integers_raises():
    jitted = strict(lambda x, n: (print(end=""), x**n)[1])
    assert [jitted(mg.tensor([2, 3]), n).tolist() for n in (3, 4, 5)][-1] == [32, 243]
    with pytest.raises(ValueError, match="negative integer powers"):
        jitted(mg.tensor([2, 3]), -1)
