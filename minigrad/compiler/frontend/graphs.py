"""`jit` for an `mg.Graph`: compiled segments, with graph breaks at side effects and data-dependent sizes."""

import operator
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...autograd.modes import without_autocast
from ...core import pytree
from ...core.graph import Graph, Node, Value, names_in_shapes
from ...core.interpreter import bound_sizes, interpret, run_node
from ...core.op import Array, Op, Primitive, Spec
from ...core.sizes import Size
from ...core.threads import exclusively
from ...graph import editing
from ...graph.binding import as_inputs, as_results
from ...graph.feeding import Source
from ...graph.inlining import inline, is_compiled, verdict_of
from ...ops.base.call import Call
from ...passes.outlining import outline
from ...passes.specialization import specialized
from ...tensors.tensor import Tensor
from ..cpu.cores import get_num_threads
from ..program import Program, after_fault, build
from .bounded import BoundedProgram, Families

_SIZES = 256  # for which each segment keeps its program
_KILOBYTES = 64_000  # of masks and index tables, at which it forgets those sizes
_EXACT = 3  # the first so many get one of their own


def _names(nodes: Sequence[Node]) -> set[str]:
    return {name for node in nodes for name in node.all_size_names}


class _Segment:
    """A subgraph that is compiled for its first few combinations of dynamic sizes, and then for a bound."""

    def __init__(self, body: Graph) -> None:
        self._names = sorted(_names(body.nodes))
        self._latest: Program | None = None
        # An input for each size tells its number, since the shapes of the others may not.
        tellers = [Value(body, Spec((Size(name, None),), np.dtype(bool))) for name in self._names]
        self._graph = Graph([*tellers, *body.inputs], body.nodes, body.outputs)
        self._compiled, self._kilobytes = lru_cache(_SIZES)(self._compile), 0
        self._families = defaultdict[int, Families](lambda: Families(_EXACT + 1))  # by the number of threads

    def _compile(self, threads: int, *shapes: tuple[int, ...]) -> tuple[Graph, Program]:
        graph = specialized(self._graph, shapes)
        del graph.inputs[: len(self._names)]
        inline(graph)
        bounded = self._names and without_autocast(self._families[threads].program_for)(graph, lambda ops: True)
        if isinstance(bounded, BoundedProgram):
            if self._kilobytes > _KILOBYTES:
                self._compiled.cache_clear()
                self._kilobytes = 0
            self._kilobytes += bounded.kilobytes
        return graph, bounded or without_autocast(build)(graph, {})

    def run(self, inputs: list[Array], sizes: dict[str, int]) -> Sequence[Array]:
        inputs = [np.asarray(x, order="C") for x in inputs]
        shapes = [(sizes[name],) for name in self._names] + [x.shape for x in inputs]
        graph, program = self._compiled(get_num_threads(), *shapes)
        self._latest, outputs = program, [np.empty(x.shape, x.dtype) for x in graph.outputs]
        arrays = (*program.own_arrays, *inputs, *outputs)
        ready = program.start(arrays) if program.start else arrays
        if ready is None or (program.finish and program.finish(ready)):
            return after_fault(graph, len(program.own_arrays), arrays)
        return outputs

    def describe(self) -> list[str]:
        return self._latest.describe() if self._latest else ["  not compiled until it is called"]


def _partitioned(graph: Graph) -> tuple[Graph, dict[Op, _Segment]]:
    """The graph with one `Call` for each run of nodes that is worth compiling, and what compiles each.

    A size that depends on the data may be new on every run, so the ops that have it are not worth it.
    """
    static = set(names_in_shapes(graph.inputs))

    def can_compile(node: Node) -> bool:
        if isinstance(node.op, Source):  # its sizes are as static as an input's
            static.update(_names([node]))
        return (isinstance(node.op, Primitive) or is_compiled(node)) and _names([node]) <= static

    outlined, calls = outline(graph, [(key, list(nodes)) for key, nodes in groupby(graph.nodes, can_compile)])
    return outlined, {call: _Segment(call.graph) for call in calls}


def _state(item: Any) -> list[Any]:
    """What compiled code takes from an inline op's attributes."""
    if isinstance(item, Op):
        return [part for leaf in pytree.flatten(vars(item), opens=pytree.never)[0] for part in _state(leaf)]
    return [item._data if isinstance(item, Tensor) else item]


class JittedGraph:
    """What `jit` makes of a graph: its `run`, in native code. It follows later edits."""

    def __init__(self, graph: editing.Graph) -> None:
        self._graph = graph
        self._made: tuple[list[Any], Any] = [], None  # from which parts, and their partition

    def _current(self) -> tuple[Graph, dict[Op, _Segment]]:
        form, (known, partition) = self._graph._form, self._made
        parts: list[Any] = [*form.inputs, None, *form.nodes, None, *form.outputs]
        parts += [part for node in form.nodes if node.op.inline for part in _state(node.op)]
        parts += [verdict_of(node) for node in form.nodes if node.op._is_custom]
        if len(parts) != len(known) or not all(map(operator.is_, parts, known)):
            self._made = parts, (partition := _partitioned(form))
        return partition  # type: ignore[no-any-return]

    def __call__(self, /, *inputs: Any, **named: Any) -> dict[str, NDArray[Any]]:
        (graph, segments), arrays = self._current(), as_inputs(self._graph._form, inputs, named)
        sizes = bound_sizes(graph, [x.shape for x in arrays])

        def apply(node: Node, operands: list[Array]) -> Sequence[Array]:
            segment = segments.get(node.op) if isinstance(node.op, Call) else None
            return exclusively(segment.run, operands, sizes) if segment else run_node(node, operands, sizes)

        return as_results(self._graph._form.output_names, interpret(graph, arrays, apply))

    def explain(self) -> str:
        """The kernels of the latest call, and any ops that are not native."""
        (graph, segments), lines = self._current(), ["the graph runs as"]
        for op, _, outputs in graph.nodes:
            segment = segments.get(op) if isinstance(op, Call) else None
            lines += segment.describe() if segment else [f"  NumPy {outputs[0].shape}: {op._name}"]
        return "\n".join(lines)
