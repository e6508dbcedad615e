"""The one walk over a graph, and its two uses: running the graph in NumPy, and rewriting it."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, TypeVar

from .graph import Graph, Node, Value, as_tuple, names_in_shapes
from .op import Array, Primitive, Shape
from .sizes import Size, names_in, numbered, resolved
from .threads import unlocked

T = TypeVar("T")


def interpret(
    graph: Graph,
    inputs: Sequence[T],
    apply: Callable[[Node, list[T]], Sequence[T]],
    constant: Callable[[Value], T] = attrgetter("content"),
) -> list[T]:
    """Evaluate a graph in any domain: the inputs and outputs may be arrays, say, or the values of another graph.

    `apply` gives a node's results from its operands, and `constant` a constant. Each is freed after its last use.
    """
    known, outputs = dict(zip(graph.inputs, inputs)), set(graph.outputs)
    last_use = {x: node for node in graph.nodes for x in node.inputs}

    def look_up(x: Value) -> T:
        return known[x] if x in known else known.setdefault(x, constant(x))

    for node in graph.nodes:
        known.update(zip(node.outputs, apply(node, list(map(look_up, node.inputs)))))
        for x in node.inputs:
            if last_use[x] is node and x not in outputs:
                known.pop(x, None)
    return list(map(look_up, graph.outputs))


def run(graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    """The graph's outputs, for arrays in the order of its inputs. Given tensors, the tape records the run."""
    sizes = bound_sizes(graph, [x.shape for x in inputs[: len(graph.inputs)]])
    return interpret(graph, inputs, lambda node, operands: run_node(node, operands, sizes))


def rewrite(graph: Graph, rule: Callable[[Node], Sequence[Value] | None]) -> None:
    """Offer each node to `rule`, which gives `None` to keep it, or values to use in place of its results.

    The rule sees the graph as rewritten so far, and may add nodes to it.
    """

    def apply(node: Node, inputs: list[Value]) -> Sequence[Value]:
        if (results := rule(node := node._replace(inputs=tuple(inputs)))) is not None:
            return results
        graph.nodes.append(node)
        return node.outputs

    old, graph.nodes = Graph(graph.inputs, graph.nodes, graph.outputs), []
    graph.outputs = interpret(old, old.inputs, apply, lambda x: x)


class SizeChanged(ValueError):
    """A result whose size depends on the data has another size than the graph was made for."""


def fits(shape: tuple[int, ...], declared: tuple[Any, ...], sizes: dict[str, int]) -> bool:
    """Whether a shape matches the declared one. A named size that is not yet in `sizes` is bound here."""
    if Size not in map(type, declared):
        return shape == declared
    for number, size in zip(shape, declared):
        if type(size) is Size and type(size.expression) is str:
            sizes.setdefault(size.expression, number)
    return len(shape) == len(declared) and shape == resolved(declared, sizes)


def check_input(value: Value, shape: tuple[int, ...], sizes: dict[str, int]) -> None:
    """Refuse a shape that the input was not made for, and add its named sizes to `sizes`."""
    known = numbered(names_in(value.shape), sizes)
    if not fits(shape, value.shape, sizes):
        note = f" with {known}" if known else ""
        fix = "" if known or len(shape) != value.ndim else "; an axis can vary only if it was declared dynamic"
        raise ValueError(f"the input {value.name!r} must have shape {value.shape}{note}, not {shape}{fix}")


def bound_sizes(graph: Graph, shapes: Sequence[Shape]) -> dict[str, int]:
    """The numbers that inputs of these shapes bind the graph's named sizes to."""
    sizes: dict[str, int] = {}
    for value, shape in zip(graph.inputs, shapes, strict=True):
        check_input(value, shape, sizes)
    return sizes


def run_node(node: Node, inputs: Sequence[Array], sizes: dict[str, int] | None = None) -> tuple[Array, ...]:
    """Run one node, and check that its results have the shapes and types that the graph declares.

    With dynamic sizes, `sizes` has the numbers that are known so far, and gets those that this node finds.
    """
    sizes = {} if sizes is None else sizes
    op = node.op_at(sizes)
    results = as_tuple(op(*inputs) if isinstance(op, Primitive) else unlocked(op, *inputs))
    if len(results) != len(node.outputs) or not all(
        x.dtype == value.dtype and fits(x.shape, value.shape, sizes) for x, value in zip(results, node.outputs)
    ):
        found, declared = ([f"{x.dtype}{list(x.shape)}" for x in each] for each in (results, node.outputs))
        mismatch = f"{', '.join(found)}, not {', '.join(declared)}"
        if known := numbered(names_in_shapes(node.outputs), sizes):
            raise SizeChanged(f"the value {node.outputs[0].name!r} is {mismatch} with {known}")
        raise SizeChanged(f"the size of the result of {node.op._name} depends on the data: it is {mismatch}")
    return results
