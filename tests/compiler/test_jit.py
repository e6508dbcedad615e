"""`jit` changes speed, not results: state, arguments, results and gradients."""

import copy
import math
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
from jit_checks import as_eager, assert_identical, assert_same, batch, compilations, eager, run, strict, training

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn
from minigrad.core.cpython import CAN_READ_OBJECTS

Pair = namedtuple("Pair", "low high")
OPTIMIZERS = [(mg.optim.Adam, {}), (mg.optim.Adam, {"amsgrad": True}), (mg.optim.SGD, {"momentum": 0.9})]

# State


@pytest.mark.parametrize(("optimizer", "settings"), OPTIMIZERS)
def test_training_with_a_shorter_last_batch(optimizer, settings):
    def program(jit):
        t = training(optimizer, **settings)
        step = jit(t.step)
        for seed, size in enumerate([6, 6, 6, 2, 6, 6, 2]):
            yield step(*batch(seed, size)), t.state()

    assert_same(run(program, strict), run(program, eager))


def test_writes_take_effect_once_a_call():
    count = mg.tensor(0)

    @strict
    def tick():
        count[...] += 1
        return count * 1

    assert [tick().item() for _ in range(4)] == [1, 2, 3, 4]
    assert compilations(tick) == 1


def test_results_are_kept():
    double = strict(lambda x: 2 * x)
    results = [double(mg.tensor(x)) for x in (1.0, 2.0, 3.0)]
    assert [result.item() for result in results] == [2, 4, 6]


KEEPSAKES = {
    "array": lambda t: t.model[0].weight.numpy(),
    "slice": lambda t: t.model[0].weight.detach()[1],
    "copy": lambda t: mg.Tensor(t.model[2].bias),
    "snapshot": lambda t: t.model.state_dict()["0.weight"],
    "moment": lambda t: t.opt.state_dict()["state"][0]["exp_avg"],
    "grad": lambda t: t.model[0].weight.grad,
    "grad array": lambda t: t.model[0].weight.grad.numpy(),
    "grad view": lambda t: t.model[0].weight.grad.T,
}


@pytest.mark.parametrize("name", KEEPSAKES)
def test_what_was_handed_out_is_never_overwritten(name):
    t = training()
    step = strict(t.step)
    for _ in range(4):
        step(*batch(0))
    kept = KEEPSAKES[name](t)
    before = kept.tolist()
    for seed in range(3):
        step(*batch(seed))
    assert kept.tolist() == before != KEEPSAKES[name](t).tolist()


@pytest.mark.native
def test_state_that_nobody_else_sees_is_updated_where_it_lies():
    t = training()
    step, addresses = strict(t.step), set()
    for seed in range(8):
        step(*batch(seed))
        if seed > 2:
            addresses.add((t.model[0].weight.numpy().ctypes.data, t.model[0].weight.grad.numpy().ctypes.data))
    weights, grads = map(set, zip(*addresses))
    assert len(weights) == 1
    assert len(grads) == 1 or not CAN_READ_OBJECTS  # it takes the probes, which free-threaded Python does not allow


@as_eager
def test_a_tape_keeps_the_values_from_before_a_step(jit):
    t = training()
    step = jit(t.step)
    for seed in range(3):
        step(*batch(seed))
    penalty = (t.model[0].weight * t.model[0].weight).sum()
    step(*batch(3)), step(*batch(4))
    yield mg.gradients(penalty, t.model[0].weight)


@as_eager
def test_state_that_is_swapped_shifted_or_shared(jit):
    a, b, square = mg.arange(40.0), mg.ones(40), mg.arange(25.0).reshape(5, 5) / 25
    twin = mg.Tensor(a)

    @jit
    def step():
        old = a.copy()
        a[...] = b + old[::-1]
        b[...] = old
        square[...] = square.T + square @ square / 9 - square[0]

    for _ in range(5):
        step()
    yield a, b, square, twin


@as_eager
def test_gradients_accumulate(jit):
    t = training()
    backward = jit(lambda x, y: F.cross_entropy(t.model(x), y).backward())
    update = jit(lambda: (t.opt.step(), t.opt.zero_grad()))
    for seed in range(9):
        backward(*batch(seed))
        yield t.model[0].bias.grad
        if seed % 3 == 2:
            update()
            yield t.state()


