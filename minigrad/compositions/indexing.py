"""Making indices, choosing elements by conditions, and writing at indices."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core import dtypes
from ..core.op import Array
from ..core.sizes import lenient
from ..ops.arrays.index import as_indices, index_along, take
from ..ops.arrays.search import nonzero
from ..ops.arrays.shape import broadcast_arrays, ravel
from ..ops.base.axes import Axes, ShapeLike, as_shape, one_axis, several_axes, with_size
from ..ops.base.operands import cast, operand, promote, stack
from ..ops.elementwise.family import where
from ..tensors.creation import asarray, zeros_like
from ..tensors.tensor import Tensor
from .common import check_choice, check_ndim, composes, refuse
from .shapes import resize


def _outline(x: Array) -> Array:
    """An array with the shape of `x`, in no memory."""
    return np.broadcast_to(False, x.shape)


@composes(np.diag_indices_from, gives_tensors=False)
def diag_indices_from(arr: Array) -> Any:
    return np.diag_indices_from(_outline(arr))


@composes(np.tril_indices_from, gives_tensors=False)
def tril_indices_from(arr: Array, k: int = 0) -> Any:
    return np.tril_indices_from(_outline(arr), k)


@composes(np.triu_indices_from, gives_tensors=False)
def triu_indices_from(arr: Array, k: int = 0) -> Any:
    return np.triu_indices_from(_outline(arr), k)


@composes(np.flatnonzero)
def flatnonzero(a: Array) -> Array:
    return nonzero(ravel(a))[0]


@composes(np.ix_)
def ix_(*sequences: Array) -> tuple[Array, ...]:
    vectors = [operand(x) if len(x) or hasattr(x, "dtype") else as_indices("ix_", x) for x in sequences]
    check_ndim("ix_", 1, *vectors)
    vectors = [flatnonzero(x) if x.dtype == dtypes.bool_ else x for x in vectors]
    return tuple([x.reshape(with_size((1,) * len(vectors), axis, x.size)) for axis, x in enumerate(vectors)])


def _within(name: str, indices: Any, size: int, mode: str, lowest: int = 0) -> Array:
    """Indices from 0 to `size`, by one of NumPy's ways with those out of range."""
    check_choice(name, "mode", mode, "raise", "wrap", "clip")
    indices = operand(indices) if operand(indices).dtype == dtypes.bool_ else as_indices(name, indices)
    indices = cast(indices, dtypes.int64)
    if mode == "raise" or lenient(size == 0):
        refuse((indices < lowest) | (indices >= size), f"{name}: index {{}} is out of range for size {size}", indices)
    return np.clip(indices, 0, size - 1) if mode == "clip" else indices % size


@composes(np.ravel_multi_index)
def ravel_multi_index(multi_index: Any, dims: ShapeLike, mode: Any = "raise", order: str = "C") -> Array:
    check_choice("ravel_multi_index", "order", order, "C", "F")
    sizes, offsets = as_shape("ravel_multi_index", dims), 0
    modes = [mode] * len(sizes) if isinstance(mode, str) else mode
    if not len(multi_index) == len(modes) == len(sizes):
        raise ValueError(f"ravel_multi_index needs an index and a mode for each axis of {sizes}")
    for indices, size, each in list(zip(multi_index, sizes, modes))[:: 1 if order == "C" else -1]:
        offsets = offsets * size + _within("ravel_multi_index", indices, size, each)
    return offsets


@composes(np.compress)
def compress(condition: Array, a: Array, axis: int | None = None) -> Array:
    check_ndim("compress", 1, operand(condition))
    return take(a, flatnonzero(condition), axis)


@composes(np.extract)
def extract(condition: Array, arr: Array) -> Array:
    return take(arr, flatnonzero(condition))


