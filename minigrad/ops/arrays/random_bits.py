"""Counter-based random bits. Number `i` of a stream is SplitMix64's hash of `origin + i * GAMMA`."""

import math

import numpy as np

from ...core import dtypes
from ...core.devices import on_device
from ...core.dtypes import DType
from ...core.op import Array, Fused, Shape, Spec
from ...core.verification import require
from ..base.operands import cast

GAMMA = 0x9E3779B97F4A7C15
WORD = 1 << 64
_BLOCK = 1 << 13  # words that are hashed at a time, so that they stay in the cache


def mix(z: Array) -> Array:
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


class Draws(Fused):
    """The top `digits` bits of each number that follows a position in the stream."""

    shape: Shape
    digits: int
    _differentiable = False
    _is_decomposition_verified = False

    def forward(self, start: Array) -> Array:
        if on_device(start):
            words = start + np.arange(1, math.prod(self.shape) + 1, dtype=np.uint64, like=start) * GAMMA
            return (mix(words) >> (64 - self.digits)).astype(self.infer(start).dtype).reshape(self.shape)
        out = np.empty(self.shape, self.infer(start).dtype)
        offsets, flat = _offsets(min(out.size, _BLOCK)), out.reshape(-1)
        for at in range(0, out.size, _BLOCK):
            words = offsets[: out.size - at] + (int(start) + at * GAMMA) % WORD
            flat[at : at + _BLOCK] = mix(words) >> (64 - self.digits)
        return out

    def decompose(self, start: Array) -> Array:
        # By row and column, which keeps the constants of compiled code small.
        rows, columns = math.prod(self.shape[:-1]), math.prod(self.shape[-1:])
        firsts = start + np.arange(rows, dtype=np.uint64).reshape(*self.shape[:-1], 1) * (columns * GAMMA % WORD)
        return cast(mix(firsts + _offsets(columns)) >> (64 - self.digits), self.infer(start).dtype).reshape(self.shape)

    def infer(self, start: Spec) -> Spec:
        return Spec(self.shape, np.dtype(np.int32 if self.digits < 32 else np.int64 if self.digits < 64 else np.uint64))

    def _operand_types(self, *given: DType) -> list[DType]:
        return [dtypes.uint64]

    def _check_sizes(self, start: Spec) -> None:
        require(start.shape == (), "one number to start from")


def _offsets(count: int) -> Array:
    return np.arange(1, count + 1, dtype=np.uint64) * GAMMA
