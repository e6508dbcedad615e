"""Bounding the memory of the trie: a branch that was recorded for new sizes goes again, unless those come back."""

from collections import deque
from typing import Any

# In kilobytes. An op takes about one, and its constants and index tables may take far more.
_ON_TRIAL, _KEPT = 20_000, 150_000


class SizeBranch:
    """The part of the trie behind a step at which a call had new sizes."""

    kilobytes = 0
    is_reused = False

    def __init__(self, siblings: dict[Any, Any], key: Any) -> None:
        self.siblings, self.key = siblings, key

    def drop(self) -> None:
        """Its steps refer to each other, so their programs would otherwise wait for a full garbage collection."""
        steps = [self.siblings.pop(self.key, None)]
        for step in steps:  # grows as it goes
            if step:
                steps += step.next.values()
                step.next, step.runner = {}, None


class SizeBranches:
    """The latest such branches, and a count of the older ones that are kept."""

    def __init__(self) -> None:
        self._on_trial, self._kept = deque[SizeBranch](), 0

    def add(self, branch: SizeBranch) -> None:
        while sum([each.kilobytes for each in self._on_trial]) > _ON_TRIAL:
            oldest = self._on_trial.popleft()
            if oldest.is_reused and self._kept < _KEPT:
                self._kept += oldest.kilobytes
            else:
                oldest.drop()
        self._on_trial.append(branch)
