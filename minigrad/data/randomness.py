"""Random numbers for a dataset's code that depend on a seed alone, and not on the process or on earlier batches."""

import gc
import hashlib
import operator
import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .. import random as ours
from ..core.threads import exclusively
from ..tensors.tensor import wrap


def derived(*numbers: int) -> int:
    """A seed of 64 bits that is unrelated to that of any other numbers."""
    return int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest())


class _Global(NamedTuple):
    """How to reach one of the generators that the process shares."""

    get: Callable[[], Any]
    set: Callable[[Any], object]
    seed: Callable[[], object]


def _set_numpys(state: dict[str, Any]) -> None:
    if state["bit_generator"] == "MT19937":  # a list is several times as quick to take in
        state["state"]["key"] = state["state"]["key"].tolist()
    np.random.set_state(state)


def _globals(seed: int) -> list[_Global]:
    python: Any = random.random.__self__  # type: ignore[attr-defined]
    core: Any = super(random.Random, python)  # its methods in C
    set_gauss = partial(setattr, python, "gauss_next")
    found = [
        _Global(ours.get_state, ours.set_state, partial(ours.set_state, wrap(np.array(seed, np.uint64)))),
        _Global(partial(np.random.get_state, False), _set_numpys, partial(np.random.seed, seed >> 32)),
        _Global(core.getstate, core.setstate, partial(core.seed, seed)),
        _Global(partial(getattr, python, "gauss_next"), set_gauss, partial(set_gauss, None)),
    ]
    if torch := getattr(sys.modules.get("torch"), "default_generator", None):  # for torchvision's transforms
        found.append(_Global(torch.get_state, torch.set_state, partial(torch.manual_seed, derived(seed))))
    return found


class Streams:
    """Inside this block, the global generators give the numbers of `seed`. Afterwards they go on where they were.

    A later block starts over; or with `is_continued`, it goes on from the end of the last.
    """

    def __init__(self, seed: int, *, is_continued: bool = False) -> None:
        self._globals, self._is_continued = _globals(seed), is_continued
        self._inner: list[Any] = []

    def __enter__(self) -> None:
        # A thread that drew between a `get` and its `seed` would get those numbers again later. The lock keeps it
        # from ours, and no thread is switched to while `map` goes from one C function to the next.
        calls = [call for each in self._globals for call in (each.get, each.seed)]
        self._outer: list[Any] = exclusively(list, map(operator.call, calls))[::2]
        self._set(self._inner)

    def __exit__(self, *exception: object) -> None:
        if self._is_continued:
            self._inner = [each.get() for each in self._globals]
        self._set(self._outer)

    def _set(self, states: list[Any]) -> None:
        for each, state in zip(self._globals, states):
            each.set(state)


class CopiedGenerators:
    """All generators in a new worker. As copies, they would give the same numbers in each worker and each epoch."""

    def __init__(self) -> None:
        salts: dict[type, Callable[[Any], Any]] = {
            np.random.BitGenerator: lambda x: x.random_raw(),
            random.Random: lambda x: x.getrandbits(64),
            ours.Generator: lambda x: x.get_state().item(),
        }
        kinds = (*salts, np.random.RandomState)
        found: list[Any] = [
            x for x in gc.get_objects() if issubclass(type(x), kinds) and type(x) is not random.SystemRandom
        ]
        self._legacy = [x for x in found if isinstance(x, np.random.RandomState)]
        self._salted: list[tuple[Any, int]] = [
            (x, int(salt(x))) for x in found for kind, salt in salts.items() if isinstance(x, kind)
        ]

    def seed(self, seed: int) -> None:
        for legacy in self._legacy:  # drops the spare normal number of the last batch; its bit generator comes next
            legacy.seed(0)
        for generator, salt in self._salted:
            if isinstance(generator, np.random.BitGenerator):
                generator.state = type(generator)(derived(seed, salt)).state
            else:
                generator.seed(derived(seed, salt))
