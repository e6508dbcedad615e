"""Any Fourier transform as short complex ones of smooth lengths, which is all that a kernel knows."""

import math

import numpy as np

from ..core.op import Array, Primitive, Spec
from ..ops.arrays.fourier import Fft
from ..ops.arrays.shape import concatenate, moveaxis
from ..ops.arrays.window import padded
from ..ops.elementwise.arithmetic import Complex, conjugated, imag, real
from ..ops.elementwise.family import where

_RADICES = 8, 4, 2, 3, 5, 7, 11, 13
_LONGEST = 1024  # that stays in the cache, with a transform in each SIMD lane
_FEW, _WORTH_SPLITTING = 8, 256  # transforms, which would leave lanes empty; and their length


class ShortFft(Primitive, internal=True):
    """The forward transform along the last axis, times a `scale`, from and to real and imaginary parts."""

    scale: float

    def forward(self, *parts: Array) -> tuple[Array, ...]:
        z = np.fft.fft(Complex()(*parts))
        return z.real * self.scale, z.imag * self.scale

    def infer(self, *parts: Spec) -> tuple[Spec, ...]:
        return tuple([Spec(x.shape, x.dtype) for x in parts])


def radices(n: int) -> list[int]:
    """The small factors of a length. It is smooth if they are all."""
    found = []
    for radix in _RADICES:
        while n % radix == 0 and (radix != 8 or n & -n != 16):  # 4 and 4 take less work than 8 and 2
            found.append(radix)
            n //= radix
    return found


def roots(powers: Array, n: int) -> Array:
    """`exp(-2j * pi * powers / n)`, exact at the quarter turns."""
    quarters = (8 * powers + n) // (2 * n)
    return np.exp(-0.5j * np.pi * ((4 * powers - quarters * n) / n)) * np.array([1, -1j, -1, 1j])[quarters % 4]


def in_short_ffts(op: Fft, x: Array) -> Array:
    x = moveaxis(x, op.axis, -1)
    n = int(op.real_length or x.shape[-1])
    scale = n**-0.5 if op.norm == "ortho" else 1 / n if op.inverse == (op.norm == "backward") else 1.0
    if op.real_length is None:
        y = (_inverse if op.inverse else _forward)(x, scale)
    elif op.inverse:
        x = _with_real_ends(x, n)
        y = real(_inverse(concatenate([x, conjugated(x[..., (n - 1) // 2 : 0 : -1])], -1) if n > 2 else x, scale))
    else:
        y = _with_real_ends(_forward(Complex()(x, x.dtype.type(0)), scale)[..., : n // 2 + 1], n)
    return moveaxis(y, -1, op.axis)


def _with_real_ends(half: Array, n: int) -> Array:
    """In the spectrum of real numbers, a frequency that is its own negative has no imaginary part."""
    return Complex()(real(half), where(2 * np.arange(n // 2 + 1) % n == 0, 0, imag(half)))


def _inverse(z: Array, scale: float) -> Array:
    swapped = _forward(Complex()(imag(z), real(z)), scale)
    return Complex()(imag(swapped), real(swapped))


def _forward(z: Array, scale: float) -> Array:
    *batch, n = z.shape
    if math.prod(radices(n)) < n:
        return _by_convolution(z, scale)
    if n <= _LONGEST and (n < _WORTH_SPLITTING or math.prod(batch) >= _FEW):
        return Complex()(*ShortFft(scale)(real(z), imag(z)))
    # The four-step algorithm: as a matrix, transform the columns and then the rows.
    rows = max([size for size in range(1, math.isqrt(n) + 1) if not n % size])
    twiddles = roots(np.outer(np.arange(rows), np.arange(n // rows)), n).astype(z.dtype)
    columns = _forward(z.reshape(*batch, rows, n // rows).mT, 1.0).mT
    return _forward(columns * twiddles, scale).mT.reshape(z.shape)


def _by_convolution(z: Array, scale: float) -> Array:
    """Bluestein's algorithm, for a length with a large prime factor."""
    n = z.shape[-1]
    size = min([odd << ((2 * n - 2) // odd).bit_length() for odd in (1, 3, 5)])
    chirp = roots(np.arange(n) ** 2 % (2 * n), 2 * n)
    response = np.fft.fft(np.concatenate([chirp, np.zeros(size - 2 * n + 1), chirp[:0:-1]]).conj(), norm="forward")
    spectrum = _forward(padded(z * chirp.astype(z.dtype), ((0, size - n),)), 1.0)
    return _inverse(spectrum * response.astype(z.dtype), scale)[..., :n] * chirp.astype(z.dtype)
