"""Max and average pooling, with fixed and with adaptive windows."""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from ..core import dtypes
from ..core.op import Array, Shape
from ..core.sizes import lenient
from ..ops.arrays.index import take, take_along_axis
from ..ops.arrays.reduce import mean, sum
from ..ops.arrays.window import Unfold, extended, may_pad, padded
from ..ops.base.axes import ShapeLike, as_integers
from ..ops.base.dynamic import positions
from ..ops.base.operands import cast, detach, widen
from ..ops.elementwise.arithmetic import divide, minimum
from ..ops.neural.pooling import MaxPool, Pooling, SumPool
from ..tensors.public import public
from .layer_helpers import FunctionLayer
from .spatial import check_fit, per_axis, spatial_input, with_rank

Pool = TypeVar("Pool", bound=Pooling)
OutputSize: TypeAlias = int | Sequence[int | None]


def _pooling(
    kind: type[Pool],
    name: str,
    rank: int,
    shape: Shape,
    kernel_size: ShapeLike,
    stride: ShapeLike | None,
    padding: ShapeLike,
    dilation: ShapeLike,
    ceil_mode: bool,
) -> Pool:
    """The pooling op for an input of `shape`. `ceil_mode` becomes more padding at the end."""
    size = per_axis(name, "kernel_size", kernel_size, rank)
    steps = per_axis(name, "stride", as_integers(name, "stride", () if stride is None else stride) or size, rank)
    window, widths = Unfold(size, steps, per_axis(name, "dilation", dilation, rank)), []
    for length, span, step, width in zip(
        shape[-rank:], window.span, steps, per_axis(name, "padding", padding, rank, 0)
    ):
        if lenient(width > span // 2):
            raise ValueError(f"{name}: padding {padding} must be at most half of the kernel's span {window.span}")
        missing = (span - length - 2 * width) % step
        starts_inside = width + missing < span  # a last window of nothing but padding is left out
        widths.append((width, width + missing * starts_inside if ceil_mode else width))
    check_fit(name, window, shape, tuple(widths))
    return kind(size, steps, window.dilation, tuple(widths))


def max_pool(
    rank: int,
    /,
    input: Any,
    kernel_size: ShapeLike,
    stride: ShapeLike | None = None,
    padding: ShapeLike = 0,
    dilation: ShapeLike = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window. Of equal maxima, the first gets the gradient. `stride` defaults to `kernel_size`.

    `ceil_mode` keeps a last window that reaches past the end. `return_indices` adds a second result: where each
    maximum lies, as an offset in its channel.

    >>> F.max_pool2d([[[1.0, 4.0, 0.0], [4.0, 2.0, 3.0]]], 2, ceil_mode=True, return_indices=True)
    (Tensor([[[4., 3.]]]), Tensor([[[1, 5]]]))
    """
    name = f"max_pool{rank}d"
    x = spatial_input(name, input, rank)
    if dtypes.kind(x.dtype) not in "uif":
        raise TypeError(f"{name} is not defined for {x.dtype}; convert with .astype() first")
    op = _pooling(MaxPool, name, rank, x.shape, kernel_size, stride, padding, dilation, ceil_mode)
    maxima = op(x)
    return (maxima, op.indices(x, maxima)) if return_indices else maxima


max_pool1d, max_pool2d, max_pool3d = (with_rank(max_pool, rank) for rank in (1, 2, 3))


def avg_pool(
    rank: int,
    /,
    input: Any,
    kernel_size: ShapeLike,
    stride: ShapeLike | None = None,
    padding: ShapeLike = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    """The mean of each window, or its sum over `divisor_override`. The padding is zeros, which count by default."""
    name = f"avg_pool{rank}d"
    x = spatial_input(name, input, rank)
    op = _pooling(SumPool, name, rank, x.shape, kernel_size, stride, padding, 1, ceil_mode)
    if divisor_override == 0:
        raise ValueError(f"{name}: divisor_override cannot be 0")
    sums = op(widen(x))
    divisor = divisor_override or _counts(op, x.shape, count_include_pad)
    return cast(divide(sums, divisor), dtypes.inexact(x.dtype))


def _counts(op: SumPool, shape: Shape, include_padding: bool) -> Array:
    """How many elements each window holds: one number if no padding is left out. What `ceil_mode` adds never counts."""
    if not may_pad(tuple([(0, after - before if include_padding else after) for before, after in op.padding])):
        return math.prod(op.size)
    sides, lengths = [], shape[-op.rank :]
    counts = op.positions(extended(lengths, op.padding))
    for length, count, size, stride, (before, _) in zip(lengths, counts, op.size, op.stride, op.padding):
        starts, margin = positions(count) * stride - before, before * include_padding
        sides.append(minimum(starts + size, length + margin) - np.maximum(starts, -margin))
    return functools.reduce(lambda rows, columns: rows[..., None] * columns, sides)


@public
def avg_pool1d(
    input: Any,
    kernel_size: ShapeLike,
    stride: ShapeLike | None = None,
    padding: ShapeLike = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Array:
    """`avg_pool2d` along one axis. As in PyTorch, there is no `divisor_override`."""
    return avg_pool(1, input, kernel_size, stride, padding, ceil_mode, count_include_pad)


avg_pool2d, avg_pool3d = (with_rank(avg_pool, rank) for rank in (2, 3))


def _spans(length: int, count: int) -> tuple[Array, Array]:
    """A column of places for each adaptive window, as many as the longest has; and where each window stops."""
    edges = np.arange(count + 1) * length
    starts, stops = edges[:-1] // count, -(-edges[1:] // count)
    return starts + np.arange((stops - starts).max())[:, None], stops


def _output_sizes(name: str, x: Array, output_size: OutputSize, rank: int) -> Shape:
    if isinstance(output_size, Sequence) and len(output_size) == rank:
        output_size = [length if size is None else size for size, length in zip(output_size, x.shape[-rank:])]
    return per_axis(name, "output_size", output_size, rank)


def adaptive_average(x: Array, sizes: Shape) -> Array:
    """`x` with its last axes cut into `sizes` nearly equal spans, which may overlap, and the mean of each."""
    y, axes = widen(x), range(x.ndim - len(sizes), x.ndim)
    if all(lenient(size == 1) for size in sizes):
        y = mean(y, axes, keepdims=True)
    elif not any(lenient(x.shape[axis] % size) for axis, size in zip(axes, sizes)):
        kernel = tuple([x.shape[axis] // size for axis, size in zip(axes, sizes)])
        y = divide(SumPool(kernel, kernel, (1,) * len(sizes), ((0, 0),) * len(sizes))(y), math.prod(kernel))
    else:
        for axis, size in zip(axes, sizes):
            (places, stops), later = _spans(x.shape[axis], size), [1] * (x.ndim - axis - 1)
            y = padded(y, ((0, 1), *[(0, 0)] * len(later)))  # a zero, which fills up the shorter spans
            spans = take(y, np.where(places < stops, places, x.shape[axis]), axis)
            y = divide(sum(spans, axis), (stops - places[0]).reshape(size, *later))
    return cast(y, dtypes.inexact(x.dtype))


def adaptive_avg_pool(rank: int, /, input: Any, output_size: OutputSize) -> Array:
    """The means of windows that are chosen to give `output_size`. A size of `None` keeps the input's."""
    name = f"adaptive_avg_pool{rank}d"
    x = spatial_input(name, input, rank)
    return adaptive_average(x, _output_sizes(name, x, output_size, rank))


adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = (with_rank(adaptive_avg_pool, n) for n in (1, 2, 3))


def adaptive_max_pool(rank: int, /, input: Any, output_size: OutputSize, return_indices: bool = False) -> Any:
    """The maxima of windows that are chosen to give `output_size`. Ties and indices are as in `max_pool2d`."""
    name = f"adaptive_max_pool{rank}d"
    x = spatial_input(name, input, rank)
    if dtypes.kind(x.dtype) not in "uif":
        raise TypeError(f"{name} is not defined for {x.dtype}; convert with .astype() first")
    sizes, lengths = _output_sizes(name, x, output_size, rank), x.shape[-rank:]
    flat = x.reshape(*x.shape[:-rank], math.prod(lengths))
    if all(lenient(size == 1) for size in sizes):
        indices = flat.argmax(-1, keepdims=True)
    else:
        windows = np.zeros((1, 1), np.int64)  # a row of offsets for each; a short one repeats its last
        for length, size in zip(lengths, sizes):
            places, stops = _spans(length, size)
            grown = windows[:, None, :, None] * length + np.minimum(places, stops - 1).T[:, None]
            windows = grown.reshape(len(windows) * size, -1)
        firsts = np.arange(0, windows.size, windows.shape[1])
        indices = take(windows, take(detach(flat), windows, -1).argmax(-1) + firsts)
    maxima, indices = (y.reshape(*x.shape[:-rank], *sizes) for y in (take_along_axis(flat, indices), indices))
    return (maxima, indices) if return_indices else maxima


adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = (with_rank(adaptive_max_pool, n) for n in (1, 2, 3))


def _window(kernel_size: ShapeLike, stride: ShapeLike | None, padding: ShapeLike) -> dict[str, ShapeLike]:
    return {"kernel_size": kernel_size, "stride": kernel_size if stride is None else stride, "padding": padding}


class _MaxPool(FunctionLayer):
    _shown = 5

    def __init__(
        self,
        kernel_size: ShapeLike,
        stride: ShapeLike | None = None,
        padding: ShapeLike = 0,
        dilation: ShapeLike = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        window = _window(kernel_size, stride, padding)
        super().__init__(**window, dilation=dilation, ceil_mode=ceil_mode, return_indices=return_indices)


class MaxPool1d(_MaxPool):
    """`F.max_pool1d` as a layer."""

    _function = max_pool1d


class MaxPool2d(_MaxPool):
    """`F.max_pool2d` as a layer."""

    _function = max_pool2d


class MaxPool3d(_MaxPool):
    """`F.max_pool3d` as a layer."""

    _function = max_pool3d


class AvgPool1d(FunctionLayer):
    """`F.avg_pool1d` as a layer."""

    _function, _shown = avg_pool1d, 3

    def __init__(
        self,
        kernel_size: ShapeLike,
        stride: ShapeLike | None = None,
        padding: ShapeLike = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        window = _window(kernel_size, stride, padding)
        window = {name: per_axis("AvgPool1d", name, value, 1, 0) for name, value in window.items()}  # as in PyTorch
        super().__init__(**window, ceil_mode=ceil_mode, count_include_pad=count_include_pad)


class _AvgPool(FunctionLayer):
    _shown = 3

    def __init__(
        self,
        kernel_size: ShapeLike,
        stride: ShapeLike | None = None,
        padding: ShapeLike = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        counting = {"count_include_pad": count_include_pad, "divisor_override": divisor_override}
        super().__init__(**_window(kernel_size, stride, padding), ceil_mode=ceil_mode, **counting)


class AvgPool2d(_AvgPool):
    """`F.avg_pool2d` as a layer."""

    _function = avg_pool2d


class AvgPool3d(_AvgPool):
    """`F.avg_pool3d` as a layer."""

    _function = avg_pool3d


class _AdaptiveAvgPool(FunctionLayer):
    def __init__(self, output_size: OutputSize) -> None:
        super().__init__(output_size=output_size)


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """`F.adaptive_avg_pool1d` as a layer."""

    _function = adaptive_avg_pool1d


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """`F.adaptive_avg_pool2d` as a layer."""

    _function = adaptive_avg_pool2d


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """`F.adaptive_avg_pool3d` as a layer."""

    _function = adaptive_avg_pool3d


class _AdaptiveMaxPool(FunctionLayer):
    _shown = 1

    def __init__(self, output_size: OutputSize, return_indices: bool = False) -> None:
        super().__init__(output_size=output_size, return_indices=return_indices)


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """`F.adaptive_max_pool1d` as a layer."""

    _function = adaptive_max_pool1d


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """`F.adaptive_max_pool2d` as a layer."""

    _function = adaptive_max_pool2d


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    """`F.adaptive_max_pool3d` as a layer."""

    _function = adaptive_max_pool3d
