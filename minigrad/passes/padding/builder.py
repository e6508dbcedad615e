"""Padded values, and the masks and gathers that keep their padding out of every result."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...core.graph import Graph, Value
from ...core.op import Array, Shape
from ...ops.arrays.index import Index, Slice
from ...ops.arrays.keys import ARRAY, WHOLE
from ...ops.arrays.shape import Reshape
from ...ops.arrays.window import Pad
from ...ops.elementwise.family import Where


class Unpaddable(Exception):
    """An op has no padded form, or a size is over its bound."""


class Dim(NamedTuple):
    """A size or a position in the graph that is being padded, and what it was in each example."""

    size: int
    past: tuple[int, ...]

    @property
    def is_padded(self) -> bool:
        return min(self.past) != max(self.past)


Dims = tuple[Dim, ...]


def dims_of(shape: Shape, past: Iterable[Shape]) -> Dims:
    return tuple(map(Dim, shape, zip(*past)))


class Padded(NamedTuple):
    """A value whose first `size` elements along each axis are the true ones. The rest may be anything."""

    value: Value
    dims: Dims

    @property
    def shape(self) -> Shape:
        """The true shape."""
        return tuple([dim.size for dim in self.dims])

    def padded_axes(self, axes: Iterable[int] | None = None) -> list[int]:
        return [axis for axis in (range(len(self.dims)) if axes is None else axes) if self.dims[axis].is_padded]


def resized(x: Value, shape: Sequence[int], fill: Any = 0) -> Value:
    """`x`, cut or extended at the end of each axis."""
    if any(size < old for size, old in zip(shape, x.shape)):
        x = Slice(tuple([(0, size, 1) if size < old else WHOLE for size, old in zip(shape, x.shape)]))(x)
    if x.shape != tuple(shape):
        x = Pad(tuple([(0, size - old) for size, old in zip(shape, x.shape)]), fill)(x)
    return x


def broadcastable(x: Padded, shape: Shape) -> Value:
    """`x` without padding along the axes that are stretched to the last ones of a true `shape`."""
    targets = shape[len(shape) - len(x.dims) :]
    return resized(x.value, [1 if dim.size < size else room for dim, size, room in zip(x.dims, targets, x.value.shape)])


def agreeing(operands: Sequence[Padded], axes: Iterable[int] | None = None) -> list[Padded]:
    """Operands that broadcast, cut to the lowest bound along each of some `axes`, which count from the end."""
    shapes = [list(x.value.shape) for x in operands]
    for axis in range(-max(map(len, shapes)), 0) if axes is None else axes:
        having = [(x.dims[axis].size, shape) for x, shape in zip(operands, shapes) if len(shape) >= -axis]
        largest = max([size for size, _ in having], default=1)
        bound = min([shape[axis] for size, shape in having if size == largest and shape[axis] > 1], default=1)
        for size, shape in having:
            shape[axis] = min(shape[axis], bound if size == largest else 1)
    return [Padded(resized(x.value, shape), x.dims) for x, shape in zip(operands, shapes)]


class Builder:
    """A padded graph in the making. All that depends on the true sizes is `given` to it as a further input."""

    def __init__(self, bound_of: Callable[[tuple[int, ...]], int]) -> None:
        self.graph, self.bound_of = Graph(), bound_of
        # Keys tell the examples' numbers too, so that two sizes that are equal by chance do not share an input.
        self.given: dict[Hashable, tuple[Value, Array]] = {}

    def bound(self, dim: Dim) -> int:
        """The padded size of an axis that no operand has."""
        bound = self.bound_of(dim.past) if dim.is_padded else dim.size
        if dim.size > bound:
            raise Unpaddable(f"the size {dim.size} is over its bound")
        return bound

    def give(self, key: Hashable, make: Callable[[], Array]) -> Value:
        if key not in self.given:
            array = np.asarray(make(), order="C")
            self.given[key] = Value(self.graph, array), array  # type: ignore[arg-type]
        return self.given[key][0]

    def number(self, dim: Dim) -> Value:
        return self.give(dim, lambda: np.int64(dim.size))

    def mask(self, x: Padded, axis: int) -> Value:
        """True at the true elements along an axis, in a shape that broadcasts against `x`."""
        dim, bound = x.dims[axis], x.value.shape[axis]
        mask = self.give(("mask", dim, bound), lambda: np.arange(bound) < dim.size)
        return Reshape((bound, *[1] * (len(x.dims) - 1 - axis)))(mask)  # type: ignore[no-any-return]

    def filled(self, x: Padded, fill: Any, axes: Iterable[int] | None = None) -> Value:
        """`x` with a number, or another value, in the padding of some axes."""
        value, fill = x.value, fill if isinstance(fill, Value) else np.array(fill).astype(x.value.dtype)[()]
        for axis in x.padded_axes(axes):
            value = Where()(self.mask(x, axis), value, fill)
        return value

    def taken(self, x: Value, axis: int, key: Hashable, indices: Callable[[], Array]) -> Value:
        return Index((*[WHOLE] * axis, ARRAY))(x, self.give(key, indices))  # type: ignore[no-any-return]

    def repeated(self, x: Padded, axes: Iterable[int] | None = None) -> Value:
        """`x` with its last true elements repeated as the padding, for an op that would refuse other values."""
        value = x.value
        for axis in x.padded_axes(axes):
            value = self._repeated_along(value, axis, x.dims[axis])
        return value

    def _repeated_along(self, x: Value, axis: int, dim: Dim) -> Value:
        bound = x.shape[axis]
        return self.taken(x, axis, ("repeat", dim, bound), lambda: np.minimum(np.arange(bound), dim.size - 1))