@as_eager
def test_gradients_zeroed_and_clipped_in_place(jit):
    t = training(mg.optim.SGD)

    @jit
    def step(x, y):
        t.opt.zero_grad(set_to_none=False)
        F.cross_entropy(t.model(x), y).backward()
        norm = sum((p.grad**2).sum() for p in t.model.parameters()).sqrt()
        for p in t.model.parameters():
            p.grad *= mg.minimum(1, 0.1 / norm)
        t.opt.step()
        return norm, t.model[0].bias.grad.copy()

    for seed in range(4):
        yield step(*batch(seed)), t.state()


@as_eager
def test_two_functions_and_eager_steps_share_state(jit):
    t = training()
    steps = {"a": jit(t.step), "b": jit(lambda x, y: t.step(-x, y)), "e": t.step}
    steps["v"] = jit(mg.no_grad()(lambda x, y: t.model(x)))
    for seed, name in enumerate("aaabbbabaeaaeevevaavbb"):
        yield steps[name](*batch(seed))
    yield t.state()


@as_eager
def test_a_users_optimizer(jit):
    class Average(mg.optim.Optimizer):
        def __init__(self, params, lr):
            super().__init__(params, {"lr": lr})

        @mg.no_grad()
        def step(self):
            for group in self.param_groups:
                for p in group["params"]:
                    mean = self.state[p].setdefault("mean", mg.zeros_like(p))
                    mean += (p.grad - mean) / 2
                    p -= group["lr"] * mean

    t = training(Average)
    step = jit(t.step)
    for seed in range(6):
        t.opt.param_groups[0]["lr"] = 0.1 if seed < 4 else 0.5
        yield step(*batch(seed))
    yield t.state()


@pytest.mark.parametrize(("optimizer", "settings"), OPTIMIZERS)
def test_a_resumed_run_is_the_same_bit_for_bit(optimizer, settings):
    def noisy(t):
        return strict(lambda x, y: t.step(x + mg.random.normal(size=x.shape), y))

    first, second = training(optimizer, **settings), training(optimizer, **settings)
    step = noisy(first)
    for seed in range(3):
        step(*batch(seed))
    weights, moments, position = first.model.state_dict(), first.opt.state_dict(), mg.random.get_state()
    unbroken = [step(*batch(seed)) for seed in range(3, 7)], first.state()
    second.model.load_state_dict(weights), second.opt.load_state_dict(moments), mg.random.set_state(position)
    step = noisy(second)
    assert_identical(([step(*batch(seed)) for seed in range(3, 7)], second.state()), unbroken)


def test_random_draws_are_exactly_those_of_eager_mode():
    def program(jit):
        own = mg.random.default_rng(5)

        @jit
        def draw():
            r = mg.random
            return r.uniform(size=37), r.normal(size=9), r.randint(7, size=5), r.permutation(6), own.bernoulli(0.3, 20)

        for seed in (None, None, 3, None, 3):
            if seed:
                mg.random.seed(seed)
            yield draw(), mg.random.uniform()

    assert_identical(run(program, strict), run(program, eager))


# Arguments and results


@as_eager
def test_arrays_of_any_layout(jit):
    w = mg.arange(12.0).reshape(4, 3)
    f = jit(lambda x: mg.tanh(x @ w / 50))
    x = np.arange(32, dtype=np.float32).reshape(8, 4)
    unaligned = np.frombuffer(b"\0" + x[:4].tobytes(), np.float32, offset=1).reshape(4, 4)
    for each in (x[:4], x[::2], x[:4].T, x[:3:-1], np.broadcast_to(x[1], (4, 4)), x[4:].astype(">f4"), unaligned):
        yield f(each), f(mg.tensor(each)), f(mg.tensor(each).T)
    yield f(x[:4].astype(np.float64)), f(x[:4].astype(np.int32))


@as_eager
def test_an_array_that_is_refilled_between_calls(jit):
    w, buffer = mg.ones(3, requires_grad=True), np.zeros(3, np.float32)
    f = jit(lambda x: (mg.asarray(x), (w * x).sum()))
    results = []
    for value in range(3):
        buffer[:] = value
        results.append(f(buffer))
    yield results, [mg.gradients(total, w) for _, total in results]


