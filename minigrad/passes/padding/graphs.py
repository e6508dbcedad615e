"""Padding a whole graph, by comparison with `examples`: graphs of the same form, with other sizes.

The examples only decide what is padded and how far. Whatever they are, the padded graph computes the given one. So
if two padded graphs are equal, one compiled program serves both, with other masks for inputs.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from ...core.dtypes import bool_
from ...core.graph import Graph, Node, Value, as_tuple
from ...core.interpreter import interpret
from ...core.liveness import live_nodes
from ...core.op import Array, Shape, Spec
from ...ops.arrays.index import Assign, LastWrites, read
from ...ops.arrays.shape import BroadcastTo, Reshape
from ...ops.base.broadcasts import collapsed
from ...ops.elementwise.family import Where
from ...ops.neural.loop import Loop
from ...transforms.control.bodies import interned
from ...transforms.control.ops import Cond, Control, Scan
from ...transforms.staging import stage
from ..decomposition import decompose, expand
from .builder import Builder, Dims, Padded, Unpaddable, agreeing, dims_of, resized
from .masked import Masked
from .rules import pad_op


def simplified(graph: Graph) -> Graph:
    """A copy without fused ops or dead code, in its bodies too. Only such graphs can be padded, or be examples."""
    result = graph.copy()
    decompose(result)
    expand(result, _last_writes)
    nodes = live_nodes(result, lambda node: bool(node.op._effect))
    result.nodes = [n._replace(op=n.op.with_bodies(_simple_body)) if isinstance(n.op, Control) else n for n in nodes]
    return result


_simple_body = lru_cache(64)(simplified)


def _last_writes(node: Node) -> Graph | None:
    """`LastWrites` as a scatter and a gather, which have padded forms."""
    op, result = node.op, node.outputs[0]
    if type(op) is not LastWrites:
        return None

    def is_last(*arrays: Array) -> Array:
        writes = np.arange(result.size).reshape(result.shape)
        return read(op.key, Assign(False, op.key)(np.broadcast_to(0, op.shape), writes, *arrays), *arrays) == writes

    return stage(is_last, node.inputs).graph


def form(graph: Graph) -> Hashable:
    """What a graph has in common with those that differ only in sizes, positions and constants."""
    values = [*graph.inputs, *[y for node in graph.nodes for y in node.outputs]]
    numbers = {x: number for number, x in enumerate(values)}

    def named(some: Sequence[Value]) -> Hashable:
        return tuple([(numbers.get(x), x.dtype, len(x.shape)) for x in some])

    nodes: Any = [(type(op), _form_of_setting(op._settings), named(inputs)) for op, inputs, _ in graph.nodes]
    return named(graph.inputs), *nodes, named(graph.outputs)


def _form_of_setting(x: Any) -> Any:
    if type(x) is tuple:
        return tuple(map(_form_of_setting, x))
    return form(x) if isinstance(x, Graph) else x if isinstance(x, str | bool | np.dtype) else type(x)


def _content(x: Value) -> tuple[Shape, bytes]:
    part = collapsed(np.asarray(x.content))
    return part.shape, part.tobytes()


class _Twins:
    """One value, as each example has it."""

    def __init__(self, *values: Value) -> None:
        self.shapes = [x.shape for x in values]
        self.contents = tuple(map(_content, values)) if values[0].is_constant else ()
        self.has_new_content = len(set(self.contents)) > 1
        self.is_fixed = len(set(self.shapes)) == 1 and not self.has_new_content


class _Site:
    """One node, as each example has it."""

    def __init__(self, *nodes: Node) -> None:
        self.nodes = nodes
        self.inputs, self.outputs = (list(map(_Twins, *[node[part] for node in nodes])) for part in (1, 2))  # type: ignore[arg-type]
        self.is_fixed = all(x.is_fixed for x in (*self.inputs, *self.outputs)) and len({repr(n.op) for n in nodes}) == 1

    @cached_property
    def bodies(self) -> list["Examples"]:
        return [Examples(each) for each in zip(*[node.op.bodies for node in self.nodes])]  # type: ignore[attr-defined]


class Examples:
    """Simplified graphs of one form."""

    def __init__(self, graphs: Sequence[Graph]) -> None:
        self.sites = list(map(_Site, *[graph.nodes for graph in graphs]))
        self.inputs = list(map(_Twins, *[graph.inputs for graph in graphs]))
        self.outputs = list(map(_Twins, *[graph.outputs for graph in graphs]))


class PaddedGraph(NamedTuple):
    """Its inputs and outputs have the true ones in their first elements. After those inputs come the `given` arrays."""

    graph: Graph
    given: list[Array]


def pad(graph: Graph, examples: Examples, bound_of: Callable[[tuple[int, ...]], int]) -> PaddedGraph:
    """Pad each axis that differs among the examples, to the bound for its sizes there. It may raise `Unpaddable`."""
    builder = Builder(bound_of)
    dims = [dims_of(x.shape, twins.shapes) for x, twins in zip(graph.inputs, examples.inputs)]
    _build(builder, graph, examples, [tuple(map(builder.bound, each)) for each in dims])
    for old, new in zip(graph.inputs, builder.graph.inputs):
        new.strides = old.strides if new.shape == old.shape else None
    builder.graph.inputs += [value for value, _ in builder.given.values()]
    return PaddedGraph(builder.graph, [array for _, array in builder.given.values()])


def _build(builder: Builder, graph: Graph, examples: Examples, shapes: Sequence[tuple[int, ...]]) -> None:
    """Give the builder's graph inputs of these padded shapes, nodes and outputs."""
    new, sites = builder.graph, iter(examples.sites)
    new.inputs = [Value(new, Spec(shape, x.dtype)) for x, shape in zip(graph.inputs, shapes)]

    def padded(x: Value, value: Value, twins: _Twins) -> Padded:
        dims = dims_of(x.shape, twins.shapes)
        return Padded(_constant(builder, x, dims, twins) if x.is_constant else value, dims)

    def apply(node: Node, operands: list[Value]) -> Sequence[Value]:
        op, site = node.op, next(sites)
        if site.is_fixed:
            return new.add(op, [new.constant(x.content) if x.is_constant else x for x in operands], node.outputs)  # type: ignore[no-any-return]
        inputs = list(map(padded, node.inputs, operands, site.inputs))
        dims = [dims_of(y.shape, twins.shapes) for y, twins in zip(node.outputs, site.outputs)]
        if not inputs or any(0 in x.shape for x in (*node.inputs, *node.outputs)):
            raise Unpaddable(op._name)
        if isinstance(op, Control):
            results = _control(builder, op, inputs, site, dims)
        elif isinstance(op, Loop):
            results = _recurrent(builder, op, inputs)
        else:
            results = as_tuple(pad_op(builder, op, inputs, dims[0], site.nodes))
        return list(map(_settled, results, dims))

    results = interpret(graph, new.inputs, apply, lambda constant: constant)
    new.outputs = [x.value for x in map(padded, graph.outputs, results, examples.outputs)]


