"""The exceptions and warnings that minigrad adds to Python's and NumPy's."""

import math
import os
import warnings
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np

from .cpython import frame_at

# NumPy's frames count as ours: its decorators and its dispatch lie between the user's and ours.
_OURS = tuple([os.path.dirname(path) + os.sep for path in (os.path.dirname(__file__), np.__file__)])


class AxisError(np.exceptions.AxisError, AssertionError):
    """An axis is out of range or repeated. Also a `ValueError`, an `IndexError` and an `AssertionError`."""


class GradientError(AssertionError):
    """`gradcheck` found a wrong gradient, or could not tell. `.report` has the details."""

    def __init__(self, report: Any) -> None:
        super().__init__(report)
        self.report = report


class FileFormatError(ValueError):
    """A file is damaged, too new, or of a kind that cannot be loaded."""


class JitError(RuntimeError):
    """`jit(fn, strict=True)` cannot compile `fn` without changing what it does."""


class JitWarning(UserWarning):
    """A jitted function runs eagerly, since compiling would change what it does; or it keeps being compiled."""


def out_of_memory(name: str, shape: tuple[int, ...], dtype: Any, *inputs: tuple[int, ...]) -> MemoryError:
    """The error for an op that ran out of memory. It names the largest shape, even if that is an input's."""
    largest = max([shape, *inputs], key=math.prod)
    work = "" if largest is shape else f"work on shape {largest}, toward "
    return MemoryError(f"{name}: out of memory for {work}a result of shape {shape} and type {dtype}")


def check_allocation(name: str, shape: tuple[int, ...], dtype: Any) -> None:
    """Refuse an array that cannot be allocated. Past its own limit, NumPy would raise a bare `ValueError`."""
    if type(count := math.prod(shape)) is int and count > 1 << 32:
        try:
            np.empty(shape, dtype)  # never touched, so it costs nothing
        except (MemoryError, ValueError):
            raise out_of_memory(name, shape, dtype) from None


def is_ours(code: CodeType) -> bool:
    return code.co_filename.startswith(_OURS)


def _user_frame() -> tuple[FrameType, int]:
    """The innermost frame outside this package, and its distance from our caller."""
    frame, depth = frame_at(1), 1
    while frame.f_back and is_ours(frame.f_code):
        frame, depth = frame.f_back, depth + 1
    return frame, depth


class Place(NamedTuple):
    code: CodeType
    line: int

    def __str__(self) -> str:
        return f"{self.code.co_filename}:{self.line}"


def user_place() -> Place:
    """Where the user's code called into minigrad."""
    frame, _ = _user_frame()
    return Place(frame.f_code, frame.f_lineno)


def user_line() -> str:
    """Where the user's code called into minigrad, as `file:line`."""
    return str(user_place())


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn, pointing at the user's line."""
    warnings.warn(message, category, stacklevel=_user_frame()[1])
