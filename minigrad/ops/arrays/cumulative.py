"""Cumulative sums, products and extrema along an axis: prefix scans."""

import math
from typing import Any, ClassVar

import numpy as np

from ...core import dtypes
from ...core.dtypes import DType, DTypeLike, as_dtype
from ...core.op import Array, OnComplex, Op, Spec
from ...core.verification import require
from ..base.axes import along, with_size
from ..base.batching import AlongAxis
from ..base.broadcasts import LARGE
from ..base.numpy_api import implements
from ..base.operands import cast, detach, widen
from ..base.precision import full_precision
from ..base.tangents import linear
from ..elementwise.arithmetic import add, nan_to_num, subtract
from ..elementwise.family import drop_unused, where
from ..elementwise.transcendental import exp, log
from .shape import at_least, axis_or_flat, concatenate

# From this many elements in a row, adding whole rows beats NumPy's walk down each column.
_WIDE_ROW = 128
_BLOCK = 1 << 17  # elements at a time


class Cumulative(AlongAxis, family=True):
    """The base of prefix scans. Floats are accumulated in float64, so a long scan does not drift."""

    exclusive: bool
    reverse: bool
    ufunc: ClassVar[Any]

    def forward(self, x: Array) -> Array:
        out = np.empty_like(x, order="C")
        source, target = np.moveaxis(x, self.axis, 0), np.moveaxis(out, self.axis, 0)
        if self.reverse:
            source, target = source[::-1], target[::-1]
        if self.exclusive:
            target[:1] = self.ufunc.identity
            source, target = source[:-1], target[1:]
        carried = dtypes.common(x.dtype, dtypes.float64) if dtypes.kind(x.dtype) in "fc" else x.dtype
        if self.axis < x.ndim - 1 and source.size and source[0].size >= _WIDE_ROW:
            target[0] = running = source[0].astype(carried)
            for position, row in enumerate(source[1:], 1):
                target[position] = self.ufunc(running, row, out=running)
        elif type(x) is np.ndarray and x.ndim > 1 and source.size > _BLOCK:  # the wide copies stay in the cache
            step = 2 * max(_BLOCK // source[:, 0].size // 2, 1)
            for start in range(0, source.shape[1], step):
                self.write(target[:, start : start + step], source[:, start : start + step], carried)
        else:
            self.write(target, source, carried)
        return out

    def write(self, target: Array, source: Array, carried: DType) -> None:
        target[...] = self.down_columns(source.astype(carried, copy=False))

    def down_columns(self, x: Array) -> Array:
        return self.ufunc.accumulate(x, axis=0)

    def infer(self, x: Spec) -> Spec:
        return Spec(x.shape, x.dtype)


class Cumsum(Cumulative):
    ufunc = np.add
    _reads_inputs = False
    _takes = "numbers"
    jvp = linear

    def write(self, target: Array, source: Array, carried: DType) -> None:
        is_long = type(source) is np.ndarray and source.ndim > 1 and source.size > LARGE
        if is_long and carried == dtypes.float64 and source.shape[1] % 2 == 0:
            pairs = np.empty_like(source[:, ::2], np.complex128)  # each sum waits for the last, so two take no longer
            pairs.real, pairs.imag = source[:, ::2], source[:, 1::2]
            np.add.accumulate(pairs, out=pairs)
            target[:, ::2], target[:, 1::2] = pairs.real, pairs.imag
        else:
            super().write(target, source, carried)

    def backward(self, grad: Array, out: None, x: Spec) -> Array:
        return Cumsum(self.axis, self.exclusive, not self.reverse)(grad)


class Cumprod(Cumulative):
    ufunc = np.multiply
    _on_complex = OnComplex.HOLOMORPHIC

    def backward(self, grad: Array, out: None, x: Array) -> Array:
        # The product before each element, times what flows back to it. No division, so zeros are no trouble.
        axis, reverse = self.axis, self.reverse
        grad = _delayed(grad, axis, not reverse, 0) if self.exclusive else grad
        flowing = Recurrence(axis, not reverse)(grad, _neighbours(x, axis, reverse)[1])
        return drop_unused(flowing, flowing * Cumprod(axis, True, reverse)(x))


class RunningExtreme(Cumulative, family=True):
    """A cumulative maximum or minimum. Never `exclusive`, since the ufunc has no identity."""

    _reads_output = True
    _on_complex = OnComplex.OWN_RULE

    def down_columns(self, x: Array) -> Array:
        if isinstance(x, np.ndarray):
            return super().down_columns(x)
        x = x.copy()  # a GPU accumulates only sums and products, so use the Hillis-Steele scan
        for step in range(len(x).bit_length()):
            x[2**step :] = self.ufunc(x[2**step :], x[: -(2**step)])
        return x

    def backward(self, grad: Array, out: Array, x: Array) -> Array:
        # Over a stretch where the extreme stays the same, each result is shared by the ties up to there.
        grad = widen(grad)
        before, after = _neighbours(out, self.axis, self.reverse)
        stays = cast((before == after) | (before != before), grad.dtype)
        winners = (x == out) | (x != x)
        ties = Recurrence(self.axis, self.reverse)(cast(winners, grad.dtype), stays)
        return where(winners, Recurrence(self.axis, not self.reverse)(grad / ties, stays), 0)

    def _check_form(self, *inputs: Spec) -> None:
        super()._check_form(*inputs)
        require(not self.exclusive, "to be inclusive", TypeError)


class Cummax(RunningExtreme):
    ufunc = np.maximum


class Cummin(RunningExtreme):
    ufunc = np.minimum


class Recurrence(AlongAxis):
    """The linear recurrence `out[i] = terms[i] + links[i - 1] * out[i - 1]`, as a parallel scan.

    A zero passes nothing on, even if it meets inf or NaN.
    """

    reverse: bool
    _reads_output = True
    _on_complex = OnComplex.HOLOMORPHIC

    def forward(self, terms: Array, links: Array) -> Array:
        out = terms.astype(dtypes.common(terms.dtype, dtypes.float64))
        totals, spans = np.moveaxis(out, self.axis, 0), np.moveaxis(links.astype(out.dtype), self.axis, 0)
        if self.reverse:
            totals, spans = totals[::-1], spans[::-1]
        reach = 1
        while reach < len(totals):  # each total has `reach` terms so far, and `spans` link places that far apart
            totals[reach:] += _passed_on(spans, totals[:-reach])
            spans, reach = _passed_on(spans[reach:], spans[:-reach]), 2 * reach
        return out.astype(terms.dtype, copy=False)

    def backward(self, grad: Array, out: Array, terms: Array, links: Array) -> tuple[Any, ...]:
        flowing = Recurrence(self.axis, not self.reverse)(grad, links)
        sent, arriving = _neighbours(out, self.axis, self.reverse)[0], _neighbours(flowing, self.axis, self.reverse)[1]
        return flowing, lambda: drop_unused(arriving, arriving * sent)

    def infer(self, terms: Spec, links: Spec) -> Spec:
        return Spec(terms.shape, terms.dtype)

    def _check_sizes(self, terms: Spec, links: Spec) -> None:
        count = max(terms.shape[self.axis] - 1, 0)
        require(links.shape == with_size(terms.shape, self.axis, count), "a link between each two terms")


def _passed_on(a: Array, b: Array) -> Array:
    product = a * b
    return np.where((a == 0) | (b == 0), 0, product) if np.isnan(product).any() else product


def _neighbours(x: Array, axis: int, reverse: bool) -> tuple[Array, Array]:
    """Of each two adjacent elements, the one that a scan meets first, and the other."""
    heads, tails = x[along(axis, slice(-1))], x[along(axis, slice(1, None))]
    return (tails, heads) if reverse else (heads, tails)


def _delayed(x: Array, axis: int, reverse: bool, filler: Any) -> Array:
    """`x` moved one place on in the direction of a scan, with `filler` in the place that is left."""
    parts = [where(True, filler, x[along(axis, slice(1))]), _neighbours(x, axis, reverse)[0]]
    return concatenate(parts[::-1] if reverse else parts, axis)


def accumulated(op: Op, x: Array, dtype: DTypeLike) -> Array:
    """A sum or product under NumPy's `dtype=`, the type of both the terms and the result."""
    if dtype is None:
        return op(cast(x, dtypes.summed(x.dtype)))
    return cast(accumulated(op, cast(x, as_dtype(dtype)), None), as_dtype(dtype))


@implements(np.cumsum)
@full_precision
def cumsum(
    x: Array, axis: int | None = None, dtype: DTypeLike = None, *, exclusive: bool = False, reverse: bool = False
) -> Array:
    """The running sum along `axis`, or of all elements flattened.

    `exclusive` leaves each element out of its own sum, and `reverse` sums from the end.

    >>> mg.cumsum([1, 2, 3], exclusive=True, reverse=True)
    Tensor([5, 3, 0])
    """
    x, axis = axis_or_flat("cumsum", at_least(1, x), axis)
    return accumulated(Cumsum(axis, bool(exclusive), bool(reverse)), x, dtype)


@implements(np.cumprod)
@full_precision
def cumprod(
    x: Array, axis: int | None = None, dtype: DTypeLike = None, *, exclusive: bool = False, reverse: bool = False
) -> Array:
    """The running product, with the options of `cumsum`. The gradient is right at zeros too."""
    x, axis = axis_or_flat("cumprod", at_least(1, x), axis)
    return accumulated(Cumprod(axis, bool(exclusive), bool(reverse)), x, dtype)


def product_of_others(x: Array) -> Array:
    """For each element, the product of the others along the last axis. No division, so zeros are safe."""
    return cumprod(x, -1, exclusive=True) * cumprod(x, -1, exclusive=True, reverse=True)


def extreme_value(dtype: DType, *, highest: bool) -> Any:
    """The highest or lowest value of a type: the minimum or maximum of no elements."""
    if dtypes.is_integer(dtype):
        return np.iinfo(dtype).max if highest else np.iinfo(dtype).min
    return highest if dtype.kind == "b" else math.inf if highest else -math.inf


def _running(kind: type[RunningExtreme], x: Array, axis: int | None, exclusive: bool, reverse: bool) -> Array:
    x, axis = axis_or_flat(kind._name, at_least(1, x), axis)
    out = kind(axis, False, bool(reverse))(x)
    return _delayed(out, axis, reverse, extreme_value(x.dtype, highest=kind is Cummin)) if exclusive else out


def cummax(x: Array, axis: int | None = None, *, exclusive: bool = False, reverse: bool = False) -> Array:
    """The running maximum, with the options of `cumsum`. NaN propagates, and ties share the gradient equally.

    With `exclusive`, it starts at `-inf` or the lowest integer of the type.
    """
    return _running(Cummax, x, axis, exclusive, reverse)


def cummin(x: Array, axis: int | None = None, *, exclusive: bool = False, reverse: bool = False) -> Array:
    """The running minimum; see `cummax`."""
    return _running(Cummin, x, axis, exclusive, reverse)


@full_precision
def logcumsumexp(x: Array, axis: int | None = None, *, exclusive: bool = False, reverse: bool = False) -> Array:
    """`log(cumsum(exp(x)))` without overflow or underflow. Where all terms are `-inf`, the gradient is 0."""
    x, axis = axis_or_flat("logcumsumexp", at_least(1, x), axis)
    if x.dtype.kind == "c":
        raise TypeError(f"logcumsumexp is not defined for {x.dtype}; convert with .astype() first")
    # Each sum is kept in units of its largest term. The units cancel, so they need no gradient.
    wide = cast(x, dtypes.float64)
    peak = nan_to_num(cummax(detach(wide), axis, reverse=reverse), nan=float(np.finfo(np.float64).max))
    scaled = Recurrence(axis, bool(reverse))(
        exp(subtract(wide, peak)), exp(subtract(*_neighbours(peak, axis, reverse)))
    )
    out = cast(add(where(scaled == 0, -math.inf, log(scaled)), peak), dtypes.inexact(x.dtype))
    return _delayed(out, axis, reverse, -math.inf) if exclusive else out
