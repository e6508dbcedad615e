"""Fetching: making the batch that a task asks for, in the same way in the caller's process and in a worker."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ..core import pytree
from ..core.op import Array
from ..tensors.creation import asarray
from .collation import default_collate, emptied, gather, is_plain
from .randomness import Streams


class WorkerInfo(NamedTuple):
    id: int
    num_workers: int
    seed: int
    dataset: Any


current_worker: list[WorkerInfo] = []


def get_worker_info() -> WorkerInfo | None:
    """In a loader's worker, its `id`, `num_workers`, a `seed` and its copy of the `dataset`. Elsewhere, `None`."""
    return current_worker[0] if current_worker else None


class Rows(NamedTuple):
    """The task of a batch of a dataset with indices."""

    seed: int | None  # of its random numbers, if it runs any code of the user's
    indices: Array
    own: Array  # this rank's shard of those


class Next(NamedTuple):
    """The task of the next batch of an iterable dataset. The first of an epoch has the seed."""

    seed: int | None = None
    skipped: int = 0  # the samples that a resumed epoch has had


class Fetched(NamedTuple):
    batch: Any
    samples: int  # 0 past the end of an iterable dataset
    own: int


@dataclass
class Fetcher:
    dataset: Any
    collate_fn: Callable[[Any], Any] | None
    batch_size: int | None
    drop_last: bool

    def runs_user_code(self) -> bool:
        return self.collate_fn is not None or not is_plain(self.dataset)

    def __call__(self, task: Rows | Next) -> Fetched:
        if isinstance(task, Next):
            if task.seed is not None:
                self._stream = self._streamed(task.seed, task.skipped)
            return next(self._stream, Fetched(None, 0, 0))
        if task.seed is None:
            return self._fetched(task)
        with Streams(task.seed):
            return self._fetched(task)

    def _fetched(self, task: Rows) -> Fetched:
        _, indices, own = task
        batch = self._at(own) if len(own) else emptied(*map(self._at, (indices[[0]], indices[[0, 0]])))
        return Fetched(batch, len(indices), len(own))

    def _at(self, indices: Array) -> Any:
        if self.collate_fn is None and self.batch_size:
            return gather(self.dataset, indices)
        return self._collated([self.dataset[index] for index in indices.tolist()])

    def _collated(self, samples: list[Any]) -> Any:
        if self.batch_size:
            return (self.collate_fn or default_collate)(samples)
        return self.collate_fn(samples[0]) if self.collate_fn else pytree.map_leaves(_converted, samples[0])

    def _streamed(self, seed: int, skipped: int) -> Iterator[Fetched]:
        """The batches after the first `skipped` samples. Those are made too, since they may draw random numbers."""
        streams, size = Streams(seed, is_continued=True), self.batch_size or 1
        with streams:
            stream = iter(self.dataset)
        while True:
            with streams:
                samples = list(islice(stream, size))
                if len(samples) < (size if self.drop_last else 1):
                    break
                batch = self._collated(samples)
            skipped -= len(samples)
            if skipped < 0:
                yield Fetched(batch, len(samples), len(samples))
        if skipped > 0:
            raise ValueError(f"DataLoader: the dataset ended {skipped} samples before the position of the state dict")


def _converted(leaf: Any) -> Any:
    return asarray(leaf) if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biufc" else leaf
