"""The sums that softmax and the normalizations take, mostly over many short rows."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ...core.dtypes import DType
from ...core.op import Array, Fused, Shape, Spec
from ..arrays.reduce import SHORT_SUM, Sum
from ..base.operands import widen
from ..base.values import is_free_of_nan
from ..elementwise.family import drop_unused

# BLAS spreads a dot product over 16 or more partial sums, so up to this length it is as accurate as `Sum`.
_SHORT_DOT = 2048
_ones: Callable[[int, DType], Array] = lru_cache(64)(np.ones)


def real_floats(name: str, x: Array) -> Array:
    """`x` in float32 or wider."""
    if x.dtype.kind == "c":
        raise TypeError(f"{name} is not defined for {x.dtype}")
    return widen(x)


class Pooled(Fused):
    """The sum of `x`, or of `x * weights` where zeros of `x` are unused. Both have one shape; the axes are kept."""

    axes: tuple[int, ...]
    _looks_at_values = True

    def forward(self, x: Array, *weights: Array) -> Array:
        total = self.plain(x, *weights)
        return self.decompose(x, *weights) if weights and not is_free_of_nan(total) else total

    def plain(self, x: Array, *weights: Array) -> Array:
        """The sum, of arrays, in which even a zero of `x` times an infinite weight is NaN."""
        if type(x) is np.ndarray and x.dtype.char in "fd":
            if self.axes == (x.ndim - 1,) and x.strides[-1] == x.itemsize and x.shape[-1] <= _SHORT_DOT:
                return np.vecdot(x, weights[0] if weights else _ones(x.shape[-1], x.dtype))[..., None]
            if blocks := _blocks(self.axes, x.shape, x.strides):
                return blocks.total(x, *weights)
        return Sum(self.axes, True)(x * weights[0] if weights else x)

    def decompose(self, x: Array, *weights: Array) -> Array:
        return Sum(self.axes, True)(drop_unused(x, x * weights[0]) if weights else x)

    def backward(self, grad: Array, out: None, x: Array, *weights: Array) -> Any:
        if not weights:
            return np.broadcast_to(grad, x.shape)
        return lambda: drop_unused(grad, grad * weights[0]), lambda: drop_unused(grad, grad * x)

    def infer(self, x: Spec, *weights: Spec) -> Spec:
        return Sum(self.axes, True).infer(x)


class _Blocks(NamedTuple):
    """A sum as short dot products through memory. NumPy's own is slow to start on each row, and needs the products."""

    order: Shape  # of the axes in memory
    shape: Shape  # in that order, ending in: the blocks, the terms of one, and all kept axes that come after
    later: Shape  # the axes along which the sums of the blocks are added up
    kept: Shape  # the result, in that order
    back: Shape

    def total(self, *factors: Array) -> Array:
        x, *weights = [each.transpose(self.order).reshape(self.shape) for each in factors]
        if self.shape[-1] == 1:
            total = np.vecdot(x[..., 0], weights[0][..., 0] if weights else _ones(self.shape[-2], x.dtype))
        else:
            total = np.einsum("...ij,...ij->...j" if weights else "...ij->...j", x, *weights)
        if self.later:
            total = np.add.reduce(total, self.later, np.float64).astype(x.dtype)
        return total.reshape(self.kept).transpose(self.back)


@lru_cache(256)
def _blocks(axes: Shape, shape: Shape, strides: Shape) -> _Blocks | None:
    """The summed axes that lie innermost in memory, cut into equal blocks, if those can be of a useful size."""
    order = sorted(range(len(shape)), key=lambda axis: (shape[axis] > 1, -strides[axis]))
    sizes = [shape[axis] for axis in order]
    start = end = max([order.index(axis) + 1 for axis in axes], default=0)
    while start and order[start - 1] in axes:
        start -= 1
    length, inner = math.prod(sizes[start:end]), math.prod(sizes[end:])
    longest = min(length, _SHORT_DOT if inner == 1 else SHORT_SUM)
    block = next((size for size in range(longest, longest // 16 + 1, -1) if not length % size), None)
    if block is None:
        return None
    later = [at for at in range(start) if order[at] in axes]
    if block < length:
        later.append(start)
    kept = [1 if axis in axes else shape[axis] for axis in order]
    back = map(order.index, range(len(shape)))
    return _Blocks(*map(tuple, (order, [*sizes[:start], length // block, block, inner], later, kept, back)))
