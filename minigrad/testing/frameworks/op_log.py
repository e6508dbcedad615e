"""Logging the ops of minigrad code, the parameters that it reads, and where it cuts the tape."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ...autograd.custom_rules import OpaqueBackward, as_applied
from ...autograd.modes import RECORDING, holding
from ...autograd.trace import TRACE, Trace
from ...core import pytree
from ...core.devices import is_array
from ...core.errors import user_line
from ...core.op import Array, Op, Primitive
from ...tensors.tensor import Tensor, independent
from ...tensors.transfer import Transfer
from .base import Use, is_inexact


class OpWatch(Trace):
    """A trace that tells `note` of each op that is applied to real data."""

    is_observer = True

    def __init__(self, note: Callable[[Use], None]) -> None:
        super().__init__(TRACE.get())
        self._note = note
        self._running: Op | None = None

    def is_wanted(self, op: Op) -> bool:
        return not isinstance(op, Primitive | OpaqueBackward)

    def intercept(self, op: Op, inputs: Sequence[Array]) -> Any:
        is_real = all(is_array(x._data) for x in inputs if isinstance(x, Tensor))
        if op is self._running or not is_real or not self.is_wanted(op):
            return super().intercept(op, inputs)
        self._note(use := self._use(op, inputs))
        outer, self._running = self._running, op
        try:
            result = op(*inputs)
        finally:
            self._running = outer
        if len(floats := list(filter(is_inexact, pytree.flatten(result)[0]))) > 1 and use.needed and use.is_custom:
            for at, y in enumerate(floats):
                y.register_hook(partial(lambda at, grad: use.reached.add(at), at))
        return result

    def _use(self, op: Op, inputs: Sequence[Array]) -> Use:
        kept = [independent(x) if isinstance(x, Tensor) else x for x in inputs]
        needed = [x for x in kept if isinstance(x, Tensor) and x.requires_grad and RECORDING.get()]
        name, settings = (op.op if isinstance(op, OpaqueBackward) else op)._name, op._settings
        function = _Applied(op, settings) if op._is_custom else op
        return Use(
            name,
            f"{name}.backward",
            user_line(),
            function,
            kept,
            needed,
            op._is_custom,
            repr(settings) if op._is_custom else "",
        )


class _Applied:
    """An op with the settings that it had, which its owner may have changed since."""

    def __init__(self, op: Op, settings: tuple[Any, ...]) -> None:
        self.op, self._settings, self.forward = op, settings, op.forward

    def __call__(self, *inputs: Array) -> Any:
        return as_applied(self.op, self._settings)(*inputs)


class OpLog(OpWatch):
    """A trace that logs the ops that gradients flow through, the tensors that are read, and where the tape is cut."""

    is_observer = False

    def __init__(self) -> None:
        self.uses: list[Use] = []
        self.outside: dict[Tensor, None] = {}
        self.cuts: list[str] = []
        self._lines: dict[int, str] = {}
        super().__init__(self._keep)

    def _keep(self, use: Use) -> None:
        op = getattr(use.function, "op", use.function)
        # An opaque rule is an op of its own, but it is the op that ran earlier that the user has called.
        use.line = self._lines.get(id(op.op), use.line) if isinstance(op, OpaqueBackward) else use.line
        self._lines.setdefault(id(op), use.line)
        if use.needed:
            self.uses.append(use)

    def is_wanted(self, op: Op) -> bool:
        return op._differentiable and op._name != "detach" and not isinstance(op, Transfer)

    def read(self, tensor: Tensor) -> Array:
        if not self.made(tensor):
            self.outside[tensor] = None
        return super().read(tensor)

    def intercept(self, op: Op, inputs: Sequence[Array]) -> Any:
        if op._name == "detach" and any(isinstance(x, Tensor) and x.requires_grad for x in inputs):
            self.cuts.append(f".detach() at {user_line()}")
        return super().intercept(op, inputs)

    def escape(self, tensor: Tensor, how: str) -> None:
        self.read(tensor)
        if tensor.requires_grad:
            self.cuts.append(f"{how} at {user_line()}")
        super().escape(tensor, how)


def logged(run: Callable[[], Any]) -> tuple[OpLog, Any]:
    with holding(TRACE, log := OpLog()):
        return log, run()
