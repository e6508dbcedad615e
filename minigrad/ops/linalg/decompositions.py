"""Cholesky, eigenvalue, singular value and QR decompositions, of matrices and of stacks of them."""

from collections.abc import Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from ...core import dtypes
from ...core.devices import any_fault
from ...core.dtypes import real_type
from ...core.op import Array, Effect, OnComplex, Op, Operand, Spec
from ...core.sizes import lenient, most, shape_rule
from ...core.verification import require
from ..arrays import reduce
from ..arrays.manipulation import tril, triu
from ..arrays.shape import at_least, concatenate
from ..base.dynamic import positions
from ..base.numpy_api import implements
from ..base.operands import cast, detach, operand, or_zeros, promote, widen
from ..base.precision import full_precision
from ..base.tracked import Tracked
from ..elementwise.arithmetic import conjugated, imag, multiply, real, zero_gradient
from ..elementwise.checks import Refuse
from ..elementwise.family import Predicate, where
from ..elementwise.kinks import Kinked
from ..elementwise.logic import greater
from .product import adjoint, matmul
from .solvers import MatrixOp, Solver, SolveTriangular, diagonal_mask, in_float32, matrices, solve, substituted

T = TypeVar("T")
_UNSPLIT = 64  # rows, up to which the usual formula for the gradient of `cholesky` is faster


def _lower(a: Array) -> Array:
    """What is read of a symmetric or Hermitian matrix: its lower triangle, with a real diagonal."""
    return tril(where(diagonal_mask(a), real(a), a) if a.dtype.kind == "c" else a)


def mirrored(a: Array) -> Array:
    """The symmetric or Hermitian matrix with the lower triangle of `a`."""
    return _lower(a) + adjoint(tril(a, -1))


def _folded(grad: Array) -> Array:
    """The adjoint of `mirrored`: each element below the diagonal stands for two."""
    return _lower(grad) + tril(adjoint(grad), -1)


def _largest(x: Array, axes: int) -> Array:
    """The largest magnitude along that many last axes, which it keeps."""
    return reduce.finite_max(abs(detach(x)), tuple(range(x.ndim - axes, x.ndim)))


def _stands_out(part: Array, size: Array) -> Array:
    """Where `part` is more than the rounding of a gradient of that `size`, which in float32 may come from 16 bits."""
    return abs(detach(part)) > (2.0**-6 if size.dtype == dtypes.float32 else 2.0**-20) * size


def _without_complement(grad: Array, basis: Array, rank: int) -> tuple[Array, Array]:
    """The gradient of the first `rank` columns of `basis`, and those. The others only rotate to stay orthogonal."""
    if lenient(basis.shape[-1] == rank):
        return grad, basis
    kept, within = basis[..., :rank], matmul(adjoint(basis[..., rank:]), grad[..., rank:])
    arbitrary = _stands_out(within - adjoint(within), _largest(grad, 2))
    Refuse(
        "svd or qr: the loss depends on the basis of the extra vectors, which is arbitrary, so it has no gradient; "
        "leave those out with full_matrices=False or mode='reduced'"
    )(arbitrary, arbitrary)
    return grad[..., :rank] - matmul(basis[..., rank:], matmul(adjoint(grad[..., rank:]), kept)), kept


def in_gauge(op: Op, out: Sequence[Array], cotangents: Sequence[Array]) -> list[Array]:
    """The cotangents of a decomposition, less what depends on the phases of its vectors or the basis of extra ones.

    Transposed at such a point, the backward rule gives the tangents along which those do not turn.
    """
    rank, found = shape_rule(min)(out[-1].shape[-2:] + out[-2].shape[-1:]), list(cotangents)
    for at in [1] if isinstance(op, Eigh) else [0, 2] if isinstance(op, Svd) else [0]:
        if found[at] is not None:
            vectors, grad = (x.mT if at == 2 else x for x in (detach(out[at]), found[at]))
            if vectors.dtype.kind == "c" and not isinstance(op, Qr):
                grad = grad - 1j * vectors * reduce.sum(imag(conjugated(vectors) * grad), -2, keepdims=True)
            grad = where(positions(grad.shape[-1], like=grad) < rank, grad, 0)
            found[at] = grad.mT if at == 2 else grad
    return found


