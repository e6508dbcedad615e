"""Normalizations as layers, with their parameters and running statistics."""

from typing import Any, ClassVar

from ..core import dtypes
from ..core.dtypes import DTypeLike
from ..core.op import Array, Shape
from ..ops.base.axes import ShapeLike, as_shape
from ..ops.base.operands import operand
from ..tensors.creation import ones, zeros
from ..tensors.tensor import Tensor
from .init import constant_
from .layer_helpers import add_parameters
from .module import Module, Parameter
from .norm_functions import (
    counted_batch_norm,
    group_norm,
    group_size,
    instance_norm,
    layer_norm,
    need_several_positions,
    rms_norm,
)


class _Norm(Module):
    """A layer whose `weight` starts at one and whose `bias` starts at zero, where it has them."""

    weight: Parameter | None
    bias: Parameter | None

    def __init__(self, shape: Shape, eps: Any, affine: bool, bias: bool, device: str | None, dtype: DTypeLike) -> None:
        super().__init__()
        self.eps = eps
        add_parameters(self, device, dtype, weight=shape if affine else None, bias=shape if affine and bias else None)
        _fill(1, self.weight)

    def reset_parameters(self) -> None:
        """Reset the parameters, and any running statistics."""
        _fill(1, self.weight)
        _fill(0, self.bias)


