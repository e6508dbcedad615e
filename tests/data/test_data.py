"""Datasets and the loader."""

import io
from collections import namedtuple

import numpy as np
import pytest

import minigrad as mg
from minigrad import data
from minigrad.data import DataLoader, Dataset, Subset, TensorDataset, default_collate, random_split

Pair = namedtuple("Pair", "left right")


class Records(Dataset):
    def __len__(self):
        return 7

    def __getitem__(self, i):
        assert type(i) is int
        return {"x": np.full((2, 3), i, np.float32), "pair": Pair(i, i / 2), "more": [np.uint8(i), i > 2], "id": str(i)}


def plain(batch):
    if isinstance(batch, dict):
        return {key: plain(value) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        return type(batch), [plain(item) for item in batch]
    return batch if isinstance(batch, str) else batch.tolist()


def epoch(loader):
    return [batch.tolist() for batch in loader]


def through_a_file(state):
    mg.save(state, file := io.BytesIO())
    return mg.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("batch_size", [1, 3, 7, 8])
def test_batches_are_pytorchs(batch_size, drop_last):
    torch = pytest.importorskip("torch")
    theirs, arrays = torch.utils.data, (np.arange(14.0).reshape(2, 7).T, np.arange(7))
    tensors = TensorDataset(*arrays), theirs.TensorDataset(*map(torch.tensor, arrays))
    subsets = Subset(Subset(tensors[0], [6, 0, 2, -2]), [3, 0, 0]), theirs.Subset(tensors[1], [5, 6, 6])
    for mine, other in tensors, subsets, (Records(), Records()), (arrays[0], arrays[0]), ([], []):
        ours = DataLoader(mine, batch_size, num_workers=2, pin_memory=True, drop_last=drop_last)
        reference = theirs.DataLoader(other, batch_size, drop_last=drop_last)
        assert (len(ours), len(ours.sampler)) == (len(reference), len(reference.sampler))
        assert plain(list(ours)) == plain(list(reference))


def test_collated_types():
    batch = next(iter(DataLoader(Records(), 2)))
    assert [x.dtype for x in (batch["x"], *batch["pair"], *batch["more"])] == ["f4", "i8", "f4", "u1", "?"]
    assert default_collate([mg.tensor(1), mg.tensor(2)]).tolist() == [1, 2]
    assert list(DataLoader(range(3), 2, collate_fn=tuple)) == [(0, 1), (2,)]


def test_one_gather_a_batch_also_through_subsets():
    dataset, _ = random_split(TensorDataset(mg.ones((50, 2)), mg.ones(50)), [40, 10])
    with mg.profile() as p:
        list(DataLoader(dataset, 10))
    assert sum(cost.calls for cost in p.forward.values()) == 2 * 4


def test_a_subclass_makes_its_own_samples():
    class Negated(TensorDataset):
        def __getitem__(self, i):
            return -super().__getitem__(i)[0]

    assert epoch(DataLoader(Subset(Negated(mg.arange(4)), [1, 3]), 2)) == [[-1, -3]]


def test_batches_and_samples_can_be_written_and_carry_gradients():
    dataset = TensorDataset(mg.zeros((2, 2)), w := mg.ones(2, requires_grad=True))
    x, y = next(iter(DataLoader(dataset)))
    x[0] = dataset[0][0][0] = 5
    assert not dataset.tensors[0].any()
    assert mg.gradients(y.sum(), w)[0].tolist() == [1, 0]


def test_shuffling_follows_the_seed_and_differs_by_epoch():
    loader, runs = DataLoader(np.arange(20), 20, shuffle=True), []
    for seed in 0, 0, 1:
        mg.random.seed(seed)
        runs.append(epoch(loader) + epoch(loader))
    assert runs[0] == runs[1] != runs[2] and runs[0][0] != runs[0][1]
    assert sorted(runs[0][0]) == list(range(20))


def test_only_shuffling_without_a_generator_moves_the_random_state():
    before = mg.random.get_state()
    one, other = (epoch(DataLoader(range(9), 9, True, generator=mg.random.default_rng(1))) for _ in range(2))
    assert one == other != epoch(DataLoader(range(9), 9))
    assert mg.random.get_state() == before


def test_iterators_are_independent_and_a_break_is_not_resumed():
    loader = DataLoader(range(3))
    assert [(a.item(), b.item()) for a, b in zip(loader, loader)] == [(0, 0), (1, 1), (2, 2)]
    next(iter(loader))
    assert epoch(loader) == [[0], [1], [2]]


@pytest.mark.parametrize("taken", range(5))  # the last has also seen the epoch end
@pytest.mark.parametrize("source", ["none", "global", "own"])
@pytest.mark.parametrize("loader_first", [True, False])
def test_resuming(taken, source, loader_first):
    def make(seed):
        mg.random.seed(seed)
        generator = mg.random.default_rng(seed) if source == "own" else None
        return DataLoader(np.arange(8), 3, source != "none", generator=generator)

    batches = iter(loader := make(0))
    for _ in range(taken):
        next(batches, None)
    state, random = through_a_file((loader.state_dict(), mg.random.get_state()))
    expected = [epoch(batches)] * (taken < 4) + [epoch(loader), epoch(loader)]
    loader = make(1)
    steps = [lambda: loader.load_state_dict(state), lambda: mg.random.set_state(random)]
    for step in steps if loader_first else steps[::-1]:
        step()
    assert loader.state_dict() == state
    assert [epoch(loader) for _ in expected] == expected


def test_resuming_with_another_batch_size():
    next(iter(loader := DataLoader(range(7), 2)))
    (other := DataLoader(range(7), 3)).load_state_dict(loader.state_dict())
    assert epoch(other) == [[2, 3, 4], [5, 6]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"samples": 5}, "'samples' is 5, not 4"),
        ({"shuffle": False}, "'shuffle' is False"),
        ({"position": 9}, "position 9"),
        ({"seed": None}, "seed None"),
        ({"generator": None}, "generator"),
        ({"generator": mg.ones(2)}, "uint64"),
        ({"extra": 1}, "extra"),
    ],
)
def test_a_failed_load_changes_nothing(change, message):
    next(iter(loader := DataLoader(range(4), shuffle=True, generator=mg.random.default_rng(0))))
    state = loader.state_dict()
    next(iter(loader))
    before = loader.state_dict()
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(state | change)
    assert loader.state_dict() == before != state and len(epoch(loader)) == 4


