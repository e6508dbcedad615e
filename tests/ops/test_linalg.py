"""`mg.linalg` at singular matrices and repeated values, and its errors."""

import itertools

import numpy as np
import pytest
import scipy.linalg
from numpy.linalg import LinAlgError
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad import linalg

WEIGHTS = np.cos(np.arange(9.0) ** 2).reshape(3, 3)
ROTATION = np.linalg.qr(WEIGHTS).Q
# Equal exactly, and equal but for rounding.
REPEATED = [np.diag([2.0, 2, 5]), ROTATION @ np.diag([2.0, 2, 5]) @ ROTATION.T]
UNARY = [linalg.inv, linalg.det, linalg.slogdet, linalg.cholesky, linalg.eigh, linalg.svd, linalg.qr]
both_modes = pytest.mark.parametrize("run", [lambda f: f, lambda f: mg.jit(f, strict=True)], ids=["eager", "jit"])


def differences(f, a, step=1e-5):
    steps = step * np.eye(a.size).reshape(-1, *a.shape)
    return np.reshape([(f(a + h) - f(a - h)).item() / (2 * step) for h in map(mg.tensor, steps)], a.shape)


def leibniz(a):
    """The determinant as a polynomial."""
    orders = itertools.permutations(range(len(a)))
    return sum(round(np.linalg.det(np.eye(len(a))[list(p)])) * a[range(len(a)), list(p)].prod() for p in orders)


@pytest.mark.parametrize(
    "a", [np.arange(9.0).reshape(3, 3), np.ones((3, 3)), np.zeros((3, 3)), np.eye(3), np.zeros((1, 1)), WEIGHTS]
)
def test_det_has_three_derivatives_at_any_rank(a):
    ours, reference = linalg.det, leibniz
    for _ in range(3):
        ours, reference = mg.jacobian(ours), mg.jacobian(reference)
        assert_allclose(ours(a).numpy(), reference(a).numpy(), atol=1e-12)


@both_modes
def test_the_gradient_of_det_in_a_mixed_stack(run):
    a = np.float32([[[1, 2], [2, 4]], [[1, 2], [3, 4]], [[1e-30, 0], [0, 2e-30]], [[np.nan, 1], [1, 1]]])
    gradient = run(mg.grad(lambda a: linalg.det(a)[:3].sum()))(mg.tensor(a))
    expected = [[[4, -2], [-2, 1]], [[4, -3], [-2, 1]], [[2e-30, 0], [0, 1e-30]], np.zeros((2, 2))]
    assert_allclose(gradient.numpy(), expected, rtol=1e-6)


@pytest.mark.parametrize("f", [lambda a: linalg.slogdet(a).logabsdet, lambda a: linalg.qr(a).Q])
def test_a_singular_matrix_spoils_only_its_own_gradient_and_only_if_used(f):
    a = np.stack([WEIGHTS, np.zeros((3, 3))])
    alone = differences(lambda a: f(a).sum(), WEIGHTS)
    for count, other in (1, 0), (2, np.nan):
        gradient = mg.grad(lambda a, count=count: f(a)[:count].sum())(a)
        assert_allclose(gradient.numpy(), [alone, np.full((3, 3), other)], atol=1e-7)


def projection(vectors):
    return (vectors @ vectors.mT * WEIGHTS).sum()


@pytest.mark.parametrize("a", REPEATED)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "loss",
    [
        lambda a: mg.log(linalg.eigh(a).eigenvalues).sum(),
        lambda a: projection(linalg.eigh(a).eigenvectors[:, :2]),
        lambda a: projection(linalg.eigh(a).eigenvectors[:, 2:]),
        lambda a: mg.log(linalg.svd(a).S).sum(),
        lambda a: projection(linalg.svd(a).U[:, 1:]),
        lambda a: (linalg.svd(a).U @ linalg.svd(a).Vh * WEIGHTS).sum(),
        lambda a: linalg.norm(a, "nuc"),
    ],
)
def test_repeated_values_under_a_loss_that_needs_no_basis(loss, dtype, a):
    assert_allclose(mg.grad(loss)(a.astype(dtype)).numpy(), differences(loss, a), atol=2e-6)


