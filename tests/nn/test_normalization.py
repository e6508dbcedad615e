"""Normalization layers against PyTorch's, through training and evaluation."""

from itertools import permutations, product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from peers import torch

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn
from minigrad.ops.neural.row_sums import Pooled

TRACKING = {"affine": True, "track_running_stats": True}
LAYERS = [
    ("BatchNorm1d", (4,), {}, (5, 4)),
    ("BatchNorm1d", (4,), {"momentum": None, "affine": False}, (1, 4, 3)),
    ("BatchNorm1d", (4,), {"track_running_stats": False}, (5, 4)),
    ("BatchNorm2d", (4, 0.1, 0.3), {"bias": False}, (2, 4, 3, 2)),
    ("BatchNorm3d", (4,), {}, (2, 4, 1, 3, 2)),
    ("InstanceNorm3d", (4,), TRACKING, (4, 2, 1, 3)),
    ("InstanceNorm1d", (4,), {}, (4, 5)),
    ("InstanceNorm1d", (4,), TRACKING, (3, 4, 5)),
    ("InstanceNorm2d", (4,), {"momentum": None, **TRACKING}, (4, 2, 3)),
    ("InstanceNorm2d", (4,), {"affine": True}, (2, 4, 2, 3)),
    ("LayerNorm", (4,), {}, (4,)),
    ("LayerNorm", ([3, 4],), {"bias": False}, (2, 3, 4)),
    ("LayerNorm", (2500,), {"elementwise_affine": False}, (2, 2500)),
    ("RMSNorm", (4,), {}, (2, 3, 4)),
    ("RMSNorm", ((3, 4), 0.5, False), {}, (2, 3, 4)),
    ("GroupNorm", (2, 6), {}, (3, 6, 2, 2)),
    ("GroupNorm", (1, 6, 0.1, False), {}, (3, 6)),
]
EAGER, JIT = (lambda f: f), (lambda f: mg.jit(f, strict=True))
RUNS = [pytest.param(*row, EAGER, id=row[0]) for row in LAYERS]
RUNS += [  # compiling takes long, so of the quick tests only the one with a counter does it
    pytest.param(*row, JIT, id=f"{row[0]}-jit", marks=() if row is LAYERS[1] else pytest.mark.large) for row in LAYERS
]


def assert_same_state(ours, theirs):
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for a, b in zip(ours.state_dict().values(), theirs.state_dict().values()):
        assert_allclose(a.numpy(), b.numpy(), rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize(("name", "arguments", "options", "shape", "wrap"), RUNS)
def test_follows_pytorch(name, arguments, options, shape, wrap):
    ours, theirs = (getattr(library, name)(*arguments, **options) for library in (nn, torch.nn))
    assert repr(ours) == repr(theirs)
    assert_same_state(ours, theirs)
    rng = np.random.default_rng(0)
    for parameter in theirs.parameters():
        parameter.data = torch.tensor(rng.normal(size=parameter.shape), dtype=torch.float32)
    ours.load_state_dict({key: value.numpy() for key, value in theirs.state_dict().items()})

    @wrap
    def step(x, grad):
        y = ours(x)
        return y.detach(), *mg.gradients(y, [x, *ours.parameters()], grad)

    for training in True, True, True, False, False:
        x, grad = rng.normal(1, 2, (2, *shape)).astype("float32")
        ours.train(training)
        y = theirs.train(training)(leaf := torch.tensor(x, requires_grad=True))
        expected = y.detach(), *torch.autograd.grad(y, [leaf, *theirs.parameters()], torch.tensor(grad))
        for a, b in zip(step(mg.tensor(x, requires_grad=True), mg.tensor(grad)), expected, strict=True):
            assert_allclose(a.numpy(), b.numpy(), rtol=2e-5, atol=2e-5, strict=True)
        assert_same_state(ours, theirs)
    assert not any(buffer.requires_grad for buffer in ours.buffers())
    ours.reset_parameters()
    theirs.reset_parameters()
    assert_same_state(ours, theirs)


@pytest.mark.parametrize("wrap", [EAGER, JIT], ids=["eager", "jit"])
@pytest.mark.parametrize("x", [[30000, 30001, 30002], [-3e38, 0, 3e38], [1e25, 2e25, 3e25]])
def test_layer_norm_far_from_zero(wrap, x):
    layer = wrap(nn.LayerNorm(3))
    for _ in range(2):
        assert_allclose(layer(mg.tensor(x, "float32")).numpy(), [-1.2247, 0, 1.2247], atol=1e-4)


def test_an_unused_row_of_nan_leaves_the_gradients_of_layer_norm_finite():
    layer, x = nn.LayerNorm(3), mg.tensor([[1, 2, 4], [np.nan, np.inf, 0]], requires_grad=True)
    with_row, without = (mg.gradients(layer(rows)[0, 0], [x, *layer.parameters()]) for rows in (x, x[:1]))
    for a, b in zip(with_row, without):
        assert_allclose(a, b, rtol=1e-5, equal_nan=False)


@pytest.mark.parametrize("dtype", [mg.float16, mg.bfloat16], ids=str)
def test_statistics_of_16_bit_inputs_are_float32(dtype):
    layer, x = nn.BatchNorm1d(1, momentum=1), mg.tensor([[512.0], [2048.0]] * 500, dtype)
    assert_array_equal(layer(x).detach().astype("float32")[:2], [[-1], [1]])
    assert_allclose([layer.running_mean.item(), layer.running_var.item()], [1280, 768**2 / 0.999], rtol=1e-6)
    assert layer(x).dtype == layer.eval()(x).dtype == dtype


@pytest.mark.parametrize("wrap", [EAGER, JIT])
@pytest.mark.parametrize("dtype", [mg.float16, mg.bfloat16], ids=str)
@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.InstanceNorm1d])
@pytest.mark.sampled(2)
def test_running_statistics_of_a_16_bit_layer_keep_small_updates(kind, dtype, wrap):
    x, options = mg.tensor([[[99.0, 101.0]]], dtype), {"affine": True, "track_running_stats": True}
    for layer in kind(1, dtype=dtype, **options), nn.Sequential(kind(1, **options)).astype(dtype)[0]:
        layer.load_state_dict({key: each.astype(dtype) for key, each in layer.state_dict().items()})
        run = wrap(layer)
        assert {run(x).dtype for _ in range(150)} == {layer.weight.dtype} == {np.dtype(dtype)}
        assert_allclose([layer.running_mean.item(), layer.running_var.item()], [100, 2], rtol=1e-5)
        y = run.eval()(x)
        assert y.dtype == dtype
        assert_allclose(y.detach().astype("float32").ravel(), [-(0.5**0.5), 0.5**0.5], rtol=1e-2)
        assert layer.astype(mg.float64).running_mean.dtype == mg.float64


