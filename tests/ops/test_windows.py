"""Convolution, pooling, resampling and padding against PyTorch, over their options."""

import itertools
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from peers import torch

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn
from minigrad.ops.neural import convolution


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def crossed(limit=None, **options):
    """Every combination of the options, or a fixed sample of them."""
    every = [dict(zip(options, values)) for values in itertools.product(*options.values())]
    return [every[at] for at in np.random.default_rng(0).permutation(len(every))[:limit]]


def agree(ours, theirs, x, label, **arguments):
    """Whether PyTorch takes `x`. If so, results and gradients must agree; if not, we must refuse too."""
    given, reference = mg.tensor(x, requires_grad=True), torch.tensor(x, requires_grad=True)
    try:
        with warnings.catch_warnings(action="ignore"):
            expected = theirs(reference, **arguments)
    except (RuntimeError, ValueError):
        with pytest.raises(ValueError):
            ours(given, **arguments)
        return False
    y, tolerance = ours(given, **arguments), 1e-10 if x.dtype == float else 1e-4
    if isinstance(y, tuple):
        assert_array_equal(y[1].numpy(), expected[1].numpy(), f"{label}", strict=True)
        y, expected = y[0], expected[0]
    pairs = [(given, reference)]
    if isinstance(ours, nn.Module):
        pairs += zip(ours.parameters(), theirs.parameters(), strict=True)
    grad = normal(*expected.shape).astype(x.dtype)
    assert y.shape == expected.shape, label
    y.backward(grad)
    expected.backward(torch.tensor(grad))
    for a, b in [(y, expected), *[(a.grad, b.grad) for a, b in pairs]]:
        assert_allclose(a.numpy(), b.detach().numpy(), tolerance, tolerance, err_msg=f"{label}", strict=True)
    return True


def layers_agree(name, x, call=None, **options):
    try:
        theirs = getattr(torch.nn, name)(**options).double()
    except ValueError:
        with pytest.raises(ValueError):
            getattr(nn, name)(**options)
        return False
    ours = getattr(nn, name)(**options, **({"dtype": "float64"} if "Conv" in name else {}))
    ours.load_state_dict({key: value.numpy() for key, value in theirs.state_dict().items()})
    assert repr(ours) == repr(theirs)
    return agree(ours, theirs, x, (x.shape, options), **call or {})


def most_agree(name, shapes, combinations):
    taken = [
        layers_agree(name, normal(*shape), **options) for options, shape in zip(combinations, itertools.cycle(shapes))
    ]
    assert np.mean(taken) > 0.4


SIGNALS = [(2, 4, 9), (4, 7), (17, 4, 6), (0, 4, 8), (1, 4, 3)]
IMAGES = [(2, 4, 7, 6), (4, 5, 8), (17, 4, 6, 5), (0, 4, 6, 6), (1, 4, 2, 3)]
VOLUMES = [(2, 4, 5, 4, 6), (4, 4, 5, 4), (9, 4, 4, 3, 4)]
CHANNELS = {"in_channels": [4], "out_channels": [4, 8], "groups": [1, 2, 4], "bias": [True, False]}
BOTH = [False, True]


def settings(rank, **options):
    """The options, without the pairs unless there are two axes."""
    return {key: [v for v in values if rank == 2 or not isinstance(v, tuple)] for key, values in options.items()}


def geometry(rank, *paddings):
    return settings(rank, kernel_size=[1, 2, 3, (3, 2)], stride=[1, 2, 3, (1, 2)], padding=[0, 1, (1, 0), *paddings])


each_rank = pytest.mark.parametrize(
    ("rank", "shapes"), [(1, SIGNALS), (2, IMAGES), (3, VOLUMES)], ids=["1d", "2d", "3d"]
)


@pytest.fixture(params=[pytest.param("one tile", marks=pytest.mark.large), "many tiles"])
def tiles(request, monkeypatch):
    if request.param == "many tiles":
        monkeypatch.setattr("minigrad.ops.neural.im2col.TILE", 1)
        monkeypatch.setattr("minigrad.ops.neural.im2col.TILE_WINDOWS", 7)
        monkeypatch.setattr("minigrad.ops.neural.im2col.LONG_ROW", 1)
        monkeypatch.setattr(convolution, "_plan", convolution.Im2col)  # past the cache


