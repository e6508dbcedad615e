"""What the release pickled still loads. The sample was written from `sample()` by commit 6f922f7, and stays."""

import pickle
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal

import minigrad as mg
from minigrad import nn


class Square(mg.Op):
    def forward(self, x):
        self.saved = x
        return x * x

    def backward(self, grad, out, x):
        return 2 * self.saved * grad


def train(model, optimizer):
    optimizer.zero_grad()
    model[0].square(model(mg.arange(6.0).reshape(3, 2))).sum().backward()
    optimizer.step()


def sample():
    mg.random.seed(0)
    model = nn.Sequential(nn.Linear(2, 4, bias=False), nn.BatchNorm1d(4), nn.GELU(), nn.Linear(4, 1))
    codes = mg.tensor([0.5, -1.0]).astype(mg.qint8(0.5))
    model[0].square, model[0].qparams, model[0].activation = Square(), codes.qparams, mg.tanh
    train(model, optimizer := mg.optim.Adam(model.parameters()))
    return model, optimizer, [codes, mg.ones(2, "bfloat16"), mg.ones(2, requires_grad=True)]


def test_a_model_its_optimizer_and_tensors_of_the_release():
    with (Path(__file__).parents[1] / "samples/release-6f922f7.pickle").open("rb") as file:
        old, new = pickle.load(file), sample()
    assert repr(old[2]) == repr(new[2])
    assert (old[0][0].qparams, old[0][0].activation) == ((0.5, 0), mg.tanh)
    for model, optimizer, _ in (old, new):
        train(model, optimizer)
    for name, tensor in new[0].state_dict().items():
        assert mg.allclose(old[0].state_dict()[name], tensor, atol=1e-6), name
    assert_array_equal(old[0][1].num_batches_tracked.numpy(), 2)


@pytest.mark.parametrize("name", ["grad", "checkpoint", "jit", "functional_call", "get_num_threads"])
def test_a_function_that_loads_on_first_use_is_pickled_by_its_public_path(name):
    pickled = pickle.dumps(getattr(mg, name))
    assert b"minigrad." not in pickled
    assert pickle.loads(pickled) is getattr(mg, name)
