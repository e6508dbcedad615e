"""Training steps of convolutional networks."""

from typing import Any

from ..frameworks import Framework, Function
from .parts import Program, Sizes, classifier, conv_norm, labelled, normal, sequence


def resnet(fw: Framework, batch: int = 16, side: int = 32, widths: Sizes = (16, 32, 64)) -> Program:
    """ResNet-8."""
    relu = fw.F.relu

    def block(inputs: int, outputs: int, stride: int) -> Function:
        path = sequence(conv_norm(fw, inputs, outputs, 3, stride), relu, conv_norm(fw, outputs, outputs, 3))
        shortcut = conv_norm(fw, inputs, outputs, 1, stride) if stride > 1 else sequence()
        return lambda x: relu(path(x) + shortcut(x))

    stem, blocks = conv_norm(fw, 3, widths[0], 3), map(block, (widths[0], *widths), widths, (1, 2, 2))
    model = sequence(stem, relu, *blocks, lambda x: x.mean(fw.space), fw.linear(widths[-1], 10))
    return classifier(fw, model, "SGD", 0.01, momentum=0.9), labelled(10, batch, 3, side, side)


def mobilenet(fw: Framework, batch: int = 16, side: int = 32, widths: Sizes = (16, 24, 24, 40)) -> Program:
    """Three blocks of MobileNetV3."""
    F = fw.F

    def block(inputs: int, outputs: int, kernel: int, stride: int) -> Function:
        wide = 4 * inputs
        expand = sequence(conv_norm(fw, inputs, wide, 1), F.hardswish)
        depthwise = sequence(conv_norm(fw, wide, wide, kernel, stride, groups=wide), F.hardswish)
        excite = sequence(fw.conv(wide, inputs, 1), F.relu, fw.conv(inputs, wide, 1), F.hardsigmoid)
        project = conv_norm(fw, wide, outputs, 1)
        path = sequence(expand, depthwise, lambda x: x * excite(x.mean(fw.space, keepdims=True)), project)
        return path if stride > 1 else lambda x: x + path(x)

    stem, blocks = conv_norm(fw, 3, widths[0], 3, 2), map(block, widths, widths[1:], (3, 3, 5), (2, 1, 2))
    model = sequence(stem, F.hardswish, *blocks, lambda x: x.mean(fw.space), fw.linear(widths[-1], 10))
    return classifier(fw, model), labelled(10, batch, 3, side, side)


def unet(fw: Framework, batch: int = 8, side: int = 32, widths: Sizes = (16, 32, 64)) -> Program:
    """A denoiser with two levels: it comes up once by a transposed convolution, and once by upsampling."""
    top, middle, bottom = widths

    def block(inputs: int, outputs: int, stride: int = 1) -> Function:
        return sequence(fw.conv(inputs, outputs, 3, stride), fw.group_norm(4, outputs), fw.F.silu)

    down = block(3, top), block(top, middle, 2), sequence(block(middle, bottom, 2), block(bottom, bottom))
    widen, up = fw.conv_transpose(bottom, middle), block(2 * middle, top)
    head = sequence(block(2 * top, top), fw.conv(top, 3, 1))

    def loss(images: Any, noise: Any) -> Any:
        fine = down[0](0.8 * images + 0.6 * noise)
        coarse = down[1](fine)
        x = up(fw.xp.concatenate([widen(down[2](coarse)), coarse], fw.channel))
        return fw.F.mse_loss(head(fw.xp.concatenate([fw.upsample(x), fine], fw.channel)), noise)

    return fw.trainer(loss), lambda rng: tuple(normal(rng, 2, batch, 3, side, side))
