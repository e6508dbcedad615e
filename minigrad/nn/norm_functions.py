"""Normalizations as functions."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ..autograd.modes import no_grad
from ..autograd.trace import TRACE
from ..core import dtypes
from ..core.op import Array, Shape
from ..core.sizes import lenient, same_shape
from ..ops.base.axes import Axes, ShapeLike, as_integer, as_shape
from ..ops.base.broadcasts import is_huge
from ..ops.base.operands import cast, detach, operand, promote, widen
from ..ops.base.precision import full_precision
from ..ops.elementwise.arithmetic import add, multiply
from ..ops.elementwise.family import where
from ..ops.elementwise.logic import isfinite
from ..ops.linalg import norms
from ..ops.neural.normalization import BatchNorm, Rescale, Standardize, along_channels
from ..ops.neural.row_sums import real_floats
from ..tensors.creation import zeros_like
from ..tensors.public import public, public_spelled
from ..tensors.tensor import Tensor, is_being_edited


def _checked_eps(name: str, eps: float) -> float:
    if not eps >= 0:
        raise ValueError(f"{name}: eps cannot be {eps}")
    return float(eps)


def _need_axis(name: str, x: Array, axis: int) -> None:
    if axis >= x.ndim:
        raise ValueError(f"{name}: shape {x.shape} has no axis {axis}; the axes are (batch, channels, ...)")


def _standardize(
    name: str, x: Array, axes: Iterable[int], eps: float, *, averaged: bool = True, centred: bool = True
) -> Any:
    return Standardize._shared(tuple(axes), _checked_eps(name, eps), averaged, centred)(real_floats(name, x))


def _of_shape(name: str, x: Array, shape: Shape, **given: Any) -> list[Array]:
    """The `given` arguments as operands, each of `shape` or `None`."""
    operands = [None if each is None else operand(each) for each in given.values()]
    for key, each in zip(given, operands):
        if each is not None and not same_shape(each.shape, shape):
            raise ValueError(f"{name}: a {key} of shape {each.shape} does not fit an input of {x.shape}; give {shape}")
    return operands


def _affine(out: Array, x: Array, weight: Array = None, bias: Array = None, *, by_channel: bool = False) -> Array:
    """`out * weight + bias`. A 16-bit `x` gets its type back, even from float32 parameters."""
    if weight is not None and bias is not None and out.dtype == weight.dtype == bias.dtype:
        out = Rescale._shared(1 if by_channel else x.ndim - weight.ndim)(out, weight, bias)
    else:
        for each, combine in (weight, multiply), (bias, add):
            if each is not None:
                out = combine(out, along_channels(each, x) if by_channel else each)
    dtype = dtypes.inexact(x.dtype)
    return cast(out, dtype) if out.dtype == dtypes.widened(dtype) else out


def _trailing_axes(name: str, x: Array, normalized_shape: ShapeLike) -> tuple[Shape, range]:
    shape = as_shape(name, normalized_shape)
    if not shape or not same_shape(x.shape[-len(shape) :], shape):
        raise ValueError(f"{name}: normalized_shape {shape} must be the last one or more sizes of the input {x.shape}")
    return shape, range(x.ndim - len(shape), x.ndim)


@public
@full_precision
def layer_norm(input: Any, normalized_shape: ShapeLike, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    """`(x - mean) / sqrt(var + eps) * weight + bias` over the last axes, which have `normalized_shape`.

    >>> F.layer_norm([30000.0, 30001.0, 30002.0], 3).round(3)
    Tensor([-1.225,  0.   ,  1.225])
    """
    x = operand(input)
    shape, axes = _trailing_axes("layer_norm", x, normalized_shape)
    weight, bias = _of_shape("layer_norm", x, shape, weight=weight, bias=bias)
    return _affine(_standardize("layer_norm", x, axes, eps)[0], x, weight, bias)


@public
@full_precision
def rms_norm(input: Any, normalized_shape: ShapeLike, weight: Any = None, eps: float | None = None) -> Any:
    """`x / sqrt(mean(x * x) + eps) * weight` over the last axes. By default `eps` is that of float32 or float64."""
    x = operand(input)
    shape, axes = _trailing_axes("rms_norm", x, normalized_shape)
    (weight,) = _of_shape("rms_norm", x, shape, weight=weight)
    eps = float(np.finfo(dtypes.widened(dtypes.inexact(x.dtype))).eps) if eps is None else eps
    return _affine(_standardize("rms_norm", x, axes, eps, centred=False)[0], x, weight)


def group_size(name: str, channels: int, num_groups: int) -> int:
    if as_integer(name, "num_groups", num_groups) < 1 or lenient(channels % num_groups):
        raise ValueError(f"{name}: {channels} channels cannot be split into num_groups={num_groups} of equal size")
    return channels // num_groups


@public
@full_precision
def group_norm(input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    """Zero mean and unit variance in each example's groups of channels; then a `weight` and `bias` for each channel."""
    x = operand(input)
    _need_axis("group_norm", x, 1)
    weight, bias = _of_shape("group_norm", x, x.shape[1:2], weight=weight, bias=bias)
    size = group_size("group_norm", x.shape[1], num_groups)
    groups = x.reshape(x.shape[0], num_groups, size, *x.shape[2:])
    out = _standardize("group_norm", groups, range(2, groups.ndim), eps)[0]
    return _affine(out.reshape(x.shape), x, weight, bias, by_channel=True)


