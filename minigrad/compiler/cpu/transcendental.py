"""SIMD exp, log, tanh, sin and cos, by range reduction and polynomials, since libm handles one lane at a time."""

import math
from collections.abc import Sequence

import numpy as np

from ...core.dtypes import float64
from .ir import Reg, Variable

# ln 2 in two parts. The first has so few bits that its product with any exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = -2.1219444005469057e-4
# The same for pi, in three parts, of which two are exact with any number of turns up to `_MOST_TURNS`.
_PI_PARTS = float.fromhex("0x1.921fb544p+1"), float.fromhex("0x1.0b4611a6p-33"), float.fromhex("0x1.3198a2e037073p-68")
_MOST_TURNS = 1 << 18


def polynomial(x: Reg, coefficients: Sequence[float]) -> Reg:
    result = x.code.constant(x.dtype, coefficients[-1], x.lanes)
    for coefficient in reversed(coefficients[:-1]):
        result = result.fma(x, coefficient)
    return result


def _integers(x: Reg) -> np.dtype[np.int64]:
    return np.dtype(f"i{x.dtype.itemsize}")


def _power_of_two(exponent: Reg, like: Reg) -> Reg:
    info = np.finfo(like.dtype)
    return ((exponent + (info.maxexp - 1)) << info.nmant).view(like.dtype)  # type: ignore[no-any-return]


def _split_exp(x: Reg) -> tuple[Reg, Reg]:
    """`n` and `m` such that `exp(x) = 2**n * (1 + m)`."""
    # Adding this constant rounds to an integer, and leaves that in the low bits.
    rounder = x.code.constant(x.dtype, 1.5 * 2.0 ** np.finfo(x.dtype).nmant, x.lanes)
    shifted = x.fma(1 / math.log(2), rounder)
    whole = shifted - rounder
    rest = whole.fma(-_LN2_LOW, whole.fma(-_LN2_HIGH, x))
    degree = 7 if x.dtype.itemsize == 4 else 13
    series = polynomial(rest, [1 / math.factorial(power) for power in range(2, degree + 1)])
    return shifted.view(_integers(x)) - rounder.view(_integers(x)), series.fma(rest * rest, rest)


def exp(x: Reg) -> Reg:
    info = np.finfo(x.dtype)
    lowest, highest = (info.minexp - info.nmant - 1) * math.log(2), (info.maxexp + 1) * math.log(2)
    vanishes = x < lowest  # kept out of the arithmetic, which some CPUs are slow to underflow
    exponent, excess = _split_exp(vanishes.select(0, (x > highest).select(highest, x)))
    half = exponent >> 1  # two factors reach the denormal numbers and infinity, which one cannot
    return vanishes.select(0, (1 + excess) * _power_of_two(half, x) * _power_of_two(exponent - half, x))  # type: ignore[no-any-return]


def tanh(x: Reg) -> Reg:
    twice = x.intrinsic("fabs") * 2
    exponent, excess = _split_exp((twice > 40).select(40, twice))
    scale = _power_of_two(exponent, x)
    expm1 = scale.fma(excess, scale - 1)
    return (expm1 / (expm1 + 2)).intrinsic("copysign", x)  # type: ignore[no-any-return]


def log(x: Reg) -> Reg:
    info, integers = np.finfo(x.dtype), _integers(x)
    denormal = x < float(info.tiny)
    bits = denormal.select(x * 2.0**info.nmant, x).view(integers)
    # x = 2**exponent * mantissa, with the mantissa between sqrt(1/2) and sqrt(2)
    exponent = (bits - int(np.array(math.sqrt(0.5), x.dtype).view(integers))) >> info.nmant
    mantissa = (bits - (exponent << info.nmant)).view(x.dtype)
    whole = exponent.astype(np.dtype(np.int32)).astype(x.dtype)
    whole = denormal.select(whole - info.nmant, whole)
    ratio = (mantissa - 1) / (mantissa + 1)  # log(mantissa) = 2 artanh(ratio)
    terms = 5 if x.dtype.itemsize == 4 else 11
    series = ratio * polynomial(ratio * ratio, [2 / (2 * term + 1) for term in range(terms)])
    result = whole.fma(_LN2_HIGH, whole.fma(_LN2_LOW, series))
    special = (x == 0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)  # type: ignore[no-any-return]


def _wave(x: Reg, name: str, phase: float) -> Reg:
    """`sin(x + phase * pi)`, from the distance of `x` to the nearest zero. Huge arguments go to libm's `name`."""
    wide, rounder = x.astype(float64), x.code.constant(float64, 1.5 * 2.0**52, x.lanes)
    shifted = wide.fma(1 / math.pi, phase) + rounder
    turns, rest = shifted - rounder - phase, wide
    for part in _PI_PARTS[: 2 if x.dtype.itemsize == 4 else 3]:
        rest = turns.fma(-part, rest)
    integers, rest = _integers(x), rest.astype(x.dtype)
    terms = range(1, 7 if x.dtype.itemsize == 4 else 11)
    series = polynomial(rest * rest, [(-1) ** term / math.factorial(2 * term + 1) for term in terms])
    sign = shifted.view(_integers(wide)).astype(integers) << (8 * x.dtype.itemsize - 1)
    near = (x == 0).select(1 if phase else x, (series * (rest * rest)).fma(rest, rest))
    result = Variable((near.view(integers) ^ sign).view(x.dtype))
    is_huge = x.intrinsic("fabs") > _MOST_TURNS
    with x.code.when(is_huge.any()):
        result.value = is_huge.select(x.intrinsic(name), result.value)
    return result.value  # type: ignore[no-any-return]


def sin(x: Reg) -> Reg:
    return _wave(x, "sin", 0.0)


def cos(x: Reg) -> Reg:
    return _wave(x, "cos", 0.5)
