"""Lost writes: a write to a view would reach its source in NumPy or PyTorch, and under value semantics cannot.

`row += 1` cannot raise at once, because `x[0] += 1` takes that very step. So it leaves a `LostWrite` on each tensor
that `row` is a view of. Assigning to that part of the source settles it, and any other use of the source raises.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import partial
from itertools import takewhile
from operator import is_not
from threading import get_ident
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..autograd.modes import holding
from ..autograd.tape import clock
from ..core.contexts import context_variable
from ..core.cpython import is_only_reference
from ..core.devices import is_array, on_device
from ..core.errors import Place, user_place
from ..core.lazy import Lazy
from ..core.op import Array, Op, Operand, Shape
from ..core.sizes import sizes_in, written
from ..core.threads import is_running
from ..ops.arrays import keys
from ..ops.arrays.index import Index
from ..ops.arrays.keys import ARRAY, REST, Key
from ..ops.arrays.shape import Reshape
from ..ops.base.operands import Detach

# A tensor, weakly; the first op on the way from it to the view; and that op's index arrays.
Source: TypeAlias = tuple[Callable[[], Any], Op | None, Sequence[Array]]
_OPERATORS = {
    "add": "+=", "subtract": "-=", "multiply": "*=", "divide": "/=", "floor_divide": "//=", "remainder": "%=",
    "power": "**=", "matmul": "@=", "bitwise_and": "&=", "bitwise_or": "|=", "bitwise_xor": "^=",
    "left_shift": "<<=", "right_shift": ">>=",
}  # fmt: skip
_EXCUSED: ContextVar[Any] = context_variable("excused", None)  # a source whose use does not raise for now


class LostWrite(NamedTuple):
    sources: tuple[Source, ...]  # those of the view, nearest first
    function: str  # the name of the one that computed the new value
    place: Place
    thread: int
    time: int  # by the tape's clock

    def forget(self) -> None:
        for reference, _, _ in self.sources:
            self.take_off(reference())

    def take_off(self, source: Any) -> None:
        if lost := getattr(source, "_lost", None):
            lost.pop(id(self.sources), None)
            source._lost = lost or None

    def is_under_way(self) -> bool:
        """Whether another thread has made this write, and may be about to assign the view back."""
        return self.thread != get_ident() and is_running(self.thread, self.place.code)

    def way_from(self, source: Any) -> Source:
        return next(each for each in self.sources if each[0]() is source)


class SharedArray:
    """The source of `asarray(array, copy=False)`. Like a weak reference, it gives the array while others hold it."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def __call__(self) -> Array:
        is_private = is_only_reference(self, "_array") and self._array.base is None
        return None if is_private else self._array

    @property
    def __array_interface__(self) -> Any:
        return self._array.__array_interface__

    def view(self) -> Array:
        """A view of the array. On the host its base is this object, so it adds no reference to the array."""
        return self._array.view() if on_device(self._array) else np.asarray(self).view(self._array.dtype)


class ReadOnly:
    """The source of a tensor that is computed on each use, and so refuses writes."""

    def __init__(self, message: str) -> None:
        self.message = message

    def __call__(self) -> "ReadOnly":
        return self


def as_view(result: Any, op: Op | None, inputs: Sequence[Array]) -> Any:
    """Note that in NumPy or PyTorch, the result would be a view of the first input and of that one's sources."""
    x, indices = inputs[0], inputs[1:]
    if (sources := getattr(x, "_sources", None)) is None:  # an array, indexed by a tensor
        return result
    if indices:
        indices = [each._data if isinstance(each, Operand) else each.copy() for each in indices]  # type: ignore[attr-defined]
    if not sources:
        result._sources = ((weakref.ref(x), op, indices),)
    elif not _is_copy(op, x, result):
        result._sources = ((weakref.ref(x), op, indices), *[each for each in sources if each[0]() is not None])
    return result


def _is_copy(op: Op | None, x: Any, result: Any) -> bool:
    """Whether this reshape of a view had to copy, as NumPy's would. Only a contiguous root is laid out as there."""
    if isinstance(result._data, Lazy):
        return result._data.is_copy
    if type(op) is not Reshape or type(x._data) is not np.ndarray or x._data.flags.c_contiguous:
        return False
    roots = [getattr(root, "_data", root) for root in _alive(x._sources)]
    is_laid_out = bool(roots) and is_array(roots[-1]) and roots[-1].flags.c_contiguous
    return is_laid_out and not np.may_share_memory(x._data, result._data)


def is_element(view: Any) -> bool:
    """Whether a view was indexed by integers alone, for which NumPy gives a scalar and no view."""
    op = view._sources[0][1]
    return not view.ndim and isinstance(op, Index) and REST not in op.key


def lost_writes(source: Any) -> list[LostWrite]:
    return list((source._lost or {}).values())


def _alive(sources: tuple[Source, ...]) -> list[Any]:
    return [source for reference, _, _ in sources if (source := reference()) is not None]


def would_lose(view: Any) -> bool:
    """Whether a write to this view would leave a `LostWrite` that is not there yet."""
    return any(id(view._sources) not in (getattr(source, "_lost", None) or ()) for source in _alive(view._sources))


