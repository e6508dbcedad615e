"""The methods `outer`, `reduce` and `accumulate`, for every ufunc of two operands that takes tensors."""

import math
from typing import Any

import numpy as np

from ..core.dtypes import DTypeLike, as_dtype
from ..core.op import Array
from ..core.sizes import lenient
from ..ops.arrays import cumulative, reduce
from ..ops.arrays.shape import concatenate
from ..ops.base.axes import Axes, one_axis, reduced_axes
from ..ops.base.operands import cast, is_weak, operand, promote
from ..transforms.control.flow import scan
from .common import composes
from .nans import nanmax, nanmin

# Any other ufunc is applied in a loop.
_REDUCTIONS: dict[Any, Any] = {np.add: np.sum, np.multiply: np.prod, np.maximum: np.max, np.minimum: np.min}
_REDUCTIONS |= {np.logical_and: np.all, np.logical_or: np.any, np.fmax: nanmax, np.fmin: nanmin}
_REDUCTIONS |= {np.logaddexp: reduce.logsumexp}
_ACCUMULATIONS: dict[Any, Any] = {np.add: np.cumsum, np.multiply: np.cumprod, np.logaddexp: cumulative.logcumsumexp}
_ACCUMULATIONS |= {np.maximum: cumulative.cummax, np.minimum: cumulative.cummin}


@composes(np.ufunc.outer)
def outer(ufunc: np.ufunc, a: Array, b: Array) -> Any:
    if ufunc is not np.ldexp:  # whose operands have types of their own
        a, b = promote(a, b)
    return ufunc(a if is_weak(a) else operand(a)[..., *[None] * operand(b).ndim], b)


def _terms(ufunc: np.ufunc, x: Array, dtype: DTypeLike) -> Array:
    """`x` in the type of the result."""
    ufunc.reduce(np.ones(1, x.dtype), dtype=dtype)  # raises for a ufunc that cannot take its own results
    if dtype is not None:
        return cast(x, as_dtype(dtype))
    nothing = np.zeros_like(x, shape=0)
    return cast(x, (_ACCUMULATIONS[ufunc](nothing) if ufunc in _ACCUMULATIONS else ufunc(nothing, nothing)).dtype)


@composes(np.ufunc.reduce)
def ufunc_reduce(
    ufunc: np.ufunc, array: Array, axis: Axes = 0, dtype: DTypeLike = None, keepdims: bool = False, initial: Any = None
) -> Array:
    x = _terms(ufunc, operand(array), dtype)
    axes = reduced_axes(f"{ufunc.__name__}.reduce", axis, x.ndim)
    ufunc.reduce(np.ones((1,) * x.ndim, x.dtype), axes)  # raises for several axes, if their order would matter
    kept = [size for at, size in enumerate(x.shape) if at not in axes]
    rows = np.moveaxis(x, axes, range(len(axes))).reshape(math.prod([x.shape[at] for at in axes]), *kept)
    if initial is None and ufunc not in _REDUCTIONS and (ufunc.identity is not None or not lenient(rows.shape[0])):
        initial = ufunc.reduce(np.empty(0, x.dtype))  # raises if there is no identity
    if initial is not None:
        rows = concatenate([np.broadcast_to(operand(initial, x.dtype), (1, *kept)), rows])
    if ufunc in _REDUCTIONS:
        result = cast(_REDUCTIONS[ufunc](rows, 0), x.dtype)
    else:
        result = scan(lambda total, row: (ufunc(total, row), None), rows[0], rows[1:])[0]
    return np.expand_dims(result, axes) if keepdims else result


@composes(np.ufunc.accumulate)
def accumulate(ufunc: np.ufunc, array: Array, axis: int = 0, dtype: DTypeLike = None) -> Array:
    x = _terms(ufunc, operand(array), dtype)
    axis = one_axis(f"{ufunc.__name__}.accumulate", axis, x.ndim)
    if ufunc in _ACCUMULATIONS:
        return cast(_ACCUMULATIONS[ufunc](x, axis), x.dtype)
    if lenient(x.shape[axis] < 2):
        return x.copy()
    rows = np.moveaxis(x, axis, 0)
    totals = scan(lambda total, row: (ufunc(total, row),) * 2, rows[0], rows[1:])[1]
    return np.moveaxis(concatenate([rows[:1], totals]), 0, axis)
