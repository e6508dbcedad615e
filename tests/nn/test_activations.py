"""Activations against PyTorch, at kinks too; and at the ends of the range, against their limits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from peers import torch
from scipy import special

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn

INF, NAN = np.inf, np.nan
SELU = 1.0507009873554805

# A layer, its arguments, and far to the left and right, the line that it approaches: slope and intercept.
LAYERS = [
    ("ReLU", (True,), (0, 0), (1, 0)),
    ("ReLU6", (), (0, 0), (0, 6)),
    ("LeakyReLU", (0.25,), (0.25, 0), (1, 0)),
    ("LeakyReLU", (0,), (0, 0), (1, 0)),
    ("PReLU", (), (0.25, 0), (1, 0)),
    ("ELU", (0.5, True), (0, -0.5), (1, 0)),
    ("CELU", (0.5,), (0, -0.5), (1, 0)),
    ("SELU", (), (0, -1.7580993), (SELU, 0)),
    ("GELU", (), (0, 0), (1, 0)),
    ("GELU", ("tanh",), (0, 0), (1, 0)),
    ("SiLU", (), (0, 0), (1, 0)),
    ("Mish", (), (0, 0), (1, 0)),
    ("Softplus", (), (0, 0), (1, 0)),
    ("Softplus", (2, 4), (0, 0), (1, 0)),
    ("Softsign", (), (0, -1), (0, 1)),
    ("Sigmoid", (), (0, 0), (0, 1)),
    ("LogSigmoid", (), (1, 0), (0, 0)),
    ("Tanh", (), (0, -1), (0, 1)),
    ("Hardtanh", (-2.0, 3.0), (0, -2), (0, 3)),
    ("Hardsigmoid", (), (0, 0), (0, 1)),
    ("Hardswish", (), (0, 0), (1, 0)),
]
each_layer = pytest.mark.parametrize(("name", "arguments", "left", "right"), LAYERS, ids=[row[0] for row in LAYERS])


def value_and_slope(f, x, weights=1):
    x = mg.tensor(x, requires_grad=True)
    y = f(x.copy())  # which an in-place layer may write
    return y.numpy(), mg.gradients((y * weights).sum(), x)[0].numpy()


def assert_follows(ours, theirs, x, tolerance=2e-6):
    leaf = torch.tensor(x, requires_grad=True)
    y = theirs(leaf.clone())
    weights = np.cos(np.arange(y.numel(), dtype=x.dtype)).reshape(y.shape)
    y.backward(torch.tensor(weights))
    for actual, expected in zip(value_and_slope(ours, x, weights), (y.detach(), leaf.grad)):
        assert_allclose(actual, expected.numpy(), rtol=tolerance, atol=tolerance, strict=True)


@each_layer
def test_follows_pytorch_at_kinks_and_between(name, arguments, left, right):
    ours, theirs = (getattr(library, name)(*arguments) for library in (nn, torch.nn))
    assert repr(ours) == repr(theirs)
    assert_follows(ours, theirs, np.arange(-25, 25, 0.125, dtype="float32"))


@each_layer
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_limits(name, arguments, left, right, dtype):
    layer, sizes = getattr(nn, name)(*arguments), np.array([1e8, 1e20, np.finfo(dtype).max / 2, INF], dtype)
    for x, (slope, intercept) in (-sizes, left), (sizes, right):
        values, slopes = value_and_slope(layer, x, 4)
        assert_allclose(values, slope * x if slope else intercept, rtol=1e-6)
        assert_allclose(slopes, 4 * slope, rtol=1e-6, atol=1e-15)
        assert_allclose(mg.grad(lambda x: mg.grad(lambda x: layer(x).sum())(x).sum())(x), 0, atol=1e-15)


@each_layer
def test_nan_propagates_unless_unused(name, arguments, left, right):
    layer, x = getattr(nn, name)(*arguments), np.array([NAN, 0.5], "float32")
    assert np.isnan(layer(x).numpy()[0])
    assert value_and_slope(lambda x: layer(x)[1], x)[1][0] == 0


@pytest.mark.parametrize("name", ["Softmax", "LogSoftmax", "GLU"])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_layers_with_an_axis(name, axis):
    x = np.random.default_rng(0).normal(size=(2, 4, 6))
    x[0, 1] += 800  # rows that need a shift among rows that do not
    x[1, :, 2] -= 800
    ours, theirs = getattr(nn, name)(axis), getattr(torch.nn, name)(axis)
    assert repr(ours) == repr(theirs).replace("dim", "axis")
    assert_follows(ours, theirs, x, 1e-12)


@pytest.mark.parametrize("f", [F.softmax, F.log_softmax])
def test_infinite_entries_of_softmax_have_no_slope(f):
    x, slopes = np.array([[INF, 0, INF], [1, INF, 2]], "float32"), mg.grad(lambda x: f(x)[0, 0] + f(x)[1, 1])
    assert_array_equal(slopes(x), 0)
    assert_array_equal(mg.jit(slopes, strict=True)(x), 0)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_converts_its_input_first(name):
    x = np.array([0.1, -20, 3], "float16")
    expected = getattr(torch.nn.functional, name)(torch.tensor(x), 0, dtype=torch.float64).numpy()
    assert_allclose(getattr(F, name)(x, dtype=mg.float64).numpy(), expected, rtol=1e-12, strict=True)


@pytest.mark.parametrize("length", [1, 2048, 100_000])
def test_softmax_of_equal_entries(length):
    for value in -200, -11, 0.1, 87:
        assert_allclose(F.softmax(mg.full(length, value, "float32")), 1 / length, rtol=3e-6 * (length > 1))


@pytest.mark.parametrize("wrap", [lambda f: f, mg.jit], ids=["eager", "jit"])
def test_gelu_is_accurate_over_several_blocks(wrap):
    x = np.linspace(-12, 12, 3 * 15001, dtype="float32").reshape(3, -1).T
    values, slopes = wrap(lambda x: (F.gelu(x), mg.grad(lambda x: F.gelu(x).sum())(x)))(x)
    x = x.astype("float64")
    assert_allclose(values, x * special.ndtr(x), rtol=3e-7, atol=1.5e-7)
    assert_allclose(slopes, special.ndtr(x) + x * np.exp(-x * x / 2) / np.sqrt(2 * np.pi), atol=3e-7)


def test_prelu_learns_a_weight_for_each_channel():
    layer, x = nn.PReLU(2, init=0.5), mg.tensor([[[-1.0, 2.0], [-3.0, -4.0]]])
    layer(x).sum().backward()
    assert layer.weight.grad.tolist() == [-1, -7]
    nn.init.zeros_(layer.weight)
    layer.reset_parameters()
    assert layer(x).tolist() == [[[-0.5, 2], [-1.5, -2]]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: F.gelu(x, "fast"), "gelu: approximate"),
        (lambda x: F.glu(x), r"glu: axis -1 of shape \(2, 3\)"),
        (lambda x: F.prelu(x, mg.ones(2)), r"prelu: a weight of shape \(2,\)"),
        (lambda x: F.hardtanh(x, 1, 0), "hardtanh: min_val=1"),
        (lambda x: F.celu(x, 0), "celu: alpha"),
        (lambda x: F.softplus(x, 0), "softplus: beta"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(mg.ones((2, 3)))
