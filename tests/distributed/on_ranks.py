"""Checks that test_distributed.py runs on several ranks, all in one launch."""

import copy
import itertools
import os
import sys

import numpy as np
import pytest
import stand_in
import threadpoolctl

import minigrad as mg
from minigrad import nn
from minigrad.data import DataLoader, TensorDataset
from minigrad.distributed import all_reduce, average_gradients, broadcast_parameters, job, rank, world_size

RANK, SIZE = rank(), world_size()
TRIANGLE = SIZE * (SIZE + 1) // 2
WORLD = job.current()._mpi.COMM_WORLD
sums = []  # the size of each buffer that was exchanged
add_up = job.Job.all_reduce
job.Job.all_reduce = lambda self, array: (sums.append(array.size), add_up(self, array))
job._PIECE = 40  # so that small arrays go in several messages too


def counted(function, *args):
    sums.clear()
    return function(*args), len(sums)


def check_all_reduce():
    for dtype in mg.float16, mg.bfloat16, mg.float32, mg.float64, mg.complex64, mg.int8:
        x = (mg.arange(6).reshape(2, 3).T * (RANK + 1)).astype(dtype)
        total = all_reduce(x)
        assert total.dtype == x.sum().dtype and total.tolist() == (np.arange(6).reshape(2, 3).T * TRIANGLE).tolist()
        assert x[1, 0].item() == RANK + 1
    assert all_reduce(True).item() == SIZE and all_reduce(mg.zeros((0, 2))).shape == (0, 2)
    slope = mg.grad(lambda x: all_reduce(x * x) * (RANK + 1))
    for function in slope, mg.jit(slope, strict=True):
        result, exchanges = counted(function, mg.tensor(3.0))
        assert (result.item(), exchanges) == (6 * TRIANGLE, 2)


def check_broadcast():
    def made(seed):
        mg.random.seed(seed)
        model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
        for _ in range(seed + 1):
            model(mg.random.normal(size=(4, 2)))
        return model.astype(mg.bfloat16)

    for broadcast in broadcast_parameters, mg.jit(broadcast_parameters, strict=True):
        broadcast(model := made(RANK))
        assert all(map(mg.array_equal, model.state_dict().values(), made(0).state_dict().values()))
        assert all(each.is_leaf and each.requires_grad for each in model.parameters())


def check_gradients():
    types = mg.float16, mg.bfloat16, mg.float32, mg.float64
    everywhere = [mg.zeros(2, dtype, requires_grad=True) for dtype in types]
    on_first, nowhere = mg.zeros((), requires_grad=True), mg.zeros(3, requires_grad=True)
    for each in everywhere:
        each.grad = mg.full(2, 49152, each.dtype)  # two of which overflow float16
    on_first.grad = None if RANK else mg.tensor(float(TRIANGLE))
    parameters = [*everywhere, on_first, nowhere, mg.zeros(100)]
    sums.clear()
    average_gradients(parameters, weight=mg.tensor(RANK + 1))
    assert sums == [12 + 6]
    assert all(each.grad.tolist() == pytest.approx([49152] * 2) for each in everywhere)
    assert on_first.grad.item() == pytest.approx(1) and nowhere.grad is None and parameters[-1].grad is None
    on_first.grad = mg.tensor(np.nan if RANK else 5.0)
    average_gradients(on_first, weight=RANK == 0)
    assert on_first.grad.item() == 5
    with pytest.raises(ValueError, match="not negative"):
        average_gradients(parameters, weight=-RANK)


def check_another_device():
    sys.modules.update(stand_in.modules())
    x, unused = (mg.full(2, RANK + 1.0, device="cuda", requires_grad=True) for _ in range(2))

    def step():
        x.grad = None
        (x * x).sum().backward()
        average_gradients([x, unused])
        return all_reduce(x.detach())

    for function in step, *[mg.jit(step, strict=True)] * 3:
        total, exchanges = counted(function)
        assert x.grad.device == total.device == "cuda:0" and exchanges == 2 and unused.grad is None
        assert x.grad.tolist() == pytest.approx([SIZE + 1] * 2) and total.tolist() == [TRIANGLE] * 2


