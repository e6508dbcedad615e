"""The slope of a function along a line, with an error bar, from a ladder of central differences."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from .report import BrokenBackward
from .subject import Subject, Vector, norm, signed

_SIGMAS = 4.0  # half the width of an error bar
_NOISY_STEPS = 4  # at so many of the smallest steps, all that departs from a straight line is noise
_SKIP = 4  # doublings between the steps that are taken first
_CLOSE = 2.0**-9  # a longer step may leap over a kink and all its effects
_FLOAT32_ROUNDING = 2e-6  # always allowed, for a backward rule may hold float32 constants or intermediates
_SOLVER_ERROR = 2e-5  # allowed too, but only relative to the largest term: a solver may stop short of its solution
_STRETCHES = 2.0 ** np.array([-40, -32, -24, -16, -10, -6, -3])  # over which coarser noise is looked for


class Pull:
    """A cotangent, and the gradient that backward gives for it."""

    def __init__(self, subject: Subject, x: Vector, cotangent: Vector, rng: np.random.Generator) -> None:
        outputs = subject.outputs
        self.cotangent = u = outputs.rounded(np.where(np.isfinite(outputs.values), cotangent, 0))
        self.gradient = subject.backward(x, u)
        # Backward is linear in the cotangent, so a second difference in that is its rounding error.
        nudge = outputs.rounded(u + u * signed(rng, u.size) / 16) - u
        self.noise = abs(
            subject.backward(x, u + nudge) - self.gradient + subject.backward(x, u - nudge) - self.gradient
        )


class Slope(NamedTuple):
    """The slope of the outputs, weighted by a cotangent, as backward gives it and as it was measured."""

    analytic: float
    numeric: float
    tolerance: float
    step: float
    noise: float
    coarse: bool = False  # whether the noise is more than the smallest steps show
    bent: bool = False  # whether the tolerance allows for a change of slope within the step

    @property
    def gap(self) -> float:
        return abs(self.analytic - self.numeric)

    @property
    def is_wrong(self) -> bool:
        return self.gap > self.tolerance

    @property
    def resolution(self) -> float:
        """The largest relative error that could be hiding in `analytic`."""
        ratio = (self.gap + self.tolerance) / abs(self.analytic) if self.analytic else math.inf
        return math.inf if math.isnan(ratio) else ratio

    def allowing_for_solver(self, largest_term: float) -> "Slope":
        """A solver's error in one element is relative to the largest in its array."""
        return self._replace(tolerance=self.tolerance + _SOLVER_ERROR * largest_term) if self.is_wrong else self

    def differs_from(self, other: "Slope") -> bool:
        return abs(self.numeric - other.numeric) > self.tolerance + other.tolerance


