"""Losses and distances as functions. 16-bit floats are computed in float32, and the mean of nothing is 0."""

import math
from functools import lru_cache
from typing import Any, Literal, TypeAlias

import numpy as np

from ..core import dtypes
from ..core.dtypes import DType
from ..core.op import Array, Shape
from ..core.sizes import Size, most, same_shape
from ..ops.arrays.reduce import mean, sum
from ..ops.arrays.shape import broadcast_to, moveaxis
from ..ops.base.axes import as_integer, broadcast_shapes, broadcasts_to, one_axis
from ..ops.base.operands import cast, detach, operand, promote, widen
from ..ops.base.precision import full_precision
from ..ops.elementwise.arithmetic import abs, clip, maximum, minimum, square
from ..ops.elementwise.checks import Refuse
from ..ops.elementwise.family import where
from ..ops.elementwise.logic import isfinite
from ..ops.elementwise.transcendental import exp, log, log1p
from ..ops.linalg.norms import normalize, vector_norm
from ..ops.neural.softmax import CheckLabels, CrossEntropy, label_mask, log_softmax
from ..tensors.public import public, public_spelled

Reduction: TypeAlias = Literal["mean", "sum", "none"]

_SLACK = 0.01  # by which rounding, even in bfloat16, may take a computed target out of its range


def _floats(name: str, *values: Any) -> list[Any]:
    """The type of the result, then the values in a float type that is fit for sums."""
    operands = promote(*values, rule=dtypes.inexact)
    if not dtypes.is_float(dtype := operands[0].dtype):
        raise TypeError(f"{name} is not defined for {dtype}")
    return [dtype, *map(widen, operands)]


def _check_target(name: str, shape: Shape, target: Array) -> None:
    """Input or target may be broadcast to the other. Broadcasting both, as for `(n, 1)` and `(n,)`, is a mistake."""
    if not same_shape(target.shape, shape):
        both = broadcast_shapes(name, shape, target.shape)
        if not any(same_shape((1,) * (len(both) - len(each)) + each, both) for each in (shape, target.shape)):
            raise ValueError(
                f"{name}: input {shape} and target {target.shape} would be broadcast to {both}, which compares "
                "every pair; give them one shape, as with target.reshape(input.shape)"
            )


def _check_signs(name: str, target: Array) -> None:
    message = f"{name}: each target must be 1 or -1, not {{}}; for labels of 0 and 1, pass 2 * target - 1"
    Refuse(message)((target != 1) & (target != -1), target)


def _times(weight: Array, x: Array) -> Array:
    """A product in which a weight of 0 cancels even inf and NaN."""
    return weight * where((weight != 0) | isfinite(x), x, 0)


def _element_weights(name: str, weight: Any, like: Array, role: str = "weight") -> Array:
    weight = operand(weight, like.dtype)
    if not broadcasts_to(weight.shape, like.shape):
        raise ValueError(f"{name}: a {role} of shape {weight.shape} does not broadcast to the input's {like.shape}")
    return broadcast_to(weight, like.shape)


def _weighted(name: str, weight: Any, losses: Array) -> Array:
    return losses if weight is None else _times(_element_weights(name, weight, losses), losses)


def _reduced(name: str, losses: Array, reduction: str, dtype: DType, weights: Array = None) -> Array:
    """Apply `reduction`. If the losses have been multiplied by `weights`, the mean divides by the sum of those."""
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"{name}: reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if reduction == "mean" and weights is not None:
        total = sum(weights)
        losses = sum(losses) / where(total == 0, 1, total)
    elif reduction == "mean" and isinstance(losses.size, Size):
        losses = where(losses.size == 0, 0, mean(losses))
    elif reduction != "none":
        losses = mean(losses) if reduction == "mean" and losses.size else sum(losses)
    return cast(losses, dtype)


# Classification

_FUSED = {(dtypes.float32, dtypes.int64), (dtypes.float64, dtypes.int64)}  # the fused op takes these without a cast
_mean_loss = lru_cache(CrossEntropy)


