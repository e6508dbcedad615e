"""Finding the modules and parameters that a module holds in plain containers, where they are no members."""

from collections import deque
from collections.abc import Collection, Iterable, Reversible
from itertools import chain, islice
from typing import Any
from weakref import WeakKeyDictionary

CONTAINERS = list, tuple, dict, set, frozenset, deque
_SIMPLE = {int, float, bool, str}
_FEW, _MANY = 32, 1000

# For each holder, the length that each of its big containers, by id, had when it was found to be all data.
_DATA: WeakKeyDictionary[object, dict[int, int]] = WeakKeyDictionary()


def may_hold(container: Any) -> bool:
    """A quick test that rules out most settings of layers, such as a kernel's size."""
    return len(container) > _FEW or not _SIMPLE.issuperset(map(type, _items(container)))


def held(holder: object, containers: dict[str, Any], kinds: tuple[type, ...], *, afresh: bool) -> list[tuple[str, Any]]:
    """The items of those `kinds` within the named containers, at any depth, each with its path.

    Training loops ask on every step, so a big container of data is read once, and then only where it has grown,
    unless it is to be read `afresh`.
    """
    known, lengths = {} if afresh else _DATA.get(holder, {}), {}
    found, seen, wanted, queue = [], set(), (*kinds, *CONTAINERS), deque(containers.items())
    while queue:
        path, item = queue.popleft()
        if isinstance(item, kinds):
            found.append((path, item))
        elif id(item) not in seen:
            seen.add(id(item))
            size, read = len(item), known.get(id(item), 0)
            if size > _FEW and (count := _count_data(_added(item, read), kinds)) is not None:
                if read or count > _MANY:
                    lengths[id(item)] = size
            else:
                pairs = list(item.items() if isinstance(item, dict) else enumerate(item))
                queue += [(f"{path}[{key!r}]", each) for key, each in pairs if isinstance(each, wanted)]
    if lengths or holder in _DATA:
        _DATA[holder] = lengths
    return found


def _items(container: Any) -> Collection[Any]:
    return container.values() if isinstance(container, dict) else container


def _added(container: Any, length: int) -> Iterable[Any]:
    """The items that came since it had this length; all of them, if there is no telling."""
    items, count = _items(container), len(container) - length
    return () if not count else islice(reversed(items), count) if count > 0 and isinstance(items, Reversible) else items


def _count_data(items: Iterable[Any], kinds: tuple[type, ...]) -> int | None:
    """How many items there are at all depths; `None` if any is of those `kinds`."""
    count, seen = 0, set[int]()
    while level := list(items):
        count, types = count + len(level), set(map(type, level))
        if any(issubclass(each, kinds) for each in types):
            return None
        nested = {each for each in types if issubclass(each, CONTAINERS)}
        inner = {id(each): each for each in level if type(each) in nested and id(each) not in seen} if nested else {}
        seen.update(inner)
        items = chain.from_iterable(map(_items, inner.values()))
    return count
