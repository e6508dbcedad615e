"""How arguments become operands: conversion of Python data, casts, and promotion to a common type."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from ...core import dtypes, pytree
from ...core.devices import DEVICE_ARRAYS, adopted, device_of, no_codes, on_device
from ...core.dtypes import PYTHON_DEFAULTS, DType, as_dtype
from ...core.op import Array, Effect, Op, Operand, Spec
from ...core.quantized import coded_type, no_arithmetic
from ...core.sizes import Size
from ...core.verification import require
from . import dlpack
from .axes import along, one_axis
from .batching import AlongAxis, Broadcasting
from .broadcasts import keeping_broadcast
from .dynamic import Number, apply_nullary
from .numpy_api import implements
from .tangents import linear

_FLOATS = {dtypes.float32, dtypes.float64}
_USUAL = {*_FLOATS, dtypes.bool_}


class LateFloat:
    """A placeholder for a Python float that is an input of compiled code. Weakly typed, as the float is."""

    __slots__ = ("operand",)
    operand: Array  # 0-d float64


class LateArray:
    """A placeholder for a NumPy array that is an input of compiled code."""

    __slots__ = ()
    operand: Array


class Cast(Broadcasting):
    """A copy in another type. The tape casts gradients back, so the rule has nothing to do."""

    dtype: DType
    _reads_inputs = False
    jvp = linear

    @property
    def _effect(self) -> Effect:
        return Effect.MAY_FAIL if coded_type(self.dtype) else Effect.NONE

    def forward(self, x: Array) -> Array:
        source, target = coded_type(x.dtype), coded_type(self.dtype)
        if source and source != target:
            raise no_arithmetic(source)
        if target:
            if on_device(x):
                raise no_codes(device_of(x))
            convert = (lambda part: part.copy()) if source else target.holding
            return keeping_broadcast(convert, np.asarray(x) if isinstance(x, np.generic) else x)
        return keeping_broadcast(lambda part: part.astype(self.dtype), x)

    def backward(self, grad: Array, out: None, x: Spec) -> Array:
        return grad

    def infer(self, x: Spec) -> Spec:
        return Spec(x.shape, as_dtype(self.dtype, coded=True))


def cast(x: Array, dtype: DType) -> Array:
    # Both ways round, since NumPy takes a low-bit or quantized type for the integer type of its codes.
    return x if x.dtype is dtype or x.dtype == dtype == x.dtype else Cast(dtype)(x)


def widen(x: Array) -> Array:
    """`x` in a float type that is fit for sums: 16-bit floats become float32, and integers the default."""
    return cast(x, dtypes.widened(dtypes.inexact(x.dtype)))


@implements(np.copy)
def copy(x: Array) -> Array:
    """An equal tensor with the same history, which can be written without regard to this one."""
    x = operand(x)
    return Cast(x.dtype)(x)


def or_zeros(grad: Array | None, result: Array) -> Array:
    """The gradient of one of an op's several results, which is `None` if that was not used."""
    return np.zeros_like(result) if grad is None else grad


class Stack(AlongAxis):
    _reads_inputs = False
    jvp = linear

    def forward(self, *parts: Array) -> Array:
        return np.stack(parts, self.axis)

    def backward(self, grad: Array, out: None, *parts: Spec) -> tuple[Array, ...]:
        return tuple([grad[along(self.axis, position)] for position in range(len(parts))])

    def infer(self, *parts: Spec) -> Spec:
        shape = parts[0].shape
        if odd := [part.shape for part in parts if part.shape != shape]:
            raise ValueError(f"stack: all parts must have one shape, but found {shape} and {odd[0]}")
        return Spec((*shape[: self.axis], len(parts), *shape[self.axis :]), parts[0].dtype)

    def _check_form(self, *inputs: Spec) -> None:
        require(0 <= self.axis <= (inputs[0].ndim if inputs else 0), "an axis that its operands have", TypeError)


@implements(np.stack)
def stack(arrays: Sequence[Array], axis: int = 0) -> Array:
    """Join arrays of one shape along a new axis."""
    parts = [np.asarray(x) if isinstance(x, np.generic) else x for x in promote(*arrays)]  # a GPU joins only arrays
    if not parts:
        raise ValueError("stack: there must be at least one array")
    return Stack(one_axis("stack", axis, parts[0].ndim + 1))(*parts)


