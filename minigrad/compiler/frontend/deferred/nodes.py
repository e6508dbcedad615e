"""The nodes that a backward pass with `create_graph` adds to the tape. Later calls copy them, and skip its rules."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ....autograd.tape import Edge, Node, ancestors
from ....core.lazy import Lazy
from ....core.op import Array
from .paths import Step


class NewNodes:
    """The history of some `ends` since a time, with numbers in place of nodes and of what they have saved.

    The `older` nodes, which it leads to, have the first numbers. The saved arrays are added to `arrays`.
    """

    def __init__(
        self,
        ends: Sequence[Edge | None],
        since: int,
        older: Sequence[Node],
        steps: Mapping[int, Step],
        arrays: list[Array],
    ) -> None:
        nodes = ancestors([edge[0] for edge in ends if edge], since)
        numbers = {node: number for number, node in enumerate([*older, *nodes])}
        places = {id(x): place for place, x in enumerate(arrays)}
        self._others: list[Any] = []  # what is saved and is no array. Its places count from the end

        def numbered(edges: Sequence[Edge | None]) -> list[Any]:
            return [edge and (numbers[edge[0]], edge[1]) for edge in edges]

        def place_of(x: Any) -> int:
            if not isinstance(x, np.ndarray | Lazy):
                self._others.insert(0, x)
                return -len(self._others)
            if places.setdefault(id(x), len(arrays)) == len(arrays):
                arrays.append(x)
            return places[id(x)]

        self._ends, self._nodes = numbered(ends), list[Any]()
        for node in nodes:
            out = [*map(place_of, node.out)] if type(node.out) is tuple else place_of(node.out)
            inputs = [*map(place_of, node.inputs)]
            self._nodes.append((node.op, numbered(node.parents), inputs, out, steps.get(node.time)))

    def make(self, older: Sequence[Node], steps: dict[int, Step], arrays: Sequence[Array]) -> list[Edge | None]:
        """Add the nodes to the tape, and their steps to `steps`. Gives the ends."""
        nodes, saved = list(older), [*arrays, *self._others].__getitem__
        for op, parents, inputs, out, step in self._nodes:
            edges = [edge and (nodes[edge[0]], edge[1]) for edge in parents]
            node = Node(op, edges, [*map(saved, inputs)], saved(out) if type(out) is int else (*map(saved, out),))
            nodes.append(node)
            if step:
                steps[node.time] = step
        return [edge and (nodes[edge[0]], edge[1]) for edge in self._ends]
