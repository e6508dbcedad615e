"""The generated code: equal to NumPy, accurate, portable and within its buffers."""

import ctypes
import mmap
import operator
import os
import platform
import sys

import llvmlite.binding as llvm
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jit_checks import assert_identical, assert_same, python, strict

import minigrad as mg
import minigrad.nn.functional as F
from benchmarks.workloads import WORKLOADS
from minigrad import nn
from minigrad.compiler.cpu import cores, kernels, machine, program, runner, thread_pool
from minigrad.compiler.cpu.machine import Target
from minigrad.compiler.schedule import chains

FLOATS = ["float32", "float64"]
DTYPES = [*FLOATS, "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
SIZES = [1, 1, 2, 3, 5, 8, 17, 33]
x86_only = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="runs x86 code")


@pytest.fixture
def checking(monkeypatch):
    monkeypatch.setenv("MINIGRAD_CHECK_BUFFERS", "1")
    monkeypatch.setitem(cores.setting, "threads", 2)  # so that the work is divided


def natively(function, *inputs):
    jitted = strict(function)
    results = jitted(*inputs)
    assert "NumPy" not in jitted.explain()
    return results


def data(rng, shape, dtype, special=False):
    """Small whole numbers, whose sums and products are exact in any order; or with the extremes of the type."""
    values = rng.integers(-3, 4, shape).astype(dtype)
    if special and dtype != "bool":
        odd = [np.nan, np.inf, -np.inf] if dtype in FLOATS else [np.iinfo(dtype).min, np.iinfo(dtype).max]
        values = np.where(rng.random(shape) < 0.05, rng.choice(np.array(odd, dtype), shape), values)
    return mg.tensor(values)


# Random programs

UNARY = [operator.neg, operator.abs, operator.invert, mg.sign, mg.relu, mg.isnan, mg.isinf, mg.isfinite, mg.logical_not]
BINARY = [
    *(operator.add, operator.sub, operator.mul, operator.and_, operator.or_, operator.xor, operator.lshift),
    *(operator.rshift, operator.lt, operator.ge, operator.eq, operator.ne, mg.maximum, mg.minimum, mg.logical_or),
    *(operator.floordiv, operator.mod, lambda a, b: mg.where(a > 0, a, b)),
]
SMOOTH = [mg.tanh, mg.sigmoid, mg.sin, mg.cos, F.softmax, lambda x: mg.exp(-abs(x)), lambda x: mg.log(x * x + 1)]
SMOOTH += [lambda x: x / mg.sqrt(x * x + 1), lambda x: (x * x + 1) ** 0.3]


