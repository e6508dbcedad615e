"""Linear systems, inverses and determinants, of matrices and of stacks of them."""

from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.linalg import LinAlgError

from ...core import dtypes
from ...core.devices import linalg_errors, on_device
from ...core.dtypes import real_type
from ...core.op import Array, Effect, OnComplex, Spec
from ...core.sizes import lenient
from ...core.verification import require
from ..arrays.cumulative import product_of_others
from ..arrays.manipulation import tril, triu
from ..arrays.reduce import Sum
from ..base.axes import as_integer, broadcast_shapes
from ..base.batching import Broadcasting
from ..base.dynamic import positions
from ..base.numpy_api import implements
from ..base.operands import cast, copy, operand, or_zeros, promote, widen
from ..base.precision import full_precision
from ..elementwise.arithmetic import Complex, conjugated, imag, zero_gradient
from ..elementwise.family import drop_unused, where
from .product import adjoint, matmul

# Up to this size, a general solver beats further splitting of a triangular system.
_SMALL_TRIANGLE = 32


class MatrixOp(Broadcasting, family=True):
    """The base of ops on the last two axes. They take float32 or wider, and can fail on some values."""

    _effect = Effect.MAY_FAIL
    _needs_square: ClassVar[bool] = True
    compute: ClassVar[Any]

    def forward(self, *inputs: Array) -> Any:
        try:
            with linalg_errors(inputs[0]):
                out = self.compute(*inputs)
        except LinAlgError as error:
            raise LinAlgError(f"{self._name}: {error} (the shape is {inputs[0].shape})") from None
        return tuple([part[...] for part in out]) if isinstance(out, tuple) else out

    def infer(self, a: Spec) -> Any:
        return Spec(a.shape, a.dtype)

    def _check_form(self, *inputs: Spec) -> None:
        require(all(x.ndim >= 2 for x in inputs), "matrices", TypeError)
        require(inputs[0].dtype.char in "fdFD", "float32 or wider", TypeError)

    def _check_sizes(self, *inputs: Spec) -> None:
        require(not self._needs_square or inputs[0].shape[-2] == inputs[0].shape[-1], "square matrices")


def matrices(name: str, a: Array, *, square: bool = True) -> Array:
    """`a` as an operand, or the error that NumPy gives for its shape."""
    a = operand(a)
    if a.ndim < 2 or (square and lenient(a.shape[-2] != a.shape[-1])):
        kind = "square matrix" if square else "matrix"
        raise LinAlgError(f"{name}: shape {a.shape} is not that of a {kind}, or a stack of them")
    return a


def in_float32(op: MatrixOp, a: Array, *others: Array) -> Any:
    """Apply `op` in float32 or wider. The results for 16-bit floats are cast back."""
    out = op(widen(a), *map(widen, others))
    if not dtypes.is_float(a.dtype):
        return out
    return tuple([cast(part, a.dtype) for part in out]) if type(out) is tuple else cast(out, a.dtype)


def diagonal_mask(a: Array) -> Array:
    """True on the diagonal of the square matrices `a`."""
    places = positions(a.shape[-1], like=a)
    return places[:, None] == places


def _solve(a: Array, b: Array) -> Array:
    if on_device(a):  # CuPy's does not broadcast
        stack = broadcast_shapes("solve", a.shape[:-2], b.shape[:-2])
        a, b = (np.broadcast_to(x, (*stack, *x.shape[-2:])) for x in (a, b))
    return np.linalg.solve(a, b)


class Solver(MatrixOp, family=True):
    _reads_output = True
    _on_complex = OnComplex.HOLOMORPHIC

    def infer(self, a: Spec, b: Spec) -> Spec:  # type: ignore[override]
        return Spec((*broadcast_shapes(self._name, a.shape[:-2], b.shape[:-2]), *b.shape[-2:]), a.dtype)

    def _check_sizes(self, *inputs: Spec) -> None:
        super()._check_sizes(*inputs)
        require(inputs[0].shape[-2] == inputs[1].shape[-2], "a right side with the rows of its matrix")


class Solve(Solver):
    compute = staticmethod(_solve)

    def backward(self, grad: Array, out: Array, a: Array, b: Array) -> tuple[Any, ...]:
        for_b = self(a.mT, grad)
        return lambda: -matmul(for_b, out.mT), for_b


def _solved(op: Solver, a: Array, b: Array) -> Array:
    if not b.ndim or lenient(b.shape[-min(b.ndim, 2)] != a.shape[-1]):
        raise ValueError(
            f"{op._name}: shapes {a.shape} and {b.shape} do not fit: the right side must be one vector (n,) "
            "or matrices (..., n, k); for a stack of vectors, use b[..., None]"
        )
    return in_float32(op, a, b) if b.ndim > 1 else in_float32(op, a, b[:, None])[..., 0]


