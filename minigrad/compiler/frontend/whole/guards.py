"""Guards: a snapshot of the Python state that a trace depends on, and the code that checks it on each call."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from copy import copy
from operator import getitem, is_
from types import CellType
from typing import Any, NamedTuple

import numpy as np

from ....core.errors import Place
from ....nn import Module
from ....ops.base.broadcasts import collapsed
from ....tensors.tensor import Tensor
from .probes import Probes
from .source import Source

MISSING = object()
PLAIN = (bool, int, float, complex, str, bytes, range, slice, type(None), np.generic, np.dtype)
_FEW = 64  # items of a container that are worth a line of code each


def same(a: Any, b: Any) -> bool:
    """Whether code that saw `a` would do the same on `b`. By `repr`, 0.0 is not -0.0, and NaN is NaN."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is tuple:
        return len(a) == len(b) and all(map(same, a, b))
    return isinstance(a, PLAIN) and repr(a) == repr(b)


class Access(NamedTuple):
    """A way to get at state, given a holder and a key: as a function, and as a test that it is unchanged."""

    read: Callable[[Any, Any], Any]
    test: str


def _contents(holder: Any, _: None) -> tuple[Any, ...]:
    if isinstance(holder, np.ndarray):
        return holder.shape, holder.dtype, holder.strides, collapsed(holder).tobytes()
    return (*holder, *holder.values()) if isinstance(holder, Mapping) else tuple(holder)


def _identical(holder: Any, contents: tuple[Any, ...]) -> bool:
    now = _contents(holder, None)
    if isinstance(holder, np.ndarray):
        return now == contents
    return len(now) == len(contents) and all(map(is_, now, contents))


def _same_keys(holder: Any, keys: tuple[Any, ...]) -> bool:
    return all(map(is_, holder, keys))


ITEM = Access(getitem, "{holder}[{key}] is {value}")
ENTRY = Access(lambda holder, key: holder.get(key, MISSING), "{holder}.get({key}, {MISSING}) is {value}")
ATTRIBUTE = Access(getattr, "getattr({holder}, {key}, {MISSING}) is {value}")
MEMBER = Access(lambda kind, key: vars(kind)[key], "{holder}.__dict__[{key}] is {value}")  # of a class
CELL = Access(lambda cell, _: cell.cell_contents, "{holder}.cell_contents is {value}")
CODE = Access(lambda function, _: function.__code__, "{holder}.__code__ is {value}")
DEFAULTS = Access(lambda function, _: function.__defaults__, "{holder}.__defaults__ is {value}")
CLASS = Access(lambda item, _: type(item), "type({holder}) is {value}")
ORDER = Access(lambda holder, _: tuple(holder), "{same_keys}({holder}, {value})")
LENGTH = Access(lambda holder, _: len(holder), "len({holder}) == {value}")
TYPE = Access(lambda tensor, _: (tensor.dtype, tensor.device), "({holder}.dtype, {holder}.device) == {value}")
CONTENTS = Access(_contents, "{identical}({holder}, {value})")


def _read(access: Access, holder: Any, key: Any) -> Any:
    try:
        return access.read(holder, key)
    except (LookupError, AttributeError, ValueError):
        return MISSING


class Guard(NamedTuple):
    path: str  # such as `model.scale`, for messages
    access: Access
    holder: Any
    key: Any
    value: Any
    place: Place | None  # the line that first reached it

    @property
    def is_on_data(self) -> bool:
        """Whether it is on a number, a text or an array, which may take many values, and not on a mode or a part."""
        is_plain = isinstance(self.value, PLAIN) and not isinstance(self.value, bool | None)
        return isinstance(self.holder, np.ndarray) or (self.access is not LENGTH and is_plain)


