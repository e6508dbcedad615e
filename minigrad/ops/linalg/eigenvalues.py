"""Eigenvalues and eigenvectors of matrices that need not be symmetric."""

from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from ...core import dtypes
from ...core.op import Array, OnComplex, Spec
from ..arrays.reduce import finite_max
from ..base.dynamic import positions
from ..base.numpy_api import implements
from ..base.operands import cast, detach, or_zeros
from ..base.precision import full_precision
from ..elementwise.arithmetic import conjugated, imag, real
from ..elementwise.checks import Refuse
from ..elementwise.family import where
from .product import adjoint, matmul
from .solvers import MatrixOp, diagonal_mask, inv, matrices

T = TypeVar("T")
_EPS = 2.0**-52

_refuse_defective = Refuse(
    "eig: the eigenvectors of a matrix are all but parallel, so no gradient can be found from them; "
    "for a function of the matrix, use mg.linalg.expm, matrix_power or det",
    "LinAlgError",
)
_refuse_repeated = Refuse(
    "eig: this derivative passes through the eigenvectors of a matrix with repeated eigenvalues, which cannot give it; "
    "use mg.linalg.expm, or for a Hermitian matrix eigh or matrix_function",
    "LinAlgError",
)


class EigResult(NamedTuple, Generic[T]):
    """What `eig` gives."""

    eigenvalues: T
    eigenvectors: T


def _without_normalization(grad: Array, vectors: Array) -> Array:
    """The gradient of the vectors before LAPACK has given each a norm of 1, and a real largest element."""
    along = (conjugated(vectors) * grad).sum(-2, keepdims=True)
    place = where(imag(vectors) == 0, abs(detach(vectors)), 0).argmax(-2)[..., None, :]
    is_pivot = positions(vectors.shape[-1], like=vectors)[:, None] == place
    return grad - vectors * real(along) - where(is_pivot, imag(along) * 1j / where(is_pivot, vectors, 1), 0)


class Eig(MatrixOp):
    """Of float64 or complex128 matrices."""

    _reads_inputs, _reads_output = False, True
    _on_complex = OnComplex.OWN_RULE

    def compute(self, a: Array) -> Any:
        return tuple([part.astype(np.complex128) for part in np.linalg.eig(a)])

    def backward(self, grads: tuple[Any, Any], out: tuple[Array, Array], a: Spec) -> Array:
        (for_values, for_vectors), (values, vectors) = grads, out
        diagonal, axes = diagonal_mask(vectors), (a.ndim - 2, a.ndim - 1)
        left = inv(vectors)
        conditions = finite_max(abs(detach(left)), (a.ndim - 1,))  # of each eigenvalue
        is_defective = conditions > _EPS**-0.75
        _refuse_defective(is_defective, is_defective)
        inner = where(diagonal, or_zeros(for_values, values)[..., None], 0)
        if for_vectors is not None and a.shape[-1] != 0:
            gaps, size = values[..., None, :] - values[..., None], finite_max(abs(detach(values))[..., None], axes)
            repeats = ~diagonal & (abs(detach(gaps)) <= 16 * _EPS * a.shape[-1] * size * conditions)
            _refuse_repeated(repeats, repeats)
            rotation = matmul(adjoint(vectors), _without_normalization(for_vectors, vectors))
            inner = where(diagonal, inner, rotation / conjugated(where(diagonal, 1, gaps)))
        return matmul(matmul(adjoint(left), inner), adjoint(vectors))

    def infer(self, a: Spec) -> tuple[Spec, Spec]:
        return Spec(a.shape[:-1], np.dtype(np.complex128)), Spec(a.shape, np.dtype(np.complex128))


@implements(np.linalg.eig)
@full_precision
def eig(a: Array) -> EigResult[Array]:
    """The `eigenvalues` of any square matrix, in no order, and its `eigenvectors` as columns. Both are always complex.

    Each vector has a norm of 1 and a real largest element, which the gradient allows for. That raises for a defective
    matrix, and if it passes through the vectors of one with repeated eigenvalues.
    """
    a = matrices("eig", a)
    dtype = dtypes.common(dtypes.inexact(a.dtype), dtypes.complex64)
    return EigResult(*[cast(part, dtype) for part in Eig()(cast(a, dtypes.common(a.dtype, dtypes.float64)))])


@implements(np.linalg.eigvals)
@full_precision
def eigvals(a: Array) -> Array:
    """The eigenvalues of `eig`."""
    return eig(a).eigenvalues
