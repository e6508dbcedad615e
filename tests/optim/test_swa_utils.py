"""Averaged models, against PyTorch's."""

import pickle

import numpy as np
import pytest
from jit_checks import compilations, eager, strict, way
from numpy.testing import assert_allclose
from peers import torch

import minigrad as mg
from minigrad.optim import swa_utils

BATCHES = np.random.default_rng(0).normal(size=(5, 6, 3)).astype(np.float32)
AVERAGES = {
    "swa": lambda utils: {},
    "ema": lambda utils: {"multi_avg_fn": utils.get_ema_multi_avg_fn(0.7)},
    "buffers": lambda utils: {"avg_fn": utils.get_ema_avg_fn(0.7), "use_buffers": True},
    "own": lambda utils: {"avg_fn": lambda average, current, count: average / count + current},
}


def averaged(lib, name, wrapper=eager):
    model = lib.nn.Sequential(lib.nn.Linear(3, 2, bias=False), lib.nn.BatchNorm1d(2))
    model[0].load_state_dict({"weight": lib.tensor(BATCHES[0, :2])})
    average = lib.optim.swa_utils.AveragedModel(model, **AVERAGES[name](lib.optim.swa_utils))
    optimizer = lib.optim.SGD(model.parameters(), lr=0.1)

    @wrapper
    def step(x):
        optimizer.zero_grad()
        (model(x) ** 3).mean().backward()
        optimizer.step()
        average.update_parameters(model)

    for x in BATCHES:
        step(lib.tensor(x))
    assert wrapper is eager or (way(step), compilations(step)) == ("whole", 1)
    return average


def assert_same_state(ours, theirs):
    ours, theirs = ours.state_dict(), theirs.state_dict()
    assert list(ours) == list(theirs)
    for key in ours.keys() - {"module.1.num_batches_tracked"}:  # of which PyTorch would take a truncated average
        assert_allclose(ours[key].numpy(), theirs[key].numpy(), rtol=1e-4, atol=1e-6, err_msg=key)


@pytest.mark.parametrize(("name", "wrapper"), [*[(name, eager) for name in AVERAGES], ("ema", strict)])
def test_averages_are_pytorchs(name, wrapper):
    assert_same_state(averaged(mg, name, wrapper), averaged(torch, name))


def test_update_bn_is_pytorchs_and_a_pickle_works():
    ours, theirs = pickle.loads(pickle.dumps(averaged(mg, "ema"))).eval(), averaged(torch, "ema").eval()
    for lib, model in (mg, ours), (torch, theirs):
        lib.optim.swa_utils.update_bn([(lib.tensor(x), None) for x in BATCHES], model)
    assert_same_state(ours, theirs)
    assert (ours.training, ours.module[1].training, ours.module[1].momentum) == (False, False, 0.1)


def test_the_average_of_a_16_bit_model_keeps_small_updates():
    model = mg.nn.Linear(1, 1, dtype=mg.bfloat16)
    average = swa_utils.AveragedModel(model, avg_fn=swa_utils.get_ema_avg_fn(0.999))
    for value in [1] + [2] * 10:
        mg.nn.init.constant_(model.weight, value)
        average.update_parameters(model)
    assert average.module.weight.item() == pytest.approx(2 - 0.999**10)


def test_refusals():
    average = swa_utils.AveragedModel(mg.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="number or shape"):
        average.update_parameters(mg.nn.Linear(2, 1))
    assert average.n_averaged == 0
    with pytest.raises(ValueError, match="decay"):
        swa_utils.get_ema_multi_avg_fn(1.5)
