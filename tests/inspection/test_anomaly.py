"""`detect_anomaly`."""

import inspect
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn

INF, NAN = np.inf, np.nan


def leaf(*values):
    return mg.tensor(values, requires_grad=True)


def line_of(function):
    return re.escape(f"{__file__}:{inspect.getsourcelines(function)[1]}")


class Leaky(mg.Op):
    def forward(self, x):
        return x

    def backward(self, grad, out, x):
        return grad / x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: mg.log(x - 1), "NaN in the result of log"),
        (lambda x: 1 / x, "inf in the result of divide"),
        (lambda x: mg.var(x[:1], ddof=1), "NaN in the result of var"),
        (lambda x: mg.log(x + mg.tensor([0, INF])), "inf in the result of log"),
        (lambda x: x * mg.tensor([INF, 1]), "NaN in the result of multiply"),
        (lambda x: x + mg.tensor([NAN, 1]), "NaN in the result of add"),
        (lambda x: F.cross_entropy(x[None] - [INF, 0], mg.tensor([0])), "inf in the result of cross_entropy"),
        (lambda x: mg.sqrt(x), "inf in the gradient from sqrt"),
        (lambda x: mg.vmap(mg.sqrt)(x), "inf in the gradient from sqrt"),
        (lambda x: mg.jacobian(mg.sqrt)(x), "inf in the gradient from sqrt"),
        (lambda x: mg.checkpoint(mg.sqrt, x), "inf in the gradient from sqrt"),
        (lambda x: mg.jit(mg.sqrt)(x), "inf in the gradient from sqrt"),
        (lambda x: Leaky()(x), "inf in the gradient from Leaky"),
        (lambda x: mg.linalg.norm(x * 3e38 + 3e38 * (1 - x)), "inf in the result of norm"),
    ],
)
def test_the_op_and_the_line_are_named(function, message):
    x = leaf(0.0, 1.0)
    with pytest.raises(FloatingPointError, match=f"{message}, called at {line_of(function)}"), mg.detect_anomaly():
        function(x).sum().backward()
    function(x).sum().backward()  # it has ended


def test_anomalies_of_the_backward_pass_that_are_in_no_checked_op():
    x = leaf(0.0)
    outside = mg.sqrt(x)
    with mg.detect_anomaly():
        with pytest.raises(FloatingPointError, match="from sqrt, called outside detect_anomaly"):
            outside.backward()
        with pytest.raises(FloatingPointError, match="NaN in the gradient given to backward"):
            (x * 2).backward([NAN])
        with pytest.raises(FloatingPointError, match="inf in the gradient of a leaf, after summing"):
            (x * 3e38 + x * 3e38).backward()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.softmax(x + mg.tensor([0, -INF, 0]), -1)[0],
        lambda x: F.log_softmax(mg.where(x > 1, -INF, x), -1)[0],
        lambda x: mg.logsumexp(x + mg.tensor([0, -INF, 0])),
        lambda x: mg.where(x > 0, mg.sqrt(x), 0).sum(),
        lambda x: mg.sqrt(x)[1:].sum(),
        lambda x: mg.nanmean(mg.tensor([NAN, 1.0]).reshape(2, 1)) * x.sum(),
        lambda x: mg.linalg.norm(x * 0),
    ],
)
@pytest.mark.parametrize("create_graph", [False, True])
def test_masks_and_unused_elements_are_no_anomaly(function, create_graph):
    x = leaf(0.0, 1.0, 2.0)
    with mg.detect_anomaly():
        (gradient,) = mg.gradients(function(x), x, create_graph=create_graph)
    assert gradient.tolist() == mg.gradients(function(x), x)[0].tolist()


def test_training_is_the_same():
    def train():
        mg.random.seed(0)
        model = nn.Linear(3, 2)
        optimizer = mg.optim.Adam(model.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            F.cross_entropy(model(mg.random.normal(size=(4, 3))), mg.tensor([0, 1, 1, 0])).backward()
            optimizer.step()
        return model.weight.numpy()

    np.testing.assert_allclose(mg.detect_anomaly()(train)(), train(), rtol=1e-6)


def test_inside_transforms():
    log = mg.detect_anomaly()(mg.log)
    with pytest.raises(FloatingPointError, match="inf in the result of log"):
        mg.vmap(log)(mg.arange(2.0))
    compiled = mg.jit(log)
    with pytest.warns(mg.JitWarning, match="detect_anomaly"):
        compiled(mg.ones(2))
    with pytest.raises(FloatingPointError, match="inf in the result of log"):
        compiled(mg.zeros(2))


def test_other_threads_are_left_alone():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()  # a thread may inherit the context that it starts in
        with mg.detect_anomaly():
            assert pool.submit(mg.log, mg.tensor(0.0)).result().item() == -INF


def test_a_loss_that_is_finite_at_its_bounds_passes():
    p = mg.tensor([0.0, 1, 0, 1], requires_grad=True)
    with mg.detect_anomaly():
        loss = mg.nn.functional.binary_cross_entropy(p, [0.0, 1, 1, 0])
        loss.backward()
    assert loss.item() == 50


def test_the_pseudo_inverse_of_a_singular_matrix_is_no_anomaly():
    with mg.detect_anomaly():
        assert mg.linalg.pinv(np.diag([2.0, 0])).tolist() == [[0.5, 0], [0, 0]]
