"""Decomposition and inlining: replacing ops by the simpler ops that they stand for."""

from collections.abc import Callable, Sequence
from typing import Any

from ..core.graph import Graph, Node, Value
from ..core.interpreter import interpret, rewrite
from ..core.op import Fused, Spec
from ..ops.neural.loop import Loop
from ..transforms.control.bodies import Body
from ..transforms.control.ops import Scan
from ..transforms.staging import Staging, stage


def expand(graph: Graph, body_of: Callable[[Node], Graph | None]) -> None:
    """Inline each node for which `body_of` gives a graph, recursively."""

    def expanded(node: Node) -> Sequence[Value] | None:
        body = body_of(node)
        return None if body is None else interpret(body, node.inputs, add, lambda x: graph.constant(x.content))

    def add(node: Node, inputs: list[Value]) -> Sequence[Value]:
        results = expanded(node._replace(inputs=tuple(inputs)))
        return graph.add(node.op, inputs, node.outputs) if results is None else results

    rewrite(graph, expanded)


def decompose(graph: Graph) -> None:
    """Replace each fused op by its decomposition. Loops stay."""
    expand(graph, _decomposition)


def as_scan(op: Loop, inputs: Sequence[Any]) -> Scan:
    """A recurrent layer as a scan with a body of its own. Its results are the last states, and then the layer's."""
    states, sequences, fixed = op.split([Spec(x.shape, x.dtype) for x in inputs])
    body = stage(op.step, [*states, *[Spec(x.shape[1:], x.dtype) for x in sequences], *fixed], Staging(Body())).graph
    body.outputs[:0] = body.outputs[: len(states)]
    return Scan(body, len(states), len(sequences), None, op.reverse)


def _decomposition(node: Node) -> Graph | None:
    op = node.op
    return stage(op.decompose, node.inputs).graph if isinstance(op, Fused) and not isinstance(op, Loop) else None
