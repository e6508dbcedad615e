"""`jit` and the process: threads, fork, exit, memory, and a system without llvmlite."""

import gc
import os
import time
import tracemalloc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from jit_checks import batch, python, strict, training

import minigrad as mg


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


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_fork_and_exit_with_busy_workers():
    script = """
        import os, signal, sys, warnings
        import minigrad as mg
        from minigrad.compiler.native import threads
        threads.thread_count = lambda: 2
        warnings.simplefilter("ignore", DeprecationWarning)
        f, x = mg.jit(lambda x: (x @ x).sum()), mg.ones((256, 256))
        f(x)
        if not os.fork():
            signal.alarm(20)  # ends a child that hangs
            sys.exit(0 if f(x).item() == f(x[:128, :128]).item() * 8 == 2**24 else 1)
        print(os.wait()[1], f(x).item() == 2**24, len(threads.pool._workers))
    """
    assert python(script) == "0 True 1"


def test_without_llvmlite():
    script = """
        import sys, warnings
        sys.modules["llvmlite"] = None
        import minigrad as mg, test_jit
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for name, test in list(vars(test_jit).items()):
                if name.startswith("test_") and test.__module__ == "jit_checks":
                    test()
        f = mg.jit(lambda x: x + 1)
        f(mg.ones(1))
        print([each.category.__name__ for each in caught], "in NumPy" in f.explain())
    """
    assert python(script) == "['JitWarning'] True"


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
