"""State that a user's `forward` stores on its op. It is valid for one call, and `backward` must not read it stale."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import islice
from numbers import Number
from types import FunctionType, ModuleType
from typing import Any, TypeAlias

import numpy as np

from .devices import is_array, to_host
from .proxies import proxy
from .pytree import flatten, never

_DEPTH, _WIDTH = 3, 32  # of the search through an attribute's containers and objects
_SAMPLE = 1 << 12  # elements of an array by which to tell that it was written in place
_REMEMBERED = 1 << 10  # applications

Contents: TypeAlias = dict[tuple[Any, ...], tuple[Any, Any]]  # by path from the op: an item, and a digest of it


def contents(op: Any) -> Contents:
    shared = {name: item for name, item in vars(type(op)).items() if isinstance(item, dict | list) and name[:2] != "__"}
    return dict(each for name, item in (shared | vars(op)).items() if name != "_stash" for each in _walk((name,), item))


def _walk(path: tuple[Any, ...], item: Any) -> Iterator[tuple[tuple[Any, ...], tuple[Any, Any]]]:
    children: Any
    if isinstance(item, np.ndarray):
        yield path, (item, item.flat[:: item.size // _SAMPLE | 1].tobytes())
        return
    if isinstance(item, list | tuple | deque):
        yield path, (type(item), len(item))
        children = enumerate(item)
    elif isinstance(item, dict):  # a new key overwrites nothing
        children = item.items()
    elif hasattr(item, "__dict__") and not isinstance(item, type | FunctionType | ModuleType):
        yield path, (item, None)
        children = vars(item).items()
    else:
        yield path, (item, None)
        return
    for key, child in islice(children, _WIDTH) if len(path) < _DEPTH else ():
        yield from _walk((*path, key), child)


def _is_same(before: tuple[Any, Any], after: tuple[Any, Any]) -> bool:
    (old, old_digest), (new, new_digest) = before, after
    if old is new or old_digest != new_digest or type(old) is not type(new):
        return old is new and old_digest == new_digest
    return issubclass(type(old), np.ndarray | np.dtype | Number | str) and np.array_equal(old, new)


def _is_counted(old: Any, new: Any) -> bool:
    return type(old) is int is type(new) and new == old + 1


def _fingerprint(out: Any, inputs: Sequence[Any]) -> int:
    return hash(tuple([np.asarray(to_host(x)).tobytes() for x in flatten((out, *inputs), opens=never)[0]]))


class Stash:
    """The attributes of one op that its `forward` has written, and which calls their values are valid for."""

    written: Collection[str] = ()  # by the latest application
    has_data = False  # whether that stored arrays or floats, as opposed to counts or labels
    # For those that it has ever overwritten with another value: the applications that the present value is good for.
    owners: Mapping[str, tuple[int, ...]] = {}
    # For a list that is used as a stack, by name and length: the application that has pushed its last item.
    pushers: Mapping[tuple[str, int], int] = {}

    def __init__(self, earlier: "Stash | None", before: Contents, after: Contents, out: Any, inputs: Any) -> None:
        touched = [
            path
            for path, (item, digest) in after.items()
            if path not in before or before[path][0] is not item or before[path][1] != digest
        ]
        self.written = {path[0] for path in touched}
        self.has_data = any(
            is_array(item := after[path][0]) or isinstance(item, float | np.inexact) for path in touched
        )
        changed = [path for path in touched if path in before and not _is_same(before[path], after[path])]
        changed = [path for path in changed if not (len(path) > 1 and _is_counted(before[path][0], after[path][0]))]
        lengths = [(path[0], after[path][1]) for path in changed if len(path) == 1 and type(after[path][1]) is int]
        # The first application overwrites only placeholders, such as `None`.
        owners = {**earlier.owners, **{path[0]: () for path in changed}} if earlier else {}
        application = _fingerprint(out, inputs) if owners or lengths else 0
        kept = [*earlier.pushers.items()][-_REMEMBERED:] if earlier else []
        self.pushers = dict(kept) | dict.fromkeys(lengths, application)
        self.owners = {name: (*others[-_REMEMBERED:], application) for name, others in owners.items()}

    def stale(self, op: Any, out: Any, inputs: Sequence[Any]) -> set[str]:
        """The attributes that no longer hold what the call with these inputs and this result stored."""
        application = _fingerprint(out, inputs) if self.owners else 0

        def is_on_top(name: str) -> bool:
            stack = getattr(op, name, None)
            return isinstance(stack, list | deque) and self.pushers.get((name, len(stack))) == application

        return {name for name, owners in self.owners.items() if not (application in owners or is_on_top(name))}


def watched(op: Any, names: Collection[str], on_read: Callable[[str], None]) -> Any:
    """A proxy of the op that reports each read of these attributes, whichever method or function makes it."""

    def read(self: Any, name: str) -> Any:
        if name in names:
            on_read(name)
        return object.__getattribute__(self, name)

    return proxy(op, __getattribute__=read)
