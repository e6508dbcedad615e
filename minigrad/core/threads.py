"""The lock and the FIFO queue by which threads take turns on state that compiled code overwrites in place.

`LOCK` is the mutual exclusion: native code, a write to such state and a random draw hold it. A user's code never runs
under it, so it cannot deadlock. In front of it is a queue, in which a jitted call keeps its place while it is traced or
calls a custom op back. That keeps a training loop from starving other threads, and makes whole calls take turns. But
the user's code may be waiting for the very thread that is behind it, so a call that is held up gets overtaken.
"""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from threading import get_ident
from types import CodeType
from typing import Any, TypeVar

from .cpython import running_code

R = TypeVar("R")

LOCK = threading.RLock()
# By thread, first come first; for one that waits, the lock that it sleeps on.
QUEUE: dict[int, "threading.Lock | None"] = {}
_SEEN: dict[int, None] = {}  # the threads that have ever had a turn
_POLL, _PATIENCE = 0.002, 250  # seconds, and how many of those a user's code may keep another thread waiting


class Overtaken(Exception):
    """This call lost its turn while a user's code ran, so other threads may have used its state and buffers."""


def in_turn(function: Callable[..., R], *args: Any) -> R:
    """Call `function(*args)` after the threads that queued first."""
    me = get_ident()
    if me in QUEUE:
        return function(*args)
    try:
        QUEUE[me] = _SEEN[me] = None
        if len(QUEUE) > 1:
            _wait(me)
        return function(*args)
    finally:
        QUEUE.pop(me, None)
        if QUEUE:
            _wake_first()


def exclusively(function: Callable[..., R], *args: Any) -> R:
    """Call `function(*args)` in turn and under `LOCK`. The function must not wait for another thread."""
    result: R = in_turn(locked, function, *args)
    return result


def locked(function: Callable[..., R], *args: Any) -> R:
    """Call `function(*args)` under `LOCK`. In Python 3.14, Ctrl-C at the start of a `with` would leave that held."""
    try:
        LOCK.acquire()
        return function(*args)
    finally:
        try:  # noqa: SIM105  (a signal could come in the call of `suppress`)
            LOCK.release()
        except RuntimeError:  # Ctrl-C has ended the wait for it
            pass


def has_turn() -> bool:
    return get_ident() in QUEUE


def is_threaded() -> bool:
    return len(_SEEN) > 1


def unlocked(function: Callable[..., R], *args: Any) -> R:
    """Call a user's code. If this thread holds `LOCK`, it lets go meanwhile; `Overtaken` if it loses its turn too."""
    depth = 0
    try:
        with suppress(RuntimeError):  # it is held no longer
            while True:
                LOCK.release()
                depth += 1
        result = function(*args)
    finally:
        for _ in range(depth):
            LOCK.acquire()
    if depth and not has_turn():
        raise Overtaken
    return result


def _wait(me: int) -> None:
    alarm = QUEUE[me] = threading.Lock()
    watched, polls = None, 0
    while me in (order := list(QUEUE))[1:]:
        if alarm.acquire(timeout=_POLL) or order[1] != me:
            continue
        with LOCK:  # so only the time in a user's code counts
            watched, polls = order[0], polls + 1 if watched == order[0] else 1
            if polls > _PATIENCE or _is_blocked(running_code(order[0])):
                QUEUE.pop(order[0], None)


def _is_blocked(stack: list[CodeType]) -> bool:
    """Whether a call stack waits for a thread, an event, a future or a queue, all of which end up in `threading`."""
    return not stack or stack[0].co_filename == threading.__file__


def is_running(thread: int, code: CodeType) -> bool:
    """Whether a thread is executing this code, and is not blocked."""
    with LOCK:
        stack = running_code(thread)
    return code in stack and not _is_blocked(stack)


def _wake_first() -> None:
    for alarm in list(QUEUE.values())[:1]:
        if alarm:
            with suppress(RuntimeError):  # it is awake
                alarm.release()


def _after_fork_in_child() -> None:
    for thread in QUEUE.keys() - {get_ident()}:
        del QUEUE[thread]
    LOCK.release()


if hasattr(os, "register_at_fork"):  # or the child could inherit half a step, or LLVM locked by a thread that it lacks
    os.register_at_fork(
        before=lambda: in_turn(LOCK.acquire), after_in_parent=LOCK.release, after_in_child=_after_fork_in_child
    )
