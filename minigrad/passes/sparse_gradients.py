"""The gradient of a few rows of a large table, which is zeros plus those rows, without the zeros."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.dtypes import DType
from ..core.graph import Graph, Node, Value
from ..core.interpreter import rewrite
from ..core.lazy import Lazy
from ..core.op import Array, Shape, Spec
from ..ops.arrays.index import AddAt, is_small_update
from ..ops.arrays.shape import BroadcastTo
from ..ops.base.broadcasts import collapsed
from ..ops.elementwise.arithmetic import Add, Multiply, Negative, Subtract


class Scattered(Lazy):
    """Zeros with values added at some indices. It takes the memory of those until something asks for all elements."""

    __slots__ = ("shape", "dtype", "ndim", "size", "op", "operands")
    shape: Shape
    dtype: DType

    def __init__(self, op: Any, like: Spec, operands: Sequence[Array]) -> None:
        self.shape, self.dtype, self.ndim, self.size = like.shape, like.dtype, like.ndim, like.size
        self.array, self.op, self.operands = None, op, operands

    def force(self) -> Array:
        if self.array is None:
            self.array = AddAt(True, self.op.keys)(np.zeros(self.shape, self.dtype), *self.operands)
        return self.array


def scatters(graph: Graph) -> dict[Value, Node]:
    """By their results, the nodes that add a little to a large array of zeros."""
    zeros = {node.outputs[0] for node in graph.nodes if type(node.op) is BroadcastTo and _is_zero(node.inputs[0])}
    small = [node for node in graph.nodes if type(node.op) is AddAt and is_small_update(node.op, *node.inputs)]
    return {node.outputs[0]: node for node in small if node.inputs[0] in zeros or _is_zero(node.inputs[0])}


def _is_zero(x: Value) -> bool:
    return x.is_constant and not any(x.content.strides) and not collapsed(x.content).any()


def add_sparsely(graph: Graph) -> bool:
    """Turn `table - rate * gradient`, for an input and a sparse gradient that nothing else reads, into a scatter-add.

    Tells whether there was such a gradient.
    """
    users = Counter([x for node in graph.nodes for x in node.inputs])
    # For each value that is a multiple of a scatter: that node, and the ops that scale it with their other operands.
    sparse: dict[Value, tuple[Node, list[Any]]] = {
        x: (node, []) for x, node in scatters(graph).items() if users[x] == 1
    }
    inputs = set(graph.inputs)

    def replace(node: Node) -> Sequence[Value] | None:
        op, result = node.op, node.outputs[0]
        for x, other in zip(node.inputs, node.inputs[::-1]) if type(op) in (Add, Subtract, Multiply, Negative) else ():
            if x not in sparse:
                continue
            scatter, scalings = sparse[x]
            if type(op) is Negative or (type(op) is Multiply and not other.ndim):
                if users[result] == 1:
                    sparse[result] = scatter, [*scalings, (op, [other] if other is not x else [])]
            elif (
                other in inputs
                and other.shape == x.shape
                and (type(op) is Add or (type(op) is Subtract and x is node.inputs[1]))
            ):
                scalings = [*scalings, *[(Negative(), [])] * (type(op) is Subtract)]
                return [_scaled_onto(graph, other, scatter, scalings)]
        return None

    if sparse:
        rewrite(graph, replace)
    return bool(sparse)


def _scaled_onto(graph: Graph, table: Value, scatter: Node, scalings: list[Any]) -> Value:
    op: Any = scatter.op
    operands = []
    for _, values, arrays in op.patches(scatter.inputs[1:]):
        for scaling, factors in scalings:
            values = graph.add(scaling, [values, *factors], values)
        operands += [values, *arrays]
    result: Value = graph.add(op, [table, *operands], table)
    return result