@public
@full_precision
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
    shape = logits.shape
    if is_usual and (logits.dtype, target.dtype) in _FUSED and len(shape) == 2 and same_shape(target.shape, shape[:1]):
        return _mean_loss(ignore_index)(logits, target)[0]
    has_labels = _has_labels(logits, target)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"cross_entropy: label_smoothing must be from 0 to 1, not {label_smoothing}")
    dtype, logits, classes = logits.dtype, widen(logits), _classes("cross_entropy", logits)
    if has_labels:
        target, ignore_index = _labels("cross_entropy", logits, target, ignore_index)
        if is_usual and logits.ndim == 2:
            return cast(_mean_loss(ignore_index)(logits, target)[0], dtype)
    elif ignore_index >= 0:
        raise ValueError(f"cross_entropy: ignore_index={ignore_index} needs integer labels, not probabilities")
    else:
        message = "cross_entropy: a target of floats holds probabilities, not {}; give labels as integers"
        Refuse(message)(target < -_SLACK, target)

    log_p = log_softmax(moveaxis(logits, 1, -1) if logits.ndim > 2 else logits)
    weight = _class_weights("cross_entropy", weight, log_p)
    if has_labels:
        used = (CheckLabels(classes, ignore_index)(target) != ignore_index)[..., None]
        wanted = cast(label_mask(target, classes) & used, log_p.dtype)
    else:
        used, wanted = True, cast(moveaxis(target, 1, -1) if target.ndim > 2 else target, log_p.dtype)
    scales = where(used, wanted * (1 - label_smoothing) + label_smoothing / most(classes, 1), 0) * weight
    losses = -sum(_times(scales, log_p), -1)
    weights = wanted * weight if has_labels and reduction == "mean" else None
    return _reduced("cross_entropy", losses, reduction, dtype, weights)


def _has_labels(logits: Array, target: Array) -> bool:
    """Whether `target` holds labels, as opposed to probabilities."""
    if not dtypes.is_float(logits.dtype):
        raise TypeError(f"cross_entropy: the logits must be floats, not {logits.dtype}")
    if dtypes.is_integer(target.dtype) or (dtypes.is_float(target.dtype) and same_shape(target.shape, logits.shape)):
        return dtypes.is_integer(target.dtype)
    raise TypeError(
        f"cross_entropy: the target must be integer labels, or float probabilities of shape {logits.shape}, "
        f"not {target.dtype} of shape {target.shape}"
    )


def _classes(name: str, scores: Array) -> int:
    if not scores.shape:
        raise ValueError(f"{name}: the input must have shape (batch, classes, ...) or (classes,), not ()")
    return scores.shape[min(1, scores.ndim - 1)]  # type: ignore[no-any-return]


def _labels(name: str, scores: Array, target: Array, ignore_index: int) -> tuple[Array, int]:
    """The labels as int64, and `ignore_index` as a Python integer."""
    classes, ignore_index = _classes(name, scores), as_integer(name, "ignore_index", ignore_index)
    if not dtypes.is_integer(target.dtype):
        raise TypeError(f"{name}: the target must be integer labels, not {target.dtype}")
    if scores.ndim == 1 and same_shape(target.shape, (1,)):
        target = target.reshape(())
    if not same_shape(target.shape, (expected := (scores.shape[0], *scores.shape[2:]) if scores.ndim > 1 else ())):
        raise ValueError(f"{name}: scores of shape {scores.shape} need labels of shape {expected}, not {target.shape}")
    if target.dtype == dtypes.uint64:  # the cast could turn a wrong label into `ignore_index`
        target = CheckLabels(classes, ignore_index, name)(target)
    return cast(target, dtypes.int64), ignore_index


def _class_weights(name: str, weight: Any, log_p: Array) -> Array:
    if weight is not None and not same_shape((weight := operand(weight, log_p.dtype)).shape, log_p.shape[-1:]):
        raise ValueError(f"{name}: weight must have shape {log_p.shape[-1:]}, one a class, not {weight.shape}")
    return log_p.dtype.type(1) if weight is None else weight


@public
@full_precision
def nll_loss(
    input: Any, target: Any, weight: Any = None, *, ignore_index: int = -100, reduction: Reduction = "mean"
) -> Array:
    """Minus the log-probability that `input` gives each label. Shapes and options are those of `cross_entropy`."""
    dtype, log_p = _floats("nll_loss", operand(input))
    labels, ignore_index = _labels("nll_loss", log_p, operand(target), ignore_index)
    log_p = moveaxis(log_p, 1, -1) if log_p.ndim > 2 else log_p
    used = CheckLabels(log_p.shape[-1], ignore_index, "nll_loss")(labels) != ignore_index
    scales = where(label_mask(labels, log_p.shape[-1]) & used[..., None], _class_weights("nll_loss", weight, log_p), 0)
    scales = cast(scales, log_p.dtype)
    return _reduced("nll_loss", -sum(where(scales == 0, 0, log_p) * scales, -1), reduction, dtype, weights=scales)


