"""A graph as text, with the bodies of its loops and branches indented."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import count

from ..core.graph import Graph, Value
from ..core.quantized import coded_type
from .symbolic import SymbolicGraph

Namer = Callable[[Value], str]


def listing(graph: SymbolicGraph) -> str:
    def name(x: Value) -> str:
        return x.name

    lines = [f"input {_declared(x, name)}" for x in graph.inputs]
    lines += _statements(graph, name, count())
    lines += [f"output {label} = {_mention(x, name)}" for label, x in zip(graph.output_names, graph.outputs)]
    return "\n  ".join(["Graph", *lines])


def _statements(graph: Graph, name: Namer, numbers: Iterator[int]) -> Iterator[str]:
    used = dict.fromkeys([*[x for node in graph.nodes for x in node.inputs], *graph.outputs])
    yield from [f"constant {_declared(x, name)}" for x in used if x.is_constant and x.ndim]
    for op, inputs, outputs in graph.nodes:
        settings = {field: getattr(op, field) for field in op._fields}
        arguments = [_mention(x, name) for x in inputs]
        arguments += [f"{field}={x!r}" for field, x in settings.items() if not isinstance(x, Graph)]
        yield f"{', '.join([_declared(y, name) for y in outputs])} = {op._name}({', '.join(arguments)})"
        for field, x in settings.items():
            if isinstance(x, Graph):
                yield from ["  " + line for line in _body(field, x, numbers)]


def _body(title: str, body: Graph, numbers: Iterator[int]) -> Iterator[str]:
    """Its values have no names, so they are numbered."""
    name = defaultdict[Value, str](lambda: f"%{next(numbers)}").__getitem__
    yield f"{title}({', '.join([_declared(x, name) for x in body.inputs])}):"
    yield from ["  " + line for line in _statements(body, name, numbers)]
    yield f"  return {', '.join([_mention(y, name) for y in body.outputs])}"


def _declared(x: Value, name: Namer) -> str:
    return f"{name(x)}: {coded_type(x.dtype) or x.dtype}{list(x.shape)}"


def _mention(x: Value, name: Namer) -> str:
    return str(x.content) if x.is_constant and not x.ndim else name(x)
