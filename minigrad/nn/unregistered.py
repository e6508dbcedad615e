"""Finding the modules and parameters that a module holds in plain containers or records, where they are no members."""

from collections import UserDict, UserList, deque
from collections.abc import Collection, Iterable, Reversible
from itertools import chain, islice
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

_COLLECTIONS = list, tuple, set, frozenset, deque, UserList
_MAPPINGS = dict, UserDict
_SIMPLE = {int, float, bool, str}
_FEW, _MANY = 32, 1000

# For each holder, the length that each of its big containers, by id, had when it was found to be all data.
_DATA: WeakKeyDictionary[object, dict[int, int]] = WeakKeyDictionary()


def may_hold(value: Any) -> bool:
    """A quick test that rules out most settings of layers, such as a kernel's size."""
    if not _is_container(type(value)):
        return False
    return len(items := _items(value)) > _FEW or not _SIMPLE.issuperset(map(type, items))


def held(holder: Any, containers: dict[str, Any], kinds: tuple[type, ...], *, afresh: bool) -> list[tuple[str, Any]]:
    """The items of those `kinds` within the named containers, at any depth, each with its path.

    Training loops ask on every step, so a big container of data is read once, and then only where it has grown,
    unless it is to be read `afresh`. A record that leads back to the holder, or has an optimizer, is a trainer of
    some sort, and its models are its own.
    """
    known, lengths = {} if afresh else _DATA.get(holder, {}), {}
    found, seen, trainers = [], set(), set()
    queue = deque((path, each, "") for path, each in containers.items())
    while queue:
        path, item, record = queue.popleft()  # the path of the outermost record around it, if any
        if isinstance(item, kinds):
            found.append((path, item, record))
            if record and hasattr(item, "modules") and any(vars(each) is vars(holder) for each in item.modules()):
                trainers.add(record)
        elif not _is_container(type(item)):
            if record and hasattr(type(item), "step") and hasattr(item, "param_groups"):
                trainers.add(record)
        elif id(item) not in seen:
            seen.add(id(item))
            size, read = len(_items(item)), known.get(id(item), 0)
            if _is_record(type(item)):
                queue += [(f"{path}.{name}", each, record or path) for name, each in _fields(item).items()]
            elif size > _FEW and (count := _count_data(_added(item, read), kinds)) is not None:
                if read or count > _MANY:
                    lengths[id(item)] = size
            else:
                pairs = list(item.items() if isinstance(item, _MAPPINGS) else enumerate(item))
                types = {type(each) for _, each in pairs}
                wanted = {each for each in types if record or issubclass(each, kinds) or _is_container(each)}
                queue += [(f"{path}[{key!r}]", each, record) for key, each in pairs if type(each) in wanted]
    if lengths or holder in _DATA:
        _DATA[holder] = lengths
    return [(path, item) for path, item, record in found if record not in trainers]


def _is_container(kind: type) -> bool:
    return kind not in _SIMPLE and (issubclass(kind, (_COLLECTIONS, _MAPPINGS)) or _is_record(kind))


def _is_record(kind: type) -> bool:
    return issubclass(kind, SimpleNamespace) or hasattr(kind, "__dataclass_fields__")


def _fields(record: Any) -> dict[str, Any]:
    declared = {name: getattr(record, name, None) for name in getattr(type(record), "__dataclass_fields__", ())}
    return declared | getattr(record, "__dict__", {})


def _items(container: Any) -> Collection[Any]:
    if isinstance(container, _COLLECTIONS):
        return container
    return (container if isinstance(container, _MAPPINGS) else _fields(container)).values()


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
        nested = {each for each in types if _is_container(each)}
        inner = {id(each): each for each in level if type(each) in nested and id(each) not in seen} if nested else {}
        seen.update(inner)
        items = chain.from_iterable(map(_items, inner.values()))
    return count
