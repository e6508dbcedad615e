"""What other threads can do while one runs a jitted function."""

import os
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from jit_checks import python, strict

import minigrad as mg
from minigrad import nn
from minigrad.core.cpython import running_code

LARGE = 300_000  # enough for native code to let go of the GIL


@pytest.fixture(autouse=True)
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@contextmanager
def meanwhile(work):
    """Call `work` again and again in another thread. Gives the list of its results."""
    results, is_over = [], threading.Event()

    def repeat():
        while not is_over.is_set():
            results.append(work())

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(repeat)
        running.add_done_callback(lambda done: done.exception() and results.append(None))  # nobody waits for ever
        try:
            yield results
        finally:
            is_over.set()
        running.result()


def in_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


@pytest.mark.parametrize("jit", [lambda f: f, strict], ids=["eager", "jit"])
@pytest.mark.parametrize("saves", [40, pytest.param(200, marks=pytest.mark.large)])
def test_every_saved_state_is_whole_and_of_one_step(jit, saves, tmp_path):
    model = nn.ParameterList([mg.zeros(LARGE // 4), mg.zeros(100)])
    optimizer = mg.optim.Adam(model.parameters(), lr=1.0, betas=(0.5, 0.5), eps=0)

    @jit
    def step():
        optimizer.zero_grad()
        (model[0].sum() + model[1].sum()).backward()
        optimizer.step()

    with meanwhile(step):
        for _ in range(saves):
            mg.save([model.state_dict(), optimizer.state_dict()], tmp_path / "state")
            weights, state = mg.load(tmp_path / "state")
            assert np.ptp(np.concatenate([each.numpy() for each in weights.values()])) < 0.5
            assert len({each["step"].item() for each in state["state"].values()}) <= 1


def test_what_another_thread_has_read_never_changes():
    w = mg.zeros(LARGE, requires_grad=True)

    @strict
    def step():
        w.grad = None
        (w * w).sum().backward()
        with mg.no_grad():
            w[...] = w + 1

    step()
    with meanwhile(step):
        for _ in range(150):
            held = [w.numpy(), (w.grad if w.grad is not None else w).numpy(), (w * 1).numpy()]
            firsts = [each[0] for each in held]
            assert all((each == first).all() for each, first in zip(held, firsts))


@pytest.mark.parametrize("size", [1, LARGE])
def test_no_write_is_undone(size):
    for _ in range(4):  # each with a first call
        total = mg.zeros(size)
        with meanwhile(strict(lambda total=total: (total.__iadd__(1), None)[1])) as steps:
            for _ in range(75):
                total += 1
        assert total.min().item() == total.max().item() == 75 + len(steps)


@pytest.mark.parametrize("key", [0, (1, 2)])
def test_a_write_to_a_part_undoes_no_step(key):
    total = mg.zeros((2, 4))
    step = strict(lambda: (total.__iadd__(1), None)[1])
    step()
    with meanwhile(step) as steps:
        while not steps:
            time.sleep(1e-3)
        for _ in range(300):
            total[key] += 1
    expected = np.full((2, 4), 1 + len(steps))
    expected[key] += 300
    assert total.tolist() == expected.tolist()


def test_a_write_to_a_row_does_not_alarm_another_thread():
    x = mg.zeros((2, 8))
    with meanwhile(strict(lambda: x.sum())), meanwhile(lambda: x.sum()):
        for _ in range(300):
            x[0] += 1
    assert x.tolist() == [[300] * 8, [0] * 8]


def test_the_stack_of_another_thread_is_whole_though_its_generators_pause():
    @contextmanager
    def block():
        yield (lambda: 0)()

    def enter():
        with block():
            return threading.get_ident()

    with meanwhile(enter) as threads:
        while not threads:
            time.sleep(0.001)
        assert all(running_code(threads[0])[-1].co_name == "_bootstrap" for _ in range(20_000))


def test_a_write_that_a_worker_has_lost_raises():
    x = mg.zeros((2, 2))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: x[0].__iadd__(1)).result()
        with pytest.raises(TypeError, match="would have"):
            x.sum()


@pytest.mark.parametrize("writes_too", [False, True])
def test_a_write_during_the_first_call_stays(writes_too):
    w, has_read, has_written = mg.zeros(2), threading.Event(), threading.Event()

    def wait():
        has_read.set()
        assert has_written.wait(20)

    @mg.jit
    def f():
        if writes_too:
            w[...] += 1
        y = w * 2
        wait()
        return y

    with warnings.catch_warnings(action="ignore", category=mg.JitWarning), ThreadPoolExecutor(1) as pool:
        first = pool.submit(f)
        assert has_read.wait(20)
        w += 10
        has_written.set()
        first.result()
        assert w.tolist() == [10 + writes_too] * 2
        assert f().tolist() == [20 + 4 * writes_too] * 2


class Slow(mg.Op):
    def forward(self, x):
        time.sleep(1e-4)
        return x


@pytest.mark.parametrize("then", [lambda x: x, Slow()], ids=["native", "called back"])
def test_no_draw_repeats(then):
    def draw():
        return mg.random.randint(1 << 62, size=3)

    step = strict(lambda: (then(draw()), mg.random.uniform(size=LARGE // 4).sum())[0])
    with meanwhile(draw) as others:
        drawn = []
        while min(len(drawn), len(others)) < 200:
            drawn.append(step())
    assert len(np.unique(np.concatenate([each.numpy() for each in drawn + others]))) == 3 * len(drawn + others)


@pytest.mark.filterwarnings("ignore::minigrad.JitWarning")
def test_a_jitted_function_can_wait_for_a_thread_that_calls_another():
    total = mg.zeros(2)
    inner = strict(lambda: total.__iadd__(1).sum())

    class Waiting(mg.Op):
        def forward(self, x):
            return x + in_thread(lambda: double(mg.ones(1))).numpy()

    double, by_op = strict(lambda x: 2 * x), mg.jit(lambda x: Waiting()(x))
    outer = mg.jit(lambda x: x.item() + in_thread(inner))
    assert [outer(mg.ones(())).item() for _ in range(100)] == list(range(3, 203, 2))
    assert [by_op(mg.full(1, n)).item() for n in range(100)] == list(range(2, 102))


@pytest.mark.filterwarnings("ignore::minigrad.JitWarning")
def test_a_call_that_waits_in_any_other_way_is_overtaken_too():
    done = threading.Lock()

    @mg.jit
    def outer():
        with done:
            threading.Thread(target=lambda: (mg.random.uniform(), done.release())).start()
            return done.acquire(timeout=20)

    assert outer()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_a_fork_inherits_a_whole_step_and_no_lock():
    script = """
        import os, signal, threading, warnings
        import minigrad as mg
        warnings.simplefilter("ignore", DeprecationWarning)
        a, b = mg.zeros(300_000), mg.zeros(())

        @mg.jit
        def step():
            a[...] += 1
            b[...] += 1

        step()
        for work in step, mg.random.uniform:
            threading.Thread(target=lambda work=work: [0 for _ in iter(int, 1) if work() is ...], daemon=True).start()
        statuses = set()
        for _ in range(40):
            if not os.fork():
                signal.alarm(20)  # ends a child that hangs
                step(), mg.random.uniform()
                os._exit(not (a == b).all())
            statuses.add(os.wait()[1])
        print(statuses)
    """
    assert python(script).strip() == "{0}"
