"""Samplers: which indices an epoch has, and in what order."""

from collections.abc import Iterable, Iterator, Sized
from itertools import islice
from typing import Any, Generic, TypeVar

import numpy as np

from .. import random
from ..core import dtypes
from ..ops.base.axes import as_integer
from ..tensors.tensor import Tensor
from .datasets import as_indices

Item = TypeVar("Item", covariant=True)


def as_count(name: str, what: str, value: Any) -> int:
    if (count := as_integer(name, what, value)) < 1:
        raise ValueError(f"{name}: {what} must be positive, not {value}")
    return count


def as_generator(name: str, generator: Any) -> random.Generator | None:
    if not isinstance(generator, random.Generator | None):
        raise TypeError(f"{name}: generator must come from mg.random.default_rng, not be {generator!r}")
    return generator


class Sampler(Generic[Item]):
    """A base for samplers: define `__iter__` and `__len__`. Any object with those two will do as well."""

    def __iter__(self) -> Iterator[Item]:
        raise NotImplementedError(f"{type(self).__name__} defines no __iter__ method")


class SequentialSampler(Sampler[int]):
    """The indices of `data_source`, in order."""

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(Sampler[int]):
    """`num_samples` indices of `data_source`, by default one for each. Without `replacement`, they go in rounds."""

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: random.Generator | None = None,
    ) -> None:
        self.data_source, self.replacement = data_source, replacement
        self._count = None if num_samples is None else as_count("RandomSampler", "num_samples", num_samples)
        self.generator = as_generator("RandomSampler", generator)
        if num_samples and not len(data_source):
            raise ValueError(f"RandomSampler cannot draw {num_samples} samples from an empty dataset")

    def __iter__(self) -> Iterator[int]:
        source, count = self.generator or random, len(self.data_source)
        for start in range(0, len(self), count or 1):
            drawn = source.randint(count, size=count) if self.replacement else source.permutation(count)
            yield from drawn[: len(self) - start].tolist()

    def __len__(self) -> int:
        return self._count or len(self.data_source)


class SubsetRandomSampler(Sampler[int]):
    """`indices`, in random order."""

    def __init__(self, indices: Any, generator: random.Generator | None = None) -> None:
        self.indices = as_indices("SubsetRandomSampler", indices)
        self.generator = as_generator("SubsetRandomSampler", generator)

    def __iter__(self) -> Iterator[int]:
        yield from (self.generator or random).permutation(self.indices).tolist()

    def __len__(self) -> int:
        return len(self.indices)


class WeightedRandomSampler(Sampler[int]):
    """`num_samples` indices of `weights`, each drawn in proportion to its weight.

    >>> list(mg.data.WeightedRandomSampler([0, 5, 0], 4))
    [1, 1, 1, 1]
    """

    def __init__(
        self, weights: Any, num_samples: int, replacement: bool = True, generator: random.Generator | None = None
    ) -> None:
        name = "WeightedRandomSampler"
        self.weights, self.replacement = Tensor(weights, dtypes.float64, device="cpu"), replacement
        self.num_samples, self.generator = as_count(name, "num_samples", num_samples), as_generator(name, generator)
        given = self.weights.numpy()
        if given.ndim != 1 or not np.all(np.isfinite(given) & (given >= 0)):
            raise ValueError(f"{name}: weights must be a sequence of finite numbers from 0 up, not {given}")
        if (found := np.count_nonzero(given)) < (needed := 1 if replacement else self.num_samples):
            raise ValueError(f"{name}: it needs {needed} of the weights to be above 0, but {found} are")

    def __iter__(self) -> Iterator[int]:
        weights = self.weights.numpy()
        size = self.num_samples if self.replacement else len(weights)
        draws = 1 - (self.generator or random).uniform(size=size, dtype=dtypes.float64).numpy()  # above 0
        if self.replacement:
            bounds = np.cumsum(weights / weights.max())
            drawn = np.searchsorted(bounds, draws * bounds[-1])
        else:  # the first to arrive, after exponential waits at these rates
            with np.errstate(all="ignore"):
                drawn = np.argsort(np.log(-np.log(draws)) - np.log(weights))[: self.num_samples]
        yield from drawn.tolist()

    def __len__(self) -> int:
        return self.num_samples


class BatchSampler(Sampler[list[int]]):
    """The indices of `sampler`, in lists of `batch_size`."""

    def __init__(self, sampler: Iterable[int], batch_size: int, drop_last: bool) -> None:
        self.sampler: Any = sampler
        self.batch_size, self.drop_last = as_count("BatchSampler", "batch_size", batch_size), drop_last

    def __iter__(self) -> Iterator[list[int]]:
        indices = iter(self.sampler)
        while len(batch := list(islice(indices, self.batch_size))) >= (self.batch_size if self.drop_last else 1):
            yield batch

    def __len__(self) -> int:
        return (len(self.sampler) + (0 if self.drop_last else self.batch_size - 1)) // self.batch_size
