"""A directional derivative with an error bar, from a ladder of central differences."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ..frameworks.base import BrokenRule
from .subject import Subject, Vector, norm, signed

_SIGMAS = 4.0  # half the width of an error bar
_NOISY_STEPS = 4  # at so many of the smallest steps, all that departs from a straight line is noise
_SKIP = 4  # doublings between the steps that are taken first
_CLOSE = 2.0**-9  # a longer step may leap over a kink and all its effects
_FLOAT32_ROUNDING = 2e-6  # always allowed, for a backward rule may hold float32 constants or intermediates
_SOLVER_ERROR = 2e-5  # allowed too, but only relative to the largest term: a solver may stop short of its solution
_STRETCHES = 2.0 ** np.array([-40, -32, -24, -16, -10, -6, -3])  # over which coarser noise is looked for
_PLACES = np.sqrt(np.linspace(0.01, 1, 12))  # within a stretch; uneven, so as not to keep step with the stairs
_UNFITTED = np.linalg.qr(np.vander(_PLACES, 4), "complete")[0][:, 4:].T  # gives what a cubic fails to fit there


class Vjp:
    """A vector-Jacobian product: a cotangent, the gradient that backward gives for it, and its rounding noise."""

    def __init__(self, subject: Subject, x: Vector, cotangent: Vector, rng: np.random.Generator) -> None:
        outputs = subject.outputs
        self.cotangent = u = subject.cotangent(cotangent)
        self.gradient = subject.backward(x, u)
        # Backward is linear in the cotangent, so a second difference in that is its rounding error.
        nudge = outputs.rounded(u + u * signed(rng, u.size) / 16) - u
        self.noise = abs(
            subject.backward(x, u + nudge) - self.gradient + subject.backward(x, u - nudge) - self.gradient
        )


class Derivative(NamedTuple):
    """A directional derivative of the outputs weighted by a cotangent, as backward gives it and as measured."""

    analytic: float
    numeric: float
    tolerance: float
    step: float
    noise: float
    coarse: bool = False  # whether the noise is more than the smallest steps show
    bent: bool = False  # whether the tolerance allows for a change of derivative within the step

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

    def allowing_for_solver(self, largest_term: float) -> "Derivative":
        """Widen the tolerance for a solver's error, which in one element is relative to the largest in its array."""
        return self._replace(tolerance=self.tolerance + _SOLVER_ERROR * largest_term) if self.is_wrong else self

    def differs_from(self, other: "Derivative") -> bool:
        return abs(self.numeric - other.numeric) > self.tolerance + other.tolerance