@both_modes
def test_the_identity(run):
    def loss(a):
        (values, vectors), (u, s, vh) = linalg.eigh(a), linalg.svd(a)
        return (values**2).sum() + projection(vectors) + s.sum() + (u @ vh * WEIGHTS).sum()

    expected = 3 * np.eye(3) + (WEIGHTS - WEIGHTS.T) / 2
    assert_allclose(run(mg.grad(loss))(mg.eye(3)).numpy(), expected, atol=1e-6)


def square_root(a):
    values, vectors = linalg.eigh(a)
    return (vectors * values.sqrt()[..., None, :] @ vectors.mT).sum()


def squared_values(a):
    u, s, vh = linalg.svd(a)
    return (u * s**2 @ vh).sum()


def one_vector(a):
    return (linalg.eigh(a).eigenvectors[:, 0] @ WEIGHTS[0]) ** 2


@pytest.mark.parametrize("run", [lambda f: f, lambda f: mg.jit(f, strict=True), mg.vmap], ids=["eager", "jit", "vmap"])
@pytest.mark.parametrize("loss", [square_root, squared_values, one_vector])
def test_a_gradient_that_would_lack_terms_is_refused(loss, run):
    gradient, distinct = run(mg.grad(loss)), np.diag([1.0, 2, 5]) + 0.1
    lift = (lambda a: a[None]) if run is mg.vmap else np.asarray
    assert_allclose(gradient(lift(distinct)).numpy(), lift(differences(loss, distinct)), atol=1e-7)
    for a in REPEATED:
        with pytest.raises(LinAlgError, match="matrix_function"):
            gradient(lift(a))


def by_eigh(a, f):
    values, vectors = linalg.eigh(a)
    return vectors * f(values) @ vectors.mT


def by_svd(a, f):
    u, s, vh = linalg.svd(a, full_matrices=False)
    return u * f(s) @ vh


@both_modes
@pytest.mark.parametrize("target", [[[1, 0.5], [0.5, 1]], [[0, 1], [1, 0]]])
@pytest.mark.parametrize(
    ("rebuild", "f", "scale"),
    [(by_eigh, mg.exp, 0), (by_eigh, mg.log, 1), (by_svd, mg.positive, 1), (by_svd, mg.positive, 0)],
)
@pytest.mark.sampled(3)
def test_it_is_refused_even_where_the_values_get_a_gradient_of_zero(rebuild, f, scale, target, run):
    gradient = run(mg.grad(lambda a: ((rebuild(a, f) - mg.tensor(target)) ** 2).sum()))
    gradient(mg.diag(mg.tensor([1.0, 2])))
    with pytest.raises(LinAlgError, match="matrix_function"):
        gradient(scale * mg.eye(2))


def by_two_calls(a, f):
    vectors = linalg.eigh(a).eigenvectors
    return vectors * f(linalg.eigvalsh(a)) @ vectors.mT


def by_diag(a, f):
    values, vectors = linalg.eigh(a)
    return vectors @ mg.diag(f(values)) @ vectors.mT


def by_einsum(a, f):
    u, s, vh = linalg.svd(a)
    return mg.einsum("ij,j,jk", u, f(s), vh)


class Scale(mg.Op):
    def forward(self, vectors, row):
        return vectors * row

    def backward(self, grad, out, vectors, row):
        return grad * row, (grad * vectors).sum(0)


def by_custom_op(a, f):
    values, vectors = linalg.eigh(a)
    return Scale()(vectors, f(values)) @ vectors.mT


def by_svdvals(a, f):
    u, _, vh = linalg.svd(a)
    return u @ (f(linalg.svdvals(a))[:, None] * vh)


@pytest.mark.parametrize(
    "way",
    [mg.grad, lambda f: mg.jit(mg.grad(f), strict=True), lambda f: mg.grad(mg.jit(f))],
    ids=["eager", "jit", "of jit"],
)
@pytest.mark.parametrize("rebuild", [by_eigh, by_svd, by_two_calls, by_diag, by_einsum, by_custom_op, by_svdvals])
@pytest.mark.parametrize("f", [mg.log, mg.exp])
@pytest.mark.sampled(4)
def test_it_is_refused_even_where_the_vectors_seem_unused(f, rebuild, way):
    def loss(a):
        rebuilt = rebuild(a + a.T, f)
        return rebuilt[0, 1] + rebuilt[2, 2]

    gradient, distinct = way(loss), np.diag([0.5, 0.75, 1])
    assert_allclose(gradient(mg.tensor(distinct)).numpy(), differences(loss, distinct), atol=1e-7)
    with pytest.raises(LinAlgError, match="matrix_function"):
        gradient(mg.tensor(np.diag([0.5, 0.5, 1])))


