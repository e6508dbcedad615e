"""DLPack through NumPy, which lacks its bfloat16: that travels as uint16, and the capsule is relabelled."""

import ctypes
from typing import Any

import numpy as np

from ...core.cpython import c_function
from ...core.dtypes import bfloat16
from ...core.op import Array

_UNSIGNED, _BFLOAT = 1, 4  # of `DLDataTypeCode`


def _type_code(capsule: object) -> ctypes.c_uint8:
    """The field `dtype.code` of the `DLTensor` in a capsule, where it lies."""
    pointer = ctypes.sizeof(ctypes.c_void_p)
    name = c_function("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)(capsule)
    address = c_function("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(capsule, name)
    header = 16 + 2 * pointer if name == b"dltensor_versioned" else 0  # version, context, deleter and flags
    return ctypes.c_uint8.from_address(address + header + pointer + 12)  # past data, device and ndim


def exported(array: Array, **options: Any) -> object:
    """`array.__dlpack__(**options)`, of bfloat16 too."""
    if array.dtype.name != "bfloat16":
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    _type_code(capsule).value = _BFLOAT
    return capsule


class _Relabelled:
    """A producer whose bfloat16 comes as uint16."""

    def __init__(self, producer: Any) -> None:
        self.producer, self.is_bfloat16 = producer, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.producer.__dlpack__(**options)
        code = _type_code(capsule)
        if code.value == _BFLOAT:
            self.is_bfloat16, code.value = True, _UNSIGNED
        return capsule


def is_needed(data: Any) -> bool:
    """Whether `data` speaks DLPack, and `np.asarray` cannot read it."""
    return hasattr(data, "__dlpack__") and (
        not hasattr(data, "__array__") or "bfloat16" in str(getattr(data, "dtype", ""))
    )


def imported(producer: Any) -> Array:
    """`np.from_dlpack(producer)`, of bfloat16 too."""
    relabelled: Any = _Relabelled(producer)
    array = np.from_dlpack(relabelled)
    return array.view(bfloat16()) if relabelled.is_bfloat16 else array
