"""Functions whose Python has to run: they do what they do without `jit`, and their ops still run compiled."""

import contextlib
import contextvars
import enum
import functools
import logging
import os
import queue
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from jit_checks import (
    as_eager,
    assert_identical,
    assert_same,
    batch,
    compilations,
    eager,
    python,
    run,
    strict,
    training,
    way,
)
from peers import torch
from scipy.stats import qmc
from sklearn.preprocessing import StandardScaler

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn
from minigrad.compiler.frontend import budget

# What lies outside minigrad. Each gives a function that reads a number, and one that makes that another.


def a_pandas_column(patch):
    frame = pd.DataFrame({"a": [1.0]})
    return lambda: mg.tensor(frame["a"]), lambda n: frame.__setitem__("a", [float(n)])


def a_refitted_scaler(patch):
    scaler = StandardScaler().fit([[0], [1]])
    return lambda: scaler.transform([[3]]), lambda n: scaler.fit([[0], [n + 1]])


def the_environment(patch):
    return lambda: float(os.environ.get("GAIN_FOR_A_TEST", "1")), lambda n: patch.setenv("GAIN_FOR_A_TEST", str(n))


def a_context_variable(patch):
    variable = contextvars.ContextVar("gain", default=1)
    return variable.get, variable.set


def a_queue(patch):
    items = queue.SimpleQueue()
    return items.qsize, items.put


def a_loader_that_grows(patch):
    loader = mg.data.DataLoader(dataset := [0])
    return lambda: len(loader), dataset.append


def a_cache_that_is_cleared(patch):
    own = SimpleNamespace(n=0)
    cached = functools.cache(lambda: own.n)
    return cached, lambda n: (setattr(own, "n", n), cached.cache_clear())


def a_new_class(patch):
    kinds = [type("Kind", (), {"value": n}) for n in range(5)]
    item = kinds[0]()
    return lambda: item.value, lambda n: setattr(item, "__class__", kinds[n])


def new_defaults(patch):
    def read(n=0):
        return n

    return read, lambda n: setattr(read, "__defaults__", (n,))


def the_order_of_a_dict(patch):
    items = {"a": 1, "b": 2}
    return lambda: next(iter(items.values())), lambda n: items.update({(key := next(iter(items))): items.pop(key)})


def a_registered_function(patch):
    read = functools.singledispatch(lambda x: 0)
    return lambda: read(1), lambda n: read.register(int, lambda x: n)


def a_name_in_globals(patch):
    return lambda: globals().get("LOOKED_UP", 0), lambda n: patch.setitem(globals(), "LOOKED_UP", n)


def a_patched_layer(patch):
    layer = nn.Identity()
    return lambda: layer(1.0), lambda n: setattr(layer, "forward", lambda x: x * n)


def a_patched_layer_class(patch):
    layer = nn.Identity()
    return lambda: layer(1.0), lambda n: patch.setattr(nn.Identity, "forward", lambda self, x: x * n)


def a_member_in_the_place_of_none(patch):
    model = nn.Module()
    model.head = None
    return lambda: len(list(model.parameters())), lambda n: setattr(model, "head", nn.Linear(1, 1, bias=n % 2))


class Settings:
    gain = 1


class Block(nn.Module):
    gain = 1


def new_attributes(kind):
    def route(patch):
        item = kind()
        return lambda: item.gain, lambda n: setattr(item, "__dict__", vars(item) | {"gain": n})

    return route


def a_shadowed_class_attribute(patch):
    item = Settings()
    item.other = 0
    return lambda: item.gain, lambda n: (vars(item).clear(), setattr(item, "gain", n))


def the_value_of_an_enum(patch):
    kind = enum.Enum("Kind", {"A": {"gain": 1}})
    return lambda: kind.A.value["gain"], lambda n: kind.A.value.update(gain=n)


def namespace(read):
    def route(patch):
        own = SimpleNamespace(gain=1)
        return lambda: read(own), lambda n: setattr(own, "gain", 10**n)

    return route


def draws(make):
    def route(patch):
        return make(), lambda n: None

    return route


def seeded_torch():
    torch.manual_seed(0)
    return lambda: torch.rand(1).item()


