"""The Bernoulli distribution."""

import math
from typing import Any, ClassVar

from .. import random
from ..core.op import Shape
from ..ops.base.axes import ShapeLike
from ..ops.elementwise.special import wide
from ..tensors.functions import logaddexp, where
from ..tensors.tensor import Tensor
from . import constraints
from .categorical import Choice, weighted


class Bernoulli(Choice):
    """The distribution that gives 1.0 with the probability `probs`, or `sigmoid(logits)`, and else 0.0."""

    arg_constraints: ClassVar = {"probs": constraints.unit_interval, "logits": constraints.real}
    support = constraints.boolean

    def __init__(self, probs: Any = None, logits: Any = None, validate_args: bool | None = None) -> None:
        super().__init__(self._hold_either(probs, logits), (), validate_args)
        if self._validate_args:
            name = "logits" if self._is_logits else "probs"
            self.arg_constraints[name]._require(f"Bernoulli: {name}", self._param)

    @property
    def param_shape(self) -> Shape:
        """The shape of `probs` and `logits`."""
        return self.batch_shape

    @property
    def probs(self) -> Tensor:
        """The probability of a 1."""
        return self._chances()[0]

    @property
    def logits(self) -> Tensor:
        """The log odds of a 1."""
        if self._is_logits:
            return self._broadcast(self._param)
        of_one, of_zero = self._logs(exact=False)
        return of_one - of_zero

    def _chances(self) -> tuple[Tensor, Tensor]:
        """The probabilities of 1 and of 0."""
        x = self._broadcast(self._param)
        return (x.sigmoid(), (-x).sigmoid()) if self._is_logits else (x, 1 - x)

    def _logs(self, exact: bool) -> tuple[Tensor, Tensor]:
        x = self._broadcast(self._param)
        if self._is_logits:
            return -logaddexp(-x, 0), -logaddexp(x, 0)
        return self._log(x, x.log(), exact), self._log(1 - x, (-x).log1p(), exact)

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def mode(self) -> Tensor:
        return where(self.probs == 0.5, math.nan, (self.probs > 0.5).astype(self._dtype))

    @property
    def variance(self) -> Tensor:
        of_one, of_zero = self._chances()
        return of_one * of_zero

    def sample(self, sample_shape: ShapeLike = ()) -> Tensor:
        given = wide(self._param.detach())  # float32 cannot tell rare events from impossible ones
        probs = given.sigmoid() if self._is_logits else given
        return random.bernoulli(probs, self._extended_shape(sample_shape)).astype(self._dtype)

    def log_prob(self, value: Any) -> Tensor:
        x, (of_one, of_zero) = self._value(value), self._logs(exact=False)
        return weighted(x, of_one) + weighted(1 - x, of_zero)

    def entropy(self) -> Tensor:
        of_one, of_zero = map(weighted, self._chances(), self._logs(exact=False))
        return -(of_one + of_zero)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._enumerated(self._tensor([0, 1]), expand)
