"""The loader's worker processes, iterable datasets, and the random numbers of datasets."""

import copy
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from itertools import count, islice

import numpy as np
import pytest

import minigrad as mg
from minigrad.data import DataLoader, IterableDataset, get_worker_info

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the datasets are closures, which only a fork copies")


class Calling:
    def __init__(self, function, length=6):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


class Stream(IterableDataset):
    """It divides its samples among the workers, as one written for PyTorch does."""

    def __init__(self, function, length=7):
        self.function, self.length = function, length

    def __iter__(self):
        info = get_worker_info()
        return map(self.function, islice(count(), info.id if info else 0, self.length, info.num_workers if info else 1))


def noisy(index):
    draws = [mg.random.uniform().item(), np.random.normal(), random.random(), random.gauss(0, 1)]
    return np.array([index, *draws, *([sys.modules["torch"].rand(()).item()] if "torch" in sys.modules else [])])


def epoch(loader):
    return [batch.tolist() for batch in loader]


posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.large)


def until(condition):
    for _ in range(3000):
        if condition():
            return True
        time.sleep(0.01)
    return False


@pytest.fixture(autouse=True)
def nothing_is_left_behind(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    before = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= before and not list(folder.glob("minigrad-loader*"))


@pytest.mark.parametrize("kind", ["shuffled", "stream", slow("plain"), slow("sampled")])
def test_batches_draws_and_resuming_do_not_depend_on_the_workers(kind):
    def make(seed, **options):
        mg.random.seed(seed)
        dataset = Stream(noisy) if kind == "stream" else Calling(noisy, 7)
        sampler = mg.data.RandomSampler(dataset) if kind == "sampled" else None
        return DataLoader(dataset, 2, kind == "shuffled", sampler, **options)

    def run(loader, epochs=2):
        return [(batch.tolist(), mg.random.uniform().item()) for _ in range(epochs) for batch in loader]

    expected = run(make(0))
    draws = np.concatenate([batch for batch, _ in expected])[:, 1:]
    assert len(draws) == 14 and len(np.unique(draws)) == draws.size
    assert run(make(0, num_workers=2, persistent_workers=True)) == expected != run(make(1))
    for before, after in (0, 1), (3, 0):
        loader = make(0, num_workers=before)
        first = [(x.tolist(), mg.random.uniform().item()) for x in islice(loader, 2)]
        state, position = loader.state_dict(), mg.random.get_state()
        (loader := make(1, num_workers=after)).load_state_dict(state)
        mg.random.set_state(position)
        assert first + run(loader) == expected


def test_the_callers_generators_go_on_as_if_the_dataset_drew_nothing():
    def draws(between):
        random.seed(0), np.random.seed(0), mg.random.seed(0)
        return [(noisy(0)[:5].tolist(), between())[0] for _ in range(3)]

    loader = DataLoader(Calling(noisy), generator=mg.random.default_rng(0))
    assert draws(lambda: epoch(loader)) == draws(lambda: None)


def test_a_loader_in_a_thread_makes_no_draw_of_another_thread_repeat():
    thread = threading.Thread(target=epoch, args=(DataLoader(Calling(noisy, 100)),))
    interval, draws = sys.getswitchinterval(), []
    sys.setswitchinterval(1e-5)
    try:
        thread.start()
        while thread.is_alive():
            draws += mg.random.randint(2**62).item(), np.random.random(), random.random()
    finally:
        sys.setswitchinterval(interval)
    assert len(set(draws)) == len(draws)


def test_a_datasets_own_generators_repeat_in_no_worker_and_no_epoch():
    def run(num_workers):
        mg.random.seed(0)
        a, b, c, d = np.random.default_rng(0), np.random.RandomState(0), random.Random(0), mg.random.default_rng(0)
        dataset = Calling(lambda _: np.array([a.random(), b.randn(), c.random(), d.uniform().item()]), 4)
        return [epoch(DataLoader(dataset, num_workers=num_workers)) for _ in range(2)]

    assert (draws := run(2)) == run(1) and len(np.unique(draws)) == 32
    assert np.array(run(0))[..., 0].ravel().tolist() == np.random.default_rng(0).random(8).tolist()


def test_workers_run_side_by_side_and_a_bounded_way_ahead():
    def sample(index):
        made.release()
        if index < 2:
            both.wait(30)
        return os.getpid(), get_worker_info().id, started[0]

    made, both, started = multiprocessing.Semaphore(0), multiprocessing.Barrier(2), []
    batches = iter(DataLoader(Calling(sample, 99), num_workers=2, prefetch_factor=3, worker_init_fn=started.append))
    assert all(made.acquire(timeout=30) for _ in range(6)) and not made.acquire(timeout=0.05)
    pids, ids, inits = np.array([[x.item() for x in batch] for batch in islice(batches, 2)]).T.tolist()
    assert len({*pids, os.getpid()}) == 3 and sorted(ids) == [0, 1] and ids == inits and get_worker_info() is None


def test_workers_do_not_move_each_others_place_in_an_open_file(tmp_path):
    def sample(index):
        file.seek(index)
        both.wait(30)
        return file.read(1)[0]

    both = multiprocessing.Barrier(2)
    (tmp_path / "data").write_bytes(bytes(range(6)))
    with open(tmp_path / "data", "rb", buffering=0) as file:
        assert list(DataLoader(Calling(sample), None, num_workers=2)) == list(range(6)) and file.tell() == 0


def test_persistent_workers_survive_a_break_and_end_with_their_loader():
    loader = DataLoader(Calling(lambda i: (i, os.getpid())), 2, num_workers=1, persistent_workers=True)
    pid = next(iter(loader))[1][0].item()
    assert [(i.tolist(), p[0].item()) for i, p in loader] == [([i, i + 1], pid) for i in (0, 2, 4)]
    assert [a[0].tolist() == b[0].tolist() for a, b in zip(loader, loader)] == [True] * 3
    assert len(list(copy.copy(loader))) == 3


class Picky(Exception):
    def __init__(self, one, two):
        super().__init__(f"{one} and {two}")


@pytest.mark.parametrize(("error", "raised"), [(KeyError("a and b"), KeyError), (Picky("a", "b"), RuntimeError)])
@pytest.mark.parametrize("place", ["sample", "worker_init_fn"])
def test_an_exception_arrives_in_its_turn_with_its_traceback(error, raised, place):
    def failing_function(index):
        if index == 3 or place != "sample":
            raise error
        return index

    seen, init = [], None if place == "sample" else failing_function
    with pytest.raises(raised, match=r"(?s)a and b.*in failing_function\n +raise error"):
        seen += map(int, DataLoader(Calling(failing_function), None, num_workers=2, worker_init_fn=init))
    assert seen == ([0, 1, 2] if place == "sample" else [])


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (lambda _: os._exit(3), "died, with exit code 3"),
        pytest.param(lambda _: os.kill(os.getpid(), signal.SIGKILL), "died, with exit code -9", marks=posix),
        (lambda _: mg.ones(1, requires_grad=True) * 2, "gradient cannot flow"),
        (lambda _: next(iter([])), "StopIteration"),
    ],
)
def test_other_failures(sample, message):
    with pytest.raises(RuntimeError, match=message):
        epoch(DataLoader(Calling(sample), num_workers=2))


