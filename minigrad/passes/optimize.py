"""Rewrites of a graph that keep its results."""

from collections.abc import Callable, Collection
from typing import Any, TypeGuard

from ..core.graph import Graph, Node, Value, as_tuple, names_in_shapes
from ..core.op import Fused, Op, Primitive
from ..core.sizes import Size, names_in, written
from ..ops.arrays.search import CheckIncreasing
from ..ops.arrays.shape import BroadcastTo, Reshape
from ..ops.base.dynamic import Require
from ..ops.base.operands import Detach
from ..ops.elementwise.checks import Refuse
from ..ops.linalg.product import Affine, Matmul
from ..ops.neural.attention import Attention
from ..ops.neural.loop import Loop
from ..tensors.tensor import Tensor, wrap
from . import constant_folding


def decompose(graph: Graph) -> None:
    """Replace each fused op by the ops that it stands for, and those likewise. Loops stay."""
    nodes, graph.nodes = graph.nodes, []
    new: dict[Value, Value] = {}
    for op, old_inputs, outputs in nodes:
        inputs = tuple([new.get(x, x) for x in old_inputs])
        if _is_short_for_others(op):
            results = as_tuple(op.decompose(*map(wrap, inputs)))
            new.update(zip(outputs, [value_of(graph, result) for result in results]))
        else:
            graph.nodes.append(Node(op, inputs, outputs))
    graph.outputs = [new.get(x, x) for x in graph.outputs]
    if any(_is_short_for_others(node.op) for node in graph.nodes):
        decompose(graph)


def _is_short_for_others(op: Op) -> TypeGuard[Fused]:
    return isinstance(op, Fused) and not isinstance(op, Loop)


def value_of(graph: Graph, result: Any) -> Value:
    content = result._data if isinstance(result, Tensor) else result
    return content if isinstance(content, Value) else graph.constant(content)


def merge_repeats(graph: Graph, apart: Collection[Value] = ()) -> None:
    """Compute each thing once, but for the values to keep `apart`, and drop the ops that change nothing."""
    nodes, graph.nodes = graph.nodes, []
    new: dict[Value, Value] = {}
    seen: dict[Any, tuple[Value, ...]] = {}
    for op, old_inputs, outputs in nodes:
        inputs = tuple([new.get(x, x) for x in old_inputs])
        is_apart = any(x in apart for x in outputs)
        if isinstance(op, Detach | Reshape | BroadcastTo) and inputs[0].is_shaped_as(outputs[0]) and not is_apart:
            new[outputs[0]] = inputs[0]
            continue
        if constant_folding.is_pure(op) and not is_apart:
            # Sizes that depend on the data have names of their own, which later ops may refer to.
            earlier = seen.setdefault((repr(op), inputs, *[written(x.shape) for x in outputs]), outputs)
            if earlier is not outputs:
                new.update(zip(outputs, earlier))
                continue
        graph.nodes.append(Node(op, inputs, outputs))
    graph.outputs = [new.get(x, x) for x in graph.outputs]


def _must_run(node: Node) -> bool:
    """Whether it can fail on some values, has a size that Python may have read, or is a user's and can do anything."""
    op, inputs, _ = node
    if not isinstance(op, Primitive) or op._may_fail:
        return True
    return any(None in spec.shape for spec in as_tuple(op.infer(*inputs)))


def drop_unused_nodes(graph: Graph) -> None:
    """Keep the nodes that lead to an output, and those whose errors a caller should see."""
    graph.nodes = needed_nodes(graph, _must_run)


def needed_nodes(graph: Graph, has_effect: Callable[[Node], bool]) -> list[Node]:
    """The nodes that have an effect, or lead to one or to an output, if only by the size of their result."""
    values = [*graph.inputs, *[x for node in graph.nodes for x in node.outputs]]
    origins = {name: x for x in reversed(values) if Size in map(type, x.shape) for name in names_in(x.shape)}
    needed, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs) or has_effect(node):
            names = [*node.size_names, *names_in_shapes(node.outputs)] if origins else []
            needed.update(node.inputs, [origins[name] for name in names])
            kept.append(node)
    return kept[::-1]


def _has_effect(node: Node) -> bool:
    return isinstance(node.op, Refuse | Require | CheckIncreasing) or not constant_folding.is_pure(node.op)


def _twin_factors(graph: Graph) -> set[Value]:
    """Factors of one product that may be equal. BLAS rounds `a @ a.T` differently if both are the very same array."""
    bases: dict[Value, Value] = {}
    makers: dict[Value, type[Op]] = {}
    twins: set[Value] = set()
    for op, inputs, outputs in graph.nodes:
        makers.update(dict.fromkeys(outputs, type(op)))
        if op._is_view:
            bases[outputs[0]] = bases.get(inputs[0], inputs[0])
        elif isinstance(op, Matmul | Affine | Attention):
            a, b = (bases.get(x, x) for x in inputs[:2])
            if a is not b and a.is_shaped_as(b) and makers.get(a) is makers.get(b):
                twins |= {a, b}
    return twins


def optimize(graph: Graph, fold_norms: bool = False) -> None:
    """Drop dead code, fold constants and merge repeats, which keeps every bit. Folding norms rounds differently."""
    graph.nodes = needed_nodes(graph, _has_effect)
    detached = {node.outputs[0] for node in graph.nodes if isinstance(node.op, Detach)}  # `bind` goes backward too
    apart = _twin_factors(graph) | detached
    constant_folding.merge_constants(graph, apart)
    merge_repeats(graph, apart)
    constant_folding.fold_constants(graph)
    graph.nodes = needed_nodes(graph, _has_effect)
    if fold_norms:
        constant_folding.fold_norms(graph)
