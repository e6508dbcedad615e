"""Grad mode and autocast: whether the ops of this thread or asyncio task are recorded, and in which type they run."""

import functools
import inspect
import operator
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar, Self, TypeVar, cast, overload

from ..core.contexts import context_variable
from ..core.cpython import frame_at
from ..core.dtypes import DType
from .context_variables import Setting

Function = TypeVar("Function", bound=Callable[..., Any])


RECORDING = Setting("recording", True)
AUTOCAST = Setting[DType | None]("autocast", None)
# Inside a transform, or a backward rule that is being differentiated, `float(t)` raises instead of warning.
STRICT_EXPORTS = context_variable("strict_exports", False)


@contextmanager
def holding(variable: ContextVar[Any] | Setting[Any], value: Any) -> Iterator[None]:
    """Set a context variable for the duration of a block."""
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
        self._setting.enter(self._value, frame_at(1))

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

    @overload
    def __new__(cls, /) -> Self: ...
    @overload
    def __new__(cls, function: Callable[..., Any], /) -> Any: ...
    def __new__(cls, function: Any = None, /) -> Any:
        mode = super().__new__(cls)
        if function is not None and not callable(function):
            raise TypeError(f"{cls.__name__} takes no flag; use set_grad_enabled(flag)")
        return mode if function is None else mode(function)  # a decorator without parentheses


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


class inference_mode(Mode):
    """`no_grad`, under PyTorch's other name for it; or with a false `mode`, `enable_grad`."""

    _setting = RECORDING

    def __new__(cls, mode: Any = True) -> Any:
        if callable(mode):
            return no_grad(mode)
        self = super().__new__(cls)
        self._value = not mode
        return self


class set_grad_enabled(Mode):
    """Turn recording on or off: from this call on, or as a context manager or decorator, for that block alone."""

    _setting = RECORDING

    def __init__(self, mode: bool) -> None:
        self._value = bool(mode)
        self._before: bool | None = RECORDING.get()
        RECORDING.replace(self._value)

    def _undo(self) -> None:
        if self._before is not None:
            RECORDING.replace(self._before)
            self._before = None

    def __enter__(self) -> None:
        self._undo()
        RECORDING.enter(self._value, frame_at(1))

    def __call__(self, function: Function) -> Function:
        self._undo()
        return super().__call__(function)


def autocast_wrapper(call: Callable[..., Any]) -> Callable[[Function], Function]:
    """Make a decorator: under autocast, `call(function, dtype, args, kwargs)` runs instead, with autocast off."""

    def decorate(function: Any) -> Any:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if (dtype := AUTOCAST.get()) is None:
                return function(*args, **kwargs)
            restore = AUTOCAST.set(None)
            try:
                return call(function, dtype, args, kwargs)
            finally:
                AUTOCAST.reset(restore)

        return wrapper

    return decorate


@autocast_wrapper
def without_autocast(function: Callable[..., Any], dtype: DType, args: Any, kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)
