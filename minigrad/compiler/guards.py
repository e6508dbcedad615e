"""A snapshot of Python state, which can tell in a microsecond or two whether it still holds."""

from collections.abc import Callable, Collection, Iterator
from itertools import chain
from operator import call, is_
from typing import Any, NamedTuple

import numpy as np

MISSING = object()
PLAIN = (bool, int, float, complex, str, bytes, range, slice, type(None), np.generic, np.dtype)


def same(a: Any, b: Any) -> bool:
    """Whether code that saw `a` would do the same on `b`. By `repr`, 0.0 is not -0.0, and NaN is NaN."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is tuple:
        return len(a) == len(b) and all(map(same, a, b))
    return isinstance(a, PLAIN) and repr(a) == repr(b)


def _content(array: Any) -> tuple[Any, ...]:
    return array.shape, array.dtype, array.tobytes()


class Change(NamedTuple):
    path: str
    # Whether this looks like making state or setting a flag, which the next call may not do again.
    may_be_once: bool


class Guards:
    """Each guard has a path, such as `model.scale`, by which it is reported."""

    def __init__(self) -> None:
        self.keep_alive: list[Any] = []  # objects that a signature knows by their id
        self._probes: list[Callable[[], Any]] = []
        self._probed: list[Any] = []
        self._probe_paths: list[str] = []
        self._views: list[Collection[Any]] = []
        self._viewed: list[tuple[str, list[Any]]] = []
        self._items: list[Any] = []  # of all views, each followed by MISSING
        self._arrays: list[tuple[str, Any, tuple[Any, ...]]] = []

    def probe(self, path: str, read: Callable[[], Any]) -> Any:
        """Guard what `read` gives, and give that."""
        self._probes.append(read)
        self._probe_paths.append(path)
        self._probed.append(read())
        return self._probed[-1]

    def items(self, path: str, view: Collection[Any]) -> None:
        """Guard all items of a list, a set or a live view of a dict."""
        self._views += [view, (MISSING,)]
        self._viewed.append((path, list(view)))
        self._items += [*view, MISSING]

    def array(self, path: str, array: Any) -> None:
        self._arrays.append((path, array, _content(array)))

    def hold(self) -> bool:
        # Identity alone, in loops that stay in C, settles the usual case. The markers catch a change of length.
        if (
            all(map(is_, map(call, self._probes), self._probed))
            and all(map(is_, chain.from_iterable(self._views), self._items))
            and not self._arrays
        ):
            return True
        return next(self.changes(), None) is None

    def changes(self) -> Iterator[Change]:
        for path, read, old in zip(self._probe_paths, self._probes, self._probed):
            if not same(old, read()):
                yield Change(path, old is MISSING or old is None or type(old) is bool)
        for view, (path, old) in zip(self._views[::2], self._viewed):
            if len(view) != len(old):
                yield Change(path, True)
            elif differing := [item for item, new in zip(old, view) if not same(item, new)]:
                yield Change(path, all(item is None or type(item) is bool for item in differing))
        for path, array, old in self._arrays:
            if _content(array) != old:
                yield Change(path, False)
