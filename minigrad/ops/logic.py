"""Comparisons, logic and bit operations: elementwise ops without a gradient."""

from typing import Any

import numpy as np

from .. import dtypes
from ..dtypes import DType
from ..op import Array
from .elementwise import Discrete, Predicate, binary, unary, where
from .operands import as_type, as_types, is_weak, operand, result_type


class Comparison(Predicate):
    """Compares in a type that holds both sides: `uint8 [200] < 300`, and no integer is rounded to float32."""

    def prepare(self, *values: Any) -> list[Array]:
        operands = [x if is_weak(x) else operand(x) for x in values]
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


class Logical(Predicate):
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


class Bitwise(Discrete):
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
