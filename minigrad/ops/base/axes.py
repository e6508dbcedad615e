"""Checks of axes and shapes that several families share."""

import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex, TypeAlias

from ...core.errors import AxisError
from ...core.op import Shape
from ...core.sizes import any_below, shape_rule
from .dynamic import as_size

Axes: TypeAlias = SupportsIndex | Sequence[SupportsIndex] | None
ShapeLike: TypeAlias = SupportsIndex | Sequence[SupportsIndex]


def as_integer(name: str, what: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        if (size := as_size(value)) is not None:
            return size  # type: ignore[no-any-return]
        raise TypeError(f"{name}: {what} must be an integer, not {value!r}") from None


def as_integers(name: str, what: str, values: Any) -> tuple[int, ...]:
    """One integer or a sequence of them, as a tuple."""
    if type(values) is int:
        return (values,)
    if type(values) is tuple and {int} >= {*map(type, values)}:
        return values
    several = isinstance(values, (tuple, list, range)) or getattr(values, "ndim", 0) > 0
    return tuple([as_integer(name, what, value) for value in (values if several else (values,))])


def as_shape(name: str, shape: ShapeLike) -> Shape:
    sizes = as_integers(name, "a size", shape)
    if any_below(sizes, 0):
        raise ValueError(f"{name}: sizes cannot be negative, but the shape is {sizes}")
    return sizes


def one_axis(name: str, axis: Any, ndim: int) -> int:
    """`axis` counted from the front."""
    if type(axis) is int and -ndim <= axis < ndim:
        return axis % ndim
    number = operator.index(as_integer(name, "an axis", axis))  # unlike a size, it cannot be dynamic
    if not -ndim <= number < ndim:
        noun = "dimension" if ndim == 1 else "dimensions"
        raise AxisError(f"{name}: axis {number} is out of range for {ndim} {noun}")
    return number % ndim


def several_axes(name: str, axis: Axes, ndim: int) -> tuple[int, ...]:
    """Distinct axes counted from the front, in the order given; `None` means all."""
    if axis is None:
        return tuple(range(ndim))
    axes = tuple([one_axis(name, each, ndim) for each in as_integers(name, "an axis", axis)])
    if len(set(axes)) < len(axes):
        raise AxisError(f"{name}: an axis is repeated in {axis} for {ndim} dimensions")
    return axes


def reduced_axes(name: str, axis: Axes, ndim: int) -> tuple[int, ...]:
    """The sorted axes of a reduction. As in NumPy, a 0-d array can be reduced along axis 0 or -1."""
    return tuple(sorted(several_axes(name, axis, max(ndim, 1))))[:ndim]


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """The key that applies `index` to one axis."""
    return (*[slice(None)] * axis, index)


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


@shape_rule
def broadcast_shapes(name: str, *shapes: Shape) -> Shape:
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                listed = " and ".join(map(str, shapes))
                raise ValueError(
                    f"{name}: shapes {listed} do not broadcast: counted from the right, sizes must be equal or 1"
                )
    return tuple(result)


@shape_rule
def broadcasts_to(shape: Shape, target: Shape) -> bool:
    return len(shape) <= len(target) and all(a in (1, b) for a, b in zip(shape[::-1], target[::-1]))
