"""Softmax, and the cross-entropy of class labels."""

from typing import Any

import numpy as np

from .. import dtypes
from ..op import Array, Fused, Spec
from .axes import one_axis
from .elementwise import Discrete, drop_unused, where
from .operands import cast, operand, widen
from .reduce import Sum, finite_max
from .transcendental import exp, log


def _log_softmax(x: Array, axis: int) -> Array:
    shifted = x - finite_max(x, (axis,))
    total = Sum((axis,), True)(exp(shifted))
    return shifted - log(where(total == 0, 1, total))


def log_softmax(input: Array, axis: int = -1) -> Array:
    """The logarithm of `softmax`, computed without overflow. A row that is all `-inf` stays so."""
    x = operand(input)
    return cast(_log_softmax(widen(x), one_axis("log_softmax", axis, x.ndim)), dtypes.inexact(x.dtype))


def softmax(input: Array, axis: int = -1) -> Array:
    """`exp(x) / sum(exp(x))` along `axis`. A row that is all `-inf` gives zeros."""
    x = operand(input)
    wide, axes = widen(x), (one_axis("softmax", axis, x.ndim),)
    weights = exp(wide - finite_max(wide, axes))
    total = Sum(axes, True)(weights)
    return cast(weights / where(total == 0, 1, total), dtypes.inexact(x.dtype))


class CheckLabels(Discrete):
    """The labels as they are, or an `IndexError`."""

    classes: int
    ignored: int

    def forward(self, labels: Array) -> Array:
        wrong = labels[((labels < 0) | (labels >= self.classes)) & (labels != self.ignored)]
        if wrong.size:
            raise IndexError(
                f"cross_entropy: label {wrong[0]} is out of range for {self.classes} classes "
                f"(and is not ignore_index={self.ignored})"
            )
        return labels


def one_hot(labels: Array, classes: int) -> Array:
    """A boolean row for each label; all false for one that is out of range."""
    return labels[..., None] == np.arange(classes)


class CrossEntropy(Fused):
    """The mean cross-entropy of a matrix of logits; and, for `backward` alone, the log-probabilities."""

    ignored: int
    _reads_inputs, _reads_output = False, True

    def forward(self, logits: Array, labels: Array) -> tuple[Array, Array]:
        rows, classes = logits.shape
        # NumPy reduces short rows one call at a time, but columns all at once.
        shifted = np.array(logits.T, order="C" if classes < rows else "F")
        if shifted.size and not 0 <= self.ignored < classes and labels.view(np.uint64).max() < classes:
            shifted -= np.maximum.reduce(shifted)
            shifted -= np.log(Sum((0,), False).forward(np.exp(shifted)))
            loss = np.add.reduce(shifted[labels, np.arange(rows)]) / -rows
            if loss == loss:
                return np.asarray(loss), shifted.T
        return self.decompose(logits, labels)  # ignored or wrong labels, or rows that are not finite

    def decompose(self, logits: Array, labels: Array) -> tuple[Array, Array]:
        labels = CheckLabels(logits.shape[1], self.ignored)(labels)
        log_p = _log_softmax(logits, 1)
        chosen = one_hot(labels, logits.shape[1]) & (labels != self.ignored)[:, None]
        loss = Sum((0, 1), False)(where(chosen, -log_p, 0)) / self._counted(labels, logits)
        return np.asarray(loss) if isinstance(loss, np.generic) else loss, log_p

    def _counted(self, labels: Array, like: Spec) -> Array:
        return np.maximum((labels != self.ignored).sum(), 1).astype(like.dtype)

    def backward(self, grads: tuple[Any, Any], out: tuple[Array, Array], x: Spec, labels: Array) -> Array:
        (for_loss, for_log_p), p = grads, np.exp(out[1])
        result = None
        if for_loss is not None:
            used = (labels != self.ignored)[:, None]
            share = used * (for_loss / self._counted(labels, x))
            result = drop_unused(share, (p - one_hot(labels, x.shape[1])) * share)
        if for_log_p is not None:  # only in higher derivatives
            total = Sum((1,), True)(for_log_p)
            through_log_p = for_log_p - drop_unused(total, p * total)
            result = through_log_p if result is None else result + through_log_p
        return (result,)

    def infer(self, logits: Spec, labels: Spec) -> tuple[Spec, Spec]:
        return Spec((), logits.dtype), Spec(logits.shape, logits.dtype)
