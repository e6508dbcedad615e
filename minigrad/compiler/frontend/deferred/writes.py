"""The changes to tensors that a deferred call has recorded along with one segment."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any
from weakref import ref

from ....tensors.tensor import Tensor
from .paths import Slot
from .segment import Pending, Segment

_data_of = attrgetter("_data")


class Writes:
    """Which inputs of a segment its results replace, and how to undo what came after an op that turns out to fail.

    It holds tensors weakly and arrays by their ids, since an array that is held can be neither dropped nor overwritten.
    """

    __slots__ = ("_segment", "_replaced", "_undo_log")

    def __init__(self, segment: Segment) -> None:
        self._segment = segment
        self._replaced: list[tuple[ref[Tensor], int]] = []
        self._undo_log: list[tuple[int, ref[Tensor], str, Any]] = []  # each entry with the number of ops before it

    def note_write(self, tensor: Tensor) -> None:
        old = tensor._data
        self._replaced.append((ref(tensor), id(old.array if type(old) is Pending else old)))

    def note_writes(self, tensors: Sequence[Tensor]) -> None:
        self._replaced += zip(map(ref, tensors), map(id, map(_data_of, tensors)))

    def replacements(self) -> dict[Slot, int]:
        """For each result that has taken the place of an input, the position of that."""
        segment, found = self._segment, {}
        for alive, old in self._replaced:
            new = getattr(alive(), "_data", None)
            if type(new) is Pending and new.segment is segment and old in segment.positions:
                found[new.slot] = segment.positions[old]
        return found

    def save(self, tensor: Tensor, attribute: str) -> None:
        segment, old = self._segment, getattr(tensor, attribute)
        if type(old) is Pending and old.segment is segment:
            old = old.slot
        elif (position := segment.positions.get(id(old.array if type(old) is Pending else old))) is not None:
            old = segment.inputs[position]
        self._undo_log.append((segment.step.count, ref(tensor), attribute, old))

    def saved_slots(self) -> list[Slot]:
        return [old for _, _, _, old in self._undo_log if type(old) is Slot]

    def undo_after_failure(self) -> list[Tensor]:
        """Restore what eager mode would not have come to change. Gives the tensors whose values are restored."""
        failure, restored = self._segment.failure, []
        for count, alive, attribute, old in reversed(self._undo_log):
            if failure and count >= failure.number and (tensor := alive()) is not None:
                setattr(tensor, attribute, failure.values[old] if type(old) is Slot else old)
                restored += [tensor] if attribute == "_data" else []
        return restored