def test_an_empty_or_refused_batch_leaves_the_statistics_alone():
    layer = nn.BatchNorm2d(2)
    with pytest.raises(ValueError, match=r"more than 1 value per channel when training.*\(1, 2, 1, 1\)"):
        layer(mg.ones((1, 2, 1, 1)))
    assert layer.num_batches_tracked.item() == 0
    assert layer(mg.ones((0, 2, 3, 3))).shape == (0, 2, 3, 3)
    layer.track_running_stats = False
    layer(mg.ones((2, 2, 1, 1)))
    assert [buffer.tolist() for buffer in layer.buffers()] == [[0, 0], [1, 1], 1]
    assert layer.eval()(mg.ones((1, 2, 1, 1))).shape == (1, 2, 1, 1)


@pytest.mark.parametrize("wrap", [EAGER, JIT], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("name", "options"), [("BatchNorm1d", {}), ("BatchNorm1d", {"momentum": None}), ("InstanceNorm1d", TRACKING)]
)
def test_the_statistics_pass_over_a_batch_that_overflows(wrap, name, options):
    ours, theirs = (getattr(library, name)(2, **options) for library in (nn, torch.nn))
    step, rng = wrap(lambda x: ours(x).detach()), np.random.default_rng(0)
    for bad in np.inf, None, np.nan, 1e30, None:  # the last is finite, but its square is not
        x = rng.normal(1, 2, (3, 2, 4)).astype("float32")
        if bad is None:
            theirs(torch.tensor(x))
        else:
            x[1, 0, 2] = bad
        step(mg.tensor(x))
        assert_same_state(ours, theirs)


def test_a_transform_through_batch_norm_in_training():
    layer, x = nn.BatchNorm1d(1, momentum=None), np.array([[1.0], [3.0]], "float32")
    mg.grad(lambda x: layer(x)[0, 0])(x)
    assert [buffer.tolist() for buffer in layer.buffers()] == [[2], [2], 1]
    assert not any(buffer.requires_grad for buffer in layer.buffers())


@pytest.mark.parametrize("options", [{}, {"p": 1}, {"p": 3, "eps": 4.0}])
def test_normalize_has_pytorchs_defaults(options):
    x = np.random.default_rng(0).normal(size=(2, 3, 4))
    assert_allclose(F.normalize(x, **options), torch.nn.functional.normalize(torch.tensor(x), **options).numpy())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (nn.LayerNorm(4), r"layer_norm: normalized_shape \(4,\) .* \(2, 3\)"),
        (lambda x: F.rms_norm(x, 3, mg.ones(1)), r"rms_norm: a weight of shape \(1,\)"),
        (lambda x: nn.GroupNorm(2, 3), "GroupNorm: 3 channels .* num_groups=2"),
        (lambda x: F.group_norm(x[0], 1), "group_norm: .* no axis 1"),
        (nn.BatchNorm1d(1), r"batch_norm: a running_mean of shape \(1,\)"),
        (nn.BatchNorm2d(3), r"BatchNorm2d: the input must be \(N, C, H, W\)"),
        (lambda x: F.batch_norm(x, None, None), "batch_norm: give both"),
        (lambda x: F.batch_norm(x, np.zeros(3), np.ones(3), training=True), "must be tensors"),
        (lambda x: nn.InstanceNorm1d(2)(x[:, :1]), "more than 1 spatial element"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(mg.ones((2, 3)))


@pytest.mark.parametrize("shape", [(1, 6, 1, 4), (322, 3, 1, 1), (331, 2, 1, 2), (3, 2, 50, 49), (2, 2, 1, 2053)])
def test_pooled_sums_are_right_in_every_layout(shape):
    x, weights = np.random.default_rng(0).uniform(size=(2, *shape)).astype("float32")
    for order, axes in product(permutations(range(4)), [(0, 2, 3), (2, 3), (1,), (0,)]):
        turned = x.transpose(order).copy().transpose(np.argsort(order))
        for factors in [turned], [turned, weights]:
            expected = np.prod(factors, 0, "float64").sum(axes, keepdims=True).astype("float32")
            assert_allclose(Pooled(axes)(*factors), expected, rtol=1e-5, strict=True)
