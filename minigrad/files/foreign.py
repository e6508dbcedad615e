"""Telling formats apart, and reading NumPy's."""

import io
import math
import re
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, NoReturn

from numpy.lib import format as npy

from ..core.errors import FileFormatError
from ..core.op import Array
from ..core.quantized import coded_type
from .arrays import can_store
from .streams import Source, read_exactly

# The length of a header can look like the start of another format, so a header's own signs come first.
_FORMATS = {
    rb'.{4}\0{4}\s*(\{|\s\Z)|.{9}"__metadata__"': "safetensors",
    rb"PK\x03\x04|PK\x05\x06\0{5}": "zip",
    rb"\x80[\2-\5]|\([dl]p\d+\n|[ci][\w.]+\n\w+\n|L\d+L\n": "pickle",
    rb"\x93NUMPY": "npy",
    rb'(\xef\xbb\xbf)?\s*\{\s*["}][^\0]*\Z': "json",
}
_OTHERS = {
    rb"\./\./@PaxHeader": "it is a tar archive; if an early PyTorch wrote it, load and save it with a recent one",
    rb"\x08[\1-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]": (  # a protocol buffer: the IR version, then a field of a model
        "it is an ONNX model, which minigrad writes but does not read; run it with onnxruntime, "
        "or read its weights with onnx.load"
    ),
    rb"\x1f\x8b\x08": "it is compressed; use mg.load(gzip.open(path))",
    rb"version https://git-lfs": "it is a Git LFS pointer, and not the file itself; run git lfs pull",
}
_MOST_INFLATION = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}  # the limit of the deflate format
_HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}
_MAX_NPY_HEADER = 1 << 14  # bytes; more than NumPy takes
# What zipfile, NumPy and a pickle raise on damaged input. Their parsers may also warn, which a filter can turn fatal.
_DAMAGE = (
    zipfile.BadZipFile, zlib.error, tokenize.TokenError, DeprecationWarning, SyntaxWarning,
    EOFError, LookupError, OverflowError, RuntimeError, SyntaxError, TypeError, ValueError,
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


def format_of(start: bytes) -> str:
    """The format of a file that starts so. If we read none such, the error says what the file is."""
    for pattern, name in _FORMATS.items():
        if re.match(pattern, start, re.DOTALL):
            return name
    if len(start) < 9:
        raise FileFormatError(f"it is truncated: it has only {len(start)} bytes" if start else "it is empty")
    for pattern, fault in _OTHERS.items():
        if re.match(pattern, start):
            raise FileFormatError(fault)
    if start[8:9] != b"{":
        raise FileFormatError(
            f"it is damaged, or neither a safetensors, a PyTorch nor a NumPy file: it starts with {start[:16]!r}"
        )
    return "safetensors"


@contextmanager
def reporting_damage(what: str) -> Iterator[None]:
    try:
        yield
    except FileFormatError:
        raise
    except _DAMAGE as error:
        cause = "a part is missing or out of place" if isinstance(error, LookupError) else str(error)
        raise FileFormatError(f"it is a truncated or damaged {what}: {cause:.300}") from None


@contextmanager
def opening_zip(source: Source) -> Iterator[zipfile.ZipFile]:
    """A zip file whose members have sizes that it can hold."""
    with reporting_damage("zip file"), zipfile.ZipFile(source.stream) as archive:
        if not (members := archive.infolist()) and source.start.startswith(b"PK\3\4"):
            raise ValueError("its directory is missing")
        if sum(member.compress_size for member in members) > source.size:
            raise ValueError("its members claim more bytes than it holds")
        if len(set(archive.namelist())) < len(members):
            raise ValueError("a name occurs twice")
        for member in members:
            # Neither NumPy nor PyTorch writes comments, and a damaged length of one would hide the members after it.
            if member.compress_type not in _MOST_INFLATION or member.comment:
                raise ValueError(f"{member.filename!r} has a comment, or an unusual compression")
            most = member.compress_size * _MOST_INFLATION[member.compress_type]
            if not 0 <= member.header_offset < archive.start_dir or member.file_size > most:
                raise ValueError(f"{member.filename!r} claims more bytes than it holds")
        yield archive


def read_npz(archive: zipfile.ZipFile) -> dict[str, Array]:
    """The arrays of a zip file from `np.savez` or `np.savez_compressed`."""
    arrays = {}
    for member in archive.infolist():
        if not (name := member.filename).endswith(".npy"):
            raise FileFormatError(f"it is a zip file, but not PyTorch's, and {name!r} is not an array from np.savez")
        with archive.open(member) as stream:
            arrays[name.removesuffix(".npy")] = _read_array(stream, member.file_size, repr(name))
    if arrays and all(isinstance(x, Pickled) for x in arrays.values()):
        raise FileFormatError(next(iter(arrays.values())).fault)
    return arrays


def read_npy(source: Source) -> Array:
    """The array of a file from `np.save`."""
    with reporting_damage(".npy file"):
        array = _read_array(source.stream, source.size, "it")
    if isinstance(array, Pickled):
        raise FileFormatError(array.fault)
    return array


def _read_array(stream: IO[bytes], size: int, name: str) -> Array:
    start = stream.tell()
    header = io.BytesIO(read_exactly(stream, min(size, _MAX_NPY_HEADER)))  # NumPy would read any length that it claims
    if (version := npy.read_magic(header)) not in _HEADER_READERS:
        raise FileFormatError(f"{name} has version {version} of the .npy format, which is not for plain numbers")
    shape, _, dtype = _HEADER_READERS[version](header)
    if dtype.hasobject:
        return Pickled(name)
    is_plain = dtype.itemsize and not coded_type(dtype)  # nothing would check the codes
    if not is_plain or math.prod(shape) * dtype.itemsize != size - header.tell():
        raise ValueError(f"{name} claims {dtype} of shape {shape}, but holds {size:,} bytes")
    stream.seek(start)
    array = npy.read_array(stream, allow_pickle=False)
    return (
        array if dtype.isnative or not can_store(dtype) else array.byteswap(inplace=True).view(dtype.newbyteorder("="))
    )
