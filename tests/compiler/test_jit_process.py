"""`jit` and the process: threads, fork, exit, memory, and a system without llvmlite."""

import gc
import os
import signal
import subprocess
import sys
import time
import tracemalloc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from jit_checks import assert_identical, batch, python, strict, training

import minigrad as mg
from minigrad.compiler.cpu import cores
from minigrad.core.threads import LOCK


def test_concurrent_calls_take_turns():
    total = mg.zeros(300_000)  # large enough for native code to let go of the GIL

    def add(x):
        total[...] = total + x
        return total.mean()

    functions = [strict(add), strict(add)]
    with ThreadPoolExecutor(4) as pool:
        means = list(pool.map(lambda n: functions[n % 2](1.0).item(), range(100)))
    assert sorted(means) == list(range(1, 101))


def test_concurrent_calls_take_turns_when_they_run_eagerly():
    total = mg.tensor(0)

    @mg.jit
    def add():
        value = total.item()
        time.sleep(0.001)  # invites another thread in
        total[...] = value + 1

    with warnings.catch_warnings(action="ignore", category=mg.JitWarning), ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: add(), range(20)))
    assert total.item() == 20


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000", "cpu.max": "400000 100000"}, [2, 4]),
        ("3:cpu,cpuacct:/host", {"cpu,cpuacct/cpu.cfs_quota_us": "50", "cpu,cpuacct/cpu.cfs_period_us": "100"}, [1]),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, []),
        ("nonsense", {}, []),
    ],
)
def test_quotas_of_control_groups(membership, files, expected, tmp_path):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(cores._quotas(tmp_path / "membership", tmp_path)) == expected


@pytest.mark.parametrize(
    ("cpus", "quotas", "asked", "expected"),
    [(8, [], "", 8), (8, [3], "0", 3), (8, [3], "2,1", 2), (4, [], "64", 4), (4, [], "many", 4)],
)
def test_the_default_number_of_threads(cpus, quotas, asked, expected, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cpus), raising=False)
    monkeypatch.setattr(cores, "_quotas", lambda *_: quotas)
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    assert cores._default() == expected


def test_a_wrong_number_of_threads():
    before = mg.get_num_threads()
    for count, error in (0, ValueError), (1.5, TypeError):
        with pytest.raises(error):
            mg.set_num_threads(count)
    assert mg.get_num_threads() == before


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="no timers")
@pytest.mark.parametrize("in_numpy", [False, True])
def test_an_interrupted_step_is_made_wholly_or_not_at_all(in_numpy, monkeypatch):
    monkeypatch.setitem(cores.setting, "threads", 2)
    large, small, w = mg.zeros(100_000), mg.zeros(()), mg.zeros((), requires_grad=True)

    @strict
    def step():
        large[...] += mg.cumprod(small[None] * 0 + 1)[0] if in_numpy else 1
        small[...] += 1
        w.grad = None
        (w * small).backward()

    step()
    gc.collect()  # Python ignores an interrupt that comes in a finalizer
    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for attempt in range(200):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 1e-5 + attempt * 2e-6 + attempt**3 * 5e-10)  # up to 4 ms
                for _ in range(1_000_000):
                    seen = small.numpy()  # so this one cannot be written in place
                    step()
            assert large[0].item() == large[-1].item() == small.item() == w.grad.item()
    finally:
        signal.signal(signal.SIGALRM, handler)
    assert seen > 1
    with pytest.raises(RuntimeError, match="un-acquired"):  # or other threads would wait for ever
        LOCK.release()


@pytest.mark.native
def test_a_long_step_can_be_interrupted_on_the_way(monkeypatch):
    from minigrad.compiler.cpu import program

    monkeypatch.setattr(program, "_LONG_CALL", 100)
    t, calls, call = training(), [], program.Region.call

    def interrupted(*given):
        calls.append(call(*given))
        if len(calls) == limit:
            raise KeyboardInterrupt

    monkeypatch.setattr(program.Region, "call", interrupted)
    step, limit = strict(t.step), None
    step(*batch(0))
    before, limit = t.state(), 2 * len(calls)
    with pytest.raises(KeyboardInterrupt):
        step(*batch(0))
    assert_identical(t.state(), before)


@pytest.mark.native
@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_fork_and_exit_with_busy_workers():
    script = """
        import os, signal, sys, threading, time, warnings
        import minigrad as mg
        mg.set_num_threads(3)
        warnings.simplefilter("ignore", DeprecationWarning)
        f, x = mg.jit(lambda x: (x @ x).sum()), mg.ones((256, 256))
        f(x)
        if not os.fork():
            signal.alarm(20)  # ends a child that hangs
            sys.exit(0 if f(x).item() == f(x[:128, :128]).item() * 8 == 2**24 else 1)
        print(os.wait()[1], f(x).item() == 2**24, threading.active_count())
        mg.set_num_threads(2)
        print(f(x).item() == 2**24, threading.active_count())
        for _ in range(200):  # until the workers sleep
            used = time.process_time()
            time.sleep(0.05)
            if is_idle := time.process_time() - used < 0.002:
                break
        print(is_idle)
        threading.Thread(target=lambda: all(f(x) is not None for _ in iter(int, 1)), daemon=True).start()
        time.sleep(0.02)
    """
    assert python(script).split() == ["0", "True", "3", "True", "2", "True"]


@pytest.mark.native
def test_without_llvmlite():
    """`make test-without-llvmlite` runs the others too."""
    chosen = ["test_jit.py", "test_jit_graphs.py", "-k", "state or results or masks or differentiating or graphs"]
    command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", "--without-llvmlite", *chosen]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout


@pytest.mark.native
@pytest.mark.skipif(sys.platform != "linux", reason="no prctl")
def test_where_executable_memory_is_forbidden():
    script = """
        import ctypes, sys, warnings
        import minigrad as mg
        if ctypes.CDLL(None).prctl(65, *map(ctypes.c_ulong, (1, 0, 0, 0))):  # PR_SET_MDWE
            sys.exit()
        with warnings.catch_warnings(record=True, action="always") as caught:
            print([mg.jit(lambda x: x + n)(mg.ones(1)).item() for n in range(3)], *[each.message for each in caught])
    """
    if not (output := python(script)):
        pytest.skip("needs Linux 6.3")
    assert output.startswith("[1.0, 2.0, 3.0]") and output.count("cannot allocate executable memory") == 1


def test_many_calls_hold_no_more_memory():
    t, (x, y) = training(), batch(0)
    step, forward = strict(t.step), strict(lambda x: mg.sort(t.model(x)).values)

    def held_after(calls):
        for _ in range(calls):
            step(x, y), forward(x)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    held_after(3)
    tracemalloc.start()
    try:
        before = held_after(100)
        assert held_after(1000) - before < 8000
    finally:
        tracemalloc.stop()


def test_arguments_results_and_dropped_functions_are_freed():
    t = training()
    step = strict(t.step)
    for seed in range(4):
        x, y = batch(seed)
        loss = step(x, y)
        gone = [weakref.ref(each) for each in (x, x._data, loss, loss._data)]
        del x, loss
        gc.collect(1)
        assert not any(reference() is not None for reference in gone), seed
    loss = step(*batch(0))
    gone = [weakref.ref(each) for each in (step, t.model, t.opt, t.model[0].weight._data)]
    del t, step
    gc.collect()
    assert [reference() for reference in gone] == [None] * 4 and loss.item() > 0
