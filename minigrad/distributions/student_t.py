"""Student's t-distribution."""

import math
from typing import Any, ClassVar

import numpy as np

from .. import random, stats
from ..core import dtypes
from ..core.op import Array
from ..ops.base.axes import ShapeLike
from ..ops.elementwise.special import PolygammaDifference, betaln, wide
from ..tensors.functions import where
from ..tensors.tensor import Tensor
from . import constraints, sampling
from .distribution import Broadcast, Parametric


class StudentT(Parametric):
    """Student's t-distribution with `df` degrees of freedom, shifted by `loc` and stretched by `scale`."""

    arg_constraints: ClassVar = {"df": constraints.positive, "loc": constraints.real, "scale": constraints.positive}
    support, _may_be_infinite = constraints.real, ("df",)
    df, loc, scale = Broadcast(), Broadcast(), Broadcast()

    def __init__(self, df: Any, loc: Any = 0.0, scale: Any = 1.0, validate_args: bool | None = None) -> None:
        super().__init__(self._hold(df=df, loc=loc, scale=scale), (), validate_args)

    def _half_df(self) -> Array:
        return np.minimum(wide(self.df) / 2, 1e20)  # from there on it is the normal distribution, to rounding

    @property
    def mean(self) -> Tensor:
        return where(self.df > 1, self.loc, math.nan)

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        finite = self.scale.square() * (1 + 2 / (self.df - 2))
        return where(self.df > 2, finite, where(self.df > 1, math.inf, math.nan).astype(self._dtype))

    def rsample(self, sample_shape: ShapeLike = ()) -> Tensor:
        shape, half = self._extended_shape(sample_shape), self._half_df()
        spread = np.exp((np.log(half) - sampling.log_gamma(half, shape)) / 2)
        noise = random.normal(size=shape, dtype=dtypes.float64, device=self._device)
        return self._rounded(self.loc + self.scale * noise * spread)

    def log_prob(self, value: Any) -> Tensor:
        return stats.t.logpdf(self._value(value), self.df, self.loc, self.scale)  # type: ignore[no-any-return]

    def entropy(self) -> Tensor:
        half = self._half_df()
        rise = PolygammaDifference(0)(half, np.float64(0.5))
        return self._rounded((half + 0.5) * rise + np.log(2 * half) / 2 + betaln(half, 0.5) + wide(self.scale).log())