def _settled(x: Value, dims: Dims) -> Value:
    """A result without padding along the axes that have not varied, since nothing will mask those."""
    assert all(room >= dim.size for room, dim in zip(x.shape, dims, strict=True))
    return resized(x, [room if dim.is_padded else dim.size for room, dim in zip(x.shape, dims)])


def _constant(builder: Builder, x: Value, dims: Dims, twins: _Twins) -> Value:
    """A constant that differs among the examples becomes an input. A broadcast stays one."""
    if twins.is_fixed:
        return builder.graph.constant(x.content)
    part, shape = collapsed(np.asarray(x.content)), tuple(map(builder.bound, dims))
    is_dense = [max(sizes) > 1 for sizes in zip(part.shape, *[each for each, _ in twins.contents])]
    part = np.broadcast_to(part, [size if flag else 1 for size, flag in zip(x.shape, is_dense)])
    widths = [(0, bound - size if flag else 0) for size, bound, flag in zip(part.shape, shape, is_dense)]
    part = np.pad(part, widths) if any(after for _, after in widths) else part
    if not twins.has_new_content:
        return builder.graph.constant(np.broadcast_to(part, shape))
    value = builder.give((twins.contents, x.dtype, part.shape, part.tobytes()), lambda: part)
    return value if value.shape == shape else BroadcastTo(shape)(value)


