"""The collectives, as ops with a side effect. They pass arrays between ranks through the host's memory."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np

from ..core import dtypes
from ..core.devices import beside, to_host
from ..core.op import Array, Shape
from ..core.side_effects import Once
from .job import Job
from .sharding import Shards

_UNKNOWN = -math.tau  # a weight that nobody gives. It is exchanged, so that all ranks raise together.


def _described(arrays: Sequence[Array]) -> str:
    return _text(tuple([(x.dtype, x.shape) for x in arrays]))


@lru_cache(64)  # naming a type takes NumPy longer than a small collective takes MPI
def _text(specs: tuple[tuple[dtypes.DType, Shape], ...]) -> str:
    return ", ".join(f"{dtype}{list(shape)}" for dtype, shape in specs)


class AllReduce(Once):
    job: Job

    def forward(self, x: Array) -> Array:
        self.job.agree(f"calls all_reduce on {_described([x])}")
        total = np.array(to_host(x), dtypes.widened(dtypes.summed(x.dtype)), order="C")
        self.job.all_reduce(total)
        return beside(x, total.astype(dtypes.summed(x.dtype), copy=False))

    def backward(self, grad: Array, out: Array, x: Array) -> Array:
        return self(grad)


class Broadcast(Once):
    job: Job

    def forward(self, *arrays: Array) -> tuple[Array, ...]:
        self.job.agree(f"calls broadcast_parameters on {_described(arrays)}")
        copies = [np.array(to_host(x), order="C") for x in arrays]
        for copy in copies:
            self.job.broadcast(copy)
        return tuple(map(beside, arrays, copies))


class AverageGradients(Once):
    """A weighted mean over ranks. The inputs are a weight or `None`, then each gradient, or if absent its parameter.

    A gradient that no rank has comes back as an empty boolean array, so that `jit` notices when that changes.
    """

    job: Job
    present: tuple[bool, ...]

    def forward(self, weight: Array, *grads: Array) -> tuple[Array, ...]:
        weight = Shards.weight(self.job.size) if weight is None else to_host(weight)
        weight = _UNKNOWN if weight is None else float(weight)
        weights = self.job.agree(f"calls average_gradients on {_described(grads)}", weight).tolist()
        if _UNKNOWN in weights:
            raise ValueError(
                "average_gradients cannot tell how much each rank counts: a sharded DataLoader has divided batches "
                "unevenly, and they were kept, prefetched or accumulated, not averaged one by one in its loop; pass "
                "weight=len(x), the number of examples in this rank's mean loss. If they were for validation, "
                "put that loop under mg.no_grad()"
            )
        if not all(0 <= each < math.inf for each in weights):
            raise ValueError(f"average_gradients: weights must be finite and not negative, but are {weights}")
        Shards.note_average()
        *starts, end = accumulate([grad.size for grad in grads], initial=0)
        flat = np.zeros(end + len(grads), np.float64 if any(x.dtype.itemsize > 4 for x in grads) else np.float32)
        parts = [flat[start : start + grad.size].reshape(grad.shape) for start, grad in zip(starts, grads)]
        if weight:  # else the gradients may well be NaN, from a mean of nothing
            flat[end:] = self.present
            for part, grad, is_present in zip(parts, grads, self.present):
                if is_present:
                    np.multiply(to_host(grad), weight / sum(weights), out=part, dtype=flat.dtype)
        self.job.all_reduce(flat)
        return tuple(
            beside(grad, part.astype(grad.dtype, copy=False) if holders else np.empty(0, bool))
            for part, grad, holders in zip(parts, grads, flat[end:].tolist())
        )
