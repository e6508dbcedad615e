"""A jitted call's arguments, as leaves and as a signature."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from itertools import repeat
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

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


def _has_data(record: Any) -> bool:
    """Whether a dataclass is more than settings. Those are quicker to check as an object than to take apart."""
    return not {*map(type, (pytree.fields_of(record) or {}).values())} <= {bool, int, float, str, type(None)}


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    leaves: list[Any]
    structure: pytree.Structure  # `None` if each argument is one leaf, and none goes by keyword
    records: Sequence[Any] = ()  # the dataclasses that were taken apart

    @classmethod
    def of(
        cls,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        is_shallow: bool = False,
        opens: pytree.Opens = pytree.always,
    ) -> "Arguments":
        """Flatten the arguments. If `is_shallow`, a list or a dict among them is a leaf."""
        is_nested = kwargs or any(map(isinstance, args, repeat((tuple, list, dict))))
        if is_shallow or not (
            is_nested or any(pytree.field_names(type(x)) and opens(x) and _has_data(x) for x in args)
        ):
            return cls(args, kwargs, [*args, *kwargs.values()], (dict, tuple(kwargs), ()) if kwargs else None)
        records: dict[int, Any] = {}

        def opens_once(record: Any) -> bool:  # so that one object twice is another structure than two objects
            if id(record) in records or not (opens(record) and pytree.is_bare(record) and pytree.fields_of(record)):
                return False
            records[id(record)] = record
            return True

        try:
            leaves, structure = pytree.flatten((args, kwargs), _Leaves(), opens=opens_once)
        except RecursionError:
            raise TooManyLeaves from None
        return cls(args, kwargs, leaves, structure, list(records.values()))

    def again(self) -> "Arguments":
        """The same arguments, flattened in the same way as they are now."""
        closed = set(map(id, self.leaves))
        return Arguments.of(self.args, self.kwargs, opens=lambda record: id(record) not in closed)

    def with_leaves(self, leaves: list[Any]) -> "Arguments":
        args, kwargs = pytree.unflatten(self.structure, leaves) if self.structure else (tuple(leaves), {})
        given = Arguments(args, kwargs, leaves, self.structure)
        return given._replace(records=given.again().records) if self.records else given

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


class Records:
    """Which dataclasses among the arguments to take apart.

    That lets one whole call serve many, such as batches. But it checks every field, and cannot keep an identity. So one
    that comes back and still finds no whole call, such as a trainer's state, is from then on an object like any other.
    """

    def __init__(self) -> None:
        self._missed, self._kept = WeakValueDictionary[int, Any](), WeakValueDictionary[int, Any]()
        self.are_too_large = False

    def opens(self, record: Any) -> bool:
        return not self.are_too_large and id(record) not in self._kept

    def note_miss(self, records: Sequence[Any]) -> bool:
        """Note that no whole call has served these. Gives whether any is now kept in one piece."""
        returned = {id(each): each for each in records if id(each) in self._missed}
        self._kept.update(returned)
        for each in records:
            with suppress(TypeError):  # with slots, it has no weak reference
                self._missed[id(each)] = each
        return bool(returned)
