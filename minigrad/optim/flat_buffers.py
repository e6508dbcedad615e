"""Flat buffers of parameters and their state, for a multi-tensor eager step.

On a small array NumPy's call overhead outweighs the work, so one pass over all beats a pass over each.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from operator import attrgetter, is_
from typing import Any

import numpy as np

from ..core.cpython import refcount
from ..core.op import Array
from ..tensors.tensor import Tensor
from ..tensors.views import would_lose

BLOCK = 1 << 15  # elements, so that the dozen passes of an update stay in the L2 cache
_data = attrgetter("_data")
_grad_data = attrgetter("_grad._data")


class FlatBuffers:
    """Rows of tensors, the first of which are parameters. Each row becomes views of one flat array."""

    def __init__(self, rows: Sequence[Sequence[Tensor]]) -> None:
        self._params, self._tensors = rows[0], list(chain(*rows))
        self.flats = [np.concatenate([tensor._data for tensor in row], None) for row in rows]
        self._make_views(rows)
        self._views = list(map(_data, self._tensors))
        self._owners = self._count_owners()

    def _make_views(self, rows: Sequence[Sequence[Tensor]]) -> None:
        for flat, row in zip(self.flats, rows):
            for tensor, end in zip(row, accumulate(tensor.size for tensor in row)):
                tensor._data = flat[end - tensor.size : end].reshape(tensor.shape)

    def _count_owners(self) -> int:
        return sum(map(refcount, self._views + self.flats))

    def is_intact(self) -> bool:
        """Whether the tensors still have their views and nobody else has any, so the buffers may be written."""
        return all(map(is_, map(_data, self._tensors), self._views)) and self._count_owners() == self._owners

    def gradient(self) -> Array:
        """The parameters' gradients, in the order of the buffers."""
        grads = list(map(_grad_data, self._params))
        return np.concatenate(grads, None) if len(grads) > 1 else grads[0].reshape(-1)


def involves_views(params: Sequence[Any]) -> bool:
    """Whether a write is lost, or would be. A write to flat buffers bypasses the tensors' own check."""
    for param in params:  # noqa: SIM110  (a generator takes twice as long)
        if param._lost or param._grad._lost or (param._sources and would_lose(param)):
            return True
    return False


def in_blocks(params: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """The parameters in runs that each fit a block, or else hold just one."""
    run: list[Tensor] = []
    filled = 0
    for param in sorted(params, key=lambda param: param.size):
        if run and filled + param.size > BLOCK:
            yield run
            run, filled = [], 0
        run.append(param)
        filled += param.size
    yield run
