"""Inputs on which autograd libraries are known to go wrong."""

import ml_dtypes
import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose

import minigrad as mg
import minigrad.nn.functional as F


def overwritten(x, index, values):
    x[index] = values
    return x


# The gradient of the sum of a function, at a point.
GRADIENTS = {
    "branch not taken": (lambda x: mg.where(x > 0, mg.sqrt(x), 3 * x), [-9, 4], [3, 0.25]),
    "element not read": (lambda x: (mg.log(x) / x)[1], [0, 1], [0, 1]),
    "element overwritten": (lambda x: overwritten(1 / x, 0, 5), [0, 1], [0, -1]),
    "product not read": (lambda x: x.prod(1)[1], [[inf, 2], [3, 4]], [[0, 0], [4, 3]]),
    "running product not read": (lambda x: x.cumprod()[1], [2, 3, inf, nan], [3, 2, 0, 0]),
    "variance not read": (lambda x: x.var(1)[1], [[inf, 2], [3, 5]], [[0, 0], [-1, 1]]),
    "softmax not read": (lambda x: F.softmax(x)[1, 0], [[nan, 2], [0, 0]], [[0, 0], [0.25, -0.25]]),
    "nanmean": (lambda w: mg.nanmean(w * [2, nan, 4]), 1, 3),
    "logsumexp of nothing": (lambda x: x.logsumexp(1).logsumexp(), [[-inf, -inf], [0, 0]], [[0, 0], [0.5, 0.5]]),
    "softmax of nothing": (lambda x: F.softmax(x) * [1, 2], [-inf, -inf], [0, 0]),
    "zero meets an infinite slope": (lambda x: mg.sqrt(x) ** 2, [0], [0]),
    "std of a constant": (mg.std, [0.1] * 7, [0] * 7),
    "prod with a zero": (mg.prod, [5, 0, 7], [0, 35, 0]),
    "prod with two zeros": (mg.prod, [0, 0, 7], [0, 0, 0]),
    "cumprod with a zero": (mg.cumprod, [3, 0, 5], [1, 18, 0]),
    "polynomial at zero": (lambda x: [4, 3, 2] * x ** [0.0, 1.0, 2.0], 0, 3),
    "power of zero": (lambda x: 0**x, [2], [0]),
    "saturated sigmoid": (mg.sigmoid, [-200, 200], [0, 0]),
    "ties of max": (mg.max, [2, 1, 2], [0.5, 0, 0.5]),
    "ties of min": (mg.min, [1, 1, 1, 1], [0.25] * 4),
    "ties of maximum": (lambda x: mg.maximum(x, 1), [0, 1, 2], [0, 0.5, 1]),
    "ties of minimum": (lambda x: mg.minimum(x, x), [1], [1]),
    "kink of relu": (mg.relu, [0], [0]),
    "kink of abs": (abs, [0], [0]),
    "bounds of clip": (lambda x: x.clip(0, 1), [-1, 0, 1, 2], [0, 1, 1, 0]),
    "repeated writes": (lambda v: overwritten(mg.zeros(2), [1, 1], v), [3, 4], [0, 1]),
    "write into a saved result": (lambda x: overwritten(mg.exp(x), 0, 5), [0, 0], [0, 1]),
    "empty cumsum": (lambda x: x.cumsum(1), [[], [], []], [[], [], []]),
}

