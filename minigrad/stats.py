"""Densities and distribution functions with the names and arguments of `scipy.stats`, whose own take no tensors.

>>> mg.grad(lambda loc: mg.stats.norm.logpdf(mg.tensor([1.0, 2.0]), loc).sum())(0.0)
Tensor(3.)
"""

import functools
import inspect
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from .core import dtypes
from .core.op import Array
from .core.sizes import same_shape
from .ops.base.operands import cast, promote
from .ops.elementwise.family import where
from .ops.elementwise.incomplete_gamma import gammainc, gammaincc
from .ops.elementwise.special import betaln, gammaln, log_ndtr, ndtr
from .ops.elementwise.transcendental import xlogy
from .ops.linalg.decompositions import cholesky
from .ops.linalg.solvers import solve_triangular
from .tensors.public import public
from .tensors.tensor import Tensor

__all__ = ["beta", "chi2", "gamma", "multivariate_normal", "norm", "poisson", "t"]

_LOG_TWO_PI = math.log(2 * math.pi)
_MEANINGS = {
    "pdf": "probability density function",
    "pmf": "probability mass function",
    "cdf": "cumulative distribution function",
    "sf": "survival function, `1 - cdf`",
}


def _method(name: str, formula: Callable[..., Array], *, exponentiated: bool = False) -> Callable[..., Tensor]:
    """`formula` in float64, since the terms of a log density cancel, and rounded once."""
    signature = inspect.signature(formula)

    @functools.wraps(formula)
    def method(*args: Any, **kwargs: Any) -> Array:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        if not dtypes.is_float(dtype := promote(*bound.args, rule=dtypes.inexact)[0].dtype):
            raise TypeError(f"{name} is not defined for {dtype}")
        with np.errstate(all="ignore"):
            result = formula(*promote(*bound.args, rule=lambda _: dtypes.float64))
            return cast(np.exp(result) if exponentiated else result, dtype)

    method.__name__ = method.__qualname__ = name
    method.__doc__ = f"The {'logarithm of the ' * name.startswith('log')}{_MEANINGS[name.removeprefix('log')]}."
    return public(method)


def _distribution(doc: str, **formulas: Callable[..., Array]) -> SimpleNamespace:
    methods = {name: _method(name, formula) for name, formula in formulas.items()}
    density = "pdf" if "logpdf" in formulas else "pmf"
    methods[density] = _method(density, formulas[f"log{density}"], exponentiated=True)
    return SimpleNamespace(__doc__=doc, **methods)


def _standard(x: Array, loc: Array, scale: Array, *shapes: Array) -> Array:
    """The point in the standard distribution; NaN unless the scale and the shapes are positive."""
    return where(functools.reduce(np.minimum, shapes, scale) > 0, (x - loc) / scale, math.nan)


def _norm_logpdf(x: Array, loc: Array = 0, scale: Array = 1) -> Array:
    return -(np.square(_standard(x, loc, scale)) + _LOG_TWO_PI) / 2 - np.log(scale)


def _t_logpdf(x: Array, df: Array, loc: Array = 0, scale: Array = 1) -> Array:
    z = _standard(x, loc, scale, df)
    finite = -(df + 1) / 2 * np.log1p(z * z / df) - betaln(df / 2, 0.5) - np.log(df) / 2 - np.log(scale)
    return where(df == math.inf, _norm_logpdf(x, loc, scale), finite)


def _gamma_logpdf(x: Array, a: Array, loc: Array = 0, scale: Array = 1) -> Array:
    z = _standard(x, loc, scale, a)
    return where((z < 0) | (z == math.inf), -math.inf, xlogy(a - 1, z) - z - gammaln(a) - np.log(scale))


def _gamma_cdf(x: Array, a: Array, loc: Array = 0, scale: Array = 1) -> Array:
    z = _standard(x, loc, scale, a)
    return where(z < 0, 0, gammainc(a, z))


def _beta_logpdf(x: Array, a: Array, b: Array, loc: Array = 0, scale: Array = 1) -> Array:
    z = _standard(x, loc, scale, a, b)
    right = where((b == 1) & (z == 1), 0, (b - 1) * np.log1p(-z))
    return where((z < 0) | (z > 1), -math.inf, xlogy(a - 1, z) + right - betaln(a, b) - np.log(scale))


def _poisson_logpmf(k: Array, mu: Array, loc: Array = 0) -> Array:
    k = where(mu >= 0, k - loc, math.nan)
    return where((k < 0) | (k > np.floor(k)) | (k == math.inf), -math.inf, xlogy(k, mu) - mu - gammaln(k + 1))


def _poisson_cdf(k: Array, mu: Array, loc: Array = 0) -> Array:
    k = where(mu >= 0, np.floor(k - loc), math.nan)
    return where(k < 0, 0, gammaincc(k + 1, mu))


def _multivariate_normal_logpdf(x: Array, mean: Array, cov: Array) -> Array:
    if cov.ndim != 2 or not all(same_shape(each, cov.shape[1:]) for each in (x.shape[-1:], mean.shape[-1:])):
        raise ValueError(
            f"multivariate_normal needs shapes (..., n), (..., n), (n, n), not {x.shape}, {mean.shape} and {cov.shape}"
        )
    root, size, offsets = cholesky(cov), cov.shape[0], x - mean
    z = solve_triangular(root, offsets.reshape(-1, size).T, lower=True)
    squares = np.sum(z * z + _LOG_TWO_PI, 0).reshape(offsets.shape[:-1])
    return -squares / 2 - np.sum(np.log(np.diagonal(root)))


norm = _distribution(
    "The normal distribution.",
    logpdf=_norm_logpdf,
    cdf=lambda x, loc=0, scale=1: ndtr(_standard(x, loc, scale)),
    sf=lambda x, loc=0, scale=1: ndtr(-_standard(x, loc, scale)),
    logcdf=lambda x, loc=0, scale=1: log_ndtr(_standard(x, loc, scale)),
    logsf=lambda x, loc=0, scale=1: log_ndtr(-_standard(x, loc, scale)),
)
t = _distribution("Student's t-distribution.", logpdf=_t_logpdf)
gamma = _distribution("The gamma distribution.", logpdf=_gamma_logpdf, cdf=_gamma_cdf)
chi2 = _distribution(
    "The chi-squared distribution.",
    logpdf=lambda x, df, loc=0, scale=1: _gamma_logpdf(x, df / 2, loc, 2 * scale),
    cdf=lambda x, df, loc=0, scale=1: _gamma_cdf(x, df / 2, loc, 2 * scale),
)
beta = _distribution("The beta distribution.", logpdf=_beta_logpdf)
poisson = _distribution("The Poisson distribution.", logpmf=_poisson_logpmf, cdf=_poisson_cdf)
multivariate_normal = _distribution("The normal distribution of vectors.", logpdf=_multivariate_normal_logpdf)