class _Spectrum:
    """The values of a decomposition, with their gradient, and the gradient of their vectors as `columns`.

    Where values repeat, the basis is arbitrary. A loss of the vectors alone has a gradient only if it stays the same
    as they rotate, and then they add nothing. One of `V @ diag(f(w)) @ V.mT` has a term for each pair of repeated
    vectors, which no rule receives: `f'` times the gradient between them. But `V.mT @ columns` holds `f` times the
    same, so the term is zero where that is, unless `f` is zero and leaves the columns zero.
    """

    def __init__(self, values: Array, for_values: Array | None, columns: Array) -> None:
        self._values, self._eps = detach(values)[..., None, :], float(np.finfo(values.dtype).eps)
        self._unit = self._eps * _largest(values, 1)[..., None]
        self._rounding = 4 * (2 + values.shape[-1] ** 0.5) * self._unit
        self._for_values = None if for_values is None else detach(for_values)[..., None, :]
        self._sizes, self._size = _largest(columns.mT, 1).mT, _largest(columns, 2)
        self._is_zero = self._sizes <= 256 * self._eps * self._size

    def over_gaps(self, rotation: Array, gaps: Array, *, partial: bool = False) -> Array:
        """`(rotation - adjoint(rotation)) / gaps` for each pair of different vectors.

        A `partial` loss has one side of an `svd`. As in `svd(a).U @ svd(a).Vh`, another call may cancel its rotation.
        """
        width, pairs, numerator = abs(detach(gaps)), ~diagonal_mask(gaps), rotation - adjoint(rotation)
        closed = (width <= self._rounding) | ~pairs
        if self._for_values is None:
            pairs = pairs & ((self._sizes == 0) | (self._sizes.mT == 0)) if partial else pairs
            return self._quotient(numerator, gaps, closed, pairs & _stands_out(numerator, self._size))
        value_grads, sizes = abs(self._for_values) + abs(self._for_values.mT), self._sizes + self._sizes.mT
        # The quotient still holds those terms if the loss changes across the gap by more than rounding.
        resolved = pairs & (width > self._unit) & (width * (value_grads / sizes) > 256 * self._eps)
        between = ~self._is_zero & (abs(detach(rotation)) > self._eps**0.5 * self._sizes)
        differ = _stands_out(self._for_values - self._for_values.mT, _largest(self._for_values, 1))
        used = between | (self._is_zero & differ)
        return self._quotient(numerator, gaps, closed & ~resolved, pairs & used)

    def refuse_phases(self, rotation: Array) -> None:
        """Raise if the loss changes when a complex vector is multiplied by a number of magnitude 1."""
        if rotation.dtype.kind == "c":
            size = self._size + 2.0**-10  # a gradient that has cancelled is all rounding
            arbitrary = diagonal_mask(rotation) & _stands_out(imag(rotation), size)
            Refuse(
                "eigh or svd: the loss depends on the phase of a complex vector, which is arbitrary, "
                "so it has no gradient"
            )(arbitrary, arbitrary)

    def over_values(self, numerator: Array, row: Array) -> Array:
        """`numerator / row`, for the gaps from singular values to the zeros that a matrix has if it is not square."""
        used = _stands_out(numerator, self._size)
        if self._for_values is not None:
            used = used | ~self._is_zero | _stands_out(self._for_values, _largest(self._for_values, 1))
        return self._quotient(numerator, row, detach(row) <= self._rounding, used)

    def refuse_zero_columns(self, probe: Array, *, zero_repeats: bool) -> None:
        """Raise if repeated values with zero columns each scale a vector, and so get different parts of the probe."""
        probe, noise = detach(probe)[..., None, :], self._eps**0.5 * _largest(probe, 1)[..., None]
        closed = abs(self._values - self._values.mT) <= self._rounding
        RefuseAtRepeats()(closed, self._is_zero & (abs(probe - probe.mT) > noise))
        if zero_repeats:
            RefuseAtRepeats()(self._values <= self._rounding, self._is_zero & (abs(probe) > noise))

    def _quotient(self, numerator: Array, gaps: Array, closed: Array, used: Array) -> Array:
        closed = RefuseAtRepeats()(closed, used)
        return where(closed, 0, numerator / where(closed, 1, gaps))