@composes(np.trim_zeros)
def trim_zeros(filt: Array, trim: str = "fb", axis: Axes = None) -> Array:
    check_choice("trim_zeros", "trim", trim := trim.lower(), "fb", "bf", "f", "b")
    found, key = np.argwhere(asarray(filt != 0).numpy()), [slice(None)] * filt.ndim
    for at in several_axes("trim_zeros", axis, filt.ndim):
        first, last = (int(found[:, at].min()), int(found[:, at].max())) if len(found) else (0, -1)
        key[at] = slice(first if "f" in trim else 0, last + 1 if "b" in trim or not len(found) else None)
    return filt[tuple(key)]


@composes(np.choose)
def choose(a: Array, choices: Sequence[Array], mode: str = "raise") -> Array:
    indices, *options = broadcast_arrays(_within("choose", a, len(choices), mode), *promote(*choices))
    return np.take_along_axis(stack(options), indices[None], 0)[0]


@composes(np.select)
def select(condlist: Sequence[Array], choicelist: Sequence[Array], default: Array = 0) -> Array:
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ValueError(f"select needs a choice for each condition, but got {len(choicelist)} for {len(condlist)}")
    result, *choices = promote(default, *choicelist)
    for condition, choice in list(zip(map(operand, condlist), choices))[::-1]:
        if condition.dtype != dtypes.bool_:
            raise TypeError(f"select: the conditions must be boolean, not {condition.dtype}")
        result = where(condition, choice, result)
    return result


@composes(np.piecewise)
def piecewise(x: Array, condlist: Any, funclist: Sequence[Any], *args: Any, **kwargs: Any) -> Array:
    """Each function gets only its own elements, as in NumPy. `np.select` is the one for `vmap`."""
    x, conditions = asarray(x), operand(condlist, dtypes.bool_)
    masks = list(conditions if conditions.ndim > 1 or (conditions.ndim and not x.ndim) else conditions[None])
    if len(funclist) == len(masks) + 1:
        masks.append(~np.any(stack(masks), 0))
    if len(funclist) != len(masks):
        raise ValueError(f"piecewise: {len(masks)} conditions need as many functions or one more, not {len(funclist)}")
    result = zeros_like(x)
    for mask, piece in zip(masks, funclist):
        if not callable(piece):
            result[mask] = piece
        elif lenient((part := x[mask]).size):
            result[mask] = piece(part, *args, **kwargs)
    return result


def _check_target(name: str, a: Any) -> None:
    if not isinstance(a, Tensor):
        raise TypeError(f"np.{name} cannot write tensors into an array; make it a tensor, or use tensor.numpy()")


@composes(np.put, gives_tensors=False)
def put(a: Array, ind: Array, v: Array, mode: str = "raise") -> None:
    _check_target("put", a)
    offsets, values = ravel(_within("put", ind, a.size, mode, -a.size)), operand(v, a.dtype)
    if lenient(values.size) and lenient(offsets.size):
        values = resize(values, offsets.size)
        a[np.unravel_index(offsets, a.shape) if a.ndim else ...] = values if a.ndim else values[-1]


@composes(np.put_along_axis, gives_tensors=False)
def put_along_axis(arr: Array, indices: Array, values: Array, axis: int | None) -> None:
    name = "put_along_axis"
    _check_target(name, arr)
    if axis is None:
        check_ndim(name, 1, indices := as_indices(name, indices))
        put(arr, indices, np.broadcast_to(operand(values, arr.dtype), indices.shape))
    else:
        arr[index_along(name, arr.shape, as_indices(name, indices), one_axis(name, axis, arr.ndim))] = values


@composes(np.place, gives_tensors=False)
def place(arr: Array, mask: Array, vals: Array) -> None:
    _check_target("place", arr)
    mask, values = operand(mask, dtypes.bool_).reshape(arr.shape), operand(vals, arr.dtype)
    if lenient(values.size):
        arr[...] = where(mask, take(values, (np.cumsum(mask) - 1) % values.size).reshape(arr.shape), arr)
    else:
        refuse(mask, "place: there are no values to put where the mask holds")


@composes(np.fill_diagonal, gives_tensors=False)
def fill_diagonal(a: Array, val: Array, wrap: bool = False) -> None:
    marks = np.zeros(a.shape, bool)
    np.fill_diagonal(marks, True, wrap)
    put(a, np.flatnonzero(marks), val)
