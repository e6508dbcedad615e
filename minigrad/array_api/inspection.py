"""The standard's data type functions and inspection API."""

from contextlib import suppress
from importlib import import_module
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from ..core import dtypes
from ..core.devices import CPU, as_device
from ..core.dtypes import DType, DTypeLike, as_dtype
from ..core.op import Spec
from ..ops.base import operands
from ..tensors.tensor import Tensor

Kind = DType | str | tuple[DType | str, ...]

_STANDARD_TYPES = (
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float32", "float64", "complex64", "complex128",
)  # fmt: skip
_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}


def _type_of(x: Tensor | DTypeLike) -> DType:
    return as_dtype(x.dtype if isinstance(x, Tensor | np.ndarray) else x)


def isdtype(dtype: DType, kind: Kind) -> bool:
    """Whether `dtype` is that type, or of that kind such as `"real floating"`, or any of a tuple of those."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if not isinstance(kind, str):
        return as_dtype(dtype) == as_dtype(kind)
    if kind not in _KINDS:
        raise ValueError(f"isdtype: a kind is one of {tuple(_KINDS)}, not {kind!r}")
    return dtypes.kind(as_dtype(dtype)) in _KINDS[kind]


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The type to which tensors, types and Python scalars are promoted."""
    typed = [
        x if isinstance(x, int | float | complex | np.generic) else Spec((1,), _type_of(x)) for x in arrays_and_dtypes
    ]
    return operands.result_type(*typed)


def can_cast(from_: Tensor | DType, to: DType, /) -> bool:
    """Whether promotion takes `from_` to the type `to`."""
    return dtypes.common(_type_of(from_), as_dtype(to)) == to


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


def finfo(type: Tensor | DType, /) -> FloatInfo:
    """The limits of a float type, or of the parts of a complex one, as Python numbers."""
    dtype = dtypes.real_type(_type_of(type))
    info = import_module("ml_dtypes" if dtype.name == "bfloat16" else "numpy").finfo(dtype)
    return FloatInfo(info.bits, float(info.eps), float(info.max), float(info.min), float(info.tiny), info.dtype)


def iinfo(type: Tensor | DType, /) -> "np.iinfo[Any]":
    """The limits of an integer type."""
    return np.iinfo(_type_of(type))


class __array_namespace_info__:
    """The standard's inspection namespace."""

    def capabilities(self) -> dict[str, Any]:
        """Which optional parts of the standard there are."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> str:
        """Where tensors are made."""
        return CPU

    def devices(self) -> list[str]:
        """Where tensors can be."""
        found = [CPU]
        with suppress(RuntimeError):  # at the first GPU that is not there
            for number in count():
                found.append(as_device(f"cuda:{number}"))
        return found

    def default_dtypes(self, *, device: str | None = None) -> dict[str, DType]:
        """The types that Python numbers and indices get."""
        floats = {"real floating": dtypes.default_float(), "complex floating": dtypes.PYTHON_DEFAULTS[complex]}
        return floats | {"integral": dtypes.int64, "indexing": dtypes.int64}

    def dtypes(self, *, device: str | None = None, kind: Kind | None = None) -> dict[str, DType]:
        """The standard's types by name, all or those of a `kind`."""
        return {name: np.dtype(name) for name in _STANDARD_TYPES if kind is None or isdtype(np.dtype(name), kind)}
