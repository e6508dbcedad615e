"""The Dirichlet distribution."""

from typing import Any, ClassVar

from ..core.op import Array
from ..core.sizes import lenient
from ..ops.base.axes import ShapeLike
from ..ops.elementwise.special import digamma, gammaln, wide
from ..ops.elementwise.transcendental import xlogy
from ..ops.neural.softmax import softmax
from ..tensors.creation import arange
from ..tensors.functions import where
from ..tensors.tensor import Tensor
from . import constraints, sampling
from .distribution import Broadcast, Parametric


def log_beta(concentration: Array) -> Array:
    """The logarithm of the multivariate beta function, along the last axis."""
    return gammaln(concentration).sum(-1) - gammaln(concentration.sum(-1))


def expected_logs(concentration: Array) -> Array:
    return digamma(concentration) - digamma(concentration.sum(-1, keepdims=True))


class Dirichlet(Parametric):
    """The distribution of probability vectors whose density is proportional to `prod(x ** (concentration - 1))`."""

    arg_constraints: ClassVar = {"concentration": constraints.independent(constraints.positive, 1)}
    support = constraints.simplex
    concentration = Broadcast(1)

    def __init__(self, concentration: Any, validate_args: bool | None = None) -> None:
        shape = self._hold(concentration=concentration)
        if not shape or not lenient(shape[-1]):
            raise ValueError(f"Dirichlet: a concentration of shape {shape} has no classes along a last axis")
        super().__init__(shape[:-1], shape[-1:], validate_args)

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.concentration.sum(-1, keepdims=True)

    @property
    def mode(self) -> Tensor:
        """The most likely value. If no concentration is above 1, the corner of the largest; NaN if all are 1."""
        a = self.concentration
        excess, corner = (a - 1).clip(0), a.argmax(-1)[..., None] == arange(a.shape[-1], device=self._device)
        return where((a < 1).all(-1, keepdims=True), corner, excess / excess.sum(-1, keepdims=True))

    @property
    def variance(self) -> Tensor:
        a = wide(self.concentration)
        total = a.sum(-1, keepdims=True)
        return self._rounded(a / total * ((total - a) / total) / (total + 1))

    def rsample(self, sample_shape: ShapeLike = ()) -> Tensor:
        logs = sampling.log_gamma(self.concentration, self._extended_shape(sample_shape))
        return sampling.inside(softmax(logs), self._dtype, below_one=True)

    def log_prob(self, value: Any) -> Tensor:
        x, a = self._value(value), wide(self.concentration)
        return self._rounded(xlogy(a - 1, wide(x)).sum(-1) - log_beta(a), x)

    def entropy(self) -> Tensor:
        a = wide(self.concentration)
        return self._rounded(log_beta(a) - ((a - 1) * expected_logs(a)).sum(-1))