class RefuseAtRepeats(Predicate, file_name="warn_at_repeats"):
    """Returns the mask `closed` of vanishing spectral gaps, or raises if a gradient `used` any of them."""

    _effect = Effect.MAY_FAIL

    def compute(self, closed: Array, used: Array) -> Array:
        if any_fault(closed & used):
            raise np.linalg.LinAlgError(
                "eigh or svd: this derivative passes through the vectors of repeated values (or of a singular value "
                "of 0), which cannot give it. For V @ diag(f(w)) @ V.mT, use mg.linalg.matrix_function(a, f), whose "
                "first derivative is right there; otherwise separate the values, with float64 or a little noise"
            )
        return np.broadcast_arrays(closed, used)[0].copy()


class Spectral(Tracked):
    """A mixin for an op that gives eigenvalues or singular values. The tape finds where those meet vectors."""

    in_use: ClassVar = {}
    values_at = 0  # which result they are; any others are vectors

    def refuse_zero_columns(self, probe: Array, grads: list[Any], values: Array, a: Spec) -> None:
        """Check what the rule cannot see. The `probe` came to the values from their products with vectors."""
        sides = [
            grad.mT if at == 2 else grad for at, grad in enumerate(grads) if grad is not None and at != self.values_at
        ]
        leading = [side[..., : values.shape[-1]] for side in sides]
        columns = concatenate(leading or [zero_gradient(probe)[..., None, :]], -2)
        _Spectrum(values, None, columns).refuse_zero_columns(probe, zero_repeats=a.shape[-2] != a.shape[-1])


class Cholesky(MatrixOp):
    compute = staticmethod(np.linalg.cholesky)
    _reads_inputs, _reads_output = False, True
    _on_complex = OnComplex.OWN_RULE

    def backward(self, grad: Array, out: Array, a: Spec) -> Array:
        return _halved(CholeskyGradient()(out, grad))


def _halved(a: Array) -> Array:
    """The lower triangle that adds up to the Hermitian `a` with its adjoint."""
    return _lower(where(diagonal_mask(a), a / 2, a))


