"""How a kernel finds its buffers.

Native code gets one argument, a tuple of NumPy arrays, and reads their addresses out of the objects as a
C extension would. Asking NumPy for them from Python takes microseconds an array.
"""

import ctypes
from typing import NamedTuple

import numpy as np

from ...dtypes import DType, int64
from ...graph.form import Value
from ..layout import Layout
from .ir import Pointer

ARENA, POOL, FIRST_FREE_SLOT = 0, 1, 2  # places in the tuple
_ITEMS, _DATA = tuple.__basicsize__, object.__basicsize__  # of `PyTupleObject.ob_item`, `PyArrayObject.data`


def check_object_layout() -> None:
    probe = (np.empty(1),)
    item = ctypes.c_void_p.from_address(id(probe) + _ITEMS).value
    if item != id(probe[0]) or ctypes.c_void_p.from_address(item + _DATA).value != probe[0].ctypes.data:
        raise ImportError("this Python does not lay out its objects as CPython does")


class Place(NamedTuple):
    slot: int
    offset: int = 0  # in bytes


def data(arrays: Pointer, slot: int, dtype: DType) -> Pointer:
    """The first element of one of the arrays."""
    array = (arrays + (_ITEMS + 8 * slot)).follow(arrays.dtype)
    return (array + _DATA).follow(dtype)


def fault_flag(arrays: Pointer) -> Pointer:
    """The arena's first word, which a kernel sets when it meets a value that the op refuses."""
    return data(arrays, ARENA, int64)


class Frame:
    def __init__(self, arrays: Pointer, layout: Layout, places: dict[Value, Place]) -> None:
        self.arrays, self.layout, self._places = arrays, layout, places

    def first(self, value: Value) -> Pointer:
        """The address of the value's first element."""
        view = self.layout[value]
        slot, offset = self._places[view.base]
        return (data(self.arrays, slot, self.arrays.dtype) + offset).to(value.dtype) + view.offset