def pca(x, loss):
    return loss(x, *linalg.eigh(x.T @ x))


LAST_TWO = np.arange(10) >= 8
OF_CENTRED_DATA = {
    "explained": lambda x: pca(x, lambda x, w, v: w[-2:].sum() / w.sum() + ((x @ v[:, -1]) ** 2).mean()),
    "weighted": lambda x: pca(x, lambda x, w, v: ((v[:, -2:] * (w / w.sum())[-2:]) ** 4).sum()),
    "sliced late": lambda x: pca(x, lambda x, w, v: ((x @ v / mg.sqrt(w + 0.1))[:, -2:] ** 4).mean()),
    "masked": lambda x: pca(x, lambda x, w, v: mg.sin(v * LAST_TWO * w @ v.T).mean()),
    "two calls": lambda x: pca(x, lambda x, w, v: ((v[:, -1] * linalg.eigvalsh(x.T @ x)[-1]) ** 4).mean() / 1e3),
    "svd": lambda x: (lambda u, s, vh: s[0] ** 2 / (s**2).sum() * (vh[0] ** 4).sum())(*linalg.svd(x)),
    "zca": lambda x: ((x @ by_eigh(x.T @ x / 4 + 0.01 * mg.eye(10), lambda w: w**-0.5)) ** 3).mean(),
    "squared": lambda x: (by_svd(x, mg.square) ** 3).mean(),
    "shrunk": lambda x: (by_svd(x, lambda s: mg.relu(s - 0.5)) ** 3).mean(),
}


@both_modes
@pytest.mark.parametrize("name", OF_CENTRED_DATA)
@pytest.mark.sampled(2)
def test_data_of_low_rank_under_a_loss_that_lacks_no_terms(name, run):
    def loss(x):
        return OF_CENTRED_DATA[name](x - x.mean(0))

    x, gradient = np.random.default_rng(0).normal(size=(4, 10)), run(mg.grad(loss))
    expected = differences(loss, x)
    for dtype, tolerance in [("float64", 1e-6), ("float32", 1e-3)] * 2:
        assert_allclose(gradient(mg.tensor(x, dtype)).numpy(), expected, atol=tolerance * abs(expected).max())


@both_modes
@pytest.mark.parametrize("values", [linalg.eigvalsh, linalg.svdvals, lambda a: linalg.svd(a).S])
@pytest.mark.sampled(2)
def test_second_derivatives_of_repeated_values_are_refused(values, run):
    hessian = run(mg.hessian(lambda a: (values(a + a.T) ** 2).sum()))
    expected = mg.hessian(lambda a: ((a + a.T) ** 2).sum())(WEIGHTS)
    assert_allclose(hessian(WEIGHTS).numpy(), expected.numpy(), atol=1e-12)
    for a in REPEATED:
        with pytest.raises(LinAlgError, match="matrix_function"):
            hessian(a)


@pytest.mark.parametrize("a", REPEATED)
@pytest.mark.parametrize(
    "loss", [lambda a: linalg.eigvalsh(a)[2] ** 2, lambda a: linalg.norm(a, 2) ** 2, lambda a: linalg.norm(a, "nuc")]
)
def test_second_derivatives_that_need_no_basis(loss, a):
    expected = differences(lambda a: (mg.grad(loss)(a) * WEIGHTS).sum(), a)
    assert_allclose(np.tensordot(mg.hessian(loss)(a).numpy(), WEIGHTS), expected, atol=1e-7)


def test_an_unused_matrix_may_have_repeated_values():
    def loss(a):
        values, vectors = linalg.eigh(a)
        return (vectors * values[:, None] @ vectors.mT)[0].sum()

    expected = [np.tri(3) + np.tri(3, k=-1), np.zeros((3, 3))]
    assert_allclose(mg.grad(loss)(np.stack([WEIGHTS, np.eye(3)])).numpy(), expected, atol=1e-12)


@pytest.mark.parametrize("vectors", [lambda a: linalg.svd(a).U, lambda a: linalg.qr(a, "complete").Q])
def test_a_loss_of_one_of_the_extra_vectors_is_refused(vectors):
    with pytest.raises(ValueError, match="basis of the extra vectors"):
        mg.grad(lambda a: vectors(a)[0, 2])(WEIGHTS[:, :1])


