"""The standard's `linalg` extension. Matrices are along the last two axes."""

from ..tensors import functions  # noqa: I001
from ..tensors.functions import cross, matmul, outer, tensordot
from ..tensors.public import public
from ..tensors.tensor import Tensor
from ..core.dtypes import DTypeLike
from ..linalg import (
    cholesky, det, eigh, eigvalsh, inv, matrix_power, matrix_rank, pinv, qr, slogdet, solve, svd, svdvals,
)  # fmt: skip
from ..ops.linalg import norms, product

__all__ = [
    "cholesky", "cross", "det", "diagonal", "eigh", "eigvalsh", "inv", "matmul", "matrix_norm", "matrix_power",
    "matrix_rank", "matrix_transpose", "outer", "pinv", "qr", "slogdet", "solve", "svd", "svdvals", "tensordot",
    "trace", "vecdot", "vector_norm",
]  # fmt: skip

matrix_norm = public(norms.matrix_norm)
vector_norm = public(norms.vector_norm)
vecdot = public(product.vecdot)


def matrix_transpose(x: Tensor, /) -> Tensor:
    """`x.mT`."""
    return functions.swapaxes(x, -2, -1)


def diagonal(x: Tensor, /, *, offset: int = 0) -> Tensor:
    """The diagonal of each matrix, or the one `offset` above it."""
    return functions.diagonal(x, offset, -2, -1)


def trace(x: Tensor, /, *, offset: int = 0, dtype: DTypeLike = None) -> Tensor:
    """The sum of the `diagonal`."""
    return functions.sum(diagonal(x, offset=offset), -1, dtype)
