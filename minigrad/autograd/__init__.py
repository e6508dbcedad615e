"""Reverse-mode differentiation: the tape, the backward pass, grad mode and `Trace`."""

from .allocator import keep_freed_memory

keep_freed_memory()
