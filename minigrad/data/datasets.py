"""Datasets: anything with a length and a sample at each index, or a stream of samples."""

import itertools
import math
import operator
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from .. import random
from ..core.op import Array
from ..tensors.creation import asarray
from ..tensors.tensor import Tensor

Sample = TypeVar("Sample", covariant=True)


def as_indices(name: str, indices: Any) -> Array:
    given = np.asarray(indices)
    if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
        raise TypeError(f"{name}: indices must be a sequence of integers, not {given.dtype} of shape {given.shape}")
    return given.astype(np.int64)


class Dataset(Generic[Sample]):
    """A base for datasets: define `__getitem__` and `__len__`. Any object with those two will do as well."""

    def __getitem__(self, index: Any) -> Sample:
        raise NotImplementedError(f"{type(self).__name__} defines no __getitem__ method")

    def __add__(self, other: Any) -> "ConcatDataset":
        return ConcatDataset([self, other])


class IterableDataset(Dataset[Sample]):
    """A base for streams of samples: define `__iter__`, which starts an epoch. It may have no length, and no end."""

    def __iter__(self) -> Iterator[Sample]:
        raise NotImplementedError(f"{type(self).__name__} defines no __iter__ method")


def is_stream(dataset: Any) -> bool:
    """Whether a dataset is iterated over, and not indexed. Other libraries' classes of that name count as ours."""
    if any(kind.__name__ == "IterableDataset" for kind in type(dataset).__mro__):
        return True
    return isinstance(dataset, Iterable) and not (hasattr(dataset, "__getitem__") or isinstance(dataset, Iterator))


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """Tensors or arrays of one length. Sample `i` is the tuple of their rows `i`."""

    def __init__(self, *tensors: Any) -> None:
        self.tensors = tuple(asarray(x) for x in tensors)
        shapes = [x.shape for x in self.tensors]
        if () in shapes or len({shape[0] for shape in shapes}) != 1:
            raise ValueError(f"TensorDataset needs tensors of one length along axis 0, not of shapes {shapes}")

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(x[index].copy() for x in self.tensors)  # a copy is free to be written

    def __len__(self) -> int:
        return len(self.tensors[0])


class Subset(Dataset[Any]):
    """The samples of `dataset` at `indices`."""

    def __init__(self, dataset: Any, indices: Any) -> None:
        self.dataset, self.indices = dataset, as_indices("Subset", indices)

    def __getitem__(self, index: Any) -> Any:
        return self.dataset[np.asarray(self.indices)[index].tolist()]

    def __len__(self) -> int:
        return len(self.indices)


class ConcatDataset(Dataset[Any]):
    """The samples of several datasets, one after another."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        self.cumulative_sizes = list(itertools.accumulate(map(len, self.datasets)))

    def __getitem__(self, index: Any) -> Any:
        if not -len(self) <= index < len(self):
            raise IndexError(f"ConcatDataset: index {index} is out of range for {len(self)} samples")
        index = operator.index(index) % len(self)
        which = bisect_right(self.cumulative_sizes, index)
        return self.datasets[which][index - (self.cumulative_sizes[which - 1] if which else 0)]

    def __len__(self) -> int:
        return self.cumulative_sizes[-1] if self.datasets else 0


def random_split(dataset: Any, lengths: Sequence[float], generator: random.Generator | None = None) -> list[Subset]:
    """Disjoint random subsets. `lengths` are counts that add up to `len(dataset)`, or fractions that add up to 1.

    >>> [len(part) for part in mg.data.random_split(range(10), [0.75, 0.25])]
    [8, 2]
    """
    total = len(dataset)
    counts = [math.floor(length) for length in lengths]
    if math.isclose(sum(lengths), 1):
        counts = [math.floor(total * fraction) for fraction in lengths]
        for spare in range(total - sum(counts)):
            counts[spare % len(counts)] += 1
    elif counts != list(lengths):
        counts = [-1]
    if sum(counts) != total or min(counts, default=0) < 0:
        raise ValueError(f"random_split: lengths must add up to 1 or to the dataset's {total}, but are {list(lengths)}")
    order = (generator or random).permutation(total).numpy()
    return [Subset(dataset, order[end - count : end]) for count, end in zip(counts, itertools.accumulate(counts))]
