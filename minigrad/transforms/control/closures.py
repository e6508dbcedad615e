"""Staging a user's function as a body. What it finds outside itself becomes operands, and what it writes, results."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...autograd import tape
from ...autograd.modes import RECORDING, holding
from ...autograd.trace import TRACE, Trace
from ...core.devices import CPU, DEVICE_ARRAYS
from ...core.dtypes import is_differentiable, uint64
from ...core.errors import user_line
from ...core.graph import Graph, Node, Value, as_tuple
from ...core.op import Array, Op, Spec
from ...core.threads import in_turn
from ...ops.base.operands import Cast, detach
from ...ops.elementwise.arithmetic import Power
from ...tensors import views
from ...tensors.creation import arange
from ...tensors.tensor import Tensor, wrap
from ..staging import Staging, stage
from ..vmap_levels import active_levels, wrapped
from .bodies import Body, interned


class _Capture(Staging):
    """The trace of a body. It refuses all that the graph, when run in its place, would not do as the function does."""

    def __init__(self) -> None:
        super().__init__(Body())
        self.generators: dict[Tensor, Any] = {}  # by its position: each, and whether it draws for a batch
        self._around, self._levels = TRACE.get(), active_levels()
        self._was_recording, self._modes_outside = RECORDING.get(), RECORDING.depth()

    def refuse(self, reason: str) -> None:
        raise TypeError(reason)

    note_effect = refuse

    def suspend(self, reason: str, *, is_obstacle: bool = True) -> None:
        self.refuse(reason)

    def may_be_differentiated(self) -> bool:
        return True

    def _stops_gradients(self) -> bool:
        return not RECORDING.get() and (self._was_recording or RECORDING.depth() > self._modes_outside)

    def intercept(self, op: Op, inputs: Sequence[Array]) -> Any:
        if op._is_custom:
            self.refuse(f"it calls back {op._name} at {user_line()}")

    def record(self, op: Op, inputs: Sequence[Array], out: Any) -> Any:
        if any(size is None for y in as_tuple(out) for size in y.shape):
            self.refuse(f"the size of a result at {user_line()} depends on the data")
        return out

    def read(self, tensor: Tensor) -> Array:
        x = super().read(tensor)
        return detach(x) if isinstance(x, Value) and is_differentiable(x.dtype) and self._stops_gradients() else x

    def before_write(self, tensor: Tensor) -> None:
        if tensor._edge and self._was_recording and self._stops_gradients():
            self.refuse(f"it writes under no_grad to a tensor that has a gradient, at {user_line()}")
        if not self.made(tensor):
            if views.would_lose(tensor):
                self.refuse(f"it writes to a view of a tensor from outside at {user_line()}")
            self.read(tensor)  # its first value is an operand, whether or not anything else needs that
        super().before_write(tensor)

    def before_grad(self, tensor: Tensor, *, writing: bool) -> None:
        if not self.made(tensor):
            self.refuse(f"it uses .grad of a tensor from outside at {user_line()}")

    def before_change(self, tensor: Tensor, what: str) -> None:
        if what != "the history" and not (self.made(tensor) and tensor.is_leaf):
            self.refuse(f"it changes {what} of a tensor at {user_line()}")
        super().before_change(tensor, what)

    def before_draw(self, generator: Any) -> tuple[Array, int]:
        with holding(TRACE, self._around):
            index, count = self._around.before_draw(generator) if self._around else (None, 1)
            if self._levels:
                sizes = [level.size for level in self._levels]
                own = wrapped(arange(math.prod(sizes), dtype=uint64).reshape(sizes), self._levels)
                index, count = own if index is None else index * math.prod(sizes) + own, count * math.prod(sizes)
        self.generators[generator._position] = generator, index is not None
        return index, count


class Closure(NamedTuple):
    """Functions as bodies. The inputs of each are the `written`, its arguments and the `invariants`.

    Its outputs are the new values of the `written`, and its results.
    """

    bodies: list[Graph]
    written: list[Tensor]
    invariants: list[Array]
    generators: dict[Tensor, Any]  # by their positions, those that it draws from for each example of a `vmap` outside


def closure_of(
    functions: Sequence[Callable[..., Sequence[Tensor]]], specs: Sequence[Any], roots: Mapping[str, Any]
) -> Closure:
    """Stage functions that run the user's code among the `roots`. If that is not closed, this raises `NotClosed`."""
    traces, arguments = [_Capture() for _ in functions], [Spec(x.shape, x.dtype) for x in specs]

    def stage_all() -> list[Any]:
        return [stage(_checked(function, trace), arguments, trace) for function, trace in zip(functions, traces)]

    generators: dict[Tensor, Any] = {}
    for trace in traces:
        trace.generators = generators
    staged, _ = in_turn(Trace.run_if_closed, roots, stage_all)
    written = list(dict.fromkeys([tensor for each in staged for tensor in each.written]))
    outside = list(dict.fromkeys([*written, *[tensor for each in staged for tensor in each.captured]]))
    if (
        DEVICE_ARRAYS
        and any(x.device != CPU for x in (*specs, *outside) if isinstance(x, Tensor))
        and not active_levels()
    ):
        raise TypeError("it runs on a GPU")
    # Constants become operands too, so that a body stays the same when a number or an array in it changes.
    constants = [x for each in staged for x in _constants(each.graph)]
    bodies = []
    for graph, captured, new, _ in staged:
        known = dict(zip(captured, graph.inputs[len(specs) :]))
        given = {x: known.get(x) or Value(graph, Spec(x.shape, x.dtype)) for x in outside}
        lifted = {x: Value(graph, Spec(x.shape, x.dtype)) for x in constants}
        nodes = [node._replace(inputs=_lifted(node, lifted)) for node in graph.nodes]
        outputs = [*[new.get(x, given[x]) for x in written], *graph.outputs]
        inputs = [*given.values(), *lifted.values()]
        inputs[len(written) : len(written)] = graph.inputs[: len(specs)]
        bodies.append(interned(Graph(inputs, nodes, [lifted.get(y, y) for y in outputs])))
    invariants = [*outside[len(written) :], *[x.content for x in constants]]
    return Closure(bodies, written, invariants, {x: each for x, (each, is_batched) in generators.items() if is_batched})


