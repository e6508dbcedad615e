"""The paths that eager ops take only for large arrays, or for some layouts in memory."""

import itertools

import numpy as np
import pytest
from scipy import special

import minigrad as mg
from minigrad.nn import functional as F


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def in_memory_order(array, order):
    return mg.tensor(array.transpose(order)).transpose(np.argsort(order).tolist())


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("axis", [0, (0, 1), (0, 2), (1, 2), None])
def test_long_sums_are_accurate_in_any_layout(order, axis):
    x = 0.1 + normal(1001, 23, 7) / 1000
    total = in_memory_order(x, order).sum(axis, keepdims=True)
    np.testing.assert_allclose(total.numpy(), x.sum(axis, np.float64, keepdims=True), rtol=1e-6)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (1, 2, 3, 0), (0, 2, 3, 1), (1, 2, 0, 3)])
def test_batch_norm_in_any_layout(order):
    x, grad, axes = normal(9, 3, 50, 47) + 5, normal(9, 3, 50, 47, seed=1), (0, 2, 3)
    given = in_memory_order(x, order).requires_grad_()
    out = F.batch_norm(given, None, None, training=True, eps=0)
    out.backward(grad)
    spread = x.std(axes, np.float64, keepdims=True)
    y = (x - x.mean(axes, np.float64, keepdims=True)) / spread
    slope = (grad - grad.mean(axes, np.float64, keepdims=True) - y * (grad * y).mean(axes, keepdims=True)) / spread
    np.testing.assert_allclose(out.numpy(), y, atol=1e-5)
    np.testing.assert_allclose(given.grad.numpy(), slope, atol=1e-5)


@pytest.mark.parametrize(("shape", "axis"), [((301, 211), 1), ((3, 40_000), 1), ((5000, 3, 7), 0), ((9, 800, 11), 1)])
@pytest.mark.parametrize("both", [False, True])
def test_scans_in_blocks(shape, axis, both):
    x = normal(*shape)
    flipped = np.flip(x, axis) if both else x
    sums = flipped.cumsum(axis, np.float64)
    expected = np.flip(sums - flipped, axis) if both else sums
    np.testing.assert_allclose(mg.cumsum(x, axis, exclusive=both, reverse=both).numpy(), expected, 1e-6, 1e-9)


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("indices", [2, [], [4, -1, 0, 0, 22], [[1, 2, 1], [-22, 3, 3]], [5] * 400])
def test_the_gradient_of_taking_wide_rows(axis, indices):
    x, indices = mg.zeros((25, 23, 24), requires_grad=True), np.array(indices, np.int64)
    out = mg.take(x, indices, axis)
    grad, expected = 0.1 + normal(*out.shape) / 1000, np.zeros(x.shape)
    out.backward(grad)
    np.add.at(expected, (*[slice(None)] * axis, indices), grad)
    np.testing.assert_allclose(x.grad.numpy(), expected, rtol=3e-7)


def test_gelu_with_extremes_in_some_blocks():
    ordinary = 3 * normal(100_000)
    x = mg.tensor(np.concatenate([ordinary, np.float32([-np.inf, -3e38, 3e38, np.inf, np.nan])]), requires_grad=True)
    out = F.gelu(x)
    out.sum().backward()
    gate, bell = special.ndtr(np.float64(ordinary)), np.exp(-(np.float64(ordinary) ** 2) / 2) / np.sqrt(2 * np.pi)
    np.testing.assert_allclose(out.numpy(), [*(ordinary * gate), 0, 0, 3e38, np.inf, np.nan], 1e-6, 1e-6)
    np.testing.assert_allclose(x.grad.numpy(), [*(gate + ordinary * bell), 0, 0, 1, 1, np.nan], atol=1e-6)


def test_one_unused_element_among_many_contributes_zero():
    x = mg.tensor([4.0] * 50_000 + [-9.0], requires_grad=True)
    mg.where(x > 0, mg.sqrt(x), 3 * x).sum().backward()
    assert x.grad.tolist() == [0.25] * 50_000 + [3]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_neighbouring_running_sums_do_not_mix(dtype):
    x = mg.ones((200, 100), dtype)
    x[0, 3], x[3, 5] = np.inf, np.nan
    np.testing.assert_array_equal(x.cumsum(1).astype("float64").numpy(), x.astype("float64").numpy().cumsum(1))


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(("length", "k"), [(3, 1), (16, 2), (31, 4)])
def test_topk_of_many_short_rows(length, k, descending):
    levels = np.random.default_rng(0).integers(5, size=(70, length, 90))
    x = np.float32([-np.inf, -1, 0, np.inf, np.nan])[levels]
    expected = np.argsort(-levels if descending else levels, 1, kind="stable")[:, :k]
    np.testing.assert_array_equal(mg.topk(x, k, 1, descending=descending).indices.numpy(), expected)
