"""The stand-in for a GPU array is as strict as it claims, and minigrad is right on it where CuPy is lax."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from stand_in import StandIn

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn, optim


def placed(data, **options):
    return mg.tensor(StandIn(data), **options)


REFUSED = {
    "conversion": np.asarray,
    "conversion inside a list": lambda x: np.array([x, x]),
    "a host operand": lambda x: x + np.ones(3),
    "a host operand on the left": lambda x: np.ones(3) * x,
    "a 0-d host operand": lambda x: x * np.array(2.0),
    "a list operand": lambda x: np.add(x, [1, 2, 3]),
    "a host argument": lambda x: np.where(np.ones(3, bool), x, x),
    "a host part": lambda x: np.concatenate([x, np.ones(3)]),
    "a host argument of a method": lambda x: x.dot(np.ones(3)),
    "host values": lambda x: x.__setitem__(slice(None), np.ones(3)),
    "a missing function": lambda x: np.insert(x, 0, 1.0),
    "a missing ufunc": np.spacing,
    "a missing reduction": np.maximum.reduce,
    "a missing scan": np.logaddexp.accumulate,
    "a missing keyword of a ufunc": lambda x: np.add(x, 1, order="C"),
    "a missing keyword of a function": lambda x: np.sum(x, where=x > 0),
}


@pytest.mark.parametrize("name", REFUSED)
def test_the_stand_in_refuses(name):
    REFUSED[name](np.arange(3.0))
    with pytest.raises((TypeError, NotImplementedError)):
        REFUSED[name](StandIn(np.arange(3.0)))


def test_the_stand_in_differs_as_cupy_does():
    x = np.arange(3.0, like=StandIn(0))
    assert {type(x), type(x.sum()), type(x[0]), type(np.count_nonzero(x))} == {StandIn}
    assert not hasattr(x.flags, "writeable")
    assert x[[1, 3]].tolist() == np.take_along_axis(x, StandIn([1, 3]), 0).tolist() == [1, 0]
    x[[1, 1, 5]] = StandIn([7.0, 8.0, 9.0])
    assert x.tolist() == [0, 7, 9]


@pytest.mark.parametrize("wrong", [3, -4])
def test_indices_out_of_range_raise(wrong):
    x, index = placed(np.zeros((5, 3))), placed([0, wrong])
    for attempt in (
        lambda: x[:, index],
        lambda: x[None, ..., [0, wrong]],
        lambda: x[[4, 4], index],
        lambda: x.__setitem__((0, index), 1.0),
        lambda: mg.take(x, index, 1),
        lambda: mg.take_along_axis(x, index[None], 1),
        lambda: F.cross_entropy(x[:2], index),
        lambda: F.cross_entropy(x[:2], [0, wrong], reduction="none"),
    ):
        with pytest.raises(IndexError, match=f"{wrong} is out of range"):
            attempt()
    assert x[[-5, 4], [-3, 2]].shape == (2,)


BRANCHES = {
    "a long sum": lambda x: x.sum(0),
    "a scan of wide rows": lambda x: mg.cumsum(x, 0, exclusive=True),
    "ties at the cut": lambda x: mg.topk(x, 5).values,
    "the best of long rows": lambda x: mg.topk(x.ravel() + np.arange(x.size) / x.size, 5).values,
    "a large triangle": lambda x: mg.linalg.solve_triangular(x[:40, :40] + 100 * np.eye(40), x[:40, 0]),
    "a singular matrix": lambda x: mg.linalg.det(x[:3, :3] * [1, 1, 0]),
    "a number among the parts": lambda x: mg.stack([x[0, 0], 2.0]),
    "many repeats": lambda x: x[0][np.arange(1000) % 7],
    "a large broadcast": lambda x: mg.exp(mg.broadcast_to(x[0], x.shape)).astype("float64"),
    "a whole index": lambda x: x[[0, 0, 1], [2, 2, 3]],
}


@pytest.mark.parametrize("name", BRANCHES)
def test_branches_that_the_table_is_too_small_for(name):
    data = np.random.default_rng(0).integers(0, 5, (200, 130)).astype(np.float32)
    outcomes = []
    for x in placed(data, requires_grad=True), mg.tensor(data, requires_grad=True):
        y = BRANCHES[name](x)
        outcomes.append((y, *mg.gradients(y.sum(), x)))
    for ours, expected in zip(*outcomes):
        assert type(ours._data) is StandIn
        assert_allclose(ours.numpy(), expected.numpy(), rtol=1e-6, strict=True)


def test_the_last_write_wins():
    x = placed(np.zeros(3))
    x[[0, 2, -3, 2, 0]] = np.arange(5.0)
    assert x.tolist() == [4, 0, 3]


def test_constants_follow_a_tensor_but_tensors_do_not():
    x = placed([1.0, 2.0], requires_grad=True)
    (np.array([3.0, 4.0]) * x).backward([1.0, 10.0])
    assert type(x.grad._data) is StandIn
    assert x.grad.tolist() == [3, 40]
    with mg.no_grad():
        x[...] = np.array([5.0, 6.0])
    assert type(x._data) is StandIn
    with pytest.raises(ValueError, match="add: the tensors are on different devices"):
        x + mg.ones(2)


def test_a_tensor_comes_to_the_host_when_asked():
    x = placed([1.0, 2.0])
    assert_array_equal(x.numpy(), np.array([1.0, 2.0]), strict=True)
    assert repr(x) == repr(mg.tensor(np.array([1.0, 2.0])))
    assert x.sum().item() == 3


def test_a_users_op_runs_there_and_cannot_change_its_input():
    class Triple(mg.Op):
        def forward(self, x):
            x *= 3
            return x

        def backward(self, grad, out, x):
            return 3 * grad

    x = placed([1.0, 2.0], requires_grad=True)
    y = Triple()(x)
    y.sum().backward()
    assert type(y._data) is type(x.grad._data) is StandIn
    assert (x.tolist(), y.tolist(), x.grad.tolist()) == ([1, 2], [3, 6], [3, 3])


@pytest.mark.parametrize(
    "make", [lambda params: optim.SGD(params, 0.1, momentum=0.9), lambda params: optim.Adam(params, 0.05)]
)
def test_training_gives_the_same_weights(make):
    inputs = np.random.default_rng(0).normal(size=(16, 4)).astype(np.float32)
    labels = inputs[:, :3].argmax(1)

    def train(array):
        mg.random.seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
        for layer in model[0], model[2]:
            layer.weight, layer.bias = (nn.Parameter(array(p.numpy())) for p in (layer.weight, layer.bias))
        optimizer, losses = make(model.parameters()), []
        for step in range(20):
            if step == 10:
                optimizer.load_state_dict(optimizer.state_dict())
            optimizer.zero_grad()
            loss = F.cross_entropy(model(mg.tensor(array(inputs))), labels)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        assert losses[-1] < losses[0] / 2
        return list(model.parameters())

    for ours, expected in zip(train(StandIn), train(np.asarray), strict=True):
        assert type(ours._data) is StandIn
        assert_allclose(ours.numpy(), expected.numpy(), rtol=1e-4, atol=1e-5)