ROUTES = {
    f.__name__: f
    for f in (
        *(a_pandas_column, a_refitted_scaler, the_environment, a_context_variable, a_queue, a_loader_that_grows),
        *(a_cache_that_is_cleared, a_new_class, new_defaults, the_order_of_a_dict, a_registered_function),
        *(a_name_in_globals, a_patched_layer, a_patched_layer_class, a_member_in_the_place_of_none),
        *(a_shadowed_class_attribute, the_value_of_an_enum),
    )
} | {
    "a new __dict__": new_attributes(Settings),
    "a module's new __dict__": new_attributes(Block),
    "a shown namespace": namespace(lambda own: len(f"{own}")),
    "a formatted namespace": namespace(lambda own: len("{0.gain}".format(own))),  # noqa: UP030, UP032
    "a compared namespace": namespace(lambda own: own == SimpleNamespace(gain=1)),
    "qmc": draws(lambda: qmc.Halton(1, rng=0).random),
    "torch": draws(seeded_torch),
    "spawn": draws(lambda: lambda rng=np.random.default_rng(0): rng.spawn(1)[0].random()),  # noqa: B008
}


@pytest.mark.parametrize("route", ROUTES)
def test_what_changes_outside(route):
    def program(jit):
        with pytest.MonkeyPatch.context() as patch:
            read, change = ROUTES[route](patch)
            f = jit(lambda x: x * read())
            for n in range(1, 5):
                yield f(mg.ones(1)), f(mg.ones(1))
                change(n)

    expected = run(program, eager)
    assert len({result.tolist().__repr__() for result, _ in expected}) > 1
    assert_same(run(program, strict), expected)


def test_a_log_and_a_file_get_every_call(caplog, tmp_path):
    with open(tmp_path / "log", "w") as file, caplog.at_level(logging.INFO):
        f = strict(lambda x: (logging.info("%s", x * 2), file.write("."))[0])
        for value in range(3):
            f(mg.tensor(value))
    assert caplog.messages == ["Tensor(0)", "Tensor(2)", "Tensor(4)"] and (tmp_path / "log").read_text() == "..."


def test_a_callable_object_of_a_class_without_a_file():
    code = """
        import functools, minigrad as mg
        class Scale:
            beta = 1.0
            def __call__(self, x):
                return x * self.beta
        scale = Scale()
        f = mg.jit(functools.partial(scale))
        for scale.beta in (1.0, 1.0, 2.0, 3.0):
            print(f(mg.tensor(1.0)).item(), end=" ")
    """
    assert python(code) == "1.0 1.0 2.0 3.0"


@as_eager
def test_ops_in_a_thread_pool(jit):
    w = mg.ones(2, requires_grad=True)
    with ThreadPoolExecutor(2) as pool:

        @jit
        def f(x):
            hidden = mg.tanh(x * w)
            parts = list(pool.map(lambda k: (hidden * k).sum(), (1, 2)))
            pool.submit(parts[0].backward, retain_graph=True).result()
            return (parts[0] + parts[1]) * x

        for value in range(4):
            yield f(mg.full(2, value / 2)), w.grad


def test_a_custom_op_with_state_runs_once_a_call():
    class Counting(mg.Op):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x * self.calls

    op = Counting()
    f = strict(lambda x: op(x + 1) * 2)
    assert [f(mg.zeros(())).item() for _ in range(4)] == [2, 4, 6, 8]


def test_under_a_debugger_every_line_runs():
    lines, f = [], strict(lambda x: x + 1)
    sys.settrace(lambda frame, event, _: lines.append(frame.f_code))
    try:
        results = [f(mg.tensor(value)).item() for value in range(3)]
    finally:
        sys.settrace(None)
    assert results == [1, 2, 3] and lines.count(f.__wrapped__.__code__) == 3 and "debugger" in f.explain()


@as_eager
def test_results_that_are_held_elsewhere_keep_their_identity(jit):
    kept, array = [mg.ones(1)], np.zeros(2)
    for f in jit(lambda given: kept), jit(lambda given: given), jit(lambda given: array):
        for given in [mg.ones(1)], [mg.zeros(1)]:
            yield [f(given) is each for each in (kept, given, array)]


@as_eager
def test_a_reshape_that_has_to_copy_can_be_written(jit):
    calls = []

    @jit
    def f(x):
        calls.append(None)
        y = x * 2
        flat = y.T.reshape(-1)
        flat[0] = 7
        return flat, y + 1

    for _ in range(2):
        yield f(mg.ones((2, 3)))


