"""The loader: epochs of batches, which can be resumed."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from .. import random
from ..autograd.trace import TRACE
from ..core.errors import user_line
from ..core.op import Array
from ..distributed import job
from ..distributed.sharding import Shards
from ..tensors.snapshot import Snapshot
from .collation import emptied, gather
from .datasets import as_indices
from .samplers import BatchSampler, RandomSampler, SequentialSampler, as_count, as_generator


@dataclass
class _Epoch:
    """A pass over the data."""

    seed: int | None = None  # of its order, if it is shuffled
    position: int = 0  # how many samples it has given
    drawn: tuple[Array, Array] | None = None  # from a sampler: all the indices, and where each batch ends


class DataLoader:
    """Batches of a dataset; each iteration is an epoch. Shuffling draws from `generator`, or from `mg.random`.

    In place of `shuffle`, a `sampler` can give the indices, or a `batch_sampler` those of each batch.
    `collate_fn` makes a batch of a list of samples. After `load_state_dict`, it finishes the interrupted epoch.
    With `shard`, each rank of `mg.distributed` gets its shard of every batch of `batch_size`, which may be empty.
    The settings of workers, and `pin_memory`, change nothing: batches are made in the calling thread.

    >>> loader = mg.data.DataLoader(mg.data.TensorDataset(mg.arange(5)), batch_size=2)
    >>> [x.tolist() for (x,) in loader]
    [[0, 1], [2, 3], [4]]
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool | None = False,
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[Iterable[int]] | None = None,
        *,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        generator: random.Generator | None = None,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        shard: bool = False,
    ) -> None:
        if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
            raise TypeError(f"DataLoader needs a dataset with __getitem__ and __len__, not a {type(dataset).__name__}")
        if batch_sampler is not None and (sampler is not None or batch_size != 1 or drop_last):
            raise ValueError("DataLoader: a batch_sampler makes the batches; leave out sampler, batch_size, drop_last")
        if (chosen := batch_sampler if sampler is None else sampler) is not None:
            if shuffle or shard:
                raise ValueError("DataLoader: a sampler chooses the samples; leave out shuffle and shard")
            if not isinstance(chosen, Sized):  # an epoch is drawn whole, so it must end
                raise TypeError(f"DataLoader needs a sampler with __len__, not a {type(chosen).__name__}")
        self.batch_size = as_count("DataLoader", "batch_size", batch_size)
        self.dataset, self.shuffle, self.drop_last = dataset, bool(shuffle), drop_last
        self.batch_sampler: Any = batch_sampler if sampler is None else BatchSampler(sampler, batch_size, drop_last)
        self.collate_fn, self.generator, self.shard = collate_fn, as_generator("DataLoader", generator), shard
        usual = RandomSampler(dataset, generator=generator) if shuffle else SequentialSampler(dataset)
        self.sampler = usual if sampler is None else sampler  # for `len(loader.sampler)`
        self._epoch: _Epoch | None = None  # the latest, until its iterator is exhausted
        self._is_resuming = False

    def __len__(self) -> int:
        return len(self._starts(0) if self.batch_sampler is None else self.batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        if trace := TRACE.get():
            trace.refuse(f"it iterates over a DataLoader at {user_line()}")
        if not (self._is_resuming and self._epoch):
            self._epoch = self._new_epoch()
        self._is_resuming = False
        return self._batches(self._epoch)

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
        seed: int = (self.generator or random).randint(2**53).item()
        if self.shard and (ranks := job.current()):
            seed = int(ranks.agree(f"shuffles {len(self.dataset)} samples into batches of {self.batch_size}", seed)[0])
        return _Epoch(seed)

    def _starts(self, position: int) -> range:
        return range(position, len(self.dataset) - (self.batch_size - 1 if self.drop_last else 0), self.batch_size)

    def _indices(self, epoch: _Epoch) -> Iterator[Array]:
        """The indices of each batch that is left in `epoch`."""
        if epoch.drawn:
            order, ends = epoch.drawn
            return iter(np.split(order, [epoch.position, *ends[ends > epoch.position]])[1:-1])
        count = len(self.dataset)
        order = np.arange(count) if epoch.seed is None else random.default_rng(epoch.seed).permutation(count).numpy()
        return (order[start : start + self.batch_size] for start in self._starts(epoch.position))

    def _batches(self, epoch: _Epoch) -> Iterator[Any]:
        with Shards() as shards:
            for indices in self._indices(epoch):
                own = shards.part(indices) if self.shard else indices
                batch = self._batch(own) if len(own) else emptied(*map(self._batch, (indices[[0]], indices[[0, 0]])))
                if self.shard:
                    batch = shards.give(batch, len(own), len(indices))
                epoch.position += len(indices)
                yield batch
        if self._epoch is epoch:
            self._epoch = None

    def _batch(self, indices: Array) -> Any:
        if self.collate_fn is None:
            return gather(self.dataset, indices)
        return self.collate_fn([self.dataset[index] for index in indices.tolist()])

    def state_dict(self) -> dict[str, Any]:
        """Where the latest epoch stands, and the state of the loader's own generator."""
        drawn = self._epoch and self._epoch.drawn and [Snapshot(each) for each in self._epoch.drawn]
        return {
            "samples": len(self.dataset),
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
        faults = [f"{k!r} is {state_dict[k]}, not {own[k]}" for k in ("samples", "shuffle") if state_dict[k] != own[k]]
        if (generator is None) != (self.generator is None):
            faults.append("only one of the two has a generator of its own")
        drawn = None
        if position is not None and "drawn" in own:
            order, ends = (as_indices("load_state_dict", each) for each in state_dict["drawn"])
            drawn = order, ends
        is_an_epoch = (
            _is_below(position, len(drawn[0] if drawn else self.dataset) + 1) and _is_below(seed, 2**64) == self.shuffle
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
