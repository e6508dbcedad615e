"""The categorical distribution, and what it shares with Bernoulli's."""

import math
from typing import Any, ClassVar

import numpy as np

from ..core import dtypes
from ..core.op import Shape
from ..core.sizes import lenient, same_shape
from ..nn.activations import log_softmax, softmax
from ..ops.arrays.index import CheckRange, take_along_axis
from ..ops.base.axes import ShapeLike
from ..tensors.creation import arange, asarray
from ..tensors.functions import broadcast_to, where
from ..tensors.tensor import Tensor
from . import constraints, sampling
from .constraints import Constraint, refuse
from .distribution import Parametric


def weighted(weights: Tensor, logs: Tensor) -> Tensor:
    """`weights * logs`, in which a weight of 0 cancels an infinity."""
    return weights * where((weights == 0) & ~np.isfinite(logs), 0, logs)


class Choice(Parametric):
    """A choice among finitely many values, given by `probs` or by `logits`."""

    has_rsample, has_enumerate_support = False, True
    _param: Tensor  # the one that was given

    def _hold_either(self, probs: Any, logits: Any) -> Shape:
        if (probs is None) == (logits is None):
            raise ValueError(f"{type(self).__name__}: give either probs or logits, and not both")
        self._is_logits = probs is None
        return self._hold(_param=logits if probs is None else probs)

    def _log(self, probability: Tensor, logarithm: Tensor, exact: bool) -> Tensor:
        """Unless `exact`, a probability of 0 counts as one that has been rounded away, as in PyTorch."""
        digits = 7 if self._dtype.name == "bfloat16" else np.finfo(self._dtype).nmant
        return where(probability == 0, -math.inf if exact else -digits * math.log(2), logarithm)

    def _enumerated(self, values: Tensor, expand: bool) -> Tensor:
        column = values.reshape(-1, *[1] * len(self.batch_shape))
        return broadcast_to(column, (len(values), *self.batch_shape)) if expand else column

    def __repr__(self) -> str:
        return f"{type(self).__name__}({'logits' if self._is_logits else 'probs'}: {self._param.shape})"


class Categorical(Choice):
    """The distribution of an index along the last axis of `probs` or `logits`, which need not be normalized.

    >>> mg.distributions.Categorical(logits=mg.tensor([0.0, -mg.inf, 0.0])).probs
    Tensor([0.5, 0. , 0.5])
    """

    arg_constraints: ClassVar = {"probs": constraints.simplex, "logits": constraints.real_vector}

    def __init__(self, probs: Any = None, logits: Any = None, validate_args: bool | None = None) -> None:
        shape = self._hold_either(probs, logits)
        if not shape or not lenient(shape[-1]):
            raise ValueError(f"Categorical: parameters of shape {shape} have no classes along a last axis")
        self._num_events = shape[-1]
        super().__init__(shape[:-1], (), validate_args)
        if self._validate_args:
            name, best = "logits" if self._is_logits else "probs", self._param.detach().max(-1)
            if not self._is_logits:
                constraints.nonnegative._require("Categorical: probs", self._param)
            has_odds = (best > (-math.inf if self._is_logits else 0)) & (best < math.inf)
            refuse(f"Categorical: a row of {name} has the maximum {{}}, so it gives no odds", ~has_odds, best)

    @property
    def support(self) -> Constraint:
        return constraints.integer_interval(0, self._num_events - 1)

    @property
    def param_shape(self) -> Shape:
        """The shape of `probs` and `logits`."""
        return (*self.batch_shape, self._num_events)

    def _for_batch(self, x: Tensor) -> Tensor:
        return x if same_shape(x.shape, self.param_shape) else broadcast_to(x, self.param_shape)

    @property
    def probs(self) -> Tensor:
        """The probability of each class."""
        given = self._param.astype(self._dtype) if self._param.dtype != self._dtype else self._param
        return self._for_batch(softmax(given, -1) if self._is_logits else given / given.sum(-1, keepdims=True))

    @property
    def logits(self) -> Tensor:
        """The logarithms of `probs`."""
        return self._logs(exact=False)

    def _logs(self, exact: bool) -> Tensor:
        if self._is_logits:
            return self._for_batch(log_softmax(self._param, -1))
        return self._log(probs := self.probs, probs.log(), exact)

    @property
    def mean(self) -> Tensor:
        """NaN, since classes have no order."""
        return self._broadcast(self._tensor(math.nan))

    @property
    def variance(self) -> Tensor:
        """NaN, since classes have no order."""
        return self.mean

    @property
    def mode(self) -> Tensor:
        return self._for_batch(self._param).argmax(-1)

    def sample(self, sample_shape: ShapeLike = ()) -> Tensor:
        return asarray(sampling.categorical(self.probs, self._extended_shape(sample_shape)))

    def log_prob(self, value: Any) -> Tensor:
        x, logits = self._value(value if hasattr(value, "dtype") else asarray(value)), self.logits
        labels, rank = x.astype(dtypes.int64)[..., None], max(x.ndim + 1, logits.ndim)
        logits, labels = (each[(None,) * (rank - each.ndim)] for each in (logits, labels))
        return asarray(take_along_axis(logits, CheckRange("Categorical", 0, self._num_events)(labels)))[..., 0].copy()

    def entropy(self) -> Tensor:
        return -weighted(self.probs, self.logits).sum(-1)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._enumerated(arange(self._num_events, device=self._device), expand)