class CholeskyGradient(Solver):
    """The Hermitian `s` for which `s @ factor` has the lower triangle of `grad`. Only those triangles are read.

    That takes a third of the work of the usual formula, which has a product and two solves of full size.
    """

    _on_complex = OnComplex.OWN_RULE

    def compute(self, factor: Array, grad: Array) -> Array:
        if factor.shape[-1] <= _UNSPLIT:
            upper = adjoint(np.tril(factor))
            inner = np.tril(upper @ np.tril(grad))
            inner = mirrored(inner) if inner.dtype.kind == "c" else inner + np.tril(inner, -1).mT
            return substituted(upper, adjoint(substituted(upper, inner)))
        head, tail = slice(factor.shape[-1] // 2), slice(factor.shape[-1] // 2, None)
        corner, below = factor[..., head, head], factor[..., tail, head]
        last = self.compute(factor[..., tail, tail], grad[..., tail, tail])
        side = substituted(adjoint(corner), adjoint(grad[..., tail, head] - last @ below))
        first = self.compute(corner, grad[..., head, head] - side @ below)
        return np.concatenate([np.concatenate(row, -1) for row in ([first, side], [adjoint(side), last])], -2)

    def backward(self, grad: Array, out: Array, factor: Array, right: Array) -> tuple[Any, ...]:
        divide = SolveTriangular(True)
        inner = divide(factor, adjoint(divide(factor, grad + adjoint(grad))))
        for_right = tril(matmul(tril(factor), _halved(inner)))
        return lambda: -tril(matmul(out, for_right)), for_right

    def _check_sizes(self, *inputs: Spec) -> None:
        super()._check_sizes(*inputs)
        require(inputs[0].shape[-1] == inputs[1].shape[-1], "square matrices")


@implements(np.linalg.cholesky)
@full_precision
def cholesky(a: Array, /, *, upper: bool = False) -> Array:
    """The lower triangular `L` for which `L @ L.mT` is the positive definite `a`; with `upper`, `L.mT`.

    Only that same triangle of `a` is read, so it gets the whole gradient, and the other zero.
    """
    a = matrices("cholesky", a)
    return in_float32(Cholesky(), a.mT).mT if upper else in_float32(Cholesky(), a)


class EighResult(NamedTuple, Generic[T]):
    """What `eigh` gives."""

    eigenvalues: T
    eigenvectors: T


class Eigh(Spectral, MatrixOp):
    lower: bool
    _reads_inputs, _reads_output = False, True
    _on_complex = OnComplex.OWN_RULE

    def compute(self, a: Array) -> Any:
        return np.linalg.eigh(a, "L" if self.lower else "U")

    def backward(self, grads: tuple[Any, Any], out: tuple[Array, Array], a: Spec) -> Array:
        (for_values, for_vectors), (values, vectors) = grads, out
        left = vectors * or_zeros(for_values, values)[..., None, :]
        if for_vectors is not None:
            rotation, gaps = matmul(adjoint(vectors), for_vectors), values[..., None, :] - values[..., None]
            spectrum = _Spectrum(values, for_values, rotation)
            spectrum.refuse_phases(rotation)
            left = left + matmul(vectors, spectrum.over_gaps(rotation / 2, gaps))
        grad = _folded(matmul(left, adjoint(vectors)))
        return grad if self.lower else adjoint(grad)

    def infer(self, a: Spec) -> tuple[Spec, Spec]:
        return Spec(a.shape[:-1], real_type(a.dtype)), Spec(a.shape, a.dtype)


@implements(np.linalg.eigh)
@full_precision
def eigh(a: Array, UPLO: str = "L") -> EighResult[Array]:
    """The ascending `eigenvalues` of a symmetric matrix, and its `eigenvectors` as columns.

    Only the triangle `UPLO` is read, so it gets the whole gradient, and the other zero.

    Where eigenvalues repeat, the gradient is right for a loss of the values alone, of their whole eigenspace alone,
    or of all values and other vectors. One that would lack terms raises; for `V @ diag(f(w)) @ V.mT`, use
    `matrix_function`.
    """
    if UPLO not in ("L", "U", "l", "u"):
        raise ValueError(f"eigh: UPLO must be 'L' or 'U', not {UPLO!r}")
    return EighResult(*in_float32(Eigh(UPLO in "Ll"), matrices("eigh", a)))


@implements(np.linalg.eigvalsh)
@full_precision
def eigvalsh(a: Array, UPLO: str = "L") -> Array:
    """The eigenvalues of `eigh`."""
    return eigh(a, UPLO).eigenvalues


class SVDResult(NamedTuple):
    """What `svd` gives."""

    U: Array
    S: Array
    Vh: Array


class Svd(Spectral, MatrixOp):
    full: bool
    values_at, _needs_square = 1, False
    _reads_inputs, _reads_output = False, True
    _on_complex = OnComplex.OWN_RULE

    def compute(self, a: Array) -> Any:
        return np.linalg.svd(a, self.full)

    def backward(self, grads: tuple[Any, ...], out: tuple[Array, ...], a: Spec) -> Array:
        (for_u, for_s, for_vh), (u, s, vh) = map(or_zeros, grads, out), out
        rank, row, column = s.shape[-1], s[..., None, :], s[..., None]
        for_u, u = _without_complement(for_u, u, rank)
        for_v, v = _without_complement(adjoint(for_vh), adjoint(vh), rank)
        if grads[0] is None and grads[2] is None:  # a singular value has a kink at 0, like `abs`
            return matmul(u * where((s == 0) & (for_s != 0), 0, for_s)[..., None, :], adjoint(v))
        within_u, within_v = matmul(adjoint(u), for_u), matmul(adjoint(v), for_v)
        spectrum = _Spectrum(s, grads[1], concatenate([for_u, for_v], -2))
        together = spectrum.over_gaps(within_u + within_v, row - column, partial=grads[0] is None or grads[2] is None)
        opposed = spectrum.over_gaps(within_u - within_v, row + column)  # a value of 0 repeats the negative of another
        if a.dtype.kind == "c":  # the phases of a pair of vectors are arbitrary, but not their difference
            spectrum.refuse_phases(within_u + within_v)
            opposed = opposed + 1j * spectrum.over_values(
                where(diagonal_mask(opposed), imag(within_u - within_v), 0), row
            )
        left = u * for_s[..., None, :] + matmul(u, (together + opposed) / 2)
        if lenient(a.shape[-2] > rank):
            left = left + spectrum.over_values(for_u - matmul(u, within_u), row)
        if lenient(a.shape[-1] > rank):
            return matmul(left, adjoint(v)) + matmul(u, adjoint(spectrum.over_values(for_v - matmul(v, within_v), row)))
        return matmul(left, adjoint(v))

    def infer(self, a: Spec) -> tuple[Spec, ...]:
        *stack, rows, columns = a.shape
        rank = min(rows, columns)
        u, vh = (rows, rows if self.full else rank), (columns if self.full else rank, columns)
        return Spec((*stack, *u), a.dtype), Spec((*stack, rank), real_type(a.dtype)), Spec((*stack, *vh), a.dtype)


class Svdvals(Spectral, MatrixOp, Kinked):
    """The singular values alone. The vectors are computed only in the backward pass."""

    _needs_square, _reads_output = False, True
    _on_complex = OnComplex.OWN_RULE

    def compute(self, a: Array) -> Array:
        return np.linalg.svd(a, compute_uv=False)

    def backward(self, grad: Array, out: Array, a: Array) -> Array:
        parts = Svd(False)(a)
        if isinstance(grad, Operand) and grad._has_history:  # it may vary with the values, as their rule must know
            grad = grad + zero_gradient(parts[1])
        return Svd(False).backward((None, grad, None), parts, a)

    def aligned(self, result: Array, x: Spec) -> Array:
        return reduce.sum(result, -1)[..., None, None]

    def infer(self, a: Spec) -> Spec:
        return Svd(False).infer(a)[1]


@implements(np.linalg.svd)
@full_precision
def svd(a: Array, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    """`U`, the descending singular values `S`, and `Vh`; without `compute_uv`, `S` alone.

    The extra vectors of `full_matrices` are any basis of their space, so only a loss which depends on that space
    alone has a gradient. Repeated values and zeros are treated as repeats are in `eigh`; `U @ Vh` has the
    right gradient at repeats.
    """
    a = matrices("svd", a, square=bool(hermitian))
    a = mirrored(a) if hermitian else a
    return SVDResult(*in_float32(Svd(bool(full_matrices)), a)) if compute_uv else in_float32(Svdvals(), a)


@implements(np.linalg.svdvals)
@full_precision
def svdvals(a: Array, /) -> Array:
    """The singular values of `svd`."""
    return svd(a, compute_uv=False)


def _for_ranking(a: Array) -> Array:
    """`a` in the type in which its rank is judged. Integers hold no rounding error, so they get float64."""
    return widen(a) if dtypes.kind(a.dtype) in "fc" else cast(a, dtypes.float64)


def _significant(a: Array, values: Array, rtol: Array) -> Array:
    """Which of the singular `values` of `a` are more than `rtol` times the largest."""
    rtol = most(*a.shape[-2:]) * float(np.finfo(values.dtype).eps) if rtol is None else rtol
    return greater(values, multiply(values[..., :1], operand(rtol, values.dtype)[..., None]))


@implements(np.linalg.matrix_rank)
@full_precision
def matrix_rank(a: Array, *, rtol: Array = None) -> Array:
    """How many singular values are more than `rtol` times the largest; by default, more than rounding."""
    a = at_least(2, a)
    return reduce.count_nonzero(_significant(a, svdvals(_for_ranking(detach(a))), rtol), -1)


@implements(np.linalg.pinv)
@full_precision
def pinv(a: Array, rcond: Array = None, *, rtol: Array = None) -> Array:
    """The pseudo-inverse. Singular values that `matrix_rank` does not count are taken for zero, in the gradient too.

    `rcond` is the older name of `rtol`.
    """
    if rcond is not None and rtol is not None:
        raise ValueError("pinv: rcond is another name for rtol; give one, not both")
    a = matrices("pinv", a, square=False)
    wide = _for_ranking(a)
    u, values, vh = svd(detach(wide), full_matrices=False)
    kept = _significant(a, values, rtol if rcond is None else rcond)[..., None, :]
    u, v, inverses = u * kept, adjoint(vh) * kept, kept / where(kept, values[..., None, :], 1)
    # The gradient of `svd` fails where values repeat. So that only picks bases in which `a` is the product
    # `columns @ inv(core) @ rows`, whose outer factors are orthonormal and stay of full rank as `a` moves.
    move, left, right = wide - detach(wide), adjoint(u * inverses), v * inverses
    columns, rows, identity = u + matmul(move, right), adjoint(v) + matmul(left, move), diagonal_mask(v)
    core, dropped = identity * inverses + matmul(matmul(left, move), right), identity & ~kept
    for_columns, for_rows = (solve(matmul(x, adjoint(x)) + dropped, x) for x in (adjoint(columns), rows))
    return cast(matmul(matmul(adjoint(for_rows), core), for_columns), dtypes.inexact(a.dtype))


class QRResult(NamedTuple):
    """What `qr` gives."""

    Q: Array
    R: Array


class Qr(MatrixOp):
    complete: bool
    _needs_square, _reads_output = False, True
    _on_complex = OnComplex.OWN_RULE

    def compute(self, a: Array) -> Any:
        return np.linalg.qr(a, "complete" if self.complete else "reduced")

    def backward(self, grads: tuple[Any, Any], out: tuple[Array, Array], a: Array) -> Array:
        (for_q, for_r), (q, r), rank = map(or_zeros, grads, out), out, shape_rule(min)(a.shape[-2:])
        (for_q, q), for_r = _without_complement(for_q, q, rank), triu(for_r[..., :rank, :])
        if lenient(a.shape[-1] == rank):
            return self._for_leading(for_q, for_r, q, r[..., :rank, :])
        for_rest = for_r[..., rank:]  # these columns of `r` are just `q.mT @ a`
        for_q = for_q + matmul(a[..., rank:], adjoint(for_rest))
        leading = self._for_leading(for_q, for_r[..., :rank], q, r[..., :rank])
        return concatenate([leading, matmul(q, for_rest)], -1)

    def _for_leading(self, for_q: Array, for_r: Array, q: Array, r: Array) -> Array:
        """The gradient of the columns that determine `q`: NaN if they are dependent, unless it is unused."""
        scaled = for_q + matmul(q, mirrored(matmul(r, adjoint(for_r)) - matmul(adjoint(for_q), q)))
        anywhere = reduce.Any((r.ndim - 2, r.ndim - 1), True)
        singular = anywhere(diagonal_mask(r) & (r == 0))
        grad = adjoint(SolveTriangular(False)(where(singular, diagonal_mask(r), r), adjoint(scaled)))
        return where(singular & (anywhere(for_q != 0) | anywhere(for_r != 0)), np.nan, grad)

    def infer(self, a: Spec) -> tuple[Spec, Spec]:
        *stack, rows, columns = a.shape
        inner = rows if self.complete else min(rows, columns)
        return Spec((*stack, rows, inner), a.dtype), Spec((*stack, inner, columns), a.dtype)


@implements(np.linalg.qr)
@full_precision
def qr(a: Array, mode: str = "reduced") -> Any:
    """`Q` with orthonormal columns and the upper triangular `R`; with `mode="r"`, `R` alone.

    The extra columns of `mode="complete"` are any basis of their space, so only a loss which depends on that space
    alone has a gradient. There is a gradient only if the leading columns of `a` are independent.
    """
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f"qr: mode must be 'reduced', 'complete' or 'r', not {mode!r}")
    result = QRResult(*in_float32(Qr(mode == "complete"), matrices("qr", a, square=False)))
    return result.R if mode == "r" else result


@implements(np.linalg.lstsq)
@full_precision
def lstsq(a: Array, b: Array, rcond: Array = None) -> tuple[Array, Array, Array, Array]:
    """The shortest `x` that minimizes `|a @ x - b|`; the squared residuals; and the rank and singular values of `a`.

    `rcond` is as in `pinv`. The residuals are empty if `a` has no more rows than columns. Unlike in NumPy, they are
    otherwise there whatever the rank, so that no shape depends on the values.
    """
    a, b = promote(a, b)
    wide, is_vector = _for_ranking(matrices("lstsq", a, square=False)), b.ndim == 1
    if not b.ndim or lenient(b.shape[-min(b.ndim, 2)] != a.shape[-2]):
        raise np.linalg.LinAlgError(f"lstsq: shapes {a.shape} and {b.shape} differ in their numbers of rows")
    targets, values = cast(b[:, None] if is_vector else b, wide.dtype), svdvals(wide)
    if rcond is not None:
        rcond = where(operand(rcond) < 0, float(np.finfo(values.dtype).eps), operand(rcond, values.dtype))
    inverse = pinv(wide, rcond)
    x = matmul(inverse, targets)
    x = x + detach(matmul(inverse, targets - matmul(wide, x)))  # 0, but for the rounding that an inverse magnifies
    misses = targets - matmul(wide, x)
    residuals = real(conjugated(misses) * misses).sum(-2)
    dtype, rank = dtypes.inexact(a.dtype), reduce.count_nonzero(_significant(a, values, rcond), -1)
    residuals = residuals if a.shape[-2] > a.shape[-1] else residuals[..., :0]
    residuals, values = cast(residuals, real_type(dtype)), cast(values, real_type(dtype))
    return cast(x[..., 0] if is_vector else x, dtype), residuals, cast(rank, np.dtype(np.int32)), values
