"""Watching a call to see whether it is closed: a function of its arguments and of state that guards can check."""

import gc
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np

from ....core.cpython import stack
from ....core.errors import Place, user_line
from ....core.graph import Graph
from ....core.op import Array, Effect, Op
from ....core.threads import LOCK, has_turn
from ....tensors import views
from ....tensors.tensor import Tensor
from ....transforms.staging import Recorder
from ..arguments import Arguments
from ..handlers import is_under_handler
from .arrays import Unsupported, is_data
from .bytecode import Line, lines_of
from .guards import CONTENTS, Guards, same
from .reachability import Denial, Reachable, hooks_of

_OURS = ("minigrad", "numpy")
_INSTALLED = (*[sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")], "<frozen")  # not shown
_LARGEST_ARGUMENT = 1 << 26  # bytes of an array that are worth copying, to see whether the call writes to it


class Witness(Recorder):
    """A transaction that notes why, as far as tensors can tell, Python could not be skipped in a call."""

    gives_values = True
    denial: str | None = None

    def __init__(self, caller: FrameType) -> None:
        super().__init__(Graph())
        self._caller = caller

    @property
    def is_watching(self) -> bool:
        return self.denial is None and "held" in vars(self)

    def is_alone(self) -> bool:
        """Whether no other thread has built on the call's writes, so that they can be undone."""
        with LOCK:
            self.catch_up()
            return has_turn() or not any(held.is_contested for held in self.held.values())

    def refuse(self, reason: str) -> None:
        self.denial = self.denial or reason

    note_effect = suspend = postpone = refuse

    def intercept(self, op: Op, inputs: Sequence[Array]) -> Any:
        if self.denial is None and op._effect > Effect.NONE and is_under_handler(self._caller):
            self.refuse(f"it may catch an error of {op._name} at {user_line()}")

    def escape(self, tensor: Tensor, how: str) -> None:
        if not self.made(tensor) or type(tensor._data) is not np.ndarray:
            self.refuse(f"it needs a value for {how} at {user_line()}")

    def before_write(self, tensor: Tensor) -> None:
        super().before_write(tensor)
        if not self.made(tensor) and views.would_lose(tensor):
            self.refuse(f"it writes to a view of a tensor from outside at {user_line()}")


class Watch:
    """Follows the lines of the user's code that a call runs, by `sys.settrace`, and has each one's reach guarded."""

    def __init__(self, function: Callable[..., Any], arguments: Arguments, witness: Witness) -> None:
        self.reach, self.witness, self._arguments = Reachable(), witness, arguments
        self._function, self._packages = function, ("__main__", _package(getattr(function, "__module__", None)))
        self._lines: dict[tuple[int, int | None], Any] = {}  # those that have run, by the id of their code
        self._array_guards = Guards()
        self._is_frozen = False

    def _roots(self) -> dict[str, Any]:
        """By name, the function and those arguments through which it can reach state."""
        roots: dict[str, Any] = {getattr(self._function, "__name__", type(self._function).__name__): self._function}
        names = getattr(getattr(self._function, "__code__", None), "co_varnames", ())
        for position, leaf in enumerate(self._arguments.leaves):
            is_named = self._arguments.structure is None and position < len(names)
            path = f"the argument {names[position] if is_named else position}"
            if isinstance(leaf, Tensor):
                roots |= hooks_of(path, leaf) | ({path: leaf} if getattr(leaf, "__dict__", None) else {})
            elif is_data(leaf) and leaf.nbytes <= _LARGEST_ARGUMENT:
                self._array_guards.add(path, CONTENTS, leaf)
            else:
                roots[path] = leaf
        return roots

    @contextmanager
    def running(self, *, again: bool = False) -> Iterator[None]:
        """Watch a block. If it runs the call `again`, any line that the first run did not is `Unsupported`."""
        self._is_frozen, was_collecting = again, gc.isenabled()
        if not again:
            self._denying(self.reach.start_from, self._roots())
        gc.disable()  # or finalizers would seem part of the call
        sys.settrace(self._on_call if again or self.witness.denial is None else None)
        try:
            yield
        finally:
            if sys.gettrace() == self._on_call:
                sys.settrace(None)
            else:
                self.witness.refuse("a debugger took over")
            if was_collecting:
                gc.enable()

    def _denying(self, action: Callable[..., None], *arguments: Any, place: Place | None = None) -> None:
        self.reach.guards.place = place
        try:
            action(*arguments)
        except Denial as denial:
            self.witness.refuse(f"{denial} at {place}" if place else str(denial))
        except Exception as error:  # of an unusual object, which is no concern of the call's
            self.witness.refuse(f"its state cannot be searched ({error!r})")

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        code = frame.f_code
        if self.witness.denial and not self._is_frozen:
            sys.settrace(None)
        elif self.reach.has_reached(code):
            if (id(code), None) not in self._lines:
                self._denying(self.reach.enter, code)
                self._add_line(frame, None)
            return self._on_line
        elif (package := _package(frame.f_globals.get("__name__"))) in self._packages and package not in _OURS:
            self.witness.refuse(f"it runs {code.co_qualname}, which it does not name")
        return None

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line" and (id(frame.f_code), frame.f_lineno) not in self._lines:
            self._add_line(frame, frame.f_lineno)
        return self._on_line

    def _add_line(self, frame: FrameType, number: int | None) -> None:
        if self._is_frozen:
            raise Unsupported("it takes another branch")
        code = self._lines[id(frame.f_code), number] = frame.f_code
        if self.witness.denial is None:
            own = (each for each in stack(frame) if not each.f_code.co_filename.startswith(_INSTALLED))
            shown = next((each for each in own if self.reach.has_reached(each.f_code)), frame)
            line, place = lines_of(code).get(number, Line()), Place(shown.f_code, shown.f_lineno)
            self._denying(self.reach.add_line, code, frame.f_globals, line, place=place)

    def denial(self) -> str | None:
        """Why the call so far is not closed, if it is not."""
        if self.witness.denial is None:
            given = self._arguments
            for change in [*self.reach.guards.changes(), *self._array_guards.changes()][:1]:
                self.witness.refuse(f"it changes {change.path}" + (f" at {change.place}" if change.place else ""))
            if is_rearranged(given):
                self.witness.refuse("it changes a list or dict that it was given")
        return self.witness.denial


def is_rearranged(arguments: Arguments) -> bool:
    """Whether a list or a dict among the arguments has changed since they were flattened."""
    if arguments.structure is None:
        return False
    now = Arguments.of(arguments.args, arguments.kwargs)
    return now.structure != arguments.structure or not all(map(same, now.leaves, arguments.leaves))


def _package(name: Any) -> str:
    return str(name).partition(".")[0]
