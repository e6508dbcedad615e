"""At a kink or a tie, a gradient is right if it is a Clarke subgradient: a convex combination of those close by.

That lies within their range along every direction, so the test looks for a direction in which it does not.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ..frameworks.base import BrokenRule
from .finite_differences import Vjp
from .subject import Subject, Vector, norm, signed

_SAMPLES = 64
_SUSPECTS = 8  # how many single elements get a closer look
_RIVALS = 64  # with how many tied elements a suspect trades places


class Outlier(NamedTuple):
    """Along `direction` the gradient is `analytic`, but those close by are from `low` to `high`."""

    direction: Vector
    analytic: float
    low: float
    high: float


class Neighbourhood:
    """Points around the subject's, with its ties broken."""

    def __init__(self, subject: Subject, rng: np.random.Generator) -> None:
        self._subject, self._rng = subject, rng
        own, typical, _ = subject.scales(subject.x)
        self._scale = np.where(own > 0, own, typical)
        _, self._group, counts = np.unique(subject.x, return_inverse=True, return_counts=True)
        self._tied = np.flatnonzero(counts[self._group] > 1)

    def point(self, closeness: float, lean: Vector | float = 0.0) -> Vector:
        """A point about `eps ** closeness` away, relatively; `lean` adds to the random offsets."""
        inputs, tied = self._subject.inputs, self._tied
        reach = self._scale * inputs.eps**closeness

        def draw() -> Vector:
            return inputs.rounded(inputs.values + reach * (signed(self._rng, reach.size) + lean))

        x = draw()
        for _ in range(4):  # in a narrow type, some ties survive a draw
            _, group, counts = np.unique(x[tied], return_inverse=True, return_counts=True)
            if not (still := tied[counts[group] > 1]).size:
                break
            x[still] = draw()[still]
        return x

    def is_at_kink(self, vjp: Vjp) -> bool:
        """Whether the gradient jumps at the very point, and not merely within a step, as in any large ReLU network."""
        lean = 3 * signed(self._rng, self._scale.size)
        sides = self._gradients(vjp, [self.point(0.85, lean), self.point(0.85, -lean)])
        jumps = abs(sides - vjp.gradient) - 4 * vjp.noise
        return len(sides) < 2 or any(
            np.any(jumps[:, part] > 0.01 * np.max(abs(sides[:, part]), initial=0))
            for part in self._subject.inputs.parts
        )

    def outlier(self, vjp: Vjp) -> Outlier | None:
        """Evidence that the gradient is no convex combination of its neighbours, if there is any."""
        samples = self._gradients(vjp, (self.point(0.6) for _ in range(_SAMPLES)))
        if len(samples) < _SAMPLES // 2:
            return None
        rounding = np.maximum(8 * self._subject.inputs.eps, 1e-5) * abs(samples).max(axis=0) + 4 * vjp.noise
        for direction in self._directions(vjp.gradient, samples, rounding):
            # Of many tied elements, one may never win by chance; so lean its way.
            lean = 4 * direction / abs(direction).max()
            leaning = self._gradients(vjp, [self.point(0.6, lean), self.point(0.6, -lean)])
            along = np.sort(np.concatenate([samples, leaning]) @ direction)
            # An extreme that was seen only a few times may not be the true one.
            unseen = 3 * max(along[8] - along[0], along[-1] - along[-9])
            margin, analytic = unseen + 2 * norm(rounding * direction), float(vjp.gradient @ direction)
            if analytic < along[0] - margin or analytic > along[-1] + margin:
                along = np.append(along, self._gradients(vjp, self._rare_orders(vjp, direction)) @ direction)
                if analytic < along.min() - margin or analytic > along.max() + margin:
                    return Outlier(direction, analytic, float(along.min()), float(along.max()))
        return None

    def _rare_orders(self, vjp: Vjp, direction: Vector) -> Iterator[Vector]:
        """Points with ties broken as chance seldom does: by position, or with the suspect in a winner's place."""
        x, group = self.point(0.6), self._group
        for sign in (1, -1):
            ordered = np.empty_like(x)
            ordered[np.argsort(group, kind="stable")] = x[np.lexsort((sign * x, group))]
            yield ordered
        suspect = np.argmax(abs(direction))
        rivals = np.flatnonzero(group == group[suspect])
        shares = abs(self._gradients(vjp, [x])).sum(axis=0)
        for rival in rivals[np.argsort(-shares[rivals])[:_RIVALS]]:
            traded = x.copy()
            traded[[suspect, rival]] = x[[rival, suspect]]
            yield traded

    def _gradients(self, vjp: Vjp, points: Iterable[Vector]) -> Vector:
        found = []
        for x in points:
            with suppress(BrokenRule):
                found.append(self._subject.backward(x, vjp.cotangent))
        return np.reshape([each for each in found if np.isfinite(each).all()], (-1, vjp.gradient.size))

    def _directions(self, gradient: Vector, samples: Vector, rounding: Vector) -> Iterator[Vector]:
        # The elements that are furthest out of their range.
        excess = np.maximum(gradient - samples.max(axis=0), samples.min(axis=0) - gradient) - rounding
        for element in np.argsort(-excess)[:_SUSPECTS]:
            if excess[element] > 0:
                yield (np.arange(gradient.size) == element).astype(float)
        # Whole groups of tied elements, whose total does not depend on who wins.
        for group in np.argsort(-abs(np.bincount(self._group, gradient - samples[0])))[:_SUSPECTS]:
            yield (self._group == group).astype(float)
        # Whatever half of the samples cannot make up, provided that they can make up the other half.
        basis, others = np.array_split((np.vstack([samples[1:], gradient]) - samples[0]).T, 2, axis=1)
        *held_out, rest = (others - basis @ np.linalg.lstsq(basis, others, rcond=1e-3)[0]).T
        if norm(rest) > 10 * np.median([norm(each) for each in held_out]):
            yield rest / abs(rest).max()
