"""Matrix products."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ...core import dtypes
from ...core.errors import AxisError
from ...core.op import Array, Fused, OnComplex, Operand, Primitive, Spec
from ...core.sizes import DYNAMIC_GRAPHS, lenient, same_shape
from ...core.verification import require
from ..arrays.manipulation import diagonal
from ..arrays.reduce import Sum, sum
from ..arrays.shape import at_least, expand_dims, moveaxis
from ..base.axes import ShapeLike, as_integer, broadcast_shapes, broadcasts_to, one_axis, several_axes
from ..base.batching import aligned
from ..base.numpy_api import implements
from ..base.operands import cast, operand, or_zeros, promote, stack
from ..base.precision import low_precision
from ..base.tangents import multilinear
from ..elementwise.arithmetic import conjugated, multiply
from ..kernels.summation import SHORT_SUM
from .sparse import is_sparse, sparse_matmul


class Matmul(Primitive):
    """The product of two matrices, or of two stacks of them that broadcast."""

    _on_complex = OnComplex.HOLOMORPHIC
    jvp = multilinear

    def forward(self, a: Array, b: Array) -> Array:
        if a.ndim == 2 == b.ndim:
            return a.dot(b)  # the same bits as in `Affine`, with less set-up
        if type(a) is np.ndarray and a.shape[-1] == 1 == b.shape[-2]:  # `@` is slow at a stack of outer products
            return np.einsum("...ij,...jk->...ik", a, b, order="C")
        return a @ b

    def backward(self, grad: Array, out: None, a: Array, b: Array) -> tuple[Any, ...]:
        if grad.ndim == 2:  # as in `forward`, since `@` may round complex numbers otherwise
            return lambda: grad.dot(b.T), lambda: a.T.dot(grad)
        return lambda: _matmul(grad, b.mT), lambda: _matmul(a.mT, grad)

    def batch(self, inputs: Sequence[Array], mapped: Sequence[bool]) -> Array:
        return matmul(*aligned(inputs, mapped))

    def infer(self, a: Spec, b: Spec) -> Spec:
        _check_inner_sizes(a, b)
        return Spec((*broadcast_shapes("matmul", a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), a.dtype)

    def _check_form(self, *inputs: Spec) -> None:
        require(all(x.ndim >= 2 for x in inputs), "matrices", TypeError)


_matmul = Matmul()


def _check_inner_sizes(a: Spec, b: Spec) -> None:
    if not a.ndim or not b.ndim:
        raise ValueError(f"matmul: shapes {a.shape} and {b.shape} need a dimension each; use * for scalars")
    columns, rows = a.shape[-1], b.shape[-min(b.ndim, 2)]
    if lenient(columns != rows):
        raise ValueError(f"matmul: shapes {a.shape} and {b.shape} do not fit: {columns} columns, {rows} rows")


def as_rows(x: Array) -> Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


@implements(np.matmul)
@low_precision
def matmul(a: Array, b: Array, /) -> Array:
    """`a @ b`: the matrix product, over the last two axes of stacks of matrices. One may be of `scipy.sparse`."""
    if isinstance(a, Operand) and isinstance(b, Operand):
        are_matrices = len(a.shape) == 2 == len(b.shape) and (a.shape[1] == b.shape[0]) is True
        if are_matrices and (dtype := a.dtype) is b.dtype and dtypes.widened(dtype) is dtype:
            return a._apply(_matmul, (a, b))  # the usual case skips the rest
    elif is_sparse(a) or is_sparse(b):
        return sparse_matmul(a, b)
    a, b = promote(a, b)
    _check_inner_sizes(a, b)
    if (wide := dtypes.widened(dtype := a.dtype)) != dtype:
        return cast(matmul(cast(a, wide), cast(b, wide)), dtype)
    if a.ndim == 2 == b.ndim:
        return _matmul(a, b)
    if b.ndim <= 2:  # one large product instead of a stack of small ones
        rows, columns = a if a.ndim == 2 else as_rows(a), b if b.ndim == 2 else b[:, None]
        return _matmul(rows, columns).reshape(a.shape[:-1] + b.shape[1:])
    return _matmul(a, b) if a.ndim > 1 else _matmul(a[None], b)[..., 0, :]


@implements(np.dot)
@low_precision
def dot(a: Array, b: Array) -> Array:
    """The sum over the last axis of `a` and the next to last (or only) one of `b`; of scalars, the product."""
    a, b = promote(a, b)
    if not a.ndim or not b.ndim:
        return multiply(a, b)
    if b.ndim <= 2:
        return matmul(a, b)
    _check_inner_sizes(a, b)
    columns = moveaxis(b, -2, 0)
    rest = columns.shape[1:]
    return matmul(a, columns.reshape(columns.shape[0], math.prod(rest))).reshape(a.shape[:-1] + rest)


class Affine(Fused):
    """`x @ weight.T + bias` for a matrix `x`."""

    _on_complex = OnComplex.HOLOMORPHIC

    def forward(self, x: Array, weight: Array, bias: Array) -> Array:
        out = x.dot(weight.T)
        out += bias
        return out

    def backward(self, grad: Array, out: None, x: Array, weight: Array, bias: Array) -> tuple[Any, ...]:
        return lambda: grad.dot(weight), lambda: grad.T.dot(x), lambda: _column_sums(grad)

    def decompose(self, x: Array, weight: Array, bias: Array) -> Array:
        return x @ weight.T + bias

    def infer(self, x: Spec, weight: Spec, bias: Spec) -> Spec:
        return Spec((x.shape[0], weight.shape[0]), x.dtype)

    def jvp(self, tangents: Sequence[Array], out: Array, x: Array, weight: Array, bias: Array) -> Array:
        along_x, along_weight, along_bias = tangents
        rest = or_zeros(along_bias, bias)
        rest = rest if along_weight is None else self(x, along_weight, rest)
        return rest if along_x is None else Matmul()(along_x, weight.T) + rest


class StackedAffine(Fused):
    """`Affine` along the last axis of an `x` of any rank. On a few rows, two reshapes would take longer than it."""

    _on_complex = OnComplex.HOLOMORPHIC

    def forward(self, x: Array, weight: Array, bias: Array) -> Array:
        return _affine.forward(as_rows(x), weight, bias).reshape(x.shape[:-1] + bias.shape)

    def backward(self, grad: Array, out: None, x: Array, weight: Array, bias: Array) -> tuple[Any, ...]:
        for_rows, *others = _affine.backward(as_rows(grad), None, as_rows(x), weight, bias)
        return lambda: for_rows().reshape(x.shape), *others

    def decompose(self, x: Array, weight: Array, bias: Array) -> Array:
        return _affine(as_rows(x), weight, bias).reshape(x.shape[:-1] + bias.shape)

    def infer(self, x: Spec, weight: Spec, bias: Spec) -> Spec:
        return Spec(x.shape[:-1] + weight.shape[:1], x.dtype)


_affine, _stacked_affine = Affine(), StackedAffine()


def _column_sums(x: Array) -> Array:
    """The sum of each column. For a small batch, dispatching an op would take longer than the sums."""
    return np.add.reduce(x) if type(x) is np.ndarray and len(x) <= SHORT_SUM else Sum((0,), False)(x)


@low_precision
def linear(input: Array, weight: Array, bias: Array = None) -> Array:
    """`input @ weight.T + bias`, with `weight` of shape `(out_features, in_features)`."""
    if isinstance(input, Operand) and isinstance(weight, Operand) and isinstance(bias, Operand) and not DYNAMIC_GRAPHS:
        fits = len(bias.shape) == 1 and len(shape := input.shape) > 1 and weight.shape == bias.shape + shape[-1:]
        if fits and input.dtype is weight.dtype is bias.dtype is dtypes.float32:  # the usual case skips the rest
            return input._apply(_affine if len(shape) == 2 else _stacked_affine, (input, weight, bias))
    x, weight = operand(input), operand(weight)
    if weight.ndim not in (1, 2) or not same_shape(x.shape[-1:], weight.shape[-1:]):
        raise ValueError(
            f"linear: an input of shape {x.shape} does not fit a weight of shape {weight.shape}: "
            "they must be (..., in_features) and (out_features, in_features)"
        )
    if bias is None:
        return matmul(x, weight.T)
    bias = operand(bias)
    is_vector = weight.ndim == 2 and same_shape(bias.shape, weight.shape[:1])
    if not (is_vector or broadcasts_to(bias.shape, shape := x.shape[:-1] + weight.shape[:-1])):
        raise ValueError(f"linear: a bias of shape {bias.shape} does not broadcast to the result's {shape}")
    if not is_vector or not x.dtype == weight.dtype == bias.dtype == dtypes.widened(x.dtype):
        return matmul(x, weight.T) + bias
    return (_affine if x.ndim == 2 else _stacked_affine)(x, weight, bias)


@implements(np.outer)
def outer(a: Array, b: Array) -> Array:
    """The product of each element of `a` with each of `b`, both flattened."""
    a, b = promote(a, b)
    return multiply(a.reshape(a.size, 1), b.reshape(1, b.size))


@implements(np.kron)
def kron(a: Array, b: Array) -> Array:
    """The Kronecker product: for each element of `a`, a block that is `b` times it."""
    a, b = promote(a, b)
    a, b = at_least(b.ndim, a), at_least(a.ndim, b)
    blocks = multiply(expand_dims(a, range(1, 2 * a.ndim, 2)), expand_dims(b, range(0, 2 * a.ndim, 2)))
    return blocks.reshape(tuple(map(operator.mul, a.shape, b.shape)))


@implements(np.linalg.cross)
def cross(a: Array, b: Array, *, axis: int = -1) -> Array:
    """The cross product of the vectors along `axis`, which have three elements."""
    a, b = promote(a, b)
    u, v = (moveaxis(cast(x, dtypes.widened(x.dtype)), one_axis("cross", axis, x.ndim), -1) for x in (a, b))
    if lenient(u.shape[-1] != 3) or lenient(v.shape[-1] != 3):
        raise ValueError(f"cross: shapes {a.shape} and {b.shape} must both have size 3 along axis {axis}")
    parts = [u[..., i] * v[..., j] - u[..., j] * v[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return cast(stack(parts, axis), a.dtype)


@implements(np.cross)
def _numpy_cross(
    a: Array, b: Array, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Array:
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = promote(a, b)
    return moveaxis(cross(moveaxis(a, axisa, -1), moveaxis(b, axisb, -1)), -1, axisc)


@implements(np.tensordot, np.linalg.tensordot)
@low_precision
def tensordot(a: Array, b: Array, axes: int | Sequence[ShapeLike] = 2) -> Array:
    """The sum of products over the last `axes` axes of `a` and the first of `b`, or over a pair of lists of axes."""
    a, b = promote(a, b)
    if not isinstance(axes, Iterable):
        if not 0 <= (count := as_integer("tensordot", "axes", axes)) <= min(a.ndim, b.ndim):
            raise AxisError(f"tensordot: shapes {a.shape} and {b.shape} do not have {count} axes to sum over")
        axes = range(-count, 0), range(count)
    if len(axes) != 2:
        raise ValueError(f"tensordot: axes must be a number, or a pair with the axes of each operand, not {axes}")
    of_a, of_b = several_axes("tensordot", axes[0], a.ndim), several_axes("tensordot", axes[1], b.ndim)
    summed = [a.shape[axis] for axis in of_a]
    if not same_shape(summed, [b.shape[axis] for axis in of_b]):
        raise ValueError(f"tensordot: axes {of_a} of shape {a.shape} do not match axes {of_b} of shape {b.shape}")
    a, b = moveaxis(a, of_a, range(-len(summed), 0)), moveaxis(b, of_b, range(len(summed)))
    rows, columns, depth = a.shape[: a.ndim - len(summed)], b.shape[len(summed) :], math.prod(summed)
    return matmul(a.reshape(math.prod(rows), depth), b.reshape(depth, math.prod(columns))).reshape(rows + columns)


@implements(np.inner)
@low_precision
def inner(a: Array, b: Array, /) -> Array:
    a, b = promote(a, b)
    return tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else multiply(a, b)


def adjoint(a: Array) -> Array:
    """The conjugate transpose."""
    return conjugated(a).mT


@implements(np.vecdot, np.linalg.vecdot)
@low_precision
def vecdot(a: Array, b: Array, /, *, axis: int = -1) -> Array:
    """The dot products of the vectors along `axis`, with those of `a` conjugated."""
    a, b = (moveaxis(x, one_axis("vecdot", axis, x.ndim), -1) for x in promote(a, b))
    if lenient(a.shape[-1] != b.shape[-1]):
        raise ValueError(f"vecdot: the vectors have {a.shape[-1]} and {b.shape[-1]} elements")
    return matmul(conjugated(a)[..., None, :], b[..., None])[..., 0, 0]


@implements(np.trace)
def trace(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """The sum of `diagonal(a, offset, axis1, axis2)`. As in NumPy, the matrices lie along the first two axes."""
    return sum(diagonal(a, offset, axis1, axis2), -1)
