"""The error and gamma functions. `approximations` has their numerics."""

import math
from collections.abc import Callable

import numpy as np

from ...core import dtypes
from ...core.op import Array, Spec
from ..kernels import approximations
from .family import Inexact, unary
from .transcendental import exp

_TWO_OVER_ROOT_PI = 2 / math.sqrt(math.pi)
_BLOCK = 1 << 13  # elements at a time


class Special(Inexact, family=True):
    kinds = "f"


def _in_float64(function: Callable[..., Array], x: Array, *settings: int) -> Array:
    if isinstance(x, np.ndarray) and x.size > _BLOCK:  # on a CPU, the many temporaries should stay in the cache
        blocks = np.split(x.ravel(), range(_BLOCK, x.size, _BLOCK))
        return np.concatenate([_in_float64(function, block, *settings) for block in blocks]).reshape(x.shape)
    return function(x.astype(dtypes.float64, copy=False), *settings).astype(x.dtype, copy=False)


class Erf(Special):
    """The error function."""

    def compute(self, x: Array) -> Array:
        if x.dtype == dtypes.float64:
            return _in_float64(approximations.erf, x)
        return approximations.erf_float32(x.astype(dtypes.float32, copy=False)).astype(x.dtype, copy=False)

    def backward(self, grad: Array, out: None, x: Array) -> Array:
        return grad * (_TWO_OVER_ROOT_PI * exp(-x * x))


class Erfc(Special):
    """`1 - erf(x)`, accurate for large `x` too."""

    def compute(self, x: Array) -> Array:
        return _in_float64(approximations.erfc, x)

    def backward(self, grad: Array, out: None, x: Array) -> Array:
        return grad * (-_TWO_OVER_ROOT_PI * exp(-x * x))


class Erfinv(Special):
    """The inverse of `erf`: infinite at -1 and 1, and NaN beyond."""

    _reads_inputs, _reads_output = False, True

    def compute(self, x: Array) -> Array:
        return _in_float64(approximations.erfinv, x)

    def backward(self, grad: Array, out: Array, x: Spec) -> Array:
        return grad * (exp(out * out) / _TWO_OVER_ROOT_PI)


class Gammaln(Special):
    """The logarithm of the magnitude of the gamma function: `inf` at 0 and the negative integers."""

    def compute(self, x: Array) -> Array:
        return _in_float64(approximations.gammaln, x)

    def backward(self, grad: Array, out: None, x: Array) -> Array:
        return grad * digamma(x)


class Digamma(Special):
    """The derivative of `gammaln`: `-inf` at 0, and NaN at the negative integers."""

    def compute(self, x: Array) -> Array:
        return _in_float64(approximations.digamma, x)

    def backward(self, grad: Array, out: None, x: Array) -> Array:
        return grad * Polygamma(1)(x)


class Polygamma(Special):
    """A derivative of `digamma`."""

    order: int

    def compute(self, x: Array) -> Array:
        return _in_float64(approximations.polygamma, x, self.order)

    def backward(self, grad: Array, out: None, x: Array) -> Array:
        return grad * Polygamma(self.order + 1)(x)


erf = unary(Erf())
erfc = unary(Erfc())
erfinv = unary(Erfinv())
gammaln = unary(Gammaln())
digamma = unary(Digamma())
