"""A check in some ten evaluations for each input, for when the whole search may cost too much."""

import math
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ..frameworks.base import BrokenRule
from .finite_differences import noise_floor
from .report import Report
from .search import needed_resolution, passed
from .subject import OutOfEvaluations, Subject, Vector, norm, only, signed

_LONGEST, _GROWTH = 1 / 16, 32  # of the step


class _Estimate(NamedTuple):
    analytic: float
    numeric: float
    error: float
    step: float

    @property
    def gap(self) -> float:
        return abs(self.analytic - self.numeric)


def sketch(subject: Subject, rng: np.random.Generator) -> Report:
    """Each input moves along its gradient and along a random line, by steps that suit a smooth function."""
    lines, reached = _Lines(subject, rng), dict[str, float]()
    with suppress(OutOfEvaluations):
        if lines.is_nonlinear():
            return Report("fail", "backward is not linear in the gradient that it is given: does it clip `grad`?")
        for name, part in zip(subject.inputs.names, subject.inputs.parts):
            if isinstance(found := lines.check(name, part), Report):
                return found
            reached[name] = found
    left = {name: "max_evaluations ran out" for name in subject.inputs.names if name not in reached}
    if (worst := math.inf if left else max(reached.values())) <= needed_resolution(subject):
        return passed(worst)
    seen = f"an error below {worst:.1%} would not show" if worst < 1 else "not every derivative could be measured"
    return Report("inconclusive", f"nothing wrong was found, but {seen}", worst, skipped=left)


class _Lines:
    def __init__(self, subject: Subject, rng: np.random.Generator) -> None:
        self._subject, self._rng, self._eps = subject, rng, max(subject.eps, subject.noise)
        self._u = subject.cotangent(signed(rng, subject.outputs.values.size))
        self._gradient = subject.backward(subject.x, self._u)
        self._center = np.nan_to_num(subject.outputs.values, nan=0, posinf=0, neginf=0)
        self._step = min(self._eps ** (1 / 3), _LONGEST)

    def is_nonlinear(self) -> bool:
        factor = -16 if self._subject.eps > 1e-4 else -1024  # a power of two rounds nothing
        scaled = self._subject.backward(self._subject.x, factor * self._u) / factor
        return bool(np.isfinite(scaled).all() and norm(scaled - self._gradient) > 0.1 * norm(self._gradient))

    def check(self, name: str, part: slice) -> Report | float:
        """A failure for this input, or else the resolution."""
        subject, gradient, worst = self._subject, self._gradient, 0.0
        draws = only(subject.scales(subject.x)[1] * signed(self._rng, gradient.size), part)
        along = np.where(gradient == 0, draws, np.copysign(draws, gradient))
        size = abs(float(gradient[part] @ along[part]))
        for direction in [along, draws][: part.stop - part.start]:
            best = self._best(direction, float(gradient[part] @ direction[part]), size * needed_resolution(subject))
            if best.gap > 2 * best.error and self._is_confirmed(direction, best):
                return self._failure(name, direction[part], best)
            if not best.gap <= 2 * best.error:
                return math.inf
            if best.analytic or best.numeric:
                worst = max(worst, (best.gap + best.error) / size if size else math.inf)
        return worst

    def _slopes(self, direction: Vector, step: float) -> Vector:
        """To either side."""
        changes = [self._subject.forward(self._subject.x + h * direction) - self._center for h in (step, -step)]
        return np.asarray(np.array(changes) @ self._u / [step, -step])

    def _best(self, direction: Vector, analytic: float, wanted: float) -> _Estimate:
        """Lengthen the step while that lowers an error that is too large."""

        def estimate(step: float) -> _Estimate:
            short, long = self._slopes(direction, step), self._slopes(direction, 2 * step)
            kink = abs(2 * np.diff(short)[0] - np.diff(long)[0])  # curvature cancels
            rounding = 4 * noise_floor(self._subject, self._center, self._u) / step
            error = 2 * abs(short.mean() - long.mean()) + kink + rounding + max(2e-5, 8 * self._eps) * abs(analytic)
            return _Estimate(analytic, float(short.mean()), float(error), step)

        best = estimate(self._step)
        while best.error > wanted / 2 > 0 and best.step < _LONGEST:
            if not (longer := estimate(min(_GROWTH * best.step, _LONGEST))).error < best.error:
                break
            best, self._step = longer, longer.step
        return best

    def _is_confirmed(self, direction: Vector, miss: _Estimate) -> bool:
        """At a kink or in a fast wave, backward bends within the step. A part in lower precision looks flat there."""
        subject, moving = self._subject, direction != 0
        try:
            sides = [subject.backward(subject.x + h * direction, self._u) for h in (miss.step, -miss.step)]
        except BrokenRule:
            return False
        terms = (np.array(sides) - self._gradient)[:, moving] * direction[moving]
        if not (abs(terms.sum(axis=0)).sum() < miss.gap / 2 and abs(terms.sum(axis=1)).max() < 4 * miss.gap):
            return False
        others = (self._slopes(direction, h).mean() for h in (miss.step / 3.3, min(64 * miss.step, 0.2), 1 / 32))
        return all(abs(each - miss.analytic) > miss.gap / 2 for each in others if np.isfinite(each))

    def _failure(self, name: str, direction: Vector, miss: _Estimate) -> Report:
        unit = (self._u[0] if self._u.size == 1 else 1) * (direction[0] if direction.size == 1 else 1)
        analytic, numeric, error = float(miss.analytic / unit), float(miss.numeric / unit), abs(miss.error / unit)
        message = f"wrong gradient for {name}: along a line, backward gives {analytic:.7g}, "
        message += f"but finite differences give {numeric:.7g} ± {error:.1g}."
        return Report("fail", message, error / max(abs(analytic), abs(numeric)), name, None, analytic, numeric)
