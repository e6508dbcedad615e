"""The functions whose arguments or results differ from those of their namesakes in `minigrad`."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from ..core.dtypes import DTypeLike
from ..ops.arrays.shape import broadcast_arrays as broadcast_together
from ..ops.base.axes import ShapeLike, one_axis, with_size
from ..ops.elementwise import arithmetic
from ..tensors import functions
from ..tensors.public import public, public_any
from ..tensors.tensor import Tensor

nextafter = public(arithmetic.nextafter)


def from_dlpack(x: Any, /, *, device: str | None = None, copy: bool | None = None) -> Tensor:
    """`asarray` of a DLPack producer."""
    if not hasattr(x, "__dlpack__"):
        raise AttributeError(f"from_dlpack: a {type(x).__name__} has no __dlpack__; use asarray")
    return functions.asarray(x, device=device, copy=copy)


def astype(x: Tensor, dtype: DTypeLike, /, *, copy: bool = True, device: str | None = None) -> Tensor:
    """`x` converted to `dtype`, and moved if there is a `device`."""
    result = functions.astype(x, dtype, copy=copy)
    return result if device is None else result.to(device)


def broadcast_arrays(*arrays: Tensor) -> list[Tensor]:
    """Each of `arrays` in their common shape."""
    return list(public_any(broadcast_together)(*arrays))


def meshgrid(*arrays: Tensor, indexing: Literal["xy", "ij"] = "xy") -> list[Tensor]:
    """The coordinates of each point of the grid that these vectors span."""
    return list(functions.meshgrid(*arrays, indexing=indexing))


def expand_dims(x: Tensor, /, axis: ShapeLike = 0) -> Tensor:
    """`x` with a new axis of size 1."""
    return functions.expand_dims(x, axis)


def reshape(x: Tensor, /, shape: ShapeLike, *, copy: bool | None = None) -> Tensor:
    """`x` in another shape. Tensors are values, so `copy=True` only allows the result to be written."""
    result = functions.reshape(x, shape)
    return result.copy() if copy else result


def sort(x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """The sorted values, without their indices. The sort is always stable."""
    return functions.sort(x, axis, descending=descending).values


def argsort(x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """The indices that sort `x`. The sort is always stable."""
    return functions.argsort(x, axis, descending=descending)


def cumulative_sum(
    x: Tensor, /, *, axis: int | None = None, dtype: DTypeLike = None, include_initial: bool = False
) -> Tensor:
    """The running sums along `axis`, with `include_initial` after a leading 0."""
    return _cumulative("cumulative_sum", functions.cumsum, x, axis, dtype, 0 if include_initial else None)


def cumulative_prod(
    x: Tensor, /, *, axis: int | None = None, dtype: DTypeLike = None, include_initial: bool = False
) -> Tensor:
    """The running products along `axis`, with `include_initial` after a leading 1."""
    return _cumulative("cumulative_prod", functions.cumprod, x, axis, dtype, 1 if include_initial else None)


def _cumulative(
    name: str, scan: Callable[..., Tensor], x: Tensor, axis: int | None, dtype: DTypeLike, initial: int | None
) -> Tensor:
    if axis is None and x.ndim > 1:
        raise ValueError(f"{name}: shape {x.shape} has several axes; choose one with axis=")
    result = scan(x, axis, dtype)
    if initial is None:
        return result
    axis = one_axis(name, axis or 0, result.ndim)
    first = functions.full_like(result, initial, shape=with_size(result.shape, axis, 1))
    return functions.concat([first, result], axis)


class UniqueAllResult(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCountsResult(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverseResult(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def unique_all(x: Tensor, /) -> UniqueAllResult:
    """The distinct `values`, their first `indices`, `inverse_indices` and `counts`. NaNs are all distinct."""
    return UniqueAllResult(*functions.unique(x, True, True, True, equal_nan=False))


def unique_counts(x: Tensor, /) -> UniqueCountsResult:
    """The `values` and `counts` of `unique_all`."""
    found = unique_all(x)
    return UniqueCountsResult(found.values, found.counts)


def unique_inverse(x: Tensor, /) -> UniqueInverseResult:
    """The `values` and `inverse_indices` of `unique_all`."""
    found = unique_all(x)
    return UniqueInverseResult(found.values, found.inverse_indices)


def unique_values(x: Tensor, /) -> Tensor:
    """The `values` of `unique_all`."""
    return unique_all(x).values
