"""SIMD exponentials, logarithms, hyperbolic functions and erf, since libm handles one lane at a time.

Each reduces its argument to a small range, where a polynomial serves.
"""

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev

from ...core.dtypes import DType, float32
from ...ops.kernels import approximations
from .ir import Reg
from .polynomials import (
    economized,
    either,
    exact_product,
    exact_sum,
    horner,
    integers,
    ldexp,
    magnitude,
    nearest,
    power_of_two,
    series,
    signed_like,
)

# Constants in two parts. The first has so few bits that its product with any exponent is exact.
LN2 = 355 / 512, -2.1219444005469057e-4
_LOG10_2 = 1233 / 4096, 4.605038981195214e-06
_REDUCED = 0.3466  # half of ln 2
RATIO_SQUARED = 0.02944  # of `(m - 1) / (m + 1)`, for a mantissa from sqrt(1/2) to sqrt(2)


# Exponentials


def _exp_term(k: int) -> float:
    return 1 / math.factorial(k + 2)


def _expm1_near_zero(x: Reg) -> Any:
    return series(x, _exp_term, -_REDUCED, _REDUCED, 1).fma(x * x, x)


def _reduced(x: Reg) -> tuple[Any, Any]:
    """`n` and a small `r` such that `x = n ln 2 + r`."""
    whole, exponent = nearest(x, 1 / math.log(2))
    return exponent, whole.fma(-LN2[1], whole.fma(-LN2[0], x))


def _at_most(x: Reg, limit: float) -> Any:
    return (x > limit).select(limit, x)


def _in_range(x: Reg, unit: float) -> tuple[Any, Any]:
    """Where `2 ** (x / unit)` vanishes, and `x` without its extremes. Some CPUs are slow to underflow."""
    info = np.finfo(x.dtype)
    vanishes = x < (info.minexp - info.nmant - 1) * unit
    return vanishes, vanishes.select(0, _at_most(x, (info.maxexp + 1) * unit))


def exp(x: Reg) -> Any:
    vanishes, x = _in_range(x, math.log(2))
    exponent, rest = _reduced(x)
    return vanishes.select(0, ldexp(1 + _expm1_near_zero(rest), exponent))


def exp2(x: Reg) -> Any:
    vanishes, x = _in_range(x, 1)
    whole, exponent = nearest(x, 1)
    return vanishes.select(0, ldexp(1 + _expm1_near_zero((x - whole) * math.log(2)), exponent))


def exp_of_sum(high: Reg, low: Reg) -> Any:
    """`exp(high + low)`, where `low` holds further digits. It rounds once, so a result that can be exact is."""
    vanishes, x = _in_range(high, math.log(2))
    whole, exponent = nearest(x, 1 / math.log(2))
    rest, lost = exact_sum(whole.fma(-LN2[0], x), whole.fma(-LN2[1], (x == high).select(low, 0)))
    head, tail = exact_sum(1, rest)
    tail = series(rest, _exp_term, -_REDUCED, _REDUCED, 0.25).fma(rest * rest, lost.fma(head, tail))
    return vanishes.select(0, ldexp(head + tail, exponent))


def expm1(x: Reg) -> Any:
    info = np.finfo(x.dtype)
    exponent, rest = _reduced(_at_most((x < -40).select(-40, x), (info.maxexp + 0.25) * math.log(2)))
    half = power_of_two(exponent - 1, x)  # the whole could overflow
    return (magnitude(x) < 1e-20).select(x, half.fma(_expm1_near_zero(rest), half - 0.5) * 2)


# Logarithms


def _split(x: Reg) -> tuple[Any, Any]:
    """`n` and `m` such that a normal `x = 2**n * m`, with `m` between sqrt(1/2) and sqrt(2)."""
    bits, digits = x.view(integers(x)), np.finfo(x.dtype).nmant
    exponent = (bits - int(np.array(math.sqrt(0.5), x.dtype).view(integers(x)))) >> digits
    return exponent, (bits - (exponent << digits)).view(x.dtype)


