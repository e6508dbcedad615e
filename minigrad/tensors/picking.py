"""Picking and placing elements by their indices, by PyTorch's rules, as compositions of NumPy's functions."""

from collections.abc import Callable
from typing import Any

from ..core.op import Array
from ..core.sizes import lenient, same_shape
from ..ops.arrays import cumulative, index, reduce, shape, sorting
from ..ops.arrays.sorting import Selection
from ..ops.base import operands
from ..ops.base.axes import along, one_axis, with_size
from ..ops.base.dynamic import positions
from ..ops.base.operands import operand
from ..ops.elementwise import logic
from ..ops.elementwise.family import where


def picked(x: Array, indices: Array, dim: Any, keepdims: bool = False) -> Selection[Array]:
    """The elements at `indices`, which alone get the gradient, with the indices."""
    values = index.take_along_axis(x, indices, dim) if x.ndim else operands.copy(x)
    if keepdims or not x.ndim:
        return Selection(values, indices)
    return Selection(operands.copy(shape.squeeze(values, dim)), operands.copy(shape.squeeze(indices, dim)))


def median(x: Array, dim: Any, keepdims: bool = False) -> Any:
    """The lower of the middle elements; along an axis, with its index."""
    rows, axis = shape.axis_or_flat("median", operand(x), dim)
    if not lenient(length := rows.shape[axis]):
        raise ValueError(f"median: there are no elements along axis {axis} of shape {rows.shape}")
    middle = sorting.argsort(rows, axis)[along(axis, slice((length - 1) // 2, (length + 1) // 2))]
    missing = logic.isnan(rows)
    indices = where(reduce.any(missing, axis, keepdims=True), reduce.argmax(missing, axis, keepdims=True), middle)
    result = picked(rows, indices, axis, keepdims)
    return result.values if dim is None else result


def running_extreme(ours: Any, x: Array, /, dim: int) -> Selection[Array]:
    """Our `cummax` or `cummin`, with the last index at which each value was reached."""
    x = operand(x)
    axis = one_axis(ours.__name__, dim, x.ndim)
    places = positions(x.shape[axis]).reshape(with_size((1,) * x.ndim, axis, -1))
    is_record = (x == ours(operands.detach(x), axis)) | logic.isnan(x)
    return picked(x, cumulative.cummax(where(is_record, places, 0), axis), axis, keepdims=True)


def gathered(x: Array, dim: int, indices: Any) -> Array:
    axis, indices = one_axis("gather", dim, x.ndim), index.as_indices("gather", indices)
    _check_index("gather", x, indices, axis)
    return index.getitem(x, index.index_along("gather", indices.shape, indices, axis))


def scattered(ours: Any, x: Array, /, dim: int, index: Array, src: Any = None, *, value: Any = None) -> Array:
    x, indices = operand(x), operand(index)
    values, axis = operand(value if src is None else src, x.dtype), one_axis(ours.__name__, dim, x.ndim)
    _check_index(ours.__name__, x, indices, axis)
    # Nothing broadcasts: the shape of the indices marks a corner of the values, and of `x`.
    if values.ndim:
        _check_index(ours.__name__, values, indices, None)
        values = values[tuple(map(slice, indices.shape))]
    corner = with_size(indices.shape, axis, x.shape[axis])
    if not any(lenient(size != whole) for size, whole in zip(corner, x.shape)):
        return ours(x, indices, values, axis)
    key = tuple(map(slice, corner))
    return replaced(x, key, ours(x[key], indices, values, axis))


def sent(update: Callable[..., Array], x: Array, dim: int, indices: Any, slices: Any) -> Array:
    """An `update` of whole slices of `x`."""
    axis, indices, slices = one_axis("an index", dim, x.ndim), shape.ravel(indices), operand(slices, x.dtype)
    wanted = with_size(x.shape, axis, indices.shape[0])
    if not same_shape(slices.shape, wanted):
        raise ValueError(
            f"{wanted[axis]} indices along axis {axis} need a source of shape {wanted}, not {slices.shape}"
        )
    return update(x, indices.reshape(with_size((1,) * x.ndim, axis, wanted[axis])), slices, axis)


def _check_index(name: str, x: Array, indices: Array, axis: int | None) -> None:
    pairs = [pair for each, pair in enumerate(zip(indices.shape, x.shape)) if each != axis]
    if indices.ndim != x.ndim or any(lenient(size > whole) for size, whole in pairs):
        raise ValueError(
            f"{name}: an index of shape {indices.shape} needs as many axes as shape {x.shape}, and none longer"
        )


def replaced(x: Array, key: Any, values: Array) -> Array:
    """A new array: `x` with `values` at `key`."""
    parsed, values, arrays, _ = index.assignment(x, key, values)
    return operands.copy(values) if parsed is None else index.Assign(False, parsed)(x, values, *arrays)
