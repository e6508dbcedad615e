"""`scan`, `while_loop` and `cond` equal the Python that they stand for, which `plain` spells out."""

import collections
import os
import signal
import threading
import tracemalloc
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from jit_checks import assert_identical, assert_same, compilations, eager, strict, way
from plain_loops import plain

import minigrad as mg
from minigrad import nn


def deferred(function):
    return strict(lambda *args: (print(end=""), function(*args))[1])


def in_a_graph(function):
    def call(*args):
        return [mg.tensor(y) for y in mg.Graph.trace(function, *args).run(*args).values()]

    return call


JITS = pytest.mark.parametrize("jit", [eager, strict, deferred])
XS = np.linspace(-1, 1, 60, dtype=np.float32).reshape(20, 3)


def agree(program, jit, expected_way=None):
    """`program(flow)` gives a function, its arguments, and what else to compare after each of three calls."""
    results = []
    for flow, transform in (mg, jit), (plain, eager):
        mg.random.seed(0)
        function, arguments, state = program(flow)
        function = transform(function)
        results.append([(function(*arguments), [x.copy() for x in state()], mg.random.get_state()) for _ in range(3)])
        if transform is strict and expected_way:
            assert way(function) == expected_way, function.explain()
    assert_same(*results)


@JITS
@pytest.mark.parametrize(
    "options", [{}, {"reverse": True}, {"checkpoint": True}, {"reverse": True, "checkpoint": True}]
)
@pytest.mark.parametrize("steps", [1, 16, 19])
@pytest.mark.sampled(3)
def test_a_scan_of_pytrees_and_its_gradient(jit, options, steps):
    def program(flow):
        w, unused = nn.Parameter(XS[:3]), nn.Parameter([1.0])

        def body(carry, x):
            h = mg.tanh(carry["h"] @ w + x[0] * carry["n"] / 9)
            return {"n": carry["n"] + 1, "h": h, "none": None}, (h.sum(), x[1] > 0, None, x[0] * 2, unused * 2)

        def f(xs):
            carry, ys = flow.scan(body, {"h": mg.ones(3), "n": 0, "none": None}, (xs, xs[:, 0]), **options)
            (carry["h"].sum() + (ys[0] ** 2).sum()).backward()
            return dict(sorted(carry.items())), ys, unused.grad

        return f, [mg.tensor(XS[:steps])], lambda: [w.grad]

    agree(program, jit, "whole")


@JITS
def test_a_body_with_dropout_and_batch_norm(jit):
    def program(flow):
        cell = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.3), nn.Tanh())

        def f(xs):
            cell.zero_grad()
            flow.scan(lambda h, x: (cell(h + x),) * 2, xs[:5], xs)[1].std().backward()

        return f, [mg.tensor(XS)], lambda: [*cell.buffers(), cell[0].weight.grad]

    agree(program, jit, "whole")


@JITS
def test_what_stops_a_gradient_in_a_body(jit):
    def program(flow):
        w = nn.Parameter([0.5, -0.3, 0.8])

        def body(h, x):
            with mg.no_grad():
                frozen = mg.cos(h * w)
            leaf = h.detach().requires_grad_()
            (slope,) = mg.gradients((leaf**2 * w).sum(), leaf)
            force = mg.grad(lambda q: mg.sin(q * w).sum())(h)
            return mg.tanh(frozen * w + slope / 4 + force + h.detach() * x), None

        return lambda xs: mg.gradients(flow.scan(body, mg.ones(3), xs)[0].sum(), w), [mg.tensor(XS)], list

    agree(program, jit, "whole")


@JITS
def test_writes_to_a_carry_and_to_the_outside(jit):
    def program(flow):
        total, w = mg.zeros(3), nn.Parameter([1.0, 2.0, 3.0])

        def body(carry, x):
            at, rows, a, b = carry
            rows[at % 4] += x * w + rows[(at + 1) % 4] / 2
            total[...] = total + x
            return (at + 1, rows, b.T, a), rows[0]

        def f(xs, rows):
            carry, ys = flow.scan(body, (0, rows, xs[:3], xs[3:6]), xs)
            return carry, ys, mg.gradients((carry[1] ** 2).sum(), w), rows

        return f, [mg.tensor(XS), mg.ones((4, 3))], lambda: [total]

    agree(program, jit, "whole")


def newton(flow, a, max_steps=40):
    return flow.while_loop(lambda x: abs(x * x - a) > 1e-9 * a, lambda x: (x + a / x) / 2, a, max_steps=max_steps)


def piecewise(flow, x):
    return flow.cond(x > 1, lambda x: mg.log(x - 1) * x, lambda x: mg.sqrt(1.5 - x) ** 3, x)