@as_eager
def test_nested_and_keyword_arguments_and_results(jit):
    @jit
    def f(data, *rest, scale=2, mode="sum"):
        total = data["a"] - data["b"][0] * data["b"][1].high + sum(rest)
        return {"total": total * scale, "more": [Pair(total.min(), None), len(rest), mode, "done"]}

    for value in range(3):
        a, b = mg.arange(3.0) + value, mg.ones(3)
        yield f({"a": a, "b": [b, Pair(0, a)]}), f({"b": [a, Pair(0, 0.5 + value)], "a": b}, a, b)
        yield f(mode="max", scale=value, data={"a": a, "b": (b, Pair(0, b))})


@as_eager
def test_the_same_tensor_twice(jit):
    state = mg.ones(2)

    @jit
    def f(a, b):
        a += 1
        state[...] *= 2
        return a * b + state

    x, y = mg.zeros(2), mg.ones(2)
    for a, b in [(x, x), (x, y), (y, y), (y, x), (state, x), (x, state), (x, y), (state, state), (x, mg.Tensor(x))]:
        yield f(a, b), x.copy(), y.copy(), state.copy()


def test_a_tensor_that_is_passed_through_keeps_its_identity():
    state = mg.ones(2)
    f = strict(lambda x: (x, state, (y := x + 1), y))
    for x in (mg.zeros(2), mg.ones(2)):
        same, own, first, second = f(x)
        assert same is x and own is state and first is second


def test_a_write_to_a_returned_state_dict_is_not_silently_lost():
    with pytest.raises(TypeError, match="snapshot"):
        strict(nn.Linear(2, 2).state_dict)()["bias"][0] = 1


def test_a_write_to_a_returned_slice_is_not_silently_lost():
    first = strict(lambda x: x[0])
    for x in (mg.ones((2, 2)), mg.zeros((2, 2))):
        with pytest.raises(TypeError, match="would not reach"):
            first(x)[0] = 5


@as_eager
def test_numbers_that_are_equal_but_differ(jit):
    f = jit(lambda x, number: (x * number, 1 / (x * number)))
    for number in (1, 1.0, True, 0.0, -0.0, np.float32(2), np.float64(3), np.array(4.0), np.array(5), math.nan):
        yield f(mg.arange(1, 3), number)


@pytest.mark.parametrize(
    ("use", "expected_traces"),
    [
        (lambda x, s: x * s - (1 - s) / 2 * s, 1),
        (lambda x, s: x * s - (1 - s) / (2 * s), 2),
        (lambda x, s: mg.where(x > s, -s, x) ** s, 1),
        (lambda x, s: x.astype("float64") + s, 1),
        (lambda x, s: x * math.exp(s), 2),
        (lambda x, s: x * np.sqrt(s), 2),
        (lambda x, s: x if s > 1 else -x, 1),
        (lambda x, s: (x[: int(s)], s + 1), 3),
        (lambda x, s: mg.tensor([s, 2 * s]) + mg.full(2, s) + mg.tensor(s), None),
        (lambda x, s: mg.clip(x, -s, s) + mg.linspace(0, s, 3) + mg.random.normal(s, 0 * s), None),
    ],
)
def test_float_arguments(use, expected_traces):
    jitted = strict(use)
    for s in (0.1, 1.5, 2.25, 0.1):
        assert_same(jitted(mg.arange(3.0), s), use(mg.arange(3.0), s), 1e-6, 0)
    assert expected_traces in (None, compilations(jitted))


@as_eager
def test_methods_of_two_instances(jit):
    class Model(nn.Module):
        def __init__(self, gain):
            super().__init__()
            self.layer, self.gain = nn.Linear(4, 2), gain
            self.register_buffer("calls", mg.tensor(0))

        @jit
        def forward(self, x):
            self.calls += 1
            return self.layer(x) * self.gain

    a, b = Model(1), Model(2)
    for seed in range(3):
        yield a(batch(seed)[0]), b(batch(seed)[0]), copy.deepcopy(a)(batch(seed)[0])
    yield a.calls, b.calls


@as_eager
def test_tensors_inside_an_object(jit):
    @dataclass
    class Batch:
        x: mg.Tensor

    f, reused = jit(lambda data: data.x * 2), Batch(None)
    for seed in range(3):
        reused.x = batch(seed)[0]
        yield f(reused), f(Batch(-reused.x))


