"""The uniform distribution."""

import math
from typing import Any, ClassVar

from .. import random
from ..ops.base.axes import ShapeLike
from ..ops.elementwise.special import wide
from ..tensors.functions import where
from ..tensors.tensor import Tensor
from . import constraints
from .constraints import Constraint, refuse
from .distribution import Broadcast, Parametric


class Uniform(Parametric):
    """The even distribution from `low` up to but not including `high`."""

    arg_constraints: ClassVar = {"low": constraints.real, "high": constraints.real}
    low, high = Broadcast(), Broadcast()

    def __init__(self, low: Any, high: Any, validate_args: bool | None = None) -> None:
        super().__init__(self._hold(low=low, high=high), (), validate_args)
        if self._validate_args:
            refuse("Uniform: low must be less than high, but is {}", self.low >= self.high, self.low)

    @property
    def support(self) -> Constraint:
        return constraints.interval(self.low, self.high)

    @property
    def mean(self) -> Tensor:
        return self.low / 2 + self.high / 2

    @property
    def mode(self) -> Tensor:
        return self._broadcast(self._tensor(math.nan))

    def _half_width(self) -> Tensor:
        return self.high / 2 - self.low / 2  # the whole may overflow

    @property
    def stddev(self) -> Tensor:
        return self._half_width() / math.sqrt(3)

    @property
    def variance(self) -> Tensor:
        return self._half_width().square() / 3

    def rsample(self, sample_shape: ShapeLike = ()) -> Tensor:
        return random.uniform(self.low, self.high, self._extended_shape(sample_shape))

    def log_prob(self, value: Any) -> Tensor:
        x = self._value(value)
        return self._rounded(where((x >= self.low) & (x < self.high), -self.entropy(), -math.inf), x)

    def cdf(self, value: Any) -> Tensor:
        return ((self._value(value) / 2 - self.low / 2) / self._half_width()).clip(0, 1)

    def icdf(self, value: Any) -> Tensor:
        return (self._probability(value) * self._half_width() + self.low / 2) * 2

    def entropy(self) -> Tensor:
        return self._rounded((wide(self._half_width()) * 2).log())
