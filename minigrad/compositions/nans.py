"""Reductions that pass over NaN, which gets a gradient of zero."""

import math
from collections.abc import Callable

import numpy as np

from ..core import dtypes
from ..core.dtypes import DTypeLike
from ..core.op import Array
from ..ops.arrays.reduce import averaged, widen_exactly
from ..ops.arrays.sorting import on_segment, ordered_rows
from ..ops.base.axes import Axes
from ..ops.base.operands import cast, operand
from ..ops.elementwise.family import where
from .common import composes, refuse


def _filled(a: Array, value: float) -> Array:
    return where(np.isnan(a), value, a) if dtypes.kind(a.dtype) in "fc" else a


def _extreme(reduce: Callable[..., Array], worst: float, a: Array, axis: Axes, keepdims: bool) -> Array:
    best = reduce(_filled(a, worst), axis, keepdims=keepdims)
    return where(np.isnan(a).all(axis, keepdims=keepdims), math.nan, best) if dtypes.kind(a.dtype) in "fc" else best


@composes(np.nanmax)
def nanmax(a: Array, axis: Axes = None, keepdims: bool = False) -> Array:
    return _extreme(np.max, -math.inf, a, axis, keepdims)


@composes(np.nanmin)
def nanmin(a: Array, axis: Axes = None, keepdims: bool = False) -> Array:
    return _extreme(np.min, math.inf, a, axis, keepdims)


@composes(np.nanargmax)
def nanargmax(a: Array, axis: int | None = None, keepdims: bool = False) -> Array:
    refuse(np.isnan(a).all(axis), "nanargmax: a slice has nothing but NaN")
    return np.argmax(_filled(a, -math.inf), axis, keepdims=keepdims)


@composes(np.nanargmin)
def nanargmin(a: Array, axis: int | None = None, keepdims: bool = False) -> Array:
    refuse(np.isnan(a).all(axis), "nanargmin: a slice has nothing but NaN")
    return np.argmin(_filled(a, math.inf), axis, keepdims=keepdims)


@composes(np.nanprod)
def nanprod(a: Array, axis: Axes = None, dtype: DTypeLike = None, keepdims: bool = False) -> Array:
    return _filled(a, 1).prod(axis, dtype, keepdims=keepdims)


@composes(np.nancumsum)
def nancumsum(a: Array, axis: int | None = None, dtype: DTypeLike = None) -> Array:
    return np.cumsum(_filled(a, 0), axis, dtype)


@composes(np.nancumprod)
def nancumprod(a: Array, axis: int | None = None, dtype: DTypeLike = None) -> Array:
    return np.cumprod(_filled(a, 1), axis, dtype)


def _variance(name: str, a: Array, axis: Axes, ddof: float, keepdims: bool, correction: float | None) -> Array:
    if ddof and correction is not None:
        raise ValueError(f"{name}: correction is another name for ddof; give one, not both {correction} and {ddof}")
    is_number, wide = ~np.isnan(a), widen_exactly(a)
    deviations = where(is_number, wide - np.nanmean(wide, axis, keepdims=True), 0)
    squares = np.real(deviations * np.conj(deviations)).sum(axis, keepdims=keepdims)
    freedom = cast(is_number.sum(axis, keepdims=keepdims), squares.dtype) - (correction or ddof)
    variance = where(freedom > 0, squares / freedom, math.nan)
    result = where(variance == 0, 0, np.sqrt(variance)) if name == "nanstd" else variance
    return cast(result, dtypes.real_type(dtypes.inexact(a.dtype)))


@composes(np.nanvar)
def nanvar(
    a: Array,
    axis: Axes = None,
    dtype: DTypeLike = None,
    ddof: float = 0,
    keepdims: bool = False,
    correction: float | None = None,
) -> Array:
    return _variance("nanvar", averaged("nanvar", a, dtype), axis, ddof, keepdims, correction)


@composes(np.nanstd)
def nanstd(
    a: Array,
    axis: Axes = None,
    dtype: DTypeLike = None,
    ddof: float = 0,
    keepdims: bool = False,
    correction: float | None = None,
) -> Array:
    return _variance("nanstd", averaged("nanstd", a, dtype), axis, ddof, keepdims, correction)


def _quantile(name: str, whole: int, a: Array, q: Array, axis: Axes, keepdims: bool) -> Array:
    a, q = operand(a), operand(q, dtypes.float64)
    refuse(~((q >= 0) & (q <= whole)), f"{name}: q must be from 0 to {whole}, not {{}}", q)
    ordered, _, shape = ordered_rows(name, a, axis, keepdims)  # NaN comes last
    last = cast(np.maximum(np.sum(~np.isnan(ordered), -1, keepdims=True) - 1, 0), q.dtype)
    place = np.ravel(q) * last / whole
    start = np.minimum(np.floor(place), np.maximum(last - 1, 0))
    ends = [cast(np.minimum(at, last), dtypes.int64) for at in (start, start + 1)]
    low, high = [cast(np.take_along_axis(ordered, at, -1), q.dtype) for at in ends]
    result = on_segment(place, start, start + 1, low, high)
    return cast(np.moveaxis(result, -1, 0), dtypes.inexact(a.dtype)).reshape(q.shape + shape)


@composes(np.nanmedian)
def nanmedian(a: Array, axis: Axes = None, keepdims: bool = False) -> Array:
    return _quantile("nanmedian", 1, a, 0.5, axis, keepdims)


@composes(np.nanquantile)
def nanquantile(a: Array, q: Array, axis: Axes = None, keepdims: bool = False) -> Array:
    return _quantile("nanquantile", 1, a, q, axis, keepdims)


@composes(np.nanpercentile)
def nanpercentile(a: Array, q: Array, axis: Axes = None, keepdims: bool = False) -> Array:
    return _quantile("nanpercentile", 100, a, q, axis, keepdims)
