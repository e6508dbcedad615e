"""Differentiable special functions that `scipy.special` dispatches to. For any other, SciPy asks for an array."""

import math

from ..tensors import functions
from ..tensors.functions import (
    betaln,
    digamma,
    erf,
    erfc,
    erfinv,
    gamma,
    gammainc,
    gammaln,
    i0,
    i0e,
    i1,
    i1e,
    log_ndtr,
    ndtr,
    ndtri,
    polygamma,
    xlogy,
)
from ..tensors.functions import digamma as psi
from ..tensors.functions import sigmoid as expit
from ..tensors.tensor import Tensor

__all__ = ["digamma", "entr", "erf", "erfc", "erfinv", "expit", "gammaln", "logit", "ndtr", "psi", "xlogy"]
__all__ += ["betaln", "gamma", "gammainc", "i0", "i0e", "i1", "i1e", "log_ndtr", "ndtri", "polygamma"]


def logit(x: Tensor, /) -> Tensor:
    """The inverse of `expit`."""
    is_central = functions.abs(x - 0.5) < 0.25  # there the logarithm of the odds loses digits
    return functions.where(is_central, 2 * functions.atanh(2 * x - 1), functions.log(x / (1 - x)))


def entr(x: Tensor, /) -> Tensor:
    """`-x * log(x)`, which is 0 at 0 and `-inf` below."""
    return functions.where(x < 0, -math.inf, -xlogy(x, x))
