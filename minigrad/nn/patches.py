"""Moving the patches of an image into channels, and back: `unfold`, `fold` and the pixel shuffles."""

import math
from typing import Any

from ..core.op import Array
from ..core.sizes import lenient
from ..ops.arrays import window
from ..ops.arrays.shape import moveaxis
from ..ops.base.axes import ShapeLike, as_integer
from ..ops.base.operands import copy, operand
from ..tensors.public import public
from .layer_helpers import FunctionLayer
from .spatial import check_fit, per_axis, spatial_input


def _sliding(
    name: str, kernel_size: ShapeLike, dilation: ShapeLike, padding: ShapeLike, stride: ShapeLike
) -> tuple[window.Unfold, window.Widths]:
    settings = {"kernel_size": kernel_size, "stride": stride, "dilation": dilation}
    op = window.Unfold(*[per_axis(name, what, value, 2) for what, value in settings.items()])
    return op, tuple([(width, width) for width in per_axis(name, "padding", padding, 2, 0)])


@public
def unfold(
    input: Any, kernel_size: ShapeLike, dilation: ShapeLike = 1, padding: ShapeLike = 0, stride: ShapeLike = 1
) -> Array:
    """The patches of images, as columns (im2col): the shape is `(batch, channels * kernel elements, patches)`.

    >>> F.unfold([[[1, 2, 3]]], (1, 2)).tolist()
    [[1, 2], [2, 3]]
    """
    x, (op, widths) = spatial_input("unfold", input, 2), _sliding("unfold", kernel_size, dilation, padding, stride)
    check_fit("unfold", op, x.shape, widths)
    patches = moveaxis(op(window.padded(x, widths)), (-2, -1), (-4, -3))
    return copy(patches).reshape(*x.shape[:-3], math.prod(patches.shape[-5:-2]), math.prod(patches.shape[-2:]))


@public
def fold(
    input: Any,
    output_size: ShapeLike,
    kernel_size: ShapeLike,
    dilation: ShapeLike = 1,
    padding: ShapeLike = 0,
    stride: ShapeLike = 1,
) -> Array:
    """Images of `output_size` from the columns that `unfold` gives (col2im). Where patches overlap, they add up."""
    x, (op, widths) = operand(input), _sliding("fold", kernel_size, dilation, padding, stride)
    check_fit("fold", op, size := per_axis("fold", "output_size", output_size, 2), widths)
    counts, area = op.positions(whole := window.extended(size, widths)), math.prod(op.size)
    if x.ndim not in (2, 3) or lenient(x.shape[-2] % area) or lenient(x.shape[-1] != math.prod(counts)):
        raise ValueError(f"fold: the input must be ([batch,] channels * {area}, {math.prod(counts)}), not {x.shape}")
    patches = moveaxis(x.reshape(*x.shape[:-2], x.shape[-2] // area, *op.size, *counts), (-4, -3), (-2, -1))
    return copy(window.cropped(window.Fold(op.size, op.stride, op.dilation, whole)(patches), widths))


def _images_and_factor(name: str, input: Any, factor: int) -> tuple[Array, int]:
    x, factor = operand(input), as_integer(name, "the factor", factor)
    if x.ndim < 3 or factor < 1:
        raise ValueError(
            f"{name} needs (..., channels, height, width) and a positive factor, not {x.shape} and {factor}"
        )
    return x, factor


@public
def pixel_shuffle(input: Any, upscale_factor: int) -> Array:
    """`(..., channels * r * r, height, width)` as `(..., channels, height * r, width * r)`, for the factor `r`."""
    x, r = _images_and_factor("pixel_shuffle", input, upscale_factor)
    *batch, channels, height, width = x.shape
    if lenient(channels % (r * r)):
        raise ValueError(f"pixel_shuffle: {r}**2 does not divide the {channels} channels of shape {x.shape}")
    blocks = moveaxis(x.reshape(*batch, channels // (r * r), r, r, height, width), (-4, -3), (-3, -1))
    return copy(blocks).reshape(*batch, channels // (r * r), height * r, width * r)


@public
def pixel_unshuffle(input: Any, downscale_factor: int) -> Array:
    """The inverse of `pixel_shuffle`."""
    x, r = _images_and_factor("pixel_unshuffle", input, downscale_factor)
    *batch, channels, height, width = x.shape
    if lenient(height % r) or lenient(width % r):
        raise ValueError(f"pixel_unshuffle: {r} does not divide the height and width of shape {x.shape}")
    blocks = moveaxis(x.reshape(*batch, channels, height // r, r, width // r, r), (-3, -1), (-4, -3))
    return copy(blocks).reshape(*batch, channels * r * r, height // r, width // r)


class Unfold(FunctionLayer):
    """`F.unfold` as a layer."""

    _function = unfold

    def __init__(
        self, kernel_size: ShapeLike, dilation: ShapeLike = 1, padding: ShapeLike = 0, stride: ShapeLike = 1
    ) -> None:
        super().__init__(kernel_size=kernel_size, dilation=dilation, padding=padding, stride=stride)


class Fold(FunctionLayer):
    """`F.fold` as a layer."""

    _function = fold

    def __init__(
        self,
        output_size: ShapeLike,
        kernel_size: ShapeLike,
        dilation: ShapeLike = 1,
        padding: ShapeLike = 0,
        stride: ShapeLike = 1,
    ) -> None:
        sizes = {"output_size": output_size, "kernel_size": kernel_size}
        super().__init__(**sizes, dilation=dilation, padding=padding, stride=stride)


class PixelShuffle(FunctionLayer):
    """`F.pixel_shuffle` as a layer."""

    _function = pixel_shuffle

    def __init__(self, upscale_factor: int) -> None:
        super().__init__(upscale_factor=upscale_factor)


class PixelUnshuffle(FunctionLayer):
    """`F.pixel_unshuffle` as a layer."""

    _function = pixel_unshuffle

    def __init__(self, downscale_factor: int) -> None:
        super().__init__(downscale_factor=downscale_factor)