def check_mismatches():
    with pytest.raises(ValueError, match=r"out of step.*all_reduce on float32\[2, 3\]"):
        all_reduce(mg.zeros((3, 2) if RANK else (2, 3)))
    with pytest.raises(ValueError, match="broadcast_parameters"):
        all_reduce(1) if RANK else broadcast_parameters(nn.Linear(1, 1))
    with pytest.raises(ValueError, match="shuffles 5 samples"):
        iter(DataLoader(range(5 + RANK), shuffle=True, shard=True))


def check_jit_exchanges_once_a_call():
    table = mg.arange(4)

    @mg.jit(strict=True)
    def function(x, index):
        all_reduce(mg.ones(3))  # constant, and unused
        total = all_reduce(x.sum()) + all_reduce(x.sum())
        return total + x[x > 1].sum() * 0, table[index + (total > 0)]

    # Only rank 0 meets a new shape, and then a new size after the exchanges.
    for values in [1.0], [1.0], [1.0, 0.0], [2.0, -1.0], [1.0, 0.0]:
        (total, _), exchanges = counted(function, mg.tensor([1.0] if RANK else values), mg.tensor(0))
        assert (total.item(), exchanges) == (2 * SIZE, 3)
    sums.clear()
    with pytest.raises(IndexError):
        function(mg.ones(1), mg.tensor(9))
    assert sums == [3, 1, 1]

    result, exchanges = counted(mg.jit(lambda x: all_reduce(1) + len(x.tobytes())), np.zeros(1))
    assert (result.item(), exchanges) == (SIZE + 8, 1)


def check_jit_follows_which_gradients_exist():
    w = mg.zeros(1, requires_grad=True)

    @mg.jit(strict=True)
    def step(is_used):
        w.grad = mg.full(1, float(SIZE)) if is_used else None
        average_gradients([w])

    for is_used in False, True, False, True:
        assert counted(step, is_used and RANK == 0)[1] == 1
        assert w.grad.item() == pytest.approx(1) if is_used else w.grad is None


def trained(model, loader, wrap, exchange):
    optimizer = mg.optim.Adam(model.parameters(), lr=0.05)

    def step(x, y):
        optimizer.zero_grad()
        ((model(x) - y) ** 2).mean().backward()
        exchange(model.parameters())
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()

    run = wrap(step)
    for _ in range(2):
        for x, y in loader:
            run(x, y)
    return nn.utils.parameters_to_vector(model.parameters()).numpy()


def check_uneven_shards_train_as_the_whole_batch():
    mg.random.seed(0)
    dataset = TensorDataset(mg.random.normal(size=(16, 3)), mg.random.normal(size=(16, 2)))  # 5 + 5 + 5 + 1
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    whole = DataLoader(dataset, 5, True, generator=mg.random.default_rng(0))
    expected = trained(copy.deepcopy(model), whole, lambda step: step, list)
    for wrap in lambda step: step, mg.jit(strict=True):
        loader = DataLoader(dataset, 5, True, generator=mg.random.default_rng(RANK), shard=True)
        weights, exchanges = counted(trained, copy.deepcopy(model), loader, wrap, average_gradients)
        np.testing.assert_allclose(weights, expected, atol=1e-5)
        assert exchanges == 8 and len(set(WORLD.allgather(weights.tobytes()))) == 1


def prefetched(loader):
    batches = iter(loader)
    ready = next(batches)
    for batch in batches:
        yield ready
        ready = batch
    yield ready


def check_batches_out_of_step_with_their_averages():
    w = mg.zeros((), requires_grad=True)

    def step(x, weight=None):
        w.grad = x.mean()
        average_gradients([w], weight=weight)
        return w.grad

    def cycled(loader):
        return itertools.islice(itertools.cycle(loader), 6)

    data = mg.arange(5.0 * SIZE + 1) ** 2
    means = [part.mean() for part in np.split(data.numpy(), [2 * SIZE, 4 * SIZE])] * 2
    for run, fetch in itertools.product([step, mg.jit(step, strict=True)], [iter, list, prefetched, cycled]):
        even, uneven = (DataLoader(each, 2 * SIZE, shard=True) for each in (data[: 4 * SIZE], data))
        for loader, expected in (even, means[:2] * 3), (uneven, means):
            try:
                for x, mean in zip(fetch(loader), expected):
                    assert run(x).item() == pytest.approx(mean)
            except ValueError as error:
                assert "pass weight=len(x)" in str(error) and loader is uneven and fetch is not iter
                assert run(x, len(x)).item() == pytest.approx(mean)
        if fetch is iter:  # each was averaged in its turn, so afterwards all ranks count alike
            assert run(mg.full(1, float(RANK + 1))).item() == pytest.approx(TRIANGLE / SIZE)


