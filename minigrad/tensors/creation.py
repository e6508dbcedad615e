"""Functions that make new tensors."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..core import dtypes
from ..core.devices import CPU, as_device, device_of, to_device
from ..core.dtypes import DType, DTypeLike, as_dtype
from ..core.errors import check_allocation
from ..core.op import Array, Operand, Spec
from ..core.quantized import coded_type
from ..core.sizes import Size
from ..ops.arrays.shape import broadcast_arrays, broadcast_to
from ..ops.base.axes import ShapeLike, as_integer, as_integers, as_shape
from ..ops.base.dynamic import Arange, apply_nullary, as_size
from ..ops.base.numpy_api import implements
from ..ops.base.operands import cast, is_weak, operand, result_type, weak_or_operands
from ..ops.elementwise.convert import astype
from ..ops.elementwise.family import where
from .tensor import Tensor, wrap
from .views import SharedArray


def _fresh(x: Array, requires_grad: bool, device: str | None) -> Tensor:
    """A newly made array or tensor as a tensor on `device`. The history of a tensor stays."""
    x = _placed(x, device)
    result = x if isinstance(x, Tensor) else wrap(x)
    return result.requires_grad_() if requires_grad else result


def _placed(x: Array, device: str | None) -> Array:
    return x if device is None else x.to(device) if isinstance(x, Tensor) else to_device(x, as_device(device))


def _dtype_or(dtype: DTypeLike, default: DType | None = None) -> DType:
    return as_dtype(dtype) if dtype is not None else dtypes.default_float() if default is None else default


def get_default_dtype() -> DType:
    """The type of Python's floats and of new tensors: float32, unless `set_default_dtype` has changed it."""
    return dtypes.default_float()


def tensor(data: Any, dtype: DTypeLike = None, *, requires_grad: bool = False, device: str | None = None) -> Tensor:
    """A new leaf with a copy of `data`. Python floats give float32 and integers int64; arrays keep their type."""
    return Tensor(data, dtype, requires_grad=requires_grad, device=device)


def asarray(data: Any, dtype: DTypeLike = None, *, copy: bool | None = None, device: str | None = None) -> Tensor:
    """`data` as a tensor. A tensor passes through with its history; an array is shared only if `copy=False`."""
    value = operand(data, None if dtype is None else as_dtype(dtype, coded=True))
    if device is not None and as_device(device) != device_of(value):
        if copy is False:
            raise ValueError(f"asarray: copy=False, but the data is on {device_of(value)}, not on {device}")
        return value.to(device) if isinstance(value, Tensor) else Tensor(value, device=device)
    if copy is False and value is not data:
        has_memory = not isinstance(data, (list, tuple, int, float, complex, Tensor))
        if not (has_memory and np.may_share_memory(value, operand(data))):
            raise ValueError(f"asarray: copy=False, but this {type(data).__name__} has to be converted")
    if isinstance(value, Tensor):
        return value.copy() if copy else value
    return _sharing(value) if copy is False else Tensor(value)


def _sharing(array: Array) -> Tensor:
    source = SharedArray(array)
    shared = wrap(source.view())
    shared._sources = ((source, None, ()),)
    return shared


def _made(make: Callable[..., Array], shape: ShapeLike, dtype: DTypeLike, device: str | None = None) -> Array:
    """`np.zeros` or `np.ones`; in a low-bit or quantized type, the codes that stand for those."""
    sizes = as_shape(make.__name__, shape)
    if device not in (None, CPU) or Size in map(type, sizes):
        return full(sizes, _made(make, (), dtype), device=device)
    check_allocation(make.__name__, sizes, dtypes.float64 if coded_type(dtype) else _dtype_or(dtype))
    return astype(make(sizes), dtype) if coded_type(dtype) else make(sizes, _dtype_or(dtype))


def zeros(
    shape: ShapeLike, dtype: DTypeLike = None, *, requires_grad: bool = False, device: str | None = None
) -> Tensor:
    """A tensor of zeros, float32 by default."""
    return _fresh(_made(np.zeros, shape, dtype, device), requires_grad, device)


def ones(
    shape: ShapeLike, dtype: DTypeLike = None, *, requires_grad: bool = False, device: str | None = None
) -> Tensor:
    """A tensor of ones, float32 by default."""
    return _fresh(_made(np.ones, shape, dtype, device), requires_grad, device)


def full(
    shape: ShapeLike,
    fill_value: Any,
    dtype: DTypeLike = None,
    *,
    requires_grad: bool = False,
    device: str | None = None,
) -> Tensor:
    """A tensor filled with `fill_value`. If that is a tensor, the gradient flows back to it."""
    value = operand(fill_value, None if dtype is None else as_dtype(dtype, coded=True))
    filled = broadcast_to(_placed(value, device), shape)
    return _fresh((asarray(filled) if isinstance(filled, Operand) else filled).copy(), requires_grad, device)


def _like(x: Any, shape: ShapeLike | None, dtype: DTypeLike, device: str | None) -> dict[str, Any]:
    x = operand(x)
    shape, dtype = x.shape if shape is None else shape, x.dtype if dtype is None else dtype
    return {"shape": shape, "dtype": dtype, "device": device or device_of(x)}