def operand(data: Any, dtype: DType | None = None) -> Array:
    """`data` as something that ops take. An array's memory may be shared."""
    if isinstance(data, Operand) or type(data) in DEVICE_ARRAYS:
        return data if dtype is None else cast(data, dtype)
    if type(data) is np.ndarray and dtype is None and data.dtype in _USUAL:
        return data
    if isinstance(data, LateArray):
        return operand(data.operand, dtype)
    if isinstance(data, LateFloat):
        return cast(data.operand, dtype or dtypes.default_float())
    if type(data) is Size:
        return apply_nullary(Number(data, dtype or PYTHON_DEFAULTS[_BY_RANK[_rank(data)]]))
    if isinstance(data, (list, tuple)):
        held = _types_inside(data)
        if any(issubclass(kind, (Operand, LateArray, LateFloat, Size, *DEVICE_ARRAYS)) for kind in held):
            return stack(data if dtype is None else [operand(item, dtype) for item in data])
        if dtype is None and held - {list, tuple} == {int}:
            dtype = dtypes.int64  # NumPy would turn to floats for one that is too large
        return _to_array(data, dtype, typed=any(map(_brings_precision, held)))
    if hasattr(data, "__cuda_array_interface__"):
        return operand(adopted(data), dtype)
    if hasattr(data, "isna"):
        return _from_pandas(data, dtype)
    if not isinstance(data, np.ndarray) and dlpack.is_needed(data):
        data = dlpack.imported(data)
    return _to_array(data, dtype, typed=type(data) not in PYTHON_DEFAULTS)


def _from_pandas(data: Any, dtype: DType | None) -> Array:
    """Columns are promoted as tensors are, where pandas would give objects. A missing value is NaN."""
    if data.ndim == 2 and data.shape[1] and np.asarray(data.iloc[:0]).dtype == object:
        return stack([_from_pandas(column, dtype) for _, column in data.items()], 1)
    if np.asarray(data.isna()).any():
        if dtype is not None and dtypes.kind(dtype) not in "fc":
            raise ValueError(f"this {type(data).__name__} has missing values, which {dtype} cannot hold; use .fillna()")
        if data.ndim == 1 and data.dtype.kind in "biu":
            data = data.astype(dtypes.float64)
    return _to_array(data, dtype, typed=True)


def _brings_precision(kind: type) -> bool:
    return hasattr(kind, "__array__") and not issubclass(kind, (np.integer, np.bool_))


def _types_inside(items: Sequence[Any]) -> set[type]:
    found = set(map(type, items))
    if any(issubclass(kind, (list, tuple)) for kind in found):
        found.update(*[_types_inside(item) for item in items if isinstance(item, (list, tuple))])
    return found


def _to_array(data: Any, dtype: DType | None, *, typed: bool) -> Array:
    if isinstance(data, np.ndarray) and hasattr(data, "mask"):
        raise TypeError("a tensor cannot keep the mask of a masked array; use .filled(value) first")
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ValueError(f"a tensor cannot be made of ragged data: {error}") from None
    if array.dtype.kind in "OSU":
        if not (array.size and all(isinstance(item, (int, float, np.number, np.bool_)) for item in array.flat)):
            is_closed = pytree.field_names(type(data)) and pytree.fields_of(data) is None
            hint = "; a dataclass is a pytree only if all its attributes are fields" if is_closed else ""
            raise TypeError(f"tensors hold booleans and numbers, but got {type(data).__name__} {data!r:.60}{hint}")
        if dtype is not None:
            return cast(array, dtype)
        if typed:
            raise TypeError(f"this {type(data).__name__} holds its numbers as objects; give a dtype")
        raise OverflowError("an integer is too large for int64; give a float dtype")
    own = as_dtype(array.dtype, coded=True)  # refuses dates and records
    if dtype is None:
        dtype = own
        if not typed and dtype.kind in "fc":
            dtype = PYTHON_DEFAULTS[float if dtype.kind == "f" else complex]
    elif not typed and dtypes.is_integer(dtype):
        return np.asarray(data, dtype)  # refuses a Python integer that does not fit
    return cast(array, dtype)


