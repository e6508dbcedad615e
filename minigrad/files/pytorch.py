"""The two formats of `torch.save`: a pickle and the storages that it refers to, in a zip file or one after another."""

import io
import sys
import zipfile
from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.errors import FileFormatError
from .allow_list import NAMES, Storage, TorchType, View, expect, tensor
from .arrays import are_sizes
from .foreign import reporting_damage
from .streams import Source
from .unpickling import MAX_BYTES, Unpickler, past_limit, resolved

_MAGIC, _VERSION = 0x1950A86A20F9469CFC6C, 1001  # the first two pickles of the older format
_PIECE = 1 << 20  # bytes
_SMALL_PICKLE, _MOST_INFLATION = 200_000, 16  # bytes; times the size of the file


class _Storages(dict[str, Storage]):
    """The storages that a pickle has mentioned, by key. Together they may claim `room` bytes."""

    def __init__(self, room: int, byte_order: str = "little") -> None:
        self._room, self._is_swapped = room, byte_order != sys.byteorder

    def view(self, tag: Any, dtype: Any, key: Any, device: Any = None, count: Any = None, part: Any = None) -> View:
        """What a persistent ID stands for. Very old files have a `part` of a storage: its key, offset and size."""
        if tag != "storage" or not are_sizes([count]):
            raise ValueError("it refers to something that is not a storage")
        itemsize = expect(TorchType, dtype).value().itemsize
        if expect(str, key) not in self:
            self._room -= count * itemsize
            if self._room < 0:
                raise ValueError("its storages claim more bytes than it holds")
            self[key] = Storage(np.empty(count * itemsize, np.uint8), itemsize, self._is_swapped)
        whole = View(self[key], dtype, 0, (count,), (1,))
        return whole if part is None else tensor(whole, part[1], (part[2],), (1,))


def _fill(storage: Storage, read: Callable[[int], bytes]) -> None:
    for start in range(0, storage.data.size, _PIECE):
        piece = storage.data[start : start + _PIECE]
        piece.data[:] = read(piece.size)


def read_zip(archive: zipfile.ZipFile, folder: str) -> Any:
    """The format since PyTorch 1.6, whose members are all in one `folder`."""
    members = {member.filename.removeprefix(folder): member for member in archive.infolist()}
    if "constants.pkl" in members:
        raise FileFormatError("it is a TorchScript program; save torch.jit.load(path).state_dict() with torch.save")
    if not any(member.CRC for member in members.values()):  # PyTorch can be told to leave the checksums out
        for member in members.values():
            member.CRC = None  # type: ignore[assignment]
    byte_order = "little"
    if "byteorder" in members:
        with archive.open(members["byteorder"]) as stream:
            byte_order = {b"little": "little", b"big": "big"}[stream.read(8)]
    storages = _Storages(sum(member.file_size for member in members.values()), byte_order)
    if (size := members["data.pkl"].file_size) > MAX_BYTES:
        raise past_limit("bytes", MAX_BYTES)
    # Opcodes are slow to interpret, and millions of them deflate to a few kilobytes. PyTorch itself deflates nothing.
    if size > max(_SMALL_PICKLE, _MOST_INFLATION * sum(member.compress_size for member in members.values())):
        raise FileFormatError(f"its pickle inflates to over {_MOST_INFLATION} times the file; store it uncompressed")
    with io.BufferedReader(archive.open(members["data.pkl"]), _PIECE) as buffered:  # type: ignore[type-var]
        tree = Unpickler(buffered.read, size, NAMES, storages.view).load()
        if buffered.read(1):
            raise ValueError("its pickle ends early")
    for key, storage in storages.items():
        if not (found := members.get(f"data/{key}")) or found.file_size != storage.data.size:
            raise ValueError(f"it lacks the {storage.data.size:,} bytes of the storage {key!r:.40}")
        with archive.open(found) as stream:
            _fill(storage, stream.read)
    return resolved(tree)


def read_legacy(source: Source) -> Any:
    """The older format: five pickles, the last with the keys of the storages, which follow, each after its length."""
    storages = _Storages(source.size)
    unpickler = Unpickler(source.read, source.size, NAMES, storages.view)
    with reporting_damage("pickle"):
        if unpickler.load() != _MAGIC:
            raise FileFormatError("it is a pickle, but not one that torch.save wrote; if you trust it, use pickle.load")
        if unpickler.load() != _VERSION:
            raise ValueError("its version is unknown")
        _system, tree, keys = unpickler.load(), unpickler.load(), unpickler.load()
        if sorted(expect(str, key) for key in keys) != sorted(storages):
            raise ValueError("its list of storages is not that of its tensors")
        if (size := unpickler.position + sum(8 + storage.data.size for storage in storages.values())) > source.size:
            raise ValueError(f"it claims {size:,} bytes, but holds {source.size:,}")
        for key in keys:
            if int.from_bytes(source.read(8), "little") * storages[key].itemsize != storages[key].data.size:
                raise ValueError(f"the storage {key!r:.40} has two sizes")
            _fill(storages[key], source.read)
        return resolved(tree)
