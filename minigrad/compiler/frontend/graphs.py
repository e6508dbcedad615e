"""`jit` for an `mg.Graph`: stretches of native code, around what only a run can tell the size or the effect of."""

import operator
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...core import pytree
from ...core.graph import Graph, Node, Value, names_in_shapes
from ...core.interpreter import Arrays, run_node, specialized
from ...core.op import Array, Op, Primitive, Spec
from ...core.sizes import Size
from ...core.threads import exclusively
from ...graph import editing
from ...graph.binding import as_inputs, as_results
from ...graph.feeding import Source
from ...graph.inlining import inline
from ...tensors.autocast import without_autocast
from ...tensors.tensor import Tensor
from ..cpu.cores import get_num_threads
from ..program import Program, build, raise_fault

_SIZES = 32  # for which each stretch stays compiled


def _names(nodes: Sequence[Node]) -> set[str]:
    return {name for node in nodes for name in (*node.size_names, *names_in_shapes(node.inputs + node.outputs))}


class _InNumPy:
    def __init__(self, node: Node) -> None:
        self._node, self.inputs, self.outputs = node, node.inputs, node.outputs

    def run(self, inputs: list[Array], sizes: dict[str, int]) -> Sequence[Array]:
        return run_node(self._node, inputs, sizes)

    def describe(self) -> list[str]:
        return [f"  NumPy {self.outputs[0].shape}: {self._node.op._name}"]


class _Stretch:
    """Nodes that are compiled together, once for each combination of their sizes."""

    def __init__(self, nodes: list[Node], needed: set[Value]) -> None:
        made = dict.fromkeys(x for node in nodes for x in node.outputs)
        self.inputs = list(dict.fromkeys(x for node in nodes for x in node.inputs if not (x.is_constant or x in made)))
        self.outputs = [x for x in made if x in needed]
        self._names = sorted(_names(nodes))
        self._latest: Program | None = None
        self._graph = graph = Graph()
        # An input for each size tells its number, since the shapes of the others may not.
        tellers = [Value(graph, Spec((Size(name, None),), np.dtype(bool))) for name in self._names]
        graph.inputs, graph.nodes, graph.outputs = [*tellers, *self.inputs], nodes, self.outputs
        self._compiled = lru_cache(_SIZES)(self._compile)

    def _compile(self, threads: int, *shapes: tuple[int, ...]) -> tuple[Graph, Program]:
        graph = specialized(self._graph, shapes)
        del graph.inputs[: len(self._names)]
        inline(graph)
        return graph, without_autocast(build)(graph, {})

    def run(self, inputs: list[Array], sizes: dict[str, int]) -> Sequence[Array]:
        return exclusively(self._run, inputs, sizes)

    def _run(self, inputs: list[Array], sizes: dict[str, int]) -> Sequence[Array]:
        inputs = [np.asarray(x, order="C") for x in inputs]
        shapes = [(sizes[name],) for name in self._names] + [x.shape for x in inputs]
        graph, program = self._compiled(get_num_threads(), *shapes)
        self._latest, outputs = program, [np.empty(x.shape, x.dtype) for x in graph.outputs]
        arrays = (*program.own_arrays, *inputs, *outputs)
        ready = program.start(arrays) if program.start else arrays
        if ready is None or (program.finish and program.finish(ready)):
            raise_fault(graph, len(program.own_arrays), arrays)
        return outputs

    def describe(self) -> list[str]:
        return self._latest.describe() if self._latest else ["  not compiled until it is called"]


def _stages(graph: Graph) -> list[_InNumPy | _Stretch]:
    """A size that depends on the data may be new on every run, so the ops that have it are not worth compiling."""
    steady = set(names_in_shapes(graph.inputs))

    def can_compile(node: Node) -> bool:
        if isinstance(node.op, Source):  # its sizes are as steady as an input's
            steady.update(_names([node]))
        return (isinstance(node.op, Primitive) or node.op.inline) and _names([node]) <= steady

    stages: list[_InNumPy | _Stretch] = []
    needed = set(graph.outputs)
    for is_compiled, nodes in reversed([(key, list(nodes)) for key, nodes in groupby(graph.nodes, can_compile)]):
        stages += [_Stretch(nodes, needed)] if is_compiled else map(_InNumPy, reversed(nodes))
        needed.update(x for node in nodes for x in node.inputs)
    return stages[::-1]


def _state(item: Any) -> list[Any]:
    """What compiled code takes from an inline op's attributes."""
    if isinstance(item, Op):
        return [part for leaf in pytree.flatten(vars(item))[0] for part in _state(leaf)]
    return [item._data if isinstance(item, Tensor) else item]


class JittedGraph:
    """What `jit` makes of a graph: its `run`, in native code. It follows later edits."""

    def __init__(self, graph: editing.Graph) -> None:
        self._graph = graph
        self._made: tuple[list[Any], list[_InNumPy | _Stretch]] = [], []  # from which parts, and the stages

    def _current_stages(self) -> list[_InNumPy | _Stretch]:
        form, (known, stages) = self._graph._form, self._made
        parts = [*form.inputs, None, *form.nodes, None, *form.outputs]
        parts += [part for node in form.nodes if node.op.inline for part in _state(node.op)]
        if len(parts) != len(known) or not all(map(operator.is_, parts, known)):
            self._made = parts, (stages := _stages(form))
        return stages

    def __call__(self, /, *inputs: Any, **named: Any) -> dict[str, NDArray[Any]]:
        form = self._graph._form
        arrays = Arrays(form, as_inputs(form, inputs, named))
        for stage in self._current_stages():
            arrays.update(zip(stage.outputs, stage.run([arrays[x] for x in stage.inputs], arrays.sizes)))
        return as_results(form.output_names, [arrays[x] for x in form.outputs])

    def explain(self) -> str:
        """The kernels of the latest call, and any ops that are not native."""
        return "\n".join(
            ["the graph runs as", *[line for stage in self._current_stages() for line in stage.describe()]]
        )
