"""`mg.save` and `mg.load`: what survives, what other programs see, bad files and failed writes."""

import datetime
import errno
import gzip
import hashlib
import io
import json
import math
import os
import pickle
import stat
import struct
import subprocess
import sys
import threading
import tracemalloc
import zipfile
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from stand_in import StandIn

import minigrad as mg
from minigrad.files import container, streams

NUMBERS = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64".split()  # noqa: SIM905
CODES = {
    mg.intb1: [-1, 1],
    mg.intb2: [-3, -1, 1, 3],
    mg.intb4: range(-15, 16, 2),
    mg.quint4(0.1, 3): range(16),
    mg.qint4(1e-7): range(-8, 8),
    mg.quint8(0.5, 200): [0, 1, 255],
    mg.qint8(3.0): [-128, 0, 127],
    mg.qint32(1 / 3): [-(2**31), 5, 2**31 - 1],
}
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")


def saved(tree):
    mg.save(tree, file := io.BytesIO())
    return file.getvalue()


def loaded(data):
    return mg.load(io.BytesIO(data))


def exactly(tree):
    """A form of the tree whose `==` tells apart types, orders, signs of zero and all bits."""
    if isinstance(tree, dict):
        return dict, [(exactly(key), exactly(value)) for key, value in tree.items()]
    if isinstance(tree, list | tuple):
        return type(tree), [exactly(item) for item in tree]
    if hasattr(tree, "dtype"):
        return type(tree), tree.dtype, tree.shape, np.asarray(tree).copy().tobytes()
    return type(tree), struct.pack("d", tree) if isinstance(tree, float) else tree


def nested(depth):
    tree = mg.ones(1)
    for _ in range(depth):
        tree = {"k": tree}
    return tree


def by_hand(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(start, end, shape=None, dtype="U8"):
    return {"dtype": dtype, "shape": [end - start] if shape is None else shape, "data_offsets": [start, end]}


def signed(document, entries=(), data=b"", **changes):
    """A file of ours, written from the description in the docs."""
    fields = {"version": "1", "checksum": "0" * 64, "kind": "tree", "document": document, "arrays": "{}"} | changes
    file = by_hand({"__metadata__": {f"minigrad.{k}": v for k, v in fields.items()}, **dict(entries)}, data)
    return file.replace(b"0" * 64, hashlib.sha256(file).hexdigest().encode(), 1)


def zipped(members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def npy_header(shape):
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), {"descr": "|u1", "fortran_order": False, "shape": shape})
    return file.getvalue()


def zip_that_lies():
    header = npy_header((2**31,))
    data = bytearray(zipped({"a.npy": header}, zipfile.ZIP_DEFLATED))
    struct.pack_into("<I", data, data.index(b"PK\1\2") + 24, 2**31 + len(header))
    return bytes(data)


# What survives


@pytest.mark.parametrize("dtype", [*NUMBERS, "bfloat16", "complex64", "complex128", *CODES], ids=str)
def test_every_type_in_every_layout(dtype):
    random = np.random.default_rng(0)
    if dtype in CODES:
        x = mg.tensor(random.choice(CODES[dtype], 70_035), dtype)
    else:
        bits = np.frombuffer(random.bytes(70_035 * mg.zeros((), dtype).dtype.itemsize), mg.zeros((), dtype).dtype)
        x = mg.tensor(bits.view("u1") > 99 if dtype == "bool" else bits)
    cube = x[:105].reshape(3, 5, 7)
    views = [x, x.reshape(5, -1).T, x[3], x[:0], cube[:, :0], cube[::-1, 1:, ::2], mg.transpose(cube, (1, 2, 0))]
    views += [mg.broadcast_to(x[:3], (2, 3)), cube[:, :1].T]
    assert exactly(loaded(saved(views))) == exactly(views)


def test_small_types_are_packed():
    for dtype, bits in zip(CODES, (1, 2, 4, 4, 4)):
        assert safetensors.numpy.load(saved({"x": mg.tensor([1] * 80, dtype)}))["x"].nbytes == 10 * bits
    assert saved(mg.tensor([-3, -1, 1, 3, 3], mg.intb2)).endswith(bytes([0b11_10_01_00, 0b11]))


