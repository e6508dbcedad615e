"""Layers."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, Self

from .. import random
from ..autograd.tensor import Tensor
from ..devices import check_device
from ..dtypes import DTypeLike
from ..ops.axes import as_integer, as_shape
from . import functional as F
from .module import Module, Parameter


class Linear(Module):
    """`x @ weight.T + bias`. Both start uniform within `1 / sqrt(in_features)` of zero."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: str | None = None, dtype: DTypeLike = None
    ) -> None:
        super().__init__()
        check_device(device)
        self.in_features, self.out_features = as_shape("Linear", (in_features, out_features))
        bound = 1 / math.sqrt(in_features) if in_features else 0.0
        self.weight = Parameter(random.uniform(-bound, bound, (out_features, in_features), dtype=dtype))
        self.bias = Parameter(random.uniform(-bound, bound, out_features, dtype=dtype)) if bias else None

    def forward(self, input: Any) -> Tensor:
        return F.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"


class ReLU(Module):
    """`maximum(x, 0)`. Tensors are values, so `inplace` makes no difference."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()

    def forward(self, input: Any) -> Tensor:
        return F.relu(input)


class Sequential(Module):
    """Modules applied one after another. They are named by position, or by the keys of a single dict."""

    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        super().__init__()
        named = modules[0] if len(modules) == 1 and isinstance(modules[0], Mapping) else dict(enumerate(modules))
        for name, module in named.items():
            self._check_new_name(str(name))
            self._put(str(name), module)

    def _put(self, name: str, module: object) -> None:
        if not isinstance(module, Module):
            raise TypeError(f"Sequential holds modules, not a {type(module).__name__}")
        setattr(self, name, module)

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input

    def append(self, module: Module) -> Self:
        """Add a module at the end."""
        number = len(self)
        while str(number) in self.__dict__:  # a slice keeps the numbers of its source
            number += 1
        self._put(str(number), module)
        return self

    def __iter__(self) -> Iterator[Module]:
        return iter([value for value in self.__dict__.values() if isinstance(value, Module)])

    def __len__(self) -> int:
        return len(self._members(Module))

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Sequential(dict(self._members(Module)[index]))
        return getattr(self, self._name_at(index))

    def __setitem__(self, index: int, module: Module) -> None:
        self._put(self._name_at(index), module)

    def _name_at(self, index: int) -> str:
        members = self._members(Module)
        if not -len(members) <= as_integer("Sequential", "an index", index) < len(members):
            raise IndexError(f"Sequential: index {index} is out of range for {len(members)} module(s)")
        return members[index][0]
