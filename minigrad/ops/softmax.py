"""Softmax, and the cross-entropy of class labels."""

from typing import Any

import numpy as np

from .. import dtypes
from ..op import Array, Fused, Spec
from .axes import one_axis
from .elementwise import Discrete, drop_unused, where
from .logic import equal
from .operands import cast, detach, operand, widen
from .reduce import SHORT_SUM, Max, Sum, finite_max
from .transcendental import exp, log


def _shifted(x: Array, axis: int) -> Array:
    """`x` less its largest element along `axis`, which cancels. Where that is `inf`, all others become `-inf`."""
    if not x.shape[axis]:
        return x
    peak = Max((axis,), True)(detach(x))
    return where(x == np.inf, 0, x - where(peak == -np.inf, 0, peak))


def _log_softmax(x: Array, axis: int) -> Array:
    shifted = _shifted(x, axis)
    total = Sum((axis,), True)(exp(shifted))
    return shifted - log(where(total == 0, 1, total))


def log_softmax(input: Array, axis: int = -1) -> Array:
    """The logarithm of `softmax`, computed without overflow. A row that is all `-inf` stays so."""
    x = operand(input)
    return cast(_log_softmax(widen(x), one_axis("log_softmax", axis, x.ndim)), dtypes.inexact(x.dtype))


def softmax(input: Array, axis: int = -1) -> Array:
    """`exp(x) / sum(exp(x))` along `axis`. A row that is all `-inf` gives zeros; entries of `inf` share it all."""
    x = operand(input)
    axis = one_axis("softmax", axis, x.ndim)
    weights = exp(_shifted(widen(x), axis))
    total = Sum((axis,), True)(weights)
    return cast(weights / where(total == 0, 1, total), dtypes.inexact(x.dtype))


class CheckLabels(Discrete):
    """The labels as they are, or an `IndexError`."""

    _may_fail = True
    classes: int
    ignored: int

    def compute(self, labels: Array) -> Array:
        wrong = labels[((labels < 0) | (labels >= self.classes)) & (labels != self.ignored)]
        if wrong.size:
            raise IndexError(
                f"cross_entropy: label {wrong[0]} is out of range for {self.classes} classes "
                f"(and is not ignore_index={self.ignored})"
            )
        return labels


def one_hot(labels: Array, classes: int) -> Array:
    """A boolean row for each label; all false for one that is out of range."""
    return equal(labels[..., None], np.arange(classes))


class CrossEntropy(Fused):
    """The mean cross-entropy of a matrix of logits; and, for `backward` alone, its slope."""

    ignored: int
    _reads_output = True

    def forward(self, logits: Array, labels: Array) -> tuple[Array, Array]:
        rows, classes = logits.shape
        is_usual = type(logits) is np.ndarray and rows and not 0 <= self.ignored < classes
        if is_usual and np.maximum.reduce(labels.view(np.uint64)) < classes:
            # NumPy reduces short rows one call at a time, but columns all at once.
            work, at = (
                np.array(logits.T, order="C" if classes < min(rows, SHORT_SUM) else "F"),
                (labels, np.arange(rows)),
            )
            work -= np.maximum.reduce(work)
            chosen = work[at]
            total = np.add.reduce(np.exp(work, work))
            loss = np.add.reduce(np.log(total) - chosen) / rows
            if loss == loss:
                work /= total
                work[at] -= 1
                work /= rows
                return np.asarray(loss), work.T
        loss, slope = self.decompose(logits, labels)  # ignored or wrong labels, or rows that are not finite
        return np.asarray(loss, like=slope), slope

    def decompose(self, logits: Array, labels: Array) -> tuple[Array, Array]:
        labels = CheckLabels(logits.shape[1], self.ignored)(labels)
        used, count = self._used(labels, logits)
        shifted = logits - finite_max(logits, (1,))
        weights = exp(shifted)
        total = Sum((1,), True)(weights)
        total = where(total == 0, 1, total)
        chosen = one_hot(labels, logits.shape[1])
        loss = Sum((0, 1), False)(where(used & chosen, log(total) - shifted, 0)) / count
        return loss, where(used, (weights / total - chosen) / count, 0)

    def _used(self, labels: Array, like: Spec) -> tuple[Array, Array]:
        used = labels != self.ignored
        return used[:, None], cast(np.maximum(used.sum(), 1), like.dtype)

    def backward(self, grads: tuple[Any, Any], out: tuple[Array, Array], logits: Array, labels: Array) -> Array:
        for_loss, for_slope = grads
        result = None if for_loss is None else drop_unused(for_loss, for_loss * out[1])
        if for_slope is not None:  # only in higher derivatives
            used, count = self._used(labels, logits)
            p = softmax(logits)
            second = where(used, p * (for_slope - Sum((1,), True)(p * for_slope)) / count, 0)
            result = second if result is None else result + second
        return (result,)

    def infer(self, logits: Spec, labels: Spec) -> tuple[Spec, Spec]:
        return Spec((), logits.dtype), Spec(logits.shape, logits.dtype)
