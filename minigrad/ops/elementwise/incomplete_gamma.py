"""The regularized incomplete gamma function, and its derivatives in both arguments.

Both its series and its integral are sums of terms `x**a * exp(-x) / gamma(a + 1)`, at other `a` or other `x`. So a
derivative in `a` is the same sum, with `_weight` on each term.
"""

import math
from functools import cache
from typing import Any

import numpy as np

from ...core.devices import on_device
from ...core.op import Array, Spec
from ...core.verification import require
from ..base.operands import cast
from ..kernels.approximations import ROOT_TWO_PI, choose, polynomial
from ..kernels.gamma import digamma_rest, stirling_rest
from .family import Inexact, where
from .special import Polygamma, Special, digamma, gamma, wide

_FAR = 20  # from this `a` on, Stirling's formula takes the place of `gamma`
_SERIES_TERMS, _NODES = 46, 32
_NEGLIGIBLE = 42  # the integral ends where its integrand has fallen by this power of e
_EXCESS_TAYLOR = [1 / math.factorial(n) for n in range(2, 16)]


def _excess(u: Array) -> Array:
    """`exp(u) - 1 - u`."""
    return choose(abs(u) < 0.5, lambda: u * u * polynomial(u, _EXCESS_TAYLOR), lambda: np.expm1(u) - u)


def _log_ratio(x: Array, a: Array) -> Array:
    is_close = abs(x - a) < a / 2
    return where(is_close, np.log1p(where(is_close, x - a, 0) / a), np.log(np.clip(x / a, 1e-300, 1e300)))


def _term(a: Array, x: Array, lowered: int = 0) -> Array:
    """`x ** (a - lowered) * exp(-x) / gamma(a + 1)`. Neither formula sees what would make its gradient NaN."""
    is_near = a < _FAR

    def near() -> Array:
        small, capped = where(is_near, a, 1), where(x > 2000, 2000, x)
        half = np.exp(capped / -2)
        return capped ** (small - lowered) * half / gamma(small + 1) * half

    def far() -> Array:
        large, vanishes = where(is_near, _FAR, a), (x == 0) | (x == math.inf)
        inside = where(vanishes, 1, x)
        exponent = large * _excess(_log_ratio(inside, large)) + stirling_rest(large)
        term = np.exp(-exponent) / (ROOT_TWO_PI * np.sqrt(large))
        return where(vanishes, 0, term / inside if lowered else term)

    return choose(is_near, near, far)


def _slopes(a: Array, x: Array) -> tuple[Array, Array]:
    """The first two derivatives in `a` of the logarithm of `_term`. Where that vanishes, they are finite."""
    is_near, x = a < _FAR, where((x == 0) | (x == math.inf), 1, x)
    large = where(is_near, _FAR, a)
    return where(is_near, np.log(x) - digamma(a + 1), _log_ratio(x, large) - digamma_rest(large)), -Polygamma(1)(a + 1)


def _weight(order: int, slope: Array, curvature: Array) -> Array:
    """A derivative in `a` of a term, over that term."""
    return 1 if order == 0 else slope if order == 1 else slope * slope + curvature


def _density_weight(order: int, a: Array, slope: Array, curvature: Array) -> Array:
    """The same for `a` times the term, by the product rule."""
    return a * _weight(order, slope, curvature) + order * _weight(order - 1, slope, curvature) if order else a


def _series(a: Array, x: Array, order: int, slope: Array, curvature: Array) -> Array:
    total, ratio = _weight(order, slope, curvature), 1
    for k in range(1, _SERIES_TERMS):
        ratio = ratio * (x / (a + k))
        if order:
            slope = slope - 1 / (a + k)
        if order > 1:
            curvature = curvature + 1 / ((a + k) * (a + k))
        total = total + ratio * _weight(order, slope, curvature)
    return total


@cache
def _gauss_legendre() -> Array:
    """Nodes and weights from 0 to 1. NumPy's weights have errors of 1e-13, so they are computed from its nodes."""
    nodes = np.polynomial.legendre.leggauss(_NODES)[0]
    before, last = np.ones(_NODES), nodes
    for n in range(2, _NODES + 1):
        before, last = last, ((2 * n - 1) * nodes * last - (n - 1) * before) / n
    weights = (1 - nodes) * (1 + nodes) / (_NODES * (before - nodes * last)) ** 2
    return np.stack([(1 + nodes) / 2, weights])


def _integral(a: Array, x: Array, order: int, slope: Array, curvature: Array) -> Array:
    """The density at `x * exp(u)`, integrated over `u` from 0 away from its peak; negative if that is downward."""
    gap = x - a
    end = np.copysign(_NEGLIGIBLE / (abs(gap) / 2 + np.hypot(gap / 2, np.sqrt(x) * math.sqrt(_NEGLIGIBLE / 2))), gap)
    for _ in range(5):  # Newton's method, from where a parabola in place of `_excess` would end
        end = end - (gap * end + x * _excess(end) - _NEGLIGIBLE) / (gap + x * np.expm1(end))
    nodes, weights = np.asarray(_gauss_legendre(), like=x) if on_device(x) else _gauss_legendre()
    a, x, gap, slope, curvature = (y[..., None] if np.ndim(y) else y for y in (a, x, gap, slope, curvature))
    u = end[..., None] * nodes
    return (np.exp(-gap * u - x * _excess(u)) * _density_weight(order, a, slope + u, curvature) * weights).sum(-1) * end