@both_modes
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-6), ("float64", 1e-8)])
@pytest.mark.parametrize("f", [mg.exp, lambda w: mg.exp(w) - 1], ids=["exp", "cancelling"])
@pytest.mark.sampled(2)
def test_matrix_function_at_any_gap(f, dtype, tolerance, run):
    spectra = [[at, at + gap, last] for gap in [0, *10.0 ** np.arange(-17, 1)] for at, last in [(0, 0), (1, -2)]]
    a = np.array([ROTATION * w @ ROTATION.T for w in spectra], dtype)
    both = run(mg.value_and_grad(lambda a: (linalg.matrix_function((a + a.mT) / 2, f) * WEIGHTS).sum()))
    expected = [scipy.linalg.expm_frechet(np.float64(each), (WEIGHTS + WEIGHTS.T) / 2)[1] for each in a]
    for _ in range(2):
        assert_allclose(both(mg.tensor(a))[1].numpy(), expected, atol=tolerance)


@pytest.mark.parametrize("f", [mg.sign, mg.relu, mg.sin, lambda w: w**3])
@pytest.mark.parametrize("values", [[-1, 1, 1], [-2 * np.pi, 2 * np.pi, 2 * np.pi]])
def test_matrix_function_with_equal_slopes_far_apart(f, values):
    def loss(a):
        return (linalg.matrix_function(a, f) * WEIGHTS).sum()

    a = ROTATION * values @ ROTATION.T
    assert_allclose(mg.grad(loss)(a).numpy(), differences(loss, a), atol=1e-6)


@both_modes
def test_matrix_function_differentiates_what_f_closes_over(run):
    def flow(t, a):
        return (linalg.matrix_function(a, lambda w: mg.exp(t * w)) * WEIGHTS).sum()

    a, times = REPEATED[1], np.array([0, 0.5])
    expected = [(a @ scipy.linalg.expm(t * a) * WEIGHTS).sum() for t in times]
    assert_allclose(run(mg.vmap(mg.grad(flow), (0, None)))(times, a).numpy(), expected)


def test_higher_derivatives_of_matrix_function_are_right_or_refused():
    ours, reference = (
        (lambda a: linalg.matrix_function(a + a.T, lambda w: w**3)),
        lambda a: linalg.matrix_power(a + a.T, 3),
    )
    assert_allclose(*[mg.jvp(f, (REPEATED[1],), (WEIGHTS,))[1].numpy() for f in (ours, reference)])
    assert_allclose(*[mg.jacobian(mg.hessian(f))(WEIGHTS[:2, :2]).numpy() for f in (ours, reference)], atol=1e-10)
    with pytest.raises(LinAlgError, match="repeated values"):
        mg.hessian(ours)(REPEATED[1])


@both_modes
@pytest.mark.parametrize("decompose", [linalg.eigh, lambda a: linalg.svd(a)[1::-1]], ids=["eigh", "svd"])
def test_whitening_keeps_the_terms_of_small_values_that_are_close(decompose, run):
    def loss(a):
        values, vectors = decompose(a)
        return (vectors / values.sqrt() @ vectors.mT * WEIGHTS).sum()

    a = np.float32(ROTATION * [1, 4e-6, 3e-6] @ ROTATION.T)
    expected = differences(loss, np.float64(a), 1e-10)
    assert_allclose(run(mg.grad(loss))(a).numpy(), expected, atol=1e-4 * abs(expected).max())


@both_modes
def test_a_singular_value_of_zero(run):
    gradient = run(mg.grad(lambda a: (by_svd(a, mg.positive) * WEIGHTS[: len(a)]).sum()))
    assert_allclose(gradient(np.diag([2.0, 1, 0])).numpy(), WEIGHTS, atol=1e-12)
    for a in np.diag([2.0, 0, 0]), np.diag([2.0, 0, 0])[:2]:
        with pytest.raises(LinAlgError, match="matrix_function"):
            gradient(a)


def test_the_rank_of_a_large_16_bit_matrix():
    assert linalg.matrix_rank(mg.eye(200, dtype=mg.bfloat16)) == 200


