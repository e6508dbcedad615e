"""Tensors in `einops.rearrange` and its relatives, which look for a back end among the subclasses of theirs."""

import sys
from typing import Any

from ..core.sizes import Size
from . import functions
from .tensor import Tensor


class _Backend:
    """What einops needs beyond its defaults, which call NumPy's methods."""

    framework_name = "minigrad"

    def is_appropriate_type(self, tensor: object) -> bool:
        return isinstance(tensor, Tensor)

    def shape(self, x: Tensor) -> Any:
        return list(x.shape) if Size in map(type, x.shape) else x.shape  # a list stays out of its caches

    def add_axes(self, x: Tensor, n_axes: int, pos2len: dict[int, int]) -> Tensor:
        x = functions.expand_dims(x, tuple(pos2len))
        return x.expand([pos2len.get(axis, -1) for axis in range(n_axes)])

    is_float_type, to_numpy = staticmethod(Tensor.is_floating_point), staticmethod(Tensor.numpy)
    stack_on_zeroth_dimension, concat = staticmethod(functions.stack), staticmethod(functions.concatenate)
    einsum = staticmethod(functions.einsum)


class _Registration:
    """A finder that finds nothing, but sees einops being imported. Importing it ourselves would slow every program."""

    backend: type | None = None  # einops refers to it only weakly

    def find_spec(self, name: str, *where: Any) -> None:
        if name.startswith("einops.") and not self.backend:
            self.register()

    def register(self) -> None:
        if base := getattr(sys.modules.get("einops._backends"), "AbstractBackend", None):
            self.backend = type("MinigradBackend", (_Backend, base), {})


def register_with_einops() -> None:
    """Give einops a back end: now, or as soon as it is imported."""
    registration = _Registration()
    sys.meta_path.insert(0, registration)
    registration.register()
