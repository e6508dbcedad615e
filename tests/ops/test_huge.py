"""Sizes past 2**32. The tests marked `large` run at full size, each in a process that measures its own peak."""

import math
import operator
import re
import subprocess
import sys
import time
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad.nn import functional as F
from minigrad.ops.base import broadcasts
from minigrad.ops.kernels import topk

GB = 10**9
CIRCULAR = ["sin", "cos", "tan", "arcsin", "arccos", "arctan"]
VAST = 10**12  # rows, which nothing can fill or walk through


@contextmanager
def allocating_under(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


@pytest.fixture
def all_is_huge(monkeypatch):
    monkeypatch.setattr(broadcasts, "HUGE", 0)
    monkeypatch.setattr(topk, "_BLOCK", 64)


# Cases that run at both sizes


def casts_and_repeats(columns):
    x = mg.tensor(np.broadcast_to(np.arange(50)[:, None], (50, columns)))
    for dtype in ("int32", "float16", "float64", "bool", mg.qint8(1.0)):
        assert_array_equal(x.astype(dtype).numpy()[:, -1], np.arange(50).astype(np.dtype(dtype)))
    for axis, reps in (0, (2, 1)), (1, (1, 2)):
        repeated, tiled = mg.repeat(x, 2, axis), mg.tile(x, reps)
        assert repeated.shape == tiled.shape == (50 * reps[0], columns * reps[1])
        assert_array_equal(repeated[:, -1], np.arange(50).repeat(reps[0]))
        assert_array_equal(tiled[:, -1], np.tile(np.arange(50), reps[0]))
        assert repeated.sum() == tiled.sum() == 2 * 1225 * columns
    assert mg.array_equal(mg.repeat(x, np.arange(50) % 2, 0), x[1::2])
    assert mg.all(x[[49, 3]][0] == 49) and x[:, [0, -1]].shape == (50, 2)


def roundings(columns):
    row = np.arange(columns, dtype=np.float64)
    row /= -4
    x, end = mg.tensor(np.broadcast_to(row, (50, columns))), row[-9:].copy()
    del row
    for name in ("ceil", "fix", "floor", "rint", "round", "trunc"):
        assert_array_equal(getattr(mg, name)(x)[-1, -9:], np.trunc(end) if name == "fix" else getattr(np, name)(end))
    assert_array_equal(mg.round(x, ties="away")[-1, -9:], -np.floor(0.5 - end))
    assert mg.all(mg.floor(x) <= x) and mg.floor(x)[[0, 49, 7, 7, 7]].shape == (5, columns)


def trigonometry(rows):
    values = np.array([-0.9, -0.5, 0.0, 0.5, 0.9])
    for name in [*CIRCULAR, *[name + "h" for name in CIRCULAR], "radians", "degrees"]:
        five = values + 2 * (name == "arccosh")
        y, expected = getattr(mg, name)(mg.asarray(np.broadcast_to(five, (rows, 5)))), getattr(np, name)(five)
        assert_allclose(y.numpy()[-1], expected)
        assert y.shape == (rows, 5) and mg.allclose(y, expected) and len(repr(y)) < 1000


def marked(shape):
    """Ones, but for three elements near the far end."""
    x = mg.ones(shape, "int8")
    corner = (-1,) * (len(shape) - 1)
    x[(*corner, -2)] = 9
    x[(*corner, [-1, -5])] = [9, -7]
    return x


def int8_vector(length):
    x = marked((length,))
    assert x[-5:].tolist() == [-7, 1, 1, 9, 9] and x[[length - 1, 0]].tolist() == [9, 1]
    assert x.sum() == length + 8 and x.all() and math.isclose(x.mean(), 1, rel_tol=1e-5)
    assert x.argmax() == length - 2 and x.argmin() == length - 5 and x[:-1][::-1].argmax() == 0
    assert mg.topk(x, 4).indices.tolist() == [length - 2, length - 1, 0, 1]
    assert mg.topk(x, -3).values.tolist() == [-7, 1, 1]


def int8_matrix(side):
    x = marked((side + 1, side))
    assert x[side, side - 2] == 9 and x[[0, side], [0, side - 5]].tolist() == [1, -7]
    assert x.argmax() == x.size - 2
    assert x.sum(0)[-3:].tolist() == [side + 1, side + 9, side + 9] and x.sum(1)[-2:].tolist() == [side, side + 8]
    assert x.argmax(0)[-3:].tolist() == [0, side, side] and x.argmax(1)[-2:].tolist() == [0, side - 2]
    assert mg.topk(x, 2, 0).indices[:, -3:].tolist() == [[0, side, side], [1, 0, 0]]
    assert mg.topk(x, 3, 1).indices[-2:].tolist() == [[0, 1, 2], [side - 2, side - 1, 0]]


def jitted_vector(length):
    x, double = marked((length,)), mg.jit(lambda x: x + x, strict=True)
    for _ in range(2):
        y = double(x)
        assert y[-5:].tolist() == [-14, 2, 2, 18, 18] and y[:-5].min() == y[:-5].max() == 2
        del y
    found = mg.jit(lambda x, at: (x.sum(), x[at], mg.topk(x, 2).indices), strict=True)(x, mg.tensor([length - 5]))
    assert [each.tolist() for each in found] == [length + 8, [-7], [length - 2, length - 1]]


def jitted_matrix(side):
    x = marked((side + 1, side))
    total, columns, rows, place = mg.jit(lambda x: (x.sum(), x.sum(0), x.sum(1), x.argmax()), strict=True)(x)
    assert (total, columns[-1], rows[-1], place) == (x.size + 8, side + 9, side + 8, x.size - 2)


def ramp(shape):
    """Elements that count from 1 to 7, and again."""
    array = np.empty(shape, np.float32)
    for start in range(7):
        array.reshape(-1)[start::7] = start + 1
    return array


def l2_normalization(length):
    array = ramp((2, length, 2))
    x, last = mg.asarray(array, copy=False), array[-1]
    for mode, summed in ("instance", last), ("channel", last[:, -1]), ("spatial", last[-1]):
        squares = sum(value * value * np.count_nonzero(summed == value) for value in range(1, 8))
        assert_allclose(F.l2_normalization(x, mode)[-1, -1, -1], last[-1, -1] / math.sqrt(squares), rtol=1e-5)


def instance_norm(batch):
    array = ramp((batch, 1, 50))
    x, last = mg.asarray(array, copy=False), array[-1, 0]
    expected = (last - last.mean()) / np.sqrt(last.var() + 1e-5)
    assert_allclose(F.instance_norm(x)[-1, 0], expected, atol=1e-5)
    assert_allclose(F.instance_norm(x, weight=[2.0], bias=[1.0])[-1, 0], 2 * expected + 1, atol=1e-5)


# A case, its full size and the bytes that it may take, input included; then the same for a cheap form.
CASES = [
    (casts_and_repeats, 10**8, 0.2 * GB, VAST, 1e6),
    (roundings, 10**8, 4 * GB, 10**5, 4e6),
    (trigonometry, 10**9, 0.2 * GB, VAST, 1e6),
    (int8_vector, 2**32 + 77, 1.05 * 2**32, 2**24 + 77, 1.2 * 2**24),
    (int8_matrix, 2**16, 1.05 * 2**32, 2**12, 2 * 2**24),
    (jitted_vector, 2**32 + 77, 2.1 * 2**32, 2**24 + 77, 2.5 * 2**24),
    (jitted_matrix, 2**16, 1.1 * 2**32, 2**12, 1.5 * 2**24),
    (l2_normalization, 10**8, 3 * 1.6 * GB, 10**5, 3 * 1.6e6),
    (instance_norm, 10**7, 3 * 2 * GB, 340_000, 3 * 68e6),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].__name__)
