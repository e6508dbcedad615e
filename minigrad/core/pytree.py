"""Pytrees: nested lists, tuples, dicts and dataclasses, flattened into leaves and rebuilt."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, lru_cache
from types import MemberDescriptorType
from typing import Any, TypeAlias

# A treedef: None for a leaf, else (container type, keys or field names or None, the children's structures). Hashable.
Structure: TypeAlias = "tuple[type, tuple[Any, ...] | None, tuple[Structure, ...]] | None"
Opens: TypeAlias = Callable[[Any], bool]  # which of the dataclasses are containers; the others are leaves


def always(record: Any) -> bool:
    return True


def never(record: Any) -> bool:
    return False


def is_bare(record: Any) -> bool:
    """Whether a dataclass has nothing cached, so that a rebuilt one is just like it."""
    return getattr(record, "__dict__", {}).keys() <= {*field_names(type(record)), "__orig_class__"}


def flatten(tree: Any, into: list[Any] | None = None, *, opens: Opens = always) -> tuple[list[Any], Structure]:
    """The leaves of `tree`, in order, and the structure that `unflatten` rebuilds it from."""
    leaves = [] if into is None else into
    return leaves, _take_apart(tree, leaves, opens)


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    """The pytree with this structure and these leaves: the inverse of `flatten`."""
    return _put_together(structure, iter(leaves))


def map_leaves(function: Callable[[Any], Any], tree: Any, *, opens: Opens = always) -> Any:
    """A tree of the same structure, with `function` applied to each leaf, as by `replaced`."""
    leaves, structure = flatten(tree, opens=opens)
    return replaced(tree, structure, map(function, leaves))


def replaced(tree: Any, structure: Structure, leaves: Iterable[Any]) -> Any:
    """`tree`, which has this structure, with other leaves. A dataclass that gets its own back stays the same object."""
    return _replaced(tree, structure, iter(leaves))[0]


def _replaced(tree: Any, structure: Structure, leaves: Iterator[Any]) -> tuple[Any, bool]:
    if structure is None:
        return (leaf := next(leaves)), leaf is tree
    kind, keys, children = structure
    olds = tree if keys is None else tree.values() if isinstance(tree, dict) else [getattr(tree, key) for key in keys]
    pairs = [_replaced(old, child, leaves) for old, child in zip(olds, children)]
    is_same = all(flag for _, flag in pairs)
    return tree if is_same and field_names(kind) else build(kind, keys, [item for item, _ in pairs]), is_same


def _field_names(kind: Any) -> tuple[str, ...]:
    """The fields of a dataclass that can be rebuilt from them. A module is none, and nor is a dict or an exception."""
    is_plain = kind.__new__ is object.__new__ and not (hasattr(kind, "__del__") or hasattr(kind, "named_parameters"))
    if not (is_plain and hasattr(kind, "__dataclass_fields__")):
        return ()
    import dataclasses  # only now, to keep `import minigrad` quick

    return tuple([field.name for field in dataclasses.fields(kind)])


field_names: Callable[[type], tuple[str, ...]] = lru_cache(1024)(_field_names)


@lru_cache(1024)
def _slots(kind: Any) -> tuple[str, ...]:
    """Not by `__getstate__`, which adds an attribute to the class, and so fails a guard of `jit`."""
    members = [member for base in kind.__mro__ for member in vars(base).values()]
    return tuple([member.__name__ for member in members if type(member) is MemberDescriptorType])


def fields_of(record: Any) -> dict[str, Any] | None:
    """The fields of a dataclass. `None` if it has other attributes: nothing tells how those follow from the fields."""
    kind: Any = type(record)
    names, slots = field_names(kind), _slots(kind)
    stored = {*getattr(record, "__dict__", ()), *[name for name in slots if hasattr(record, name)]}
    for name in stored - {*names, "__orig_class__"}:  # `Generic` sets that one
        if not isinstance(getattr(type(record), name, None), cached_property):
            return None
    return {name: getattr(record, name) for name in names if hasattr(record, name)}


def branches(tree: Any) -> dict[Any, Any] | None:
    """The children of a container, by position, key or field; `None` for a leaf."""
    kind = type(tree)
    if kind is tuple or kind is list or (isinstance(tree, tuple) and hasattr(kind, "_make")):
        return dict(enumerate(tree))
    return tree if kind is dict or kind is OrderedDict else fields_of(tree) if field_names(kind) else None


def step(tree: Any, key: Any) -> str:
    """How Python gets at one of the `branches`."""
    if (names := getattr(tree, "_fields", None)) and isinstance(tree, tuple):
        return f".{names[key]}"
    return f".{key}" if field_names(type(tree)) else f"[{key!r}]"


def build(kind: Any, keys: Iterable[Any] | None, items: list[Any]) -> Any:
    """A container of `items`. A dataclass skips `__init__` and `__post_init__`, which are not meant for gradients."""
    if keys is None or issubclass(kind, tuple | list):
        return getattr(kind, "_make", kind)(items)
    if kind is dict or kind is OrderedDict:
        return kind(zip(keys, items))
    record = object.__new__(kind)
    for name, item in zip(keys, items):
        object.__setattr__(record, name, item)
    return record


def _take_apart(tree: Any, leaves: list[Any], opens: Opens) -> Structure:
    kind = type(tree)
    if kind is tuple or kind is list or (isinstance(tree, tuple) and hasattr(kind, "_make")):
        return kind, None, tuple([_take_apart(child, leaves, opens) for child in tree])
    if kind is dict or kind is OrderedDict:
        return kind, tuple(tree), tuple([_take_apart(child, leaves, opens) for child in tree.values()])
    if field_names(kind) and opens(tree) and (fields := fields_of(tree)) is not None:
        within: Opens = lambda record: record is not tree and opens(record)  # noqa: E731  (a cycle ends in a leaf)
        return kind, tuple(fields), tuple([_take_apart(child, leaves, within) for child in fields.values()])
    leaves.append(tree)
    return None


def _put_together(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    return build(kind, keys, [_put_together(child, leaves) for child in children])


def _as_dict(tree: Any) -> Any:
    """The fields of a dataclass; anything else as it is."""
    return (field_names(type(tree)) and fields_of(tree)) or tree


def leaves_at(name: str, structure: Structure, tree: Any) -> list[Any]:
    """Flatten `tree` up to `structure`. The order of its keys and the kinds of its sequences may differ."""
    if structure is None:
        return [tree]
    (_, keys, children), tree = structure, _as_dict(tree)
    if keys is not None and isinstance(tree, dict) and tree.keys() == set(keys):
        tree = [tree[key] for key in keys]
    elif keys is not None or not isinstance(tree, tuple | list) or len(tree) != len(children):
        raise ValueError(f"{name} are not nested like the values that they belong to")
    return [leaf for child, branch in zip(children, tree) for leaf in leaves_at(name, child, branch)]


def spread(name: str, prefix: Any, tree: Any) -> list[Any]:
    """Broadcast a pytree prefix: for each leaf of `tree`, the leaf of `prefix` above it."""
    if flatten(prefix)[1] is None:
        return [prefix] * len(flatten(tree)[0])
    parts, named = _as_dict(prefix), _as_dict(tree)
    if isinstance(parts, dict) and isinstance(named, dict) and parts.keys() == named.keys():
        return [leaf for key in named for leaf in spread(name, parts[key], named[key])]
    if isinstance(prefix, tuple | list) and isinstance(tree, tuple | list) and len(prefix) == len(tree):
        return [leaf for part, branch in zip(prefix, tree) for leaf in spread(name, part, branch)]
    size = f" of {len(tree)}" if isinstance(tree, tuple | list | dict) else ""
    raise ValueError(f"{name} has {prefix} in the place of a {type(tree).__name__}{size}")
