"""The sums that softmax and the normalizations take, mostly over many short rows."""

import math
from typing import Any

import numpy as np

from ...core.op import Array, Fused, Spec
from ..arrays.reduce import Sum
from ..base.broadcasts import LARGE
from ..base.operands import widen
from ..base.values import is_free_of_nan
from ..elementwise.family import drop_unused
from ..kernels.summation import SHORT_DOT, dots, in_blocks, memory_order

_LONG_RUN = 128


def real_floats(name: str, x: Array) -> Array:
    """`x` in float32 or wider."""
    if x.dtype.kind == "c":
        raise TypeError(f"{name} is not defined for {x.dtype}")
    return widen(x)


def along_runs(statistic: Array, x: Array) -> Array:
    """`statistic`, which broadcasts against `x`, repeated where NumPy would else go through `x` in short runs."""
    if type(x) is not np.ndarray or x.size <= LARGE:
        return statistic
    shape, run = list(statistic.shape), 1
    for axis in reversed(order := memory_order(x)):
        if run < _LONG_RUN:
            shape[axis], run = x.shape[axis], run * x.shape[axis]
    if statistic.shape[order[-1]] == 1 or 16 * math.prod(shape) > x.size:
        return statistic
    repeated = np.empty_like(x, shape=shape)
    repeated[...] = statistic
    return repeated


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
            if self.axes == (x.ndim - 1,) and x.strides[-1] == x.itemsize and x.shape[-1] <= SHORT_DOT:
                return dots(x, *weights)[..., None]
            if blocks := in_blocks(self.axes, x.shape, x.strides):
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
