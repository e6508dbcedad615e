"""How an array lies in memory, and copies that lie the same way."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...core.op import Array


class Strides(NamedTuple):
    """In elements: the step along each axis, and the unused room in front."""

    steps: tuple[int, ...]
    offset: int = 0

    @classmethod
    def in_order(cls, shape: Sequence[int], axes: Sequence[int], step: int = 1, offset: int = 0) -> "Strides":
        """With these axes from the outermost to the innermost. The array is broadcast along any others."""
        steps = [0] * len(shape)
        for axis in reversed(axes):
            steps[axis], step = step, step * shape[axis]
        return cls(tuple(steps), offset)

    def overlaps(self, shape: Sequence[int]) -> bool:
        """Whether two elements may share a place, as in a broadcast or in sliding windows."""
        axes = sorted((abs(step), size) for step, size in zip(self.steps, shape) if size > 1)
        return any(step <= sum(s * (n - 1) for s, n in axes[:at]) for at, (step, _) in enumerate(axes))

    def view(self, array: Array) -> Array:
        """A copy that lies this way, in the buffer `.base`. Of elements that share a place, the last one wins."""
        ends = [step * (size - 1) for step, size in zip(self.steps, array.shape)]
        start = self.offset - sum(end for end in ends if end < 0)
        buffer, width = np.zeros(self.offset + sum(map(abs, ends)) + 1, array.dtype), array.itemsize
        view = np.ndarray(array.shape, array.dtype, buffer, start * width, [step * width for step in self.steps])
        view[...] = array
        return view


def laid_out(array: Array, strides: Strides | None) -> Array:
    """A copy with these strides; or a contiguous one, where elements that would share a place differ."""
    if strides and array.size and (view := strides.view(array)).tobytes() == array.tobytes():
        return view
    return array.copy()