def check_only_batches_that_are_trained_on_count():
    w = mg.zeros((), requires_grad=True)

    def step(x):
        w.grad = None
        (w * x).mean().backward()
        average_gradients([w])
        return w.grad

    data = mg.arange(5.0 * SIZE + 1) ** 2
    means = [part.mean() for part in np.split(data.numpy(), [2 * SIZE, 4 * SIZE])]
    even, uneven = (DataLoader(each, 2 * SIZE, shard=True) for each in (data[: 4 * SIZE], data))
    validation = DataLoader(mg.ones(2 * SIZE + 2), SIZE + 1, shard=True)
    for run, evaluate in (step, mg.sum), (mg.jit(step, strict=True), mg.jit(lambda x: x.sum(), strict=True)):
        for keep in list, lambda loader: [x * 1 for x in loader], lambda loader: copy.deepcopy(list(loader)):
            next(is_open := iter(even))
            with pytest.raises(ValueError, match="pass weight"):
                run(keep(uneven)[-1])
            is_open.close()
            average_gradients([w], weight=1)
        for x, _ in zip(list(uneven)[::-1], even):
            with pytest.raises(ValueError, match="pass weight"):
                run(x)
            average_gradients([w], weight=1)

        by_hand = [data[start + RANK : start + 2 * SIZE : SIZE].copy() for start in (0, 2 * SIZE)]
        for batches in even, list(even), by_hand, uneven:
            for x, mean in zip(batches, means):
                assert run(x).item() == pytest.approx(mean)
                for held_out in validation:
                    with mg.no_grad():
                        evaluate(held_out)
                    assert len(held_out)
        for batches in even, list(even), uneven:  # also without no_grad
            for x, mean in zip(batches, means):
                list(map(evaluate, validation))
                assert run(x).item() == pytest.approx(mean)
                evaluate(x)
        for x, held_out, mean in zip(uneven, validation, means):
            with mg.no_grad():
                evaluate(held_out)
            assert run(x).item() == pytest.approx(mean)
        for x, mean in zip(uneven, means):  # as for a frozen backbone
            with mg.no_grad():
                features = x * 1
            assert [run(features).item() for _ in range(2)] == pytest.approx([mean] * 2)


def check_sharded_loaders():
    mg.random.seed(RANK)
    batches = iter(loader := DataLoader(range(11), 5, shuffle=True, shard=True))
    first, state, rest = next(batches).tolist(), loader.state_dict(), [x.tolist() for x in batches]
    assert sorted(WORLD.allreduce(sum(rest, first))) == list(range(11))
    resumed = DataLoader(range(11), 5, shuffle=True, shard=True)
    resumed.load_state_dict(WORLD.bcast(state))
    assert [x.tolist() for x in resumed] == rest

    count = int(RANK == 0)
    [batch] = DataLoader([{"x": (np.ones(3), 1), "name": "a"}], 4, shard=True)
    assert (batch["x"][0].shape, batch["x"][1].shape, batch["name"]) == ((count, 3), (count,), ["a"] * count)
    [batch] = DataLoader([mg.ones(1)], 4, shard=True, collate_fn=lambda samples: mg.stack(samples, axis=1))
    assert batch.shape == (1, count)


def check_cores_are_divided():
    most = max(os.cpu_count() // SIZE, 1)
    assert mg.get_num_threads() <= most
    assert all(each["num_threads"] <= most for each in threadpoolctl.threadpool_info() if each["user_api"] == "blas")


for name, check in list(globals().items()):
    if name.startswith("check_"):
        check()
print(f"rank {RANK} passed\n", end="")