def test_the_order_of_axes_in_memory_is_kept_and_other_programs_see_the_values():
    x = mg.transpose(mg.arange(24.0).reshape(2, 3, 4), (1, 2, 0))
    data = saved({"x": x})
    assert loaded(data)["x"].numpy().strides == x.numpy().strides != x.numpy().copy().strides
    assert safetensors.numpy.load(data)["x"].tolist() == x.tolist()


def sample_tree():
    return {
        "types": {name: mg.arange(3).astype(name) for name in [*NUMBERS, "bfloat16", "complex64", "complex128"]},
        "codes": [mg.tensor(list(codes), dtype) for dtype, codes in CODES.items()],
        "layouts": (mg.tensor(2.5), mg.zeros((0, 3)), mg.arange(6).reshape(2, 3).T),
        "numpy": [np.arange(2, dtype=np.int16), np.float32(1.5), np.float64(0.1), np.True_],
        "plain": [None, True, 1, 1.0, -0.0, math.inf, -math.inf, math.nan, -math.nan, 2**53 + 1, -(10**30), "é\n"],
        "keys": {1: mg.ones(1), "1": mg.zeros(1), "": {}, "a.b": mg.ones(2), "a": {"b": mg.ones(3)}, "\udc80": ()},
        "__metadata__": mg.ones(1),
    }


def test_the_sample_of_version_1_loads_whole():
    assert exactly(mg.load(Path(__file__).parents[1] / "samples/version-1.safetensors")) == exactly(sample_tree())


AWKWARD = st.sampled_from(["", "a", "a.a", "1", "__metadata__", "dict", "\ud83d\ude00", "\ud83d", "0" * 64, '\\"[{'])
KEYS = AWKWARD | st.integers(0, 1) | st.integers()
LEAVES = KEYS | st.none() | st.booleans() | st.floats(allow_nan=False) | st.integers(0, 9).map(mg.tensor)


@settings(max_examples=60)
@given(st.recursive(LEAVES, lambda x: st.lists(x) | st.tuples(x, x) | st.dictionaries(KEYS, x), max_leaves=12))
def test_any_tree_survives_and_is_valid_safetensors(tree):
    assert exactly(loaded(data := saved(tree))) == exactly(tree)
    assert len(safetensors.numpy.load(data)) == repr(tree).count("Tensor(")


def test_extremes():
    for tree in (
        sample_tree(),
        nested(100),
        {10**5000: [10**5000, mg.ones(1)]},
        ["[" * 999],
        mg.ones((1,) * 62 + (2, 2)).T,
    ):
        assert exactly(loaded(saved(tree))) == exactly(tree)


@pytest.mark.usefixtures("stand_in_cupy")
def test_what_comes_back_as_a_plainer_type():
    tree = OrderedDict(a=mg.topk(mg.ones(1), 1), b={np.int64(3): np.str_("x")}, c=np.arange(2, dtype=">i4"))
    expected = {"a": (mg.ones(1), mg.tensor([0])), "b": {3: "x"}, "c": np.arange(2, dtype="i4")}
    assert exactly(loaded(saved(tree))) == exactly(expected)
    assert loaded(saved(mg.tensor(StandIn([1.0, 2.0])))).tolist() == [1, 2]


def test_loaded_tensors_are_separate_writable_leaves():
    layer = mg.nn.Linear(2, 2)
    for x in loaded(saved([layer.weight, layer.weight, layer.weight.T * 2, layer.state_dict()["weight"]])):
        assert type(x) is mg.Tensor and not x.requires_grad and x[0, 0] != 9
        x[0, 0] = 9
        x.requires_grad_().sum().backward()
        assert x[0, 0] == 9 and x.grad.tolist() == [[1, 1], [1, 1]]


def test_a_jitted_function_saves_and_loads_on_every_call(tmp_path):
    path = str(tmp_path / "x")
    write, read = mg.jit(lambda x: mg.save(x, path)), mg.jit(lambda: mg.load(path) + 1)
    assert [(write(mg.tensor(i)), read().item())[1] for i in range(3)] == [1, 2, 3]


class Unique(str):
    __hash__ = object.__hash__


cycle = [1]
cycle.append({"again": cycle})


