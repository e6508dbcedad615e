"""Long sums of arrays, accurately and fast. NumPy adds pairwise along contiguous memory, but elsewhere one by one."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ...core import dtypes
from ...core.dtypes import DType
from ...core.op import Array, Shape
from ..base.broadcasts import LARGE
from ..base.values import is_between

# Up to this many float32 terms, adding them one by one stays within 1e-5 of the sum of magnitudes.
SHORT_SUM = 160
# BLAS spreads a dot product over 16 or more partial sums, so up to this length it is as accurate.
SHORT_DOT = 2048
_SIDE_BY_SIDE = 128  # sums, from which NumPy's inner loop is efficient
_ones: Callable[[int, DType], Array] = lru_cache(64)(np.ones)
_DEPTH = 32  # so few float32 terms can be added one by one


def memory_order(x: Array) -> list[int]:
    """The axes, from the one with the longest stride."""
    return list(range(x.ndim)) if x.flags.c_contiguous else sorted(range(x.ndim), key=lambda axis: -x.strides[axis])


def long_sum(x: Array, axes: tuple[int, ...]) -> Array:
    """The sum of floats of up to 32 bits, in float32 or float64."""
    if x.dtype == dtypes.float32:
        order = memory_order(x)
        is_dense = x.transpose(order).flags.c_contiguous
        if is_dense and tuple(sorted(order[-len(axes) :])) == axes:
            return x.sum(axes)
        if axes[0] == 0 and x.size > LARGE and x.flags.c_contiguous:  # float64 is slow, so it gets fewer terms
            leading = sum([place == axis for place, axis in enumerate(axes)])
            x = _fewer_rows(x.reshape(-1, *x.shape[leading:]))
            axes = tuple([axis - leading + 1 for axis in axes[leading - 1 :]])
        elif is_dense and type(x) is np.ndarray and x.size > LARGE and (blocks := in_blocks(axes, x.shape, x.strides)):
            total = blocks.total(x)
            if is_between(-math.inf, total, math.inf):  # else float64 may avoid an overflow
                return total.squeeze(axes)
    return x.sum(axes, dtypes.float64)


def _fewer_rows(rows: Array) -> Array:
    """Partial sums of up to `_DEPTH` rows each, which have the same total."""
    depth = min(len(rows), _DEPTH)
    whole = len(rows) - len(rows) % depth
    sums = rows[:whole].reshape(depth, -1, *rows.shape[1:]).sum(0)
    return sums if whole == len(rows) else np.concatenate([sums, rows[whole:]])


def dots(x: Array, *weights: Array) -> Array:
    """The sums along the last axis, of `x` or of `x * weights`."""
    return np.vecdot(x, weights[0] if weights else _ones(x.shape[-1], x.dtype))


class Blocks(NamedTuple):
    """A sum as short dot products through memory. NumPy's own is slow to start on each row, and needs the products."""

    order: Shape  # of the axes in memory
    shape: Shape  # in that order, ending in: the blocks, the terms of one, and the sums that lie side by side
    lanes: int  # how many of those are parts of one sum
    later: Shape  # the axes along which the sums of the blocks and lanes are added up
    kept: Shape  # the result, in that order
    back: Shape

    def total(self, *factors: Array) -> Array:
        """The sum of one array or of the product of two, with the axes kept."""
        parts = [each.transpose(self.order).reshape(self.shape) for each in factors]
        if self.shape[-1] == 1:
            total = dots(*[each[..., 0] for each in parts])
        else:
            total = np.einsum("...ij,...ij->...j" if parts[1:] else "...ij->...j", *parts)
            total = total.reshape(*total.shape[:-1], self.lanes, self.shape[-1] // self.lanes)
        if self.later:
            total = np.add.reduce(total, self.later, np.float64).astype(total.dtype)
        return total.reshape(self.kept).transpose(self.back)


@lru_cache(256)
def in_blocks(axes: Shape, shape: Shape, strides: Shape) -> Blocks | None:
    """The summed axes that lie innermost in memory, cut into equal blocks, if those can be of a useful size."""
    order = sorted(range(len(shape)), key=lambda axis: (shape[axis] > 1, -strides[axis]))
    sizes = [shape[axis] for axis in order]
    start = end = max([order.index(axis) + 1 for axis in axes], default=0)
    while start and order[start - 1] in axes:
        start -= 1
    length, inner = math.prod(sizes[start:end]), math.prod(sizes[end:])
    lanes = _divisor(length, min(_SIDE_BY_SIDE // inner, length // _DEPTH)) if inner > 1 else 1
    longest = min(length // lanes, SHORT_DOT if inner == 1 else SHORT_SUM)
    if (block := _divisor(length // lanes, longest)) <= longest // 16 + 1:
        return None
    count = length // lanes // block
    later = [at for at in range(start) if order[at] in axes] + [start] * (count > 1) + [start + 1] * (lanes > 1)
    kept = tuple([1 if axis in axes else shape[axis] for axis in order])
    back = tuple(map(order.index, range(len(shape))))
    return Blocks(tuple(order), (*sizes[:start], count, block, lanes * inner), lanes, tuple(later), kept, back)


def _divisor(number: int, most: int) -> int:
    """The largest divisor of `number` up to `most`, or 1."""
    return next((size for size in range(most, 1, -1) if not number % size), 1)
