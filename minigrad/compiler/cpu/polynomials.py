"""What the SIMD forms of the elementary functions share: short polynomials, and the parts of a float."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from ...core.dtypes import DType
from .ir import Reg


def horner(x: Reg, coefficients: Sequence[float]) -> Any:
    result = x.code.constant(x.dtype, coefficients[-1], x.lanes)
    for coefficient in reversed(coefficients[:-1]):
        result = result.fma(x, coefficient)
    return result


def economized(series: Chebyshev, tolerance: float) -> list[float]:
    """The coefficients of the powers, without the Chebyshev terms that are too small to matter."""
    return list(series.trim(tolerance).convert(kind=Polynomial).coef)


@cache
def _fitted(term: Callable[[int], float], low: float, high: float, tolerance: float) -> list[float]:
    count = next(k for k in range(2, 99) if abs(term(k)) * max(-low, high) ** k < tolerance / 16)
    return economized(Polynomial([term(k) for k in range(count)]).convert([low, high], Chebyshev), tolerance)


def series(x: Reg, term: Callable[[int], float], low: float, high: float, ulps: float) -> Any:
    """The sum of `term(k) * x**k`, for `x` within these limits, to so many units in the last place of 1."""
    return horner(x, _fitted(term, low, high, ulps * float(np.finfo(x.dtype).eps)))


def integers(x: Reg) -> DType:
    return np.dtype(f"i{x.dtype.itemsize}")


def magnitude(x: Reg) -> Any:
    return x.intrinsic("fabs")


def signed_like(x: Reg, sign: Reg) -> Any:
    return x.intrinsic("copysign", sign)


def either(condition: Reg, if_true: float, if_false: float, like: Reg) -> Any:
    """A choice between two numbers, in the type of `like`."""
    return condition.select(like.code.constant(like.dtype, if_true), if_false)


def nearest(x: Reg, factor: float) -> tuple[Any, Any]:
    """The integer nearest to `x * factor`, as a float and as an integer."""
    # Adding this constant rounds to an integer, and leaves that in the low bits.
    rounder = x.code.constant(x.dtype, 1.5 * 2.0 ** np.finfo(x.dtype).nmant, x.lanes)
    shifted = x.fma(factor, rounder)
    return shifted - rounder, shifted.view(integers(x)) - rounder.view(integers(x))


def power_of_two(exponent: Reg, like: Reg) -> Any:
    info = np.finfo(like.dtype)
    return ((exponent + (info.maxexp - 1)) << info.nmant).view(like.dtype)


def ldexp(x: Reg, exponent: Reg) -> Any:
    half = exponent >> 1  # two factors reach the denormal numbers and infinity, which one cannot
    return x * power_of_two(half, x) * power_of_two(exponent - half, x)


def exact_fma(a: Reg, b: Reg | float, addend: Reg | float) -> Any:
    """`a * b + addend` in one rounding, even on a CPU that has to call libm for that."""
    return a.intrinsic("fma", b, addend)


def exact_product(a: Reg, b: Reg | float) -> tuple[Any, Any]:
    """The rounded product, and what it lacks."""
    product = a * b
    return product, exact_fma(a, b, -product)


def exact_sum(large: Any, small: Reg) -> tuple[Any, Any]:
    """The rounded sum, and what it lacks."""
    total = large + small
    return total, small - (total - large)


def split_constant(high: float, low: float, like: Reg) -> tuple[float, float]:
    """A constant that is given as the sum of two floats, as such a sum in the type of `like`."""
    rounded = float(like.dtype.type(high))
    return rounded, high - rounded + low