def _over_term(a: Array, x: Array, order: int, slope: Array, curvature: Array) -> tuple[Array, Array]:
    """The function or a derivative in `a`, over `_term`; and where that is from the series."""
    given, is_small = (a, x, order, slope, curvature), x < np.clip(a, 2, 8)
    return choose(is_small, lambda: _series(*given), lambda: -_integral(*given)), is_small


def _incomplete_gamma(a: Array, x: Array, order: int, upper: bool) -> Array:
    ratio, is_small = _over_term(a, x, order, *_slopes(a, x) if order else (0, 0))
    rest = _term(a, x) * ratio
    # The result is `whole + rest`. They are kept apart, so that the upper tail cancels nothing.
    whole = (~is_small & (x >= a)).astype(x.dtype) * (not order)
    rest = where((x == math.inf) | (a == math.inf), 0, rest)
    result = (1 - whole) - rest if upper else whole + rest
    return where(_is_defined(a, x), result if order else np.clip(result, 0, 1), math.nan)


def _is_defined(a: Array, x: Array) -> Array:
    return (a >= 0) & (x >= 0) & ((a != x) | ((a > 0) & (a < math.inf)))


class Gammainc(Special):
    """The derivative of that `order` in `a`; or if `upper`, 1 less the function itself."""

    order: int
    upper: bool = False
    formula = staticmethod(_incomplete_gamma)
    decompose = None  # type: ignore[assignment]  # over a thousand ops, which take seconds to compile

    def backward(self, grad: Array, out: None, a: Array, x: Array) -> tuple[Any, ...]:
        grad = -grad if self.upper else grad

        def for_a() -> Array:
            if self.order == 2:
                raise NotImplementedError("gammainc has only two derivatives in its first argument")
            return grad * Gammainc(self.order + 1)(a, x)

        def for_x() -> Array:
            shape, point = np.broadcast_arrays(wide(a), wide(x))
            weight = _density_weight(self.order, shape, *_slopes(shape, point)) if self.order else shape
            return grad * cast(where(_is_defined(a, x), _term(shape, point, 1) * weight, math.nan), x.dtype)

        return for_a, for_x

    def _check_form(self, *inputs: Spec) -> None:
        require(self.order <= (0 if self.upper else 2), "an order from 0 to 2, or 0 if upper", TypeError)


class GammaDraw(Inexact):
    """The logarithm `log_x` of a gamma draw, as a function of its shape `a`: `gammainc(a, x)` is held fixed."""

    kinds = "f"
    _reads_output = True

    def compute(self, a: Array, log_x: Array) -> Array:
        return np.where(a > 0, log_x, math.nan).astype(log_x.dtype)

    decompose = compute

    def backward(self, grad: Array, out: Array, a: Array, log_x: Array) -> tuple[Any, ...]:
        return lambda: -grad * GammaincRatio(1)(a, out), None


def _gammainc_ratio(a: Array, log_x: Array, order: int) -> Array:
    slope, curvature = _slopes(a, x := np.exp(log_x))
    slope = where(log_x < -_NEGLIGIBLE, log_x - digamma(a + 1), slope)  # `x` may underflow
    return _over_term(a, x, order, slope, curvature)[0] / a


class GammaincRatio(Special):
    """The derivative of `gammainc` of that `order` in `a`, over that in `log_x`. It is finite where both underflow."""

    order: int
    formula = staticmethod(_gammainc_ratio)

    def backward(self, grad: Array, out: None, a: Array, log_x: Array) -> tuple[Any, ...]:
        if self.order == 2:
            raise NotImplementedError("a gamma draw has only two derivatives in its concentration")
        ratio, slope = self(a, log_x), log_x - digamma(a)
        return (
            lambda: grad * (GammaincRatio(2)(a, log_x) - ratio * slope),
            lambda: grad * (slope - ratio * (a - np.exp(log_x))),
        )

    def _check_form(self, *inputs: Spec) -> None:
        require(self.order in (1, 2), "an order of 1 or 2", TypeError)


def gammainc(a: Array, x: Array, /) -> Array:
    """The regularized lower incomplete gamma function: the probability below `x` of a gamma variable of shape `a`.

    It has two derivatives in `a`, and any number in `x`.
    """
    op = Gammainc(0)
    return op(*op.prepare(a, x))


def gammaincc(a: Array, x: Array, /) -> Array:
    """`1 - gammainc(a, x)`, accurate for large `x` too."""
    op = Gammainc(0, upper=True)
    return op(*op.prepare(a, x))
