"""The normal distribution."""

import math
from typing import Any, ClassVar

from .. import random, stats
from ..ops.base.axes import ShapeLike
from ..ops.elementwise.special import ndtri
from ..tensors.creation import asarray
from ..tensors.tensor import Tensor
from . import constraints
from .distribution import Broadcast, Parametric

LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


class LocationScale(Parametric):
    """A symmetric distribution on all numbers, shifted by `loc` and stretched by `scale`."""

    arg_constraints: ClassVar = {"loc": constraints.real, "scale": constraints.positive}
    support = constraints.real
    loc, scale = Broadcast(), Broadcast()

    def __init__(self, loc: Any, scale: Any, validate_args: bool | None = None) -> None:
        super().__init__(self._hold(loc=loc, scale=scale), (), validate_args)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc

    def _standardized(self, value: Any) -> Tensor:
        return (self._value(value) - self.loc) / self.scale


class Normal(LocationScale):
    """The normal distribution with mean `loc` and standard deviation `scale`.

    >>> mg.distributions.Normal(mg.zeros(2), 1.0).log_prob(mg.tensor([0.0, 1.0]))
    Tensor([-0.9189385, -1.4189385])
    """

    @property
    def stddev(self) -> Tensor:
        return self.scale

    @property
    def variance(self) -> Tensor:
        return self.scale.square()

    def rsample(self, sample_shape: ShapeLike = ()) -> Tensor:
        noise = random.normal(size=self._extended_shape(sample_shape), dtype=self._dtype, device=self._device)
        return noise * self.scale + self.loc

    def log_prob(self, value: Any) -> Tensor:
        return self._standardized(value).square() * -0.5 - (self.scale.log() + LOG_ROOT_TWO_PI)

    def cdf(self, value: Any) -> Tensor:
        return stats.norm.cdf(self._value(value), self.loc, self.scale)  # type: ignore[no-any-return]

    def icdf(self, value: Any) -> Tensor:
        return self.loc + self.scale * asarray(ndtri(self._probability(value)))

    def entropy(self) -> Tensor:
        return self.scale.log() + (0.5 + LOG_ROOT_TWO_PI)
