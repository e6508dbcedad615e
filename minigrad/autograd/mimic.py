"""`Mimic`: a tensor that behaves as a NumPy array, for running the methods of a user's op on tensors.

Tensors promote types in their own way, and have no views. A mimic gives what NumPy would, or raises `Unmatched`.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ..core import pytree
from ..core.op import Array, Op, Operand
from ..ops.arrays import index, keys
from ..ops.base import numpy_typing
from ..ops.base.operands import LateArray, LateFloat, copy
from .trace import TRACE

Function = TypeVar("Function", bound=Callable[..., Any])

_METHODS = """
    all any argmax argmin argsort astype clip copy cumprod cumsum diagonal dot max mean min nonzero prod
    ravel repeat round searchsorted squeeze std sum swapaxes take trace var
""".split()  # noqa: SIM905
_PROPERTIES: dict[str, Any] = {"T": np.transpose, "mT": np.matrix_transpose, "real": np.real, "imag": np.imag}
_ADVANCED = (np.ndarray, list, tuple, range, bool, np.bool_, Operand)  # indices that give a copy
_REDUCTIONS: dict[Any, Any] = {np.add: np.sum, np.multiply: np.prod, np.maximum: np.max, np.minimum: np.min}


class Unmatched(BaseException):
    """Something that tensors cannot do as NumPy does. No `except Exception` of the user's gets it."""


def _matching(method: Function) -> Function:
    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except Exception as error:
            raise Unmatched(str(error)) from error

    return wrapper  # type: ignore[return-value]


def _converting(convert: Callable[..., Any]) -> Any:
    """A method that needs the elements. Whether it may have them is for the tensor and the trace to say."""
    return _matching(lambda self, *args: convert(self._read(), *args))


class _Memory:
    """What all the mimics have in common that in NumPy may be views of one another."""

    def __init__(self, *, is_writable: bool = True) -> None:
        self.writes, self.is_writable = 0, is_writable
        self.trace = TRACE.get()  # a function that is traced within it may run less often than in NumPy


