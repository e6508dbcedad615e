"""Exponentials, logarithms and their relatives."""

import numpy as np

from ..op import Array, Spec
from .elementwise import Analytic, unary


class FromOutput(Analytic):
    """The slope follows from the result alone."""

    _reads_inputs, _reads_output = False, True


class Exp(FromOutput):
    """`e ** x`."""

    compute = np.exp

    def backward(self, grad: Array, out: Array, x: Spec) -> Array:
        return grad * out


class Log(Analytic):
    """The natural logarithm."""

    compute = np.log

    def backward(self, grad: Array, out: None, x: Array) -> Array:
        return grad / x


class Tanh(FromOutput):
    """The hyperbolic tangent."""

    compute = np.tanh

    def backward(self, grad: Array, out: Array, x: Spec) -> Array:
        return grad * ((1 - out) * (1 + out))


class Sigmoid(FromOutput):
    """`1 / (1 + exp(-x))`."""

    def compute(self, x: Array) -> Array:
        return 1 / (1 + np.exp(-x))

    def backward(self, grad: Array, out: Array, x: Spec) -> Array:
        return grad * (out * (1 - out))


class Sin(Analytic):
    """The sine."""

    compute = np.sin

    def backward(self, grad: Array, out: None, x: Array) -> Array:
        return grad * cos(x)


class Cos(Analytic):
    """The cosine."""

    compute = np.cos

    def backward(self, grad: Array, out: None, x: Array) -> Array:
        return -grad * sin(x)


exp = unary(Exp())
log = unary(Log())
tanh = unary(Tanh())
sigmoid = unary(Sigmoid())
sin = unary(Sin())
cos = unary(Cos())