def test_a_timeout():
    with pytest.raises(RuntimeError, match="timed out"):
        epoch(DataLoader(Calling(lambda _: time.sleep(99)), num_workers=1, timeout=0.01))


def test_workers_have_the_callers_modes_and_their_batches_can_be_written():
    weight = mg.ones((2, 2), requires_grad=True)
    with mg.no_grad(), mg.autocast(mg.bfloat16):
        (x,) = DataLoader(Calling(lambda _: weight @ weight, 2), 2, num_workers=1)
    x[0] = 0
    assert x.dtype == mg.bfloat16 and x.astype("f4").sum().item() == 8


def test_jit_in_the_dataset_and_around_the_loader():
    def total():
        return sum(x.sum() for x in DataLoader(Calling(lambda i: double(mg.full(2**18, i)), 3), num_workers=2))

    double = mg.jit(lambda x: x * 2)
    assert double(mg.full(2**18, 1))[0] == 2  # so that its threads are there at the fork
    assert total().item() == mg.jit(total)().item() == 6 * 2**18


def test_a_loader_in_a_worker_needs_none():
    inner = DataLoader(Calling(int, 2), 2, num_workers=2)
    assert epoch(DataLoader(Calling(lambda _: next(iter(inner)), 1), num_workers=1)) == [[[0, 1]]]