class Mimic(LateArray, NDArrayOperatorsMixin):
    """An array or a scalar of NumPy's, whose elements are those of a tensor.

    A slice reads and writes through to its source. Any other view, which may as well be a copy, is good until a write
    to the same memory goes past it.
    """

    __slots__ = ("_tensor", "_memory", "_writes", "_slice_of", "_is_scalar")

    def __init__(self, tensor: Array, memory: _Memory | None = None, *, is_scalar: bool = False) -> None:
        self._tensor, self._memory, self._is_scalar = tensor, memory or _Memory(), is_scalar
        self._writes = self._memory.writes
        self._slice_of: tuple[Mimic, Any] | None = None

    @classmethod
    def of_argument(cls, tensor: Array) -> "Mimic":
        return cls(tensor, _Memory(is_writable=False))

    def _read(self) -> Array:
        if self._writes != self._memory.writes:
            if self._slice_of is None:
                raise Unmatched("it writes to one of two arrays that may share memory, and reads the other")
            source, key = self._slice_of
            self._tensor, self._writes = source._read()[as_tensors(key)], self._memory.writes
        return self._tensor

    def _write(self, tensor: Array) -> None:
        if self._is_scalar or not self._memory.is_writable or self._memory.trace is not TRACE.get():
            raise Unmatched("it writes into what may be one of its arguments, or read-only")
        if self._slice_of:
            self._slice_of[0][self._slice_of[1]] = tensor
        else:
            self._memory.writes += 1
        self._tensor, self._writes = tensor, self._memory.writes

    @property
    def operand(self) -> Array:
        return copy(self._read())

    @_matching
    def _apply(self, op: Op, inputs: tuple[Array, ...]) -> Any:
        return pytree.map_leaves(Mimic, op(*as_tensors(inputs)))

    # Attributes and methods

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for `isinstance`
        kind: type = self.dtype.type if self._is_scalar else np.ndarray
        return kind

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "dtype", "ndim", "size", "device", "__array_namespace__"):
            return getattr(self._tensor, name)
        if name in _PROPERTIES:
            return _PROPERTIES[name](self)
        if name in _METHODS:
            return functools.partial(getattr(np, name), self)
        if name in ("item", "tolist"):
            return _matching(getattr(self._read(), name))
        if hasattr(np.ndarray, name) and not name.startswith("__"):
            raise Unmatched(f"it uses .{name} of an array")
        raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in Mimic.__slots__:
            raise Unmatched(f"it sets .{name} of an array")
        object.__setattr__(self, name, value)

    def reshape(self, *sizes: Any, **options: Any) -> Any:
        return np.reshape(self, sizes[0] if len(sizes) == 1 else sizes, **options)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self, *order: Any) -> Any:
        return np.ravel(np.copy(self), *order)

    def conj(self) -> Any:
        return np.conj(self) if self.dtype.kind == "c" else self  # unlike the function, it copies no real array

    conjugate = conj

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, *args: Any, **options: Any) -> None:
        self[...] = np.sort(self, *args, **options)

    @_matching
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        self._memory.is_writable = False  # the array would not follow
        return np.array(self._read(), dtype, copy=copy)

    __bool__, __int__, __float__, __complex__ = map(_converting, (bool, int, float, complex))
    __len__, __repr__, __format__ = map(_converting, (len, repr, format))
    __index__ = _converting(lambda tensor: tensor.__index__())

    def __contains__(self, value: Any) -> bool:
        return bool(np.any(self == value))

    # Indices

    def __iter__(self) -> Iterator["Mimic"]:
        return map(self.__getitem__, range(len(self)))

    @_matching
    def __getitem__(self, key: Any) -> "Mimic":
        entries, part = key if type(key) is tuple else (key,), self._read()[as_tensors(key)]
        if not part.ndim and not any(entry is ... for entry in entries):
            return Mimic(part, is_scalar=True)
        if self._is_scalar or any(isinstance(entry, _ADVANCED) for entry in entries):
            return Mimic(part)
        view = Mimic(part, self._memory)
        view._slice_of = self, key
        return view

    @_matching
    def __setitem__(self, key: Any, value: Any) -> None:
        source, taken_at = (type(value) is Mimic and value._slice_of) or (None, None)
        if not (source is self and taken_at is key):  # the last step of `x[key] += 1`
            self._write(self._read()._assigned(as_tensors(key), as_tensors(value)))

    def _add_at(self, key: Any, values: Any) -> None:
        x, values = self._read(), as_tensors(np.add(np.zeros_like(self, shape=()), values))
        if values.dtype != x.dtype:
            raise Unmatched("it uses np.add.at with two types")
        parsed, arrays, shape = keys.parse(keys.as_entries(as_tensors(key)), x.shape)
        values = np.broadcast_to(values, keys.selected_shape(parsed, shape, arrays))
        self._write(index.AddAt(False, (parsed,))(x.reshape(shape), values, *arrays).reshape(x.shape))

    # NumPy's functions

    def _in_place(self, operation: Callable[..., Any], other: Any) -> Any:
        return NotImplemented if self._is_scalar else operation(self, other)

    @_matching
    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, out: Any = (None,), **options: Any) -> Any:
        if any(isinstance(x, Operand) for x in inputs):
            return NotImplemented
        if method == "at" and ufunc is np.add and inputs[0] is self:
            return self._add_at(*inputs[1:])
        if method == "reduce" and ufunc in _REDUCTIONS:
            return _REDUCTIONS[ufunc](*inputs, **{"axis": 0, "out": out[0]} | options)
        if method != "__call__" or ufunc.nout != 1:
            raise Unmatched(f"it uses np.{ufunc.__name__}.{method}")
        (target,), where = out, options.pop("where", True)
        result = numpy_typing.call_ufunc(ufunc, as_tensors(inputs), getattr(target, "dtype", None), **options)
        result = Mimic(result, is_scalar=not result.shape) if isinstance(result, Operand) else result
        if where is not True:
            result = np.where(where, result.astype(target.dtype), target)
        return _delivered(result, target)

    @_matching
    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if any(issubclass(kind, Operand) for kind in types):
            return NotImplemented
        options = {name: value for name, value in kwargs.items() if name != "out"}
        given = [x for x in pytree.flatten((args, options))[0] if isinstance(x, np.ndarray | np.generic)]
        result, forms = numpy_typing.call_function(function, *as_tensors((args, options)))
        leaves, structure = pytree.flatten(result)
        if (target := kwargs.get("out")) is not None and target.dtype != result.dtype:
            raise Unmatched(f"it gives np.{function.__name__} an out of another type")
        return _delivered(pytree.unflatten(structure, [_result(*each, given) for each in zip(leaves, forms)]), target)


for _name in [name for name in vars(NDArrayOperatorsMixin) if name.startswith("__i") and name != "__invert__"]:
    # A scalar is immutable, so for one `+=` falls back on `+`.
    setattr(Mimic, _name, functools.partialmethod(Mimic._in_place, getattr(NDArrayOperatorsMixin, _name)))


def _result(tensor: Any, form: numpy_typing.Form, operands: list[Any]) -> Any:
    if not isinstance(tensor, Operand):
        return tensor
    if form in ("array", "scalar"):
        return Mimic(tensor, is_scalar=form == "scalar")
    if len(operands) != 1 or type(source := operands[0]) is not Mimic:
        for x in operands:
            if type(x) is Mimic:
                x._memory.is_writable = False
        return Mimic.of_argument(tensor)
    if source._is_scalar:
        return Mimic(tensor, is_scalar=not tensor.shape)
    if form == "read-only view":
        source._memory.is_writable = False
    return Mimic(tensor, source._memory)


def _delivered(result: Any, target: Any) -> Any:
    """The result of a function, which goes into the `target` if `out=` gave one."""
    if target is None:
        return result
    if type(target) is not Mimic:
        raise Unmatched("it writes into an array that was not made by np.zeros_like or the like")
    target[...] = result
    return target


def as_tensors(tree: Any) -> Any:
    """A pytree with the tensors of its mimics, and with copies of its arrays, which their owner may yet change."""

    def convert(x: Any) -> Any:
        if isinstance(x, LateFloat):
            return float(x)  # type: ignore[arg-type]
        return x._read() if type(x) is Mimic else x.copy() if type(x) is np.ndarray else x

    return pytree.map_leaves(convert, tree, opens=pytree.never)
