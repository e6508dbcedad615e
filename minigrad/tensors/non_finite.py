"""The check for overflow that loss scaling needs."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

from ..autograd.modes import no_grad
from ..core import dtypes
from ..core.op import Array
from ..core.sizes import lenient
from ..ops.arrays.shape import reshape
from ..ops.base.operands import is_weak, operand, widen
from ..ops.elementwise.logic import isfinite
from .creation import asarray
from .tensor import Tensor


def _scaled(x: Array, scale: Any) -> Array:
    return widen(x) * scale  # a 16-bit float may hold the product and not the scale


def check_non_finite(tensors: Tensor | Iterable[Tensor | None], scale: Any = 1.0) -> Tensor:
    """Whether any element was inf or NaN. Then, whatever the answer, each tensor is multiplied by `scale` in place.

    A leaf stays a leaf, and needs no `no_grad`. `None`, a missing gradient, is passed over.

    >>> grads = [mg.tensor([2.0, 4.0]), mg.tensor([np.inf])]
    >>> mg.check_non_finite(grads, 0.5), grads[0]
    (Tensor(True), Tensor([1., 2.]))
    """
    given = [x for x in ([tensors] if isinstance(tensors, Tensor) else tensors) if x is not None]
    for x in given:
        if not isinstance(x, Tensor) or not dtypes.is_differentiable(x.dtype):
            found = x.dtype if isinstance(x, Tensor) else type(x).__name__
            raise TypeError(f"check_non_finite scales in place, so it needs float tensors, not {found}")
    if not is_weak(scale):
        if lenient((scale := operand(scale)).size != 1):
            raise ValueError(f"check_non_finite: scale must be one number, not of shape {scale.shape}")
        scale = reshape(scale, ())
    finite = [isfinite(x).all().to(given[0].device) for x in given]
    for x in dict.fromkeys(given):
        with no_grad() if x.is_leaf and x.requires_grad else nullcontext():
            x._update(_scaled, scale)
    return ~asarray(finite, dtypes.bool_).all()
