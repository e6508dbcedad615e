"""Sorting and selection. The ops find indices; values are read at those, which gives them their gradient."""

import math
from functools import partial
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np

from ...core import dtypes
from ...core.dtypes import DType
from ...core.op import Array, Shape, Spec
from ...core.sizes import least, lenient, most
from ...core.verification import require
from ..base.axes import Axes, along, as_integer, reduced_axes, with_size
from ..base.batching import AlongAxis
from ..base.broadcasts import is_huge
from ..base.numpy_api import implements
from ..base.operands import cast, operand
from ..base.tangents import linear
from ..elementwise.arithmetic import divide, minimum, multiply
from ..elementwise.checks import Refuse
from ..elementwise.family import where
from ..elementwise.logic import greater_equal, isfinite, isnan, less_equal
from ..elementwise.rounding import floor
from ..kernels.topk import first_in_blocks, first_sorted, offsets, picked
from .index import getitem, index_along, take
from .reduce import Sum, widen_exactly
from .shape import axis_or_flat, concatenate, moveaxis, ravel

T = TypeVar("T")


class Selection(NamedTuple, Generic[T]):
    """Chosen elements, and where they were."""

    values: T
    indices: T


class FlatSelection(NamedTuple, Generic[T]):
    """Chosen elements, where they were along the axis, and where in the source flattened."""

    values: T
    indices: T
    flat_indices: T


class Argsort(AlongAxis):
    """The first `count` indices of a stable sort."""

    descending: bool
    count: int

    def forward(self, x: Array) -> Array:
        rows = x.swapaxes(self.axis, -1)
        if is_huge(x) and type(x) is np.ndarray and self.count:
            first = partial(first_sorted, descending=self.descending, count=self.count)
            best = np.maximum if self.descending else np.fmin  # NaN ranks highest
            return first_in_blocks(first, best, rows, self.count).swapaxes(self.axis, -1)
        return first_sorted(rows, self.descending, self.count).swapaxes(self.axis, -1)

    def infer(self, x: Spec) -> Spec:
        return Spec(with_size(x.shape, self.axis, self.count), dtypes.int64)

    def _check_sizes(self, x: Spec) -> None:
        require(self.count <= x.shape[self.axis], "a count within the length of its axis")


class Pick(AlongAxis):
    """The elements at indices from `Argsort`, which are in range and do not repeat within a row."""

    _reads_inputs = False
    jvp = linear

    def forward(self, x: Array, indices: Array) -> Array:
        return picked(x.swapaxes(self.axis, -1), indices.swapaxes(self.axis, -1)).swapaxes(self.axis, -1)

    def backward(self, grad: Array, out: None, x: Spec, indices: Array) -> tuple[Array]:
        return (Place(self.axis, x.shape[self.axis])(grad, indices),)

    def infer(self, x: Spec, indices: Spec) -> Spec:
        return Spec(indices.shape, x.dtype)

    def _operand_types(self, first: DType, *others: DType) -> list[DType]:
        return [first, dtypes.int64]

    def _check_sizes(self, x: Spec, indices: Spec) -> None:
        fits = x.ndim == indices.ndim and with_size(indices.shape, self.axis, x.shape[self.axis]) == x.shape
        require(fits, "equal rows")


class Place(AlongAxis):
    """The adjoint of `Pick`: rows of zeros, with the values at their indices."""

    length: int
    _reads_inputs = False
    jvp = linear

    def forward(self, values: Array, indices: Array) -> Array:
        values, indices = values.swapaxes(self.axis, -1), indices.swapaxes(self.axis, -1)
        out = np.zeros((*values.shape[:-1], self.length), values.dtype, like=values)
        out.reshape(-1)[offsets(indices, self.length).ravel()] = values.ravel()
        return out.swapaxes(self.axis, -1)

    def backward(self, grad: Array, out: None, values: Spec, indices: Array) -> tuple[Array]:
        return (Pick(self.axis)(grad, indices),)

    def infer(self, values: Spec, indices: Spec) -> Spec:
        return Spec(with_size(values.shape, self.axis, self.length), values.dtype)

    def _operand_types(self, first: DType, *others: DType) -> list[DType]:
        return [first, dtypes.int64]

    def _check_sizes(self, values: Spec, indices: Spec) -> None:
        require(values.shape == indices.shape, "operands of one shape")