class Line:
    """The outputs on both sides of `x` along `direction`, at steps from the inputs' rounding up to 1/2.

    At first it has only some of the steps. Others are taken where they decide the result, and all before a failure.
    """

    def __init__(self, subject: Subject, x: Vector, direction: Vector, shortest: float = 0.0) -> None:
        self.subject, self.x, self.direction = subject, x, direction
        self._eps = float(np.max(subject.inputs.eps[direction != 0], initial=2.0**-52))
        self._ratio = 4.0 if self._eps < 1e-10 else 2.0
        self._ladder = 0.5 / self._ratio ** np.arange(round(math.log(0.5 / self._eps, self._ratio)), -1, -1)
        self._ladder = self._ladder[
            min(np.searchsorted(self._ladder, shortest), len(self._ladder) - _NOISY_STEPS - 3) :
        ]
        self.center = subject.forward(x)
        self.steps = np.zeros(0)
        self.above = self.below = np.zeros((0, self.center.size))
        self._take([*self._ladder[: _NOISY_STEPS + 1], *self._ladder[np.log2(2 * self._ladder) % _SKIP == 0]])

    def _take(self, steps: Iterable[float]) -> bool:
        """Evaluate the function at these steps, and say whether any was new."""
        if new := sorted(set(steps).difference(self.steps)):
            places = np.searchsorted(self.steps, new)
            self.steps = np.insert(self.steps, places, new)
            self.above = np.insert(self.above, places, [self._change(step) for step in new], axis=0)
            self.below = np.insert(self.below, places, [self._change(-step) for step in new], axis=0)
        return bool(new)

    @property
    def leaves_domain(self) -> bool:
        """Whether the function has no value at some of the smallest steps, so that nothing can be measured."""
        return not np.isfinite([self.above[: _NOISY_STEPS + 1], self.below[: _NOISY_STEPS + 1]]).all()

    def _change(self, step: float) -> Vector:
        return self.subject.forward(self.x + step * self.direction) - self.center

    def measure(self, cotangent: Vector, least_noise: float = 0.0) -> tuple[float, float, float]:
        """The derivative, its error bar and the step that gave it, with no regard to backward."""
        self._take(self._ladder)
        return self._settle(cotangent, max(least_noise, self._noise(cotangent)))

    def measure_through_stairs(self, cotangent: Vector) -> tuple[float, float]:
        """The derivative and its error bar, where a part of the function may run in lower precision."""
        noise = self._noise(cotangent)
        derivative, error, _ = self.measure(cotangent)
        for stretch, coarse in self._coarse_noises(cotangent, noise):
            other, bar, _ = self._settle(cotangent, coarse)
            if abs(other - derivative) > error + bar and self._is_staircase(stretch, cotangent, noise, coarse):
                derivative, error, noise = other, bar, coarse
        return derivative, error

    def quotients(self, step: float) -> Vector:
        """The difference quotient of each output at one of the steps."""
        at = np.searchsorted(self.steps, step)
        return np.asarray((self.above[at] - self.below[at]) / (2 * step))

    def compare(self, vjp: Vjp, wanted: float = math.inf, least_noise: float = 0.0) -> Derivative:
        """Compare backward with finite differences. Before a miss, or a resolution above `wanted`, try other causes."""
        u = vjp.cotangent
        noise = max(least_noise, self._noise(u))
        derivative = self._compare(vjp, noise)
        if derivative.is_wrong and self._take(self._ladder):
            derivative = self._compare(vjp, noise)
        if derivative.is_wrong:
            derivative = self._allowing_for_bends(derivative, u)
        if derivative.is_wrong or derivative.resolution > wanted:
            derivative = self._allowing_for_coarse_noise(derivative, vjp, noise)
        if derivative.is_wrong and derivative.numeric == 0:  # the change may have been lost in a sum such as 1 + exp(x)
            lost = _SIGMAS * norm(u * self.subject.outputs.eps) / derivative.step
            derivative = derivative._replace(tolerance=max(derivative.tolerance, min(lost, 1e-6 * norm(u))))
            derivative = self._allowing_for_residue(derivative, u) if derivative.is_wrong else derivative
        return self._allowing_for_jumps(derivative, u) if derivative.is_wrong and derivative.analytic else derivative

    def _allowing_for_residue(self, derivative: Derivative, u: Vector) -> Derivative:
        """A small gradient that the inputs' last bits turn around is what rounding has left of terms that cancel."""
        if derivative.gap > math.sqrt(self._eps) * norm(u) * norm(self.direction):
            return derivative
        rng, moving = np.random.default_rng(0), self.direction != 0
        nudged = (self.x * (1 + 8 * self.subject.inputs.eps * rng.normal(size=self.x.size)) for _ in range(8))
        others = np.array([self.subject.backward(x, u)[moving] @ self.direction[moving] for x in nudged])
        return derivative._replace(tolerance=max(derivative.tolerance, 4 * float(np.std(others))))

    def _allowing_for_jumps(self, derivative: Derivative, u: Vector) -> Derivative:
        """Believe the shortest steps if they all side with backward: the teeth of a saw only look like noise."""
        shortest = (self.above[:3] - self.below[:3]) @ u / (2 * self.steps[:3])
        if np.all(abs(shortest - derivative.analytic) < derivative.gap / 16):
            return derivative._replace(numeric=float(shortest[-1]), tolerance=derivative.gap / 16, step=self.steps[2])
        return derivative

    def compare_through_stairs(self, vjp: Vjp) -> Derivative:
        """`compare` for one moving element, where backward may have missed a part that looks flat at small steps.

        Only fine, dense stairs count as rounding. A function such as `floor` really has derivative 0.
        """
        u, derivative = vjp.cotangent, self.compare(vjp)
        if derivative.is_wrong or self._is_rounded_on_purpose(1 if derivative.analytic else 7):
            return derivative
        largest = self._largest_stair(u, 2.0**-7 if derivative.analytic else 2.0**-10)
        for stretch, coarse in self._coarse_noises(u, derivative.noise, beyond=derivative.step):
            other, smallest = self._compare(vjp, coarse)._replace(coarse=True), max(8 * derivative.noise, coarse / 4)
            jumps = (self._jump(end / 2, end, u) for end in stretch * np.array([1, -1, 0.5, -0.5]))
            if other.differs_from(derivative) and all(smallest < jump < largest for jump in jumps):
                return self._allowing_for_bends(other, u)
        return derivative

    def _is_rounded_on_purpose(self, places: int) -> bool:
        """Whether the outputs have fewer decimal places than this, which no binary type does by itself."""
        shifted = self.center * 10.0 ** np.arange(places)[:, None]
        slack = 2 * self.subject.outputs.eps * abs(shifted) * (np.arange(places) > 0)[:, None]
        return bool(np.all((abs(shifted - np.round(shifted)) <= slack) & (slack < 0.01), axis=1).any())

    def _compare(self, vjp: Vjp, noise: float) -> Derivative:
        moving = self.direction != 0
        v, gradient = self.direction[moving], vjp.gradient[moving]
        # Rounding the inputs moves the outputs too.
        noise = max(noise, norm(gradient * self.subject.inputs.spacing(self.x)[moving]) / 3)
        numeric, error, step = self._settle(vjp.cotangent, noise)
        rounding = max(_FLOAT32_ROUNDING, 2 * self._eps) * norm(gradient * v) + 2 * norm(vjp.noise[moving] * v)
        rounding += _SOLVER_ERROR * np.max(abs(gradient * v), initial=0)
        rounding += 2 * _SIGMAS * self.subject.noise * max(abs(gradient @ v), norm(gradient * v))
        return Derivative(float(gradient @ v), numeric, error + rounding, step, noise)

    def _noise(self, u: Vector) -> float:
        """The standard deviation of the rounding error in the weighted outputs."""
        above, below = self.above[: _NOISY_STEPS + 1], self.below[: _NOISY_STEPS + 1]
        rise = above - below
        departures = np.concatenate([(above + below)[:-1] / 2, (rise[:-1] - rise[1:] / self._ratio) / 1.25])
        return max(_spread(departures, u), noise_floor(self.subject, self.center, u))

    def _settle(self, u: Vector, noise: float) -> tuple[float, float, float]:
        """Lepski's rule: go up the ladder while the error bar overlaps all before it. Gives value, error and step."""
        estimates = (self.above - self.below) @ u / (2 * self.steps)
        bars = _SIGMAS * noise / (math.sqrt(2) * self.steps)
        overlap = np.maximum.accumulate(estimates - bars) <= np.minimum.accumulate(estimates + bars)
        usable = int(np.logical_and.accumulate(overlap & np.isfinite(estimates)).sum())
        too_long = self.steps[usable] if usable < len(self.steps) else math.inf
        if self._take(self._ladder[self._ladder < too_long][-2:]):
            return self._settle(u, noise)
        if usable < 2:
            return math.nan, math.inf, float(self.steps[0])
        at = usable - 2  # the last may be mostly curvature
        return float(estimates[at]), 1.5 * float(bars[at]), float(self.steps[at])

    def _allowing_for_bends(self, derivative: Derivative, u: Vector) -> Derivative:
        """Widen the tolerance by how much backward varies within the step, over which a finite difference averages.

        But backward may bend where the function does not, as in a special case. The shortest telling step shows that.
        """
        if (bent := self._widened_by_bend(derivative, u)).is_wrong:
            return derivative
        errors = 2 * _SIGMAS * derivative.noise / self.steps
        telling = np.flatnonzero((errors < derivative.gap / 32) & (self.steps < min(derivative.step, _CLOSE)))
        if telling.size:
            step, tolerance = float(self.steps[telling[0]]), derivative.tolerance + errors[telling[0]]
            close = derivative._replace(numeric=float(self.quotients(step) @ u), tolerance=tolerance, step=step)
            if close.is_wrong and (self._is_smooth(close, u) or self._widened_by_bend(close, u).is_wrong):
                return close
        return bent

    def _is_smooth(self, derivative: Derivative, u: Vector) -> bool:
        """Whether the function is linear within the step, in all inputs: then moves that cancel have no net effect."""
        rng = np.random.default_rng(0)
        reach = derivative.step * np.maximum(abs(self.direction), self.subject.scales(self.x)[1])
        share = derivative.gap / math.sqrt(np.count_nonzero(self.direction))  # along the gradient, all kinks add up
        for _ in range(4):
            a, b = reach * signed(rng, reach.size), reach * signed(rng, reach.size)
            net = sum((self.subject.forward(self.x + move) - self.center) @ u for move in (a, b, -a - b))
            if not abs(net) < share * derivative.step / 12:
                return False
        return True

    def _widened_by_bend(self, derivative: Derivative, u: Vector) -> Derivative:
        def analytic(step: float) -> float:
            try:
                return float(self.subject.backward(self.x + step * self.direction, u)[moving] @ self.direction[moving])
            except BrokenRule:
                return math.nan

        moving = self.direction != 0
        means = [(analytic(step) + analytic(-step)) / 2 for step in derivative.step * np.array([1, 0.6, 0.25])]
        bend = float(np.fmax.reduce(abs(np.array(means) - derivative.analytic), initial=0))
        return derivative._replace(tolerance=derivative.tolerance + 1.5 * bend, bent=True)

    def _allowing_for_coarse_noise(self, derivative: Derivative, vjp: Vjp, noise: float) -> Derivative:
        """Compare again with the noise of a lower-precision part: a staircase, which looks flat at small steps."""
        u, was_wrong = vjp.cotangent, derivative.is_wrong
        for stretch, coarse in self._coarse_noises(u, noise):
            other = self._compare(vjp, coarse)._replace(coarse=True)
            if derivative.is_wrong:
                is_news = not other.is_wrong or other.differs_from(derivative)
                is_clear = not other.is_wrong and other.tolerance < derivative.gap / 2
                # Kinks are rough too, but excuse nothing; so short of clear agreement, there must be jumps.
                is_better = is_clear or (is_news and self._is_staircase(stretch, u, derivative.noise, coarse))
            else:
                is_better = other.tolerance < derivative.tolerance and (was_wrong or not other.differs_from(derivative))
                is_better = is_better and not (other.is_wrong and self._is_saw(stretch, u))
            if is_better:
                derivative = self._allowing_for_bends(other, u) if other.is_wrong else other
        return derivative

    def _coarse_noises(self, u: Vector, noise: float, beyond: float = 0.0) -> Iterator[tuple[float, float]]:
        """Longer stretches beside `x` over which there is more noise, and how much."""
        for stretch in _STRETCHES[max(8 * self._eps, beyond) < _STRETCHES]:
            coarse = 1.25 * _spread(self._roughness(stretch), u)
            if coarse > 1.5 * noise:
                yield stretch, coarse

    def _roughness(self, stretch: float) -> Vector:
        return np.asarray(_UNFITTED @ np.array([self._change(stretch * place) for place in _PLACES]))

    def _is_saw(self, stretch: float, u: Vector) -> bool:
        """Whether the noise is mostly in outputs that jump by much of their size, as no rounding does."""
        sizes = np.sqrt(np.mean(self._roughness(stretch) ** 2, axis=0))
        is_tooth = sizes > np.maximum(abs(self.center), abs(self.center + self._change(stretch))) / 8
        return u.size > 1 and norm(sizes * u * is_tooth) > 0.9 * norm(sizes * u)

    def _is_staircase(self, stretch: float, u: Vector, noise: float, coarse: float) -> bool:
        """Whether the function has jumps: large enough to explain the `coarse` noise, small enough to be rounding."""
        smallest = max(8 * noise, coarse / (4 * math.sqrt(np.count_nonzero(self.direction) + np.count_nonzero(u))))
        largest = self._largest_stair(u, 2.0**-5)
        return any(smallest < self._jump(end / 16, end, u) < largest for end in (stretch, -stretch))

    def _largest_stair(self, u: Vector, share: float) -> float:
        """The largest jump that is rounding: `share` of an output, or after cancellation, the rounding of 1."""
        return float(np.max(abs(u) * np.maximum(share * abs(self.center), 8 * self.subject.outputs.eps)))

    def _jump(self, start: float, end: float, u: Vector) -> float:
        """The size of a discontinuity, by zooming in on the largest second difference. That of a kink fades."""
        places = np.linspace(start, end, 5)
        values = np.array([self._change(place) @ u for place in places])
        while abs(places[1] - places[0]) > self._eps:
            at = int(np.argmax(abs(np.diff(values, 2))))
            places, (first, middle, last) = np.linspace(places[at], places[at + 2], 5), values[at : at + 3]
            values = np.array([first, self._change(places[1]) @ u, middle, self._change(places[3]) @ u, last])
        beside = [self._change(places[-1] + ulps * self._eps) @ u for ulps in range(2, 14, 2)]
        return float(np.max(abs(np.diff(values, 2))) - 4 * np.median(abs(np.diff(beside, 2))))


def noisy_step(eps: Vector) -> Vector:
    """The longest of the steps that every line must be able to take."""
    return np.asarray(eps * np.where(eps < 1e-10, 4.0, 2.0) ** (_NOISY_STEPS + 0.5))


def noise_floor(subject: Subject, outputs: Vector, u: Vector) -> float:
    """The least noise in the weighted outputs: their rounding, or the error of a solver."""
    return norm(u * np.maximum(subject.outputs.spacing(outputs) / 3, subject.noise * abs(outputs)))


def _spread(samples: Vector, u: Vector) -> float:
    """The size of the weighted sum of the outputs' errors, whether they are independent or move together."""
    return max(norm(samples * u), norm(samples @ u)) / math.sqrt(len(samples))