def test_at_a_small_scale(case):
    function, _, _, size, limit = case
    mg.jit(lambda x: x + 1)(mg.ones(1))  # the compiler's modules are not part of the measure
    with allocating_under(limit):
        function(size)


@pytest.mark.large
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].__name__)
def test_at_full_size(case):
    function, size, limit, _, _ = case
    command = [sys.executable, __file__, function.__name__, str(size)]
    seconds, peak = map(float, subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split())
    print(f"{function.__name__}: {seconds:.1f} CPU seconds, {peak / GB:.2f} GB")
    assert peak < limit


# Broadcasts

ELEMENTWISE = ["abs", "negative", "sign", "sqrt", "exp", "log1p", "erf", "sigmoid", "relu", "nan_to_num", "isfinite"]
ACTIVATIONS = ["gelu", "silu", "celu", "leaky_relu", "softplus", "mish", "hardswish", "logsigmoid"]
FUNCTIONS = {name: getattr(mg, name) for name in ELEMENTWISE} | {name: getattr(F, name) for name in ACTIVATIONS}
FUNCTIONS |= {
    "several uses": lambda x: mg.sin(x) * x - x / mg.maximum(x, 0.5) + x**x,
    "choices": lambda x: mg.where(x > 0.5, mg.clip(x, 0, 0.8), mg.round(x, 1) + x % 0.3),
    "casts": lambda x: x.astype("float16").astype("float64"),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_broadcast_stays_one_forward_and_backward(name):
    w = mg.tensor([0.25, 0.75], "float64", requires_grad=True)
    y, expected = FUNCTIONS[name](mg.broadcast_to(w, (VAST, 2))), FUNCTIONS[name](w)
    assert y.shape == (VAST, 2) and mg.array_equal(y[-1], expected)
    if name in ELEMENTWISE + ACTIVATIONS:
        assert mg.array_equal(FUNCTIONS[name](np.broadcast_to(w.numpy(), y.shape))[-1], expected)
    if y.requires_grad and name != "casts":  # float16 cannot hold that gradient
        assert_allclose(mg.gradients(y.sum(), w)[0], mg.gradients(expected.sum(), w)[0] * VAST)


@pytest.mark.parametrize(
    "name", ["sum", "mean", "prod", "max", "min", "any", "all", "var", "std", "argmax", "argmin", "linalg.norm"]
)
def test_reductions_of_a_broadcast_agree_with_numpy(name):
    ours, numpys = map(operator.attrgetter(name), (mg, np))
    options = {"ddof": 1} if name in ("var", "std") else {}
    for dtype in ("float64", "int8"):
        part = np.array([[1, -1, 1], [-1, 0, 1]] if dtype == "int8" else [[1.001, -1, 1], [0.999, 0, 1.002]], dtype)
        array = np.broadcast_to(part[:, None], (2, 3001, 3))
        for axis in (None, 0, 1, 2):
            found = ours(mg.tensor(array), axis=axis, keepdims=axis == 1, **options)
            assert_allclose(found, numpys(array.copy(), axis=axis, keepdims=axis == 1, **options), 1e-5, 1e-12)
    assert ours(mg.broadcast_to(part, (VAST, 2, 3)), axis=0).shape == (2, 3)
    assert ours(mg.broadcast_to(part, (VAST, 2, 3)), axis=1).shape == (VAST, 3)


KEYS = [
    np.s_[-1],
    np.s_[2:9:3, 1],
    np.s_[[3, 3, -1]],
    np.s_[:0],
    np.s_[[1, 2], :, [0, 4]],
    np.s_[:2, [1, 1], ..., [0, 4]],
    np.s_[None, 4, [[2], [0]], 1:3],
    np.s_[[[1], [2]], 1, [0, 4, 4]],
]


@pytest.mark.parametrize("key", KEYS, ids=str)
def test_an_index_into_a_broadcast_and_its_gradient_take_no_room(key):
    w = mg.tensor([[1.0], [2.0], [3.0]], requires_grad=True)

    def results(rows):
        x = mg.broadcast_to(w, (rows, 3, 5))
        y = x[key]
        (first,) = mg.gradients((y * y * ramp(y.shape)).sum() + x.mean(), w, create_graph=True)
        return y.detach(), first.detach(), *mg.gradients(first.sum(), w)

    for found, expected in zip(results(VAST), results(10), strict=True):
        assert_allclose(found, expected, rtol=1e-5, strict=True)


def test_the_gradient_of_a_mean_of_each_row_takes_no_room():
    w = mg.ones(2, requires_grad=True)
    mg.broadcast_to(w, (VAST, 2)).mean(1).sum().backward()
    assert_allclose(w.grad, [VAST / 2] * 2, rtol=1e-6)


def test_an_index_along_a_repeated_axis_is_checked():
    with pytest.raises(IndexError, match=str(VAST)):
        mg.broadcast_to(1.0, (VAST, 2))[[0, VAST]]


def test_a_write_fills_only_the_broadcast_that_is_written():
    row = mg.arange(10**4)
    x = mg.broadcast_to(row, (3, 10**4)).copy()
    x[2, -1] = -1
    assert x[:, -1].tolist() == [9999, 9999, -1] and row[-1] == 9999


def test_jit_does_not_fill_a_huge_broadcast():
    w = mg.tensor([1.0, 2.0], requires_grad=True)
    gradient = mg.jit(mg.grad(lambda w: (mg.broadcast_to(w, (VAST, 2))[-3:] * w).sum()), strict=True)
    assert gradient(w.detach()).tolist() == [6, 12]
    constant = np.broadcast_to(np.float32([3, 4]), (VAST, 2))
    assert mg.jit(lambda w: (w * constant)[-1], strict=True)(w.detach()).tolist() == [3, 8]
    for function, given in (mg.square, constant), (lambda x: mg.broadcast_to(x * x, (VAST, 2)), constant[0]):
        assert mg.jit(function)(given)[-1].tolist() == [9, 16]


# Work in blocks


@pytest.mark.parametrize("dtype", ["int8", "bool", "float32", "float16"])
@pytest.mark.parametrize("shape", [(3001,), (3, 700), (2, 40, 9)], ids=str)
def test_selection_in_blocks_agrees_with_a_stable_sort(all_is_huge, dtype, shape):
    rng = np.random.default_rng(0)
    numbers = np.round(rng.normal(size=shape))
    if "float" in dtype:
        numbers[rng.random(shape) < 0.002] = np.nan
    x = mg.tensor(numbers).astype(dtype)
    numbers = x.astype("float64").numpy()
    ranks = np.nan_to_num(numbers, nan=99)
    for axis, length in enumerate(shape):
        for k in {1, 2, min(9, length), length}:
            for sign in (1, -1):
                expected = np.argsort(-sign * ranks, axis, kind="stable").take(range(k), axis)
                assert_array_equal(mg.topk(x, sign * k, axis).indices, expected)
        assert_array_equal(mg.flip(x).argmax(axis), np.flip(numbers).argmax(axis))
        assert_array_equal(mg.flip(x).argmin(axis, keepdims=True), np.flip(numbers).argmin(axis, keepdims=True))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "bool", "int32"])