def nested(flow, x):
    def body(y, k):
        inner, _ = flow.scan(lambda z, _: (piecewise(flow, mg.sin(z * x) * k + 0.4), None), y, length=2)
        return newton(flow, inner**2 + 1), inner

    last, ys = flow.scan(body, x, mg.tensor([0.5, 2.0], mg.float64))
    return last + ys.sum()


FUNCTIONS = {
    "while": newton,
    "while, in chunks": lambda flow, x: newton(flow, x, 10**6),
    "cond": piecewise,
    "scan": lambda flow, x: flow.scan(lambda y, _: (mg.sin(y * x), y), x, length=4)[1].prod(),
    "nested": nested,
}
DERIVATIVES = {
    "first": mg.grad,
    "third": lambda f: mg.grad(mg.grad(mg.grad(f))),
    "forward": lambda f: lambda x: mg.jvp(f, (x,), (mg.ones_like(x),))[1],
}


@pytest.mark.parametrize(
    ("name", "order"),
    [(f, d) for f in FUNCTIONS for d in DERIVATIVES if d != "third" or f in ("scan", "cond", "while")],
)
@pytest.mark.sampled(2)
def test_derivatives_under_vmap_and_jit(name, order):
    xs, ours, theirs = mg.tensor([0.3, 1.2, 7.0], mg.float64), *[partial(FUNCTIONS[name], flow) for flow in (mg, plain)]
    expected = mg.stack([DERIVATIVES[order](theirs)(x) for x in xs])
    one, each = strict(DERIVATIVES[order](ours)), mg.vmap(DERIVATIVES[order](ours))
    assert_same([mg.stack([one(x) for x in xs]), each(xs)], [expected] * 2, 1e-7, 1e-9)
    assert way(one) == "whole" and compilations(one) == 1
    if order == "first":
        assert_same(strict(mg.grad(lambda xs: mg.vmap(ours)(xs).sum()))(xs), expected, 1e-7, 1e-9)


@JITS
def test_a_gradient_without_max_steps(jit):
    f = jit(mg.grad(lambda xs: mg.vmap(lambda x: newton(mg, x, None))(xs).sum() + newton(mg, xs[0], None)))
    assert_same(f(mg.tensor([4.0, 100.0], mg.float64)), mg.tensor([0.5, 0.05], mg.float64))
    assert jit is not strict or "needs max_steps" in f.explain()
    with pytest.raises(TypeError, match="needs max_steps"):
        mg.Graph.trace(mg.grad(lambda x: newton(mg, x, None)), 4.0)


@JITS
@pytest.mark.parametrize("is_mapped", [False, True])
def test_max_steps(jit, is_mapped):
    def count(n):
        return mg.while_loop(lambda i: i < n, lambda i: i + 1, 0, max_steps=5)

    f = jit(mg.vmap(count) if is_mapped else lambda n: count(n[1])[None])
    assert [f(mg.tensor([2, n]))[-1].item() for n in (0, 5)] == [0, 5]
    with pytest.raises(RuntimeError, match="max_steps=5"):
        f(mg.tensor([2, 6]))


@JITS
def test_a_branch_that_is_not_taken_neither_fails_nor_writes(jit):
    table, hits = mg.arange(3.0), mg.zeros(())

    def look_up(i):
        hits[...] += 1
        return table[i]

    f = jit(lambda i: mg.cond(i < 3, look_up, lambda i: -1.0, i))
    assert [f(mg.tensor(i)).item() for i in (9, 2, 7, 1)] == [-1, 2, -1, 1] and hits == 2
    g = jit(mg.vmap(lambda i: mg.cond(i < 3, lambda: table[i], lambda: -1.0)))
    assert g(mg.tensor([9, 2])).tolist() == [-1, 2] and g(mg.tensor([9, 8])).tolist() == [-1, -1]


@JITS
def test_the_parameters_of_the_other_branch_get_no_gradient(jit):
    a, b = nn.Parameter(2.0), nn.Parameter(3.0)
    jit(lambda x: mg.cond(x > 0, lambda: a * x, lambda: b * x).backward())(mg.tensor(5.0))
    assert a.grad == 5 and b.grad is None


@JITS
def test_draws_under_vmap(jit):
    def program(flow):
        def walk(x):
            inner = mg.vmap(lambda y: flow.scan(lambda z, _: (z + mg.random.normal(), None), y, length=2)[0])
            return flow.scan(lambda y, _: (inner(y) + mg.random.uniform(size=3), y), x, length=16)

        return mg.vmap(walk), [mg.tensor(XS[:4])], list

    agree(program, jit, "whole")


