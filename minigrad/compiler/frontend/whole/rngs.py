"""Random generators from outside minigrad. Compiled code cannot draw from them, so a trace must notice a draw."""

import random
import sys
from collections.abc import Callable, Iterable
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np


class Generators:
    """Random generators to watch, the global ones among them, each with its state before the trace."""

    def __init__(self) -> None:
        self._watched: dict[str, tuple[Callable[[], Any], Any]] = {}
        self.add("random", random.getstate)
        self.add("np.random", _numpy_state)

    def add(self, path: str, read: Callable[[], Any]) -> None:
        self._watched[path] = read, _comparable(read())

    def used(self) -> str | None:
        """The path of a generator that has been drawn from since it was added."""
        return next((path for path, (read, state) in self._watched.items() if _comparable(read()) != state), None)


def state_reader(item: Any) -> Callable[[], Any] | None:
    """For a random generator of Python or NumPy, a function that gives its state."""
    if isinstance(item, random.Random) and not isinstance(item, random.SystemRandom):
        return item.getstate
    if type(item).__module__.startswith("numpy.random"):
        if hasattr(item, "get_state"):
            return partial(item.get_state, legacy=False)
        if hasattr(item, "bit_generator"):
            return lambda: item.bit_generator.state
    return None


def makes_generator(item: Any, attributes: Iterable[str]) -> bool:
    """Whether this path leads to NumPy's `default_rng`. One that is made inside a call leaves no state to compare."""
    for name in attributes:
        if isinstance(item, ModuleType) and item.__name__ in ("numpy", "numpy.random"):
            item = getattr(item, name, None)
    return item is not None and item is getattr(sys.modules.get("numpy.random"), "default_rng", None)


def _numpy_state() -> Any:
    module = sys.modules.get("numpy.random")
    return module and module.get_state(legacy=False)


def _comparable(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _comparable(part) for key, part in state.items()}
    return state.tobytes() if isinstance(state, np.ndarray) else state
