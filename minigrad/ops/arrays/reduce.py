"""Reductions over any set of axes."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import ClassVar

import numpy as np

from ...core import dtypes
from ...core.devices import on_device
from ...core.dtypes import DType, DTypeLike, as_dtype, real_type
from ...core.op import Array, Fused, OnComplex, Operand, Primitive, Shape, Spec
from ...core.sizes import DYNAMIC_GRAPHS, Size, lenient, most, same_shape
from ...core.verification import require
from ..base.axes import Axes, one_axis, reduced_axes, several_axes, with_size
from ..base.broadcasts import LARGE, broadcast, collapsed, is_huge, repeats, stretched
from ..base.numpy_api import implements
from ..base.operands import cast, detach, operand, promote, widen
from ..base.precision import full_precision
from ..base.tangents import linear
from ..base.values import is_free_of_nan
from ..elementwise.arithmetic import abs, add, divide, multiply, real, sqrt, square, subtract
from ..elementwise.family import drop_unused, where
from ..elementwise.kinks import Kinked
from ..elementwise.logic import isfinite, isnan
from ..elementwise.transcendental import exp, log
from ..kernels.summation import SHORT_SUM, long_sum
from ..kernels.topk import first_in_blocks
from .cumulative import accumulated, product_of_others
from .shape import BroadcastTo, Concatenate, Reshape, at_least, moveaxis, ravel

_add_up: Callable[..., Array] = np.add.reduce  # without the Python of the method


class Reduction(Primitive, family=True):
    """The base of reductions. `axes` are sorted and counted from the front."""

    axes: tuple[int, ...]
    keepdims: bool
    method: ClassVar[str]  # of arrays; on a GPU, few ufuncs can reduce
    needs_elements: ClassVar[bool] = False

    def forward(self, x: Array) -> Array:
        if x.size > LARGE and repeats(x):  # each element that it repeats is read once
            shape, part = self.infer(x).shape, collapsed(x)
            return stretched(self.of_repeated(part, self.count(x) // self.count(part)), shape)
        return self.compute(x)

    def compute(self, x: Array) -> Array:
        return getattr(x, self.method)(self.axes, keepdims=self.keepdims)

    def of_repeated(self, x: Array, times: int) -> Array:
        """The reduction of a broadcast that repeats each element of `x` that many `times`."""
        return self.compute(x)

    def infer(self, x: Spec) -> Spec:
        if self.needs_elements and not self.count(x):
            raise ValueError(f"{self._name}: shape {x.shape} has no elements along the axes {self.axes}")
        dropped = tuple([size for axis, size in enumerate(x.shape) if axis not in self.axes])
        return Spec(self.kept_shape(x) if self.keepdims else dropped, x.dtype)

    def batch(self, inputs: Sequence[Array], mapped: Sequence[bool]) -> Array:
        return self._with(axes=tuple([axis + 1 for axis in self.axes]))(*inputs)

    def count(self, x: Spec) -> int:
        """How many elements go into each result."""
        return math.prod([x.shape[axis] for axis in self.axes])

    def kept_shape(self, x: Spec) -> Shape:
        return tuple([1 if axis in self.axes else size for axis, size in enumerate(x.shape)])

    def aligned(self, result: Array, x: Spec) -> Array:
        """A result or its gradient, in a shape that broadcasts against the input."""
        return result if self.keepdims else result.reshape(self.kept_shape(x))

    def jvp(self, tangents: Sequence[Array], out: Array, *inputs: Array) -> Array:
        slopes = self.backward(np.ones_like(out), out, *inputs)  # each element goes into one result
        return Sum(self.axes, self.keepdims)(drop_unused(tangents[0], tangents[0] * slopes))


class Sum(Reduction):
    _reads_inputs = False
    _takes = "numbers"
    jvp = linear

    def compute(self, x: Array) -> Array:
        if x.size <= SHORT_SUM and type(x) is np.ndarray and x.dtype.char in "fd":
            return _add_up(x, self.axes, None, None, self.keepdims)
        carried = dtypes.widened(x.dtype)
        if carried == dtypes.float32 and math.prod(map(x.shape.__getitem__, self.axes)) > SHORT_SUM:
            total = long_sum(x, self.axes).astype(x.dtype, copy=False)
            return total.reshape(self.kept_shape(x)) if self.keepdims else total
        return x.sum(self.axes, carried, None, self.keepdims).astype(x.dtype, copy=False)

    def of_repeated(self, x: Array, times: int) -> Array:
        total = x.sum(self.axes, _widest(x.dtype), None, self.keepdims)
        return (total * total.dtype.type(times)).astype(self.infer(x).dtype)

    def backward(self, grad: Array, out: None, x: Spec) -> Array:
        grad = self.aligned(grad, x) if grad.ndim else grad
        return (
            broadcast(grad, x.shape) if type(grad) is np.ndarray and not DYNAMIC_GRAPHS else BroadcastTo(x.shape)(grad)
        )


def _widest(dtype: DType) -> DType:
    return dtypes.common(dtype, dtypes.float64) if dtypes.kind(dtype) in "fc" else dtypes.summed(dtype)


class Mean(Sum, Fused):
    """The mean of 32-bit floats or wider. A sum that overflows is recomputed in float64, or scaled."""

    _looks_at_values = True
    _takes = "floats"
    jvp = linear

    def compute(self, x: Array) -> Array:
        total = super().compute(x)
        return total / self.count(x) if np.count_nonzero(np.isfinite(total)) == total.size else self.decompose(x)

    of_repeated = Reduction.of_repeated

    def decompose(self, x: Array) -> Array:
        total, count = Sum(self.axes, self.keepdims), self.count(x)
        wide = _in_double(x)
        average = divide(total(wide), count)
        if wide is x:  # there is no wider type
            average = where(isfinite(average), average, divide(total(multiply(x, 2.0**-64)), count * 2.0**-64))
        return cast(average, x.dtype)

    def backward(self, grad: Array, out: None, x: Spec) -> Array:
        share = divide(grad, self.count(x)) if is_huge(grad) else grad / self.count(x)  # the op keeps a broadcast
        return super().backward(share, out, x)


class Variance(Reduction, Fused, Kinked):
    """The variance of 32-bit floats or wider; with `root`, the standard deviation.

    Squares that overflow or underflow are recomputed in float64, or scaled.
    """

    ddof: float
    root: bool
    _reads_output = True
    _on_complex = OnComplex.OWN_RULE

    def compute(self, x: Array) -> Array:
        if x.dtype.kind == "f":
            squares = self.centred(x)
            squares *= squares
            variance = Sum(self.axes, self.keepdims)(squares) / self.degrees_of_freedom(x)
            if ((variance > np.finfo(x.dtype).tiny * 2**24) & (variance < math.inf)).all():
                return np.sqrt(variance) if self.root else variance
        return self.decompose(x)

    def of_repeated(self, x: Array, times: int) -> Array:
        return self._with(ddof=self.ddof / times).compute(x)

    def decompose(self, x: Array) -> Array:
        wide, unit = _in_double(x), None
        if wide is x:  # there is no wider type, so extreme data is scaled
            peak, step = finite_max(abs(x), self.axes), 2.0 ** (600 if self.root else 100)
            unit = where(peak > 2.0**400, step, where(peak < 2.0**-400, 1 / step, np.float64(1)))
            wide = divide(x, unit)
        for _ in range(1 if unit is None else 2):  # as in `centred`, unless there are digits to spare
            wide = subtract(wide, divide(Sum(self.axes, True)(wide), self.count(x)))
        variance = divide(Sum(self.axes, self.keepdims)(square(abs(wide))), self.degrees_of_freedom(x))
        result = where(variance == 0, 0, sqrt(variance)) if self.root else variance
        if unit is not None:
            unit = unit.reshape(result.shape)
            result = multiply(result if self.root else multiply(result, unit), unit)
        return cast(result, real_type(x.dtype))

    def backward(self, grad: Array, out: Array, x: Array) -> Array:
        if self.root:  # halves cannot overflow when centred
            derivative = self.centred(x * 0.5) / self.aligned(where(out == 0, math.inf, out), x)
        else:
            derivative = self.centred(x)
        grad = self.aligned(grad, x)
        return drop_unused(grad, grad / (self.degrees_of_freedom(x) / 2) * derivative)

    def kinks(self, out: Array, *inputs: Array) -> Array | None:
        count: int | Size = self.count(inputs[0])  # the deviation of one element is 0 everywhere
        return out == 0 if self.root and (type(count) is Size or count > 1) else None

    def infer(self, x: Spec) -> Spec:
        return Spec(super().infer(x).shape, real_type(x.dtype))

    def centred(self, x: Array) -> Array:
        average = Mean(self.axes, True)
        x = x - detach(average(x))
        return x - average(x)  # removes the rounding of the first mean

    def degrees_of_freedom(self, x: Spec) -> float:
        return most(self.count(x) - self.ddof, 0)  # type: ignore[no-any-return]


def _in_double(x: Array) -> Array:
    """`x` in double precision, where no sum or square of narrower floats can overflow or underflow."""
    return cast(x, dtypes.common(x.dtype, dtypes.float64))


class Prod(Reduction):
    _on_complex = OnComplex.HOLOMORPHIC

    def compute(self, x: Array) -> Array:
        product = x.prod(self.axes, dtypes.widened(x.dtype), keepdims=self.keepdims)
        return product.astype(x.dtype, copy=False)

    def of_repeated(self, x: Array, times: int) -> Array:
        return (x.prod(self.axes, _widest(x.dtype), keepdims=self.keepdims) ** times).astype(x.dtype)

    def backward(self, grad: Array, out: None, x: Array) -> Array:
        last = range(x.ndim - len(self.axes), x.ndim)
        moved = moveaxis(x, self.axes, last)
        others = product_of_others(moved.reshape(*moved.shape[: last.start], self.count(x)))
        grad = self.aligned(grad, x)
        return drop_unused(grad, grad * moveaxis(others.reshape(moved.shape), last, self.axes))


class Extremum(Reduction, family=True):
    needs_elements = _reads_output = True
    _on_complex = OnComplex.OWN_RULE

    def backward(self, grad: Array, out: Array, x: Array) -> Array:
        winners = (x == self.aligned(out, x)) | isnan(x)
        ties = Sum(self.axes, True)(cast(winners, dtypes.widened(x.dtype)))
        return where(winners, self.aligned(grad, x) / ties, 0)


class Max(Extremum):
    method = "max"


class Min(Extremum):
    method = "min"


class Any(Reduction):
    method = "any"

    def _operand_types(self, *given: DType) -> list[DType]:
        return [dtypes.bool_]


class All(Reduction):
    method = "all"
    _operand_types = Any._operand_types


class CastReduction(Reduction, Fused):
    """`sum` of integers, or `any` or `all`, without a copy of the input in the type of the result."""

    reduction: str
    _differentiable = False

    def forward(self, x: Array) -> Array:
        if repeats(x):  # its cast is a broadcast too
            return self.decompose(x)
        return getattr(x, self.reduction)(self.axes, keepdims=self.keepdims)

    def decompose(self, x: Array) -> Array:
        kind = {"sum": Sum, "any": Any, "all": All}[self.reduction]
        return kind(self.axes, self.keepdims)(cast(x, self.infer(x).dtype))

    def infer(self, x: Spec) -> Spec:
        if self.reduction not in ("sum", "any", "all") or (self.reduction == "sum" and x.dtype.kind not in "biu"):
            raise TypeError(f"{self._name}: there is no {self.reduction!r} of {x.dtype}")
        return Spec(super().infer(x).shape, dtypes.summed(x.dtype) if self.reduction == "sum" else dtypes.bool_)


class ArgReduction(Reduction, family=True):
    """Where along one axis an extremum first occurs."""

    needs_elements = True
    _differentiable = False
    best: ClassVar[np.ufunc]

    def compute(self, x: Array) -> Array:
        if is_huge(x) and not on_device(x) and not (rows := np.moveaxis(x, self.axes[0], -1)).flags.carray:
            first = partial(getattr(np, self.method), axis=-1, keepdims=True)  # it copies all other rows
            return first_in_blocks(first, self.best, rows, 1).reshape(self.infer(x).shape)
        return getattr(x, self.method)(self.axes[0], keepdims=self.keepdims).astype(np.int64, copy=False)

    def infer(self, x: Spec) -> Spec:
        return Spec(super().infer(x).shape, dtypes.int64)

    def _check_form(self, *inputs: Spec) -> None:
        super()._check_form(*inputs)
        require(len(self.axes) == 1, "one axis", TypeError)


class Argmax(ArgReduction):
    method, best = "argmax", np.maximum


class Argmin(ArgReduction):
    method, best = "argmin", np.minimum


def _over(kind: type[Reduction], x: Array, axis: Axes, keepdims: bool, name: str = "") -> Reduction:
    is_plain = type(keepdims) is bool and (axis is None or type(axis) is int)
    return (_known_reduction if is_plain else _reduction)(kind, len(x.shape), axis, keepdims, name)


def _reduction(kind: type[Reduction], ndim: int, axis: Axes, keepdims: bool, name: str) -> Reduction:
    return kind(reduced_axes(name or kind._name, axis, ndim), bool(keepdims))


_known_reduction: Callable[..., Reduction] = lru_cache(1024)(_reduction)


@lru_cache(1024)
def _stretched_axes(shape: Shape, source: Shape) -> tuple[int, ...]:
    sizes = (None,) * (len(shape) - len(source)) + source
    return tuple([axis for axis, size in enumerate(shape) if size != sizes[axis]])


def sum_to(x: Array, shape: Shape) -> Array:
    """Undo a broadcast from `shape`, by summing over the axes that it added or stretched."""
    if type(x) is np.ndarray and x.size <= SHORT_SUM and not DYNAMIC_GRAPHS and x.dtype.char in "fd":
        return _add_up(x, _stretched_axes(x.shape, shape), None, None, True).reshape(shape)  # as below, without ops
    added = x.ndim - len(shape)
    grown = [axis for axis, size in enumerate(shape, added) if lenient(size != x.shape[axis])]
    total = Sum._shared((*range(added), *grown), False)(x)
    return Reshape(shape)(total) if grown else total


@implements(np.sum)
@full_precision
def sum(x: Array, axis: Axes = None, dtype: DTypeLike = None, *, keepdims: bool = False) -> Array:
    """The sum over the given axes, or over all. Accurate however long it is."""
    if isinstance(x, Operand) and dtype is None and x.dtype.kind == "f":  # the usual case skips the rest
        return x._apply(_over(Sum, x, axis, keepdims), (x,))
    x = operand(x)
    total = _over(Sum, x, axis, keepdims)
    if _is_huge_and_narrow(x) and (dtype is None or as_dtype(dtype) != dtypes.bool_):
        exact = CastReduction(total.axes, total.keepdims, "sum")(x)
        return exact if dtype is None else cast(exact, as_dtype(dtype))
    return accumulated(total, x, dtype)


def _is_huge_and_narrow(x: Array) -> bool:
    """Whether a wide copy would matter, and the sum of these integers cannot overflow 64 bits."""
    return is_huge(x) and x.dtype.kind in "biu" and x.size << 8 * x.dtype.itemsize < 1 << 63


def _of_truth(kind: type[Reduction], x: Array, axis: Axes, keepdims: bool) -> Array:
    x = operand(x)
    op = _over(kind, x, axis, keepdims)
    if is_huge(x) and x.dtype.kind in "iuf":
        return CastReduction(op.axes, op.keepdims, op.method)(x)
    return op(cast(x, dtypes.bool_))


@implements(np.prod)
@full_precision
def prod(x: Array, axis: Axes = None, dtype: DTypeLike = None, *, keepdims: bool = False) -> Array:
    """The product over the given axes, or over all. The gradient is right at zeros too."""
    x = operand(x)
    return accumulated(_over(Prod, x, axis, keepdims), x, dtype)


@implements(np.max, np.amax)
def max(x: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The largest element, or NaN if there is one. Ties share the gradient equally."""
    x = operand(x)
    return _over(Max, x, axis, keepdims)(x)


