"""Trigonometric and hyperbolic functions and their inverses; `tanh` is with `sigmoid` in `transcendental`."""

import math
from typing import Any

import numpy as np

from ...core.op import Array, Spec
from ..base.numpy_api import implements
from ..base.operands import operand
from .arithmetic import hypot, multiply, sqrt
from .family import Inexact, binary, unary, where
from .kinks import Kinked
from .transcendental import FromOutput


class Sin(Inexact):
    """The sine."""

    compute = np.sin

    def backward(self, grad: Array, out: None, x: Array) -> Array:
        return grad * cos(x)


class Cos(Inexact):
    """The cosine."""

    compute = np.cos

    def backward(self, grad: Array, out: None, x: Array) -> Array:
        return -grad * sin(x)


class Tan(FromOutput):
    """The tangent."""

    compute = np.tan

    def backward(self, grad: Array, out: Array, x: Spec) -> Array:
        return grad * (1 + out * out)


class SteepAtOne(Inexact, Kinked, family=True):
    """An op whose derivative is infinite where its domain ends, at 1 or -1."""

    steep = True

    def kinks(self, out: None, *inputs: Array) -> Array:
        return (inputs[0] == 1) | (inputs[0] == -1)


def _cosine_of_arcsin(x: Array) -> Array:
    """`sqrt(1 - x * x)`. On a branch cut, the sign of a zero tells the side, and only subtracting from it keeps it."""
    return sqrt(-(x - 1)) * sqrt(x - -1) if x.dtype.kind == "c" else sqrt((1 - x) * (1 + x))


class Arcsin(SteepAtOne):
    """The inverse sine."""

    compute = np.arcsin

    def backward(self, grad: Array, out: None, x: Array) -> Array:
        return grad / _cosine_of_arcsin(x)


class Arccos(SteepAtOne):
    """The inverse cosine."""

    compute = np.arccos

    def backward(self, grad: Array, out: None, x: Array) -> Array:
        return -grad / _cosine_of_arcsin(x)


class Arctan(Inexact):
    """The inverse tangent."""

    compute = np.arctan

    def backward(self, grad: Array, out: None, x: Array) -> Array:
        return grad / (1 + x * x)


class Arctan2(Inexact):
    """The angle of the point with ordinate `a` and abscissa `b`. Its gradient at the origin is 0."""

    compute = np.arctan2
    kinds = "f"

    def backward(self, grad: Array, out: None, y: Array, x: Array) -> tuple[Any, ...]:
        radius = hypot(y, x)
        flat = (radius == 0) | (radius == math.inf)
        y, x, radius = where(flat, 0, y), where(flat, 0, x), where(flat, 1, radius)
        return lambda: grad * (x / radius / radius), lambda: -grad * (y / radius / radius)


class Sinh(Inexact):
    """The hyperbolic sine."""

    compute = np.sinh

    def backward(self, grad: Array, out: None, x: Array) -> Array:
        return grad * cosh(x)


class Cosh(Inexact):
    """The hyperbolic cosine."""

    compute = np.cosh

    def backward(self, grad: Array, out: None, x: Array) -> Array:
        return grad * sinh(x)


class Arcsinh(Inexact):
    """The inverse hyperbolic sine."""

    compute = np.arcsinh

    def backward(self, grad: Array, out: None, x: Array) -> Array:
        return grad / (sqrt(x * x - -1) if x.dtype.kind == "c" else hypot(x, 1))


class Arccosh(SteepAtOne):
    """The inverse hyperbolic cosine."""

    compute = np.arccosh

    def backward(self, grad: Array, out: None, x: Array) -> Array:
        return grad / (sqrt(x - 1) * sqrt(x - -1))  # see `_cosine_of_arcsin`


class Arctanh(Inexact):
    """The inverse hyperbolic tangent."""

    compute = np.arctanh

    def backward(self, grad: Array, out: None, x: Array) -> Array:
        return grad / ((1 - x) * (1 + x))


sin = unary(Sin())
cos = unary(Cos())
tan = unary(Tan())
arcsin = unary(Arcsin())
arccos = unary(Arccos())
arctan = unary(Arctan())
arctan2 = binary(Arctan2())
sinh = unary(Sinh())
cosh = unary(Cosh())
arcsinh = unary(Arcsinh())
arccosh = unary(Arccosh())
arctanh = unary(Arctanh())


@implements(np.radians, np.deg2rad)
def radians(x: Array, /) -> Array:
    """Degrees converted to radians."""
    return multiply(operand(x), math.pi / 180)


@implements(np.degrees, np.rad2deg)
def degrees(x: Array, /) -> Array:
    """Radians converted to degrees."""
    return multiply(operand(x), 180 / math.pi)
