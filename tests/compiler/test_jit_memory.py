"""A jitted call costs what it touches."""

import gc
import tracemalloc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from jit_checks import assert_same, eager, run, strict, way

import minigrad as mg
from minigrad import nn

ROWS, WIDTH = 100_000, 8  # 3.2 MB


def peak(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def replay_buffer(note):
    buffer, actions, position, w = mg.zeros((ROWS, WIDTH)), mg.zeros(ROWS, "int64"), mg.tensor(0), mg.ones(WIDTH)

    def step(i):
        buffer[position] = i[0]
        actions[position] = i[1] % WIDTH
        position[...] += 1
        return note((buffer[i] * w)[:, actions[i]].sum())

    return step, buffer


def kv_cache(note):
    cache = mg.zeros((2, ROWS, WIDTH))

    def step(i):
        cache[0, i[0]], cache[1, i[0]] = i[1], i[2]
        return note((cache[0, :8] @ cache[1, :8].T).sum())

    return step, cache


def sliced_features(note):
    features = mg.arange(ROWS * (WIDTH + 1.0)).reshape(ROWS, -1)[:, :-1]
    return lambda i: note(features[i].sum(0)) + mg.cumprod(features[3, :2]).sum(), features


def embedding(note, by_hand=False):
    table, head = nn.Embedding(ROWS, WIDTH, padding_idx=0), nn.Linear(WIDTH, 1)
    optimizer = mg.optim.SGD([table.weight, *head.parameters()], 0.1)

    def step(i):
        optimizer.zero_grad()
        loss = (head(table(i) + table(i * 0 + 3)) ** 2).mean()
        loss.backward()
        if by_hand:
            with mg.no_grad():
                table.weight -= 0.1 * table.weight.grad
            return note(loss)
        note(loss)
        optimizer.step()
        return loss

    return step, table.weight


STEPS = [replay_buffer, kv_cache, sliced_features, embedding, lambda note: embedding(note, by_hand=True)]


@pytest.mark.native
@pytest.mark.parametrize("is_whole", [False, True])
@pytest.mark.parametrize("make", STEPS)
def test_a_few_rows_of_a_large_tensor(make, is_whole):
    def program(jit):
        step, large = make((lambda x: x) if is_whole else lambda x: (x.tolist(), x)[1])
        step = jit(step)
        for n in range(5):
            yield step(mg.tensor([n, n + 1, 2, 2]))
            if n == 1:
                yield large.numpy()  # which must not change
        assert jit is eager or peak(lambda: step(mg.arange(4))) < 100_000
        assert jit is eager or way(step) == ("whole" if is_whole else "deferred")
        yield step(mg.arange(4)) if jit is eager else None
        yield large.detach(), large.grad

    ours, theirs = run(program, strict), run(program, eager)
    del ours[-2], theirs[-2]
    assert_same(ours, theirs)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_row_is_restored_if_the_call_fails_later(dtype):
    buffer, small = mg.zeros((ROWS, WIDTH), dtype), mg.arange(3)

    @strict
    def step(i, value):
        buffer[i] = value
        buffer[i[0]] += 1
        return small[buffer[i, 0].astype("int64")]

    for _ in range(2):
        step(mg.tensor([1, 2, 2]), 1.0)
    with pytest.raises(IndexError):
        step(mg.tensor([2, 3, 3]), 9.0)
    assert buffer[:4, 0].tolist() == [0, 2, 1, 0] and way(step) == "whole"


@pytest.mark.parametrize("kind", ["array", "memory map", "dicts"])
@pytest.mark.parametrize("is_argument", [False, True])
def test_a_dataset_that_is_only_counted(kind, is_argument, tmp_path):
    if kind == "dicts":
        dataset = [{"x": n} for n in range(50_000)]
    else:
        shape = 50_000, 400
        dataset = np.zeros(shape, "f4") if kind == "array" else np.memmap(tmp_path / "x", "f4", "w+", shape=shape)
    f = strict(lambda x, given: x / len(dataset if given is None else given))
    results = []
    f(mg.ones(2), [0])  # so that no import counts
    assert peak(lambda: results.extend(f(mg.ones(()), dataset if is_argument else None) for _ in range(4))) < 3e6
    assert [result.item() for result in results] == [pytest.approx(2e-5)] * 4


@pytest.mark.native
def test_signatures_share_their_working_memory():
    model = nn.Sequential(nn.Linear(8, 1024), nn.GELU(), nn.Linear(1024, 1))
    f = strict(lambda x: (model.zero_grad(), model(x).sum().backward()))
    strict(lambda x: x @ x)(mg.ones((512, 512)))  # so that the threads have their own
    tracemalloc.start()
    try:
        held = []
        for size in 1031, 1021, 1019:
            f(mg.ones((size, 8)))
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
        assert held[2] - held[0] < 1024 * 1024 * 4  # one activation
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("wrapped", [lambda x: x, lambda x: x.numpy().copy(), lambda x: SimpleNamespace(x=x)])
def test_old_arguments_are_freed(wrapped):
    f, alive = strict(lambda data: mg.exp(getattr(data, "x", data)).sum()), []
    for _ in range(5):
        data = wrapped(mg.ones(3))
        alive.append(weakref.ref(getattr(data, "x", data)))
        f(data)
    del data
    gc.collect()
    assert [each() is None for each in alive] == [True] * 5


def test_the_tape_behind_an_argument_is_not_kept():
    w = nn.Parameter(mg.ones(3))
    f, h = strict(lambda h: (h * w).sum()), mg.tanh(w)
    node = weakref.ref(h._edge[0])
    assert mg.gradients(f(h), w)[0].tolist() == pytest.approx([np.tanh(1) + 1 - np.tanh(1) ** 2] * 3)
    del h
    gc.collect()
    assert node() is None


@pytest.mark.native
def test_a_strided_array_argument_is_not_copied():
    features = np.ones((1 << 16, 9), np.float32)[:, :-1]
    f = strict(lambda table, rows: mg.tensor(table[rows]).sum())
    f(features, np.array([0, 1]))
    tracemalloc.start()
    try:
        assert f(features, np.array([5, 7])).item() == 16
        assert tracemalloc.get_traced_memory()[1] < features.nbytes / 10
    finally:
        tracemalloc.stop()
