"""The ops that a custom op stands for. A graph keeps the op itself, which has its gradient."""

import functools
import itertools
from contextlib import suppress
from typing import Any

import numpy as np

from ..autograd.custom_rules import NotTraceable, not_traceable
from ..autograd.modes import no_grad
from ..core.graph import Graph, Node, Value, names_in_shapes
from ..core.op import Array, Op, Spec
from ..core.sizes import Size, rescoped, written
from ..passes.decomposition import expand
from ..tensors.tensor import Tensor
from ..transforms.freezing import Verdict, run_method, verdict_on
from ..transforms.inline import traced_forward
from ..transforms.staging import Staging, stage
from ..transforms.vmap import Mapped, vmap
from .symbolic import SymbolicGraph

_numbers = itertools.count()


class _Body(SymbolicGraph):
    def new_size(self, wanted: str) -> Size:
        return super().new_size(f"inline {next(_numbers)}")  # none of the outer graph's names


class _WithoutEffects(Staging):
    def capture(self, tensor: Tensor) -> Array:
        return tensor._data  # a setting of the op, and so a constant

    def before_write(self, tensor: Tensor) -> None:
        if not self.made(tensor):
            self.refuse("it draws random numbers, or writes to a tensor from outside")

    def escape(self, tensor: Tensor, how: str) -> None:
        """Do nothing, since a symbolic tensor raises by itself."""

    def refuse(self, reason: str) -> None:
        raise TypeError(reason)


def body_of(node: Node) -> Graph:
    """A graph of the op's `forward`, with an input for each operand; or `NotTraceable`."""
    body = _Body()
    body.is_drafting = False
    inputs = [Value(body, Spec(rescoped(x.shape, body), x.dtype)) for x in node.inputs]
    for value in inputs:
        body.note_sizes(value)

    @no_grad()
    def forward(*tensors: Tensor) -> Any:
        operands = [x.content if is_plain(x) else tensor for x, tensor in zip(node.inputs, tensors)]
        return _forward(node.op, *operands)

    try:
        staging = functools.partial(stage, forward, inputs, _WithoutEffects(body))
        _ = staging() if node.op.inline else run_method({"self": node.op}, staging)
        for found, declared in zip(body.outputs, node.outputs, strict=True):
            if found.dtype != declared.dtype:
                raise TypeError(f"it gives {found.dtype}, where the graph has {declared.dtype}")
            if found.ndim != declared.ndim or any(map(_differ, found.shape, declared.shape)):
                raise ValueError(f"it gives the shape {found.shape}, where the graph has {declared.shape}")
    except Exception as error:
        raise not_traceable(node.op, "forward", error) from error
    return body


def is_plain(x: Value) -> bool:
    """Whether a value is a number, a string or `None`, which a custom op gets as it is."""
    return x.is_constant and not isinstance(x.content, np.ndarray)


def _differ(found: Any, declared: Any) -> bool:
    """Whether an inferred size contradicts a declared one. A dynamic size only names what the op gives."""
    return type(declared) is int and written(found) != declared


def _forward(op: Op, *inputs: Any) -> Any:
    if isinstance(op, Mapped):
        return vmap(functools.partial(_forward, op.op), op.axes)(*inputs)
    return traced_forward(op, *inputs)


def verdict_of(node: Node) -> Verdict | None:
    """For the node of a custom op that may be traced, what a trial shows. It is another once the op has changed."""
    if not node.op._is_custom or node.op.inline is False:
        return None
    verdict = verdict_on(node.op, [x.content if is_plain(x) else x for x in node.inputs])
    return None if verdict.obstacle or verdict.tensors else verdict


def is_compiled(node: Node) -> bool:
    return bool(node.op.inline or verdict_of(node))


def inline(graph: Graph) -> None:
    """Replace each traceable inline op by its body, in a graph without dynamic sizes."""
    expand(graph, _static_body)


def _static_body(node: Node) -> Graph | None:
    with suppress(NotTraceable):
        body = body_of(node) if is_compiled(node) else None
        if body and not names_in_shapes([x for each in body.nodes for x in each.outputs]):
            return body
    return None
