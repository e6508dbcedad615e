"""An interpreter for the opcodes that pickles of plain data use. It imports nothing, and calls only an allow-list.

`pickle.Unpickler` with a `find_class` would not do: a few bytes can have it allocate gigabytes, set attributes of the
allowed functions, or overflow the C stack by hashing a nested tuple.
"""

import pickletools
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from ..core.errors import FileFormatError
from .trees import MAX_DEPTH

MAX_BYTES, MAX_OPCODES, MAX_OBJECTS = 100_000_000, 3_000_000, 1_000_000
_MAX_KEY, _MAX_LINE = 64, 1024  # parts of a tuple that is a key; bytes of a name
_PLAIN = (str, int, float, bool, bytes, complex, type(None), np.generic)
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = {
    "BININT1", "BININT2", "BININT", "INT", "LONG", "LONG1", "LONG4", "BINFLOAT", "FLOAT", "UNICODE", "SHORT_BINUNICODE",
    "BINUNICODE", "BINUNICODE8", "SHORT_BINBYTES", "BINBYTES", "BINBYTES8", "BYTEARRAY8",
}  # fmt: skip


class Deferred:
    """A stand-in for an object that is made once the whole file has been read."""

    def value(self) -> Any:
        raise NotImplementedError


class WithState(Deferred):
    """A stand-in that keeps what the pickle passes to `__setstate__`."""

    state: Any = None


def past_limit(what: str, limit: int) -> FileFormatError:
    return FileFormatError(f"its pickle has over {limit:,} {what}, which is the limit; only tensors may be larger")


def as_keys(keys: Iterable[Any]) -> Iterable[Any]:
    """The keys of a dict or a set, checked to be quick to hash. Huge integers could all have one hash."""
    for key in keys:
        parts = [key]
        for part in parts:
            if type(part) is tuple and len(parts) + len(part) <= _MAX_KEY:
                parts += part
            elif not isinstance(part, _PLAIN) or (type(part) is int and part.bit_length() > 64):
                raise FileFormatError("it has a key that is not a string, a number of 64 bits or a short tuple of such")
        yield key


