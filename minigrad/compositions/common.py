"""Registering a composition, and the checks and conversions that several share.

Any operand of a composition may be an array, so each promotes its operands before it applies an operator to them.
"""

from collections.abc import Callable
from typing import Any

from ..core import dtypes
from ..core.dtypes import DType
from ..core.op import Array
from ..ops.base.numpy_api import COMPOSITIONS, Function
from ..ops.base.operands import operand, promote
from ..ops.elementwise.checks import Refuse
from ..tensors.public import public_any
from ..tensors.tensor import Tensor


def composes(original: Any, *, gives_tensors: bool = True) -> Callable[[Function], Function]:
    """Register the decorated function as what NumPy's `original` does on tensors."""

    def register(function: Function) -> Function:
        COMPOSITIONS[original] = public_any(function) if gives_tensors else function
        return function

    return register


def floats(*values: Any) -> list[Array]:
    """`values` in their common float or complex type."""
    return promote(*values, rule=dtypes.inexact)


def double(dtype: DType) -> DType:
    """float64, or for a complex type complex128."""
    return dtypes.common(dtype, dtypes.float64)


def unrounded(data: Any) -> Array:
    """`operand(data)`, but Python's floats keep all their digits."""
    x = operand(data)
    return x if hasattr(data, "dtype") or dtypes.kind(x.dtype) in "biu" else operand(data, double(x.dtype))


def of_kinds(name: str, kinds: str, *values: Any) -> list[Array]:
    """`values` in their common type, which must be of one of these kinds."""
    operands = promote(*values)
    if dtypes.kind(operands[0].dtype) not in kinds:
        raise TypeError(f"{name} is not defined for {operands[0].dtype}")
    return operands


def check_choice(name: str, option: str, value: Any, *choices: Any) -> None:
    if value not in choices:
        raise ValueError(f"{name}: {option} must be {' or '.join(map(repr, choices))}, not {value!r}")


def check_ndim(name: str, ndim: int, *operands: Array) -> None:
    for x in operands:
        if x.ndim != ndim:
            raise ValueError(f"{name} needs an operand with {ndim} {'axes' if ndim > 1 else 'axis'}, not {x.shape}")


def refuse(wrong: Array, message: str, values: Array = None) -> None:
    """Raise `ValueError` if anything is `wrong`, under `jit` and `vmap` too. The first such value fills a `{}`."""
    Refuse(message)(wrong, wrong if values is None else values)


def known(data: Any) -> Any:
    """The elements of a tensor that decide the size of a result; anything else as it is."""
    return data.numpy() if isinstance(data, Tensor) else data