@implements(np.min, np.amin)
def min(x: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The smallest element, or NaN if there is one. Ties share the gradient equally."""
    x = operand(x)
    return _over(Min, x, axis, keepdims)(x)


@implements(np.any)
def any(x: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Whether any element is true (not zero)."""
    return _of_truth(Any, x, axis, keepdims)


@implements(np.all)
def all(x: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Whether every element is true (not zero)."""
    return _of_truth(All, x, axis, keepdims)


def _arg_reduce(kind: type[ArgReduction], x: Array, axis: int | None, keepdims: bool) -> Array:
    x = operand(x)
    if axis is not None and x.ndim:
        return kind((one_axis(kind._name, axis, x.ndim),), bool(keepdims))(x)
    position = kind((0 if axis is None else one_axis(kind._name, axis, 1),), False)(ravel(x))
    return Reshape((1,) * x.ndim)(position) if keepdims else position


@implements(np.argmax)
def argmax(x: Array, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """The index of the first largest element (or first NaN) along `axis`, or in `x` flattened."""
    return _arg_reduce(Argmax, x, axis, keepdims)


@implements(np.argmin)
def argmin(x: Array, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """The index of the first smallest element (or first NaN) along `axis`, or in `x` flattened."""
    return _arg_reduce(Argmin, x, axis, keepdims)


def averaged(name: str, x: Array, dtype: DTypeLike) -> Array:
    """The operand of an average, in the `dtype` that was asked for."""
    if dtype is not None and dtypes.kind(as_dtype(dtype)) not in "fc":
        raise TypeError(f"{name}: dtype must be a float or complex type, not {as_dtype(dtype)}")
    return operand(x, None if dtype is None else as_dtype(dtype))


@implements(np.mean)
def mean(x: Array, axis: Axes = None, dtype: DTypeLike = None, *, keepdims: bool = False) -> Array:
    """The average, even where the sum would overflow; of integers, in the default float type."""
    x = averaged("mean", x, dtype)
    op = _over(Mean, x, axis, keepdims)
    if _is_huge_and_narrow(x):
        return _narrowed(divide(sum(x, op.axes, dtypes.float64, keepdims=keepdims), op.count(x)), x)
    return _narrowed(op(widen_exactly(x)), x)


@implements(np.average)
def average(x: Array, axis: Axes = None, weights: Array = None, *, keepdims: bool = False) -> Array:
    """The mean, with `weights` in the shape of `x` or of the given axes. Both get a gradient.

    Weights that add up to 0 give inf or NaN, as any division by zero does.
    """
    if weights is None:
        return mean(x, axis, keepdims=keepdims)
    x, weights = promote(x, weights)
    total = _over(Sum, x, axis, keepdims, "average")
    if not same_shape(weights.shape, x.shape):
        axes = several_axes("average", axis, x.ndim)
        if not same_shape(weights.shape, tuple([x.shape[each] for each in axes])):
            raise ValueError(f"average: weights of shape {weights.shape} fit neither shape {x.shape} nor axis {axis}")
        weights = BroadcastTo(x.shape)(moveaxis(at_least(x.ndim, weights), range(-len(axes), 0), axes))
    weights = widen_exactly(weights)
    return _narrowed(divide(total(multiply(x, weights)), total(weights)), x)


def _variance(name: str, x: Array, axis: Axes, ddof: float, keepdims: bool, correction: float | None) -> Array:
    if ddof and correction is not None:
        raise ValueError(f"{name}: correction is another name for ddof; give one, not both {correction} and {ddof}")
    op = Variance(reduced_axes(name, axis, x.ndim), bool(keepdims), float(correction or ddof), name == "std")
    return cast(op(widen_exactly(x)), real_type(dtypes.inexact(x.dtype)))


@implements(np.var)
def var(
    x: Array,
    axis: Axes = None,
    dtype: DTypeLike = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    correction: float | None = None,
) -> Array:
    """The squared deviations from the mean, summed and divided by `count - ddof`; `correction` means `ddof` too."""
    return _variance("var", averaged("var", x, dtype), axis, ddof, keepdims, correction)


@implements(np.std)
def std(
    x: Array,
    axis: Axes = None,
    dtype: DTypeLike = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    correction: float | None = None,
) -> Array:
    """The square root of `var`, even where that would overflow or underflow. Its gradient on constant data is 0."""
    return _variance("std", averaged("std", x, dtype), axis, ddof, keepdims, correction)


def widen_exactly(x: Array) -> Array:
    """`widen(x)`, but large integers keep the digits that may be all that is left of a sum."""
    return _in_double(x) if dtypes.is_integer(x.dtype) and x.dtype.itemsize > 2 else widen(x)


def _narrowed(result: Array, x: Array) -> Array:
    """`result` cast back from the wide type to the float type of `x`."""
    return cast(result, dtypes.inexact(x.dtype))


def never_empty(x: Array, axes: tuple[int, ...], fill: float) -> Array:
    """`x` with one more element along each of these axes that is dynamic, and so may turn out to have none."""
    for axis in axes:
        if type(x.shape[axis]) is Size:
            x = Concatenate(axis)(x, BroadcastTo(with_size(x.shape, axis, 1))(np.asarray(fill, x.dtype)))
    return x


def finite_max(x: Array, axes: tuple[int, ...]) -> Array:
    """The maximum, or 0 if not finite: the shift of the log-sum-exp trick. It cancels, so it needs no gradient."""
    largest = Max(axes, True)
    if not lenient(largest.count(x)):
        return Sum(axes, True)(detach(x))
    peak = largest(never_empty(detach(x), axes, -math.inf))
    return where(isfinite(peak), peak, 0)


class Logsumexp(Reduction, Fused):
    """`log(sum(exp(x)))` of 32-bit floats or wider; and, for `backward` alone, its derivative, the softmax."""

    _reads_inputs, _reads_output = False, True
    _looks_at_values = True
    _takes = "floats"

    def forward(self, x: Array) -> tuple[Array, Array]:
        if x.size and not (x.size > LARGE and repeats(x)):
            peak = np.maximum.reduce(x, self.axes, keepdims=True)
            weights = np.exp(x - peak)
            total = Sum._shared(self.axes, True).compute(weights)
            if is_free_of_nan(total):  # else a peak is not finite
                weights /= total
                out = np.log(total) + peak
                return np.asarray(out if self.keepdims else out.squeeze(self.axes)), np.asarray(weights)
        return self.decompose(x)

    def decompose(self, x: Array) -> tuple[Array, Array]:
        peak = finite_max(real(x) if x.dtype.kind == "c" else x, self.axes)
        weights = exp(subtract(x, peak))
        total = Sum(self.axes, True)(weights)
        out = add(where(total == 0, -math.inf, log(total)), peak)
        share = where(total == 0, 0, divide(1, total))
        return out.reshape(Reduction.infer(self, x).shape), drop_unused(share, multiply(share, weights))

    def backward(self, grads: tuple[Array, ...], out: tuple[Array, Array], x: Spec) -> Array:
        (for_out, for_softmax), softmax = grads, out[1]
        factor = 0 if for_out is None else self.aligned(for_out, x)
        if for_softmax is not None:  # only in higher derivatives
            factor = factor + (for_softmax - self._expected(for_softmax, softmax, True))
        return drop_unused(factor, multiply(factor, softmax) if is_huge(softmax) else factor * softmax)

    def _expected(self, values: Array, softmax: Array, keepdims: bool) -> Array:
        return Sum(self.axes, keepdims)(drop_unused(values, values * softmax))

    def jvp(self, tangents: Sequence[Array], out: Array, *inputs: Array) -> tuple[Array, Array]:
        return self._expected(tangents[0], out[1], self.keepdims), lambda: self.backward(
            (None, *tangents), out, *inputs
        )

    def infer(self, x: Spec) -> tuple[Spec, Spec]:  # type: ignore[override]
        return super().infer(x), Spec(x.shape, x.dtype)


@full_precision
def logsumexp(x: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """`log(sum(exp(x)))` without overflow. Where all terms are `-inf`, the gradient is 0."""
    x = operand(x)
    op = _over(Logsumexp, x, axis, keepdims)
    if (dtype := x.dtype) is dtypes.float32 or dtype is dtypes.float64:
        return op(x)[0]
    assert isinstance(op, Logsumexp)
    return _narrowed((op.decompose if dtype.kind == "c" else op)(widen(x))[0], x)


@implements(np.nansum)
@full_precision
def nansum(x: Array, axis: Axes = None, dtype: DTypeLike = None, *, keepdims: bool = False) -> Array:
    """The sum of the elements that are not NaN."""
    x = operand(x)
    return sum(where(isnan(x), False, x), reduced_axes("nansum", axis, x.ndim), dtype, keepdims=keepdims)


@implements(np.nanmean)
def nanmean(x: Array, axis: Axes = None, dtype: DTypeLike = None, *, keepdims: bool = False) -> Array:
    """The average of the elements that are not NaN."""
    x = averaged("nanmean", x, dtype)
    axis = reduced_axes("nanmean", axis, x.ndim)
    total = nansum(_in_double(x), axis, keepdims=keepdims)
    return _narrowed(total / cast(sum(~isnan(x), axis, keepdims=keepdims), total.dtype), x)


@implements(np.count_nonzero)
def count_nonzero(x: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """How many elements are not zero."""
    x = cast(operand(x), dtypes.bool_)
    return sum(x, reduced_axes("count_nonzero", axis, x.ndim), keepdims=keepdims)
