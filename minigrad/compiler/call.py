"""Running a compiled trace in place of the function. This is the path whose microseconds count."""

import weakref
from collections.abc import Callable, Sequence
from sys import getrefcount
from typing import Any

import numpy as np

from .. import tree
from ..autograd.tensor import Tensor, wrap
from ..graph.form import Graph
from ..op import Array
from .effects import Effects
from .guards import Guards, same
from .program import build


class Stale(Exception):
    """The compiled code does not fit this call, for the reason given. Nothing has changed."""


def _never_seen() -> None:
    """Stands in for a dead weak reference."""


class CompiledCall:
    def __init__(
        self,
        graph: Graph,
        effects: Effects,
        guards: Guards,
        sources: Sequence[Callable[[], Array]],
        pinned: dict[int, float],
    ) -> None:
        self._guards, self._sources, self._pinned = guards, sources, pinned
        self._state, self._state_set = effects.state, frozenset(effects.state)
        self._grads_read, self._grads_absent = effects.grads_read, effects.grads_absent
        self._aliases = effects.aliases
        self._distinct = len({held.tensor for held in effects.held}) - len(effects.state)
        self._modes = [(edge := held.edge) and (edge[0].op is not None or held.hooks) for held in effects.held]
        self._inputs = [(value.shape, value.dtype) for value in graph.inputs]
        self._edges, self._old_edges, self._history = effects.edges, effects.old_edges, effects.history
        self._other_grads, self._created = effects.other_grads, effects.created
        self._results, self._structure = effects.results, effects.structure

        written, grads = effects.written, effects.plain_grads
        replaces = dict(enumerate([*[graph.inputs[number] for number in written], *[None] * len(grads)]))
        self.program = build(graph, {} if effects.history.nodes else replaces)  # a tape may keep the old values
        outputs = [(x.shape, x.dtype, number in self.program.in_place) for number, x in enumerate(graph.outputs)]
        self._written = [(number, *output) for number, output in zip(written, outputs)]
        self._grads = [(owner, *output) for owner, output in zip(grads, outputs[len(written) :])]
        self._fresh = [output[:2] for output in outputs[len(replaces) :]]

        # The arrays that have been found fit already, and whether they own their memory.
        self._seen: list[Callable[[], Array]] = [_never_seen] * len(effects.held)
        self._owned = [False] * len(effects.held)
        self._own_grads: list[Callable[[], Array]] = [_never_seen] * len(grads)

    def _tensors(self, arguments: list[Tensor], leaves: Sequence[Any]) -> list[Tensor]:
        """The tensors that the call reads, if all around them is as it was in the trace."""
        if not self._guards.hold():
            raise Stale(f"{next(self._guards.changes()).path} changed")
        for position, value in self._pinned.items():
            if not same(leaves[position], value):
                raise Stale("a float argument that is used as a Python number changed")
        tensors = arguments + self._state
        varying = set(arguments)
        for owner in self._grads_read:
            if (grad := tensors[owner]._grad) is None:
                raise Stale("a .grad that was there is now None")
            tensors.append(grad)
            varying.add(grad)
        for owner in self._grads_absent:
            if tensors[owner]._grad is not None:
                raise Stale("a .grad that was None is now there")
        if len(varying - self._state_set) != self._distinct or (
            self._aliases and any(tensors[a] is not tensors[b] for a, b in self._aliases)
        ):
            raise Stale("other tensors are now the same object")
        if [(edge := t._edge) and (edge[0].op is not None or edge[0].hooks) for t in tensors] != self._modes:
            raise Stale("requires_grad or the hooks of a tensor changed")
        return tensors

    def _checked(self, array: Array, position: int) -> Array:
        if (array.shape, array.dtype) != self._inputs[position]:
            raise Stale("the shape or type of some state changed, or an optimizer's setting to or from zero")
        return array if array.flags.c_contiguous else np.array(array, order="C")

    def __call__(self, arguments: list[Tensor], others: list[Array], leaves: Sequence[Any]) -> Any:
        """Run on the tensor arguments and the arrays of the other variable ones."""
        tensors = self._tensors(arguments, leaves)
        arrays = [tensor._data for tensor in tensors]
        seen, owned = self._seen, self._owned
        for position in range(len(arrays)):
            if seen[position]() is not arrays[position]:
                arrays[position] = self._checked(arrays[position], position)
                seen[position], owned[position] = weakref.ref(arrays[position]), arrays[position].base is None
        for array in others:
            arrays.append(self._checked(array, len(arrays)))
        for source in self._sources:
            arrays.append(self._checked(source(), len(arrays)))

        # An array is overwritten only if its tensor alone refers to it, besides our list and the argument.
        first_output = len(arrays)
        for number, shape, dtype, in_place in self._written:
            alone = in_place and owned[number] and getrefcount(arrays[number]) == 3
            arrays.append(arrays[number] if alone else np.empty(shape, dtype))
        new_grads = []
        for position, (number, shape, dtype, in_place) in enumerate(self._grads):
            owner = tensors[number]
            if (
                in_place
                and getrefcount(owner._grad) == 2
                and owner._grad._data is self._own_grads[position]()  # type: ignore[union-attr]
                and getrefcount(owner._grad._data) == 2  # type: ignore[union-attr]
                and owner._grad._edge is None  # type: ignore[union-attr]
            ):
                arrays.append(owner._grad._data)  # type: ignore[union-attr]
            else:
                arrays.append(np.empty(shape, dtype))
                self._own_grads[position] = weakref.ref(arrays[-1])
                new_grads.append((owner, arrays[-1]))
        first_fresh = len(arrays)
        for shape, dtype in self._fresh:
            arrays.append(np.empty(shape, dtype))

        self.program(arrays)

        for output, written in enumerate(self._written, first_output):
            tensors[written[0]]._data = arrays[output]
        for owner, array in new_grads:
            owner._grad = wrap(array)
        tensors += map(wrap, arrays[first_fresh : first_fresh + self._created])
        for number, grad in self._other_grads:
            tensors[number]._grad = None if grad is None else tensors[grad]
        if self._edges:
            self._give_history(tensors, arrays)
        if self._structure is None and self._results[0][0] is not None:
            return tensors[self._results[0][0]]
        return tree.unflatten(
            self._structure,
            [_copied(constant) if number is None else tensors[number] for number, constant in self._results],
        )

    def _give_history(self, tensors: list[Tensor], arrays: list[Array]) -> None:
        edges = {edge: tensors[number]._edge for number, edge in self._old_edges}
        self._history.replay(edges, arrays)
        for number, edge, keeps_grad in self._edges:
            tensors[number]._edge = edges.get(edge, edge)
            if keeps_grad:
                tensors[number].retain_grad()


def _copied(constant: Any) -> Any:
    return constant.copy() if isinstance(constant, np.ndarray) else constant
