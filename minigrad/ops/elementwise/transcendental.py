"""Exponentials, logarithms and their relatives."""

import math
from typing import Any

import numpy as np

from ...core import dtypes
from ...core.op import Array, Spec
from ..base.operands import promote
from .arithmetic import multiply
from .family import Inexact, binary, unary, where


class FromOutput(Inexact, family=True):
    """An elementwise op whose derivative follows from its result alone."""

    _reads_inputs, _reads_output = False, True


class Exp(FromOutput):
    """`e ** x`."""

    compute = np.exp

    def backward(self, grad: Array, out: Array, x: Spec) -> Array:
        return grad * out


class Expm1(Inexact):
    """`exp(x) - 1`, accurate near 0."""

    compute = np.expm1

    def backward(self, grad: Array, out: None, x: Array) -> Array:
        return grad * exp(x)


class Exp2(FromOutput):
    """`2 ** x`."""

    compute = np.exp2

    def backward(self, grad: Array, out: Array, x: Spec) -> Array:
        return grad * (out * math.log(2))


class Log(Inexact):
    """The natural logarithm."""

    compute = np.log

    def backward(self, grad: Array, out: None, x: Array) -> Array:
        return grad / x


class Log1p(Inexact):
    """`log(1 + x)`, accurate near 0."""

    compute = np.log1p

    def backward(self, grad: Array, out: None, x: Array) -> Array:
        return grad / (1 + x)


class Log2(Inexact):
    """The logarithm to base 2."""

    compute = np.log2

    def backward(self, grad: Array, out: None, x: Array) -> Array:
        return grad * math.log2(math.e) / x


class Log10(Inexact):
    """The logarithm to base 10."""

    compute = np.log10

    def backward(self, grad: Array, out: None, x: Array) -> Array:
        return grad * math.log10(math.e) / x


class Logaddexp(Inexact):
    """`log(exp(a) + exp(b))` without overflow. Where both are `-inf`, the gradient is 0."""

    compute = np.logaddexp
    kinds = "f"

    def backward(self, grad: Array, out: None, a: Array, b: Array) -> tuple[Any, ...]:
        same_infinity = (a == b) & np.isinf(a)
        lead, grad = where(same_infinity, 0, a - b), where(same_infinity & (a < 0), 0, grad)
        return lambda: grad * sigmoid(lead), lambda: grad * sigmoid(-lead)


class Tanh(Inexact):
    """The hyperbolic tangent."""

    compute = np.tanh
    _reads_output = True

    def backward(self, grad: Array, out: Array, x: Array) -> Array:
        return grad * (_tanh_derivative(x) if x.dtype.kind == "c" else _slope_beside(x, out))


class TanhSlope(Inexact):
    """`1 - tanh(x) ** 2`, which written so would cancel to zero in the tails."""

    _reads_output = True

    def compute(self, x: Array) -> Array:
        growth = np.exp(x)
        return np.square(x.dtype.type(2) / (growth + np.reciprocal(growth)))

    def backward(self, grad: Array, out: Array, x: Array) -> Array:
        return grad * (-2 * out * tanh(x))


class TanhSlopeBeside(Inexact):
    """`TanhSlope` of `x`, beside `y = tanh(x)`. Higher derivatives go through that `y`, and need no other."""

    kinds = "f"

    def compute(self, x: Array, y: Array) -> Array:
        return _tanh_derivative.compute(x)

    def decompose(self, x: Array, y: Array) -> Array:
        return _tanh_derivative(x)

    def backward(self, grad: Array, out: None, x: Array, y: Array) -> tuple[Any, ...]:
        return None, grad * (-2 * y)


class Sigmoid(Inexact):
    """`1 / (1 + exp(-x))`."""

    def compute(self, x: Array) -> Array:
        one = x.dtype.type(1)  # with older libraries, a Python number turns bfloat16 into float32
        return one / (one + np.exp(-x))

    def backward(self, grad: Array, out: None, x: Array) -> Array:
        return grad * (0.25 * _tanh_derivative(0.5 * x))


_tanh_derivative, _slope_beside = TanhSlope(), TanhSlopeBeside()
exp = unary(Exp())
expm1 = unary(Expm1())
exp2 = unary(Exp2())
log = unary(Log())
log1p = unary(Log1p())
log2 = unary(Log2())
log10 = unary(Log10())
logaddexp = binary(Logaddexp())
tanh = unary(Tanh())
sigmoid = unary(Sigmoid())


def xlogy(x: Array, y: Array, /) -> Array:
    """`x * log(y)`, but 0 where `x` is 0 and `y` is not NaN. If `log(y)` is not finite there, the gradient is 0."""
    x, y = promote(x, y, rule=dtypes.inexact)
    return multiply(x, log(where((x == 0) & ((y <= 0) | (y == math.inf)), 1, y)))
