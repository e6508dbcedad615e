"""Float32 master weights for 16-bit parameters, and sums of squared gradients that do not overflow."""

from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np

from ..autograd.trace import TRACE
from ..core.devices import on_device
from ..core.op import QUIET, Array
from ..ops.base.operands import cast, widen
from ..ops.elementwise.arithmetic import maximum, minimum
from ..ops.elementwise.family import where
from ..tensors.tensor import Tensor, wrap

MASTER = "master_param"  # in the state of a 16-bit parameter: its value in float32

# In a copy of this context NumPy notes an overflow, which unlike a search for one takes no pass over the array.
OVERFLOWED = ContextVar("overflowed", default=False)
NOTING_OVERFLOW = QUIET.copy()
NOTING_OVERFLOW.run(np.seterrcall, lambda *_: OVERFLOWED.set(True))
NOTING_OVERFLOW.run(np.seterr, over="call")


def unrounded(rounded: Array, master: Array) -> Array:
    """`master` wherever it still rounds to `rounded`. The other elements have been written since."""
    return where(cast(master, rounded.dtype) == rounded, master, widen(rounded))


@cache
def _tiny(dtype: Any) -> float:
    return float(np.finfo(dtype).tiny)


def nonzero(eps: Any, dtype: Any) -> Any:
    """`eps`, or for 0 the smallest normal number, so that a gradient of 0 gives no 0 / 0."""
    return eps + _tiny(dtype)


def _plus_square(total: Array, grad: Array, weight: Any) -> Array:
    return total + (grad if weight is None else grad * weight) * grad


def add_square(total: Tensor, grad: Tensor, weight: Any = None) -> tuple[Tensor, Tensor]:
    """`total + weight * grad**2`, and `grad`, clipped where that sum would overflow.

    An infinite sum would stop the parameter for good. Clipping the gradient too keeps the size of the step.
    """
    if TRACE.get() is None and not on_device(total._data):
        context = NOTING_OVERFLOW.copy()
        plain = context.run(_plus_square, total._data, grad._value(), weight)
        if not context.get(OVERFLOWED):
            return wrap(np.asarray(plain)), grad
    return add_clipped_square(total, grad, weight)


def add_clipped_square(total: Array, grad: Array, weight: Any) -> tuple[Array, Array]:
    """`add_square` without a branch, for tensors or arrays."""
    largest = float(np.finfo(total.dtype).max)
    limit = largest**0.5 / 2
    clipped = minimum(maximum(grad, -limit), limit) + grad * 0  # an infinite gradient is not hidden: it is NaN
    grad = where(_plus_square(total, grad, weight) > largest, clipped, grad)
    return minimum(_plus_square(total, grad, weight), largest), grad
