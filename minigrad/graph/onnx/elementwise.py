"""The ONNX forms of elementwise ops."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...core.dtypes import float32, float64, uint64
from ...core.op import Array
from .builder import Wire

# ONNX's op of the same meaning.
_SAME = {"add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "negative": "Neg", "abs": "Abs"}
_SAME |= {"maximum": "Max", "minimum": "Min", "sqrt": "Sqrt", "exp": "Exp", "log": "Log", "sin": "Sin", "cos": "Cos"}
_SAME |= {"tanh": "Tanh", "equal": "Equal", "less": "Less", "less_equal": "LessOrEqual"}
_SAME |= {"greater": "Greater", "greater_equal": "GreaterOrEqual"}
_SAME |= {"logical_and": "And", "logical_or": "Or", "logical_xor": "Xor", "logical_not": "Not"}
_ROUNDINGS = {"floor": "Floor", "ceil": "Ceil", "rint": "Round"}
# ONNX Runtime has these in float32 alone, so they have formulas too.
_IN_FLOAT32 = {"tan": "Tan", "sinh": "Sinh", "cosh": "Cosh", "erf": "Erf", "arcsin": "Asin", "arccos": "Acos"}
_IN_FLOAT32 |= {"arctan": "Atan", "arcsinh": "Asinh", "arccosh": "Acosh", "arctanh": "Atanh"}


def _divided(a: Wire, b: Wire) -> tuple[Wire, Wire]:
    """`a // b` and `a % b`. ONNX rounds toward zero, and leaves integer division by zero and overflow undefined."""
    if a.is_float:
        rest = a("Mod", b, fmod=1)
        over = ~rest.equals(0) & ((rest < 0) ^ (b < 0))
        whole = ((a - rest) / b)("Round") - over.cast(a.dtype)
        return b.equals(0).choose(a / b, whole), over.choose(rest + b, rest)
    special = b.equals(0) if b.dtype == uint64 else b.equals(0) | b.equals(-1)
    divisor = special.choose(1, b)
    whole = a / divisor
    whole = whole - (~(whole * divisor).equals(a) & ((a < 0) ^ (b < 0))).cast(a.dtype)
    return special.choose(a * b, whole), a - whole * divisor


def _power(op: Any, base: Wire, exponent: Wire) -> Wire:
    """Of integers by repeated squaring, since ONNX Runtime would go through floats."""
    if base.is_float:
        return base("Pow", exponent)
    bits = 8 * base.dtype.itemsize if exponent.content is None else int(exponent.content.max(initial=1)).bit_length()
    result = base.board.of(1, base.dtype)
    for _ in range(bits):
        result, base, exponent = (exponent & 1).equals(1).choose(result * base, result), base * base, exponent / 2
    return result


def _shifted(x: Wire, count: Wire, direction: str) -> Wire:
    """ONNX shifts unsigned integers only, and by less than their width."""
    count = count.cast(uint64)
    return (count < 64).choose(x.cast(uint64)("BitShift", count & 63, direction=direction), 0).cast(x.dtype)


def _right_shift(op: Any, x: Wire, count: Wire) -> Wire:
    ones = -(x < 0).cast(x.dtype)
    return _shifted(x ^ ones, count, "RIGHT") ^ ones


def _sign_bit(x: Wire) -> Wire:
    return (x < 0) | (x("Reciprocal") < 0)


def _same(kind: str) -> Callable[..., Wire]:
    return lambda op, x, *others: x(kind, *others)


# By the op's name in graph files: the result, from the op and a `Wire` for each operand.
# Without a rule, or if it gives `None`, the op goes by `FORMULAS`, and failing that by its `decompose`.
RULES: dict[str, Callable[..., Any]] = {
    **{name: _same(kind) for name, kind in _SAME.items()},
    **{name: lambda op, x: x(_ROUNDINGS[op._name]) if x.is_float else x for name in _ROUNDINGS},
    **{name: lambda op, x: x(_IN_FLOAT32[op._name]) if x.dtype == float32 else None for name in _IN_FLOAT32},
    **dict.fromkeys(["cast", "detach", "refuse", "check_labels", "check_range"], lambda op, x, *_: x),
    "check_increasing": lambda op, a, b: a <= b,
    "trunc": lambda op, x: (x < 0).choose(x("Ceil"), x("Floor")) if x.is_float else x,
    "sign": lambda op, x: (
        x.is_nan().choose(x, x("Sign")) if x.is_float else (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)
    ),
    "power": _power,
    "square": lambda op, x: x * x,
    "relu": lambda op, x: x("Relu") if x.is_float else x("Max", 0),
    "floor_divide": lambda op, a, b: _divided(a, b)[0],
    "remainder": lambda op, a, b: _divided(a, b)[1],
    "copysign": lambda op, a, b: a("Abs") * _sign_bit(b).choose(-1, a.board.of(1, a.dtype)),
    "signbit": lambda op, x: _sign_bit(x),
    "not_equal": lambda op, a, b: ~a.equals(b),
    "isnan": lambda op, x: x.is_nan(),
    "isinf": lambda op, x: x("IsInf") if x.is_float else x.is_nan(),
    "isfinite": lambda op, x: (x - x).equals(0),
    "bitwise_and": lambda op, a, b: a & b,
    "bitwise_or": lambda op, a, b: a | b,
    "bitwise_xor": lambda op, a, b: a ^ b,
    "invert": lambda op, x: ~x,
    "left_shift": lambda op, x, count: _shifted(x, count, "LEFT"),
    "right_shift": _right_shift,
    "where": lambda op, condition, a, b: condition.choose(a, b),
    "where_positive": lambda op, gate, x: (gate > 0).choose(x, 0),
    "drop_unused": lambda op, upstream, x: (x.is_nan() & upstream.equals(0)).choose(0, x),
    "past_kinks": lambda op, upstream, x: x,
    "gelu": lambda op, x: None if x.dtype == float64 else _gelu(x("Max", -1000)),
}


def _gelu(x: Wire) -> Wire:
    return x * ((x / math.sqrt(2))("Erf") + 1) * 0.5


def _log1p(x: Array) -> Array:
    """The last factor undoes the rounding of `1 + x`."""
    more = 1 + x
    return np.where((more == 1) | (x == math.inf), x, np.log(more) * (x / (more - 1)))


def _expm1(x: Array) -> Array:
    growth = np.exp(x)
    return np.where(growth == 1, x, np.where(abs(x) < 1, (growth - 1) * (x / np.log(growth)), growth - 1))


def _hypot(a: Array, b: Array) -> Array:
    high, low = np.maximum(abs(a), abs(b)), np.minimum(abs(a), abs(b))
    return np.where(
        np.isinf(a) | np.isinf(b), math.inf, np.where(high == 0, 0, high * np.sqrt(1 + np.square(low / high)))
    )


def _arctan(x: Array) -> Array:
    """A step of Newton's method from the result in float32."""
    x = np.clip(x, -1e30, 1e30)
    guess = np.arctan(x.astype(float32)).astype(x.dtype)
    sin, cos = np.sin(guess), np.cos(guess)
    return guess + (x * cos - sin) / (cos + x * sin)


