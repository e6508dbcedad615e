"""Batching rules for `vmap` that several op families share."""

from collections.abc import Sequence

import numpy as np

from ...core.op import Array, Primitive


def all_mapped(inputs: Sequence[Array], mapped: Sequence[bool]) -> list[Array]:
    """The inputs, with the unbatched ones broadcast along the batch axis."""
    size = inputs[list(mapped).index(True)].shape[0]
    return [x if is_mapped else np.broadcast_to(x, (size, *x.shape)) for x, is_mapped in zip(inputs, mapped)]


def aligned(inputs: Sequence[Array], mapped: Sequence[bool], ndim: int = 0) -> list[Array]:
    """The inputs, with axes of size 1 after the batch axis so that they broadcast as one example's do."""
    ndim = max([ndim, *[x.ndim - is_mapped for x, is_mapped in zip(inputs, mapped)]])
    return [
        x.reshape(x.shape[0], *[1] * (ndim + 1 - x.ndim), *x.shape[1:]) if is_mapped and x.ndim <= ndim else x
        for x, is_mapped in zip(inputs, mapped)
    ]


class Broadcasting(Primitive, family=True):
    """An op that broadcasts over leading axes, so that the batch axis is just one more."""

    def batch(self, inputs: Sequence[Array], mapped: Sequence[bool]) -> Array:
        return self(*aligned(inputs, mapped))


class AlongAxis(Primitive, family=True):
    """An op that works along one axis, and alike at each position of the others."""

    axis: int

    def batch(self, inputs: Sequence[Array], mapped: Sequence[bool]) -> Array:
        return self._with(axis=self.axis + 1)(*all_mapped(inputs, mapped))
