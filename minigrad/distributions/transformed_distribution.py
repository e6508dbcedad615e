"""The distribution of a function of a random variable."""

import math
import operator
from functools import reduce
from typing import Any, Self

from ..autograd.modes import no_grad
from ..core.sizes import same_shape
from ..ops.base.axes import ShapeLike
from ..tensors.functions import where
from ..tensors.tensor import Tensor
from . import constraints
from .constraints import Constraint, last_axes
from .distribution import Distribution
from .independent import Independent
from .transforms import ComposeTransform, Transform


class TransformedDistribution(Distribution):
    """The distribution of draws from `base_distribution` after one transform, or a list of them in turn."""

    def __init__(
        self,
        base_distribution: Distribution,
        transforms: Transform | list[Transform],
        validate_args: bool | None = None,
    ) -> None:
        self.transforms = list(transforms) if isinstance(transforms, list | tuple) else [transforms]
        whole, base = ComposeTransform(self.transforms), base_distribution
        given, rank, needed = (*base.batch_shape, *base.event_shape), len(base.event_shape), whole.domain.event_dim
        if len(given) < needed:
            raise ValueError(
                f"TransformedDistribution: the transforms need {needed} axes, but draws have shape {given}"
            )
        shape = whole.forward_shape(given)
        if not same_shape(wanted := whole.inverse_shape(shape), given):
            if not same_shape(wanted[len(wanted) - rank :], base.event_shape):
                raise ValueError(
                    f"TransformedDistribution: the transforms would broadcast events of {base.event_shape}"
                )
            base = base.expand(wanted[: len(wanted) - rank])
        self.base_dist = Independent(base, needed - rank) if needed > rank else base
        self.has_rsample, cut = base.has_rsample, len(self.base_dist.batch_shape)
        super().__init__(shape[:cut], shape[cut:], validate_args)

    @property
    def support(self) -> Constraint | None:
        if not self.transforms:
            return self.base_dist.support
        last = self.transforms[-1].codomain
        return constraints.independent(last, len(self.event_shape) - last.event_dim)

    def _transformed(self, x: Tensor) -> Tensor:
        for transform in self.transforms:
            x = transform(x)
        return x

    def sample(self, sample_shape: ShapeLike = ()) -> Tensor:
        with no_grad():
            return self._transformed(self.base_dist.sample(sample_shape))

    def rsample(self, sample_shape: ShapeLike = ()) -> Tensor:
        return self._transformed(self.base_dist.rsample(sample_shape))

    def _operand(self, value: Any) -> Tensor:
        return self.base_dist._operand(value)

    def log_prob(self, value: Any) -> Tensor:
        y, rank, change = self._value(value), len(self.event_shape), list[Tensor]()
        for transform in reversed(self.transforms):
            x, rank = transform.inv(y), rank - transform.codomain.event_dim
            change.append(transform.log_abs_det_jacobian(x, y).sum(last_axes(rank)))
            y, rank = x, rank + transform.domain.event_dim
        is_discrete = (support := self.base_dist.support) is not None and support.is_discrete
        return reduce(operator.sub, [] if is_discrete else change, self.base_dist.log_prob(y))  # a mass has no volume

    def _increasing(self, probability: Tensor) -> Tensor:
        sign = math.prod([transform.sign for transform in self.transforms])
        return where(sign > 0, probability, 1 - probability)

    def cdf(self, value: Any) -> Tensor:
        return self._increasing(self.base_dist.cdf(ComposeTransform(self.transforms).inv(self._operand(value))))

    def icdf(self, value: Any) -> Tensor:
        return self._transformed(self.base_dist.icdf(self._increasing(self._operand(value))))

    def expand(self, batch_shape: ShapeLike) -> Self:
        twin = self._expanded(batch_shape)
        twin.base_dist = self.base_dist.expand(twin.batch_shape)
        return twin
