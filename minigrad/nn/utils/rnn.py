"""Batches of sequences that differ in length: padded, or packed for a recurrent layer."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ...core.op import Array
from ...core.sizes import same_shape
from ...ops.arrays.manipulation import pad
from ...ops.base.operands import stack
from ...tensors.creation import asarray, full_like
from ...tensors.tensor import Tensor

__all__ = ["PackedSequence", "pack_padded_sequence", "pack_sequence", "pad_packed_sequence", "pad_sequence"]


class PackedSequence(NamedTuple):
    """The items of a batch without padding: for each time step, those of the sequences that last so long.

    The longest comes first, and is number `sorted_indices[0]` of the batch. All fields but `data` are NumPy arrays.
    """

    data: Tensor
    batch_sizes: Array
    sorted_indices: Array = None
    unsorted_indices: Array = None


def _places(batch_sizes: Array, order: Array) -> tuple[Array, Array]:
    """The time step of each packed item, and its sequence's place in the batch."""
    times, ranks = np.nonzero(np.arange(batch_sizes[0]) < batch_sizes[:, None])
    return times, ranks if order is None else np.asarray(order)[ranks]


def pack_padded_sequence(
    input: Any, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """The first `lengths` items of the sequences in `input`, which is `(time, batch, ...)` unless `batch_first`.

    >>> packed = nn.utils.rnn.pack_padded_sequence([[1, 0], [2, 3]], [1, 2], batch_first=True, enforce_sorted=False)
    >>> packed.data, packed.batch_sizes
    (Tensor([2, 1, 3]), array([2, 1]))
    """
    name, x = "pack_padded_sequence", asarray(input)
    counts = np.array(lengths.tolist() if isinstance(lengths, Tensor) else lengths)
    steps = x.swapaxes(0, 1) if batch_first and x.ndim > 1 else x
    if not counts.size or not same_shape(counts.shape, steps.shape[1:2]) or counts.ndim != 1:
        raise ValueError(f"{name}: lengths of shape {counts.shape} do not fit {x.shape} with batch_first={batch_first}")
    if not np.isin(counts, range(1, len(steps) + 1)).all():
        raise ValueError(f"{name}: the lengths must be whole numbers from 1 to {len(steps)}, not {counts}")
    order = np.argsort(-counts.astype(np.int64), stable=True)
    if enforce_sorted and (counts != counts[order]).any():
        raise ValueError(f"{name}: the lengths {counts} do not descend; sort the batch, or pass enforce_sorted=False")
    batch_sizes = (np.arange(counts.max())[:, None] < counts).sum(1)
    data = steps[_places(batch_sizes, order)]
    return PackedSequence(data, batch_sizes, *(() if enforce_sorted else (order, np.argsort(order))))


def pad_packed_sequence(
    sequence: Any, batch_first: bool = False, padding_value: float = 0.0, total_length: int | None = None
) -> tuple[Tensor, Tensor]:
    """The reverse of `pack_padded_sequence`: the padded batch, in its original order, and the lengths."""
    if not isinstance(sequence, PackedSequence):
        raise TypeError(f"pad_packed_sequence takes a PackedSequence, not a {type(sequence).__name__}")
    data, batch_sizes = asarray(sequence.data), np.asarray(sequence.batch_sizes)
    length = len(batch_sizes) if total_length is None else total_length
    if length < len(batch_sizes):
        raise ValueError(f"pad_packed_sequence: total_length={length} is less than the longest, {len(batch_sizes)}")
    times, places = _places(batch_sizes, sequence.sorted_indices)
    sizes = length, int(batch_sizes[0])
    out = full_like(data, padding_value, shape=(*(sizes[::-1] if batch_first else sizes), *data.shape[1:]))
    out[(places, times) if batch_first else (times, places)] = data
    return out, Tensor(np.bincount(places))


def pad_sequence(
    sequences: Iterable[Any], batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Tensor:
    """The sequences, padded to the longest and stacked: `(time, batch, ...)` unless `batch_first`.

    >>> nn.utils.rnn.pad_sequence([[1], [2, 3]], batch_first=True).tolist()
    [[1, 0], [2, 3]]
    """
    parts = [asarray(each) for each in sequences]
    if len({each.shape[1:] for each in parts}) != 1 or not all(each.ndim for each in parts):
        raise ValueError(f"pad_sequence needs shapes that differ only in axis 0, not {[each.shape for each in parts]}")
    if padding_side not in ("left", "right"):
        raise ValueError(f"pad_sequence: padding_side must be 'left' or 'right', not {padding_side!r}")
    longest, others = max(map(len, parts)), [(0, 0)] * (parts[0].ndim - 1)
    widths = [(0, longest - len(each)) if padding_side == "right" else (longest - len(each), 0) for each in parts]
    padded = [pad(each, [width, *others], constant_values=padding_value) for each, width in zip(parts, widths)]
    return asarray(stack(padded, axis=0 if batch_first else 1))


def pack_sequence(sequences: Iterable[Any], enforce_sorted: bool = True) -> PackedSequence:
    """`pack_padded_sequence` of sequences that have no padding."""
    parts = list(sequences)
    return pack_padded_sequence(pad_sequence(parts), [len(each) for each in parts], enforce_sorted=enforce_sorted)
