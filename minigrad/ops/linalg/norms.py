"""Norms, and dividing by them. Nothing overflows or underflows on the way to a result that can be represented."""

import math
from typing import Any

import numpy as np

from ...core import dtypes
from ...core.op import Array, Fused
from ...core.sizes import lenient
from ..arrays.reduce import Max, Min, Reduction, Sum, never_empty
from ..arrays.shape import moveaxis, squeeze
from ..base.axes import Axes, reduced_axes, several_axes
from ..base.numpy_api import implements
from ..base.operands import cast, detach, operand, widen
from ..base.precision import full_precision
from ..elementwise.arithmetic import abs, maximum, power, sign, sqrt, square, zero_gradient
from ..elementwise.family import drop_unused, where
from ..elementwise.kinks import Kinked
from .decompositions import svdvals


def safe_scale(x: Array, axes: tuple[int, ...], at_least: float = 0) -> Array:
    """A power of two, so that scaling by it is exact, after which the squares of `x` can be added up. Mostly 1."""
    x, number, range_ = detach(x), x.dtype.type, np.finfo(x.dtype).maxexp
    if not lenient(x.size):
        return number(1)
    peak = maximum(Max(axes, True)(never_empty(abs(x), axes, 0)), at_least)
    large, small, step = (number(2.0 ** (range_ * eighths // 8)) for eighths in (3, -2, 5))
    return cast(where(peak > large, 1 / step, where(peak < small, step, number(1))), x.dtype)


class Norm(Reduction, Fused, Kinked):
    """`sum(abs(x) ** order) ** (1 / order)` of real floats."""

    order: float
    _reads_output = True

    def compute(self, x: Array) -> Array:
        if self.order == 2:
            total = Sum(self.axes, self.keepdims)(np.square(x))
            if ((total > np.finfo(x.dtype).tiny ** 0.5) & (total < np.inf)).all():
                return np.sqrt(total)
        return self.decompose(x)

    def of_repeated(self, x: Array, times: int) -> Array:
        return (self.compute(x.astype(np.float64)) * np.float64(times) ** (1 / self.order)).astype(x.dtype)

    def decompose(self, x: Array) -> Array:
        total = Sum(self.axes, True)
        if self.order == 2:
            scale = safe_scale(x, self.axes)
            squares = total(square(x * scale))
            out = where(squares == 0, 0, sqrt(squares)) / scale
        else:
            x = abs(x)
            dominant = (Max if self.order > 0 else Min)(self.axes, True)(detach(x)) if lenient(x.size) else total(x)
            unit = where((dominant > 0) & (dominant < np.inf), dominant, 1)
            terms = power(where(x == 0, 0, x / unit), self.order)
            out = power(total(terms), 1 / self.order) * unit
        return out if self.keepdims else squeeze(out, self.axes)

    def backward(self, grad: Array, out: Array, x: Array) -> Array:
        grad, out = self.aligned(grad, x), self.aligned(out, x)
        if self.order == 2:
            derivative = x / where(out == 0, np.inf, out)
        else:
            derivative = where((x == 0) | (out == 0), 0, sign(x) * power(abs(x) / out, self.order - 1))
        return drop_unused(grad, grad * derivative)


def _real(x: Array) -> Array:
    """Real floats of 32 bits or more, with the magnitudes of `x`."""
    return abs(x) if x.dtype.kind == "c" else widen(x)


def _vector_norm(name: str, x: Array, ord: Any, axes: tuple[int, ...]) -> Array:
    """The vector norm of real floats. Keeps the axes."""
    if isinstance(ord, str) or ord != ord:
        raise ValueError(f"{name}: ord={ord!r} is no norm of vectors; give a number")
    axes = tuple(sorted(axes))
    if ord == 0:
        return Sum(axes, True)(where(x == 0, zero_gradient(x), 1))
    if ord == 1 or (ord == math.inf and not lenient(x.size)):
        return Sum(axes, True)(abs(x))
    if math.isinf(ord):
        return (Max if ord > 0 else Min)(axes, True)(abs(x))
    return Norm(axes, True, float(ord))(x)


def _matrix_norm(x: Array, ord: Any, rows: int, columns: int) -> Array:
    """A matrix norm, as a vector norm of the singular values or of the row or column norms. Keeps the axes."""
    if ord in (None, "fro", "f"):
        return _vector_norm("norm", _real(x), 2, (rows, columns))
    if ord in ("nuc", 2, -2):
        values = svdvals(moveaxis(widen(x), (rows, columns), (-2, -1)))[..., None]
        lengths, across = moveaxis(values, (-2, -1), (rows, columns)), rows
    elif ord in (1, -1, math.inf, -math.inf):
        within, across = (columns, rows) if math.isinf(ord) else (rows, columns)
        lengths = _vector_norm("norm", _real(x), 1, (within,))
    else:
        raise ValueError(f"norm: ord={ord!r} is no norm of matrices; give 'fro', 'nuc', or plus or minus 1, 2 or inf")
    return Sum((across,), True)(lengths) if ord == "nuc" else _vector_norm("norm", lengths, ord * math.inf, (across,))


def _finished(norms: Array, x: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    norms = norms if keepdims else squeeze(norms, axes)
    return cast(norms, x.dtype) if dtypes.is_float(x.dtype) else norms


@implements(np.linalg.norm)
@full_precision
def norm(x: Array, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False) -> Array:
    """The norm of vectors along one axis, or of matrices along two; by default, the 2-norm of all elements.

    It neither overflows nor underflows if the result can be represented. The subgradient at 0 is 0.

    >>> mg.linalg.norm([3e-30, 4e-30])
    Tensor(5.e-30)
    """
    x = operand(x)
    axes = several_axes("norm", axis, x.ndim)
    if len(axes) == 1 or (axis is None and ord is None):
        return _finished(_vector_norm("norm", _real(x), 2 if ord is None else ord, axes), x, axes, keepdims)
    if len(axes) != 2:
        raise ValueError(f"norm: axis={axis} of shape {x.shape} must be one axis for vectors, or two for matrices")
    return _finished(_matrix_norm(x, ord, *axes), x, axes, keepdims)


@implements(np.linalg.vector_norm)
@full_precision
def vector_norm(x: Array, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Array:
    """The norm of the elements along the given axes, or of all, as one vector."""
    x = operand(x)
    axes = several_axes("vector_norm", axis, x.ndim)
    return _finished(_vector_norm("vector_norm", _real(x), ord, axes), x, axes, keepdims)


@implements(np.linalg.matrix_norm)
@full_precision
def matrix_norm(x: Array, /, *, keepdims: bool = False, ord: float | str = "fro") -> Array:
    """The `norm` of the matrices along the last two axes."""
    return norm(x, ord, (-2, -1), keepdims)


@full_precision
def normalize(x: Array, ord: float = 2, axis: Axes = None, eps: float = 1e-12) -> Array:
    """`x / max(norm, eps)`, with the vector norm of the elements along the given axes, or of all.

    >>> mg.normalize([[3, 4], [0, 0]], axis=1)
    Tensor([[0.6, 0.8],
            [0. , 0. ]])
    """
    x = operand(x)
    wide, axes = widen(x), reduced_axes("normalize", axis, x.ndim)
    if not isinstance(ord, str) and ord > 0:  # the norm itself may be too large
        scale = safe_scale(_real(wide), axes, at_least=1)
        wide, eps = wide * scale, eps * scale
    return cast(wide / maximum(_vector_norm("normalize", _real(wide), ord, axes), eps), dtypes.inexact(x.dtype))