class Line:
    """The outputs on both sides of `x` along `direction`, at steps from the inputs' rounding up to 1/2.

    At first it has only some of the steps. Others are taken where they decide the result, and all before a failure.
    """

    def __init__(self, subject: Subject, x: Vector, direction: Vector) -> None:
        self.subject, self.x, self.direction = subject, x, direction
        self._eps = float(np.max(subject.inputs.eps[direction != 0], initial=2.0**-52))
        self._ratio = 4.0 if self._eps < 1e-10 else 2.0
        self._ladder = 0.5 / self._ratio ** np.arange(round(math.log(0.5 / self._eps, self._ratio)), -1, -1)
        self.center = subject.forward(x)
        self.steps = np.zeros(0)
        self.above = self.below = np.zeros((0, self.center.size))
        self._take([*self._ladder[: _NOISY_STEPS + 1], *self._ladder[np.log2(2 * self._ladder) % _SKIP == 0]])

    def _take(self, steps: Iterable[float]) -> bool:
        """Add these steps. Were any of them new?"""
        if new := sorted(set(steps).difference(self.steps)):
            places = np.searchsorted(self.steps, new)
            self.steps = np.insert(self.steps, places, new)
            self.above = np.insert(self.above, places, [self._change(step) for step in new], axis=0)
            self.below = np.insert(self.below, places, [self._change(-step) for step in new], axis=0)
        return bool(new)

    def _change(self, step: float) -> Vector:
        return self.subject.forward(self.x + step * self.direction) - self.center

    def measure(self, cotangent: Vector, least_noise: float = 0.0) -> tuple[float, float, float]:
        """The slope, its error bar and the step that gave it, with no regard to backward."""
        self._take(self._ladder)
        return self._settle(cotangent, max(least_noise, self._noise(cotangent)))

    def measure_through_stairs(self, cotangent: Vector) -> tuple[float, float]:
        """The slope and its error bar, where a part of the function may run in lower precision."""
        noise = self._noise(cotangent)
        slope, error, _ = self.measure(cotangent)
        for stretch, coarse in self._coarse_noises(cotangent, noise):
            other, bar, _ = self._settle(cotangent, coarse)
            if abs(other - slope) > error + bar and self._is_staircase(stretch, cotangent, noise, coarse):
                slope, error, noise = other, bar, coarse
        return slope, error

    def quotients(self, step: float) -> Vector:
        """The slope of each output at one of the steps."""
        at = np.searchsorted(self.steps, step)
        return np.asarray((self.above[at] - self.below[at]) / (2 * step))

    def compare(self, pull: Pull, wanted: float = math.inf, least_noise: float = 0.0) -> Slope:
        """Both slopes. Before they are called different, or less exact than `wanted`, other causes are tried."""
        u = pull.cotangent
        noise = max(least_noise, self._noise(u))
        slope = self._compare(pull, noise)
        if slope.is_wrong and self._take(self._ladder):
            slope = self._compare(pull, noise)
        if slope.is_wrong:
            slope = self._allowing_for_bends(slope, u)
        if slope.is_wrong or slope.resolution > wanted:
            slope = self._allowing_for_coarse_noise(slope, pull, noise)
        if slope.is_wrong and slope.numeric == 0:  # the change may have been lost in a sum such as 1 + exp(x)
            lost = _SIGMAS * norm(u * self.subject.outputs.eps) / slope.step
            slope = slope._replace(tolerance=max(slope.tolerance, min(lost, 1e-6 * norm(u))))
        return slope

    def compare_through_stairs(self, pull: Pull) -> Slope:
        """The same for one moving element, where backward may have missed a part that looks flat at small steps.

        Only fine, dense stairs count as rounding. A function such as `floor` really has no slope.
        """
        u, slope = pull.cotangent, self.compare(pull)
        if slope.is_wrong or np.array_equal(self.center, np.round(self.center)):
            return slope
        largest = self._largest_stair(u, 2.0**-7 if slope.analytic else 2.0**-10)
        for stretch, coarse in self._coarse_noises(u, slope.noise, slope.step):  # shorter ones would have shown
            other = self._compare(pull, coarse)._replace(coarse=True)
            jumps = (self._jump(end / 2, end, u) for end in stretch * np.array([1, -1, 0.5, -0.5]))
            if other.differs_from(slope) and all(max(8 * slope.noise, coarse / 4) < jump < largest for jump in jumps):
                return self._allowing_for_bends(other, u)
        return slope

    def _compare(self, pull: Pull, noise: float) -> Slope:
        moving = self.direction != 0
        v, gradient = self.direction[moving], pull.gradient[moving]
        # Rounding the inputs moves the outputs too.
        noise = max(noise, norm(gradient * self.subject.inputs.spacing(self.x)[moving]) / 3)
        numeric, error, step = self._settle(pull.cotangent, noise)
        rounding = max(_FLOAT32_ROUNDING, 2 * self._eps) * norm(gradient * v) + 2 * norm(pull.noise[moving] * v)
        rounding += _SOLVER_ERROR * np.max(abs(gradient * v), initial=0)
        return Slope(float(gradient @ v), numeric, error + rounding, step, noise)

    def _noise(self, u: Vector) -> float:
        """The standard deviation of the rounding error in the weighted outputs."""
        above, below = self.above[: _NOISY_STEPS + 1], self.below[: _NOISY_STEPS + 1]
        rise = above - below
        departures = np.concatenate([(above + below)[:-1] / 2, (rise[:-1] - rise[1:] / self._ratio) / 1.25])
        return max(_spread(departures, u), norm(u * self.subject.outputs.spacing(self.center)) / 3)

    def _settle(self, u: Vector, noise: float) -> tuple[float, float, float]:
        """Lepski's rule: go up the ladder while the error bar overlaps all before it. Gives slope, error and step."""
        slopes = (self.above - self.below) @ u / (2 * self.steps)
        bars = _SIGMAS * noise / (math.sqrt(2) * self.steps)
        overlap = np.maximum.accumulate(slopes - bars) <= np.minimum.accumulate(slopes + bars)
        usable = int(np.logical_and.accumulate(overlap & np.isfinite(slopes)).sum())
        too_long = self.steps[usable] if usable < len(self.steps) else math.inf
        if self._take(self._ladder[self._ladder < too_long][-2:]):
            return self._settle(u, noise)
        if usable < 2:
            return math.nan, math.inf, float(self.steps[0])
        at = usable - 2  # the last may be mostly curvature
        return float(slopes[at]), 1.5 * float(bars[at]), float(self.steps[at])

    def _allowing_for_bends(self, slope: Slope, u: Vector) -> Slope:
        """A difference is the mean slope over its step, so it may be off by as much as backward varies there.

        But backward may bend where the function does not, as in a special case. The shortest telling step shows that.
        """
        if (bent := self._widened_by_bend(slope, u)).is_wrong:
            return slope
        errors = 2 * _SIGMAS * slope.noise / self.steps
        if (telling := np.flatnonzero((errors < slope.gap / 32) & (self.steps < min(slope.step, _CLOSE)))).size:
            step, tolerance = float(self.steps[telling[0]]), slope.tolerance + errors[telling[0]]
            close = slope._replace(numeric=float(self.quotients(step) @ u), tolerance=tolerance, step=step)
            if close.is_wrong and (self._is_smooth(close, u) or self._widened_by_bend(close, u).is_wrong):
                return close
        return bent

    def _is_smooth(self, slope: Slope, u: Vector) -> bool:
        """Whether the function is linear within the step, in all inputs: then moves that cancel have no net effect."""
        rng = np.random.default_rng(0)
        reach = slope.step * np.maximum(abs(self.direction), self.subject.scales(self.x)[1])
        share = slope.gap / math.sqrt(np.count_nonzero(self.direction))  # along the gradient, all kinks add up
        for _ in range(4):
            a, b = reach * signed(rng, reach.size), reach * signed(rng, reach.size)
            net = sum((self.subject.forward(self.x + move) - self.center) @ u for move in (a, b, -a - b))
            if not abs(net) < share * slope.step / 12:
                return False
        return True

    def _widened_by_bend(self, slope: Slope, u: Vector) -> Slope:
        def analytic(step: float) -> float:
            try:
                return float(self.subject.backward(self.x + step * self.direction, u)[moving] @ self.direction[moving])
            except BrokenBackward:
                return math.nan

        moving = self.direction != 0
        means = [(analytic(step) + analytic(-step)) / 2 for step in slope.step * np.array([1, 0.6, 0.25])]
        bend = float(np.fmax.reduce(abs(np.array(means) - slope.analytic), initial=0))
        return slope._replace(tolerance=slope.tolerance + 1.5 * bend, bent=True)

    def _allowing_for_coarse_noise(self, slope: Slope, pull: Pull, noise: float) -> Slope:
        """A part that runs in lower precision is a staircase, which the smallest steps take for flat."""
        u, was_wrong = pull.cotangent, slope.is_wrong
        for stretch, coarse in self._coarse_noises(u, noise):
            other = self._compare(pull, coarse)._replace(coarse=True)
            if slope.is_wrong:
                is_news = not other.is_wrong or other.differs_from(slope)
                is_clear = not other.is_wrong and other.tolerance < slope.gap / 2
                # Kinks are rough too, but excuse nothing; so short of clear agreement, there must be jumps.
                is_better = is_clear or (is_news and self._is_staircase(stretch, u, slope.noise, coarse))
            else:
                is_better = other.tolerance < slope.tolerance and (was_wrong or not other.differs_from(slope))
            if is_better:
                slope = self._allowing_for_bends(other, u) if other.is_wrong else other
        return slope

    def _coarse_noises(self, u: Vector, noise: float, beyond: float = 0.0) -> Iterator[tuple[float, float]]:
        """Longer stretches beside `x` over which there is more noise, and how much: what a cubic fails to fit."""
        places = np.sqrt(np.linspace(0.01, 1, 12))  # uneven, so as not to keep step with the stairs
        unfitted = np.linalg.qr(np.vander(places, 4), "complete")[0][:, 4:]
        for stretch in _STRETCHES[max(8 * self._eps, beyond) < _STRETCHES]:
            coarse = 1.25 * _spread(unfitted.T @ np.array([self._change(stretch * place) for place in places]), u)
            if coarse > 1.5 * noise:
                yield stretch, coarse

    def _is_staircase(self, stretch: float, u: Vector, noise: float, coarse: float) -> bool:
        """Whether the function has jumps: large enough to explain the `coarse` noise, small enough to be rounding."""
        smallest = max(8 * noise, coarse / (4 * math.sqrt(np.count_nonzero(self.direction) + np.count_nonzero(u))))
        largest = self._largest_stair(u, 2.0**-5)
        return any(smallest < self._jump(end / 16, end, u) < largest for end in (stretch, -stretch))

    def _largest_stair(self, u: Vector, share: float) -> float:
        """That share of an output; or, as a small output may be a difference of larger numbers, the rounding of 1."""
        return float(np.max(abs(u) * np.maximum(share * abs(self.center), 8 * self.subject.outputs.eps)))

    def _jump(self, start: float, end: float, u: Vector) -> float:
        """Close in on the largest second difference. That of a curve or a kink fades, and that of a jump stays."""
        places = np.linspace(start, end, 5)
        values = np.array([self._change(place) @ u for place in places])
        while abs(places[1] - places[0]) > self._eps:
            at = int(np.argmax(abs(np.diff(values, 2))))
            places, (first, middle, last) = np.linspace(places[at], places[at + 2], 5), values[at : at + 3]
            values = np.array([first, self._change(places[1]) @ u, middle, self._change(places[3]) @ u, last])
        beside = [self._change(places[-1] + ulps * self._eps) @ u for ulps in range(2, 14, 2)]
        return float(np.max(abs(np.diff(values, 2))) - 4 * np.median(abs(np.diff(beside, 2))))


def _spread(samples: Vector, u: Vector) -> float:
    """The size of the weighted sum of the outputs' errors, whether they are independent or move together."""
    return max(norm(samples * u), norm(samples @ u)) / math.sqrt(len(samples))
