"""Sources, sinks, and runs that start before their inputs exist."""

import io
import itertools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minigrad as mg

LONG = 60  # seconds; reached only if a test fails


@pytest.fixture
def graph():
    graph = mg.Graph()
    a, b = graph.input("a", ["n"]), graph.input("b", ["n"])
    graph.add_output("sum", a + b)
    graph.add_output("mean", a.sum() / a.shape[0])
    graph.add_output("picked", a[graph.input("at", [], "int64")])
    return graph


def workers():
    return [thread for thread in threading.enumerate() if thread.name == "minigrad graph"]


def test_outputs_come_as_soon_as_their_inputs_are_fed_again_and_again(graph):
    for size in range(1, 30):
        run, a = graph.start(), np.arange(size, dtype=np.float32)
        run.feed("a", a)
        a[:] = -1  # it was copied
        assert run.result("mean", LONG) == (size - 1) / 2
        with pytest.raises(TimeoutError, match="still to be fed: b, at"):
            run.result("sum", timeout=0)
        run.feed("at", size - 1)
        run.feed("b", mg.ones(size))
        results = run.wait()
        assert (results["sum"].tolist(), results["picked"]) == (list(range(1, size + 1)), size - 1)


def test_a_refused_feed_leaves_the_run_as_it_was(graph):
    run = graph.start()
    for name, array, error, message in [
        ("c", [1], KeyError, "no input 'c'; it has 'a', 'b', 'at'"),
        ("a", [[1]], ValueError, r"'a' must have shape \(n,\), not \(1, 1\)"),
        ("a", np.ones(3), TypeError, "must be float32, not float64"),
    ]:
        with pytest.raises(error, match=message):
            run.feed(name, array)
    run.feed("a", [1, 2])
    with pytest.raises(ValueError, match="fed already"):
        run.feed("a", [1, 2])
    with pytest.raises(ValueError, match=r"with n = 2, not \(3,\)"):
        run.feed("b", [1, 2, 3])
    with pytest.raises(KeyError, match="no output 'a'"):
        run.result("a")
    run.feed("b", [3, 4])
    assert run.result("sum", LONG).tolist() == [4, 6]


def test_a_failure_reaches_everyone_who_waits(graph):
    run = graph.start()
    with ThreadPoolExecutor() as pool:
        waiters = [pool.submit(run.result, "sum", LONG), pool.submit(run.result, "picked"), pool.submit(run.wait)]
        run.feed("a", [1, 2])
        run.feed("at", 2)
        assert [type(waiter.exception(LONG)) for waiter in waiters] == [IndexError] * 3
    with pytest.raises(IndexError):
        run.wait()


def test_a_run_is_not_reached_by_later_edits_and_its_thread_ends_when_it_is_abandoned(graph):
    run = graph.start()
    graph.remove_output("mean")
    run.feed("a", [1, 3])
    assert run.result("mean", LONG) == 2
    del run
    for thread in workers():
        thread.join(LONG)
    assert not workers()


def test_nothing_hangs_a_caller_or_the_exit():
    script = """
import threading, minigrad as mg
graph = mg.Graph()
graph.add_output("y", graph.input("x", [2]) * 2)
def wait():
    try:
        graph.start().wait()
    except RuntimeError as error:
        print(error)
wait()
threading.Thread(target=wait).start()
"""
    blocked = "import threading, minigrad as mg; g = mg.Graph(); g.source(threading.Event().wait, []); r = g.start()"
    outputs = [subprocess.check_output([sys.executable, "-c", x], timeout=LONG, text=True) for x in (script, blocked)]
    assert outputs[0].count("no thread left to feed it; still to be fed: x") == 2


@pytest.mark.parametrize("optimized", [False, True])
@pytest.mark.parametrize("how", ["run", "start", "bind", "jit"])
def test_sources_are_pulled_and_sinks_pushed_once_on_each_run(how, optimized):
    graph, counter, pushed = mg.Graph(), itertools.count(1), []

    def pull():
        return [next(counter)] * 2

    x, y = graph.source(pull, [2]), graph.source(pull, [2])
    graph.sink(pushed.append, x * x + x)
    graph.sink(pushed.append, graph.constant([7]))
    graph.add_output("o", 10 * x + y)
    if optimized:
        graph.optimize()
    runners = {"run": lambda: graph.run, "start": lambda: lambda: graph.start().wait(LONG)}
    run = (runners | {"bind": lambda: graph.bind().forward, "jit": lambda: mg.jit(graph)})[how]()
    assert [run()["o"].tolist() for _ in range(3)] == [[12, 12], [34, 34], [56, 56]]
    assert [x.tolist() for x in pushed] == [[2, 2], [7], [12, 12], [7], [30, 30], [7]]


def test_a_source_may_have_any_size_that_it_declares():
    graph, arrays = mg.Graph(), iter([[[1, 2]], [[1, 2], [3, 4]], [[1]]])
    x = graph.source(lambda: next(arrays), [None, 2], "int32")
    graph.add_output("flat", x.reshape(2 * x.shape[0]))
    assert [graph.run()["flat"].tolist() for _ in range(2)] == [[1, 2], [1, 2, 3, 4]]
    with pytest.raises(ValueError, match=r"'source' must have shape \(source_0, 2\), not \(1, 1\)"):
        graph.run()


def test_a_failing_sink_fails_the_run_and_none_can_wait_for_its_own(graph):
    graph.sink(lambda x: run.wait(), graph.inputs["a"])
    run = graph.start()
    run.feed("a", [1])
    with pytest.raises(RuntimeError, match="cannot wait for its own run"):
        run.wait(LONG)


@pytest.mark.parametrize("add", [lambda g: g.source(list, [0]), lambda g: g.sink(print, g.inputs["a"])])
def test_callbacks_cannot_be_saved(graph, add):
    add(graph)
    with pytest.raises(TypeError, match="a source or a sink"):
        graph.save(file := io.BytesIO())
    assert not file.getvalue()


def test_inputs_that_are_fed_in_mid_pass_are_checked_before_they_are_used():
    def feed_both():
        started.wait(LONG)
        run.feed("a", [1, 2])
        run.feed("b", [1])
        return 0

    graph = mg.Graph.trace(lambda a, b: a + b, mg.ones(2), mg.ones(2), dynamic_axes={"a": [0], "b": [0]})
    graph.replace(graph.inputs["a"], graph.inputs["a"] + graph.source(feed_both, ()))
    seen, started = [], threading.Event()
    graph.sink(seen.append, graph.outputs["output"])
    run = graph.start()
    started.set()
    with pytest.raises(ValueError, match="a_0 == b_0"):
        run.wait(LONG)
    assert not seen
