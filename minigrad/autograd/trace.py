"""`Trace`: how `jit`, `vmap` and the other transforms watch what a function does to tensors."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, ClassVar, TypeVar

import numpy as np

from ..core.contexts import context_variable
from ..core.op import Array, Op

R = TypeVar("R")


class NotClosed(TypeError):
    """A function has a side effect in Python, or depends on something that cannot be checked."""


class Trace:
    """What tensors report to while `jit`, `vmap` or the like watches a call. By default, events go to the `outer`."""

    is_observer: ClassVar[bool] = False  # whether it only looks, as a profiler does, and changes no op
    gives_values: ClassVar[bool] = False  # whether code may convert tensors to arrays as freely as without it

    # `run_if_closed` of `compiler/frontend/whole/lines.py`, which has to know modules and optimizers; the root sets it.
    run_if_closed: ClassVar["staticmethod[[Mapping[str, Any], Callable[[], Any]], tuple[Any, Any]]"]

    # `inlined` and `is_inline` of `transforms/inline.py`, likewise.
    inlined: ClassVar["staticmethod[[Op, Sequence[Array], Trace], Any]"]
    is_inline: ClassVar["staticmethod[[Op, Sequence[Array]], bool]"]

    def __init__(self, outer: "Trace | None") -> None:
        self.outer = outer

    def is_within(self, other: "Trace") -> bool:
        return self is other or (self.outer is not None and self.outer.is_within(other))

    def made(self, tensor: Any) -> bool:
        """Whether the tensor was made during this trace."""
        return tensor._born_in is not None and tensor._born_in.is_within(self)

    def intercept(self, op: Op, inputs: Sequence[Array]) -> Any:
        """The result of an op, if this trace handles the op itself; else `None`."""
        return self.outer and self.outer.intercept(op, inputs)

    def read(self, tensor: Any) -> Array:
        """The array to compute with in place of the tensor's own."""
        return self.outer.read(tensor) if self.outer else tensor._data

    def record(self, op: Op, inputs: Sequence[Array], out: Any) -> Any:
        """Note an op that has run. Returns the result to go on with."""
        return self.outer.record(op, inputs, out) if self.outer else out

    def pull(self, source: Callable[[], tuple[float, ...]]) -> Array:
        """A float64 vector whose numbers come from calling `source`, now and on every run of the trace."""
        return self.outer.pull(source) if self.outer else np.array(source(), np.float64)

    def memoized(self, key: Hashable, tensors: Sequence[Any], action: Callable[[], R]) -> R:
        """Call `action`, which uses only these tensors, in a way that depends only on `key` and their shapes and types.

        A trace may replay the ops of an earlier call instead. It is not handed outward: this trace would miss them.
        The result is the action's: `None`, or a tensor without a history.
        """
        return action()

    def backpropagate(self, backward: Any, seeds: Sequence[tuple[Any, Array]]) -> Any:
        """Run a backward pass. As with `memoized`, a trace may replay an earlier one instead."""
        return backward.run(seeds)

    def note_tensor(self, tensor: Any) -> None:
        """Called for each new tensor."""
        if self.outer:
            self.outer.note_tensor(tensor)

    def before_write(self, tensor: Any) -> None:
        """Called before a tensor gets a new value."""
        if self.outer:
            self.outer.before_write(tensor)

    def after_write(self, tensor: Any) -> None:
        """Called after a tensor has got a new value."""
        if self.outer:
            self.outer.after_write(tensor)

    def before_grad(self, tensor: Any, *, writing: bool) -> None:
        """Called before a tensor's `.grad` is read or replaced."""
        if self.outer:
            self.outer.before_grad(tensor, writing=writing)

    def before_change(self, tensor: Any, what: str) -> None:
        """Called before a tensor's history, hooks or `requires_grad` change."""
        if self.outer:
            self.outer.before_change(tensor, what)

    def before_backward(self, node: Any) -> None:
        """Called when the backward pass reaches a node of the tape."""
        if self.outer:
            self.outer.before_backward(node)

    def escape(self, tensor: Any, how: str) -> None:
        """Called when a tensor's value is converted to Python or NumPy, where a trace cannot follow."""
        if self.outer:
            self.outer.escape(tensor, how)

    def refuse(self, reason: str) -> None:
        """Report something that a graph cannot do."""
        if self.outer:
            self.outer.refuse(reason)

    def note_effect(self, reason: str) -> None:
        """Report a side effect that a graph may leave out and `jit` may not, such as printing a tensor."""
        if self.outer:
            self.outer.note_effect(reason)

    def suspend(self, reason: str, *, is_obstacle: bool = True) -> None:
        """Ask that ops be no longer deferred in this call. An obstacle is what needs each one's array at once."""
        if self.outer:
            self.outer.suspend(reason, is_obstacle=is_obstacle)

    def after_new_state(self, optimizer: Any) -> None:
        """Called when a built-in optimizer has made its state, as tensors from outside any trace."""
        if self.outer:
            self.outer.after_new_state(optimizer)

    def builds_graph(self, steps: float = math.inf) -> bool:
        """Whether ops are becoming a graph, for which a loop of so many steps had better be one op."""
        return bool(self.outer and self.outer.builds_graph(steps))

    def runs_python(self) -> bool:
        """Whether the function's Python can run on each call, which it cannot for a graph."""
        return self.outer is None or self.outer.runs_python()

    def may_be_differentiated(self) -> bool:
        """Whether gradients may yet be asked of tensors that have no history, as in the body of a loop."""
        return bool(self.outer and self.outer.may_be_differentiated())

    def before_draw(self, generator: Any) -> tuple[Array, int]:
        """Called before a random draw. In a body that `vmap` will batch: which example this is, and of how many."""
        return self.outer.before_draw(generator) if self.outer else (None, 1)

    def for_callback(self) -> "Trace | None":
        """The trace under which a custom op's methods run on arrays. `jit` and `vmap` stay out of them."""
        outer = self.outer and self.outer.for_callback()
        return self if outer is self.outer and not self.builds_graph() else outer

    def wraps_numpy_arrays(self) -> bool:
        """Whether some tensors on the host are proxies for NumPy arrays, and so may move to any device."""
        return bool(self.outer and self.outer.wraps_numpy_arrays())

    def backward_class(self, usual: Any) -> Any:
        """The class of backward pass to use, given the `usual` one."""
        return self.outer.backward_class(usual) if self.outer else usual


TRACE: ContextVar[Trace | None] = context_variable("trace", None)
WATCH: ContextVar[object] = context_variable("watch", None)  # while the user's lines are followed, a token for that


def is_staged() -> bool:
    """Whether a trace is active that needs the ops to stay ops. A jitted call can always compute a value."""
    trace = TRACE.get()
    return trace is not None and not trace.gives_values


def is_transformed() -> bool:
    """Whether any trace is active, other than observers."""
    trace = TRACE.get()
    while trace is not None and trace.is_observer:
        trace = trace.outer
    return trace is not None
