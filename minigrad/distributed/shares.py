"""What part of each batch a rank takes, and so how much its gradients count."""

import weakref
from fractions import Fraction
from typing import Any, ClassVar, Self

import numpy as np

from ..core import pytree
from ..core.op import Array
from ..tensors.tensor import Tensor
from . import job


class Share:
    """This rank's parts of the batches of a sharded epoch.

    Gradients do not say which batches they come from. So the epoch keeps this rank's fraction of each batch that they
    may come from, and there is a weight only if all those agree.
    """

    _under_way: ClassVar[dict["Share", None]] = {}  # the latest to give a batch comes last
    _carried: ClassVar[set[Fraction]] = set()  # of batches that ended an epoch amid an accumulation
    _may_be_kept: ClassVar[bool] = False  # whether an uneven part may be trained on after its epoch

    def __enter__(self) -> Self:
        self._fractions: set[Fraction] = set()  # of all batches so far
        self._fraction, self._examples = Fraction(), 0  # of the latest
        self._is_new = False  # whether there has been no average since the latest
        self._is_ahead = False  # whether a batch has ever come before the previous one was averaged
        self._is_averaged = False
        self._first: list[weakref.ref[Tensor]] | None = None
        return self

    def __exit__(self, *exception: object) -> None:
        self._under_way.pop(self, None)
        if self._is_new and self._is_ahead and self._is_averaged:
            self._carried.update(self._fractions)
        is_kept = self._is_new or self._is_ahead or any(each() is not None for each in self._first or ())
        if is_kept and any(each * _ranks() != 1 for each in self._fractions):
            Share._may_be_kept = True

    def part(self, indices: Array) -> Array:
        return np.array_split(indices, ranks.size)[ranks.rank] if (ranks := job.current()) else indices

    def give(self, batch: Any, examples: int, total: int) -> None:
        self._fraction, self._examples = Fraction(examples, total), examples
        self._fractions.add(self._fraction)
        self._is_ahead, self._is_new = self._is_ahead or self._is_new, True
        self._under_way[self] = self._under_way.pop(self, None)
        if self._first is None:  # if it outlives the epoch, something like `itertools.cycle` keeps the batches
            self._first = [weakref.ref(each) for each in pytree.flatten(batch)[0] if isinstance(each, Tensor)]

    @classmethod
    def weight(cls) -> int | None:
        """The size of the latest part; outside an epoch, 1. `None` if that might be the wrong weight."""
        if not (shares := list(cls._under_way)):
            return None if cls._may_be_kept else 1
        fractions = {*cls._carried}
        for share in [each for each in shares if each._is_new] or shares[-1:]:
            fractions |= share._fractions if share._is_ahead else {share._fraction}
        return shares[-1]._examples if len(fractions) == 1 else None

    @classmethod
    def note_average(cls) -> None:
        cls._carried.clear()
        for share in list(cls._under_way):
            share._is_new, share._is_averaged = False, True


def _ranks() -> int:
    return ranks.size if (ranks := job.current()) else 1
