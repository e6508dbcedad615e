"""The beta distribution."""

from typing import Any, ClassVar

from .. import stats
from ..ops.base.axes import ShapeLike
from ..tensors.functions import stack
from ..tensors.tensor import Tensor
from . import constraints
from .dirichlet import Dirichlet
from .distribution import Broadcast, Parametric


class Beta(Parametric):
    """The distribution with a density proportional to `x ** (concentration1 - 1) * (1 - x) ** (concentration0 - 1)`."""

    arg_constraints: ClassVar = {"concentration1": constraints.positive, "concentration0": constraints.positive}
    support = constraints.unit_interval
    concentration1, concentration0 = Broadcast(), Broadcast()

    def __init__(self, concentration1: Any, concentration0: Any, validate_args: bool | None = None) -> None:
        super().__init__(self._hold(concentration1=concentration1, concentration0=concentration0), (), validate_args)

    @property
    def _dirichlet(self) -> Dirichlet:
        return Dirichlet(stack([self.concentration1, self.concentration0], -1), validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self.concentration1 / (self.concentration1 + self.concentration0)

    @property
    def mode(self) -> Tensor:
        return self._dirichlet.mode[..., 0]

    @property
    def variance(self) -> Tensor:
        return self._dirichlet.variance[..., 0]

    def rsample(self, sample_shape: ShapeLike = ()) -> Tensor:
        return self._dirichlet.rsample(sample_shape)[..., 0].copy()

    def log_prob(self, value: Any) -> Tensor:
        x = self._value(value)
        return stats.beta.logpdf(x, self.concentration1, self.concentration0)  # type: ignore[no-any-return]

    def entropy(self) -> Tensor:
        return self._dirichlet.entropy()
