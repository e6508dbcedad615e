"""The Kullback-Leibler divergence, by a table of formulas for pairs of classes."""

import math
from collections.abc import Callable
from itertools import product
from typing import Any, TypeVar

from ..core import dtypes
from ..core.op import Array
from ..core.sizes import same_shape
from ..ops.elementwise.special import betaln, digamma, gammaln, ndtr, wide
from ..ops.elementwise.transcendental import xlogy
from ..tensors.creation import asarray, zeros_like
from ..tensors.functions import where
from ..tensors.tensor import Tensor
from .bernoulli import Bernoulli
from .beta import Beta
from .categorical import Categorical, weighted
from .constraints import last_axes
from .dirichlet import Dirichlet, expected_logs, log_beta
from .distribution import Distribution, Parametric
from .exponential import Exponential
from .gamma import Gamma
from .independent import Independent
from .laplace import Laplace
from .log_normal import LogNormal
from .multivariate_normal import MultivariateNormal, solved
from .normal import LOG_ROOT_TWO_PI, Normal
from .poisson import Poisson
from .transformed_distribution import TransformedDistribution
from .uniform import Uniform

Formula = TypeVar("Formula", bound=Callable[[Any, Any], Any])

_FORMULAS: dict[tuple[type, type], Callable[[Any, Any], Any]] = {}


def register_kl(type_p: type[Distribution], type_q: type[Distribution]) -> Callable[[Formula], Formula]:
    """A decorator that makes `formula(p, q)` the `kl_divergence` of these classes and their subclasses."""
    if not all(isinstance(kind, type) and issubclass(kind, Distribution) for kind in (type_p, type_q)):
        raise TypeError(f"register_kl takes two classes of distributions, not {type_p!r} and {type_q!r}")
    return _for([type_p], [type_q])


def _for(firsts: list[type], seconds: list[type]) -> Callable[[Formula], Formula]:
    def register(formula: Formula) -> Formula:
        _FORMULAS.update(dict.fromkeys(product(firsts, seconds), formula))
        return formula

    return register


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """The mean of `p.log_prob(x) - q.log_prob(x)` under `p`, in closed form, for each pair in the batches.

    >>> mg.distributions.kl_divergence(mg.distributions.Normal(1.0, 1.0), mg.distributions.Normal(0.0, 1.0))
    Tensor(0.5)
    """
    formula = next(filter(None, map(_FORMULAS.get, product(type(p).__mro__, type(q).__mro__))), None)
    if formula is None:
        raise NotImplementedError(
            f"kl_divergence has no formula for {type(p).__name__} and {type(q).__name__}; "
            "average p.log_prob(x) - q.log_prob(x) over x = p.rsample(shape), or give one to register_kl"
        )
    if not same_shape(p.event_shape, q.event_shape):
        raise ValueError(f"kl_divergence: events of shapes {p.event_shape} and {q.event_shape} cannot be compared")
    return asarray(formula(p, q))


def _rounded(result: Array, p: Parametric, q: Parametric) -> Tensor:
    return asarray(result, dtypes.common(p._dtype, q._dtype))


def _log_ratio(a: Tensor, b: Tensor) -> Tensor:
    return a.log() - b.log()  # the ratio itself may underflow


@register_kl(Normal, Normal)
def _normals(p: Normal, q: Normal) -> Tensor:
    spread, offset = p.scale / q.scale, (p.loc - q.loc) / q.scale
    return (spread.square() + offset.square() - 1) / 2 - _log_ratio(p.scale, q.scale)


@register_kl(MultivariateNormal, MultivariateNormal)
def _multivariate_normals(p: MultivariateNormal, q: MultivariateNormal) -> Tensor:
    spread = solved(q._factor(), p._factor()).square().sum((-2, -1))
    return (spread + q._squared_distance(p.loc) - p.event_shape[0]) / 2 + q._log_volume() - p._log_volume()


@register_kl(Laplace, Laplace)
def _laplaces(p: Laplace, q: Laplace) -> Tensor:
    offset = p.loc - q.loc
    distance = where(offset < 0, -offset, offset)  # the result has no kink, though `abs` has
    return (distance + p.scale * (-distance / p.scale).exp()) / q.scale - 1 - _log_ratio(p.scale, q.scale)


@register_kl(Normal, Laplace)
def _normal_and_laplace(p: Normal, q: Laplace) -> Tensor:
    z = (p.loc - q.loc) / p.scale
    distance = p.scale * (math.sqrt(2 / math.pi) * (z.square() / -2).exp() + z * (2 * ndtr(z) - 1))
    return distance / q.scale + (2 * q.scale).log() - p.entropy()  # type: ignore[no-any-return]


@register_kl(Dirichlet, Dirichlet)
def _dirichlets(p: Dirichlet, q: Dirichlet) -> Tensor:
    a, b = wide(p.concentration), wide(q.concentration)
    return _rounded(log_beta(b) - log_beta(a) + ((a - b) * expected_logs(a)).sum(-1), p, q)


@register_kl(Beta, Beta)
def _betas(p: Beta, q: Beta) -> Tensor:
    return _dirichlets(p._dirichlet, q._dirichlet)


