"""A line search for the strong Wolfe conditions (Nocedal and Wright, algorithms 3.5 and 3.6).

The constants and safeguards have PyTorch's values, so that both try the same steps.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from ..core.op import Array

_DECREASE, _CURVATURE = 1e-4, 0.9


class Point(NamedTuple):
    step: float
    loss: float
    derivative: float  # directional, along the line
    grad: Array


def _interpolated(a: Point, b: Point, least: float, most: float) -> float:
    """The step between the bounds that is nearest to the minimum of the cubic through two points."""
    mixed = a.derivative + b.derivative - 3 * (a.loss - b.loss) / (a.step - b.step)
    discriminant = mixed * mixed - a.derivative * b.derivative
    if 0 <= discriminant < math.inf:
        left, right = (a, b) if a.step < b.step else (b, a)
        root = math.sqrt(discriminant)
        if spread := right.derivative - left.derivative + 2 * root:
            lowest = right.step - (right.step - left.step) * (right.derivative + root - mixed) / spread
            return min(max(lowest, least), most)
    return (least + most) / 2


def strong_wolfe(probe: Callable[[float], Point], start: Point, step: float, tries: int, resolution: float) -> Point:
    """A point that meets the strong Wolfe conditions, or the best of a first probe at `step` and `tries` more."""

    def is_low(point: Point) -> bool:  # sufficient decrease (Armijo), which NaN never has
        return point.loss <= start.loss + _DECREASE * point.step * start.derivative

    def is_flat(point: Point) -> bool:  # the curvature condition
        return abs(point.derivative) <= -_CURVATURE * start.derivative

    # Bracket: go outwards until such a point must lie between the last two.
    last, point = start, probe(step)
    for used in range(tries):
        if not is_low(point) or (used > 1 and point.loss >= last.loss):
            break
        if is_flat(point):
            return point
        if point.derivative >= 0:
            break
        step = _interpolated(last, point, point.step + 0.01 * (point.step - last.step), 10 * point.step)
        last, point = point, probe(step)
    else:
        return point if point.loss < start.loss else start

    # Zoom: close in on it.
    best, other = (point, last) if point.loss < last.loss else (last, point)
    was_near_an_end = False
    for _ in range(used, tries):
        least, most = sorted((best.step, other.step))
        if most - least <= resolution:
            break
        step, margin = _interpolated(best, other, least, most), 0.1 * (most - least)
        inside = min(max(step, least + margin), most - margin)
        if was_near_an_end or step in (least, most):  # the interval would hardly shrink
            step = inside
        was_near_an_end = step != inside
        point = probe(step)
        if not is_low(point) or point.loss >= best.loss:
            best, other = (point, best) if point.loss < best.loss else (best, point)
        elif is_flat(point):
            return point
        else:
            best, other = point, best if point.derivative * (other.step - best.step) >= 0 else other
    return best