VALUES = {
    "all ties": (lambda: mg.topk([9] * 6, 3).indices, [0, 1, 2]),
    "NaN ranks highest": (lambda: mg.topk([2, nan, inf, 5], 2).indices, [1, 2]),
    "so does negative NaN": (lambda: mg.topk([2, -nan, inf, 5], 2).indices, [1, 2]),
    "unsigned descending": (lambda: mg.topk(mg.tensor([0, 3, 5], "uint8"), 1).indices, [2]),
    "comparison out of range": (lambda: mg.tensor([200], "uint8") < 300, [True]),
    "comparison of a long integer": (lambda: mg.tensor([2**24 + 1]) > 2.0**24, [True]),
    "comparison across signs": (lambda: mg.tensor([2**62 + 1, 0, 0], "uint64") > [2**62, -1, 0], [1, 1, 0]),
    "variance far from zero": (lambda: mg.var([30000.0, 30001.0, 30002.0]), 2 / 3),
    "large logits": (lambda: mg.logsumexp([1000.0, 1000.0]), 1000 + np.log(2)),
    "softmax of nothing": (lambda: F.softmax([[-inf, -inf], [1000, 1000]]), [[0, 0], [0.5, 0.5]]),
    "long mean down columns": (lambda: mg.broadcast_to(mg.ones(2), (2**25, 2)).mean(0), [1, 1]),
    "long cumsum": (lambda: mg.full(10**6, 0.1).cumsum()[-1], 100_000),
    "long cumsum of wide rows": (lambda: mg.full((10**4, 128), 0.1).cumsum(0)[-1, 0], 1000),
    "float16 cumsum": (lambda: mg.ones(5000, "float16").cumsum()[-1], 5000),
    "float16 sum": (lambda: mg.ones((5000, 2), "float16").sum(0), [5000, 5000]),
    "float16 mean": (lambda: mg.full(100, 1000, "float16").mean(), 1000),
    "empty sort": (lambda: mg.sort(mg.zeros((10, 0))).values, [[]] * 10),
    "empty mean of an array": (lambda: mg.mean(np.zeros(0)), nan),
    "infinite variance of an array": (lambda: mg.var(np.array([inf, 1])), nan),
}


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("name", GRADIENTS)
def test_gradient(name, create_graph):
    function, point, expected = GRADIENTS[name]
    x = mg.tensor(point, "float32", requires_grad=True)
    (grad,) = mg.gradients(function(x).sum(), x, create_graph=create_graph)
    assert_allclose(grad.numpy(), np.array(expected, "float32"), rtol=1e-6, strict=True)


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradient_under_jit(name):
    function, point, expected = GRADIENTS[name]
    gradient = mg.jit(lambda x: mg.gradients(function(x).sum(), x)[0], strict=True)
    for _ in range(2):
        grad = gradient(mg.tensor(point, "float32", requires_grad=True))
        assert_allclose(grad.numpy(), np.array(expected, "float32"), rtol=1e-6, strict=True)


@pytest.mark.parametrize("name", VALUES)
def test_value(name):
    compute, expected = VALUES[name]
    result = compute()
    assert result.shape == np.shape(expected)
    assert_allclose(result.numpy().astype(float), expected, rtol=1e-6)


def test_the_gradient_of_a_bias_over_millions_of_rows():
    bias = mg.zeros(2, requires_grad=True)
    (mg.zeros((2 * 10**6, 2)) + bias).backward(mg.full((2 * 10**6, 2), 0.1))
    assert_allclose(bias.grad.numpy(), 200_000, rtol=1e-5)


@pytest.mark.parametrize(
    "use", [lambda x: x[[0] * 1024], lambda x: mg.stack([x[0] for _ in range(1024)]), lambda x: mg.stack([x] * 1024)]
)
def test_bfloat16_gradients_add_up_in_float32(use):
    table = mg.ones((1, 2), ml_dtypes.bfloat16, requires_grad=True)
    use(table).sum().backward()
    assert (table.grad.dtype, table.grad.tolist()) == (table.dtype, [[1024, 1024]])


def test_an_array_changed_before_backward():
    w, a = mg.ones(2, requires_grad=True), np.array([2, 3], "float32")
    loss = (w * a).sum()
    a[:] = 50
    loss.backward()
    assert w.grad.tolist() == [2, 3]


@pytest.mark.parametrize("steps", [20_000, pytest.param(10**6, marks=pytest.mark.large)])
def test_a_long_chain_is_walked_and_dropped_without_recursion(steps):
    x = y = mg.tensor(0.0, requires_grad=True)
    for _ in range(steps):
        y = y + 1
    y.backward()
    del y
    assert x.grad.item() == 1


@pytest.mark.parametrize("average", [mg.mean, mg.nanmean])
def test_averages_neither_overflow_nor_round_integers_first(average):
    assert average(mg.tensor([3e38, 3e38])).item() == np.float32(3e38)
    assert average(mg.tensor([2**40 + 1, -(2**40)])).item() == 0.5
