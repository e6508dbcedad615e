"""Reductions over any set of axes."""

import builtins
import math
import typing
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from .. import dtypes
from ..op import Array, Primitive, Shape, Spec
from .arithmetic import sqrt, square
from .axes import Axes, one_axis, several_axes
from .elementwise import drop_unused, where
from .logic import isfinite, isnan
from .numpy_api import implements
from .operands import cast, detach, operand, widen
from .scan import cumprod
from .shape import BroadcastTo, Reshape, moveaxis, ravel
from .transcendental import exp, log

# Up to this many float32 terms, adding them one by one stays within 1e-5 of the sum of magnitudes.
SHORT_SUM = 160


class Reduction(Primitive):
    """The family. `axes` are sorted and counted from the front."""

    axes: tuple[int, ...]
    keepdims: bool
    ufunc: ClassVar[typing.Any]
    needs_elements: ClassVar[bool] = False

    def forward(self, x: Array) -> Array:
        return self.ufunc.reduce(x, self.axes, keepdims=self.keepdims)

    def infer(self, x: Spec) -> Spec:
        if self.needs_elements and not self.count(x):
            raise ValueError(f"{self._name}: shape {x.shape} has no elements along the axes {self.axes}")
        dropped = tuple([size for axis, size in enumerate(x.shape) if axis not in self.axes])
        return Spec(self.kept_shape(x) if self.keepdims else dropped, x.dtype)

    def batch(self, inputs: Sequence[Array], mapped: Sequence[bool]) -> Array:
        return self._with(axes=tuple([axis + 1 for axis in self.axes]))(*inputs)

    def count(self, x: Spec) -> int:
        """How many elements go into each result."""
        return int(math.prod([x.shape[axis] for axis in self.axes]))

    def kept_shape(self, x: Spec) -> Shape:
        return tuple([1 if axis in self.axes else size for axis, size in enumerate(x.shape)])

    def aligned(self, result: Array, x: Spec) -> Array:
        """A result or its gradient, in a shape that broadcasts against the input."""
        return result if self.keepdims else result.reshape(self.kept_shape(x))


class Sum(Reduction):
    ufunc: ClassVar[typing.Any] = np.add
    _reads_inputs = False

    def forward(self, x: Array) -> Array:
        carried = dtypes.widened(x.dtype)
        if carried == dtypes.float32 and math.prod(map(x.shape.__getitem__, self.axes)) > SHORT_SUM:
            # NumPy adds pairwise only along contiguous memory, and elsewhere one by one.
            trailing = self.axes[0] == x.ndim - len(self.axes)
            if not (trailing and x.flags.c_contiguous and x.dtype == carried):
                carried = dtypes.float64
        return self.ufunc.reduce(x, self.axes, carried, None, self.keepdims).astype(x.dtype, copy=False)

    def backward(self, grad: Array, out: None, x: Spec) -> Array:
        return BroadcastTo(x.shape)(self.aligned(grad, x))


class Prod(Reduction):
    ufunc: ClassVar[typing.Any] = np.multiply

    def forward(self, x: Array) -> Array:
        product = self.ufunc.reduce(x, self.axes, dtypes.widened(x.dtype), keepdims=self.keepdims)
        return product.astype(x.dtype, copy=False)

    def backward(self, grad: Array, out: None, x: Array) -> Array:
        # The product of all the others is that of those before and those after: no division by zero.
        last = range(x.ndim - len(self.axes), x.ndim)
        moved = moveaxis(x, self.axes, last)
        rows = moved.reshape(*moved.shape[: last.start], self.count(x))
        others = cumprod(rows, -1, exclusive=True) * cumprod(rows, -1, exclusive=True, reverse=True)
        grad = self.aligned(grad, x)
        return drop_unused(grad, grad * moveaxis(others.reshape(moved.shape), last, self.axes))


class Extremum(Reduction):
    needs_elements = _reads_output = True

    def backward(self, grad: Array, out: Array, x: Array) -> Array:
        winners = (x == self.aligned(out, x)) | isnan(x)
        ties = Sum(self.axes, True)(cast(winners, dtypes.widened(x.dtype)))
        return where(winners, self.aligned(grad, x) / ties, 0)


class Max(Extremum):
    ufunc = np.maximum


class Min(Extremum):
    ufunc = np.minimum


class Any(Reduction):
    ufunc = np.logical_or


class All(Reduction):
    ufunc = np.logical_and


class Position(Reduction):
    """Where along one axis an extremum first occurs."""

    needs_elements = True

    def forward(self, x: Array) -> Array:
        return self.ufunc(x, self.axes[0], keepdims=self.keepdims).astype(np.int64, copy=False)

    def infer(self, x: Spec) -> Spec:
        return Spec(super().infer(x).shape, dtypes.int64)


class Argmax(Position):
    ufunc = staticmethod(np.argmax)


class Argmin(Position):
    ufunc = staticmethod(np.argmin)


def _over(kind: type[Reduction], x: Array, axis: Axes, keepdims: bool, name: str = "") -> Reduction:
    return kind(tuple(sorted(several_axes(name or kind._name, axis, x.ndim))), bool(keepdims))


