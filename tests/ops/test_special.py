"""Special functions and their first two derivatives against mpmath; their poles and limits against SciPy."""

import math

import mpmath as mp
import numpy as np
import pytest
from numpy import geomspace, inf, linspace, nan
from numpy.testing import assert_allclose
from scipy import special

import minigrad as mg


def derivatives(function, *tensors):
    """The value, the gradient, and the upper triangle of the Hessian."""
    y = function(*tensors)
    first = mg.gradients(y.sum(), tensors, create_graph=True)
    return [y, *first, *[each for at, grad in enumerate(first) for each in mg.gradients(grad.sum(), tensors[at:])]]


def leaves(*arrays):
    return [mg.tensor(x, requires_grad=True) for x in arrays]


def gamma(x):
    value, slope = mp.gamma(x), mp.psi(0, x)
    return value, value * slope, value * (slope**2 + mp.psi(1, x))


def log_ndtr(x):
    ratio = mp.npdf(x) / mp.ncdf(x)
    return mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-x)), ratio, -ratio * (x + ratio)


def ndtri(p):
    x = mp.mpf(special.ndtri(float(p)))
    x -= (mp.ncdf(x) - p) / mp.npdf(x)
    return x, 1 / mp.npdf(x), x / mp.npdf(x) ** 2


def bessel(order, scaled):
    def exact(x):
        at = [mp.besseli(abs(order + k), x) for k in range(-2, 3)]
        value, first, second = at[2], (at[1] + at[3]) / 2, (at[0] + 2 * at[2] + at[4]) / 4
        scale, sign = (mp.exp(-abs(x)), mp.sign(x)) if scaled else (1, 0)
        return scale * value, scale * (first - sign * value), scale * (second - 2 * sign * first + sign**2 * value)

    return exact


def betaln(a, b):
    (a0, b0, both0), (a1, b1, both1) = ([mp.psi(n, x) for x in (a, b, a + b)] for n in (0, 1))
    return mp.log(abs(mp.beta(a, b))), a0 - both0, b0 - both0, a1 - both1, -both1, b1 - both1


def gammainc(a, x):
    step, density = mp.mpf(1e-14), mp.exp((a - 1) * mp.log(x) - x - mp.loggamma(a))
    below, at, above = (mp.gammainc(a + k * step, 0 if x < a else mp.inf, x, regularized=True) for k in (-1, 0, 1))
    in_a = (above - below) / (2 * step), (above - 2 * at + below) / step**2
    return at + (x >= a), in_a[0], density, in_a[1], density * (mp.log(x) - mp.psi(0, a)), density * ((a - 1) / x - 1)


def signed(*parts):
    return np.concatenate([*parts, *[-np.array(part) for part in parts]])


NORMAL = signed(geomspace(1e-20, 37, 8), linspace(0.5, 37, 9), [4.9, 5.1])
BESSEL = signed(geomspace(1e-20, 713, 6), [0.7, 5, 12, 21.9, 22.1, 40])
SHAPES = [1e-9, 0.7, 9.5, 10.5, 300, 1e12]
GAMMAS = [(a, x) for a in (1e-4, 1, 3.3, 8.5, 19.9, 20.1, 900) for x in (1e-9, 1.9, 2.1, 7.9, a * 0.9, a * 1.1, 500)]
EXACT = {
    "gamma": (gamma, signed(geomspace(1e-100, 0.3, 5), linspace(0.6, 170.7, 12), [3.3, 9.9, 10.1, 7 + 1e-6])),
    "ndtr": (lambda x: (mp.ncdf(x), mp.npdf(x), -x * mp.npdf(x)), NORMAL),
    "log_ndtr": (log_ndtr, np.r_[NORMAL, -100, -1e5, -1e9]),
    "ndtri": (ndtri, np.r_[geomspace(1e-300, 0.4, 20), linspace(0.01, 0.98, 12), 1 - 1e-7, 0.5 + 1e-15]),
    **{f"i{n}": (bessel(n, False), BESSEL) for n in (0, 1)},
    **{f"i{n}e": (bessel(n, True), np.r_[BESSEL, 1e5, -1e9]) for n in (0, 1)},
    "polygamma": (lambda x: [mp.psi(n, x) for n in (2, 3, 4)], np.r_[geomspace(1e-5, 1e15, 9), -0.3, -7.5, -30.9]),
    "betaln": (
        betaln,
        *np.array([(a, b) for a in SHAPES for b in SHAPES] + [(-0.3, 2.5), (-4.6, -0.3), (-2.5, 40), (-4.6, 1e-12)]).T,
    ),
    "gammainc": (gammainc, *np.array(GAMMAS).T),
}


def function_of(name, module=mg):
    return (lambda x: module.polygamma(2, x)) if name == "polygamma" else getattr(module, name)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", EXACT)