@each_rank
def test_convolution(rank, shapes, tiles):
    options = geometry(rank, 3, "same", "valid") | settings(rank, dilation=[1, 2, (2, 1)])
    modes = ["zeros", "zeros", "reflect", "replicate", "circular"]
    most_agree(f"Conv{rank}d", shapes, crossed(80, **CHANNELS, **options, padding_mode=modes))


@each_rank
def test_transposed_convolution(rank, shapes, tiles):
    options = geometry(rank, 2) | settings(rank, dilation=[1, 2, (3, 1)], output_padding=[0, 1, (1, 0)])
    # PyTorch checks nothing for an empty batch.
    most_agree(f"ConvTranspose{rank}d", shapes[:3], crossed(60, **CHANNELS, **options))


@pytest.mark.parametrize("name", ["Conv2d", "ConvTranspose2d"])
def test_long_rows_share_their_windows(name, tiles):
    """The second shape also has examples that lie whole pages apart."""
    options = crossed(groups=[1, 4], kernel_size=[3, (4, 1)], stride=[1, 2, (2, 1)], padding=[1], out_channels=[4])
    for shape, each in itertools.product([(3, 4, 37, 50), (8, 4, 16, 16)], options):
        assert layers_agree(name, normal(*shape), in_channels=4, **each)


@pytest.mark.parametrize(
    ("size", "fits"), [((9, 13), True), ((2, 4, 10, 15), True), ((8, 13), False), ((9, 16), False)]
)
def test_output_size(size, fits):
    options = {"in_channels": 4, "out_channels": 4, "kernel_size": 3, "stride": (2, 3), "padding": 1}
    assert layers_agree("ConvTranspose2d", normal(2, 4, 5, 5), {"output_size": size}, **options) == fits


@each_rank
def test_max_pooling(rank, shapes):
    options = geometry(rank) | settings(rank, dilation=[1, 2], ceil_mode=BOTH, return_indices=BOTH)
    combinations = [each for each in crossed(120, **options) if each["dilation"] == 1 or each["padding"] == 0]
    most_agree(f"MaxPool{rank}d", shapes, combinations)


@pytest.mark.parametrize("values", [[0, 1], [0, 1, np.inf], [0, np.nan], [-np.inf], [-np.inf, np.nan, 1]], ids=str)
@pytest.mark.parametrize("window", [(2, 2, 0), (3, 2, 1), (13, 1, 6)], ids=str)
def test_ties_and_nan_in_max_pooling(values, window):
    x = np.random.default_rng(0).choice(np.array(values, float), (2, 2, 5, 6))
    theirs = torch.nn.MaxPool2d(*window, return_indices=True)

    def ours(x):
        return F.max_pool2d(x, *window, return_indices=True)

    for function in ours, mg.vmap(ours):
        assert agree(function, theirs, x, window)


def test_the_compiled_gradient_breaks_ties_alike():
    x = np.random.default_rng(0).choice(np.float32([0, 0, 0, 1, 1, -np.inf, np.nan]), (2, 2, 5, 6))
    gradient = mg.grad(lambda x: F.max_pool2d(x, 3, 2, 1).sum())
    assert_array_equal(mg.jit(gradient, strict=True)(mg.tensor(x)).numpy(), gradient(x).numpy())


def test_an_infinite_gradient_reaches_only_the_maximum():
    x = mg.tensor([[0.0, -1.0, 1.0, 2.0]], requires_grad=True)
    assert mg.gradients(mg.sqrt(F.max_pool1d(x, 2))[0, 0], x)[0].tolist() == [[np.inf, 0, 0, 0]]


@each_rank
def test_average_pooling(rank, shapes):
    options = geometry(rank) | {"ceil_mode": BOTH, "count_include_pad": BOTH}
    options |= {"divisor_override": [None, None, 5]} if rank > 1 else {}
    most_agree(f"AvgPool{rank}d", shapes, crossed(100, **options))


def test_large_windows():
    assert layers_agree("AvgPool2d", normal(1, 2, 15, 16), kernel_size=14, stride=1)


@each_rank
def test_adaptive_pooling(rank, shapes):
    sizes = settings(rank, output_size=[1, 2, 3, 4, 11, (None, 2), (1, 3), (7, 6)])["output_size"]
    for shape, size in itertools.product(shapes, sizes):
        assert layers_agree(f"AdaptiveAvgPool{rank}d", normal(*shape), output_size=size)


