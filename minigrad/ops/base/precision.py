"""Decorators that declare a function's autocast policy. They take effect where the function is made public."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def low_precision(function: Function) -> Function:
    """Mark `function` to take and give the 16-bit type under autocast."""
    vars(function)["_precision"] = "low"
    return function


def full_precision(function: Function) -> Function:
    """Mark `function` to compute in float32 or wider under autocast."""
    vars(function)["_precision"] = "full"
    return function