# NumPy arguments

TIMES = 1_700_000_000 + np.array([0, 1, 5])
PIXELS = np.arange(6, dtype=np.uint8).reshape(2, 3) * 50
LINEAR = nn.Linear(3, 2)  # with weights whose sums are exact in any order
LINEAR.load_state_dict({"weight": mg.arange(6.0).reshape(LINEAR.weight.shape) - 2, "bias": mg.ones(2)})
ON_ARRAYS = {
    "mean of integers": (lambda t: t - t.mean(), TIMES, None),
    "sort": (lambda a: (a.sort(), mg.tensor(a))[1], np.array([3.0, 1, 2]), "deferred"),
    "scalar": (mg.grad(np.sin), np.float64(1e6 + 0.1), None),
    "0-d": (lambda a: mg.tensor(a) + a, np.array(0.1), None),
    "type": (lambda a: mg.tensor(type(a) is np.ndarray), PIXELS, "deferred"),
    "returned": (lambda a: np.sin(a), PIXELS, "deferred"),
    "divided": (lambda a: mg.tensor(a / 255), PIXELS, "whole"),
    "wrapping": (lambda a: mg.tensor(a * 3 + 200), PIXELS, "whole"),
    "methods": (lambda a: mg.exp(-a.T.reshape(-1)[1:].astype("float32") / 99), PIXELS, "whole"),
    "standardized": (lambda a: mg.tensor((a - a.mean(0)) / np.std(a)), PIXELS / 7, "whole"),
    "a model": (nn.Sequential(nn.Flatten(), nn.Dropout(0.0), LINEAR), np.float32(PIXELS), "whole"),
    "mask": (lambda a: mg.tensor(a[a > 60]), PIXELS, "deferred"),
    "rows": (lambda a: mg.stack([row * 2 for row in a]), PIXELS, "whole"),
}


@pytest.mark.parametrize("name", ON_ARRAYS)
def test_an_array_argument_means_what_it_does_without_jit(name):
    function, array, expected_way = ON_ARRAYS[name]
    jitted = strict(function)
    for offset in range(3):
        ours, theirs = (np.asarray(array + offset) if type(array) is np.ndarray else array + offset for _ in range(2))
        assert_same([jitted(ours), ours], [function(theirs), theirs], 1e-6, 1e-12)
    assert expected_way in (None, way(jitted))


@as_eager
def test_an_array_that_is_changed_after_an_op_has_taken_it(jit):
    buffer = np.zeros(3, np.float32)

    @jit
    def f(x):
        first, shared = x + buffer, x + mg.asarray(buffer, copy=False)
        buffer[:] += 1
        return first, shared, x + buffer

    for _ in range(3):
        yield f(mg.ones(3))


def test_pythons_own_checks_on_a_float():
    f = strict(lambda x, s: x * (1 / s))
    assert f(mg.ones(()), 2.0).item() == 0.5
    with pytest.raises(ZeroDivisionError):
        f(mg.ones(()), 0.0)


@pytest.mark.parametrize(
    "use", [lambda s: nn.utils.clip_grad_norm_([], s), lambda s: mg.random.bernoulli(s, size=2)], ids=["clip", "draw"]
)
def test_a_float_argument_is_checked_and_may_vary(use):
    f = strict(use)
    f(0.25), f(0.5)
    assert way(f) == "whole" and compilations(f) == 1
    with pytest.raises(ValueError, match="-2"):
        f(-2.0)


def test_numpys_error_state_holds():
    f = strict(lambda a: mg.tensor(1 / a))
    f(np.ones(2))
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        f(np.zeros(2))


@as_eager
def test_an_argument_is_stored_where_its_first_value_was(jit):
    own = SimpleNamespace(beta=0.0)

    @jit
    def g(x, beta):
        own.beta = beta
        return x * own.beta

    for beta in 0.0, 0.25, 0.5:
        yield g(mg.ones(1), beta), own.beta


@as_eager
def test_attributes_of_functions_and_tensors(jit):
    p, q = nn.Parameter([1.0]), nn.Parameter([1.0])

    @jit
    def counted(x):
        counted.calls += 1
        return x

    @jit
    def saving(x):
        p.saved = x * 2

    @jit
    def saving_on_an_argument(x, q):
        q.saved = x * 3

    counted.calls = 0
    for x in mg.arange(3.0):
        yield counted(x), saving(x), saving_on_an_argument(x, q), counted.calls, p.saved, q.saved