@pytest.mark.parametrize(
    ("mode", "rank"),
    [*itertools.product(["nearest", "nearest-exact", "area"], [1, 2]), ("linear", 1), ("bilinear", 2), ("bicubic", 2)],
)
def test_upsampling(mode, rank):
    targets = crossed(**settings(rank, size=[1, 3, 7, 14, 23, (7, 2)]))
    targets += crossed(
        **settings(rank, scale_factor=[0.6, 1, 1.7, 2, 3, (1.3, 2.5)]), recompute_scale_factor=[None, True]
    )
    for target, corners in itertools.product(targets, BOTH if "linear" in mode or "cubic" in mode else [None]):
        x = normal(2, 2, *(7, 6)[:rank]).astype(np.float32)
        assert layers_agree("Upsample", x, **target, mode=mode, align_corners=corners)


@pytest.mark.parametrize("factor", [1.1, 2.1, (1.19, 2.3), (3.1, 0.9)])
def test_a_side_of_an_image_is_kept_or_doubled_evenly(factor):
    assert layers_agree("Upsample", normal(1, 2, 5, 5).astype(np.float32), scale_factor=factor)


@pytest.mark.parametrize("name", ["MaxPool2d", "AvgPool2d"])
def test_an_empty_stride_is_the_kernel_size(name):
    assert layers_agree(name, normal(2, 5, 7), kernel_size=(2, 3), stride=[])


def test_trilinear_upsampling():
    assert layers_agree("Upsample", normal(1, 2, 3, 2, 4), scale_factor=1.5, mode="trilinear")


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_padding(mode):
    options = {"mode": mode, "value": 1.5 if mode == "constant" else None}
    widths = [(0, 0), (1, 2), (3, 0), (4, 1), (5, 0), (-1, 2), (2, -1), (-1, -1), (1, 0, 2, 1), (0, -1, -1, 1), (1,)]
    taken = [agree(F.pad, torch.nn.functional.pad, normal(2, 3, 4), pad, pad=pad, **options) for pad in widths]
    assert sum(taken) >= 8


@pytest.mark.parametrize("layer", [name for name in nn.__all__ if name.startswith("Conv")])
def test_autocast_lowers_convolutions(layer):
    with mg.autocast(mg.float16):
        assert getattr(nn, layer)(2, 2, 1)(mg.ones((2,) * (int(layer[-2]) + 1))).dtype == mg.float16


def test_first_weights_are_spread_as_in_pytorch():
    for layer, fan_in in (nn.Conv2d(8, 400, 3, groups=2), 4 * 9), (nn.ConvTranspose2d(8, 400, 3), 400 * 9):
        for parameter in layer.parameters():
            assert 0.95 < abs(parameter).max().item() * fan_in**0.5 <= 1.0001


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nn.Conv2d(4, 2, 3)(x), r"needs 4 channels along axis 1, but the input has shape \(2, 3, 5, 5\)"),
        (lambda x: nn.Conv1d(3, 2, 3)(x), r"conv1d: the input must be \(batch, channels, length\)"),
        (lambda x: nn.Conv2d(3, 2, 3, dilation=3)(x), r"spans \(7, 7\).* only \(5, 5\)"),
        (lambda x: nn.Conv2d(3, 2, 3, groups=2), "groups=2 must divide"),
        (lambda x: nn.Conv2d(3, 2, 3, stride=0), "stride must be at least 1"),
        (lambda x: nn.Conv2d(3, 2, (3, 3, 3)), "kernel_size must be one integer or 2"),
        (lambda x: nn.ConvTranspose2d(3, 2, 3, padding_mode="reflect"), "padding_mode must be"),
        (lambda x: F.conv2d(x, mg.ones((2, 3, 1, 1)), mg.ones(1)), "does not fit 2 output channels"),
        (lambda x: F.conv2d(x, mg.ones((2, 3, 1))), "with 4 axes"),
        (lambda x: F.conv_transpose2d(x, mg.ones((3, 1, 1, 1)), padding=3), "leaves nothing"),
        (lambda x: F.avg_pool2d(x, 2, divisor_override=0), "cannot be 0"),
        (lambda x: F.interpolate(x), "either size or scale_factor"),
        (lambda x: F.interpolate(x, 3, mode="linear"), "1 spatial axes"),
        (lambda x: F.interpolate(x, 3, align_corners=True), "align_corners is for"),
        (lambda x: F.interpolate(x, scale_factor=0.1), "does not fit"),
        (lambda x: F.pad(x, (1, 1), "edge"), "replicate"),
    ],
)
def test_errors_name_the_fault(call, message):
    with pytest.raises(ValueError, match=message):
        call(mg.ones((2, 3, 5, 5)))
