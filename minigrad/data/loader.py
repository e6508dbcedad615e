"""The loader: epochs of batches, which can be resumed."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from itertools import chain, repeat, takewhile
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import random
from ..autograd.trace import TRACE
from ..core.dtypes import default_float
from ..core.errors import user_line
from ..core.op import Array
from ..distributed import job
from ..distributed.sharding import Shards
from ..ops.base.axes import as_integer
from ..tensors.snapshot import Snapshot
from .datasets import as_indices, is_stream
from .fetching import Fetched, Fetcher, Next, Rows
from .randomness import derived
from .samplers import BatchSampler, RandomSampler, SequentialSampler, as_count, as_generator

if TYPE_CHECKING:
    from .workers import Workers


@dataclass
class _Epoch:
    """A pass over the data."""

    seed: int | None = None  # of its order, and of what the dataset draws; if it needs one
    position: int = 0  # how many samples it has given
    drawn: tuple[Array, Array] | None = None  # from a sampler: all the indices, and where each batch ends


class DataLoader:
    """Batches of a dataset; each iteration is an epoch. Shuffling draws from `generator`, or from `mg.random`.

    In place of `shuffle`, a `sampler` can give the indices, or a `batch_sampler` those of each batch.
    `collate_fn` makes a batch of a list of samples. After `load_state_dict`, it finishes the interrupted epoch.
    With `shard`, each rank of `mg.distributed` gets its shard of every batch of `batch_size`, which may be empty.
    `num_workers` processes make batches ahead of time, the same that the caller would. `pin_memory` changes nothing.

    >>> loader = mg.data.DataLoader(mg.data.TensorDataset(mg.arange(5)), batch_size=2)
    >>> [x.tolist() for (x,) in loader]
    [[0, 1], [2, 3], [4]]
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = False,
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[Iterable[int]] | None = None,
        *,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], object] | None = None,
        multiprocessing_context: Any = None,
        generator: random.Generator | None = None,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        shard: bool = False,
    ) -> None:
        self._is_stream = is_stream(dataset)
        if not (self._is_stream or (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__"))):
            raise TypeError(
                "DataLoader needs a dataset with __getitem__ and __len__, or an IterableDataset, "
                f"not a {type(dataset).__name__}"
            )
        if self._is_stream and (shuffle or shard or sampler is not None or batch_sampler is not None):
            raise ValueError("DataLoader: an iterable dataset has its own order; leave out shuffle, samplers and shard")
        if batch_size is None and (drop_last or shard):
            raise ValueError("DataLoader: batch_size=None makes no batches; leave out drop_last and shard")
        if as_integer("DataLoader", "num_workers", num_workers) < 0 or timeout < 0:
            raise ValueError(
                f"DataLoader: num_workers and timeout cannot be negative, but are {num_workers}, {timeout}"
            )
        if batch_sampler is not None and (sampler is not None or batch_size != 1 or drop_last):
            raise ValueError("DataLoader: a batch_sampler makes the batches; leave out sampler, batch_size, drop_last")
        if (chosen := batch_sampler if sampler is None else sampler) is not None:
            if shuffle or shard:
                raise ValueError("DataLoader: a sampler chooses the samples; leave out shuffle and shard")
            if not isinstance(chosen, Sized):  # an epoch is drawn whole, so it must end
                raise TypeError(f"DataLoader needs a sampler with __len__, not a {type(chosen).__name__}")
        self.batch_size = None if batch_size is None else as_count("DataLoader", "batch_size", batch_size)
        self.dataset, self.shuffle, self.drop_last = dataset, bool(shuffle), drop_last
        self.batch_sampler: Any = batch_sampler if sampler is None else BatchSampler(sampler, self._step, drop_last)
        self.collate_fn, self.generator, self.shard = collate_fn, as_generator("DataLoader", generator), shard
        usual = RandomSampler(dataset, generator=generator) if shuffle else SequentialSampler(dataset)
        self.sampler = usual if sampler is None else sampler  # for `len(loader.sampler)`
        self.num_workers, self.pin_memory, self.timeout = int(num_workers), pin_memory, timeout
        self.worker_init_fn, self.multiprocessing_context = worker_init_fn, multiprocessing_context
        self.prefetch_factor = as_count(
            "DataLoader", "prefetch_factor", 2 if prefetch_factor is None else prefetch_factor
        )
        self.persistent_workers = persistent_workers
        self._idle: Workers | None = None  # persistent workers, between epochs
        self._epoch: _Epoch | None = None  # the latest, until its iterator is exhausted
        self._is_resuming = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle": None}

    @property
    def _step(self) -> int:
        return self.batch_size or 1

    def __len__(self) -> int:
        return len(self._starts(0) if self.batch_sampler is None else self.batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        if trace := TRACE.get():
            trace.refuse(f"it iterates over a DataLoader at {user_line()}")
        if not (self._is_resuming and self._epoch):
            self._epoch = self._new_epoch()
        self._is_resuming, epoch = False, self._epoch
        fetcher = Fetcher(self.dataset, self.collate_fn, self.batch_size, self.drop_last)
        if not (self._is_stream or fetcher.runs_user_code()):  # a lookup is quicker than any worker
            return self._batches(epoch, map(fetcher, self._tasks(epoch, None)), None)
        seed = epoch.seed = self._draw_seed() if epoch.seed is None else epoch.seed
        tasks = chain([Next(seed, epoch.position)], repeat(Next())) if self._is_stream else self._tasks(epoch, seed)
        if workers := self._workers(fetcher, seed):
            ahead = self.prefetch_factor * self.num_workers
            return self._batches(epoch, workers.map(tasks, ahead, self.timeout), workers)
        return self._batches(epoch, (fetcher(task) for task in tasks), None)  # `map` would end at a StopIteration

    def _workers(self, fetcher: Fetcher, seed: int) -> "Workers | None":
        if not self.num_workers:
            return None
        from . import worker, workers  # multiprocessing is slow to import

        if not workers.can_start():
            return None
        # Only one reader gives a stream's samples once each, and in their order.
        job = worker.Job(
            fetcher, self.worker_init_fn, 1 if self._is_stream else self.num_workers, seed, default_float()
        )
        idle, self._idle = self._idle, None
        return idle or workers.Workers(job, self.multiprocessing_context)

    def _draw_seed(self) -> int:
        seed: int = (self.generator or random).randint(2**53).item()
        return seed

    def _new_epoch(self) -> _Epoch:
        """An epoch whose order is fixed now, so that resuming it neither needs nor moves the random state."""
        if self.batch_sampler is not None:
            batches = [list(batch) for batch in self.batch_sampler]
            if not all(batches):
                raise ValueError("DataLoader: the batch_sampler gave an empty batch")
            order = as_indices("DataLoader", list(chain.from_iterable(batches)))
            return _Epoch(drawn=(order, np.cumsum(list(map(len, batches)), dtype=np.int64)))
        if not self.shuffle:
            return _Epoch()
        seed = self._draw_seed()
        if self.shard and (ranks := job.current()):
            seed = int(ranks.agree(f"shuffles {len(self.dataset)} samples into batches of {self.batch_size}", seed)[0])
        return _Epoch(seed)

    def _starts(self, position: int) -> range:
        return range(position, len(self.dataset) - (self._step - 1 if self.drop_last else 0), self._step)

    def _indices(self, epoch: _Epoch) -> Iterator[Array]:
        """The indices of each batch that is left in `epoch`."""
        if epoch.drawn:
            order, ends = epoch.drawn
            return iter(np.split(order, [epoch.position, *ends[ends > epoch.position]])[1:-1])
        count = len(self.dataset)
        order = random.default_rng(epoch.seed).permutation(count).numpy() if self.shuffle else np.arange(count)
        return (order[start : start + self._step] for start in self._starts(epoch.position))

    def _tasks(self, epoch: _Epoch, seed: int | None) -> Iterator[Rows | Next]:
        """A task for each batch that is left. Its seed comes from its place, so no worker and no resume changes it."""
        position, rank = epoch.position, ranks.rank if self.shard and (ranks := job.current()) else 0
        for indices in self._indices(epoch):
            own = Shards.part(indices) if self.shard else indices
            yield Rows(None if seed is None else derived(seed, position, rank), indices, own)
            position += len(indices)

    def _batches(self, epoch: _Epoch, results: Iterator[Fetched], workers: "Workers | None") -> Iterator[Any]:
        try:
            with Shards() as shards:
                for batch, samples, own in takewhile(attrgetter("samples"), results):
                    epoch.position += samples
                    yield shards.give(batch, own, samples) if self.shard else batch
        finally:
            if workers and self.persistent_workers and workers.close.alive:
                self._idle = workers
            elif workers:
                workers.close()
        if self._epoch is epoch:
            self._epoch = None

    def state_dict(self) -> dict[str, Any]:
        """Where the latest epoch stands, and the state of the loader's own generator."""
        drawn = self._epoch and self._epoch.drawn and [Snapshot(each) for each in self._epoch.drawn]
        return {
            **({"batch_size": self.batch_size} if self._is_stream else {"samples": len(self.dataset)}),
            "shuffle": self.shuffle,
            "seed": self._epoch and self._epoch.seed,
            "position": self._epoch and self._epoch.position,
            "generator": self.generator and self.generator.get_state(),
            **({} if self.batch_sampler is None else {"drawn": drawn}),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Have the next iteration give the rest of the epoch that was under way. If it fails, nothing changes."""
        own = self.state_dict()
        if state_dict.keys() != own.keys():
            raise ValueError(f"the state dict does not fit a DataLoader: it has keys {[*state_dict]}, not {[*own]}")
        seed, position, generator = state_dict["seed"], state_dict["position"], state_dict["generator"]
        fixed = [key for key in ("samples", "batch_size", "shuffle") if key in own]
        faults = [f"{key!r} is {state_dict[key]}, not {own[key]}" for key in fixed if state_dict[key] != own[key]]
        if (generator is None) != (self.generator is None):
            faults.append("only one of the two has a generator of its own")
        drawn = None
        if position is not None and "drawn" in own:
            order, ends = (as_indices("load_state_dict", each) for each in state_dict["drawn"])
            drawn = order, ends
        samples = len(drawn[0]) if drawn else own.get("samples", 2**63)
        is_an_epoch = _is_below(position, samples + 1) and (
            _is_below(seed, 2**64) or (seed is None and not self.shuffle)
        )
        if not (faults or position is None or is_an_epoch):
            faults.append(f"no epoch has the seed {seed!r} and the position {position!r}")
        if faults:
            raise ValueError(f"the state dict does not fit this DataLoader: {'; '.join(faults)}")
        if self.generator:
            self.generator.set_state(generator)
        self._epoch, self._is_resuming = None if position is None else _Epoch(seed, position, drawn), True


def _is_below(value: Any, limit: int) -> bool:
    return isinstance(value, int) and 0 <= value < limit
