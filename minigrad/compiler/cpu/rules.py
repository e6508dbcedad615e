"""The native form of each elementwise op, reduction and scan. Any other is decomposed, or runs in NumPy."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...core import cpython
from ...core.dtypes import DType, int64
from ...core.op import Op
from ...ops.arrays import cumulative, index, reduce, sorting
from ...ops.arrays.cumulative import extreme_value
from ...ops.base import operands
from ...ops.elementwise import arithmetic, checks, family, kinks, logic, rounding, special, transcendental, trigonometry
from ...ops.linalg.decompositions import RefuseAtRepeats
from ...ops.neural import softmax
from ..schedule.plan import Offset, ProductSum
from . import powers
from . import transcendental as exponential
from . import trigonometry as circular
from .ir import Reg
from .polynomials import integers


def _is_float(x: Reg) -> bool:
    return x.dtype.kind == "f"


def _abs(x: Reg) -> Any:
    return x.intrinsic("fabs") if _is_float(x) else (x < 0).select(-x, x)


def _maximum(a: Reg, b: Reg) -> Any:
    larger = (b > a).select(b, a)  # one instruction, which gives `a` if either is NaN
    return (b != b).select(b, larger) if _is_float(a) else larger


def _minimum(a: Reg, b: Reg) -> Any:
    smaller = (b < a).select(b, a)
    return (b != b).select(b, smaller) if _is_float(a) else smaller


def _shifted(shift: Callable[[Reg, Any], Reg], x: Reg, count: Reg) -> Any:
    """As in NumPy, a shift by the width or more moves every bit out. In LLVM it is undefined."""
    width = 8 * x.dtype.itemsize
    return ((count >= 0) & (count < width)).select(shift(x, count & (width - 1)), shift(shift(x, width - 1), 1))


def _intrinsic(name: str) -> Callable[..., Reg]:
    return lambda x, *others: x.intrinsic(name, *others)


def _divmod(a: Reg, b: Reg) -> tuple[Any, Any]:
    """Quotient and remainder, as in NumPy: toward minus infinity, and for integers zeros if the divisor is zero."""
    if _is_float(a):
        return powers.float_divmod(a, b)
    top, bottom = _abs(a), (b == 0).select(1, _abs(b))  # unsigned division cannot overflow
    is_negative = (a < 0) ^ (b < 0)
    quotient = is_negative.select(-(top // bottom + (top % bottom != 0).astype(a.dtype)), top // bottom)
    return (b == 0).select(0, quotient), (b == 0).select(0, a - quotient * b)


def _nextafter(a: Reg, b: Reg) -> Any:
    bits, smallest = a.view(integers(a)), a.code.constant(a.dtype, np.finfo(a.dtype).smallest_subnormal)
    stepped = ((a < b) == (a > 0)).select(bits + 1, bits - 1).view(a.dtype)
    stepped = (a == 0).select(smallest.intrinsic("copysign", b), stepped)
    return ((a < b) | (a > b)).select(stepped, (a == b).select(b, math.nan))


def _rounded(name: str) -> Callable[[Reg], Reg]:
    return lambda x: x.intrinsic(name) if _is_float(x) else x


def _logaddexp(a: Reg, b: Reg) -> Any:
    return _maximum(a, b) + exponential.log1p(exponential.exp((a == b).select(0, -_abs(a - b))))


def _tanh_derivative(x: Reg) -> Any:
    growth = exponential.exp(x)
    secant = 2 / (growth + 1 / growth)
    return secant * secant


# From a `Reg` for each operand, the result. Python's operators on those emit IR; `select` is their `where`.
ELEMENTWISE: dict[type[Op], Callable[..., Any]] = {
    operands.Cast: lambda x: x,  # every result is converted to its type
    family.Where: Reg.select,
    family.DropUnused: lambda upstream, x: ((x != x) & (upstream == 0)).select(0, x),
    kinks.PastKinks: lambda upstream, x: x,
    arithmetic.Add: lambda a, b: a | b if a.dtype.kind == "b" else a + b,
    arithmetic.Subtract: operator.sub,
    arithmetic.Negative: operator.neg,
    arithmetic.Multiply: operator.mul,
    arithmetic.Divide: operator.truediv,
    arithmetic.FloorDivide: lambda a, b: _divmod(a, b)[0],
    arithmetic.Remainder: lambda a, b: _divmod(a, b)[1],
    arithmetic.Hypot: powers.hypot,
    arithmetic.Square: lambda x: x * x,
    arithmetic.Sqrt: _intrinsic("sqrt"),
    arithmetic.Cbrt: powers.cbrt,
    arithmetic.Power: powers.power,
    arithmetic.Sign: lambda x: (x > 0).select(1, (x < 0).select(-1, (x == 0).select(0, x))),
    arithmetic.Abs: _abs,
    arithmetic.Copysign: _intrinsic("copysign"),
    arithmetic.Nextafter: _nextafter,
    arithmetic.Maximum: _maximum,
    arithmetic.Minimum: _minimum,
    arithmetic.Relu: lambda x: (x < 0).select(0, x),
    arithmetic.WherePositive: lambda gate, x: (gate > 0).select(x, 0),
    transcendental.Exp: exponential.exp,
    transcendental.Expm1: exponential.expm1,
    transcendental.Exp2: exponential.exp2,
    transcendental.Log: exponential.log,
    transcendental.Log1p: exponential.log1p,
    transcendental.Log2: exponential.log2,
    transcendental.Log10: exponential.log10,
    transcendental.Logaddexp: _logaddexp,
    transcendental.Tanh: exponential.tanh,
    transcendental.TanhSlope: _tanh_derivative,
    transcendental.Sigmoid: lambda x: 1 / (1 + exponential.exp(-x)),
    trigonometry.Sin: circular.sin,
    trigonometry.Cos: circular.cos,
    trigonometry.Tan: circular.tan,
    trigonometry.Arcsin: circular.arcsin,
    trigonometry.Arccos: circular.arccos,
    trigonometry.Arctan: circular.arctan,
    trigonometry.Arctan2: circular.arctan2,
    trigonometry.Sinh: exponential.sinh,
    trigonometry.Cosh: exponential.cosh,
    trigonometry.Arcsinh: exponential.arcsinh,
    trigonometry.Arccosh: exponential.arccosh,
    trigonometry.Arctanh: exponential.arctanh,
    special.Erf: exponential.erf,
    special.Erfc: exponential.erfc,
    special.Ndtr: exponential.ndtr,
    rounding.Floor: _rounded("floor"),
    rounding.Ceil: _rounded("ceil"),
    rounding.Trunc: _rounded("trunc"),
    rounding.Rint: _rounded("rint"),
    logic.Equal: operator.eq,
    logic.NotEqual: operator.ne,
    logic.Less: operator.lt,
    logic.LessEqual: operator.le,
    logic.Greater: operator.gt,
    logic.GreaterEqual: operator.ge,
    logic.Isnan: lambda x: x != x,
    logic.Isinf: lambda x: _abs(x) == math.inf if _is_float(x) else x != x,
    logic.Isfinite: lambda x: _abs(x) < math.inf if _is_float(x) else x == x,
    logic.Signbit: lambda x: x.view(np.dtype(f"i{x.dtype.itemsize}")) < 0,
    logic.LogicalAnd: operator.and_,
    logic.LogicalOr: operator.or_,
    logic.LogicalXor: operator.xor,
    logic.LogicalNot: operator.invert,
    logic.BitwiseAnd: operator.and_,
    logic.BitwiseOr: operator.or_,
    logic.BitwiseXor: operator.xor,
    logic.Invert: operator.invert,
    logic.LeftShift: lambda x, count: _shifted(operator.lshift, x, count),
    logic.RightShift: lambda x, count: _shifted(operator.rshift, x, count),
}


def _outside(indices: Reg, start: int, stop: int) -> Any:
    wide = indices.astype(int64)  # the largest unsigned ones turn negative
    return (wide < (max(start, 0) if indices.dtype.kind == "u" else start)) | (wide >= stop)


# The ops that can fail: from the op and its operands, the lanes in which it does, and the result.
CHECKED: dict[type[Op], Callable[..., tuple[Any, Any]]] = {
    softmax.CheckLabels: lambda op, x: (_outside(x, 0, op.classes) & (x != op.ignored), x),
    index.CheckRange: lambda op, x: (_outside(x, op.start, op.stop), x),
    checks.Refuse: lambda op, wrong, values: (wrong, wrong),
    RefuseAtRepeats: lambda op, closed, used: (closed & used, closed),
    Offset: lambda op, x: (_outside(x, -op.size, op.size), (x < 0).select(x + op.size, x) * op.stride),
}


class Fold(NamedTuple):
    combine: Callable[[Reg, Reg], Reg]
    identity: Callable[[DType], Any]


FOLDS: dict[type[Op], Fold] = {
    reduce.Sum: Fold(operator.add, lambda dtype: 0),
    ProductSum: Fold(operator.add, lambda dtype: 0),
    reduce.Prod: Fold(operator.mul, lambda dtype: 1),
    reduce.Max: Fold(_maximum, lambda dtype: extreme_value(dtype, highest=False)),
    reduce.Min: Fold(_minimum, lambda dtype: extreme_value(dtype, highest=True)),
    reduce.Any: Fold(operator.or_, lambda dtype: False),
    reduce.All: Fold(operator.and_, lambda dtype: True),
}
FOLDS |= {
    cumulative.Cumsum: FOLDS[reduce.Sum],
    cumulative.Cummax: FOLDS[reduce.Max],
    cumulative.Cummin: FOLDS[reduce.Min],
}


def can_fail(op: Op, dtype: DType) -> bool:
    return type(op) in CHECKED or (isinstance(op, arithmetic.Power) and dtype.kind == "i")


def has_rule(op: Op, dtype: DType) -> bool:
    """Whether an elementwise op, a reduction, a scan or a sort has native code for a result of this type."""
    if isinstance(op, sorting.Argsort):
        return bool(cpython.numpy_sort())
    return any(type(op) in table for table in (ELEMENTWISE, CHECKED, FOLDS))
