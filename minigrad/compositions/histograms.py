"""Histograms and other statistics of a sample. Weights get a gradient, and so do edges that come from the data."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core import dtypes
from ..core.dtypes import DTypeLike, as_dtype
from ..core.op import Array
from ..core.sizes import lenient, same_shape
from ..ops.arrays.scatter import scatter_add
from ..ops.arrays.shape import at_least, concatenate
from ..ops.base.axes import Axes, as_integer
from ..ops.base.operands import cast, operand, promote, stack
from ..ops.elementwise import arithmetic
from ..ops.elementwise.family import where
from .common import check_ndim, composes, floats, of_kinds, refuse, unrounded


@composes(np.ptp)
def ptp(a: Array, axis: Axes = None, keepdims: bool = False) -> Array:
    return a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)


def _weights(name: str, weights: Array, like: Array) -> Array:
    weights = operand(weights, dtypes.real_type(like.dtype))
    if not same_shape(weights.shape, like.shape[1:]):
        raise ValueError(f"cov: {name} must have shape {like.shape[1:]}, not {weights.shape}")
    refuse(weights < 0, f"cov: {name} cannot be negative, but hold {{}}", weights)
    if name == "fweights":
        refuse(weights % 1 != 0, "cov: fweights must be whole numbers, but hold {}", weights)
    return weights


@composes(np.cov)
def cov(
    m: Array,
    y: Array = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Array = None,
    aweights: Array = None,
    *,
    dtype: DTypeLike = None,
) -> Array:
    given = [m] if y is None else [m, y]
    dtype = floats(*given)[0].dtype if dtype is None else as_dtype(dtype)
    parts = [operand(x, dtypes.widened(dtypes.inexact(dtype))) for x in given]
    check_ndim("cov", 2, *[at_least(2, x) for x in parts])
    is_row = [x.ndim < 2 or (at == 1 and x.shape[0] == 1) for at, x in enumerate(parts)]
    x = concatenate([at_least(2, x) if rowvar or row else x.T for x, row in zip(parts, is_row)])
    ones = np.ones_like(np.real(x), shape=x.shape[1:])
    f, a = [ones if w is None else _weights(name, w, x) for name, w in (("fweights", fweights), ("aweights", aweights))]
    w = f * a
    freedom = w.sum() - (int(not bias) if ddof is None else ddof) * (w * a).sum() / w.sum()
    x = x - (x * w).sum(1, keepdims=True) / w.sum()
    return cast(np.squeeze(x @ np.conj(x * w).T / np.maximum(freedom, 0)), dtype)


@composes(np.corrcoef)
def corrcoef(x: Array, y: Array = None, rowvar: bool = True, *, dtype: DTypeLike = None) -> Array:
    if not (c := cov(x, y, rowvar, dtype=dtype)).ndim:
        return c / c
    deviations = np.sqrt(np.real(np.diagonal(c)))
    c = c / deviations[:, None] / deviations
    return np.clip(c, -1, 1) if dtypes.is_float(c.dtype) else c


@composes(np.digitize)
def digitize(x: Array, bins: Array, right: bool = False) -> Array:
    x, bins, side = unrounded(x), unrounded(bins), "left" if right else "right"
    of_kinds("digitize", "biuf", x, bins)
    check_ndim("digitize", 1, bins)
    falls = np.any(bins[1:] < bins[:-1])
    refuse(falls & np.any(bins[1:] > bins[:-1]), "digitize: bins must increase or decrease throughout")
    search: Any = np.searchsorted
    return where(falls, bins.size - search(bins[::-1], x, side), search(bins, x, side))


def _edges(name: str, x: Array, bins: Any, limits: Any) -> Array:
    """The edges for the sample `x`, rounded as NumPy's are, so that what lies on one falls into the same bin."""
    if isinstance(bins, str):
        raise ValueError(f"{name}: bins={bins!r} is not supported; pass np.histogram_bin_edges(x.numpy(), {bins!r})")
    if (edges := unrounded(bins)).ndim:
        check_ndim(f"{name}'s bins", 1, edges)
        refuse(edges[1:] < edges[:-1], f"{name}: the edges of the bins must increase")
        return edges
    if (count := as_integer(name, "bins", bins)) < 1:
        raise ValueError(f"{name}: there must be at least one bin, not {count}")
    if limits is None and lenient(x.size):
        x = x if dtypes.is_float(x.dtype) else cast(x, dtypes.float64)
        low, high = np.min(x), np.max(x)
    else:
        low, high = [operand(each, dtypes.float64) for each in ((0, 1) if limits is None else limits)]
    refuse(~(np.isfinite(low) & np.isfinite(high) & (low <= high)), f"{name}: the range must be finite and increasing")
    low, high = where(low == high, low - 0.5, low), where(low == high, high + 0.5, high)
    return concatenate([np.arange(count).astype(low.dtype) * ((high - low) / count) + low, high], None)


