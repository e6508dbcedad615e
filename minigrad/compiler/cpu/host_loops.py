"""Loops and branches with an op that is not native: Python takes the steps, and each step is a program of its own."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...core.graph import Graph, Node
from ...core.interpreter import run
from ...core.op import Array, Primitive, Spec
from ...transforms.control.ops import Control


class _CompiledBody(Primitive, internal=True):
    body: Graph
    program: Any

    def forward(self, *inputs: Array) -> tuple[Array, ...]:
        program, outputs = self.program, [np.empty(y.shape, y.dtype) for y in self.body.outputs]
        arrays = (*program.own_arrays, *[np.asarray(x, order="C") for x in inputs], *outputs)
        ready = program.start(arrays) if program.start else arrays
        has_fault = ready is None or (program.finish and program.finish(ready))
        return tuple(run(self.body, inputs) if has_fault else outputs)

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return tuple([Spec(y.shape, y.dtype) for y in self.body.outputs])


def with_compiled_bodies(node: Node, compile: Callable[[Graph], Any]) -> Node:
    """A node like this one, each of whose bodies is one op that runs the program from `compile`."""

    def compiled(body: Graph) -> Graph:
        graph, op = Graph(body.inputs), _CompiledBody(body, compile(Graph(body.inputs, body.nodes, body.outputs)))
        graph.outputs = list(graph.add(op, body.inputs, op.infer()))
        return graph

    assert isinstance(node.op, Control)
    return node._replace(op=node.op.with_bodies(compiled))
