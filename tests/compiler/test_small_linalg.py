"""Small solvers, factorizations and determinants in native code, against NumPy and SciPy."""

import numpy as np
import pytest
import scipy.linalg
from jit_checks import assert_same, strict
from numpy.linalg import LinAlgError

import minigrad as mg

pytestmark = pytest.mark.native


def everything(linalg, a, b):
    square = a @ a.mT + np.eye(a.shape[-1], dtype=a.dtype)
    triangular = [linalg.solve_triangular(square, b, lower=lower) for lower in (False, True)]
    return [linalg.solve(a, b), linalg.inv(a), linalg.det(a), *linalg.slogdet(a), linalg.cholesky(square), *triangular]


class Reference:
    solve, inv, det, slogdet = np.linalg.solve, np.linalg.inv, np.linalg.det, np.linalg.slogdet
    cholesky, solve_triangular = np.linalg.cholesky, scipy.linalg.solve_triangular


@pytest.mark.parametrize(
    ("a", "b", "dtype"),
    [
        ((1, 1), (1, 2), "f8"),
        ((11, 3, 3), (3, 1), "f4"),
        ((2, 1, 4, 4), (3, 4, 5), "f8"),
        ((5, 13, 13), (5, 13, 2), "f8"),
    ],
)
def test_values_and_gradients(a, b, dtype):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=a).astype(dtype), rng.normal(size=b).astype(dtype)

    def f(a, b):
        results = everything(mg.linalg, a, b)
        return sum(mg.sin(y).sum() for y in results), results

    jitted, tolerance = strict(mg.grad(f, (0, 1), has_aux=True)), 2e-3 if dtype == "f4" else 1e-7
    grads, results = jitted(mg.tensor(a), mg.tensor(b))
    assert "NumPy" not in jitted.explain()
    assert_same([y.numpy() for y in results], list(map(np.asarray, everything(Reference, a, b))), tolerance, tolerance)
    assert_same(grads, mg.grad(f, (0, 1), has_aux=True)(a, b)[0], tolerance, tolerance)


SPECIAL = {
    "singular": [[1, 2, 3], [2, 4, 6], [0, 1, 1]],
    "singular but for rounding": [[0.1, 0.2, 0.3], [0.4, 0.5, 0.6], [0.7, 0.8, 0.9]],
    "zeros": np.zeros((3, 3)),
    "a permutation": np.eye(3)[[1, 2, 0]],
    "badly scaled": [[1, 1, 0], [1e-30, 2e-30, 0], [0, 0, 1e200]],
    "huge, then tiny": np.diag([1e200, 1e200, 1e-300]),
    "not positive": -np.eye(3),
    "NaN": np.diag([1, np.nan, 1]),
    "inf": np.diag([1, np.inf, 1]),
}
FUNCTIONS = {
    "solve": lambda a: mg.linalg.solve(a, mg.ones((3, 1), a.dtype)),
    "solve_triangular": lambda a: mg.linalg.solve_triangular(a, mg.ones((3, 1), a.dtype)),
    "gradient of det": mg.grad(lambda a: mg.linalg.det(a).sum()),
    **{name: getattr(mg.linalg, name) for name in ("inv", "det", "slogdet", "cholesky")},
}


@pytest.mark.parametrize("is_whole", [True, False])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_special_matrices_give_what_they_do_eagerly(name, is_whole):
    f, calls = FUNCTIONS[name], mg.zeros(())

    @strict
    def jitted(a):
        if not is_whole:
            print(end="")
        result = f(a)
        calls[...] += 1
        return result

    for special in SPECIAL.values():
        a, before = mg.tensor(np.stack([*[np.eye(3)] * 4, special])), calls.item()
        try:
            expected = f(a)
        except LinAlgError as error:
            with pytest.raises(LinAlgError) as raised:
                jitted(a)
            assert str(raised.value) == str(error) and calls == before
        else:
            assert_same(jitted(a), expected, 1e-9, 1e-12)
            assert calls == before + 1
