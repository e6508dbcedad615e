"""Other threads wait to write a function's state. Until its first call ends, that may be any tensor that it reads."""

from collections.abc import Sequence
from typing import Any

from ....autograd.trace import Trace
from ....core.op import Array
from ....tensors.tensor import Tensor

_FOR_NOW: Any = object()  # as `Tensor._is_state`, it counts as true. A write by the call puts `True` in its place


class Claims:
    """The tensors from outside that a first call has read, and that count as state until it ends."""

    def __init__(self) -> None:
        self._tensors: list[Tensor] = []

    def add(self, inputs: Sequence[Array], call: Trace) -> None:
        for x in inputs:
            if isinstance(x, Tensor) and not (x._is_state or call.made(x)):
                x._is_state = _FOR_NOW
                self._tensors.append(x)

    def release(self) -> None:
        """Give up those that the call has not written."""
        for tensor in self._tensors:
            if tensor._is_state is _FOR_NOW:
                tensor._is_state = False
