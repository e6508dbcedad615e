"""Blocked solvers and factorizations in native code, against NumPy, SciPy and PyTorch."""

import numpy as np
import pytest
import scipy.linalg
from jit_checks import assert_identical, assert_same, strict
from numpy.linalg import LinAlgError

import minigrad as mg
from minigrad.compiler.cpu import cores, machine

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


@large
@pytest.mark.parametrize("features", ["+sse2", "+avx"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_narrower_vectors(features, dtype, monkeypatch):
    host, compiled = machine.host(), machine.compiled
    monkeypatch.setenv("MINIGRAD_CHECK_BUFFERS", "1")
    monkeypatch.setattr(machine, "host", lambda: host._replace(features=features))
    monkeypatch.setattr(machine, "compiled", lambda text, _: compiled(text, host))
    check_triangular((2, 53), 27, dtype)


def test_the_gradient_of_cholesky_is_that_of_pytorch():
    torch = pytest.importorskip("torch")
    a, weights = positive((2, 75), "f8"), np.random.default_rng(1).normal(size=(75, 75))
    lower = torch.tensor(np.tril(a), requires_grad=True)
    (torch.linalg.cholesky(lower.tril() + lower.tril(-1).mT) * torch.tensor(weights)).sum().backward()
    gradient = mg.grad(lambda a: (mg.linalg.cholesky(a) * weights).sum())(a)
    np.testing.assert_allclose(gradient.numpy(), lower.grad.numpy(), atol=1e-12)


def test_the_number_of_threads_changes_no_bit(monkeypatch):
    jitted, results = strict(triangular), []
    inputs = mg.tensor(positive((250,), "f4")), mg.random.normal(size=(250, 120))
    for count in (1, 3):
        monkeypatch.setitem(cores.setting, "threads", count)
        results += [jitted(*inputs) for _ in range(4)]
    assert_identical(results[1:], results[:-1])


@pytest.mark.parametrize("function", [mg.linalg.cholesky, lambda a: mg.linalg.solve_triangular(a, a, lower=True)])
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
