"""Linear maps, and layers that only rearrange."""

from collections.abc import Sequence
from typing import Any

from ..core.dtypes import DTypeLike
from ..core.op import Array
from ..core.sizes import same_shape
from ..ops.base.axes import as_shape
from ..ops.base.operands import cast, promote, widen
from ..ops.base.precision import low_precision
from ..ops.linalg import product
from ..tensors.creation import asarray
from ..tensors.public import public
from ..tensors.spellings import layer_spelled
from ..tensors.tensor import Tensor
from .layer_helpers import add_parameters, init_uniform
from .module import Module, Parameter

linear = public(product.linear)


@public
@low_precision
def bilinear(input1: Any, input2: Any, weight: Any, bias: Any = None) -> Array:
    """`input1 @ weight[k] @ input2 + bias[k]` for each output `k`, over the last axes of the inputs."""
    x, y, weight, *biases = promote(input1, input2, weight, *([] if bias is None else [bias]))
    if (
        not same_shape(x.shape[:-1], y.shape[:-1])
        or weight.ndim != 3
        or not same_shape(weight.shape[1:], (*x.shape[-1:], *y.shape[-1:]))
    ):
        raise ValueError(f"bilinear: inputs of shapes {x.shape} and {y.shape} do not fit a weight of {weight.shape}")
    width = x.shape[-1] * y.shape[-1]
    pairs = (widen(x)[..., None] * widen(y)[..., None, :]).reshape((*x.shape[:-1], width))
    return cast(product.linear(pairs, weight.reshape((len(weight), width)), *biases), x.dtype)


class Linear(Module):
    """`x @ weight.T + bias`. Both start uniform within `1 / sqrt(in_features)` of zero."""

    weight: Parameter
    bias: Parameter | None

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: str | None = None, dtype: DTypeLike = None
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = as_shape("Linear", (in_features, out_features))
        add_parameters(self, device, dtype, weight=(out_features, in_features), bias=(out_features,) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Reinitialize the parameters."""
        init_uniform(self.in_features, [self.weight, self.bias])

    def forward(self, input: Any) -> Tensor:
        return linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"


class Bilinear(Module):
    """`F.bilinear` of two inputs. The parameters start uniform within `1 / sqrt(in1_features)` of zero."""

    weight: Parameter
    bias: Parameter | None

    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        bias: bool = True,
        device: str | None = None,
        dtype: DTypeLike = None,
    ) -> None:
        super().__init__()
        shape = as_shape("Bilinear", (out_features, in1_features, in2_features))
        self.out_features, self.in1_features, self.in2_features = shape
        add_parameters(self, device, dtype, weight=shape, bias=(out_features,) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Reinitialize the parameters."""
        init_uniform(self.in1_features, [self.weight, self.bias])

    def forward(self, input1: Any, input2: Any) -> Tensor:
        return bilinear(input1, input2, self.weight, self.bias)

    def extra_repr(self) -> str:
        return (
            f"in1_features={self.in1_features}, in2_features={self.in2_features}, "
            f"out_features={self.out_features}, bias={self.bias is not None}"
        )


class Identity(Module):
    """A layer that returns its input. The constructor ignores its arguments, so it can replace any layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Any) -> Any:
        return input


class Flatten(Module):
    """A layer that merges the axes from `start_axis` to `end_axis`, inclusive; by default all but the batch axis."""

    @layer_spelled
    def __init__(self, start_axis: int = 1, end_axis: int = -1) -> None:
        super().__init__()
        self.start_axis, self.end_axis = start_axis, end_axis

    def forward(self, input: Any) -> Tensor:
        return asarray(input).flatten(self.start_axis, self.end_axis)

    def extra_repr(self) -> str:
        return f"start_axis={self.start_axis}, end_axis={self.end_axis}"


class Unflatten(Module):
    """A layer that splits `axis` into several, with the sizes `unflattened_size`. One of them may be -1."""

    @layer_spelled
    def __init__(self, axis: int, unflattened_size: Sequence[int]) -> None:
        super().__init__()
        self.axis, self.unflattened_size = axis, tuple(unflattened_size)

    def forward(self, input: Any) -> Tensor:
        return asarray(input).unflatten(self.axis, self.unflattened_size)

    def extra_repr(self) -> str:
        return f"axis={self.axis}, unflattened_size={self.unflattened_size}"
