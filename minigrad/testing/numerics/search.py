"""Choosing the lines and cotangents along which to look for an error, and giving the verdict."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from .findings import at_kink, broken, not_finite, wrong_derivative
from .finite_differences import Derivative, Line, Vjp
from .kinks import Neighbourhood
from .report import BrokenBackward, Report
from .subject import Subject, Vector, join, norm, signed

# A pass rules out an error of 10%, or of 0.1% if everything is float64.
_NEEDED, _NEEDED_IN_FLOAT64 = 0.08, 0.0008
_REPEATS = 40  # a function may differ only now and then


def why_uncheckable(subject: Subject) -> str | None:
    """Why finite differences can say nothing about this function, if so."""
    y = subject.outputs.values
    if not subject.outputs.arrays:
        return "the function returns no floats, so there is no gradient to check"
    if y.size and not np.isfinite(y).any():
        return "every output is NaN or infinite at these inputs"
    if not all(np.array_equal(join(subject.run()), y, equal_nan=True) for _ in range(_REPEATS)):
        return (
            "the function is not repeatable: the same inputs gave different results. Draw random numbers from "
            "mg.random or from a generator seeded inside the function, and keep any other state in tensors"
        )
    return None


def _erratic_backward(subject: Subject) -> str | None:
    """Why the backward pass is not repeatable, if so: its scatter would pass for rounding, and excuse any error."""
    u = signed(np.random.default_rng(0), subject.outputs.values.size)
    first, *others = np.nan_to_num([subject.backward(subject.x, u) for _ in range(4)], posinf=0, neginf=0)
    for name, part in zip(subject.inputs.names, subject.inputs.parts):
        allowed = norm(first[part] * np.sqrt(subject.inputs.eps[part].clip(2.0**-23)))  # a parallel sum varies a little
        if any(norm(other[part] - first[part]) > allowed for other in others):
            return f"the backward pass is not repeatable: the same inputs gave different gradients for {name}"
    return None


def check(subject: Subject, rng: np.random.Generator, *, explain: bool = True) -> Report:
    """The verdict on the subject's first derivative."""
    try:
        if reason := why_uncheckable(subject) or _erratic_backward(subject):
            return Report("inconclusive", reason)
        report = _around_kinks(subject, rng, explain)
    except BrokenBackward as error:
        return broken(subject, error)
    return (_in_float64(subject, rng) or report) if report.verdict == "inconclusive" else report


def _around_kinks(subject: Subject, rng: np.random.Generator, explain: bool) -> Report:
    survey = Survey(subject, subject.x, rng, explain)
    report = survey.run()
    if report.verdict == "fail" or not survey.bent or (report.verdict == "inconclusive" and report.index is not None):
        return report
    near = Neighbourhood(subject, rng)
    if outlier := near.outlier(survey.vjps[0]):
        ones = Vjp(subject, subject.x, np.ones_like(subject.outputs.values), rng)  # its numbers are easier to read
        plain = near.outlier(ones) if explain else None
        return at_kink(subject, plain, ones) if plain else at_kink(subject, outlier, survey.vjps[0])
    x = near.point(0.25)
    if (report and not near.is_at_kink(survey.vjps[0])) or not np.isfinite(subject.forward(x)).all():
        return report
    beside = Survey(subject, x, rng, explain).run()
    if beside.verdict == "fail":
        return replace(beside, message=beside.message + "\nThese values are from just beside a kink in the inputs.")
    return min(report, beside, key=lambda each: each.resolution)


def _in_float64(subject: Subject, rng: np.random.Generator) -> Report | None:
    """A pass, if the function is right when given wider inputs, and its gradient is much the same there."""
    with suppress(Exception):  # it need not accept them
        wide = subject.widened()
        if not np.array_equal(wide.inputs.eps, subject.inputs.eps):
            survey = Survey(wide, wide.x, rng, explain=False)
            u, exact = survey.vjps[0].cotangent, survey.vjps[0].gradient
            error = subject.backward(subject.x, u) - exact
            gaps = [norm(error[part]) / norm(exact[part]) for part in wide.inputs.parts if not survey.vanishes(part)]
            report = check(wide, rng, explain=False)
            if report.verdict != "fail" and (total := report.resolution + max(gaps, default=0)) < _NEEDED:
                return _passed(total)
    return None


def _passed(resolution: float) -> Report:
    detail = f"a relative error of {resolution:.0e} would have shown" if resolution else "both are zero"
    return Report("pass", f"the gradient agrees with finite differences; {detail}", resolution)


def _second_opinion(line: Line, vjp: Vjp) -> tuple[Line, Derivative]:
    """Measure a narrow miss again. A real error shows with other rounding too, or better in half of the elements."""
    is_odd = np.cumsum(line.direction != 0) % 2
    for share in (is_odd, 1 - is_odd, 1):
        again = Line(line.subject, line.x, 0.85 * share * line.direction)
        if (derivative := again.compare(vjp)).is_wrong:
            break
    return again, derivative


