"""Products, and the rest of `np.linalg`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core import dtypes
from ..core.dtypes import DTypeLike
from ..core.op import Array
from ..core.sizes import lenient, shape_rule
from ..ops.base.axes import several_axes
from ..ops.base.operands import cast, promote
from ..ops.elementwise.arithmetic import conjugated
from ..ops.elementwise.family import where
from ..ops.linalg.solvers import diagonal_mask, matrices
from .common import check_ndim, composes, floats


@composes(np.vdot)
def vdot(a: Array, b: Array) -> Array:
    return np.vecdot(*map(np.ravel, promote(a, b)))


def _check_matrix_and_vector(name: str, matrix: Array, vector: Array) -> None:
    if matrix.ndim < 2 or not vector.ndim:
        raise ValueError(f"{name} needs a matrix and a vector, not shapes {matrix.shape} and {vector.shape}")


@composes(getattr(np, "matvec", None))  # from NumPy 2.2 on
def matvec(a: Array, x: Array) -> Array:
    a, x = promote(a, x)
    _check_matrix_and_vector("matvec", a, x)
    return (a @ x[..., None])[..., 0]


@composes(getattr(np, "vecmat", None))
def vecmat(x: Array, a: Array) -> Array:
    x, a = promote(x, a)
    _check_matrix_and_vector("vecmat", a, x)
    return (conjugated(x)[..., None, :] @ a)[..., 0, :]


@composes(np.linalg.matmul)
def matmul(a: Array, b: Array) -> Array:
    return np.matmul(a, b)


@composes(np.linalg.matrix_transpose)
def matrix_transpose(x: Array) -> Array:
    return np.matrix_transpose(x)


@composes(np.linalg.outer)
def outer(a: Array, b: Array) -> Array:
    a, b = promote(a, b)
    check_ndim("linalg.outer", 1, a, b)
    return np.outer(a, b)


@composes(np.linalg.diagonal)
def diagonal(x: Array, offset: int = 0) -> Array:
    return np.diagonal(x, offset, -2, -1)


@composes(np.linalg.trace)
def trace(x: Array, offset: int = 0, dtype: DTypeLike = None) -> Array:
    return np.sum(diagonal(x, offset), -1, dtype)


@composes(np.linalg.multi_dot)
def multi_dot(arrays: Sequence[Array]) -> Array:
    """The longest inner axis is summed over first, which is the cheapest order or near it."""
    if len(factors := promote(*arrays)) < 2:
        raise ValueError("multi_dot needs at least two arrays")
    if len(factors) > 2:
        check_ndim("multi_dot", 2, *factors[1:-1], *[x for x in (factors[0], factors[-1]) if x.ndim != 1])
    while len(factors) > 2:
        at = shape_rule(max)(range(len(factors) - 1), key=lambda at: factors[at].shape[-1])
        factors[at : at + 2] = [factors[at] @ factors[at + 1]]
    return np.dot(*factors)


@composes(np.linalg.cond)
def cond(x: Array, p: Any = None) -> Array:
    x = matrices("cond", floats(x)[0], square=p not in (None, 2, -2))
    if lenient(x.shape[-1] * x.shape[-2] == 0):
        raise np.linalg.LinAlgError(f"cond is not defined for shape {x.shape}")
    has_nan = np.isnan(x).any((-2, -1))
    if p in (None, 2, -2):
        values = np.linalg.svdvals(x)
        ratio = values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
    else:
        is_singular = np.linalg.slogdet(x).sign == 0  # for which `inv` would raise
        regular = where(is_singular[..., None, None], diagonal_mask(x), x)
        norms = [np.linalg.matrix_norm(each, ord=p) for each in (regular, np.linalg.inv(regular))]
        ratio = where(is_singular, math.inf, norms[0] * norms[1])
    return cast(where(np.isnan(ratio) & ~has_nan, math.inf, ratio), dtypes.real_type(x.dtype))


@composes(np.linalg.tensorinv)
def tensorinv(a: Array, ind: int = 2) -> Array:
    if ind < 1:
        raise ValueError(f"tensorinv: ind must be positive, not {ind}")
    rows, columns = a.shape[:ind], a.shape[ind:]
    return np.linalg.inv(a.reshape(math.prod(rows), math.prod(columns))).reshape(columns + rows)


@composes(np.linalg.tensorsolve)
def tensorsolve(a: Array, b: Array, axes: Sequence[int] | None = None) -> Array:
    a, b = floats(a, b)
    if axes is not None:
        a = np.moveaxis(a, several_axes("tensorsolve", axes, a.ndim), range(-len(axes), 0))
    rows, columns = a.shape[: b.ndim], a.shape[b.ndim :]
    return np.linalg.solve(a.reshape(math.prod(rows), math.prod(columns)), np.ravel(b)).reshape(columns)
