"""Activations, as functions and as layers. At a kink, the subgradient is PyTorch's."""

from collections.abc import Callable
from typing import Any

from ..core import dtypes
from ..core.dtypes import DTypeLike
from ..core.op import Array
from ..core.sizes import lenient, same_shape
from ..ops.base.axes import along, as_shape, one_axis
from ..ops.base.operands import cast, operand
from ..ops.elementwise import arithmetic, transcendental
from ..ops.elementwise.arithmetic import abs, clip, multiply, sign
from ..ops.elementwise.family import where
from ..ops.elementwise.transcendental import expm1, logaddexp
from ..ops.neural import gelu_silu
from ..ops.neural import softmax as exponential
from ..ops.neural.gelu_silu import SATURATED
from ..ops.neural.normalization import along_channels
from ..ops.neural.row_sums import real_floats
from ..tensors.creation import full
from ..tensors.public import public, public_spelled
from ..tensors.spellings import layer_spelled
from ..tensors.tensor import Tensor
from .init import constant_
from .layer_helpers import FunctionLayer, maybe_in_place
from .module import Module, Parameter

softmax = public_spelled(exponential.softmax)
log_softmax = public_spelled(exponential.log_softmax)


def _in_floats(name: str, input: Any, formula: Callable[[Array], Array], inplace: bool = False) -> Array:
    """`formula` computed in float32 or wider, so that a 16-bit result is rounded once."""
    x = operand(input)
    return maybe_in_place(input, cast(formula(real_floats(name, x)), dtypes.inexact(x.dtype)), inplace)


def _clamped(x: Array, low: float, high: float) -> Array:
    """`clip`, but with gradient 0 at the bounds."""
    return where(x <= low, low, where(x >= high, high, x))


@public
def relu(input: Any, inplace: bool = False) -> Any:
    """`maximum(x, 0)`, with gradient 0 at 0. Wherever `inplace` is set, the tensor `input` takes the result."""
    return maybe_in_place(input, arithmetic.relu(input), inplace)


@public
def sigmoid(input: Any) -> Any:
    """`1 / (1 + exp(-x))`."""
    return transcendental.sigmoid(input)


@public
def tanh(input: Any) -> Any:
    """The hyperbolic tangent."""
    return transcendental.tanh(input)