def _binary(name: str, input: Any, target: Any) -> list[Any]:
    dtype, x, y = _floats(name, input, target)
    if not same_shape(x.shape, y.shape):
        raise ValueError(f"{name}: the input has shape {x.shape} and the target {y.shape}; give them one shape")
    return [dtype, x, y]


@public
@full_precision
def binary_cross_entropy(input: Any, target: Any, weight: Any = None, *, reduction: Reduction = "mean") -> Array:
    """`-(y * log(p) + (1 - y) * log(1 - p))` of probabilities. Each logarithm is clamped at -100, with gradient 0."""
    name = "binary_cross_entropy"
    dtype, p, y = _binary(name, input, target)
    message = f"{name}: the input and target must be from 0 to 1, not {{}}; for logits, use {name}_with_logits"
    for each in p, y:
        Refuse(message)((each < 0) | (each > 1), each)
    # No infinity arises on the way, for `detect_anomaly` to find. The derivative at a subnormal `p` would overflow.
    yes = where(p == 0, -100, log(where(p < np.finfo(p.dtype).tiny, detach(p) + (p == 0), p)))
    no = where(p == 1, -100, log1p(where(p == 1, 0, -p)))
    losses = (y - 1) * maximum(no, -100) - y * maximum(yes, -100)
    return _reduced(name, _weighted(name, weight, losses), reduction, dtype)


@public
@full_precision
def binary_cross_entropy_with_logits(
    input: Any, target: Any, weight: Any = None, *, reduction: Reduction = "mean", pos_weight: Any = None
) -> Array:
    """`binary_cross_entropy` of `sigmoid(input)`, exact for logits of any size. `pos_weight` scales the `y` term.

    >>> F.binary_cross_entropy_with_logits([np.inf, -1000.0], [1, 1], reduction="none")
    Tensor([   0., 1000.])
    """
    name = "binary_cross_entropy_with_logits"
    dtype, x, y = _binary(name, input, target)
    is_outside = (y < -_SLACK) | (y > 1 + _SLACK)
    message = f"{name}: a target must be from 0 to 1, not {{}}; rescale it, or to leave it out give it a weight of 0"
    Refuse(message)(is_outside if weight is None else is_outside & (_element_weights(name, weight, y) != 0), y)
    is_positive = x > 0
    above, below = where(is_positive, x, 0), where(is_positive, 0, x)  # unlike `abs`, smooth in sum at 0
    tail = log1p(exp(below - above))
    yes = y if pos_weight is None else y * _element_weights(name, pos_weight, y, "pos_weight")
    losses = _times(1 - y, tail + above) + _times(yes, tail - below)
    return _reduced(name, _weighted(name, weight, losses), reduction, dtype)


# Regression


def _errors(name: str, input: Any, target: Any) -> tuple[DType, Array]:
    dtype, x, y = _floats(name, input, target)
    _check_target(name, x.shape, y)
    return dtype, x - y


def _weighted_mean(name: str, losses: Array, weight: Any, reduction: Reduction, dtype: DType) -> Array:
    weights = None if weight is None else _element_weights(name, weight, losses)
    return _reduced(name, _weighted(name, weights, losses), reduction, dtype, weights)


@public
@full_precision
def mse_loss(input: Any, target: Any, *, reduction: Reduction = "mean", weight: Any = None) -> Array:
    """`(input - target) ** 2`. With a `weight` for each element, the mean divides by their sum."""
    dtype, errors = _errors("mse_loss", input, target)
    return _weighted_mean("mse_loss", square(errors), weight, reduction, dtype)


@public
@full_precision
def l1_loss(input: Any, target: Any, *, reduction: Reduction = "mean", weight: Any = None) -> Array:
    """`abs(input - target)`. With a `weight` for each element, the mean divides by their sum."""
    dtype, errors = _errors("l1_loss", input, target)
    return _weighted_mean("l1_loss", abs(errors), weight, reduction, dtype)


@public
@full_precision
def smooth_l1_loss(input: Any, target: Any, *, reduction: Reduction = "mean", beta: float = 1.0) -> Array:
    """`abs(input - target) - beta / 2`, which for errors under `beta` turns into a parabola through 0."""
    if not beta >= 0:
        raise ValueError(f"smooth_l1_loss: beta must be 0 or more, not {beta}")
    dtype, errors = _errors("smooth_l1_loss", input, target)
    size = abs(errors)
    losses = where(size < beta, square(errors) * (0.5 / beta), size - 0.5 * beta) if beta else size
    return _reduced("smooth_l1_loss", losses, reduction, dtype)


