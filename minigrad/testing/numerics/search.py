"""Choosing the lines and cotangents along which to look for an error, and giving the verdict."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from .edges import inward, one_sided
from .findings import at_edge, at_kink, not_finite, place, suspect, undecided, wrong_derivative
from .finite_differences import Derivative, Line, Vjp, noise_floor
from .kinks import Neighbourhood
from .report import Report
from .subject import OutOfEvaluations, Subject, Vector, norm, only, signed

# A pass rules out an error of 10%, or of 0.1% if everything is float64.
_NEEDED, _NEEDED_IN_FLOAT64 = 0.08, 0.0008
_OVERREACHES = 16


def needed_resolution(subject: Subject) -> float:
    return _NEEDED_IN_FLOAT64 if subject.eps < 1e-10 and not subject.noise else _NEEDED


def search(subject: Subject, rng: np.random.Generator, *, explain: bool = True) -> Report:
    """The verdict of finite differences on the subject's first derivative."""
    report = _around_kinks(subject, rng, explain)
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
        return beside._adding("These values are from just beside a kink in the inputs.")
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
            report = search(wide, rng, explain=False)
            if report.verdict != "fail" and (total := report.resolution + max(gaps, default=0)) < _NEEDED:
                return passed(total)
    return None


def passed(resolution: float) -> Report:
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


def _without_overreach(line: Line, vjp: Vjp, derivative: Derivative) -> tuple[Line, Derivative]:
    """Measure again if the suspect is a small element that has leapt over many jumps, and is right at its own scale."""
    subject, x = line.subject, line.x
    for _ in range(_OVERREACHES):
        if not derivative.is_wrong or not np.any(is_small := (x != 0) & (4 * abs(x) < abs(line.direction))):
            break
        if not is_small[at := suspect(line, vjp, derivative.step)]:
            break
        far, near = [Line(subject, x, only(each, at)).compare(vjp) for each in (line.direction, x)]
        is_clear = near.tolerance / abs(x[at]) < far.gap / abs(line.direction[at]) / 2
        is_at_jump = near.noise > 1000 * noise_floor(subject, line.center, vjp.cotangent)
        if near.is_wrong or not (is_clear or is_at_jump):
            break
        line = Line(subject, x, line.direction - only(line.direction - x * is_clear, at))
        derivative = line.compare(vjp)
    return line, derivative


