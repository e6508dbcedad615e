"""The gamma function and its relatives, of float64 arrays, to a few ulps.

Below 0, and around the zeros of `betaln`, the error may be that small only absolutely.
"""

import math
from functools import cache

import numpy as np

from ...core.op import Array
from .approximations import ROOT_TWO_PI, choose, polynomial

_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6, 16: -3617 / 510}
_FAR = 10  # from here on, the asymptotic series with those numbers are exact to rounding
_DIGAMMA_ZERO, _DIGAMMA_ZERO_REST = 1.4616321449683622, 9.549995429965697e-17


def _raised(x: Array, power: int) -> Array:
    """`x ** power` by repeated squaring, which in native code is many times faster than `pow`."""
    if power == 1:
        return x
    root = _raised(x, power // 2)
    return root * root * x if power % 2 else root * root


def _euler_maclaurin(power: int) -> tuple[int, list[float]]:
    """For the sum of `(x + k) ** -power`: how many terms to add directly, and the series that corrects the rest."""
    return _FAR + 2 * power, [number * math.comb(power + n - 2, n - 1) / n for n, number in _BERNOULLI.items()]


def _zeta(power: int, x: Array, unit: float = 1) -> Array:
    """The Hurwitz zeta function, `sum((x + k) ** -power)`, times `unit ** power`."""
    terms, series = _euler_maclaurin(power)
    far = x + terms
    rest = 1 / (power - 1) + (0.5 + polynomial(1 / (far * far), series) / far) / far
    rest = _raised(unit / far, power - 1) * unit * rest
    return sum((_raised(unit / (x + k), power) for k in reversed(range(terms))), rest)


def stirling_rest(x: Array) -> Array:
    """What `gammaln` has beyond Stirling's formula, for `x` from 10 on."""
    return polynomial(1 / (x * x), [number / (n * (n - 1)) for n, number in _BERNOULLI.items()]) / x


def digamma_rest(x: Array) -> Array:
    """`digamma(x + 1) - log(x)`, for `x` from 10 on."""
    return (0.5 - polynomial(1 / (x * x), [number / n for n, number in _BERNOULLI.items()]) / x) / x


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
    far = (size - 0.5) * (logarithm - 1) + (math.log(2 * math.pi) / 2 - 0.5 + stirling_rest(size))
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
    if not order:
        return digamma(x)
    power, factorial = order + 1, math.factorial(order)
    sign, unit = (-1) ** power, 2 ** (factorial.bit_length() // power)  # so that only the result can underflow
    total = _zeta(power, np.where(x < 0, 1 - x, x), unit)

    def reflected() -> Array:
        offset = x - np.rint(x)
        periodic = _zeta(power, np.abs(offset), unit) + sign * _zeta(power, 1 - np.abs(offset), unit)
        return np.where(offset < 0, sign * periodic, periodic) - sign * total

    return sign * factorial / unit**power * choose(x < 0, reflected, lambda: total)


def polygamma_difference(x: Array, step: Array, order: int) -> Array:
    """`polygamma(x + step) - polygamma(x)`. It is taken term by term, so that a small step cancels nothing."""
    power = order + 1
    terms, series = _euler_maclaurin(power)

    def drops(y: Array, step: Array, count: int) -> list[Array]:
        """`y ** -n - (y + step) ** -n`, for `n` from 0 to `count`."""
        here, there = 1 / y, 1 / (y + step)
        found = [0, part := step * there * here]
        for _ in range(count - 1):
            part = part * here
            found.append(found[-1] * there + part)
        return found

    def by_terms(x: Array, step: Array) -> Array:
        far = drops(x + terms, step, order + max(_BERNOULLI))
        total = sum(weight * far[order + n] for n, weight in zip(_BERNOULLI, series)) + far[power] / 2
        total = total + (far[order] / order if order else np.log1p(step / (x + terms)))
        total = sum((drops(x + k, step, power)[power] for k in reversed(range(terms))), total)
        return (-1) ** order * float(math.factorial(order)) * total

    def close() -> Array:
        """Below 0, the reflection formula holds for `x` and for its fraction, with one periodic term."""
        sign = (-1) ** order
        outer = by_terms(np.where(x < 0, 1 - x, x), np.where(x < 0, -step, step))
        return choose(
            x < 0,
            lambda: by_terms(x - np.floor(x), step) + sign * (outer - by_terms(np.ceil(x) - x, -step)),
            lambda: outer,
        )

    to_pole = np.abs(x - np.minimum(np.rint(x), 0))
    return choose(np.abs(step) < to_pole / 2, close, lambda: polygamma(x + step, order) - polygamma(x, order))


def gamma(x: Array) -> Array:
    """From `gamma(1 + |x|)`, found as in `gammaln`. That is kept as two factors, since it may overflow alone."""
    size = np.abs(x)
    whole = np.rint(size)
    offset, capped, is_near = size - whole, np.minimum(size, 200), size < _FAR

    def near() -> Array:
        rising = math.prod(np.where(whole >= k, offset + k, 1) for k in range(2, _FAR + 1))
        return np.exp(polynomial(offset, _gammaln_taylor())) * np.where(whole == 0, 1 / (1 + offset), rising)

    def far() -> Array:
        return ROOT_TWO_PI * np.sqrt(capped) * np.exp(stirling_rest(capped)) * np.exp(-capped) * second

    def reflected() -> Array:
        sine = np.sin(math.pi * offset) * (1 - 2 * np.abs(whole - 2 * np.rint(whole / 2)))
        return np.where(offset == 0, math.nan, -math.pi / sine / first / second)

    second = np.where(is_near, 1, capped ** (capped / 2))
    first = choose(is_near, near, far)
    return choose(x < 0, reflected, lambda: first / np.minimum(x, 200) * second)


def _is_pole(x: Array) -> Array:
    return (x <= 0) & (x == np.rint(x))


def betaln(a: Array, b: Array) -> Array:
    """Where an argument is large, the terms of Stirling's formula that would cancel are left out."""
    low, high = np.minimum(a, b), np.maximum(a, b)
    poles_cancel = _is_pole(low) & _is_pole(low + high) & (high > 0) & (low > -math.inf)  # a finite limit
    low = np.where(poles_cancel, 1 - low - high, low)
    low, high = np.minimum(low, high), np.maximum(low, high)
    total, of_low = low + high, gammaln(low)

    def far() -> Array:
        shared = stirling_rest(high) - stirling_rest(total) - (high - 0.5) * np.log1p(low / high)
        both = math.log(ROOT_TWO_PI) - np.log(low) / 2 - low * np.log1p(high / low) + stirling_rest(low)
        one = of_low + low - low * np.log(total)
        return np.where(high == math.inf, np.where(low > 0, -high, high), shared + np.where(low < _FAR, one, both))

    result = choose((high >= _FAR) & (total >= _FAR), far, lambda: of_low + (gammaln(high) - gammaln(total)))
    return np.where(_is_pole(low) | _is_pole(high), math.inf, result)
