"""Discrete Fourier transforms. As in NumPy, all are made of transforms along one axis."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core import dtypes
from ...core.devices import on_device
from ...core.dtypes import real_type
from ...core.op import Array, Spec
from ...core.sizes import Size, lenient
from ...core.verification import require
from ..base.axes import Axes, ShapeLike, along, as_integer, as_integers, one_axis, with_size
from ..base.batching import AlongAxis
from ..base.dynamic import positions
from ..base.numpy_api import implements
from ..base.operands import cast, copy, operand, widen
from ..base.tangents import linear
from ..elementwise.arithmetic import conjugated, divide, multiply
from .index import getitem
from .manipulation import roll
from .window import padded

# The `norm` that scales the opposite direction as this one scales its own.
_OPPOSITE = {"backward": "forward", "ortho": "ortho", "forward": "backward"}
_SHORT = 16


class Fft(AlongAxis):
    """The transform of complex numbers; or with `real_length`, between that many reals and half of their spectrum."""

    inverse: bool
    norm: str
    real_length: int | Size | None
    _reads_inputs = False
    _takes = "floats"
    jvp = linear

    def forward(self, x: Array) -> Array:
        routines = (np.fft.fft, np.fft.ifft) if self.real_length is None else (np.fft.rfft, np.fft.irfft)
        routine: Any = routines[self.inverse]
        length, is_scaled = (
            self.real_length or x.shape[self.axis],
            self.norm != ("forward" if self.inverse else "backward"),
        )
        if is_scaled or length < _SHORT or x.dtype.char not in "fF" or on_device(x):
            return routine(x, self.real_length, self.axis, self.norm)
        # Unless it scales the result, NumPy goes through double precision, which takes ten times as long.
        out = routine(x, self.real_length, self.axis, _OPPOSITE[self.norm])
        out.ravel("K").view(np.float32)[...] *= length  # by parts, or an infinity would make NaN
        return out

    def backward(self, grad: Array, out: None, x: Spec) -> Array:
        adjoint = self._with(inverse=not self.inverse, norm=_OPPOSITE[self.norm])
        if self.real_length is None:
            return adjoint(grad)
        counts = self._counts(self.real_length, grad)
        return multiply(adjoint(grad), counts) if self.inverse else adjoint(divide(grad, counts))

    def _counts(self, length: int | Size, like: Array) -> Array:
        """How many frequencies each of the half spectrum stands for: itself, and its negative if that is another."""
        half: int = length // 2 + 1
        frequencies = positions(half, like=like)
        counts = cast(2 * frequencies % length != 0, real_type(like.dtype)) + 1
        return counts.reshape(half, *[1] * (like.ndim - 1 - self.axis))

    def infer(self, x: Spec) -> Spec:
        if self.real_length is None:
            return Spec(x.shape, x.dtype)
        if self.inverse:
            return Spec(with_size(x.shape, self.axis, self.real_length), real_type(x.dtype))  # type: ignore[arg-type]
        return Spec(with_size(x.shape, self.axis, self.real_length // 2 + 1), _complex_type(x.dtype))

    def _operand_types(self, *given: dtypes.DType) -> list[dtypes.DType]:
        wide = _complex_type(given[0])
        return [wide if self.real_length is None or self.inverse else real_type(wide)]

    def _check_form(self, *inputs: Spec) -> None:
        super()._check_form(*inputs)
        require(self.norm in _OPPOSITE, "a known norm", TypeError)

    def _check_sizes(self, x: Spec) -> None:
        size, length = x.shape[self.axis], self.real_length
        fits = length is None or (length > 0 and size == (length // 2 + 1 if self.inverse else length))
        require(size > 0 and fits, "a length that fits its operand")


def _complex_type(dtype: dtypes.DType) -> dtypes.DType:
    return dtypes.common(dtype, dtypes.complex64)


def _norm(name: str, norm: str | None) -> str:
    if norm is not None and norm not in _OPPOSITE:
        raise ValueError(f"{name}: norm must be 'backward', 'ortho' or 'forward', not {norm!r}")
    return norm or "backward"


def _resized(x: Array, axis: int, size: int) -> Array:
    """`x` cut off, or padded with zeros, to this size."""
    if size is x.shape[axis] or (type(size) is int is type(x.shape[axis]) and size == x.shape[axis]):
        return x
    x = getitem(x, along(axis, slice(size)))
    return padded(x, ((0, size - x.shape[axis]), *[(0, 0)] * (x.ndim - 1 - axis)))


def _along(name: str, x: Array, n: int | None, axis: int, norm: str | None, inverse: bool, real: bool) -> Array:
    """The transform along one axis. If it is `real`, `n` is the length of its real side."""
    axis, makes_real, dtype = one_axis(name, axis, x.ndim), real and inverse, x.dtype
    n = as_integer(name, "n", n) if n is not None else 2 * (x.shape[axis] - 1) if makes_real else x.shape[axis]
    if lenient(n < 1):
        raise ValueError(f"{name}: the length must be at least 1, but is {n} along axis {axis} of shape {x.shape}")
    if real and not inverse and dtype.kind == "c":
        raise TypeError(f"{name} takes real numbers, not {dtype}; use fft, or take .real first")
    x = _resized(widen(x), axis, n // 2 + 1 if makes_real else n)
    x = x if real and not inverse else cast(x, _complex_type(x.dtype))
    out = Fft(axis, inverse, _norm(name, norm), n if real else None)(x)
    return cast(out, dtype) if makes_real and dtypes.is_float(dtype) else out


def _over(name: str, x: Array, s: ShapeLike | None, axes: Axes, norm: str | None, inverse: bool, real: bool) -> Array:
    """The transform along several axes, in NumPy's order. Only the last is `real`."""
    x, sizes = operand(x), None if s is None else as_integers(name, "a size", s)
    places = (
        range(-(x.ndim if sizes is None else len(sizes)), 0) if axes is None else as_integers(name, "an axis", axes)
    )
    if sizes is not None and len(sizes) != len(places):
        raise ValueError(f"{name}: s is {s} and axes is {axes}, which differ in length")
    if not places:
        if real:
            raise IndexError(f"{name} needs at least one axis, but the shape is {x.shape} and axes is {axes}")
        return copy(x)
    lengths: Sequence[int | None] = [None] * len(places) if sizes is None else sizes
    steps = [
        (x.shape[one_axis(name, axis, x.ndim)] if type(n) is int and n == -1 else n, axis, real and at == len(places))
        for at, (n, axis) in enumerate(zip(lengths, places), 1)
    ]
    for n, axis, is_real in steps if real and inverse else reversed(steps):
        x = _along(name, x, n, axis, norm, inverse, is_real)
    return x


