"""Elementwise arithmetic, and piecewise functions such as `abs`, `maximum`, `relu` and `clip`."""

import math
from typing import Any

import numpy as np

from ...core import dtypes
from ...core.dtypes import DType, real_type
from ...core.op import Array, OnComplex, Operand, Spec
from ..base.numpy_api import implements
from ..base.operands import copy, operand, promote
from ..base.tangents import linear
from .checks import Refuse
from .family import Elementwise, Inexact, binary, drop_unused, unary, where
from .kinks import Kinked


class Add(Elementwise):
    """`a + b`."""

    compute = np.add
    _singular = _reads_inputs = False

    def backward(self, grad: Array, out: None, a: Spec, b: Spec) -> tuple[Any, ...]:
        return grad, grad


class Subtract(Elementwise):
    """`a - b`."""

    compute = np.subtract
    kinds = "uifc"
    _singular = _reads_inputs = False

    def backward(self, grad: Array, out: None, a: Spec, b: Spec) -> tuple[Any, ...]:
        return grad, lambda: -grad


class Negative(Elementwise):
    """`-x`."""

    compute = np.negative
    kinds = "uifc"
    _singular = _reads_inputs = False

    def backward(self, grad: Array, out: None, x: Spec) -> Array:
        return -grad


class Multiply(Elementwise):
    """`a * b`."""

    compute = np.multiply

    def backward(self, grad: Array, out: None, a: Array, b: Array) -> tuple[Any, ...]:
        return lambda: grad * b, lambda: grad * a


class Divide(Inexact):
    """`a / b`; of two integers, in the default float type."""

    compute = np.divide

    def backward(self, grad: Array, out: None, a: Array, b: Array) -> tuple[Any, ...]:
        return lambda: grad / b, lambda: -grad * (a / b / b)


class Numeric(Elementwise, family=True):
    """An elementwise op that promotes booleans to int64."""

    def operand_type(self, common: DType) -> DType:
        return super().operand_type(dtypes.int64 if common == dtypes.bool_ else common)


class FloorDivide(Numeric):
    """`a // b`. The gradient is zero."""

    compute = np.floor_divide
    kinds = "uif"
    _singular = _reads_inputs = False

    def backward(self, grad: Array, out: None, a: Spec, b: Spec) -> tuple[Any, ...]:
        return zero_gradient(grad), zero_gradient(grad)


def zero_gradient(grad: Array) -> Array:
    """The gradient of a step function: zero, which is not the null gradient of an integer."""
    return where(False, grad, 0)


