"""Marks by which a function declares its autocast policy. They take effect where it is made public."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def low_precision(function: Function) -> Function:
    """Under autocast, it takes and gives the 16-bit type."""
    vars(function)["_precision"] = "low"
    return function


def full_precision(function: Function) -> Function:
    """Under autocast, it computes in float32 at least."""
    vars(function)["_precision"] = "full"
    return function
