"""SciPy with tensors. These tests run a second time, under `SCIPY_ARRAY_API=1`."""

import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize, special, stats

import minigrad as mg

DATA = np.random.default_rng(0).uniform(0.1, 0.9, (3, 4))
DISPATCHING = os.environ.get("SCIPY_ARRAY_API") == "1"  # SciPy reads it once, on import
BINARY = ("xlogy", "beta", "betaln", "gammainc", "gammaincc")

DIFFERENTIABLE = {
    **{name: getattr(special, name) for name in mg.array_api.special.__all__},
    "logsumexp": lambda x: special.logsumexp(x, axis=1),
    "logsumexp with weights": lambda x: special.logsumexp(x[0], b=x[1]),
    "softmax": lambda x: special.softmax(x, axis=0),
    "log_softmax": special.log_softmax,
    **{name: lambda x, name=name: getattr(special, name)(x[0], x) for name in BINARY},
    "multigammaln": lambda x: special.multigammaln(x + 1, 3),
    "polygamma": lambda x: special.polygamma(1, x + 1),
    "zscore": lambda x: stats.zscore(x, axis=1, ddof=1),
    "skew": lambda x: stats.skew(x, axis=None, bias=False),
    "entropy": stats.entropy,
    "trapezoid": lambda x: integrate.trapezoid(x, x[0]),
}


def test_again_with_the_array_api_switched_on():
    command = [sys.executable, "-m", "pytest", "-pno:cacheprovider", "--noconftest", __file__, "-k", "not again"]
    switches = {"SCIPY_ARRAY_API": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, env=os.environ | switches, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_it_gives_the_gradient_or_without_its_switch_an_error(name):
    function, x = DIFFERENTIABLE[name], mg.tensor(DATA, requires_grad=True)
    if not (DISPATCHING or isinstance(getattr(special, name, None), np.ufunc)):
        with pytest.raises(TypeError, match=r"drop its gradient|SCIPY_ARRAY_API=1"):
            function(x)
        return
    y, expected = function(x), function(DATA)
    assert_allclose(y.numpy(), expected, rtol=1e-12, strict=True)
    weights = np.random.default_rng(1).normal(size=y.shape)
    slopes = optimize.approx_fprime(DATA.ravel(), lambda a: np.sum(weights * function(a.reshape(DATA.shape))))
    assert_allclose(mg.gradients(y, x, [weights])[0].ravel(), slopes, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "call",
    [
        special.k0,
        stats.norm.cdf,
        lambda x: stats.pearsonr(x[0], x[1]),
        lambda x: integrate.quad(np.sin, 0, x[0, 0]),
        lambda x: integrate.quad(lambda t: t * x[0, 0], 0, 1),
    ],
)
def test_it_never_drops_a_gradient(call):
    with pytest.raises(TypeError, match=r"drop its gradient|SCIPY_ARRAY_API=1"):
        call(mg.tensor(DATA, requires_grad=True))


def test_it_gets_the_edges_of_our_own_special_functions():
    x = np.array([-np.inf, -30, -1, 0, 1e-300, 0.5, 0.5 + 1e-12, 1, 2, np.inf, np.nan])
    for name in "entr", "logit", "ndtr":
        assert_allclose(getattr(mg.array_api.special, name)(mg.tensor(x)), getattr(special, name)(x), rtol=1e-12)


def bowl(x):
    return mg.sum(mg.exp(x) - DATA[0] * x)


@pytest.mark.filterwarnings("ignore:numpy.isfortran is deprecated")  # SciPy calls it
@pytest.mark.parametrize(
    "method", [None, "BFGS", "L-BFGS-B", "CG", "TNC", "SLSQP", "Newton-CG", "trust-constr", "trust-exact", "dogleg"]
)
def test_it_minimizes_as_with_a_gradient_in_numpy(method):
    def minimize(fun, hess):
        hess = hess if method in ("trust-exact", "dogleg") else None
        return optimize.minimize(fun, np.zeros(4), jac=True, hess=hess, method=method, tol=1e-12)

    ours = minimize(mg.value_and_grad(bowl), mg.hessian(bowl))
    theirs = minimize(lambda x: (np.sum(np.exp(x) - DATA[0] * x), np.exp(x) - DATA[0]), lambda x: np.diag(np.exp(x)))
    assert type(ours.x) is np.ndarray
    assert_allclose(ours.x, np.log(DATA[0]), atol=1e-5)
    assert_allclose(ours.fun, theirs.fun, rtol=1e-12)


def test_it_takes_compiled_gradients_constraints_and_jacobians():
    on_plane = {"type": "eq", "fun": mg.sum, "jac": mg.grad(mg.sum)}
    found = optimize.minimize(mg.jit(mg.value_and_grad(bowl)), np.ones(4), jac=True, constraints=on_plane, tol=1e-14)
    assert_allclose([found.x.sum(), np.ptp(np.exp(found.x) - DATA[0])], 0, atol=1e-6)
    found = optimize.least_squares(mg.grad(bowl), np.zeros(4), mg.hessian(bowl), gtol=1e-14)
    assert_allclose(found.x, np.log(DATA[0]), rtol=1e-10)


def test_the_compositions_of_gamma_at_poles_and_in_tails():
    ours = mg.array_api.special
    x = np.array(
        [-200, -30.5, -3, -2 + 1e-9, -1.5, -0.5, -0.0, 0, 1e-300, 0.5, 1, 2 - 1e-9, 2, 150, 200, np.inf, np.nan]
    )
    for name in "rgamma", "gammasgn", "erfcinv":
        assert_allclose(getattr(ours, name)(mg.tensor(x)).numpy(), getattr(special, name)(x), rtol=1e-13, err_msg=name)
    a, b = np.meshgrid(*[[-2.5, -0.75, -0.25, 1e-5, 2, 0.5, 3, 40, 600, np.nan]] * 2)
    assert_allclose(ours.beta(mg.tensor(a), b).numpy(), special.beta(a, b), rtol=1e-11)
    others = [-2.5, 0.5, 1, 2, 3, 4]
    assert_allclose(ours.beta(-3, mg.tensor(others, mg.float64)).numpy(), special.beta(-3, others), rtol=1e-13)
    assert_allclose(ours.gammaincc(a, b).numpy(), special.gammaincc(a, b), rtol=1e-9)
    assert_allclose(mg.grad(lambda x: ours.rgamma(x).sum())(np.array([0.0, -1, -3])).numpy(), [1, -1, -6])
    found = ours.multigammaln(mg.tensor([1, 1.5, 9], mg.float64), 3)
    assert_allclose(found.numpy(), [np.nan, *special.multigammaln([1.5, 9], 3)], rtol=1e-14)