def _fill(value: int, *tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None:
            constant_(tensor, value)


class LayerNorm(_Norm):
    """Zero mean and unit variance over the last axes, then a `weight` and `bias` for each of their elements."""

    def __init__(
        self,
        normalized_shape: ShapeLike,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: str | None = None,
        dtype: DTypeLike = None,
    ) -> None:
        shape = as_shape("LayerNorm", normalized_shape)
        super().__init__(shape, eps, elementwise_affine, bias, device, dtype)
        self.normalized_shape, self.elementwise_affine = shape, elementwise_affine

    def forward(self, input: Any) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        affine = f"elementwise_affine={self.elementwise_affine}, bias={self.bias is not None}"
        return f"{self.normalized_shape}, eps={self.eps}, {affine}"


class RMSNorm(_Norm):
    """Unit root mean square over the last axes, then a `weight` for each of their elements."""

    def __init__(
        self,
        normalized_shape: ShapeLike,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: str | None = None,
        dtype: DTypeLike = None,
    ) -> None:
        shape = as_shape("RMSNorm", normalized_shape)
        super().__init__(shape, eps, elementwise_affine, False, device, dtype)
        self.normalized_shape, self.elementwise_affine = shape, elementwise_affine

    def forward(self, input: Any) -> Tensor:
        return rms_norm(input, self.normalized_shape, self.weight, self.eps)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"


class GroupNorm(_Norm):
    """Zero mean and unit variance in each example's groups of channels, then a `weight` and `bias` for each channel."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: str | None = None,
        dtype: DTypeLike = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(as_shape("GroupNorm", [num_channels]), eps, affine, bias, device, dtype)
        group_size("GroupNorm", num_channels, num_groups)
        self.num_groups, self.num_channels, self.affine = num_groups, num_channels, affine

    def forward(self, input: Any) -> Tensor:
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        affine = f"affine={self.affine}, bias={self.bias is not None}"
        return f"{self.num_groups}, {self.num_channels}, eps={self.eps}, {affine}"


class _RunningNorm(_Norm):
    """A layer that can keep running statistics of each channel, to use in `eval()` mode."""

    _layouts: ClassVar[dict[int, str]]  # of the input, by its number of axes
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None
    _wide_buffers = "running_mean", "running_var"

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: str | None = None,
        dtype: DTypeLike = None,
        *,
        bias: bool = True,
    ) -> None:
        shape, tracks = as_shape(type(self).__name__, [num_features]), track_running_stats
        super().__init__(shape, eps, affine, bias, device, dtype)
        self.num_features, self.momentum, self.affine, self.track_running_stats = num_features, momentum, affine, tracks
        wide = None if dtype is None else dtypes.widened(dtypes.as_dtype(dtype))
        self.register_buffer("running_mean", zeros(shape, wide, device=device) if tracks else None)
        self.register_buffer("running_var", ones(shape, wide, device=device) if tracks else None)
        self.register_buffer("num_batches_tracked", Tensor(0, device=device) if tracks else None)

    def reset_running_stats(self) -> None:
        """Reset the running statistics and the count of batches."""
        _fill(0, self.running_mean, self.num_batches_tracked)
        _fill(1, self.running_var)

    def reset_parameters(self) -> None:
        """Reset the parameters, and any running statistics."""
        self.reset_running_stats()
        super().reset_parameters()

    def _checked(self, input: Any) -> Array:
        x = operand(input)
        if x.ndim not in self._layouts:
            layouts = " or ".join(self._layouts.values())
            raise ValueError(f"{type(self).__name__}: the input must be {layouts}, but has shape {x.shape}")
        return x

    def _running(self) -> tuple[Tensor | None, Tensor | None]:
        """The running mean and variance. Turning `track_running_stats` off later freezes them."""
        is_frozen = self.training and not self.track_running_stats
        return (None, None) if is_frozen else (self.running_mean, self.running_var)

    def extra_repr(self) -> str:
        return (
            f"{self.num_features}, eps={self.eps}, momentum={self.momentum}, affine={self.affine}, "
            f"bias={self.bias is not None}, track_running_stats={self.track_running_stats}"
        )


class _BatchNorm(_RunningNorm):
    def forward(self, input: Any) -> Tensor:
        x, (mean, variance) = self._checked(input), self._running()
        seen = self.num_batches_tracked if self.training and self.track_running_stats else None
        momentum: float | Tensor = self.momentum or 0.0
        if self.momentum is None and seen is not None and mean is not None:
            momentum = 1 / (seen + 1).astype(dtypes.widened(mean.dtype))
        from_input = self.training or mean is None
        return counted_batch_norm(x, mean, variance, self.weight, self.bias, from_input, momentum, self.eps, seen)


class BatchNorm1d(_BatchNorm):
    """`F.batch_norm` of `(N, C)` or `(N, C, L)`. With `momentum=None`, running statistics are cumulative averages."""

    _layouts: ClassVar = {2: "(N, C)", 3: "(N, C, L)"}


class BatchNorm2d(_BatchNorm):
    """`F.batch_norm` of `(N, C, H, W)`. With `momentum=None`, running statistics are cumulative averages."""

    _layouts: ClassVar = {4: "(N, C, H, W)"}


class BatchNorm3d(_BatchNorm):
    """`F.batch_norm` of `(N, C, D, H, W)`. The options are those of `BatchNorm2d`."""

    _layouts: ClassVar = {5: "(N, C, D, H, W)"}


class _InstanceNorm(_RunningNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: str | None = None,
        dtype: DTypeLike = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)

    def forward(self, input: Any) -> Tensor:
        x, from_input = self._checked(input), self.training or not self.track_running_stats
        is_batch = x.ndim == max(self._layouts)
        x = x if is_batch else x[None]
        if from_input:
            need_several_positions(x)
        running = (self.running_mean, self.running_var) if self.track_running_stats else (None, None)
        out = instance_norm(x, *running, self.weight, self.bias, from_input, self.momentum or 0.0, self.eps)
        return out if is_batch else out[0]


class InstanceNorm1d(_InstanceNorm):
    """Zero mean and unit variance along the last axis of `(N, C, L)` or `(C, L)`."""

    _layouts: ClassVar = {3: "(N, C, L)", 2: "(C, L)"}


class InstanceNorm2d(_InstanceNorm):
    """Zero mean and unit variance over the last two axes of `(N, C, H, W)` or `(C, H, W)`."""

    _layouts: ClassVar = {4: "(N, C, H, W)", 3: "(C, H, W)"}


class InstanceNorm3d(_InstanceNorm):
    """Zero mean and unit variance over the last three axes of `(N, C, D, H, W)` or `(C, D, H, W)`."""

    _layouts: ClassVar = {5: "(N, C, D, H, W)", 4: "(C, D, H, W)"}
