"""The layers of `einops.layers.torch`, as modules of ours. They need einops."""

from typing import Any

import einops

from ..tensors.tensor import Tensor
from .module import Module

__all__ = ["Rearrange", "Reduce"]


class Rearrange(Module):
    """`einops.rearrange` as a layer."""

    def __init__(self, pattern: str, **axes_lengths: Any) -> None:
        super().__init__()
        self.pattern, self.axes_lengths = pattern, axes_lengths

    def forward(self, input: Tensor) -> Tensor:
        return einops.rearrange(input, self.pattern, **self.axes_lengths)

    def extra_repr(self) -> str:
        return repr(self.pattern)


class Reduce(Module):
    """`einops.reduce` as a layer."""

    def __init__(self, pattern: str, reduction: str, **axes_lengths: Any) -> None:
        super().__init__()
        self.pattern, self.reduction, self.axes_lengths = pattern, reduction, axes_lengths

    def forward(self, input: Tensor) -> Tensor:
        return einops.reduce(input, self.pattern, self.reduction, **self.axes_lengths)

    def extra_repr(self) -> str:
        return f"{self.pattern!r}, {self.reduction!r}"
