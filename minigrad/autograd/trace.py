"""`Trace`: how `jit`, `vmap` and the other transforms watch what a function does to tensors."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, ClassVar

import numpy as np

from ..core.op import Array, Op


class Trace:
    """What tensors report to while `jit`, `vmap` or the like watches a call. By default, it is passed on."""

    is_observer: ClassVar[bool] = False  # whether it only looks, as a profiler does, and changes no op
    postponed: str | None = None

    def __init__(self, outer: "Trace | None") -> None:
        self.outer = outer

    def is_within(self, other: "Trace") -> bool:
        return self is other or (self.outer is not None and self.outer.is_within(other))

    def made(self, tensor: Any) -> bool:
        """Whether the tensor was made during this trace."""
        return tensor._born_in is not None and tensor._born_in.is_within(self)

    def intercept(self, op: Op, inputs: Sequence[Array]) -> Any:
        """The result of the op, to take it over; else `None`."""
        return self.outer and self.outer.intercept(op, inputs)

    def read(self, tensor: Any) -> Array:
        """The array to compute with in place of the tensor's own."""
        return self.outer.read(tensor) if self.outer else tensor._data

    def record(self, op: Op, inputs: Sequence[Array], out: Any) -> Any:
        """Note an op. Gives the result to go on with."""
        return self.outer.record(op, inputs, out) if self.outer else out

    def pull(self, source: Callable[[], tuple[float, ...]]) -> Array:
        """A float64 vector whose numbers come from calling `source`, now and on every run of the trace."""
        return self.outer.pull(source) if self.outer else np.array(source(), np.float64)

    def before_write(self, tensor: Any) -> None:
        """The tensor is about to get a new value."""
        if self.outer:
            self.outer.before_write(tensor)

    def after_write(self, tensor: Any) -> None:
        """It has got that value."""
        if self.outer:
            self.outer.after_write(tensor)

    def before_grad(self, tensor: Any, *, writing: bool) -> None:
        """Its `.grad` is about to be read or replaced."""
        if self.outer:
            self.outer.before_grad(tensor, writing=writing)

    def before_change(self, tensor: Any, what: str) -> None:
        """Something other than its value or `.grad` is about to change."""
        if self.outer:
            self.outer.before_change(tensor, what)

    def before_backward(self, node: Any) -> None:
        """The backward pass has reached this node of the tape."""
        if self.outer:
            self.outer.before_backward(node)

    def escape(self, tensor: Any, how: str) -> None:
        """Its value is leaving for Python, where a trace cannot follow."""
        if self.outer:
            self.outer.escape(tensor, how)

    def refuse(self, reason: str) -> None:
        """What happens now could not be compiled."""
        if self.outer:
            self.outer.refuse(reason)

    def postpone(self, reason: str) -> None:
        """This call leaves out something that others do, so it cannot stand for them. The next one may."""
        self.postponed = reason
        if self.outer:
            self.outer.postpone(reason)

    def wraps_numpy_arrays(self) -> bool:
        """Whether some tensors on the host are NumPy arrays in disguise, which go wherever they are needed."""
        return bool(self.outer and self.outer.wraps_numpy_arrays())

    def backward_class(self, usual: Any) -> Any:
        """The class to make a backward pass with."""
        return self.outer.backward_class(usual) if self.outer else usual


TRACE: ContextVar[Trace | None] = ContextVar("trace", default=None)


def is_transformed() -> bool:
    """Whether any trace is active, other than observers."""
    trace = TRACE.get()
    while trace is not None and trace.is_observer:
        trace = trace.outer
    return trace is not None