def is_weak(x: Any) -> bool:
    """Whether `x` is a weakly typed scalar, which adapts to the type of the other operands."""
    if isinstance(x, Operand):
        return False
    return isinstance(x, (int, float, complex, np.generic, LateFloat, Size)) or getattr(x, "shape", None) == ()


def weak_or_operands(values: Iterable[Any]) -> list[Any]:
    """The weak scalars as they are, and all else as operands: what `result_type` takes."""
    return [x if is_weak(x) else operand(x) for x in values]


def result_type(*values: Any) -> DType:
    """The type to which operands and weak scalars are promoted."""
    strong = [x.dtype for x in values if not is_weak(x)] or [x.dtype for x in values if hasattr(x, "dtype")]
    result = reduce(dtypes.common, strong) if strong else dtypes.bool_
    for x in values:
        if is_weak(x) and (rank := _rank(x)) > dtypes.rank(result):
            # A float that turns complex keeps its precision, whatever the default.
            least = dtypes.complex64 if dtypes.is_float(result) else PYTHON_DEFAULTS[_BY_RANK[rank]]
            result = dtypes.common(result, least)
    return result


_BY_RANK = list(PYTHON_DEFAULTS)


def _rank(scalar: Any) -> int:
    if hasattr(scalar, "dtype"):
        return dtypes.rank(as_dtype(scalar.dtype))
    if type(scalar) is Size:
        return 0 if scalar.is_comparison else 1 if scalar.is_integer else 2
    return 0 if type(scalar) is bool else 1 if isinstance(scalar, int) else 3 if type(scalar) is complex else 2


def promote(*values: Any, rule: Callable[[DType], DType] | None = None) -> list[Array]:
    """`values` as operands of their common type, or of the type that `rule` makes of it."""
    if alike := _alike(values, rule):
        return alike
    operands = weak_or_operands(values)
    dtype = result_type(*operands)
    if rule is not None:
        dtype = rule(dtype)
    return as_types(values, operands, dtype)


def _alike(values: Sequence[Any], rule: Callable[[DType], DType] | None) -> list[Array] | None:
    """`promote` where nothing needs a cast: operands of one type, or floats of one type and Python's numbers."""
    dtype, are_operands = None, True
    for x in values:
        if not isinstance(x, Operand):
            are_operands = False
            if type(x) in (float, int) and not 1e38 < abs(x) < math.inf:
                continue
            if not (type(x) is np.ndarray and x.ndim):
                return None
        if dtype is None:
            dtype = x.dtype
        elif x.dtype is not dtype:
            return None
    if dtype is None or not (are_operands or dtype in _FLOATS) or (rule and rule(dtype) is not dtype):
        return None
    return list(values) if are_operands else [dtype.type(x) if type(x) in (float, int) else x for x in values]


def as_types(values: Sequence[Any], operands: Sequence[Any], dtype: DType) -> list[Array]:
    """The operands made of `values`, in `dtype`. Lists are read anew, since float32 may have rounded them."""
    return [
        operand(given, dtype) if isinstance(given, (list, tuple)) and x.dtype != dtype else as_type(x, dtype)
        for given, x in zip(values, operands)
    ]


def as_type(x: Any, dtype: DType) -> Array:
    """An operand or weak scalar in `dtype`. Scalars become NumPy's, which arrays on any device accept."""
    if isinstance(x, Operand) or not is_weak(x) or on_device(x):
        return cast(x, dtype)
    if isinstance(x, (LateFloat, LateArray, Size)):
        return operand(x, dtype)
    if dtypes.is_integer(dtype):
        return dtype.type(int(x))  # from a Python integer, NumPy refuses what does not fit
    return cast(np.asarray(x), dtype)[()]


class Detach(Broadcasting):
    _differentiable = False
    _is_view = True

    def forward(self, x: Array) -> Array:
        return x

    def infer(self, x: Spec) -> Spec:
        return Spec(x.shape, x.dtype)


detach: Op = Detach()