def _by_channel(
    name: str,
    x: Array,
    axes: Sequence[int] | None,
    running: tuple[Any, Any],
    affine: Any,
    momentum: Any,
    eps: float,
    seen: Tensor | None = None,
) -> Array:
    """Normalize by the statistics over `axes` and update the running ones; or without `axes`, by the running ones.

    A batch that would leave inf or NaN in those is skipped. Any other adds 1 to `seen`.
    """
    mean, variance, weight, bias = _of_shape(
        name, x, x.shape[1:2], running_mean=running[0], running_var=running[1], weight=affine[0], bias=affine[1]
    )
    if (mean is None) != (variance is None) or (axes is None and mean is None):
        raise ValueError(f"{name}: give both running_mean and running_var, or use the statistics of the input")
    if axes is None:
        weight, bias = np.ones_like(mean) if weight is None else weight, np.zeros_like(mean) if bias is None else bias
        operands = promote(real_floats(name, x), mean, variance, weight, bias)
        return _affine(BatchNorm(_checked_eps(name, eps))(*operands), x)
    if mean is not None and not all(isinstance(each, Tensor) and dtypes.is_float(each.dtype) for each in running):
        raise TypeError(f"{name}: running_mean and running_var are updated, so they must be tensors of floats")
    out, _, new_mean, new_variance = _standardize(name, x, axes, eps)
    is_taken: Array = True
    if mean is not None and lenient(x.size) and not is_being_edited(x):
        count, moved = x.size // new_mean.size, []
        with no_grad():
            for old, new, share in zip(running, (new_mean, new_variance), (momentum, momentum * count / (count - 1))):
                new = detach(new) if 0 in axes else detach(new).mean(0)
                moved.append(cast((1 - momentum) * widen(old) + share * new.reshape(old.shape), old.dtype))
            is_taken = (isfinite(moved[0]) & isfinite(moved[1])).all()
            for old, new in zip(running, moved):
                old[...] = where(is_taken, new, old)
    if seen is not None and not is_being_edited(x):
        seen += is_taken
    return _affine(out, x, weight, bias, by_channel=True)


@public
@full_precision
def batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Any:
    """`(x - mean) / sqrt(var + eps) * weight + bias` for each channel (axis 1), with the running statistics.

    In `training` it takes those of the batch, and moves the running ones, if given, toward them by `momentum`.
    They skip a batch that would make them inf or NaN.
    """
    return counted_batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps, None)


@public
@full_precision
def counted_batch_norm(
    input: Any,
    mean: Any,
    variance: Any,
    weight: Any,
    bias: Any,
    training: bool,
    momentum: float | Tensor,
    eps: float,
    seen: Tensor | None,
) -> Any:
    x = operand(input)
    _need_axis("batch_norm", x, 1)
    if training and lenient(x.shape[0] * math.prod(x.shape[2:]) == 1):
        raise ValueError(
            f"batch_norm: Expected more than 1 value per channel when training, got input size {x.shape}; "
            "use a larger batch, or eval()"
        )
    axes = (0, *range(2, x.ndim)) if training else None
    return _by_channel("batch_norm", x, axes, (mean, variance), (weight, bias), momentum, eps, seen)


def need_several_positions(x: Array) -> None:
    if lenient(math.prod(x.shape[2:]) == 1):
        raise ValueError(f"instance_norm: Expected more than 1 spatial element when training, got input size {x.shape}")


@public
@full_precision
def instance_norm(
    x: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    """`(x - mean) / sqrt(var + eps)` over axes 2 and up, then times `weight` and plus `bias`, one for each channel.

    Running statistics are updated as in `batch_norm`, or used instead if not `use_input_stats`.
    """
    x = operand(x)
    _need_axis("instance_norm", x, 2)
    if use_input_stats and running_var is not None:
        need_several_positions(x)
    axes = range(2, x.ndim) if use_input_stats else None

    def normalized(part: Array) -> Array:
        return _by_channel("instance_norm", part, axes, (running_mean, running_var), (weight, bias), momentum, eps)

    is_affine, is_alone = weight is not None or bias is not None, running_mean is None and running_var is None
    return _in_chunks(normalized, x) if is_affine and is_alone and is_huge(x) and not TRACE.get() else normalized(x)


def _in_chunks(function: Callable[[Array], Array], x: Array) -> Tensor:
    """Apply a per-example function in chunks of the batch, so that its temporaries stay small."""
    step = -(-len(x) // 16)
    out = zeros_like(function(x[:0]), shape=x.shape)
    for start in range(0, len(x), step):
        out[start : start + step] = function(x[start : start + step])
    return out


@public
@full_precision
def l2_normalization(x: Any, mode: str = "instance", eps: float = 1e-10) -> Any:
    """`x / sqrt(sum(x * x) + eps)` over all axes but 0; in `"channel"` mode over axis 1; in `"spatial"`, 2 and up."""
    x = operand(x)
    modes = {"instance": range(1, x.ndim), "channel": range(1, 2), "spatial": range(2, x.ndim)}
    if mode not in modes:
        raise ValueError(f"l2_normalization: mode must be 'instance', 'channel' or 'spatial', not {mode!r}")
    _need_axis("l2_normalization", x, modes[mode].start)
    return _affine(_standardize("l2_normalization", x, modes[mode], eps, averaged=False, centred=False)[0], x)


@public_spelled
@full_precision
def normalize(input: Any, p: float = 2.0, axis: Axes = 1, eps: float = 1e-12) -> Any:
    """`x / max(norm, eps)`, with the `p`-norm along `axis`. It is `mg.normalize` with PyTorch's defaults."""
    return norms.normalize(input, p, axis, eps)
