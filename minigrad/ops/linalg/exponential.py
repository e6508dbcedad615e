"""The matrix exponential, by scaling and squaring as in Al-Mohy and Higham (2009)."""

import math

import numpy as np

from ...core import dtypes
from ...core.op import Array, OnComplex
from ..arrays.reduce import finite_max
from ..arrays.shape import concatenate
from ..base.operands import detach
from ..base.precision import full_precision
from ..elementwise.family import where
from .solvers import MatrixOp, diagonal_mask, in_float32, matrices

_DEGREE = 13
_PADE = [math.comb(_DEGREE, k) / math.perm(2 * _DEGREE, k) for k in range(_DEGREE + 1)]
_REACH = 4.25  # up to this norm, that approximant is exact to rounding
_FIRST_ERROR = math.factorial(_DEGREE) ** 2 / math.factorial(2 * _DEGREE) / math.factorial(2 * _DEGREE + 1)


def _norm(a: Array) -> Array:
    return abs(a).sum(-2, keepdims=True).max(-1, keepdims=True)


def _halvings(a: Array) -> Array:
    """How often to halve each matrix. Each time too many costs digits, so the norms of its powers decide."""
    norm = _norm(a)
    unit = a / norm
    square = unit @ unit
    fourth = square @ square
    growth = np.maximum(_norm(fourth) ** (1 / 4), _norm(fourth @ square) ** (1 / 6)) / _REACH
    # Where terms cancel in those powers, the first term of the error is bounded by magnitudes.
    magnitudes = abs(unit)
    sums = magnitudes.sum(-2, keepdims=True)
    for _ in range(2 * _DEGREE):
        sums = sums @ magnitudes
    rounding = (sums.max(-1, keepdims=True) * _FIRST_ERROR * 2**53) ** (1 / (2 * _DEGREE))
    count = np.ceil(np.log2(norm * np.maximum(growth, rounding)))
    return np.where(np.isfinite(count) & (count > 0), count, 0)


def _pade_less_identity(a: Array, identity: Array) -> Array:
    powers = [identity, square := a @ a, fourth := square @ square, fourth @ square]

    def in_squares(weights: list[float]) -> Array:
        low, high = (sum(map(np.multiply, *pair)) for pair in ((weights, powers), (weights[4:], powers[1:])))
        return low + powers[3] @ high

    even, odd = in_squares(_PADE[::2]), a @ in_squares(_PADE[1::2])
    return np.linalg.solve(even - odd, 2 * odd)


class Expm(MatrixOp):
    _on_complex = OnComplex.HOLOMORPHIC

    def compute(self, a: Array) -> Array:
        if not a.size:
            return a.copy()
        is_finite, identity = np.isfinite(a).all((-2, -1), keepdims=True), diagonal_mask(a)
        wide = np.where(is_finite, a, 0).astype(dtypes.common(a.dtype, dtypes.float64))
        halvings = _halvings(wide)
        # The result is `rest + ones`. A diagonal element keeps its 1 apart for as long as it is near that, or the
        # squarings that a fast mode needs would round a slow one away.
        rest, ones = _pade_less_identity(wide * 0.5**halvings, identity), np.broadcast_to(identity, a.shape)
        for done in range(int(halvings.max())):
            near = ones & (abs(rest) < 0.5)
            rest, ones = rest + (ones & ~near), near
            kept = ones.any(-1, keepdims=True)
            rest = np.where(done < halvings, rest @ rest + np.where(kept, rest, 0) + np.where(kept.mT, rest, 0), rest)
        return np.where(is_finite, rest + ones, math.nan).astype(a.dtype)

    def backward(self, grad: Array, out: None, a: Array) -> Array:
        # The derivative in a direction is a corner of the exponential of a block matrix.
        size, scale = a.shape[-1], finite_max(abs(detach(grad)), (a.ndim - 2, a.ndim - 1))
        scale = where(scale > 0, scale, 1)  # a large gradient must not add squarings
        rows = [a.mT, grad / scale], [np.zeros_like(a), a.mT]
        corner = self(concatenate([concatenate(row, -1) for row in rows], -2))[..., :size, size:]
        return where((grad == 0).all((-2, -1), keepdims=True) & (corner != corner), 0, corner * scale)


@full_precision
def expm(a: Array) -> Array:
    """The matrix exponential, computed in float64. A matrix with an inf or a NaN gives NaN.

    >>> mg.linalg.expm([[0, 2], [0, 0]])
    Tensor([[1., 2.],
            [0., 1.]])
    """
    return in_float32(Expm(), matrices("expm", a))
