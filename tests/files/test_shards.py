"""`mg.load` of a sharded model, by its index."""

import json
import os

import numpy as np
import pytest
import safetensors.numpy

import minigrad as mg

PLACES = {"c": "two.safetensors", "a": "one.safetensors", "b": "one.safetensors"}
posix = pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    safetensors.numpy.save_file({"a": np.array([1]), "b": np.array([2])}, folder / "one.safetensors")
    safetensors.numpy.save_file({"c": np.array([3])}, folder / "two.safetensors")
    mg.save({"a": mg.ones(1)}, tmp_path / "secret")
    return folder


def index(folder, places=PLACES, encoding="utf-8"):
    text = json.dumps({"metadata": {"total_size": 24}, "weight_map": places}, indent=2)
    (folder / "index.json").write_text(text, encoding)
    return folder / "index.json"


def items(tensors):
    return [(key, x.item()) for key, x in tensors.items()]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_all_shards_load_in_the_order_of_the_index(folder, encoding, monkeypatch):
    expected = [("c", 3), ("a", 1), ("b", 2)]
    with open(path := index(folder, encoding=encoding), "rb") as file:
        assert items(mg.load(path)) == items(mg.load(file)) == expected
    monkeypatch.chdir(folder)
    assert items(mg.load("index.json")) == expected


def test_shards_of_pytorch_and_tensors_that_the_index_forgets(folder):
    torch = pytest.importorskip("torch")
    (folder / "parts").mkdir()
    torch.save({"d": torch.tensor(4), "e": torch.tensor(5)}, folder / "parts/three.bin")
    assert items(mg.load(index(folder, {"e": "parts/three.bin"}))) == [("e", 5), ("d", 4)]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        *[(name, "outside its folder") for name in ("../secret", "x/../../secret", r"..\secret", "C:secret", "{}")],
        *[(name, "is missing") for name in ("absent", "", ".", "a\0b", "x" * 5000)],
        ("two.safetensors", "'two.safetensors' lacks 'a'"),
        ("index.json", "not a shard"),
        (1, "not the index"),
    ],
    ids=lambda x: repr(x)[:20],
)
def test_a_bad_index(folder, name, message):
    with pytest.raises(mg.FileFormatError, match=message):
        mg.load(index(folder, {"a": str(folder.parent / "secret") if name == "{}" else name}))


@posix
def test_links_lead_outside_only_in_a_folder_of_links(folder, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for path in [index(folder), *folder.glob("*.safetensors")]:
        (snapshot / path.name).symlink_to(path)
    assert len(mg.load(snapshot / "index.json")) == 3
    (folder / "link").symlink_to("../secret")
    with pytest.raises(mg.FileFormatError, match="outside its folder"):
        mg.load(index(folder, {"a": "link"}))


def test_a_damaged_shard_is_named_and_a_bloated_index_is_not_parsed(folder):
    os.truncate(folder / "two.safetensors", 20)
    with pytest.raises(mg.FileFormatError, match=r"two\.safetensors': it is truncated"):
        mg.load(index(folder))
    with pytest.raises(mg.FileFormatError, match="invalid"):
        mg.load(index(folder, {"a": [[]] * 2000}))