@pytest.mark.parametrize(
    ("tree", "error", "message"),
    [
        ({"a": [{1}]}, TypeError, r"tree\['a'\]\[0\] is a set"),
        (mg.nn.Linear(1, 1), TypeError, "state_dict"),
        ([1j], TypeError, "complex"),
        ([b""], TypeError, "bytes"),
        ({1.5: 0}, TypeError, "key 1.5"),
        ({True: 0}, TypeError, "key True"),
        (np.array([None]), TypeError, "object"),
        (np.ma.array([1], mask=[True]), TypeError, "MaskedArray"),
        ({"a": 1, Unique("a"): 2}, ValueError, "key 'a' twice"),
        (cycle, ValueError, "cycle"),
        (nested(101), ValueError, "too deeply"),
    ],
)
def test_refused_before_writing(tree, error, message, tmp_path):
    with pytest.raises(error, match=message):
        mg.save(tree, tmp_path / "x")
    assert not list(tmp_path.iterdir())


def test_memory(tmp_path):
    x = mg.ones((1000, 2000))
    tracemalloc.start()
    try:
        mg.save([x, x.T, mg.broadcast_to(x[0], x.shape)], tmp_path / "x")
        saving = tracemalloc.get_traced_memory()[1]
        mg.load(tmp_path / "x")
        loading = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert saving < 2e6 and 24e6 < loading < 26e6


# Other programs


def test_safetensors_reads_ours_and_we_read_its(tmp_path):
    arrays = {f"layer.{name}": np.arange(3).astype(name) for name in NUMBERS} | {
        "": np.array(1.0),
        "é": np.ones((0, 2)),
    }
    tensors = {name: mg.tensor(array) for name, array in arrays.items()}
    mg.save(tensors, tmp_path / "ours")
    theirs = safetensors.numpy.load_file(tmp_path / "ours")
    assert exactly(sorted(theirs.items())) == exactly(sorted(arrays.items()))
    foreign = loaded(safetensors.numpy.save(arrays, {"format": "pt", "made by": "minigrad."}))
    assert exactly(sorted(foreign.items())) == exactly(sorted(tensors.items()))


def test_with_pytorch():
    torch = pytest.importorskip("torch")
    import safetensors.torch

    x = torch.tensor([1.5, -3e30], dtype=torch.bfloat16)
    ours = loaded(safetensors.torch.save({"x": x}))
    assert ours["x"].dtype == mg.bfloat16 and ours["x"].tolist() == x.tolist()
    assert torch.equal(safetensors.torch.load(saved(ours))["x"], x)


