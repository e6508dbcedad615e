"""Where `scipy.special` looks for a differentiable form of its functions. For any other, it asks for an array."""

import math

import minigrad as mg

from .. import digamma, erf, erfc, erfinv, gammaln, xlogy
from .. import digamma as psi
from .. import sigmoid as expit
from ..tensors.tensor import Tensor

__all__ = ["digamma", "entr", "erf", "erfc", "erfinv", "expit", "gammaln", "logit", "ndtr", "psi", "xlogy"]


def logit(x: Tensor, /) -> Tensor:
    """The inverse of `expit`."""
    return mg.where(mg.abs(x - 0.5) < 0.25, 2 * mg.atanh(2 * x - 1), mg.log(x / (1 - x)))  # each where it is accurate


def ndtr(x: Tensor, /) -> Tensor:
    """The distribution function of the standard normal."""
    return erfc(x * -math.sqrt(0.5)) / 2


def entr(x: Tensor, /) -> Tensor:
    """`-x * log(x)`, which is 0 at 0 and `-inf` below."""
    return mg.where(x < 0, -math.inf, -xlogy(x, x))
