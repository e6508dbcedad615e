"""Ops that rearrange elements without computing on them."""

import math
import operator
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ...core.errors import AxisError
from ...core.op import Array, Operand, Primitive, Shape, Spec
from ...core.sizes import DynamicSizeError, Size, any_below, lenient, shape_rule
from ...core.verification import require
from ..base.axes import (
    Axes,
    ShapeLike,
    along,
    as_integers,
    as_shape,
    broadcast_shapes,
    broadcasts_to,
    one_axis,
    several_axes,
    with_size,
)
from ..base.batching import AlongAxis, aligned
from ..base.broadcasts import LARGE, broadcast
from ..base.numpy_api import implements
from ..base.operands import operand, promote
from ..base.tangents import linear


class View(Primitive, family=True):
    """The base of ops that change only the shape and strides, and copy nothing."""

    _reads_inputs = False
    _is_view = True
    jvp = linear


def _reshaped_broadcast(x: Array, shape: Shape) -> Array:
    """Reshape a broadcast. Runs of axes map to runs of axes, and those of stride 0 are kept out of NumPy's copy."""
    ends = [list(accumulate(sizes, operator.mul)) for sizes in (x.shape, shape)]
    cuts = sorted(set(ends[0]) & set(ends[1]))
    old_runs, new_runs = [[bisect_left(cuts, end) for end in each] for each in ends]
    varying = {run for run, size, stride in zip(old_runs, x.shape, x.strides) if stride and size > 1}
    part = x[tuple([slice(None if run in varying else 1) for run in old_runs])]
    return np.broadcast_to(part.reshape([size if run in varying else 1 for run, size in zip(new_runs, shape)]), shape)


