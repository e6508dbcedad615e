"""Ops with `inline = True`: `jit` and `vmap` follow their methods, and `backward` still defines the gradient."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from .. import tree
from ..op import Array, Op
from ..ops.operands import cast
from ..ops.reduce import sum_to
from .batching import Batched, _level_of, active_levels, vmap
from .creation import asarray
from .custom import backward_on_tensors, not_traceable, on_tensors
from .mode import RECORDING, no_grad
from .tensor import Tensor, _recorded, _to_save, independent


def traced(op: Op, inputs: Sequence[Any]) -> Any:
    """The op's result as `forward` computes it from tensors, recorded on the tape as this one op."""
    with no_grad():
        out = _forward(op, *inputs)
    parents = [x._edge if isinstance(x, Tensor) else None for x in inputs]
    if not (any(parents) and RECORDING.get()):
        return out
    arrays = [x._read() if isinstance(x, Tensor) else x for x in inputs]
    return _recorded(op, parents, _to_save(op, inputs, arrays, False), tree.map_leaves(Tensor._read, out))


def batched(op: Op, inputs: Sequence[Any]) -> Any:
    """The op's result for all examples at once; `None` if no input differs by example."""
    for level in reversed(active_levels()):
        axes = tuple([0 if _level_of(x) is level else None for x in inputs])
        if 0 in axes:
            out = Mapped(op, axes)(*[x if axis is None else level.unwrap(x) for x, axis in zip(inputs, axes)])
            return tree.map_leaves(level.wrap, out)
    return None


class Mapped(Op):
    """An inline op on a batch. Its methods are the `vmap` of that op's."""

    op: Op
    axes: tuple[int | None, ...]
    inline = True

    def __init__(self, op: Op, axes: tuple[int | None, ...]) -> None:
        vars(self).update(op=op, axes=axes, _name=op._name)

    def forward(self, *inputs: Any) -> Any:
        return vmap(partial(_forward, self.op), self.axes)(*inputs)

    def backward(self, grad: Any, out: Any, *inputs: Any) -> tuple[Array, ...]:
        def for_one(grad: Any, out: Any, *inputs: Any) -> list[Array]:
            gradients = _or_explain(backward_on_tensors, self.op, "backward", grad, out, _as_tensors(inputs))
            return [each if each is None else sum_to(each, x.shape) for each, x in zip(gradients, inputs)]

        gradients = vmap(for_one, (0, 0, *self.axes))(grad, out, *inputs)
        return tuple([each if each is None or axis == 0 else each.sum(0) for each, axis in zip(gradients, self.axes)])


def _forward(op: Op, *inputs: Any) -> Any:
    """`forward` on tensors. Its results get the types that they have on arrays, where NumPy's rules hold."""

    def run(op: Op) -> Any:
        if op._stash:
            raise TypeError("it keeps state on self")
        out = on_tensors(op, op.forward, *_as_tensors(inputs))
        if type(usual) is not tuple:
            return independent(cast(asarray(out), usual.dtype))
        return tuple([independent(cast(asarray(y), like.dtype)) for y, like in zip(out, usual, strict=True)])

    usual = op._run(*map(_one_example, inputs))
    return _or_explain(run, op, "forward")


def _or_explain(function: Callable[..., Any], op: Op, method: str, *arguments: Any) -> Any:
    try:
        return function(op, *arguments)
    except Exception as error:
        raise not_traceable(op, method, error) from error


def _as_tensors(inputs: Sequence[Any]) -> list[Any]:
    return [asarray(x) if isinstance(x, np.ndarray) else x for x in inputs]


def _one_example(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return x
    if type(x._data) is not Batched:
        return x._data
    examples = _one_example(x._data.examples)
    return examples[0, ...] if len(examples) else np.zeros_like(examples, shape=x.shape)
