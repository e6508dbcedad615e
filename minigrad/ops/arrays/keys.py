"""Keys: NumPy's index expressions as plain data, with shape inference for basic and advanced indexing."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from ...core import dtypes
from ...core.devices import any_fault
from ...core.dtypes import DType
from ...core.op import Array, Primitive, Shape, Spec
from ...core.sizes import Size, least, lenient, most
from ...core.verification import require
from ..base.axes import as_integer, broadcast_shapes
from ..base.operands import cast, operand

ARRAY, NEW_AXIS, REST = "array", None, "..."

# An entry is an integer, a slice as (start, stop, step), NEW_AXIS, REST, or ARRAY, which stands for the
# next of the op's integer inputs. Masks have become integer arrays.
Key: TypeAlias = tuple[Any, ...]
WHOLE = (None, None, None)
_PLAIN_BOUNDS = {int, type(None)}


class Nonzero(Primitive):
    """The coordinates of the true elements of a mask, an axis to a row."""

    def forward(self, mask: Array) -> Array:
        return np.stack(np.nonzero(mask)).astype(np.int64, copy=False)

    def infer(self, mask: Spec) -> Spec:
        return Spec((mask.ndim, None), dtypes.int64)


def plain_key(index: Any, ndim: int) -> Key | None:
    """The key of a valid index of nothing but Python's integers, slices of those, `None` and `...`; else `None`."""
    if type(index) is int and ndim:
        return (index,)
    key: list[Any] = []
    for part in index if type(index) is tuple else (index,):
        if type(part) is int:
            ndim -= 1
        elif type(part) is slice:
            part, ndim = (part.start, part.stop, part.step), ndim - 1
            if not _PLAIN_BOUNDS.issuperset(map(type, part)):
                return None
        elif part is Ellipsis and REST not in key:
            part = REST
        elif part is not None:
            return None
        key.append(part)
    return tuple(key) if ndim >= 0 else None


def as_entries(index: Any) -> list[Any]:
    """The parts of an index expression, with lists and the like turned into operands."""
    return [_as_entry(part) for part in (index if type(index) is tuple else (index,))]


def _as_entry(part: Any) -> Any:
    if type(part) is int or part is None or part is Ellipsis or type(part) is slice:
        return part
    if isinstance(part, np.integer):
        return int(part)
    try:
        array = operand(part)
    except TypeError:
        raise IndexError(f"{part!r} is no index: use integers, slices, None, ..., arrays or masks") from None
    if array.dtype == dtypes.bool_:
        return array
    if not dtypes.is_integer(array.dtype) and (lenient(array.size) or hasattr(part, "dtype")):
        raise IndexError(f"an index must hold integers or booleans, not {array.dtype}")
    if array.dtype == dtypes.uint64:
        array = np.minimum(array, np.iinfo(np.int64).max)  # stays out of range instead of wrapping
    return cast(array, dtypes.int64)


def is_mask(entry: Any) -> bool:
    return hasattr(entry, "dtype") and bool(entry.dtype == dtypes.bool_)


def parse(entries: list[Any], shape: Shape) -> tuple[Key, list[Array], Shape]:
    """The key, its integer arrays, and the shape to apply it to: a 0-d mask indexes an axis of its own."""
    taken = [e.ndim if is_mask(e) else int(e is not None and e is not Ellipsis) for e in entries]
    spare = len(shape) - sum(taken)
    if spare < 0:
        raise IndexError(f"too many indices: {sum(taken)} for shape {shape}")
    key: list[Any] = []
    arrays: list[Array] = []
    axis = 0
    for entry, count in zip(entries, taken):
        if type(entry) is int or entry is None:
            key.append(entry)
        elif type(entry) is slice:
            bounds = entry.start, entry.stop, entry.step
            key.append(tuple([None if x is None else as_integer("index", "a slice bound", x) for x in bounds]))
        elif entry is Ellipsis:
            if REST in key:
                raise IndexError("an index can have only one ellipsis (...)")
            key.append(REST)
            count = spare
        elif is_mask(entry):
            if not count:
                entry, shape, count = entry.reshape(1), (*shape[:axis], 1, *shape[axis:]), 1
            pairs = zip(entry.shape, shape[axis:])  # as in NumPy, an axis of size 0 matches any
            if any(lenient(size != wanted) for size, wanted in pairs if type(size) is not int or size):
                raise IndexError(f"a mask of shape {entry.shape} does not match shape {shape} at axis {axis}")
            key += [ARRAY] * count
            arrays += list(Nonzero()(entry))
        else:
            key.append(ARRAY)
            arrays.append(entry)
        axis += count
    return tuple(key), arrays, shape


def to_numpy(key: Key, arrays: Sequence[Array]) -> tuple[Any, ...]:
    """`key` as a NumPy index. It always has an ellipsis, so the result is an array, never a scalar."""
    remaining = iter(arrays)
    index = [slice(*e) if type(e) is tuple else next(remaining) if e == ARRAY else ... if e == REST else e for e in key]
    return tuple(index) if REST in key else (*index, ...)


