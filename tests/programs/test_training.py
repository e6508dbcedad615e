"""Whole training runs: eager, compiled and in PyTorch; and the example."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.image import imread
from numpy.testing import assert_allclose
from peers import torch

import minigrad as mg

EXAMPLES = Path(__file__).parents[2] / "examples"


def train(lib, optimizer_name, settings, *, compiled=False):
    """The losses of 200 steps from fixed weights, each on a new batch."""
    rng = np.random.default_rng(0)
    model = lib.nn.Sequential(lib.nn.Linear(20, 33), lib.nn.ReLU(), lib.nn.Linear(33, 5))
    model.load_state_dict({key: lib.tensor(rng.normal(0, 0.2, p.shape)) for key, p in model.state_dict().items()})
    optimizer = getattr(lib.optim, optimizer_name)(model.parameters(), **settings)

    def step(x, y):
        optimizer.zero_grad()
        loss = lib.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    run = mg.jit(step, strict=True) if compiled else step
    inputs = rng.normal(size=(200, 31, 20)).astype(np.float32)
    labels = (inputs @ rng.normal(size=(20, 5))).argmax(-1)
    losses = [run(lib.tensor(x), lib.tensor(y)) for x, y in zip(inputs, labels)]
    assert not compiled or "NumPy" not in run.explain()
    return [loss.item() for loss in losses]


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("name", "settings"), [("SGD", {"lr": 0.2}), ("SGD", {"lr": 0.03, "momentum": 0.9}), ("Adam", {"lr": 0.005})]
)
@pytest.mark.sampled(2)
def test_200_steps_give_pytorchs_losses(name, settings, compiled):
    losses = train(mg, name, settings, compiled=compiled)
    assert_allclose(losses, train(torch, name, settings), rtol=1e-5)
    assert np.mean(losses[-20:]) < losses[0] / 3


def test_the_digits_example_learns_and_draws_its_loss(tmp_path):
    command = [sys.executable, EXAMPLES / "digits.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "JitWarning" not in result.stderr
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", result.stdout)[1]) >= 96

    picture = imread(tmp_path / "digits-loss.png")[..., :3]
    rows, columns = np.nonzero(np.abs(picture - to_rgb("tab:blue")).max(axis=-1) < 0.02)
    assert np.ptp(columns) > picture.shape[1] / 2
    assert rows[columns.argmax()] - rows[columns.argmin()] > picture.shape[0] / 3  # the curve falls
