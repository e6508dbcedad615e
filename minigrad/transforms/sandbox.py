"""Running a function so that it leaves no mark on tensors."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..autograd.modes import RECORDING, TRACE, Trace, holding
from ..tensors.tensor import Tensor


class Sandbox(Trace):
    """Undoes every write to an outside tensor. The random generators keep their state in tensors too."""

    def __init__(self) -> None:
        super().__init__(TRACE.get())
        self._found: dict[Tensor, tuple[Any, ...]] = {}

    def before_write(self, tensor: Tensor) -> None:
        if not self.made(tensor):
            self._found.setdefault(tensor, (tensor._data, tensor._edge, tensor._grad))
        super().before_write(tensor)

    def before_grad(self, tensor: Tensor, *, writing: bool) -> None:
        self.before_write(tensor)

    def before_change(self, tensor: Tensor, what: str) -> None:
        self.before_write(tensor)

    @contextmanager
    def running(self, replacements: Mapping[Tensor, Tensor]) -> Iterator[None]:
        """Meanwhile, some outside tensors have the value and history of others."""
        try:
            for tensor, new in replacements.items():
                self.before_write(tensor)
                tensor._data, tensor._edge = new._data, new._edge
                self.after_write(tensor)
            with holding(TRACE, self), holding(RECORDING, True):
                yield
        finally:
            for tensor, state in self._found.items():
                tensor._data, tensor._edge, tensor._grad = state
                self.after_write(tensor)
            self._found.clear()  # tensors made meanwhile keep the sandbox alive