@implements(np.linalg.solve)
@full_precision
def solve(a: Array, b: Array) -> Array:
    """The `x` for which `a @ x` is `b`. As in NumPy 2, `b` is a vector only if it has exactly one axis.

    >>> mg.linalg.solve([[2, 0], [1, 4]], [2, 9])
    Tensor([1., 2.])
    """
    a, b = promote(a, b)
    return _solved(Solve(), matrices("solve", a), b)


class SolveTriangular(Solver):
    """Solves a triangular system, reading only that triangle of `a`."""

    lower: bool
    check_finite: bool = False

    def compute(self, a: Array, b: Array) -> Array:
        if self.check_finite and not (np.isfinite(a).all() and np.isfinite(b).all()):
            raise ValueError("solve_triangular: check_finite=True, and an input holds inf or NaN")
        if not a.diagonal(0, -2, -1).all():
            raise LinAlgError("Singular matrix, with a zero on its diagonal")
        return substituted(a, b, lower=self.lower)

    def backward(self, grad: Array, out: Array, a: Array, b: Array) -> tuple[Any, ...]:
        for_b = SolveTriangular(not self.lower)(a.mT, grad)
        return lambda: (tril if self.lower else triu)(-matmul(for_b, out.mT)), for_b


def substituted(a: Array, b: Array, *, lower: bool = False) -> Array:
    """Solves with one triangle. BLAS takes a call for each matrix, which a stack of small ones is not worth."""
    if type(a) is np.ndarray is type(b) and (a.shape[-1] > _SMALL_TRIANGLE or a.ndim == b.ndim == 2):
        from ...core import lapack

        if (x := lapack.solve_triangular(a, b, lower=lower)) is not None:
            return x
    return _by_halves(a[..., ::-1, ::-1], b[..., ::-1, :])[..., ::-1, :].copy() if lower else _by_halves(a, b)


def _by_halves(upper: Array, b: Array) -> Array:
    """Recursive blocked back substitution. NumPy has only an LU solver, which does not pivot an upper triangle."""
    if upper.shape[-1] <= _SMALL_TRIANGLE:
        return _solve(np.triu(upper), b)
    half = upper.shape[-1] // 2
    last = _by_halves(upper[..., half:, half:], b[..., half:, :])
    first = _by_halves(upper[..., :half, :half], b[..., :half, :] - upper[..., :half, half:] @ last)
    return np.concatenate([first, last], -2)


@full_precision
def solve_triangular(
    a: Array,
    b: Array,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = False,
) -> Array:
    """`solve` with the upper or the `lower` triangle of `a`, transposed if `trans` is 1 or "T" (2 or "C": conjugated).

    What is not read gets a gradient of zero. Unlike in SciPy, `check_finite` is off by default, so that NaN
    propagates, and `b` is never overwritten.
    """
    a, b = promote(a, b)
    a = matrices("solve_triangular", a)
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(f"solve_triangular: trans must be 0, 1, 2, 'N', 'T' or 'C', not {trans!r}")
    if trans not in (0, "N"):
        a, lower = (a if trans in (1, "T") else conjugated(a)).mT, not lower
    if unit_diagonal:
        a = where(diagonal_mask(a), True, a)
    return _solved(SolveTriangular(bool(lower), bool(check_finite)), a, b)


@full_precision
def cho_solve(
    c_and_lower: tuple[Array, bool], b: Array, overwrite_b: bool = False, check_finite: bool = False
) -> Array:
    """`solve` with a positive definite matrix, given its Cholesky factor and whether that is the lower triangle.

    >>> mg.linalg.cho_solve((mg.linalg.cholesky([[4, 2], [2, 2]]), True), [8, 6])
    Tensor([1., 2.])
    """
    if not (isinstance(c_and_lower, tuple) and len(c_and_lower) == 2):
        raise TypeError("cho_solve takes a pair first, as in SciPy: cho_solve((cholesky(a), True), b)")
    (factor, b), lower = promote(c_and_lower[0], b), bool(c_and_lower[1])
    x = widen(b[:, None] if b.ndim == 1 else b)
    for trans in "NC" if lower else "CN":
        x = solve_triangular(widen(factor), x, trans, lower, check_finite=check_finite)
    return cast(x[..., 0] if b.ndim == 1 else x, dtypes.inexact(b.dtype))


