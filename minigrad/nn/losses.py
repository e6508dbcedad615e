"""Loss functions."""

from functools import lru_cache
from typing import Any, Literal, TypeAlias

from .. import dtypes
from ..op import Array
from ..ops.axes import as_integer
from ..ops.elementwise import where
from ..ops.logic import isfinite
from ..ops.operands import cast, operand, widen
from ..ops.reduce import mean, sum
from ..ops.shape import moveaxis
from ..ops.softmax import CheckLabels, CrossEntropy, log_softmax, one_hot

Reduction: TypeAlias = Literal["mean", "sum", "none"]

_READY = {(dtypes.float32, dtypes.int64), (dtypes.float64, dtypes.int64)}
_mean_loss = lru_cache(CrossEntropy)


def _reduced(name: str, losses: Array, reduction: Reduction) -> Array:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"{name}: reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    return losses if reduction == "none" else sum(losses) if reduction == "sum" else mean(losses)


def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
) -> Array:
    """The cross-entropy between logits of shape `(batch, classes, ...)` or `(classes,)` and `target`.

    `target` holds integer labels, or probabilities in the shape of `input`. `weight` has one entry a class.
    Labels equal to `ignore_index` do not count; if all are, the mean is 0.

    >>> F.cross_entropy(mg.zeros((3, 2)), [0, 1, -100])
    Tensor(0.6931472)
    """
    logits, target = operand(input), operand(target)
    is_usual = weight is None and reduction == "mean" and not label_smoothing and type(ignore_index) is int
    if is_usual and (logits.dtype, target.dtype) in _READY and logits.ndim == 2 and target.shape == logits.shape[:1]:
        return _mean_loss(ignore_index)(logits, target)[0]
    has_labels = _check_classification(logits, target)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"cross_entropy: label_smoothing must be from 0 to 1, not {label_smoothing}")
    ignore_index = as_integer("cross_entropy", "ignore_index", ignore_index)
    dtype, logits, classes = logits.dtype, widen(logits), logits.shape[min(1, logits.ndim - 1)]
    if has_labels:
        if target.dtype == dtypes.uint64:  # the cast could turn a wrong label into `ignore_index`
            target = CheckLabels(classes, ignore_index)(target)
        target = cast(target, dtypes.int64)
        if is_usual and logits.ndim == 2:
            return cast(_mean_loss(ignore_index)(logits, target)[0], dtype)

    log_p = log_softmax(moveaxis(logits, 1, -1) if logits.ndim > 2 else logits)
    weight = 1 if weight is None else operand(weight, log_p.dtype)
    if getattr(weight, "shape", (classes,)) != (classes,):
        raise ValueError(f"cross_entropy: weight must have shape ({classes},), one a class, not {weight.shape}")
    if has_labels:
        used = (CheckLabels(classes, ignore_index)(target) != ignore_index)[..., None]
        wanted = cast(one_hot(target, classes) & used, log_p.dtype)
    else:
        used, wanted = True, cast(moveaxis(target, 1, -1) if target.ndim > 2 else target, log_p.dtype)
    shares = where(used, wanted * (1 - label_smoothing) + label_smoothing / max(classes, 1), 0) * weight
    losses = -sum(shares * where((shares != 0) | isfinite(log_p), log_p, 0), -1)
    if has_labels and reduction == "mean":
        counted = sum(wanted * weight)
        return cast(sum(losses) / where(counted == 0, 1, counted), dtype)
    return cast(_reduced("cross_entropy", losses, reduction), dtype)


def _check_classification(logits: Array, target: Array) -> bool:
    """Whether `target` holds labels, as opposed to probabilities."""
    if not dtypes.is_float(logits.dtype):
        raise TypeError(f"cross_entropy: the logits must be floats, not {logits.dtype}")
    if not logits.shape:
        raise ValueError("cross_entropy: the logits must have shape (batch, classes, ...) or (classes,), not ()")
    if dtypes.is_float(target.dtype) and target.shape == logits.shape:
        return False
    if not dtypes.is_integer(target.dtype):
        raise TypeError(
            f"cross_entropy: the target must be integer labels, or float probabilities of shape {logits.shape}, "
            f"not {target.dtype} of shape {target.shape}"
        )
    expected = (logits.shape[0], *logits.shape[2:]) if logits.ndim > 1 else ()
    if target.shape != expected:
        raise ValueError(
            f"cross_entropy: logits of shape {logits.shape} need labels of shape {expected}, not {target.shape}"
        )
    return True
