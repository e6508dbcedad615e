"""Sum pooling and max pooling.

NumPy is slow at reducing short axes, so these go through a small window element by element, for all windows at once.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...core import dtypes
from ...core.op import Array, Fused, Shape, Spec
from ...core.verification import require
from ..arrays.reduce import Max, Min, Reduction, Sum
from ..arrays.shape import broadcast_to, expand_dims
from ..arrays.window import Fold, Unfold, Widths, Windowed, cropped, extended, padded
from ..base.dynamic import positions
from ..base.tangents import linear
from ..elementwise.family import where
from ..elementwise.logic import equal, isnan
from ..kernels.summation import SHORT_SUM


class Pooling(Windowed, Fused, family=True):
    """The base of pooling ops. The padding takes no part in any result."""

    padding: Widths

    @property
    def is_small(self) -> bool:
        return math.prod(self.size) <= SHORT_SUM

    def infer(self, x: Spec) -> Spec:
        counts = self.positions(extended(x.shape[-self.rank :], self.padding))
        return Spec((*x.shape[: -self.rank], *counts), x.dtype)

    def unfold(self, x: Array, fill: float) -> Array:
        return Unfold(self.size, self.stride, self.dilation)(padded(x, self.padding, fill))

    def fold(self, windows: Array, shape: Shape) -> Array:
        spatial = extended(shape[-self.rank :], self.padding)
        return cropped(Fold(self.size, self.stride, self.dilation, spatial)(windows), self.padding)

    def reduce(self, kind: type[Reduction], windows: Array) -> Array:
        return kind(tuple(range(windows.ndim - self.rank, windows.ndim)), False)(windows)

    def per_window(self, result: Array) -> Array:
        """A result or its gradient, in a shape that broadcasts against the windows."""
        return expand_dims(result, range(-self.rank, 0))

    def combine(self, ufunc: np.ufunc, x: Array, fill: float) -> Array:
        first, *others = self.taps(padded(x, self.padding, fill))
        out = ufunc(first, others.pop()) if others else first.copy()
        for tap in others:
            ufunc(out, tap, out=out)
        return out

    def offsets(self, x: Spec) -> tuple[Array, int]:
        """The offset of each element of each window in the last axes of `x`, and the one that padding has."""
        spatial = x.shape[-self.rank :]
        beyond = math.prod(spatial)
        offsets = positions(beyond).astype(np.int32 if type(beyond) is int and beyond < 2**31 else np.int64)
        return self.unfold(offsets.reshape(spatial), beyond), beyond

    def winners(self, x: Array, maxima: Array) -> Array:
        """The offset of each window's first maximum, or of its last NaN."""
        (offsets, beyond), windows = self.offsets(x), self.unfold(x, _lowest(x))
        ranks = where(isnan(windows), ~offsets, where(equal(windows, self.per_window(maxima)), offsets, beyond))
        least = self.reduce(Min, ranks)
        return where(least < 0, ~least, least)


def _lowest(x: Array) -> float:
    return int(np.iinfo(x.dtype).min) if dtypes.is_integer(x.dtype) else -math.inf


class SumPool(Pooling):
    """The sum of each window, of 32-bit floats or wider."""

    _reads_inputs = False
    jvp = linear

    def forward(self, x: Array) -> Array:
        return self.combine(np.add, x, 0) if self.is_small else self.decompose(x)

    def decompose(self, x: Array) -> Array:
        return self.reduce(Sum, self.unfold(x, 0))

    def backward(self, grad: Array, out: None, x: Spec) -> Array:
        return self.fold(broadcast_to(self.per_window(grad), grad.shape + self.size), x.shape)


class MaxPool(Pooling):
    """The maximum of each window. Unlike in `Max`, one element of a tie gets all the gradient."""

    _reads_output = True

    def forward(self, x: Array) -> Array:
        return self.combine(np.maximum, x, _lowest(x)) if self.is_small else self.decompose(x)

    def decompose(self, x: Array) -> Array:
        return self.reduce(Max, self.unfold(x, _lowest(x)))

    def backward(self, grad: Array, out: Array, x: Array) -> Array:
        return MaxPoolGradient(*self._settings)(grad, x, out)

    def jvp(self, tangents: tuple[Array], out: Array, x: Array) -> Array:
        return MaxPoolTangent(*self._settings)(*tangents, x, out)

    def indices(self, x: Array, maxima: Array) -> Array:
        """Where each of the maxima lies, as an offset in the last axes of `x`."""
        return self.winners(x, maxima).astype(dtypes.int64)