def _steps_to_take(builder: Builder, steps: Padded) -> Value:
    """A sequence that is true for the steps that are not padding."""
    return Reshape(steps.value.shape[:1])(builder.mask(steps, 0))  # type: ignore[no-any-return]


def _recurrent(builder: Builder, op: Loop, inputs: list[Padded]) -> Sequence[Value]:
    states, sequences, fixed = op.split(inputs)
    if any(x.padded_axes([-1]) for x in inputs) or any(x.padded_axes() for x in fixed):
        raise Unpaddable("a recurrent layer of varying width")
    operands = [x.value for x in agreeing([*states, *sequences], (-3, -2))]
    if not sequences[0].padded_axes([0]):
        return op(*operands, *[x.value for x in fixed])  # type: ignore[no-any-return]
    taken = _steps_to_take(builder, Padded(operands[-1], sequences[-1].dims))
    return Masked(op)(taken, *operands, *[x.value for x in fixed])  # type: ignore[no-any-return]


def _skipping(op: Scan, body: Graph) -> Graph:
    """A body with one more item, which is false in the padding. A step that may fail or never end is skipped."""
    if op._effect or op.may_not_end:
        step, idle, body = body, Graph(), Graph()
        idle.inputs, body.inputs = ([Value(each, Spec(x.shape, x.dtype)) for x in step.inputs] for each in (idle, body))
        zeros = [idle.constant(np.broadcast_to(y.dtype.type(0), y.shape)) for y in step.outputs[op.carries :]]
        idle.outputs, flag = [*idle.inputs[: op.carries], *zeros], Value(body, Spec((), bool_))
        body.outputs = list(body.add(Cond(interned(step), interned(idle)), [flag, *body.inputs], tuple(step.outputs)))
    else:
        flag = Value(body, Spec((), bool_))
        body.outputs[: op.carries] = [Where()(flag, y, x) for y, x in zip(body.outputs[: op.carries], body.inputs)]
    body.inputs.insert(op.carries + op.sequences, flag)
    return body


def _control(builder: Builder, op: Control, inputs: list[Padded], site: _Site, dims: list[Dims]) -> Sequence[Value]:
    """Pad the bodies, whose masks become further operands. In the padding of a scan, the carries stay as they are."""
    operands, taken = [x.value for x in inputs], None
    if isinstance(op, Scan):
        carries, sequences, invariants = op.split(inputs)
        lengths: Any = [[each.steps(given)] for each, given, _ in site.nodes]  # type: ignore[attr-defined]
        (length,) = dims_of((op.steps(inputs),), lengths)
        if length.is_padded:
            bound = min([x.value.shape[0] for x in sequences], default=None) or builder.bound(length)
            items = [resized(x.value, (bound, *x.value.shape[1:])) for x in sequences]
            operands = [*[x.value for x in carries], *items, *[x.value for x in invariants]]
            taken = builder.give(("mask", length, bound), lambda: np.arange(bound) < length.size)
    builders = [Builder(builder.bound_of) for _ in op.bodies]
    for inner, body, examples in zip(builders, op.bodies, site.bodies):
        _build(inner, body, examples, [x.shape for x in op.given(operands)])
    bodies = [inner.graph for inner in builders]
    results = bodies[0].outputs if isinstance(op, Cond) else bodies[0].inputs[: op.carries]
    given = {key: array for inner in builders for key, (_, array) in inner.given.items()}
    for inner, body in zip(builders, bodies):
        body.outputs[: len(results)] = [resized(y, like.shape) for y, like in zip(body.outputs, results)]
        body.inputs += [inner.give(key, array.copy) for key, array in given.items()]
    operands += [builder.give(key, array.copy) for key, array in given.items()]
    if taken is not None:
        assert isinstance(op, Scan)
        bodies = [_skipping(op, *bodies)]
        operands.insert(op.carries + op.sequences, taken)
        op = op._with(sequences=op.sequences + 1, length=None)
    remaining = iter(bodies)
    op = op.with_bodies(lambda _: interned(next(remaining)))
    return builder.graph.add(op, operands, op.infer(*operands))  # type: ignore[no-any-return]
