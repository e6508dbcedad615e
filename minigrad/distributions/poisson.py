"""The Poisson distribution."""

from typing import Any, ClassVar

from ..ops.base.axes import ShapeLike
from ..ops.elementwise.special import gammaln, wide
from ..ops.elementwise.transcendental import xlogy
from ..tensors.tensor import Tensor
from . import constraints, sampling
from .distribution import Broadcast, Parametric


class Poisson(Parametric):
    """The distribution of a count of events with the mean `rate`. Samples are floats."""

    arg_constraints: ClassVar = {"rate": constraints.nonnegative}
    support, has_rsample = constraints.nonnegative_integer, False
    rate = Broadcast()

    def __init__(self, rate: Any, validate_args: bool | None = None) -> None:
        super().__init__(self._hold(rate=rate), (), validate_args)

    @property
    def mean(self) -> Tensor:
        return self.rate

    @property
    def mode(self) -> Tensor:
        return self.rate.floor()

    @property
    def variance(self) -> Tensor:
        return self.rate

    def sample(self, sample_shape: ShapeLike = ()) -> Tensor:
        return self._rounded(sampling.poisson(self.rate, self._extended_shape(sample_shape)))

    def log_prob(self, value: Any) -> Tensor:
        # Not that of `stats`, which is -inf between whole numbers: without validation, counts may be scaled.
        x, rate = self._value(value), wide(self.rate)
        return self._rounded(xlogy(wide(x), rate) - rate - gammaln(wide(x) + 1), x)
