"""Indexing: gather (`Index`), scatter (`Assign`) and scatter-add (`AddAt`)."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...core import dtypes
from ...core.devices import any_fault, is_array, on_device, ufunc_at
from ...core.dtypes import DType
from ...core.op import Array, Effect, Operand, Primitive, Shape, Spec
from ...core.sizes import lenient, same_shape
from ...core.verification import check_shape, require
from ..base.axes import along, broadcasts_to, with_size
from ..base.batching import aligned, all_mapped
from ..base.broadcasts import HUGE, LARGE, collapsed, repeats
from ..base.dynamic import positions
from ..base.numpy_api import implements
from ..base.operands import as_type, cast, copy, is_weak, operand, widen
from ..base.tangents import linear
from ..elementwise.family import NonDifferentiable, where
from ..kernels.segments import segment_sums
from ..kernels.summation import SHORT_SUM
from . import keys
from .keys import ARRAY, Key
from .reduce import sum_to
from .shape import BroadcastTo, Reshape, axis_or_flat, broadcast_to, moveaxis

_MANY = 4096  # elements, from which it pays to prepare for indexing them
_NARROW_ROW, _WIDE_ROW = 8, 512
_LARGE_TARGET = 1 << 19  # bytes
_ALL_ELEMENTS = {keys.NEW_AXIS, keys.REST, keys.WHOLE}


class Patch(NamedTuple):
    """A sparse gradient, zero except at an index. The tape adds many of them into one buffer."""

    key: Key
    values: Array
    arrays: tuple[Array, ...]

    def summed_to(self, shape: Shape) -> "Patch":
        """This patch, summed over the axes along which `shape` has size 1."""
        key, arrays = keys.before_broadcast(self.key, self.arrays, shape)
        return Patch(key, sum_to(widen(self.values), keys.selected_shape(key, shape, arrays)), tuple(arrays))


class Erased(NamedTuple):
    """The upstream gradient with zeros at an index. The tape writes the zeros in place if it can."""

    key: Key
    arrays: tuple[Array, ...]


class BatchedKey:
    """A key, applied to each example of a batch. The batch axis gets an index array of its own."""

    def __init__(self, key: Key, shape: Shape, arrays: Sequence[Array], mapped: Sequence[bool]) -> None:
        self.key, self.arrays = (keys.WHOLE, *key), list(arrays)
        # The places of the advanced-index axes: as NumPy has them for the new key, and as the examples have them.
        self._front = self._home = range(0)
        if arrays:
            self.arrays = aligned(arrays, mapped)
            depth = max(array.ndim - is_mapped for array, is_mapped in zip(arrays, mapped))
            self.key, self.arrays = (ARRAY, *key), [positions(shape[0]).reshape(-1, *[1] * depth), *self.arrays]
            at = 1 + keys.advanced_axis(key, len(shape) - 1)
            self._front, self._home = range(1, 1 + depth), range(at, at + depth)
        self._selected = keys.selected_shape(self.key, shape, self.arrays)

    def result(self, selected: Array) -> Array:
        return moveaxis(selected, self._front, self._home)

    def values(self, values: Array, is_mapped: bool) -> Array:
        """Values to write, in the layout of the selection."""
        (values,) = aligned([values], [is_mapped], len(self._selected) - 1)
        values = values.reshape((1,) * (len(self._selected) - values.ndim) + values.shape)
        return broadcast_to(moveaxis(values, self._home, self._front), self._selected)


class Index(Primitive):
    key: Key
    _reads_inputs, _checked = False, slice(1, None)
    jvp = linear

    @property
    def _effect(self) -> Effect:
        return Effect.MAY_FAIL if ARRAY in self.key else Effect.NONE

    def _check_values(self, *inputs: Array) -> None:
        keys.check_range(self.key, inputs[0].shape, inputs[1:])

    def forward(self, x: Array, *arrays: Array) -> Array:
        if arrays and on_device(x):
            keys.check_range(self.key, x.shape, arrays)
        if arrays and any(part.size > LARGE and 0 in part.strides for part in (x, *arrays)):
            return self._keeping_broadcast(x, arrays)
        if type(x) is np.ndarray and x.flags.carray and x.size:  # `take` is two or three times as fast
            if self.key == (ARRAY,) and arrays[0].ndim:
                return x.take(arrays[0], 0)
            if len(arrays) == x.ndim == len(self.key) and (offsets := _flat_offsets(arrays, x.shape)) is not None:
                return x.take(offsets)
        return x[keys.to_numpy(self.key, arrays)]

    def _keeping_broadcast(self, x: Array, arrays: Sequence[Array]) -> Array:
        """Index a broadcast, reading once what an axis of `x`, or of an index array, only repeats."""
        shape, key, parts = self.infer(x, *arrays).shape, self.key, [collapsed(array) for array in arrays]
        if math.prod(shape) and repeats(x):
            keys.check_range(key, x.shape, parts)
            key, parts = keys.before_broadcast(key, parts, collapsed(x).shape)
            x, parts = collapsed(x), [collapsed(part) for part in parts]
        return np.broadcast_to(x[keys.to_numpy(key, parts if math.prod(shape) else arrays)], shape)

    def backward(self, grad: Array, out: None, x: Spec, *arrays: Array) -> tuple[Any]:
        return (Patch(self.key, grad, arrays),)

    def batch(self, inputs: Sequence[Array], mapped: Sequence[bool]) -> Array:
        x, *arrays = inputs
        if not mapped[0]:  # the batch is just one more axis of the index arrays
            return moveaxis(self(x, *aligned(arrays, mapped[1:])), keys.advanced_axis(self.key, x.ndim), 0)
        each = BatchedKey(self.key, x.shape, arrays, mapped[1:])
        return each.result(read(each.key, x, *each.arrays))

    def infer(self, x: Spec, *arrays: Spec) -> Spec:
        return Spec(keys.selected_shape(self.key, x.shape, arrays), x.dtype)

    def _operand_types(self, first: DType, *others: DType) -> list[DType]:
        return [first, *keys.array_types(self.key)]

    def _check_form(self, *inputs: Spec) -> None:
        require(isinstance(self, Slice) != (ARRAY in self.key), "a key without arrays just if it is a slice", TypeError)

    def _check_sizes(self, x: Spec, *arrays: Spec) -> None:
        keys.checked_shape(self.key, x.shape, arrays)


def _flat_offsets(arrays: Sequence[Array], shape: Shape) -> Array | None:
    """`np.ravel_multi_index`, where this is quicker: for many indices on the host, none of them negative."""
    if not (_MANY < max([array.size for array in arrays]) <= HUGE and all(map(keys.is_below, arrays, shape))):
        return None
    offsets = arrays[0]
    for array, size in zip(arrays[1:], shape[1:]):
        offsets = offsets * size + array
    return offsets


class Slice(Index):
    """Basic indexing: an index without arrays, which gives a view."""

    _is_view = True

    def forward(self, x: Array, *arrays: Array) -> Array:
        return x[keys.basic_index(self.key)]

    def backward(self, grad: Array, out: None, x: Spec, *arrays: Array) -> tuple[Any]:
        only_adds_axes = _ALL_ELEMENTS.issuperset(self.key)
        return (grad.reshape(x.shape) if only_adds_axes else Patch(self.key, grad, arrays),)


class Select(Index):
    """An index with arrays that in PyTorch would still give a view, so that a write to the result must raise."""

    _is_view = True


def read(key: Key, x: Array, *arrays: Array) -> Array:
    kind = Slice if not arrays else Index if any(array.ndim for array in arrays) else Select
    return kind(key)(x, *arrays)


def getitem(x: Array, index: Any) -> Array:
    """`x[index]`."""
    if isinstance(x, Operand) and (plain := keys.plain_key(index, len(x.shape))) is not None:
        return x._apply(Slice._shared(plain), (x,))
    key, arrays, shape = keys.parse(keys.as_entries(index), x.shape)
    return read(key, x if shape is x.shape or same_shape(shape, x.shape) else Reshape(shape)(x), *arrays)


class Update(Primitive, family=True):
    """The base of ops that change part of their first input: in a copy, or with `in_place` in itself."""

    in_place: bool
    _reads_inputs = False

    def forward(self, x: Array, *inputs: Array) -> Array:
        out = x if self.in_place else x.copy() if is_array(x) else np.array(x)
        self.write(out, *inputs)
        return out

    def write(self, out: Array, *inputs: Array) -> None:
        raise NotImplementedError

    def patches(self, inputs: tuple[Array, ...]) -> Iterator[Patch]:
        """Where it writes what, given the inputs after the first."""
        raise NotImplementedError

    def infer(self, x: Spec, *inputs: Spec) -> Spec:
        return Spec(x.shape, x.dtype)


class UpdateAt(Update, family=True):
    """An update at one index. After `x` come the values, and the arrays of the key."""

    key: Key

    def patches(self, inputs: tuple[Array, ...]) -> Iterator[Patch]:
        yield Patch(self.key, inputs[0], inputs[1:])

    def batch(self, inputs: Sequence[Array], mapped: Sequence[bool]) -> Array:
        x = all_mapped(inputs, mapped)[0]
        each = BatchedKey(self.key, x.shape, inputs[2:], mapped[2:])
        return type(self)(False, each.key)(x, each.values(inputs[1], mapped[1]), *each.arrays)

    def _operand_types(self, first: DType, *others: DType) -> list[DType]:
        return [first, first, *keys.array_types(self.key)]

    def _check_sizes(self, x: Spec, values: Spec, *arrays: Spec) -> None:
        _check_patch(self.key, x.shape, values, arrays)


class Assign(UpdateAt):
    _takes_wide_gradient = True  # narrowing it at each assignment of a loop would be quadratic
    _checked = slice(2, None)
    jvp = linear

    @property
    def _effect(self) -> Effect:
        return Effect.MAY_FAIL if ARRAY in self.key else Effect.NONE

    def _check_values(self, *inputs: Array) -> None:
        keys.check_range(self.key, inputs[0].shape, inputs[2:])

    def write(self, out: Array, *inputs: Array) -> None:
        values, *arrays = inputs
        if arrays and on_device(out):  # any write may win there, so all to one place get the last one's value
            keys.check_range(self.key, out.shape, arrays)
            if values.ndim:
                _, last = _write_order(self.key, out.shape, arrays)
                values = np.broadcast_to(values, last.shape).ravel()[last]
        elif arrays:  # NumPy picks its order of writing by the strides, and the last write must win
            values, *arrays = [array if array.flags.c_contiguous else array.copy() for array in inputs]
        out[keys.to_numpy(self.key, arrays)] = values

    def backward(self, grad: Array, out: None, x: Spec, values: Spec, *arrays: Array) -> tuple[Any, ...]:
        def for_values() -> Array:
            picked = read(self.key, grad, *arrays)
            if arrays:
                return where(LastWrites(self.key, x.shape)(*arrays), picked, 0)
            return copy(picked)  # a view would keep `grad` from being erased in place

        return Erased(self.key, arrays), for_values

    def infer(self, x: Spec, *inputs: Spec) -> Spec:
        values, *arrays = inputs
        _check_fit(values.shape, keys.selected_shape(self.key, x.shape, arrays))
        return Spec(x.shape, x.dtype)


def _check_patch(key: Key, shape: Shape, values: Spec, arrays: Sequence[Spec]) -> None:
    require(broadcasts_to(values.shape, keys.checked_shape(key, shape, arrays)), "values that fit its key")


def _takes_whole(key: Key) -> bool:
    return all(entry in (keys.REST, keys.WHOLE) for entry in key)


def _check_fit(shape: Shape, target: Shape) -> None:
    if not broadcasts_to(shape, target):
        raise ValueError(f"assign: values of shape {shape} do not broadcast to the selected shape {target}")


def _write_order(key: Key, shape: Shape, arrays: Sequence[Array]) -> tuple[Array, Array]:
    """For each write at an index, its sequence number, and that of the last write to the same place."""
    selected, index = keys.selected_shape(key, shape, arrays), keys.to_numpy(key, arrays)
    last = np.zeros_like(arrays[0], np.int64, shape=shape) if on_device(arrays[0]) else np.empty(shape, np.int64)
    order = np.arange(math.prod(selected), like=last).reshape(selected)
    if on_device(last):
        ufunc_at(np.maximum, last, index, order)
    else:
        Assign(True, key).write(last, order, *arrays)
    return order, last[index]


class LastWrites(Primitive):
    """For each element written at an index, whether no later one overwrites it."""

    key: Key
    shape: Shape

    def forward(self, *arrays: Array) -> Array:
        return np.equal(*_write_order(self.key, self.shape, arrays))

    def batch(self, inputs: Sequence[Array], mapped: Sequence[bool]) -> Array:
        shape = (all_mapped(inputs, mapped)[0].shape[0], *self.shape)
        each = BatchedKey(self.key, shape, inputs, mapped)
        return each.result(LastWrites(each.key, shape)(*each.arrays))

    def infer(self, *arrays: Spec) -> Spec:
        return Spec(keys.selected_shape(self.key, self.shape, arrays), dtypes.bool_)

    def _operand_types(self, *given: DType) -> list[DType]:
        return keys.array_types(self.key)

    def _check_sizes(self, *arrays: Spec) -> None:
        check_shape(self.shape)
        keys.checked_shape(self.key, self.shape, arrays)


def assignment(x: Array, index: Any, values: Any) -> tuple[Key | None, Array, list[Array], Shape]:
    """What `x[index] = values` comes to: a key, the values, index arrays and the shape that they apply to.

    Without a key, the values are the whole new content of `x`.
    """
    entries = keys.as_entries(index)
    values = as_type(values, x.dtype) if is_weak(values) else operand(values, x.dtype)
    mask: Array = entries[0] if len(entries) == 1 else None
    if keys.is_mask(mask) and not values.ndim and same_shape(mask.shape, x.shape[: mask.ndim]):
        # As a `where`, this has no data-dependent shape.
        return None, where(mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim)), values, x), [], x.shape
    plain = keys.plain_key(index, x.ndim)
    key, arrays, shape = keys.parse(entries, x.shape) if plain is None else (plain, [], x.shape)
    target = keys.selected_shape(key, shape, arrays)
    surplus = values.ndim - len(target)
    if surplus > 0 and lenient(math.prod(values.shape[:surplus]) == 1):
        values = Reshape(values.shape[surplus:])(values)
    _check_fit(values.shape, target)
    if _takes_whole(key):
        return None, values if same_shape(values.shape, shape) else BroadcastTo(shape)(values), [], shape
    return key, values, arrays, shape


def needs_float64(target: Any, terms: int) -> bool:
    """Whether so many terms may meet in one float32 element, and are worth a pass over the whole `target`."""
    return bool(target.dtype == dtypes.float32 and terms > max(SHORT_SUM, target.size // 8))


class AddAt(Update):
    """Adds values at several indices; repeats add up. After `x` come, for each key, its values and arrays."""

    keys: tuple[Key, ...]
    jvp = linear

    def patches(self, inputs: tuple[Array, ...]) -> Iterator[Patch]:
        start = 0
        for key in self.keys:
            stop = start + 1 + key.count(ARRAY)
            yield Patch(key, inputs[start], inputs[start + 1 : stop])
            start = stop

    def write(self, out: Array, *inputs: Array) -> None:
        for key, values, arrays in self.patches(inputs):
            if not arrays:
                part = out[keys.basic_index(key)]
                part += values
            elif _has_rows(key, values, arrays):
                _add_rows(out, keys.expand_ellipsis(key, out.ndim).index(ARRAY), values, arrays[0])
            elif needs_float64(out, values.size):
                total = out.astype(np.float64, order="C")
                combine_at(np.add, total, key, values.astype(np.float64), arrays)
                out[...] = total
            else:
                combine_at(np.add, out, key, values, arrays)

    def backward(self, grad: Array, out: None, x: Spec, *inputs: Array) -> tuple[Any, ...]:
        grads = [grad]
        for key, _, arrays in self.patches(inputs):
            grads += [read(key, grad, *arrays), *[None] * len(arrays)]
        return tuple(grads)

    def batch(self, inputs: Sequence[Array], mapped: Sequence[bool]) -> Array:
        x = all_mapped(inputs, mapped)[0]
        new_keys, new_inputs = [], []
        for patch, flags in zip(self.patches(tuple(inputs[1:])), self.patches(tuple(mapped[1:]))):
            each = BatchedKey(patch.key, x.shape, patch.arrays, flags.arrays)
            new_keys.append(each.key)
            new_inputs += [each.values(patch.values, flags.values), *each.arrays]
        return AddAt(False, tuple(new_keys))(x, *new_inputs)

    def _operand_types(self, first: DType, *others: DType) -> list[DType]:
        return [first, *[each for key in self.keys for each in (first, *keys.array_types(key))]]

    def _check_sizes(self, x: Spec, *inputs: Spec) -> None:
        for key, values, arrays in self.patches(inputs):
            _check_patch(key, x.shape, values, arrays)


def is_small_update(op: Update, x: Any, *inputs: Any) -> bool:
    """Whether an update is of so small a part of so large an array that a pass over all of that would dwarf it."""
    if x.size * x.dtype.itemsize < _LARGE_TARGET:
        return False
    shapes = [keys.selected_shape(key, x.shape, arrays) for key, _, arrays in op.patches(inputs)]
    return bool(16 * sum(map(math.prod, shapes)) <= x.size)


def _has_rows(key: Key, values: Array, arrays: Sequence[Array]) -> bool:
    """Whether the key takes along one axis, and so much at each index that adding whole rows beats `np.add.at`."""
    is_take = len(arrays) == 1 and _takes_whole(tuple([entry for entry in key if entry != ARRAY]))
    width = _NARROW_ROW if values.size > LARGE else _WIDE_ROW
    return is_take and type(values) is np.ndarray and values.size > width * arrays[0].size


def _add_rows(out: Array, axis: int, values: Array, indices: Array) -> None:
    target = np.moveaxis(out, axis, 0)
    rows = np.moveaxis(values, range(axis, axis + indices.ndim), range(indices.ndim))
    if values.size <= _WIDE_ROW * indices.size:  # too narrow for a call on each
        rows = np.ascontiguousarray(rows).reshape(indices.size, *target.shape[1:])
        places = indices if keys.is_below(indices, len(target)) else indices % len(target)
        places, sums = segment_sums(rows, places.ravel(), SHORT_SUM)
        target[places] += sums
        return
    rows_for = defaultdict(list)
    for row, index in zip(np.ndindex(indices.shape), (indices % len(target)).ravel().tolist()):
        rows_for[index].append(row)
    for index, (first, *others) in rows_for.items():
        is_long = out.dtype == dtypes.float32 and len(others) >= SHORT_SUM
        total = rows[first].astype(np.float64 if is_long else out.dtype)
        for row in others:
            total += rows[row]
        target[index] += total


def combine_at(ufunc: np.ufunc, out: Array, key: Key, values: Array, arrays: Sequence[Array]) -> None:
    if _takes_whole(key[len(arrays) :]) and out.flags.c_contiguous and values.size:
        # NumPy has a fast path for one flat index. The range has been checked already.
        offsets: Array = _flat_offsets(arrays, out.shape)
        if offsets is None:
            offsets = np.ravel_multi_index(arrays, out.shape[: len(arrays)], mode="wrap")
        if (width := math.prod(out.shape[len(arrays) :])) > 1:
            offsets = offsets.reshape(-1, 1) * width + np.arange(width, like=out)
        ufunc_at(ufunc, out.reshape(-1), offsets.ravel(), values.ravel())
    else:
        ufunc_at(ufunc, out, keys.to_numpy(key, arrays), values)


class CheckRange(NonDifferentiable):
    """The indices as int64, or an `IndexError` in the name of a function."""

    _effect, _checked = Effect.MAY_FAIL, slice(None)
    function: str
    start: int
    stop: int

    def compute(self, indices: Array) -> Array:
        is_usual = self.start <= 0 and keys.is_below(indices, self.stop)
        if not is_usual and any_fault(wrong := (indices < self.start) | (indices >= self.stop)):
            raise IndexError(f"{self.function}: index {indices[wrong][0]} is out of range for size {self.stop}")
        return indices.astype(np.int64)

    def infer(self, *inputs: Spec) -> Spec:
        return Spec(inputs[0].shape, dtypes.int64)

    def _operand_types(self, first: DType, *others: DType) -> list[DType]:
        return [first if dtypes.is_integer(first) else dtypes.int64]


def as_indices(name: str, indices: Any) -> Array:
    array = operand(indices)
    if not dtypes.is_integer(array.dtype) and (lenient(array.size) or hasattr(indices, "dtype")):
        raise IndexError(f"{name}: indices must be integers, not {array.dtype}")
    return array if lenient(array.size) else cast(array, dtypes.int64)


@implements(np.take)
def take(x: Array, indices: Array, axis: int | None = None) -> Array:
    """The elements at `indices` along `axis`, or of `x` flattened."""
    x, axis = axis_or_flat("take", operand(x), axis)
    indices = as_indices("take", indices)
    taken = getitem(x, along(axis, indices))
    return taken if indices.ndim else copy(taken)  # as in NumPy, it is never a view


def index_along(name: str, shape: Shape, indices: Array, axis: int) -> tuple[Array, ...]:
    """The index that takes `indices` along `axis`, and each position in turn along the other axes."""
    if indices.ndim != len(shape):
        raise ValueError(f"{name}: indices of shape {indices.shape} need as many dimensions as shape {shape}")
    ones = (1,) * len(shape)
    return tuple(
        indices if each == axis else positions(size).reshape(with_size(ones, each, size))
        for each, size in enumerate(shape)
    )


@implements(np.take_along_axis)
def take_along_axis(x: Array, indices: Array, axis: int | None = -1) -> Array:
    """From each row along `axis`, the elements at that row's `indices`."""
    name = "take_along_axis"
    x, axis = axis_or_flat(name, operand(x), axis)
    return getitem(x, index_along(name, x.shape, as_indices(name, indices), axis))
