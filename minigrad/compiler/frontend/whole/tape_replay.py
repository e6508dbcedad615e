"""Giving the results of a compiled call the autograd tape that an eager call would have left."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ....autograd.tape import Edge, Node, ancestors, clock
from ....core.op import Array


class Saved(NamedTuple):
    """A placeholder for an array that a tape node saves: its position among the arrays of the call."""

    slot: int


def _mapped(function: Callable[[Any], Any], saved: Any) -> Any:
    """Map over nested tuples. As a recursive closure, this would be a reference cycle that keeps arrays alive."""
    return tuple([_mapped(function, part) for part in saved]) if type(saved) in (tuple, list) else function(saved)


class TapeTemplate:
    """The part of a trace's tape that is still alive after it, to be copied with each call's arrays."""

    def __init__(
        self, ends: Iterable[Edge], since: int, slot_of: Callable[[Array], int | None], outside: set[Node]
    ) -> None:
        def blank(saved: Any) -> Any:
            slot = slot_of(saved)
            return saved if slot is None else Saved(slot)

        # A node that the trace has freed holds no array and only raises, so every call can share it.
        roots = [node for node, _ in ends if node.inputs is not None]
        live = [node for node in ancestors(roots, since) if node.inputs is not None and node not in outside]
        self.has_hooks = any(node.hooks for node in live)
        self.nodes = [(node, _mapped(blank, node.inputs), _mapped(blank, node.out)) for node in live]

    def edges(self) -> set[Edge]:
        return {(node, position) for node, _, _ in self.nodes for position in range(node.n_results)}

    def replay(self, edges: dict[Any, Any], arrays: Sequence[Array], backward: Any) -> dict[Any, Any]:
        """Copy the nodes for one call, and extend `edges`, which maps the trace's edges to that call's."""

        def fill(blank: Any) -> Any:
            return arrays[blank.slot] if type(blank) is Saved else blank

        compiled = partial(backward, next(clock))
        for node, inputs, out in self.nodes:
            parents = tuple([edges.get(edge, edge) for edge in node.parents])
            copy = Node(node.op, parents, _mapped(fill, inputs), _mapped(fill, out))
            copy.compiled = compiled if node.op else None
            for position in range(node.n_results):
                edges[node, position] = copy, position
        return edges