@as_eager
def test_what_is_equal_and_not_the_same(jit):
    f, g = jit(lambda x: x * isinstance(x, nn.Parameter)), jit(lambda x, n: (print(end=""), x**n)[1])
    yield f(nn.Parameter([1.0])), f(mg.ones(1, requires_grad=True))
    yield [g(mg.tensor(-np.inf), n) for n in (3.0, 1.5, 2.5, 0.5)]
    h = jit(lambda x, fill: (print(end=""), 1 / mg.pad(x, 1, constant_values=fill))[1])
    yield h(mg.ones(1), 0.0), h(mg.ones(1), -0.0)


# Errors


def deferred(function):
    return strict(lambda *args: (print(end=""), function(*args))[1])


@pytest.mark.parametrize("handler", ["try", "suppress"])
@pytest.mark.parametrize("is_known", [False, True])
def test_an_error_that_is_caught(handler, is_known):
    def program(jit):
        table, failures = mg.arange(3.0), mg.tensor(0)

        @jit
        def f(i):
            i = i if is_known else (i * 1.0).astype("int64")
            if handler == "suppress":
                with mg.no_grad(), contextlib.suppress(IndexError):
                    return table[i]
            else:
                try:
                    with mg.no_grad():
                        return table[i]
                except IndexError:
                    pass
            failures[...] += 1
            return table[:1] - 9

        for index in 7, 1, 2, 7, 0, 5:
            yield f(mg.tensor([index])), failures.copy()

    assert_identical(run(program, strict), run(program, eager))


def test_a_known_index_is_checked_at_once():
    lines = []
    f = deferred(lambda x, y: (F.cross_entropy(x * 2, y.reshape(-1) + 1), lines.append(1)))
    f(mg.ones((2, 3)), mg.tensor([[0], [1]]))
    with pytest.raises(IndexError, match="label 3"):
        f(mg.ones((2, 3)), mg.tensor([[0], [2]]))
    assert lines == [1]


@pytest.mark.parametrize("ending", ["return", "read", "read in a try", "raise"])
def test_no_write_after_a_late_error_happens(ending):
    before, after, w = mg.zeros(200_000), mg.zeros(200_000), mg.ones(3, requires_grad=True)
    optimizer, kept = mg.optim.SGD([w], 0.25, momentum=0.5), []

    def step(x):
        before[0] += 1
        loss = w[x.argmax() * 3] * 2
        after[0] += 1
        before[0] += 10
        loss.backward()
        optimizer.step()
        kept[:] = loss, x + 1
        if ending == "read in a try":
            with contextlib.suppress(IndexError):
                loss.item()
            after[1] += 1
        if ending == "raise" and x[1] > 0:
            raise KeyError
        return loss.item() if ending == "read" else loss

    f = deferred(step)
    for _ in range(3):
        f(mg.tensor([1.0, 0.0]))
    state = after[:2].tolist(), w.tolist(), w.grad.tolist(), optimizer.state[w]["momentum_buffer"].tolist()
    with pytest.raises(IndexError, match="index 3"):
        f(mg.tensor([0.0, 1.0]))
    assert before[0].item() == 34
    assert state == (after[:2].tolist(), w.tolist(), w.grad.tolist(), optimizer.state[w]["momentum_buffer"].tolist())
    assert kept[1].tolist() == [1, 2]
    with pytest.raises(RuntimeError, match=r"no value.*index 3"):
        kept[0].item()


def test_ctrl_c_leaves_what_was_done_before_it():
    total = mg.zeros(())

    def step(is_interrupted):
        total[...] += 1
        if is_interrupted:
            raise KeyboardInterrupt

    f = deferred(step)
    f(False)
    with pytest.raises(KeyboardInterrupt):
        f(True)
    assert total.item() == 2 and type(total._data) is np.ndarray


# No cliffs


