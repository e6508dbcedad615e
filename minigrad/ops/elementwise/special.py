"""The error, gamma and Bessel functions, and the normal distribution. `kernels` has their numerics."""

import math
from typing import Any, ClassVar

import numpy as np

from ...core import dtypes
from ...core.op import Array, Spec
from ..base.numpy_api import implements
from ..base.operands import cast, operand
from ..kernels import approximations, bessel
from ..kernels import gamma as gammas
from ..kernels.approximations import ROOT_TWO_PI
from .arithmetic import abs
from .family import Inexact, binary, unary, where
from .transcendental import exp

_TWO_OVER_ROOT_PI = 2 / math.sqrt(math.pi)
_BLOCK = 1 << 13  # elements at a time
_MOST_DERIVATIVES = 500


def wide(x: Array) -> Array:
    return cast(x, dtypes.float64)


class Special(Inexact, family=True):
    """An op that a `formula` of its operands and settings computes in float64, on arrays and on tensors alike."""

    kinds = "f"
    formula: ClassVar[Any]

    def compute(self, *inputs: Array) -> Array:
        if len(inputs) > 1:
            inputs = np.broadcast_arrays(*inputs)
        x = inputs[0]
        if isinstance(x, np.ndarray) and x.size > _BLOCK:  # on a CPU, the many temporaries should stay in the cache
            blocks = [np.split(each.ravel(), range(_BLOCK, x.size, _BLOCK)) for each in inputs]
            return np.concatenate(list(map(self.compute, *blocks))).reshape(x.shape)
        operands = [each.astype(dtypes.float64, copy=False) for each in inputs]
        return self.formula(*operands, *self._settings).astype(x.dtype, copy=False)

    def decompose(self, *inputs: Array) -> Array:
        return cast(self.formula(*map(wide, inputs), *self._settings), inputs[0].dtype)

    def _operand_types(self, *given: dtypes.DType) -> list[dtypes.DType]:
        return [self.operand_type(given[0])] * (self.formula.__code__.co_argcount - len(self._fields))


class Erf(Special):
    """The error function."""

    formula = staticmethod(approximations.erf)

    def compute(self, x: Array) -> Array:
        if x.dtype == dtypes.float64:
            return super().compute(x)
        return approximations.erf_float32(x.astype(dtypes.float32, copy=False)).astype(x.dtype, copy=False)

    def backward(self, grad: Array, out: None, x: Array) -> Array:
        return grad * (_TWO_OVER_ROOT_PI * exp(-x * x))


class Erfc(Special):
    """`1 - erf(x)`, accurate for large `x` too."""

    formula = staticmethod(approximations.erfc)

    def backward(self, grad: Array, out: None, x: Array) -> Array:
        return grad * (-_TWO_OVER_ROOT_PI * exp(-x * x))


class Erfinv(Special):
    """The inverse of `erf`: infinite at -1 and 1, and NaN beyond."""

    formula = staticmethod(approximations.erfinv)
    _reads_inputs, _reads_output = False, True

    def backward(self, grad: Array, out: Array, x: Spec) -> Array:
        return grad * (exp(out * out) / _TWO_OVER_ROOT_PI)


def _normal_density(x: Array) -> Array:
    return exp(-0.5 * x * x) / ROOT_TWO_PI


class Ndtr(Special):
    """The cumulative distribution function of the standard normal."""

    formula = staticmethod(approximations.ndtr)

    def backward(self, grad: Array, out: None, x: Array) -> Array:
        return grad * cast(_normal_density(wide(x)), x.dtype)


class LogNdtr(Special):
    """`log(ndtr(x))`, accurate in both tails."""

    formula = staticmethod(approximations.log_ndtr)

    def backward(self, grad: Array, out: None, x: Array) -> Array:
        # Far below 0 the quotient underflows, and its derivative cancels. Laplace's continued fraction does neither.
        is_far = x < -5
        near, far = where(is_far, 0, wide(x)), where(is_far, -wide(x), 5)
        fraction = far
        for k in range(28, 0, -1):
            fraction = far + k / fraction
        return grad * cast(where(is_far, fraction, _normal_density(near) / ndtr(near)), x.dtype)


class Ndtri(Special):
    """The inverse of `ndtr`: infinite at 0 and 1, and NaN beyond."""

    formula = staticmethod(approximations.ndtri)
    _reads_inputs, _reads_output = False, True

    def backward(self, grad: Array, out: Array, x: Spec) -> Array:
        return grad * (ROOT_TWO_PI * exp(0.5 * out * out))


