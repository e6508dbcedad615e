"""Which arrays of a call are checked, and why the others are not."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..frameworks.base import Exploration, Framework, is_inexact, is_numpy
from ..frameworks.choice import foreign_rules
from .arguments import Arguments
from .reach import Reach, is_jax_module, with_modules
from .trees import Leaf, Tree, is_module, is_scipy_sparse

_LARGEST_CONSTANT = 100_000  # elements; a larger array that a JAX function closes over is taken for data


class Candidate(NamedTuple):
    """An array that could be checked."""

    name: str
    value: Any
    place: int | None = None  # among the leaves of the arguments; a parameter has none
    position: int | None = None  # of its argument
    is_setting: bool = False  # whether it is more likely a constant than an input
    is_optional: bool = False  # whether nobody has asked for its gradient, so that a rule need give none


@dataclass
class Coverage:
    framework: Framework
    wrt: Sequence[Any] | None
    variables: list[Candidate] = field(default_factory=list)
    outputs: dict[int, str] = field(default_factory=dict)  # the names of those leaves of the result that are checked
    skipped: dict[str, str] = field(default_factory=dict)
    doubts: list[str] = field(default_factory=list)  # what was skipped, though the user may have meant it
    _found: set[int] = field(default_factory=set)  # the entries of `wrt` that have named something
    _names: list[str] = field(default_factory=list)

    def skip(self, name: str, reason: str, *, is_meant: bool = False) -> None:
        self.variables = [each for each in self.variables if each.name != name]
        self.skipped[name] = reason
        self.doubts += [name] * is_meant

    def can_spare(self, *names: str | None) -> bool:
        """Whether these are optional. Not all the arrays that were handed in are: the user has meant something."""
        spared = [each for each in self.variables if each.name in names and each.is_optional]
        handed_in = [each.name for each in self.variables if each.place is not None and not each.is_setting]
        leaves_some = not set(names).issuperset(handed_in) or all(each.is_setting for each in spared)
        return len(self.variables) > len(spared) == len(names) and leaves_some

    def consider(self, candidate: Candidate, why_not: str | None = None) -> None:
        """Vary it, unless there is a reason why not, which `wrt` overrides."""
        self._names.append(candidate.name)
        naming = {at for at, each in enumerate(self.wrt or ()) if _names(each, candidate)}
        self._found |= naming
        if self.wrt is not None:
            candidate, why_not = candidate._replace(is_optional=False), None if naming else "wrt leaves it out"
        if why_not:
            self.skip(candidate.name, why_not)
        elif obstacle := self.framework.obstacle(candidate.value):
            self.skip(candidate.name, obstacle, is_meant=True)
        else:
            self.variables.append(candidate)

    def add_arguments(self, arguments: Arguments, *, has_rule: bool, is_plain: bool) -> None:
        """If the call `has_rule`, that is a `vjp`; if it `is_plain`, no gradient will be taken."""
        floats = [
            (at, arguments.positions[at], leaf) for at, leaf in enumerate(arguments.leaves) if is_inexact(leaf.value)
        ]
        has_arrays = any(not (_is_number(leaf.value) or leaf.is_attribute) for *_, leaf in floats)
        is_asked = any(_requires_grad(leaf.value) for *_, leaf in floats)
        for at, position, (name, value, is_attribute) in floats:
            is_number = _is_number(value)
            is_foreign = is_numpy(value) and not (is_number or self.framework.takes_numpy)
            if is_foreign and np.ndim(value) and position is not None and not is_attribute and self.wrt is None:
                raise foreign_rules("torch", f"; or if {name} is a constant, leave it out of `wrt`")
            is_setting = is_foreign or (is_number and (has_arrays or position is None))
            is_setting = is_setting or (is_attribute and is_numpy(value))
            # A setting is tried if it can be: a `vjp` may well have a gradient for a number.
            is_tried = not (is_foreign or is_plain) and (has_rule or not is_number)
            is_optional = is_setting or (is_asked and not _requires_grad(value)) or (has_rule and position is None)
            why_not = "it is taken for a setting; wrt can name it" if is_setting and not is_tried else None
            self.consider(Candidate(name, value, at, position, is_setting, is_optional and not is_plain), why_not)

    def add_parameters(self, found: Exploration, reach: Reach) -> None:
        """Those that the function has read. The others of any module within reach are accounted for too."""
        trained, read = set(map(id, found.parameters)), set(map(id, found.tensors))
        listed = {id(p): p for _, each in reach.values() if is_module(each) for p in each.parameters()}
        arguments = {id(each.value) for each in self.variables}
        for at, (key, p) in enumerate(({id(x): x for x in found.tensors} | listed).items()):
            name = reach[key][0] if key in reach else f"<parameter {at} of shape {tuple(p.shape)}>"
            is_named = any(each is p for each in self.wrt or ())
            if not is_inexact(p) or not (key in trained or key in listed or is_named):
                continue
            if name in self._names:
                name = f"{name}, as the function finds it outside"
            why_not = "it is frozen" if key not in trained else None
            if key not in read:
                self.consider(Candidate(name, p))  # `wrt` may name it
                self.skip(name, "the function does not use it")
            elif "sparse" in str(getattr(p, "layout", "")):
                self.skip(name, "it is sparse; pass it as an argument", is_meant=self.wrt is None and not why_not)
            elif key in arguments and key in trained:  # whatever selects the argument selects this
                self.variables.append(Candidate(name, p))
            else:
                self.consider(Candidate(name, p), why_not)
        if trained:
            self._relax()

    def _relax(self) -> None:
        """Beside parameters, an argument that requires no gradient may be a target."""
        self.variables = [
            each._replace(is_optional=self.wrt is None)
            if each.place is not None and not _requires_grad(each.value)
            else each
            for each in self.variables
        ]

    def add_modules(self, fn: Any, reach: Reach) -> None:
        """The arrays of the modules that a JAX function uses are its parameters. Those in a dict or list may be."""

        def floats(leaves: Sequence[Leaf]) -> dict[int, Leaf]:
            return {id(x.value): x for x in leaves if self.framework.is_own(x.value) and is_inexact(x.value)}

        meant = {key for _, each in reach.values() if is_jax_module(each) for key in floats(Tree("", each).leaves)}
        held = floats(with_modules(fn).leaves)
        for key, (name, value, _) in (floats([Leaf(*each) for each in reach.values()]) | held).items():
            if key in held and (key in meant or value.size <= _LARGEST_CONSTANT):
                self.consider(Candidate(name, value, is_setting=key not in meant, is_optional=key not in meant))
            elif name not in self._names:
                reason = "the function closes over it; pass it as an argument to have it checked"
                self.skip(name, reason, is_meant=key in meant and self.wrt is None)

    def add_outputs(self, results: Sequence[Leaf], marked: Collection[int], wanted: Collection[int]) -> None:
        """`marked` counts among the leaves, and `wanted`, unless it is empty, among the floats."""
        floats = [at for at, leaf in enumerate(results) if is_inexact(leaf.value)]
        for at, (name, value, is_attribute) in enumerate(results):
            if isinstance(value, Iterator):
                self.skip(name, "it is an iterator; return a list", is_meant=True)
            elif at not in floats or (is_attribute and type(value) is float):
                continue
            elif at in marked:
                self.skip(name, "it is marked as not differentiable")
            elif wanted and floats.index(at) not in wanted:
                self.skip(name, "no gradient came to it")
            elif obstacle := None if is_scipy_sparse(value) else self.framework.obstacle(value):
                self.skip(name, obstacle, is_meant=True)
            else:
                self.outputs[at] = name

    def refuse_unknown_names(self) -> None:
        for at, each in enumerate(self.wrt or ()):
            if at not in self._found:
                shown = repr(each) if isinstance(each, str | int) else f"a {type(each).__name__}"
                raise ValueError(f"gradcheck: wrt has {shown}, which is none of {', '.join(self._names)}")


def as_list(wrt: Any) -> list[Any] | None:
    is_several = isinstance(wrt, list | tuple | set | range | Iterator) or type(wrt).__name__.endswith("dict_keys")
    return None if wrt is None else list(wrt) if is_several else [wrt]


def _names(wanted: Any, candidate: Candidate) -> bool:
    """Whether an entry of `wrt` is this array, its module, its position, its name or the start of that."""
    if isinstance(wanted, str):
        start = r"(^|\.)" if candidate.place is None else "^"
        return bool(re.search(start + re.escape(wanted) + r"($|[.\[])", candidate.name))
    if type(wanted) is int:
        return wanted == candidate.position
    return any(x is candidate.value for x in (wanted.parameters() if is_module(wanted) else [wanted]))


def _is_number(value: Any) -> bool:
    return type(value) in (float, complex)


def _requires_grad(value: Any) -> bool:
    return bool(getattr(value, "requires_grad", False))
