"""Sums of rows that have the same index, for the scatter-add of an embedding's gradient or a graph's messages."""

import numpy as np

from ...core import dtypes
from ...core.op import Array
from .summation import long_sum


def segment_sums(rows: Array, indices: Array, depth: int) -> tuple[Array, Array]:
    """The distinct indices, and for each the sum of its rows. At most `depth` terms are added one by one.

    `np.add.at` takes an element at a time. Here one pass adds the first row of every index, the next one the second,
    and so on. The few indices that are far more frequent than the rest get a pass each instead.
    """
    order = indices.astype(np.min_scalar_type(indices.max())).argsort(kind="stable")  # in 16 bits, a radix sort
    ordered = indices[order]
    starts = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1]]))
    counts = np.append(starts[1:], len(order)) - starts
    by_count = np.argsort(-counts, kind="stable")
    starts, counts = starts[by_count], counts[by_count]

    longer = len(counts) - np.bincount(counts).cumsum()[: depth + 1]  # how many have more rows than 0, 1, 2 and so on
    passes = 1 + (np.arange(len(longer)) + longer)[1:].argmin()
    frequent = longer[passes]
    sums = rows.take(order[starts], 0)
    for rank in range(1, passes):
        sums[frequent : longer[rank]] += rows.take(order[starts[frequent : longer[rank]] + rank], 0)
    for at in range(frequent):
        terms = rows.take(order[starts[at] : starts[at] + counts[at]], 0)
        sums[at] = long_sum(terms, (0,)) if rows.dtype == dtypes.float32 else terms.sum(0)
    return ordered[starts], sums
