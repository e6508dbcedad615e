"""Taking arguments and results apart, with a name for each leaf.

Unlike `core.pytree`, this opens whatever may hold an array, since an array that is not found is not checked.
"""

import copy
import dataclasses
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from functools import lru_cache, partial
from types import MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ..frameworks.base import is_inexact

_LEAVES = {np.ndarray, np.float64, np.float32, int, float, str, type(None)}  # the usual ones, which need no opener
_DEPTH = 4  # of ordinary objects within each other


class Branches(NamedTuple):
    """One level of a container: its children by the ends of their paths, and how to make one with other children."""

    children: dict[str, Any]
    rebuild: Callable[[list[Any]], Any]
    is_ordinary: bool = False  # whether it is just some object, and not meant as a container
    counterparts: Callable[[Any], list[Any]] | None = None  # the children of its gradient, if that is nested otherwise


Opener = Callable[[Any], Branches | None]


class Leaf(NamedTuple):
    name: str
    value: Any
    is_attribute: bool = False  # of an ordinary object


def is_module(value: Any) -> bool:
    """Whether this is a module of minigrad or PyTorch."""
    return hasattr(type(value), "named_parameters")


def is_scipy_sparse(value: Any) -> bool:
    return "scipy.sparse" in sys.modules and bool(sys.modules["scipy.sparse"].issparse(value))


def is_jax_node(value: Any) -> bool:
    return "jax" in sys.modules and bool(sys.modules["jax"].tree_util.is_tree_node(type(value)))


def _sequence(value: Any) -> Branches | None:
    if not isinstance(value, tuple | list | deque | set | frozenset):
        return None
    kind = type(value)
    fields = getattr(kind, "_fields", None) or getattr(kind, "__match_args__", ())
    keys = [f".{name}" for name in fields] if len(fields) == len(value) else [f"[{at}]" for at in range(len(value))]
    return Branches(dict(zip(keys, value)), getattr(kind, "_make", kind), isinstance(value, set | frozenset))


def _mapping(value: Any) -> Branches | None:
    def rebuild(children: list[Any]) -> Any:
        if not isinstance(value, MutableMapping):
            return type(value)(dict(zip(value, children)))
        new = copy.copy(value)
        for key, child in zip(value, children):
            new[key] = child
        return new

    return Branches({f"[{key!r}]": x for key, x in value.items()}, rebuild) if isinstance(value, Mapping) else None


def _sparse_tensor(value: Any) -> Branches | None:
    """Only the stored values vary."""
    torch = sys.modules.get("torch")
    if not (torch and torch.is_tensor(value) and "sparse" in str(value.layout) and is_inexact(value)):
        return None
    plain = value.detach().coalesce() if value.is_sparse else value.detach()
    if value.is_sparse:
        make = partial(torch.sparse_coo_tensor, plain.indices(), is_coalesced=True)
    elif value.layout in (torch.sparse_csr, torch.sparse_bsr):
        make = partial(torch.sparse_compressed_tensor, plain.crow_indices(), plain.col_indices(), layout=value.layout)
    else:
        make = partial(torch.sparse_compressed_tensor, plain.ccol_indices(), plain.row_indices(), layout=value.layout)
    values, shape = plain.values().clone().requires_grad_(value.requires_grad), value.shape
    return Branches({".values()": values}, lambda children: make(children[0], shape, check_invariants=False))


def sparse_matrix(value: Any) -> Branches | None:
    """SciPy's, which can hold only NumPy's arrays. Its gradient may be sparse or dense."""

    def rebuild(children: list[Any]) -> Any:
        new = value.copy()
        new.data = children[0]
        return new

    def stored(gradient: Any) -> list[Any]:
        dense = gradient.toarray() if is_scipy_sparse(gradient) else np.asarray(gradient)
        return [dense[value.tocoo().coords] if dense.shape == value.shape else dense]

    is_open = is_scipy_sparse(value) and value.format in ("csr", "csc", "coo")
    return Branches({".data": value.data}, rebuild, counterparts=stored) if is_open else None


def _registered(value: Any) -> Branches | None:
    """A class that JAX or PyTorch has been told how to open."""
    if is_jax_node(value) and value is not None:
        trees = sys.modules["jax"].tree_util
        met = iter([False])  # the root comes first
        pairs, structure = trees.tree_flatten_with_path(value, lambda _: next(met, True))
        names = {id(x): f".{name}" for name, x in attributes(value).items()}
        keys = [names.pop(id(x), f"[{at}]") for at, (_, x) in enumerate(pairs)]
        return Branches(dict(zip(keys, [x for _, x in pairs])), structure.unflatten)
    trees = sys.modules.get("torch.utils._pytree")
    if trees and (node := trees.SUPPORTED_NODES.get(type(value))) and not dataclasses.is_dataclass(value):
        children, context = node.flatten_fn(value)
        return Branches({f"[{at}]": x for at, x in enumerate(children)}, lambda new: node.unflatten_fn(new, context))
    return None


