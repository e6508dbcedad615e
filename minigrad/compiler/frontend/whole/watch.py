"""Watching a call to see whether it is closed: a function of its arguments and of state that guards can check."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from operator import is_
from types import FrameType
from typing import Any

import numpy as np

from ....autograd.modes import RECORDING
from ....autograd.trace import Trace
from ....core.errors import user_line
from ....core.graph import Graph
from ....core.handlers import is_under_handler
from ....core.op import Array, Effect, Op
from ....core.threads import LOCK, has_turn
from ....tensors import views
from ....tensors.tensor import Tensor
from ....transforms.staging import Recorder
from ..arguments import Arguments
from .arrays import Unsupported, is_data
from .guards import CONTENTS, LENGTH, Guards, same
from .lines import Lines
from .reachability import Reachable, hooks_of

_LARGEST_ARGUMENT = 1 << 26  # bytes of an array that are worth copying, to see whether the call writes to it


class _CallingBack(Trace):
    """Watches a custom op's method. Compiled code could not keep the tensors that it finds outside up to date."""

    gives_values = True

    def __init__(self, witness: "Witness") -> None:
        super().__init__(None)
        self._witness = witness

    def read(self, tensor: Tensor) -> Array:
        self._note_use(tensor)
        return tensor._value()

    def _note_use(self, tensor: Tensor, *details: Any, **more: Any) -> None:
        if not self.made(tensor):
            self._witness.refuse(f"a custom op uses a tensor from outside at {user_line()}")

    before_write = before_change = before_grad = escape = _note_use

    def note_effect(self, reason: str) -> None:
        self._witness.refuse(reason)


class Witness(Recorder):
    """A transaction that notes why, as far as tensors can tell, Python could not be skipped in a call."""

    gives_values = True
    denial: str | None = None
    on_new_state: Callable[[Any], None] = staticmethod(lambda optimizer: None)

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

    note_effect = refuse

    def suspend(self, reason: str, *, is_obstacle: bool = True) -> None:
        self.refuse(reason)

    def for_callback(self) -> Trace | None:
        return _CallingBack(self)

    def after_new_state(self, optimizer: Any) -> None:
        self.on_new_state(optimizer)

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


class Watch(Lines):
    """The lines of a jitted call, with its `Witness`. If the call runs `again`, a line that is new is `Unsupported`."""

    def __init__(self, function: Callable[..., Any], arguments: Arguments, witness: Witness) -> None:
        super().__init__(Reachable(), getattr(function, "__module__", None))
        self._arguments, self._witness, self._is_frozen = arguments, witness, False
        self._argument_guards, self._was_recording = Guards(), RECORDING.get()
        witness.on_new_state = self.reach.take_state_anew
        self.start_from({getattr(function, "__name__", type(function).__name__): function} | self._roots(function))

    def _roots(self, function: Callable[..., Any]) -> dict[str, Any]:
        """By name, the arguments through which the function can reach state."""
        roots, names = dict[str, Any](), getattr(getattr(function, "__code__", None), "co_varnames", ())
        for position, leaf in enumerate(self._arguments.leaves):
            is_named = self._arguments.structure is None and position < len(names)
            path = f"the argument {names[position] if is_named else position}"
            if isinstance(leaf, Tensor):
                roots |= hooks_of(path, leaf) | ({path: leaf} if getattr(leaf, "__dict__", None) else {})
                if hasattr(leaf, "__dict__"):
                    self._argument_guards.add(f"the attributes of {path}", LENGTH, vars(leaf))
            elif is_data(leaf) and leaf.nbytes <= _LARGEST_ARGUMENT:
                self._argument_guards.add(path, CONTENTS, leaf)
            else:
                roots[path] = leaf
        return roots | {f"the class of the argument {at}": type(x) for at, x in enumerate(self._arguments.records)}

    def deny(self, reason: str) -> None:
        self._witness.refuse(reason)

    def is_over(self) -> bool:
        return self._witness.denial is not None

    def again(self) -> AbstractContextManager[None]:
        self._is_frozen = True
        return self.followed()

    def _add(self, frame: FrameType, number: int | None) -> None:
        if self._is_frozen:
            raise Unsupported("it takes another branch")
        super()._add(frame, number)

    def why_open(self) -> str | None:
        """Why the call so far is not closed, if it is not."""
        if not self.is_over():
            changed = next(self._argument_guards.changes(), None)
            if reason := self.denial or self.first_change() or (changed and f"it changes {changed.path}"):
                self.deny(reason)
            elif RECORDING.get() != self._was_recording:
                self.deny("it leaves grad mode changed")
            elif is_rearranged(self._arguments):
                kinds = "dataclass, list or dict" if self._arguments.records else "list or dict"
                self.deny(f"it changes a {kinds} that it was given")
        return self._witness.denial


def is_rearranged(arguments: Arguments) -> bool:
    """Whether a list, dict or dataclass among the arguments has changed since they were flattened."""
    if arguments.structure is None:
        return False
    now = arguments.again()
    is_alike = all(map(same, now.leaves, arguments.leaves)) and all(map(is_, now.records, arguments.records))
    return now.structure != arguments.structure or not is_alike
