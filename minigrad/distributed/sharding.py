"""Sharded batches: which shard a rank takes, and so the weight of its gradients."""

from fractions import Fraction
from typing import Any, ClassVar, Self

import numpy as np

from ..autograd.modes import RECORDING
from ..core import pytree
from ..core.op import Array
from ..tensors.tensor import Tensor
from . import job

_LOST = vars(Tensor)["_lost"]


class Shards:
    """This rank's shards of the batches of a sharded epoch.

    Gradients do not say which batches they come from, but a batch's tensors tell when they are used in grad mode.
    There is a weight only if this rank has the same fraction of all the batches that the gradients may come from.
    """

    _under_way: ClassVar[dict["Shards", None]] = {}  # the latest to give a batch comes last
    # The fractions of other batches that were used since the last average:
    _kept: ClassVar[set[Fraction]] = set()  # after their iteration, and since any loader's latest batch
    _carried: ClassVar[set[Fraction]] = set()  # in an epoch that ended amid an accumulation
    _left: ClassVar[set[Fraction]] = set()  # in any that ended; these matter only if no other batch was used

    def __enter__(self) -> Self:
        self._fractions: set[Fraction] = set()  # of all batches so far
        self._iteration, self._fraction, self._examples = 0, Fraction(), 0  # of the latest
        self._is_new = self._is_used = False  # whether a batch has come, or was used, since the last average
        self._is_ahead = False  # whether a batch has ever come before the previous one was averaged
        self._was_used = self._was_averaged = False
        return self

    def __exit__(self, *exception: object) -> None:
        self._under_way.pop(self, None)
        if self._is_new and self._is_ahead and self._was_averaged:
            self._carried.update(self._fractions)
        if (self._is_used and self._is_new) or (self._was_used and self._is_ahead):
            self._left.update(self._fractions)

    @staticmethod
    def part(indices: Array) -> Array:
        return np.array_split(indices, ranks.size)[ranks.rank] if (ranks := job.current()) else indices

    def give(self, batch: Any, examples: int, total: int) -> Any:
        """The batch, with tensors that report their use."""
        if not job.current():
            return batch
        self._iteration, self._fraction, self._examples = self._iteration + 1, Fraction(examples, total), examples
        self._fractions.add(self._fraction)
        self._is_ahead, self._is_new = self._is_ahead or self._is_new, True
        self._under_way[self] = self._under_way.pop(self, None)
        self._kept.clear()
        if Tensor not in map(type, pytree.flatten(batch, opens=pytree.never)[0]):  # nothing will report
            self.note_use(self._iteration)
            return batch
        return pytree.map_leaves(
            lambda x: _ShardTensor(x, self, self._iteration) if type(x) is Tensor else x, batch, opens=pytree.never
        )

    def note_use(self, iteration: int) -> None:
        if not RECORDING.get():
            return
        if iteration == self._iteration and self in self._under_way:
            self._is_used = self._was_used = True
        else:
            self._kept.update(self._fractions)

    @classmethod
    def weight(cls, ranks: int) -> int | None:
        """The size of the shard in use, or 1 if all ranks count alike. `None` if that might be the wrong weight."""
        active, fractions = [each for each in cls._under_way if each._is_used], cls._kept | cls._carried
        if not (active or cls._kept):  # the gradients may come from what was made of a batch
            active, fractions = list(cls._under_way), fractions | cls._left
        active = [each for each in active if each._is_new] or active[-1:]
        for shards in active:
            fractions |= shards._fractions if shards._is_ahead else {shards._fraction}
        if fractions <= {Fraction(1, ranks)}:
            return 1
        return active[-1]._examples if active and len(fractions) == 1 else None

    @classmethod
    def note_average(cls) -> None:
        for fractions in cls._kept, cls._carried, cls._left:
            fractions.clear()
        for shards in list(cls._under_way):
            shards._was_averaged |= shards._was_used
            shards._is_new = shards._is_used = False


class _ShardTensor(Tensor):
    """A tensor of a sharded batch. Each use of a tensor's elements, under `jit` too, first asks for `_lost`."""

    __slots__ = ("_shards", "_iteration")

    def __init__(self, tensor: Tensor, shards: Shards, iteration: int) -> None:
        self._data, self._edge, self._grad, self._sources = tensor._read(), tensor._edge, None, tensor._sources
        self._lost, self._is_state, self._born_in = None, False, tensor._born_in
        self._shards, self._iteration = shards, iteration

    def _noting_use(self) -> Any:
        self._shards.note_use(self._iteration)
        return _LOST.__get__(self)

    _lost: Any = property(_noting_use, _LOST.__set__)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor, *super().__reduce__()[1:]


_ShardTensor.__name__ = "Tensor"  # for `repr` and messages
