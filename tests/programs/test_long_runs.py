"""Training over many steps: the path against PyTorch's, the memory, and the mixture of experts."""

import gc
import re
import runpy
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.image import imread
from numpy.testing import assert_allclose, assert_array_equal
from peers import torch

import minigrad as mg

WAYS = pytest.mark.parametrize("jit", [lambda f: f, mg.jit(strict=True)], ids=["eager", "jit"])


def trainer(lib, optimizer_name, **settings):
    """A model with a tied weight, a layer used twice, a frozen one and an unused one; and its step."""
    nn = lib.nn
    twice = nn.Linear(6, 6)
    body = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), twice, nn.Tanh(), nn.Linear(6, 6), twice, nn.Linear(6, 6))
    body[-1].weight = body[0].weight
    body[4].requires_grad_(False)
    model = nn.ModuleDict({"body": body, "unused": nn.Linear(1, 1)})
    optimizer = getattr(lib.optim, optimizer_name)(model.parameters(), **settings)
    classify, rebuild = nn.CrossEntropyLoss(label_smoothing=0.1), nn.HuberLoss()

    def step(x, labels):
        optimizer.zero_grad()
        y = model["body"](x)
        loss = classify(y, labels) + rebuild(y, x)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return loss

    return model, step


@WAYS
@pytest.mark.parametrize(("name", "settings"), [("SGD", {"lr": 0.1, "momentum": 0.9}), ("AdamW", {"lr": 0.01})])
def test_fifty_steps_with_tied_and_frozen_parameters_follow_pytorch(jit, name, settings):
    torch.manual_seed(0)
    (ours, our_step), (theirs, their_step) = (trainer(lib, name, **settings) for lib in (mg, torch))
    ours.load_state_dict(theirs.state_dict())
    start, our_step = ours.state_dict(), jit(our_step)
    for x in np.random.default_rng(0).normal(size=(50, 16, 6)).astype(np.float32):
        expected = their_step(torch.tensor(x), torch.tensor(x.argmax(1))).item()
        assert our_step(mg.tensor(x), mg.tensor(x.argmax(1))).item() == pytest.approx(expected, rel=1e-4)
    for key, value in ours.state_dict().items():
        assert_allclose(value.numpy(), theirs.state_dict()[key], atol=1e-4, err_msg=key)
        if key.startswith(("body.4", "unused")):
            assert_array_equal(value.numpy(), start[key].numpy())


@WAYS
@pytest.mark.parametrize("steps", [100, pytest.param(10_000, marks=pytest.mark.large)])
def test_memory_stays_flat_without_the_cycle_collector(jit, steps):
    step = jit(trainer(mg, "Adam")[1])

    def memory_after(count):
        for _ in range(count):
            step(mg.random.normal(size=(16, 6)), mg.random.randint(6, size=16))
        return tracemalloc.get_traced_memory()[0]

    memory_after(3)  # compiles
    gc.disable()
    tracemalloc.start()
    try:
        before = memory_after(50)
        growth = memory_after(steps) - before
    finally:
        tracemalloc.stop()
        gc.enable()
    assert growth < 30_000  # less than a batch of inputs for each of 100 steps; Python's free lists take some


def run_experts(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["mixture_of_experts.py", *map(str, arguments)])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / sys.argv[0]), run_name="__main__")


@pytest.mark.large
def test_the_experts_learn_and_share_the_load(monkeypatch, capsys, tmp_path):
    run_experts(monkeypatch, "--steps", 600, "--plot", tmp_path / "experts.png")
    explained, *loads = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert explained > 90
    assert len(loads) == 6 and min(loads) >= 5
    picture = imread(tmp_path / "experts.png")[..., :3]
    assert all((np.abs(picture - to_rgb(f"C{expert}")).max(-1) < 0.02).mean() > 0.01 for expert in range(6))


def test_the_experts_refuse_too_large_a_k(monkeypatch, capsys):
    with pytest.raises(SystemExit):
        run_experts(monkeypatch, "--k", 7)
    assert "--k must be from 1 to --experts" in capsys.readouterr().err
