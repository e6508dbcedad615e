"""Low-bit and quantized types, whose values are small integer codes.

An array of codes has a structured NumPy dtype with one field, named after the type. So the type travels with
the data through indexing, reshaping and pickling, and NumPy does no arithmetic on it by accident.
"""

import math
import operator
import re
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

# For each family: the integer type of the codes, and their lowest and highest.
_FAMILIES = {
    "intb1": ("int8", -1, 1),
    "intb2": ("int8", -3, 3),
    "intb4": ("int8", -15, 15),
    "quint8": ("uint8", 0, 255),
    "quint4": ("uint8", 0, 15),
    "qint8": ("int8", -128, 127),
    "qint4": ("int8", -8, 7),
    "qint32": ("int32", -(2**31), 2**31 - 1),
}


class QParams(NamedTuple):
    """A code stands for `(code - zero_point) * scale`."""

    scale: float
    zero_point: int


class CodedType:
    """A low-bit or quantized type. NumPy takes it for the integer type of its codes."""

    kind, names = "V", None

    def __init__(self, family: str, qparams: QParams | None = None) -> None:
        storage, self.lowest, self.highest = _FAMILIES[family]
        self.dtype, self.qparams = np.dtype(storage), qparams
        self._arguments = () if qparams is None else tuple(qparams) if self.lowest == 0 else (qparams.scale,)
        self.name = family + (f"({', '.join(map(repr, self._arguments))})" if qparams else "")
        self.tagged, self.itemsize = np.dtype([(self.name, self.dtype)]), self.dtype.itemsize

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return other.name == self.name if isinstance(other, CodedType) else getattr(other, "names", ()) == (self.name,)

    def __hash__(self) -> int:
        return hash(self.tagged)

    def __reduce__(self) -> str | tuple[Any, ...]:
        family = self.name.partition("(")[0]
        return (_MAKERS[family], self._arguments) if self.qparams else family

    def holding(self, codes: Any) -> Any:
        """An array of this type with these integer codes, after checking their range."""
        if self.qparams and codes.size and codes.dtype.kind not in "iu":
            raise TypeError(f"the codes of {self} are integers, not {codes.dtype}; to quantize, use .astype({self})")
        is_code = (codes >= self.lowest) & (codes <= self.highest) & (self.qparams is not None or codes % 2 == 1)
        if not is_code.all():
            held = "codes" if self.qparams else "odd integers"
            raise ValueError(f"{self} holds the {held} from {self.lowest} to {self.highest}, not {codes[~is_code][0]}")
        return codes.astype(self.dtype).view(self.tagged)


def _quantized(family: str, scale: float, zero_point: int = 0) -> CodedType:
    _, lowest, highest = _FAMILIES[family]
    if not 0 < (scale := float(scale)) < math.inf:
        raise ValueError(f"{family}: scale must be positive and finite, not {scale}")
    if not (hasattr(zero_point, "__index__") and lowest <= operator.index(zero_point) <= highest):
        raise ValueError(f"{family}: zero_point must be an integer from {lowest} to {highest}, not {zero_point!r}")
    return CodedType(family, QParams(scale, operator.index(zero_point)))


def quint8(scale: float, zero_point: int) -> CodedType:
    """The quantized type with codes from 0 to 255, each standing for `(code - zero_point) * scale`.

    >>> x = mg.tensor([-1.0, 0.3, 900.0]).astype(mg.quint8(0.5, 2))
    >>> x, x.astype("float32")
    (Tensor([  0,   3, 255], dtype=quint8(0.5, 2)), Tensor([ -1. ,   0.5, 126.5]))
    """
    return _quantized("quint8", scale, zero_point)


def quint4(scale: float, zero_point: int) -> CodedType:
    """The quantized type with codes from 0 to 15, each standing for `(code - zero_point) * scale`."""
    return _quantized("quint4", scale, zero_point)


def qint8(scale: float) -> CodedType:
    """The quantized type with codes from -128 to 127, each standing for `code * scale`."""
    return _quantized("qint8", scale)


def qint4(scale: float) -> CodedType:
    """The quantized type with codes from -8 to 7, each standing for `code * scale`."""
    return _quantized("qint4", scale)


def qint32(scale: float) -> CodedType:
    """The quantized type with 32-bit signed codes, each standing for `code * scale`."""
    return _quantized("qint32", scale)


intb1, intb2, intb4 = CodedType("intb1"), CodedType("intb2"), CodedType("intb4")
_MAKERS: dict[str, Any] = {maker.__name__: maker for maker in (quint8, quint4, qint8, qint4, qint32)}
for _public in (*_MAKERS.values(), CodedType):  # the path that pickles name
    _public.__module__ = "minigrad"


def coded_type(dtype: Any) -> CodedType | None:
    """The low-bit or quantized type that a name or a structured dtype denotes; else `None`."""
    if isinstance(dtype, CodedType):
        return dtype
    names = (dtype,) if isinstance(dtype, str) else getattr(dtype, "names", None)
    found = _named(names[0]) if names else None
    return found if found and (isinstance(dtype, str) or dtype == found.tagged) else None


@lru_cache
def _named(name: str) -> CodedType | None:
    if match := re.fullmatch(r"(\w+)\(([\d.e+-]+)(?:, (\d+))?\)", name):
        return _quantized(match[1], float(match[2]), int(match[3] or 0)) if match[1] in _MAKERS else None
    return {"intb1": intb1, "intb2": intb2, "intb4": intb4}.get(name)


def codes_of(array: Any) -> Any:
    """The array as plain integers if it holds codes; else as it is."""
    return array.view(array.dtype[0]) if array.dtype.names else array


def no_arithmetic(dtype: Any) -> TypeError:
    return TypeError(f"there is no arithmetic on {coded_type(dtype)}; convert with .astype('float32') first")
