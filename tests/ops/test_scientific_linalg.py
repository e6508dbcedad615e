"""`lstsq`, `eig`, `cho_solve`, `expm` and functions of Hermitian matrices, on the matrices that are hard for them."""

import mpmath
import numpy as np
import pytest
import scipy.linalg
from numpy.linalg import LinAlgError
from numpy.testing import assert_allclose

import minigrad as mg


def normal(*shape, dtype=float):
    parts = np.random.default_rng(sum(shape)).normal(size=(2, *shape))
    return parts[0] + 1j * parts[1] if dtype is complex else parts[0]


def pulled_back(function, a, weights):
    return mg.grad(lambda a: (function(a) * weights.conj()).sum().real)(mg.tensor(a))


def exact_expm(a):
    with mpmath.workdps(60):
        return np.array(mpmath.expm(mpmath.matrix(a.tolist())).tolist(), a.dtype)


HARD = {
    "zero": np.zeros((2, 2)),
    "tiny": normal(3, 3) * 1e-12,
    "large": normal(4, 4) * 20,
    "complex": normal(3, 3, dtype=complex) * 3,
    "defective": np.array([[2.0, 1], [0, 2]]),
    "far from normal": np.array([[1, 1e12], [0, -1]]),
    "stiff": np.array([[-1e12, 1], [1, -1]]),
    "decayed": np.array([[-300.0, 1], [2, -310]]),
    "Moler and Van Loan": np.array([[-49.0, 24], [-64, 31]]),
    "rotation": np.array([[0, 50.0], [-50, 0]]),
}


@pytest.mark.parametrize("name", HARD)
def test_expm_and_its_gradient(name):
    a = HARD[name]
    size, expected = len(a), exact_expm(a)
    assert_allclose(mg.linalg.expm(a), expected, 0, 5e-13 * abs(expected).max())
    weights = normal(size, size) * 1e9
    expected = exact_expm(np.block([[a.conj().T, weights], [0 * a, a.conj().T]]))[:size, size:]
    assert_allclose(pulled_back(mg.linalg.expm, a, weights), expected, 0, 5e-13 * abs(expected).max())


def test_expm_treats_each_matrix_of_a_stack_alone():
    matrices = [a for a in HARD.values() if len(a) == 2]
    stack = mg.tensor([*matrices, [[np.inf, 0], [0, 1]]], mg.float64, requires_grad=True)
    results = mg.linalg.expm(stack)
    assert_allclose(results.numpy()[:-1], [mg.linalg.expm(a) for a in matrices], 1e-15)
    assert np.isnan(results.numpy()[-1]).all() and not mg.gradients(results[0].sum(), stack)[0][1:].any()


@pytest.mark.parametrize("dtype", [float, complex])
def test_eig_with_complex_vectors(dtype):
    a = normal(2, 4, 4, dtype=dtype)
    for actual, expected in zip(np.linalg.eig(mg.tensor(a)), np.linalg.eig(a), strict=True):
        assert_allclose(actual, expected, strict=True)
        assert expected.imag.any()
    mg.testing.check_op(lambda a: tuple(mg.linalg.eig(a)), a[0])  # the phases of the vectors included


def test_eig_is_always_complex():
    assert [mg.linalg.eigvals(np.eye(2, dtype=each)).dtype for each in ("f2", "f4", "i8", "f8")] == ["c8"] * 3 + ["c16"]


def test_eig_at_repeated_values():
    basis = normal(3, 3)
    a = basis * [2, 2, 5] @ np.linalg.inv(basis)
    assert_allclose(mg.grad(lambda a: (mg.linalg.eigvals(a) ** 2).sum().real)(a), 2 * a.T, atol=1e-10)
    for matrix in a, np.zeros((2, 2)):
        with pytest.raises(LinAlgError, match="repeated eigenvalues"):
            mg.grad(lambda a: abs(mg.linalg.eig(a).eigenvectors).sum())(matrix)
    with pytest.raises(LinAlgError, match="parallel"):
        mg.grad(lambda a: (mg.linalg.eigvals(a) ** 2).sum().real)(HARD["defective"])


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("shape", [(6, 3), (3, 3), (2, 5)])
@pytest.mark.parametrize("rcond", [None, -1, 0.5])
def test_lstsq(shape, dtype, rcond):
    a, b = normal(*shape, dtype=dtype), normal(shape[0], 2)
    (x, residuals, *rest), expected = np.linalg.lstsq(mg.tensor(a), b, rcond), np.linalg.lstsq(a, b, rcond)
    for actual, wanted in zip([x, *rest], [expected[0], *expected[2:]]):
        assert_allclose(actual, wanted, 1e-12)
    assert_allclose(residuals, (abs(a @ expected[0] - b) ** 2).sum(0) if shape[0] > shape[1] else [], strict=True)


def test_lstsq_has_a_gradient_at_low_rank_and_at_repeated_singular_values():
    mg.gradcheck(lambda u, v, b: mg.linalg.lstsq(u @ v, b, 1e-9)[:2], normal(5, 2), normal(2, 3), normal(5))
    mg.gradcheck(lambda a, b: mg.linalg.lstsq(a, b)[:2], np.eye(4, 2), normal(4))


def test_lstsq_leaves_a_small_residual_when_ill_conditioned():
    a = np.vander(np.linspace(0, 1, 40), 12)
    b = a @ normal(12)
    assert abs(a @ mg.linalg.lstsq(a, b)[0].numpy() - b).max() < 1e-14


@pytest.mark.parametrize("lower", [False, True])
def test_cho_solve_takes_scipys_factor(lower):
    root, b = normal(4, 4, dtype=complex), normal(4)
    factor = scipy.linalg.cho_factor(root @ root.conj().T, lower)
    assert_allclose(mg.linalg.cho_solve(factor, b), scipy.linalg.cho_solve(factor, b), strict=True)
    with pytest.raises(TypeError, match="takes a pair"):
        mg.linalg.cho_solve(factor[0], b)


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("factor", [0.5, -0.5j])
def test_a_function_of_a_hermitian_matrix_with_repeated_values(dtype, factor):
    basis, weights = np.linalg.qr(normal(3, 3, dtype=dtype))[0], normal(3, 3, dtype=complex)
    half = basis * [1, 1, -2] @ basis.conj().T

    def spectral(a):
        return mg.linalg.matrix_function(a + a.conj().T, lambda w: mg.exp(factor * w))

    assert_allclose(spectral(half), scipy.linalg.expm(2 * factor * half), atol=1e-14, strict=True)
    expected = pulled_back(lambda a: mg.linalg.expm(factor * (a + a.conj().T)), half, weights)
    assert_allclose(pulled_back(spectral, half, weights), expected, atol=1e-13)