class Momentum(mg.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @mg.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                state["t"] = state.get("t", 0) + 1
                state["mean"] = 0.9 * state.get("mean", 0) + 0.1 * p.grad
                p -= group["lr"] / (1 - 0.9 ** state["t"]) * state["mean"]


@dataclass
class Batch:
    x: mg.Tensor
    y: mg.Tensor


def busy(jit, habit):
    """A training run with one habit of ordinary programs. Gives its step, a function for call `n`, and its state."""
    t = training(Momentum if habit == "own optimizer" else mg.optim.Adam)
    scheduler, rng = mg.optim.lr_scheduler.CosineAnnealingLR(t.opt, 50), np.random.default_rng(0)
    own, positions = SimpleNamespace(n=0, beta=1.0, log=[], mean=mg.zeros(3)), mg.random.normal(size=(40, 4))
    if habit == "hook":
        t.model[1].register_forward_hook(lambda module, inputs, output: setattr(own, "features", output.detach()))

    @jit
    def step(data, position, names):
        x, y = (data.x, data.y) if habit == "dataclass" else data
        x = x + positions[position] + positions[position : position + 6] * position
        x = x + mg.tensor(rng.normal(size=4), "float32") if habit == "np.random" else x
        logits = t.model(x)
        loss = F.cross_entropy(logits, y) * own.beta
        if habit == "branch" and loss > 1.05:
            loss = mg.sqrt(loss)
        t.opt.zero_grad()
        loss.backward()
        t.opt.step()
        if habit == "count":
            own.n += 1
        if habit == "buffer":
            own.mean = 0.9 * own.mean + 0.1 * logits.detach().mean(0)
        if habit == "meter":
            own.log.append(np.float32([loss.item(), (logits.argmax(1) == y).mean().item()]))
        if habit == "scheduler":
            scheduler.step()
        return loss.detach()

    def call(n):
        own.beta = 1 - n / 100 if habit == "annealed" else 1.0
        data = Batch(*batch(n)) if habit == "dataclass" else batch(n)
        loss = step(data, n if habit == "position" else 0, [f"{n}.png"] if habit == "file names" else None)
        if habit == "own optimizer":
            scheduler.step()
        return loss

    return step, call, SimpleNamespace(t=t, own=own, scheduler=scheduler, rng=rng)


HABITS = ["count", "buffer", "hook", "meter", "scheduler", "np.random", "branch"]
HABITS += ["own optimizer", "annealed", "position", "dataclass", "file names"]


@pytest.mark.native
@pytest.mark.parametrize("habit", HABITS)
def test_an_ordinary_step_compiles_a_few_times(habit):
    def program(jit):
        step, call, parts = busy(jit, habit)
        for n in range(24):
            yield call(n)
            assert jit is eager or n < 2 or way(step) == "deferred"
        assert jit is eager or (compilations(step) <= 3 and "NumPy" not in step.explain())
        yield parts.t.state(), vars(parts.own)

    assert_same(run(program, mg.jit), run(program, eager), 1e-3, 1e-4)


@pytest.mark.parametrize("habit", ["meter", "branch", "own optimizer", "annealed", "position"])
def test_a_resumed_run_is_the_same_bit_for_bit(habit):
    (_, first, old), (_, second, new) = (mg.random.seed(0) or busy(mg.jit, habit) for _ in range(2))
    for n in range(5):
        first(n)
    for name in "model", "opt":
        getattr(new.t, name).load_state_dict(getattr(old.t, name).state_dict())
    new.scheduler.load_state_dict(old.scheduler.state_dict())
    assert_identical([*map(second, range(5, 10)), new.t.state()], [*map(first, range(5, 10)), old.t.state()])


KEYS = {
    "row": lambda t: t,
    "column": lambda t: (slice(None), -t),
    "window": lambda t: slice(t, t + 2),
    "window behind an integer": lambda t: (1, slice(None), slice(t, t + 2)),
    "two windows": lambda t: (slice(t, t + 2), None, ..., slice(t + 1, t + 4)),
    "beside an array": lambda t: (mg.tensor([0, 2]), t),
    "with a step": lambda t: (..., slice(t + 4, t, -2)),
}


@pytest.mark.parametrize("as_position", [int, mg.tensor])
@pytest.mark.parametrize("name", KEYS)
def test_a_position_that_varies_is_compiled_once(name, as_position):
    def program(jit):
        cache, w = mg.zeros((8, 8, 9)), mg.random.normal(size=(8, 8, 9)).requires_grad_()

        @jit
        def f(t):
            key = KEYS[name](t)
            cache[key] = cache[key] + w[key].detach() + 1
            return mg.gradients((w[key] ** 3).sum(), w), w[key] * 2

        for t in range(1, 6):
            yield f(as_position(t)), cache.copy()
        assert jit is eager or (compilations(f) <= 2 and way(f) != "eagerly")

    assert_same(run(program, strict), run(program, eager))


def test_a_branch_that_indexes_ahead_of_a_position_that_varies():
    data, ways = mg.arange(100.0), []
    f = strict(lambda i: (data[:4].sum() if i % 2 else 0) + data[i : i + 8].sum())
    for i in range(20):
        assert f(i).item() == 6 * (i % 2) + 8 * i + 28
        ways.append(way(f))
    assert set(ways[10:]) == {"deferred"}


def test_accumulation_and_a_tiny_step_are_never_eager():
    t = training(mg.optim.SGD)

    @mg.jit
    def accumulate(x, y, i):
        F.cross_entropy(t.model(x), y).backward()
        if i % 4 == 3:
            t.opt.step(), t.opt.zero_grad()

    logged = mg.jit(lambda x, y: t.step(x, y).item())
    for i in range(12):
        accumulate(*batch(i), i)
        assert way(accumulate) != "eagerly"
    for _ in range(700):
        logged(*batch(0))
    assert way(logged) == "deferred"


def test_an_exponent_that_varies_is_compiled_once():
    f = deferred(lambda x, n: x**n)
    assert [f(mg.tensor(2.0), n).item() for n in range(3, 9)] == [8, 16, 32, 64, 128, 256] and compilations(f) == 2


def test_shapes_without_a_padded_form_run_eagerly_until_one_has_earned_its_compilation(monkeypatch):
    f = strict(lambda x: mg.fft.rfft(mg.exp(x))[0].real)
    for size in [*range(2, 41)] * 3:
        assert f(mg.zeros(size)).item() == pytest.approx(size)
    assert compilations(f) == 3 and way(f) == "eagerly"
    monkeypatch.setattr(budget, "_MARKUP", 0.01)
    for _ in range(200):
        f(mg.zeros(40))
    assert compilations(f) == 4 and way(f) == "whole"


def test_deferring_is_given_up_where_it_costs_more_than_it_saves():
    f = mg.jit(lambda x: [(x := x + 1).item() for _ in range(20)][-1])
    assert [f(mg.full((), float(n))) for n in range(30)] == list(range(20, 50))
    assert "would cost more" in f.explain()


# A jitted model in an ordinary loop


@pytest.mark.native
@pytest.mark.parametrize("is_whole", [False, True])
def test_the_backward_pass_outside_is_compiled(is_whole):
    def program(jit):
        t, seen = training(), []
        if not is_whole:
            t.model[1].register_forward_hook(lambda *_: seen.append(None))
        t.model[0].weight.register_hook(lambda grad: grad * 2)
        model = jit(t.model)
        for seed in range(6):
            x, y = batch(seed)
            t.opt.zero_grad()
            logits = model(x) + model(-x)
            logits.retain_grad()
            F.cross_entropy(logits, y).backward()
            t.opt.step()
            yield logits.grad, t.state()
        assert jit is eager or ("backward pass through its results is compiled" in model.explain())
        assert jit is eager or (way(model) == ("whole" if is_whole else "deferred") and compilations(model) == 2)

    assert_same(run(program, strict), run(program, eager))


@as_eager
def test_passes_through_parts_of_a_jitted_call(jit):
    w = mg.tensor([0.5, 2.0], requires_grad=True)
    f = jit(lambda x: (hidden := mg.tanh(x * w), (hidden * w).sum(), mg.exp(w).sum()))
    for value in range(3):
        hidden, total, apart = f(mg.full(2, value / 2))
        yield mg.gradients(total, [hidden, w], retain_graph=True)
        apart.backward()
        hidden.register_hook(lambda grad: -grad)
        (total + hidden.sum()).backward()
        with pytest.raises(RuntimeError, match="freed"):
            total.backward()
        yield w.grad


@pytest.mark.parametrize("xp", [np, mg])
def test_a_namespace_of_array_functions_may_be_passed_around(xp):
    own = SimpleNamespace(xp=xp)
    f = strict(lambda x: own.xp.sin(x))
    assert f(mg.zeros(())) == 0 and way(f) == "whole"
    own.xp = SimpleNamespace(sin=mg.cos)
    assert f(mg.zeros(())) == 1
