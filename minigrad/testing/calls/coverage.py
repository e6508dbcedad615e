"""Which arrays of a call are checked, and why the others are not."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..frameworks.base import Exploration, Framework, is_inexact, is_numpy
from ..frameworks.choice import foreign_rules
from .trees import Leaf, is_module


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
    skipped: dict[str, str] = field(default_factory=dict)
    doubts: list[str] = field(default_factory=list)  # what was skipped, though the user may have meant it
    _found: set[int] = field(default_factory=set)  # the entries of `wrt` that have named something
    _names: list[str] = field(default_factory=list)

    def skip(self, name: str, reason: str, *, is_meant: bool = False) -> None:
        self.variables = [each for each in self.variables if each.name != name]
        self.skipped[name] = reason
        self.doubts += [name] * is_meant

    def has(self, name: str) -> bool:
        return name in self._names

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

    def add_arguments(self, leaves: Sequence[tuple[int | None, Leaf]], *, has_rule: bool, is_plain: bool) -> None:
        """`leaves` come with the positions of their arguments. If the call `is_plain`, no gradient will be taken."""
        floats = [(at, position, leaf) for at, (position, leaf) in enumerate(leaves) if is_inexact(leaf.value)]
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

    def add_parameters(self, found: Exploration, names: dict[int, tuple[str, Any]], handed_in: Iterable[Any]) -> None:
        """`handed_in` has the objects within reach. The parameters of their modules are all accounted for."""
        trained, read = set(map(id, found.parameters)), set(map(id, found.tensors))
        listed = {id(p): p for each in handed_in if is_module(each) for p in each.parameters()}
        arguments = {id(each.value) for each in self.variables}
        for at, (key, p) in enumerate(({id(x): x for x in found.tensors} | listed).items()):
            name = names[key][0] if key in names else f"<parameter {at} of shape {tuple(p.shape)}>"
            is_named = any(each is p for each in self.wrt or ())
            if not is_inexact(p) or not (key in trained or key in listed or is_named):
                continue
            if name in self._names:
                name = f"{name}, as the function finds it outside"
            why_not = "it is frozen" if key not in trained else None
            if key not in read:
                self._found.update(at for at, each in enumerate(self.wrt or ()) if _names(each, Candidate(name, p)))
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
