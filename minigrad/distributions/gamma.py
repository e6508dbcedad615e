"""The gamma distribution."""

from typing import Any, ClassVar

import numpy as np

from .. import stats
from ..ops.base.axes import ShapeLike
from ..ops.elementwise.special import digamma, gammaln, wide
from ..tensors.tensor import Tensor
from . import constraints, sampling
from .distribution import Broadcast, Parametric


class Gamma(Parametric):
    """The distribution whose density is proportional to `x ** (concentration - 1) * exp(-rate * x)`.

    A draw too small for its type is the smallest normal number.
    """

    arg_constraints: ClassVar = {"concentration": constraints.positive, "rate": constraints.positive}
    support = constraints.nonnegative
    concentration, rate = Broadcast(), Broadcast()

    def __init__(self, concentration: Any, rate: Any, validate_args: bool | None = None) -> None:
        super().__init__(self._hold(concentration=concentration, rate=rate), (), validate_args)

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.rate

    @property
    def mode(self) -> Tensor:
        return ((self.concentration - 1) / self.rate).clip(0)

    @property
    def variance(self) -> Tensor:
        return self.mean / self.rate

    def rsample(self, sample_shape: ShapeLike = ()) -> Tensor:
        logs = sampling.log_gamma(self.concentration, self._extended_shape(sample_shape))
        return sampling.inside(np.exp(logs - wide(self.rate).log()), self._dtype)

    def log_prob(self, value: Any) -> Tensor:
        x = self._value(value)
        return self._rounded(stats.gamma.logpdf(x, self.concentration, scale=1 / wide(self.rate)), x)

    def cdf(self, value: Any) -> Tensor:
        x = self._value(value)
        return self._rounded(stats.gamma.cdf(x, self.concentration, scale=1 / wide(self.rate)), x)

    def entropy(self) -> Tensor:
        a = wide(self.concentration)
        return self._rounded(a - wide(self.rate).log() + gammaln(a) + (1 - a) * digamma(a))