def random_step(rng, values, smooth):
    """A function from the values so far to another."""

    def pick(options):
        return options[rng.integers(len(options))]

    i, j = len(values) - 1 - rng.integers(min(len(values), 3)), rng.integers(len(values))
    shape = values[i].shape
    order = rng.permutation(len(shape)).tolist()
    axes, keep = tuple(order[: rng.integers(len(shape) + 1)]), bool(rng.integers(2))
    slices = [slice(None), slice(None, None, -1), slice(None, None, 2), slice(None, None, -3), -1]
    key = tuple(pick([*slices, slice(size // 2, None)]) for size in shape)
    new_shape = pick([(-1,), shape[::-1], (*shape[:1], 1, -1), (-1, *shape[-1:])])
    unary, dtype = pick(SMOOTH if smooth else UNARY), pick(FLOATS[1:] if smooth else DTYPES)
    binary = pick(BINARY[:3] if smooth else BINARY)
    reduction = pick([mg.sum, mg.mean, mg.logsumexp, mg.var] if smooth else [mg.sum, mg.max, mg.min, mg.any, mg.all])
    axis, flags = order[0] if order else 0, rng.integers(2, size=2).astype(bool).tolist()
    length = shape[axis] if shape else 1
    indices = rng.integers(-length, length, rng.choice(SIZES[:6], rng.integers(3)))
    fancy = tuple(
        indices if n == axis else rng.integers(size) if rng.random() < 0.2 else part
        for n, (size, part) in enumerate(zip(shape, key))
    )
    scan, count = (
        pick([mg.cumsum] if smooth else [mg.cumsum, mg.cummax, mg.cummin]),
        rng.integers(1, min(length, 5) + 1),
    )
    window = {
        "kernel_size": int(rng.integers(2, 4)),
        "stride": int(rng.integers(1, 4)),
        "padding": int(rng.integers(2)),
    }

    def assigned(x, index, value):
        x = x.copy()
        x[index] = value[index] if flags[0] else mg.flip(x[index]) + value[index]
        return x

    return pick(
        [
            lambda v: v[i][fancy],
            lambda v: assigned(v[i], fancy if flags[1] else key, mg.broadcast_to(v[j], shape).astype(v[i].dtype)),
            lambda v: assigned(assigned(v[i] * v[i], key, v[i]), key[:1], v[i]),
            lambda v: (mg.stack if flags[0] else mg.concatenate)([v[i], unary(v[j]), v[i]], axis),
            lambda v: scan(v[i], axis, exclusive=flags[0], reverse=flags[1]),
            lambda v: mg.topk(v[i], count, axis, descending=flags[0])[flags[1] and not smooth],
            lambda v: v[i] if smooth else (mg.argmax if flags[0] else mg.argmin)(v[i], axis if flags[1] else None),
            lambda v: (F.avg_pool2d if smooth and flags[0] else F.max_pool2d)(v[i], **window),
            lambda v: F.conv1d(v[i], v[j][..., :3], padding=1, stride=window["stride"]) if smooth else mg.pad(v[i], 1),
            lambda v: unary(v[i]),
            lambda v: binary(v[i], v[j]),
            lambda v: binary(v[j], v[i]),
            lambda v: binary(v[i], reduction(v[i], axes, keepdims=True)),
            lambda v: reduction(v[i], axes, keepdims=keep),
            lambda v: v[i].transpose(order),
            lambda v: v[i][key],
            lambda v: v[i].reshape(new_shape),
            lambda v: mg.broadcast_to(v[i], (2, *shape)),
            lambda v: (v[i] if smooth else abs(mg.clip(mg.where(v[i] == v[i], v[i], 0), 0, 1))).astype(dtype),
            lambda v: v[i] @ v[j].mT if smooth else mg.sort(v[i]).values,
        ]
    )


def check_random_program(seed, smooth):
    rng = np.random.default_rng(seed)
    shape = rng.choice(SIZES, rng.integers(1, 4))
    shapes = [shape, np.where(rng.random(len(shape)) < 0.4, 1, shape), shape[-1:]]
    if smooth:
        inputs = [mg.tensor(rng.normal(size=each), requires_grad=True) for each in shapes]
    else:
        kinds = rng.choice(DTYPES, 2).tolist()
        inputs = [data(rng, each, kinds[n // 2], kinds[n // 2] in FLOATS) for n, each in enumerate(shapes)]
    values, steps = list(inputs), []
    while len(steps) < 12:
        step = random_step(rng, values, smooth)
        try:
            value = step(values)
        except (ValueError, TypeError, IndexError):  # shapes or types that do not fit
            continue
        # Rounding stays out of the exact programs, and small in the others.
        numbers = np.abs(value.numpy().astype(float))
        if value.size < 50_000 and (value.dtype.kind != "f" or not np.any(numbers[np.isfinite(numbers)] > 300)):
            values.append(value), steps.append(step)
    kept = [n for n in range(len(values)) if rng.random() < 0.3] + [-1]

    def function(*values):
        values = list(values)
        for step in steps:
            values.append(step(values))
        results = [values[n] for n in kept]
        if smooth:
            return results, mg.gradients(sum(mg.sin(x).sum() for x in results), values[:3], zeros=True)
        return results

    assert_same(strict(function)(*inputs), function(*inputs), *((1e-7, 1e-7) if smooth else (0, 0)))


def check_random_gradients_with_nan(seed):
    """In float32, on whole numbers, NaN and inf. Sums stay exact, since ties never share a gradient by thirds."""
    rng = np.random.default_rng(seed)
    shape = rng.choice(SIZES[2:], 2)
    inputs = [data(rng, each, "float32", special=True).requires_grad_() for each in (shape, shape, shape[1:])]
    rows, order = rng.integers(shape[0], size=shape[0]), mg.tensor(rng.random(shape).argsort(1))
    forms = [*BINARY[:3], mg.maximum, mg.minimum, BINARY[-1], lambda a, b: mg.where(mg.isfinite(a), a * b, 0)]
    unary = [mg.relu, abs, lambda a: mg.clip(a, -2, 2), lambda a: a[rows], lambda a: a[::-1], lambda a: a.cumsum(1)]
    unary += [lambda a: mg.sort(a).values, lambda a: mg.take_along_axis(a, order, 1), lambda a: a - a.sum(0)]
    unary += [lambda a: mg.where(a == 1, mg.sqrt(a), 0), lambda a: mg.where(a == 1, mg.log(a) + 1 / a, a)]
    forms += [lambda a, _, f=f: f(a) for f in unary]
    plan = [(forms[rng.integers(len(forms))], rng.integers(3 + n)) for n in range(4)]

    def function(*leaves):
        values = list(leaves[::-1])
        for form, other in plan:
            values.append(form(values[-1], values[other]))
        return values[-1], mg.gradients(values[-1][::2].sum(), leaves, zeros=True)

    assert_same(strict(function)(*inputs), function(*inputs), 1e-5, 0)


def random_layer(rng, kind):
    """A module and the shape of its input."""

    def sizes(count, low, high):
        return tuple(rng.integers(low, high + 1, count).tolist())

    batch, (narrow, wide), flags = int(rng.choice([1, 2, 7, 13, 25, 49])), sizes(2, 1, 19), sizes(3, 0, 1)
    if kind == "recurrent":
        options = {"bidirectional": bool(flags[0]), "bias": bool(flags[1]), "batch_first": True}
        layer = [nn.LSTM, nn.GRU, nn.RNN][rng.integers(3)](narrow, wide, 1 + flags[2] * (1 - flags[0]), **options)
        return layer, (batch, *sizes(1, 1, 6), narrow)
    if kind == "attention":
        heads = 1 + flags[0]
        return nn.TransformerEncoderLayer(heads * narrow, heads, wide, 0.25), (*sizes(2, 1, 9), heads * narrow)
    rank, groups = 1 + flags[0], int(rng.integers(1, 4))
    window = {"kernel_size": sizes(rank, 1, 3), "stride": sizes(rank, 1, 3), "dilation": sizes(rank, 1, 2)}
    convolution = getattr(nn, f"Conv{'Transpose' * (flags[1] & flags[2])}{rank}d")
    channels = groups * (1 + narrow // 4), groups * wide
    layers = [convolution(*channels, padding=sizes(rank, 0, 2), groups=groups, **window)]
    pool = getattr(nn, f"{['Max', 'Avg'][flags[1]]}Pool{rank}d")(sizes(rank, 2, 3), sizes(rank, 1, 3), 1)
    layers += [[getattr(nn, f"BatchNorm{rank}d")(channels[1]), nn.GroupNorm(groups, channels[1]), pool][wide % 3]]
    return nn.Sequential(*layers), (2 + batch % 5, channels[0], *sizes(rank, 6, 13))


def check_random_layer(seed, kind):
    """Two steps of training, which write the weights, the momentum and the running statistics."""
    dtype, tolerance = [("float32", 3e-3), ("float64", 1e-8)][seed % 2]

    def run(jit):
        rng = np.random.default_rng(seed)
        mg.random.seed(seed)
        model, shape = random_layer(rng, kind)
        x, optimizer = mg.tensor(rng.normal(size=shape), dtype), mg.optim.SGD(model.astype(dtype).parameters(), 0.01)

        @jit
        def step(x):
            optimizer.zero_grad()
            y = model(x)[0] if kind == "recurrent" else model(x)
            (mg.sin(y).sum() / y.size**0.5).backward()
            optimizer.step()
            return y.detach()

        return step(x), step(x), model.state_dict(), [p.grad for p in model.parameters()]

    assert_same(run(strict), run(lambda function: function), tolerance, tolerance)


LAYERS = ["recurrent", "convolution", "convolution", "attention"]


@settings(max_examples=40)
@given(st.integers(0, 2**32))
def test_random_programs_on_all_types(seed):
    check_random_program(seed, smooth=False)


@settings(max_examples=15)
@given(st.integers(0, 2**32))
def test_random_programs_with_gradients(seed):
    check_random_program(seed, smooth=True)


@pytest.mark.usefixtures("checking")
@pytest.mark.parametrize("seed", [0, 1, 3, *[pytest.param(n, marks=pytest.mark.large) for n in (2, *range(4, 200))]])
def test_random_programs_in_the_checking_mode(seed):
    check_random_layer(seed, LAYERS[seed // 2 % 4 if seed > 3 else seed])
    for each in range(3 * seed, 3 * seed + 3):
        check_random_program(each, smooth=each % 3 == 0)
        check_random_gradients_with_nan(each)


@settings(max_examples=40)
@given(st.integers(0, 2**32))
def test_random_updates_of_state_in_place(seed):
    size = SIZES[seed % len(SIZES)]
    reads = [lambda x: x, lambda x: x.T, lambda x: x[::-1], lambda x: x[0], lambda x: x.max(1, keepdims=True)]
    reads += [lambda x: mg.sign(x @ x), lambda x: mg.sort(x).values]
    plan = np.random.default_rng(seed).integers([3, 3, 3, len(reads), len(reads), 3], size=(4, 6))

    def run(jit):
        state = [data(np.random.default_rng(n), (size, size), "float32") for n in range(3)]

        @jit
        def step():
            old = [x.copy() for x in state]
            for target, a, b, first, second, form in plan.tolist():
                value = reads[first](old[a])
                state[target][...] = mg.clip(value - reads[second](state[b]), -5, 5) if form else value

        for _ in range(4):
            step()
        return state

    assert_identical(run(strict), run(lambda function: function))


@pytest.fixture
def chain_lengths(monkeypatch):
    """Has even the smallest kernels form chains, and gives the lengths of those."""
    lengths, make = [], chains._Chain.as_routine
    tuning = machine.TUNING._replace(uncached_size=1, min_groups=2, min_group_size=1, min_group_rows=1)
    monkeypatch.setattr(program, "chained", lambda steps, kept, _: chains.chained(steps, kept, tuning))
    monkeypatch.setattr(chains._Chain, "as_routine", lambda self, *a: lengths.append(len(self.parts)) or make(self, *a))
    return lengths


@pytest.mark.parametrize("batch", [1, *[pytest.param(n, marks=pytest.mark.large) for n in (0, *range(2, 60))]])
def test_random_programs_in_chains(batch, chain_lengths, monkeypatch):
    monkeypatch.setenv("MINIGRAD_CHECK_BUFFERS", str(batch % 2))
    for seed in range(8 * batch, 8 * batch + 8):
        check_random_program(seed, smooth=seed % 4 == 0)
    check_random_layer(batch // 2, ["convolution", "attention", "recurrent"][batch % 3])
    assert chain_lengths


@pytest.mark.parametrize("workspace", [machine.TUNING.workspace_bytes, 0])
def test_examples_go_through_a_chain_in_groups(workspace, monkeypatch):
    def function(x):
        loss = (model(x) ** 2).mean()
        return loss, mg.gradients(loss, model.parameters())

    monkeypatch.setattr(machine, "TUNING", machine.TUNING._replace(workspace_bytes=workspace))
    layers = [nn.Conv2d(2, 5, 3, padding=1), nn.Tanh(), nn.AvgPool2d(2), nn.Conv2d(5, 3, 3, padding=1)]
    model, x, step = nn.Sequential(*layers), mg.random.normal(size=(13, 2, 21, 22)), strict(function)
    assert_same(step(x), function(x), 1e-4, 1e-6)
    assert step.explain().count("13 times") > 5


def test_a_deep_model_is_cut_into_chains_whose_addresses_fit(chain_lengths):
    def function(x):
        for weight in weights:
            x = F.conv1d(x, weight)
        return x.sum()

    weights = [mg.tensor(np.eye(2, dtype="f")[::-1, :, None]) for _ in range(machine.TUNING.max_addresses + 9)]
    assert natively(function, mg.ones((2, 2, 3))).item() == 12
    assert max(chain_lengths) > 50


@pytest.mark.parametrize("fold", [mg.sum, mg.cumsum, mg.argmax])
@pytest.mark.parametrize("key", [np.s_[:, :], np.s_[:2], np.s_[:, ::2]])
def test_a_fold_sees_its_operand_from_before_a_later_assignment(fold, key):
    def function(x, z):
        y = x * 2
        before = fold(y[key], 1)
        y[key] = z[key] * 3
        return before, fold(y[key], 1)

    inputs = [data(np.random.default_rng(seed), (4, 6), "float32") for seed in range(2)]
    assert_identical(natively(function, *inputs), function(*inputs))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_op_on_the_extremes_of_a_type(dtype):
    def function(a, b):
        results = [a.astype(other) for other in DTYPES if dtype not in FLOATS or other in (*FLOATS, "bool")]
        reductions = [lambda a, _, f=f: f(a, 1) for f in (mg.sum, mg.prod, mg.max, mg.min, mg.any, mg.all)]
        for op in [*BINARY, *reductions, *[lambda a, _, f=f: f(a) for f in UNARY]]:
            try:
                results.append(op(a, b))
            except TypeError:  # such as a shift of floats
                results.append(None)
        return results

    rng = np.random.default_rng(0)
    a, b = (data(rng, (40, 7), dtype, special=True) for _ in range(2))
    assert_identical(strict(function)(a, b), function(a, b))


@pytest.mark.parametrize("index", [np.s_[:, 1:], np.s_[[0], 1:], np.s_[1:1]])
def test_an_assignment_to_nothing(index):
    def function(x, value):
        x = x * 2
        x[index] = value
        return x

    assert strict(function)(mg.ones((2, 1)), mg.tensor(7.0)).tolist() == [[2], [2]]


# Matrix products

PRODUCTS = [
    ((1, 1), (1, 1)),
    ((7,), (7, 3)),
    ((13, 5), (5,)),
    ((7, 19), (19, 33)),
    ((5, 257), (257, 9)),
    ((3, 1031), (1031, 17)),
    ((131, 70), (70, 261)),
    ((3, 7, 6), (3, 6, 5)),
    ((5, 1280), (1280, 16)),
    ((1027, 9), (9, 128)),
    ((2, 1, 13, 9), (3, 9, 18)),
    ((3, 21, 37), (37, 1)),
    ((2, 1, 300), (2, 300, 5)),
]


def check_products(left, right, dtype):
    def function(a, b, turned_a, turned_b):
        product = turned_a.T @ turned_b.T
        reversed_ = mg.flip(a, -1) @ mg.flip(b, max(b.ndim - 2, 0))
        spread = mg.broadcast_to(a[..., :1], a.shape) @ b
        return mg.relu(a @ b + 1) * product, product, reversed_.astype("float64") > 0, spread.sum()

    rng = np.random.default_rng(0)
    a, b = data(rng, left, dtype), data(rng, right, dtype)
    inputs = a, b, mg.tensor(a.numpy().T), mg.tensor(b.numpy().T)
    assert_identical(natively(function, *inputs), function(*inputs))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("left", "right"), PRODUCTS)
@pytest.mark.sampled(2)
def test_matrix_products(left, right, dtype):
    check_products(left, right, dtype)


def test_a_product_whose_terms_lie_unevenly_and_far_apart(monkeypatch):
    def function(steps, b):
        return steps.swapaxes(0, 1).reshape(-1, 33).T @ b

    monkeypatch.setitem(cores.setting, "threads", 1)  # so that blocks are wide, and the left operand is packed
    rng = np.random.default_rng(0)
    inputs = data(rng, (9, 35, 33), "float32"), data(rng, (315, 400), "float32")
    assert_identical(natively(function, *inputs), function(*inputs))


def test_nan_and_inf_stay_in_their_rows_and_columns_of_a_product():
    a, b = mg.ones((7, 5)), mg.ones((5, 19))
    a[6, 4], b[0, 18], b[4, 0] = np.inf, np.nan, 0
    assert_identical(natively(operator.matmul, a, b), a @ b)


# Accuracy


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (mg.exp, np.exp),
        (mg.log, np.log),
        (mg.tanh, np.tanh),
        (mg.sin, np.sin),
        (mg.cos, np.cos),
        (mg.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
    ],
)
def test_polynomials_are_within_four_ulps(function, reference, dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    edges = [0, np.inf, np.nan, 1, info.max, info.tiny, info.smallest_subnormal, np.log(float(info.max)) - 1e-3]
    parts = [rng.uniform(0, limit, 30_000) for limit in (2, 25, 1.2 * np.log(float(info.max)))]
    parts.append(np.pi / 2 * np.arange(0, 200_000, 7))
    with np.errstate(all="ignore"):
        anything = np.frombuffer(rng.bytes(400_000), dtype)
        x = np.concatenate([*parts, edges, 1 + rng.normal(size=1000) * 1e-4, anything], dtype=dtype)
        x = np.concatenate([x, -x])
        exact = reference(x.astype(np.longdouble))
        rounded, actual = exact.astype(dtype), natively(function, mg.tensor(x)).numpy()
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(actual[~finite], rounded[~finite])
        ulps = np.abs(actual - exact) / np.spacing(np.abs(rounded))
    if function is mg.sigmoid:  # as in eager mode, it underflows where `exp(-x)` overflows
        assert np.all(actual[rounded < info.tiny] <= info.tiny)
        finite &= rounded >= info.tiny
    assert ulps[finite].max() <= 4
    assert np.array_equal(np.signbit(actual[finite]), np.signbit(rounded[finite]))


@pytest.mark.parametrize(("shape", "axis"), [((3_000_001,), 0), ((1_000_001, 3), 0), ((1001, 2, 1003), (0, 2))])
def test_long_sums_do_not_drift(shape, axis):
    total = natively(lambda x: x.sum(axis), mg.tensor(np.full(shape, 0.1, np.float32))).numpy()
    np.testing.assert_allclose(total, float(np.float32(0.1)) * np.prod(shape) / total.size, rtol=2e-7)


# Threads and targets


def large_step(x, w):
    hidden = mg.tanh(x @ w)
    return hidden.sum(), hidden.sum(0), mg.exp(hidden).mean(1), hidden.T @ x, F.softmax(hidden), x.max()


def large_inputs(dtype):
    rng = np.random.default_rng(0)
    return mg.tensor(rng.normal(size=(515, 301)), dtype), mg.tensor(rng.normal(size=(301, 263)) / 17, dtype)


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_number_of_threads_changes_no_bit(dtype, monkeypatch):
    inputs, results, wake, woken = large_inputs(dtype), [], thread_pool.pool.wake, []
    step = strict(large_step)
    monkeypatch.setattr(thread_pool.pool, "wake", lambda *given: woken.append(0) or wake(*given))
    for count in (1, 2, 5):
        monkeypatch.setitem(cores.setting, "threads", count)
        woken.clear()
        results.append(step(*inputs))
        assert bool(woken) == (count > 1)
    assert_identical(results[1:], results[:1] * 2)
    assert_same(results[0], large_step(*inputs), 1e-4, 1e-3)


@pytest.mark.large
@pytest.mark.parametrize("name", [name for name in WORKLOADS if "tiny" not in name])
def test_the_number_of_threads_changes_no_bit_of_training(name, monkeypatch):
    def losses(count):
        monkeypatch.setitem(cores.setting, "threads", count)
        workload, rng = WORKLOADS[name], np.random.default_rng(0)
        model = workload.module(mg)
        model.load_state_dict({key: mg.tensor(value) for key, value in workload.weights(rng).items()})
        optimizer = mg.optim.SGD(model.parameters(), 0.1)

        @strict
        def step(x, y):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()

        for x, y, _ in zip(*workload.data(rng), range(3)):
            step(x, y)
        return model.state_dict(), [p.grad for p in model.parameters()]

    assert_identical([losses(2), losses(5)], [losses(1)] * 2)


def check_each_kind_of_kernel():
    def function(x, rows, image, weight):
        state = lstm(x[rows].reshape(13, 3, 9))[0]
        pooled = F.max_pool2d(F.conv2d(image, weight, padding=1), 2)
        best = mg.topk(x, 3)
        loss = state.sum() + (pooled * pooled).sum() + (best.values * x.cumsum(1)[:, :3]).sum()
        return best.indices, x.argmax(0), mg.cummax(x, 0), mg.gradients(loss, [x, image, weight])

    rng, lstm = np.random.default_rng(0), nn.LSTM(9, 5, batch_first=True).requires_grad_(False)
    x, image, weight = (data(rng, shape, "float32").requires_grad_() for shape in [(35, 9), (2, 3, 6, 7), (5, 3, 3, 3)])
    inputs = x, mg.tensor(rng.integers(35, size=39)), image, weight
    assert_same(natively(function, *inputs), function(*inputs))


def check_a_bit_of_everything(programs):
    check_each_kind_of_kernel()
    for number, (left, right) in enumerate(PRODUCTS[3:]):
        check_products(left, right, FLOATS[number % 2])
    for seed in range(programs):
        check_random_program(seed, smooth=seed % 4 == 0)


@x86_only
def test_plain_sse2(monkeypatch):
    target = Target(machine.host().triple, "x86-64", "+sse2")
    monkeypatch.setattr(machine, "host", lambda: target)
    check_a_bit_of_everything(8)
    test_polynomials_are_within_four_ulps(mg.exp, np.exp, "float32")


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (Target("aarch64-unknown-linux-gnu", "generic", "+neon"), "fmla"),
        (Target("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx512f"), "zmm"),
        (Target("x86_64-pc-windows-msvc", "haswell", "+avx"), "ymm"),
    ],
)
def test_other_targets(target, instruction, monkeypatch):
    """Their IR compiles. It is portable, so this CPU can check its vector widths and tiles as well."""
    llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
    host, compiled, texts = machine.host(), machine.compiled, []
    if target.triple.startswith("x86") and not host.triple.startswith("x86"):
        pytest.skip("the IR has an x86 instruction")
    monkeypatch.setattr(machine, "host", lambda: target)
    monkeypatch.setattr(machine, "compiled", lambda text, _: texts.append(text) or compiled(text, host))
    monkeypatch.setitem(cores.setting, "threads", 2)
    inputs = large_inputs("float32")
    assert_same(natively(large_step, *inputs), large_step(*inputs), 1e-4, 1e-3)
    check_products((13, 9), (9, 11), "float64"), check_products((13, 9), (9, 11), "float32")
    check_each_kind_of_kernel()
    generator = llvm.Target.from_triple(target.triple).create_target_machine(target.cpu, target.features, opt=0)
    assert instruction in "".join([generator.emit_assembly(llvm.parse_assembly(text)) for text in texts])


def test_an_array_on_the_stack_whose_parts_are_stored_out_of_order():
    text = """
        define i64 @swap(ptr %x) {
          %local = alloca [4 x double], align 16
          %high = getelementptr double, ptr %local, i64 2
          %a = load <2 x double>, ptr %x, align 1
          store <2 x double> %a, ptr %high, align 1
          %b = fneg <2 x double> %a
          store <2 x double> %b, ptr %local, align 1
          %all = load <4 x double>, ptr %local, align 1
          store <4 x double> %all, ptr %x, align 1
          ret i64 0
        }"""
    library, x = machine.compiled(text, machine.host()), np.array([1.0, 2, 0, 0])
    library.function("swap", ctypes.c_void_p)(x.ctypes.data)
    assert x.tolist() == [-1, -2, 1, 2]


# Bounds


@pytest.mark.usefixtures("checking")
@pytest.mark.parametrize(
    ("place", "message"),
    [
        (lambda frame: frame.address(frame.operands[-1]) + 5, "outside a buffer of 5 float32"),
        (lambda frame: frame.address(frame.operands[-1]) + -1, "outside a buffer"),
        (lambda frame: frame.address(frame.operands[0]), "should only read"),
        (lambda frame: (frame.scratch + (thread_pool.SCRATCH_BYTES + 64)).to(np.dtype("float32")), "scratch"),
    ],
)
def test_the_checking_mode_finds_a_stray_write(place, message, monkeypatch):
    def faulty(kernel, frame, *rest, emit=kernels.emit_loops):
        tasks, stray = emit(kernel, frame, *rest), place(frame)
        stray.store(stray.load() + 1)
        return tasks

    monkeypatch.setattr(kernels, "emit_loops", faulty)
    with pytest.raises(mg.JitError, match=message):
        strict(lambda x: (x * x).cumsum(0) * 2)(mg.ones(5))


def fenced(array, at_end):
    """A copy that lies flush against a page which may not be touched, at its end or at its start."""
    page = mmap.PAGESIZE
    size = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for offset in (0, page + size):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), ctypes.c_size_t(page), 0) == 0
    start = page + (size - array.nbytes) * at_end
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def fence_all_buffers():
    """Run each kernel on fenced copies of its buffers and scratch space, which shows stray reads too."""
    make_runner = runner.runner

    def fenced_runner(target, release_gil):
        def run(arrays):
            for at_end in (False, True):
                copies = tuple(None if x is None else fenced(x, at_end) for x in arrays)
                status = make_runner(target, release_gil=release_gil)(copies)
            for slot, (array, copy) in enumerate(zip(arrays, copies)):
                if array is not None and slot != runner.POOL and array.tobytes() != copy.tobytes():
                    array[...] = copy
            return status

        return run

    runner.runner = fenced_runner
    os.environ["MINIGRAD_CHECK_BUFFERS"] = "1"
    mg.set_num_threads(2)  # so that the work is divided


@pytest.mark.skipif(sys.platform == "win32", reason="no mprotect")
@pytest.mark.parametrize("programs", [4, pytest.param(15, marks=pytest.mark.large)])
def test_native_code_stays_within_its_buffers(programs):
    script = f"""
        import ctypes, os, resource, numpy as np, compiler.test_native as t
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for at_end, offset in [(True, 12), (False, -1)]:  # the fences work
            if not os.fork():
                ctypes.string_at((array := t.fenced(np.ones(3, np.float32), at_end)).ctypes.data + offset, 1)
                os._exit(0)
            assert os.WIFSIGNALED(os.wait()[1])
        t.fence_all_buffers()
        t.check_a_bit_of_everything({programs})
        inputs = t.large_inputs("float64")
        t.assert_same(t.natively(t.large_step, *inputs), t.large_step(*inputs))
        print("done")
    """
    assert python(script) == "done"
