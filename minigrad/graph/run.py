"""Running a graph in NumPy."""

from collections.abc import Sequence

from ..op import Array
from .form import Graph, Node, Value, as_tuple


class SizeChanged(Exception):
    """A result whose size depends on the data has another size than the graph was made for."""


def run_node(node: Node, inputs: Sequence[Array]) -> tuple[Array, ...]:
    """The node's results, which have just the shapes and types that the graph says."""
    results = as_tuple(node.op(*inputs))
    if [(x.shape, x.dtype) for x in results] != [(x.shape, x.dtype) for x in node.outputs]:
        raise SizeChanged(f"the size of the result of {node.op._name} depends on the data")
    return results


def run(graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    """The graph's outputs, for arrays in the order of its inputs."""
    arrays = dict(zip(graph.inputs, inputs))
    last_use = {x: node for node in graph.nodes for x in node.inputs}
    outputs = set(graph.outputs)

    def array_of(value: Value) -> Array:
        return value.content if value.is_constant else arrays[value]

    for node in graph.nodes:
        arrays.update(zip(node.outputs, run_node(node, [array_of(x) for x in node.inputs])))
        for x in node.inputs:
            if last_use[x] is node and x not in outputs:
                arrays.pop(x, None)
    return [array_of(x) for x in graph.outputs]
