"""Following the lines of a user's code by `sys.settrace`, so that each one's reach is guarded before it runs."""

import dataclasses
import gc
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any

from ....autograd.trace import WATCH, NotClosed
from ....core import pytree
from ....core.cpython import stack
from ....core.errors import Place
from .bytecode import Line, lines_of
from .guards import Guards
from .reachability import Denial, Reachable

_OURS = ("minigrad", "numpy", "functools")  # the last is the module of a `partial`
_INSTALLED = (*[sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")], "<frozen")  # not shown
_FIELD_READERS = (pytree.fields_of.__code__, dataclasses.replace.__code__)  # read what no line names


class _Stop(BaseException):
    """Ends a function before a line that may have a side effect. No `except Exception` of the user's gets it."""


class Lines:
    """The lines that have run, and what they can `reach`. One that runs inside another's block tells that one too."""

    denial: str | None = None

    def __init__(self, reach: Reachable, package: Any = None) -> None:
        self.reach, self._packages = reach, ("__main__", _package(package))
        self._seen: dict[tuple[int, int | None], Any] = {}  # by the id of their code
        self._outer: Lines | None = None

    def deny(self, reason: str) -> None:
        self.denial = self.denial or reason

    def is_over(self) -> bool:
        """Whether there is no more to learn."""
        return self.denial is not None

    def start_from(self, roots: Mapping[str, Any]) -> None:
        self._denying(self.reach.start_from, roots)

    @contextmanager
    def followed(self) -> Iterator[None]:
        before, was_collecting = sys.gettrace(), gc.isenabled()
        self._outer = outer if isinstance(outer := getattr(before, "__self__", None), Lines) else None
        gc.disable()  # or finalizers would seem part of the call
        restore = WATCH.set(object())
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            WATCH.reset(restore)
            if sys.gettrace() in (self._on_call, None):
                sys.settrace(before)
            else:
                self.denial = self.denial or "a debugger took over"
            if was_collecting:
                gc.enable()

    def _denying(self, action: Callable[..., None], *arguments: Any, place: Place | None = None) -> None:
        self.reach.guards.place = place
        try:
            action(*arguments)
        except Denial as denial:
            self.deny(f"{denial} at {place}" if place else str(denial))
        except Exception as error:  # of an unusual object, which is no concern of the call's
            self.deny(f"its state cannot be searched ({error!r})")

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if self.is_over() and not self._outer:
            sys.settrace(None)
            return None
        return self._on_line if self._enter(frame) else None

    def _enter(self, frame: FrameType) -> bool:
        """Whether the frame's lines are to be followed."""
        code, is_wanted = frame.f_code, bool(self._outer and self._outer._enter(frame))
        if self.is_over():
            return is_wanted
        if code is _FIELD_READERS[0] or code is _FIELD_READERS[1]:
            self._denying(self.reach.read_fields, frame.f_locals[code.co_varnames[0]])
        if self.reach.has_reached(code):
            if (id(code), None) not in self._seen:
                self._denying(self.reach.enter, code)
                self._add(frame, None)
            return True
        if (package := _package(frame.f_globals.get("__name__"))) in self._packages and package not in _OURS:
            self.deny(f"it runs {code.co_qualname}, which it does not name")
        return is_wanted

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line":
            if self._outer:
                self._outer._on_line(frame, event, argument)
            is_new = (id(frame.f_code), frame.f_lineno) not in self._seen
            if is_new and not self.is_over() and self.reach.has_reached(frame.f_code):
                self._add(frame, frame.f_lineno)
        return self._on_line

    def _add(self, frame: FrameType, number: int | None) -> None:
        code = self._seen[id(frame.f_code), number] = frame.f_code
        own = (each for each in stack(frame) if not each.f_code.co_filename.startswith(_INSTALLED))
        shown = next((each for each in own if self.reach.has_reached(each.f_code)), frame)
        line, place = lines_of(code).get(number, Line()), Place(shown.f_code, shown.f_lineno)
        self._denying(self.reach.add_line, code, frame.f_globals, line, place=place)

    def first_change(self) -> str | None:
        change = next(self.reach.guards.changes(), None)
        return change and f"it changes {change.path}" + (f" at {change.place}" if change.place else "")


class _Trial(Lines):
    def deny(self, reason: str) -> None:
        super().deny(reason)
        raise _Stop


def run_if_closed(roots: Mapping[str, Any], action: Callable[[], Any]) -> tuple[Any, Guards]:
    """Call `action`, which runs the user's code among the `roots`. Gives its result, and guards on what that has read.

    Code that is not closed is stopped before it does anything that guards cannot undo, and `NotClosed` is raised.
    Either way, Python's state is as it was.
    """
    trial = _Trial(Reachable(is_for_one_run=True))
    try:
        try:
            trial.start_from(roots)
            with trial.followed():
                result = action()
        finally:
            trial.denial = trial.denial or trial.first_change()
            trial.reach.guards.restore()
    except _Stop:
        if trial._outer and trial._outer.denial and isinstance(trial._outer, _Trial):
            raise
    if trial.denial:
        raise NotClosed(trial.denial)
    return result, trial.reach.guards


def _package(name: Any) -> str:
    return str(name).partition(".")[0]
