"""Native code and Python's objects: reading arrays as a C extension would, and being called as one is.

Asking NumPy for an address takes microseconds, and so does a call through ctypes.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from ...core import cpython
from ...core.dtypes import int64
from . import machine
from .ir import Function, Module, Pointer, Reg

if not cpython.CAN_READ_ARRAYS:
    raise ImportError("this Python does not lay out its objects as CPython does")

_METH_O = 8  # a function of one argument


def data_of(arrays: Pointer, slot: Reg | int) -> Pointer:
    """The first byte of one of a tuple of arrays."""
    return ((arrays + (slot * 8 + cpython.ITEMS)).follow(arrays.dtype) + cpython.ARRAY_DATA).follow(arrays.dtype)


@cache
def _adapter() -> tuple[machine.Library, str]:
    """A native function of `self` and an argument, which composes the two functions whose addresses `self` holds."""
    code = Function(Module(), Pointer, Pointer)
    functions = data_of(code.parameters[0], 0).to(int64)
    code.ret(code.call((functions + 1).follow(int64), code.call(functions.follow(int64), code.parameters[1])))
    name = code.finish("adapter")
    return machine.compiled(str(code.module), machine.host()), name


def as_builtin(library: machine.Library, name: str) -> Callable[[Any], int]:
    """A native function from an object to an integer, as a built-in function of Python. It keeps the GIL."""
    adapters, adapter = _adapter()
    functions = np.array([library.address(name), cpython.c_address("PyLong_FromLongLong")], np.uintp)
    label = np.frombuffer(name.encode() + b"\0", np.uint8)
    # A `PyMethodDef`, which is read as the function dies. The collector may empty an array of ctypes before that.
    definition = np.array([label.ctypes.data, adapters.address(adapter), _METH_O, 0], np.uintp)
    new = cpython.c_function("PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    self = functions, definition, label, library, adapters  # all but the first only to keep them alive
    function: Callable[[Any], int] = new(definition.ctypes.data, self, None)
    return function
