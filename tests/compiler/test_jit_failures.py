"""Where a function's Python cannot be skipped, and where a call raises."""

import itertools
import queue
import random
import re
import types

import numpy as np
import pytest
from jit_checks import assert_identical, assert_same, batch, eager, run, strict, training, way

import minigrad as mg
import minigrad.nn.functional as F


def count(own, x):
    own.t += 1
    return x * own.t


def replace(own, x):
    own.hidden = own.hidden + x
    return own.hidden


def append(own, x):
    own.log.append(x * 2)
    return sum(own.log)


def fill(own, x):
    own.array[0] += 1
    return x * own.array


def decay(own, x):
    opt = mg.optim.SGD([w := x.copy().requires_grad_()], 0.5)
    for _ in range(2):
        w.sum().backward()
        opt.step()
        opt.param_groups[0]["lr"] /= 2
    return w


class Noise(mg.Op):
    source: np.random.Generator

    def forward(self, x):
        return x + self.source.normal()


HERE = r"test_jit_failures.py:\d+"
OBSTACLES = {
    "branch": (lambda own, x: x if x.sum() > 1 else -x, "branching.*" + HERE),
    "item": (lambda own, x: x * x.sum().item(), r"\.item\(\).*" + HERE),
    "numpy": (lambda own, x: mg.tensor(x.numpy() * 2), r"\.numpy\(\).*" + HERE),
    "range": (lambda own, x: len(range(x.sum().astype("int64"))), HERE),
    "np.random": (lambda own, x: x + np.random.rand(), "np.random.rand.*" + HERE),
    "random": (lambda own, x: x + random.random(), "random"),
    "generator": (lambda own, x: x + own.rng.normal(), "it uses .*own.rng"),
    "op": (lambda own, x: own.noise(x), "own.noise.source"),
    "counter": (count, r"changes .*own\.t at .*" + HERE),
    "iterator": (lambda own, x: x + next(own.ticks), "own.ticks, a count"),
    "attribute": (replace, "own.hidden"),
    "list": (append, "own.log"),
    "array": (fill, "own.array"),
    "queue": (lambda own, x: (own.queue.put(x), own.queue.qsize()), HERE),
    "loader": (lambda own, x: sum(mg.data.DataLoader(x)), "DataLoader.*" + HERE),
    "setting": (lambda own, x: own.opt.param_groups[0].update(lr=2.0 + own.t) or x, None),
    "setting after a step": (decay, "setting of an optimizer"),
    "parameter": (lambda own, x: mg.nn.Parameter(x), "new Parameter"),
    "text": (lambda own, x: f"loss {x.sum():.2f}", "formats a tensor"),
}


@pytest.mark.parametrize("name", OBSTACLES)
def test_it_is_deferred_and_says_why(name):
    use, reason = OBSTACLES[name]

    def program(jit):
        random.seed(0), np.random.seed(0)
        own = types.SimpleNamespace(t=0, hidden=mg.zeros(2), log=[], array=np.zeros(2), ticks=itertools.count())
        own.rng, calls = np.random.default_rng(0), mg.tensor(0)
        own.noise, own.queue, own.opt = Noise(np.random.default_rng(0)), queue.Queue(), training().opt

        @jit
        def f(x):
            calls[...] += 1
            return use(own, x)

        for value in range(5):
            yield f(mg.full(2 if value < 4 else (1, 2), float(value))), calls.copy()
            if jit is strict and value == 1 and reason:
                assert way(f) == "deferred" and re.search(reason, f.explain().splitlines()[0]), f.explain()

    assert_identical(run(program, strict), run(program, eager))


@pytest.mark.parametrize("make", [lambda: np.random.default_rng(), lambda: mg.random.default_rng()])
def test_a_generator_that_is_seeded_afresh_in_each_call(make):
    f = mg.jit(lambda: mg.tensor(make().uniform(size=4)))
    assert f().tolist() != f().tolist()


def test_a_write_by_a_computed_name():
    last = types.SimpleNamespace(loss_1=0)
    f = strict(lambda x, n: setattr(last, f"loss_{n}", x * 2))
    assert [(f(mg.tensor(value), 1), last.loss_1.item())[1] for value in range(3)] == [0, 2, 4]


def test_a_hook_that_keeps_a_log():
    w, log = mg.ones(1, requires_grad=True), []
    w.register_hook(log.append)
    f = mg.jit(lambda x: (w * x).sum().backward())
    for value in range(4):
        f(mg.full(1, float(value)))
    assert [grad.item() for grad in log] == [0, 1, 2, 3]


def test_changes_to_arguments_reach_the_caller():
    def f(array, log, rate):
        array[0] += 1
        log.append(rate)

    array, log, jitted = np.zeros(2), [0.5], mg.jit(f)
    jitted(array, log, 1.5), jitted(array, log, 2.5)
    assert array.tolist() == [2, 0] and log == [0.5, 1.5, 2.5] and {type(x) for x in log} == {float}


