"""The situations that a rule meets in real training, as a table of ways to call backward."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from ...core.op import Array, Shape
from ..frameworks.base import BrokenRule, Pass, Slot
from ..frameworks.strides import Strides
from .subject import Subject, Vector, join

Turn: TypeAlias = tuple[str, Sequence[int]]  # some of the inputs or outputs, with their names

_GROUPS = 8  # more inputs or outputs than this take their turns in groups

_LAYOUTS: dict[str, tuple[int, Callable[[Shape], Strides]]] = {  # each with the least rank at which it is new
    "strided `grad`, as from a slice": (1, lambda s: Strides.in_order(s, range(len(s)), step=2, offset=1)),
    "strided `grad`, as from a concatenation": (2, lambda s: Strides.in_order([n + 1 for n in s], range(len(s)))),
    "strided `grad`, as from a transpose": (2, lambda s: Strides.in_order(s, range(len(s))[::-1])),
    "strided `grad`, channels last": (3, lambda s: Strides.in_order(s, sorted(range(len(s)), key=lambda a: a == 1))),
    "broadcast `grad`, as from .sum()": (1, lambda s: Strides.in_order(s, [])),
    "broadcast `grad`, as from .sum(0)": (2, lambda s: Strides.in_order(s, range(1, len(s)))),
    "broadcast `grad`, as from .sum(-1)": (2, lambda s: Strides.in_order(s, range(len(s) - 1))),
}


def situations(subject: Subject, needs: Sequence[Turn]) -> Iterator["Situation"]:
    """All that can arise for this subject. `needs` has the sets of inputs that may need a gradient alone."""
    features, how = subject.framework.features, subject.plain._replace(watched=True)
    if "strides" in features:
        rank = max((y.ndim for y in subject.outputs.arrays if y.size > 1), default=0)
        yield from (Situation(f"a {name}", how, layout) for name, (least, layout) in _LAYOUTS.items() if rank >= least)
    yield Situation("a `grad` of ones", how, weigh=np.ones_like)
    yield Situation("a `grad` with zeros", how, weigh=lambda u: u * (np.arange(u.size) % 3 == 1))
    for names, used in turns(subject.outputs.names):
        yield Situation(f"a gradient for {names} alone, and none for the other outputs", how._replace(used=used))
    for names, needed in needs:
        yield Situation(f"only {names} needing a gradient", how._replace(needed=needed))
    yield Situation("a second backward pass", how._replace(retained=True), after_backward=True, may_raise=True)
    if "tape" in features:
        yield Situation("create_graph=True", how._replace(recorded=True), may_raise=True)
        yield Situation("another call between forward and backward", how, after_forward=True, may_raise=True)
        if aliases := {at: slot.alias for at, slot in enumerate(subject.slots) if slot.alias is not None}:
            names = " and ".join(subject.slots[at].name for at in sorted({*aliases, *aliases.values()}))
            firsts = [at for at in how.needed if at not in aliases]
            yield Situation(f"one tensor for {names}", how._replace(needed=firsts), aliases=aliases)


def turns(names: Sequence[str]) -> list[Turn]:
    """Each of several alone, and among a few, all but each."""
    everyone = range(len(names))
    found: list[Sequence[int]] = [everyone[start::_GROUPS] for start in everyone[:_GROUPS]] if len(names) > 1 else []
    found += [[at for at in everyone if at != out] for out in everyone] if 2 < len(names) <= 4 else []
    return [(" and ".join(names[at] for at in turn), turn) for turn in found]


@dataclass(frozen=True)
class Situation:
    """A way to call backward. By default it is the plain one."""

    name: str
    how: Pass
    layout: Callable[[Shape], Strides] | None = None  # of each `grad`
    weigh: Callable[[Vector], Vector] = np.asarray  # from random weights of the outputs to this one's
    aliases: Mapping[int, int] = field(default_factory=dict)  # the inputs that are the same object as an earlier one
    after_backward: bool = False
    after_forward: bool = False
    is_memory_dirty: bool = False
    may_raise: bool = False  # an error is no wrong number, and frameworks let a rule refuse some situations

    def cotangent(self, subject: Subject, weights: Vector) -> Vector:
        arrays = subject.outputs.split(self.weigh(weights))
        arrays = [self.layout(y.shape).view(y) if self.layout and y.size else y for y in arrays]
        used = [y if at in self.how.used else None for at, y in enumerate(arrays)]
        return subject.cotangent(subject.outputs.join(used))

    def expected(self, subject: Subject, gradient: Vector) -> Vector:
        """What the plain gradient becomes here. It is NaN where there is none."""
        parts, gradient = subject.inputs.parts, gradient.copy()
        for at, first in self.aliases.items():
            gradient[parts[first]] += gradient[parts[at]]
        is_needed = subject.inputs.per_array([at in self.how.needed for at in subject.plain.needed])
        return np.where(is_needed & np.isfinite(subject.x), gradient, np.nan)

    def backward(self, subject: Subject, cotangent: Vector) -> Vector:
        framework, how, arrays = subject.framework, self.how, subject.inputs.arrays

        def grads(weights: Vector) -> list[Array]:
            parts = subject.outputs.split(weights)
            slots = [Slot("", self.layout(y.shape) if self.layout else None) for y in parts]
            return [framework.from_numpy(parts[at], slots[at]) for at in how.used]

        with subject.differentiating(), framework.dirty_memory() if self.is_memory_dirty else nullcontext():
            inputs = subject.variables(arrays, how.needed)
            inputs = [inputs[self.aliases.get(at, at)] for at in range(len(inputs))]
            with _may_not_arise():
                outputs, pull = framework.pullback(subject.differentiated, inputs, how)
            if len(how.needed) < len(inputs) and subject.measured is subject.differentiated:
                gaps = abs(join(list(map(framework.to_numpy, outputs))) - subject.outputs.values)
                if np.any(gaps > subject.outputs.largest(subject.outputs.values) / 16):
                    raise DoesNotArise("the function then gives other values")
            if self.after_forward:
                others = [x if slot.parameter is not None else _other(x) for x, slot in zip(arrays, subject.slots)]
                subject.differentiated(subject.variables(others))
            if self.after_backward:
                pull(grads(-0.5 * cotangent[::-1]))
            return subject.inputs.join(subject.collected(pull(grads(cotangent)), how.needed))


class DoesNotArise(BrokenRule):
    """The function itself rules a situation out: if it takes gradients of its own, say, its inputs must need one."""


@contextmanager
def _may_not_arise() -> Iterator[None]:
    try:
        yield
    except BrokenRule:
        raise
    except Exception as error:
        raise DoesNotArise(it_raises(error)) from error


def it_raises(error: BaseException) -> str:
    return f"it raises {type(error).__name__}: " + str(error).strip().split("\n")[0].split(". ")[0].rstrip(".")


def _other(x: Array) -> Array:
    """Other values that are likely to be in the domain too: a positive definite matrix stays one."""
    return np.array(np.flip(x) * 0.75, x.dtype)
