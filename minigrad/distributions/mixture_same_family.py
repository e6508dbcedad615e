"""Mixtures of distributions of one kind."""

from typing import Any, Self

import numpy as np

from ..core.op import Shape
from ..core.sizes import same_shape
from ..ops.arrays.index import take_along_axis
from ..ops.base.axes import ShapeLike, broadcast_shapes
from ..tensors.creation import asarray
from ..tensors.functions import logsumexp, nan_to_num, where
from ..tensors.tensor import Tensor
from .categorical import Categorical
from .constraints import Constraint
from .distribution import Distribution


class MixtureSameFamily(Distribution):
    """A mixture, whose `Categorical` picks along the last batch axis of `component_distribution`."""

    def __init__(
        self, mixture_distribution: Categorical, component_distribution: Distribution, validate_args: bool | None = None
    ) -> None:
        if not (isinstance(mixture_distribution, Categorical) and isinstance(component_distribution, Distribution)):
            raise ValueError("MixtureSameFamily takes a Categorical, and then a distribution of the components")
        weights, components = mixture_distribution.param_shape, component_distribution.batch_shape
        if not same_shape(weights[-1:], components[-1:]):
            raise ValueError(
                f"MixtureSameFamily: weights of shape {weights} and a batch of components of shape {components} "
                "must have the same last axis"
            )
        batch = broadcast_shapes("MixtureSameFamily", weights[:-1], components[:-1])
        self._spread(mixture_distribution, component_distribution, batch)
        super().__init__(batch, component_distribution.event_shape, validate_args)

    def _spread(self, mixture: Categorical, components: Distribution, batch: Shape) -> None:
        """Give each mixture in the batch its own pick and its own components, so that they draw apart."""
        self.mixture_distribution = mixture.expand(batch)
        shape = self.mixture_distribution.param_shape
        self.component_distribution = (
            components if same_shape(components.batch_shape, shape) else components.expand(shape)
        )

    @property
    def _axis(self) -> int:
        return -1 - len(self.event_shape)

    def _averaged(self, x: Tensor) -> Tensor:
        return (self.mixture_distribution.probs[(..., *[None] * len(self.event_shape))] * x).sum(self._axis)

    def _for_each_component(self, value: Any) -> Tensor:
        self._check_shape(x := self.component_distribution._operand(value))
        return asarray(np.expand_dims(x, self._axis))

    @property
    def support(self) -> Constraint | None:
        """That of the components, unless their parameters decide it."""
        support = getattr(type(self.component_distribution), "support", None)
        return support if isinstance(support, Constraint) else None

    @property
    def mean(self) -> Tensor:
        return self._averaged(self.component_distribution.mean)

    @property
    def variance(self) -> Tensor:
        offsets = self.component_distribution.mean - self._for_each_component(self.mean)
        return self._averaged(self.component_distribution.variance + offsets.square())

    def sample(self, sample_shape: ShapeLike = ()) -> Tensor:
        picks = self.mixture_distribution.sample(sample_shape)[(..., *[None] * -self._axis)]
        chosen = take_along_axis(self.component_distribution.sample(sample_shape), picks, self._axis)
        return asarray(chosen).squeeze(self._axis).copy()

    def log_prob(self, value: Any) -> Tensor:
        logs = self.component_distribution.log_prob(self._for_each_component(value))
        mixture = self.mixture_distribution
        result = logsumexp(logs + mixture._logs(exact=True), -1)
        if mixture._is_logits:
            return result
        # A weight of 0 has a gradient too, which its logarithm loses.
        shares = nan_to_num((logs - result[..., None]).exp(), posinf=0)
        return result + where(mixture.probs == 0, mixture.probs * shares, 0).sum(-1)

    def cdf(self, value: Any) -> Tensor:
        return self._averaged(self.component_distribution.cdf(self._for_each_component(value)))

    def expand(self, batch_shape: ShapeLike) -> Self:
        twin = self._expanded(batch_shape)
        twin._spread(self.mixture_distribution, self.component_distribution, twin.batch_shape)
        return twin
