"""What keeps a second derivative from being silently wrong at a kink.

The slope that a rule picks at a kink serves for first derivatives only. With a slope of 0, `abs(x) ** 2` would get
a second derivative of 0, since that is the curvature of the square times the slope twice over. So a recorded
gradient is marked where it passed a kink, and the tape gives NaN if it finds such a curvature there.
"""

from typing import Any, ClassVar

from ...core.op import Array, Spec
from ..base.tracked import Tracked
from .family import Elementwise


class Kinked:
    """A mixin for an op that lacks a slope at some points."""

    steep = False  # whether the slope is infinite there

    def kinks(self, out: Array, *inputs: Array) -> Array | None:
        """Which elements of the result lie at such a point; `None` if none can."""
        return out == 0

    def aligned(self, result: Array, x: Spec) -> Array:
        """A result or its gradient, in a shape that broadcasts against the input."""
        return result


class PastKinks(Tracked, Elementwise):
    """The `gradient` that the rule of a `Kinked` op made of `upstream`, which is given only at the kinks."""

    steep: bool
    in_use: ClassVar[dict[int, object]] = {}
    _singular = _reads_inputs = False

    def compute(self, upstream: Array, gradient: Array) -> Array:
        return gradient

    def backward(self, grad: Array, out: None, upstream: Spec, gradient: Spec) -> tuple[Any, ...]:
        return None, grad