@pytest.mark.parametrize("name", ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu"])
def test_every_8_bit_float_loads_as_float32(name):
    torch = pytest.importorskip("torch")
    import safetensors.torch

    x = torch.arange(256, dtype=torch.uint8).view(getattr(torch, f"float8_{name}")).reshape(16, 16)
    torch.save({"x": x.T}, file := io.BytesIO())
    for ours in loaded(safetensors.torch.save({"x": x}))["x"], loaded(file.getvalue())["x"].T:
        assert_array_equal(ours.numpy(), x.float().numpy(), strict=True)


@pytest.mark.parametrize("space", [b" ", b"\n\t\r ", b" " * 100])
def test_a_header_with_leading_whitespace(space):
    data = by_hand(space + json.dumps({"a": entry(0, 1)}).encode(), b"\7")
    assert loaded(data)["a"].tolist() == safetensors.numpy.load(data)["a"].tolist() == [7]


def test_npy(tmp_path):
    for array in np.arange(6.0).reshape(2, 3).T, np.array(True), np.arange(9000, dtype=">i2"), np.ones((0, 2), "c8"):
        np.save(tmp_path / "x.npy", array)
        assert exactly(mg.load(tmp_path / "x.npy")) == exactly(loaded(npy(array))) == exactly(mg.tensor(array))
    assert exactly(loaded(npy(np.array(["a", "bc"])))) == exactly(np.array(["a", "bc"]))


def test_map_location(gpu):
    tree = mg.load(io.BytesIO(saved({"x": [mg.ones(1)], "n": 1})), gpu)
    assert tree["x"][0].device == gpu and tree["n"] == 1


@pytest.mark.parametrize("length", [0x280, 0x480, 0x4B50, 0x227B])
def test_a_header_whose_length_looks_like_another_format(length):
    assert loaded(by_hand(json.dumps({"a": entry(0, 1)}).encode().ljust(length), b"\7"))["a"].tolist() == [7]


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_npz(write):
    arrays = {"f": np.arange(6.0).reshape(2, 3).T, "a/b": np.array(True), "big": np.arange(3, dtype=">i2")}
    arrays["zeros"] = np.zeros(10**6, np.uint8)
    write(file := io.BytesIO(), **arrays)
    assert exactly(loaded(file.getvalue())) == exactly({name: mg.tensor(x) for name, x in arrays.items()})
    assert loaded(zipped({})) == {}


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_what_no_tensor_can_hold_stays_an_array_in_an_npz(write):
    others = {"name": "é", "labels": ["a", "bc"], "raw": b"x", "day": np.datetime64("2020-02-29")}
    others |= {"span": np.array([3], ">m8[s]"), "table": np.array([(1, "x")], "i4,U1"), "none": np.array([], "U1")}
    write(file := io.BytesIO(), w=np.arange(3.0), **others)
    expected = {"w": mg.tensor(np.arange(3.0))} | {name: np.asarray(x) for name, x in others.items()}
    assert exactly(loaded(file.getvalue())) == exactly(expected)


def test_an_object_in_an_npz_is_never_unpickled_and_raises_when_used(monkeypatch):
    np.savez(file := io.BytesIO(), w=np.arange(3), day=datetime.date(2020, 2, 29))
    monkeypatch.delattr(pickle, "load")
    arrays = loaded(file.getvalue())
    assert arrays["w"].tolist() == [0, 1, 2] and "not loaded" in repr(arrays["day"])
    for use in np.asarray, mg.tensor, bool, lambda x: x.item(), lambda x: x[()], lambda x: x == 1:
        with pytest.raises(TypeError, match=r"'day\.npy' is an object array.*np\.load"):
            use(arrays["day"])
    with pytest.raises(TypeError, match="day"):
        saved(arrays)


@pytest.mark.parametrize("load", [mg.load, mg.Graph.load])
@pytest.mark.parametrize("producer", ["minigrad", None])
def test_an_onnx_file_is_called_one(load, producer):
    onnx = pytest.importorskip("onnx")
    mg.Graph.trace(mg.exp, mg.ones(2)).to_onnx(file := io.BytesIO())
    data = file.getvalue() if producer else onnx.helper.make_model(onnx.load_from_string(file.getvalue()).graph)
    with pytest.raises(mg.FileFormatError, match="file: it is an ONNX model"):
        load(io.BytesIO(data if producer else data.SerializeToString()))


# Bad files


def flips(data, masks):
    return (data[:at] + bytes([data[at] ^ mask]) + data[at + 1 :] for at in range(len(data)) for mask in masks)


@pytest.mark.parametrize("masks", [(1, 2, 32, 255), pytest.param(range(1, 256), marks=pytest.mark.large)])
def test_every_changed_byte_and_every_truncation_is_noticed(masks):
    data = saved({"w": mg.ones((2, 2)).T, "q": mg.tensor([1], mg.intb2), "b": mg.tensor(True), "n": 1})
    for damaged in [*flips(data, masks), *(data[:end] for end in range(len(data))), data + b"\0"]:
        with pytest.raises(mg.FileFormatError) as caught:
            loaded(damaged)
        assert "pickle" not in str(caught.value)


def test_a_damaged_npz_is_refused_or_unharmed():
    data = zipped({"a.npy": npy(np.arange(3))}, zipfile.ZIP_DEFLATED)
    for damaged in [*flips(data, (1, 128)), *(data[:end] for end in range(len(data)))]:
        try:
            result = loaded(damaged)
        except mg.FileFormatError:
            continue
        assert exactly(result) == exactly({"a": mg.arange(3)})


BAD = {
    "empty": b"",
    "truncated: its header claims 8 bytes of data": saved(mg.ones(2))[:-1],
    "checksum": saved(mg.ones(2))[:-1] + b"\1",
    "too new.*version 2": signed("1", version="2"),
    "holds a 'graph'": signed("1", kind="graph"),
    "header claims 4,611": struct.pack("<Q", 2**62) + b"{}",
    "claims 1,099,511,627,776 bytes of data": by_hand({"a": entry(0, 2**40)}),
    "claims shape": by_hand({"a": entry(0, 1, [2**40])}, b"1"),
    "no array can have": by_hand({"a": entry(0, 0, [0, 2**62, 2**62])}),
    "overlaps": by_hand({"a": entry(0, 2), "b": entry(1, 3)}, b"123"),
    "gap": by_hand({"a": entry(1, 2)}, b"12"),
    "not a shape": by_hand({"a": entry(0, 1, [-1, -1])}, b"1"),
    "F6_E2M3": by_hand({"a": entry(0, 3, [4], "F6_E2M3")}, b"123"),
    "lacks a type": by_hand({"a": 1}),
    "twice": by_hand(b'{"a":1,"a":1}'),
    "not valid JSON": by_hand(b'{"' + b'\\"' * 200_000),
    "header is nested too deeply": by_hand(b'{"a":' + b"[" * 200_000),
    "document is nested too deeply": signed("[" * 200_000 + "]" * 200_000),
    "too deeply, past 100": signed("[" * 101 + "]" * 101),
    "'missing'.* stands for no value": signed('{"tensor":"missing"}'),
    "'dict'.* stands for no value": signed('{"dict":[[],1]}'),
    "no place for the array": signed("1", {"a": entry(0, 1)}, b"1"),
    "not stored as a intb1": signed("1", {"a": entry(0, 1)}, b"1", arrays='{"a":{"dtype":"intb1","shape":[9]}}'),
    "not an order": signed("1", {"a": entry(0, 1)}, b"1", arrays='{"a":{"order":[1]}}'),
    "'object' is unknown": signed("1", {"a": entry(0, 1)}, b"1", arrays='{"a":{"dtype":"object"}}'),
    "'codec' is unknown; a newer": signed("1", {"a": entry(0, 1)}, b"1", arrays='{"a":{"codec":"zip"}}'),
    "is a pickle": pickle.dumps({"a": 1}),
    "a pickle, but": pickle.dumps({"a": 1}, protocol=0),
    "pickle goes on past the end": zipped({"archive/data.pkl": b""}),
    "object array": zipped({"a.npy": npy(np.array([None]))}),
    r"claims uint8 of shape \(1099": zipped({"a.npy": npy_header((2**40,))}),
    "claims more bytes": zip_that_lies(),
    "directory is missing": zipped({"a.npy": npy(np.ones(1))})[:-10] + bytes(10),
    "not an array": zipped({"notes.txt": b""}),
    r"damaged \.npy file: it claims float64": npy(np.ones(1))[:-1],
    "it is an object array": npy(np.array([None])),
    "array header": b"\x93NUMPY\2\0\xff\xff\xff\xff{",
    "not the index": b'{"model_type": "gpt2"}',
    "pass its path": b'{"weight_map": {}}',
    "tar archive": b"././@PaxHeader" + bytes(500),
    "gzip.open": gzip.compress(saved(1)),
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\n",
    "neither": b"<!DOCTYPE html>",
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_files_name_the_cause(cause):
    with pytest.raises(mg.FileFormatError, match=cause):
        loaded(BAD[cause])


def lists():
    return "[" + "[]," * 1_000_000 + "[]]"


def keys(value):
    return "{" + ",".join(f'"{number}":{value}' for number in range(300_000)) + "}"


BLOATED = {
    "lists": lambda: '{"a":' + lists() + "}",
    "depth": lambda: '{"a":' + '{"a":' * 600_000,
    "axes": lambda: '{"a":{"dtype":"U8","shape":[' + "1000," * 600_000 + '1],"data_offsets":[0,0]}}',
    "names": lambda: keys("{}"),
    "entries": lambda: keys(json.dumps(entry(0, 0, dtype="?"))),
    "fields": lambda: '{"a":' + keys("[]") + "}",
    "keys of the metadata": lambda: '{"__metadata__":' + keys('""') + "}",
    "lists in the metadata": lambda: '{"__metadata__":{"a":' + lists() + "}}",
    "lists in the notes": lambda: signed("1", arrays='{"a":' + lists() + "}"),
    "names in the notes": lambda: signed("1", arrays=keys("{}")),
    "lists in the document": lambda: signed('{"a":' + lists() + "}"),
    "keys of the document": lambda: signed('{"tuple":[],' + keys("[]")[1:]),
    "the end of the document": lambda: signed("[" + lists() + ",{}]"),
    "an open document": lambda: signed(lists()[:-1]),
    "a deep document": lambda: signed("[" * 3_000_000),
    "a damaged document": lambda: signed(lists(), checksum="1" * 64),
    "lists in a graph": lambda: signed('{"inputs":' + lists() + "}", kind="graph"),
}


@pytest.mark.parametrize("load", [mg.load, mg.Graph.load])
@pytest.mark.parametrize("kind", BLOATED)
@pytest.mark.sampled(2)
def test_a_bloated_header_is_refused_before_it_is_parsed(kind, load):
    data = BLOATED[kind]()
    data = data if isinstance(data, bytes) else by_hand(data.encode())
    tracemalloc.start()
    try:
        with pytest.raises(mg.FileFormatError):
            load(io.BytesIO(data))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 6 * len(data)


def test_wide_trees_and_the_wide_headers_of_others_load():
    tree = {"lists": [[]] * 100_000, "keys": dict.fromkeys(map(str, range(70_000))), "text": '"{[\\' * 300_000}
    assert loaded(saved(tree)) == tree
    header = {"a": entry(0, 1, [1] * 64) | {"more": None}, "__metadata__": dict.fromkeys(map(str, range(2**16)), "")}
    assert loaded(by_hand(json.dumps(header, indent=8).encode(), b"\7"))["a"].item() == 7


def test_a_file_written_from_the_docs_loads():
    file = signed('{"dict":[1,{"tensor":"a"}]}', {"a": entry(0, 2)}, b"\1\2")
    assert exactly(loaded(file)) == exactly({1: mg.tensor([1, 2], "uint8")})


def test_the_limit_of_the_header_holds_both_ways(monkeypatch):
    data = saved("x" * 1000)
    monkeypatch.setattr(container, "_MAX_HEADER", 1000)
    with pytest.raises(ValueError, match="put them in tensors"):
        saved("x" * 1000)
    with pytest.raises(mg.FileFormatError, match="too large"):
        loaded(data)


# Paths and streams


class Trickle(io.RawIOBase):
    """Moves a few bytes at a time."""

    def __init__(self, can_seek):
        self.inner, self.seekable = io.BytesIO(), lambda: can_seek
        self.seek, self.tell = self.inner.seek, self.inner.tell

    def write(self, data):
        return self.inner.write(data[:7])

    def readinto(self, buffer):
        return self.inner.readinto(memoryview(buffer)[:7])


@pytest.mark.parametrize("can_seek", [True, False])
def test_streams_are_used_from_where_they_stand(can_seek):
    stream = Trickle(can_seek)
    stream.write(b"abc")
    mg.save([mg.arange(9)], stream)
    stream.inner.seek(3)
    assert exactly(mg.load(stream)) == exactly([mg.arange(9)])


@pytest.mark.parametrize("how", ["path", "file", "appending", "appending descriptor", "gzip"])
def test_an_array_that_is_written_during_the_save(how, tmp_path, monkeypatch):
    def pieces_of(array):
        for piece in usual(array):
            yield piece
            counts[:] += 1

    counts, usual, path = np.zeros(200_000, "int32"), container.pieces_of, tmp_path / "x"
    monkeypatch.setattr(container, "pieces_of", pieces_of)
    monkeypatch.setattr(streams, "_SPOOLED", 1000)
    if how == "path":
        mg.save(counts, path)
    else:
        target = os.open(path, os.O_CREAT | os.O_WRONLY | os.O_APPEND) if "descriptor" in how else path
        with (gzip.open if how == "gzip" else open)(target, "ab" if how == "appending" else "wb") as file:
            file.write(b"abc")
            mg.save(counts, file)
            file.write(b"xyz")
    data = gzip.decompress(path.read_bytes()) if how == "gzip" else path.read_bytes()
    assert_array_equal(loaded(data if how == "path" else data[3:-3]), np.arange(200_000) // 2**16)


def test_a_tensor_that_occurs_twice_is_read_once():
    class Meddling(dict):
        def items(self):
            weight[0] = 5
            return super().items()

    weight = mg.zeros(1)
    first, _, second = loaded(saved([weight, Meddling(), weight]))
    assert (first.item(), second.item(), weight.item()) == (0, 0, 5)


def test_threads_that_write_tensors_and_save_to_one_path(tmp_path):
    def write():
        while not done.is_set():
            state["tensor"][:] += 1
            state["tensor"] += 1
            state["array"] += 1

    def save_and_load(_):
        mg.save(state, tmp_path / "x")
        return len(np.unique(mg.load(tmp_path / "x")["tensor"].numpy()))

    state, done = {"tensor": mg.zeros(70_000), "array": np.zeros(70_000, "uint8")}, threading.Event()
    with ThreadPoolExecutor(4) as pool:
        writer = pool.submit(write)
        try:
            assert list(pool.map(save_and_load, range(200))) == [1] * 200
        finally:
            done.set()
        writer.result()
    assert os.listdir(tmp_path) == ["x"]


def test_processes_that_save_to_one_path(tmp_path):
    script = (
        "import sys, minigrad as mg\n"
        "for _ in range(40): mg.save(mg.arange(int(sys.argv[2])), sys.argv[1]); mg.load(sys.argv[1])"
    )
    savers = [subprocess.Popen([sys.executable, "-c", script, tmp_path / "x", size]) for size in ("70000", "90000")]
    assert [saver.wait() for saver in savers] == [0, 0]
    assert len(mg.load(tmp_path / "x")) in (70_000, 90_000) and os.listdir(tmp_path) == ["x"]


def test_wrong_files(tmp_path):
    with pytest.raises(OSError, match="runs"):
        mg.save(1, f"{tmp_path}/runs/")
    for wrong in io.StringIO(), 3, {"swapped": "arguments"}:
        with pytest.raises(TypeError, match="binary mode"):
            mg.save("x", wrong)
    with pytest.raises(FileNotFoundError, match=r"absent.+x'"):
        mg.save(1, tmp_path / "absent" / "x")
    with pytest.raises(OSError, match=tmp_path.name):
        mg.save(1, tmp_path)


@pytest.fixture(params=["nameless", "named"])
def previous(request, tmp_path, monkeypatch):
    """A file to save over, with either kind of temporary file."""
    if request.param == "named":
        monkeypatch.setattr(streams, "_nameless_file", lambda folder: None)
    mg.save("previous", tmp_path / "x")
    return tmp_path / "x"


@posix
def test_permissions_and_links_are_kept(previous):
    (plain := previous.with_name("plain")).touch()
    assert previous.stat().st_mode == plain.stat().st_mode
    previous.chmod(0o640)
    (link := previous.with_name("link")).symlink_to("x")
    mg.save("new", link)
    assert link.is_symlink() and mg.load(previous) == "new" and stat.S_IMODE(previous.stat().st_mode) == 0o640
    assert sorted(os.listdir(previous.parent)) == ["link", "plain", "x"]


def test_a_read_only_file_is_not_replaced(previous, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # permissions alone would not stop root
    with pytest.raises(PermissionError):
        mg.save("new", previous)
    assert mg.load(previous) == "previous"


@posix
def test_a_pipe_stays_a_pipe(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as end:
        mg.save("through", path)
        assert mg.load(end) == "through" and path.is_fifo()


@posix
def test_running_out_of_space(previous):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**7, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            mg.save(mg.broadcast_to(mg.ones(1000), (2600, 1000)), previous)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert mg.load(previous) == "previous" and os.listdir(previous.parent) == ["x"]


@pytest.mark.parametrize("step", ["fsync", "replace"])
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()], ids=repr)
def test_a_late_failure(previous, step, error, monkeypatch):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(os, step, fail)
    with pytest.raises(type(error)):
        mg.save("new", previous)
    assert mg.load(previous) == "previous" and os.listdir(previous.parent) == ["x"]


@posix
def test_a_killed_writer(tmp_path):
    mg.save("previous", path := tmp_path / "x")
    script = "import os, sys, minigrad as mg; os.fsync = lambda _: os.kill(os.getpid(), 9); mg.save(1, sys.argv[1])"
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -9
    assert mg.load(path) == "previous"
    if nameless := streams._nameless_file(tmp_path):
        nameless.close()
        assert os.listdir(tmp_path) == ["x"]
