"""Which of our functions stands in for which of NumPy's, when that is called on a tensor."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

IMPLEMENTATIONS: dict[Callable[..., Any], Callable[..., Any]] = {}


def implements(*originals: Callable[..., Any]) -> Callable[[Function], Function]:
    """Make the decorated function NumPy's `originals` for tensors."""

    def register(function: Function) -> Function:
        IMPLEMENTATIONS.update(dict.fromkeys(originals, function))
        return function

    return register