def sum_to(x: Array, shape: Shape) -> Array:
    """Undo a broadcast from `shape`, by summing over the axes that it added or stretched."""
    added = x.ndim - len(shape)
    stretched = [axis for axis, size in enumerate(shape, added) if size != x.shape[axis]]
    total = Sum((*range(added), *stretched), False)(x)
    return Reshape(shape)(total) if stretched else total


@implements(np.sum)
def sum(x: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The sum over the given axes, or over all. Accurate however long it is."""
    x = operand(x)
    return _over(Sum, x, axis, keepdims)(cast(x, dtypes.summed(x.dtype)))


@implements(np.prod)
def prod(x: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The product over the given axes, or over all. The gradient is right at zeros too."""
    x = operand(x)
    return _over(Prod, x, axis, keepdims)(cast(x, dtypes.summed(x.dtype)))


@implements(np.max, np.amax)
def max(x: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The largest element, or NaN if there is one. Ties share the gradient equally."""
    x = operand(x)
    return _over(Max, x, axis, keepdims)(x)


@implements(np.min, np.amin)
def min(x: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The smallest element, or NaN if there is one. Ties share the gradient equally."""
    x = operand(x)
    return _over(Min, x, axis, keepdims)(x)


@implements(np.any)
def any(x: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Whether any element is true (not zero)."""
    x = cast(operand(x), dtypes.bool_)
    return _over(Any, x, axis, keepdims)(x)


@implements(np.all)
def all(x: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Whether every element is true (not zero)."""
    x = cast(operand(x), dtypes.bool_)
    return _over(All, x, axis, keepdims)(x)


def _position(kind: type[Position], x: Array, axis: int | None, keepdims: bool) -> Array:
    x = operand(x)
    if axis is not None:
        return kind((one_axis(kind._name, axis, x.ndim),), bool(keepdims))(x)
    position = kind((0,), False)(ravel(x))
    return Reshape((1,) * x.ndim)(position) if keepdims else position


@implements(np.argmax)
def argmax(x: Array, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """The index of the first largest element (or first NaN) along `axis`, or in `x` flattened."""
    return _position(Argmax, x, axis, keepdims)


@implements(np.argmin)
def argmin(x: Array, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """The index of the first smallest element (or first NaN) along `axis`, or in `x` flattened."""
    return _position(Argmin, x, axis, keepdims)


@implements(np.mean)
def mean(x: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The average; of integers, in float32."""
    x = operand(x)
    total = _over(Sum, x, axis, keepdims, "mean")
    return cast(total(widen(x)) / total.count(x), dtypes.inexact(x.dtype))


def _variance(name: str, x: Array, axis: Axes, ddof: float, keepdims: bool) -> Array:
    total = _over(Sum, x, axis, keepdims, name)
    x = widen(x)
    centred = x - detach(mean(x, total.axes, keepdims=True))
    centred = centred - mean(centred, total.axes, keepdims=True)  # removes the rounding of the first mean
    magnitude = abs(centred) if x.dtype.kind == "c" else centred
    return total(square(magnitude)) / builtins.max(total.count(x) - ddof, 0)


@implements(np.var)
def var(x: Array, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Array:
    """The variance: the squared deviations from the mean, summed and divided by `count - ddof`."""
    x = operand(x)
    return _narrowed(_variance("var", x, axis, ddof, keepdims), x)


@implements(np.std)
def std(x: Array, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Array:
    """The square root of `var`. Its gradient on constant data is 0."""
    x = operand(x)
    variance = _variance("std", x, axis, ddof, keepdims)
    return _narrowed(where(variance == 0, 0, sqrt(variance)), x)


def _narrowed(result: Array, x: Array) -> Array:
    """The reverse of `widen(x)`."""
    return cast(result, x.dtype) if dtypes.is_float(x.dtype) else result


def finite_max(x: Array, axes: tuple[int, ...]) -> Array:
    """What to subtract before `exp` so that nothing overflows. It cancels, so it needs no gradient."""
    largest = Max(axes, True)
    if not largest.count(x):
        return Sum(axes, True)(detach(x))
    peak = largest(detach(x))
    return where(isfinite(peak), peak, 0)


def logsumexp(x: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """`log(sum(exp(x)))` without overflow. Where all terms are `-inf`, the gradient is 0."""
    x = operand(x)
    total = _over(Sum, x, axis, keepdims, "logsumexp")
    wide = widen(x)
    peak = finite_max(wide, total.axes)
    scaled = total(exp(wide - peak))
    return _narrowed(where(scaled == 0, -math.inf, log(scaled)) + peak.reshape(scaled.shape), x)


@implements(np.nansum)
def nansum(x: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The sum of the elements that are not NaN."""
    x = operand(x)
    return sum(where(isnan(x), False, x), several_axes("nansum", axis, x.ndim), keepdims=keepdims)


@implements(np.nanmean)
def nanmean(x: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The average of the elements that are not NaN."""
    x = operand(x)
    axis = several_axes("nanmean", axis, x.ndim)
    total = nansum(widen(x), axis, keepdims=keepdims)
    return _narrowed(total / cast(sum(~isnan(x), axis, keepdims=keepdims), total.dtype), x)
