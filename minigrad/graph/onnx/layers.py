"""The ops of networks that ONNX has too. Where its op does not fit, a rule gives `None`, and ours is decomposed."""

import math
from collections.abc import Callable
from typing import Any

from ...core.dtypes import float32
from ...core.sizes import most
from ...ops.arrays.window import extended
from .arrays import extreme
from .builder import Wire


def _window(op: Any, x: Wire, size: Any) -> dict[str, Any] | None:
    """The attributes of a window, if all are fixed and ONNX Runtime has a kernel."""
    pads = [pair[side] for side in (0, 1) for pair in op.padding]
    window = {"kernel_shape": size, "strides": op.stride, "dilations": op.dilation, "pads": pads}
    is_fixed = all(type(number) is int and number >= 0 for numbers in window.values() for number in numbers)
    return window if is_fixed and x.dtype == float32 and x.ndim == len(size) + 2 <= 5 else None


def _convolution(op: Any, x: Wire, weight: Wire) -> Wire | None:
    window = _window(op, x, weight.shape[2:])
    return x("Conv", weight, group=op.groups, **window) if window else None


def _transposed_convolution(op: Any, y: Wire, weight: Wire) -> Wire | None:
    if not (window := _window(op, y, weight.shape[2:])):
        return None
    axes = zip(extended(op.spatial, op.padding), y.shape[2:], op.stride, op.unfold(weight.shape[2:]).span)
    extra = [whole - (count - 1) * stride - span for whole, count, stride, span in axes]
    if not all(type(size) is int for size in extra):
        return None
    return y("ConvTranspose", weight, group=op.groups, output_padding=extra, **window)


def _pool_window(op: Any, x: Wire, fill: float) -> tuple[Wire, dict[str, Any] | None]:
    """Padding that ONNX's pools do not take, such as that of `ceil_mode` on a dynamic axis, goes first."""
    if all(type(width) is int and width < size for pair, size in zip(op.padding, op.size) for width in pair):
        return x, _window(op, x, op.size)
    widths = [pair[side] for side in (0, 1) for pair in op.padding]
    padded = x("Pad", widths, fill, list(range(x.ndim - op.rank, x.ndim)))
    return padded, _window(op._with(padding=((0, 0),) * op.rank), x, op.size)


def _max_pool(op: Any, x: Wire) -> Wire | None:
    """ONNX Runtime passes over NaN and `-inf`, so a second pool finds the windows that come to those."""
    x, window = _pool_window(op, x, -math.inf if x.is_float else 0)
    if not window:
        return None
    kinds = x.is_nan().choose(2, (x > -math.inf).cast(float32))("MaxPool", **window)
    return (kinds > 1).choose(math.nan, (kinds < 1).choose(-math.inf, x("MaxPool", **window)))


def _sum_pool(op: Any, x: Wire) -> Wire | None:
    x, window = _pool_window(op, x, 0)
    if not window or max(window.pop("dilations")) > 1:
        return None
    return x("AveragePool", count_include_pad=1, **window) * math.prod(op.size)


def _softmax(op: Any, x: Wire) -> Wire:
    """ONNX gives NaN for a row that has `inf`, or nothing but `-inf`."""
    peak = extreme(x, "ReduceMax", [op.axis])
    kind, otherwise = ("Softmax", peak("Exp")) if op._name == "softmax" else ("LogSoftmax", peak)
    return (peak > -math.inf).choose(x.equals(math.inf).choose(0, x - peak)(kind, axis=op.axis), otherwise)


def _standardize(op: Any, x: Wire) -> Wire | None:
    trailing = x.shape[x.ndim - len(op.axes) :]
    is_fixed = all(type(size) is int and size for size in trailing)
    if not (op.centred and op.averaged and x.dtype == float32 and is_fixed and op.axes[:1] == (x.ndim - len(op.axes),)):
        return None
    return x("LayerNormalization", x.board.full(trailing, 1, x.dtype), axis=op.axes[0], epsilon=float(op.eps))


def _batch_norm(op: Any, x: Wire, mean: Wire, variance: Wire, weight: Wire, bias: Wire) -> Wire | None:
    if x.dtype != float32:  # the type of `epsilon`
        return None
    return x("BatchNormalization", weight, bias, mean, variance, epsilon=float(op.eps))


# For each loop: ONNX's op, and which of our gates come in its order.
_CELLS = {"elman": ("RNN", [0]), "gru": ("GRU", [1, 0, 2]), "lstm": ("LSTM", [0, 3, 1, 2])}


def recurrent(op: Any, x: Wire, input_weight: Wire, input_bias: Wire | None, *operands: Wire) -> list[Wire]:
    """A loop together with the linear map of `x` before it: the states, then the operands that follow the sequence.

    Of an LSTM's `c`, it gives the last step alone.
    """
    (kind, gates), board = _CELLS[op._name], x.board
    states, (weight, *bias) = operands[: op._states], operands[op._states :]
    batch, size = states[0].shape
    may_be_empty = type(batch) is not int or not batch
    firsts = [state.unsqueeze(0) for state in states]
    if may_be_empty:  # on which ONNX Runtime crashes
        x, *firsts = [part("Pad", [0, most(1 - batch, 0)], 0, [1]) for part in (x, *firsts)]

    def in_order(part: Wire | None) -> Wire:
        if part is None:
            return board.full([1, len(gates) * size], 0, x.dtype)
        return part.take([gate * size + row for gate in gates for row in range(size)]).unsqueeze(0)

    options: dict[str, Any] = {"linear_before_reset": 1} if kind == "GRU" else {}
    if kind == "RNN":
        options["activations"] = ["Relu" if op.relu else "Tanh"]
    biases = in_order(input_bias).joined(1, in_order(bias[0] if bias else None))
    inputs = [x, in_order(input_weight), in_order(weight), biases, None, *firsts]
    direction = "reverse" if op.reverse else "forward"
    h, *last = board.add(kind, inputs, [x.dtype] * (1 + op._states), hidden_size=size, direction=direction, **options)
    return [part.slice(1, 0, batch) if may_be_empty else part for part in (h("Squeeze", [1]), *last[1:])]


RULES: dict[str, Callable[..., Any]] = {
    "matmul": lambda op, a, b: a("MatMul", b),
    "affine": lambda op, x, weight, bias: x("Gemm", weight, bias, transB=1) if x.is_float else None,
    "det": lambda op, x: x("Det") if x.dtype == float32 else None,
    "convolution": _convolution,
    "transposed_convolution": _transposed_convolution,
    "max_pool": _max_pool,
    "sum_pool": _sum_pool,
    "softmax": _softmax,
    "log_softmax": _softmax,
    "standardize": _standardize,
    "batch_norm": _batch_norm,
}
