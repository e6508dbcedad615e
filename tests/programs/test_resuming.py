"""A run that is stopped and resumed from a file equals the unbroken run, bit for bit."""

import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn


def train(folder, jitted, resume=None, order=1):
    """Three epochs of three batches, with a checkpoint after each batch and each epoch."""
    mg.random.seed(1 if resume else 0)
    data = np.random.default_rng(0)
    dataset = mg.data.TensorDataset(data.normal(size=(22, 5)).astype(np.float32), data.integers(0, 3, 22))
    loader = mg.data.DataLoader(dataset, 8, shuffle=True)
    model = nn.Sequential(nn.Linear(5, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 3))
    optimizer = mg.optim.AdamW(model.parameters())
    scheduler = mg.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=9)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    first, losses = 0, []
    if resume:
        state = mg.load(resume)
        loaders = {name: part.load_state_dict for name, part in parts.items()} | {"random": mg.random.set_state}
        for name in list(loaders)[::order]:
            loaders[name](state[name])
        first, losses = state["epoch"], state["losses"]

    def save(name, epoch):
        state = {name: part.state_dict() for name, part in parts.items()}
        mg.save(state | {"random": mg.random.get_state(), "epoch": epoch, "losses": losses}, Path(folder, name))

    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    run = mg.jit(step, strict=True) if jitted else step
    for epoch in range(first, 3):
        for x, y in loader:
            losses.append(run(x, y).item())
            scheduler.step()
            save(f"step-{len(losses)}", epoch)
        save(f"epoch-{epoch + 1}", epoch + 1)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    @cache
    def folder_of(jitted):
        train(folder := tmp_path_factory.mktemp("unbroken"), jitted)
        return folder

    return folder_of


def assert_same_end(folder, other):
    assert len(set(mg.load(folder / "epoch-3")["losses"])) == 9
    assert (folder / "epoch-3").read_bytes() == (other / "epoch-3").read_bytes()


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("stop", ["step-1", "step-3", "epoch-1", "step-5"])
def test_eager(stop, order, unbroken, tmp_path):
    train(tmp_path, False, unbroken(False) / stop, order)
    assert_same_end(tmp_path, unbroken(False))


@pytest.mark.parametrize("stop", ["step-6", pytest.param("epoch-1", marks=pytest.mark.large)])
def test_jitted(stop, unbroken, tmp_path):
    train(tmp_path, True, unbroken(True) / stop, -1)
    assert_same_end(tmp_path, unbroken(True))


def test_jitted_in_a_fresh_process(unbroken, tmp_path):
    subprocess.run([sys.executable, __file__, tmp_path, unbroken(True) / "step-4"], check=True)
    assert_same_end(tmp_path, unbroken(True))


def test_a_checkpoint_of_the_first_release_still_resumes(tmp_path):
    """The samples are `step-4` and `epoch-3` of one run, and must never be written again."""
    samples = Path(__file__).parents[1] / "samples"
    train(tmp_path, False, samples / "checkpoint-1.safetensors")
    end, expected = mg.load(tmp_path / "epoch-3"), mg.load(samples / "checkpoint-1-end.safetensors")
    np.testing.assert_allclose(end["losses"], expected["losses"], rtol=1e-4)
    np.testing.assert_allclose(end["model"]["4.weight"].numpy(), expected["model"]["4.weight"].numpy(), atol=1e-4)


if __name__ == "__main__":
    train(sys.argv[1], True, sys.argv[2])
