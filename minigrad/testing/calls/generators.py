"""The random generators of Python, NumPy and PyTorch. Those of minigrad keep their state in tensors."""

import pickle
import random
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np


class Generators:
    """The global generators and those among some objects, with the states that they have now."""

    def __init__(self, objects: Iterable[Any]) -> None:
        shared = [random, np.random]
        if torch := sys.modules.get("torch"):
            shared += [torch.default_generator, *torch.cuda.default_generators]
        accessors = filter(None, map(_accessors, [*shared, *objects]))
        self._states = [(read, write, read()) for read, write in accessors]
        self._drawn = self._states

    def note_draws(self) -> None:
        """From now on, `rewind` only those that have been drawn from, as a rewind takes longer than many a function."""
        self._drawn = [(read, write, state) for read, write, state in self._states if _bytes(read()) != _bytes(state)]

    def rewind(self) -> None:
        for _, write, state in self._drawn:
            write(state)

    def restore(self) -> None:
        for _, write, state in self._states:
            write(state)


def _accessors(source: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    torch = sys.modules.get("torch")
    if source is random or type(source) is random.Random:
        return source.getstate, source.setstate
    if source is np.random or isinstance(source, np.random.RandomState):
        return partial(source.get_state, legacy=False), source.set_state
    if isinstance(source, np.random.Generator):
        return partial(getattr, source.bit_generator, "state"), partial(setattr, source.bit_generator, "state")
    return (source.get_state, source.set_state) if torch and isinstance(source, torch.Generator) else None


def _bytes(state: Any) -> bytes:
    return pickle.dumps(state.numpy() if hasattr(state, "numpy") else state)