def lose(sources: tuple[Source, ...], function: str, place: Place | None = None) -> None:
    """Note a write to a view of these sources. An array cannot tell of its next use, so for one it raises now."""
    if not (alive := _alive(sources)):
        return
    write = LostWrite(sources, function, place or user_place(), get_ident(), next(clock))
    _check_root(alive[-1])
    for source in alive:
        lost = source._lost = source._lost or {}
        lost.setdefault(id(sources), write)


def _check_root(root: Any) -> None:
    if type(root) is ReadOnly:
        raise TypeError(root.message)
    if is_array(root):
        raise TypeError(
            "this tensor shares the memory of an array, by copy=False, and a write to it would not reach that array; "
            "write to the array, as in array[...] = value, or take a .copy() first"
        )


def check_assignable(view: Any) -> None:
    """Raise for item assignment to a view. Unlike `+=`, that is never a step of a longer write."""
    if not (alive := _alive(view._sources)):
        return
    _check_root(alive[-1])
    for write in lost_writes(view):  # `x[0][1:] += 1` raises here, and not again
        write.forget()
    raise TypeError(
        "this tensor was sliced, reshaped or detached from another, which the write would not reach; "
        "write to that one directly, as in x[0, 1] = v, or take a .copy() first"
    )


def report(source: Any, *, keep: bool = False) -> None:
    """Raise for the writes that have not reached `source`. After that it is usable again, unless they are kept."""
    if _EXCUSED.get() is source:
        return
    writes = [write for write in lost_writes(source) if not write.is_under_way()]
    writes = [write for write in writes if (source._lost or {}).get(id(write.sources)) is write]  # or just finished
    if not writes:
        return
    if not keep:
        for write in writes:
            write.forget()
    op, operator = writes[0].way_from(source)[1], _OPERATORS.get(writes[0].function, "=")
    if isinstance(op, Index):
        view, instead = f"x[{_text(op.key)}]", f"x[{_text(op.key)}] {operator} value"
    else:
        view = "x.detach()" if isinstance(op, Detach) else "a reshaped or transposed x"
        instead = "x[...] = value" if operator == "=" else f"x {operator} value"
    if source._edge and source.is_leaf:
        instead = f"with mg.no_grad(): {instead}"
    error = TypeError(
        f"the write at {writes[0].place} changed {view} but not x, the tensor of shape {source.shape} that is used "
        f"here; in NumPy or PyTorch it would have. To change x, write `{instead}`; else take a .copy() before the write"
    )
    vars(error)["time_of_write"] = writes[0].time
    raise error


def reports_earlier_write(error: Exception, time: int) -> bool:
    """Whether `report` has raised this error for a write from before `time`, so that a retry would pass."""
    return bool(getattr(error, "time_of_write", time) < time)


def _text(key: Key) -> str:
    def entry_text(entry: Any) -> str:
        if type(entry) is tuple:
            return ":".join(["" if bound is None else str(bound) for bound in entry[: 2 if entry[2] is None else 3]])
        return "i" if entry == ARRAY else str(entry)

    return ", ".join(map(entry_text, key))


def settle(source: Any, key: Key | None, arrays: Sequence[Array], value: Any) -> None:
    """Clear the lost write that an assignment to `source[key]`, or without a key to all, covers; else raise."""
    if key is None and value is not source:
        source._lost = None
        return
    own = (source._lost or {}).get(id(getattr(value, "_sources", None)))  # spares a search among many
    for write in [own] if own else lost_writes(source):
        if is_at(write.way_from(source), key, arrays, source.shape):
            write.take_off(source)
            return
    report(source)


def is_at(source: Source, key: Key | None, arrays: Sequence[Array], shape: Shape) -> bool:
    """Whether the view was taken at this index of its source, which has this shape."""
    _, op, indices = source
    if key is None or not isinstance(op, Index) or _normalized(op.key, shape) != _normalized(key, shape):
        return False
    pairs = zip(indices, [getattr(x, "_data", x) for x in arrays])
    # An index that is mapped, symbolic or on a GPU cannot be looked at, and passes for the same.
    return all(np.array_equal(a, b) for a, b in pairs if type(a) is np.ndarray is type(b))


def _normalized(key: Key, shape: Shape) -> list[Any]:
    """The canonical form of an index, as far as the sizes are known."""

    def plain(entry: Any, size: Any) -> Any:
        if type(entry) is str or list(sizes_in((entry, size))):
            return written(entry)
        if type(entry) is tuple:
            return range(*slice(*entry).indices(size))
        return entry + size if entry < 0 else entry

    return list(map(plain, [entry for entry in keys.expand_ellipsis(key, len(shape)) if entry is not None], shape))


def excused(source: Any) -> AbstractContextManager[None]:
    """A block in which using `source` does not raise for its lost writes."""
    return holding(_EXCUSED, source)


def rows(x: Any, count: int) -> Iterator[Any]:
    """Iterate over the rows of `x`. A lost write to an earlier row does not affect the next, so it raises later."""
    checked = None
    for number in range(count):
        if not (lost := x._lost):
            yield x[number]
            continue
        for write in takewhile(partial(is_not, checked), reversed(lost.values())):
            op = write.way_from(x)[1]
            if not (isinstance(op, Index) and op.key and type(op.key[0]) is int and 0 <= op.key[0] < number):
                report(x)
                break
        checked = next(reversed(lost.values()), None)
        with excused(x):
            row = x[number]
        yield row