class Survey:
    """A search for errors at one point, input by input."""

    def __init__(self, subject: Subject, x: Vector, rng: np.random.Generator, explain: bool) -> None:
        self._subject, self._x, self._rng, self._explain = subject, x, rng, explain
        self._scales = subject.scales(x)
        self.bent = False  # whether a kink may be near
        eps = np.max(np.concatenate([subject.inputs.eps, subject.outputs.eps]), initial=0)
        self._needed = _NEEDED_IN_FLOAT64 if eps < 1e-10 else _NEEDED
        self._range = 16.0 if eps > 1e-4 else 1e9 if eps > 1e-10 else 1e70  # of weights that will not overflow
        # Both signs and a large size, for a rule may mistreat the gradient that it is given.
        u = signed(rng, subject.outputs.values.size)
        self.vjps = [self._vjp(u), self._vjp(-min(self._range, 1000) * np.sign(u) * abs(signed(rng, u.size)))]

    def _vjp(self, cotangent: Vector) -> Vjp:
        return Vjp(self._subject, self._x, cotangent, self._rng)

    def run(self) -> Report:
        inputs, worst, weakest = self._subject.inputs, 0.0, None
        if not np.isfinite(self.vjps[0].gradient[np.isfinite(self._x)]).all():
            return not_finite(self._subject, self._x, self.vjps[0])
        for name, part in zip(inputs.names, inputs.parts):
            resolution, measured = math.inf, False
            for line, vjp, derivative in self._comparisons(part):
                if derivative.tolerance < derivative.gap < 2 * derivative.tolerance:
                    line, derivative = _second_opinion(line, vjp)
                if derivative.is_wrong:
                    report = Report("fail", "the gradient is wrong", derivative.tolerance / derivative.gap, name)
                    return wrong_derivative(line, vjp, derivative) if self._explain else report
                self.bent |= derivative.bent
                resolution = min(resolution, derivative.resolution)
                measured = measured or derivative.tolerance < math.inf
            if resolution > self._needed and self.vanishes(part) and (measured or part.start == part.stop):
                continue
            if resolution > worst:
                worst, weakest = resolution, name
        if worst <= self._needed:
            return _passed(worst)
        seen = f"an error below {worst:.1%} would not show" if worst < 1 else "its derivative cannot be measured"
        advice = "The function is too flat, noisy or jumpy here; try other inputs or a wider type"
        return Report("inconclusive", f"nothing wrong was found, but for {weakest} {seen}. {advice}", worst, weakest)

    def vanishes(self, part: slice) -> bool:
        """Whether this input's gradient is zero but for rounding, so that no error is small relative to it."""
        vjps = [self._vjp(signed(self._rng, self._subject.outputs.values.size)) for _ in range(6)]
        return sum(norm(vjp.gradient[part]) - 4 * norm(vjp.noise[part]) for vjp in vjps) <= 0

    def _line(self, part: slice, direction: Vector) -> Line:
        whole = np.zeros_like(self._x)
        whole[part] = direction[part]
        return Line(self._subject, self._x, np.where(np.isfinite(self._x), whole, 0))

    def _comparisons(self, part: slice) -> Iterator[tuple[Line, Vjp, Derivative]]:
        if part.start == part.stop:
            return
        own, typical, unit = self._scales
        vjps = [vjp for vjp in self.vjps if np.isfinite(vjp.gradient[part][own[part] > 0]).all()]
        # Random directions reveal a single wrong element as well as many.
        for scale in (own, typical):
            if scale[part].any():
                line = self._line(part, scale * signed(self._rng, scale.size))
                balanced = self._balanced(line)
                yield from ((line, vjp, line.compare(vjp)) for vjp in [*vjps, *balanced])
        if typical[part].any():
            chosen = part.start + self._rng.choice(np.flatnonzero(own[part] >= np.median(own[part])))
            line = self._line(slice(chosen, chosen + 1), typical)
            largest_term = np.max(abs(self.vjps[0].gradient * typical)[part], where=typical[part] > 0, initial=0)
            yield line, self.vjps[0], line.compare_through_stairs(self.vjps[0]).allowing_for_solver(largest_term)
        # Along the gradient the signal is strongest, so a wrong factor shows best.
        for vjp in [self.vjps[0], *balanced] if typical[part].any() else []:
            for scale in (typical, own, unit):
                draws = scale * signed(self._rng, scale.size)
                line = self._line(part, np.where(vjp.gradient == 0, draws, np.copysign(draws, vjp.gradient)))
                yield line, vjp, (derivative := line.compare(vjp, self._needed / 20))
                if derivative.resolution <= self._needed:
                    return

    def _balanced(self, line: Line) -> list[Vjp]:
        """A cotangent under which small outputs count as much as large ones, if they differ much."""
        changes = abs(np.concatenate([line.above, line.below, line.center[None]]))
        sizes = np.max(changes, axis=0, where=np.isfinite(changes), initial=0)
        if not sizes.any() or sizes.max() < 16 * sizes[sizes > 0].min():
            return []
        weights = np.where(sizes > 0, np.median(sizes[sizes > 0]) / sizes, 1).clip(1 / self._range, self._range)
        vjp = self._vjp(weights * signed(self._rng, weights.size))
        return [vjp] if np.isfinite(vjp.gradient[np.isfinite(self._x)]).all() else []
