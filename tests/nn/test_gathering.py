"""Padding, adaptive maxima, grids, bags and the CTC loss, with their options crossed against PyTorch."""

import itertools

import numpy as np
import pytest
from jit_checks import assert_same, strict, way
from numpy.testing import assert_allclose
from peers import torch

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn

rng = np.random.default_rng(0)
VOLUMES, TABLE, LOGITS = rng.normal(size=(2, 2, 3, 4, 5)), rng.normal(size=(6, 3)), rng.normal(size=(7, 5, 4))
IMAGES = VOLUMES[:, :, 0]
TARGETS = np.array([[1, 1, 2, 3], [3, 2, -7, 99], [0, 0, 0, 0], [2, 2, 2, 2], [1, 2, 1, 0]])
STEPS, LENGTHS = np.array([7, 4, 3, 6, 3]), np.array([4, 2, 0, 4, 3])  # the fourth has too few steps


def outcome(lib, function, *arrays):
    """The results of `function(lib.nn, *tensors)`, and the gradients."""
    tensors = [lib.tensor(x, requires_grad=x.dtype.kind == "f") for x in map(np.array, arrays)]
    results = function(lib.nn, *tensors)
    results = results if isinstance(results, tuple) else (results,)
    (results[0] + 1).sin().sum().backward()
    return [x.detach().numpy() for x in (*results, *[x.grad for x in tensors if x.requires_grad])]


def assert_as_in_pytorch(function, *arrays):
    for ours, theirs in zip(outcome(mg, function, *arrays), outcome(torch, function, *arrays), strict=True):
        assert_allclose(ours, theirs, rtol=1e-9, atol=1e-11, strict=True)


@pytest.mark.parametrize("name", [name for name in nn.__all__ if "Pad" in name])
def test_padding_layers(name):
    rank, value = int(name[-2]), [2.5] * name.startswith("Constant")
    for padding in 2, (1, 2, 0, 1, 2, 0)[: 2 * rank]:
        assert repr(getattr(nn, name)(padding, *value)) == repr(getattr(torch.nn, name)(padding, *value))
        x = VOLUMES[(0,) * (3 - rank)]
        assert_as_in_pytorch(lambda nn, x, padding=padding: getattr(nn, name)(padding, *value)(x), x)


@pytest.mark.parametrize("size", [(3,), (7,), (1, 1), (3, None), (2, 2), (2, 3, 4)], ids=str)
def test_adaptive_maxima_with_ties(size):
    x = np.round(VOLUMES[(0,) * (3 - len(size))])
    assert_as_in_pytorch(lambda nn, x: getattr(nn, f"AdaptiveMaxPool{len(size)}d")(size, True)(x), x)


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align", [False, True])
def test_grid_sample(mode, padding, align):
    for x in [IMAGES, IMAGES[:, :, :1, :2], VOLUMES][: 2 if mode == "bicubic" else 3]:
        grid = np.random.default_rng(1).normal(0, 2, (2, *[3] * (x.ndim - 3), 9, x.ndim - 2))
        grid[0, ..., :3, 0] = -1, 0, 1
        assert_as_in_pytorch(lambda nn, x, grid: nn.functional.grid_sample(x, grid, mode, padding, align), x, grid)


def test_points_that_are_not_finite():
    grid = mg.tensor([[[[np.inf, 0], [-1e30, 0], [np.nan, 0]]]])
    for mode in "bilinear", "nearest", "bicubic":
        assert_allclose(F.grid_sample(mg.ones((1, 1, 2, 2)), grid, mode).ravel(), [0, 0, np.nan])
        assert_allclose(F.grid_sample(mg.ones((1, 1, 2, 2)), grid, mode, "border").ravel(), [1, 1, np.nan], 1e-6)


@pytest.mark.filterwarnings("ignore:Since version 1.3.0")
@pytest.mark.parametrize("size", [(2, 1, 3, 4), (2, 5, 2, 1, 3)], ids=str)
@pytest.mark.parametrize("align", [False, True])
def test_affine_grid(size, align):
    theta = VOLUMES[0, :, : len(size) - 2, : len(size) - 1, 0]
    assert_as_in_pytorch(lambda nn, theta: nn.functional.affine_grid(theta, size, align), theta)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags(mode):
    indices = [1, 5, 5, 0, 3, 2, 5, 4]
    for offsets, last, padding in itertools.product([[0, 0, 3, 6, 7, 8], [0, 8]], [False, True], [None, -1]):
        options = {"mode": mode, "include_last_offset": last, "padding_idx": padding}
        bags = lambda nn, *x, options=options: nn.functional.embedding_bag(*x, **options)  # noqa: E731
        assert_as_in_pytorch(bags, indices, np.round(TABLE), offsets)


def test_weighted_and_pretrained_bags():
    def weighted(nn, table, indices, weights):
        return (
            nn.EmbeddingBag.from_pretrained(table, max_norm=1.0, mode="sum")(indices, None, weights) + table.sum() * 0
        )

    assert_as_in_pytorch(weighted, TABLE, [[1, 1, 0], [5, 2, 3]], TABLE[:2])


