"""Reverse-mode differentiation: the tape, the backward pass, grad mode and `Trace`."""

from typing import TYPE_CHECKING

from ..core.exports import no_such_name
from .allocator import keep_freed_memory

keep_freed_memory()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        raise no_such_name(__name__, name)
