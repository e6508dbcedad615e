"""Proxies, which share the attributes of an object and override some of its special methods."""

from typing import Any, TypeVar

T = TypeVar("T")


def proxy(original: T, **methods: Any) -> T:
    """An instance of a new subclass with these `methods`, whose `__dict__` is that of `original`."""
    kind: Any = type(original)
    # The class's own `__init_subclass__` is skipped, since it may register subclasses.
    quiet = type("Proxy", (), {"__module__": kind.__module__, "__slots__": (), "__init_subclass__": lambda _: None})
    subclass = type(kind)(kind.__name__, (quiet, kind), {"__module__": kind.__module__, **methods})
    result: T = object.__new__(subclass)
    object.__setattr__(result, "__dict__", vars(original))
    return result
