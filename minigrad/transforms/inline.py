"""Custom ops under a transform: compiled and batched like built-in ones if they can be, and else called back.

Whichever it is, an op's `backward` defines its gradient.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..autograd.custom_rules import NotTraceable, forward_on_tensors, or_explain
from ..autograd.modes import no_grad
from ..autograd.trace import TRACE, WATCH, NotClosed, Trace, is_staged, is_transformed
from ..core import pytree
from ..core.devices import CPU, DEVICE_ARRAYS, device_of
from ..core.graph import Value
from ..core.op import Op
from ..tensors.creation import asarray
from ..tensors.tensor import Tensor, independent, recorded
from .freezing import OPERAND, Verdict, verdict_on
from .staging import Staging, Subgraph
from .vmap_levels import active_levels, level_of

_DECLINED = "it has inline = False"


def is_inline(op: Op, inputs: Sequence[Any]) -> bool:
    """Whether the transforms that are active trace the methods of this op."""
    if op.inline is not None:
        return op.inline
    trace = TRACE.get()
    return bool(trace and (trace.builds_graph() or active_levels())) and not obstacle_to(op, inputs)


def obstacle_to(op: Op, inputs: Sequence[Any]) -> str | None:
    """Why an op without `inline = True` is called back, if it is."""
    return _DECLINED if op.inline is False else _verdict(op, inputs).obstacle


def _verdict(op: Op, inputs: Sequence[Any]) -> Verdict:
    """A deferred call may pass on a trial, since a callback serves it nearly as well."""
    return verdict_on(op, inputs, is_thrifty=is_transformed() and not (WATCH.get() or is_staged()))


def inlined(op: Op, inputs: Sequence[Any], trace: Trace) -> Any:
    """The result of a custom op as built-in ops give it, for a trace that builds a graph; `None` to keep the op."""
    tensors, staging = [x for x in inputs if isinstance(x, Tensor)], _staging(trace)
    if any(level_of(x) or x._dual() for x in tensors) or (staging and not isinstance(staging.graph, Subgraph)):
        return None  # `vmap` and `jvp` come first; and an `mg.Graph` holds the op itself
    if not staging and any(isinstance(x._data, Value) for x in tensors):
        return None
    obstacle: str | None = _DECLINED
    if op.inline is not False:
        verdict = _verdict(op, inputs)
        frozen, obstacle = verdict.frozen, verdict.obstacle
        if frozen and not (DEVICE_ARRAYS and any(device_of(x._data) != CPU for x in tensors)):
            results = frozen(*[asarray(x) for x, place in zip(inputs, frozen.arguments) if place == OPERAND])
            results = tuple(map(independent, results))
            return results if frozen.several_results else results[0]
    if staging and WATCH.get():  # its shapes would take a run
        raise NotClosed(f"it calls {op._name} back: {obstacle or 'it rests on outside tensors or dynamic sizes'}")
    if staging or (obstacle and not op.inline):
        return None
    try:
        return _traced(op, inputs)
    except NotTraceable as error:
        trace.refuse(str(error))
        return None


def _staging(trace: Trace | None) -> Staging | None:
    while trace is not None and not isinstance(trace, Staging):
        trace = trace.outer
    return trace


def _traced(op: Op, inputs: Sequence[Any]) -> Any:
    """The op's result as `forward` computes it from tensors, recorded on the tape as this one op."""
    with no_grad():
        out = traced_forward(op, *inputs)
    arrays = [x._read() if isinstance(x, Tensor) else x for x in inputs]
    return recorded(op, inputs, arrays, pytree.map_leaves(Tensor._read, out))


def traced_forward(op: Op, *inputs: Any) -> Any:
    """What `forward` gives on tensors; or `NotTraceable`."""
    out = or_explain(forward_on_tensors, op, "forward", *with_tensors(inputs))
    return pytree.map_leaves(lambda y: independent(asarray(y)), out)


def with_tensors(inputs: Sequence[Any]) -> list[Any]:
    return [asarray(x) if isinstance(x, np.ndarray) else x for x in inputs]
