"""Running sums and products along an axis."""

from typing import Any, ClassVar

import numpy as np

from .. import dtypes
from ..op import Array, Spec
from .axes import along, one_axis
from .batching import AlongAxis
from .elementwise import drop_unused
from .numpy_api import implements
from .operands import cast, operand
from .shape import concatenate, flip, ravel

# From this many elements in a row, adding whole rows beats NumPy's walk down each column.
_WIDE_ROW = 128


class Scan(AlongAxis):
    """The family. Floats are carried in float64, so a long scan does not drift."""

    exclusive: bool
    reverse: bool
    ufunc: ClassVar[Any]

    def forward(self, x: Array) -> Array:
        out = np.empty_like(x, order="C")
        source, target = np.moveaxis(x, self.axis, 0), np.moveaxis(out, self.axis, 0)
        if self.reverse:
            source, target = source[::-1], target[::-1]
        if self.exclusive:
            target[:1] = self.ufunc.identity
            source, target = source[:-1], target[1:]
        carried = dtypes.common(x.dtype, dtypes.float64) if dtypes.kind(x.dtype) in "fc" else x.dtype
        if self.axis < x.ndim - 1 and source.size and source[0].size >= _WIDE_ROW:
            running = np.full_like(source[0], self.ufunc.identity, dtype=carried)
            for position, row in enumerate(source):
                target[position] = self.ufunc(running, row, out=running)
        else:
            target[...] = self.ufunc.accumulate(source.astype(carried, copy=False), axis=0)
        return out

    def infer(self, x: Spec) -> Spec:
        return Spec(x.shape, x.dtype)


class Cumsum(Scan):
    ufunc = np.add
    _reads_inputs = False

    def backward(self, grad: Array, out: None, x: Spec) -> Array:
        return Cumsum(self.axis, self.exclusive, not self.reverse)(grad)


class Cumprod(Scan):
    ufunc = np.multiply

    def backward(self, grad: Array, out: None, x: Array) -> Array:
        # The product before each element, times what flows back to it. No division, so zeros are no trouble.
        axis = self.axis
        if self.reverse:
            grad, x = flip(grad, axis), flip(x, axis)
        flowing, factor = _ahead(grad, axis, 1) if self.exclusive else grad, _ahead(x, axis, 1)
        reach = 1
        while reach < x.shape[axis]:  # solves flowing[i] += factor[i] * flowing[i + 1] by doubling
            later = _ahead(flowing, axis, reach)
            flowing = flowing + drop_unused(later, factor * later)
            factor, reach = factor * _ahead(factor, axis, reach), 2 * reach
        result = drop_unused(flowing, flowing * Cumprod(axis, True, False)(x))
        return flip(result, axis) if self.reverse else result


def _ahead(x: Array, axis: int, steps: int) -> Array:
    """Element `i + steps` at place `i`, and zeros at the end."""
    return concatenate([x[along(axis, slice(steps, None))], np.zeros_like(x[along(axis, slice(steps))])], axis)


def _scan(kind: type[Scan], x: Array, axis: int | None, exclusive: bool, reverse: bool) -> Array:
    x = operand(x)
    if axis is None:
        x, axis = ravel(x), 0
    op = kind(one_axis(kind._name, axis, x.ndim), bool(exclusive), bool(reverse))
    return op(cast(x, dtypes.summed(x.dtype)))


@implements(np.cumsum)
def cumsum(x: Array, axis: int | None = None, *, exclusive: bool = False, reverse: bool = False) -> Array:
    """The running sum along `axis`, or of all elements flattened.

    `exclusive` leaves each element out of its own sum, and `reverse` sums from the end.

    >>> mg.cumsum([1, 2, 3], exclusive=True, reverse=True)
    Tensor([5, 3, 0])
    """
    return _scan(Cumsum, x, axis, exclusive, reverse)


@implements(np.cumprod)
def cumprod(x: Array, axis: int | None = None, *, exclusive: bool = False, reverse: bool = False) -> Array:
    """The running product, with the options of `cumsum`. The gradient is right at zeros too."""
    return _scan(Cumprod, x, axis, exclusive, reverse)
