"""Norms, normalization and softmax at the ends of the range and at singular points."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
import minigrad.nn.functional as F
from minigrad.linalg import norm

INF, NAN = np.inf, np.nan
MAGNITUDES = [("float32", 10.0**power) for power in (-37, -30, -20, -10, 12, 20, 37)]
MAGNITUDES += [("float64", 1e-300), ("float64", 1e300), ("float16", 1e3)]
NORMALIZERS = [mg.normalize, F.l2_normalization, F.instance_norm]


@pytest.fixture(params=["eager", "jit", "vmap"])
def run(request):
    def mapped(f):
        return lambda x: mg.vmap(f)(x[None])[0]

    way = {"eager": lambda f: f, "jit": lambda f: mg.jit(f, strict=True), "vmap": mapped}[request.param]
    return lambda f, x, dtype="float32": way(f)(mg.tensor(x, dtype)).numpy()


def assert_close(actual, expected):
    assert_allclose(actual, expected, rtol=8 * np.finfo(actual.dtype).eps)


@pytest.mark.parametrize(("dtype", "size"), MAGNITUDES)
@pytest.mark.parametrize("ord", [2, 3, -2])
def test_norm_over_the_whole_range(run, dtype, size, ord):
    x = np.array([3.0, -4.0])
    length = np.linalg.norm(x, ord)
    assert_close(run(lambda x: norm(x, ord), x * size, dtype), length * size)
    assert_close(run(mg.grad(lambda x: norm(x, ord)), x * size, dtype), np.sign(x) * (abs(x) / length) ** (ord - 1))


@pytest.mark.parametrize("ord", [0, 0.5, 1, 2, 3, -1, INF, -INF])
def test_norm_of_special_values(run, ord):
    x = np.float32([[0, 0], [0, 2], [INF, 1], [INF, -INF], [NAN, 1], [NAN, INF]])
    with np.errstate(all="ignore"):
        assert_close(run(lambda x: norm(x, ord, axis=1), x), np.linalg.norm(x, ord, axis=1))


@pytest.mark.parametrize(
    ("ord", "shape"), [*[(p, (2,)) for p in (0.5, 1, 2, 3, -1, INF)], *[(p, (2, 2)) for p in ("fro", "nuc", 2, 1)]]
)
def test_the_slope_of_norm_at_zero(run, ord, shape):
    gradient = mg.grad(lambda x: norm(x, ord) + norm(x, ord) ** 2)
    assert_array_equal(run(gradient, np.zeros(shape)), np.zeros(shape))


@pytest.mark.parametrize("f", [lambda x: norm(x, axis=2), lambda x: mg.normalize(x, axis=2), *NORMALIZERS[1:]])
def test_an_unused_row_gets_no_gradient(run, f):
    gradient, x = mg.grad(lambda x: mg.sin(f(x)[0]).sum()), np.float32([[[1, 2, 4]], [[NAN, 1, 2]], [[INF, 1, 2]]])
    assert_allclose(run(gradient, x), [gradient(x[:1]).numpy()[0], [[0, 0, 0]], [[0, 0, 0]]], rtol=1e-4)


def test_complex_norms():
    assert norm(mg.tensor([3j, 4])).item() == 5
    assert_close(mg.normalize([3j, 4]).numpy(), [0.6j, 0.8])


@pytest.mark.parametrize(("dtype", "size"), [*MAGNITUDES, ("float32", 8e37)])
def test_normalizing_over_the_whole_range(run, dtype, size):
    x = np.array([[[3.0, -4.0]]])
    for f, expected in zip(NORMALIZERS, [x / 5, x / 5, np.sign(x)]):
        assert_close(run(lambda x, f=f: f(x, eps=0), x * size, dtype), expected)


def test_the_gradient_on_a_zero_row_is_set_by_eps(run):
    zeros = np.zeros((1, 2))
    assert_close(run(mg.grad(lambda x: mg.normalize(x, axis=1).sum()), zeros), [[1e12, 1e12]])
    assert_close(run(mg.grad(lambda x: F.l2_normalization(x).sum()), zeros), [[1e5, 1e5]])


@pytest.mark.parametrize("offset", [30000, 2**24 - 3])
def test_instance_norm_far_from_zero(run, offset):
    x = np.array([[[0, 1, 2], [0, 0, 1]]])
    expected = (x - x.mean(2, keepdims=True)) / np.sqrt(x.var(2, keepdims=True) + 1e-5)
    assert_allclose(run(F.instance_norm, x + offset), expected, atol=1e-6)


@pytest.mark.parametrize("value", [0, 1e-30, 0.1, 3e38])
def test_instance_norm_of_a_constant(run, value):
    x = np.full((1, 1, 3), value)
    assert_array_equal(run(F.instance_norm, x), 0)
    assert_close(run(mg.grad(lambda x: F.instance_norm(x)[0, 0, 0]), x), np.array([[[2, -1, -1]]]) / 3 / 1e-5**0.5)


@pytest.mark.parametrize("f", NORMALIZERS[1:])
def test_normalizing_needs_one_temporary_and_keeps_none(f):
    x = mg.ones((4, 4, 2**14), requires_grad=True)
    tracemalloc.start()
    out = f(x)
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 1.2 * out.numpy().nbytes and peak < 2.2 * out.numpy().nbytes


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: norm(mg.ones(2), "fro"), "norm: ord='fro' is no norm of vectors"),
        (lambda: norm(mg.eye(2), 3), "norm: ord=3 is no norm of matrices"),
        (lambda: norm(mg.ones((2, 2, 2)), 2), "norm: .* one axis for vectors, or two"),
        (lambda: mg.normalize(mg.eye(2), axis=2), "normalize: axis 2"),
        (lambda: F.l2_normalization(mg.eye(2), "row"), "l2_normalization: mode"),
        (lambda: F.l2_normalization(mg.eye(2), "spatial"), "l2_normalization: .* no axis 2"),
        (lambda: F.instance_norm(mg.ones((1, 2, 3)), eps=-1), "instance_norm: eps"),
        (lambda: F.instance_norm(mg.ones((1, 2, 3)), bias=mg.ones(3)), r"instance_norm: a bias of shape \(3,\)"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_softmax_of_special_values(run):
    x = [[-INF, -INF, -INF], [1, INF, -INF], [INF, 0, INF], [3e38, -3e38, 3e38], [NAN, 1, 2]]
    expected = np.array([[0, 0, 0], [0, 1, 0], [0.5, 0, 0.5], [0.5, 0, 0.5], [NAN] * 3])
    assert_close(run(F.softmax, x), expected)
    with np.errstate(divide="ignore"):
        assert_close(run(F.log_softmax, x), np.log(expected))


@pytest.mark.parametrize("f", [F.softmax, F.log_softmax])
@pytest.mark.parametrize("derivative", [mg.grad, mg.hessian])
def test_unused_rows_and_masked_entries_of_softmax(run, f, derivative):
    x = np.array([[1, 2, -INF], [-INF, -INF, -INF], [NAN, 1, 2], [INF, 1, 2]])
    slopes = derivative(lambda x: f(x)[0, 0] ** 2)
    alone = slopes(x[:1, :2]).numpy()
    assert_allclose(run(slopes, x), np.pad(alone, [(0, 3), (0, 1)] * (alone.ndim // 2)), rtol=1e-5)


@pytest.mark.parametrize("derivative", [mg.grad, mg.hessian])
@pytest.mark.parametrize("masked", [lambda s, mask: mg.where(mask, s, -INF), lambda s, mask: s + mg.log(mask)])
def test_attention_with_a_query_that_sees_no_key(run, derivative, masked):
    x, mask = np.cos(np.arange(6.0)).reshape(3, 2), mg.tensor([[1, 1, 0], [1, 0, 1], [0, 0, 0]], "bool")

    def loss(x, queries):
        return mg.sin(F.softmax(masked(x[:queries] @ x.T, mask[:queries])) @ x).sum()

    assert_allclose(run(derivative(lambda x: loss(x, 3)), x), derivative(lambda x: loss(x, 2))(x).numpy(), atol=1e-5)
