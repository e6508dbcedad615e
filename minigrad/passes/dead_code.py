"""Dead code elimination."""

from collections.abc import Callable

from ..core.graph import Graph, Node, as_tuple
from ..core.liveness import live_nodes
from ..core.op import Effect
from ..core.sizes import shape_rule


def eliminate_dead_code(graph: Graph, must_run: Callable[[Node], bool]) -> None:
    """Keep the nodes that `must_run`, and those that lead to one or to an output, if only by their result's size."""
    graph.nodes = live_nodes(graph, must_run)


def is_observable(node: Node) -> bool:
    """Whether a caller could tell that a node ran: by a side effect, an error or a data-dependent size."""
    op, inputs, _ = node
    return op._effect > Effect.NONE or any(None in spec.shape for spec in as_tuple(shape_rule(op.infer)(*inputs)))  # type: ignore[attr-defined]