def _as_float(exponent: Reg, like: Reg) -> Any:
    """Without the conversion of 64-bit integers, which few CPUs have."""
    rounder = like.code.constant(like.dtype, 1.5 * 2.0 ** np.finfo(like.dtype).nmant)
    return (exponent + rounder.view(exponent.dtype)).view(like.dtype) - rounder


def frexp(x: Reg) -> tuple[Any, Any]:
    """As `_split`, for denormal numbers too, and with the exponent as a float."""
    info = np.finfo(x.dtype)
    denormal = x < float(info.tiny)
    exponent, mantissa = _split(denormal.select(x * 2.0**info.nmant, x))
    return _as_float(denormal.select(exponent - info.nmant, exponent), x), mantissa


def _artanh_term(k: int) -> float:
    return 2 / (2 * k + 3)


def _log1p_near_zero(x: Reg) -> Any:
    ratio = x / (2 + x)  # the result is 2 artanh(ratio), and `2 * ratio = x - ratio * x`
    square = ratio * ratio
    return ratio.fma(series(square, _artanh_term, 0, RATIO_SQUARED, 8).fma(square, -x), x)


def at_edges(x: Reg, logarithm: Reg) -> Any:
    """The logarithm of `x`, given one that is right if that is positive and finite."""
    return (x > 0).select((x < math.inf).select(logarithm, x), either(x == 0, -math.inf, math.nan, x))


def log(x: Reg) -> Any:
    whole, mantissa = frexp(x)
    return at_edges(x, whole.fma(LN2[0], whole.fma(LN2[1], _log1p_near_zero(mantissa - 1))))


def log2(x: Reg) -> Any:
    whole, mantissa = frexp(x)
    return at_edges(x, _log1p_near_zero(mantissa - 1).fma(math.log2(math.e), whole))


def log10(x: Reg) -> Any:
    whole, mantissa = frexp(x)
    rest = _log1p_near_zero(mantissa - 1).fma(math.log10(math.e), whole * _LOG10_2[1])
    return at_edges(x, whole.fma(_LOG10_2[0], rest))


def _log1p(x: Reg, doubled: Reg | None = None) -> Any:
    """`log(1 + x)`, or where it is `doubled`, `log(2 + 2 x)`."""
    exponent, mantissa = _split(total := 1 + x)
    scale, whole = power_of_two(-exponent, x), _as_float(exponent, x)
    excess = (x > 2.0**60).select(mantissa - 1, x.fma(scale, scale - 1))  # with the digits that the total has lost
    whole = whole if doubled is None else doubled.select(whole + 1, whole)
    return at_edges(total, whole.fma(LN2[0], whole.fma(LN2[1], _log1p_near_zero(excess))))


def log1p(x: Reg) -> Any:
    return (x == 0).select(x, _log1p(x))


# Hyperbolic functions

_HUGE = 2.0**28  # from here on, 1 is lost beside the square


def tanh(x: Reg) -> Any:
    exponent, rest = _reduced(_at_most(magnitude(x) * 2, 40))
    scale = power_of_two(exponent, x)
    growth = scale.fma(_expm1_near_zero(rest), scale - 1)
    return signed_like(growth / (growth + 2), x)


def _cosh_term(k: int) -> float:
    return 1 / math.factorial(2 * k + 2)


def _sinh_term(k: int) -> float:
    return 1 / math.factorial(2 * k + 3)


