"""Convolutions and transposed convolutions."""

import math
from typing import Any, ClassVar

from ..core import dtypes
from ..core.dtypes import DTypeLike
from ..core.op import Array, Shape
from ..core.sizes import any_below, lenient, same_shape, shape_rule
from ..ops.arrays.window import Unfold, Widths, padded
from ..ops.base.axes import ShapeLike, as_integers
from ..ops.base.operands import cast, operand, promote
from ..ops.base.precision import low_precision
from ..ops.elementwise.arithmetic import add
from ..ops.neural.convolution import Convolution, ConvolutionOp, TransposedConvolution
from ..tensors.tensor import Tensor
from .layer_helpers import add_parameters, init_uniform, non_defaults
from .module import Module, Parameter
from .resampling import PADDING_MODES, pad
from .spatial import check_fit, per_axis, spatial_input, with_rank


def _window(name: str, rank: int, size: ShapeLike, stride: ShapeLike, dilation: ShapeLike) -> Unfold:
    settings = {"kernel_size": size, "stride": stride, "dilation": dilation}
    return Unfold(*[per_axis(name, what, value, rank) for what, value in settings.items()])


def _widths(name: str, padding: ShapeLike | str, window: Unfold) -> Widths:
    if not isinstance(padding, str):
        return tuple([(width, width) for width in per_axis(name, "padding", padding, window.rank, 0)])
    if padding not in ("same", "valid"):
        raise ValueError(f"{name}: padding must be 'same', 'valid' or integers, not {padding!r}")
    if padding == "same" and max(window.stride) > 1:
        raise ValueError(
            f"{name}: padding='same' needs a stride of 1, not {window.stride}; give the padding in numbers"
        )
    return tuple([((span - 1) // 2, span // 2) if padding == "same" else (0, 0) for span in window.span])


def _operands(name: str, rank: int, input: Any, weight: Any, groups: int, transposed: bool) -> tuple[Array, Array]:
    x, weight = spatial_input(name, input, rank), operand(weight)
    per_axis(name, "groups", groups, 1)
    if weight.ndim != rank + 2 or lenient(weight.shape[0] % groups):
        layout = "in_channels, out_channels" if transposed else "out_channels, in_channels"
        raise ValueError(
            f"{name}: a weight of shape {weight.shape} must be ({layout} / groups, *kernel_size), "
            f"with {rank + 2} axes and the first divisible by groups={groups}"
        )
    needed = weight.shape[0] if transposed else weight.shape[1] * groups
    if lenient(x.shape[-rank - 1] != needed):
        raise ValueError(
            f"{name}: a weight of shape {weight.shape} with groups={groups} needs {needed} channels "
            f"along axis {x.ndim - rank - 1}, but the input has shape {x.shape}"
        )
    return x, weight


def _apply(name: str, op: ConvolutionOp, x: Array, weight: Array, bias: Any) -> Array:
    """Apply a convolution op and add the bias, on a batch or on one example."""
    parts = promote(x, weight) if bias is None else promote(x, weight, operand(bias))
    dtype, is_batch = parts[0].dtype, x.ndim == weight.ndim
    x, weight, *biases = [cast(part, dtypes.widened(dtype)) for part in parts]
    y = op(x if is_batch else x[None], weight)
    for bias in biases:
        if not same_shape(bias.shape, y.shape[1:2]):
            raise ValueError(f"{name}: a bias of shape {bias.shape} does not fit {y.shape[1]} output channels")
        y = add(y, bias.reshape(y.shape[1], *[1] * (y.ndim - 2)))
    return cast(y if is_batch else y.reshape(y.shape[1:]), dtype)


@low_precision
def conv(
    rank: int,
    /,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: ShapeLike = 1,
    padding: ShapeLike | str = 0,
    dilation: ShapeLike = 1,
    groups: int = 1,
) -> Array:
    """The cross-correlation of the input with `weight`, `(out_channels, in_channels / groups, *kernel_size)`.

    The input is `(batch, channels, *spatial)`, or one example. `padding` may be `"same"` or `"valid"`.

    >>> F.conv2d(mg.ones((1, 2, 3)), mg.ones((1, 1, 2, 2)), padding="same").tolist()
    [[[4.0, 4.0, 2.0], [2.0, 2.0, 1.0]]]
    """
    name = f"conv{rank}d"
    x, weight = _operands(name, rank, input, weight, groups, transposed=False)
    window = _window(name, rank, weight.shape[2:], stride, dilation)
    widths = _widths(name, padding, window)
    check_fit(name, window, x.shape, widths)
    return _apply(name, Convolution(window.stride, widths, window.dilation, int(groups)), x, weight, bias)


def _least_output(window: Unfold, widths: Widths, shape: Shape) -> Shape:
    """The size of a transposed convolution's result without `output_padding`."""
    axes = zip(shape[-window.rank :], window.stride, window.span, widths)
    return tuple([(length - 1) * stride + span - sum(pair) for length, stride, span, pair in axes])


@low_precision
def conv_transpose(
    rank: int,
    /,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: ShapeLike = 1,
    padding: ShapeLike = 0,
    output_padding: ShapeLike = 0,
    groups: int = 1,
    dilation: ShapeLike = 1,
) -> Array:
    """A convolution's gradient for its input. `weight` is `(in_channels, out_channels / groups, *kernel_size)`.

    A strided convolution maps several input sizes to one; `output_padding` says which of them to come back to.
    """
    name = f"conv_transpose{rank}d"
    x, weight = _operands(name, rank, input, weight, groups, transposed=True)
    window = _window(name, rank, weight.shape[2:], stride, dilation)
    widths = _widths(name, per_axis(name, "padding", padding, rank, 0), window)
    extra = per_axis(name, "output_padding", output_padding, rank, 0)
    if any(lenient(more >= max(steps)) for more, *steps in zip(extra, window.stride, window.dilation)):
        raise ValueError(f"{name}: output_padding {extra} must be less than the stride {stride} or dilation {dilation}")
    spatial = tuple([least + more for least, more in zip(_least_output(window, widths, x.shape), extra)])
    if any_below(spatial, 1):
        raise ValueError(f"{name}: padding {padding} leaves nothing of the result for an input of shape {x.shape}")
    # Each whole stride of output padding adds one more window, whose input is zero.
    x = padded(x, tuple([(0, more // step) for more, step in zip(extra, window.stride)]))
    op = TransposedConvolution(window.stride, widths, window.dilation, int(groups), spatial)
    return _apply(name, op, x, weight, bias)


conv1d, conv2d, conv3d = (with_rank(conv, rank) for rank in (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = (with_rank(conv_transpose, rank) for rank in (1, 2, 3))


class _Conv(Module):
    _rank: ClassVar[int]
    _transposed: ClassVar[bool] = False
    weight: Parameter
    bias: Parameter | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: ShapeLike,
        stride: ShapeLike = 1,
        padding: ShapeLike | str = 0,
        dilation: ShapeLike = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: str | None = None,
        dtype: DTypeLike = None,
    ) -> None:
        super().__init__()
        name, rank = type(self).__name__, self._rank
        (self.in_channels,) = per_axis(name, "in_channels", in_channels, 1, 0)
        (self.out_channels,) = per_axis(name, "out_channels", out_channels, 1, 0)
        (self.groups,) = per_axis(name, "groups", groups, 1)
        if in_channels % groups or out_channels % groups:
            raise ValueError(f"{name}: groups={groups} must divide the channels, {in_channels} and {out_channels}")
        modes = ["zeros"] if self._transposed else ["zeros", *PADDING_MODES]
        if padding_mode not in modes:
            raise ValueError(f"{name}: padding_mode must be one of {modes}, not {padding_mode!r}")
        window = _window(name, rank, kernel_size, stride, dilation)
        widths = _widths(name, padding, window)
        self.kernel_size, self.stride, self.dilation = window.size, window.stride, window.dilation
        self.padding: Any = padding if isinstance(padding, str) else tuple([before for before, _ in widths])
        self.padding_mode, self.output_padding = padding_mode, (0,) * rank

        whole, grouped = (in_channels, out_channels) if self._transposed else (out_channels, in_channels)
        shape = (whole, grouped // groups, *window.size)
        add_parameters(self, device, dtype, weight=shape, bias=(out_channels,) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Reinitialize the weight and the bias, uniform within `1 / sqrt(weight[0].size)` of zero."""
        init_uniform(math.prod(self.weight.shape[1:]), [self.weight, self.bias])

    def forward(self, input: Any) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            widths = _widths(type(self).__name__, padding, Unfold(self.kernel_size, self.stride, self.dilation))
            input = spatial_input(type(self).__name__, input, self._rank)
            input, padding = pad(input, sum(reversed(widths), ()), self.padding_mode), 0
        function = (conv1d, conv2d, conv3d)[self._rank - 1]
        return function(input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)

    def extra_repr(self) -> str:
        zeros, ones = (0,) * self._rank, (1,) * self._rank
        parts = [f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, stride={self.stride}"]
        parts += non_defaults(self, padding=zeros, dilation=ones, output_padding=zeros, groups=1)
        if self.bias is None:
            parts.append("bias=False")
        return ", ".join(parts + non_defaults(self, padding_mode="zeros"))


class Conv1d(_Conv):
    """`F.conv1d` with a weight and a bias of its own. The options are those of `Conv2d`."""

    _rank = 1


class Conv2d(_Conv):
    """`F.conv2d` with a weight and a bias of its own.

    `padding_mode` is `"zeros"`, `"reflect"`, `"replicate"` or `"circular"`.

    >>> nn.Conv2d(3, 8, 3, stride=2, padding=1)(mg.ones((5, 3, 32, 32))).shape
    (5, 8, 16, 16)
    """

    _rank = 2


class Conv3d(_Conv):
    """`F.conv3d` with a weight and a bias of its own. The options are those of `Conv2d`."""

    _rank = 3


class _ConvTranspose(_Conv):
    _transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: ShapeLike,
        stride: ShapeLike = 1,
        padding: ShapeLike = 0,
        output_padding: ShapeLike = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: ShapeLike = 1,
        padding_mode: str = "zeros",
        device: str | None = None,
        dtype: DTypeLike = None,
    ) -> None:
        padding = per_axis(type(self).__name__, "padding", padding, self._rank, 0)
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, padding_mode, device, dtype
        )
        self.output_padding = per_axis(type(self).__name__, "output_padding", output_padding, self._rank, 0)

    def forward(self, input: Any, output_size: ShapeLike | None = None) -> Tensor:
        extra = self.output_padding if output_size is None else self._output_padding_for(input, output_size)
        function = (conv_transpose1d, conv_transpose2d, conv_transpose3d)[self._rank - 1]
        return function(input, self.weight, self.bias, self.stride, self.padding, extra, self.groups, self.dilation)

    @shape_rule
    def _output_padding_for(self, input: Any, output_size: ShapeLike) -> Shape:
        name, window = type(self).__name__, Unfold(self.kernel_size, self.stride, self.dilation)
        shape, sizes = spatial_input(name, input, self._rank).shape, as_integers(name, "output_size", output_size)
        least = _least_output(window, _widths(name, self.padding, window), shape)
        extra = tuple([size - low for size, low in zip(sizes[-self._rank :], least)])
        if len(sizes) not in (self._rank, len(shape)) or not all(0 <= e < s for e, s in zip(extra, self.stride)):
            most = tuple([low + stride - 1 for low, stride in zip(least, self.stride)])
            raise ValueError(f"{name}: for shape {shape}, output_size must be from {least} to {most}, not {sizes}")
        return extra


class ConvTranspose1d(_ConvTranspose):
    """`F.conv_transpose1d` with a weight and a bias of its own. A call may give the `output_size`."""

    _rank = 1


class ConvTranspose2d(_ConvTranspose):
    """`F.conv_transpose2d` with a weight and a bias of its own. A call may give the `output_size`.

    >>> nn.ConvTranspose2d(8, 3, 3, stride=2, padding=1)(mg.ones((5, 8, 16, 16)), output_size=(32, 32)).shape
    (5, 3, 32, 32)
    """

    _rank = 2


class ConvTranspose3d(_ConvTranspose):
    """`F.conv_transpose3d` with a weight and a bias of its own. A call may give the `output_size`."""

    _rank = 3
