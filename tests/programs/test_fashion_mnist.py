"""The Fashion-MNIST example, on tiny IDX files."""

import gzip
import re
import runpy
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread

EXAMPLE = Path(__file__).parents[2] / "examples" / "fashion_mnist.py"
IMAGES, LABELS = "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"


def idx(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.astype(np.uint8).tobytes()


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the example on noise with a bar, whose height tells the class. The training files are gzipped."""
    labels = np.arange(70) % 10
    images = np.random.default_rng(0).integers(0, 60, (70, 28, 28))
    images[np.arange(70), 4 + 2 * labels] = 255
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(images[6:])))
    (tmp_path / "train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(labels[6:])))
    (tmp_path / IMAGES).write_bytes(idx(images[:6]))
    (tmp_path / LABELS).write_bytes(idx(labels[:6]))
    monkeypatch.chdir(tmp_path)

    def run(*options):
        monkeypatch.setattr(sys, "argv", [EXAMPLE.name, ".", *options])
        runpy.run_path(str(EXAMPLE), run_name="__main__")

    return run


@pytest.mark.parametrize("options", [[], pytest.param(["--eager"], marks=pytest.mark.large)], ids=["jit", "eager"])
def test_it_learns_and_draws_its_guesses(run, capsys, options):
    run("--epochs", "12", "--limit", "20", *options)
    output = capsys.readouterr()
    assert re.search(r"Test accuracy: 100.0% on 6 images", output.out)
    assert "Epoch 12/12" in output.err
    assert imread("fashion-mnist.png").std() > 0.05


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (IMAGES, None, f"has no {IMAGES}"),
        (IMAGES, lambda data: data[:-1], f"{IMAGES} is truncated: .* 4704 bytes, but there are 4703"),
        (IMAGES, lambda data: data[:9], f"{IMAGES} is truncated"),
        (IMAGES, lambda data: gzip.compress(data)[:-20], f"{IMAGES} is a truncated or damaged gzip file"),
        (IMAGES, lambda data: b"<html>Not found</html>", f"{IMAGES} is not an IDX file of images"),
        (IMAGES, lambda data: idx(np.zeros((6, 8, 8))), r"28x28 .* \(6, 8, 8\)"),
        (LABELS, lambda data: idx(np.zeros(5)), r"\(6, 28, 28\) for 5"),
        (LABELS, lambda data: idx(np.full(6, 10)), "one is 10"),
    ],
)
def test_a_bad_file_is_named(run, name, damage, message):
    path = Path(name)
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(SystemExit, match=message):
        run()
