"""The native form of each elementwise op and reduction. An op that is in neither table runs in NumPy."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ... import dtypes
from ...dtypes import DType
from ...graph.form import Node
from ...op import Op
from ...ops import arithmetic, elementwise, logic, operands, product, reduce, softmax, transcendental
from . import transcendental as polynomials
from .ir import Reg


def _is_float(x: Reg) -> bool:
    return x.dtype.kind == "f"


def _magnitude(x: Reg) -> Any:
    return x.intrinsic("fabs") if _is_float(x) else (x < 0).select(-x, x)


def _maximum(a: Reg, b: Reg) -> Any:
    larger = (a > b).select(a, b)  # one instruction, which gives `b` if either is NaN
    return (a != a).select(a, larger) if _is_float(a) else larger


def _minimum(a: Reg, b: Reg) -> Any:
    smaller = (a < b).select(a, b)
    return (a != a).select(a, smaller) if _is_float(a) else smaller


def _shifted(shift: Callable[[Reg, Any], Reg], x: Reg, count: Reg) -> Any:
    """As in NumPy, a shift by the width or more moves every bit out. In LLVM it is undefined."""
    width = 8 * x.dtype.itemsize
    return ((count >= 0) & (count < width)).select(shift(x, count & (width - 1)), shift(shift(x, width - 1), 1))


def _intrinsic(name: str) -> Callable[..., Reg]:
    return lambda x, *others: x.intrinsic(name, *others)


ELEMENTWISE: dict[type[Op], Callable[..., Any]] = {
    operands.Cast: lambda x: x,  # every result is converted to its type
    elementwise.Where: Reg.select,
    elementwise.DropUnused: lambda upstream, x: ((x != x) & (upstream == 0)).select(0, x),
    arithmetic.Add: lambda a, b: a | b if a.dtype.kind == "b" else a + b,
    arithmetic.Subtract: operator.sub,
    arithmetic.Negative: operator.neg,
    arithmetic.Multiply: operator.mul,
    arithmetic.Divide: operator.truediv,
    arithmetic.Square: lambda x: x * x,
    arithmetic.Sqrt: _intrinsic("sqrt"),
    arithmetic.Power: _intrinsic("pow"),
    arithmetic.Sign: lambda x: (x > 0).select(1, (x < 0).select(-1, (x == 0).select(0, x))),
    arithmetic.Abs: _magnitude,
    arithmetic.Maximum: _maximum,
    arithmetic.Minimum: _minimum,
    arithmetic.Relu: lambda x: (x < 0).select(0, x),
    arithmetic.WherePositive: lambda gate, x: (gate > 0).select(x, 0),
    transcendental.Exp: polynomials.exp,
    transcendental.Log: polynomials.log,
    transcendental.Tanh: polynomials.tanh,
    transcendental.Sigmoid: lambda x: 1 / (1 + polynomials.exp(-x)),
    transcendental.Sin: _intrinsic("sin"),
    transcendental.Cos: _intrinsic("cos"),
    logic.Equal: operator.eq,
    logic.NotEqual: operator.ne,
    logic.Less: operator.lt,
    logic.LessEqual: operator.le,
    logic.Greater: operator.gt,
    logic.GreaterEqual: operator.ge,
    logic.Isnan: lambda x: x != x,
    logic.Isinf: lambda x: _magnitude(x) == math.inf if _is_float(x) else x != x,
    logic.Isfinite: lambda x: _magnitude(x) < math.inf if _is_float(x) else x == x,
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
    softmax.CheckLabels: lambda labels: labels,
}

# For the ops that can fail: from the op and its operands, the lanes in which it does.
FAULTS: dict[type[Op], Callable[..., Any]] = {
    softmax.CheckLabels: lambda op, labels: ((labels < 0) | (labels >= op.classes)) & (labels != op.ignored)
}


class Fold(NamedTuple):
    combine: Callable[[Reg, Reg], Reg]
    identity: Callable[[DType], Any]


def _extreme(dtype: DType, *, highest: bool) -> Any:
    if dtypes.is_integer(dtype):
        return np.iinfo(dtype).max if highest else np.iinfo(dtype).min
    return highest if dtype.kind == "b" else math.inf if highest else -math.inf


REDUCTIONS: dict[type[Op], Fold] = {
    reduce.Sum: Fold(operator.add, lambda dtype: 0),
    reduce.Prod: Fold(operator.mul, lambda dtype: 1),
    reduce.Max: Fold(_maximum, lambda dtype: _extreme(dtype, highest=False)),
    reduce.Min: Fold(_minimum, lambda dtype: _extreme(dtype, highest=True)),
    reduce.Any: Fold(operator.or_, lambda dtype: False),
    reduce.All: Fold(operator.and_, lambda dtype: True),
}


def has_native_form(node: Node) -> bool:
    kind, values = type(node.op), (*node.inputs, *node.outputs)
    if not all(x.size and (x.dtype.kind in "biu" or x.dtype in (np.float32, np.float64)) for x in values):
        return False
    if kind in (product.Matmul, arithmetic.Power):
        return node.outputs[0].dtype.kind == "f"
    return kind in ELEMENTWISE or kind in REDUCTIONS
