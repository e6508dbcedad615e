"""Collation: making one batch of several samples."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..core.op import Array
from ..ops.base.operands import stack
from ..tensors.creation import asarray
from ..tensors.tensor import Tensor
from .datasets import ConcatDataset, Subset, TensorDataset


def default_collate(batch: Sequence[Any]) -> Any:
    """Stack samples along a new first axis. Dicts, tuples and lists are stacked by item; strings stay a list.

    >>> mg.data.default_collate([{"x": 0.5, "name": "a"}, {"x": 1.5, "name": "b"}])
    {'x': Tensor([0.5, 1.5]), 'name': ['a', 'b']}
    """
    if not len(batch):
        raise ValueError("default_collate needs at least one sample")
    first = batch[0]
    if isinstance(first, str | bytes):
        return list(batch)
    if isinstance(first, Mapping):
        _check_alike("keys", [set(sample) for sample in batch])
        return {key: default_collate([sample[key] for sample in batch]) for key in first}
    if isinstance(first, Sequence):
        _check_alike("lengths", [len(sample) for sample in batch])
        return getattr(first, "_make", list)(map(default_collate, zip(*batch)))
    if not isinstance(first, int | float | complex) and not hasattr(first, "shape"):
        raise TypeError(f"default_collate cannot stack a {type(first).__name__}; convert it, or give a collate_fn")
    _check_alike("shapes", [getattr(sample, "shape", ()) for sample in batch])
    if isinstance(first, np.ndarray | np.generic):
        return asarray(np.array(batch))
    return asarray(stack(batch) if isinstance(first, Tensor) else list(batch))


def _check_alike(what: str, found: list[Any]) -> None:
    for other in found:
        if other != found[0]:
            raise ValueError(f"default_collate: samples have the {what} {found[0]} and {other}; give a collate_fn")


def gather(dataset: Any, indices: Array) -> Any:
    """The collated samples at `indices`, by one gather for each tensor unless a subclass has its own `__getitem__`."""
    getter = type(dataset).__getitem__
    if getter is Subset.__getitem__:
        return gather(dataset.dataset, np.asarray(dataset.indices)[indices])
    if getter is TensorDataset.__getitem__:
        return [x[indices] for x in dataset.tensors]
    if getter in (Tensor.__getitem__, np.ndarray.__getitem__):
        return asarray(dataset[indices])
    return default_collate([dataset[index] for index in indices.tolist()])


def is_plain(dataset: Any) -> bool:
    """Whether the samples are only looked up, by no code that could be slow or draw random numbers."""
    getter = getattr(type(dataset), "__getitem__", None)
    if getter in (Subset.__getitem__, ConcatDataset.__getitem__):
        return all(map(is_plain, [dataset.dataset] if getter is Subset.__getitem__ else dataset.datasets))
    return any(getter is kind.__getitem__ for kind in (TensorDataset, Tensor, np.ndarray, list, tuple, range))


def emptied(one: Any, two: Any) -> Any:
    """A batch of no samples, from batches of one and two, which show the axes and lists that count samples."""
    if getattr(one, "shape", ()):
        return one[tuple([slice(None if a == b else 0) for a, b in zip(one.shape, two.shape)])]
    if isinstance(one, Mapping):
        return {key: emptied(one[key], two[key]) for key in one}
    if isinstance(one, list | tuple):
        return getattr(one, "_make", type(one))(map(emptied, one, two)) if len(one) == len(two) else one[:0]
    return one
