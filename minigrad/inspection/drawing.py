"""`to_dot`: a graph, or the tape behind a tensor, as boxes and arrows."""

from collections.abc import Iterable, Mapping, Sequence

from ..autograd.tape import Node, ancestors
from ..core import graph as form
from ..core.op import Op
from ..graph.editing import Graph
from ..tensors.tensor import Tensor
from . import dot
from .dot import Arrow, Box


def to_dot(subject: Tensor | Graph, /, names: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] = ()) -> str:
    """A graph, or the recorded ops that led to a tensor, in Graphviz's DOT language.

    `names` labels tensors on the tape: a dict, or pairs such as `model.named_parameters()`.

    >>> w = mg.ones(3, requires_grad=True)
    >>> print(mg.to_dot(mg.exp(w), {"w": w}))
    digraph {
      ...
      n0 -> n1 [label="(3,)"];
      n1 -> n2 [label=""];
    }
    """
    if isinstance(subject, Tensor):
        return dot.write(*_tape(subject, dict(names)))
    if not isinstance(subject, Graph):
        raise TypeError(f"to_dot takes a Tensor or a Graph, not a {type(subject).__name__}")
    if names:
        raise TypeError("to_dot: a graph has names of its own; set the .name of its values instead")
    return dot.write(*_graph(subject._form))


def _graph(graph: form.Graph) -> tuple[list[Box], list[Arrow]]:
    boxes = [Box([x.name], "input") for x in graph.inputs]
    places = {x: index for index, x in enumerate(graph.inputs)}
    arrows: list[Arrow] = []

    def add(box: Box, inputs: Sequence[form.Value]) -> int:
        for x in inputs:
            if x not in places or (x.is_constant and not x.ndim):  # a shared number would draw long arrows
                places[x] = add(Box([x.name if x.ndim else str(x.content)], "constant"), ())
        arrows.extend(Arrow(places[x], len(boxes), f"{x.dtype} {x.shape}") for x in inputs)
        boxes.append(box)
        return len(boxes) - 1

    for op, inputs, outputs in graph.nodes:
        places |= dict.fromkeys(outputs, add(Box([outputs[0].name, *_describe_op(op)], "op"), inputs))
    for name, value in zip(graph.output_names, graph.outputs):
        add(Box([name], "output"), [value])
    return boxes, arrows


def _tape(result: Tensor, names: dict[str, Tensor]) -> tuple[list[Box], list[Arrow]]:
    named: dict[Node | None, list[str]] = {}
    for name, tensor in names.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"to_dot: names must map to tensors, but {name!r} is a {type(tensor).__name__}")
        named.setdefault(tensor._edge and tensor._edge[0], []).append(str(name))
    nodes = ancestors([result._edge[0]] if result._edge else [])
    places = {node: index for index, node in enumerate(nodes)}
    boxes = [Box(named.get(node, []) + _describe(node), "op" if node.op else "input") for node in nodes]
    arrows = [
        Arrow(places[edge[0]], places[node], _shape_of_input(node, position))
        for node in nodes
        for position, edge in enumerate(node.parents)
        if edge
    ]
    if nodes:
        arrows.append(Arrow(len(nodes) - 1, len(nodes), ""))
    label = [_type_of(result)] if nodes else [_type_of(result), "no recorded history"]
    return [*boxes, Box(label, "output")], arrows


def _describe_op(op: Op) -> list[str]:
    shown = [", ".join([node.op._name for node in x.nodes]) if isinstance(x, form.Graph) else x for x in op._settings]
    return [op._name, *[f"{field}={value}" for field, value in zip(op._fields, shown) if value is not None]]


def _describe(node: Node) -> list[str]:
    if node.op:
        return _describe_op(node.op)
    leaf = node.retained[0]() if node.retained else None
    return ["leaf" if leaf is None else _type_of(leaf)]


def _type_of(tensor: Tensor) -> str:
    return f"{tensor.dtype} {tensor.shape}"


def _shape_of_input(node: Node, position: int) -> str:
    """The shape of a node's input as text; empty once a backward pass or `checkpoint` has freed the inputs."""
    return str(node.inputs[position].shape) if isinstance(node.inputs, list | tuple) else ""
