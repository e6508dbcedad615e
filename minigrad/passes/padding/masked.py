"""A recurrent layer with a run-time number of steps."""

import numpy as np

from ...core.op import Array, Primitive, Spec
from ...ops.neural.loop import Loop


class Masked(Primitive, internal=True):
    """A loop over padded sequences. Its first operand is true for the leading steps, and the others give zeros."""

    loop: Loop

    def forward(self, taken: Array, *inputs: Array) -> tuple[Array, ...]:
        count, (states, sequences, fixed) = np.count_nonzero(taken), self.loop.split(inputs)
        results = self.loop(*states, *[x[:count] for x in sequences], *fixed)
        return tuple([np.concatenate([y, np.zeros_like(y, shape=(len(taken) - count, *y.shape[1:]))]) for y in results])

    def infer(self, taken: Spec, *inputs: Spec) -> tuple[Spec, ...]:
        return self.loop.infer(*inputs)
