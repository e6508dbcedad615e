"""Differentiable special functions that `scipy.special` dispatches to. For any other, SciPy asks for an array."""

import math

from ..core import dtypes
from ..ops.base.operands import promote
from ..ops.elementwise import incomplete_gamma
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
from ..tensors.public import public
from ..tensors.tensor import Tensor

__all__ = ["digamma", "entr", "erf", "erfc", "erfinv", "expit", "gammaln", "logit", "ndtr", "psi", "xlogy"]
__all__ += ["betaln", "gamma", "gammainc", "i0", "i0e", "i1", "i1e", "log_ndtr", "ndtri", "polygamma"]
__all__ += ["beta", "erfcinv", "gammaincc", "gammasgn", "multigammaln", "rgamma"]

gammaincc = public(incomplete_gamma.gammaincc)


def logit(x: Tensor, /) -> Tensor:
    """The inverse of `expit`."""
    is_central = functions.abs(x - 0.5) < 0.25  # there the logarithm of the odds loses digits
    return functions.where(is_central, 2 * functions.atanh(2 * x - 1), functions.log(x / (1 - x)))


def entr(x: Tensor, /) -> Tensor:
    """`-x * log(x)`, which is 0 at 0 and `-inf` below."""
    return functions.where(x < 0, -math.inf, -xlogy(x, x))


def erfcinv(x: Tensor, /) -> Tensor:
    """The inverse of `erfc`."""
    return ndtri(x / 2) * -math.sqrt(0.5)


def _is_pole(x: Tensor) -> Tensor:
    return (x <= 0) & (x == functions.floor(x))


def gammasgn(x: Tensor, /) -> Tensor:
    """The sign of `gamma(x)`, also where that overflows or underflows."""
    x = x * 1.0
    sign = functions.where(x < 0, 1 - 2 * (functions.floor(x) % 2), functions.copysign(1, x))
    return functions.where(functions.isnan(x) | (_is_pole(x) & (x < 0)), math.nan, sign)


def rgamma(x: Tensor, /) -> Tensor:
    """`1 / gamma(x)`. Below 1/2 it comes from the reflection formula, which has a gradient at the zeros too."""
    x = x * 1.0
    whole = functions.rint(x)
    sine = functions.sin(math.pi * (x - whole)) * (1 - 2 * (whole % 2))
    reflected = gamma(1 - x)
    overflows = _is_pole(x) & functions.isinf(reflected)
    return functions.where(x < 0.5, functions.where(overflows, 0, reflected * sine / math.pi), 1 / gamma(x))


def beta(a: Tensor, b: Tensor, /) -> Tensor:
    """`gamma(a) * gamma(b) / gamma(a + b)`."""
    dtype = promote(a, b, rule=dtypes.inexact)[0].dtype
    a, b = promote(a, b, rule=lambda _: dtypes.common(dtype, dtypes.float64))
    size, sign = functions.exp(betaln(a, b)), gammasgn(a) * gammasgn(b) * gammasgn(a + b)
    of_limit = functions.where(size < math.inf, 1 - 2 * (functions.maximum(a, b) % 2), 1)  # where poles cancel
    signed = size * functions.where(_is_pole(functions.minimum(a, b)) | functions.isnan(sign), of_limit, sign)
    at_zero = _is_pole(a + b) & ~_is_pole(a) & ~_is_pole(b)  # where the logarithm has no gradient
    return functions.where(at_zero, gamma(a) * gamma(b) * rgamma(a + b), signed).astype(dtype)


def multigammaln(a: Tensor, d: int, /) -> Tensor:
    """The logarithm of the gamma function of dimension `d`; NaN unless `a > (d - 1) / 2`."""
    if d < 1:
        raise ValueError(f"multigammaln: the dimension must be at least 1, not {d}")
    total = sum(gammaln(a - k / 2) for k in range(d)) + d * (d - 1) / 4 * math.log(math.pi)
    return functions.where(a > (d - 1) / 2, total, math.nan)