class AtMaxima(Pooling, family=True):
    """The base of max pooling's derivatives. They are linear in one operand; the others are `x` and its maxima."""

    _is_decomposition_verified = False

    def is_usual(self, x: Array, maxima: Array) -> bool:
        return self.is_small and x.itemsize <= 8 and (maxima > -math.inf).all()  # no NaN, or tie with the padding

    def choices(self, x: Array, maxima: Array) -> Iterator[Array]:
        """For each element of a window in turn, the windows in which it is the first maximum. `x` is padded."""
        unclaimed = np.ones_like(maxima, bool)
        for tap in self.taps(x):
            chosen = tap == maxima
            chosen &= unclaimed
            unclaimed ^= chosen
            yield chosen

    def chosen(self, x: Array, maxima: Array) -> Array:
        # Going by way of the windows keeps the result in the memory order of `x`.
        candidates = where(self.unfold(x, _lowest(x)) < self.per_window(maxima), -1, self.offsets(x)[0])
        return equal(candidates, self.per_window(self.winners(x, maxima)))


def _masked(x: Array, mask: Array) -> Array:
    """Masking the bits is faster than `where`, and unlike a product of floats it makes no NaN of an infinity."""
    return (x.view(f"i{x.itemsize}") * mask).view(x.dtype)


class MaxPoolTangent(AtMaxima):
    """Takes from each window of `tangent` the element where the maximum lies in `x`."""

    def forward(self, tangent: Array, x: Array, maxima: Array) -> Array:
        if not self.is_usual(x, maxima):
            return self.decompose(tangent, x, maxima)
        out, taps = np.zeros_like(maxima), self.taps(padded(tangent, self.padding))
        for tap, chosen in zip(taps, self.choices(padded(x, self.padding, -math.inf), maxima)):
            out += _masked(tap, chosen)
        return out

    def decompose(self, tangent: Array, x: Array, maxima: Array) -> Array:
        return self.reduce(Sum, where(self.chosen(x, maxima), self.unfold(tangent, 0), 0))

    def backward(self, grad: Array, out: None, tangent: Array, x: Array, maxima: Array) -> tuple[Any, ...]:
        return MaxPoolGradient(*self._settings)(grad, x, maxima), None, None

    def infer(self, tangent: Spec, x: Spec, maxima: Spec) -> Spec:  # type: ignore[override]
        return Spec(maxima.shape, x.dtype)

    def _check_sizes(self, tangent: Spec, x: Spec, maxima: Spec) -> None:
        pooled = MaxPool(*self._settings).infer(x)
        require(tangent.shape == x.shape and maxima.shape == pooled.shape, "the shapes of its pooling")


class MaxPoolGradient(AtMaxima):
    """Puts each element of `grad` where the maximum of its window lies in `x`."""

    def forward(self, grad: Array, x: Array, maxima: Array) -> Array:
        if not self.is_usual(x, maxima):
            return self.decompose(grad, x, maxima)
        x = padded(x, self.padding, -math.inf)
        overlaps = any(span > stride for span, stride in zip(self.span, self.stride))
        out = np.zeros_like(x, dtypes.widened(x.dtype))
        aligned = np.empty_like(maxima, out.dtype)
        aligned[...] = grad
        for target, chosen in zip(self.taps(out), self.choices(x, maxima)):
            if overlaps:
                target += _masked(aligned, chosen)
            else:
                target[...] = _masked(aligned, chosen)
        return cropped(out, self.padding).astype(x.dtype, copy=False)

    def decompose(self, grad: Array, x: Array, maxima: Array) -> Array:
        return self.fold(where(self.chosen(x, maxima), self.per_window(grad), 0), x.shape)

    def backward(self, outer: Array, out: None, grad: Array, x: Array, maxima: Array) -> tuple[Any, ...]:
        return MaxPoolTangent(*self._settings)(outer, x, maxima), None, None

    def infer(self, grad: Spec, x: Spec, maxima: Spec) -> Spec:  # type: ignore[override]
        return Spec(x.shape, x.dtype)

    def _check_sizes(self, grad: Spec, x: Spec, maxima: Spec) -> None:
        require(grad.shape == maxima.shape == MaxPool(*self._settings).infer(x).shape, "the shapes of its pooling")
