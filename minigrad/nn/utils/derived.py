"""Attributes of one module that are computed on each use, as a weight is from its norm and direction.

They are properties of a subclass that the module is moved to. So none is ever stale, and a call changes no attribute,
which would keep `jit` from compiling it whole.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeAlias

from ...tensors.tensor import Tensor
from ...tensors.views import ReadOnly
from ..module import Module


class Formula(NamedTuple):
    """`read(module, name, *settings)` gives the attribute, and `write(module, name, value)` takes an assignment."""

    read: Callable[..., Tensor]
    settings: tuple[Any, ...] = ()
    write: Callable[[Any, str, Any], None] | None = None


Formulas: TypeAlias = tuple[tuple[str, Formula], ...]


def _property(name: str, formula: Formula) -> property:
    def write(module: Module, value: Any) -> None:
        if formula.write is None:
            raise AttributeError(f"{name!r} is computed from other parameters; write to those")
        formula.write(module, name, value)

    def read(module: Module) -> Tensor:
        result = formula.read(module, name, *formula.settings)[...]  # a tensor of its own, whatever the formula gave
        result._sources = ((source, None, ()),)
        return result

    source = ReadOnly(
        f"{name!r} is computed from other parameters on each use, so a write to it would be lost; "
        "initialize the layer before it is parametrized, or take a .copy() first"
    )
    return property(read, write)


@cache
def _subclass(base: Any, formulas: Formulas) -> type[Module]:
    members = {name: _property(name, formula) for name, formula in formulas} | {
        "__module__": base.__module__,
        "__reduce_ex__": lambda module, _: (blank, (base, formulas), module.__getstate__()),
        "_derivation": (base, formulas),
    }
    return type(base)(base.__name__, (base,), members) if formulas else base  # type: ignore[no-any-return]


def blank(base: Any, formulas: Formulas) -> Module:
    """What a copy or a pickle starts from."""
    return object.__new__(_subclass(base, formulas))


def formula_of(module: Module, name: str) -> Formula | None:
    return dict(getattr(type(module), "_derivation", (None, ()))[1]).get(name)


def derive(module: Module, name: str, formula: Formula | None) -> None:
    """Have `module` compute this attribute by `formula`; with `None`, no longer."""
    kind: Any = type(module)
    base, formulas = getattr(kind, "_derivation", (kind, ()))
    kept = [pair for pair in formulas if pair[0] != name] + [(name, formula)] * (formula is not None)
    module.__class__ = _subclass(base, tuple(kept))
