"""SIMD circular functions and their inverses."""

import math
from typing import Any

from .ir import Reg, Variable
from .polynomials import either, exact_fma, integers, magnitude, nearest, series, signed_like, split_constant

_PI = math.pi, 1.2246467991473532e-16, -2.9947698097183397e-33  # as a sum
_LARGEST = 1 << 17  # beyond it, libm reduces the argument
_MARGIN = 1.02  # on the reduced argument, since the number of turns is rounded


def _reduced(x: Reg, half_turns: Reg) -> Any:
    """`x - half_turns * pi`, with all its digits."""
    first, rest = split_constant(_PI[0], _PI[1], x)
    for part in (first, *split_constant(rest, _PI[2], x)):
        x = exact_fma(half_turns, -part, x)
    return x


def _unless_huge(x: Reg, name: str, near: Reg) -> Any:
    result, is_huge = Variable(near), magnitude(x) > _LARGEST
    with x.code.when(is_huge.any()):
        result.value = is_huge.select(x.intrinsic(name), near)
    return result.value


def _sin_term(k: int) -> float:
    return (1 if k % 2 else -1) / math.factorial(2 * k + 3)


def _cos_term(k: int) -> float:
    return (1 if k % 2 else -1) / math.factorial(2 * k + 2)


def _sin_within(x: Reg, limit: float) -> Any:
    square = x * x
    return (series(square, _sin_term, 0, (limit * _MARGIN) ** 2, 0.125) * square).fma(x, x)


def _wave(x: Reg, half_turns: Reg, count: Reg) -> Any:
    """`sin(x - half_turns * pi)`, negated if the count is odd. Rounding may not take it beyond 1."""
    x = _sin_within(_reduced(x, half_turns), math.pi / 2)
    x = (x > 1).select(1, x)
    x = (x < -1).select(-1, x)
    return (x.view(integers(x)) ^ count << 8 * x.dtype.itemsize - 1).view(x.dtype)


def sin(x: Reg) -> Any:
    whole, count = nearest(x, 1 / math.pi)
    return _unless_huge(x, "sin", (x == 0).select(x, _wave(x, whole, count)))


def cos(x: Reg) -> Any:
    whole, count = nearest(x + math.pi / 2, 1 / math.pi)
    return _unless_huge(x, "cos", (x == 0).select(1, _wave(x, whole - 0.5, count)))


def tan(x: Reg) -> Any:
    whole, count = nearest(x, 2 / math.pi)
    rest, is_odd = _reduced(x, whole * 0.5), count & 1 != 0
    sine, square = _sin_within(rest, math.pi / 4), rest * rest
    cosine = series(square, _cos_term, 0, (math.pi / 4 * _MARGIN) ** 2, 0.25).fma(square, 1)
    return _unless_huge(x, "tan", (x == 0).select(x, is_odd.select(-cosine, sine) / is_odd.select(sine, cosine)))


def _plus_half_turns(x: Reg, half_turns: Reg) -> Any:
    high, low = split_constant(_PI[0], _PI[1], x)
    return half_turns.fma(high, half_turns.fma(low, x))


def _arcsin_term(k: int) -> float:
    return math.comb(2 * k + 2, k + 1) / (4 ** (k + 1) * (2 * k + 3))  # type: ignore[no-any-return]


def _small_angle(x: Reg) -> tuple[Any, Any]:
    """Where `|x|` is above a half; and there its arccosine, elsewhere its arcsine."""
    size = magnitude(x)
    is_steep = size > 0.5
    square = is_steep.select(size.fma(-0.5, 0.5), x * x)
    sine = is_steep.select(square.intrinsic("sqrt") * 2, size)
    return is_steep, (series(square, _arcsin_term, 0, 0.25, 1) * square).fma(sine, sine)


def arcsin(x: Reg) -> Any:
    is_steep, angle = _small_angle(x)
    return signed_like(is_steep.select(_plus_half_turns(-angle, x.code.constant(x.dtype, 0.5)), angle), x)


def arccos(x: Reg) -> Any:
    is_steep, angle = _small_angle(x)
    angle = signed_like(angle, x)
    return _plus_half_turns(is_steep.select(angle, -angle), is_steep.select(either(x < 0, 1, 0, x), 0.5))


def _arctan_term(k: int) -> float:
    return (1 if k % 2 else -1) / (2 * k + 3)


def _octant(rise: Reg, run: Any) -> tuple[Any, Any]:
    """The angle of a slope from 0 on, as a small one and a multiple of pi."""
    is_steep, is_flat = rise * 0.4142 > run, rise <= run * 0.4142
    top = is_flat.select(rise, is_steep.select(-run, rise - run))
    slope = top / is_flat.select(run, is_steep.select(rise, rise + run))
    square = slope * slope
    angle = (series(square, _arctan_term, 0, 0.1716, 1) * square).fma(slope, slope)
    return angle, is_flat.select(0, either(is_steep, 0.5, 0.25, rise))


def arctan(x: Reg) -> Any:
    return signed_like(_plus_half_turns(*_octant(magnitude(x), 1.0)), x)


def arctan2(y: Reg, x: Reg) -> Any:
    rise, run = map(magnitude, y.code.coerce(y, x))
    # No sum may overflow, and no product be denormal. Two zeros or two infinities have no quotient.
    scale = either((rise > 4) & (run > 4), 0.25, 1, x) * either((rise < 1) & (run < 1), 2.0**60, 1, x)
    is_equal = rise == run
    angle, half_turns = _octant(is_equal.select(either(y == 0, 0, 1, x), rise * scale), is_equal.select(1, run * scale))
    is_left = x.view(integers(x)) < 0
    return signed_like(_plus_half_turns(is_left.select(-angle, angle), is_left.select(1 - half_turns, half_turns)), y)