@public
def hardtanh(input: Any, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Any:
    """`x` limited to the range from `min_val` to `max_val`, with gradient 0 at the bounds."""
    if not min_val <= max_val:
        raise ValueError(f"hardtanh: min_val={min_val} must not be above max_val={max_val}")
    return maybe_in_place(input, _clamped(operand(input), min_val, max_val), inplace)


@public
def relu6(input: Any, inplace: bool = False) -> Any:
    """`x` limited to the range from 0 to 6."""
    return maybe_in_place(input, _clamped(operand(input), 0, 6), inplace)


@public
def hardsigmoid(input: Any, inplace: bool = False) -> Any:
    """`relu6(x + 3) / 6`."""
    return _in_floats("hardsigmoid", input, lambda x: (_clamped(x, -3, 3) + 3) / 6, inplace)


@public
def hardswish(input: Any, inplace: bool = False) -> Any:
    """`x * hardsigmoid(x)`."""
    return _in_floats("hardswish", input, gelu_silu.Hardswish(), inplace)


@public
def leaky_relu(input: Any, negative_slope: float = 0.01, inplace: bool = False) -> Any:
    """`x` above 0, else `negative_slope * x`."""

    def formula(x: Array) -> Array:
        above = cast(x > 0, x.dtype)  # NumPy's `where` would mispredict its branch
        return x * (above + multiply(1 - above, negative_slope))

    is_relu = negative_slope == 0  # for which the formula would make NaN of -inf
    return _in_floats("leaky_relu", input, arithmetic.relu if is_relu else formula, inplace)


@public
def prelu(input: Any, weight: Any) -> Any:
    """`x` above 0, else `weight * x`, with one weight for all or one for each channel (axis 1)."""
    x, weight = operand(input), operand(weight)
    if not any(same_shape(weight.shape, shape) for shape in ((), (1,), x.shape[1:2])):
        raise ValueError(f"prelu: a weight of shape {weight.shape} is neither one number nor fits axis 1 of {x.shape}")
    return where(x > 0, x, multiply(x, weight.reshape(()) if lenient(weight.size == 1) else along_channels(weight, x)))


def _elu(x: Array, alpha: float, width: float = 1) -> Array:
    negative = where(x > 0, 0, x)
    return where(x > 0, x, multiply(expm1(negative if width == 1 else arithmetic.divide(negative, width)), alpha))


@public
def elu(input: Any, alpha: float = 1.0, inplace: bool = False) -> Any:
    """`x` above 0, else `alpha * (exp(x) - 1)`."""
    return _in_floats("elu", input, lambda x: _elu(x, alpha), inplace)


@public
def celu(input: Any, alpha: float = 1.0, inplace: bool = False) -> Any:
    """`x` above 0, else `alpha * (exp(x / alpha) - 1)`."""
    if alpha == 0:
        raise ValueError("celu: alpha cannot be 0")
    return _in_floats("celu", input, lambda x: _elu(x, alpha, alpha), inplace)


@public
def selu(input: Any, inplace: bool = False) -> Any:
    """`1.0507 * elu(x, 1.6733)`, which keeps a mean of 0 and a variance of 1."""
    return _in_floats("selu", input, lambda x: 1.0507009873554805 * _elu(x, 1.6732632423543772), inplace)


@public
def gelu(input: Any, approximate: str = "none") -> Any:
    """`x` times the normal distribution function at `x`, or with `approximate="tanh"` the usual estimate of it."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}")
    op = gelu_silu.Gelu() if approximate == "none" else gelu_silu.GeluTanh()
    return _in_floats("gelu", input, lambda x: op(x)[0])


@public
def silu(input: Any, inplace: bool = False) -> Any:
    """`x * sigmoid(x)`."""
    return _in_floats("silu", input, lambda x: gelu_silu.Silu()(x)[0], inplace)


@public
def mish(input: Any, inplace: bool = False) -> Any:
    """`x * tanh(softplus(x))`."""

    def formula(x: Array) -> Array:
        near = clip(x, -SATURATED, SATURATED)
        return where(x > SATURATED, x, near * transcendental.tanh(logaddexp(near, 0)))

    return _in_floats("mish", input, formula, inplace)


@public
def softplus(input: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    """`log(1 + exp(beta * x)) / beta`; but `x` where `beta * x` is above `threshold`."""
    if beta == 0:
        raise ValueError("softplus: beta cannot be 0")

    def formula(x: Array) -> Array:
        if type(beta) in (int, float) and beta == 1:
            return where(x > threshold, x, logaddexp(x, 0))
        scaled = multiply(x, beta)
        return where(scaled > threshold, x, arithmetic.divide(logaddexp(scaled, 0), beta))

    return _in_floats("softplus", input, formula)


@public
def logsigmoid(input: Any) -> Any:
    """`log(sigmoid(x))`, without overflow."""
    return _in_floats("logsigmoid", input, lambda x: -logaddexp(-x, 0))


@public
def softsign(input: Any) -> Any:
    """`x / (1 + abs(x))`."""

    def formula(x: Array) -> Array:
        size = 1 + abs(x)
        return where(size > 2, sign(x) * (1 - 1 / size), clip(x, -2, 2) / size)  # for large x, its derivative cancels

    return _in_floats("softsign", input, formula)


@public_spelled
def glu(input: Any, axis: int = -1) -> Any:
    """The first half along `axis`, times the sigmoid of the second."""

    def formula(x: Array) -> Array:
        at = one_axis("glu", axis, x.ndim)
        half, odd = divmod(x.shape[at], 2)
        if lenient(odd):
            raise ValueError(f"glu: axis {axis} of shape {x.shape} must have an even size, to be halved")
        return x[along(at, slice(half))] * transcendental.sigmoid(x[along(at, slice(half, None))])

    return _in_floats("glu", input, formula)


class _TakesNothing(FunctionLayer):
    def __init__(self) -> None:
        super().__init__()


class _TakesInplace(FunctionLayer):
    def __init__(self, inplace: bool = False) -> None:
        super().__init__(inplace=inplace)


class _TakesAlpha(FunctionLayer):
    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(alpha=alpha, inplace=inplace)


class _TakesAxis(FunctionLayer):
    @layer_spelled
    def __init__(self, axis: int = -1) -> None:
        super().__init__(axis=axis)


class ReLU(_TakesInplace):
    """`maximum(x, 0)`."""

    def forward(self, input: Any) -> Tensor:  # written out, to spare a small model the overhead
        return relu(input, self.inplace)


class ReLU6(_TakesInplace):
    """`x` limited to the range from 0 to 6."""

    _function = relu6


class Hardsigmoid(_TakesInplace):
    """`relu6(x + 3) / 6`."""

    _function = hardsigmoid


class Hardswish(_TakesInplace):
    """`x * hardsigmoid(x)`."""

    _function = hardswish


class ELU(_TakesAlpha):
    """`x` above 0, else `alpha * (exp(x) - 1)`."""

    _function = elu


class CELU(_TakesAlpha):
    """`x` above 0, else `alpha * (exp(x / alpha) - 1)`."""

    _function = celu


class SELU(_TakesInplace):
    """`1.0507 * elu(x, 1.6733)`."""

    _function = selu


class SiLU(_TakesInplace):
    """`x * sigmoid(x)`."""

    _function = silu


class Mish(_TakesInplace):
    """`x * tanh(softplus(x))`."""

    _function = mish


class Sigmoid(_TakesNothing):
    """`1 / (1 + exp(-x))`."""

    _function = sigmoid


class LogSigmoid(_TakesNothing):
    """`log(sigmoid(x))`."""

    _function = logsigmoid


class Tanh(_TakesNothing):
    """The hyperbolic tangent."""

    _function = tanh


class Softsign(_TakesNothing):
    """`x / (1 + abs(x))`."""

    _function = softsign


class GLU(_TakesAxis):
    """The first half along `axis`, times the sigmoid of the second."""

    _function = glu


class Softmax(_TakesAxis):
    """`exp(x) / sum(exp(x))` along `axis`."""

    _function = softmax


class LogSoftmax(_TakesAxis):
    """The logarithm of the softmax along `axis`."""

    _function = log_softmax


class LeakyReLU(FunctionLayer):
    """`x` above 0, else `negative_slope * x`."""

    _function = leaky_relu

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__(negative_slope=negative_slope, inplace=inplace)


class Hardtanh(FunctionLayer):
    """`x` limited to the range from `min_val` to `max_val`."""

    _function = hardtanh

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        super().__init__(min_val=min_val, max_val=max_val, inplace=inplace)


class GELU(FunctionLayer):
    """`x` times the normal distribution function at `x`, or with `approximate="tanh"` the usual estimate of it."""

    _function = gelu

    def __init__(self, approximate: str = "none") -> None:
        super().__init__(approximate=approximate)


class Softplus(FunctionLayer):
    """`log(1 + exp(beta * x)) / beta`; but `x` where `beta * x` is above `threshold`."""

    _function = softplus

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        super().__init__(beta=beta, threshold=threshold)


class PReLU(Module):
    """`x` above 0, else `weight * x`. There is one learned weight for all, or one for each channel (axis 1)."""

    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, device: str | None = None, dtype: DTypeLike = None
    ) -> None:
        super().__init__()
        self.num_parameters, self.init = num_parameters, init
        self.weight = Parameter(full(as_shape("PReLU", [num_parameters]), float(init), dtype, device=device))

    def reset_parameters(self) -> None:
        """Set the weight to `init`."""
        constant_(self.weight, self.init)

    def forward(self, input: Any) -> Tensor:
        return prelu(input, self.weight)

    def extra_repr(self) -> str:
        return f"num_parameters={self.num_parameters}"
