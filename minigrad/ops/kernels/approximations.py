"""The error function and the normal distribution, of float64 arrays, to a few ulps.

Like the formulas of `gamma.py` and `bessel.py`, these run on tensors too, which makes them native under `jit`.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ...core.op import Array


def polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """A polynomial by Horner's rule. The constant term comes first."""
    result = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        result += coefficient
        result *= x
    result += coefficients[0]
    return result


def choose(condition: Array, if_true: Callable[[], Array], if_false: Callable[[], Array]) -> Array:
    """`np.where` of two float64 formulas. On the host, one that no element needs is skipped."""
    if isinstance(condition, np.ndarray | np.generic) and (count := np.count_nonzero(condition)) in (0, condition.size):
        return if_true() if count else if_false()
    return np.where(condition, if_true(), if_false())


# artanh(erf(x)) / x in powers of x * x: a least-squares fit up to the limit, weighted by the relative error of erf.
ERF_FIT = (1.12837924, 0.102769902, -0.000194391609, -0.000617345744, 8.67252956e-05, -5.53199882e-06, 1.35302702e-07)
ERF_FIT_LIMIT = 4.2  # from here on, erf is 1 in float32
_ERF_TAYLOR = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(18)]


def erf_float32(x: Array) -> Array:
    """The error function to float32 accuracy, many times faster than `erf`."""
    x = np.clip(x, -ERF_FIT_LIMIT, ERF_FIT_LIMIT)
    return np.tanh(x * polynomial(x * x, ERF_FIT))


def _erf_below_one(x: Array) -> Array:
    return x * polynomial(x * x, _ERF_TAYLOR)


def _gaussian(x: Array, factor: float) -> Array:
    """`exp(-factor * x²)`, for `x` from 0 on and a factor of 1 or 1/2."""
    x = np.minimum(x, 40)
    head = np.rint(x * 2**16) * 2**-16  # its square is exact; `exp` would magnify a rounding
    return np.exp(factor * (head - x) * (head + x)) * np.exp(-factor * head * head)


def scaled_erfc(x: Array) -> Array:
    """`exp(x²) erfc(x)` from 0 on, by the midpoint rule on `2 x / pi * integral of exp(-t²) / (x² + t²) from 0`.

    With a step of 1/2 it is off by `exp(-4 pi²)`, and below `2 pi` by the residue of the pole at `t = ix`.
    """
    x = np.minimum(x, 1e100)  # beyond, it is only added to or multiplied by what swamps it
    square = x * x
    integral = sum(math.exp(-t * t) / (square + t * t) for t in [step / 2 + 0.25 for step in range(12, -1, -1)])
    residue = 2 * np.exp(square) / (1 + np.exp(4 * math.pi * x))
    return x / math.pi * integral + np.where(x < 2 * math.pi, residue, 0)


def _erfc_above_zero(x: Array) -> Array:
    return scaled_erfc(x) * _gaussian(x, 1)


def erf(x: Array) -> Array:
    return np.where(np.abs(x) < 1, _erf_below_one(x), np.copysign(1 - _erfc_above_zero(np.abs(x)), x))


def erfc(x: Array) -> Array:
    tail = _erfc_above_zero(np.abs(x))
    return np.where(x < 0, 2 - tail, tail)


def erfinv(y: Array) -> Array:
    """Winitzki's closed form, which has three digits, and then Halley's method, which triples them in each step."""
    size = np.abs(y)
    logarithm = np.log1p(-size * size)
    middle = 2 / (math.pi * 0.147) + logarithm / 2
    x = np.sqrt(np.sqrt(middle * middle - logarithm / 0.147) - middle)
    for _ in range(3):
        excess = np.where(size < 0.7, _erf_below_one(x) - size, (1 - size) - _erfc_above_zero(x))
        newton = excess * np.exp(x * x) * (math.sqrt(math.pi) / 2)
        x = x - newton / (1 + x * newton)
    return np.copysign(np.where(size == 1, math.inf, x), y)


ROOT_TWO_PI = math.sqrt(2 * math.pi)


def _scaled_tail(x: Array) -> Array:
    """The probability that a standard normal is above `x`, times `exp(x² / 2)`."""
    return scaled_erfc(x * math.sqrt(0.5)) / 2


def ndtr(x: Array) -> Array:
    tail = _scaled_tail(np.abs(x)) * _gaussian(np.abs(x), 0.5)
    return np.where(x > 0, 1 - tail, tail)


def log_ndtr(x: Array) -> Array:
    scaled = _scaled_tail(np.abs(x))
    return choose(x > 0, lambda: np.log1p(-scaled * _gaussian(x, 0.5)), lambda: np.log(scaled) - x / 2 * x)


def ndtri(p: Array) -> Array:
    """Hastings' rational form, which has three digits, and then Halley's method; in the tails, through logarithms."""
    tail = np.minimum(p, 1 - p)
    central, logarithm = 0.5 - tail, np.log(tail)
    root = np.sqrt(-2 * logarithm)
    x = root - polynomial(root, (2.515517, 0.802853, 0.010328)) / polynomial(root, (1, 1.432788, 0.189269, 0.001308))
    x = np.where(central < 0.01, central * ROOT_TWO_PI, x)
    for _ in range(2):
        half_square = x * x / 2
        inner = (central - _erf_below_one(x * math.sqrt(0.5)) / 2) * np.exp(half_square)
        newton = ROOT_TWO_PI * np.where(tail > 0.15, inner, _scaled_tail(x) - np.exp(logarithm + half_square))
        x = x + newton / (1 - x * newton / 2)
    return np.copysign(np.where(tail == 0, math.inf, x), p - 0.5)
