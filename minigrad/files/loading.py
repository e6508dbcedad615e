"""`load`, which picks a reader by how the file starts."""

from functools import partial
from typing import Any

import numpy as np

from ..autograd.trace import TRACE
from ..core import pytree
from ..core.devices import CPU, as_device
from ..core.errors import FileFormatError
from ..tensors.tensor import Tensor, wrap
from . import container, foreign, pytorch, shards, trees
from .arrays import can_store
from .streams import File, reading


def load(file: File, map_location: str = CPU, *, weights_only: bool = True) -> Any:
    """What `save` or `torch.save` wrote; or a `.safetensors`, `.npz` or `.npy` file, or a sharded model's index.

    Tensors go to the device `map_location`. Nothing that the file names is imported or called, whatever `weights_only`
    says. A file that is damaged, too new or of another kind raises `FileFormatError`.
    """
    if trace := TRACE.get():
        trace.refuse("it loads a file")
    device = as_device(CPU if map_location is None else map_location)
    tree = _read(file)
    return tree if device == CPU else pytree.map_leaves(lambda x: x.to(device) if isinstance(x, Tensor) else x, tree)


def _read(file: File, *, is_shard: bool = False) -> Any:
    with reading(file) as source:
        match foreign.format_of(source.start):
            case "safetensors":
                kind, document, arrays = container.read_safetensors(source)
                return _tensors(arrays) if kind is None else trees.interpret(kind, document, arrays)
            case "zip":
                with foreign.opening_zip(source) as archive:
                    for folder, slash, name in (member.partition("/") for member in archive.namelist()):
                        if name == "data.pkl":
                            return pytorch.read_zip(archive, folder + slash)
                    return _tensors(foreign.read_npz(archive))
            case "pickle":
                return pytorch.read_legacy(source)
            case "npy":
                return _tensor(foreign.read_npy(source))
        if is_shard:
            raise FileFormatError("it is JSON, and not a shard")
        return shards.read_index(source, partial(_read, is_shard=True))


def _tensor(array: Any) -> Any:
    return wrap(array) if isinstance(array, np.ndarray) and can_store(array.dtype) else array


def _tensors(arrays: dict[str, Any]) -> dict[str, Any]:
    return {name: _tensor(array) for name, array in arrays.items()}
