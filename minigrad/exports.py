"""Gives public classes their public path, which is what pickles and error messages then name."""

from typing import Any


def claim_classes(namespace: dict[str, Any]) -> None:
    """Call with the `globals()` of a public module."""
    for name in namespace["__all__"]:
        if isinstance(item := namespace.get(name), type) and item.__module__.startswith("minigrad."):
            item.__module__ = namespace["__name__"]
