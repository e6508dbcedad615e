"""The Laplace distribution."""

import math
from typing import Any

from ..ops.base.axes import ShapeLike
from ..tensors.functions import where
from ..tensors.tensor import Tensor
from . import sampling
from .normal import LocationScale


def _quantile(p: Tensor) -> Tensor:
    is_low = p < 0.5
    return where(is_low, 1, -1) * (2 * where(is_low, p, 1 - p)).log()


class Laplace(LocationScale):
    """The distribution whose density falls as `exp(-abs(x - loc) / scale)`."""

    @property
    def stddev(self) -> Tensor:
        return self.scale * math.sqrt(2)

    @property
    def variance(self) -> Tensor:
        return self.scale.square() * 2

    def rsample(self, sample_shape: ShapeLike = ()) -> Tensor:
        noise = _quantile(sampling.units(self._extended_shape(sample_shape), self._device))
        return self._rounded(noise) * self.scale + self.loc

    def log_prob(self, value: Any) -> Tensor:
        return -abs(self._standardized(value)) - (2 * self.scale).log()

    def cdf(self, value: Any) -> Tensor:
        z = self._standardized(value)
        tail = where(z < 0, z, -z).exp() / 2  # `abs` would have no slope at the middle
        return where(z < 0, tail, 1 - tail)

    def icdf(self, value: Any) -> Tensor:
        return self.loc + self.scale * _quantile(self._probability(value))

    def entropy(self) -> Tensor:
        return 1 + (2 * self.scale).log()
