"""Connectionist temporal classification (Graves and others, 2006): a loss for labels that are not aligned in time."""

import math
from typing import Any

import numpy as np

from ..autograd.trace import TRACE
from ..core import dtypes
from ..core.op import Array
from ..core.sizes import lenient, same_shape
from ..ops.arrays.index import as_indices, take_along_axis
from ..ops.arrays.window import padded
from ..ops.base.axes import as_integer
from ..ops.base.dynamic import positions
from ..ops.base.operands import cast, stack
from ..ops.base.precision import full_precision
from ..ops.elementwise.checks import Refuse
from ..ops.elementwise.family import where
from ..ops.elementwise.transcendental import logaddexp
from ..tensors.creation import asarray, zeros_like
from ..tensors.public import public
from ..tensors.tensor import Tensor
from ..transforms.control.flow import scan
from .loss_functions import Reduction, _floats, _reduced
from .losses import _Loss


def _lengths(name: str, given: Any, like: Tensor, limit: int) -> Tensor:
    lengths = asarray(as_indices("ctc_loss", given), dtypes.int64, device=like.device)
    if lengths.ndim > 1 or not same_shape((lengths.size,), like.shape[1:2]):
        raise ValueError(
            f"ctc_loss: {name} must have one entry for each of {like.shape[1]} sequences, not {lengths.shape}"
        )
    Refuse(f"ctc_loss: {name} has {{}}, which is negative or too long")((lengths < 0) | (lengths > limit), lengths)
    return lengths.reshape(like.shape[1])


def _unpacked(targets: Tensor, lengths: Tensor, steps: int) -> Tensor:
    """A row for each of the concatenated targets."""
    Refuse("ctc_loss: target_lengths add up to {}, not to the targets' size")(
        lengths.sum() != len(targets), lengths.sum()
    )
    # A trace must not depend on the lengths. No more labels than steps can be aligned.
    width = min(len(targets), steps) if TRACE.get() or not lengths.size else int(lengths.max())
    places = (lengths.cumsum() - lengths)[:, None] + positions(width)
    return targets[np.minimum(places, len(targets) - 1)]


def _log_likelihoods(log_probs: Tensor, labels: Array, steps: Tensor, lengths: Tensor, blank: int) -> Array:
    """The forward algorithm. The states are the labels with a blank before, between and after them."""
    batch, width = labels.shape
    states = padded(stack([zeros_like(labels) + blank, labels], -1).reshape(batch, 2 * width), ((0, 1),), blank)
    may_skip = states != padded(states, ((2, 0),), blank)[:, :-2]  # the blank between two labels that differ
    is_running = positions(len(log_probs))[:, None, None] < steps[:, None]

    def advance(alpha: Tensor, now: tuple[Tensor, Tensor]) -> tuple[Array, None]:
        (emitted, runs), earlier = now, padded(alpha, ((2, 0),), -math.inf)
        arrived = logaddexp(logaddexp(alpha, earlier[:, 1:-1]), where(may_skip, earlier[:, :-2], -math.inf))
        return where(runs, arrived + emitted, alpha), None

    emissions = take_along_axis(log_probs, states[None])
    start = where(positions(2 * width + 1) == 0, zeros_like(states, log_probs.dtype), -math.inf)
    alpha = padded(scan(advance, start, (emissions, is_running))[0], ((1, 0),), -math.inf)
    ends = take_along_axis(alpha, 2 * np.minimum(lengths, width)[:, None] + np.arange(2))
    return where(lengths > width, -math.inf, logaddexp(ends[:, 0], ends[:, 1]))


@public
@full_precision
def ctc_loss(
    log_probs: Any,
    targets: Any,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: Reduction = "mean",
    zero_infinity: bool = False,
) -> Array:
    """The negative log probability of `targets`, summed over their alignments with `(steps, batch, classes)`.

    `targets` has a padded row for each sequence, or is their concatenation. The mean first divides each loss by its
    target's length. A target that cannot be aligned has an infinite loss, or with `zero_infinity` 0, and no gradient.

    >>> F.ctc_loss(mg.full((2, 1, 2), 0.5).log(), [[1]], [2], [1])  # three of four paths give the label
    Tensor(0.2876821)
    """
    dtype, x = _floats("ctc_loss", log_probs)
    x, blank = asarray(x), as_integer("ctc_loss", "blank", blank)
    labels = asarray(as_indices("ctc_loss", targets), dtypes.int64, device=x.device)
    if is_single := x.ndim == 2:
        x, labels = x[:, None], labels[None] if labels.ndim == 1 else labels
    if x.ndim != 3 or not (labels.ndim == 1 or same_shape(labels.shape[:-1], x.shape[1:2])):
        raise ValueError(
            "ctc_loss needs log_probs of (steps, batch, classes), and targets of (batch, length) or concatenated; "
            f"not {x.shape} and {labels.shape}"
        )
    if blank < 0 or lenient(blank >= x.shape[2]):
        raise ValueError(f"ctc_loss: blank={blank} is out of range for {x.shape[2]} classes")
    steps = _lengths("input_lengths", input_lengths, x, len(x))
    lengths = _lengths("target_lengths", target_lengths, x, labels.shape[-1])
    labels = _unpacked(labels, lengths, len(x)) if labels.ndim == 1 else labels
    is_label = positions(labels.shape[1]) < lengths[:, None]
    wrong = is_label & ((labels < 0) | (labels >= x.shape[2]) | (labels == blank))
    Refuse(f"ctc_loss: the label {{}} is out of range, or is blank={blank}")(wrong, labels)
    losses = -_log_likelihoods(x, where(is_label, labels, blank), steps, lengths, blank)
    if zero_infinity:
        losses = where(losses == math.inf, 0, losses)
    if reduction == "mean":
        losses = losses / cast(np.maximum(lengths, 1), losses.dtype)
    return _reduced("ctc_loss", losses.reshape(()) if is_single else losses, reduction, dtype)


class CTCLoss(_Loss):
    """`F.ctc_loss` as a layer."""

    _function = ctc_loss

    def __init__(self, blank: int = 0, reduction: Reduction = "mean", zero_infinity: bool = False) -> None:
        super().__init__(blank=blank, reduction=reduction, zero_infinity=zero_infinity)
