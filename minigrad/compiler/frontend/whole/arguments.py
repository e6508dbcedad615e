"""A jitted function's arguments: their signature, which is the cache key, and their proxies during a trace."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ....autograd.modes import AUTOCAST, RECORDING
from ....core import pytree
from ....core.op import Array
from ....ops.base.broadcasts import keeping_broadcast
from ....ops.base.operands import operand
from ....tensors.tensor import Tensor
from .floats import FloatArgument, concrete
from .guards import PLAIN, same
from .reachability import hooks_of
from .tracer import Tracer


def is_data(leaf: Any) -> bool:
    """Whether this is a numeric NumPy array, which is traced as a tensor."""
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSUMm"


def split(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, list[Any]]:
    """A signature that is equal for calls that may share a trace, and the leaves of the arguments."""
    leaves, structure = pytree.flatten((args, kwargs))
    leaves = [(operand(x) if x.ndim else x[()]) if is_data(x) else x for x in leaves]  # a 0-d array is weak
    return (structure, RECORDING.get(), AUTOCAST.get(), *map(_signature, leaves)), leaves


def _signature(leaf: Any) -> Any:
    if isinstance(leaf, Tensor) or is_data(leaf):
        return isinstance(leaf, Tensor), leaf.shape, leaf.dtype
    if isinstance(leaf, float):
        return float
    return (type(leaf), repr(leaf)) if isinstance(leaf, PLAIN) else id(leaf)


def objects(args: tuple[Any, ...], kwargs: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """By name, the arguments through which the function can reach state."""
    found: dict[str, Any] = {}
    for position, (name, given) in enumerate([*[("", each) for each in args], *kwargs.items()]):
        name = name or (names[position] if position < len(names) else f"argument {position}")
        leaves = pytree.flatten(given)[0]
        for number, leaf in enumerate(leaves):
            path = name if leaf is given else f"{name}[{number}]"
            if isinstance(leaf, Tensor):
                found |= hooks_of(path, leaf)
            elif not is_data(leaf):
                found[path] = leaf
    return found


class Proxies:
    """The arguments for a trace: tensors in place of arrays, and `FloatArgument`s in place of floats."""

    def __init__(self, tracer: Tracer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._tracer = tracer
        self.guarded: set[int] = set()
        self._position = -1
        self._arrays: list[tuple[Array, Tensor, Array]] = []
        self._given = [*args, *kwargs.values()]
        self._passed = [self._substituted(each) for each in self._given]
        self._before = pytree.flatten(self._passed)
        self.args, self.kwargs = self._passed[: len(args)], dict(zip(kwargs, self._passed[len(args) :]))

    def _substituted(self, given: Any) -> Any:
        leaves, structure = pytree.flatten(given)
        new = [self._proxy(leaf) for leaf in leaves]
        return given if all(a is b for a, b in zip(leaves, new)) else pytree.unflatten(structure, new)

    def _proxy(self, leaf: Any) -> Any:
        self._position += 1
        if is_data(leaf) and not leaf.ndim:
            leaf = leaf[()]
        if is_data(leaf):
            tensor = self._tracer.new_input(keeping_broadcast(np.ndarray.copy, operand(leaf)))
            self._tracer.has_array_arguments = True
            self._arrays.append((leaf, tensor, tensor._data))
            return tensor
        if isinstance(leaf, float):
            value = self._tracer.new_input(np.array(leaf))
            return FloatArgument(leaf, value, self.guarded, frozenset([self._position]))
        return leaf

    def check_views(self) -> None:
        """Raise if a write to a view of an array argument was lost; in NumPy it would have reached the array."""
        for _, tensor, _ in self._arrays:
            tensor._read()

    def can_be_withdrawn(self) -> bool:
        """Whether there are proxies, and the function could start again on the real arguments."""
        return any(map(operator.is_not, self._given, self._passed)) and not self._is_rearranged()

    def withdraw(self) -> None:
        self._arrays, self._passed = [], self._given
        self._before = pytree.flatten(self._passed)

    def _is_rearranged(self) -> bool:
        leaves, structure = pytree.flatten(self._passed)
        return structure != self._before[1] or not all(map(same, leaves, self._before[0]))

    def copy_back_mutations(self) -> None:
        """Repeat on the caller's arrays and containers what the function has done to their proxies."""
        for array, tensor, before in self._arrays:
            if tensor._data is not before:
                self._tracer.refuse("it writes into a NumPy array that it was given")
                array[...] = tensor._data
        if self._is_rearranged():
            self._tracer.refuse("it changes a list or dict that it was given")
            for given, passed in zip(self._given, self._passed):
                self._copy_back(given, passed)

    def _copy_back(self, given: Any, passed: Any) -> Any:
        if type(given) is not type(passed) or given is passed or not isinstance(given, list | tuple | dict):
            originals = {id(tensor): array for array, tensor, _ in self._arrays}
            return given if given is passed else pytree.map_leaves(lambda x: originals.get(id(x), concrete(x)), passed)
        if isinstance(given, dict):
            items = {key: self._copy_back(given.get(key), value) for key, value in passed.items()}
            given.clear()
            given.update(items)
            return given
        merged = [self._copy_back(given[at] if at < len(given) else None, value) for at, value in enumerate(passed)]
        if isinstance(given, list):
            given[:] = merged
            return given
        return getattr(type(given), "_make", tuple)(merged)
