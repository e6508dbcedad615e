"""Linear algebra on matrices and on stacks of them, along the last two axes.

Integers give float32; 16-bit floats are computed in float32. The functions of `np.linalg` call these on tensors.
"""

from collections.abc import Callable
from typing import Any

from .core import dtypes
from .core.exports import claim_names
from .core.sizes import same_shape
from .ops.base.operands import cast
from .ops.base.precision import full_precision
from .ops.linalg import decompositions, eigenvalues, exponential, norms, solvers, spectral
from .ops.linalg.decompositions import EighResult, QRResult, SVDResult
from .ops.linalg.eigenvalues import EigResult
from .ops.linalg.solvers import SlogdetResult
from .tensors.creation import asarray, full_like
from .tensors.public import public, public_any, public_as, public_spelled
from .tensors.tensor import Tensor

__all__ = ["norm", "solve", "solve_triangular", "inv", "det", "slogdet", "cholesky", "eigh", "svd", "qr"]
__all__ += ["matrix_power", "matrix_rank", "pinv", "eigvalsh", "svdvals", "matrix_function"]
__all__ += ["cho_solve", "lstsq", "eig", "eigvals", "expm", "vector_norm"]
__all__ += ["SlogdetResult", "EigResult", "EighResult", "SVDResult", "QRResult"]

norm = public_spelled(norms.norm)
vector_norm = public_spelled(norms.vector_norm)
solve = public(solvers.solve)
solve_triangular = public(solvers.solve_triangular)
cho_solve = public(solvers.cho_solve)
lstsq = public_any(decompositions.lstsq)
inv = public(solvers.inv)
matrix_power = public(solvers.matrix_power)
det = public(solvers.det)
slogdet = public_as(SlogdetResult[Tensor], solvers.slogdet)
cholesky = public(decompositions.cholesky)
eigh = public_as(EighResult[Tensor], decompositions.eigh)
eigvalsh = public(decompositions.eigvalsh)
eig = public_as(EigResult[Tensor], eigenvalues.eig)
eigvals = public(eigenvalues.eigvals)
expm = public(exponential.expm)
svd = public_any(decompositions.svd)
svdvals = public(decompositions.svdvals)
matrix_rank = public(decompositions.matrix_rank)
pinv = public(decompositions.pinv)
qr = public_any(decompositions.qr)


@public
@full_precision
def matrix_function(a: Any, f: Callable[[Tensor], Tensor]) -> Any:
    """`V @ diag(f(w)) @ V.mT` for the `eigh` of a symmetric or Hermitian matrix, from its lower triangle.

    `f` works element by element, on a float64 tensor, and may give complex numbers. What it closes over gets a
    gradient too. The gradient is right at repeated eigenvalues; a higher derivative raises there.

    >>> mg.grad(lambda a: mg.linalg.matrix_function(a + a.T, mg.exp)[0, 1])(mg.zeros((2, 2)))
    Tensor([[0., 1.],
            [1., 0.]])
    """
    from .transforms.derivatives import vjp  # only now, to keep `import minigrad` quick

    a = solvers.matrices("matrix_function", asarray(a))
    wide = decompositions.mirrored(cast(a, dtypes.common(a.dtype, dtypes.float64)))
    values, vectors = decompositions.eigh(wide)
    images, pullback = vjp(lambda w: asarray(f(w)), values)
    if not same_shape(images.shape, values.shape):
        raise ValueError(f"matrix_function: f must be elementwise, but made shape {images.shape} of {values.shape}")

    def recomposed(part: Tensor, direction: complex) -> Any:
        part = cast(part, dtypes.float64)
        differences = spectral.divided_differences(values, part, *pullback(full_like(images, direction)))
        return spectral.Recompose()(wide, vectors, cast(part[..., None, :], wide.dtype), cast(differences, wide.dtype))

    dtype = dtypes.inexact(a.dtype)
    if images.dtype.kind != "c":
        return cast(recomposed(images, 1), dtype)
    return cast(recomposed(images.real, 1) + 1j * recomposed(images.imag, 1j), dtypes.common(dtype, dtypes.complex64))


claim_names(globals())
