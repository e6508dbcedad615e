"""What part of each batch a rank takes, and so how much its gradients count."""

from fractions import Fraction
from typing import Any, ClassVar, Self

import numpy as np

from ..autograd.modes import RECORDING
from ..core import pytree
from ..core.op import Array
from ..tensors.tensor import Tensor
from . import job

_LOST = vars(Tensor)["_lost"]


class Share:
    """This rank's parts of the batches of a sharded epoch.

    Gradients do not say which batches they come from, but a batch's tensors tell when they are used in grad mode.
    There is a weight only if this rank has the same fraction of all the batches that the gradients may come from.
    """

    _under_way: ClassVar[dict["Share", None]] = {}  # the latest to give a batch comes last
    # The fractions of other batches that were used since the last average:
    _kept: ClassVar[set[Fraction]] = set()  # after their turn, and since any loader's latest batch
    _carried: ClassVar[set[Fraction]] = set()  # in an epoch that ended amid an accumulation
    _left: ClassVar[set[Fraction]] = set()  # in any that ended; these matter only if no other batch was used

    def __enter__(self) -> Self:
        self._fractions: set[Fraction] = set()  # of all batches so far
        self._turn, self._fraction, self._examples = 0, Fraction(), 0  # of the latest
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

    def part(self, indices: Array) -> Array:
        return np.array_split(indices, ranks.size)[ranks.rank] if (ranks := job.current()) else indices

    def give(self, batch: Any, examples: int, total: int) -> Any:
        """The batch, with tensors that report their use."""
        if not job.current():
            return batch
        self._turn, self._fraction, self._examples = self._turn + 1, Fraction(examples, total), examples
        self._fractions.add(self._fraction)
        self._is_ahead, self._is_new = self._is_ahead or self._is_new, True
        self._under_way[self] = self._under_way.pop(self, None)
        self._kept.clear()
        if Tensor not in map(type, pytree.flatten(batch)[0]):  # nothing will report
            self.note_use(self._turn)
            return batch
        return pytree.map_leaves(lambda x: _Part(x, self, self._turn) if type(x) is Tensor else x, batch)

    def note_use(self, turn: int) -> None:
        if not RECORDING.get():
            return
        if turn == self._turn and self in self._under_way:
            self._is_used = self._was_used = True
        else:
            self._kept.update(self._fractions)

    @classmethod
    def weight(cls, ranks: int) -> int | None:
        """The size of the part in use, or 1 if all ranks count alike. `None` if that might be the wrong weight."""
        shares, fractions = [each for each in cls._under_way if each._is_used], cls._kept | cls._carried
        if not (shares or cls._kept):  # the gradients may come from what was made of a batch
            shares, fractions = list(cls._under_way), fractions | cls._left
        shares = [each for each in shares if each._is_new] or shares[-1:]
        for share in shares:
            fractions |= share._fractions if share._is_ahead else {share._fraction}
        if fractions <= {Fraction(1, ranks)}:
            return 1
        return shares[-1]._examples if shares and len(fractions) == 1 else None

    @classmethod
    def note_average(cls) -> None:
        for fractions in cls._kept, cls._carried, cls._left:
            fractions.clear()
        for share in list(cls._under_way):
            share._was_averaged |= share._was_used
            share._is_new = share._is_used = False


class _Part(Tensor):
    """A tensor of a sharded batch. Each use of a tensor's elements, under `jit` too, first asks for `_lost`."""

    __slots__ = ("_share", "_turn")

    def __init__(self, tensor: Tensor, share: Share, turn: int) -> None:
        self._data, self._edge, self._grad, self._sources = tensor._read(), tensor._edge, None, tensor._sources
        self._lost, self._is_state, self._born_in = None, False, tensor._born_in
        self._share, self._turn = share, turn

    def _noting_use(self) -> Any:
        self._share.note_use(self._turn)
        return _LOST.__get__(self)

    _lost: Any = property(_noting_use, _LOST.__set__)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor, *super().__reduce__()[1:]


_Part.__name__ = "Tensor"  # for `repr` and messages
