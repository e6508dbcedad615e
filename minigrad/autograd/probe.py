"""A second backward pass that runs just ahead of the real one, to find what a gradient of zero would hide."""

import math
from heapq import heappop
from typing import Any

from ..core import dtypes
from ..core.op import Array
from ..core.side_effects import Once
from ..ops.arrays.cumulative import cumsum
from ..ops.base.operands import cast
from ..ops.elementwise.family import where
from .accumulator import Accumulator
from .tape import Backpropagation, Edge, Lift, Node, lifted


class Probe(Backpropagation):
    """A look-ahead backward pass along the `needed` edges, or all. It calls no hooks and frees nothing."""

    def __init__(self, needed: set[Edge | None] | None, lift: Lift | None) -> None:
        super().__init__((), retain=True, lift=lift)
        self._needed, self._starts = needed, 0

    def _start(self, edge: Edge, places: Array, dtype: dtypes.DType) -> None:
        """Seed the elements at `places` with pseudo-random numbers from 1 to 2, which do not cancel."""
        self._starts += 1
        counts = cumsum(cast(places, dtypes.float64)).reshape(places.shape) + self._starts * math.pi
        seed = cast(where(places, counts * counts * math.e % 1 + 1, 0), dtype)
        seed = seed * (0.8 + 0.6j) if dtype.kind == "c" else seed  # it must reach both parts
        self._accumulate(edge, seed, seed)

    def advance(self, last: Node) -> list[Any]:
        """Propagate through node `last`, before the main pass frees it. Returns what arrived at its results."""
        while self._queue and self._queue[0][1].time >= last.time:
            node = heappop(self._queue)[1]
            grads = [each.total() if type(each) is Accumulator else each for each in self._pending.pop(node)]
            if any(parents := self._parents(node)) and not isinstance(node.op, Once):
                self._apply_rule(node, parents, grads.copy())
            if node is last:
                return grads
        return [None] * last.n_results

    def _saved(self, node: Node) -> tuple[list[Array], Any]:
        """The inputs and the result of a node, as its rule gets them."""
        if callable(node.inputs):
            node.inputs()
        return lifted(node, self._lift) if self._lift else (node.inputs, node.out)

    def _parents(self, node: Node) -> list[Edge | None]:
        return [edge if self._needed is None or edge in self._needed else None for edge in node.parents]