@pytest.mark.parametrize("use", [lambda x: np.fft.fft(x).real, lambda x: x.view(np.int64) % 7])
def test_an_array_argument_that_only_numpy_can_handle(use):
    total = mg.zeros(())

    @mg.jit
    def f(x):
        total[...] += 1
        return mg.tensor(use(x))

    for x in np.arange(6.0).reshape(2, 3):
        assert_same(f(x), mg.tensor(use(x)))
    assert total.item() == 2


def test_a_function_that_treats_arrays_otherwise_than_tensors():
    f = mg.jit(lambda x: mg.tensor(x) / 4 if isinstance(x, np.ndarray) else x)
    assert f(mg.ones(1)).item() == 1
    assert [f(np.full(1, value)).item() for value in (1.0, 2.0)] == [0.25, 0.5] and way(f) == "whole"


def test_backward_through_what_was_recorded_before_the_call():
    w = mg.ones(1, requires_grad=True)
    f = mg.jit(lambda y: y.sum().backward())
    f(w * 2), f(w * w * 5)
    assert w.grad.item() == 12


def test_print_happens_on_every_call(capsys):
    f = strict(lambda x: print(f"{x:.1f}", x))
    f(mg.tensor(1.0)), f(mg.tensor(2.0))
    assert capsys.readouterr().out == "1.0 Tensor(1.)\n2.0 Tensor(2.)\n"


X, Y = batch(0)
MISTAKES = {
    "shape": ({"x": mg.ones((6, 7))}, ValueError, r"\(6, 7\)"),
    "batch": ({"y": Y[:5]}, ValueError, "5"),
    "label": ({"y": Y + 2}, IndexError, "3"),
    "negative label": ({"y": Y - 5}, IndexError, "-"),
    "dtype": ({"index": mg.tensor([0.5])}, IndexError, "float32"),
    "axis": ({"axis": 2}, mg.AxisError, "2"),
    "index": ({"index": mg.tensor([6])}, IndexError, "6"),
    "unused write": ({"target": mg.tensor([-7])}, IndexError, "-7"),
}


@pytest.mark.parametrize("is_whole", [False, True])
@pytest.mark.parametrize("earlier_calls", [0, 1, 4])
@pytest.mark.parametrize("name", MISTAKES)
@pytest.mark.sampled(3)
def test_a_call_that_raises(name, earlier_calls, is_whole):
    """A whole call that fails on its data changes nothing. In any other, what came before the error stands."""
    mistake, kind, message = MISTAKES[name]
    is_atomic = is_whole and name in ("label", "negative label", "index", "unused write")

    def program(jit):
        t, log = training(), []
        t.step(X, Y)

        @jit
        def step(x, y, index, target, axis):
            if not is_whole:
                log.append(axis)
            loss = t.step(x + mg.random.normal(size=x.shape), y)
            x.copy()[target] = 0
            return loss, x[index].sum(axis)

        good = {"x": X, "y": Y, "index": mg.tensor([5]), "target": mg.tensor([0]), "axis": 0}
        for _ in range(earlier_calls):
            step(**good)
        if jit is strict or not is_atomic:
            before = t.state()
            with pytest.raises(kind, match=message):
                step(**good | mistake)
            if is_atomic:
                assert_identical(t.state(), before)
        yield t.state(), step(**good), step(**good), t.state()

    assert_same(run(program, strict), run(program, eager))


@pytest.mark.parametrize(("dtype", "classes", "bad"), [("int64", 3, 3), ("uint8", 3, 156), ("int8", 300, -1)])
def test_a_bad_label_in_a_step_that_updates_in_place(dtype, classes, bad):
    w = mg.zeros((40, classes), requires_grad=True)
    opt = mg.optim.SGD([w], 0.1)

    @strict
    def step(y):
        opt.zero_grad()
        F.cross_entropy(w, y).backward()
        opt.step()

    labels = (np.arange(40) * 3 % classes).astype(dtype)
    step(labels), step(labels)
    before = w.tolist(), w.grad.tolist()
    labels[37] = bad
    with pytest.raises(IndexError, match=str(bad)):
        step(labels)
    assert (w.tolist(), w.grad.tolist()) == before


def test_an_error_in_a_result_that_is_not_used():
    f = strict(lambda x: (x**x, None)[1])
    f(mg.tensor([1]))
    with pytest.raises(ValueError, match="negative"):
        f(mg.tensor([-1]))


def test_a_function_that_has_to_run_eagerly_warns_once_or_if_strict_raises():
    def f(x):
        with mg.profile() as profile:
            return mg.exp(x * 2), profile.forward["exp"].calls

    jitted = mg.jit(f)
    with pytest.warns(mg.JitWarning, match=r"runs eagerly: it calls mg\.profile") as warnings:
        assert_identical([jitted(X) for _ in range(3)], [f(X)] * 3)
    assert len(warnings) == 1 and warnings[0].filename == __file__
    with pytest.raises(mg.JitError, match="profile"):
        strict(f)(X)


def test_jit_takes_only_functions():
    with pytest.raises(TypeError, match="Tensor"):
        mg.jit(mg.ones(1))
