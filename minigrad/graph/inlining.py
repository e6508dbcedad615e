"""The ops that a custom op with `inline = True` stands for. A graph keeps the op itself, which has its gradient."""

import functools
import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ..autograd.custom_rules import NotTraceable, not_traceable
from ..autograd.modes import TRACE, Trace, holding, no_grad
from ..core.graph import Graph, Node, Value, as_tuple, names_in_shapes
from ..core.op import Op, Spec
from ..core.sizes import Size, written
from ..tensors.tensor import Tensor, wrap
from ..transforms.inline import forward_on_tensors
from ..transforms.vmap import Mapped, vmap
from .symbolic import SymbolicGraph

_numbers = itertools.count()


class _Body(SymbolicGraph):
    def new_size(self, wanted: str) -> Size:
        return super().new_size(f"inline {next(_numbers)}")  # none of the outer graph's names


class _WithoutEffects(Trace):
    def before_write(self, tensor: Tensor) -> None:
        if not self.made(tensor):
            self.refuse("it draws random numbers, or writes to a tensor from outside")

    def refuse(self, reason: str) -> None:
        raise TypeError(reason)


def body_of(node: Node) -> tuple[Graph, list[Value]]:
    """A graph of the op's `forward`, and the node's operands that are its inputs; or `NotTraceable`."""
    body, operands = _Body(), [x for x in dict.fromkeys(node.inputs) if not _is_plain(x)]
    body.is_drafting = False

    def own(x: Value) -> Value:
        shape = tuple([Size(size.expression, body) if isinstance(size, Size) else size for size in x.shape])
        body.note_sizes(value := Value(body, Spec(shape, x.dtype)))
        return value

    body.inputs = [own(x) for x in operands]
    try:
        with holding(TRACE, _WithoutEffects(None)), no_grad():
            tensors = dict(zip(operands, map(wrap, body.inputs)))
            results = _forward(node.op, node.outputs, *[tensors.get(x, x.content) for x in node.inputs])
            body.outputs = [body.value_of(y._data) for y in as_tuple(results)]
        for found, declared in zip(body.outputs, node.outputs):
            if found.ndim != declared.ndim or any(map(_differ, found.shape, declared.shape)):
                raise ValueError(f"it gives the shape {found.shape}, where the graph has {declared.shape}")
    except Exception as error:
        raise not_traceable(node.op, "forward", error) from error
    return body, operands


def _is_plain(x: Value) -> bool:
    return x.is_constant and not isinstance(x.content, np.ndarray)


def _differ(found: Any, declared: Any) -> bool:
    """A dynamic size is only a name for what the op gives."""
    return type(declared) is int and written(found) != declared


def _forward(op: Op, results: Sequence[Value], *inputs: Any) -> Any:
    if isinstance(op, Mapped):
        return vmap(functools.partial(_forward, op.op, results), op.axes)(*inputs)
    return forward_on_tensors(op, *inputs, like=results)


def inline(graph: Graph) -> None:
    """Put its body in the place of each inline op that has one, in a graph without dynamic sizes."""
    nodes, graph.nodes = graph.nodes, []
    new: dict[Value, Value] = {}

    def add(node: Node) -> None:
        if node.op.inline:
            with suppress(NotTraceable):
                body, operands = body_of(node)
                if not names_in_shapes([x for each in body.nodes for x in each.outputs]):
                    new.update(zip(body.inputs, map(copy_of, operands)))
                    for each in body.nodes:
                        add(each)
                    new.update(zip(node.outputs, map(copy_of, body.outputs)))
                    return
        new.update(zip(node.outputs, graph.add(node.op, [copy_of(x) for x in node.inputs], node.outputs)))

    def copy_of(x: Value) -> Value:
        if x not in new:
            new[x] = graph.constant(x.content) if x.is_constant else x
        return new[x]

    for node in nodes:
        add(node)
    graph.outputs = [copy_of(x) for x in graph.outputs]
