"""The functions whose arguments or results differ from those of their namesakes in `minigrad`."""

from typing import Any, Literal

from ..compositions import calculus, sets
from ..core.dtypes import DTypeLike
from ..ops.arrays.shape import broadcast_arrays as broadcast_together
from ..ops.base.axes import ShapeLike
from ..ops.elementwise import arithmetic
from ..tensors import functions
from ..tensors.public import public, public_any
from ..tensors.tensor import Tensor

nextafter = public(arithmetic.nextafter)
cumulative_sum, cumulative_prod = public(calculus.cumulative_sum), public(calculus.cumulative_prod)
unique_all, unique_counts = public_any(sets.unique_all), public_any(sets.unique_counts)
unique_inverse, unique_values = public_any(sets.unique_inverse), public(sets.unique_values)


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