def test_examples_that_go_their_own_ways_draw_their_own_numbers():
    def first_above(limit):
        return mg.while_loop(lambda s: s[0] < limit, lambda s: (mg.random.uniform(), s[1] + 1), (0.0, 0))

    results = []
    for jit in eager, strict:
        mg.random.seed(0)
        f = jit(mg.vmap(first_above))
        results.append([f(mg.full(2000, 0.75)), f(mg.full(2000, 0.75))])
    assert_same(*results)
    (first, steps), (second, _) = results[0]
    assert len({*first.tolist(), *second.tolist()}) > 3990 and abs(steps.mean() - 4) < 0.3


@pytest.mark.parametrize("jit", [eager, strict, in_a_graph])
def test_a_scan_of_no_steps(jit):
    carry, ys = jit(lambda xs: mg.scan(lambda c, x: (c + x, mg.outer(c, x) > 0), mg.ones(3), xs))(mg.zeros((0, 3)))
    assert_same([carry, ys], [mg.ones(3), mg.zeros((0, 3, 3), bool)])


@pytest.mark.parametrize("needs_values", [False, True])
def test_a_scan_of_no_steps_stays_on_its_device(needs_values, gpu):
    w = mg.ones(3, device=gpu)
    carry, ys = mg.scan(lambda c, x: (c, w * (x.sum().item() if needs_values else x) + c), w, w[None][:0])
    assert (carry.device, ys.device, ys.shape) == (gpu, gpu, (0, 3))


def test_no_steps_have_no_side_effect(capsys):
    log, state = [], mg.zeros(())

    def body(c, _):
        state[...] += c.sum().item()
        log.append(c)
        return c, c

    assert mg.scan(body, mg.ones(2), length=0)[1].shape == (0, 2) and not log and state == 0
    assert mg.scan(lambda c, _: (c, print(c)), 1, length=0) == (1, None) and not capsys.readouterr().out


@JITS
def test_a_python_number_takes_the_type_of_the_first_step(jit):
    xs = mg.tensor([1e-9] * 20, mg.float64)
    assert jit(lambda xs: mg.scan(lambda c, x: (c + x, None), 0, xs)[0])(xs).item() == pytest.approx(2e-8, 1e-12)
    assert jit(lambda xs: mg.scan(lambda c, x: (c + x, None), 0.1, xs)[0])(xs).item() == pytest.approx(
        0.1 + 2e-8, 1e-12
    )


State = collections.namedtuple("State", "position extras")
CHANGES = {
    r"carry\.extras\['v'\] is float32\[2\] and then float32\[4\]": lambda s: State(s[0], {"v": mg.tile(s[1]["v"], 2)}),
    r"carry\.position is int64\[\] and then float32\[\]": lambda s: s._replace(position=s.position / 2),
    r"carry\.extras\['v'\] is a tensor and then None": lambda s: State(s[0], {"v": None}),
    r"carry\.extras is a dict of 'v' and then a dict of 'u', 'v'": lambda s: State(s[0], s[1] | {"u": s[0]}),
    "carry is a State of 2 and then a tuple of 2": tuple,
}