def _arctan2(a: Array, b: Array) -> Array:
    a_size, b_size = abs(a), abs(b)
    angle = np.arctan(np.where(a_size == b_size, np.sign(a_size), a_size / b_size))
    return np.copysign(np.where(np.signbit(b), math.pi - angle, angle), a)


def _half_exp(x: Array) -> Array:
    root = np.exp(abs(x) / 2)
    return root / 2 * root


def _unless_huge(x: Array, excess: Array) -> Array:
    """`log1p(excess)`, which is `log(2 * x)` long before the square of `x` overflows."""
    return np.where(x > 1e9, np.log(x) + math.log(2), np.log1p(excess))


def _in_float64(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: function(x.astype(float64))


# Ops that ONNX lacks or does badly, in other ops of ours.
FORMULAS: dict[str, Callable[..., Array] | None] = {
    "gammainc_ratio": None,  # its decomposition has an axis of its own, and these are traced on numbers
    "log1p": _in_float64(_log1p),
    "expm1": _in_float64(_expm1),
    "exp2": lambda x: 2**x,
    "log2": _in_float64(lambda x: np.log(x) / math.log(2)),
    "log10": _in_float64(lambda x: np.log(x) / math.log(10)),
    "logaddexp": lambda a, b: np.maximum(a, b) + np.log1p(np.exp(-abs(np.where(a == b, 0, a - b)))),
    "hypot": _hypot,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),  # ONNX Runtime's own has no right digit below 1e-7
    "tanh_slope": lambda x: np.square(1 / np.cosh(x)),
    "tan": lambda x: np.sin(x) / np.cos(x),
    "sinh": lambda x: np.where(abs(x) < 20, (np.expm1(x) - np.expm1(-x)) / 2, np.copysign(_half_exp(x), x)),
    "cosh": lambda x: _half_exp(x) + np.exp(-abs(x)) / 2,
    "arctan": _arctan,
    "arctan2": _arctan2,
    "arcsin": lambda x: np.arctan(x / np.sqrt((1 - x) * (1 + x))),
    "arccos": lambda x: 2 * np.arctan(np.sqrt((1 - x) / (1 + x))),
    "arcsinh": lambda x: np.copysign(_unless_huge(abs(x), abs(x) + x * x / (1 + np.sqrt(1 + x * x))), x),
    "arccosh": lambda x: _unless_huge(x, x - 1 + np.sqrt(x - 1) * np.sqrt(x + 1)),
    "arctanh": lambda x: (np.log1p(x) - np.log1p(-x)) / 2,
}
