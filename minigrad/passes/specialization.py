"""Specializing a graph with dynamic sizes to the shapes of one call."""

from collections.abc import Sequence

from ..core.graph import Graph, Node, Value, as_tuple, names_in_shapes
from ..core.interpreter import SizeChanged, bound_sizes, interpret
from ..core.op import Primitive, Shape, Spec
from ..core.sizes import resolved
from .verifier import check_node


def specialized(graph: Graph, shapes: Sequence[Shape]) -> Graph:
    """A copy for inputs of these shapes, with numbers for all sizes; `SizeChanged` if one depends on the data."""
    plain, sizes = Graph(), bound_sizes(graph, shapes)

    def add(node: Node, inputs: list[Value]) -> Sequence[Value]:
        if not sizes.keys() >= set(names_in_shapes(node.outputs)):
            raise SizeChanged(f"the size of the result of {node.op._name} depends on the data")
        op = node.op_at(sizes)
        if node.size_names and not inputs:
            return [plain.constant(op())]
        specs = tuple([Spec(resolved(x.shape, sizes), x.dtype) for x in node.outputs])
        if sizes and isinstance(op, Primitive):  # its checks, since native code has none
            inferred = [x.shape for x in as_tuple(op.infer(*inputs))]
            if inferred != [x.shape for x in specs]:
                raise SizeChanged(f"{op._name} gives shapes {inferred}, which the graph was not made for")
            check_node(op, inputs, specs)
        return as_tuple(plain.add(op, inputs, specs))

    plain.inputs = [Value(plain, Spec(shape, x.dtype)) for x, shape in zip(graph.inputs, shapes)]
    plain.outputs = interpret(graph, plain.inputs, add, lambda x: plain.constant(x.content))
    plain.output_names = graph.output_names.copy()
    return plain
