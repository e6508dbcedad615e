"""Pytrees: nested lists, tuples and dicts, flattened into leaves and rebuilt."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

# A treedef: None for a leaf, else (container type, dict keys or None, the children's structures). Hashable.
Structure: TypeAlias = "tuple[type, tuple[Any, ...] | None, tuple[Structure, ...]] | None"


def flatten(tree: Any, into: list[Any] | None = None) -> tuple[list[Any], Structure]:
    """The leaves of `tree`, in order, and the structure that `unflatten` rebuilds it from."""
    leaves = [] if into is None else into
    return leaves, _take_apart(tree, leaves)


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    """The pytree with this structure and these leaves: the inverse of `flatten`."""
    return _put_together(structure, iter(leaves))


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """A tree of the same structure, with `function` applied to each leaf."""
    leaves, structure = flatten(tree)
    return unflatten(structure, map(function, leaves))


def _take_apart(tree: Any, leaves: list[Any]) -> Structure:
    kind = type(tree)
    if kind is tuple or kind is list or (isinstance(tree, tuple) and hasattr(kind, "_make")):
        return kind, None, tuple([_take_apart(child, leaves) for child in tree])
    if kind is dict or kind is OrderedDict:
        return kind, tuple(tree), tuple([_take_apart(child, leaves) for child in tree.values()])
    leaves.append(tree)
    return None


def _put_together(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    items = [_put_together(child, leaves) for child in children]
    if keys is not None:
        return kind(zip(keys, items))
    return getattr(kind, "_make", kind)(items)


def leaves_at(name: str, structure: Structure, tree: Any) -> list[Any]:
    """Flatten `tree` up to `structure`. The order of its keys and the kinds of its sequences may differ."""
    if structure is None:
        return [tree]
    _, keys, children = structure
    if keys is not None and isinstance(tree, dict) and tree.keys() == set(keys):
        tree = [tree[key] for key in keys]
    elif keys is not None or not isinstance(tree, tuple | list) or len(tree) != len(children):
        raise ValueError(f"{name} are not nested like the values that they belong to")
    return [leaf for child, branch in zip(children, tree) for leaf in leaves_at(name, child, branch)]


def spread(name: str, prefix: Any, tree: Any) -> list[Any]:
    """Broadcast a pytree prefix: for each leaf of `tree`, the leaf of `prefix` above it."""
    if flatten(prefix)[1] is None:
        return [prefix] * len(flatten(tree)[0])
    if isinstance(prefix, dict) and isinstance(tree, dict) and prefix.keys() == tree.keys():
        return [leaf for key in tree for leaf in spread(name, prefix[key], tree[key])]
    if isinstance(prefix, tuple | list) and isinstance(tree, tuple | list) and len(prefix) == len(tree):
        return [leaf for part, branch in zip(prefix, tree) for leaf in spread(name, part, branch)]
    size = f" of {len(tree)}" if isinstance(tree, tuple | list | dict) else ""
    raise ValueError(f"{name} has {prefix} in the place of a {type(tree).__name__}{size}")