@implements(np.full_like)
def full_like(
    x: Any,
    fill_value: Any,
    dtype: DTypeLike = None,
    *,
    shape: ShapeLike | None = None,
    requires_grad: bool = False,
    device: str | None = None,
) -> Tensor:
    """`full` with the shape, type and device of `x`, unless others are given."""
    return full(fill_value=fill_value, requires_grad=requires_grad, **_like(x, shape, dtype, device))


@implements(np.zeros_like, np.empty_like)
def zeros_like(
    x: Any,
    dtype: DTypeLike = None,
    *,
    shape: ShapeLike | None = None,
    requires_grad: bool = False,
    device: str | None = None,
) -> Tensor:
    """Zeros with the shape, type and device of `x`, unless others are given."""
    return zeros(requires_grad=requires_grad, **_like(x, shape, dtype, device))


@implements(np.ones_like)
def ones_like(
    x: Any,
    dtype: DTypeLike = None,
    *,
    shape: ShapeLike | None = None,
    requires_grad: bool = False,
    device: str | None = None,
) -> Tensor:
    """Ones with the shape, type and device of `x`, unless others are given."""
    return ones(requires_grad=requires_grad, **_like(x, shape, dtype, device))


def _number(x: Any) -> Any:
    return size if (size := as_size(x)) is not None else x.item() if hasattr(x, "item") else x


def arange(
    start: Any,
    stop: Any = None,
    step: Any = 1,
    dtype: DTypeLike = None,
    *,
    requires_grad: bool = False,
    device: str | None = None,
) -> Tensor:
    """Evenly spaced values from `start` (or 0) up to but not including `stop`: int64 or float32."""
    bounds = [_number(x) for x in ((0, start, step) if stop is None else (start, stop, step))]
    if not all(map(is_weak, bounds)):
        raise TypeError(f"arange: start, stop and step must be numbers, not {bounds}")
    is_dynamic = Size in map(type, bounds)
    if {*map(type, bounds)} <= {int, float} and bounds[2] and (count := -((bounds[0] - bounds[1]) // bounds[2])) > 0:
        check_allocation("arange", (int(count),), _dtype_or(dtype, result_type(*bounds)))
    values = (
        apply_nullary(Arange(*as_integers("arange", "with a dynamic size, a bound", bounds)))
        if is_dynamic
        else np.arange(*bounds)
    )
    return _fresh(cast(values, _dtype_or(dtype, result_type(*bounds))), requires_grad, device)


@implements(np.linspace)
def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    dtype: DTypeLike = None,
    *,
    requires_grad: bool = False,
    device: str | None = None,
) -> Tensor:
    """`num` evenly spaced values from `start` to `stop`, float32 by default.

    Bounds that are tensors get a gradient. They, and arrays, give the result their float type.
    """
    if (num := as_integer("linspace", "num", num)) < 0:
        raise ValueError(f"linspace: num cannot be negative, but is {num}")
    check_allocation("linspace", (num,), _dtype_or(dtype))
    if is_weak(start) and is_weak(stop):
        dtype = _dtype_or(dtype, dtypes.PYTHON_DEFAULTS[complex if np.iscomplexobj([start, stop]) else float])
        return _fresh(np.linspace(start, stop, num, endpoint, dtype=dtype), requires_grad, device)
    common = dtypes.inexact(result_type(*weak_or_operands((start, stop))))
    start, stop = broadcast_arrays(*[operand(x, dtypes.common(common, dtypes.float64)) for x in (start, stop)])
    steps = max(num - bool(endpoint), 1)
    counts = np.arange(num, dtype=np.float64).reshape(num, *[1] * start.ndim)
    points = where(counts == steps, stop, start + (stop - start) / steps * counts)
    dtype = _dtype_or(dtype, common)
    return _fresh(asarray(points // 1 if dtypes.is_integer(dtype) else points, dtype), requires_grad, device)


def eye(
    N: int,
    M: int | None = None,
    k: int = 0,
    dtype: DTypeLike = None,
    *,
    requires_grad: bool = False,
    device: str | None = None,
) -> Tensor:
    """An `N` by `M` matrix with ones on the `k`-th diagonal, float32 by default."""
    M, dtype = N if M is None else M, _dtype_or(dtype)
    check_allocation("eye", (N, M), dtype)
    if Size in map(type, (N, M, k)):
        return _fresh(cast(arange(N)[:, None] + k == arange(M), dtype), requires_grad, device)
    return _fresh(np.eye(N, M, k, dtype), requires_grad, device)


@implements(np.result_type)
def _result_type(*values: Any) -> DType:
    typed = [Spec((1,), as_dtype(x)) if isinstance(x, np.dtype | type | str) else x for x in values]
    return result_type(*typed)


implements(np.shape)(lambda x: x.shape)
implements(np.iscomplexobj)(lambda x: x.dtype.kind == "c")
implements(np.isrealobj)(lambda x: x.dtype.kind != "c")
implements(np.ndim)(lambda x: x.ndim)
implements(np.size)(lambda x, axis=None: math.prod(x.shape) if axis is None else x.shape[axis])