def attributes(value: Any) -> dict[str, Any]:
    slots = [name for kind in type(value).__mro__ for name, x in vars(kind).items() if type(x) is MemberDescriptorType]
    own = {name: getattr(value, name) for name in slots if not name.startswith("__") and hasattr(value, name)}
    return own | dict(getattr(value, "__dict__", {}))


def _object(value: Any) -> Branches | None:
    def rebuild(children: list[Any]) -> Any:
        new = copy.copy(value)
        for name, child in zip(fields, children):
            object.__setattr__(new, name, child)  # it may be frozen
        return new

    is_code = isinstance(value, type | ModuleType) or (callable(value) and hasattr(value, "__name__"))
    if is_code or type(value).__module__ in ("builtins", "functools") or not (fields := attributes(value)):
        return None
    is_record = dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace)
    return Branches({f".{name}": x for name, x in fields.items()}, rebuild, not is_record)


LIBRARIES = {"minigrad", "numpy", "scipy", "torch", "jax", "jaxlib", "cupy", "ml_dtypes"}
RESULTS: Sequence[Opener] = _sequence, _mapping, _registered, _object
ARGUMENTS: Sequence[Opener] = _sparse_tensor, *RESULTS


@lru_cache(maxsize=1024)
def _is_array_type(kind: type) -> bool:
    """Whether this is some library's array. One that is registered as a pytree, such as JAX's sparse one, is not."""
    is_node = "jax" in sys.modules and sys.modules["jax"].tree_util.is_tree_node(kind)
    return hasattr(kind, "dtype") and hasattr(kind, "shape") and not (is_node or dataclasses.is_dataclass(kind))


def branches(value: Any, openers: Sequence[Opener]) -> Branches | None:
    if type(value) in _LEAVES or is_module(value):
        return None
    if _is_array_type(type(value)) and openers is RESULTS:  # type: ignore[arg-type]
        return None
    if _is_array_type(type(value)) or is_scipy_sparse(value):  # type: ignore[arg-type]
        openers = [each for each in openers if each in (_sparse_tensor, sparse_matrix)]
    return next(filter(None, (opener(value) for opener in openers)), None)


class Tree:
    """A nested value, taken apart."""

    def __init__(self, name: str, value: Any, openers: Sequence[Opener] = RESULTS, within: Sequence[Any] = ()) -> None:
        """`within` has the ordinary objects and the functions around it."""
        self.value, self.leaves = value, [Leaf(name.lstrip("."), value, bool(within))]
        self._branches = None if within and any(value is each for each in within) else branches(value, openers)
        self._children: list[Tree] = []
        self._is_outside = bool(within)
        if self._branches and len(within := [*within, value] if self._branches.is_ordinary else within) <= _DEPTH:
            self._children = [Tree(name + key, x, openers, within) for key, x in self._branches.children.items()]
            leaves = [leaf for child in self._children for leaf in child.leaves]
            if not self._branches.is_ordinary or any(is_inexact(x) and type(x) is not float for _, x, _ in leaves):
                self.leaves = leaves
                return
        self._branches = None

    def replace_leaves(self, function: Callable[[Any], Any]) -> "Tree":
        self.leaves = [Leaf(name, function(value), is_attribute) for name, value, is_attribute in self.leaves]
        return self

    def rebuilt(self, leaves: Iterable[Any]) -> Any:
        """The value with other leaves."""
        return self._rebuilt(iter(leaves))

    def _rebuilt(self, leaves: Iterator[Any]) -> Any:
        if self._branches is None:
            return next(leaves)
        children = [child._rebuilt(leaves) for child in self._children]
        if self._is_outside and all(new is child.value for new, child in zip(children, self._children)):
            return self.value  # the function may count on its identity
        return self._branches.rebuild(children)

    def spread(self, other: Any) -> list[Any]:
        """For each leaf, its counterpart in a value that is nested alike, or the `None` that stands above it."""
        if self._branches is None or other is None:
            return [other] * len(self.leaves)
        theirs = found.children if (found := branches(other, RESULTS)) else {}
        by_field = {key.strip(".[]'"): x for key, x in theirs.items()}
        fields = [key.strip(".[]'") for key in self._branches.children]
        if self._branches.counterparts:
            parts = self._branches.counterparts(other)
        elif by_field.keys() == set(fields):
            parts = [by_field[field] for field in fields]
        elif isinstance(other, tuple | list) and len(other) == len(fields):
            parts = list(other)
        else:
            raise ValueError(f"a {type(other).__name__} is not nested like the {type(self.value).__name__} it is for")
        return [leaf for child, part in zip(self._children, parts) for leaf in child.spread(part)]