def _hyperbolic(x: Reg, sign: int) -> Any:
    """`(exp(|x|) + sign * exp(-|x|)) / 2`, by the addition theorems."""
    exponent, rest = _reduced(_at_most(magnitude(x), (np.finfo(x.dtype).maxexp + 1.25) * math.log(2)))
    square, is_large = rest * rest, exponent > 60
    even = series(square, _cosh_term, 0, _REDUCED**2, 1) * square
    odd = series(square, _sinh_term, 0, _REDUCED**2, 1).fma(square * rest, rest)
    rising = power_of_two(exponent - is_large.astype(exponent.dtype) - 1, x)  # halved again, against overflow
    falling = is_large.select(0, power_of_two(-1 - exponent, x))
    same, other = falling.fma(sign, rising), falling.fma(-sign, rising)
    result = other.fma(odd, same * even) + same
    return is_large.select(result * 2, result)


def sinh(x: Reg) -> Any:
    return signed_like(_hyperbolic(x, -1), x)


def cosh(x: Reg) -> Any:
    return _hyperbolic(x, 1)


def arcsinh(x: Reg) -> Any:
    size = magnitude(x)
    rise = x.fma(x, 1).intrinsic("sqrt") - 1
    rise = (size < 1).select(rise.fma(-rise, x.fma(x, rise * -2)).fma(0.5, rise), rise)  # a step of Newton's method
    return signed_like(_log1p((size > _HUGE).select(size - 1, size + rise), size > _HUGE), x)


def arccosh(x: Reg) -> Any:
    excess = (x < 1).select(math.nan, x - 1)
    return _log1p((x > _HUGE).select(excess, excess + excess.fma(excess, excess * 2).intrinsic("sqrt")), x > _HUGE)


def arctanh(x: Reg) -> Any:
    size = magnitude(x)
    return signed_like(_log1p(size * 2 / (1 - size)) * 0.5, x)


# The error function

_MIDDLE = 3.75  # of Shepherd and Laframboise's map from the positive numbers to the range from -1 to 1


@cache
def _erfc_fit(dtype: DType) -> list[float]:
    """`(1 + 2 x) exp(x²) erfc(x) - 1.25`, from so many of its values that their rounding averages out."""
    count = 2048
    odd = 2 * np.arange(count) + 1
    x = _MIDDLE / np.tan(odd * (math.pi / 4 / count)) ** 2
    with np.errstate(all="ignore"):
        values = (1 + 2 * x) * approximations.scaled_erfc(x) - 1.25
    cosines = np.cos(np.outer(np.arange(26), odd) % (4 * count) * (math.pi / 2 / count))
    terms = (cosines * values).mean(1)
    return economized(Chebyshev([terms[0], *2 * terms[1:]]), float(np.finfo(dtype).eps) / 4)


def _tail(x: Reg, factor: float = 1) -> Any:
    """`erfc(x * sqrt(factor))` from 0 on, for a factor of 1 or 1/2."""
    x = _at_most(x, 40)
    y = x * math.sqrt(factor)
    scaled = (horner((y - _MIDDLE) / (y + _MIDDLE), _erfc_fit(x.dtype)) + 1.25) / y.fma(2, 1)
    return (x == 0).select(1, scaled * exp_of_sum(*exact_product(x * -factor, x)))


def ndtr(x: Reg) -> Any:
    tail = _tail(magnitude(x), 0.5) * 0.5
    return (x > 0).select(1 - tail, tail)


def erfc(x: Reg) -> Any:
    tail = _tail(magnitude(x))
    return (x < 0).select(2 - tail, tail)


def _erf_term(k: int) -> float:
    return 2 / math.sqrt(math.pi) * (1 if k % 2 else -1) / (math.factorial(k + 1) * (2 * k + 3))


def erf(x: Reg) -> Any:
    if x.dtype == float32:
        x = signed_like(_at_most(magnitude(x), approximations.ERF_FIT_LIMIT), x)
        return tanh(x * horner(x * x, approximations.ERF_FIT))
    size = magnitude(x)
    near_zero = series(x * x, _erf_term, 0, 1, 0.25).fma(x * x, 2 / math.sqrt(math.pi)) * x
    return (size < 1).select(near_zero, signed_like(1 - _tail(_at_most(size, 6)), x))