@pytest.mark.parametrize(("batch_size", "drop_last"), [(3, False), (3, True), (None, False)])
def test_streams_and_single_samples_are_pytorchs(batch_size, drop_last):
    data = pytest.importorskip("torch").utils.data

    class Theirs(data.IterableDataset):
        def __iter__(self):
            return iter(np.arange(14).reshape(7, 2))

        def __len__(self):
            return 7

    for dataset in Theirs(), Calling(lambda i: np.array([i])):
        ours, theirs = (kind(dataset, batch_size, drop_last=drop_last) for kind in (DataLoader, data.DataLoader))
        assert (len(ours), epoch(ours)) == (len(theirs), epoch(theirs)) and isinstance(next(iter(ours)), mg.Tensor)


def test_a_stream_may_be_endless_and_seed_itself():
    class Seeded:
        def __iter__(self):
            random.seed(5)
            return (random.randrange(99) for _ in count())

    rng = random.Random(5)
    assert epoch(islice(DataLoader(Seeded(), num_workers=2), 5)) == [[rng.randrange(99)] for _ in range(5)]


def test_what_a_stream_refuses():
    with pytest.raises(ValueError, match="own order"):
        DataLoader(Stream(int), shuffle=True)
    list(islice(loader := DataLoader(Stream(int), 2), 3))
    with pytest.raises(ValueError, match="'batch_size' is 2, not 3"):
        DataLoader(Stream(int), 3).load_state_dict(loader.state_dict())
    (shorter := DataLoader(Stream(int, 4), 2)).load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="ended 2 samples before"):
        epoch(shorter)


SCRIPT = """
import multiprocessing, os, sys, time, numpy as np, minigrad as mg

class Slow:
    def __init__(self):
        self.ballast, self.lock = np.zeros(10**5), multiprocessing.get_context(sys.argv[1]).Lock()
    def __len__(self):
        return 99
    def __getitem__(self, index):
        with self.lock:
            noise = mg.random.normal()
        time.sleep(0 if index < 4 else 999)
        return noise

def first(num_workers):
    mg.random.seed(0)
    batches = iter(mg.data.DataLoader(Slow(), 4, num_workers=num_workers, multiprocessing_context=sys.argv[1]))
    return batches, next(batches).tolist()

if __name__ == "__main__" or sys.argv[2] == "unguarded":
    mg.set_default_dtype(mg.float64)
    batches, batch = first(2)
    assert batch == first(0)[1]
    print(*[child.pid for child in multiprocessing.active_children()], flush=True)
    if sys.argv[2] != "exit":
        next(batches)
"""


def script(folder, *arguments):
    (folder / "script.py").write_text(SCRIPT)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, folder / "script.py", *arguments], start_new_session=True, **pipes)


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as file:
            return ") Z " not in file.read()
    except OSError:
        return False


@pytest.mark.parametrize(
    ("method", "end"),
    [
        ("spawn", "interrupt"),
        slow("fork", "kill"),
        slow("fork", "interrupt"),
        slow("fork", "exit"),
        slow("spawn", "exit"),
    ]
    + [slow(method, "kill") for method in ("spawn", "forkserver")],
)
@posix
def test_no_worker_outlives_a_script(method, end, tmp_path):
    with script(tmp_path, method, end) as process:
        pids = process.stdout.readline().split()
        if end == "interrupt":
            os.killpg(process.pid, signal.SIGINT)
        elif end == "kill":
            process.kill()
        errors = process.communicate(timeout=60)[1]
    assert len(pids) == 2 and until(lambda: not any(map(is_running, pids))), errors
    assert errors.count("Traceback") == (end == "interrupt"), errors


def test_what_a_spawned_worker_needs_is_named():
    with pytest.raises(TypeError, match=r"can be pickled.*lambda"):
        iter(DataLoader(Calling(lambda i: i), num_workers=1, multiprocessing_context="spawn"))


@pytest.mark.large
def test_a_missing_guard_is_named(tmp_path):
    with script(tmp_path, "spawn", "unguarded") as process:
        assert "if __name__ == '__main__'" in process.communicate(timeout=60)[1].partition("a worker died")[2]
