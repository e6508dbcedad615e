"""Differences, integrals, running sums and convolutions of sampled functions."""

import math
from typing import Any

import numpy as np

from ..core import dtypes
from ..core.dtypes import DTypeLike
from ..core.op import Array
from ..core.sizes import least, lenient, likely, most
from ..ops.arrays.shape import at_least, broadcast_to, concatenate
from ..ops.base.axes import Axes, one_axis, several_axes, with_size
from ..ops.base.operands import cast, operand, promote, widen
from ..ops.elementwise.arithmetic import conjugated
from ..ops.elementwise.family import where
from ..ops.linalg.product import matmul
from .common import check_choice, check_ndim, composes, double, floats, unrounded

_TAPS = 64  # of a convolution at a time, which bounds its memory


@composes(np.ediff1d)
def ediff1d(ary: Array, to_end: Array = None, to_begin: Array = None) -> Array:
    x = np.ravel(operand(ary))
    parts = [part for part in (to_begin, x[1:] - x[:-1], to_end) if part is not None]
    if dtypes.rank(promote(*parts)[0].dtype) > dtypes.rank(x.dtype):
        raise TypeError(f"ediff1d: to_begin and to_end must fit {x.dtype}")
    return concatenate([operand(part, x.dtype) for part in parts], None)


def _steps(x: Any, axis: int) -> Array:
    """The differences of coordinates, taken before anything rounds them."""
    x = unrounded(x)
    return np.diff(cast(x, double(x.dtype)), axis=axis)


def _derivative(f: Array, spacing: Any, edge_order: int) -> Array:
    """Along the last axis: the slopes of the parabolas through each three neighbours."""
    if lenient(f.shape[-1] <= edge_order):
        raise ValueError(f"gradient: edge_order={edge_order} needs more than {f.shape[-1]} elements along each axis")
    if (shape := operand(spacing).shape) and (len(shape) > 1 or lenient(shape[0] != f.shape[-1])):
        raise ValueError(f"gradient: a spacing must be a number or {f.shape[-1]} coordinates, not of shape {shape}")
    h = cast(_steps(spacing, 0), f.dtype) if shape else broadcast_to(operand(spacing, f.dtype), f.shape[-1] - 1)
    slopes, spans = np.diff(f) / h, h[:-1] + h[1:]
    bends, inside = np.diff(slopes) / spans, (f[..., 2:] - f[..., :-2]) / spans
    if shape:  # on an even grid, the middle one of the three may be NaN
        uneven = slopes[..., :-1] + h[:-1] * bends
        inside = where(np.all(h == h[0]) & ~np.isfinite(uneven), inside, uneven)
    first, last = slopes[..., :1], slopes[..., -1:]
    if edge_order == 2:
        first, last = first - h[0] * bends[..., :1], last + h[-1] * bends[..., -1:]
    return concatenate([first, inside, last], -1)


@composes(np.gradient)
def gradient(f: Array, *spacings: Any, axis: Axes = None, edge_order: int = 1) -> Any:
    check_choice("gradient", "edge_order", edge_order, 1, 2)
    f = operand(f)
    axes = several_axes("gradient", axis, f.ndim)
    if not spacings or (len(spacings) == 1 and not operand(spacings[0]).ndim):
        spacings = (spacings or (1,)) * len(axes)
    if len(spacings) != len(axes):
        raise TypeError(f"gradient takes one spacing, or one for each of {len(axes)} axes, not {len(spacings)}")
    wide = cast(f, dtypes.float64) if dtypes.is_integer(f.dtype) else widen(f)
    results = [
        cast(np.moveaxis(_derivative(np.moveaxis(wide, at, -1), spacing, edge_order), -1, at), dtypes.inexact(f.dtype))
        for at, spacing in zip(axes, spacings)
    ]
    return results[0] if len(results) == 1 else tuple(results)


@composes(np.trapezoid)
def trapezoid(y: Array, x: Array = None, dx: Array = 1.0, axis: int = -1) -> Array:
    y, widths = floats(y, dx if x is None else x)
    axis = one_axis("trapezoid", axis, y.ndim) - y.ndim
    if x is not None:
        widths = cast(_steps(x, 0).reshape(-1, *[1] * (-1 - axis)) if widths.ndim == 1 else _steps(x, axis), y.dtype)
    after = [slice(None)] * (-1 - axis)
    return np.sum(widths * (y[..., 1:, *after] + y[..., :-1, *after]) / 2, axis)