class Inv(MatrixOp):
    compute = staticmethod(np.linalg.inv)
    _reads_inputs, _reads_output = False, True
    _on_complex = OnComplex.HOLOMORPHIC

    def backward(self, grad: Array, out: Array, a: Spec) -> Array:
        return -matmul(matmul(out.mT, grad), out.mT)


@implements(np.linalg.inv)
@full_precision
def inv(a: Array) -> Array:
    """The inverse. To multiply by it, `solve` is faster and more accurate."""
    return in_float32(Inv(), matrices("inv", a))


@implements(np.linalg.matrix_power)
def matrix_power(a: Array, n: int) -> Array:
    """The product of `n` copies of `a`, or of `-n` copies of its inverse."""
    a, n = matrices("matrix_power", a), as_integer("matrix_power", "n", n)
    if n < 0:
        return matrix_power(inv(a), -n)
    if n == 0:
        return where(diagonal_mask(a), True, where(False, a, False))
    result = copy(a)
    for bit in f"{n:b}"[1:]:
        result = matmul(result, result)
        result = matmul(result, a) if bit == "1" else result
    return result


class Det(MatrixOp):
    compute = staticmethod(np.linalg.det)
    _on_complex = OnComplex.HOLOMORPHIC

    def backward(self, grad: Array, out: None, a: Array) -> Array:
        grad = grad[..., None, None]
        return drop_unused(grad, grad * Cofactors()(a))

    def infer(self, a: Spec) -> Spec:
        return Spec(a.shape[:-2], a.dtype)


class Cofactors(MatrixOp):
    """The gradient of the determinant: the transposed adjugate, which singular matrices have too."""

    _on_complex = OnComplex.HOLOMORPHIC

    def compute(self, a: Array) -> Array:
        wide = a.astype(dtypes.common(a.dtype, dtypes.float64))
        determinant = np.linalg.det(wide)[..., None, None]
        regular = np.abs(determinant) >= np.finfo(np.float64).tiny
        out = determinant * np.linalg.inv(np.where(regular, wide, diagonal_mask(a))).mT
        hard = ~(regular & np.isfinite(out)).all((-2, -1)) & np.isfinite(a).all((-2, -1))
        if hard.any():
            u, s, vh = np.linalg.svd(wide[hard])
            others = product_of_others(s)
            out[hard] = ((u * others[:, None]) @ vh).conj() * np.sign(np.linalg.det(u @ vh))[:, None, None]
        return out.astype(a.dtype)

    def backward(self, grad: Array, out: None, a: Array) -> Array:
        # A minor is linear in each of its rows, so replace them in turn. Nothing is divided: any rank will do.
        row = diagonal_mask(a)[:, :, None]
        replaced = self(where(row, grad[..., None, :, :], a[..., None, :, :]))
        return Sum((a.ndim - 2,), False)(where(row, 0, replaced))


@implements(np.linalg.det)
@full_precision
def det(a: Array) -> Array:
    """The determinant. Its derivatives of every order are right at singular matrices too.

    The second derivative costs `n` times as much as the first; that of `slogdet` does not.
    """
    return in_float32(Det(), matrices("det", a))


T = TypeVar("T")


class SlogdetResult(NamedTuple, Generic[T]):
    """What `slogdet` gives."""

    sign: T
    logabsdet: T


class Slogdet(MatrixOp):
    compute = staticmethod(np.linalg.slogdet)
    _reads_output = True
    _on_complex = OnComplex.OWN_RULE

    def backward(self, grads: tuple[Any, Any], out: tuple[Array, Array], a: Array) -> Array:
        for_sign, grad = grads
        if for_sign is not None and a.dtype.kind == "c":  # the sign turns by the imaginary part of the logarithm
            grad = Complex()(or_zeros(grad, out[1]), imag(conjugated(out[0]) * for_sign))
        if grad is None:
            return zero_gradient(a)
        grad, singular = grad[..., None, None], (out[0] == 0)[..., None, None]
        derivative = where(singular, np.nan, adjoint(Inv()(where(singular, diagonal_mask(a), a))))
        return drop_unused(grad, grad * derivative)

    def infer(self, a: Spec) -> tuple[Spec, Spec]:
        return Spec(a.shape[:-2], a.dtype), Spec(a.shape[:-2], real_type(a.dtype))


@implements(np.linalg.slogdet)
@full_precision
def slogdet(a: Array) -> SlogdetResult[Array]:
    """The `sign` of the determinant and `logabsdet`. Of a singular matrix: 0 and `-inf`, with a gradient of NaN."""
    return SlogdetResult(*in_float32(Slogdet(), matrices("slogdet", a)))
