"""DLPack through NumPy, which lacks its bfloat16: that travels as uint16, and the capsule is relabelled."""

import ctypes
from typing import Any

import numpy as np

from ...core.cpython import c_function
from ...core.dtypes import bfloat16
from ...core.op import Array

_UNSIGNED, _BFLOAT = 1, 4  # of `DLDataTypeCode`
_POINTER = ctypes.sizeof(ctypes.c_void_p)
_FLAGS, _IS_COPIED = 8 + 2 * _POINTER, 2  # their offset in a `DLManagedTensorVersioned`, and one of their bits


def _contents(capsule: object) -> tuple[int, bool]:
    """The address of the struct in a capsule, and whether it starts with a version, context, deleter and flags."""
    name = c_function("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)(capsule)
    address = c_function("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(capsule, name)
    return address, name == b"dltensor_versioned"


def _type_code(capsule: object) -> ctypes.c_uint8:
    """The field `dtype.code` of the `DLTensor` in a capsule, where it lies."""
    address, is_versioned = _contents(capsule)
    return ctypes.c_uint8.from_address(address + is_versioned * (_FLAGS + 8) + _POINTER + 12)  # past data, device, ndim


def exported(copy: Array, **options: Any) -> object:
    """`copy.__dlpack__(**options)`, of bfloat16 too, with the flag which says that the consumer is its sole owner."""
    is_bfloat16 = copy.dtype.name == "bfloat16"
    capsule = (copy.view(np.uint16) if is_bfloat16 else copy).__dlpack__(**options)
    if is_bfloat16:
        _type_code(capsule).value = _BFLOAT
    address, is_versioned = _contents(capsule)
    if is_versioned:
        ctypes.c_uint64.from_address(address + _FLAGS).value |= _IS_COPIED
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
