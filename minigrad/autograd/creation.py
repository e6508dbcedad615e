"""Functions that make new tensors."""

from typing import Any, TypedDict, Unpack

import numpy as np

from .. import dtypes
from ..devices import check_device
from ..dtypes import DType, DTypeLike, as_dtype
from ..op import Array
from ..ops.axes import ShapeLike, as_shape
from ..ops.numpy_api import implements
from ..ops.operands import cast, is_weak, operand, result_type
from ..ops.shape import broadcast_to
from .tensor import Tensor, wrap


class Placement(TypedDict, total=False):
    requires_grad: bool
    device: str | None


def _fresh(array: Array, *, requires_grad: bool = False, device: str | None = None) -> Tensor:
    check_device(device)
    return wrap(array).requires_grad_(requires_grad)


def _or(dtype: DTypeLike, default: DType = dtypes.float32) -> DType:
    return default if dtype is None else as_dtype(dtype)


def tensor(data: Any, dtype: DTypeLike = None, *, requires_grad: bool = False, device: str | None = None) -> Tensor:
    """A new leaf with a copy of `data`. Python floats give float32 and integers int64; arrays keep their type."""
    return Tensor(data, dtype, requires_grad=requires_grad, device=device)


def asarray(data: Any, dtype: DTypeLike = None, *, copy: bool | None = None, device: str | None = None) -> Tensor:
    """`data` as a tensor. A tensor passes through with its history; an array is shared only if `copy=False`."""
    check_device(device)
    value = operand(data, None if dtype is None else as_dtype(dtype))
    if copy is False and value is not data:
        has_memory = not isinstance(data, (list, tuple, int, float, complex, Tensor))
        if not (has_memory and np.may_share_memory(value, operand(data))):
            raise ValueError(f"asarray: copy=False, but this {type(data).__name__} has to be converted")
    if isinstance(value, Tensor):
        return value.copy() if copy else value
    return wrap(value.view()) if copy is False else Tensor(value)


def zeros(shape: ShapeLike, dtype: DTypeLike = None, **placement: Unpack[Placement]) -> Tensor:
    """A tensor of zeros, float32 by default."""
    return _fresh(np.zeros(as_shape("zeros", shape), _or(dtype)), **placement)


def ones(shape: ShapeLike, dtype: DTypeLike = None, **placement: Unpack[Placement]) -> Tensor:
    """A tensor of ones, float32 by default."""
    return _fresh(np.ones(as_shape("ones", shape), _or(dtype)), **placement)


def full(shape: ShapeLike, fill_value: Any, dtype: DTypeLike = None, **placement: Unpack[Placement]) -> Tensor:
    """A tensor filled with `fill_value`. If that is a tensor, the gradient flows back to it."""
    filled = broadcast_to(operand(fill_value, None if dtype is None else as_dtype(dtype)), shape)
    if not isinstance(filled, Tensor):
        return _fresh(np.array(filled, order="C"), **placement)
    check_device(placement.get("device"))
    return filled.copy().requires_grad_(filled.requires_grad or placement.get("requires_grad", False))


@implements(np.full_like)
def full_like(
    x: Any, fill_value: Any, dtype: DTypeLike = None, *, shape: ShapeLike | None = None, **placement: Unpack[Placement]
) -> Tensor:
    """`full` with the shape and type of `x`, unless others are given."""
    x = operand(x)
    return full(x.shape if shape is None else shape, fill_value, _or(dtype, x.dtype), **placement)


@implements(np.zeros_like)
def zeros_like(
    x: Any, dtype: DTypeLike = None, *, shape: ShapeLike | None = None, **placement: Unpack[Placement]
) -> Tensor:
    """Zeros with the shape and type of `x`, unless others are given."""
    x = operand(x)
    return zeros(x.shape if shape is None else shape, _or(dtype, x.dtype), **placement)


@implements(np.ones_like)
def ones_like(
    x: Any, dtype: DTypeLike = None, *, shape: ShapeLike | None = None, **placement: Unpack[Placement]
) -> Tensor:
    """Ones with the shape and type of `x`, unless others are given."""
    return full_like(x, 1, dtype, shape=shape, **placement)


def _number(x: Any) -> Any:
    return x.item() if hasattr(x, "item") else x


def arange(
    start: Any, stop: Any = None, step: Any = 1, dtype: DTypeLike = None, **placement: Unpack[Placement]
) -> Tensor:
    """Evenly spaced values from `start` (or 0) up to but not including `stop`: int64 or float32."""
    bounds = [_number(x) for x in ((0, start, step) if stop is None else (start, stop, step))]
    if not all(map(is_weak, bounds)):
        raise TypeError(f"arange: start, stop and step must be numbers, not {bounds}")
    return _fresh(cast(np.arange(*bounds), _or(dtype, result_type(*bounds))), **placement)


def linspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, dtype: DTypeLike = None, **placement: Unpack[Placement]
) -> Tensor:
    """`num` evenly spaced values from `start` to `stop`, float32 by default."""
    return _fresh(np.linspace(start, stop, num, endpoint, dtype=_or(dtype)), **placement)


def eye(N: int, M: int | None = None, k: int = 0, dtype: DTypeLike = None, **placement: Unpack[Placement]) -> Tensor:
    """An `N` by `M` matrix with ones on the `k`-th diagonal, float32 by default."""
    return _fresh(np.eye(N, M, k, _or(dtype)), **placement)


implements(np.shape)(lambda x: x.shape)
implements(np.ndim)(lambda x: x.ndim)
implements(np.size)(lambda x, axis=None: x.size if axis is None else x.shape[axis])
