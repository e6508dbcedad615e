"""Sorts, top-k of long rows and FFTs in native code, against NumPy."""

import sys

import numpy as np
import pytest
from jit_checks import assert_identical, assert_same, python, strict

import minigrad as mg
from minigrad.compiler.cpu import cores
from minigrad.core import cpython

pytestmark = pytest.mark.native


@pytest.fixture(autouse=True)
def checking(monkeypatch):
    monkeypatch.setenv("MINIGRAD_CHECK_BUFFERS", "1")
    monkeypatch.setitem(cores.setting, "threads", 2)


def large(*cases):
    return [pytest.param(*case, marks=pytest.mark.large) for case in cases]


def natively(function, *inputs):
    jitted = strict(function)
    results = jitted(*map(mg.tensor, inputs))
    assert "NumPy" not in jitted.explain()
    return results


def hard_rows(length, dtype):
    """Random bits, ties, extremes, near ties, and orders that fill a top-k's work space again and again."""
    rng, steps = np.random.default_rng(0), np.arange(length)
    if dtype == "?":
        return np.stack([rng.random(length) < share for share in (0, 0.01, 0.5, 0.99, 1)])
    info = (np.finfo if dtype[0] == "f" else np.iinfo)(dtype)
    odd = [info.min, info.max, 0, *([np.nan, -np.nan, np.inf, -np.inf, -0.0] * (dtype[0] == "f"))]
    rows = [
        np.frombuffer(rng.bytes(length * np.dtype(dtype).itemsize), dtype),
        rng.choice(np.array(odd, dtype), length),
    ]
    rows += [rng.integers(3, size=length), 1 + rng.permutation(length) * 2.0**-52, steps, steps[::-1], steps * 0]
    rows += [np.where(steps % 32 < 9, way * steps, 0) for way in (1, -1)]
    return np.stack([*[row.astype(dtype) for row in rows], *[np.full(length, each, dtype) for each in odd[:2]]])


@pytest.mark.parametrize(
    ("dtype", "length", "count", "axis"),
    [
        ("f4", 1001, 17, 1),
        ("f8", 3001, 20, 0),
        *large(*[(kind, 777, 30, 1) for kind in ("?", "i1", "u1", "i2", "i4", "u4", "i8", "u8")]),
        *large(("f4", 17, 17, 0), ("f8", 257, 1, 1), ("f4", 149, 17, 1), ("f8", 148, 17, 1), ("f4", 9000, 1100, 1)),
    ],
)
def test_sorts_and_top_k(dtype, length, count, axis):
    def function(x):
        best = [mg.topk(x, count, axis, descending=way).indices for way in (False, True)]
        return [mg.argsort(x, axis, descending=way) for way in (False, True)], best

    x = np.ascontiguousarray(np.moveaxis(hard_rows(length, dtype), 1, axis))
    falling = length - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)
    orders = [np.argsort(x, axis, kind="stable"), falling]
    results = mg.tree.map(lambda y: y.numpy(), natively(function, x))
    assert_identical(results, (orders, [order.take(range(count), axis) for order in orders]))


def test_sorts_of_views_and_their_gradients():
    def loss(x):
        views = x.transpose(2, 0, 1)[::-2], mg.broadcast_to(x[:, :1], x.shape), mg.ones_like(x)
        return sum((mg.sort(y, y.shape.index(40)).values.cumsum(-1) ** 2).sum() for y in views)

    x = np.random.default_rng(0).normal(size=(3, 40, 5))
    assert_same(natively(mg.grad(loss), x), mg.grad(loss)(x), 1e-10, 1e-10)


def test_without_the_address_of_numpys_sort_it_is_called_from_python(monkeypatch):
    monkeypatch.setattr(cpython, "numpy_sort", lambda: 0)
    jitted = strict(lambda x: mg.argsort(-x))
    assert jitted(mg.arange(40)).tolist() == list(range(40))[::-1] and "argsort in NumPy" in jitted.explain()


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((19, 96), 1, "f4"),
        ((2, 17, 9), 1, "f8"),
        ((1155,), 0, "f8"),
        *large(*[((3, n), 1, "f8") for n in (1, 2, 3, 4, 13, 16, 26, 64, 97, 256, 1021, 4096)]),
        *large(((1024, 33), 0, "f4"), ((40, 50, 3), 1, "f4"), ((1 << 21,), 0, "f4"), ((5,), 0, "f4")),
    ],
)
def test_fourier_transforms(shape, axis, dtype):
    def transforms(fft, x, y):
        z, n = x + 1j * y, shape[axis]
        real = fft.rfft(x, axis=axis, norm="forward"), fft.irfft(z, n, axis, "ortho")
        return [fft.fft(z, axis=axis), fft.ifft(z, axis=axis), *real]

    x, y = np.random.default_rng(0).normal(size=(2, *shape)).astype(dtype)
    results = natively(lambda x, y: transforms(mg.fft, x, y), x, y)
    for result, expected in zip(results, transforms(np.fft, x.astype("f8"), y.astype("f8")), strict=True):
        assert result.real.dtype == dtype and result.shape == expected.shape
        assert abs(result.numpy() - expected).max() <= 8 * np.finfo(dtype).eps * abs(expected).max()
    assert not results[2].numpy().take(0, axis).imag.any()


def test_a_transform_of_infinities_is_that_of_numpy():
    jitted = strict(mg.fft.fft)
    for value in (1, np.inf, np.nan, 2):
        x = mg.tensor([[1, 2, 3, 4, 5, 6], [0, value, 0, 0, 0, 0]], "complex128")
        assert_same(jitted(x), mg.fft.fft(x), 1e-12, 1e-12)


@pytest.mark.large
def test_algorithms_within_a_loop():
    def step(state, x):
        spectrum = abs(mg.fft.fft(state + x)) / 40 + abs(mg.fft.fft(x[:4])).sum()
        matrix = mg.eye(40, dtype=x.dtype) + spectrum[:, None] * spectrum
        solved = mg.linalg.solve(mg.linalg.cholesky(matrix), mg.sort(x).values)
        best = mg.topk(matrix.reshape(-1) + mg.arange(1600), 20).values.mean() / 1600
        return mg.tanh(solved + best + mg.linalg.eigvalsh(matrix[:3, :3])[-1] / 99), solved

    def function(xs):
        return mg.grad(lambda xs: mg.scan(step, xs[0], xs)[1].sum())(xs)

    xs = np.random.default_rng(0).normal(size=(3, 40))
    assert_same(natively(function, xs), function(mg.tensor(xs)), 1e-8, 1e-8)


@pytest.mark.large
@pytest.mark.skipif(sys.platform == "win32", reason="no mprotect")
def test_algorithms_read_nothing_outside_their_buffers():
    script = """
        import compiler.test_large_linalg as linalg, compiler.test_native, compiler.test_sorts_and_ffts as t
        compiler.test_native.fence_all_buffers()
        t.test_sorts_and_top_k("f8", 1001, 17, 1), t.test_fourier_transforms((19, 35), 1, "f4")
        linalg.check_triangular((49,), 17, "f4"), linalg.check_general((49,), 17, "f8")
        print("done")
    """
    assert python(script) == "done"
