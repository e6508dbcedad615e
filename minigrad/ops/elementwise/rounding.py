"""Rounding ops. Their gradient is zero, and integers keep their type."""

from typing import Literal, TypeAlias, get_args

import numpy as np

from ...core import dtypes
from ...core.op import Array
from ..base.axes import as_integer
from ..base.numpy_api import implements
from ..base.operands import cast, copy, detach, operand, widen
from .arithmetic import Step, abs, add, divide, floor_divide, multiply, remainder, sign, subtract
from .family import unary, where

Ties: TypeAlias = Literal["even", "away", "down"]


class Floor(Step):
    """Rounded toward minus infinity. The gradient is zero."""

    compute = np.floor


class Ceil(Step):
    """Rounded toward plus infinity. The gradient is zero."""

    compute = np.ceil


class Trunc(Step):
    """Rounded toward zero. The gradient is zero."""

    compute = np.trunc


class Rint(Step):
    compute, kinds = np.rint, "fc"
    _takes = "floats"


floor = unary(Floor())
ceil = unary(Ceil())
trunc = unary(Trunc())


@implements(np.fix)
def fix(x: Array) -> Array:
    """Another name for `trunc`."""
    return trunc(x)


@implements(np.rint)
def rint(x: Array, /) -> Array:
    """The nearest whole number, and of two the even one. Unlike in NumPy, integers keep their type."""
    return round(x)


@implements(np.round, np.around)
def round(x: Array, decimals: int = 0, *, ties: Ties = "even") -> Array:
    """`x` rounded to `decimals` places, which may be negative. The gradient is zero.

    A tie goes to the `"even"` neighbour, `"away"` from zero, or `"down"` toward minus infinity.

    >>> mg.round([-2.5, 0.5, 1.5], ties="away")
    Tensor([-3.,  1.,  2.])
    """
    if ties not in get_args(Ties):
        raise ValueError(f"round: ties must be one of {get_args(Ties)}, not {ties!r}")
    x, decimals = operand(x), as_integer("round", "decimals", decimals)
    if dtypes.kind(x.dtype) in "bui":
        return copy(x) if decimals >= 0 else cast(_to_multiple(x, 10 ** min(-decimals, 20), ties), x.dtype)
    return cast(_to_places(x, decimals, ties), x.dtype) if decimals else _to_whole(x, ties)


def _to_whole(x: Array, ties: Ties) -> Array:
    nearest = Rint()(x)
    if ties == "even":
        return nearest
    # This difference is exact, whereas `floor(x + 0.5)` rounds twice.
    is_tie = abs(subtract(x, nearest)) == 0.5
    return where(is_tie, floor(x) if ties == "down" else trunc(add(x, sign(x))), nearest)


def _to_places(x: Array, decimals: int, ties: Ties) -> Array:
    """Scale, round and scale back, as NumPy does, but leave alone what has no digits that far down."""
    places = max(decimals, -decimals)
    x = widen(x) if places <= 38 else cast(x, dtypes.common(x.dtype, dtypes.float64))
    there, back = (multiply, divide) if decimals > 0 else (divide, multiply)
    scale, beyond = 10.0 ** min(places, 308), 10.0 ** min(places - 308, 308)  # no float holds 1e309
    scaled = there(x, scale) if places <= 308 else there(there(x, scale), beyond)
    rounded = _to_whole(scaled, ties)
    rounded = back(rounded if places <= 308 else back(rounded, beyond), scale)
    return where(abs(scaled) < 2 / float(np.finfo(x.dtype).eps), rounded, detach(x))


def _to_multiple(x: Array, step: int, ties: Ties) -> Array:
    """`x` rounded to a multiple of `step` in integer arithmetic, which is exact beyond 2**53 too."""
    x = cast(x, dtypes.summed(x.dtype))
    if step > np.iinfo(x.dtype).max:
        return multiply(x, 0)
    below, excess = floor_divide(x, step), remainder(x, step)
    tie_goes_up = remainder(below, 2) == 1 if ties == "even" else x > 0 if ties == "away" else False
    return multiply(add(below, (excess > step // 2) | ((excess == step // 2) & tie_goes_up)), step)
