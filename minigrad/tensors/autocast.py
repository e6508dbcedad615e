"""`autocast`: functions marked `@low_precision` compute in 16 bits, those marked `@full_precision` in float32.

A mark applies where a function of `ops` becomes public: as a top-level name, a method or an override of NumPy's.
Only marked functions are wrapped, and each runs with autocast off, so ops know nothing of it.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from ..autograd.modes import AUTOCAST, Mode, autocast_wrapper
from ..core import dtypes, pytree
from ..core.dtypes import DType, DTypeLike, as_dtype
from ..core.op import Array, Operand
from ..ops.base.numpy_api import IMPLEMENTATIONS
from ..ops.base.operands import cast
from ..ops.linalg import decompositions, eigenvalues, solvers  # noqa: F401  (they add to the table of NumPy's functions)

Function = TypeVar("Function", bound=Callable[..., Any])


class autocast(Mode):
    """A context manager and decorator under which products give `dtype`, which is float16 or bfloat16.

    So do convolutions, attention and recurrent layers, while losses, softmax, norms and sums give float32.
    Parameters and their gradients keep their types. It holds for the current thread or asyncio task.

    >>> x = mg.ones((2, 2))
    >>> with mg.autocast(mg.float16):
    ...     print((x @ x).dtype, (x @ x).sum().dtype)
    float16 float32
    """

    _setting = AUTOCAST

    def __init__(self, dtype: DTypeLike = "bfloat16", *, enabled: bool = True) -> None:
        if isinstance(dtype, str) and dtype.startswith(("cpu", "cuda")):
            raise TypeError(f"autocast takes a type such as mg.bfloat16, not the device {dtype!r}")
        low = as_dtype(dtype) if enabled else dtypes.float32
        if not _is_castable(low):
            raise ValueError(f"autocast: dtype must be float16, bfloat16 or (for no casts) float32, not {low}")
        self._value = None if low == dtypes.float32 else np.dtype(low.type)  # the one instance, which `jit` compares


def _is_castable(dtype: DType) -> bool:
    return dtypes.is_float(dtype) and dtype.itemsize <= 4


def _converted(x: Any, dtype: DType) -> Array:
    return cast(x, dtype) if isinstance(x, Operand | np.ndarray) and _is_castable(x.dtype) else x


@autocast_wrapper
def in_low_precision(function: Callable[..., Any], dtype: DType, args: Any, kwargs: dict[str, Any]) -> Any:
    leaves, structure = pytree.flatten((args, kwargs))
    lowered = {id(x): _converted(x, dtype) for x in {id(x): x for x in leaves}.values()}  # once, if given twice
    args, kwargs = pytree.unflatten(structure, [lowered[id(x)] for x in leaves])
    return pytree.map_leaves(lambda y: _converted(y, dtype), function(*args, **kwargs))


@autocast_wrapper
def _in_float32(function: Callable[..., Any], dtype: DType, args: Any, kwargs: dict[str, Any]) -> Any:
    # The first operand is enough, as promotion does the rest; a later one may be a buffer that is written.
    named = {name: _converted(x, dtypes.float32) for name, x in kwargs.items() if name in ("input", "x", "a")}
    return function(*[_converted(x, dtypes.float32) for x in args[:1]], *args[1:], **kwargs | named)


def with_policy(function: Function) -> Function:
    """The function wrapped in its autocast policy; one without a mark is left as it is."""
    precision = getattr(function, "_precision", None)
    if precision == "low":
        return in_low_precision(function)
    return _in_float32(function) if precision == "full" else function


IMPLEMENTATIONS.update({original: with_policy(ours) for original, ours in IMPLEMENTATIONS.items()})
