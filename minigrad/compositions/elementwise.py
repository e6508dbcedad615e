"""Elementwise functions, and ranges on a logarithmic scale."""

import math
from typing import Any

import numpy as np

from ..core import dtypes
from ..core.dtypes import DTypeLike, as_dtype
from ..core.op import Array
from ..ops.base.operands import cast, operand, promote
from ..ops.elementwise import arithmetic
from ..ops.elementwise.family import where
from .common import composes, double, floats, of_kinds, refuse


def _real_floats(name: str, *values: Any) -> list[Array]:
    of_kinds(name, "biuf", *values)
    return floats(*values)


@composes(np.angle)
def angle(z: Array, deg: bool = False) -> Array:
    (z,) = floats(z)
    radians = np.arctan2(np.imag(z), np.real(z))
    return np.degrees(radians) if deg else radians


@composes(np.fabs)
def fabs(x: Array) -> Array:
    return abs(_real_floats("fabs", x)[0])


@composes(np.float_power)
def float_power(a: Array, b: Array) -> Array:
    return np.power(*promote(a, b, rule=double))


@composes(np.fmax)
def fmax(a: Array, b: Array) -> Array:
    a, b = promote(a, b)
    return where(np.isnan(b), a, where(np.isnan(a), b, np.maximum(a, b)))


@composes(np.fmin)
def fmin(a: Array, b: Array) -> Array:
    a, b = promote(a, b)
    return where(np.isnan(b), a, where(np.isnan(a), b, np.minimum(a, b)))


@composes(np.divmod)
def divmod(a: Array, b: Array) -> tuple[Array, Array]:
    return arithmetic.floor_divide(a, b), arithmetic.remainder(a, b)


@composes(np.fmod)
def fmod(a: Array, b: Array) -> Array:
    a, b = of_kinds("fmod", "iuf", a, b)
    if dtypes.is_integer(a.dtype):
        rest = a % b
        return where((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)
    return where(np.signbit(a), -(-a % abs(b)), a % abs(b))


@composes(np.modf)
def modf(x: Array) -> tuple[Array, Array]:
    (x,) = _real_floats("modf", x)
    return where(np.isinf(x), np.copysign(0, x), fmod(x, 1)), np.trunc(x)


@composes(np.heaviside)
def heaviside(x: Array, at_zero: Array) -> Array:
    x, at_zero = _real_floats("heaviside", x, at_zero)
    return where(x == 0, at_zero, arithmetic.relu(np.sign(x)))


@composes(np.sinc)
def sinc(x: Array) -> Array:
    (x,) = floats(x)
    y = math.pi * cast(x, dtypes.widened(x.dtype))
    series: Array = 1
    for n in range(14, 0, -2):  # near 0, the derivatives of the quotient would cancel
        series = 1 - series * y * y / (n * (n + 1))
    return cast(where(abs(y) < 0.5, series, np.sin(y) / y), x.dtype)


@composes(np.logaddexp2)
def logaddexp2(a: Array, b: Array) -> Array:
    a, b = _real_floats("logaddexp2", a, b)
    high, low = where(a > b, a, b), where(a > b, b, a)
    return where(np.isinf(high) & ~np.isnan(low), high, high + np.log1p(np.exp2(low - high)) / math.log(2))


@composes(np.isposinf)
def isposinf(x: Array) -> Array:
    return _real_floats("isposinf", x)[0] == math.inf


@composes(np.isneginf)
def isneginf(x: Array) -> Array:
    return _real_floats("isneginf", x)[0] == -math.inf


@composes(np.iscomplex)
def iscomplex(x: Array) -> Array:
    return np.imag(x) != 0


@composes(np.isreal)
def isreal(x: Array) -> Array:
    return np.imag(x) == 0


@composes(np.array_equiv, gives_tensors=False)
def array_equiv(a1: Array, a2: Array) -> bool:
    sizes = zip(operand(a1).shape[::-1], operand(a2).shape[::-1])
    return all(m == n or 1 in (m, n) for m, n in sizes) and bool(np.all(np.equal(*promote(a1, a2))))


def _range(points: Array, given: tuple[Any, ...], dtype: DTypeLike, axis: int) -> Array:
    return cast(np.moveaxis(points, 0, axis), floats(*given)[0].dtype if dtype is None else as_dtype(dtype))


@composes(np.logspace)
def logspace(
    start: Array,
    stop: Array,
    num: int = 50,
    endpoint: bool = True,
    base: Array = 10.0,
    dtype: DTypeLike = None,
    axis: int = 0,
) -> Array:
    first, last, bases = np.broadcast_arrays(*promote(start, stop, base, rule=double))
    exponents = np.linspace(first, last, num, endpoint)
    return _range(bases**exponents, (start, stop, base), dtype, axis)


@composes(np.geomspace)
def geomspace(
    start: Array, stop: Array, num: int = 50, endpoint: bool = True, dtype: DTypeLike = None, axis: int = 0
) -> Array:
    first, last = np.broadcast_arrays(*promote(start, stop, rule=double))
    refuse((first == 0) | (last == 0), "geomspace: a geometric sequence cannot include zero")
    sign = first / abs(first)
    points = sign * 10 ** np.linspace(np.log10(first / sign), np.log10(last / sign), num, endpoint)
    place = np.arange(num).reshape(num, *[1] * first.ndim)
    points = where(place == 0, first, where((place == num - 1) & bool(endpoint), last, points))
    return _range(points, (start, stop), dtype, axis)
