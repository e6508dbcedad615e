"""Products of tensors and the matrices of `scipy.sparse`."""

import operator

import numpy as np
import pytest
from jit_checks import assert_same
from numpy.testing import assert_allclose
from scipy import sparse

import minigrad as mg

RANDOM = np.random.default_rng(0)
DENSE = RANDOM.normal(size=(3, 4)) * (RANDOM.random((3, 4)) < 0.5)


def with_gradient(function, x):
    y, pullback = mg.vjp(function, mg.tensor(x))
    return y, *pullback(y * y)


@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("form", ["csr", "csc", "coo", "bsr", "dia", "dok", "lil"])
def test_every_format_from_either_side(form, kind):
    matrix = getattr(sparse, f"{form}_{kind}")(DENSE)
    for shape in (4,), (4, 1), (2, 4, 5):
        x = RANDOM.normal(size=shape)
        for product in operator.matmul, np.matmul, mg.matmul:
            assert_same(*[with_gradient(lambda x, a=a, f=product: f(a, x), x) for a in (matrix, DENSE)], 1e-12)
        assert_same(*[with_gradient(lambda x, a=a: x @ a.T, x.swapaxes(-min(x.ndim, 2), -1)) for a in (matrix, DENSE)])


@pytest.mark.parametrize(
    "matrix",
    [
        sparse.coo_array(([1.0, 2.0], ([0, 0], [1, 1])), (2, 4)),  # a repeated place
        sparse.csr_array((2, 4)),
        sparse.csr_array(DENSE * 1j),
        sparse.csr_array(DENSE > 0),
        sparse.coo_array(DENSE[0]),
    ],
)
def test_unusual_matrices(matrix):
    for x in RANDOM.normal(size=4), RANDOM.normal(size=(4, 2)).astype("float32"):
        assert_same(*[with_gradient(lambda x, a=a: (a @ x).real, x) for a in (matrix, matrix.toarray())])
        assert_same(*[with_gradient(lambda x, a=a: abs(x.T @ a.T), x) for a in (matrix, matrix.toarray())])


def test_a_huge_matrix_is_never_dense():
    size = 300_000
    laplacian, x = sparse.diags_array([1.0, -2, 1], offsets=[-1, 0, 1], shape=(size, size)), RANDOM.normal(size=size)
    slope = mg.vmap(mg.grad(lambda x: x @ (laplacian @ x) / 2))
    for function in slope, mg.jit(slope, strict=True):
        assert_allclose(function(mg.tensor([x, -x])), [laplacian @ x, laplacian @ -x], atol=1e-12)


@pytest.mark.parametrize("form", [sparse.csr_array, sparse.coo_array])
def test_a_changed_matrix_is_noticed_by_jit_and_not_by_the_tape(form):
    matrix, x = form(DENSE), mg.tensor(np.ones(4), requires_grad=True)
    functions = mg.jit(lambda x, _: matrix @ x), mg.jit(lambda x, _: x @ matrix.T), mg.jit(lambda x, a: a @ x)
    before = (matrix @ x).sum()
    for _ in range(4):
        matrix.data *= 2
        for function in functions:
            assert_allclose(function(x, matrix).numpy(), matrix.sum(1))
    assert_allclose(mg.gradients(before, x)[0], DENSE.sum(0))


def test_what_does_not_fit_raises():
    matrix, x = sparse.csr_matrix(DENSE), mg.ones(3, requires_grad=True)
    with pytest.raises(ValueError, match=r"shapes \(3, 4\) and \(3,\) do not fit"):
        matrix @ x
    with pytest.raises(TypeError, match="drop its gradient"):
        matrix.T * x
