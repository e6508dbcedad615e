"""Dropout, of elements and of whole channels."""

from typing import Any

from .. import random
from ..core import dtypes
from ..core.devices import device_of
from ..core.op import Array, Shape
from ..ops.base.operands import cast, operand, widen
from ..ops.elementwise.family import where
from ..tensors.public import public
from ..tensors.tensor import Tensor, is_being_edited
from .layer_helpers import maybe_in_place
from .module import Module
from .spatial import spatial_input


def check_probability(name: str, p: float) -> float:
    if not 0 <= p <= 1:
        raise ValueError(f"{name}: the dropout probability must be from 0 to 1, not {p}")
    return p


def _dropped(name: str, x: Array, p: float, training: bool, mask_shape: Shape) -> Array:
    if not check_probability(name, p) or not training:
        return x
    if not dtypes.is_float(x.dtype):
        raise TypeError(f"{name}: the input must be floats, not {x.dtype}")
    if is_being_edited(x):
        raise TypeError(f"{name}: a graph can draw random numbers only in a traced function; trace, or call .eval()")
    if p == 1:
        return where(False, x, 0)
    keep = random.bernoulli(1 - p, mask_shape, device=device_of(x))
    return where(keep, cast(widen(x) * (1 / (1 - p)), x.dtype), 0)


@public
def dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Array:
    """While training, each element is 0 with probability `p`, and else divided by `1 - p`.

    >>> sorted(set(F.dropout(mg.ones(100), 0.75).tolist()))
    [0.0, 4.0]
    """
    x = operand(input)
    return maybe_in_place(input, _dropped("dropout", x, p, training, x.shape), inplace)


@public
def dropout1d(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Array:
    """`dropout` of whole channels of `(batch, channels, length)` or `(channels, length)`."""
    x = operand(input)
    if x.ndim not in (2, 3):
        raise ValueError(f"dropout1d: the input must be (batch, channels, length) or (channels, length), not {x.shape}")
    return maybe_in_place(input, _dropped("dropout1d", x, p, training, (*x.shape[:-1], 1)), inplace)


@public
def dropout2d(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Array:
    """`dropout` of whole channels of `(batch, channels, height, width)` or `(batch, channels, length)`."""
    x = operand(input)
    if x.ndim not in (3, 4):
        raise ValueError(f"dropout2d: the input must be (batch, channels, height, width), not {x.shape}")
    return maybe_in_place(input, _dropped("dropout2d", x, p, training, (*x.shape[:2], *[1] * (x.ndim - 2))), inplace)


@public
def dropout3d(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Array:
    """`dropout` of whole channels of `(batch, channels, depth, height, width)`, or of one example."""
    x = spatial_input("dropout3d", input, 3)
    return maybe_in_place(input, _dropped("dropout3d", x, p, training, (*x.shape[:-3], 1, 1, 1)), inplace)


class _Dropout(Module):
    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        self.p, self.inplace = check_probability(type(self).__name__, p), inplace

    def extra_repr(self) -> str:
        return f"p={self.p}, inplace={self.inplace}"


class Dropout(_Dropout):
    """`F.dropout` in training mode; the identity after `eval()`."""

    def forward(self, input: Any) -> Tensor:
        return dropout(input, self.p, self.training, self.inplace)


class Dropout1d(_Dropout):
    """`F.dropout1d` in training mode; the identity after `eval()`."""

    def forward(self, input: Any) -> Tensor:
        return dropout1d(input, self.p, self.training, self.inplace)


class Dropout2d(_Dropout):
    """`F.dropout2d` in training mode; the identity after `eval()`."""

    def forward(self, input: Any) -> Tensor:
        return dropout2d(input, self.p, self.training, self.inplace)


class Dropout3d(_Dropout):
    """`F.dropout3d` in training mode; the identity after `eval()`."""

    def forward(self, input: Any) -> Tensor:
        return dropout3d(input, self.p, self.training, self.inplace)
