"""Saving and restoring the tensors that a function finds outside itself: parameters, buffers, the random generator."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from threading import get_ident

from ..autograd import tape
from ..autograd.modes import RECORDING, holding
from ..autograd.trace import TRACE, Trace
from ..core.op import Array
from ..core.threads import LOCK
from . import views
from .tensor import Tensor


class Held:
    """A transaction's record of an outside tensor: its original state, and what has been changed since."""

    def __init__(self, tensor: Tensor, placeholder: Array = None) -> None:
        self.tensor, self.array, self.edge, self.grad = tensor, tensor._data, tensor._edge, tensor._grad
        self.placeholder = placeholder  # what ops compute with in place of its array
        self.latest = self.array  # the last array that was seen in it
        self.written = self.changed = self.grad_written = False  # its value, its history, its `.grad`
        self.is_contested = False  # whether another thread has written to it after we did

    def replace(self, array: Array, edge: tape.Edge | None) -> None:
        self.written = self.changed = True
        self.tensor._data, self.tensor._edge = array, edge

    def restore(self) -> None:
        """Restore only what this transaction changed, since the rest may be the work of other threads."""
        if self.written:
            self.tensor._data = self.latest = self.placeholder = self.array
        if self.changed:
            self.tensor._edge = self.edge
        if self.grad_written:
            self.tensor._grad = self.grad


class Transaction(Trace):
    """A trace that remembers the outside tensors that a function changes, so that it can undo those changes."""

    def __init__(self, outer: Trace | None) -> None:
        super().__init__(outer)
        self.start = next(tape.clock)
        self.held: dict[Tensor, Held] = {}

    def hold(self, tensor: Tensor) -> Held | None:
        """The record of an outside tensor; `None` for one that was made during the trace."""
        if self.made(tensor):
            return None
        if (held := self.held.get(tensor)) is None:
            held = self.held[tensor] = self._record(tensor)
        elif tensor._data is not held.latest:
            self._follow(held)
        return held

    def _record(self, tensor: Tensor) -> Held:
        return Held(tensor, super().read(tensor))

    def _follow(self, held: Held) -> None:
        """Adopt another thread's write to a tensor, so that an undo goes back to that value."""
        held.array = held.latest = held.tensor._data
        held.is_contested = held.written

    def before_write(self, tensor: Tensor) -> None:
        if held := self.hold(tensor):
            held.written = True
        super().before_write(tensor)

    def after_write(self, tensor: Tensor) -> None:
        if not self.made(tensor):
            self.held[tensor].latest = tensor._data
        super().after_write(tensor)

    def before_grad(self, tensor: Tensor, *, writing: bool) -> None:
        if writing and (held := self.hold(tensor)):
            held.grad_written = True
        super().before_grad(tensor, writing=writing)

    def before_change(self, tensor: Tensor, what: str) -> None:
        if held := self.hold(tensor):
            held.changed = True
        super().before_change(tensor, what)

    def replace(self, tensor: Tensor, array: Array, edge: tape.Edge | None) -> None:
        """Give an outside tensor another value and history, until the undo."""
        self.before_write(tensor)
        self.held[tensor].replace(array, edge)
        self.after_write(tensor)

    def catch_up(self) -> None:
        """Notice what other threads have written."""
        for held in self.held.values():
            if held.tensor._data is not held.latest:
                self._follow(held)

    def lost_writes(self, sources: Iterable[Tensor]) -> list[views.LostWrite]:
        """The lost writes that the traced function has left on these tensors."""
        writes = {write.time: write for source in sources for write in views.lost_writes(source)}
        return [write for write in writes.values() if write.time > self.start and write.thread == get_ident()]

    def undo(self) -> None:
        """Roll back what the function has done to the outside tensors."""
        with LOCK:
            self.catch_up()
            for tensor, held in self.held.items():
                held.restore()
                if held.written:
                    super().after_write(tensor)
            for write in self.lost_writes(self.held):
                write.forget()

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Trace a block, and then undo it."""
        try:
            with holding(TRACE, self):
                yield
        finally:
            if self.held:
                self.undo()
            self.close()

    def close(self) -> None:
        """Drop all references, since the tensors made during the trace keep it alive as long as they live."""
        self.__dict__ = {"outer": self.outer}


@contextmanager
def sandbox(replacements: Mapping[Tensor, Tensor] = {}) -> Iterator[None]:
    """A block in grad mode whose writes to tensors are rolled back. `replacements` substitutes tensors in it."""
    transaction = Transaction(TRACE.get())
    transaction.suspend("it checks or summarizes a function")
    with transaction.undone(), holding(RECORDING, True):
        for tensor, new in replacements.items():
            transaction.replace(tensor, new._data, new._edge)
        yield
