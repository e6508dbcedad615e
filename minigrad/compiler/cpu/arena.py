"""The working memory of compiled programs. They run one at a time, so all but those that call back share one arena."""

import weakref
from typing import Any

import numpy as np

from .runner import ARENA


class Arena:
    """Memory for the largest of its users, each of which holds it among its `own_arrays`, and alone keeps it alive."""

    def __init__(self) -> None:
        self._needs = weakref.WeakKeyDictionary[Any, int]()

    def lend(self, program: Any, size: int, alignment: int) -> None:
        """Give a new program memory. A run that is under way keeps what it started with."""
        needs = dict(self._needs)
        memory = next((each.own_arrays[ARENA] for each in needs), None)
        needs[program] = size
        if memory is None or len(memory) != max(needs.values()):
            raw = np.zeros(max(needs.values()) + alignment, np.uint8)
            memory = raw[-raw.ctypes.data % alignment :][: len(raw) - alignment]
        self._needs[program] = size
        for each in needs:
            each.own_arrays[ARENA] = memory


SHARED = Arena()
