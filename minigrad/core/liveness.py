"""Which nodes of a graph are needed."""

from collections.abc import Callable

from .graph import Graph, Node, names_in_shapes
from .sizes import Size, names_in


def live_nodes(graph: Graph, must_run: Callable[[Node], bool]) -> list[Node]:
    """The nodes that dead code elimination keeps, found by a backward liveness analysis."""
    values = [*graph.inputs, *[x for node in graph.nodes for x in node.outputs]]
    origins = {name: x for x in reversed(values) if Size in map(type, x.shape) for name in names_in(x.shape)}
    needed, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs) or must_run(node):
            names = [*node.size_names, *names_in_shapes(node.outputs)] if origins else []
            needed.update(node.inputs, [origins[name] for name in names if name in origins])
            kept.append(node)
    return kept[::-1]
