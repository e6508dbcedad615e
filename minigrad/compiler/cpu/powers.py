"""SIMD powers, roots and remainders. As in libm, a result that can be exact is."""

import math
from typing import Any

import numpy as np

from ...core.dtypes import float32, float64
from .ir import Reg, Variable
from .polynomials import (
    either,
    exact_fma,
    exact_product,
    exact_sum,
    horner,
    integers,
    magnitude,
    series,
    signed_like,
    split_constant,
)
from .transcendental import LN2, RATIO_SQUARED, exp_of_sum, frexp

# The largest whole powers that are products. Those of float32 are made in float64, and so round once.
_MOST_FACTORS = {float32: 32, float64: 8}


def power(base: Reg, exponent: Reg) -> Any:
    count: Any = exponent.number
    if base.dtype.kind != "f":
        return _product(base, int(count)) if count is not None and count >= 0 else _integer_power(base, exponent)
    if count is None or abs(count) > _MOST_FACTORS[base.dtype] or count != np.rint(count):
        return _real_power(base, exponent)
    product = _product(base.astype(float64) if abs(count) > 3 or count < -1 else base, abs(int(count)))
    return product if count >= 0 else 1 / product


def _product(x: Reg, count: int) -> Any:
    result = x if count else x.code.constant(x.dtype, 1)
    for bit in f"{count:b}"[1:]:
        result = result * result * x if bit == "1" else result * result
    return result


def _integer_power(base: Reg, exponent: Reg) -> Any:
    code = base.code
    with code.when((exponent < 0).any()):
        code.ret(1)
    result, square, left = map(Variable, code.coerce(1, base, exponent))
    with code.forever() as break_unless:
        break_unless((left.value != 0).any())
        result.value *= (left.value & 1 != 0).select(square.value, 1)
        square.value, left.value = square.value * square.value, left.value >> 1
    return result.value


def _artanh_term(k: int) -> float:
    return 2 / (2 * k + 5)


def _long_log(x: Reg) -> tuple[Any, Any]:
    """The logarithm as a sum of two floats, since a large exponent magnifies its error."""
    whole, mantissa = frexp(x)
    above, (total, total_low) = mantissa - 1, exact_sum(1, mantissa)
    inverse = 1 / total
    ratio = above * inverse  # log(mantissa) = 2 ratio + 2/3 ratio**3 + ...
    ratio_low = ratio.fma(-total_low, exact_fma(-ratio, total, above)) * inverse
    square, square_low = exact_product(ratio, ratio)
    cube, cube_low = exact_product(square, ratio)
    factor, factor_low = split_constant(2 / 3, 2.0**-53 / 3, x)
    term, low = exact_product(cube, factor)
    low = square_low.fma(ratio, cube_low).fma(factor, ratio_low.fma(square.fma(2, 2), low))
    low = series(square, _artanh_term, 0, RATIO_SQUARED, 0.25).fma(square, factor_low).fma(cube, low)
    high, lost = exact_sum(ratio * 2, term)
    high, lost_again = exact_sum(whole * LN2[0], high)
    return exact_sum(high, whole.fma(LN2[1], low + lost + lost_again))


def _real_power(x: Reg, y: Reg) -> Any:
    size = magnitude(x)
    logarithm, low = _long_log(size)
    product, lost = exact_product(logarithm, y)
    result = Variable(exp_of_sum(product, low.fma(y, lost)))
    with x.code.when((~((x > 0) & (x + magnitude(y) < math.inf))).any()):
        limit = ((x != x) | (y != y)).select(math.nan, either((size > 1) == (y > 0), math.inf, 0, x))
        value = ((y == 0) | (size == 1)).select(1, ((size > 0) & (size < math.inf)).select(result.value, limit))
        is_whole, half = y.intrinsic("trunc") == y, y * 0.5
        value = (is_whole & (half.intrinsic("trunc") != half)).select(signed_like(value, x), value)
        result.value = (~is_whole & (x < 0) & (x > -math.inf)).select(math.nan, value)
    return result.value


def cbrt(x: Reg) -> Any:
    """The bits give a guess of the inverse root, which improves without any division."""
    info, size, int32 = np.finfo(x.dtype), magnitude(x), np.dtype(np.int32)
    scaled, shift = size * either(size < 1, 2.0**54, 2.0**-54, x), 8 * x.dtype.itemsize - 32
    bits = (scaled.view(integers(x)) >> shift).astype(int32).astype(float32)
    guess = bits.fma(-1 / 3, 4 / 3 * (info.maxexp - 1.05) * 2 ** (info.nmant - shift)).astype(int32)
    inverse = (guess.astype(integers(x)) << shift).view(x.dtype)
    for terms in [3] if x.dtype == float32 else [3, 2]:
        miss = (scaled * inverse).fma(-(inverse * inverse), 1)
        inverse = (inverse * miss).fma(horner(miss, [1 / 3, 2 / 9, 14 / 81][:terms]), inverse)
    root = scaled * (square := inverse * inverse)
    root = exact_fma(root * root, -root, scaled).fma(square * (1 / 3), root) * either(size < 1, 2.0**-18, 2.0**18, x)
    return ((size > 0) & (size < math.inf)).select(signed_like(root, x), x)


def hypot(a: Reg, b: Reg) -> Any:
    a, b, info = magnitude(a), magnitude(b), np.finfo(a.dtype)
    limit, factor = 2.0 ** (info.maxexp // 4), 2.0 ** (3 * info.maxexp // 4 - 8)  # so that the squares are normal
    is_large, is_small = a + b > limit, a + b < 1 / limit
    scale = is_large.select(1 / factor, either(is_small, factor, 1, a))
    x, y = a * scale, b * scale
    result = x.fma(x, y * y).intrinsic("sqrt") * is_large.select(factor, either(is_small, 1 / factor, 1, a))
    return ((a == math.inf) | (b == math.inf)).select(math.inf, result)


def _fmod(a: Reg, b: Reg) -> Any:
    """The exact remainder with the sign of `a`, unless it is zero."""
    quotient = (a / b).intrinsic("trunc")
    rest = exact_fma(-quotient, b, a)
    result = Variable(((rest != 0) & ((rest < 0) ^ (a < 0))).select(rest + signed_like(b, a), rest))
    is_hard = (magnitude(quotient) >= 2.0 ** np.finfo(a.dtype).nmant) | (magnitude(b) == math.inf)
    with a.code.when(is_hard.any()):
        result.value = a % b
    return result.value


def float_divmod(a: Reg, b: Reg) -> tuple[Any, Any]:
    """The quotient and the remainder, by the steps that NumPy and Python take."""
    rest = _fmod(a, b)
    is_opposed = (rest != 0) & ((rest < 0) ^ (b < 0))
    quotient = (a - rest) / b - either(is_opposed, 1, 0, a)
    whole = quotient.intrinsic("floor")
    whole = signed_like((quotient - whole > 0.5).select(whole + 1, whole), a / b)
    return (b == 0).select(a / b, whole), signed_like(is_opposed.select(rest + b, rest), b)
