"""Products with a matrix of `scipy.sparse`, which is a constant: its stored elements and their places."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core import dtypes
from ...core.dtypes import DType
from ...core.op import Array, Effect, Fused, OnComplex, Spec
from ...core.sizes import lenient
from ...core.verification import require
from ..arrays.scatter import scatter_add
from ..arrays.shape import broadcast_to, moveaxis
from ..base.operands import cast, operand, promote, stack


def is_sparse(x: Any) -> bool:
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(x)


class SparseMatmul(Fused):
    """The product of a matrix with `length` rows, given by its elements, and a dense one."""

    length: int
    _effect, _on_complex = Effect.MAY_FAIL, OnComplex.HOLOMORPHIC
    _is_decomposition_verified = False

    def forward(self, values: Array, rows: Array, columns: Array, x: Array) -> Array:
        if "scipy.sparse" not in sys.modules or type(x) is not np.ndarray:  # in a loaded graph, or on a GPU
            return self.decompose(values, rows, columns, x)
        return sys.modules["scipy.sparse"].coo_array((values, (rows, columns)), (self.length, len(x))) @ x

    def decompose(self, values: Array, rows: Array, columns: Array, x: Array) -> Array:
        terms = values[:, None] * x[columns]
        return scatter_add(broadcast_to(x.dtype.type(0), (self.length, x.shape[1])), rows[:, None], terms, 0)

    def backward(self, grad: Array, out: None, values: Array, rows: Array, columns: Array, x: Array) -> Any:
        def for_x() -> Array:
            return SparseMatmul(x.shape[0])(values, columns, rows, grad)

        return lambda: (grad[rows] * x[columns]).sum(1), None, None, for_x

    def batch(self, inputs: Sequence[Array], mapped: Sequence[bool]) -> Array:
        if not any(mapped[:3]):
            return moveaxis(_along_first_axis(self, inputs[:3], moveaxis(inputs[3], 0, 1)), 1, 0)
        examples = range(inputs[mapped.index(True)].shape[0])
        return stack([self(*[x[at] if is_mapped else x for x, is_mapped in zip(inputs, mapped)]) for at in examples])

    def infer(self, values: Spec, rows: Spec, columns: Spec, x: Spec) -> Spec:
        return Spec((self.length, x.shape[1]), x.dtype)

    def _operand_types(self, *given: DType) -> list[DType]:
        index = given[1] if dtypes.is_integer(given[1]) else dtypes.int64
        return [given[0], index, index, given[0]]

    def _check_form(self, *inputs: Spec) -> None:
        require([x.ndim for x in inputs] == [1, 1, 1, 2], "three vectors and a matrix", TypeError)

    def _check_sizes(self, values: Spec, rows: Spec, columns: Spec, x: Spec) -> None:
        require(values.shape == rows.shape == columns.shape, "a row and a column for each value")


def _along_first_axis(op: SparseMatmul, elements: Sequence[Array], x: Array) -> Array:
    return op(*elements, x.reshape(x.shape[0], math.prod(x.shape[1:]))).reshape(op.length, *x.shape[1:])


def sparse_matmul(a: Any, b: Any) -> Array:
    """`a @ b`, of which one is sparse. The other may be a vector, a matrix or a stack."""
    is_left = is_sparse(a)
    matrix, x = (a, operand(b)) if is_left else (b.T, operand(a))
    axis = -2 if is_left and x.ndim > 1 else -1
    if matrix.ndim > 2 or not x.ndim or lenient(matrix.shape[-1] != x.shape[axis]):
        shapes = f"{a.shape} and {x.shape}" if is_left else f"{x.shape} and {b.shape}"
        raise ValueError(f"matmul: shapes {shapes} do not fit, or the sparse one has more than two axes")
    stored = (matrix if matrix.ndim == 2 else matrix.reshape(1, -1)).tocoo(copy=True)  # its owner may change it
    values, x = promote(stored.data, x)
    wide = dtypes.widened(x.dtype)
    elements = cast(values, wide), stored.row, stored.col
    out = _along_first_axis(SparseMatmul(stored.shape[0]), elements, moveaxis(cast(x, wide), axis, 0))
    return cast(moveaxis(out, 0, axis) if matrix.ndim == 2 else out[0], x.dtype)