def test_reductions_without_a_wide_copy_agree_with_numpy(all_is_huge, dtype):
    array = np.random.default_rng(0).integers(-128, 128, (5, 300)).astype(dtype)
    for axis in (None, 0, 1):
        for name in ("sum", "any", "all"):
            assert_array_equal(getattr(mg, name)(array, axis).numpy(), getattr(np, name)(array, axis), strict=True)
        for asked in ("int8", "float64"):
            assert_array_equal(mg.sum(array, axis, asked).numpy(), np.sum(array, axis, asked), strict=True)
        assert_allclose(mg.mean(array, axis).numpy(), array.mean(axis).astype(np.float32), rtol=1e-6, strict=True)


def test_instance_norm_in_parts_has_the_same_gradients(monkeypatch):
    x, weight, bias = (mg.tensor(ramp(shape), requires_grad=True) for shape in ((35, 2, 4), (2,), (2,)))

    def gradients():
        return mg.gradients((F.instance_norm(x, weight=weight, bias=bias) ** 3).sum(), [x, weight, bias])

    whole = gradients()
    monkeypatch.setattr(broadcasts, "HUGE", 0)
    for found, expected in zip(gradients(), whole):
        assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


# Allocations that cannot succeed


def joined(shape):
    return mg.concatenate([mg.broadcast_to(1.0, (shape[0] // 1000, shape[1]))] * 1000)


def gradient_of_a_corner(shape):
    x = mg.broadcast_to(1.0, shape).requires_grad_()
    x[0, 0].backward()


def write(shape):
    x = mg.broadcast_to(1.0, shape).copy()
    x[0, 0] = 2


MAKERS = {
    "zeros": mg.zeros,
    "ones": lambda shape: mg.ones(shape, "int8"),
    "full": lambda shape: mg.full(shape, 2.0),
    "zeros_like": lambda shape: mg.zeros_like(mg.ones(1), shape=shape),
    "eye": lambda shape: mg.eye(*shape),
    "uniform": lambda shape: mg.random.uniform(size=shape),
    "normal": lambda shape: mg.random.normal(size=shape),
    "randint": lambda shape: mg.random.randint(5, size=shape),
    "concatenate": joined,
    "pad": lambda shape: mg.pad(mg.ones((1, 1)), [(0, size - 1) for size in shape]),
    "matmul": lambda shape: mg.ones((shape[0], 0)) @ mg.ones((0, shape[1])),
    "write": write,
    "backward": gradient_of_a_corner,
    "jit": mg.jit(joined),
}


@pytest.mark.parametrize("shape", [(10**9, 10**9), (10**10, 10**11)], ids=["too large", "past NumPy's limit"])
@pytest.mark.parametrize("name", MAKERS)
def test_a_failed_allocation_names_the_shape(name, shape):
    state = mg.random.get_state()
    with pytest.raises(MemoryError, match=re.escape(str(shape))):
        MAKERS[name](shape)
    assert mg.random.get_state() == state


@pytest.mark.parametrize("length", [10**17, 2**63, 10**30])
def test_a_failed_allocation_names_the_length(length):
    for make in (mg.arange, mg.random.permutation, lambda length: mg.linspace(0, 1, length), mg.zeros):
        with pytest.raises(MemoryError, match=rf"\({length},\)"):
            make(length)


def test_a_failed_allocation_names_an_input_that_is_larger_than_the_result():
    vast = mg.broadcast_to(1.0, (10**6, 10**12))
    with pytest.raises(MemoryError, match=re.escape(str(vast.shape))):
        F.cross_entropy(vast, mg.zeros(10**6, "int64"))


def test_a_failed_allocation_changes_nothing():
    small, vast = mg.ones(1, requires_grad=True), mg.broadcast_to(1.0, (10**7, 10**7)).requires_grad_()
    vast.grad = mg.broadcast_to(mg.ones((10**7, 1)), vast.shape)
    loss = (vast * mg.ones(10**7)).sum() + small.sum()
    with pytest.raises(MemoryError):  # the new gradient repeats along one axis, and the old along the other
        loss.backward()
    assert small.grad is None

    @mg.jit
    def step():
        with mg.no_grad():
            small[...] = 5
        return joined((10**9, 10**9))

    with pytest.raises(MemoryError):
        step()
    assert small.tolist() == [1]


if __name__ == "__main__":
    globals()[sys.argv[1]](int(sys.argv[2]))
    with open("/proc/self/status") as status:  # `getrusage` would count the parent's peak too
        print(time.process_time(), 1024 * int(re.search(r"VmHWM:\s*(\d+)", status.read())[1]))
