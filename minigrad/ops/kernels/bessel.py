"""The modified Bessel functions of orders 0 and 1, and their derivatives, of float64 arrays."""

import math

import numpy as np

from ...core.op import Array
from .approximations import ROOT_TWO_PI, choose, polynomial

_FAR = 22  # from here on, the asymptotic series is exact to rounding
_TAYLOR_TERMS, _ASYMPTOTIC_TERMS = 40, 26


def _taylor(x: Array, order: int, derivative: int) -> Array:
    """The power series, differentiated term by term. All terms are positive."""
    first = max(derivative - order + 1, 0) // 2
    series = [
        math.perm(2 * k + order, derivative) / (2 ** (2 * k + order) * math.factorial(k) * math.factorial(k + order))
        for k in range(first, first + _TAYLOR_TERMS)
    ]
    even = polynomial(x * x, series)
    return x * even if (order + derivative) % 2 else even


def _asymptotic(x: Array, order: int, derivative: int, scaled: bool) -> Array:
    """Hankel's series without its factor `exp(x)`, differentiated term by term."""
    series = [1 / ROOT_TWO_PI]
    for k in range(1, _ASYMPTOTIC_TERMS + derivative):
        series.append(series[-1] * ((2 * k - 1) ** 2 - 4 * order**2) / (8 * k))
    for _ in range(derivative):
        slopes = [0, *[-(k + 0.5) * term for k, term in enumerate(series)]]
        series = slopes if scaled else [a + b for a, b in zip(series, slopes)]
    return polynomial(1 / x, series) / np.sqrt(x)


def bessel(x: Array, order: int, derivative: int, scaled: bool) -> Array:
    """A `derivative` of the function of that `order`, or if `scaled`, of its product with `exp(-|x|)`."""
    size = np.abs(x)

    def near() -> Array:
        if not scaled:
            return _taylor(size, order, derivative)
        weights = [(-1) ** (derivative - n) * math.comb(derivative, n) for n in range(derivative + 1)]
        return np.exp(-size) * sum(weight * _taylor(size, order, n) for n, weight in enumerate(weights))

    def far() -> Array:
        if scaled:
            return _asymptotic(size, order, derivative, scaled)
        capped = np.minimum(size, 1000)
        half = np.exp(capped / 2)  # `exp(x)` overflows before the result does
        return half * _asymptotic(capped, order, derivative, scaled) * half

    result = choose(size < _FAR, near, far)
    return np.sign(x) * result if (order + derivative) % 2 else result
