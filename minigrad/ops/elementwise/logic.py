"""Comparisons, logic and bit operations: elementwise ops without a gradient."""

from typing import Any

import numpy as np

from ...core import dtypes
from ...core.dtypes import DType
from ...core.op import Array
from ...core.sizes import least, written
from ..base.numpy_api import implements
from ..base.operands import (
    as_type,
    as_types,
    cast,
    detach,
    is_weak,
    operand,
    promote,
    result_type,
    weak_or_operands,
    widen,
)
from .arithmetic import abs, add, multiply, subtract
from .family import Inexact, NonDifferentiable, Predicate, binary, unary, where


class Comparison(Predicate, family=True):
    """Compares in a type that holds both sides: `uint8 [200] < 300`, and no integer is rounded to float32."""

    def prepare(self, *values: Any) -> list[Array]:
        operands = weak_or_operands(values)
        dtype = result_type(*operands)
        kinds = [None if is_weak(x) else dtypes.kind(x.dtype) for x in operands]
        if dtypes.is_float(dtype) and set(kinds) == {"i", "u"}:  # no type holds both uint64 and a negative number
            negative = operands[kinds.index("i")] < 0
            return [where(negative, kind == "u", as_type(x, dtypes.uint64)) for x, kind in zip(operands, kinds)]
        if dtypes.is_float(dtype) and any(not is_weak(x) and dtypes.is_integer(x.dtype) for x in operands):
            dtype = dtypes.float64
        for wider in (dtype, dtypes.int64):
            try:
                return as_types(values, operands, wider)
            except OverflowError:
                continue
        return as_types(values, operands, dtypes.float64)


class Equal(Comparison):
    """`a == b`."""

    compute = np.equal


class NotEqual(Comparison):
    """`a != b`."""

    compute = np.not_equal


class Less(Comparison):
    """`a < b`."""

    compute = np.less


class LessEqual(Comparison):
    """`a <= b`."""

    compute = np.less_equal


class Greater(Comparison):
    """`a > b`."""

    compute = np.greater


class GreaterEqual(Comparison):
    """`a >= b`."""

    compute = np.greater_equal


class Isnan(Predicate):
    """Whether each element is NaN."""

    compute = np.isnan


class Isinf(Predicate):
    """Whether each element is plus or minus infinity."""

    compute = np.isinf


class Isfinite(Predicate):
    """Whether each element is neither infinite nor NaN."""

    compute = np.isfinite


class Signbit(Predicate, Inexact):
    """Whether the sign bit of each element is set, as it is for -0.0."""

    compute = np.signbit
    kinds = "f"


class Logical(Predicate, family=True):
    def operand_type(self, common: DType) -> DType:
        return dtypes.bool_


class LogicalAnd(Logical):
    """Whether both are true (not zero)."""

    compute = np.logical_and


class LogicalOr(Logical):
    """Whether either is true (not zero)."""

    compute = np.logical_or


class LogicalXor(Logical):
    """Whether just one is true (not zero)."""

    compute = np.logical_xor


class LogicalNot(Logical):
    """Whether each element is false (zero)."""

    compute = np.logical_not


class Bitwise(NonDifferentiable, family=True):
    kinds = "bui"


class BitwiseAnd(Bitwise):
    """`a & b`."""

    compute = np.bitwise_and


class BitwiseOr(Bitwise):
    """`a | b`."""

    compute = np.bitwise_or


class BitwiseXor(Bitwise):
    """`a ^ b`."""

    compute = np.bitwise_xor


class Invert(Bitwise):
    """`~x`."""

    compute = np.invert


class LeftShift(Bitwise):
    """`a << b`."""

    compute = np.left_shift
    kinds = "ui"


class RightShift(Bitwise):
    """`a >> b`."""

    compute = np.right_shift
    kinds = "ui"


equal = binary(Equal())
not_equal = binary(NotEqual())
less = binary(Less())
less_equal = binary(LessEqual())
greater = binary(Greater())
greater_equal = binary(GreaterEqual())
isnan = unary(Isnan())
isinf = unary(Isinf())
isfinite = unary(Isfinite())
signbit = unary(Signbit())
logical_and = binary(LogicalAnd())
logical_or = binary(LogicalOr())
logical_xor = binary(LogicalXor())
logical_not = unary(LogicalNot())
bitwise_and = binary(BitwiseAnd())
bitwise_or = binary(BitwiseOr())
bitwise_xor = binary(BitwiseXor())
invert = unary(Invert())
left_shift = binary(LeftShift())
right_shift = binary(RightShift())


@implements(np.isclose)
def isclose(a: Array, b: Array, rtol: Array = 1e-5, atol: Array = 1e-8, equal_nan: bool = False) -> Array:
    """Whether `abs(a - b) <= atol + rtol * abs(b)`. An infinity is close to itself alone."""
    a, b = (detach(widen(x)) for x in promote(_unrounded(a), _unrounded(b), rule=dtypes.inexact))
    within = less_equal(abs(subtract(a, b)), add(atol, multiply(rtol, abs(b))))
    return logical_or(logical_and(within, isfinite(b)), _same(a, b, equal_nan))


def _unrounded(x: Array) -> Array:
    """Integers in float64, since float32 would make neighbours equal."""
    if is_weak(x) and not isinstance(x, int):
        return x
    x = operand(x)
    return cast(x, dtypes.float64) if dtypes.is_integer(x.dtype) else x


def _same(a: Array, b: Array, equal_nan: bool) -> Array:
    return logical_or(equal(a, b), logical_and(isnan(a), isnan(b))) if equal_nan else equal(a, b)


def allclose(a: Array, b: Array, rtol: Array = 1e-5, atol: Array = 1e-8, equal_nan: bool = False) -> Array:
    """Whether `isclose` holds everywhere, as a boolean tensor. `np.allclose` gives a Python bool."""
    return operand(np.all(isclose(a, b, rtol, atol, equal_nan)))


def array_equal(a1: Array, a2: Array, equal_nan: bool = False) -> Array:
    """Whether shapes and elements are equal, as a boolean tensor. `np.array_equal` gives a Python bool."""
    a, b = operand(a1), operand(a2)
    if written(a.shape) == written(b.shape):
        return operand(np.all(_same(a1, a2, equal_nan)))
    agree = [m == n for m, n in zip(a.shape, b.shape)]
    if a.ndim != b.ndim or any(each is False for each in agree):
        return operand(False)
    shared = tuple([slice(least(m, n)) for m, n in zip(a.shape, b.shape)])  # only a run tells if dynamic sizes agree
    return np.all(_same(a[shared], b[shared], equal_nan)) & np.all(operand(agree))


implements(np.allclose)(lambda *args, **options: bool(allclose(*args, **options)))
implements(np.array_equal)(lambda *args, **options: bool(array_equal(*args, **options)))
