"""`mg.stats` against `scipy.stats`."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import minigrad as mg

SHAPES = {"norm": 0, "t": 1, "gamma": 1, "chi2": 1, "beta": 2, "poisson": 1}
METHODS = [(name, method) for name in SHAPES for method in vars(getattr(mg.stats, name)) if method[0] != "_"]
COV = np.array([[2.0, 0.3, -0.5], [0.3, 1.0, 0.2], [-0.5, 0.2, 1.5]])


def both(name, method):
    return [getattr(getattr(module, name), method) for module in (mg.stats, stats)]


def differences(function, args, at, step=1e-6):
    """The derivative of the sum of the results, in each element of one argument."""

    def moved(direction):
        return np.sum(function(*args[:at], args[at] + direction.reshape(args[at].shape), *args[at + 1 :]))

    slopes = [(moved(each) - moved(-each)) / (2 * step) for each in step * np.eye(args[at].size)]
    return np.reshape(slopes, args[at].shape)


@pytest.mark.parametrize(("name", "method"), METHODS)
def test_values_in_the_tails_at_the_edges_and_for_invalid_parameters(name, method):
    ours, scipys = both(name, method)
    points = [-1e3, -30, -1, 0, 1e-200, 0.25, 0.5, 1, 2, 7, 60, 1e3, np.nan]
    shapes = [[-1, 0, 0.5, 1, 2, 40.5, np.nan]] * SHAPES[name]
    scales = [] if name == "poisson" else [[1, 2, 0, -1]]
    args = np.array(list(itertools.product(points, *shapes, [0, -1], *scales))).T
    with np.errstate(all="ignore"):
        expected = scipys(*args)
    assert_allclose(ours(*args).numpy(), expected, rtol=1e-11, atol=1e-15 if "log" in method else 1e-300, strict=True)


@pytest.mark.parametrize(("name", "method"), METHODS)
def test_gradients(name, method):
    ours, scipys = both(name, method)
    shapes = [np.array([[1.0], [2.0], [3.5]])] * SHAPES[name]
    is_discrete = name == "poisson"
    args = [np.array([0, 3]), *shapes] if is_discrete else [np.array([0.4, 0.9]), *shapes, *np.array([[0.1], [1.3]])]
    for at in range(is_discrete, len(args)):
        found = mg.grad(lambda *args: ours(*args).sum(), at)(*args)
        assert_allclose(found.numpy(), differences(scipys, args, at), rtol=1e-6, atol=1e-8)


def test_a_point_outside_the_support_leaves_the_gradient_of_the_others():
    for density, shapes in (mg.stats.gamma.pdf, ()), (mg.stats.gamma.cdf, ()), (mg.stats.beta.pdf, (3,)):
        slope = mg.grad(lambda a, x: density(x, a, *shapes).sum())  # noqa: B023
        assert slope(2.5, mg.tensor([-1, 0.5])) == slope(2.5, mg.tensor([0.5]))


def test_float32_is_rounded_once_and_keywords_work():
    counts, rate = np.array([99_500, 100_300]), mg.tensor(1e5)
    found = mg.stats.poisson.logpmf(mu=rate, k=counts)
    assert_allclose(found.numpy(), stats.poisson.logpmf(counts, 1e5).astype(np.float32), rtol=2e-7, strict=True)
    assert_allclose(mg.stats.t.logpdf(mg.tensor(2.0), np.inf, scale=3).item(), stats.norm.logpdf(2, 0, 3), rtol=2e-7)
    with pytest.raises(TypeError, match="cdf is not defined for complex"):
        mg.stats.norm.cdf(1j)


def test_the_multivariate_normal():
    ours, scipys = both("multivariate_normal", "logpdf")
    args = [np.random.default_rng(0).normal(size=(2, 4, 3)), np.array([0.1, -1, 2]), COV]
    assert_allclose(ours(*args).numpy(), scipys(*args), rtol=1e-13, strict=True)
    for at in range(3):
        found = mg.grad(lambda *args: ours(*args).sum(), at)(*args)
        assert_allclose(found.numpy(), differences(scipys, args, at), rtol=1e-6, atol=1e-7)
    with pytest.raises(ValueError, match="needs shapes"):
        ours(np.ones((3, 1)), args[1], COV)
    with pytest.raises(np.linalg.LinAlgError):
        ours(*args[:2], -COV)


def test_under_vmap_and_jit():
    x, dfs = np.array([0.5, -2.0, 1.0]), np.array([1.5, 4.0])
    expected = [stats.t.logpdf(x, df).sum() + stats.multivariate_normal.pdf(x, x / df, COV) for df in dfs]
    mapped = mg.vmap(lambda df: mg.stats.t.logpdf(x, df).sum() + mg.stats.multivariate_normal.pdf(x, x / df, COV))
    assert_allclose(mapped(dfs).numpy(), expected, rtol=1e-12)
    compiled = mg.jit(mg.stats.norm.logpdf)
    for scale in 1.0, 2.0, 3.0:
        assert_allclose(compiled(mg.tensor(x), 1, mg.tensor(scale)).numpy(), stats.norm.logpdf(x, 1, scale), rtol=1e-12)
