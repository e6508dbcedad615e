"""Data-parallel training in several processes, on MPI. Without a launcher there is one, and MPI is not started."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..autograd.modes import no_grad
from ..core import dtypes
from ..ops.base.operands import cast
from ..tensors.creation import asarray
from ..tensors.tensor import Tensor, independent
from . import collectives, job

__all__ = ["rank", "world_size", "all_reduce", "broadcast_parameters", "average_gradients"]


def rank() -> int:
    """The rank of this process, from 0."""
    return ranks.rank if (ranks := job.current()) else 0


def world_size() -> int:
    """How many processes the launcher has started; 1 without a launcher."""
    return ranks.size if (ranks := job.current()) else 1


def all_reduce(t: Any) -> Tensor:
    """The sum of `t` over all ranks, as a new tensor. Its backward pass sums the gradients likewise.

    >>> mg.distributed.all_reduce(mg.tensor([1.0, 2.0])) / mg.distributed.world_size()
    Tensor([1., 2.])
    """
    t, ranks = asarray(t), job.current()
    if not isinstance(t.dtype, np.dtype):
        raise TypeError(f"all_reduce cannot add up {t.dtype}; use .astype() first")
    return collectives.AllReduce(ranks)(t) if ranks else independent(cast(t, dtypes.summed(t.dtype)))


@no_grad()
def broadcast_parameters(model: Any) -> None:
    """Give the model of every rank the parameters and buffers of rank 0."""
    if not hasattr(model, "buffers"):
        raise TypeError(f"broadcast_parameters takes a module, not a {type(model).__name__}")
    tensors = [*model.parameters(), *model.buffers()]
    if ranks := job.current():
        for tensor, value in zip(tensors, collectives.Broadcast(ranks)(*tensors)):
            tensor._rebind(value)


@no_grad()
def average_gradients(parameters: Iterable[Tensor], *, weight: float | Tensor | None = None) -> None:
    """Replace each `.grad` by its weighted mean over all ranks, in one all-reduce.

    `weight` is the number of terms in this rank's mean loss. By default it is the number of examples that a sharded
    `DataLoader` has just given this rank; outside a loop over one, all ranks count alike. If uneven
    parts were kept, prefetched or accumulated, there is no telling, and `weight` must be given.
    A `.grad` of `None` counts as zero, and stays `None` only if no rank has one.
    """
    is_many = isinstance(parameters, Iterable) and not isinstance(parameters, Tensor)
    given: list[Any] = list(parameters) if is_many else [parameters]
    if not given or not all(isinstance(each, Tensor) for each in given):
        raise TypeError(f"average_gradients takes tensors, such as a new model.parameters(), not {given!r:.60}")
    if shape := getattr(weight, "shape", ()):
        raise ValueError(f"average_gradients: weight must be one number, not of shape {shape}")
    if ranks := job.current():
        trained = [each for each in dict.fromkeys(given) if each.grad is not None or each.requires_grad]
        average = collectives.AverageGradients(ranks, tuple([each.grad is not None for each in trained]))
        means = average(weight, *[each if each.grad is None else each.grad for each in trained])
        for each, mean in zip(trained, means):
            each.grad = None if mean.dtype == dtypes.bool_ else mean
