"""The loops of recurrent layers, each with further loops for backpropagation through time and for forward mode.

A cell takes `x`, the input's share of its gates, which one product gives for all steps. After its states it hands
out the gates, for `backward` alone; those get gradients of their own only in higher derivatives.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.devices import full_beside
from ...core.op import Array, Spec
from ..arrays.reduce import Sum
from ..arrays.shape import Concatenate
from ..base.operands import or_zeros
from ..base.tangents import times_transposed, total_of
from ..elementwise.arithmetic import Relu
from ..elementwise.family import where
from ..elementwise.transcendental import Sigmoid, Tanh
from ..linalg.product import Matmul, as_rows
from .loop import Loop

# The ops rather than their functions: a step is short, and has no types to promote.
_matmul, _relu, _sigmoid, _tanh = Matmul(), Relu(), Sigmoid(), Tanh()


def _blocks(x: Array, count: int) -> list[Array]:
    size = x.shape[-1] // count
    return [x[..., block * size : (block + 1) * size] for block in range(count)]


def _joined(*blocks: Array) -> Array:
    return Concatenate(blocks[0].ndim - 1)(*blocks)


def _sigmoid_vjp(grad: Array, out: Array) -> Array:
    result = 1 - out
    result *= out
    result *= grad
    return result


def _tanh_vjp(grad: Array, out: Array) -> Array:
    return grad * (1 - out * out)


def _weight_gradient(grad: Array, x: Array) -> Array:
    """The gradient of `weight` in `x @ weight.T`, summed over all time steps."""
    return _matmul(as_rows(grad).T, as_rows(x))


def _sent_back(back: Loop, direct: Array, weight: Array, for_h: Array) -> tuple[Array, Array]:
    """`for_h` plus what a `direct` gradient of each step's `h @ weight.T` gives it; and what that gives `h0`."""
    sent = direct @ weight
    return for_h + back.before(np.zeros_like(sent[0]), sent), back.last(sent)


class Elman(Loop):
    """An Elman RNN: `tanh` or `relu` of `x + h @ weight.T`."""

    relu: bool
    _states, _sequences, _reads_output = 1, 1, True

    def step(self, h: Array, x: Array, weight: Array) -> tuple[Array, ...]:
        total = x + _matmul(h, weight.T)
        return (_relu(total) if self.relu else _tanh(total),)

    def backward(self, grads: tuple[Array], out: tuple[Array], h0: Array, x: Spec, weight: Array) -> tuple[Any, ...]:
        (h,), back = out, ElmanGradient(not self.reverse, self.relu)
        carried, for_x = back(np.zeros_like(h0), grads[0], h, weight)
        return lambda: back.last(carried), for_x, lambda: _weight_gradient(for_x, self.before(h0, h))

    def jvp(self, tangents: Sequence[Array], out: tuple[Array], h0: Array, x: Array, weight: Array) -> Any:
        (along_h0, along_x, along_weight), (h,) = tangents, out
        along_x = or_zeros(total_of(along_x, times_transposed(self.before(h0, h), along_weight)), x)
        # With the weight transposed, the backward loop is the forward one.
        return ElmanGradient(self.reverse, self.relu)(or_zeros(along_h0, h0) @ weight.T, along_x, h, weight.T)[1:]


class ElmanGradient(Loop):
    relu: bool
    _states, _sequences = 1, 2

    def step(self, carried: Array, for_h: Array, h: Array, weight: Array) -> tuple[Array, ...]:
        for_h = for_h + carried
        for_x = where(h <= 0, 0, for_h) if self.relu else _tanh_vjp(for_h, h)
        return _matmul(for_x, weight), for_x


class Gru(Loop):
    """A gated recurrent unit: `r` resets what is recalled from `h`, and `z` keeps `h` rather than take the new `n`."""

    _states, _sequences, _reads_output = 1, 1, True
    _biases = (1,)

    def step(self, h: Array, x: Array, weight: Array, bias: Array) -> tuple[Array, ...]:
        (x_r, x_z, x_n), (h_r, h_z, recalled) = _blocks(x, 3), _blocks(_matmul(h, weight.T) + bias, 3)
        r, z = _sigmoid(x_r + h_r), _sigmoid(x_z + h_z)
        n = _tanh(x_n + r * recalled)
        return n + z * (h - n), r, z, n, recalled

    def backward(self, grads: Any, out: Any, h0: Array, x: Spec, weight: Array, bias: Spec) -> tuple[Any, ...]:
        (h, r, z, n, recalled), back = out, GruGradient(not self.reverse)
        for_h, previous = or_zeros(grads[0], h), self.before(h0, h)
        if is_higher := any(grad is not None for grad in grads[1:]):
            for_r, for_z, for_n, for_recalled = map(or_zeros, grads[1:], out[1:])
            for_n = _tanh_vjp(for_n, n)
            shared = _sigmoid_vjp(for_r + for_n * recalled, r), _sigmoid_vjp(for_z, z)
            direct_x, direct = _joined(*shared, for_n), _joined(*shared, for_recalled + for_n * r)
            for_h, direct_h0 = _sent_back(back, direct, weight, for_h)
        carried, for_x, for_product = back(np.zeros_like(h0), for_h, previous, r, z, n, recalled, weight)
        for_h0 = back.last(carried)
        if is_higher:
            for_h0, for_x, for_product = for_h0 + direct_h0, for_x + direct_x, for_product + direct
        return (
            for_h0,
            for_x,
            lambda: _weight_gradient(for_product, previous),
            lambda: Sum((0,), False)(as_rows(for_product)),
        )

    def jvp(self, tangents: Sequence[Array], out: Any, h0: Array, x: Array, weight: Array, bias: Array) -> Any:
        (along_h0, along_x, along_weight, along_bias), previous = tangents, self.before(h0, out[0])
        direct = total_of(np.zeros_like(x), times_transposed(previous, along_weight), along_bias)
        return GruTangent(self.reverse)(
            or_zeros(along_h0, h0), or_zeros(along_x, x), direct, previous, *out[1:], weight
        )


