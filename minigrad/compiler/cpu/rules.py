"""The native form of each elementwise op, reduction and scan. Any other is decomposed, or runs in NumPy."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...core import cpython
from ...core.dtypes import DType, float64, int64
from ...core.op import Op
from ...ops.arrays import cumulative, index, reduce, sorting
from ...ops.arrays.cumulative import extreme_value
from ...ops.base import operands
from ...ops.elementwise import arithmetic, checks, family, kinks, logic, rounding, special, transcendental, trigonometry
from ...ops.kernels import approximations
from ...ops.neural import softmax
from ..schedule.plan import Offset, ProductSum
from . import transcendental as polynomials
from .ir import Reg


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


def _libm(name: str) -> Callable[..., Reg]:
    return lambda x, *others: x.astype(float64).libm(name, *[other.astype(float64) for other in others])


def _divmod(a: Reg, b: Reg) -> tuple[Any, Any]:
    """Integer quotient and remainder, as in NumPy: toward minus infinity, and zeros for a divisor of zero."""
    top, bottom = _abs(a), (b == 0).select(1, _abs(b))  # unsigned division cannot overflow
    is_negative = (a < 0) ^ (b < 0)
    quotient = is_negative.select(-(top // bottom + (top % bottom != 0).astype(a.dtype)), top // bottom)
    return (b == 0).select(0, quotient), (b == 0).select(0, a - quotient * b)


def _power(base: Reg, exponent: Reg) -> Any:
    """A small whole power is a few products, in float64 so that they round once for float32."""
    count: Any = exponent.number
    if count not in (range(1, 5) if base.dtype == float64 else (*range(-6, 0), *range(1, 7))):
        return base.intrinsic("pow", exponent)
    result = wide = base.astype(float64)
    for bit in f"{abs(int(count)):b}"[1:]:
        result = result * result * wide if bit == "1" else result * result
    return result if count > 0 else 1 / result


def _rounded(name: str) -> Callable[[Reg], Reg]:
    return lambda x: x.intrinsic(name) if _is_float(x) else x


def _log1p(x: Reg) -> Any:
    rounded = 1 + x  # the quotient below makes up for what this loses
    return ((rounded == 1) | (x == math.inf)).select(x, polynomials.log(rounded) * (x / (rounded - 1)))


def _expm1(x: Reg) -> Any:
    half = polynomials.tanh(x * 0.5)
    near_zero = (_abs(x) < 1e-20).select(x, 2 * half / (1 - half))
    return (_abs(x) < 0.7).select(near_zero, polynomials.exp(x) - 1)


def _logaddexp(a: Reg, b: Reg) -> Any:
    return _maximum(a, b) + _log1p(polynomials.exp((a == b).select(0, -_abs(a - b))))


def _tanh_derivative(x: Reg) -> Any:
    growth = polynomials.exp(x)
    secant = 2 / (growth + 1 / growth)
    return secant * secant


def _erf(x: Reg) -> Any:
    if x.dtype == float64:
        return x.libm("erf")
    limit = approximations.ERF_FIT_LIMIT
    x = (x > limit).select(limit, (x < -limit).select(-limit, x))
    return polynomials.tanh(x * polynomials.polynomial(x * x, approximations.ERF_FIT))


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
    arithmetic.Hypot: _libm("hypot"),
    arithmetic.Square: lambda x: x * x,
    arithmetic.Sqrt: _intrinsic("sqrt"),
    arithmetic.Cbrt: _libm("cbrt"),
    arithmetic.Power: _power,
    arithmetic.Sign: lambda x: (x > 0).select(1, (x < 0).select(-1, (x == 0).select(0, x))),
    arithmetic.Abs: _abs,
    arithmetic.Copysign: _intrinsic("copysign"),
    arithmetic.Maximum: _maximum,
    arithmetic.Minimum: _minimum,
    arithmetic.Relu: lambda x: (x < 0).select(0, x),
    arithmetic.WherePositive: lambda gate, x: (gate > 0).select(x, 0),
    transcendental.Exp: polynomials.exp,
    transcendental.Expm1: _expm1,
    transcendental.Exp2: _intrinsic("exp2"),
    transcendental.Log: polynomials.log,
    transcendental.Log1p: _log1p,
    transcendental.Log2: _intrinsic("log2"),
    transcendental.Log10: _intrinsic("log10"),
    transcendental.Logaddexp: _logaddexp,
    transcendental.Tanh: polynomials.tanh,
    transcendental.TanhSlope: _tanh_derivative,
    transcendental.Sigmoid: lambda x: 1 / (1 + polynomials.exp(-x)),
    trigonometry.Sin: polynomials.sin,
    trigonometry.Cos: polynomials.cos,
    trigonometry.Tan: _intrinsic("tan"),
    trigonometry.Arcsin: _intrinsic("asin"),
    trigonometry.Arccos: _intrinsic("acos"),
    trigonometry.Arctan: _intrinsic("atan"),
    trigonometry.Arctan2: _intrinsic("atan2"),
    trigonometry.Sinh: _intrinsic("sinh"),
    trigonometry.Cosh: _intrinsic("cosh"),
    trigonometry.Arcsinh: _libm("asinh"),
    trigonometry.Arccosh: _libm("acosh"),
    trigonometry.Arctanh: _libm("atanh"),
    special.Erf: _erf,
    special.Erfc: _libm("erfc"),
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


def has_rule(op: Op, dtype: DType) -> bool:
    """Whether an elementwise op, a reduction, a scan or a sort has native code for a result of this type."""
    if isinstance(op, sorting.Argsort):
        return bool(cpython.numpy_sort())
    if isinstance(op, arithmetic.Power):
        return dtype.kind == "f"
    if isinstance(op, arithmetic.FloorDivide | arithmetic.Remainder):
        return dtype.kind != "f"
    return any(type(op) in table for table in (ELEMENTWISE, CHECKED, FOLDS))
