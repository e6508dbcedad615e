"""A function of the eigenvalues of a symmetric matrix, differentiated by the Daleckii-Krein formula."""

from typing import Any

import numpy as np

from ...core.op import Array, OnComplex, Spec
from ..arrays.reduce import Sum
from ..base.axes import broadcast_shapes
from ..elementwise.family import drop_unused, where
from .product import adjoint, matmul
from .solvers import MatrixOp, diagonal_mask


class Recompose(MatrixOp):
    """`vectors * row @ vectors.mT`, for the eigenvectors of `a`.

    What their rotation adds to the gradient goes straight to `a`, by the divided `differences` of the `row` over the
    eigenvalues. Unlike the gradient of the vectors, those stay finite where eigenvalues meet.
    """

    _on_complex = OnComplex.OWN_RULE

    def compute(self, a: Array, vectors: Array, row: Array, differences: Array) -> Array:
        return vectors * row @ adjoint(vectors)

    def backward(self, grad: Array, out: None, a: Array, vectors: Array, row: Array, differences: Array) -> Any:
        inner, diagonal = matmul(matmul(adjoint(vectors), grad), vectors), diagonal_mask(vectors)
        rotation = where(diagonal, 0, drop_unused(inner, inner * differences))
        for_row = Sum((inner.ndim - 2,), True)(where(diagonal, inner, 0))
        return lambda: matmul(matmul(vectors, rotation), adjoint(vectors)), None, for_row, None

    def infer(self, a: Spec, vectors: Spec, row: Spec, differences: Spec) -> Spec:  # type: ignore[override]
        return Spec(broadcast_shapes(self._name, vectors.shape, row.shape), a.dtype)


def divided_differences(x: Array, y: Array, derivatives: Array) -> Array:
    """`(y[i] - y[j]) / (x[i] - x[j])` in float64, or the mean of the two derivatives where that would cancel."""
    (x, x_), (y, y_), (dy, dy_) = ((each[..., None], each[..., None, :]) for each in (x, y, derivatives))
    gap, size, mean, rounding = x - x_, abs(x) + abs(x_), (dy + dy_) / 2, 8 * float(np.finfo(np.float64).eps)
    miss = abs(mean * gap - (y - y_))
    as_good = (abs(gap) <= 1e-3 * (1 + size)) & (miss <= rounding * (abs(y) + abs(y_)))
    # A function such as `exp(x) - 1` has more rounding than its values show.
    straight = (abs(dy - dy_) <= 1e-5 * abs(mean)) & (abs(gap) <= 1e-6 * (1 + size))
    close = (gap == 0) | as_good | (straight & ((mean != 0) | (miss == 0)))
    return where(close, mean, (y - y_) / where(close, 1, gap))
