"""The pytrees that loops and branches hand on, and the errors for one that changes its form."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from operator import is_not
from typing import Any

from ...core import dtypes, pytree
from ...core.op import Spec
from ...core.sizes import same_shape
from ...tensors.creation import asarray
from ...tensors.tensor import Tensor, independent


class Form:
    """The structure of a pytree, and which of its leaves are `None`. The others are its tensors."""

    def __init__(self, tree: Any) -> None:
        leaves, self.structure = pytree.flatten(tree)
        self.present = [leaf is not None for leaf in leaves]
        self._is_full = all(self.present)

    def build(self, tensors: Iterable[Any]) -> Any:
        if self._is_full:
            return pytree.unflatten(self.structure, tensors)
        rest = iter(tensors)
        return pytree.unflatten(self.structure, [next(rest) if flag else None for flag in self.present])

    def leaves(self, tree: Any, name: str, what: str) -> list[Any]:
        """The leaves, other than `None`, of a tree that must have this form."""
        if self.structure is None and self._is_full and type(tree) is Tensor:
            return [tree]
        leaves, structure = pytree.flatten(tree)
        if structure == self.structure and [leaf is not None for leaf in leaves] == self.present:
            return [leaf for leaf in leaves if leaf is not None]
        return list(_matched(self.build(repeat(...)), tree, name, what))

    def path(self, name: str, position: int) -> str:
        return list(_paths(self.build(repeat(...)), name))[position]


def tensors_of(tree: Any) -> list[Tensor]:
    """The leaves other than `None`, as tensors that no later write reaches."""
    return [independent(asarray(leaf)) for leaf in pytree.flatten(tree)[0] if leaf is not None]


def _paths(tree: Any, path: str) -> Iterator[str]:
    if tree is ...:
        yield path
    for key, child in (pytree.branches(tree) or {}).items():
        yield from _paths(child, path + pytree.step(tree, key))


def _described(tree: Any) -> str:
    if (children := pytree.branches(tree)) is None:
        return "None" if tree is None else "a tensor"
    contents = len(tree) if isinstance(tree, tuple | list) else ", ".join(sorted(map(repr, children)))
    return f"a {type(tree).__name__} of {contents}"


def _matched(old: Any, new: Any, path: str, what: str) -> Iterator[Any]:
    """The leaves of `new`, in the order of `old`, from which only the order of keys may differ."""
    if _described(old) != _described(new):
        raise TypeError(f"{what}: {path} is {_described(old)} and then {_described(new)}")
    if old is ...:
        yield new
    children = pytree.branches(new) or {}
    for key, child in (pytree.branches(old) or {}).items():
        yield from _matched(child, children[key], path + pytree.step(old, key), what)


class Retyped(Exception):
    """A Python number in a carry has turned out to stand for another type, so the body has to be staged again."""


class Carry:
    """The form of a loop's carry. A Python number in it takes the type that the first step gives it, if it is exact."""

    def __init__(self, loop: str, name: str, init: Any, beside: Sequence[Tensor] = ()) -> None:
        self._name, self._what = name, f"{loop}: the {name} must keep its structure, shapes and types"
        self.form = Form(init)
        self._init = self.form.leaves(init, name, self._what)
        floats = {x.dtype for x in (*self._init, *beside) if hasattr(x, "dtype") and dtypes.is_float(x.dtype)}
        wide = dtypes.float64 if floats == {dtypes.float64} else None
        self._types = [wide if type(x) is float else None for x in self._init]
        self._specs = [Spec(x.shape, x.dtype) for x in self.first()]
        self._untyped = {at for at, x in enumerate(self._init) if type(x) in (int, float) and _is_exact(x)}

    def first(self) -> list[Tensor]:
        return [independent(asarray(x, dtype)) for x, dtype in zip(self._init, self._types)]

    def checked(self, tree: Any, *, is_staged: bool = False) -> list[Tensor]:
        """The tensors of what a step gives as the next carry."""
        results, before = [], self._types.copy()
        for at, (old, leaf) in enumerate(zip(self._specs, self.form.leaves(tree, self._name, self._what))):
            new = leaf if type(leaf) is Tensor else asarray(leaf)
            if type(leaf) in (bool, int, float) and dtypes.rank(new.dtype) <= dtypes.rank(old.dtype):
                new = asarray(leaf, old.dtype)
            if at in self._untyped and new.dtype != old.dtype and dtypes.rank(new.dtype) >= dtypes.rank(old.dtype):
                self._types[at], self._specs[at] = new.dtype, (old := Spec(old.shape, new.dtype))
            if new.dtype != old.dtype or not same_shape(new.shape, old.shape):
                error = TypeError if new.dtype != old.dtype else ValueError
                first, then = (f"{x.dtype}{list(x.shape)}" for x in (old, new))
                raise error(f"{self._what}: {self.form.path(self._name, at)} is {first} and then {then}")
            results.append(independent(new))
        self._untyped = set()
        if is_staged and any(map(is_not, before, self._types)):
            raise Retyped
        return results


def _is_exact(number: float) -> bool:
    """Whether the default types hold a number as it is."""
    return not math.isfinite(number) or (abs(number) < 1e38 and float(dtypes.default_float().type(number)) == number)