@pytest.mark.parametrize("shape", [(4, 2), (2, 4), (3, 3)])
def test_the_leading_vectors_of_a_matrix_of_rank_one(shape):
    def loss(a):
        u, s, vh = linalg.svd(a)
        return mg.sin(s[0] * mg.outer(u[:, 0], vh[0])).sum()

    a = np.outer(np.arange(1.0, shape[0] + 1), np.cos(np.arange(shape[1])))
    assert_allclose(mg.grad(loss)(a).numpy(), differences(loss, a), atol=1e-7)


@pytest.mark.parametrize("f", [linalg.cholesky, lambda a: linalg.eigh(a).eigenvectors])
def test_only_the_lower_triangle_is_read(f):
    a = np.diag([2.0, 4, 7]) + np.tril(WEIGHTS)
    spoiled, gradient = a + np.triu(np.full((3, 3), np.nan), 1), mg.grad(lambda a: f(a).sum())
    assert_array_equal(gradient(spoiled).numpy(), np.tril(gradient(a).numpy()))


@pytest.mark.parametrize(("lower", "trans"), list(itertools.product([False, True], "NTC")))
def test_large_triangular_systems(lower, trans):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(101, 101)) + 1j * rng.normal(size=(101, 101)) + 20 * np.eye(101), rng.normal(size=(101, 2))
    expected = scipy.linalg.solve_triangular(a, b, trans, lower)
    a[np.triu_indices(101, 1) if lower else np.tril_indices(101, -1)] = np.nan
    assert_allclose(linalg.solve_triangular(a, b, trans, lower).numpy(), expected, atol=1e-14)


@pytest.mark.parametrize("f", UNARY, ids=lambda f: f.__name__)
@pytest.mark.parametrize("dtype", ["float16", "complex64"])
def test_other_types_and_the_names_of_results(f, dtype):
    a = np.array([[4, 1 - 1j], [1 + 1j, 3]], "complex64")
    a = a if dtype == "complex64" else a.real
    ours, expected = f(a.astype(dtype)), getattr(np.linalg, f.__name__)(a)
    assert getattr(ours, "_fields", None) == getattr(expected, "_fields", None)
    for x, y in zip(ours, expected) if isinstance(ours, tuple) else [(ours, expected)]:
        assert_array_equal(x.numpy(), y.astype(dtype) if dtype == "float16" else y, strict=True)


@pytest.mark.parametrize("f", [linalg.solve, linalg.solve_triangular])
def test_a_list_keeps_its_digits_beside_float64(f):
    assert f([[0.1]], np.ones(1)).item() == 10


@pytest.mark.parametrize("f", UNARY, ids=lambda f: f.__name__)
def test_a_vector_is_no_matrix(f):
    with pytest.raises(LinAlgError, match=rf"{f.__name__}: shape \(3,\) is not"):
        f(mg.ones(3))


@both_modes
@pytest.mark.parametrize(
    ("f", "value", "message"),
    [
        (linalg.inv, 0, "inv: Singular"),
        (lambda a: linalg.solve(a, a), 1, "solve: Singular"),
        (lambda a: linalg.solve_triangular(a, a), 0, "solve_triangular: Singular"),
        (linalg.cholesky, -1, "cholesky: Matrix is not positive definite"),
        (linalg.svd, np.nan, "svd: SVD did not converge"),
    ],
)
def test_failures_on_values(run, f, value, message):
    f = run(f)
    f(mg.eye(2))
    with pytest.raises(LinAlgError, match=message):
        f(mg.full((2, 2), value, "float32"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: linalg.inv(mg.ones((2, 3))), "inv: .* square"),
        (lambda: linalg.solve(mg.ones((5, 3, 3)), mg.ones((5, 3))), r"solve: .* use b\[..., None\]"),
        (lambda: linalg.solve(mg.ones((5, 3, 3)), mg.ones((4, 3, 1))), "solve: .* do not broadcast"),
        (lambda: linalg.solve_triangular(mg.eye(1), [1], trans="X"), "trans must be"),
        (lambda: linalg.solve_triangular(mg.eye(1), [np.inf], check_finite=True), "inf or NaN"),
        (lambda: linalg.eigh(mg.eye(2), "X"), "eigh: UPLO"),
        (lambda: linalg.matrix_function(mg.eye(2), mg.sum), "matrix_function: f must be elementwise"),
        (lambda: linalg.qr(mg.eye(2), "raw"), "qr: mode"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