def ctc(nn, logits, *rest, **options):
    return nn.CTCLoss(**options)(nn.functional.log_softmax(logits, -1), *rest)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_ctc_loss(reduction):
    def loss(*arguments):
        return ctc(*arguments, reduction=reduction, zero_infinity=True)

    assert_as_in_pytorch(loss, LOGITS, TARGETS, STEPS, LENGTHS)
    assert_as_in_pytorch(loss, LOGITS, TARGETS[np.arange(4) < LENGTHS[:, None]], STEPS, LENGTHS)
    assert_as_in_pytorch(lambda *x: ctc(*x, blank=3, reduction=reduction), LOGITS[:, 0], [0, 2, 2], 6, 3)


def test_a_target_that_cannot_be_aligned_is_infinite_and_harms_no_gradient():
    x = mg.tensor(LOGITS, requires_grad=True)
    losses = ctc(nn, x, TARGETS, STEPS, LENGTHS, reduction="none")
    losses.sum().backward()
    assert mg.isinf(losses).tolist() == [False, False, False, True, False]
    assert mg.isfinite(x.grad).all() and not x.grad[:, 3].any()


WHOLE = {
    "ctc": (lambda *x: ctc(nn, *x, zero_infinity=True), LOGITS, TARGETS, STEPS, LENGTHS),
    "ctc, concatenated": (lambda *x: ctc(nn, *x), LOGITS[:, :2], [1, 2, 2, 3], [7, 5], [3, 1]),
    "bags": (lambda table, x, offsets: F.embedding_bag(x, table, offsets, mode="max"), TABLE, [1, 2, 4], [0, 2, 2]),
    "grid": (
        lambda theta, x: F.grid_sample(x, F.affine_grid(theta, x.shape), "bicubic", "reflection"),
        LOGITS[:2, :2, :3],
        IMAGES,
    ),
    "maxima": (lambda x: F.adaptive_max_pool2d(x, 3), IMAGES),
}


@pytest.mark.large
@pytest.mark.native
@pytest.mark.parametrize("name", WHOLE)
def test_they_are_native_also_under_vmap(name):
    function, *arrays = WHOLE[name]
    function, tensors = mg.value_and_grad(lambda *x, f=function: f(*x).sin().sum()), list(map(mg.tensor, arrays))
    expected, twice = function(*tensors), [mg.stack([x, x]) for x in tensors]
    for each, given in (function, tensors), (mg.vmap(function), twice):
        jitted = strict(each)
        for _ in range(2):
            found = jitted(*given)
            assert_same(found if given is tensors else tuple(x[1] for x in found), expected, 1e-9, 1e-11)
        assert way(jitted) == "whole" and "NumPy" not in jitted.explain()


def test_on_a_gpu(gpu):
    for function, *arrays in WHOLE.values():
        found, expected = (function(*[mg.tensor(x, device=device) for x in arrays]) for device in (gpu, "cpu"))
        assert_same(found.to("cpu"), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.ReflectionPad2d((1, 1)), "one integer or 4"),
        (lambda: nn.ReflectionPad1d(1)(VOLUMES), "length"),
        (lambda: F.unfold(IMAGES, 5), "smaller kernel"),
        (lambda: F.fold(LOGITS, (3, 3), 2), r"channels \* 4, 4\)"),
        (lambda: F.pixel_shuffle(IMAGES, 2), "does not divide the 2 channels"),
        (lambda: F.pixel_unshuffle(IMAGES, 2), "does not divide the height"),
        (lambda: F.grid_sample(IMAGES, IMAGES), "rows, columns, 2"),
        (lambda: F.grid_sample(IMAGES, IMAGES[..., :2], padding_mode="reflect"), "reflection"),
        (lambda: F.affine_grid(LOGITS[:1, :2, :3], IMAGES.shape), "theta"),
        (lambda: F.embedding_bag([1, 2], TABLE), "offsets"),
        (lambda: F.embedding_bag([1, 2], TABLE, [1]), "start at 0.*one is 1"),
        (lambda: F.embedding_bag([1, 2], TABLE, [0, 2, 1]), "never fall.*one is 1"),
        (lambda: F.embedding_bag([1, 2], TABLE, [0, 3]), "one is 3"),
        (lambda: F.embedding_bag([[1]], TABLE, per_sample_weights=[[1.0]]), "mode='sum'"),
        (lambda: F.ctc_loss(LOGITS, TARGETS, STEPS + 1, LENGTHS), "input_lengths has 8"),
        (lambda: F.ctc_loss(LOGITS, TARGETS, STEPS[:2], LENGTHS), "each of 5 sequences"),
        (lambda: F.ctc_loss(LOGITS, TARGETS, STEPS, LENGTHS, blank=3), "label 3"),
        (lambda: F.ctc_loss(LOGITS, TARGETS.ravel(), STEPS, LENGTHS), "add up to 13"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
