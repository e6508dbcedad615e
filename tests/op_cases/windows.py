"""Convolution, pooling and resampling. `test_windows.py` crosses their options against PyTorch."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import minigrad.nn.functional as F
from minigrad.ops.base.operands import cast, widen
from minigrad.ops.neural.convolution import ConvolutionWeightGradient
from minigrad.ops.neural.pooling import MaxPool, MaxPoolGradient, MaxPoolTangent

from .makers import FLOAT, Case, Data, N, op

SIGNALS, IMAGES = Data((N, 2, 5)), Data((N, 1, 3, 4))
VOLUMES, CUBE = Data((N, 1, 2, 2, 2)), Data((1, 1, 2, 2, 2), -1, 1)


def windows(x, size, stride=1, padding=0, fill=0):
    """`(batch, channels, positions, size)` along one axis."""
    return sliding_window_view(np.pad(x, [(0, 0), (0, 0), (padding,) * 2], constant_values=fill), size, 2)[
        :, :, ::stride
    ]


def squares(x):
    return sliding_window_view(x, (2, 2), (2, 3))


def whole(reduce, x):
    return reduce(x, (2, 3, 4), keepdims=True)


def conv1d(x, weight, bias, stride, padding):
    return np.einsum("ncpk,ock->nop", windows(x, weight.shape[2], stride, padding), weight) + bias[:, None]


def conv_transpose1d(y, weight, stride):
    spread = np.kron(y, np.eye(stride, dtype=y.dtype)[0])[:, :, : 1 - stride]
    return conv1d(spread, weight.swapaxes(0, 1)[..., ::-1], np.zeros(1), 1, weight.shape[2] - 1)


def conv_transpose2d(y, weight):
    return np.einsum("ncpqij,coij->nopq", squares(np.pad(y, [(0, 0)] * 2 + [(1, 1)] * 2)), weight[..., ::-1, ::-1])


def max_pool1d(x, size, stride, padding, return_indices):
    each = windows(x, size, stride, padding, -9)
    return each.max(-1), each.argmax(-1) + stride * np.arange(each.shape[2]) - padding


def weight_gradient(x, y):
    return cast(
        ConvolutionWeightGradient((1,), ((0, 0),), (1,), 1, (2,))(*[widen(part[:, :]) for part in (x, y)]), x.dtype
    )


def max_pool_gradient(grad, x):
    settings = (2,), (2,), (1,), ((0, 0),)
    return MaxPoolGradient(*settings)(grad, x, MaxPool(*settings)(x[:]))


def max_pool_tangent(tangent, x):
    settings = (2,), (2,), (1,), ((0, 0),)
    return MaxPoolTangent(*settings)(tangent, x, MaxPool(*settings)(x[:]))


def at_maxima(tangent, x):
    pairs = x.reshape(len(x[:]), 2, 2)
    return np.take_along_axis(tangent.reshape(pairs.shape), pairs.argmax(-1, keepdims=True), -1)[..., 0]


def routed(grad, x):
    pairs = x.reshape(len(x[:]), 2, 2)
    return (grad[..., None] * (pairs == pairs.max(-1, keepdims=True))).reshape(x.shape)


def doubled(x, **options):
    edged = np.pad(x, [(0, 0), (0, 0), (1, 1)], "edge")
    return 0.75 * x.repeat(2, 2) + 0.25 * np.stack([edged[..., :-2], edged[..., 2:]], -1).reshape(len(x), 2, 10)


def between(x, grid, align_corners):
    """A point among four pixels."""
    across, down = (np.stack([1 - grid[:, 0, 0, at], 1 + grid[:, 0, 0, at]], -1) / 2 for at in (0, 1))
    return np.einsum("ncij,ni,nj->nc", x, down, across)[..., None, None]


ENDS = np.array([[-0.5, 0.5], [0, 0], [1, 1]])  # of a row of two pixels

CASES = [
    op("conv1d", SIGNALS, Data((2, 2, 3), -1, 1), Data((2,)), stride=2, padding=1, ref=conv1d, **FLOAT),
    op(
        "conv2d",
        Data((N, 2, 2, 3)),
        Data((2, 1, 2, 2), -1, 1),
        groups=2,
        ref=lambda x, weight, groups: np.einsum("ncpqij,cij->ncpq", squares(x), weight[:, 0]),
        **FLOAT,
    ),
    op("conv_transpose1d", Data((N, 2, 2)), Data((2, 1, 3), -1, 1), stride=2, ref=conv_transpose1d, **FLOAT),
    op("conv_transpose2d", Data((N, 1, 1, 2)), Data((1, 2, 2, 2), -1, 1), ref=conv_transpose2d, **FLOAT),
    op("conv3d", VOLUMES, CUBE, ref=lambda x, weight: whole(np.sum, x * weight), **FLOAT),
    op("conv_transpose3d", Data((N, 1, 1, 1, 1)), CUBE, ref=lambda y, weight: whole(np.sum, y) * weight, **FLOAT),
    op("max_pool3d", VOLUMES, 2, ref=lambda x, size: whole(np.max, x), **FLOAT),
    op("avg_pool3d", VOLUMES, 2, ref=lambda x, size: whole(np.mean, x), **FLOAT),
    op("adaptive_avg_pool3d", VOLUMES, 1, ref=lambda x, size: whole(np.mean, x), **FLOAT),
    op("max_pool1d", SIGNALS, 3, stride=2, padding=1, return_indices=True, ref=max_pool1d),
    op("max_pool2d", IMAGES, 2, ref=lambda x, size: squares(x)[:, :, ::2, ::2].max((4, 5)), **FLOAT),
    op("avg_pool1d", SIGNALS, 3, 2, 1, ref=lambda *arguments: windows(*arguments).mean(-1)),
    op("avg_pool2d", IMAGES, 2, 1, ref=lambda x, size, stride: squares(x).mean((4, 5)), **FLOAT),
    op("adaptive_avg_pool1d", SIGNALS, 2, ref=lambda x, size: windows(x, 3, 2).mean(-1), **FLOAT),
    op("adaptive_avg_pool2d", IMAGES, 1, ref=lambda x, size: x.mean((2, 3), keepdims=True), **FLOAT),
    op("adaptive_max_pool1d", SIGNALS, 2, ref=lambda x, size: windows(x, 3, 2).max(-1), **FLOAT),
    op("adaptive_max_pool2d", IMAGES, 1, ref=lambda x, size: x.max((2, 3), keepdims=True), **FLOAT),
    op("adaptive_max_pool3d", VOLUMES, 1, ref=lambda x, size: whole(np.max, x), **FLOAT),
    Case("unfold", lambda x: F.unfold(x, (1, 2)), lambda x: windows(x[:, 0], 2)[:, 0].mT, [Data((N, 1, 1, 3))], "f"),
    op("fold", Data((N, 2, 2)), (1, 4), (1, 2), stride=2, ref=lambda x, *_, stride: x.mT.reshape(-1, 1, 1, 4), **FLOAT),
    op("pixel_shuffle", Data((N, 4, 1, 1)), 2, ref=lambda x, factor: x.reshape(-1, 1, 2, 2), **FLOAT),
    op("pixel_unshuffle", Data((N, 1, 2, 2)), 2, ref=lambda x, factor: x.reshape(-1, 4, 1, 1), **FLOAT),
    op("grid_sample", Data((N, 1, 2, 2)), Data((N, 1, 1, 2), -0.9, 0.9), align_corners=True, ref=between, **FLOAT),
    op("affine_grid", Data((1, 2, 3)), (1, 1, 1, 2), ref=lambda x, size: (x @ ENDS).mT[:, None], **FLOAT),
    op("interpolate", SIGNALS, scale_factor=2, mode="linear", ref=doubled, **FLOAT),
    Case(
        "convolution_weight_gradient",
        weight_gradient,
        lambda x, y: np.einsum("ncpk,nop->ock", windows(x, 2), y),
        [Data((N, 1, 3)), Data((N, 2, 2), -1, 1)],
        **FLOAT,
    ),
    Case("max_pool_gradient", max_pool_gradient, routed, [Data((N, 2)), Data((N, 4))], **FLOAT),
    Case("max_pool_tangent", max_pool_tangent, at_maxima, [Data((N, 4)), Data((N, 4))], **FLOAT),
]