class Guards:
    def __init__(self) -> None:
        self._guards: dict[Any, Guard] = {}
        self._copies: dict[int, Any] = {}  # of containers, by their ids
        self.place: Place | None = None  # for those that are added next

    def __len__(self) -> int:
        return len(self._guards)

    def add(self, path: str, access: Access, holder: Any, key: Any = None) -> Any:
        """Guard a piece of state, and give its value."""
        if access is ENTRY and type(holder) is dict and key in holder:
            access = ITEM  # faster, and safe on a plain dict, which makes nothing up
        identity = access, id(holder), key
        if identity not in self._guards:
            self._guards[identity] = Guard(path, access, holder, key, _read(access, holder, key), self.place)
            if access in (LENGTH, CONTENTS) and isinstance(holder, list | dict | set | deque):
                self._copies.setdefault(id(holder), copy(holder))
        return self._guards[identity].value

    def has_named(self, name: str) -> bool:
        """Whether the code has looked up this global or built-in name."""
        return any(guard.path == name for guard in self._guards.values())

    def forget(self, holder: Any) -> None:
        self._guards = {identity: guard for identity, guard in self._guards.items() if guard.holder is not holder}
        self._copies.pop(id(holder), None)

    def restore(self) -> None:
        """Undo the changes to all that is guarded."""
        for _, access, holder, key, value, _ in list(self.changes()):
            if id(holder) in self._copies:
                holder.clear()
                (holder.update if isinstance(holder, dict | set) else holder.extend)(self._copies[id(holder)])
            elif isinstance(holder, np.ndarray):
                holder[...] = np.frombuffer(value[-1], holder.dtype).reshape(collapsed(holder).shape)
            elif access is CELL:
                holder.cell_contents = value
            elif access in (ATTRIBUTE, MEMBER):
                setattr(holder, key, value)
            elif value is MISSING and access is ENTRY:
                del holder[key]
            elif access in (ITEM, ENTRY):
                holder[key] = value

    def add_items(self, path: str, container: Collection[Any]) -> None:
        self.add(path, LENGTH, container)
        if len(container) > _FEW or not isinstance(container, list | dict):
            self.add(path, CONTENTS, container)
        elif isinstance(container, dict):
            for key in container:
                self.add(f"{path}[{describe_key(key)}]", ENTRY, container, key)
        else:
            for position in range(len(container)):
                self.add(f"{path}[{position}]", ITEM, container, position)

    def changes(self) -> Iterator[Guard]:
        """The guards that no longer hold."""
        for guard in self._guards.values():
            _, access, holder, key, old, _ = guard
            if not (
                _identical(holder, old) if isinstance(holder, np.ndarray) else same(old, _read(access, holder, key))
            ):
                yield guard

    def probe(self, probes: Probes) -> tuple[list[Guard], list[Guard]]:
        """Add probes, and give the guards that have got one and those that have not."""
        probed, others = list[Guard](), list[Guard]()
        for guard in self._guards.values():
            (probed if _probe(guard, probes) else others).append(guard)
        return probed, others

    def write_test(self, source: Source, some: Sequence[Guard]) -> None:
        """Code that sets `change` if there is one. It tests `some` guards by identity, which settles the usual case."""
        helpers = {"MISSING": MISSING, "identical": _identical, "same_keys": _same_keys}
        names = {name: source.name(helper) for name, helper in helpers.items()}
        tests = [
            access.test.format(holder=source.name(holder), key=source.name(key), value=source.name(value), **names)
            for _, access, holder, key, value, _ in some
        ]
        source.add(f"try: unchanged = {' and '.join(['True', *tests])}")
        source.add("except (LookupError, ValueError): unchanged = False")
        source.add(f"change = not unchanged and next({source.name(self.changes)}(), None)")


def _probe(guard: Guard, probes: Probes) -> bool:
    """Add a native probe for a guard, if it is on a built-in container with a key whose hash runs no Python."""
    _, access, holder, key, value, _ = guard
    found, is_dict = probes.at(holder), type(holder) in (dict, defaultdict)
    if access is LENGTH and (is_dict or type(holder) is list):
        found.has_length(value)
    elif access is ITEM and type(holder) is list:  # its length has been probed
        found.call("PyList_GetItem", key).is_(value)
    elif access in (ITEM, ENTRY) and is_dict and (isinstance(key, Tensor) or type(key) in (str, int)):
        found.call("PyDict_GetItem", probes.address(key)).equals(0 if value is MISSING else probes.address(value))
    elif access is MEMBER and value is not MISSING:
        found.call("_PyType_Lookup", probes.address(key)).is_(value)
    elif access is ATTRIBUTE and key == "__dict__" and isinstance(holder, Module):
        found.call("_PyObject_GetDictPtr").target().is_(value)
    elif access is CELL:
        found.slot(CellType, "cell_contents").is_(value)
    elif access is CODE:
        found.call("PyFunction_GetCode").is_(value)
    elif access is DEFAULTS:
        found.call("PyFunction_GetDefaults").equals(0 if value is None else probes.address(value))
    elif access is CLASS:
        found.is_a(value)
    elif access is TYPE and type(holder._data) is np.ndarray:
        found.slot(Tensor, "_data").holds(value[0])
    else:
        return False
    return True


def describe_key(key: Any) -> str:
    return repr(key) if isinstance(key, PLAIN) else type(key).__name__
