"""`save` and its reverse: nested dicts, lists and tuples as a JSON document that names its arrays."""

import math
from typing import Any

import numpy as np

from ..autograd.trace import TRACE
from ..core.devices import to_host
from ..core.errors import FileFormatError
from ..core.op import Array
from ..tensors.tensor import Tensor, wrap
from . import container, parsing
from .arrays import can_store
from .streams import File

_KIND = "tree"
MAX_DEPTH = 100
_EXACT = 2**53  # not every reader of JSON keeps larger integers
# Plain values, lists, and objects of one key that `decode` knows.
_OUTLINE = (
    rb'(?:[^{":]++|%b|\{\s*"(?:dict|list|tuple)"\s*:\s*\[|\{\s*"(?:tensor|array|scalar|float|int|str)"\s*:\s*%b\s*\})*+'
    % (parsing.STRING, parsing.STRING)
)


def save(tree: Any, file: File) -> None:
    """Write nested dicts, lists and tuples of tensors, arrays and plain values to a path or a binary file object.

    Keys are strings or integers; plain values are `None`, bool, int, float and str. The file is a safetensors
    file with a checksum. A path is replaced atomically, so a save that fails leaves the previous file whole.

    >>> import io
    >>> mg.save({"weights": mg.ones(2), "step": 7}, file := io.BytesIO())
    >>> mg.load(io.BytesIO(file.getvalue()))
    {'weights': Tensor([1., 1.]), 'step': 7}
    """
    if trace := TRACE.get():
        trace.refuse("it saves a file")
    encoder = _Encoder()
    container.write(file, _KIND, encoder.encode(tree, (), ()), encoder.arrays)


class _Encoder:
    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self._held: dict[Tensor, Array] = {}  # so that a tied weight has one value, whatever other threads do

    def encode(self, item: Any, path: tuple[Any, ...], within: tuple[int, ...]) -> Any:
        if isinstance(item, Tensor | np.ndarray | np.generic) and not isinstance(item, str):
            return self._array(item, path)
        if item is None or isinstance(item, int | float | str):
            return encode_plain(item)
        if not isinstance(item, dict | list | tuple):
            hint = "save its .state_dict()" if hasattr(item, "state_dict") else "convert it to tensors or plain values"
            raise TypeError(f"save: {_place(path)} is a {type(item).__name__}, which cannot be saved; {hint}")
        if id(item) in within:
            raise ValueError(f"save: {_place(path)} contains itself, and a cycle cannot be saved")
        if len(within) == MAX_DEPTH:
            raise ValueError(f"save: {_place(path[:3])}... is nested too deeply, past {MAX_DEPTH} levels")
        within = (*within, id(item))
        if isinstance(item, dict):
            return {"dict": self._pairs(item, path, within)}
        items = [self.encode(child, (*path, index), within) for index, child in enumerate(list(item))]
        return items if isinstance(item, list) else {"tuple": items}

    def _pairs(self, item: dict[Any, Any], path: tuple[Any, ...], within: tuple[int, ...]) -> list[Any]:
        items: list[Any] = []
        keys = set[str | int]()
        for key, child in list(item.items()):
            if isinstance(key, bool) or not isinstance(key, str | int | np.integer):
                raise TypeError(f"save: keys must be strings or integers, but {_place(path)} has the key {key!r}")
            if (plain := str.__str__(key) if isinstance(key, str) else int(key)) in keys:
                raise ValueError(f"save: {_place(path)} has the key {plain!r} twice; keep one, or rename it")
            keys.add(plain)
            code = encode_plain(plain)
            items += code, self.encode(child, (*path, code["int"] if _is_huge(key) else key), within)
        return items

    def _array(self, item: Any, path: tuple[Any, ...]) -> Any:
        tag = "tensor" if isinstance(item, Tensor) else "array" if isinstance(item, np.ndarray) else "scalar"
        if tag == "tensor" and item not in self._held:
            self._held[item] = to_host(item._export("mg.save"))
        array = np.asarray(self._held[item] if tag == "tensor" else item)
        if not can_store(array.dtype) or hasattr(item, "mask"):
            raise TypeError(f"save: {_place(path)} is a {type(item).__name__} of {array.dtype}, which cannot be saved")
        name = container.free_name(".".join(map(str, path)), self.arrays)
        self.arrays[name] = array
        return {tag: name}


def encode_plain(value: Any) -> Any:
    """`None`, a bool, a number or a string as strict JSON."""
    if isinstance(value, float) and not math.isfinite(value):
        sign = "-" if math.copysign(1, value) < 0 else ""  # `repr` would drop that of NaN
        return {"float": sign + repr(abs(value))}
    if isinstance(value, str) and container.SURROGATES.search(value):  # JSON would join two into one character
        return {"str": value.encode("utf-8", "surrogatepass").hex()}
    return {"int": hex(value)} if _is_huge(value) else value


def _is_huge(value: Any) -> bool:
    return isinstance(value, int) and abs(value) > _EXACT


def _place(path: tuple[Any, ...]) -> str:
    return "tree" + "".join(f"[{key!r}]" for key in path)


def interpret(kind: str, document: bytes, arrays: dict[str, Array]) -> Any:
    """The tree in a file of ours."""
    if kind == "graph":
        raise FileFormatError("it holds a 'graph', and not what mg.save writes; open it with mg.Graph.load")
    if kind != _KIND:
        raise FileFormatError(f"it holds a {kind!r:.40}, and not what mg.save writes")
    code = parsing.document(document, _OUTLINE)
    try:
        tree = decode(code, arrays, 0)
    except ValueError as error:
        raise FileFormatError(f"its document is invalid: {error}") from None
    if arrays:
        raise FileFormatError(f"its document is invalid: it has no place for the array {next(iter(arrays))!r:.80}")
    return tree


def decode(code: Any, arrays: dict[str, Array], depth: int) -> Any:
    """The reverse of `_Encoder.encode`. It reuses the lists of `code`, and takes its arrays out of `arrays`."""
    if not isinstance(code, dict | list):
        return code
    match [("list", code)] if isinstance(code, list) else list(code.items()):
        case [("list" | "tuple" | "dict" as tag, list(items))]:
            if depth == MAX_DEPTH:
                raise ValueError(f"it is nested too deeply, past {MAX_DEPTH} levels")
            items[:] = [decode(child, arrays, depth + 1) for child in items]
            if tag != "dict":
                return items if tag == "list" else tuple(items)
            keys = items[::2]
            if all(type(key) in (str, int) for key in keys) and 2 * len(set(keys)) == len(items):
                return dict(zip(keys, items[1::2]))
        case [("tensor" | "array" | "scalar" as tag, str(name))] if name in arrays:
            array = arrays.pop(name)
            return wrap(array) if tag == "tensor" else array if tag == "array" else array[()]
        case [("float", str(text))]:
            return float(text)
        case [("int", str(text))]:
            return int(text, 16)
        case [("str", str(text))]:
            return bytes.fromhex(text).decode("utf-8", "surrogatepass")
    raise ValueError(f"{code!r:.80} stands for no value")
