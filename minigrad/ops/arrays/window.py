"""Padding, and windows that slide over the last axes: what convolution and pooling are made of."""

import itertools
import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from ...core import dtypes
from ...core.devices import cupy, on_device
from ...core.op import Array, Primitive, Shape, Spec
from ...core.sizes import any_below
from ...core.verification import require
from ..base.batching import all_mapped
from ..base.tangents import linear
from .index import getitem

Widths: TypeAlias = tuple[tuple[int, int], ...]  # before and after, along each axis


def extended(shape: Shape, widths: Widths) -> Shape:
    return tuple([before + size + after for size, (before, after) in zip(shape, widths, strict=True)])


def may_pad(widths: Widths) -> bool:
    """Whether any width is dynamic or not zero."""
    return any(type(width) is not int or width for pair in widths for width in pair)


def interior(widths: Widths) -> tuple[Array, ...]:
    """The index that undoes padding of the last axes."""
    return (..., *[slice(before or None, -after or None) for before, after in widths])


class Pad(Primitive):
    """Surrounds its input with a constant. `widths` has a pair for every axis."""

    widths: Widths
    fill: float
    _reads_inputs = False
    _key_of = staticmethod(lambda op: (op.widths, repr(op.fill)))  # 0.0 is not -0.0

    def forward(self, x: Array) -> Array:
        out = np.full_like(x, self.fill, shape=extended(x.shape, self.widths))
        out[interior(self.widths)] = x
        return out

    def backward(self, grad: Array, out: None, x: Spec) -> Array:
        return cropped(grad, self.widths)

    def batch(self, inputs: Sequence[Array], mapped: Sequence[bool]) -> Array:
        return padded(inputs[0], self.widths, self.fill)

    def infer(self, x: Spec) -> Spec:
        return Spec(extended(x.shape, self.widths), x.dtype)

    def _check_sizes(self, x: Spec) -> None:
        require(not isinstance(self.fill, complex) or x.dtype.kind == "c", "a real fill")
        with np.errstate(all="ignore"):
            np.full((), self.fill, x.dtype)

    def jvp(self, tangents: Sequence[Array], out: Array, x: Array) -> Array:
        return Pad(self.widths, 0)(*tangents)


def padded(x: Array, widths: Widths, fill: float = 0) -> Array:
    """`x` with its last axes padded, or `x` itself."""
    return Pad(((0, 0),) * (x.ndim - len(widths)) + widths, fill)(x) if may_pad(widths) else x


def cropped(x: Array, widths: Widths) -> Array:
    """`x` without the padding of its last axes."""
    if not may_pad(widths):
        return x
    sizes = x.shape[x.ndim - len(widths) :]
    return getitem(x, (..., *[slice(before, size - after) for size, (before, after) in zip(sizes, widths)]))


class Windowed(Primitive, family=True):
    """The base of sliding-window ops. A window holds `size` elements `dilation` apart, and moves in steps of `stride`.

    Each setting has an entry for each of the last axes. Any axes before those are a batch.
    """

    size: Shape
    stride: Shape
    dilation: Shape

    def batch(self, inputs: Sequence[Array], mapped: Sequence[bool]) -> Array:
        return self(*all_mapped(inputs, mapped))

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def span(self) -> Shape:
        """The extent of a dilated window along each axis."""
        return tuple([(size - 1) * dilation + 1 for size, dilation in zip(self.size, self.dilation)])

    def positions(self, shape: Shape) -> Shape:
        """How many windows fit along each of the last axes."""
        lengths = shape[-self.rank :]
        counts = [(length - span) // stride + 1 for length, span, stride in zip(lengths, self.span, self.stride)]
        if len(lengths) < self.rank or any_below(counts, 1):
            raise ValueError(f"{self._name}: a window that spans {self.span} does not fit in {lengths}")
        return tuple(counts)

    def taps(self, x: Array) -> list[Array]:
        """For each element of a window, a view of `x` with that element of all windows."""
        return _grids(x, self.size, self.dilation, self.positions(x.shape), self.stride)

    def _check_form(self, *inputs: Spec) -> None:
        ranks = {len(setting) for setting in self._settings}
        require(len(ranks) == 1 and 0 < self.rank <= inputs[0].ndim, "an entry for each of the last axes", TypeError)


def _grids(x: Array, counts: Shape, shifts: Shape, sizes: Shape, steps: Shape) -> list[Array]:
    """Views of `sizes` elements `steps` apart. There are `counts` of them, `shifts` apart."""
    slices = [
        [slice(start, start + (size - 1) * step + 1, step) for start in range(0, count * shift, shift)]
        for count, shift, size, step in zip(counts, shifts, sizes, steps)
    ]
    return [x[(..., *index)] for index in itertools.product(*slices)]


class Unfold(Windowed):
    """Sliding windows as a strided view (im2col): `(..., *spatial)` becomes `(..., *positions, *size)`."""

    _reads_inputs = False
    _is_view = True
    jvp = linear

    def forward(self, x: Array) -> Array:
        shape, outer = self.infer(x).shape, x.strides[: -self.rank]
        axes = zip(shape[len(outer) :], self.stride + self.dilation, x.strides[-self.rank :] * 2)
        steps = [jump * (step if size > 1 else 1) for size, step, jump in axes]  # a step not taken may be of any length
        if on_device(x):
            return cupy().lib.stride_tricks.as_strided(x, shape, (*outer, *steps))
        return np.lib.stride_tricks.as_strided(x, shape, (*outer, *steps), writeable=False)

    def backward(self, grad: Array, out: None, x: Spec) -> Array:
        return Fold(self.size, self.stride, self.dilation, x.shape[-self.rank :])(grad)

    def infer(self, x: Spec) -> Spec:
        return Spec((*x.shape[: -self.rank], *self.positions(x.shape), *self.size), x.dtype)


class Fold(Windowed):
    """The adjoint of `Unfold` (col2im): `(..., *positions, *size)` is added up into `(..., *spatial)`."""

    spatial: Shape
    _reads_inputs = False
    jvp = linear

    def forward(self, windows: Array) -> Array:
        shape, positions = self.infer(windows).shape, self.positions(self.spatial)
        # In the memory order of what is added to it
        out = np.zeros_like(windows[(..., *[0] * self.rank)], dtypes.widened(windows.dtype), shape=shape)
        if math.prod(self.size) <= math.prod(positions):
            for tap, offset in zip(self.taps(out), np.ndindex(self.size)):
                tap += windows[(..., *offset)]
        else:
            places = _grids(out, positions, self.stride, self.size, self.dilation)
            for place, position in zip(places, np.ndindex(positions)):
                place += windows[(..., *position, *[slice(None)] * self.rank)]
        return out.astype(windows.dtype, copy=False)

    def backward(self, grad: Array, out: None, windows: Spec) -> Array:
        return Unfold(self.size, self.stride, self.dilation)(grad)

    def infer(self, windows: Spec) -> Spec:
        return Spec((*windows.shape[: -2 * self.rank], *self.spatial), windows.dtype)

    def _check_sizes(self, windows: Spec) -> None:
        wanted = (*self.positions(self.spatial), *self.size)
        require(windows.shape[-2 * self.rank :] == wanted, "windows that fit its settings")