class Remainder(Numeric):
    """`a % b`, with the sign of `b`."""

    compute = np.remainder
    kinds = "uif"

    def backward(self, grad: Array, out: None, a: Array, b: Array) -> tuple[Any, ...]:
        return grad, lambda: -grad * (a // b)


class Square(Numeric):
    """`x * x`."""

    compute = np.square

    def backward(self, grad: Array, out: None, x: Array) -> Array:
        return grad * (x + x)


class Sqrt(Inexact, Kinked):
    """The square root."""

    compute, steep = np.sqrt, True
    _reads_inputs, _reads_output = False, True

    def backward(self, grad: Array, out: Array, x: Spec) -> Array:
        return grad / (out + out)


class Cbrt(Inexact, Kinked):
    """The real cube root, which has the sign of `x`."""

    compute, kinds, steep = np.cbrt, "f", True
    _reads_inputs, _reads_output = False, True

    def backward(self, grad: Array, out: Array, x: Spec) -> Array:
        return grad / (3 * out * out)

    def decompose(self, x: Array) -> Array:
        root = copysign(abs(x) ** (1 / 3), x)
        step = (root - x / (root * root)) / 3  # of Newton's method, since 1 / 3 is rounded
        return where(step == step, root - step, root)  # it is NaN at 0 and at infinity


_refuse_negative = Refuse("power: integers to negative integer powers, such as {}, are not allowed")


class Power(Numeric, Kinked):
    steep = _reads_output = True

    def compute(self, base: Array, exponent: Array) -> Array:
        """A small whole power is a product: NumPy's takes a hundred times as long on a negative base."""
        is_number = base.size > 64 and isinstance(exponent, np.floating) and exponent.dtype.char in "fd"
        if not (is_number and exponent in (3, 4, 5, 6, 7, 8, -2, -3, -4, -5, -6, -7, -8)):
            return np.power(base, exponent)
        result = wide = base if exponent == 3 else base.astype(np.float64, copy=False)  # float32 then rounds once
        for bit in f"{abs(int(exponent)):b}"[1:]:
            result = result * result * wide if bit == "1" else result * result
        return (result if exponent > 0 else 1 / result).astype(base.dtype, copy=False)

    def prepare(self, *values: Any) -> list[Array]:
        base, exponent = super().prepare(*values)
        may_vary = isinstance(exponent, Operand) and exponent.dtype.kind == "i"
        if may_vary:  # `jit` keeps a check even if the result is unused
            _refuse_negative(exponent < 0, exponent)
        return [base, exponent]

    def backward(self, grad: Array, out: Array, base: Array, exponent: Array) -> tuple[Any, ...]:
        # x ** 0 and 0 ** y are flat, though the usual formulas give 0 * inf there.
        def for_base() -> Array:
            is_flat = exponent == 0
            safe = base if is_flat is np.False_ else where(is_flat & (base == 0), 1, base)
            return grad * (exponent * _power(safe, exponent - 1))

        def for_exponent() -> Array:
            return grad * (out * np.log(where(base == 0, 1, base)))

        return for_base, for_exponent

    def kinks(self, out: Array, *inputs: Array) -> Array | None:
        exponent = inputs[1]
        is_root = (exponent > 0) & (exponent < 1)
        return None if is_root is np.False_ else is_root & (out == 0)


_power = binary(Power())


@implements(np.power)
def power(base: Array, exponent: Array, /) -> Array:
    """`base ** exponent`."""
    if type(exponent) in (int, float) and exponent in (2, 0.5):  # as in NumPy, whose root of -inf is NaN
        return (square if exponent == 2 else sqrt)(promote(base, exponent)[0])
    return _power(base, exponent)


class Step(Elementwise, family=True):
    """A piecewise constant op, whose gradient is zero."""

    kinds = "buif"
    _singular = _reads_inputs = False

    def backward(self, grad: Array, out: None, x: Spec) -> Array:
        return zero_gradient(grad)


class Sign(Step):
    """-1, 0 or 1, with a gradient of zero; NaN stays NaN. Of a complex number, `x / abs(x)`, or 0 at 0."""

    compute = np.sign
    kinds = "uifc"
    _reads_inputs = True
    _on_complex = OnComplex.OWN_RULE

    def backward(self, grad: Array, out: None, x: Array) -> Array:
        if x.dtype.kind != "c":
            return zero_gradient(grad)
        unit = sign(x)  # it can only turn
        return drop_unused(grad, 1j * unit * (imag(conj(unit) * grad) / where(x == 0, math.inf, abs(x))))


class Abs(Elementwise, Kinked):
    """The absolute value. Its subgradient at 0 is 0."""

    compute = np.absolute
    _on_complex = OnComplex.OWN_RULE

    def backward(self, grad: Array, out: None, x: Array) -> Array:
        return grad * sign(x)

    def kinks(self, out: None, *inputs: Array) -> Array:
        return inputs[0] == 0

    def infer(self, *inputs: Spec) -> Spec:
        return Spec(inputs[0].shape, real_type(inputs[0].dtype))


class Hypot(Inexact, Kinked):
    """`sqrt(a * a + b * b)` without overflow. Its subgradient at the origin is 0."""

    compute = np.hypot
    kinds = "f"
    _reads_output = True

    def backward(self, grad: Array, out: Array, a: Array, b: Array) -> tuple[Any, ...]:
        length = where(out == 0, math.inf, out)
        return lambda: grad * (a / length), lambda: grad * (b / length)


class Copysign(Inexact, Kinked):
    """The magnitude of `a` with the sign of `b`. The derivative in `b` is 0, and that in `a` is 0 at 0."""

    compute = np.copysign
    kinds = "f"

    def backward(self, grad: Array, out: None, a: Array, b: Array) -> tuple[Any, ...]:
        return lambda: grad * (sign(a) * copysign(1, b)), lambda: zero_gradient(grad)

    def kinks(self, out: None, *inputs: Array) -> Array:
        return inputs[0] == 0


class Nextafter(Inexact):
    """The float next to `a` in the direction of `b`. The derivative in `a` is 1, and that in `b` is 0."""

    compute = np.nextafter
    kinds = "f"
    _singular = _reads_inputs = False

    def backward(self, grad: Array, out: None, a: Spec, b: Spec) -> tuple[Any, ...]:
        return grad, lambda: zero_gradient(grad)


class ComplexPart(Elementwise):
    imaginary: bool
    _singular = _reads_inputs = False
    jvp = linear

    def compute(self, x: Array) -> Array:
        return (x.imag if self.imaginary else x.real).copy()

    def backward(self, grad: Array, out: None, x: Spec) -> Array:
        zero = grad.dtype.type(0)
        return Complex()(zero, grad) if self.imaginary else Complex()(grad, zero)

    def infer(self, *inputs: Spec) -> Spec:
        return Spec(inputs[0].shape, real_type(inputs[0].dtype))


class Complex(Elementwise):
    """The number with these real and imaginary parts. `a + 1j * b` would make NaN of an infinity."""

    _singular = _reads_inputs = False
    _takes = "floats"
    jvp = linear

    def compute(self, a: Array, b: Array) -> Array:
        shape, dtype = self.infer(a, b)
        out = np.empty_like(a if a.ndim >= b.ndim and not isinstance(a, np.generic) else b, dtype, shape=shape)
        out.real[...], out.imag[...] = a, b
        return out

    def backward(self, grad: Array, out: None, a: Spec, b: Spec) -> tuple[Any, ...]:
        return lambda: real(grad), lambda: imag(grad)

    def infer(self, *inputs: Spec) -> Spec:
        return Spec(super().infer(*inputs).shape, dtypes.common(inputs[0].dtype, dtypes.complex64))


class Conjugate(Elementwise):
    compute = np.conjugate
    _singular = _reads_inputs = False

    def backward(self, grad: Array, out: None, x: Spec) -> Array:
        return self(grad)


class Extreme(Elementwise, family=True):
    _singular = False
    _reads_output = True

    def backward(self, grad: Array, out: Array, a: Array, b: Array) -> tuple[Any, ...]:
        a_wins, b_wins = (a == out) | (a != a), (b == out) | (b != b)
        share = where(a_wins & b_wins, grad * 0.5, grad)
        return lambda: where(a_wins, share, 0), lambda: where(b_wins, share, 0)


class Maximum(Extreme):
    """The larger of `a` and `b`; NaN if either is. Ties share the gradient equally."""

    compute = np.maximum


class Minimum(Extreme):
    """The smaller of `a` and `b`; NaN if either is. Ties share the gradient equally."""

    compute = np.minimum


class Relu(Numeric):
    """`maximum(x, 0)`, with a subgradient of 0 at 0."""

    kinds = "uif"
    _singular, _reads_inputs, _reads_output = False, False, True

    def compute(self, x: Array) -> Array:
        return np.maximum(x, x.dtype.type(0))

    def backward(self, grad: Array, out: Array, x: Spec) -> Array:
        return _where_positive(out, grad)


_INTEGERS = {size: np.dtype(f"i{size}") for size in (2, 4, 8)}


class WherePositive(Elementwise):
    """`where(gate > 0, x, 0)` without the branch on each element, which NumPy mispredicts."""

    _singular = False
    _takes = "floats"

    def compute(self, gate: Array, x: Array) -> Array:
        if x.itemsize not in _INTEGERS:
            return np.where(gate > 0, x, 0)
        return (x.view(_INTEGERS[x.itemsize]) * (gate > 0)).view(x.dtype)

    def backward(self, grad: Array, out: None, gate: Array, x: Array) -> tuple[Any, ...]:
        return None, _where_positive(gate, grad)


_where_positive = WherePositive()
add = binary(Add())
subtract = binary(Subtract())
negative = unary(Negative())
multiply = binary(Multiply())
divide = binary(Divide())
floor_divide = binary(FloorDivide())
remainder = binary(Remainder())
square = unary(Square())
sqrt = unary(Sqrt())
cbrt = unary(Cbrt())
sign = unary(Sign())
abs = unary(Abs())
hypot = binary(Hypot())
copysign = binary(Copysign())
nextafter = binary(Nextafter())
maximum = binary(Maximum())
minimum = binary(Minimum())
relu = unary(Relu())


@implements(np.clip)
def clip(x: Array, min: Array = None, max: Array = None, *, a_min: Array = None, a_max: Array = None) -> Array:
    """`x` limited to the range from `min` to `max`; either may be `None`. The subgradient at the bounds is 1."""
    if a_min is not None or a_max is not None:
        if (min is not None and a_min is not None) or (max is not None and a_max is not None):
            raise TypeError("clip: a_min and a_max are other names for min and max; give each bound once")
        min, max = min if a_min is None else a_min, max if a_max is None else a_max
    given, x = x, operand(x)
    if x is not given and dtypes.is_float(x.dtype):  # Python's floats take the precision of the bounds
        x = operand(promote(*[each for each in (given, min, max) if each is not None])[0])
    if dtypes.is_integer(x.dtype):  # a bound beyond the range of the type limits nothing
        min = None if type(min) is int and min < np.iinfo(x.dtype).min else min
        max = None if type(max) is int and max > np.iinfo(x.dtype).max else max
    if min is None and max is None:
        return copy(x)
    if min is not None:
        x = where((x < min) | (min != min), min, x)
    if max is not None:
        x = where((x > max) | (max != max), max, x)
    return x


@implements(np.reciprocal)
def reciprocal(x: Array, /) -> Array:
    """`1 / x`; of integers, in the default float type, where NumPy truncates."""
    return divide(1, operand(x))


@implements(np.positive)
def positive(x: Array, /) -> Array:
    """`+x`, a copy."""
    return copy(x)


@implements(np.real)
def real(x: Array, /) -> Array:
    """The real part."""
    x = operand(x)
    return ComplexPart(False)(x) if x.dtype.kind == "c" else x[...]


@implements(np.imag)
def imag(x: Array, /) -> Array:
    """The imaginary part; zeros for real numbers."""
    x = operand(x)
    return ComplexPart(True)(x) if x.dtype.kind == "c" else where(False, x, False)


@implements(np.conjugate)
def conj(x: Array, /) -> Array:
    """The complex conjugate."""
    x = operand(x)
    return Conjugate()(x) if x.dtype.kind == "c" else copy(x)


def conjugated(x: Array) -> Array:
    """`conj` without a copy of real numbers. A scalar stays one, which can meet an array on any device."""
    if isinstance(x, np.generic):
        return x.conjugate()
    return Conjugate()(x) if x.dtype.kind == "c" else x


@implements(np.nan_to_num)
def nan_to_num(x: Array, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Array:
    """A copy with NaN and the infinities replaced, the latter by default with the extremes of the type.

    What is replaced has a gradient of zero.
    """
    x = operand(x)
    if x.dtype.kind == "c":
        re, im = (nan_to_num(part, nan=nan, posinf=posinf, neginf=neginf) for part in (real(x), imag(x)))
        return Complex()(re, im)
    if not dtypes.is_float(x.dtype):
        return copy(x)
    largest = np.nextafter(x.dtype.type(math.inf), x.dtype.type(0))  # np.finfo does not know bfloat16
    result = where(x != x, nan, x)
    result = where(x == math.inf, largest if posinf is None else posinf, result)
    return where(x == -math.inf, -largest if neginf is None else neginf, result)