def test_samplers_are_pytorchs():
    torch = pytest.importorskip("torch")

    def batches(data):
        joined = data.ConcatDataset([range(3), []]) + range(10, 14)
        pairs = data.BatchSampler(data.SequentialSampler(joined), 2, True)
        options = [{"batch_sampler": each} for each in (pairs, [[4], [-1, 0, 3]], [])]
        options += [{"sampler": [6, 0, 0, 3], "batch_size": 3, "drop_last": flag} for flag in (False, True)]
        return [(len(loader := data.DataLoader(joined, **each)), epoch(loader)) for each in options]

    assert batches(data) == batches(torch.utils.data)


def test_random_samplers():
    rng = mg.random.default_rng(0)
    rounds = list(data.RandomSampler(range(9), num_samples=20, generator=rng))
    assert sorted(rounds[:9]) == sorted(rounds[9:18]) == list(range(9)) != rounds[:9] and len(rounds) == 20
    assert len(set(data.RandomSampler(range(50), True, generator=rng))) < 45 and not list(data.RandomSampler([]))
    chosen = list(data.SubsetRandomSampler(range(5, 15), rng))
    assert sorted(chosen) == list(range(5, 15)) != chosen
    weights = [0, 1, 0, 3, 0]
    with_replacement = list(data.WeightedRandomSampler(weights, 400, generator=rng))
    without = data.WeightedRandomSampler(weights, 2, False, rng)
    assert sorted(without) == [1, 3]
    for drawn in with_replacement, [next(iter(without)) for _ in range(400)]:
        assert set(drawn) == {1, 3} and 270 < drawn.count(3) < 330


@pytest.mark.parametrize("taken", range(5))
def test_resuming_a_sampler(taken):
    def make(seed):
        rng = mg.random.default_rng(seed)
        return DataLoader(range(4), 3, sampler=data.WeightedRandomSampler([1, 2, 3, 4], 8, True, rng), generator=rng)

    batches = iter(loader := make(0))
    for _ in range(taken):
        next(batches, None)
    (other := make(1)).load_state_dict(through_a_file(loader.state_dict()))
    expected = [epoch(batches)] * (taken < 4) + [epoch(loader)]
    assert [epoch(other) for _ in expected] == expected


@pytest.mark.parametrize("lengths", [[3, 8], [0, 11], [0.5, 0.5], [0.3, 0.3, 0.4], [1]])
def test_random_split(lengths):
    torch = pytest.importorskip("torch")
    parts = random_split(range(11), lengths, mg.random.default_rng(0))
    assert [len(part) for part in parts] == [len(part) for part in torch.utils.data.random_split(range(11), lengths)]
    samples = [sample for part in parts for sample in part]
    assert sorted(samples) == list(range(11)) != samples


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: TensorDataset(mg.ones(2), mg.ones(3)), ValueError, r"\(2,\), \(3,\)"),
        (lambda: TensorDataset(mg.ones(())), ValueError, "one length"),
        (lambda: TensorDataset(), ValueError, "one length"),
        (lambda: DataLoader(iter([])), TypeError, "__len__"),
        (lambda: DataLoader([1], 0), ValueError, "positive"),
        (lambda: DataLoader([1], 1.5), TypeError, "batch_size"),
        (lambda: DataLoader([1], generator=np.random.default_rng()), TypeError, "mg.random.default_rng"),
        (lambda: DataLoader([1], 1, True, [0]), ValueError, "leave out shuffle"),
        (lambda: DataLoader([1], 2, batch_sampler=[[0]]), ValueError, "leave out sampler, batch_size"),
        (lambda: DataLoader([1], sampler=iter([0])), TypeError, "sampler with __len__"),
        (lambda: iter(DataLoader([1], batch_sampler=[[]])), ValueError, "empty batch"),
        (lambda: iter(DataLoader([1], sampler=[0.5])), TypeError, "integers"),
        (lambda: data.WeightedRandomSampler([1, -1], 1), ValueError, "from 0 up"),
        (lambda: data.WeightedRandomSampler([1, 0], 2, False), ValueError, "needs 2 of the weights"),
        (lambda: data.ConcatDataset([[1], [2]])[2], IndexError, "2 samples"),
        (lambda: Subset([1], [True]), TypeError, "integers"),
        (lambda: random_split([1, 2], [1, 2]), ValueError, "add up"),
        (lambda: random_split([1, 2], [1.5, -0.5]), ValueError, "add up"),
        (lambda: random_split([1, 2], [1.5, 1.5]), ValueError, "add up"),
        (lambda: default_collate([np.ones(1), np.ones(2)]), ValueError, r"shapes \(1,\) and \(2,\)"),
        (lambda: default_collate([[1], [1, 2]]), ValueError, "lengths 1 and 2"),
        (lambda: default_collate([{"a": 1}, {"a": 1, "b": 2}]), ValueError, "keys"),
        (lambda: default_collate([]), ValueError, "at least one sample"),
        (lambda: default_collate([None]), TypeError, "NoneType"),
    ],
)
def test_errors(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()
