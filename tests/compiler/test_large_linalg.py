"""Blocked solvers and factorizations in native code, against NumPy, SciPy and PyTorch."""

import ctypes

import numpy as np
import pytest
import scipy.linalg
from jit_checks import assert_identical, assert_same, strict
from numpy.linalg import LinAlgError

import minigrad as mg
from minigrad.compiler.cpu import cores, machine
from minigrad.core import lapack

pytestmark = pytest.mark.native
large = pytest.mark.large


def positive(shape, dtype):
    """Positive definite in its lower triangle, with NaN in the other, which must not be read."""
    a = np.random.default_rng(0).normal(size=(*shape, shape[-1]))
    return np.where(np.tri(shape[-1]), a @ a.mT / shape[-1] + np.eye(shape[-1]), np.nan).astype(dtype)


def triangular(a, b):
    def loss(a, b):
        factor = mg.linalg.cholesky(a)
        results = factor, mg.linalg.solve_triangular(a, b, lower=True), mg.linalg.solve_triangular(factor.mT, b)
        return sum(mg.sin(y).sum() for y in results), results

    return mg.grad(loss, (0, 1), has_aux=True)(a, b)


def check_triangular(shape, columns, dtype):
    a, b = positive(shape, dtype), np.random.default_rng(1).normal(size=(shape[-1], columns)).astype(dtype)
    jitted, tolerance = strict(triangular), 1e-3 if dtype == "f4" else 1e-10
    grads, results = jitted(mg.tensor(a), mg.tensor(b))
    assert "NumPy" not in jitted.explain()
    factor, solve = np.linalg.cholesky(a), scipy.linalg.solve_triangular
    expected = [factor, solve(np.tril(a), b, lower=True), solve(factor.mT, b)]
    assert_same([y.numpy() for y in results], expected, tolerance / 100, tolerance / 100)
    assert_same(grads, triangular(a, b)[0], tolerance, tolerance)


@pytest.mark.parametrize(
    ("shape", "columns", "dtype"),
    [
        ((101,), 51, "f4"),
        ((35, 33), 1, "f8"),
        *[
            pytest.param(shape, columns, dtype, marks=large)
            for shape, columns in [((1,), 40), ((5,), 99), ((47,), 2), ((48,), 48), ((49,), 17), ((2, 3, 96), 25)]
            for dtype in ("f4", "f8")
        ],
    ],
)
def test_triangular_systems_and_cholesky(shape, columns, dtype, monkeypatch):
    monkeypatch.setenv("MINIGRAD_CHECK_BUFFERS", "1")
    monkeypatch.setitem(cores.setting, "threads", 2)
    check_triangular(shape, columns, dtype)


def general(linalg, a, b):
    return [linalg.solve(a, b), linalg.inv(a.mT), linalg.det(a), *linalg.slogdet(a)]


def check_general(shape, columns, dtype):
    rng, n = np.random.default_rng(0), shape[-1]
    a = (np.linalg.qr(rng.normal(size=(*shape, n))).Q * rng.uniform(0.5, 1.5, n)).astype(dtype)
    b = rng.normal(size=(n, columns)).astype(dtype)
    jitted, tolerance = strict(lambda a, b: general(mg.linalg, a, b)), 1e-6 if dtype == "f4" else 1e-11
    results = [y.numpy() for y in jitted(mg.tensor(a), mg.tensor(b))]
    assert "NumPy" not in jitted.explain()
    assert_same(results, list(map(np.asarray, general(np.linalg, a, b))), tolerance, tolerance)


@pytest.mark.parametrize(
    ("shape", "columns", "dtype"),
    [
        ((101,), 27, "f8"),
        *[pytest.param(*case, marks=large) for case in [((1,), 40, "f8"), ((35, 33), 1, "f4"), ((2, 96), 48, "f4")]],
    ],
)
def test_general_systems_and_determinants(shape, columns, dtype, monkeypatch):
    monkeypatch.setenv("MINIGRAD_CHECK_BUFFERS", "1")
    monkeypatch.setitem(cores.setting, "threads", 2)
    check_general(shape, columns, dtype)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((37, 5, 3), "f4"), *[pytest.param(shape, "f8", marks=large) for shape in [(1, 1), (2, 1, 4, 40), (50, 50)]]],
)
def test_factorizations_by_lapack(shape, dtype, monkeypatch):
    def factorizations(linalg, a):
        square = a[..., : min(shape[-2:]), : min(shape[-2:])]
        pairs = linalg.eigh(square), linalg.eigh(square, "U"), linalg.qr(a), linalg.qr(a, "complete")
        return [y for each in (*pairs, linalg.svd(a), linalg.svd(a.mT, False), [linalg.svdvals(a)]) for y in each]

    monkeypatch.setenv("MINIGRAD_CHECK_BUFFERS", "1")
    monkeypatch.setitem(cores.setting, "threads", 2)
    a, jitted = (
        np.random.default_rng(0).normal(size=shape).astype(dtype),
        strict(lambda a: factorizations(mg.linalg, a)),
    )
    assert_same([y.numpy() for y in jitted(mg.tensor(a))], factorizations(np.linalg, a), 1e-6, 1e-9)
    assert "NumPy" not in jitted.explain()


