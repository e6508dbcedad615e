"""Joining, splitting, turning and resizing, and applying a function along an axis."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..core import pytree
from ..core.op import Array
from ..core.sizes import lenient
from ..ops.arrays.index import take
from ..ops.arrays.manipulation import split
from ..ops.arrays.shape import at_least, axis_or_flat, concatenate
from ..ops.base.axes import ShapeLike, as_integer, as_integers, as_shape, one_axis, several_axes
from ..ops.base.dynamic import positions
from ..ops.base.operands import copy, operand, promote, stack
from ..ops.elementwise.arithmetic import remainder
from .common import composes, known


def _three_axes(x: Array) -> Array:
    x = at_least(2, x)
    return x if x.ndim > 2 else x[..., None]


@composes(np.atleast_3d)
def atleast_3d(*arrays: Array) -> Any:
    return _three_axes(*arrays) if len(arrays) == 1 else tuple(map(_three_axes, arrays))


@composes(np.dstack)
def dstack(arrays: Sequence[Array]) -> Array:
    return concatenate([_three_axes(x) for x in promote(*arrays)], 2)


@composes(np.block)
def block(arrays: Any) -> Array:
    def depth(item: Any) -> int:
        if type(item) is tuple:
            raise TypeError("block arranges lists, not tuples")
        if len(depths := {*map(depth, item)} if type(item) is list else {-1}) != 1:
            raise ValueError("block: the lists must be nested equally deep, and none can be empty")
        return depths.pop() + 1

    def joined(item: Any, level: int) -> Array:
        return concatenate([joined(each, level - 1) for each in item], -level) if level else at_least(ndim, item)

    levels, (leaves, structure) = depth(arrays), pytree.flatten(arrays)
    parts = promote(*leaves)
    ndim = max(levels, *[x.ndim for x in parts])
    return joined(pytree.unflatten(structure, parts), levels) if levels else copy(arrays)


@composes(np.hsplit)
def hsplit(x: Array, indices_or_sections: ShapeLike) -> list[Array]:
    return split(x, indices_or_sections, 1 if operand(x).ndim > 1 else 0)


@composes(np.vsplit)
def vsplit(x: Array, indices_or_sections: ShapeLike) -> list[Array]:
    one_axis("vsplit", 1, operand(x).ndim)
    return split(x, indices_or_sections, 0)


@composes(np.dsplit)
def dsplit(x: Array, indices_or_sections: ShapeLike) -> list[Array]:
    return split(x, indices_or_sections, 2)


@composes(np.rot90)
def rot90(m: Array, k: int = 1, axes: Sequence[int] = (0, 1)) -> Array:
    if len(plane := several_axes("rot90", axes, m.ndim)) != 2:
        raise ValueError(f"rot90 needs two axes, not {axes}")
    for _ in range(as_integer("rot90", "k", k) % 4):
        m = np.swapaxes(np.flip(m, plane[1]), *plane)
    return m[...]


@composes(np.rollaxis)
def rollaxis(a: Array, axis: int, start: int = 0) -> Array:
    axis, start = one_axis("rollaxis", axis, a.ndim), start if start == a.ndim else one_axis("rollaxis", start, a.ndim)
    return np.moveaxis(a, axis, start - (axis < start))


@composes(np.resize)
def resize(a: Array, new_shape: ShapeLike) -> Array:
    a, shape = operand(a), as_shape("resize", new_shape)
    if not lenient(a.size):
        return np.zeros_like(a, shape=shape)
    return take(a, remainder(positions(math.prod(shape)), a.size).reshape(shape))


@composes(np.diagflat)
def diagflat(v: Array, k: int = 0) -> Array:
    return np.diag(np.ravel(v), k)


@composes(np.delete)
def delete(arr: Array, obj: Any, axis: int | None = None) -> Array:
    x, axis = axis_or_flat("delete", operand(arr), axis)
    return take(x, np.delete(np.arange(x.shape[axis]), known(obj)), axis)


@composes(np.insert)
def insert(arr: Array, obj: Any, values: Array, axis: int | None = None) -> Array:
    """NumPy arranges the offsets of the elements, by its many rules, and we read them there."""
    x = operand(arr)
    values = operand(values, x.dtype)
    old, new = np.arange(x.size).reshape(x.shape), np.arange(x.size, x.size + values.size).reshape(values.shape)
    return take(concatenate([x, values], None), np.insert(old, known(obj), new, axis))


@composes(np.apply_along_axis)
def apply_along_axis(func1d: Callable[..., Any], axis: int, arr: Array, *args: Any, **kwargs: Any) -> Array:
    """A loop, so that `func1d` may branch on values. `vmap` is quicker."""
    axis = one_axis("apply_along_axis", axis, arr.ndim)
    rows = np.moveaxis(arr, axis, -1)
    if 0 in (others := rows.shape[:-1]):
        raise ValueError(f"apply_along_axis: shape {arr.shape} has no rows along axis {axis}")
    results = stack([func1d(row, *args, **kwargs) for row in rows.reshape(math.prod(others), rows.shape[-1])])
    added = range(results.ndim - 1)
    results = results.reshape(others + results.shape[1:])
    return np.moveaxis(results, [len(others) + at for at in added], [axis + at for at in added])


@composes(np.apply_over_axes)
def apply_over_axes(func: Callable[..., Any], a: Array, axes: ShapeLike) -> Array:
    for axis in [one_axis("apply_over_axes", each, a.ndim) for each in as_integers("apply_over_axes", "an axis", axes)]:
        if (result := operand(func(a, axis))).ndim not in (a.ndim, a.ndim - 1):
            raise ValueError(f"apply_over_axes: the function made shape {result.shape} of {a.shape}")
        a = result if result.ndim == a.ndim else np.expand_dims(result, axis)
    return a
