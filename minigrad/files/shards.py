"""A model in several files, by its index: JSON whose "weight_map" gives the file of each tensor."""

import codecs
import io
import os
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Any

from ..core.errors import FileFormatError
from . import parsing
from .streams import Source

_MAX_INDEX = 50_000_000  # bytes
_FLAT = rb'(?:[^"\[{]++|%b)*+' % parsing.STRING
_OUTLINE = rb"(?:%b[\[{]){0,1024}+%b" % (_FLAT, _FLAT)  # an index has only a few lists and objects


def read_index(source: Source, read_shard: Callable[[Path], Any]) -> dict[str, Any]:
    """The tensors of all shards, in the order of the index."""
    if source.size > _MAX_INDEX:
        raise FileFormatError(f"it is JSON of {source.size:,} bytes, where the limit of an index is {_MAX_INDEX:,}")
    text = source.read(source.size).removeprefix(codecs.BOM_UTF8)
    places = parsing.document(text, _OUTLINE).get("weight_map") if b'"weight_map"' in text else None
    if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise FileFormatError('it is JSON, but not the index of a sharded model, which has a "weight_map" of files')
    if type(source.stream) not in (io.BufferedReader, io.FileIO) or isinstance(source.stream.name, int):
        raise FileFormatError("it is the index of a sharded model; pass its path, so that the shards can be found")
    index = Path(os.fsdecode(source.stream.name))
    paths = {name: _beside(index, name) for name in dict.fromkeys(places.values())}
    shards = {path: read_shard(path) for path in dict.fromkeys(paths.values())}
    tensors = {}
    for key, name in places.items():
        if not isinstance(shard := shards[paths[name]], dict) or key not in shard:
            raise FileFormatError(f"its shard {name!r:.200} lacks {key!r:.200}")
        tensors[key] = shard[key]
    return tensors | {key: value for shard in shards.values() for key, value in shard.items() if key not in tensors}


def _beside(index: Path, name: str) -> Path:
    strictest = PureWindowsPath(name)  # which knows both separators, and drives
    outside = FileFormatError(f"its shard {name!r:.200} is outside its folder")
    if strictest.anchor or ".." in strictest.parts:
        raise outside
    if not os.path.isfile(path := index.parent / name):
        raise FileFormatError(f"its shard {name!r:.200} is missing")
    # In a cache such as the Hugging Face Hub's, every file is a link into a store.
    if not (index.is_symlink() or path.resolve().is_relative_to(index.parent.resolve())):
        raise outside
    return path.resolve()
