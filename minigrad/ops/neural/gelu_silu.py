"""GELU, SiLU and hardswish: activations of the form `x * gate(x)`, where the gate rises from 0 to 1."""

import math
from typing import Any, ClassVar

import numpy as np

from ...core import dtypes
from ...core.op import Array, Fused, Spec
from ..base.batching import Broadcasting
from ..base.broadcasts import LARGE, collapsed, repeats
from ..base.values import is_between
from ..elementwise.arithmetic import Multiply
from ..elementwise.family import Inexact, drop_unused, where
from ..elementwise.special import erfc
from ..elementwise.transcendental import sigmoid
from ..kernels.approximations import polynomial
from ..kernels.summation import memory_order

SATURATED = 1000.0  # beyond this, every gate is exactly 0 or 1, in float64 too
_BLOCK = 1 << 15  # elements at a time


class Gated(Broadcasting, Fused, family=True):
    """`x * gate(x)`; and, for `backward` alone, its derivative. The methods of a subclass see only finite values."""

    gate_and_derivative: ClassVar[Any]  # the gate, and the derivative of `x * gate(x)`
    second_derivative: ClassVar[Any]  # of `x * gate(x)`
    _reads_output = True

    def forward(self, x: Array) -> tuple[Array, Array]:
        if x.size > LARGE and repeats(x):
            out, derivative = self.forward(collapsed(x))
            return np.broadcast_to(out, x.shape), np.broadcast_to(derivative, x.shape)
        if type(x) is not np.ndarray or not x.ndim:
            out, derivative = self.decompose(x.reshape(-1))
            return out.reshape(x.shape), derivative.reshape(x.shape)
        return self._at_once(x) if x.size <= _BLOCK else self._in_blocks(x)

    def _at_once(self, x: Array) -> tuple[Array, Array]:
        if not is_between(-SATURATED, x, SATURATED):  # far cheaper than clipping
            return self.decompose(x)
        gate, derivative = self.gate_and_derivative(x)
        gate *= x
        return gate, derivative

    def _in_blocks(self, x: Array) -> tuple[Array, Array]:
        """Through memory in order, so that the many temporaries stay in the cache, and the results lie as `x` does."""
        order = memory_order(x)
        x, back = x.transpose(order), np.argsort(order)
        flat = x.reshape(-1)
        out, derivative = np.empty_like(flat), np.empty_like(flat)
        for start in range(0, x.size, _BLOCK):
            block = slice(start, start + _BLOCK)
            out[block], derivative[block] = self._at_once(flat[block])
        return out.reshape(x.shape).transpose(back), derivative.reshape(x.shape).transpose(back)

    def decompose(self, x: Array) -> tuple[Array, Array]:
        x = np.maximum(x, -SATURATED)
        gate, derivative = self.gate_and_derivative(np.minimum(x, SATURATED))
        return x * gate, derivative

    def backward(self, grads: tuple[Any, Any], out: tuple[Array, Array], x: Array) -> Array:
        grad, for_derivative = grads
        result = None if grad is None else drop_unused(grad, Multiply()(grad, out[1]))
        if for_derivative is not None:  # only in higher derivatives
            finite = np.clip(x, -SATURATED, SATURATED)
            second = drop_unused(for_derivative, for_derivative * self.second_derivative(finite))
            result = second if result is None else result + second
        return result

    def jvp(self, tangents: tuple[Array], out: tuple[Array, Array], x: Array) -> tuple[Any, ...]:
        return self.backward((*tangents, None), out, x), lambda: self.backward((None, *tangents), out, x)

    def infer(self, x: Spec) -> tuple[Spec, Spec]:
        return Spec(x.shape, x.dtype), Spec(x.shape, x.dtype)


# The normal tail beyond x, over exp(-x * x / 2), in powers from 1 of 3.5 / (3.5 + x): a fit to its absolute error.
_TAIL_FIT = (0.116115606, 0.0899809924, 0.209977519, -0.146455049, 0.326184012, -0.0958031137)
_NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)


class Gelu(Gated):
    def gate_and_derivative(self, x: Array) -> tuple[Array, Array]:
        bell = np.exp(-0.5 * x * x)
        if x.dtype == dtypes.float32:  # one exponential serves both
            near = 3.5 / (3.5 + abs(x))
            tail = polynomial(near, _TAIL_FIT)
            tail *= near
            tail *= bell
            tail -= x > 0
            gate = abs(tail)
        else:
            gate = 0.5 * erfc(x * -math.sqrt(0.5))
        derivative = _NORMAL_PEAK * x
        derivative *= bell
        derivative += gate
        return gate, derivative

    def second_derivative(self, x: Array) -> Array:
        return _NORMAL_PEAK * (2 - x * x) * np.exp(-0.5 * x * x)


class GeluTanh(Gated):
    """GELU's tanh approximation, whose gate is `sigmoid(linear * x + cubic * x ** 3)`."""

    linear: ClassVar[float] = math.sqrt(8 / math.pi)
    cubic: ClassVar[float] = 0.044715 * linear

    def gate_and_derivative(self, x: Array) -> tuple[Array, Array]:
        bend = self.cubic * x * x
        gate = sigmoid(x * (self.linear + bend))
        return gate, gate + gate * (1 - gate) * x * (self.linear + 3 * bend)

    def second_derivative(self, x: Array) -> Array:
        bend = self.cubic * x * x
        gate, rate = sigmoid(x * (self.linear + bend)), self.linear + 3 * bend
        return gate * (1 - gate) * (2 * rate + 6 * bend + (1 - 2 * gate) * x * rate * rate)


class Silu(Gated):
    def gate_and_derivative(self, x: Array) -> tuple[Array, Array]:
        gate = sigmoid(x)
        derivative = 1 - gate
        derivative *= gate
        derivative *= x
        derivative += gate
        return gate, derivative

    def second_derivative(self, x: Array) -> Array:
        gate = sigmoid(x)
        return gate * (1 - gate) * (2 + (1 - 2 * gate) * x)


class Hardswish(Inexact):
    """Not `Gated`, since its derivative is cheaper to compute than to keep.

    Its gate rises evenly from -3 to 3, and at those two points counts as flat.
    """

    kinds, _singular = "f", False

    def compute(self, x: Array) -> Array:
        out = np.clip(x, -3, np.inf)
        gate = np.clip(x, -3, 3)
        gate += 3
        gate /= 6
        out *= gate
        return out

    def decompose(self, x: Array) -> Array:
        near = where(x <= -3, -3, where(x >= 3, 3, x))
        return where(x >= 3, x, near * ((near + 3) / 6))

    def backward(self, grad: Array, out: None, x: Array) -> Array:
        used = where(x <= -3, 0, grad)
        return drop_unused(used, used * where(x >= 3, 1, x * (1 / 3) + 0.5))
