"""Discrete Fourier transforms: all of `numpy.fft`, whose functions call these on tensors.

Integers give the default precision, and 16-bit floats are computed in float32.
"""

from typing import Any

from .core import dtypes
from .core.dtypes import DTypeLike
from .core.exports import claim_names
from .core.sizes import lenient
from .ops.arrays import fourier
from .ops.base.axes import as_integer
from .tensors.creation import arange, asarray
from .tensors.public import public_spelled
from .tensors.tensor import Tensor

__all__ = ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft", "fft2", "ifft2", "rfft2", "irfft2"]
__all__ += ["fftn", "ifftn", "rfftn", "irfftn", "fftshift", "ifftshift", "fftfreq", "rfftfreq"]

fft = public_spelled(fourier.fft)
ifft = public_spelled(fourier.ifft)
rfft = public_spelled(fourier.rfft)
irfft = public_spelled(fourier.irfft)
hfft = public_spelled(fourier.hfft)
ihfft = public_spelled(fourier.ihfft)
fft2 = public_spelled(fourier.fft2)
ifft2 = public_spelled(fourier.ifft2)
rfft2 = public_spelled(fourier.rfft2)
irfft2 = public_spelled(fourier.irfft2)
fftn = public_spelled(fourier.fftn)
ifftn = public_spelled(fourier.ifftn)
rfftn = public_spelled(fourier.rfftn)
irfftn = public_spelled(fourier.irfftn)
fftshift = public_spelled(fourier.fftshift)
ifftshift = public_spelled(fourier.ifftshift)


def fftfreq(n: int, d: Any = 1.0, device: str | None = None, *, dtype: DTypeLike = None) -> Tensor:
    """The frequency of each term of an `fft` of `n` samples that lie `d` apart. A tensor `d` gets a gradient.

    >>> mg.fft.fftfreq(4, 0.5)
    Tensor([ 0. ,  0.5, -1. , -0.5])
    """
    n = _length("fftfreq", n)
    return _per_period((arange(n, device=device or asarray(d).device) + n // 2) % n - n // 2, n, d, dtype)


def rfftfreq(n: int, d: Any = 1.0, device: str | None = None, *, dtype: DTypeLike = None) -> Tensor:
    """`fftfreq` for the terms of an `rfft`."""
    n = _length("rfftfreq", n)
    return _per_period(arange(n // 2 + 1, device=device or asarray(d).device), n, d, dtype)


def _length(name: str, n: int) -> int:
    if lenient((n := as_integer(name, "n", n)) < 1):
        raise ValueError(f"{name}: n must be at least 1, not {n}")
    return n


def _per_period(cycles: Tensor, n: int, d: Any, dtype: DTypeLike) -> Tensor:
    if dtype is None:
        dtype = dtypes.inexact(asarray(d).dtype)
    return asarray(asarray(cycles, dtypes.float64) / n / d, dtype)


claim_names(globals())