@public
@full_precision
def huber_loss(input: Any, target: Any, reduction: Reduction = "mean", delta: float = 1.0, weight: Any = None) -> Array:
    """`(input - target) ** 2 / 2`, which for errors over `delta` turns into a straight line."""
    if not delta > 0:
        raise ValueError(f"huber_loss: delta must be above 0, not {delta}")
    dtype, errors = _errors("huber_loss", input, target)
    clipped = clip(errors, -delta, delta)
    return _reduced("huber_loss", _weighted("huber_loss", weight, clipped * (errors - 0.5 * clipped)), reduction, dtype)


# Distributions


@public
@full_precision
def kl_div(
    input: Any, target: Any, *, reduction: Reduction | Literal["batchmean"] = "mean", log_target: bool = False
) -> Array:
    """`target * (log(target) - input)`, where `input` holds log-probabilities, and if `log_target`, so does `target`.

    The divergence of each row, averaged over the batch, is `reduction="batchmean"`; `"mean"` averages the elements.
    """
    dtype, log_q, y = _floats("kl_div", input, target)
    _check_target("kl_div", log_q.shape, y)
    if not log_target:
        Refuse("kl_div: the target holds probabilities, not {}; for logarithms, pass log_target=True")(y < -_SLACK, y)
    p, log_p = (exp(y), y) if log_target else (y, log(where(y == 0, 1, y)))
    losses = _times(p, log_p - log_q)
    if reduction == "batchmean":
        return cast(sum(losses) / most(math.prod(losses.shape[:1]), 1), dtype)
    return _reduced("kl_div", losses, reduction, dtype)


@public
@full_precision
def poisson_nll_loss(
    input: Any,
    target: Any,
    log_input: bool = True,
    full: bool = False,
    *,
    eps: float = 1e-8,
    reduction: Reduction = "mean",
) -> Array:
    """`rate - target * log(rate)`, with `input` the rate or its logarithm. `full` adds Stirling's `log(target!)`."""
    dtype, x, counts = _floats("poisson_nll_loss", input, target)
    _check_target("poisson_nll_loss", x.shape, counts)
    Refuse("poisson_nll_loss: the target holds counts, which are 0 or more, not {}")(counts < -_SLACK, counts)
    rate, log_rate = (exp(x), x) if log_input else (x, log(x + eps))
    losses = rate - _times(counts, log_rate)
    if full:
        losses = losses + where(counts > 1, (counts + 0.5) * log(counts) - counts + 0.5 * math.log(math.tau), 0)
    return _reduced("poisson_nll_loss", losses, reduction, dtype)


@public
@full_precision
def gaussian_nll_loss(
    input: Any, target: Any, var: Any, full: bool = False, eps: float = 1e-6, reduction: Reduction = "mean"
) -> Array:
    """`(log(var) + (input - target) ** 2 / var) / 2`, with `var` at least `eps`. `full` adds `log(2 * pi) / 2`.

    `var` is a number, or has the shape of `input`, in which the last axis may be missing and any size may be 1.
    """
    name = "gaussian_nll_loss"
    dtype, x, y, var = _floats(name, input, target, var)
    _check_target(name, x.shape, y)
    if var.ndim and same_shape(var.shape, x.shape[:-1]):
        var = var[..., None]
    if var.ndim not in (0, x.ndim) or not broadcasts_to(var.shape, x.shape):
        raise ValueError(f"{name}: a var of shape {var.shape} does not fit an input of shape {x.shape}")
    Refuse(f"{name}: var cannot be negative, but holds {{}}")(var < 0, var)
    var = where(var < eps, var - detach(var) + eps, var)  # its gradient passes, so that it can grow again
    losses = 0.5 * (log(var) + square(x - y) / var)
    return _reduced(name, losses + 0.5 * math.log(math.tau) if full else losses, reduction, dtype)


# Distances and margins


@public_spelled
@full_precision
def cosine_similarity(x1: Any, x2: Any, axis: int = 1, eps: float = 1e-8) -> Array:
    """The cosine of the angle between vectors along `axis`. A norm under `eps` counts as `eps`."""
    dtype, a, b = _floats("cosine_similarity", x1, x2)
    return cast(_cosine("cosine_similarity", a, b, axis, eps), dtype)