@lru_cache(1024)
def basic_index(key: Key) -> tuple[Any, ...]:
    """`to_numpy` for a key without arrays."""
    return to_numpy(key, ())


def is_below(indices: Array, stop: int) -> bool:
    """A quick test, in one pass, that int64 indices on the host are from 0 to below `stop`. If false, they may be."""
    is_usual = type(indices) is np.ndarray and indices.dtype == dtypes.int64
    return is_usual and bool(np.maximum.reduce(indices.view(np.uint64), None, initial=0) < stop)


def check_range(key: Key, shape: Shape, arrays: Sequence[Array]) -> None:
    """Refuse an index array that is out of range, as NumPy does. A device would wrap around."""
    entries = [entry for entry in expand_ellipsis(key, len(shape)) if entry is not NEW_AXIS]
    for axis, array in zip([axis for axis, entry in enumerate(entries) if entry == ARRAY], arrays):
        if not is_below(array, shape[axis]) and any_fault(wrong := (array < -shape[axis]) | (array >= shape[axis])):
            raise IndexError(f"index {array[wrong][0]} is out of range for axis {axis} of shape {shape}")


def expand_ellipsis(key: Key, ndim: int) -> Key:
    """`key` with an entry for every axis, and no ellipsis."""
    at = key.index(REST) if REST in key else len(key)
    spare = ndim - sum(entry not in (NEW_AXIS, REST) for entry in key)
    return (*key[:at], *[WHOLE] * spare, *key[at + 1 :])


def before_broadcast(key: Key, arrays: Sequence[Array], shape: Shape) -> tuple[Key, list[Array]]:
    """An index into a broadcast, as one into its source of this `shape`. What repeats is selected just once."""
    sizes, given, entries, new_arrays = iter(shape), iter(arrays), list[Any](), []
    for entry in expand_ellipsis(key, len(shape)):
        is_repeated = entry is not NEW_AXIS and next(sizes) == 1
        if entry == ARRAY:
            array = next(given)
            new_arrays.append(np.zeros_like(array, shape=(1,) * array.ndim) if is_repeated else array)
        elif is_repeated:
            entry = WHOLE if type(entry) is tuple else 0
        entries.append(entry)
    if REST in key:  # an ellipsis that stands for no axis still keeps arrays apart
        entries.insert(key.index(REST), REST)
    return tuple(entries), new_arrays


def advanced_axis(key: Key, ndim: int) -> int:
    """Where the axes of advanced indexing go in the result: in place if the index arrays are adjacent, else first.

    Beside an array, an integer counts as one.
    """

    def places(entries: Key) -> list[int]:
        return [place for place, entry in enumerate(entries) if entry == ARRAY or type(entry) is int]

    given = places(key)
    return places(expand_ellipsis(key, ndim))[0] if given and given[-1] - given[0] < len(given) else 0


def _slice_length(entry: tuple[Any, ...], size: Any) -> Any:
    """How many elements a slice takes of an axis: a `Size`, if a bound or the axis is dynamic."""
    start, stop, step = entry
    if type(size) is not Size and type(start) is not Size and type(stop) is not Size and type(step) is not Size:
        return len(range(size)[start:stop:step])
    step = 1 if step is None else step
    if not step:
        raise ValueError("slice step cannot be zero")
    if step < 0:  # the same slice of the reversed axis
        start, stop, step = *[None if bound is None else -1 - bound for bound in (start, stop)], -step

    def place(bound: Any) -> Any:
        if (is_negative := bound < 0) is True or is_negative is False:
            return most(size + bound, 0) if is_negative else least(bound, size)
        return least(most(bound + is_negative * size, 0), size)

    length = most((size if stop is None else place(stop)) - (0 if start is None else place(start)), 0)
    return (length + step - 1) // step


def array_types(key: Key) -> list[DType]:
    return [dtypes.int64] * key.count(ARRAY)


def checked_shape(key: Key, shape: Shape, arrays: Sequence[Spec]) -> Shape:
    """`selected_shape`, for a key that `parse` has not made."""
    taken = sum([entry not in (NEW_AXIS, REST) for entry in key])
    require(taken <= len(shape), "an axis for each entry of its key", TypeError)
    return selected_shape(key, shape, arrays)


def selected_shape(key: Key, shape: Shape, arrays: Sequence[Spec]) -> Shape:
    """The shape of `x[key]`, by NumPy's rules."""
    sizes: list[int] = []
    axes = enumerate(shape)
    for entry in expand_ellipsis(key, len(shape)):
        axis, size = (None, 1) if entry is NEW_AXIS else next(axes)
        if entry is NEW_AXIS or type(entry) is tuple:
            sizes.append(_slice_length(entry or WHOLE, size))
        elif type(entry) is int and not (lenient(-size <= entry) and lenient(entry < size)):
            raise IndexError(f"index {entry} is out of range for axis {axis} of shape {shape}")
    if not arrays:
        return tuple(sizes)
    try:
        picked = broadcast_shapes("index", *[array.shape for array in arrays])
    except ValueError as error:
        raise IndexError(str(error)) from None
    at = advanced_axis(key, len(shape))
    return (*sizes[:at], *picked, *sizes[at:])