def test_values_and_two_derivatives(name, dtype):
    (exact, *inputs), info = EXACT[name], np.finfo(dtype)
    inputs = [x[np.all(np.abs(inputs) > info.tiny, 0)].astype(dtype) for x in inputs]
    with mp.workdps(60):
        expected = np.array([exact(*map(mp.mpf, point)) for point in np.transpose(inputs).tolist()], float).T
    value, slopes = (2e-13, 1e-11) if name == "gammainc" else (4e-15, 1e-12)
    for at, (actual, wanted) in enumerate(zip(derivatives(function_of(name), *leaves(*inputs)), expected, strict=True)):
        fits, rtol = abs(wanted) < info.max, (slopes if at else value) if dtype == np.float64 else 2e-5 if at else 1e-7
        assert actual.dtype == dtype
        assert_allclose(actual.numpy()[fits], wanted[fits], rtol, info.tiny / info.eps, err_msg=f"result {at}")


GIVEN_UP = "i0", "i1", "betaln"  # by SciPy, at infinity
EDGES = np.array([-inf, -200.5, -3, -1, -0.5, -0.0, 0, 0.5, 1, 2, 3, 25, 172, 1e30, inf, nan])


@pytest.mark.parametrize("name", EXACT)
def test_poles_and_limits(name):
    inputs = [x.ravel() for x in np.meshgrid(*[EDGES] * (len(EXACT[name]) - 1))]
    with np.errstate(all="ignore"):
        expected = function_of(name, special)(*inputs)
    expected[np.isnan(inputs).any(0) | (inputs[0] == -inf) & (name == "polygamma")] = nan  # SciPy sees poles there
    is_limit = np.isnan(expected) & np.isinf(inputs).any(0) & ~np.isnan(inputs).any(0) & (name in GIVEN_UP)
    for function in function_of(name), mg.jit(function_of(name), strict=True):
        assert_allclose(function(*leaves(*inputs)).detach()[~is_limit], expected[~is_limit], 1e-10, 1e-300)


@pytest.mark.native
@pytest.mark.parametrize("name", ["gamma", "log_ndtr", "ndtri", "i1e", "polygamma", "gammaln", "erfinv"])
def test_native_code_is_as_accurate(name):
    def value_and_slope(x):
        y = function_of(name)(x)
        return y.detach(), *mg.gradients(y.sum(), x)

    compiled, [x] = mg.jit(value_and_slope, strict=True), leaves(EXACT.get(name, EXACT["ndtri"])[1])
    for actual, expected, rtol in zip(compiled(x), value_and_slope(x), (4e-15, 1e-12)):
        assert_allclose(actual, expected, rtol)
    assert "NumPy" not in compiled.explain()


def test_derivatives_at_zero():
    def at_zero(function):
        return [y.item() for y in derivatives(function, *leaves(0.0))]

    assert [at_zero(mg.i0), at_zero(mg.i1), at_zero(mg.i1e)] == [[1, 0, 0.5], [0, 0.5, 0], [0, 0.5, 0]]
    assert_allclose(at_zero(mg.i0e), [1, 0, nan])  # a kink
    found = [at_zero(lambda x, a=a: mg.gammainc(a, x)) for a in (0.5, 1, 2, 3, 30)]
    assert found == [[0, inf, -inf], [0, 1, -1], [0, 0, 1], [0, 0, 0], [0, 0, 0]]
    assert mg.grad(mg.gammainc)(0.5, 0.0) == mg.grad(mg.gammainc)(0.5, inf) == 0


def test_gammainc_of_huge_shapes():
    a = np.array([1e6, 1e12, 1e30])
    for x in a - 3 * a**0.5, a, a + a**0.5:
        assert_allclose(mg.gammainc(a, x), special.gammainc(a, x), 1e-13)


def test_a_third_derivative_in_the_shape_raises():
    with pytest.raises(NotImplementedError, match="only two derivatives"):
        mg.grad(mg.grad(mg.grad(mg.gammainc)))(1.0, 2.0)


def test_the_orders_of_polygamma():
    x, n = np.array([0.5, 3]), np.array([[0], [3], [1]])
    for orders in n, n[1:2], mg.tensor(n), 2.0:
        assert_allclose(mg.polygamma(orders, x), special.polygamma(np.asarray(orders), x), 1e-14, strict=True)
    assert_allclose(mg.polygamma(200, np.array(1000.0)), float(mp.psi(200, 1000)), 2e-13)
    for wrong in -1, 0.5, math.nan:
        with pytest.raises(ValueError, match="whole number"):
            mg.polygamma(wrong, x)


def test_large_operands_broadcast():
    a, b = linspace(0.1, 30, 101)[:, None], linspace(0.2, 40, 103)
    assert_allclose(mg.betaln(a, b), special.betaln(a, b), 1e-12, 1e-14)
    assert_allclose(mg.gammainc(a, b), special.gammainc(a, b), 1e-12)