def _cosine(name: str, a: Array, b: Array, axis: int, eps: float) -> Array:
    shape = broadcast_shapes(name, a.shape, b.shape) or (1,)
    axis = one_axis(name, axis, len(shape)) - len(shape)
    # Broadcast only along `axis`, so that all pairs of n and m vectors take n + m norms.
    a, b = (broadcast_to(x, broadcast_shapes(name, x.shape, (shape[axis], *[1] * ~axis))) for x in (a, b))
    return sum(normalize(a, axis=axis, eps=eps) * normalize(b, axis=axis, eps=eps), axis)


@public_spelled
@full_precision
def pairwise_distance(x1: Any, x2: Any, p: float = 2.0, eps: float = 1e-6, keepdims: bool = False) -> Array:
    """The `p`-norm of `x1 - x2 + eps` along the last axis."""
    dtype, a, b = _floats("pairwise_distance", x1, x2)
    return cast(vector_norm(a - b + eps, axis=-1, keepdims=keepdims, ord=p), dtype)


def _hinge(x: Array) -> Array:
    return clip(x, 0, None)  # the subgradient at 0 is 1, unlike relu's, so that equal scores are pushed apart


def _check_alike(name: str, *inputs: Array) -> None:
    if len({x.ndim for x in inputs if x.ndim}) > 1:
        raise ValueError(f"{name}: shapes {', '.join(str(x.shape) for x in inputs)} must have equally many axes")


@public
@full_precision
def margin_ranking_loss(
    input1: Any, input2: Any, target: Any, margin: float = 0.0, *, reduction: Reduction = "mean"
) -> Array:
    """`max(0, margin - target * (input1 - input2))`: a target of 1 wants `input1` higher, and -1 `input2`."""
    dtype, a, b, y = _floats("margin_ranking_loss", input1, input2, target)
    _check_alike("margin_ranking_loss", a, b, y)
    _check_signs("margin_ranking_loss", y)
    return _reduced("margin_ranking_loss", _hinge(margin - y * (a - b)), reduction, dtype)


@public
@full_precision
def hinge_embedding_loss(input: Any, target: Any, margin: float = 1.0, *, reduction: Reduction = "mean") -> Array:
    """The distance `input` where `target` is 1, and `max(0, margin - input)` where it is -1."""
    (dtype, x), y = _floats("hinge_embedding_loss", operand(input)), operand(target)
    _check_target("hinge_embedding_loss", x.shape, y)
    _check_signs("hinge_embedding_loss", y)
    return _reduced("hinge_embedding_loss", where(y == 1, x, _hinge(margin - x)), reduction, dtype)


@public
@full_precision
def cosine_embedding_loss(
    input1: Any, input2: Any, target: Any, margin: float = 0.0, *, reduction: Reduction = "mean"
) -> Array:
    """For rows at an angle with cosine `c`: `1 - c` where `target` is 1, and `max(0, c - margin)` where it is -1."""
    name = "cosine_embedding_loss"
    (dtype, a, b), y = _floats(name, input1, input2), operand(target)
    if y.ndim > 1 or not a.ndim == b.ndim == y.ndim + 1:
        raise ValueError(f"{name}: the shapes must be (n, d), (n, d) and (n,), not {a.shape}, {b.shape} and {y.shape}")
    cosine = _cosine(name, a, b, -1, 1e-6)
    _check_target(name, cosine.shape, y)
    _check_signs(name, y)
    return _reduced(name, where(y == 1, 1 - cosine, _hinge(cosine - margin)), reduction, dtype)


@public
@full_precision
def triplet_margin_loss(
    anchor: Any,
    positive: Any,
    negative: Any,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    *,
    reduction: Reduction = "mean",
) -> Array:
    """`max(0, d(anchor, positive) - d(anchor, negative) + margin)`, where `d` is `pairwise_distance`.

    With `swap`, the negative's distance is to the nearer of anchor and positive.
    """
    name = "triplet_margin_loss"
    if not margin > 0:
        raise ValueError(f"{name}: margin must be above 0, not {margin}")
    dtype, anchor, positive, negative = _floats(name, anchor, positive, negative)
    _check_alike(name, anchor, positive, negative)

    def distance(a: Array, b: Array) -> Array:
        return vector_norm(a - b + eps, axis=-1, ord=p)

    far = minimum(distance(anchor, negative), distance(positive, negative)) if swap else distance(anchor, negative)
    return _reduced(name, _hinge(distance(anchor, positive) - far + margin), reduction, dtype)
