"""The exponential distribution."""

import math
from typing import Any, ClassVar

from ..ops.base.axes import ShapeLike
from ..tensors.creation import zeros_like
from ..tensors.functions import where
from ..tensors.tensor import Tensor
from . import constraints, sampling
from .distribution import Broadcast, Parametric


class Exponential(Parametric):
    """The distribution of the time until an event that comes at a steady `rate`."""

    arg_constraints: ClassVar = {"rate": constraints.positive}
    support = constraints.nonnegative
    rate = Broadcast()

    def __init__(self, rate: Any, validate_args: bool | None = None) -> None:
        super().__init__(self._hold(rate=rate), (), validate_args)

    @property
    def mean(self) -> Tensor:
        return 1 / self.rate

    @property
    def mode(self) -> Tensor:
        return zeros_like(self.rate)

    @property
    def stddev(self) -> Tensor:
        return self.mean

    @property
    def variance(self) -> Tensor:
        return self.mean.square()

    def rsample(self, sample_shape: ShapeLike = ()) -> Tensor:
        return self._rounded(-sampling.units(self._extended_shape(sample_shape), self._device).log()) / self.rate

    def log_prob(self, value: Any) -> Tensor:
        x = self._value(value)
        return where(x < 0, -math.inf, self.rate.log() - self.rate * x)

    def cdf(self, value: Any) -> Tensor:
        x = self._value(value)
        return where(x < 0, 0, -(-self.rate * x).expm1())

    def icdf(self, value: Any) -> Tensor:
        return -(-self._probability(value)).log1p() / self.rate

    def entropy(self) -> Tensor:
        return 1 - self.rate.log()