def _as_gamma(p: Gamma | Exponential) -> tuple[Array, Array]:
    return wide(p.concentration if isinstance(p, Gamma) else p._tensor(1)), wide(p.rate)


@_for([Gamma, Exponential], [Gamma, Exponential])
def _gammas(p: Gamma | Exponential, q: Gamma | Exponential) -> Tensor:
    (a, rate), (b, other) = _as_gamma(p), _as_gamma(q)
    shapes = gammaln(b) - gammaln(a) + (a - b) * digamma(a)
    return _rounded(shapes + b * _log_ratio(rate, other) + a * (other / rate - 1), p, q)


def _discrete(chance: Tensor, log_p: Tensor, log_q: Tensor) -> Tensor:
    """One term. It is infinite if only `q` rules it out, even where the `chance` has underflowed."""
    return where((log_q == -math.inf) & (log_p > -math.inf), math.inf, weighted(chance, log_p - log_q))


@register_kl(Categorical, Categorical)
def _categoricals(p: Categorical, q: Categorical) -> Tensor:
    if not same_shape(p.param_shape[-1:], q.param_shape[-1:]):
        raise ValueError(f"kl_divergence: {p.param_shape[-1]} classes cannot be compared with {q.param_shape[-1]}")
    return _discrete(p.probs, p._logs(exact=True), q._logs(exact=True)).sum(-1)


@register_kl(Bernoulli, Bernoulli)
def _bernoullis(p: Bernoulli, q: Bernoulli) -> Tensor:
    of_one, of_zero = map(_discrete, p._chances(), p._logs(exact=True), q._logs(exact=True))
    return of_one + of_zero


@register_kl(Poisson, Poisson)
def _poissons(p: Poisson, q: Poisson) -> Tensor:
    a, b = wide(p.rate), wide(q.rate)
    return _rounded(weighted(a, _log_ratio(a, b)) - a + b, p, q)


@register_kl(Bernoulli, Poisson)
def _bernoulli_and_poisson(p: Bernoulli, q: Poisson) -> Tensor:
    return q.rate - weighted(p.probs, q.rate.log()) - p.entropy()


@register_kl(Independent, Independent)
def _independents(p: Independent, q: Independent) -> Tensor:
    if p.reinterpreted_batch_ndims != q.reinterpreted_batch_ndims:
        raise NotImplementedError("kl_divergence: both Independent must reinterpret the same number of axes")
    return kl_divergence(p.base_dist, q.base_dist).sum(last_axes(p.reinterpreted_batch_ndims))


@register_kl(TransformedDistribution, TransformedDistribution)
def _transformed(p: TransformedDistribution, q: TransformedDistribution) -> Tensor:
    if p.transforms != q.transforms or not all(transform.bijective for transform in p.transforms):
        raise NotImplementedError("kl_divergence: both must have the same transforms, and those must be bijective")
    return kl_divergence(p.base_dist, q.base_dist)


# Between families, the divergence is the cross-entropy less the entropy of `p`.


@_for([Beta, Exponential, Gamma, Laplace, LogNormal, Uniform], [Normal])
def _from_normal(p: Distribution, q: Normal) -> Tensor:
    squares = (p.variance + (p.mean - q.loc).square()) / q.variance
    return squares / 2 + q.scale.log() + LOG_ROOT_TWO_PI - p.entropy()


def _mean_log(low: Array, high: Array) -> Array:
    """The mean of `log(x)` from `low` to `high`."""
    return (xlogy(high, high) - xlogy(low, low)) / (high - low) - 1


@_for([Beta, Uniform], [Gamma, Exponential])
def _from_gamma(p: Beta | Uniform, q: Gamma | Exponential) -> Tensor:
    a, rate = _as_gamma(q)
    if isinstance(p, Beta):
        low, mean_log = p._tensor(0), expected_logs(wide(p._dirichlet.concentration))[..., 0]
    else:
        low, mean_log = p.low, _mean_log(wide(p.low), wide(p.high))
    cross = gammaln(a) - a * rate.log() - (a - 1) * mean_log + rate * p.mean
    return _rounded(where(low < 0, math.inf, cross - p.entropy()), p, q)


@register_kl(Uniform, Beta)
def _uniform_and_beta(p: Uniform, q: Beta) -> Tensor:
    low, high, a, b = map(wide, (p.low, p.high, q.concentration1, q.concentration0))
    cross = betaln(a, b) - (a - 1) * _mean_log(low, high) - (b - 1) * _mean_log(1 - high, 1 - low)
    return _rounded(where((low < 0) | (high > 1), math.inf, cross - p.entropy()), p, q)


@_for([Beta, Uniform], [Uniform])
def _from_uniform(p: Beta | Uniform, q: Uniform) -> Tensor:
    low, high = (0, 1) if isinstance(p, Beta) else (p.low, p.high)
    return where((q.low > low) | (q.high < high), math.inf, q.entropy() - p.entropy())


@_for([Normal, Laplace], [Beta, Exponential, Gamma, Uniform])
@_for([Exponential, Gamma], [Beta, Uniform])
@register_kl(Poisson, Bernoulli)
def _beyond_the_support(p: Parametric, q: Parametric) -> Tensor:
    return _rounded(zeros_like(p.mean) + zeros_like(q.mean) + math.inf, p, q)
