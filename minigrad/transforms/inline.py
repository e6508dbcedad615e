"""Ops with `inline = True`: `jit` and `vmap` trace their methods, and `backward` still defines the gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..autograd.custom_rules import not_traceable, on_tensors
from ..autograd.modes import no_grad
from ..core import pytree
from ..core.op import Op
from ..ops.base.operands import cast
from ..tensors.creation import asarray
from ..tensors.tensor import Tensor, independent, recorded
from .vmap_levels import Batched


def traced(op: Op, inputs: Sequence[Any]) -> Any:
    """The op's result as `forward` computes it from tensors, recorded on the tape as this one op."""
    with no_grad():
        out = forward_on_tensors(op, *inputs)
    arrays = [x._read() if isinstance(x, Tensor) else x for x in inputs]
    return recorded(op, inputs, arrays, pytree.map_leaves(Tensor._read, out))


def forward_on_tensors(op: Op, *inputs: Any, like: Sequence[Any] = ()) -> Any:
    """Run an op's `forward` on tensors, casting its results to the types that NumPy's rules give on arrays.

    Those types come from `like`, or else from a run on one example.
    """

    def run(op: Op) -> Any:
        if op._stash and op._stash.has_data:
            raise TypeError("it keeps state on self")
        out, _ = on_tensors(op, op.forward, *as_tensors(inputs))
        parts = zip(_parts(out), like, strict=True)
        results = tuple([independent(cast(asarray(y), usual.dtype)) for y, usual in parts])
        return results if isinstance(out, tuple) else results[0]

    like = like or _parts(op._run(*map(_one_example, inputs)))
    return or_explain(run, op, "forward")


def _parts(out: Any) -> tuple[Any, ...]:
    return out if isinstance(out, tuple) else (out,)


def or_explain(function: Callable[..., Any], op: Op, method: str, *arguments: Any) -> Any:
    try:
        return function(op, *arguments)
    except Exception as error:
        raise not_traceable(op, method, error) from error


def as_tensors(inputs: Sequence[Any]) -> list[Any]:
    return [asarray(x) if isinstance(x, np.ndarray) else x for x in inputs]


def _one_example(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return x
    if type(x._data) is not Batched:
        return x._data
    examples = _one_example(x._data.examples)
    return examples[0, ...] if len(examples) else np.zeros_like(examples, shape=x.shape)
