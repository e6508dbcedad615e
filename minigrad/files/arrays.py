"""Arrays as bytes: little-endian, in C order, and a piece at a time so that none is ever copied whole."""

import math
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from ..core.dtypes import DType, as_dtype
from ..core.errors import FileFormatError
from ..core.op import Array, Shape
from ..core.quantized import coded_type, codes_of

# The types of the safetensors format that tensors can hold.
_TYPES = {
    "BOOL": "bool", "U8": "uint8", "U16": "uint16", "U32": "uint32", "U64": "uint64",
    "I8": "int8", "I16": "int16", "I32": "int32", "I64": "int64",
    "F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64", "C64": "complex64",
}  # fmt: skip
STORED_TYPES = {*_TYPES.values(), "complex128"}  # beside the coded ones
# No tensor holds these, so they are read as float32, which has all their values.
FLOAT8 = {
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz",
}  # fmt: skip
_TYPES |= FLOAT8
_TAGS = {name: tag for tag, name in _TYPES.items()}
# For the packed types: the bits of an element, and the step from one code to the next.
_PACKED = {"intb1": (1, 2), "intb2": (2, 2), "intb4": (4, 2), "quint4": (4, 1), "qint4": (4, 1)}
_PIECE = 1 << 16  # elements; a multiple of 8, so that packed pieces end with a byte
MAX_AXES = 64


def can_store(dtype: DType) -> bool:
    """Whether files have a form for this type."""
    return dtype.name in STORED_TYPES or coded_type(dtype) is not None


def stored_type(name: str) -> DType:
    """The type of this name, which may be a coded type or an 8-bit float."""
    if name not in FLOAT8.values():
        return as_dtype(name, coded=True)
    dtype: DType = np.dtype(getattr(import_module("ml_dtypes"), name))  # on first use, since it is slow to import
    return dtype


class Layout(NamedTuple):
    """An array's metadata: all but its elements."""

    dtype: DType
    shape: Shape
    order: tuple[int, ...]  # the axes in memory, outermost first; the bits of a product depend on it

    @classmethod
    def of(cls, array: Array) -> "Layout":
        order = list(range(array.ndim))
        if not array.flags.c_contiguous:
            moving = [axis for axis in order if array.shape[axis] > 1 and array.strides[axis]]
            for place, axis in zip(moving, sorted(moving, key=lambda axis: -abs(array.strides[axis]))):
                order[place] = axis
        return cls(array.dtype, array.shape, tuple(order))

    @classmethod
    def parse(cls, entry: dict[str, Any], note: dict[str, Any]) -> "Layout":
        """The reverse of `entry` and `note`, for what a file claims."""
        if not isinstance(tag := entry["dtype"], str) or tag not in _TYPES:
            raise ValueError(f"its type {tag!r:.40} is none that tensors can hold")
        if unknown := note.keys() - {"dtype", "shape", "order"}:
            raise ValueError(f"its {min(unknown)!r:.40} is unknown; a newer minigrad may have written it")
        shape = note.get("shape", entry["shape"])
        if not are_sizes(shape) or len(shape) > MAX_AXES:
            raise ValueError(f"{shape!r:.80} is not a shape")
        name, order = note.get("dtype", _TYPES[tag]), note.get("order", list(range(len(shape))))
        if not (isinstance(name, str) and (name in (_TYPES[tag], "complex128") or coded_type(name))):
            raise ValueError(f"its type {name!r:.40} is unknown")
        if not are_sizes(order) or sorted(order) != list(range(len(shape))):
            raise ValueError(f"{order!r:.80} is not an order of its axes")
        layout = cls(stored_type(name), tuple(shape), tuple(order))
        if layout.entry() != {"dtype": tag, "shape": entry["shape"]}:
            raise ValueError(f"it is not stored as a {name} of shape {layout.shape} would be")
        return layout

    @property
    def bits(self) -> int:
        packing = _packing(self.dtype)
        return packing[0] if packing else 8 * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return -(-math.prod(self.shape) * self.bits // 8)

    def entry(self) -> dict[str, Any]:
        """The array's entry in a safetensors header: bytes, if it is packed or of a type that the format lacks."""
        tag = _TAGS.get((self.dtype[0] if self.dtype.names else self.dtype).name)
        if tag and self.bits >= 8:
            return {"dtype": tag, "shape": list(self.shape)}
        return {"dtype": "U8", "shape": [self.nbytes]}

    def note(self) -> dict[str, Any]:
        """The metadata that `entry` leaves out."""
        note: dict[str, Any] = {}
        if self.dtype.name not in _TAGS:
            note.update(dtype=(coded_type(self.dtype) or self.dtype).name, shape=list(self.shape))
        if list(self.order) != sorted(self.order):
            note.update(order=list(self.order))
        return note


def are_sizes(value: Any) -> bool:
    """Whether this JSON value is a list of sizes or offsets."""
    return type(value) is list and all(type(size) is int and 0 <= size < 2**63 for size in value)


def pieces_of(array: Array) -> Iterator[bytes]:
    """The array's bytes in a file, in chunks."""
    packing, (elements, stored) = _packing(array.dtype), _elements(array)
    for start in range(0, array.size, _PIECE):
        piece = elements[start : start + _PIECE].astype(stored, copy=False)
        if packing:
            bits, step, lowest = packing
            ranks = ((piece - lowest) // step).astype(np.uint8)
            piece = np.packbits(np.unpackbits(ranks[:, None], 1, bits, "little"), bitorder="little")
        yield piece.tobytes()


def read_array(layout: Layout, read: Callable[[int], bytes]) -> Array:
    """The reverse of `pieces_of`."""
    try:
        array = np.empty([layout.shape[axis] for axis in layout.order], layout.dtype)
    except ValueError:
        raise FileFormatError(f"no array can have the shape {layout.shape}") from None
    if list(layout.order) != sorted(layout.order):
        array = array.transpose(np.argsort(layout.order))
    packing, (elements, stored), width = _packing(array.dtype), _elements(array), layout.bits
    for start in range(0, array.size, _PIECE):
        count = min(_PIECE, array.size - start)
        piece: Array = np.frombuffer(read(-(-count * width // 8)), np.uint8)
        if packing:
            bits, step, lowest = packing
            digits = np.unpackbits(piece, count=count * bits, bitorder="little").reshape(count, bits)
            piece = np.packbits(digits, 1, "little")[:, 0].astype(np.int8) * step + lowest
        else:
            piece = piece != 0 if stored.kind == "b" else piece.view(stored)
        elements[start : start + count] = piece
    return array.astype(np.float32) if array.dtype.name in FLOAT8.values() else array


def _packing(dtype: DType) -> tuple[int, int, int] | None:
    """The bits of an element, the step between codes and the lowest code, if the type is packed."""
    coded = coded_type(dtype)
    packed = coded and _PACKED.get(coded.name.partition("(")[0])
    return (*packed, coded.lowest) if coded and packed else None


def _elements(array: Array) -> tuple[Any, DType]:
    """The elements in C order, to slice or assign to, and their type in a file."""
    plain = array.view(f"u{array.itemsize}") if array.dtype.name in ("bfloat16", *FLOAT8.values()) else codes_of(array)
    return plain.reshape(-1) if plain.flags.c_contiguous else plain.squeeze().flat, plain.dtype.newbyteorder("<")
