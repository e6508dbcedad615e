"""Tracing for `jit`: watching an ordinary eager call, and noting its ops and the tensors that it reads and writes."""

import math
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import numpy as np

from ....core.devices import DEVICE_ARRAYS, device_of, is_array
from ....core.errors import user_line
from ....core.graph import Graph, Value, as_tuple
from ....core.lazy import forced
from ....core.op import Array, Op, Primitive
from ....ops.base.broadcasts import keeping_broadcast
from ....tensors import transactions
from ....tensors.tensor import Tensor, recorded, wrap
from ..deferred.paths import Step
from ..deferred.segment import Pending, Segment
from .watch import Witness

_ON_HOST = {np.ndarray, Pending, *np.sctypeDict.values()}


class Held(transactions.Held):
    """A tensor from outside the traced function, which is an input of the graph."""

    def __init__(self, tensor: Tensor, graph: Graph) -> None:
        super().__init__(tensor)
        # Arrays are told apart by identity, and two tensors that share one today may not tomorrow.
        self.placeholder, self.value = self.array.view(), Value(graph, self.array)
        self.hooks = self.edge[0].hooks if self.edge else ()
        self.grad_read = False
        self.grad_of: Held | None = None  # set if the trace came by it as that tensor's `.grad`


class Tracer(Witness):
    """Builds a graph of a call on real data. What depends on no input is computed, and enters as a constant."""

    held: dict[Tensor, Held]  # type: ignore[assignment]

    def __init__(self, caller: FrameType) -> None:
        super().__init__(caller)
        self.sources: list[Callable[[], tuple[float, ...]]] = []  # of the graph's last inputs
        self.pulled: list[tuple[float, ...]] = []  # what each of them gave
        self.has_array_arguments = self.does_numpy_arithmetic = False
        self._segment = Segment(self, Step())
        self._values: dict[int, tuple[weakref.ref[Array], Value]] = {}

    def wraps_numpy_arrays(self) -> bool:
        return self.has_array_arguments

    def known(self, array: Array) -> Value | None:
        """The value that stands for this array, unless it is a constant."""
        reference, value = self._values.get(id(array), (None, None))
        return value if reference is not None and reference() is array else None

    def value_of(self, array: Array) -> Value:
        if value := self.known(array):
            return value
        return self.graph.constant(keeping_broadcast(np.copy, array) if is_array(array) else array)

    def _name(self, array: Array, value: Value) -> None:
        self._values[id(array)] = weakref.ref(array), value

    def _record(self, tensor: Tensor) -> Held:
        if isinstance(tensor._data, Value):
            raise TypeError(f"{tensor._data} belongs to a graph, so neither jit nor another graph can take it")
        tensor._data = forced(tensor._data)
        held = Held(tensor, self.graph)
        self._name(held.placeholder, held.value)
        return held

    def _follow(self, held: transactions.Held) -> None:
        """Go on with the array that another thread has written, as the same value of the graph."""
        super()._follow(held)
        before, held.placeholder = held.placeholder, held.array.view()
        self._name(held.placeholder, self.value_of(before))
        if (held.array.dtype, device_of(held.array)) != (before.dtype, device_of(before)):
            self.refuse("another thread converted a tensor")

    def builds_graph(self, steps: float = math.inf) -> bool:
        return True

    def intercept(self, op: Op, inputs: Sequence[Array]) -> Any:
        super().intercept(op, inputs)
        return self._deferred(op, inputs) if isinstance(op, Primitive) else None

    def _deferred(self, op: Primitive, inputs: Sequence[Array]) -> Any:
        """The op's result as `Pending`s, which seldom have to be computed. A long loop would be slow in NumPy."""
        arrays = [x._read() if isinstance(x, Tensor) else x for x in inputs]
        if DEVICE_ARRAYS or not ({*map(type, arrays)} <= _ON_HOST and any(map(self.known, arrays))):
            return None
        if self._segment.owner is None:
            self._segment = Segment(self, Step())
        if (step := self._segment.add(op, arrays)) is None:
            return None
        results = tuple(self._segment.pendings_for(step.node.outputs))
        self._add_node(op, arrays, results)
        return recorded(op, inputs, arrays, results if step.several else results[0])

    def explore(self, before: Step, key: Any, shapes: object) -> None:
        """Every op may be recorded."""

    def demand(self, pending: Pending) -> None:
        if segment := pending.segment:
            segment.evaluate()
            segment.owner = None

    def close(self) -> None:
        self._segment.owner = None
        super().close()

    def _add_node(self, op: Op, inputs: Sequence[Array], results: tuple[Array, ...]) -> None:
        for array, value in zip(results, self.graph.add(op, list(map(self.value_of, inputs)), results)):
            self._name(array, value)

    def read(self, tensor: Tensor) -> Array:
        held = self.hold(tensor)
        return held.placeholder if held else tensor._data

    def record(self, op: Op, inputs: Sequence[Array], out: Any) -> Any:
        if isinstance(op, Primitive) and not any(map(self.known, inputs)):
            return out
        if isinstance(op, Primitive) and any(None in spec.shape for spec in as_tuple(op.infer(*inputs))):
            self.refuse(f"the size of a result at {user_line()} depends on the data")
        # Views, so that each result has an identity of its own even if the op handed back an input.
        arrays = tuple([part.view() for part in as_tuple(out)])
        self._add_node(op, inputs, arrays)
        return arrays if type(out) is tuple else arrays[0]

    def after_write(self, tensor: Tensor) -> None:
        super().after_write(tensor)
        if not self.made(tensor):
            self.held[tensor].placeholder = tensor._data

    def before_grad(self, tensor: Tensor, *, writing: bool) -> None:
        super().before_grad(tensor, writing=writing)
        if self.hold(tensor) and not ((held := self.held[tensor]).grad_written or held.grad_read):
            held.grad_read = True
            if held.grad is not None and held.grad not in self.held and self.hold(held.grad):
                self.held[held.grad].grad_of = held

    def escape(self, tensor: Tensor, how: str) -> None:
        if self.known(self.read(tensor)):
            self.refuse(f"it needs a value for {how} at {user_line()}")

    def new_input(self, array: Array) -> Tensor:
        """A tensor of the trace's own that holds `array` now, and something else on each run."""
        self.graph.inputs.append(Value(self.graph, array))
        self._name(array, self.graph.inputs[-1])
        return wrap(array)

    def pull(self, source: Callable[[], tuple[float, ...]]) -> Tensor:
        self.sources.append(source)
        self.pulled.append(source())
        return self.new_input(np.array(self.pulled[-1], np.float64))
