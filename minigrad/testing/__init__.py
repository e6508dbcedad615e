"""Tools for testing ops and their gradients."""

import typing as _typing
from importlib import import_module as _import_module

from .contract import check_op
from .watching import watch_gradients

__all__ = ["check_op", "watch_gradients"]  # and `strategies`, which a star import must not load: it needs Hypothesis

if _typing.TYPE_CHECKING:
    from . import strategies as strategies
else:

    def __getattr__(name: str) -> object:
        if name != "strategies":
            raise AttributeError(f"module 'minigrad.testing' has no attribute {name!r}")
        return _import_module(".strategies", __name__)