@implements(np.fft.fft)
def fft(a: Array, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """The discrete Fourier transform along `axis`, of `a` cut off or padded with zeros to length `n`.

    `norm` says which direction is divided by `n`: "backward", the default, or "forward"; "ortho" gives each the root.

    >>> mg.fft.fft([1.0, 2.0])
    Tensor([ 3.+0.j, -1.+0.j])
    """
    return _along("fft", operand(a), n, axis, norm, inverse=False, real=False)


@implements(np.fft.ifft)
def ifft(a: Array, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """The inverse of `fft`."""
    return _along("ifft", operand(a), n, axis, norm, inverse=True, real=False)


@implements(np.fft.rfft)
def rfft(a: Array, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """The first `n // 2 + 1` terms of the `fft` of real numbers. The others are their conjugates."""
    return _along("rfft", operand(a), n, axis, norm, inverse=False, real=True)


@implements(np.fft.irfft)
def irfft(a: Array, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """The `n` real numbers whose `rfft` is `a`. By default `n` is even."""
    return _along("irfft", operand(a), n, axis, norm, inverse=True, real=True)


@implements(np.fft.hfft)
def hfft(a: Array, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """The `fft`, which is real, of the Hermitian signal of length `n` that starts with `a`."""
    return _along("hfft", conjugated(operand(a)), n, axis, _OPPOSITE[_norm("hfft", norm)], inverse=True, real=True)


@implements(np.fft.ihfft)
def ihfft(a: Array, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """The inverse of `hfft`."""
    return conjugated(_along("ihfft", operand(a), n, axis, _OPPOSITE[_norm("ihfft", norm)], inverse=False, real=True))


@implements(np.fft.fftn)
def fftn(a: Array, s: ShapeLike | None = None, axes: Axes = None, norm: str | None = None) -> Array:
    """`fft` along the given `axes`, with the lengths `s`; by default along all, or the last `len(s)`."""
    return _over("fftn", a, s, axes, norm, inverse=False, real=False)


@implements(np.fft.ifftn)
def ifftn(a: Array, s: ShapeLike | None = None, axes: Axes = None, norm: str | None = None) -> Array:
    """The inverse of `fftn`."""
    return _over("ifftn", a, s, axes, norm, inverse=True, real=False)


@implements(np.fft.rfftn)
def rfftn(a: Array, s: ShapeLike | None = None, axes: Axes = None, norm: str | None = None) -> Array:
    """`fftn` of real numbers, with half of the spectrum along the last of the `axes`."""
    return _over("rfftn", a, s, axes, norm, inverse=False, real=True)


@implements(np.fft.irfftn)
def irfftn(a: Array, s: ShapeLike | None = None, axes: Axes = None, norm: str | None = None) -> Array:
    """The inverse of `rfftn`."""
    return _over("irfftn", a, s, axes, norm, inverse=True, real=True)


@implements(np.fft.fft2)
def fft2(a: Array, s: ShapeLike | None = None, axes: Axes = (-2, -1), norm: str | None = None) -> Array:
    """`fftn`, by default along the last two axes."""
    return _over("fft2", a, s, axes, norm, inverse=False, real=False)


@implements(np.fft.ifft2)
def ifft2(a: Array, s: ShapeLike | None = None, axes: Axes = (-2, -1), norm: str | None = None) -> Array:
    """`ifftn`, by default along the last two axes."""
    return _over("ifft2", a, s, axes, norm, inverse=True, real=False)


@implements(np.fft.rfft2)
def rfft2(a: Array, s: ShapeLike | None = None, axes: Axes = (-2, -1), norm: str | None = None) -> Array:
    """`rfftn`, by default along the last two axes."""
    return _over("rfft2", a, s, axes, norm, inverse=False, real=True)


@implements(np.fft.irfft2)
def irfft2(a: Array, s: ShapeLike | None = None, axes: Axes = (-2, -1), norm: str | None = None) -> Array:
    """`irfftn`, by default along the last two axes."""
    return _over("irfft2", a, s, axes, norm, inverse=True, real=True)


def _shifted(name: str, x: Array, axes: Axes, way: int) -> Array:
    x = operand(x)
    places = (
        range(x.ndim) if axes is None else [one_axis(name, at, x.ndim) for at in as_integers(name, "an axis", axes)]
    )
    return roll(x, [way * (x.shape[axis] // 2) for axis in places], places)


@implements(np.fft.fftshift)
def fftshift(x: Array, axes: Axes = None) -> Array:
    """A spectrum rolled so that the frequency 0 is in the middle, along the given axes or all."""
    return _shifted("fftshift", x, axes, 1)


@implements(np.fft.ifftshift)
def ifftshift(x: Array, axes: Axes = None) -> Array:
    """The inverse of `fftshift`."""
    return _shifted("ifftshift", x, axes, -1)
