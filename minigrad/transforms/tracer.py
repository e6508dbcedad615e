"""Tracing: watching an ordinary eager call, and noting its ops and the tensors that it reads and writes."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from threading import get_ident
from typing import Any

import numpy as np

from ..autograd import tape
from ..autograd.custom_rules import NotTraceable
from ..autograd.modes import Trace
from ..core.devices import device_of, is_array
from ..core.errors import user_line
from ..core.graph import Graph, Value, as_tuple
from ..core.op import Array, Op, Primitive
from ..core.threads import LOCK
from ..ops.base.broadcasts import keeping_broadcast
from ..tensors import views
from ..tensors.tensor import Tensor, wrap
from . import inline


class Held:
    """A tensor from before the trace: how it was then, and what the trace has done to it."""

    def __init__(self, tensor: Tensor, value: Value) -> None:
        self.tensor, self.value = tensor, value
        self.array, self.edge, self.grad = tensor._data, tensor._edge, tensor._grad
        self.hooks = self.edge[0].hooks if self.edge else ()
        # Arrays are told apart by identity, and two tensors that share one today may not tomorrow.
        self.stand_in = self.array.view()
        self.latest = self.array  # the last that was seen in the tensor
        self.written = self.changed = self.grad_read = self.grad_written = False
        self.is_contested = False  # whether another thread has written to it after the trace did
        self.grad_of: Held | None = None  # set if the trace came by it as that tensor's `.grad`

    def restore(self) -> None:
        """Only what the trace has changed, since the rest may be the work of other threads."""
        if self.written:
            self.tensor._data = self.latest = self.stand_in = self.array
        if self.changed:
            self.tensor._edge = self.edge
        if self.grad_written:
            self.tensor._grad = self.grad


class Tracer(Trace):
    """A `Trace` that builds a graph. What depends on no input is left out, and enters as a constant."""

    def __init__(self) -> None:
        super().__init__(None)
        self.start = next(tape.clock)
        self.graph = Graph()
        self.held: dict[Tensor, Held] = {}
        self.sources: list[Callable[[], tuple[float, ...]]] = []  # of the graph's last inputs
        self.pulled: list[tuple[float, ...]] = []  # what each of them gave
        self.obstacle: str | None = None  # the first reason why the graph cannot stand for the call
        self.has_array_arguments = False
        self._values: dict[int, tuple[weakref.ref[Array], Value]] = {}

    def refuse(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason

    def stands_in_for_arrays(self) -> bool:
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

    def hold(self, tensor: Tensor) -> Held | None:
        """The record of a tensor from before the trace; `None` for one made during it."""
        if self.made(tensor):
            return None
        if tensor not in self.held:
            if isinstance(tensor._data, Value):
                raise TypeError(f"{tensor._data} belongs to a graph, so neither jit nor another graph can take it")
            held = self.held[tensor] = Held(tensor, Value(self.graph, tensor._data))
            self._name(held.stand_in, held.value)
        held = self.held[tensor]
        if tensor._data is not held.latest:
            self._follow(held)
        return held

    def _follow(self, held: Held) -> None:
        """Another thread has written to the tensor. The call goes on with that array, and an undo goes back to it."""
        before, value = held.stand_in, self.value_of(held.stand_in)
        held.array = held.latest = held.tensor._data
        held.stand_in, held.is_contested = held.array.view(), held.written
        self._name(held.stand_in, value)
        if (held.array.dtype, device_of(held.array)) != (before.dtype, device_of(before)):
            self.postpone("another thread converted a tensor")

    def intercept(self, op: Op, inputs: Sequence[Array]) -> Any:
        try:
            return inline.traced(op, inputs) if op.inline else None
        except NotTraceable as error:
            self.refuse(str(error))
            return None

    def read(self, tensor: Tensor) -> Array:
        held = self.hold(tensor)
        return held.stand_in if held else tensor._data

    def record(self, op: Op, inputs: Sequence[Array], out: Any) -> Any:
        if isinstance(op, Primitive) and not any(map(self.known, inputs)):
            return out
        # Views, so that each result has an identity of its own even if the op handed back an input.
        arrays = tuple([part.view() for part in as_tuple(out)])
        for array, value in zip(arrays, self.graph.add(op, [self.value_of(x) for x in inputs], arrays)):
            self._name(array, value)
        return arrays if type(out) is tuple else arrays[0]

    def before_write(self, tensor: Tensor) -> None:
        if held := self.hold(tensor):
            held.written = tensor._is_state = True
            if views.would_lose(tensor):
                self.postpone("it wrote to a view of a tensor from outside")

    def after_write(self, tensor: Tensor) -> None:
        if not self.made(tensor):
            self.held[tensor].stand_in = self.held[tensor].latest = tensor._data

    def before_grad(self, tensor: Tensor, *, writing: bool) -> None:
        held = self.hold(tensor)
        if held and writing:
            held.grad_written = True
        elif held and not held.grad_written and not held.grad_read:
            held.grad_read = True
            if held.grad is not None and held.grad not in self.held and (grad := self.hold(held.grad)):
                grad.grad_of = held

    def before_change(self, tensor: Tensor, what: str) -> None:
        if not (held := self.hold(tensor)):
            return
        held.changed = True
        if what == "the hooks" and tensor._edge and tensor._edge[0].time < self.start:
            self.refuse(f"it registers a hook on, or retains the gradient of, an outside tensor at {user_line()}")

    def before_backward(self, node: tape.Node) -> None:
        if node.time < self.start:
            self.refuse(f"the backward pass at {user_line()} goes through ops that were recorded before the call")

    def escape(self, tensor: Tensor, how: str) -> None:
        if self.known(self.read(tensor)):
            self.refuse(f"{how} at {user_line()} needs a value that is not known until the compiled code runs")

    def new_input(self, array: Array) -> Tensor:
        """A tensor of the trace's own that holds `array` now, and something else on each run."""
        self.graph.inputs.append(Value(self.graph, array))
        self._name(array, self.graph.inputs[-1])
        return wrap(array)

    def pull(self, source: Callable[[], tuple[float, ...]]) -> Tensor:
        self.sources.append(source)
        self.pulled.append(source())
        return self.new_input(np.array(self.pulled[-1], np.float64))

    def undo(self) -> None:
        """Take back what the trace has done to the tensors from before it."""
        with LOCK:
            self.catch_up()
            for held in self.held.values():
                held.restore()
            for write in self.lost_writes(self.held):
                write.forget()

    def catch_up(self) -> None:
        """Notice what other threads have written."""
        for held in self.held.values():
            if held.tensor._data is not held.latest:
                self._follow(held)

    def lost_writes(self, sources: Iterable[Tensor]) -> list[views.LostWrite]:
        """Those that the trace has left on these tensors."""
        writes = {write.time: write for source in sources for write in views.lost_writes(source)}
        return [write for write in writes.values() if write.time > self.start and write.thread == get_ident()]

    def close(self) -> None:
        """Let go of everything, since the tensors made during the trace refer to it for as long as they live."""
        self.__dict__ = {"outer": None}
