"""The names that a PyTorch file may mention, and the function or constant of ours that stands for each."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..core import quantized
from ..core.errors import FileFormatError
from ..core.op import Array, Shape
from ..tensors.tensor import Tensor, wrap
from .arrays import FLOAT8, MAX_AXES, STORED_TYPES, are_sizes, stored_type
from .unpickling import Deferred, WithState, as_keys

_STORAGES = {
    "Float": "float32", "Double": "float64", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool", "Byte": "uint8",
    "Char": "int8", "Short": "int16", "Int": "int32", "Long": "int64", "ComplexFloat": "complex64",
    "ComplexDouble": "complex128", "QUInt8": "uint8", "QInt8": "int8", "QInt32": "int32",
}  # fmt: skip


@dataclass(eq=False)
class TorchType(Deferred):
    """A `torch.dtype`, or the class of a storage."""

    name: str

    def value(self) -> np.dtype[Any]:
        return stored_type(self.name)


@dataclass(eq=False)
class Storage:
    """The bytes that tensors are views of. They are read after the pickle."""

    data: Array
    itemsize: int
    is_swapped: bool = False
    _decoded: dict[tuple[str, bool, bool], Array] = field(default_factory=dict)

    def elements(self, name: str, conj: bool, neg: bool) -> Array:
        """All elements, as a tensor holds them. Any conversion is made once, for all views."""
        if (key := (name, conj, neg)) not in self._decoded:
            array = self.data.view(stored_type(name))
            if self.is_swapped:
                array = array.byteswap()
            if name == "bool" or name in FLOAT8.values():
                array = self.data != 0 if name == "bool" else array.astype(np.float32)
            array = array.conj() if conj else array
            self._decoded[key] = -array if neg else array
        return self._decoded[key]


@dataclass(eq=False)
class View(Deferred):
    """A tensor: a strided view of a storage, in units of elements."""

    storage: Storage
    dtype: TorchType
    offset: int
    shape: Shape
    strides: Shape
    conj: bool = False  # PyTorch conjugates and negates lazily
    neg: bool = False
    coded: quantized.CodedType | None = None

    def value(self) -> Tensor:
        flat = self.storage.elements(self.dtype.name, self.conj, self.neg)
        flat = flat.view(self.coded.tagged) if self.coded and self.coded.dtype == flat.dtype else flat
        if 0 in self.shape:
            return wrap(np.empty(self.shape, flat.dtype))
        last = self.offset + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))
        if last >= flat.size:
            raise ValueError(f"a tensor of shape {self.shape} reaches element {last:,} of a storage of {flat.size:,}")
        strides = [stride * flat.itemsize for stride in self.strides]
        return wrap(np.ndarray(self.shape, flat.dtype, flat.view(np.uint8), self.offset * flat.itemsize, strides))


def expect(kind: type[Any], value: Any) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"it has a {type(value).__name__} where a {kind.__name__} belongs")
    return value


def tensor(
    storage: Any,
    offset: Any,
    shape: Any,
    strides: Any,
    requires_grad: Any = False,
    hooks: Any = None,
    flags: Any = None,
) -> View:
    if not (len(shape) == len(strides) <= MAX_AXES and are_sizes([offset, *shape, *strides])):
        raise ValueError("a tensor has an impossible offset, shape or strides")
    if (flags := expect(dict, flags or {})).keys() - {"conj", "neg"}:
        raise ValueError("a tensor has unknown flags")
    offset, conj, neg = expect(View, storage).offset + offset, bool(flags.get("conj")), bool(flags.get("neg"))
    return View(storage.storage, storage.dtype, offset, tuple(shape), tuple(strides), conj, neg)


def _tensor_of_type(*arguments: Any) -> View:
    return replace(tensor(*arguments[:6], *arguments[7:]), dtype=expect(TorchType, arguments[6]))


def _quantized_tensor(storage: Any, offset: Any, shape: Any, strides: Any, quantizer: Any, *others: Any) -> View:
    view, (_, scale, zero_point) = tensor(storage, offset, shape, strides), quantizer
    scale, zero_point = expect(float, scale), expect(int, zero_point)
    if view.dtype.name == "uint8":
        return replace(view, coded=quantized.quint8(scale, zero_point))
    if zero_point:
        raise FileFormatError("it has a signed quantized tensor with a zero point; save its .dequantize() instead")
    return replace(view, coded={"int8": quantized.qint8, "int32": quantized.qint32}[view.dtype.name](scale))


def _parameter(data: Any, *others: Any) -> Any:
    return expect(View, data)


def _with_attributes(function: Any, kind: Any, arguments: Any, attributes: Any) -> Any:
    if function not in (tensor, _tensor_of_type, _quantized_tensor):
        raise ValueError("it has a subclass of tensors that is made of no tensor")
    return function(*arguments)


def _dict(items: Any = ()) -> dict[Any, Any]:
    return dict(items) if type(items) is dict else dict(zip(as_keys(key for key, _ in items), (x for _, x in items)))


def _device(kind: Any, index: Any = None) -> str:
    return expect(str, kind)[:64] + ("" if index is None else f":{expect(int, index)}")  # type: ignore[no-any-return]


def _bytes(data: Any = b"", encoding: Any = None) -> bytes:
    """Protocol 2 has no opcode for bytes, and spells them as text. Without an encoding, that is Python 2's `str`."""
    if type(data) is str:
        return data.encode("utf-8" if encoding is None else "latin-1")
    return bytes(memoryview(data))


