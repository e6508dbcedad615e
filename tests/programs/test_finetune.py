"""The fine-tuning example, on a narrow ResNet that the test writes, and on the published one."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread
from peers import torch
from PIL import Image

import minigrad as mg

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune.py"
SMALL = ["pictures", "--model", "narrow.pth", "--size", "8", "--eager"]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the example beside dark and light pictures of several kinds, and weights that PyTorch has saved."""
    monkeypatch.chdir(tmp_path)
    rng, kinds = (
        np.random.default_rng(0),
        [("RGB", "JPG"), ("RGBA", "png"), ("L", "jpeg"), ("P", "gif"), ("RGB", "bmp")],
    )
    for name, low in {"dark": 0, "light": 200}.items():
        (folder := Path("pictures", name)).mkdir(parents=True)
        (folder / "._0.png").touch()
        (folder / "Thumbs.db").touch()
        for number, (mode, suffix) in enumerate(kinds * 2):
            pixels = rng.integers(low, low + 50, (9 + number, 12, 3), np.uint8)
            Image.fromarray(pixels).convert(mode).save(folder / f"{number}.{suffix}")
    mg.random.seed(0)
    weights = runpy.run_path(str(EXAMPLE))["ResNet18"](2, 7).state_dict()
    torch.save({name: torch.tensor(x.numpy()) for name, x in weights.items()}, "narrow.pth")

    def run(*options):
        monkeypatch.setattr(sys, "argv", [EXAMPLE.name, *options])
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        return capsys.readouterr()

    return run


def test_it_learns_saves_and_draws(run):
    output = run(*SMALL, "--epochs", "6", "--workers", "0")
    losses = [float(loss) for loss in re.findall(r"loss=([\d.]+)", output.err)]
    assert "% on 4 pictures" in output.out and "Epoch 6/6" in output.err and losses[-1] < losses[0]
    saved, before = mg.load("finetuned.safetensors"), mg.load("narrow.pth")
    assert saved["classes"] == ["dark", "light"] and saved["model"]["fc.weight"].shape == (2, 16)
    assert 0 < abs(saved["model"]["conv1.weight"] - before["conv1.weight"]).max() < 0.03
    assert imread("finetune.png").std() > 0.05


def test_what_it_cannot_use_is_named(run):
    mg.save({"weight": mg.ones(1)}, "other")
    with pytest.raises(SystemExit, match="other is not the state dict"):
        run(*SMALL, "--model", "other")
    Path("pictures/dark/0.JPG").write_text("<html>")
    with pytest.raises(SystemExit, match=r"0\.JPG"):
        run(*SMALL, "--epochs", "1", "--workers", "0")


@pytest.mark.large
def test_the_published_model_learns_digits(run):
    assert float(re.search(r"accuracy: ([\d.]+)%", run().out)[1]) > 90
