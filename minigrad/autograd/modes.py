"""What happens to the ops of the current thread or asyncio task: are they recorded, are they traced?"""

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar, TypeVar, cast

import numpy as np

from ..core.op import Array, Op
from .settings import Setting

Function = TypeVar("Function", bound=Callable[..., Any])


class Trace:
    """What tensors report to while `jit`, `vmap` or the like watches a call. By default, it is passed on."""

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

    def stands_in_for_arrays(self) -> bool:
        """Whether some tensors on the host are NumPy arrays in disguise, which go wherever they are needed."""
        return bool(self.outer and self.outer.stands_in_for_arrays())

    def walker(self, usual: Any) -> Any:
        """The class to make a backward pass with."""
        return self.outer.walker(usual) if self.outer else usual


RECORDING = Setting("recording", True)
TRACE: ContextVar[Trace | None] = ContextVar("trace", default=None)
# Inside a transform, or a backward rule that is being differentiated, `float(t)` raises instead of warning.
STRICT_EXPORTS: ContextVar[bool] = ContextVar("strict_exports", default=False)


@contextmanager
def holding(variable: ContextVar[Any] | Setting[Any], value: Any) -> Iterator[None]:
    restore: Any = variable.set(value)
    try:
        yield
    finally:
        variable.reset(restore)


def is_grad_enabled() -> bool:
    """Whether ops are being recorded for the backward pass."""
    return RECORDING.get()


class Mode:
    """A context manager and decorator that gives a setting a value."""

    # Entering changes nothing in an instance, so threads can share one and it can be entered within itself.
    _setting: ClassVar[Setting[Any]]
    _value: Any

    def __enter__(self) -> None:
        self._setting.enter(self._value, sys._getframe(1))

    def __exit__(self, *exception: object) -> None:
        self._setting.leave()

    def __call__(self, function: Function) -> Function:
        def plain(*args: Any, **kwargs: Any) -> Any:
            self._setting.enter(self._value, None)
            try:
                return function(*args, **kwargs)
            finally:
                self._setting.leave()

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        def generator(*args: Any, **kwargs: Any) -> Any:
            return (yield from self._resuming(function(*args, **kwargs)))

        wrapper: Callable[..., Any] = plain
        if inspect.isgeneratorfunction(function):
            wrapper = generator
        elif inspect.iscoroutinefunction(function):
            wrapper = coroutine
        return cast(Function, functools.wraps(function)(wrapper))

    def _resuming(self, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """`generator`, in this mode while it runs but not while it is suspended."""
        resume: Callable[[Any], Any] = generator.send
        in_mode = self(operator.call)
        message = None
        while True:
            try:
                item = in_mode(resume, message)
            except StopIteration as stop:
                return stop.value
            try:
                resume, message = generator.send, (yield item)
            except BaseException as error:
                resume, message = generator.throw, error


class _GradMode(Mode):
    _setting = RECORDING


class no_grad(_GradMode):
    """A context manager and decorator under which nothing is recorded, and leaves can be written.

    It holds for the current thread or asyncio task, and for tasks started inside it.

    >>> w = mg.tensor(1.0, requires_grad=True)
    >>> with mg.no_grad():
    ...     w -= 0.25
    >>> w
    Tensor(0.75, requires_grad=True)
    """

    _value = False


class enable_grad(_GradMode):
    """A context manager and decorator that records again inside `no_grad`."""

    _value = True