def _rows(name: str, x: Array, axis: int | None) -> tuple[Array, int]:
    x = operand(x)
    if dtypes.rank(x.dtype) > dtypes.rank(dtypes.float64) or x.dtype.itemsize > 8:
        raise TypeError(f"{name} cannot order values of type {x.dtype}")
    return axis_or_flat(name, x, axis)


def argsort(x: Array, axis: int | None = -1, *, descending: bool = False) -> Array:
    """The indices that sort `x`. Equal elements keep their order in both directions; NaN ranks highest."""
    x, axis = _rows("argsort", x, axis)
    return Argsort(axis, bool(descending), x.shape[axis])(x)


def sort(x: Array, axis: int | None = -1, *, descending: bool = False) -> Selection[Array]:
    """The sorted `values` and their `indices`, in the order of `argsort`.

    >>> mg.sort([3.0, 1.0, 3.0], descending=True)
    Selection(values=Tensor([3., 3., 1.]), indices=Tensor([0, 2, 1]))
    """
    x, axis = _rows("sort", x, axis)
    indices = argsort(x, axis, descending=descending)
    return Selection(Pick(axis)(x, indices), indices)


@implements(np.sort)
def _numpy_sort(x: Array, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Array:
    return sort(x, axis).values


@implements(np.argsort)
def _numpy_argsort(x: Array, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Array:
    return argsort(x, axis)


def topk(
    x: Array,
    k: Any,
    axis: int | None = -1,
    *,
    descending: bool = True,
    sorted: bool = True,
    kth_only: bool = False,
    overflow: Literal["error", "clamp", "pad"] = "error",
    flat_indices: bool = False,
) -> Any:
    """The `k` largest `values` along `axis` and their `indices`; with `descending=False`, the smallest.

    Of ties, the lower index comes first, and NaN ranks highest. A negative `k` takes from the other end.
    `sorted=False` allows any order. `kth_only` gives the k-th alone and drops the axis. If there are fewer
    than `k` elements, `overflow="clamp"` gives all there are, and `"pad"` fills up with value 0 and index
    -1. `flat_indices` adds a third, 1-D result: the offsets into `x` flattened, -1 for padding.

    >>> mg.topk([2.0, 9.0, 4.0, 9.0], 3)
    Selection(values=Tensor([9., 9., 4.]), indices=Tensor([1, 3, 2]))
    """
    x, axis = _rows("topk", x, axis)
    k = as_integer("topk", "k", k.reshape(()) if lenient(getattr(k, "size", 0) == 1) else k)
    length, wanted = x.shape[axis], abs(k)
    if overflow not in ("error", "clamp", "pad"):
        raise ValueError(f"topk: overflow must be 'error', 'clamp' or 'pad', not {overflow!r}")
    if overflow == "error" and lenient(wanted > length):
        raise ValueError(
            f"topk: k={k}, but axis {axis} of shape {x.shape} has only {length} elements; "
            "pass overflow='clamp' or 'pad' to allow that"
        )
    found = wanted if overflow == "error" else least(wanted, length)
    padding = wanted - found if overflow == "pad" else 0
    if kth_only and not lenient(found + padding):
        raise ValueError(f"topk: there is no k-th element for k={k} along axis {axis} of shape {x.shape}")

    indices = Argsort(axis, k >= 0 if descending else k < 0, found)(x)
    results = [Pick(axis)(x, indices), indices]
    if flat_indices:
        index = index_along("topk", x.shape, indices, axis)
        results.append(sum(multiply(part, math.prod(x.shape[each + 1 :])) for each, part in enumerate(index)))
    if lenient(padding):
        shape = with_size(x.shape, axis, least(padding, 1) if kth_only else padding)
        results = [
            concatenate([part, np.full_like(part, filler, shape=shape)], axis)
            for part, filler in zip(results, (0, -1, -1))
        ]
    if kth_only:
        results = [getitem(part, along(axis, -1)) for part in results]
    return FlatSelection(results[0], results[1], ravel(results[2])) if flat_indices else Selection(*results)


def ordered_rows(name: str, x: Array, axis: Axes, keepdims: bool) -> tuple[Array, Any, Shape]:
    """The elements that go into each result, sorted along a last axis; their count; and the shape of the results."""
    reduction = Sum(reduced_axes(name, axis, x.ndim), bool(keepdims))
    count, kept = reduction.count(x), x.ndim - len(reduction.axes)
    moved = moveaxis(widen_exactly(x), reduction.axes, range(kept, x.ndim))
    ordered = sort(moved.reshape(*moved.shape[:kept], count)).values
    if type(count) is not int or not count:  # there may be no element, and then this is picked
        ordered = concatenate([ordered, np.full_like(ordered, np.nan, shape=(*ordered.shape[:-1], 1))], -1)
    return ordered, count, reduction.infer(x).shape


@implements(np.median)
def median(x: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The middle element, or the mean of the middle two; NaN if there is one."""
    x = operand(x)
    ordered, count, shape = ordered_rows("median", x, axis, keepdims)
    low, high, top = (ordered[..., place] for place in ((count - 1) // 2, count // 2, count - 1))
    middle = where(isnan(top), top, where(count % 2 == 1, low, low / 2 + high / 2))
    return cast(middle, dtypes.inexact(x.dtype)).reshape(shape)


def on_segment(x: Array, x0: Array, x1: Array, y0: Array, y1: Array) -> Array:
    """At `x`, the line from `(x0, y0)` to `(x1, y1)`."""
    share, rise = divide(x - x0, x1 - x0), y1 - y0
    y = where(share < 0.5, y0 + share * rise, y1 - (1 - share) * rise)  # exact at both ends, and where it is flat
    # An end may be infinite, or the segment a single point.
    return where(isfinite(y), y, where(x == x1, y1, where(x == x0, y0, (1 - share) * y0 + share * y1)))


def _quantile(name: str, whole: int, x: Array, q: Array, axis: Axes, keepdims: bool) -> Array:
    x, q = operand(x), operand(q, dtypes.float64)
    Refuse(f"{name}: q must be from 0 to {whole}, not {{}}")(~(greater_equal(q, 0) & less_equal(q, whole)), q)
    ordered, count, shape = ordered_rows(name, x, axis, keepdims)
    last = most(count - 1, 0)
    place = divide(multiply(ravel(q), last), whole)
    start = minimum(floor(place), most(last - 1, 0))  # on an element too there is a segment, whose derivative `q` gets
    low, high = (cast(take(ordered, cast(minimum(at, last), dtypes.int64), -1), q.dtype) for at in (start, start + 1))
    top = ordered[..., count - 1, None]
    result = where(isnan(top), top, on_segment(place, start, start + 1, low, high))
    return cast(moveaxis(result, -1, 0), dtypes.inexact(x.dtype)).reshape(q.shape + shape)


@implements(np.quantile)
def quantile(x: Array, q: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The value a share `q` of the way through the sorted elements, linear between them; NaN if there is one.

    The axes of `q` come first in the result.

    >>> mg.quantile([4.0, 0.0, 2.0], [0.25, 1.0])
    Tensor([1., 4.])
    """
    return _quantile("quantile", 1, x, q, axis, keepdims)


@implements(np.percentile)
def percentile(x: Array, q: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """`quantile`, with `q` from 0 to 100."""
    return _quantile("percentile", 100, x, q, axis, keepdims)
