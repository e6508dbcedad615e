"""Kinks, the points where an op is not differentiable, and the marks that guard second derivatives there.

The subgradient that a rule picks at a kink serves for first derivatives only. With a subgradient of 0, `abs(x) ** 2`
would get a second derivative of 0: the curvature of the square times the subgradient squared. So a recorded
gradient is marked where it passed a kink, and the tape gives NaN if it finds such a curvature there.
"""

from typing import Any, ClassVar

from ...core.op import Array, Spec
from ..base.tracked import Tracked
from .family import Elementwise


class Kinked:
    """A mixin for an op that is not differentiable at some points."""

    steep = False  # whether the derivative is infinite there

    def kinks(self, out: Array, *inputs: Array) -> Array | None:
        """Which elements of the result lie at a kink; `None` if none can."""
        return out == 0

    def aligned(self, result: Array, x: Spec) -> Array:
        """A result or its gradient, in a shape that broadcasts against the input."""
        return result


class PastKinks(Tracked, Elementwise):
    """The identity on the `gradient` from a `Kinked` op, as a mark on the tape. `upstream` is 0 except at the kinks."""

    steep: bool
    in_use: ClassVar[dict[int, object]] = {}
    _singular = _reads_inputs = False

    def compute(self, upstream: Array, gradient: Array) -> Array:
        return gradient

    def backward(self, grad: Array, out: None, upstream: Spec, gradient: Spec) -> tuple[Any, ...]:
        return None, grad
