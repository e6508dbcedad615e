"""Softmax, and the cross-entropy of class labels."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...core import dtypes
from ...core.devices import any_fault
from ...core.dtypes import DType, DTypeLike, as_dtype
from ...core.op import Array, Effect, Fused, Spec
from ...core.sizes import lenient
from ...core.verification import require
from ..arrays.keys import is_below
from ..arrays.reduce import Max, Sum
from ..base.axes import one_axis, with_size
from ..base.batching import AlongAxis
from ..base.dynamic import positions
from ..base.operands import cast, detach, operand
from ..base.precision import full_precision
from ..elementwise.family import NonDifferentiable, drop_unused, where
from ..elementwise.logic import equal
from ..elementwise.transcendental import exp, log
from ..kernels.summation import SHORT_SUM
from .row_sums import Pooled, real_floats


class SoftmaxOp(AlongAxis, Fused, family=True):
    """The base of `Softmax` and `LogSoftmax`."""

    _reads_output = True

    def row_sum(self, *factors: Array) -> Array:
        return Pooled((self.axis,))(*factors)

    def peak(self, x: Array) -> Array:
        return (Max if lenient(x.shape[self.axis]) else Sum)((self.axis,), True)(detach(x))

    def shifted(self, x: Array, peak: Array) -> Array:
        """`x` less its maximum, the `peak`, which cancels. Where that is `inf`, all other elements become `-inf`."""
        return where(x == np.inf, 0, x - where(peak == -np.inf, 0, peak))

    def total(self, weights: Array) -> Array:
        total = Sum((self.axis,), True)(weights)
        return where(total == 0, 1, total)


class Softmax(SoftmaxOp):
    """The probabilities; and, for `backward` alone, whether each row has a gradient. One with `inf` has none."""

    _reads_inputs = False

    def forward(self, x: Array) -> tuple[Array, Array]:
        if type(x) is not np.ndarray:
            return self.decompose(x)
        out = np.exp(x)  # finding the maxima takes longer than all the rest, and few rows need the shift
        total = self.row_sum(out)
        out /= total
        usual = (total > 1e-5) & (total < np.inf)
        if not usual.all():
            rows, *results = (np.moveaxis(each, self.axis, -1) for each in (x, out, usual))
            unusual = ~results[1][..., 0]
            results[0][unusual], results[1][unusual] = Softmax(1).decompose(rows[unusual])
        return out, usual

    def decompose(self, x: Array) -> tuple[Array, Array]:
        peak = self.peak(x)
        weights = exp(self.shifted(x, peak))
        return weights / self.total(weights), peak != np.inf

    def backward(self, grads: tuple[Array, None], out: tuple[Array, Array], x: Spec) -> Array:
        (grad, _), (probabilities, has_gradient) = grads, out
        excess = grad - self.row_sum(grad, probabilities)
        excess *= cast(has_gradient, x.dtype)
        return drop_unused(excess, excess * probabilities)

    def jvp(self, tangents: tuple[Array], out: tuple[Array, Array], x: Spec) -> tuple[Array, None]:
        return self.backward((*tangents, None), out, x), None  # the Jacobian is symmetric

    def infer(self, x: Spec) -> tuple[Spec, Spec]:
        return Spec(x.shape, x.dtype), Spec(with_size(x.shape, self.axis, 1), dtypes.bool_)


class LogSoftmax(SoftmaxOp):
    def forward(self, x: Array) -> Array:
        out = x - self.peak(x)
        total = self.row_sum(np.exp(out))
        out -= np.log(total)
        return self.decompose(x) if np.count_nonzero(total != total) else out

    def decompose(self, x: Array) -> Array:
        shifted = self.shifted(x, self.peak(x))
        return shifted - log(self.total(exp(shifted)))

    def backward(self, grad: Array, out: Array, x: Array) -> Array:
        total = self.row_sum(grad)
        return where(x == np.inf, 0, grad - drop_unused(total, total * exp(out)))

    def infer(self, x: Spec) -> Spec:
        return Spec(x.shape, x.dtype)


def _along(name: str, op: Callable[[int, Array], Array], input: Array, axis: int, dtype: DTypeLike) -> Array:
    x = operand(input) if dtype is None else cast(operand(input), as_dtype(dtype))
    out = op(one_axis(name, axis, x.ndim or 1), real_floats(name, x if x.ndim else x.reshape(1)))
    return cast(out if x.ndim else out.reshape(()), dtypes.inexact(x.dtype))


@full_precision
def log_softmax(input: Array, axis: int = -1, *, dtype: DTypeLike = None) -> Array:
    """The logarithm of `softmax`, computed without overflow. A row that is all `-inf` stays so."""
    return _along("log_softmax", lambda axis, x: LogSoftmax(axis)(x), input, axis, dtype)


@full_precision
def softmax(input: Array, axis: int = -1, *, dtype: DTypeLike = None) -> Array:
    """`exp(x) / sum(exp(x))` along `axis`, where `x` is the input, converted to `dtype` if that is given.

    A row that is all `-inf` gives zeros; entries of `inf` share it all.
    """
    return _along("softmax", lambda axis, x: Softmax(axis)(x)[0], input, axis, dtype)


class CheckLabels(NonDifferentiable):
    """The labels as they are, or an `IndexError`."""

    _effect, _checked = Effect.MAY_FAIL, slice(None)
    classes: int
    ignored: int
    function: str = "cross_entropy"

    def compute(self, labels: Array) -> Array:
        if any_fault(wrong := ((labels < 0) | (labels >= self.classes)) & (labels != self.ignored)):
            raise IndexError(
                f"{self.function}: label {labels[wrong][0]} is out of range for {self.classes} classes "
                f"(and is not ignore_index={self.ignored})"
            )
        return labels

    def _operand_types(self, first: DType, *others: DType) -> list[DType]:
        return [first if dtypes.is_integer(first) else dtypes.int64]


def label_mask(labels: Array, classes: int) -> Array:
    """A boolean row for each label; all false for one that is out of range."""
    return equal(labels[..., None], positions(classes, like=labels))


class CrossEntropy(Fused):
    """The mean cross-entropy of a matrix of logits; and, for `backward` alone, its gradient."""

    ignored: int
    _reads_output = True
    _takes = "floats"
    _is_decomposition_verified = False
    _effect, _checked = Effect.MAY_FAIL, slice(1, None)

    def _check_values(self, *inputs: Array) -> None:
        logits, labels = inputs
        if not is_below(labels, logits.shape[1]):
            CheckLabels(logits.shape[1], self.ignored)(labels)

    def forward(self, logits: Array, labels: Array) -> tuple[Array, Array]:
        rows, classes = logits.shape
        is_usual = type(logits) is np.ndarray and rows and not 0 <= self.ignored < classes
        if is_usual and is_below(labels, classes):
            # NumPy reduces short rows one call at a time, but columns all at once.
            work = np.asarray(logits.T, order="C" if classes < min(rows, SHORT_SUM) else "F")
            work, at = work - np.maximum.reduce(work), (labels, np.arange(rows))
            chosen = work[at]
            total = np.add.reduce(np.exp(work, work))
            loss = np.add.reduce(np.log(total) - chosen) / rows
            if loss == loss:
                work /= total * rows
                work[at] -= 1 / rows
                return np.asarray(loss), work.T
        loss, gradient = self.decompose(logits, labels)  # ignored or wrong labels, or rows that are not finite
        return np.asarray(loss, like=gradient), gradient

    def decompose(self, logits: Array, labels: Array) -> tuple[Array, Array]:
        labels = CheckLabels(logits.shape[1], self.ignored)(labels)
        used, count = self._used(labels, logits)
        rows = Softmax(1)
        shifted = rows.shifted(logits, rows.peak(logits))
        weights = exp(shifted)
        total = rows.total(weights)
        chosen = label_mask(labels, logits.shape[1])
        loss = Sum((0, 1), False)(where(used & chosen, log(total) - shifted, 0)) / count
        return loss, where(used, (weights / total - chosen) / count, 0)

    def _used(self, labels: Array, like: Spec) -> tuple[Array, Array]:
        used = labels != self.ignored
        return used[:, None], cast(np.maximum(used.sum(), 1), like.dtype)

    def backward(self, grads: tuple[Any, Any], out: tuple[Array, Array], logits: Array, labels: Array) -> Array:
        for_loss, for_gradient = grads
        if type(for_loss) is np.ndarray and for_gradient is None and for_loss.item() == 1:  # as from `loss.backward()`
            return (out[1],)
        result = None if for_loss is None else drop_unused(for_loss, for_loss * out[1])
        if for_gradient is not None:  # only in higher derivatives
            used, count = self._used(labels, logits)
            p = softmax(logits)
            second = where(used, p * (for_gradient - Sum((1,), True)(p * for_gradient)) / count, 0)
            result = second if result is None else result + second
        return (result,)

    def infer(self, logits: Spec, labels: Spec) -> tuple[Spec, Spec]:
        return Spec((), logits.dtype), Spec(logits.shape, logits.dtype)

    def _operand_types(self, first: DType, *others: DType) -> list[DType]:
        return [first, dtypes.int64]

    def _check_sizes(self, logits: Spec, labels: Spec) -> None:
        require(logits.ndim == 2 and labels.shape == logits.shape[:1], "a label for each row")
