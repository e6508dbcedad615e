"""Running a graph in NumPy."""

from collections.abc import Sequence
from typing import Any

from ..passes.verifier import check_node
from .graph import Graph, Node, Value, as_tuple, names_in_shapes
from .op import Array, Primitive, Spec
from .sizes import Size, names_in, numbered, resolved
from .threads import unlocked


class SizeChanged(ValueError):
    """A result whose size depends on the data has another size than the graph was made for."""


def fits(shape: tuple[int, ...], declared: tuple[Any, ...], sizes: dict[str, int]) -> bool:
    """Whether a shape is as declared. A name that is not yet in `sizes` gets its number here."""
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


def run_node(node: Node, inputs: Sequence[Array], sizes: dict[str, int] | None = None) -> tuple[Array, ...]:
    """The node's results, which have just the shapes and types that the graph says.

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


class Arrays(dict[Value, Array]):
    """What a run knows so far: the arrays of values, from its checked inputs on, and the numbers of `sizes`."""

    def __init__(self, graph: Graph, inputs: Sequence[Array]) -> None:
        super().__init__(zip(graph.inputs, inputs))
        self.sizes: dict[str, int] = {}
        for value, array in self.items():
            check_input(value, array.shape, self.sizes)

    def __missing__(self, constant: Value) -> Array:
        return constant.content


def run(graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    """The graph's outputs, for arrays in the order of its inputs. Given tensors, the tape records the run."""
    arrays, outputs = Arrays(graph, inputs), set(graph.outputs)
    last_use = {x: node for node in graph.nodes for x in node.inputs}
    for node in graph.nodes:
        arrays.update(zip(node.outputs, run_node(node, [arrays[x] for x in node.inputs], arrays.sizes)))
        for x in node.inputs:
            if last_use[x] is node and x not in outputs:
                arrays.pop(x, None)
    return [arrays[x] for x in graph.outputs]


def specialized(graph: Graph, shapes: Sequence[tuple[int, ...]]) -> Graph:
    """A copy for inputs of these shapes, with numbers for all sizes; `SizeChanged` if one depends on the data."""
    plain, sizes, new = Graph(), dict[str, int](), dict[Value, Value]()
    for value, shape in zip(graph.inputs, shapes, strict=True):
        check_input(value, shape, sizes)
        new[value] = Value(plain, Spec(shape, value.dtype))

    def copy_of(value: Value) -> Value:
        return new[value] if value in new else new.setdefault(value, plain.constant(value.content))

    for node in graph.nodes:
        if not sizes.keys() >= set(names_in_shapes(node.outputs)):
            raise SizeChanged(f"the size of the result of {node.op._name} depends on the data")
        op, inputs = node.op_at(sizes), [copy_of(x) for x in node.inputs]
        if node.size_names and not inputs:
            new[node.outputs[0]] = plain.constant(op())
            continue
        specs = tuple([Spec(resolved(x.shape, sizes), x.dtype) for x in node.outputs])
        if sizes and hasattr(op, "infer"):  # its checks, since native code has none
            inferred = [x.shape for x in as_tuple(op.infer(*inputs))]
            if inferred != [x.shape for x in specs]:
                raise SizeChanged(f"{op._name} gives shapes {inferred}, which the graph was not made for")
            check_node(op, inputs, specs)  # type: ignore[arg-type]
        new.update(zip(node.outputs, plain.add(op, inputs, specs)))
    plain.inputs, plain.outputs = [new[x] for x in graph.inputs], [copy_of(x) for x in graph.outputs]
    plain.output_names = graph.output_names.copy()
    return plain
