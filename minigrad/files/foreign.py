"""Files that are not safetensors: reading `.npz`, and saying what the others are."""

import math
import re
import tokenize
import zipfile
import zlib
from typing import NoReturn

from numpy.lib import format as npy

from ..core.errors import FileFormatError
from ..core.op import Array
from ..core.quantized import coded_type
from .arrays import can_store
from .streams import Source

_PICKLE = (
    "it is a pickle, such as torch.save writes, and loading one can run any code. If you trust it, convert it: "
    "safetensors.torch.save_file(torch.load(path, weights_only=True), 'weights.safetensors')"
)
_OTHERS = {
    rb"\x80[\2-\5]|\([dl]p\d+\n|c[\w.]+\n\w+\n": _PICKLE,
    rb"\x93NUMPY": "it is a .npy file; use mg.tensor(np.load(path))",
    rb"\x08[\1-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]": (  # a protocol buffer: the IR version, then a field of a model
        "it is an ONNX model, which minigrad writes but does not read; run it with onnxruntime, "
        "or read its weights with onnx.load"
    ),
    rb"\x1f\x8b\x08": "it is compressed; use mg.load(gzip.open(path))",
    rb"version https://git-lfs": "it is a Git LFS pointer, and not the file itself; run git lfs pull",
}
_MOST_INFLATION = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}  # the limit of the deflate format
_HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}
# What zipfile and NumPy raise on damaged input.
_DAMAGE = (
    zipfile.BadZipFile, zlib.error, tokenize.TokenError,
    EOFError, OverflowError, RuntimeError, SyntaxError, TypeError, ValueError,
)  # fmt: skip


class Pickled:
    """A placeholder for an array of Python objects in an `.npz` file, which is not read."""

    def __init__(self, name: str) -> None:
        self.fault = (
            f"{name} is an object array, which is a pickle, and loading one can run any code. "
            "If you trust it, use np.load(path, allow_pickle=True)"
        )

    def __repr__(self) -> str:
        return f"<not loaded: {self.fault}>"

    def _refuse(self, *arguments: object, **options: object) -> NoReturn:
        raise TypeError(self.fault)

    __array__ = __bool__ = __eq__ = __getitem__ = item = tolist = _refuse


def check_is_safetensors(start: bytes) -> None:
    """Raise, naming what the file is instead, unless it starts as a safetensors file does."""
    # The length of a header can look like the start of a pickle, so a header's own signs come first.
    if start[4:9] == b"\0\0\0\0{" or start[9:].startswith(b'"__metadata__"'):
        return
    if len(start) < 9 and not start.endswith(b"."):
        raise FileFormatError(f"it is truncated: it has only {len(start)} bytes" if start else "it is empty")
    for pattern, fault in _OTHERS.items():
        if re.match(pattern, start):
            raise FileFormatError(fault)
    if start[8:9] != b"{":
        raise FileFormatError(
            f"it is damaged, or neither a safetensors nor an .npz file: it starts with {start[:16]!r}"
        )


def read_npz(source: Source) -> dict[str, Array]:
    """The arrays of a zip file from `np.savez` or `np.savez_compressed`."""
    try:
        with zipfile.ZipFile(source.stream) as archive:
            members = archive.infolist()
            if any(member.filename.endswith(".pkl") for member in members):
                raise FileFormatError(_PICKLE)
            if sum(member.compress_size for member in members) > source.size:
                raise ValueError("its members claim more bytes than it holds")
            arrays = {member.filename.removesuffix(".npy"): _read_member(archive, member) for member in members}
            if len(arrays) < len(members):
                raise ValueError("a name occurs twice")
            if arrays and all(isinstance(x, Pickled) for x in arrays.values()):
                raise FileFormatError(next(iter(arrays.values())).fault)
            return arrays
    except FileFormatError:
        raise
    except _DAMAGE as error:
        raise FileFormatError(f"it is a truncated or damaged zip file: {error}") from None


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    name = repr(member.filename)
    # np.savez writes no comments, and a damaged length of one would hide the members after it.
    if not member.filename.endswith(".npy") or member.compress_type not in _MOST_INFLATION or member.comment:
        raise FileFormatError(f"it is a zip file, but {name} is not an array as np.savez writes them")
    if member.header_offset < 0 or member.file_size > member.compress_size * _MOST_INFLATION[member.compress_type]:
        raise ValueError(f"{name} claims more bytes than it holds")
    with archive.open(member) as stream:
        if (version := npy.read_magic(stream)) not in _HEADER_READERS:
            raise FileFormatError(f"{name} has version {version} of the .npy format, which is not for plain numbers")
        shape, _, dtype = _HEADER_READERS[version](stream)
        if dtype.hasobject:
            return Pickled(name)
        is_plain = dtype.itemsize and not coded_type(dtype)  # nothing would check the codes
        if not is_plain or math.prod(shape) * dtype.itemsize != member.file_size - stream.tell():
            raise ValueError(f"{name} claims {dtype} of shape {shape}, but holds {member.file_size:,} bytes")
        stream.seek(0)
        array = npy.read_array(stream, allow_pickle=False)
    return (
        array if dtype.isnative or not can_store(dtype) else array.byteswap(inplace=True).view(dtype.newbyteorder("="))
    )
