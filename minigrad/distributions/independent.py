"""Batch axes as axes of the event."""

from typing import Any, Self

from ..ops.base.axes import ShapeLike, as_integer
from ..tensors.tensor import Tensor
from . import constraints
from .constraints import Constraint, last_axes
from .distribution import Distribution


class Independent(Distribution):
    """`base_distribution`, with its last `reinterpreted_batch_ndims` batch axes as part of the event.

    >>> mg.distributions.Independent(mg.distributions.Normal(mg.zeros((5, 3)), 1), 1).entropy().shape
    (5,)
    """

    def __init__(
        self, base_distribution: Distribution, reinterpreted_batch_ndims: int, validate_args: bool | None = None
    ) -> None:
        count = as_integer("Independent", "reinterpreted_batch_ndims", reinterpreted_batch_ndims)
        batch, event = base_distribution.batch_shape, base_distribution.event_shape
        if not 0 <= count <= len(batch):
            raise ValueError(f"Independent: a batch of shape {batch} has no {count} axes to reinterpret")
        self.base_dist, self.reinterpreted_batch_ndims = base_distribution, count
        self.has_rsample = base_distribution.has_rsample
        super().__init__(batch[: len(batch) - count], (*batch[len(batch) - count :], *event), validate_args)

    @property
    def support(self) -> Constraint | None:
        support = self.base_dist.support
        return support and constraints.independent(support, self.reinterpreted_batch_ndims)

    @property
    def mean(self) -> Tensor:
        return self.base_dist.mean

    @property
    def mode(self) -> Tensor:
        return self.base_dist.mode

    @property
    def variance(self) -> Tensor:
        return self.base_dist.variance

    def sample(self, sample_shape: ShapeLike = ()) -> Tensor:
        return self.base_dist.sample(sample_shape)

    def rsample(self, sample_shape: ShapeLike = ()) -> Tensor:
        return self.base_dist.rsample(sample_shape)

    def _operand(self, value: Any) -> Tensor:
        return self.base_dist._operand(value)

    def log_prob(self, value: Any) -> Tensor:
        return self.base_dist.log_prob(value).sum(last_axes(self.reinterpreted_batch_ndims))

    def entropy(self) -> Tensor:
        return self.base_dist.entropy().sum(last_axes(self.reinterpreted_batch_ndims))

    def expand(self, batch_shape: ShapeLike) -> Self:
        twin = self._expanded(batch_shape)
        twin.base_dist = self.base_dist.expand((*twin.batch_shape, *self.event_shape[: self.reinterpreted_batch_ndims]))
        return twin
