"""Convolution over any number of axes, and its two gradients.

`sum(y * convolution(x, weight))` is linear in each of `x`, `weight` and `y`. Each op here is its derivative in one of
the three, so the backward rule of each is the other two.

    x: (batch, channels, *spatial)    weight: (filters, channels / groups, *size)    y: (batch, filters, *positions)
"""

import math
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from ...core.op import Array, Fused, OnComplex, Shape, Spec
from ...core.sizes import same_shape
from ...core.verification import require
from ..arrays.reduce import Sum
from ..arrays.shape import flip, moveaxis
from ..arrays.window import Fold, Unfold, Widths, cropped, extended, interior, padded
from ..base.tangents import multilinear
from ..linalg.product import Matmul
from .im2col import Im2col, contiguous

Sibling = TypeVar("Sibling", bound="ConvolutionOp")
_plan = lru_cache(256)(Im2col)


class ConvolutionOp(Fused, family=True):
    """The base of a convolution and its gradients, in 32 bits or wider. As in PyTorch, it is a cross-correlation."""

    stride: Shape
    padding: Widths
    dilation: Shape
    groups: int
    _on_complex = OnComplex.HOLOMORPHIC
    jvp = multilinear

    def sibling(self, kind: type[Sibling], *sizes: Shape) -> Sibling:
        return kind(self.stride, self.padding, self.dilation, self.groups, *sizes)

    def unfold(self, size: Shape) -> Unfold:
        return Unfold(size, self.stride, self.dilation)

    def positions(self, spatial: Shape, size: Shape) -> Shape:
        return self.unfold(size).positions(extended(spatial, self.padding))

    def im2col(self, x: Shape, weight: Shape, *, may_share: bool = False) -> Im2col:
        return _plan(
            Unfold._shared(weight[2:], self.stride, self.dilation), self.padding, self.groups, x, weight[0], may_share
        )

    def filters(self, weight: Array) -> Array:
        """For each group, a matrix with a filter in each row."""
        return weight.reshape(self.groups, weight.shape[0] // self.groups, math.prod(weight.shape[1:]))

    # The decompositions put the channels last, where native code finds them contiguous for SIMD.

    def windows(self, x: Array, size: Shape) -> Array:
        return self.unfold(size)(padded(x, self.padding))

    def rows(self, x: Array, rank: int) -> Array:
        """For each group, a matrix: the batch and `rank` positions go down, the channels and what follows across."""
        batch, channels, *others = x.shape
        x = moveaxis(x.reshape(batch, self.groups, channels // self.groups, *others), (1, 2), (0, 2 + rank))
        return x.reshape(self.groups, math.prod(x.shape[1 : 2 + rank]), math.prod(x.shape[2 + rank :]))

    def from_rows(self, rows: Array, batch: int, positions: Shape, channels: int, size: Shape = ()) -> Array:
        """`(batch, channels, *positions, *size)`, from matrices with `size` and then the channels across."""
        x = rows.reshape(self.groups, batch, *positions, *size, channels // self.groups)
        return moveaxis(x, (0, -1), (1, 2)).reshape(batch, channels, *positions, *size)

    def is_depthwise(self, weight: Shape) -> bool:
        """Whether each channel has one filter to itself, which leaves a matrix product nothing to do."""
        return same_shape(weight[:2], (self.groups, 1))

    def _check_form(self, *inputs: Spec) -> None:
        ranks = {len(each) for each in self._settings if type(each) is tuple} | {x.ndim - 2 for x in inputs}
        require(len(ranks) == 1 and self.stride, "an entry for each axis after the second", TypeError)

    def check_fit(self, x: Shape, weight: Shape, y: Shape) -> None:
        require(x[1] == weight[1] * self.groups and not y[1] % self.groups, "channels that fit its groups")
        require(y == (x[0], weight[0], *self.positions(x[2:], weight[2:])), "an input, a weight and an output that fit")


class Convolution(ConvolutionOp):
    def forward(self, x: Array, weight: Array) -> Array:
        plan = self.im2col(x.shape, weight.shape, may_share=type(x) is np.ndarray)
        y, filters = plan.new(x, (len(x), len(weight), *plan.positions)), self.filters(plan.reordered(weight))
        for groups, columns, result in plan.factors(x, y):
            _product(filters[groups, None], columns, out=result)
        return y

    def decompose(self, x: Array, weight: Array) -> Array:
        y, size, rank = self.infer(x, weight), weight.shape[2:], x.ndim - 2
        windows = self.windows(x, size)
        if self.is_depthwise(weight.shape):
            terms = windows * weight.reshape(self.groups, *[1] * rank, *size)
            return Sum(tuple(range(x.ndim, terms.ndim)), False)(terms)
        rows = Matmul()(self.rows(windows, rank), self.filters(weight).mT)
        return self.from_rows(rows, y.shape[0], y.shape[2:], y.shape[1])

    def backward(self, grad: Array, out: None, x: Array, weight: Array) -> tuple[Any, ...]:
        return (
            lambda: self.sibling(TransposedConvolution, x.shape[2:])(grad, weight),
            lambda: self.sibling(ConvolutionWeightGradient, weight.shape[2:])(x, grad),
        )

    def infer(self, x: Spec, weight: Spec) -> Spec:
        return Spec((x.shape[0], weight.shape[0], *self.positions(x.shape[2:], weight.shape[2:])), x.dtype)

    def _check_sizes(self, x: Spec, weight: Spec) -> None:
        self.check_fit(x.shape, weight.shape, self.infer(x, weight).shape)


class TransposedConvolution(ConvolutionOp):
    """The gradient of a convolution for an input whose last axes are `spatial`."""

    spatial: Shape

    def forward(self, y: Array, weight: Array) -> Array:
        shape = self.infer(y, weight).shape
        plan = self.im2col(shape, weight.shape)
        if self.is_depthwise(weight.shape) and max(self.stride) == 2:  # zeros in between cost less than col2im
            unstrided = self._with(stride=(1,) * len(self.stride))
            sizes = unstrided.positions(self.spatial, weight.shape[2:])
            spread = plan.new(y, (*y.shape[:2], *sizes), np.zeros_like)
            spread[(..., *[slice(None, None, step) for step in self.stride])] = y
            return unstrided.forward(spread, weight)
        if (plan.is_pointwise or y.shape[1] <= shape[1]) and (plain := self._as_convolution(weight)):
            return plain.forward(y, self._flipped(weight).copy())  # im2col beats col2im
        filters, matrices = self.filters(weight), plan.matrices(y)
        x = plan.new(y, plan.padded_shape, np.zeros_like)
        taps = [plan.grouped(tap.transpose(plan.order)) for tap in plan.unfold.taps(x)]
        for groups, rows, across in plan.tiles:
            columns = _product(filters[groups].swapaxes(1, 2), matrices[groups, :, across])
            columns = columns.reshape(len(columns), weight.shape[1], len(taps), *taps[0][:, :, rows].shape[2:])
            for offset, tap in enumerate(taps):
                target = tap[groups, :, rows]
                target += columns[:, :, offset]
        return x[interior(self.padding)]

    def decompose(self, y: Array, weight: Array) -> Array:
        if plain := self._as_convolution(weight):
            return plain.decompose(y, self._flipped(weight))
        size, (batch, channels, *_), grouped = weight.shape[2:], self.infer(y, weight).shape, self._grouped(weight)
        filters = moveaxis(grouped, 2, -1).reshape(*grouped.shape[:2], math.prod(weight.shape[1:]))
        windows = self.from_rows(Matmul()(self.rows(y, len(size)), filters), batch, y.shape[2:], channels, size)
        fold = Fold(size, self.stride, self.dilation, extended(self.spatial, self.padding))
        return cropped(fold(windows), self.padding)

    def _as_convolution(self, weight: Spec) -> Convolution | None:
        """The convolution, if there is one, that does the same with flipped filters."""
        spans = self.unfold(weight.shape[2:]).span
        margins = tuple([(span - 1 - before, span - 1 - after) for span, (before, after) in zip(spans, self.padding)])
        fits = max(self.stride) == 1 and min(map(min, margins)) >= 0
        return Convolution(self.stride, margins, self.dilation, self.groups) if fits else None

    def _grouped(self, weight: Array) -> Array:
        return weight.reshape(self.groups, weight.shape[0] // self.groups, *weight.shape[1:])

    def _flipped(self, weight: Array) -> Array:
        flipped = flip(self._grouped(weight).swapaxes(1, 2), range(3, weight.ndim + 1))
        return flipped.reshape(self.groups * weight.shape[1], *flipped.shape[2:])

    def backward(self, grad: Array, out: None, y: Array, weight: Array) -> tuple[Any, ...]:
        return (
            lambda: self.sibling(Convolution)(grad, weight),
            lambda: self.sibling(ConvolutionWeightGradient, weight.shape[2:])(grad, y),
        )

    def infer(self, y: Spec, weight: Spec) -> Spec:
        return Spec((y.shape[0], weight.shape[1] * self.groups, *self.spatial), y.dtype)

    def _check_sizes(self, y: Spec, weight: Spec) -> None:
        self.check_fit(self.infer(y, weight).shape, weight.shape, y.shape)


class ConvolutionWeightGradient(ConvolutionOp):
    """The gradient of a convolution for a weight whose last axes are `size`."""

    size: Shape

    def forward(self, x: Array, y: Array) -> Array:
        weight = np.zeros_like(x, order="C", shape=self.infer(x, y).shape)
        plan = self.im2col(x.shape, weight.shape, may_share=type(x) is np.ndarray)
        weight = contiguous(plan.reordered(weight))
        for groups, columns, grads in plan.factors(x, y):
            products = columns @ grads.swapaxes(2, 3)  # BLAS is faster this way round
            self.filters(weight)[groups] += (products.sum(1) if plan.shares_rows else products[:, 0]).swapaxes(1, 2)
        return contiguous(plan.reordered(weight))

    def decompose(self, x: Array, y: Array) -> Array:
        shape, windows, rank = self.infer(x, y).shape, self.windows(x, self.size), len(self.size)
        if self.is_depthwise(shape):
            return Sum((0, *range(2, x.ndim)), False)(windows * y.reshape(*y.shape, *[1] * rank)).reshape(shape)
        return Matmul()(self.rows(windows, rank).mT, self.rows(y, rank)).mT.reshape(shape)

    def backward(self, grad: Array, out: None, x: Array, y: Array) -> tuple[Any, ...]:
        return lambda: self.sibling(TransposedConvolution, x.shape[2:])(y, grad), lambda: self.sibling(Convolution)(
            x, grad
        )

    def infer(self, x: Spec, y: Spec) -> Spec:
        return Spec((y.shape[1], x.shape[1] // self.groups, *self.size), x.dtype)

    def _check_sizes(self, x: Spec, y: Spec) -> None:
        self.check_fit(x.shape, self.infer(x, y).shape, y.shape)


def _product(a: Array, b: Array, out: Array = None) -> Array:
    """`a @ b`, which NumPy does slowly if there is nothing to add up, as in a depthwise convolution's gradient."""
    ufunc = np.multiply if a.shape[-1] == 1 else np.matmul
    return ufunc(a, b) if out is None else ufunc(a, b, out=out)