@pytest.mark.parametrize("jit", [eager, strict, in_a_graph])
@pytest.mark.parametrize("message", CHANGES)
def test_a_carry_that_changes_is_named(message, jit):
    change, init = CHANGES[message], lambda x: State(mg.tensor(0), {"v": x})
    with pytest.raises((TypeError, ValueError), match=message):
        jit(lambda x: mg.scan(lambda s, _: (change(s), None), init(x), length=2))(mg.ones(2))
    with pytest.raises((TypeError, ValueError), match=message.replace("carry", "state")):
        jit(lambda x: mg.while_loop(lambda s: s.position < x[0], change, init(x)))(mg.ones(2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mg.scan(max, 0), "one number of steps"),
        (lambda: mg.scan(max, 0, mg.ones(2), 3), r"\[2, 3\]"),
        (lambda: mg.scan(max, 0, length=-1), r"\[-1\]"),
        (lambda: mg.scan(max, 0, [1, 2]), "make it a tensor"),
        (lambda: mg.scan(mg.add, 0, mg.ones(2)), r"a pair \(carry, y\)"),
        (lambda: mg.while_loop(lambda x: x > 0, abs, mg.ones(2)), r"one number, but has shape \(2,\)"),
        (
            lambda: mg.vmap(lambda x: mg.cond(x > 0, lambda: x, lambda: x[None]))(mg.ones(2)),
            r"result is float32\[\] and",
        ),
        (lambda: mg.vmap(lambda x: mg.cond(x > 0, print, print))(mg.ones(2)), "not closed: it uses"),
    ],
)
def test_wrong_calls(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("steps", [3, 40])
@pytest.mark.parametrize("habit", ["log", "count", "draw", "item", "hook"])
def test_a_body_with_python_in_it_runs_as_python(habit, steps):
    def program(flow):
        own, rng, w = SimpleNamespace(log=[], count=0), np.random.default_rng(0), nn.Parameter(0.5)

        def body(c, x):
            if habit == "log":
                own.log.append(c.detach())
            if habit == "count":
                own.count += 1
            c = mg.tanh(c * w + x + own.count / 50)
            if habit == "hook":
                c.register_hook(lambda grad: grad / 2)
            c = c + rng.normal() if habit == "draw" else c
            return c + c.item() if habit == "item" else c, None

        f = lambda xs: mg.gradients(flow.scan(body, 0.0, xs)[0], w)  # noqa: E731
        return f, [mg.linspace(0, 1, steps)], lambda: [*own.log, mg.tensor(own.count)]

    agree(program, strict)
    f, arguments, _ = program(mg)
    (jitted := strict(f))(*arguments)
    assert way(jitted) != "whole" and "test_control.py:" in jitted.explain()
    if habit in ("log", "count", "draw"):
        with pytest.raises(TypeError, match=r"not closed: .*test_control.py:"):
            mg.Graph.trace(f, *arguments)


@pytest.mark.native
def test_a_long_loop_is_one_kernel_and_is_compiled_once():
    own = SimpleNamespace(rate=0.5)
    f = deferred(mg.grad(lambda x: mg.scan(lambda y, _: (y + own.rate * 1e-4 * x, None), x, length=100_000)[0]))
    for own.rate in 0.5, 0.25, 0.125:
        assert f(mg.tensor(1.0, mg.float64)).item() == pytest.approx(1 + 10 * own.rate)
    assert compilations(f) == 1 and "NumPy" not in f.explain() and f.explain().count("100000 times") <= 2


@JITS
def test_a_body_with_an_op_that_is_not_native(jit):
    def program(flow):
        w = nn.Parameter(np.linspace(1, 2, 60, dtype=np.float32))
        body = lambda h, x: (mg.sort(mg.sin(h * w + x.sum())).values, h[0])  # noqa: E731
        return lambda xs: mg.gradients(flow.scan(body, xs.flatten(), xs)[1].sum(), w), [mg.tensor(XS)], list

    agree(program, jit, "whole")


@pytest.mark.native
def test_the_number_of_threads_changes_no_bit():
    mg.random.seed(0)
    cell, xs, before, results = nn.GRUCell(128, 256), mg.random.normal(size=(4, 64, 128)), mg.get_num_threads(), []
    f = mg.grad(lambda xs: mg.scan(lambda h, x: (cell(x, h), None), mg.zeros((64, 256)), xs)[0].sum())
    try:
        for threads in 1, 3:
            mg.set_num_threads(threads)
            results.append(strict(f)(xs))
    finally:
        mg.set_num_threads(before)
    assert_identical(*results)
    assert_same(results[0], f(xs))


@pytest.mark.parametrize(
    ("jit", "steps", "size"),
    [
        (eager, 400, 2048),
        pytest.param(strict, 100_000, 64, marks=pytest.mark.native),
        pytest.param(eager, 100_000, 64, marks=pytest.mark.large),
    ],
)
def test_checkpoint_keeps_the_square_root_of_the_steps(jit, steps, size):
    f = jit(
        mg.grad(lambda x: mg.scan(lambda y, _: (y + y * y / steps, None), x, length=steps, checkpoint=True)[0].sum())
    )
    strict(lambda x: mg.scan(lambda y, _: (y @ y, None), x, length=2))(mg.ones((512, 512)))  # loads the compiler
    tracemalloc.start()
    try:
        grad = f(mg.full(size, 0.5, mg.float64))
        assert tracemalloc.get_traced_memory()[1] < 8 * size * 6 * steps**0.5 + (3 << 20) * (jit is strict) + (1 << 19)
    finally:
        tracemalloc.stop()
    assert grad[0].item() == pytest.approx(4, 20 / steps)  # of x / (1 - x)


@pytest.mark.skipif(os.name != "posix", reason="it sends a signal")
@pytest.mark.parametrize("jit", [strict, deferred])
def test_ctrl_c_stops_an_endless_loop(jit):
    state = mg.zeros(())

    @jit
    def f(step):
        def body(x):
            state[...] += 1
            return x + step

        last = mg.while_loop(lambda x: x < 3, body, 0.0)
        state[...] += last

    f(mg.tensor(1.0))
    threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        f(mg.tensor(0.0))
    assert state == 6
    f(mg.tensor(3.0))
    assert state == 10
