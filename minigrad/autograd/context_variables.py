"""Context variables that a `with` block sets for the code inside it, also where that block is in a generator.

A plain context variable would stay set while the generator is paused, and so turn off the gradients of its caller.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar, Token
from inspect import CO_ASYNC_GENERATOR, CO_GENERATOR
from types import FrameType
from typing import Any, Generic, TypeVar

from ..core.contexts import context_variable
from ..core.cpython import frame_at

T = TypeVar("T")

_PAUSES = CO_GENERATOR | CO_ASYNC_GENERATOR
_DRIVERS = ("contextlib", "_pytest.fixtures")  # they pause a generator in order to run other code inside its block


class Setting(Generic[T]):
    """A `ContextVar` with nested blocks. A generator that has a block open has values of its own while it runs."""

    __slots__ = ("get", "_variable", "_outer", "_generators", "_inherited")
    get: Callable[[], T]

    def __init__(self, name: str, default: T) -> None:
        self._variable = context_variable(name, default)
        self._outer: ContextVar[tuple[T, ...]] = context_variable(f"outer {name}", ())  # the values to go back to
        self._generators: dict[FrameType, list[T]] = {}
        # For tasks that an asynchronous generator starts: its own task, and its values.
        self._inherited: ContextVar[tuple[Any, list[T]]] = context_variable(f"inherited {name}", (None, []))
        self.get = self._variable.get  # every op asks, so the search for generators is in its place only while needed

    def _own_values(self) -> list[T] | None:
        """The stack of values of the innermost running generator that has a block open."""
        frame: FrameType | None = frame_at() if self._generators else None
        while frame and frame not in self._generators:
            frame = frame.f_back
        if frame:
            return self._generators[frame]
        task, values = self._inherited.get()
        if values and task is not _current_task():
            self._variable.set(values[-1])
            self._inherited.set((None, []))
        return None

    def _get_among_generators(self) -> T:
        return values[-1] if (values := self._own_values()) else self._variable.get()

    def set(self, value: T) -> Token[T] | list[T]:
        if self._generators and (values := self._own_values()):
            values.append(value)
            return values
        return self._variable.set(value)

    def reset(self, token: Token[T] | list[T]) -> None:
        if isinstance(token, list):
            token.pop()
        else:
            self._variable.reset(token)

    def replace(self, value: T) -> None:
        """Change the value until the innermost open block ends, or without one, for good."""
        if self._generators and (values := self._own_values()):
            values[-1] = value
        else:
            self._variable.set(value)

    def enter(self, value: T, frame: FrameType | None) -> None:
        """Open a block, for a `with` statement in `frame`; or without one, around a call."""
        if frame and (owner := _owner(frame)).f_code.co_flags & _PAUSES:
            self._generators.setdefault(owner, []).append(value)
            if owner.f_code.co_flags & CO_ASYNC_GENERATOR:
                self._inherited.set((_current_task(), self._generators[owner]))
            self.get = self._get_among_generators
        elif self._generators and (values := self._own_values()):
            values.append(value)
        else:
            self._outer.set((*self._outer.get(), self._variable.get()))
            self._variable.set(value)

    def leave(self) -> None:
        if self._generators and (values := self._own_values()):
            values.pop()
            if not values:
                del self._generators[next(frame for frame, own in list(self._generators.items()) if own is values)]
                self.get = self._variable.get
                if self._generators:  # asked afterwards, since another thread may be adding one
                    self.get = self._get_among_generators
        elif outer := self._outer.get():  # an abandoned block may be closed in another context than it ran in
            self._outer.set(outer[:-1])
            self._variable.set(outer[-1])

    def depth(self) -> int:
        """How many blocks are open."""
        return len(self._outer.get()) + len(self._own_values() or ())


def _current_task() -> Any:
    with suppress(KeyError, RuntimeError):  # there is no event loop
        return sys.modules["asyncio"].current_task()
    return None


def _owner(frame: Any) -> FrameType:
    """The frame whose `with` statement this is, past any context managers that wrap ours."""
    while frame.f_back and (frame.f_code.co_name in ("__enter__", "<genexpr>") or _is_driven(frame)):
        frame = frame.f_back
    return frame  # type: ignore[no-any-return]


def _is_driven(frame: Any) -> bool:
    """Whether the frame belongs to one of `_DRIVERS`, or is a generator that one of those is running."""
    while frame.f_back and frame.f_code.co_flags & _PAUSES:
        frame = frame.f_back
    return frame.f_globals.get("__name__") in _DRIVERS
