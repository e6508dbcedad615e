"""Logging the ops of a minigrad function, in a run without side effects."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...autograd.modes import RECORDING, holding
from ...autograd.trace import TRACE, Trace
from ...core.devices import is_array
from ...core.errors import user_line
from ...core.op import Array, Op
from ...tensors.tensor import Tensor, independent
from ...tensors.transactions import sandbox
from ...tensors.transfer import Transfer


class Use(NamedTuple):
    """One op as it was called. The inputs that a gradient flows to require one."""

    op: Op
    inputs: list[Array]
    line: str


class OpLog(Trace):
    """A trace that logs the ops that gradients flow through, the parameters they reach, and where the tape is cut."""

    def __init__(self) -> None:
        super().__init__(TRACE.get())
        self.uses: list[Use] = []
        self.parameters: dict[Tensor, None] = {}
        self.cuts: list[str] = []

    def read(self, tensor: Tensor) -> Array:
        if tensor.requires_grad and tensor.is_leaf and not self.made(tensor):
            self.parameters[tensor] = None
        return super().read(tensor)

    def intercept(self, op: Op, inputs: Sequence[Array]) -> Any:
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        if any(x.requires_grad for x in tensors) and all(is_array(x._data) for x in tensors):
            if op._name == "detach":
                self.cuts.append(f".detach() at {user_line()}")
            elif op._differentiable and RECORDING.get() and not isinstance(op, Transfer):
                self.uses.append(Use(op, [independent(x) if isinstance(x, Tensor) else x for x in inputs], user_line()))
        return super().intercept(op, inputs)

    def escape(self, tensor: Tensor, how: str) -> None:
        if tensor.requires_grad:
            self.read(tensor)
            self.cuts.append(f"{how} at {user_line()}")
        super().escape(tensor, how)


def logged_ops(run: Callable[[], object]) -> OpLog:
    with sandbox(), holding(TRACE, log := OpLog()):
        run()
    return log
