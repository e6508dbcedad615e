"""Context variables that a new thread does not inherit.

In free-threaded Python, a thread starts with a copy of its parent's context. A pool's worker that happened to start
under `no_grad`, or inside a trace, would stay so for life. A context that is passed on purpose, as to an asyncio task
or by `asyncio.to_thread`, keeps its values.
"""

import functools
import sys
from contextvars import Context, ContextVar, copy_context
from threading import Thread
from typing import Any, TypeVar

T = TypeVar("T")

_OURS: set[ContextVar[Any]] = set()


def context_variable(name: str, default: T) -> ContextVar[T]:
    _OURS.add(variable := ContextVar(name, default=default))
    return variable


def _without_ours() -> Context:
    context = Context()
    for variable, value in copy_context().items():
        if variable not in _OURS:
            context.run(variable.set, value)
    return context


if getattr(sys.flags, "thread_inherit_context", False):  # Python has no hook for this, and every op reads these
    _start = Thread.start
    Thread.start = functools.wraps(_start)(lambda self: _without_ours().run(_start, self))  # type: ignore[method-assign]