class GruTangent(Loop):
    """The tangents of the results of `Gru`. `direct` is that of the product at a fixed `h`."""

    _states, _sequences = 1, 7

    def step(self, along_h: Array, along_x: Array, direct: Array, *operands: Array) -> tuple[Array, ...]:
        previous, r, z, n, recalled, weight = operands
        x_r, x_z, x_n = _blocks(along_x, 3)
        h_r, h_z, along_recalled = _blocks(_matmul(along_h, weight.T) + direct, 3)
        along_r, along_z = _sigmoid_vjp(x_r + h_r, r), _sigmoid_vjp(x_z + h_z, z)
        along_n = _tanh_vjp(x_n + along_r * recalled + r * along_recalled, n)
        return along_n + along_z * (previous - n) + z * (along_h - along_n), along_r, along_z, along_n, along_recalled


class GruGradient(Loop):
    _states, _sequences = 1, 6

    def step(self, carried: Array, *operands: Array) -> tuple[Array, ...]:
        for_h, previous, r, z, n, recalled, weight = operands
        for_h = for_h + carried
        for_n = _tanh_vjp(for_h * (1 - z), n)
        shared = _sigmoid_vjp(for_n * recalled, r), _sigmoid_vjp(for_h * (previous - n), z)
        for_product = _joined(*shared, for_n * r)
        return _matmul(for_product, weight) + for_h * z, _joined(*shared, for_n), for_product


class Lstm(Loop):
    """Long short-term memory: the gates `i`, `f` and `o` let `g` into the cell `c`, keep that, and let it out."""

    _states, _sequences, _reads_output = 2, 1, True

    def step(self, h: Array, c: Array, x: Array, weight: Array, projection: Array = None) -> tuple[Array, ...]:
        i, f, g, o = _blocks(x + _matmul(h, weight.T), 4)
        i, f, g, o = _sigmoid(i), _sigmoid(f), _tanh(g), _sigmoid(o)
        c = f * c + i * g
        squashed = _tanh(c)
        h = o * squashed
        return h if projection is None else _matmul(h, projection.T), c, i, f, g, o, squashed

    def forward(self, *inputs: Array) -> tuple[Array, ...]:
        """`step` in place, with fewer and contiguous passes."""
        length, (h, c, x, weight, *projection) = self._length(inputs), inputs
        all_h, all_c, squashed, all_gates = (
            np.empty_like(x, shape=(length, *shape), order="C") for shape in (h.shape, c.shape, c.shape, (4, *c.shape))
        )
        one = full_beside(x, (), 1)
        for time in self._times(length):
            total = h.dot(weight.T)
            total += x[time]
            total = total.reshape(len(c), 4, c.shape[1]).swapaxes(0, 1)
            i, f, o, g = gates = all_gates[time]  # the three sigmoids side by side
            gates[:2], gates[:1:-1], sigmoids = total[:2], total[2:], gates[:3]
            np.exp(np.negative(sigmoids, out=sigmoids), out=sigmoids)
            np.divide(one, np.add(sigmoids, one, out=sigmoids), out=sigmoids)
            c = np.multiply(f, c, out=all_c[time])
            c += i * np.tanh(g, out=g)
            np.tanh(c, out=squashed[time])
            if projection:
                all_h[time] = h = (o * squashed[time]).dot(projection[0].T)
            else:
                h = np.multiply(o, squashed[time], out=all_h[time])
        i, f, o, g = all_gates.swapaxes(0, 1)
        return all_h, all_c, i, f, g, o, squashed

    def backward(self, grads: Any, out: Any, h0: Array, c0: Array, x: Spec, *weights: Array) -> tuple[Any, ...]:
        (h, c, i, f, g, o, squashed), back = out, LstmGradient(not self.reverse)
        for_h, for_c = map(or_zeros, grads[:2], out)
        if is_higher := any(grad is not None for grad in grads[2:]):
            *for_gates, for_squashed = map(or_zeros, grads[2:], out[2:])
            direct = _joined(*_gates_vjp(for_gates, i, f, g, o))
            for_c = for_c + _tanh_vjp(for_squashed, squashed)
            for_h, direct_h0 = _sent_back(back, direct, weights[0], for_h)
        carried_h, carried_c, for_x, *for_projected = back(
            np.zeros_like(h0), np.zeros_like(c0), for_h, for_c, self.before(c0, c), i, f, g, o, squashed, *weights
        )
        for_h0 = back.last(carried_h)
        if is_higher:
            for_h0, for_x = for_h0 + direct_h0, for_x + direct
        return (
            for_h0,
            back.last(carried_c),
            for_x,
            lambda: _weight_gradient(for_x, self.before(h0, h)),
            lambda: _weight_gradient(for_projected[0], o * squashed),
        )

    def jvp(self, tangents: Sequence[Array], out: Any, h0: Array, c0: Array, x: Array, *weights: Array) -> Any:
        (along_h0, along_c0, along_x, along_weight, *along_projection), (h, c, i, f, g, o, squashed) = tangents, out
        direct = times_transposed(o * squashed, *along_projection) if along_projection else None
        along_x = total_of(along_x, times_transposed(self.before(h0, h), along_weight))
        if direct is not None:
            along_x = total_of(along_x, self.before(np.zeros_like(h0), direct) @ weights[0].T)
        slopes = _gates_vjp((g, self.before(c0, c), i, squashed), i, f, g, o)
        given = or_zeros(along_h0, h0), or_zeros(along_c0, c0), or_zeros(along_x, x)
        along_h, along_c, totals = LstmTangent(self.reverse)(*given, *slopes, f, _tanh_vjp(o, squashed), *weights)
        of_gates = [lambda at=at: _gates_vjp(_blocks(totals, 4), i, f, g, o)[at] for at in range(4)]
        return total_of(along_h, direct), along_c, *of_gates, lambda: _tanh_vjp(along_c, squashed)


