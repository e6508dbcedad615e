"""The situations that a rule meets in real training.

Finite differences confirm backward in one plain situation. In every other it must give the same, so each costs a few
passes, and no measurement.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from ...core.op import Array, Shape
from ..frameworks.base import BrokenRule, Pass, Slot
from ..frameworks.strides import Strides
from .findings import broken, failure, place
from .finite_differences import Vjp
from .kinks import Neighbourhood
from .report import Report
from .subject import OutOfEvaluations, Subject, Vector, join, norm, only, signed

_GROUPS = 8  # more inputs or outputs than this take their turns in groups
_TRIALS = 6  # of how far the plain result itself varies, before a mismatch counts

_LAYOUTS: dict[str, tuple[int, Callable[[Shape], Strides]]] = {  # each with the least rank at which it is new
    "strided `grad`, as from a slice": (1, lambda s: Strides.in_order(s, range(len(s)), step=2, offset=1)),
    "strided `grad`, as from a transpose": (2, lambda s: Strides.in_order(s, range(len(s))[::-1])),
    "strided `grad`, channels last": (3, lambda s: Strides.in_order(s, sorted(range(len(s)), key=lambda a: a == 1))),
    "broadcast `grad`, as from .sum()": (1, lambda s: Strides.in_order(s, [])),
    "broadcast `grad`, as from .sum(0)": (2, lambda s: Strides.in_order(s, range(1, len(s)))),
    "broadcast `grad`, as from .sum(-1)": (2, lambda s: Strides.in_order(s, range(len(s) - 1))),
}


@dataclass(frozen=True)
class Situation:
    """A way to call backward. By default it is the plain one."""

    name: str
    how: Pass
    layout: Callable[[Shape], Strides] | None = None  # of each `grad`
    has_zeros: bool = False
    after_backward: bool = False
    after_forward: bool = False
    may_raise: bool = False  # an error is no wrong number, and frameworks let a rule refuse these

    def cotangent(self, subject: Subject, weights: Vector) -> Vector:
        arrays = subject.outputs.split(weights * (np.arange(weights.size) % 3 == 0 if self.has_zeros else 1))
        arrays = [self.layout(y.shape).view(y) if self.layout and y.size else y for y in arrays]
        return subject.cotangent(
            subject.outputs.join([y if at in self.how.used else None for at, y in enumerate(arrays)])
        )

    def backward(self, subject: Subject, cotangent: Vector, tolerance: float) -> Vector:
        framework, how, inputs = subject.framework, self.how, subject.inputs.arrays

        def grads(weights: Vector) -> list[Array]:
            arrays = subject.outputs.split(weights)
            slots = [Slot("", self.layout(y.shape) if self.layout else None) for y in arrays]
            return [framework.from_numpy(arrays[at], slots[at]) for at in how.used]

        with subject.differentiating():
            # A function that takes gradients of its own may need them for its value.
            with _may_not_arise():
                outputs, pull = framework.pullback(subject.differentiated, subject.variables(inputs, how.needed), how)
            if len(how.needed) < len(inputs) and subject.measured is subject.differentiated:
                gaps = abs(join(list(map(framework.to_numpy, outputs))) - subject.outputs.values)
                if np.any(gaps > max(tolerance, 0.01) * subject.outputs.largest(subject.outputs.values)):
                    raise _DoesNotArise("the function then gives other values")
            if self.after_forward:
                others = [x if slot.parameter is not None else _other(x) for x, slot in zip(inputs, subject.slots)]
                subject.differentiated(subject.variables(others))
            if self.after_backward:
                pull(grads(-0.5 * cotangent[::-1]))
            return subject.inputs.join(subject.collected(pull(grads(cotangent)), how.needed))


class _DoesNotArise(BrokenRule):
    """The function itself rules a situation out."""


@contextmanager
def _may_not_arise() -> Iterator[None]:
    try:
        yield
    except BrokenRule:
        raise
    except Exception as error:
        raise _DoesNotArise(_raises(error)) from error


def _other(x: Array) -> Array:
    """Other values that are likely to be in the domain too: a positive definite matrix stays one."""
    return np.array(np.flip(x) * 0.75, x.dtype)


def _turns(names: Sequence[str]) -> Iterator[tuple[str, Sequence[int]]]:
    """Each of several alone, and among a few, all but each."""
    everyone = range(len(names))
    turns: list[Sequence[int]] = [everyone[start::_GROUPS] for start in everyone[:_GROUPS]] if len(names) > 1 else []
    turns += [[at for at in everyone if at != out] for out in everyone] if 2 < len(names) <= 4 else []
    return ((" and ".join(names[at] for at in turn), turn) for turn in turns)


def situations(subject: Subject, needs: Sequence[tuple[str, Sequence[int]]]) -> Iterator[Situation]:
    features, how = subject.framework.features, subject.plain._replace(watched=True)
    if "strides" in features:
        rank = max((y.ndim for y in subject.outputs.arrays if y.size > 1), default=0)
        yield from (Situation(f"a {name}", how, layout) for name, (least, layout) in _LAYOUTS.items() if rank >= least)
    if subject.outputs.values.size > 1:
        yield Situation("a `grad` with zeros", how, has_zeros=True)
    for names, used in _turns(subject.outputs.names):
        yield Situation(f"a gradient for {names} alone, and none for the other outputs", how._replace(used=used))
    for names, needed in needs:
        yield Situation(f"only {names} needing a gradient", how._replace(needed=needed))
    yield Situation("a second backward pass", how._replace(retained=True), after_backward=True, may_raise=True)
    if "tape" in features:
        yield Situation("create_graph=True", how._replace(recorded=True), may_raise=True)
        yield Situation("another call between forward and backward", how, after_forward=True, may_raise=True)


class Rehearsal:
    """A subject, put through the situations."""

    def __init__(self, subject: Subject, rng: np.random.Generator) -> None:
        self._subject, self._rng, self._near = subject, rng, Neighbourhood(subject, rng)
        # Positive, so that the values in a finding have the signs of the derivatives.
        self._weights = subject.cotangent(abs(signed(rng, subject.outputs.values.size)))
        eps = np.max(np.concatenate([subject.inputs.eps, subject.outputs.eps]), initial=0)
        self._tolerance = max(float(np.clip(64 * eps, 2e-5, max(4 * eps, 1e-3))), 8 * subject.noise)
        self._plain = np.zeros(0)  # the gradient for those weights, from the first pass
        self.skipped: dict[str, str] = {}

    def first_pass(self) -> Report | None:
        """The failure of a rule that writes to what it is handed, or that computes another function."""
        subject, how = self._subject, self._subject.plain._replace(watched=True)
        with subject.differentiating():
            inputs = subject.variables(subject.inputs.arrays)
            outputs, pull = subject.framework.pullback(subject.differentiated, inputs, how)
            values = join(list(map(subject.framework.to_numpy, outputs)))
            self._plain = subject.inputs.join(subject.collected(pull(subject.grads(self._weights)), how.needed))
        return self._other_value(values) if "forward rule" in subject.framework.features else None

    def _other_value(self, found: Vector) -> Report | None:
        subject = self._subject

        def value(x: Vector) -> Vector:
            return join(subject.run(subject.inputs.split(x), subject.differentiated))

        expected = subject.outputs.values if subject.measured is subject.differentiated else value(subject.x)
        allowed = self._tolerance * subject.outputs.largest(expected)
        if (at := _mismatch(found, expected, allowed, lambda: value(self._near.point(0.85)))) is None:
            return None
        message = f"the forward rule gives another value than the function: {subject.outputs.label(at)} is "
        return Report("fail", message + f"{expected[at]:.7g}, but {found[at]:.7g} when it is differentiated")

    def run(self) -> Report | None:
        """The first failure."""
        subject = self._subject
        needs = list(_turns(subject.inputs.names))
        with suppress(OutOfEvaluations), subject.framework.isolated():
            if needs and not subject.framework.knows_needs(
                subject.differentiated, subject.variables(subject.inputs.arrays)
            ):
                needs = []
        trials: list[tuple[str, bool, Callable[[], Report | None]]]
        trials = [(each.name, each.may_raise, partial(self._backward, each)) for each in situations(subject, needs)]
        if "forward mode" in subject.framework.features:
            trials.append(("forward mode", True, partial(self._forward_mode, needs)))
        for name, may_raise, trial in trials:
            try:
                with warnings.catch_warnings(action="ignore"):  # of calls that the user has not made
                    if (report := trial()) is not None:
                        return report
            except OutOfEvaluations:
                self.skipped[name] = "max_evaluations ran out"
            except _DoesNotArise as error:
                self.skipped[name] = str(error)
            except BrokenRule as error:
                if not (may_raise and error.__cause__):
                    report = broken(subject, error)
                    return Report("fail", f"with {name}, {report.message}", input=report.input)
                self.skipped[name] = _raises(error.__cause__)
        return None

    def _backward(self, situation: Situation) -> Report | None:
        subject, u = self._subject, situation.cotangent(self._subject, self._weights)
        is_needed = subject.inputs.per_array([at in situation.how.needed for at in subject.plain.needed])
        # With other inputs needed, another forward kernel may run, which rounds otherwise or breaks ties otherwise.
        is_same_forward = is_needed.all() and not situation.how.recorded

        def by_linearity(x: Vector) -> tuple[Vector, Vector]:
            """Backward has been confirmed for random cotangents only, so write this one as a difference of two."""
            other = subject.cotangent(signed(self._rng, u.size) * np.where(u == 0, 2.0**-10, u / 4))
            both = subject.backward(x, u + other)
            return both - subject.backward(x, other), both

        def again() -> Vector:
            return by_linearity(subject.x if is_same_forward else self._near.point(0.85))[0]

        found = situation.backward(subject, u, self._tolerance)
        expected, size = (self._plain, self._plain) if np.array_equal(u, self._weights) else by_linearity(subject.x)
        expected = np.where(is_needed & np.isfinite(subject.x), expected, np.nan)
        if (at := _mismatch(found, expected, self._tolerance * subject.inputs.largest(size), again)) is None:
            return None
        unit, what = (u[0], "") if u.size == 1 else (1, ", for the same random `grad`,")
        analytic, right = found[at] / unit + 0.0, expected[at] / unit + 0.0
        message = f"wrong gradient for {place(subject, subject.x, at)} with {situation.name}: backward gives "
        message += f"{analytic:.7g}, but otherwise{what} the right {right:.7g}."
        return failure(subject, at, message, analytic, right, self._tolerance)

    def _forward_mode(self, needs: Sequence[tuple[str, Sequence[int]]]) -> Report | None:
        subject = self._subject
        vjp = Vjp(subject, subject.x, signed(self._rng, self._weights.size), self._rng)
        direction = subject.scales(subject.x)[1] * signed(self._rng, subject.x.size) * np.isfinite(vjp.gradient)
        direction, gradient = subject.inputs.rounded(direction), np.nan_to_num(vjp.gradient)
        for names, moving in [("", subject.plain.needed), *needs]:
            v = direction * subject.inputs.per_array([at in moving for at in subject.plain.needed])
            terms = self._pushed(v, moving) * vjp.cotangent
            gap = abs(terms.sum() - gradient @ v)
            allowed = self._tolerance * (norm(gradient * v) + norm(terms)) + 4 * norm(np.nan_to_num(vjp.noise) * v)
            if not gap <= allowed:
                nearby = [subject.backward(self._near.point(0.85), vjp.cotangent) for _ in range(_TRIALS)]
                slack = np.nan_to_num(np.fmax.reduce(abs(nearby - gradient))) * v
                if not gap <= allowed + 4 * norm(slack):
                    name = f"forward mode (jvp), with a tangent for {names} only" if names else "forward mode (jvp)"
                    return self._wrong_tangent(name, np.where(abs(slack) > gap / 4, 0, v), moving, vjp)
        return None

    def _pushed(self, direction: Vector, moving: Sequence[int]) -> Vector:
        subject, framework, arrays = self._subject, self._subject.framework, self._subject.inputs.split(direction)
        tangents = {at: framework.from_numpy(arrays[at], Slot("", device=subject.slots[at].device)) for at in moving}
        with subject.differentiating():
            found = framework.pushforward(subject.differentiated, subject.variables(subject.inputs.arrays), tangents)
            pushed = subject.outputs.join([None if each is None else framework.to_numpy(each) for each in found])
        return np.where(np.isfinite(subject.outputs.values), pushed, 0)

    def _wrong_tangent(self, name: str, direction: Vector, moving: Sequence[int], vjp: Vjp) -> Report:
        """Bisect the inputs, then the outputs, for one derivative to quote."""
        subject, u = self._subject, vjp.cotangent

        def worst(candidates: Vector, gap: Callable[[Vector], float]) -> int:
            while candidates.size > 1:
                candidates = max(
                    np.array_split(candidates, 2), key=lambda half: np.nan_to_num(abs(gap(half)), nan=np.inf)
                )
            return int(candidates[0]) if candidates.size else 0

        def input_gap(half: Vector) -> float:
            return float(self._pushed(only(direction, half), moving) @ u - vjp.gradient[half] @ direction[half])

        at = worst(np.flatnonzero(direction), input_gap)
        column = self._pushed(only(np.ones_like(direction), at), moving)
        out = worst(
            np.flatnonzero(u), lambda half: column[half] @ u[half] - subject.backward(subject.x, only(u, half))[at]
        )
        right = subject.backward(subject.x, only(np.ones_like(u), out))[at] + 0.0
        message = (
            f"wrong derivative for {place(subject, subject.x, at)} in {name}: that of {subject.outputs.label(out)} "
        )
        message += f"comes out as {column[out] + 0.0:.7g}, but backward gives the right {right:.7g}."
        return failure(subject, at, message, column[out], right, self._tolerance)


def _mismatch(found: Vector, expected: Vector, allowed: Vector, again: Callable[[], Vector]) -> int | None:
    """The worst element that differs by more than is allowed, and by more than the expected one does from itself."""
    gaps = np.where(np.isfinite(expected), np.nan_to_num(abs(found - expected), nan=np.inf), 0)
    if (gaps > allowed).any():
        spread = np.nan_to_num(np.fmax.reduce([abs(again() - expected) for _ in range(_TRIALS)]))
        allowed = allowed + 8 * spread
    return int(np.argmax(gaps - allowed)) if (gaps > allowed).any() else None


def _raises(error: BaseException) -> str:
    return f"it raises {type(error).__name__}: " + str(error).strip().split("\n")[0].split(". ")[0].rstrip(".")
