"""`Loop`: a recurrence over time as one op, defined by a single step."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from ...core.op import Array, Fused, Spec
from ...core.sizes import Size
from ...core.verification import require
from ..arrays.shape import Concatenate
from ..base.operands import Stack


class Loop(Fused, family=True):
    """A scan over time. The inputs are the initial states, then time-major sequences, then loop invariants.

    `step(*states, *items, *fixed)` gives a tuple that starts with the new states, and the results are its entries
    stacked in the order of the sequences. `step` is written in other ops, so it runs on arrays and tensors.
    A loop needs no `backward`: without one, it is unrolled when the tape has to record it.
    """

    reverse: bool  # whether it goes from the last item to the first
    _states: ClassVar[int]
    _sequences: ClassVar[int]
    _biases: ClassVar[tuple[int, ...]] = ()  # which of the fixed operands are vectors; the others are matrices
    _is_decomposition_verified = False

    if TYPE_CHECKING:
        step: ClassVar[Callable[..., tuple[Array, ...]]]

    def split(self, inputs: Sequence[Array]) -> tuple[Sequence[Array], Sequence[Array], Sequence[Array]]:
        """The states, the sequences and the fixed operands."""
        end = self._states + self._sequences
        return inputs[: self._states], inputs[self._states : end], inputs[end:]

    def _length(self, inputs: Sequence[Array]) -> int:
        shapes = [x.shape for x in self.split(inputs)[1]]
        if not all(shape and shape[0] == shapes[0][0] > 0 for shape in shapes):
            raise ValueError(f"{self._name}: sequences of shapes {shapes} must have one length, of at least 1")
        return shapes[0][0]  # type: ignore[no-any-return]

    def _times(self, length: int) -> range:
        return range(length)[:: -1 if self.reverse else 1]

    def _steps(self, inputs: Sequence[Array]) -> Iterator[tuple[int, tuple[Array, ...]]]:
        states, sequences, fixed = self.split(inputs)
        for time in self._times(self._length(inputs)):
            entries = self.step(*states, *[x[time] for x in sequences], *fixed)
            states = entries[: self._states]
            yield time, entries

    def forward(self, *inputs: Array) -> tuple[Array, ...]:
        length, results = self._length(inputs), list[Array]()
        for time, entries in self._steps(inputs):
            results = results or [np.empty_like(x, shape=(length, *x.shape), order="C") for x in entries]
            for result, entry in zip(results, entries):
                result[time] = entry
        return tuple(results)

    def decompose(self, *inputs: Array) -> tuple[Array, ...]:
        steps = [entries for _, entries in self._steps(inputs)]
        return tuple([Stack(0)(*parts) for parts in zip(*(steps[::-1] if self.reverse else steps))])

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        length, (states, sequences, fixed) = self._length(inputs), self.split(inputs)
        items = [Spec(x.shape[1:], x.dtype) for x in sequences]
        batch = [size for size in states[0].shape[:1] if type(size) is Size]  # if dynamic, it is tried with one example
        trial = [Spec((1,) * len(batch) + x.shape[len(batch) :], x.dtype) for x in (*states, *items)]
        entries = self.step(*[np.zeros(x.shape, x.dtype) for x in (*trial, *fixed)])
        return tuple([Spec((length, *batch, *x.shape[len(batch) :]), x.dtype) for x in entries])

    def last(self, result: Array) -> Array:
        """The entry of `result` from the time step that ran last."""
        return result[0 if self.reverse else -1]

    def before(self, first: Array, result: Array) -> Array:
        """The state from which each step started, given the first one and the stacked new ones."""
        return Concatenate(0)(*((result[1:], first[None]) if self.reverse else (first[None], result[:-1])))

    def _check_sizes(self, *inputs: Spec) -> None:
        states, sequences, fixed = self.split([x.shape for x in inputs])
        is_flat = all(len(x) == 2 for x in states) and all(len(x) == 3 for x in sequences)
        batches = {x[:1] for x in states} | {x[1:2] for x in sequences}
        weights = all(len(x) == (1 if at in self._biases else 2) for at, x in enumerate(fixed))
        require(is_flat and weights and len(batches) == 1, "matrices for one batch")