class Reshape(View):
    shape: Shape  # one size may be -1

    def forward(self, x: Array) -> Array:
        if x.size > LARGE and 0 in x.strides:
            return _reshaped_broadcast(x, self.infer(x).shape)
        return x.reshape(self.shape)

    def backward(self, grad: Array, out: None, x: Spec) -> Array:
        return grad.reshape(x.shape)

    def batch(self, inputs: Sequence[Array], mapped: Sequence[bool]) -> Array:
        (x,) = inputs
        return Reshape((x.shape[0], *shape_rule(self.infer)(Spec(x.shape[1:], x.dtype)).shape))(x)

    def infer(self, x: Spec) -> Spec:
        known = math.prod(size for size in self.shape if size != -1)
        shape = tuple([x.size // known if size == -1 and known else size for size in self.shape])
        if self.shape.count(-1) > 1 or -1 in shape or math.prod(shape) != x.size:
            raise ValueError(f"reshape: the {x.size} elements of shape {x.shape} do not fit shape {self.shape}")
        return Spec(shape, x.dtype)


@implements(np.reshape)
def reshape(x: Array, shape: ShapeLike) -> Array:
    """The same elements in another shape. One size may be -1, to take what is left."""
    if isinstance(x, Operand) and type(shape) is tuple and _INT.issuperset(map(type, shape)):
        return x._apply(_known_reshaping(shape), (x,))
    return _reshaping(shape)(operand(x))


def _reshaping(shape: ShapeLike) -> Reshape:
    sizes = as_integers("reshape", "a size", shape)
    if any_below(sizes, -1):
        raise ValueError(f"reshape: only -1 can stand for an unknown size, but the shape is {sizes}")
    return Reshape(sizes)


_INT = {int}
_known_reshaping: Callable[[Any], Reshape] = lru_cache(1024)(_reshaping)


@implements(np.ravel)
def ravel(x: Array) -> Array:
    """All elements in one dimension."""
    return reshape(x, -1)


def axis_or_flat(name: str, x: Array, axis: int | None) -> tuple[Array, int]:
    """`x` and its axis counted from the front; without an axis, `x` flattened and 0."""
    return (ravel(x), 0) if axis is None else (x, one_axis(name, axis, x.ndim))


@implements(np.expand_dims)
def expand_dims(x: Array, axis: ShapeLike) -> Array:
    """`x` with new axes of size 1 at the given places of the result."""
    x = operand(x)
    ndim = x.ndim + len(as_integers("expand_dims", "an axis", axis))
    new, sizes = several_axes("expand_dims", axis, ndim), iter(x.shape)
    return Reshape(tuple([1 if place in new else next(sizes) for place in range(ndim)]))(x)


@implements(np.squeeze)
def squeeze(x: Array, axis: Axes = None) -> Array:
    """`x` without the given axes of size 1, or without all such axes."""
    x = operand(x)
    axes = several_axes("squeeze", axis, x.ndim)
    if axis is None and any(type(size) is Size for size in x.shape):
        raise DynamicSizeError(f"squeeze: which axes of shape {x.shape} have size 1 is not known yet; give the axis")
    if axis is not None and any(lenient(x.shape[each] != 1) for each in axes):
        raise ValueError(
            f"squeeze: axis {axis} of shape {x.shape} does not have size 1; "
            f"x.squeeze(dim={axis}) allows that, as PyTorch does"
        )
    return Reshape(tuple([size for each, size in enumerate(x.shape) if each not in axes or lenient(size != 1)]))(x)


class Transpose(View):
    axes: tuple[int, ...]

    def forward(self, x: Array) -> Array:
        return x.transpose(self.axes)

    def backward(self, grad: Array, out: None, x: Spec) -> Array:
        return grad.transpose([self.axes.index(axis) for axis in range(x.ndim)])

    def batch(self, inputs: Sequence[Array], mapped: Sequence[bool]) -> Array:
        return Transpose((0, *[axis + 1 for axis in self.axes]))(*inputs)

    def infer(self, x: Spec) -> Spec:
        return Spec(tuple([x.shape[axis] for axis in self.axes]), x.dtype)

    def _check_form(self, *inputs: Spec) -> None:
        require(sorted(self.axes) == list(range(inputs[0].ndim)), "each axis once", TypeError)


@implements(np.transpose)
def transpose(x: Array, axes: Axes = None) -> Array:
    """`x` with all its axes in the given order, reversed by default. To exchange two, use `swapaxes`."""
    x = operand(x)
    if axes is None:
        return Transpose._shared(tuple(range(x.ndim))[::-1])(x)
    order = several_axes("transpose", axes, x.ndim)
    if len(order) != x.ndim:
        raise AxisError(f"transpose: {axes} must list all {x.ndim} axes; swapaxes exchanges just two")
    return Transpose._shared(order)(x)


@implements(np.swapaxes)
def swapaxes(x: Array, axis1: int, axis2: int) -> Array:
    """`x` with two axes exchanged."""
    x = operand(x)
    a, b = one_axis("swapaxes", axis1, x.ndim), one_axis("swapaxes", axis2, x.ndim)
    order = list(range(x.ndim))
    order[a], order[b] = b, a
    return Transpose._shared(tuple(order))(x)


@implements(np.matrix_transpose)
def _matrix_transpose(x: Array) -> Array:
    return Transpose((*range(one_axis("matrix_transpose", -2, x.ndim)), x.ndim - 1, x.ndim - 2))(x)


@implements(np.moveaxis)
def moveaxis(x: Array, source: ShapeLike, destination: ShapeLike) -> Array:
    """`x` with the `source` axes moved to `destination`, and the others in their old order."""
    x = operand(x)
    old, new = several_axes("moveaxis", source, x.ndim), several_axes("moveaxis", destination, x.ndim)
    if len(old) != len(new):
        raise ValueError(f"moveaxis: source {source} and destination {destination} differ in length")
    moved, others = dict(zip(new, old)), (axis for axis in range(x.ndim) if axis not in old)
    return Transpose(tuple([moved[axis] if axis in moved else next(others) for axis in range(x.ndim)]))(x)


class BroadcastTo(View):
    shape: Shape
    _is_broadcast = True

    def forward(self, x: Array) -> Array:
        return broadcast(x, self.shape)

    def backward(self, grad: Array, out: None, x: Spec) -> Array:
        return grad  # the tape sums over broadcast axes

    def batch(self, inputs: Sequence[Array], mapped: Sequence[bool]) -> Array:
        return BroadcastTo((inputs[0].shape[0], *self.shape))(*aligned(inputs, mapped, len(self.shape)))

    def infer(self, x: Spec) -> Spec:
        if not broadcasts_to(x.shape, self.shape):
            raise ValueError(f"broadcast_to: shape {x.shape} does not broadcast to {self.shape}")
        return Spec(self.shape, x.dtype)


@implements(np.broadcast_to)
def broadcast_to(x: Array, shape: ShapeLike) -> Array:
    """`x` repeated to fill `shape`, without a copy."""
    return BroadcastTo(as_shape("broadcast_to", shape))(operand(x))


@implements(np.broadcast_arrays)
def broadcast_arrays(*arrays: Array) -> tuple[Array, ...]:
    parts = [operand(x) for x in arrays]
    shape = broadcast_shapes("broadcast_arrays", *[part.shape for part in parts])
    return tuple([BroadcastTo(shape)(part) for part in parts])


def at_least(ndim: int, x: Array) -> Array:
    """`x` with axes of size 1 in front, if it has fewer than `ndim`."""
    x = operand(x)
    return x if x.ndim >= ndim else Reshape((1,) * (ndim - x.ndim) + x.shape)(x)


def _each_at_least(ndim: int, *arrays: Array) -> Array:
    results = tuple([at_least(ndim, x) for x in arrays])
    return results[0] if len(results) == 1 else results


implements(np.atleast_1d)(partial(_each_at_least, 1))
implements(np.atleast_2d)(partial(_each_at_least, 2))


@implements(np.flip)
def flip(x: Array, axis: Axes = None) -> Array:
    """`x` in reverse order along the given axes, or along all."""
    x = operand(x)
    axes = several_axes("flip", axis, x.ndim)
    return x[(*[slice(None, None, -1 if each in axes else 1) for each in range(x.ndim)], ...)]


implements(np.flipud)(partial(flip, axis=0))
implements(np.fliplr)(partial(flip, axis=1))


class Concatenate(AlongAxis):
    _reads_inputs = False
    jvp = linear

    def forward(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)

    def backward(self, grad: Array, out: None, *parts: Spec) -> tuple[Array, ...]:
        ends = accumulate([part.shape[self.axis] for part in parts], initial=0)
        return tuple([grad[along(self.axis, slice(start, stop))] for start, stop in pairwise(ends)])

    def infer(self, *parts: Spec) -> Spec:
        first = parts[0]
        for part in parts:
            if part.ndim != first.ndim or with_size(part.shape, self.axis, first.shape[self.axis]) != first.shape:
                raise ValueError(
                    f"concatenate: shapes {first.shape} and {part.shape} may differ only along axis {self.axis}"
                )
        return Spec(with_size(first.shape, self.axis, sum(part.shape[self.axis] for part in parts)), first.dtype)


@implements(np.concatenate)
def concatenate(arrays: Sequence[Array], axis: int | None = 0) -> Array:
    """Join arrays along an existing axis; with `axis=None`, flattened."""
    parts = promote(*arrays)
    if not parts:
        raise ValueError("concatenate: there must be at least one array")
    if axis is None:
        parts, axis = [ravel(part) for part in parts], 0
    return Concatenate(one_axis("concatenate", axis, parts[0].ndim))(*parts)


@implements(np.append)
def _append(x: Array, values: Array, axis: int | None = None) -> Array:
    return concatenate([x, values], axis)
