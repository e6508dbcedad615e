"""A jitted call's arguments, as leaves and as a signature."""

from collections.abc import Hashable
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from ...autograd.modes import AUTOCAST, RECORDING
from ...core import pytree
from ...core.dtypes import PYTHON_DEFAULTS
from ...core.op import Symbol
from ...tensors.tensor import Tensor

_MOST_LEAVES = 2048


class TooManyLeaves(Exception):
    """The arguments hold a dataset, say, which a call must not go through."""


class _Leaves(list[Any]):
    def append(self, leaf: Any) -> None:
        if len(self) == _MOST_LEAVES:
            raise TooManyLeaves
        super().append(leaf)


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    leaves: list[Any]
    structure: pytree.Structure  # `None` if each argument is one leaf, and none goes by keyword

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: dict[str, Any], *, is_shallow: bool = False) -> "Arguments":
        """Flatten the arguments. If `is_shallow`, a list or a dict among them is a leaf."""
        if is_shallow or not (kwargs or any(map(isinstance, args, repeat((tuple, list, dict))))):
            return cls(args, kwargs, [*args, *kwargs.values()], (dict, tuple(kwargs), ()) if kwargs else None)
        try:
            return cls(args, kwargs, *pytree.flatten((args, kwargs), _Leaves()))
        except RecursionError:
            raise TooManyLeaves from None

    def with_leaves(self, leaves: list[Any]) -> "Arguments":
        args, kwargs = pytree.unflatten(self.structure, leaves) if self.structure else (tuple(leaves), {})
        return Arguments(args, kwargs, leaves, self.structure)

    def signature(self) -> Hashable | None:
        """The shapes and types of the tensors and arrays, and the modes; `None` if one is symbolic."""
        signature: list[Any] = [RECORDING.get(), AUTOCAST.get(), PYTHON_DEFAULTS[float]]
        for x in self.leaves:
            if isinstance(x, Tensor):
                if isinstance(x := x._data, Symbol):
                    return None
                signature += x.shape, x.dtype
            elif type(x) is np.ndarray and x.dtype.kind not in "OSU":
                signature += x.shape, x.dtype, np.ndarray
        return tuple(signature)

    def size(self) -> int:
        return sum([x.size for x in self.leaves if isinstance(x, Tensor | np.ndarray)])
