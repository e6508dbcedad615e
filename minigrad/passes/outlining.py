"""Outlining: making runs of nodes into calls of graphs of their own, which a back end can compile one by one."""

from collections.abc import Sequence

from ..core.graph import Graph, Node
from ..ops.base.call import Call


def outline(graph: Graph, runs: Sequence[tuple[bool, list[Node]]]) -> tuple[Graph, set[Call]]:
    """A copy of the graph, and its new calls. `runs` partitions the nodes, and says of each run whether to outline."""
    kept, calls, needed = list[Node](), set[Call](), set(graph.outputs)
    for is_outlined, nodes in reversed(runs):
        if is_outlined:
            made = dict.fromkeys(x for node in nodes for x in node.outputs)
            inputs = dict.fromkeys(x for node in nodes for x in node.inputs if not (x.is_constant or x in made))
            calls.add(call := Call(body := Graph(inputs, nodes, [x for x in made if x in needed])))
            nodes = [Node(call, tuple(body.inputs), tuple(body.outputs))]
        kept += reversed(nodes)
        needed.update(x for node in nodes for x in node.inputs)
    return Graph(graph.inputs, reversed(kept), graph.outputs), calls