@dataclass(eq=False)
class _NumPyType(WithState):
    code: str
    align: bool = False
    copy: bool = False

    def value(self) -> np.dtype[Any]:
        name = expect(str, self.state[1]) + expect(str, self.code)
        if not re.fullmatch(r"[<>|=][biufcSU]\d{1,6}", name):
            raise FileFormatError(f"it has a NumPy array of {name!r:.40}; only numbers and strings are read")
        return np.dtype(str(name))


def _array(data: Any, dtype: Any, shape: Any, order: Any = "C", axes: Any = None) -> Array:
    dtype = expect(_NumPyType, dtype).value()
    array = np.frombuffer(_bytes(data), dtype)
    if not are_sizes([*shape, *(axes or ())]):
        raise ValueError("an array has an impossible shape")
    array = array.reshape(shape).transpose(axes) if axes else array.reshape(shape, order="F" if order == "F" else "C")
    return array.astype(array.dtype.newbyteorder("="))


class _NumPyArray(WithState):
    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    def value(self) -> Array:
        if self.state is None:  # protocol 5 passes everything at once
            return _array(*self._arguments)
        _, shape, dtype, is_fortran, data = self.state
        return _array(data, dtype, shape, "F" if is_fortran else "C")


NAMES: dict[str, Any] = {
    "torch._utils._rebuild_tensor": tensor,
    "torch._utils._rebuild_tensor_v2": tensor,
    "torch._utils._rebuild_tensor_v3": _tensor_of_type,
    "torch._utils._rebuild_qtensor": _quantized_tensor,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._tensor._rebuild_from_type_v2": _with_attributes,
    "torch.nn.parameter.Parameter": _parameter,
    "torch.Tensor": _parameter,
    "torch.Size": lambda sizes: tuple(sizes),
    "torch.device": _device,
    "torch.per_tensor_affine": "per_tensor_affine",
    "torch.storage.UntypedStorage": TorchType("uint8"),
    **{f"torch.{kind}Storage": TorchType(name) for kind, name in _STORAGES.items()},
    **{f"torch.{name}": TorchType(name) for name in (*STORED_TYPES, *FLOAT8.values())},
    "collections.OrderedDict": _dict,
    "collections.Counter": _dict,
    "builtins.set": lambda items=(): set(as_keys(items)),
    "builtins.frozenset": lambda items=(): frozenset(as_keys(items)),
    "builtins.complex": lambda real, imaginary: complex(expect(float, real), expect(float, imaginary)),
    "builtins.bytes": _bytes,
    "builtins.bytearray": lambda *arguments: bytearray(_bytes(*arguments)),
    "_codecs.encode": _bytes,
    "numpy.dtype": _NumPyType,
    "numpy.ndarray": _NumPyArray,
}
for _core in "numpy.core", "numpy._core":  # before NumPy 2, and since
    NAMES[f"{_core}.multiarray._reconstruct"] = NAMES[f"{_core}.numeric._frombuffer"] = _NumPyArray
    NAMES[f"{_core}.multiarray.scalar"] = lambda dtype, data: _array(data, dtype, ())[()]
