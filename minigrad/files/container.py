"""A kind, a JSON document and named arrays, as one safetensors file with a version and a checksum.

docs/files.md specifies the format.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from ..core.errors import FileFormatError
from ..core.op import Array
from .arrays import Layout, are_sizes, pieces_of, read_array
from .foreign import format_of
from .parsing import members
from .streams import File, Source, reading, write_all

VERSION = 1
_METADATA, _MARK = "__metadata__", "minigrad."
_MAX_HEADER = 100_000_000  # bytes, as in the safetensors library
_BLANK = "0" * 64  # the placeholder for the checksum while that is computed
SURROGATES = re.compile("[\ud800-\udfff]")


class Contents(NamedTuple):
    """What a file holds. Another program's has arrays only, and the kind `None`."""

    kind: str | None
    document: bytes  # JSON, for `parsing.document`
    arrays: dict[str, Array]


def free_name(wanted: str, taken: Mapping[str, object]) -> str:
    """`wanted`, or something like it if it is taken or cannot be the name of an array."""
    name = SURROGATES.sub("\ufffd", wanted)
    while name in taken or name == _METADATA:
        name += f"~{len(taken)}"
    return name


def write(file: File, kind: str, document: Any, arrays: Mapping[str, Array]) -> None:
    """Save strict JSON data, and host arrays of types that pass `can_store`, under names from `free_name`."""
    layouts = {name: Layout.of(array) for name, array in arrays.items()}
    names = sorted(arrays, key=lambda name: -layouts[name].bits)  # so that each starts at a multiple of its width
    metadata = {
        "version": str(VERSION),
        "checksum": _BLANK,
        "kind": kind,
        "document": _json(document),
        "arrays": _json({name: note for name, layout in layouts.items() if (note := layout.note())}),
    }
    entries: dict[str, Any] = {_METADATA: {_MARK + key: value for key, value in metadata.items()}}
    end = 0
    for name in names:
        start, end = end, end + layouts[name].nbytes
        entries[name] = {**layouts[name].entry(), "data_offsets": [start, end]}
    header = _json(entries).encode()
    header += b" " * (-len(header) % 8)
    if len(header) > _MAX_HEADER:
        raise ValueError(
            f"cannot save {len(header):,} bytes of names and plain values, only {_MAX_HEADER:,}; put them in tensors"
        )

    first = len(header).to_bytes(8, "little") + header
    checksum = hashlib.sha256(first)

    def pieces() -> Iterator[bytes]:
        yield first
        for name in names:
            for piece in pieces_of(arrays[name]):  # read only once, since another thread may be writing the array
                checksum.update(piece)
                yield piece

    write_all(file, pieces(), lambda: (first.index(_BLANK.encode()), checksum.hexdigest().encode()))


def read(file: File, interpret: Callable[[Contents], Any]) -> Any:
    """Read and verify a file, and give `interpret(contents)`. Any `FileFormatError` gets the file's name."""
    with reading(file) as source:
        is_safetensors = format_of(source.start) == "safetensors"
        return interpret(read_safetensors(source) if is_safetensors else Contents(None, b"", {}))


def read_safetensors(source: Source) -> Contents:
    length = int.from_bytes(prefix := source.read(8), "little")
    if length > source.size - 8:
        raise FileFormatError(f"it is truncated or damaged: its header claims {length:,} bytes of {source.size:,}")
    if length > _MAX_HEADER:
        raise FileFormatError(f"its header is too large: {length:,} bytes, where the limit is {_MAX_HEADER:,}")
    ours, entries = _parse_header(header := source.read(length))
    layouts = _in_order_of_data(entries, source.size - 8 - length)
    if not ours:
        arrays = {name: read_array(layout, source.read) for name, layout in layouts.items()}
        return Contents(None, b"", {name: arrays[name] for name in entries})

    checksum = hashlib.sha256(prefix + header.replace(ours["checksum"].encode(), _BLANK.encode(), 1))

    def read_and_sum(count: int) -> bytes:
        checksum.update(data := source.read(count))
        return data

    arrays = {name: read_array(layout, read_and_sum) for name, layout in layouts.items()}
    _expect(checksum.hexdigest() == ours["checksum"], "its checksum does not match its contents")
    return Contents(ours["kind"], ours["document"].encode(), arrays)


class _Entry(NamedTuple):
    start: int
    end: int
    layout: Layout


def _parse_header(header: bytes) -> tuple[dict[str, str], dict[str, _Entry]]:
    """Our metadata, and where the arrays are."""
    ours, entries = {}, {}
    for name, entry in members("header", header):
        if name == _METADATA:
            ours = _our_metadata(entry)
            continue
        is_whole = isinstance(entry, dict) and entry.keys() >= {"dtype", "shape", "data_offsets"}
        is_whole = is_whole and are_sizes(entry["data_offsets"]) and len(entry["data_offsets"]) == 2
        _expect(is_whole, f"{name!r:.80} lacks a type, a shape or offsets")
        start, end = entry["data_offsets"]
        entries[name] = _Entry(start, end, _layout(name, entry, {}))
    for name, note in members("list of arrays", ours.get("arrays", "{}").encode()):
        _expect(name in entries and isinstance(note, dict), "it describes arrays that it does not hold")
        entries[name] = entries[name]._replace(layout=_layout(name, entries[name].layout.entry(), note))
    return ours, entries


def _layout(name: str, entry: dict[str, Any], note: dict[str, Any]) -> Layout:
    try:
        return Layout.parse(entry, note)
    except ValueError as error:
        raise FileFormatError(f"array {name!r:.80} is damaged or unsupported: {error}") from None


def _our_metadata(metadata: Any) -> dict[str, str]:
    """minigrad's metadata; empty for a foreign file. Any one key marks ours, so damage cannot disable the checksum."""
    _expect(isinstance(metadata, dict | None), "its metadata is not a JSON object")
    ours = {key.removeprefix(_MARK): value for key, value in (metadata or {}).items() if key.startswith(_MARK)}
    if not ours:
        return {}
    version = ours.get("version")
    if isinstance(version, str) and re.fullmatch("[0-9]{1,9}", version) and int(version) > VERSION:
        raise FileFormatError(
            f"it is too new: its format has version {version}, but the newest known is {VERSION}; upgrade minigrad"
        )
    _expect(version == str(VERSION), f"its format version is {version!r:.40}")
    for key in ("checksum", "kind", "document", "arrays"):
        _expect(isinstance(value := ours.get(key), str) and not SURROGATES.search(value), f"it lacks {_MARK}{key}")
    return ours


def _in_order_of_data(entries: dict[str, _Entry], size: int) -> dict[str, Layout]:
    """The layouts of arrays whose data must fill the `size` bytes after the header."""
    layouts, position = {}, 0
    for name in sorted(entries, key=lambda name: entries[name][:2]):
        start, end, layout = entries[name]
        _expect(start >= position, f"the data of {name!r:.80} overlaps that of another array")
        _expect(start == position, f"there is a gap before the data of {name!r:.80}")
        _expect(end - start == layout.nbytes, f"{name!r:.80} claims shape {layout.shape} for {end - start:,} bytes")
        layouts[name], position = layout, end
    if position > size:
        raise FileFormatError(f"it is truncated: its header claims {position:,} bytes of data, but it holds {size:,}")
    _expect(position == size, f"it has {size - position:,} bytes too many at its end")
    return layouts


def _expect(holds: object, fault: str) -> None:
    if not holds:
        raise FileFormatError(f"it is damaged: {fault}")


def _json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)