def _typed(edges: Array, x: Array, bins: Any) -> Array:
    """Edges in the float type of the sample, unless they were given with a type or as integers."""
    keeps_type = getattr(bins, "ndim", 0) or not dtypes.is_float(edges.dtype)
    return edges if keeps_type else cast(edges, dtypes.inexact(x.dtype))


def _counts(name: str, columns: Sequence[Array], edges: Sequence[Array], weights: Array, density: bool) -> Array:
    terms = operand(1 if weights is None else weights)
    if weights is not None and not same_shape(terms.shape, columns[0].shape):
        raise ValueError(f"{name}: weights must have shape {columns[0].shape}, not {terms.shape}")
    shape, cell = [each.size + 1 for each in edges], 0  # with a bin at each end for what lies outside
    for x, each, size in zip(columns, edges, shape):
        x, each = promote(np.ravel(x), each)
        cell = cell * size + np.searchsorted(each, x, "right") - cast(x == each[-1], dtypes.int64)
    counts = scatter_add(np.zeros(math.prod(shape), terms.dtype), cell, np.ravel(terms), 0)
    counts = counts.reshape(shape)[(slice(1, -1),) * len(shape)]
    if not density:
        return counts
    dtype = floats(counts, *columns)[0].dtype
    volumes = math.prod([np.diff(each).reshape(-1, *[1] * at) for at, each in enumerate(edges[::-1])])
    return cast(arithmetic.divide(cast(counts, dtype), volumes) / cast(counts.sum(), dtype), dtype)


@composes(np.histogram_bin_edges)
def histogram_bin_edges(a: Array, bins: Any = 10, range: Any = None, weights: Array = None) -> Array:
    (a,) = of_kinds("histogram_bin_edges", "biuf", operand(a))
    return _typed(_edges("histogram_bin_edges", a, bins, range), a, bins)


@composes(np.histogram)
def histogram(a: Array, bins: Any = 10, range: Any = None, density: Any = None, weights: Array = None) -> Any:
    (a,) = of_kinds("histogram", "biuf", operand(a))
    edges = _edges("histogram", a, bins, range)
    if dtypes.is_float(a.dtype) and not operand(bins).ndim:
        edges = cast(edges, a.dtype)
    return _counts("histogram", [a], [edges], weights, density), _typed(edges, a, bins)


def _is_sequence(bins: Any) -> bool:
    return isinstance(bins, list | tuple) or getattr(bins, "ndim", 0) > 0


@composes(np.histogramdd)
def histogramdd(sample: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Array = None) -> Any:
    (sample,) = of_kinds("histogramdd", "biuf", sample) if hasattr(sample, "shape") else (operand(sample).T,)
    columns = np.unstack(sample, axis=1) if sample.ndim > 1 else (sample,)
    check_ndim("histogramdd", 1, *columns)
    bins, limits = (
        bins if _is_sequence(bins) else [bins] * len(columns),
        [None] * len(columns) if range is None else range,
    )
    if not len(bins) == len(limits) == len(columns):
        raise ValueError(f"histogramdd: bins and range need an entry for each of the {len(columns)} coordinates")
    edges = [_edges("histogramdd", *each) for each in zip(columns, bins, limits)]
    counts = _counts("histogramdd", columns, edges, weights, density)
    return floats(counts, sample)[0], [_typed(each, sample, given) for each, given in zip(edges, bins)]


@composes(np.histogram2d)
def histogram2d(
    x: Array, y: Array, bins: Any = 10, range: Any = None, density: Any = None, weights: Array = None
) -> Any:
    bins = [bins, bins] if _is_sequence(bins) and len(bins) != 2 else bins
    counts, edges = histogramdd(stack([x, y], 1), bins, range, density, weights)
    return counts, *edges
