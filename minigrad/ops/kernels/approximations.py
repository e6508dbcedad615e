"""The error and gamma functions of float64 arrays, to a few ulps.

Around the zeros that `gammaln` and its derivatives have below 0, the error is that small only absolutely.
"""

import math
from collections.abc import Sequence
from functools import cache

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


def _erfc_above_zero(x: Array) -> Array:
    """The midpoint rule on `erfc(x) = 2 x exp(-x²) / pi * integral of exp(-t²) / (x² + t²) from 0`.

    With a step of 1/2 it is off by `exp(-4 pi²)`, and below `2 pi` by the residue of the pole at `t = ix`.
    """
    x = np.minimum(x, 30)
    square = x * x
    integral = sum(math.exp(-t * t) / (square + t * t) for t in [step / 2 + 0.25 for step in range(12, -1, -1)])
    head = x.astype(np.float32).astype(np.float64)  # its square is exact; `exp` would magnify a rounding
    tail = x / math.pi * integral * np.exp((head - x) * (head + x)) * np.exp(-head * head)
    return tail + (x < 2 * math.pi) * 2 / (1 + np.exp(4 * math.pi * x))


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


_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6, 16: -3617 / 510}
_FAR = 10  # from here on, the asymptotic series with those numbers are exact to rounding
_DIGAMMA_ZERO, _DIGAMMA_ZERO_REST = 1.4616321449683622, 9.549995429965697e-17


def _zeta(power: int, x: Array) -> Array:
    """The Hurwitz zeta function, `sum((x + k) ** -power)`: the first terms directly, the rest by Euler-Maclaurin."""
    terms = _FAR + 2 * power
    far = x + terms
    series = [number * math.comb(power + n - 2, n - 1) / n for n, number in _BERNOULLI.items()]
    rest = far ** (1 - power) * (1 / (power - 1) + (0.5 + polynomial(far**-2, series) / far) / far)
    return sum(((x + k) ** -power for k in reversed(range(terms))), rest)


@cache
def _gammaln_taylor() -> list[float]:
    """The Taylor coefficients of `gammaln` around 2, for a distance up to 1/2."""
    return [0, 1 - np.euler_gamma, *[(-1) ** n * _zeta(n, 2.0) / n for n in range(2, 28)]]


def gammaln(x: Array) -> Array:
    """Stirling's series far out; nearer, `gamma(x + 1) = x gamma(x)` leads to 2; below 0, the reflection formula."""
    size = np.abs(x)
    whole = np.rint(size)
    offset, logarithm = size - whole, np.log(size)
    rising = math.prod(np.where(whole > k, offset + k, 1) for k in range(2, _FAR))
    steps = np.where(whole > 1, np.log(rising), -np.log1p(offset) - np.where(whole == 0, logarithm, 0))
    near = polynomial(offset, _gammaln_taylor()) + steps
    series = polynomial(size**-2, [number / (n * (n - 1)) for n, number in _BERNOULLI.items()]) / size
    far = (size - 0.5) * (logarithm - 1) + (math.log(2 * math.pi) / 2 - 0.5 + series)
    positive = np.where(size < _FAR, near, far)
    sinc = np.where(offset == 0, 1, np.sin(math.pi * offset) / (math.pi * offset))
    reflected = -np.log(np.abs(offset) * sinc) - logarithm - positive
    return np.where(np.isinf(x), math.inf, np.where(x < 0, reflected, positive))


def digamma(x: Array) -> Array:
    """`digamma(x) - digamma(zero)`, with `x - zero` drawn out of each term so that nothing cancels near the zero.

    The terms are those of `digamma(x) = digamma(x + 1) - 1 / x`, and then of the asymptotic series.
    """
    y = np.where(x < 0, 1 - x, x)
    distance = y - _DIGAMMA_ZERO - _DIGAMMA_ZERO_REST
    u, v = 1 / (y + _FAR), 1 / (_DIGAMMA_ZERO + _FAR)
    at_zero, quotient = 0.0, 0.0  # the series in v * v, and its divided difference between u * u and v * v
    for n, number in reversed(_BERNOULLI.items()):
        at_zero = at_zero * v * v + number / n
        quotient = quotient * u * u + at_zero
    rest = distance * u * v * (0.5 + (u + v) * quotient)
    steps = sum((distance / (_DIGAMMA_ZERO + k) / (y + k) for k in reversed(range(_FAR))), rest)
    positive = steps + np.log1p(distance * v)
    offset = x - np.rint(x)
    reflected = np.where(offset == 0, math.nan, positive - math.pi / np.tan(math.pi * offset))
    return np.where(x < 0, reflected, np.where(x == 0, -1 / x, np.where(x == math.inf, x, positive)))


def polygamma(x: Array, order: int) -> Array:
    """A derivative of `digamma`, from the Hurwitz zeta function; below 0, by the reflection formula."""
    power = order + 1
    total = _zeta(power, np.where(x < 0, 1 - x, x))
    if np.any(x < 0):
        offset = x - np.rint(x)
        sign = (-1) ** power
        total = np.where(x < 0, _zeta(power, offset) + sign * _zeta(power, 1 - offset) - sign * total, total)
    return (-1) ** power * float(math.factorial(order)) * total