class Survey:
    """A search for errors at one point, input by input."""

    def __init__(self, subject: Subject, x: Vector, rng: np.random.Generator, explain: bool) -> None:
        self._subject, self._x, self._rng, self._explain = subject, x, rng, explain
        # An element at the edge of the domain can move only inward, and one that is NaN here cannot move at all.
        self._inward = inward(subject, x)
        self._scales = [np.where(self._inward == 0, scale, 0) for scale in subject.scales(x)]
        self._left_domain: set[int] = set()  # the first elements of the inputs for which a random line did
        self.bent = False  # whether a kink may be near
        eps = subject.eps
        self._needed = needed_resolution(subject)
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
            if np.nan_to_num(self._inward[part]).any():
                if isinstance(found := self._at_edges(part), Report):
                    return found
                resolution, measured = found, True
            for line, vjp, derivative in self._comparisons(part):
                if derivative.tolerance < derivative.gap < 2 * derivative.tolerance:
                    line, derivative = _second_opinion(line, vjp)
                if derivative.is_wrong:
                    line, derivative = _without_overreach(line, vjp, derivative)
                if derivative.is_wrong:
                    report = Report("fail", "the gradient is wrong", derivative.tolerance / derivative.gap, name)
                    with suppress(OutOfEvaluations):
                        return wrong_derivative(line, vjp, derivative) if self._explain else report
                    return replace(report, message=f"the gradient of {name} is wrong")
                self.bent |= derivative.bent
                resolution = min(resolution, derivative.resolution)
                measured = measured or derivative.tolerance < math.inf
            if part.start in self._left_domain:
                resolution = math.inf
            elif (
                resolution > self._needed and self.vanishes(part) and (measured or not np.isfinite(self._x[part]).any())
            ):
                continue
            if resolution > worst:
                worst, weakest = resolution, name
        if np.isnan(self._inward).any():
            stuck = int(np.argmax(np.isnan(self._inward)))
            message = f"the function has no value on either side of {place(self._subject, self._x, stuck)}. "
            return undecided(self._subject, stuck, message + "If the input must keep to a manifold, pass `project=`")
        if worst <= self._needed:
            return passed(worst)
        seen = f"an error below {worst:.1%} would not show" if worst < 1 else "its derivative cannot be measured"
        advice = "The function is too flat, noisy or jumpy here; try other inputs or a wider type"
        return Report("inconclusive", f"nothing wrong was found, but for {weakest} {seen}. {advice}", worst, weakest)

    def _at_edges(self, part: slice) -> Report | float:
        """A finding about the elements that can move one way only, or else the resolution for them."""
        subject, vjp, typical = self._subject, self.vjps[0], self._subject.scales(self._x)[1]
        direction = only(np.nan_to_num(self._inward) * typical * abs(signed(self._rng, typical.size)), part)
        slope, terms = one_sided(subject, self._x, direction, vjp.cotangent), np.nan_to_num(vjp.gradient) * direction
        gap, allowed = (
            abs(slope.value - terms.sum()),
            slope.error + max(2e-5, 4 * subject.inputs.eps[part][0]) * norm(terms),
        )
        if slope.is_infinite or (gap > allowed and abs(slope.secant - slope.value) < abs(slope.secant - terms.sum())):
            return at_edge(subject, self._x, direction, vjp)
        # The derivative is often 0 at an edge, so the error is relative to the slope further in too.
        size = max(abs(terms.sum()), norm(np.nan_to_num(vjp.gradient * typical)[part]), slope.span)
        if not gap + allowed <= size / 4:
            element = int(np.argmax(abs(direction)))
            message = f"the derivative cannot be measured for {place(subject, self._x, element)}, at the edge of the "
            return undecided(subject, element, message + "function's domain; try other inputs or a wider type")
        return math.inf if self._scales[1][part].any() else min((gap + allowed) / (size or 1), self._needed)

    def vanishes(self, part: slice) -> bool:
        """Whether this input's gradient is zero but for rounding, so that no error is small relative to it."""
        vjps = [self._vjp(signed(self._rng, self._subject.outputs.values.size)) for _ in range(6)]
        return sum(norm(vjp.gradient[part]) - 4 * norm(vjp.noise[part]) for vjp in vjps) <= 0

    def _line(self, part: slice, direction: Vector, shortest: float = 0.0) -> Line:
        whole = np.zeros_like(self._x)
        whole[part] = direction[part]
        return Line(self._subject, self._x, np.where(np.isfinite(self._x), whole, 0), shortest)

    def _comparisons(self, part: slice) -> Iterator[tuple[Line, Vjp, Derivative]]:
        own, typical, unit = self._scales
        vjps = [vjp for vjp in self.vjps if np.isfinite(vjp.gradient[part][own[part] > 0]).all()]
        # Random directions reveal a single wrong element as well as many.
        for scale in (own, typical):
            if scale[part].any():
                line = self._line(part, scale * signed(self._rng, scale.size))
                balanced = self._balanced(line)
                yield from ((line, vjp, line.compare(vjp)) for vjp in [*vjps, *balanced])
                if scale is own and line.leaves_domain:
                    self._left_domain.add(part.start)
        if (zeros := (own == 0) & (typical > 0))[part].any() and vjps:
            yield from self._at_zeros(part, zeros, line.compare(vjps[-1]), vjps[-1])
        if typical[part].any():
            chosen = part.start + self._rng.choice(
                np.flatnonzero((own[part] >= np.median(own[part])) & (typical[part] > 0))
            )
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

    def _at_zeros(
        self, part: slice, zeros: Vector, seen: Derivative, vjp: Vjp
    ) -> Iterator[tuple[Line, Vjp, Derivative]]:
        """Zeros are where special cases are, so they also move alone. `seen` is from the line that moved them all."""
        typical, shortest = self._scales[1], self._subject.eps**0.4
        direction = zeros * np.minimum(typical, 1) * signed(np.random.default_rng(part.start), zeros.size)
        # A formula that cancels near 0, as sin(x) / x does, is all rounding error at the shortest steps.
        is_noisy = not seen.tolerance <= self._needed * norm(np.nan_to_num(vjp.gradient * typical)[part])
        cancels = is_noisy or seen.step < shortest / 64
        if cancels or not zeros[part].all():
            line = self._line(part, direction, shortest * cancels)
            yield line, vjp, line.compare(vjp)

    def _balanced(self, line: Line) -> list[Vjp]:
        """A cotangent under which small outputs count as much as large ones, if they differ much."""
        changes = abs(np.concatenate([line.above, line.below, line.center[None]]))
        sizes = np.max(changes, axis=0, where=np.isfinite(changes), initial=0)
        if not sizes.any() or sizes.max() < 16 * sizes[sizes > 0].min():
            return []
        weights = np.where(sizes > 0, np.median(sizes[sizes > 0]) / sizes, 1).clip(1 / self._range, self._range)
        vjp = self._vjp(weights * signed(self._rng, weights.size))
        return [vjp] if np.isfinite(vjp.gradient[np.isfinite(self._x)]).all() else []
