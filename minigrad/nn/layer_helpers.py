"""Helpers of the built-in layers: wrapping a function, making parameters, `repr` and `inplace`."""

import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar

from ..core.dtypes import DTypeLike
from ..core.op import Array, Shape
from ..tensors.creation import zeros
from ..tensors.tensor import Tensor
from .init import uniform_
from .module import Module, Parameter


class FunctionLayer(Module):
    """A layer that calls `_function` with the options that it holds as attributes."""

    _function: ClassVar[Callable[..., Tensor]]
    _shown: ClassVar[int | None] = None  # how many of the options `repr` lists

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self._options = tuple(options)
        for name, value in options.items():
            setattr(self, name, value)

    if TYPE_CHECKING:

        def __getattr__(self, option: str) -> Any: ...

    def forward(self, /, *inputs: Any, **named: Any) -> Tensor:
        return type(self)._function(*inputs, **named, **{name: getattr(self, name) for name in self._options})

    def extra_repr(self) -> str:
        shown = [name for name in self._options[: self._shown] if name != "inplace" or getattr(self, name)]
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in shown)


def add_parameters(module: Module, device: str | None, dtype: DTypeLike, **shapes: Shape | None) -> None:
    """Give the module parameters of zeros. One without a shape is `None`, and can become nothing but a parameter."""
    for name, shape in shapes.items():
        module.register_parameter(name, None if shape is None else Parameter(zeros(shape, dtype, device=device)))


def init_uniform(fan_in: int, parameters: Iterable[Parameter | None]) -> None:
    """PyTorch's default initialization: uniform within `1 / sqrt(fan_in)` of zero."""
    bound = 1 / math.sqrt(fan_in) if fan_in else 0.0
    for each in parameters:
        if each is not None:
            uniform_(each, -bound, bound)


def non_defaults(module: Module, **defaults: object) -> list[str]:
    """For `repr`: the settings that differ from their defaults."""
    return [f"{name}={getattr(module, name)}" for name, value in defaults.items() if getattr(module, name) != value]


def maybe_in_place(input: Any, result: Array, inplace: bool) -> Array:
    """`result`; if `inplace`, written to the tensor `input` as `+=` would."""
    if not (inplace and isinstance(input, Tensor)) or result is input:
        return result
    return input._update(_activation, result)


def _activation(input: Tensor, result: Array) -> Array:
    return result