@as_eager
def test_masks(jit):
    w = mg.ones(4, requires_grad=True)

    @jit
    def f(x):
        y = x * w
        y[y > 2] = 0.5
        y[x > 0].mean().backward()
        return y, x[x > 0]

    count = jit(lambda x: len(x[x > 0]))
    for x in ([1.0, -1, 3, 0], [0.0, 2, -3, 4], [1.0, 2, 3, 4], [5.0, -1, -1, -1]):
        yield f(mg.tensor(x)), w.grad, count(mg.tensor(x))


@as_eager
def test_empty_tensors_and_types_without_native_code(jit):
    f = jit(lambda x: ((x * 2).sum(0), x.T @ x, x[:0] + 1, mg.ones(2)))
    for dtype in ("float32", "float16", "complex64", "int8"):
        yield f(mg.ones((0, 3), dtype)), f(mg.ones((2, 3), dtype))


# Gradients and nesting


@as_eager
def test_differentiating_a_jitted_function(jit):
    w = mg.tensor([0.5, -1.0], requires_grad=True)
    f = jit(lambda x: (mg.tanh(x * w), (x * x).sum()))
    for value in range(3):
        x = mg.tensor([1.0, value], requires_grad=True)
        hidden, total = x, 0
        for _ in range(3):
            hidden, size = f(hidden)
            total = total + size
        (slope,) = mg.gradients(total, x, create_graph=True)
        (slope * slope).sum().backward()
        yield slope, x.grad, w.grad


@as_eager
def test_gradients_of_arguments_and_of_new_leaves(jit):
    @jit
    def f(x):
        x.requires_grad_()
        leaf = mg.ones(2, requires_grad=True)
        (slope,) = mg.gradients((x**3 * leaf).sum(), x, create_graph=True)
        slope.sum().backward(retain_graph=True)
        return leaf, slope

    for value in range(3):
        leaf, slope = f(x := mg.tensor([1.0, value]))
        yield x, x.grad, leaf.grad
        slope.sum().backward()
        yield x.grad, leaf.grad


@as_eager
def test_a_model_that_is_frozen_and_thawed_inside(jit):
    maker, critic = nn.Linear(4, 4), nn.Linear(4, 1)

    @jit
    def step(x):
        critic.requires_grad_(False)
        critic(maker(x)).mean().backward()
        critic.requires_grad_(True)
        return critic(x).mean()

    for seed in range(4):
        step(batch(seed)[0]).backward()
        yield maker.weight.grad, critic.weight.grad


@as_eager
def test_state_that_carries_history(jit):
    w, hidden = mg.tensor([0.5, 2.0], requires_grad=True), mg.ones(2)

    @jit
    def advance(x):
        hidden[...] = mg.sin(hidden * w + x)

    for value in range(4):
        advance(float(value))
    yield hidden, mg.gradients(hidden.sum(), w)


@as_eager
def test_a_jitted_function_inside_another(jit):
    t, settings = training(), {"gain": 1}
    inner = jit(lambda x: x * settings["gain"])
    outer = jit(lambda x, y: jit(t.step)(inner(x), y))
    for seed in range(5):
        settings["gain"] = 1 + seed // 3
        yield inner(batch(seed)[0]), outer(*batch(seed))


class Scale(mg.Op):
    factor: float
    slope: float

    def forward(self, x):
        SEEN.append(x)
        return x * self.factor

    def backward(self, grad, out, x):
        return grad * self.slope


SEEN = []


def test_a_custom_op_is_called_back_and_may_keep_its_arguments():
    w = mg.ones(2, requires_grad=True)
    f = strict(lambda x: mg.gradients((Scale(2.0, 5.0)(x * w) ** 2).sum(), w)[0])
    f(mg.zeros(2))
    SEEN.clear()
    assert [f(mg.full(2, value)).tolist() for value in (1.0, 2.0)] == [[20, 20], [80, 80]]
    assert [x.tolist() for x in SEEN] == [[1, 1], [2, 2]] and compilations(f) == 1


@as_eager
def test_a_float_argument_as_the_setting_of_a_custom_op(jit):
    x = mg.ones(2, requires_grad=True)
    f = jit(lambda slope: Scale(1.0, slope)(x).sum())
    for slope in (1.0, -2.0, 3.0):
        yield mg.gradients(f(slope), x)


@pytest.mark.parametrize("function", [np.mean, np.ravel, np.sin])
def test_a_function_of_numpy_itself(function):
    x = np.arange(6.0).reshape(2, 3)
    np.testing.assert_allclose(mg.jit(function, strict=True)(mg.tensor(x)).numpy(), function(x))