@composes(np.unwrap)
def unwrap(p: Array, discont: Array = None, axis: int = -1, *, period: Array = 2 * math.pi) -> Array:
    p, period = promote(p, period)
    p, half = np.moveaxis(p, axis, -1), period // 2 if dtypes.is_integer(p.dtype) else period / 2
    steps = np.diff(p)
    wrapped = (steps + half) % period - half
    wrapped = where((wrapped == -half) & (steps > 0) & (2 * half == period), half, wrapped)
    jumps = where(abs(steps) < (period / 2 if discont is None else discont), 0, wrapped - steps)
    return np.moveaxis(concatenate([p[..., :1], p[..., 1:] + np.cumsum(jumps, -1, p.dtype)], -1), -1, axis)


def _running(name: str, x: Array, axis: int | None, dtype: DTypeLike, include_initial: bool) -> Array:
    if (x := at_least(1, x)).ndim > 1 and axis is None:
        raise ValueError(f"{name}: shape {x.shape} has several axes; choose one with axis=")
    axis = one_axis(name, axis or 0, x.ndim)
    accumulate, initial = (np.cumsum, 0) if name == "cumulative_sum" else (np.cumprod, 1)
    if include_initial:
        x = concatenate([np.full_like(x, initial, shape=with_size(x.shape, axis, 1)), x], axis)
    return accumulate(x, axis, dtype)


@composes(np.cumulative_sum)
def cumulative_sum(
    x: Array, /, *, axis: int | None = None, dtype: DTypeLike = None, include_initial: bool = False
) -> Array:
    """The running sums along `axis`, with `include_initial` after a leading 0."""
    return _running("cumulative_sum", x, axis, dtype, include_initial)


@composes(np.cumulative_prod)
def cumulative_prod(
    x: Array, /, *, axis: int | None = None, dtype: DTypeLike = None, include_initial: bool = False
) -> Array:
    """The running products along `axis`, with `include_initial` after a leading 1."""
    return _running("cumulative_prod", x, axis, dtype, include_initial)


def _sheared_sum(rows: Array) -> Array:
    """The sum of the rows, each starting one later than the last."""
    count, length = rows.shape[0], sum(rows.shape) - 1
    return np.ravel(np.pad(rows, ((0, 0), (0, count))))[: count * length].reshape(count, length).sum(0)


def _by_products(signal: Array, taps: Array) -> Array:
    """The full convolution. The products are padded, and not the signal, so a NaN reaches only its own terms."""
    return sum(
        np.pad(_sheared_sum(taps[at : at + _TAPS, None] * signal), (at, max(taps.size - at - _TAPS, 0)))
        for at in range(0, taps.size, _TAPS)
    )


def _by_matmul(signal: Array, taps: Array) -> Array:
    """The same for a long signal. Where all taps overlap it, one product applies every block of them at once."""
    width = math.isqrt(taps.size)
    size, length = taps.size // width * width, signal.size
    shifted = np.stack([signal[size - width - at : length - at] for at in range(0, size, width)])
    inside = _sheared_sum(matmul(taps[:size].reshape(-1, width).T, shifted))[width - 1 : 1 - width]
    first, last = [_by_products(end, taps[:size]) for end in (signal[: size - 1], signal[1 - size :])]
    full = np.pad(concatenate([first[: size - 1], inside, last[size - 1 :]]), (0, taps.size - size))
    return full + np.pad(_by_products(signal, taps[size:]), (size, 0)) if size < taps.size else full


def _convolved(name: str, a: Array, v: Array, mode: str, *, leans_right: bool = False) -> Array:
    check_choice(name, "mode", mode, "full", "same", "valid")
    check_ndim(name, 1, a, v)
    if lenient(a.size == 0) or lenient(v.size == 0):
        raise ValueError(f"{name}: neither vector can be empty, but they have {a.size} and {v.size} elements")
    signal, taps = [cast(x, dtypes.widened(x.dtype)) for x in ((v, a) if likely(a.size < v.size) else (a, v))]
    is_known = isinstance(signal.size + taps.size, int)
    is_long = is_known and taps.size >= 32 and signal.size >= 8000 + 2 * taps.size
    full = (_by_matmul if is_long and dtypes.is_differentiable(a.dtype) else _by_products)(signal, taps)
    short, long = least(a.size, v.size), most(a.size, v.size)
    start = (short - 1 + leans_right) // 2
    kept = {"full": slice(None), "same": slice(start, start + long), "valid": slice(short - 1, long)}[mode]
    return cast(operand(full)[kept], a.dtype)


@composes(np.convolve)
def convolve(a: Array, v: Array, mode: str = "full") -> Array:
    a, v = promote(a, v)
    return _convolved("convolve", at_least(1, a), at_least(1, v), mode)


@composes(np.correlate)
def correlate(a: Array, v: Array, mode: str = "valid") -> Array:
    a, v = promote(a, v)
    flipped = np.flip(conjugated(v))
    return _convolved("correlate", a, flipped, mode, leans_right=mode == "same" and lenient(a.size < v.size))