class Gamma(Special):
    """The gamma function: infinite at 0, with the sign of that zero, and NaN at the negative integers."""

    formula = staticmethod(gammas.gamma)
    _reads_output = True

    def backward(self, grad: Array, out: Array, x: Array) -> Array:
        return grad * (out * digamma(x))


class Gammaln(Special):
    """The logarithm of the magnitude of the gamma function: `inf` at 0 and the negative integers."""

    formula = staticmethod(gammas.gammaln)

    def backward(self, grad: Array, out: None, x: Array) -> Array:
        return grad * digamma(x)


class Digamma(Special):
    """The derivative of `gammaln`: `-inf` at 0, and NaN at the negative integers."""

    formula = staticmethod(gammas.digamma)

    def backward(self, grad: Array, out: None, x: Array) -> Array:
        return grad * Polygamma(1)(x)


class Polygamma(Special):
    order: int
    formula = staticmethod(gammas.polygamma)

    def backward(self, grad: Array, out: None, x: Array) -> Array:
        return grad * Polygamma(self.order + 1)(x)


def polygamma(n: Any, x: Array, /) -> Array:
    """The `n`-th derivative of `digamma`. `n` is a whole number, or an array of them; it has no gradient."""
    orders = np.asarray(n)
    if orders.dtype.kind not in "iuf" or not np.isin(orders, range(_MOST_DERIVATIVES)).all():
        raise ValueError(f"polygamma: n must be a whole number from 0 to {_MOST_DERIVATIVES - 1}, not {n}")
    first, *others = [Polygamma(int(order)) for order in np.unique(orders)] or [Polygamma(0)]
    [x] = first.prepare(operand(x))
    result = first(x)
    for op in [first] * (orders.ndim > 0 and not others) + others:  # `where` broadcasts, too
        result = where(orders == op.order, op(x), result)
    return result


class PolygammaDifference(Special):
    """`polygamma(order, x + step) - polygamma(order, x)`, accurate where the step is small."""

    order: int
    formula = staticmethod(gammas.polygamma_difference)

    def backward(self, grad: Array, out: None, x: Array, step: Array) -> tuple[Any, ...]:
        return (
            lambda: grad * PolygammaDifference(self.order + 1)(x, step),
            lambda: grad * cast(Polygamma(self.order + 1)(wide(x) + wide(step)), x.dtype),
        )


class Betaln(Special):
    """The logarithm of the magnitude of the beta function, accurate for large arguments too."""

    formula = staticmethod(gammas.betaln)

    def backward(self, grad: Array, out: None, a: Array, b: Array) -> tuple[Any, ...]:
        return lambda: -grad * PolygammaDifference(0)(a, b), lambda: -grad * PolygammaDifference(0)(b, a)


class Bessel(Special):
    """A derivative of a modified Bessel function. Recurrences would divide by 0 at 0, and cancel far from it."""

    order: int
    derivative: int
    scaled: bool
    formula = staticmethod(bessel.bessel)

    def backward(self, grad: Array, out: None, x: Array) -> Array:
        return grad * self._with(derivative=self.derivative + 1)(x)


def _bessel(name: str, order: int, x: Array) -> Array:
    if dtypes.kind(operand(x).dtype) == "c":
        raise TypeError(f"{name} is not defined for {operand(x).dtype}")
    op = Bessel(order, 0, name.endswith("e"))
    [x] = op.prepare(x)
    return op(abs(x) if name == "i0e" else x)  # `abs` tells the tape of the kink


@implements(np.i0)
def i0(x: Array, /) -> Array:
    """The modified Bessel function of the first kind, of order 0."""
    return _bessel("i0", 0, x)


def i0e(x: Array, /) -> Array:
    """`exp(-abs(x)) * i0(x)`, which does not overflow. At its kink at 0, the gradient is 0."""
    return _bessel("i0e", 0, x)


def i1(x: Array, /) -> Array:
    """The modified Bessel function of the first kind, of order 1."""
    return _bessel("i1", 1, x)


def i1e(x: Array, /) -> Array:
    """`exp(-abs(x)) * i1(x)`, which does not overflow."""
    return _bessel("i1e", 1, x)


erf = unary(Erf())
erfc = unary(Erfc())
erfinv = unary(Erfinv())
ndtr = unary(Ndtr())
log_ndtr = unary(LogNdtr())
ndtri = unary(Ndtri())
gamma = unary(Gamma())
gammaln = unary(Gammaln())
digamma = unary(Digamma())
betaln = binary(Betaln())
