"""Sampling images and volumes at any points: `grid_sample` and `affine_grid`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core import dtypes
from ..core.op import Array
from ..core.sizes import lenient, most, same_shape
from ..ops.arrays.index import getitem
from ..ops.arrays.shape import moveaxis
from ..ops.arrays.window import padded
from ..ops.base.axes import as_shape
from ..ops.base.dynamic import positions
from ..ops.base.operands import cast, copy, detach, operand, promote, widen
from ..ops.base.precision import full_precision
from ..ops.elementwise.arithmetic import multiply
from ..ops.elementwise.family import where
from ..tensors.public import public
from .resampling import cubic_weight

_TAPS = {"nearest": (0,), "bilinear": (0, 1), "bicubic": (-1, 0, 1, 2)}
_PADDINGS = ("zeros", "border", "reflection")


def _brought_inside(place: Array, length: int, padding_mode: str, align_corners: bool) -> Array:
    """A coordinate in pixels, moved as the padding says. At the border it has no gradient."""
    if padding_mode == "zeros":
        return place
    if padding_mode == "reflection":
        margin, span = (0, most(length - 1, 1)) if align_corners else (0.5, length)
        phase = (place + margin) % (2 * span)
        place = where(phase < span, phase, 2 * span - phase) - margin
    return where(place <= 0, 0, where(place >= length - 1, length - 1, place))


def _taps(point: Array, length: int, mode: str, padding_mode: str, align_corners: bool) -> tuple[Array, Array]:
    """Along one axis of the input, the pixels that each point blends and their weights, on a new last axis."""
    place = (point[..., None] + 1) / 2 * (length - 1) if align_corners else ((point[..., None] + 1) * length - 1) / 2
    if padding_mode != "reflection":
        place = np.clip(place, -3, length + 2)  # beyond, nothing changes; and an infinity would give NaN
    offsets = np.array(_TAPS[mode], place.dtype)
    if mode == "bicubic":
        pixels = np.floor(detach(place)) + offsets
        distance = where(offsets > 0, pixels - place, place - pixels)
        return _brought_inside(pixels, length, padding_mode, align_corners), cubic_weight(distance)
    place = _brought_inside(place, length, padding_mode, align_corners)
    if mode == "nearest":
        return np.rint(detach(place)), place * 0 + 1
    below = np.floor(detach(place))
    return below + offsets, (place - below) * (2 * offsets - 1) + (1 - offsets)


@public
@full_precision
def grid_sample(
    input: Any, grid: Any, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Array:
    """`input`, `(batch, channels, height, width)`, at the points `(x, y)` of a `(batch, rows, columns, 2)` grid.

    From -1 to 1 spans the image: from edge to edge, or with `align_corners`, between the centres of the outer pixels.
    `mode` is `"bilinear"`, `"nearest"` or `"bicubic"`, and `padding_mode` is `"zeros"`, `"border"` or `"reflection"`.
    A volume has a depth before its height, and points `(x, y, z)`.

    >>> F.grid_sample([[[[0.0, 4.0]]]], [[[[0.25, 0.0]]]])
    Tensor([[[[3.]]]])
    """
    x, grid = promote(input, grid, rule=dtypes.inexact)
    if mode not in _TAPS or padding_mode not in _PADDINGS:
        raise ValueError(
            f"grid_sample: mode must be one of {list(_TAPS)} and padding_mode one of {list(_PADDINGS)}, "
            f"not {mode!r} and {padding_mode!r}"
        )
    if not dtypes.is_float(x.dtype):
        raise TypeError(f"grid_sample is not defined for {x.dtype}")
    fits = x.ndim == grid.ndim in (4, 5) and same_shape((len(x), x.ndim - 2), (len(grid), grid.shape[-1]))
    if not (fits and all(map(lenient, x.shape[2:]))):
        raise ValueError(
            "grid_sample needs (batch, channels, height, width) with a grid (batch, rows, columns, 2), or one more "
            f"axis each and 3 coordinates, and at least one pixel; not {x.shape} and {grid.shape}"
        )
    (batch, channels, *lengths), count = x.shape, math.prod(grid.shape[1:-1])
    points, outside = widen(grid).reshape(batch, count, len(lengths)), math.prod(lengths)
    index, weight, is_inside = (np.full((1, 1, 1), first) for first in (0, points.dtype.type(1), True))
    for axis, length in enumerate(lengths):
        pixels, weights = _taps(points[..., -1 - axis], length, mode, padding_mode, bool(align_corners))
        shape, fits = (batch, count, len(_TAPS[mode]) ** (axis + 1)), (pixels >= 0) & (pixels < length)
        index = (cast(where(fits, pixels, 0), dtypes.int64)[..., None, :] + index[..., None] * length).reshape(shape)
        weight = (weights[..., None, :] * weight[..., None]).reshape(shape)
        is_inside = (fits[..., None, :] & is_inside[..., None]).reshape(shape)
    rows = padded(widen(x).reshape(batch, channels, outside).mT, ((0, 1), (0, 0)))  # a last pixel of zeros
    samples = getitem(rows, (positions(batch)[:, None, None], where(is_inside, index, outside)))
    blended = moveaxis(multiply(samples, weight[..., None]).sum(2), -1, 1)
    return cast(copy(blended).reshape(batch, channels, *grid.shape[1:-1]), x.dtype)


@public
def affine_grid(theta: Any, size: Sequence[int], align_corners: bool | None = None) -> Array:
    """The grid with which `grid_sample` gives a result of `size`, whose point `(x, y)` is `theta @ (x, y, 1)`.

    `theta` is `(batch, 2, 3)`, or for volumes `(batch, 3, 4)`. Give both functions the same `align_corners`.
    """
    theta, size = operand(theta), as_shape("affine_grid", size)
    rank = len(size) - 2
    if rank not in (2, 3) or not same_shape(theta.shape, (size[0], rank, rank + 1)):
        raise ValueError(
            "affine_grid needs a theta of (batch, 2, 3) for a size (batch, channels, height, width), or of "
            f"(batch, 3, 4) for a volume; not {theta.shape} and {size}"
        )
    columns = widen(theta)[(slice(None), *[None] * rank)]
    grid = columns[..., -1]
    for axis, length in enumerate(size[2:]):
        steps = cast(2 * positions(length) + 1 - length, columns.dtype).reshape(length, *[1] * (rank - axis))
        grid = grid + columns[..., rank - 1 - axis] * steps / (most(length - 1, 1) if align_corners else length)
    return cast(grid, dtypes.inexact(theta.dtype))
