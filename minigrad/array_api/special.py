"""Differentiable special functions that `scipy.special` dispatches to. For any other, SciPy asks for an array."""

import math

from ..tensors import functions
from ..tensors.functions import digamma, erf, erfc, erfinv, gammaln, xlogy
from ..tensors.functions import digamma as psi
from ..tensors.functions import sigmoid as expit
from ..tensors.tensor import Tensor

__all__ = ["digamma", "entr", "erf", "erfc", "erfinv", "expit", "gammaln", "logit", "ndtr", "psi", "xlogy"]


def logit(x: Tensor, /) -> Tensor:
    """The inverse of `expit`."""
    is_central = functions.abs(x - 0.5) < 0.25  # there the logarithm of the odds loses digits
    return functions.where(is_central, 2 * functions.atanh(2 * x - 1), functions.log(x / (1 - x)))


def ndtr(x: Tensor, /) -> Tensor:
    """The cumulative distribution function of the standard normal."""
    return erfc(x * -math.sqrt(0.5)) / 2


def entr(x: Tensor, /) -> Tensor:
    """`-x * log(x)`, which is 0 at 0 and `-inf` below."""
    return functions.where(x < 0, -math.inf, -xlogy(x, x))
