"""All that relies on CPython's internals: reference counts, the layout of objects, the C API and stack frames.

What may differ between versions is measured here on import. If that fails, the answers are the cautious ones: no array
is written in place, and `jit` generates no native code.
"""

import ctypes
import gc
import sys
from collections.abc import Callable, Iterator
from functools import cache
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR
from types import CellType, CodeType, FrameType, SimpleNamespace
from typing import Any

import numpy as np

# Reference counts

refcount: Callable[[object], int] = getattr(sys, "getrefcount", lambda _: sys.maxsize)


def _count(holder: object, attribute: str) -> int:
    return refcount(getattr(holder, attribute))


# What `refcount(holder.attribute)` gives if only that attribute refers to the object.
ALONE = _count(SimpleNamespace(item=object()), "item") if hasattr(sys, "getrefcount") else -1


def is_only_reference(holder: object, attribute: str) -> bool:
    """Whether nothing but this attribute refers to its value. A view of an array refers to that array."""
    return refcount(getattr(holder, attribute)) == ALONE


# The layout of objects, as offsets in bytes

WORD = 8
# The fields of NumPy's `PyArrayObject`, which are part of its binary interface. All objects have the first two.
REFERENCES, TYPE, DATA, NDIM, SHAPE, _, BASE, DTYPE, FLAGS = range(0, 9 * WORD, WORD)
LENGTH = 2 * WORD  # of a list or a dict
ITEMS = getattr(tuple, "__basicsize__", 0)  # of a tuple
ARRAY_DATA = getattr(object, "__basicsize__", 0)  # as `DATA`, in builds with a larger header too


def _word_at(address: int) -> int | None:
    return ctypes.c_void_p.from_address(address).value


def _can_read_arrays() -> bool:
    sample = (np.empty(1),)
    is_first = sys.implementation.name == "cpython" and _word_at(id(sample) + ITEMS) == id(sample[0])
    return is_first and _word_at(id(sample[0]) + ARRAY_DATA) == sample[0].ctypes.data


CAN_READ_ARRAYS = _can_read_arrays()  # by `ITEMS` and `ARRAY_DATA`
CAN_READ_OBJECTS = CAN_READ_ARRAYS and sys.byteorder == "little" and ARRAY_DATA == DATA  # by the other offsets


@cache
def slot_offset(kind: Any, name: str) -> int:
    """The byte offset of an attribute in instances of `kind`, found by setting it on one."""
    if not CAN_READ_OBJECTS:
        return 0
    sample, marker = CellType() if kind is CellType else object.__new__(kind), object()
    getattr(kind, name).__set__(sample, marker)
    return next(at for at in range(0, kind.__basicsize__, WORD) if _word_at(id(sample) + at) == id(marker))


# The C API


@cache
def c_address(name: str) -> int:
    """The address of a function of the C API."""
    return ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0


@cache
def c_function(name: str, result: Any, *parameters: Any) -> Callable[..., Any]:
    """A function of the C API, with these ctypes as its signature."""
    return ctypes.PYFUNCTYPE(result, *parameters)(c_address(name))


# Places in NumPy 2's binary interface: of `PyDataType_GetArrFuncs` in its C API, and of the default sort among those
_GET_FUNCTIONS, _SORT = 365, 33


@cache
def numpy_sort() -> int:
    """The address of `sort(start, count, unused)` for float64, which needs no GIL; 0 if NumPy has none."""
    capsule = getattr(sys.modules.get("numpy._core._multiarray_umath"), "_ARRAY_API", None)
    if capsule is None or not CAN_READ_ARRAYS:
        return 0
    api = c_function("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(capsule, None)
    get_functions = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(_word_at(api + _GET_FUNCTIONS * WORD) or 0)
    return _word_at(get_functions(np.dtype(np.float64)) + _SORT * WORD) or 0


# Stack frames

frame_at = sys._getframe  # so many calls up from its caller
_PAUSES, _ATTEMPTS = CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR, 100


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """The frame and its callers, innermost first."""
    while frame:
        yield frame
        frame = frame.f_back


def running_code(thread: int) -> list[CodeType]:
    """The call stack of another thread, innermost first. Only one thread at a time may ask."""
    was_collecting = gc.isenabled()
    gc.disable()  # in Python 3.11 a collection lets that thread run on, and free the frame that is being read
    try:
        for _ in range(_ATTEMPTS):
            codes = [frame.f_code for frame in stack(sys._current_frames().get(thread))]
            if not (codes and codes[-1].co_flags & _PAUSES):  # a generator that paused meanwhile has lost its callers
                break
        return codes
    finally:
        if was_collecting:
            gc.enable()