class LstmTangent(Loop):
    """The tangents of `h`, of `c` and of what goes into the gates, from the slopes of a step in each."""

    _states, _sequences = 2, 7

    def step(self, along_h: Array, along_c: Array, along_x: Array, *operands: Array) -> tuple[Array, ...]:
        d_i, d_f, d_g, d_o, f, d_c, weight, *projection = operands
        total = along_x + _matmul(along_h, weight.T)
        into_i, into_f, into_g, into_o = _blocks(total, 4)
        along_c = f * along_c + d_i * into_i + d_f * into_f + d_g * into_g
        along_h = d_o * into_o + d_c * along_c
        return _matmul(along_h, projection[0].T) if projection else along_h, along_c, total


def _gates_vjp(grads: Sequence[Array], i: Array, f: Array, g: Array, o: Array) -> tuple[Array, ...]:
    for_i, for_f, for_g, for_o = grads
    return _sigmoid_vjp(for_i, i), _sigmoid_vjp(for_f, f), _tanh_vjp(for_g, g), _sigmoid_vjp(for_o, o)


class LstmGradient(Loop):
    """The backward loop of `Lstm`. With a projection, it also returns the whole gradient of each `h`."""

    _states, _sequences = 2, 8

    def step(self, carried_h: Array, carried_c: Array, *operands: Array) -> tuple[Array, ...]:
        for_h, for_c, previous, i, f, g, o, squashed, weight, *projection = operands
        d_i, d_f, d_g, d_o = _gates_vjp((g, previous, i, squashed), i, f, g, o)
        for_h = for_h + carried_h
        for_output = _matmul(for_h, *projection) if projection else for_h
        for_c = for_c + carried_c + for_output * _tanh_vjp(o, squashed)
        for_x = _joined(for_c * d_i, for_c * d_f, for_c * d_g, for_output * d_o)
        entries = _matmul(for_x, weight), for_c * f, for_x
        return (*entries, for_h) if projection else entries

    def forward(self, *inputs: Array) -> tuple[Array, ...]:
        """`step`, bit for bit, with the gate derivatives of all time steps computed at once."""
        carried_h, carried_c, for_h, for_c, previous, i, f, g, o, squashed, weight, *projection = inputs
        if projection:
            return super().forward(*inputs)
        for_x, d_c = _joined(*_gates_vjp((g, previous, i, squashed), i, f, g, o)), _tanh_vjp(o, squashed)
        all_h, all_c = np.empty_like(d_c), np.empty_like(d_c)
        for time in self._times(len(for_x)):
            for_output = for_h[time] + carried_h
            for_cell = for_c[time] + carried_c
            for_cell += for_output * d_c[time]
            for_gates = for_x[time]
            for_gates *= np.concatenate((for_cell, for_cell, for_cell, for_output), 1)
            all_h[time] = carried_h = for_gates.dot(weight)
            carried_c = np.multiply(for_cell, f[time], out=all_c[time])
        return all_h, all_c, for_x
