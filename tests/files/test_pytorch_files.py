"""`mg.load` of what `torch.save` writes, and of files that only pretend to be such."""

import argparse
import io
import pickle
import random
import subprocess
import sys
import tracemalloc
import warnings
import zipfile
from collections import Counter, OrderedDict

import numpy as np
import pytest
from numpy.testing import assert_allclose
from peers import torch

import minigrad as mg
from minigrad.files import unpickling

TYPES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
both_formats = pytest.mark.parametrize("as_zip", [True, False], ids=["zip", "legacy"])


def saved(tree, as_zip=True, **options):
    torch.save(tree, file := io.BytesIO(), _use_new_zipfile_serialization=as_zip, **options)
    return file.getvalue()


def loaded(data):
    return mg.load(io.BytesIO(data))


def plain(tree):
    """A form of a tree of either library that `==` can compare."""
    if isinstance(tree, dict):
        return [(key, plain(value)) for key, value in tree.items()]
    if isinstance(tree, list | tuple):
        return isinstance(tree, list), [plain(item) for item in tree]
    if isinstance(tree, mg.Tensor | torch.Tensor):
        return "tensor", str(tree.dtype).removeprefix("torch."), tuple(tree.shape), tree.tolist()
    return (type(tree), tree.dtype, tree.tolist()) if isinstance(tree, np.ndarray) else (type(tree), tree)


