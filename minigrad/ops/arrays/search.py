"""Searching and counting. The ops give indices; values are read at those, which gives them their gradient."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from ...core import dtypes
from ...core.devices import beside, to_host
from ...core.op import Array, Effect, Primitive, Spec
from ...core.sizes import least, lenient, same_shape
from ..base.axes import ShapeLike, as_integer, as_shape, broadcasts_to, one_axis
from ..base.batching import all_mapped
from ..base.dynamic import positions
from ..base.numpy_api import implements
from ..base.operands import cast, copy, detach, is_weak, operand, promote, result_type, stack, weak_or_operands
from ..elementwise import family
from ..elementwise.arithmetic import clip, floor_divide, maximum, minimum, remainder
from ..elementwise.checks import Refuse
from ..elementwise.family import Predicate
from ..elementwise.logic import Less, equal, greater, greater_equal, less, less_equal, not_equal
from . import reduce
from .index import CheckRange, as_indices, take
from .keys import Nonzero
from .manipulation import repeat
from .scatter import scatter_add
from .shape import concatenate, expand_dims, moveaxis, ravel, reshape
from .sorting import Selection, on_segment, sort


def _sortable(x: Array) -> Array:
    """`x` in a type whose NaN NumPy knows how to sort, which it does not for bfloat16."""
    return cast(x, dtypes.widened(x.dtype))


@implements(np.nonzero)
def nonzero(x: Array) -> tuple[Array, ...]:
    """For each axis, the indices of the elements that are not zero."""
    x = operand(x)
    if not x.ndim:
        raise ValueError("nonzero needs at least one axis; use x.reshape(1)")
    return tuple(Nonzero()(cast(x, dtypes.bool_)))


@implements(np.argwhere)
def argwhere(x: Array) -> Array:
    """The indices of the elements that are not zero, an element to a row."""
    x = operand(x)
    return stack(nonzero(x), 1) if x.ndim else copy(argwhere(ravel(x))[:, :0])


@implements(np.where)
def where(condition: Array, /, x: Array = None, y: Array = None) -> Any:
    """`x` where `condition` holds, else `y`. What is not chosen adds exactly zero to any gradient.

    Without `x` and `y`, it is `nonzero`.
    """
    if (x is None) != (y is None):
        raise ValueError("where: give both x and y, or neither")
    return nonzero(condition) if x is None else family.where(condition, x, y)


@implements(np.unravel_index)
def unravel_index(indices: Array, shape: ShapeLike) -> tuple[Array, ...]:
    """For each axis of `shape`, the index of the elements that have these offsets once it is flattened."""
    sizes, offsets = as_shape("unravel_index", shape), cast(as_indices("unravel_index", indices), dtypes.int64)
    outside = less(offsets, 0) | greater_equal(offsets, math.prod(sizes))
    Refuse(f"unravel_index: offset {{}} is out of range for shape {sizes}")(outside, offsets)
    return tuple([remainder(floor_divide(offsets, math.prod(sizes[at + 1 :])), size) for at, size in enumerate(sizes)])


class Distinct(Primitive):
    """The first indices, inverse indices and counts that `np.unique` gives along axis 0."""

    equal_nan: bool
    _differentiable = False

    def forward(self, x: Array) -> tuple[Array, ...]:
        # Along an axis, CuPy's loops in Python, and compares rows by subtracting them.
        _, *found = np.unique(
            to_host(x) if x.ndim > 1 else x, True, True, True, 0 if x.ndim > 1 else None, equal_nan=self.equal_nan
        )
        return tuple([beside(x, part.reshape(-1).astype(np.int64, copy=False)) for part in found])

    def infer(self, x: Spec) -> tuple[Spec, ...]:
        return tuple([Spec((size,), dtypes.int64) for size in (None, x.shape[0], None)])


@implements(np.unique)
def unique(
    x: Array,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
) -> Any:
    """The sorted distinct elements, or slices along `axis`. Of equal ones, the first gets the gradient."""
    x = operand(x)
    axis = None if axis is None else one_axis("unique", axis, x.ndim)
    first, inverse, counts = Distinct(bool(equal_nan))(_sortable(ravel(x) if axis is None else moveaxis(x, axis, 0)))
    values, inverse = take(x, first, axis), reshape(inverse, x.shape) if axis is None else inverse
    extras = [
        part for part, asked in zip((first, inverse, counts), (return_index, return_inverse, return_counts)) if asked
    ]
    return (values, *extras) if extras else values


class Searchsorted(Primitive):
    side: Literal["left", "right"]
    _differentiable = False

    def forward(self, ordered: Array, values: Array) -> Array:
        return np.searchsorted(ordered, values, self.side).astype(np.int64, copy=False)

    def batch(self, inputs: Sequence[Array], mapped: Sequence[bool]) -> Array:
        if not mapped[0]:
            return self(*inputs)
        ordered, values = all_mapped(inputs, mapped)
        return stack([self(*pair) for pair in zip(ordered, values)]) if len(values) else cast(values, dtypes.int64)

    def infer(self, ordered: Spec, values: Spec) -> Spec:
        return Spec(values.shape, dtypes.int64)


@implements(np.searchsorted)
def searchsorted(a: Array, v: Array, side: Literal["left", "right"] = "left", sorter: Array = None) -> Array:
    """Where in the sorted vector `a` each of `v` would go: before its equals, or with `side="right"` after."""
    if side not in ("left", "right"):
        raise ValueError(f"searchsorted: side must be 'left' or 'right', not {side!r}")
    if len(shape := operand(a).shape) != 1:
        raise ValueError(f"searchsorted searches a vector, not shape {shape}; vmap searches each row")
    if not is_weak(v) and dtypes.is_integer(operand(a).dtype) and dtypes.is_integer(operand(v).dtype):
        a, v = operand(a), operand(v)
    else:
        a, v = Less().prepare(a, v)
    if sorter is not None:
        if not same_shape((sorter := as_indices("searchsorted", sorter)).shape, shape):
            raise ValueError(f"searchsorted: sorter must have shape {shape}, not {sorter.shape}")
        a = take(a, sorter)
    return Searchsorted(side)(_sortable(a), _sortable(v))


@implements(np.isin)
def isin(x: Array, test_elements: Array, *, invert: bool = False) -> Array:
    """Whether each element of `x` is among `test_elements`; with `invert`, whether it is not."""
    given = weak_or_operands((x, test_elements))
    if {dtypes.kind(each.dtype) for each in given if not is_weak(each)} == {"i", "u"}:  # no type may hold both
        x, among = (cast(each, dtypes.int64) for each in given)
        can_match = x >= 0
    else:
        x, among = Less().prepare(x, test_elements)
        can_match = equal(x, x)
    among = sort(detach(among), None).values
    found = less(searchsorted(among, x), searchsorted(among, x, "right")) & can_match
    return not_equal(found, bool(invert))


@implements(np.bincount)
def bincount(x: Array, /, weights: Array = None, minlength: int = 0) -> Array:
    """How often each integer from 0 occurs in the vector `x`; or the sum of its `weights`, which get a gradient.

    The length depends on the data. For a fixed one, as `vmap` needs, use `scatter_add`.

    >>> mg.bincount([3, 0, 3], minlength=5)
    Tensor([1, 0, 0, 2, 0])
    """
    x, minlength = operand(x), as_integer("bincount", "minlength", minlength)
    terms = operand(1) if weights is None else promote(weights, rule=dtypes.inexact)[0]
    if lenient(x.size) and dtypes.kind(x.dtype) not in "biu":
        raise TypeError(f"bincount counts integers, not {x.dtype}")
    if x.ndim != 1 or (weights is not None and not same_shape(terms.shape, x.shape)):
        raise ValueError(f"bincount needs a vector, and any weights in its shape, but got {x.shape} and {terms.shape}")
    if lenient(minlength < 0):
        raise ValueError(f"bincount: minlength cannot be negative, but is {minlength}")
    x = cast(x, dtypes.int64)
    Refuse("bincount: x cannot be negative, but holds {}")(x < 0, x)
    length = reduce.max(concatenate([x + 1, reshape(minlength, 1)]))
    return scatter_add(repeat(np.zeros(1, terms.dtype), length), x, terms, 0)


class CheckIncreasing(Predicate):
    """Whether each knot of `interp` is not above the next: true, or a `ValueError`."""

    _effect = Effect.CHECK

    def compute(self, knots: Array, following: Array) -> Array:
        rising = knots <= following
        if not rising.all():
            raise ValueError("interp: xp must be increasing and free of NaN; sort xp, and fp with it")
        return rising


@implements(np.interp)
def interp(x: Array, xp: Array, fp: Array, left: Array = None, right: Array = None) -> Array:
    """Linear interpolation of the points `(xp, fp)` at `x`; beyond them `left` and `right`, or the end values.

    Every argument gets a gradient. At a knot, the derivative is that of the next segment, or else of the last.
    Unlike NumPy, it refuses an `xp` that decreases.

    >>> mg.interp([0.5, 2.0, 9.0], [0, 1, 3], [0, 10, 20])
    Tensor([ 5., 15., 20.])
    """
    given = [each for each in (x, xp, fp, left, right) if each is not None]
    dtype = dtypes.inexact(result_type(*weak_or_operands(given)))
    if not dtypes.is_float(dtype):
        raise TypeError(f"interp is not defined for {dtype}; interpolate the real and imaginary parts")

    def exact(data: Any) -> Array:  # so that large integers are not rounded, and no difference overflows
        return cast(operand(data, dtype if dtypes.is_float(operand(data).dtype) else None), dtypes.float64)

    x, xp, fp = exact(x), exact(xp), exact(fp)
    if xp.ndim != 1 or not same_shape(xp.shape, fp.shape) or not lenient(xp.size):
        raise ValueError(
            f"interp: xp and fp must be vectors of one length, not empty, but are {xp.shape} and {fp.shape}"
        )
    CheckIncreasing()(xp[:-1], xp[1:])
    high = clip(Searchsorted("right")(xp, x), least(1, xp.size - 1), xp.size - 1)
    low = maximum(high - 1, 0)
    inside = on_segment(x, take(xp, low), take(xp, high), take(fp, low), take(fp, high))
    left, right = fp[0] if left is None else exact(left), fp[-1] if right is None else exact(right)
    return cast(where(x < xp[0], left, where(x > xp[-1], right, inside)), dtype)


def one_hot(labels: Array, num_classes: int) -> Array:
    """For each label, a row of `num_classes` int64 zeros with a one at that label.

    >>> mg.one_hot([2, 0], 3).tolist()
    [[0, 0, 1], [1, 0, 0]]
    """
    if lenient((classes := as_integer("one_hot", "num_classes", num_classes)) < 0):
        raise ValueError(f"one_hot: num_classes cannot be negative, but is {classes}; it is not found from the labels")
    labels = CheckRange("one_hot", 0, classes)(as_indices("one_hot", labels))
    return cast(equal(expand_dims(labels, -1), positions(classes)), dtypes.int64)


_ORDERINGS = {"lt": less, "le": less_equal, "gt": greater, "ge": greater_equal}


def _near(x: Array, value: Any, eps: float) -> Array:
    x, value = Less().prepare(cast(x, np.dtype(np.uint8)) if x.dtype == dtypes.bool_ else x, value)
    gap = maximum(x, value) - minimum(x, value)  # negative only where integers overflow
    return equal(x, value) | (less(gap, eps) & greater(gap, 0))


def cond_take(
    mask: Array,
    x: Array,
    *,
    mode: Literal["eq", "ne", "lt", "le", "gt", "ge"] | None = None,
    value: Any = 0,
    eps: float = 1e-6,
) -> Selection[Array]:
    """The `values` of `x` where `mask`, of the same shape, holds; and their `indices` in `x` flattened.

    With a `mode`, the condition is that comparison of `mask` with `value`. `"eq"` means equal or closer than
    `eps`, and `"ne"` is its opposite.

    >>> mg.cond_take([[3, 0], [1, 5]], [[10, 20], [30, 40]], mode="gt", value=2)
    Selection(values=Tensor([10, 40]), indices=Tensor([0, 3]))
    """
    mask, x = detach(operand(mask)), operand(x)
    if not same_shape(mask.shape, x.shape):
        raise ValueError(f"cond_take: the mask has shape {mask.shape}, but x has {x.shape}; use broadcast_to")
    if not is_weak(value) and not broadcasts_to(operand(value).shape, x.shape):
        raise ValueError(f"cond_take: a value of shape {operand(value).shape} does not broadcast to {x.shape}")
    if mode in ("eq", "ne"):
        mask = equal(_near(mask, value, eps), mode == "eq")
    elif mode in _ORDERINGS:
        mask = _ORDERINGS[mode](mask, value)
    elif mode is not None:
        raise ValueError(f"cond_take: mode must be 'eq', 'ne', 'lt', 'le', 'gt', 'ge' or None, not {mode!r}")
    elif mask.dtype != dtypes.bool_:
        raise TypeError(f"cond_take: a mask of type {mask.dtype} needs a mode, such as mode='ne'")
    (indices,) = nonzero(ravel(mask))
    return Selection(take(x, indices), indices)