def test_gradients_through_lapack_and_their_refusals():
    def loss(a):
        return mg.linalg.matrix_function(a, mg.exp)[0, 1] + (mg.linalg.eigh(a).eigenvectors[2] ** 4).sum()

    jitted, a = strict(mg.grad(loss)), mg.tensor(np.tril(positive((5,), "f8")))
    assert_same(jitted(a), mg.grad(loss)(a), 1e-9, 1e-9)
    assert "NumPy" not in jitted.explain()
    for function in mg.grad(loss), jitted:
        with pytest.raises(LinAlgError, match="repeated"):
            function(mg.tensor(np.eye(5) + 1))


def test_blas_has_its_threads_back_after_a_call_and_after_a_fault():
    if not all(addresses := lapack.thread_controls()):
        pytest.skip("this BLAS is not OpenBLAS")
    get, set_ = ctypes.CFUNCTYPE(ctypes.c_int)(addresses[0]), ctypes.CFUNCTYPE(None, ctypes.c_int)(addresses[1])
    jitted, before = strict(mg.linalg.svdvals), get()
    try:
        set_(2)
        assert [jitted(mg.eye(2) * scale).tolist() for scale in (2, 3)] == [[2, 2], [3, 3]] and get() == 2
        with pytest.raises(LinAlgError):
            jitted(mg.eye(2) * np.nan)
        assert get() == 2
    finally:
        set_(before)


@large
@pytest.mark.parametrize("features", ["+sse2", "+avx"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_narrower_vectors(features, dtype, monkeypatch):
    host, compiled = machine.host(), machine.compiled
    monkeypatch.setenv("MINIGRAD_CHECK_BUFFERS", "1")
    monkeypatch.setattr(machine, "host", lambda: host._replace(features=features))
    monkeypatch.setattr(machine, "compiled", lambda text, _: compiled(text, host))
    check_triangular((2, 53), 27, dtype)
    check_general((2, 53), 27, dtype)


def test_the_gradient_of_cholesky_is_that_of_pytorch():
    torch = pytest.importorskip("torch")
    a, weights = positive((2, 75), "f8"), np.random.default_rng(1).normal(size=(75, 75))
    lower = torch.tensor(np.tril(a), requires_grad=True)
    (torch.linalg.cholesky(lower.tril() + lower.tril(-1).mT) * torch.tensor(weights)).sum().backward()
    gradient = mg.grad(lambda a: (mg.linalg.cholesky(a) * weights).sum())(a)
    np.testing.assert_allclose(gradient.numpy(), lower.grad.numpy(), atol=1e-12)


@pytest.mark.parametrize("has_blas", [True, False])
def test_eager_triangular_systems_in_any_layout(has_blas, monkeypatch):
    if not has_blas:
        monkeypatch.setattr(lapack, "_trsm", lambda _: None)
    a, b = positive((2, 1, 70), "f8"), np.random.default_rng(1).normal(size=(3, 140, 5))
    for matrix, lower in (a, True), (a.mT, False), (a[0, 0, ::-1, ::-1], False), (a[1, 0].T.copy().T, True):
        for right in b[:, ::2], b[0, :70, ::-1]:
            expected = scipy.linalg.solve_triangular(np.nan_to_num(matrix), right, lower=lower)
            assert_same(mg.linalg.solve_triangular(matrix, right, lower=lower).numpy(), expected, 1e-10, 1e-12)


def test_the_number_of_threads_changes_no_bit(monkeypatch):
    jitted, results = strict(lambda a, b: (triangular(a, b), mg.linalg.solve(mg.tril(a).mT[::-1], b))), []
    inputs = mg.tensor(positive((250,), "f4")), mg.random.normal(size=(250, 120))
    for count in (1, 3):
        monkeypatch.setitem(cores.setting, "threads", count)
        results += [jitted(*inputs) for _ in range(4)]
    assert_identical(results[1:], results[:-1])


@pytest.mark.parametrize(
    "function",
    [mg.linalg.cholesky, mg.linalg.inv, mg.linalg.slogdet, lambda a: mg.linalg.solve_triangular(a, a, lower=True)],
)
def test_special_matrices_give_what_they_do_eagerly(function, monkeypatch):
    monkeypatch.setitem(cores.setting, "threads", 2)
    jitted = strict(function)
    for place, value in [(0, 1), (0, 0), (70, 0), (199, -1), (70, np.nan), (70, np.inf), (199, 1e-320), (0, 2)]:
        a = np.eye(200)
        a[place, place] = value
        try:
            expected = function(a)
        except LinAlgError as error:
            with pytest.raises(LinAlgError) as raised:
                jitted(mg.tensor(a))
            assert str(raised.value) == str(error)
        else:
            assert_same(jitted(mg.tensor(a)), expected, 1e-9, 1e-12)