def members(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def zipped(members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(f"archive/{name}", data)
    return file.getvalue()


def with_pickle(data, as_zip=True):
    """A file with this pickle, and with one storage of four floats, whose key is "0"."""
    if as_zip:
        return zipped({"data.pkl": data, "data/0": np.arange(4, dtype="<f4").tobytes()})
    start = b"".join(pickle.dumps(each, 2) for each in (0x1950A86A20F9469CFC6C, 1001, {}))
    return start + data + pickle.dumps(["0"], 2) + (4).to_bytes(8, "little") + np.arange(4, dtype="<f4").tobytes()


def opcodes(*values):
    return b"".join(pickle.dumps(value, 2)[2:-1] for value in values)


def a_tensor(offset=0, shape=(4,), strides=(1,), count=4, part=()):
    storage = b"(U\7storagectorch\nFloatStorage\n" + opcodes("0", "cpu", count, *part) + b"tQ"
    return b"ctorch._utils\n_rebuild_tensor\n(" + storage + opcodes(offset, shape, strides) + b"tR"


def everything():
    matrix, marked = torch.arange(6.0).reshape(2, 3), torch.ones(1)
    marked.note = "dropped"
    return {
        "tensors": OrderedDict(a=matrix, b=matrix.T[1:], c=torch.nn.Parameter(torch.ones(2)), d=marked),
        "plain": [None, True, 2**70, -1, 70_000, 0.5, "é", b"\xff", b"", bytearray(b"a"), 1j, {1, 2}, frozenset("a")],
        "keys": {1: (), (2, ("a",)): (1, 2, 3, 4), None: Counter([3, 3]), 0.5: torch.Size([2, 3])},
        "numpy": [np.float64(0.1), np.arange(6, dtype="i2").reshape(2, 3).T, np.array(["ab"]), np.zeros((0, 2))],
        "axes": np.arange(8.0).reshape(2, 2, 2).transpose(1, 0, 2),
    }


@both_formats
@pytest.mark.parametrize("name", TYPES.split())
def test_every_type_with_its_strides(name, as_zip):
    x = torch.arange(24).to(getattr(torch, name)).reshape(1, 2, 3, 4)
    views = [x, x.permute(0, 2, 3, 1), x[0, 1, 1:, ::2], x[0, 1, 2, 3], x[:, :0], x[0, 0, 0].expand(3, 4)]
    views += [x.flatten().unfold(0, 3, 2), torch.empty(0, dtype=x.dtype)]
    ours = loaded(saved(views, as_zip))
    assert plain(ours) == plain(views)
    for mine, theirs in zip(ours[1:3], views[1:3]):
        assert mine.numpy().strides == tuple(stride * x.itemsize for stride in theirs.stride())


@both_formats
@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_everything_in_every_protocol(protocol, as_zip):
    assert plain(loaded(saved(everything(), as_zip, pickle_protocol=protocol))) == plain(everything())


@both_formats
def test_shared_storage_is_read_once_and_a_write_stays_in_its_tensor(as_zip):
    x = torch.zeros(4)
    a, b, c = loaded(saved([x, x.detach(), x[1:]], as_zip))
    assert np.shares_memory(a.numpy(), b.numpy()) and np.shares_memory(a.numpy(), c.numpy())
    a[1], c[0] = 1, 2
    assert [each.tolist() for each in (a, b, c)] == [[0, 1, 0, 0], [0, 0, 0, 0], [2, 0, 0]]


def test_lazy_conjugates_types_and_devices():
    z = torch.tensor([1 + 2j, 3j])
    ours = loaded(saved([z.conj(), z.clone().conj().imag, z, torch.bfloat16, torch.device("cuda", 1), np.dtype("i2")]))
    assert [x.tolist() for x in ours[:3]] == [[1 - 2j, -3j], [-2, -3], [1 + 2j, 3j]]
    assert ours[3:] == [mg.bfloat16, "cuda:1", np.int16]


@pytest.mark.filterwarnings("ignore")  # PyTorch deprecates these
def test_quantized_tensors():
    x = torch.tensor([[-1.0, 0.26], [3, 9]])
    for dtype, zero_point in (torch.quint8, 3), (torch.qint8, 0), (torch.qint32, 0):
        theirs = torch.quantize_per_tensor(x, 0.25, zero_point, dtype).T
        assert loaded(saved(theirs)).astype("float32").tolist() == theirs.dequantize().tolist()
    with pytest.raises(mg.FileFormatError, match="dequantize"):
        loaded(saved(torch.quantize_per_tensor(x, 0.25, 1, torch.qint8)))


@both_formats
def test_training_goes_on_from_a_checkpoint_of_pytorch(as_zip):
    def make(lib):
        nn = lib.nn
        model = nn.Sequential(nn.Conv2d(2, 3, 2, bias=False), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(3, 3))
        model.append(nn.Linear(3, 3))
        model[4].weight = model[3].weight
        optimizer = lib.optim.AdamW(model.parameters(), 0.1)
        scheduler = lib.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    def step(lib, model, optimizer, scheduler):
        optimizer.zero_grad()
        (loss := ((model(lib.tensor(x)) - 1) ** 2).mean()).backward()
        optimizer.step()
        scheduler.step()
        return loss.item()

    torch.manual_seed(0)
    x, theirs, ours = np.random.default_rng(0).normal(size=(5, 2, 2, 2)).astype("f4"), make(torch), make(mg)
    theirs["model"].to(memory_format=torch.channels_last)
    step(torch, **theirs), step(torch, **theirs)
    state = loaded(saved({name: part.state_dict() for name, part in theirs.items()}, as_zip))
    for name, part in ours.items():
        part.load_state_dict(state[name])
    assert_allclose([step(mg, **ours) for _ in range(4)], [step(torch, **theirs) for _ in range(4)], rtol=1e-4)


def test_files_of_other_machines_settings_and_times():
    x = [torch.tensor([1.5, -2]), torch.tensor([1 + 2j]), torch.tensor([3.0], dtype=torch.bfloat16)]
    parts = members(saved(x))
    assert plain(loaded(zipped(parts, zipfile.ZIP_DEFLATED))) == plain(x)
    for key, dtype in {"data/0": "u4", "data/1": "u4", "data/2": "u2"}.items():
        parts[key] = np.frombuffer(parts[key], dtype).byteswap().tobytes()
    assert plain(loaded(zipped(parts | {"byteorder": b"big"}))) == plain(x)
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        assert plain(loaded(saved(x))) == plain(x)
    python_2 = b"ccollections\nOrderedDict\n]](U\2\xc3\xa9" + a_tensor(1, (2,), part=[("1", 1, 3)]) + b"ea\x85R."
    assert plain(loaded(with_pickle(python_2, False))) == plain({"é": mg.tensor([2.0, 3.0])})


def test_pytorch_is_not_imported(tmp_path):
    torch.save(everything(), tmp_path / "x.pt")
    script = "import sys, minigrad as mg; mg.load(sys.argv[1]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, tmp_path / "x.pt"], check=True)


@both_formats
@pytest.mark.parametrize("protocol", [2, 4])
def test_other_names_are_refused_and_never_imported_or_called(as_zip, protocol, tmp_path, monkeypatch):
    class Touching:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    others = {"io.open": Touching(), "argparse.Namespace": argparse.Namespace(), "Linear": torch.nn.Linear(1, 1)}
    for name, other in others.items():
        with pytest.raises(mg.FileFormatError, match=f"names .*{name}.*allow-list"):
            mg.load(io.BytesIO(saved([torch.ones(1), other], as_zip, pickle_protocol=protocol)), weights_only=False)
    (tmp_path / "planted.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    for data in b"cplanted\nf\n)R.", b"(iplanted\nf\n.", b"\x80\4\x8c\7planted\x8c\1f\x93.":
        with pytest.raises(mg.FileFormatError, match=r"names 'planted\.f'"):
            loaded(with_pickle(data, as_zip))
    with pytest.raises(mg.FileFormatError, match=r"names '_?io\.open'"):
        loaded(pickle.dumps(Touching(), protocol))
    assert "planted" not in sys.modules and not (tmp_path / "touched").exists()


def test_torchscript_is_called_that():
    with pytest.raises(mg.FileFormatError, match="TorchScript"):
        loaded(zipped({"data.pkl": b"c__torch__\nNet\n.", "constants.pkl": b")."}))


DOUBLING = b")" + b"q\0h\0\x86" * 60
HOSTILE = {
    "reaches element 4": a_tensor(1),
    "reaches element 4,611": a_tensor(0, (2,), (2**62,)),
    "impossible offset": a_tensor(3, (4,), (-1,)),
    "impossible offset,": a_tensor(0, (1,) * 65, (1,) * 65),
    "claim more bytes": a_tensor(count=2**40),
    "storage '0'": a_tensor(0, (3,), count=3),
    "too big": a_tensor(0, (2**62, 2**62), (0, 0)),
    "past the end": b"\x8e" + (2**40).to_bytes(8, "little"),
    "bytes-like": b"cbuiltins\nbytearray\n" + opcodes((2**40,)) + b"R",
    "too deeply": b"(" + a_tensor() + b")" + b"\x85" * 5000 + b"t",
    "contains itself": b"]q\xff" + a_tensor() + b"ah\xffa",
    "3,000,000 values": a_tensor() + DOUBLING + b"\x86",
    "a key that": b"}" + DOUBLING + b"Ns",
    "a key that is": b"}" + opcodes(2**61 * 99) + b"Ns",
    "expands": b"(cbuiltins\nset\nq\xfe" + opcodes(([*range(999)],)) + b"q\xffR" + b"h\xfeh\xffR" * 999 + b"t",
    "a class or a function": a_tensor() + b"ctorch\nSize\n\x86",
    "opcode NEWOBJ": b"ctorch\nSize\n)\x81",
    "nested too": b"(" * 5000,
    "not callable": b"])R",
    "only numbers and strings": a_tensor() + opcodes(np.array([None])) + b"\x86",
}


@both_formats
@pytest.mark.parametrize("cause", HOSTILE)
def test_hostile_files_are_refused_in_little_memory(cause, as_zip):
    data = with_pickle(b"\x80\2" + HOSTILE[cause] + b".", as_zip)
    loaded(with_pickle(a_tensor() + b".", as_zip))
    tracemalloc.start()
    try:
        with pytest.raises(mg.FileFormatError, match=cause):
            loaded(data)
        assert tracemalloc.get_traced_memory()[1] < 3e6
    finally:
        tracemalloc.stop()


def test_a_small_file_cannot_inflate_to_a_long_pickle():
    assert loaded(zipped(members(saved([None] * 1000)), zipfile.ZIP_DEFLATED)) == [None] * 1000
    with pytest.raises(mg.FileFormatError, match="inflates"):
        loaded(zipped({"data.pkl": b"N" * 300_000}, zipfile.ZIP_DEFLATED))


@pytest.mark.parametrize(
    ("limit", "tree"), [("BYTES", "x" * 2000), ("OPCODES", [0] * 2000), ("OBJECTS", [[i] for i in range(2000)])]
)
def test_limits(limit, tree, monkeypatch):
    monkeypatch.setattr(unpickling, f"MAX_{limit}", 1000)
    with pytest.raises(mg.FileFormatError, match=f"over 1,000 {limit.lower()}"):
        loaded(saved(tree))


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, other, length = rng.randrange(len(data)), rng.randrange(len(data)), rng.choice([1, 2, 4, 30])
        changes = [rng.randbytes(1) + data[at + 1 : at + length], b"", data[other : other + length], b"\xff" * length]
        data[at : at + length] = rng.choice([*changes, b"h" + bytes([rng.randrange(99)])])
    return bytes(data)


@pytest.mark.parametrize("rounds", [200, pytest.param(5000, marks=pytest.mark.large)])
def test_fuzzing(rounds):
    """The checksums of a zip file catch damage. Without them, a file may load as something else, but nothing worse."""
    rng, whole, legacy = random.Random(0), saved(everything()), saved(everything(), False)
    parts, expected, refused = members(saved(everything(), pickle_protocol=4)), plain(everything()), 0
    for _ in range(rounds):
        resealed = zipped(parts | {"data.pkl": mutated(parts["data.pkl"], rng)})
        for data in mutated(whole, rng), mutated(legacy, rng), resealed:
            try:
                with warnings.catch_warnings(action="ignore"):
                    tree = loaded(data)
            except mg.FileFormatError:
                refused += 1
            else:
                assert data is resealed or not data.startswith(b"PK") or plain(tree) == expected
        with pytest.raises(mg.FileFormatError):
            loaded((data := rng.choice([whole, legacy]))[: rng.randrange(len(data))])
    assert rounds < refused < 3 * rounds
