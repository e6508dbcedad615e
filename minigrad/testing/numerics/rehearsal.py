"""Putting a rule through the situations.

Finite differences confirm backward in one plain situation. In every other it must give the same, so each costs a few
passes, and no measurement.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial

import numpy as np

from ..frameworks.base import BrokenRule
from .findings import broken, failure, place
from .kinks import Neighbourhood
from .report import Report
from .situations import DoesNotArise, Situation, Turn, it_raises, situations, turns
from .subject import OutOfEvaluations, Subject, Vector, join, signed
from .tangents import wrong_tangent

_TRIALS = 6  # of how far the plain result itself varies, before a mismatch counts


class Rehearsal:
    def __init__(self, subject: Subject, rng: np.random.Generator) -> None:
        self._subject, self._rng, self._near = subject, rng, Neighbourhood(subject, rng)
        # Positive, so that the values in a finding have the signs of the derivatives.
        self._weights = subject.cotangent(abs(signed(rng, subject.outputs.values.size)))
        self._tolerance = max(float(np.clip(64 * subject.eps, 2e-5, max(4 * subject.eps, 1e-3))), 8 * subject.noise)
        self._plain = np.zeros(0)  # the gradient for those weights, from the first pass
        self.skipped: dict[str, str] = {}

    def first_pass(self) -> Report | None:
        """The failure of a rule that writes to what it is handed, reads stale memory, or computes another function."""
        subject, how = self._subject, self._subject.plain._replace(watched=True)
        with subject.differentiating():
            inputs = subject.variables(subject.inputs.arrays)
            outputs, pull = subject.framework.pullback(subject.differentiated, inputs, how)
            values = join(list(map(subject.framework.to_numpy, outputs)))
            self._plain = subject.inputs.join(subject.collected(pull(subject.grads(self._weights)), how.needed))
        if "immutable" in subject.framework.features:
            return self._other_value(values)
        return None if subject.is_metered else self._attempt(*self._dirty_memory())

    def run(self) -> Report | None:
        """The first failure in any other situation."""
        return next((report for trial in self._trials() if (report := self._attempt(*trial)) is not None), None)

    def _trials(self) -> Iterator[tuple[str, bool, Callable[[], Report | None]]]:
        """Each with its name, and whether it may raise."""
        subject, needs = self._subject, self._needs()
        yield from ((each.name, each.may_raise, partial(self._backward, each)) for each in situations(subject, needs))
        if subject.is_metered and "immutable" not in subject.framework.features:
            yield self._dirty_memory()
        if subject.grads_start is not None:
            yield "zeros in the `grad` of the first pass", False, self._zeros_in_first_grad
        if "forward mode" in subject.framework.features:
            yield "forward mode", True, partial(wrong_tangent, subject, needs, self._tolerance, self._rng)

    def _needs(self) -> list[Turn]:
        subject = self._subject
        if subject.grads_start is not None or not (needs := turns(subject.inputs.names)):
            return []
        with suppress(OutOfEvaluations), subject.framework.isolated():
            if not subject.framework.knows_needs(subject.differentiated, subject.variables(subject.inputs.arrays)):
                return []
        return needs

    def _attempt(self, name: str, may_raise: bool, trial: Callable[[], Report | None]) -> Report | None:
        try:
            with warnings.catch_warnings(action="ignore"):  # of calls that the user has not made
                return trial()
        except OutOfEvaluations:
            self.skipped[name] = "max_evaluations ran out"
        except DoesNotArise as error:
            self.skipped[name] = str(error)
        except BrokenRule as error:
            if not (may_raise and error.__cause__):
                report = broken(self._subject, error)
                return Report("fail", f"with {name}, {report.message}", input=report.input)
            self.skipped[name] = it_raises(error.__cause__)
        return None

    def _backward(self, situation: Situation) -> Report | None:
        subject, u = self._subject, situation.cotangent(self._subject, self._weights)
        # Otherwise another forward kernel may run, which rounds differently or breaks ties differently.
        is_same_forward = situation.how.needed == subject.plain.needed and not situation.how.recorded

        def by_linearity(x: Vector) -> tuple[Vector, Vector]:
            """Backward has been confirmed for random cotangents only, so write this one as a difference of two."""
            other = subject.cotangent(signed(self._rng, u.size) * np.where(u == 0, 2.0**-10, u / 4))
            both = subject.backward(x, u + other)
            return both - subject.backward(x, other), both

        def again() -> Vector:
            return situation.expected(
                subject, by_linearity(subject.x if is_same_forward else self._near.point(0.85))[0]
            )

        found = situation.backward(subject, u)
        if np.array_equal(u, self._weights):
            plain = size = self._plain
        elif u.all():  # the first pass serves as one of the two
            plain, size = (both := subject.backward(subject.x, u + self._weights)) - self._plain, both
        else:
            plain, size = by_linearity(subject.x)
        expected = situation.expected(subject, plain)
        if (
            at := _mismatch(found, expected, self._tolerance * subject.inputs.largest(size) + self._unseen, again)
        ) is None:
            return None
        unit, what = (u[0] or 1, "") if u.size == 1 else (1, ", for the same `grad`,")
        analytic, right = found[at] / unit + 0.0, expected[at] / unit + 0.0
        message = f"wrong gradient for {place(subject, subject.x, at)} with {situation.name}: backward gives "
        message += f"{analytic:.7g}, but otherwise{what} {right:.7g}."
        return failure(subject, at, message, analytic, right, self._tolerance)

    @cached_property
    def _unseen(self) -> Vector:
        """A gradient too small to move any output. Where a function saturates, such a one is all rounding error."""
        outputs = self._subject.outputs
        roundings = (outputs.eps * outputs.largest(outputs.values))[outputs.values != 0]
        return np.asarray((roundings.min() if roundings.size else 0) / 16 / self._subject.scales(self._subject.x)[2])

    def _dirty_memory(self) -> tuple[str, bool, Callable[[], Report | None]]:
        subject = self._subject
        situation = Situation("NaN in memory that is not initialized", subject.plain, is_memory_dirty=True)

        def trial() -> Report | None:
            report = self._new_nan(subject.x, situation.backward(subject, self._weights), situation.name)
            return report if report is None else report._adding("Look for `empty` where `zeros` is needed.")

        return situation.name, True, trial

    def _zeros_in_first_grad(self) -> Report | None:
        x = self._subject.x.copy()
        x[self._subject.grads_start :: 2] = 0
        return self._new_nan(x, self._subject.backward(x, self._weights), "zeros in the `grad` of the first pass")

    def _new_nan(self, x: Vector, gradient: Vector, name: str) -> Report | None:
        if not (new := np.flatnonzero(np.isnan(gradient) & np.isfinite(self._plain))).size:
            return None
        message = f"backward gives NaN for {place(self._subject, x, new[0])} with {name}."
        return failure(self._subject, int(new[0]), message, np.nan, self._plain[new[0]], np.inf)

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


def _mismatch(found: Vector, expected: Vector, allowed: Vector, again: Callable[[], Vector]) -> int | None:
    """The worst element that differs by more than is allowed, and by more than the expected one does from itself."""
    gaps = np.where(np.isfinite(expected), np.nan_to_num(abs(found - expected), nan=np.inf), 0)
    if (gaps > allowed).any():
        allowed = allowed + 8 * np.nan_to_num(np.fmax.reduce([abs(again() - expected) for _ in range(_TRIALS)]))
    return int(np.argmax(gaps - allowed)) if (gaps > allowed).any() else None