def _checked(function: Callable[..., Sequence[Tensor]], trace: _Capture) -> Callable[..., Sequence[Tensor]]:
    def call(*arguments: Tensor) -> Sequence[Tensor]:
        results = function(*map(_with_history, arguments))
        if trace.lost_writes(trace.held):
            trace.refuse("it writes to a view of a tensor from outside")
        if not RECORDING.get() and any(y._edge and y._edge[0].time > trace.start for y in results):
            trace.refuse("it records gradients, though its caller does not")
        return results

    return call


def _with_history(x: Tensor) -> Tensor:
    """An argument as one that requires a gradient, which it may in some step. It is no leaf, so it can be written."""
    if not (is_differentiable(x.dtype) and RECORDING.get()):
        return x
    return wrap(x._data, (tape.Node(Cast(x.dtype), [None], [Spec(x.shape, x.dtype)]), 0))


def _constants(graph: Graph) -> list[Value]:
    used = [x for node in graph.nodes for x in node.inputs[: _liftable(node)]] + graph.outputs
    return [x for x in dict.fromkeys(used) if x.is_constant]


def _liftable(node: Node) -> int:
    """How many of its operands may be lifted. A known exponent makes for better code."""
    return 1 if type(node.op) is Power and isinstance(node.inputs[1].content, np.generic) else len(node.inputs)


def _lifted(node: Node, inputs: Mapping[Value, Value]) -> tuple[Value, ...]:
    return *[inputs.get(x, x) for x in node.inputs[: _liftable(node)]], *node.inputs[_liftable(node) :]
