"""Dead code elimination."""

from collections.abc import Callable

from ..core.graph import Graph, Node, as_tuple, names_in_shapes
from ..core.op import Effect
from ..core.sizes import Size, names_in, shape_rule


def eliminate_dead_code(graph: Graph, must_run: Callable[[Node], bool]) -> None:
    """Keep the nodes that `must_run`, and those that lead to one or to an output, if only by their result's size."""
    graph.nodes = live_nodes(graph, must_run)


def live_nodes(graph: Graph, must_run: Callable[[Node], bool]) -> list[Node]:
    """The nodes that dead code elimination keeps, found by a backward liveness analysis."""
    values = [*graph.inputs, *[x for node in graph.nodes for x in node.outputs]]
    origins = {name: x for x in reversed(values) if Size in map(type, x.shape) for name in names_in(x.shape)}
    needed, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs) or must_run(node):
            names = [*node.size_names, *names_in_shapes(node.outputs)] if origins else []
            needed.update(node.inputs, [origins[name] for name in names])
            kept.append(node)
    return kept[::-1]


def is_observable(node: Node) -> bool:
    """Whether a caller could tell that a node ran: by a side effect, an error or a data-dependent size."""
    op, inputs, _ = node
    return op._effect > Effect.NONE or any(None in spec.shape for spec in as_tuple(shape_rule(op.infer)(*inputs)))  # type: ignore[attr-defined]