class Unpickler:
    """Reads pickles from the next `size` bytes. `names` has what stands for each name that they may mention."""

    def __init__(
        self, read: Callable[[int], bytes], size: int, names: Mapping[str, Any], persistent: Callable[..., Any]
    ) -> None:
        self._read, self._size, self._names, self._persistent = read, size, names, persistent
        self.position = self._objects = self._passed = 0

    def read(self, count: int) -> bytes:
        self.position += count
        if self.position > self._size:
            raise FileFormatError("it is truncated or damaged: its pickle goes on past the end")
        if self.position > MAX_BYTES:
            raise past_limit("bytes", MAX_BYTES)
        return self._read(count)

    def readline(self) -> bytes:
        line = b""
        while not line.endswith(b"\n") and len(line) < _MAX_LINE:
            line += self.read(1)
        return line

    def load(self) -> Any:
        """The next pickle, with stand-ins for `resolved` to replace."""
        stack: list[Any] = []
        marks: list[int] = []
        memo: dict[Any, Any] = {}

        def marked() -> list[Any]:
            start = marks.pop()
            items, stack[start:] = stack[start:], []
            return items

        for count, (opcode, argument, _) in enumerate(pickletools.genops(self)):  # type: ignore[arg-type]
            if count == MAX_OPCODES:
                raise past_limit("opcodes", MAX_OPCODES)
            if self._objects > MAX_OBJECTS or len(memo) > MAX_OBJECTS:
                raise past_limit("objects", MAX_OBJECTS)
            match opcode.name:
                case name if name in _LITERALS:
                    stack.append(argument)
                case name if name in _CONSTANTS:
                    stack.append(_CONSTANTS[name])
                case "BINPUT" | "LONG_BINPUT" | "PUT" | "MEMOIZE":
                    memo[len(memo) if argument is None else argument & 0xFFFFFFFF] = stack[-1]
                case "BINGET" | "LONG_BINGET" | "GET":
                    stack.append(memo[argument])
                case "MARK":
                    marks.append(len(stack))
                    if len(marks) > 4 * MAX_DEPTH:  # a tensor takes a few of its own
                        raise _too_deep()
                case "APPEND" | "APPENDS" as name:
                    items = marked() if name == "APPENDS" else [stack.pop()]
                    list.extend(stack[-1], items)
                case "SETITEM" | "SETITEMS" as name:
                    items = marked() if name == "SETITEMS" else [stack.pop(-2), stack.pop()]
                    dict.update(stack[-1], _dict(items))
                case "ADDITEMS":
                    items = marked()
                    set.update(stack[-1], as_keys(items))
                case "BUILD":  # other attributes, such as a state dict's `_metadata`, are dropped
                    state = self._charged(stack.pop())
                    if isinstance(stack[-1], WithState):
                        stack[-1].state = state
                case "PROTO" | "FRAME" | "STOP":
                    pass
                case name:
                    self._objects += 1
                    stack.append(self._object(name, argument, stack, marked))
        if len(stack) != 1:
            raise ValueError(f"it ends with {len(stack)} results")
        return stack[0]

    def _object(self, opcode: str, argument: Any, stack: list[Any], marked: Callable[[], list[Any]]) -> Any:
        match opcode:
            case "EMPTY_LIST" | "EMPTY_DICT" | "EMPTY_SET":
                return [] if opcode == "EMPTY_LIST" else {} if opcode == "EMPTY_DICT" else set()
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple([stack.pop(place) for place in range(-int(opcode[-1]), 0)])
            case "TUPLE":
                return tuple(marked())
            case "LIST":
                return marked()
            case "DICT":
                return _dict(marked())
            case "FROZENSET":
                return frozenset(as_keys(marked()))
            case "REDUCE":  # the only callables that can be on the stack are those of the allow-list
                return stack.pop(-2)(*self._charged(stack.pop()))
            case "BINPERSID":
                return self._persistent(*self._charged(stack.pop()))
            case "GLOBAL":
                return self._named(*argument.split(" ", 1))
            case "STACK_GLOBAL":
                return self._named(stack.pop(-2), stack.pop())
            case "SHORT_BINSTRING" | "BINSTRING" | "STRING":  # Python 2's, for both text and bytes
                data = argument.encode("latin-1")
                with suppress(UnicodeDecodeError):
                    return data.decode()
                return data
            case "INST":
                self._named(*argument.split(" ", 1))
        raise ValueError(f"plain data has no use for the opcode {opcode}")

    def _named(self, module: str, name: str) -> Any:
        path = ("builtins" if module == "__builtin__" else module) + "." + name
        if path not in self._names:
            raise FileFormatError(
                f"it names {path!r:.200}, which is not on the allow-list, and loading it could run any code. "
                "If you trust the file, open it with torch.load(path, weights_only=False), and save only "
                "tensors and plain values, such as a state_dict()"
            )
        return self._names[path]

    def _charged(self, arguments: Any) -> Any:
        """The arguments of a call, unless the memo has been used to have one large value copied many times."""
        for each in (arguments, *arguments) if type(arguments) is tuple else (arguments,):
            if hasattr(each, "__len__") and len(each) > 16:
                self._passed += len(each)
        if self._passed > 8 * self.position:
            raise FileFormatError("its pickle expands to far more than its own size")
        return arguments


def _dict(items: list[Any]) -> dict[Any, Any]:
    return dict(zip(as_keys(items[::2]), items[1::2], strict=True))


def resolved(tree: Any) -> Any:
    """The result of a pickle, with its stand-ins replaced. What it shares stays shared, but counts each time."""
    done: dict[int, tuple[Any, int, int]] = {}

    def visit(item: Any, room: int) -> tuple[Any, int, int]:
        """The item's value, how many values it holds, and in how many levels."""
        if isinstance(item, _PLAIN):
            return item, 1, 0
        if id(item) not in done:
            done[id(item)] = branch(item, room) if type(item) in (list, tuple, dict) else leaf(item)
        if done[id(item)][2] > room:
            raise _too_deep()
        return done[id(item)]

    def leaf(item: Any) -> tuple[Any, int, int]:
        if not isinstance(item, Deferred | set | frozenset | bytearray):
            raise FileFormatError("it holds a class or a function where a value belongs")
        return item.value() if isinstance(item, Deferred) else item, 1, 0

    def branch(item: Any, room: int) -> tuple[Any, int, int]:
        if not room:
            raise _too_deep()
        values, count, depth = [], 1, 0
        for child in item.values() if type(item) is dict else item:
            value, held, levels = visit(child, room - 1)
            values.append(value)
            count, depth = count + held, max(depth, levels)
        if count > MAX_OPCODES:
            raise past_limit("values", MAX_OPCODES)
        return dict(zip(item, values)) if type(item) is dict else type(item)(values), count, depth + 1

    return visit(tree, MAX_DEPTH)[0]


def _too_deep() -> FileFormatError:
    return FileFormatError(f"it contains itself, or is nested too deeply, past {MAX_DEPTH} levels")
