"""At the edge of a function's domain, as for `x ** 1.5` at 0, a derivative can be measured from one side only."""

import math
from typing import NamedTuple

import numpy as np

from .finite_differences import noisy_step
from .subject import Subject, Vector, norm, only, signed

_TRIALS = 200  # of groups of elements; any that are then left count as unable to move


def inward(subject: Subject, x: Vector) -> Vector:
    """For each element, 0 if it can move both ways, 1 or -1 if only that way, and NaN if neither."""
    own, typical, _ = subject.scales(x)
    move = np.where(own > 0, own, typical) * noisy_step(subject.inputs.eps) * signed(np.random.default_rng(0), x.size)
    ways = np.zeros_like(x)

    def has_value(change: Vector) -> bool:
        return bool(np.isfinite(subject.forward(x + change)).all())

    if has_value(move) and has_value(-move):
        return ways
    # Edges are at a few special values, so the groups are of equal elements, input by input.
    groups = [part.start + np.argsort(x[part]) for part in subject.inputs.parts if part.stop > part.start]
    for trial, group in enumerate(groups):  # grows as it goes
        up, down = [trial < _TRIALS and has_value(way * only(abs(move), group)) for way in (1, -1)]
        values = np.unique(x[group], return_index=True)[1]
        if (up and down) or (len(values) == 1 and (up or down)):
            ways[group] = int(up) - int(down)
        elif len(group) == 1 or trial >= _TRIALS:
            ways[group] = math.nan
        else:
            groups += np.split(group, [values[len(values) // 2] or len(group) // 2])
    return ways


class Slope(NamedTuple):
    """A one-sided directional derivative of the weighted outputs. It is NaN if it cannot be measured."""

    value: float = math.nan
    error: float = math.inf
    is_infinite: bool = False
    secant: float = math.nan  # over a step that no hidden rounding swallows
    span: float = 0.0  # the size of the secant over the longest step


def one_sided(subject: Subject, x: Vector, direction: Vector, u: Vector) -> Slope:
    """The limit of the secants. They may near it slowly, as a fractional power of the step, or never."""
    inputs, center = subject.inputs, subject.forward(x)
    ladder = 4.0 ** -np.arange(max(10, -math.log(inputs.eps[direction != 0].max(initial=2.0**-52), 4)), 0, -1)
    moved = [(x + h * direction)[direction != 0] for h in ladder]
    lost = [norm(inputs.rounded(x + h * direction)[direction != 0] - exact) for h, exact in zip(ladder, moved)]
    steps = ladder[lost <= ladder * norm(direction) / 64]  # those that survive the rounding of the inputs
    changes = np.reshape([subject.forward(x + h * direction) - center for h in steps], (len(steps), center.size))
    usable = np.logical_and.accumulate(np.isfinite(changes).all(axis=1))
    steps, changes = steps[usable], changes[usable]
    if len(steps) < 4:
        return Slope()
    sizes = np.where(changes.any(axis=0), np.maximum(abs(center), abs(changes[-1])), 0)
    secants, bars = changes @ u / steps, 2 * norm(u * sizes * np.maximum(subject.outputs.eps, subject.noise)) / steps
    drifts = np.diff(secants)
    clear = drifts[abs(drifts) > 2 * bars[:-1]][:4]
    is_infinite = (
        len(clear) == 4 and abs(np.sign(clear).sum()) == 4 and bool(np.all(abs(clear[:-1] / clear[1:]) > 0.93))
    )
    errors = bars[:-2] + 1.5 * abs(secants[2:] - secants[:-2]) + abs(drifts[:-1])
    best, far = int(np.argmin(errors)), min(np.searchsorted(steps, 2.0**-8), len(steps) - 1)
    return Slope(float(secants[best]), float(errors[best]), is_infinite, float(secants[far]), abs(float(secants[-1])))
