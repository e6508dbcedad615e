"""Pytrees: nested lists, tuples, dicts and dataclasses. As in JAX, `None` is a container with nothing in it."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from types import NoneType
from typing import Any

from .core import pytree

__all__ = ["map", "leaves", "flatten", "unflatten"]

_IsLeaf = Callable[[Any], bool] | None


def _branches(tree: Any, is_leaf: _IsLeaf) -> dict[Any, Any] | None:
    return None if is_leaf and is_leaf(tree) else {} if tree is None else pytree.branches(tree)


def _built(kind: type, keys: Iterable[Any], items: list[Any]) -> Any:
    return None if kind is NoneType else pytree.build(kind, keys, items)


def map(f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: _IsLeaf = None) -> Any:
    """A tree like `tree`, of `f` on each leaf and on what the `rest` have in its place.

    >>> mg.tree.map(lambda x, y: x + y, {"a": 1, "b": [2, None]}, {"b": [20, None], "a": 10})
    {'a': 11, 'b': [22, None]}
    """
    return _mapped(f, tree, rest, is_leaf, "tree")


def _mapped(f: Callable[..., Any], tree: Any, rest: Iterable[Any], is_leaf: _IsLeaf, path: str) -> Any:
    if (children := _branches(tree, is_leaf)) is None:
        return f(tree, *rest)
    others = [_branches(other, None) or {} for other in rest]
    for other, found in zip(rest, others):
        if type(other) is not type(tree) or found.keys() != children.keys():
            first, then = [
                type(x).__name__ + (f" of {list(keys)}" if keys else "")
                for x, keys in ((tree, children), (other, found))
            ]
            raise ValueError(f"tree.map: {path} is a {first} in the first tree, but a {then} in another")
    items = [
        _mapped(f, child, [found[key] for found in others], is_leaf, path + pytree.step(tree, key))
        for key, child in children.items()
    ]
    return _built(type(tree), children, items)


def flatten(tree: Any, is_leaf: _IsLeaf = None) -> tuple[list[Any], Hashable]:
    """The leaves, with those of a plain dict in the order of its sorted keys, and a structure for `unflatten`."""
    found: list[Any] = []
    return found, _taken_apart(tree, is_leaf, found)


def _taken_apart(tree: Any, is_leaf: _IsLeaf, found: list[Any]) -> Any:
    if (children := _branches(tree, is_leaf)) is None:
        found.append(tree)
        return None
    keys = tuple(sorted(children) if type(tree) is dict else children)
    return type(tree), keys, tuple([_taken_apart(children[key], is_leaf, found) for key in keys])


def leaves(tree: Any, is_leaf: _IsLeaf = None) -> list[Any]:
    """The leaves that `flatten` gives."""
    return flatten(tree, is_leaf)[0]


def unflatten(structure: Hashable, leaves: Iterable[Any]) -> Any:
    """The tree with this structure and these leaves: the inverse of `flatten`.

    >>> mg.tree.unflatten(mg.tree.flatten({"w": 1, "b": (2, 3)})[1], "xyz")
    {'b': ('x', 'y'), 'w': 'z'}
    """
    if len(given := list(leaves)) != _count(structure):
        raise ValueError(f"tree.unflatten: the structure has {_count(structure)} leaves, but there are {len(given)}")
    return _put_together(structure, iter(given))


def _count(structure: Any) -> int:
    return 1 if structure is None else sum([_count(child) for child in structure[2]])


def _put_together(structure: Any, rest: Iterator[Any]) -> Any:
    if structure is None:
        return next(rest)
    kind, keys, children = structure
    return _built(kind, keys, [_put_together(child, rest) for child in children])
