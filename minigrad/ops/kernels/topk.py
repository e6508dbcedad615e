"""Top-k selection: the first indices of a stable sort along the last axis of real arrays, in little memory."""

import math
from collections.abc import Callable

import numpy as np

from ...core import dtypes
from ...core.op import Array
from ..base.axes import along
from ..base.broadcasts import LARGE

_BLOCK = 1 << 18  # elements of a huge array that are ranked at a time


def _ranks(x: Array, descending: bool) -> Array:
    """Unsigned integers in the order of `x`, with NaN highest and -0.0 equal to 0.0."""
    kind = dtypes.kind(x.dtype)
    if kind == "f":
        wide = dtypes.widened(x.dtype)
        x = np.add(x, 0, dtype=wide).astype(wide, order="C", copy=False)  # -0.0 + 0 is 0.0
        x[x != x] = np.nan  # of one sign and payload
    else:
        x = x.astype(f"{'i' if kind == 'i' else 'u'}{max(x.itemsize, 4)}", order="C")
    bits = 8 * x.itemsize
    ranks = x.view(f"u{x.itemsize}")
    if kind == "f":  # negative floats count backwards
        ranks ^= (x.view(f"i{x.itemsize}") >> (bits - 1)).view(ranks.dtype) >> 1
    if kind in "fi":
        ranks ^= 1 << (bits - 1)
    return np.invert(ranks, out=ranks) if descending else ranks


def _stable_order(ranks: Array) -> Array:
    length = ranks.shape[-1]
    if ranks.itemsize > 4 or length > 1 << 29:
        return np.argsort(ranks, kind="stable").astype(np.int64, copy=False)
    # With its index in the low bits every word is unique, so NumPy's fastest sort is stable.
    # That one is for floats, and with 001 for the high bits each word is a positive, normal one.
    words = np.left_shift(ranks, 29, dtype=np.uint64)
    words |= np.arange(length, dtype=np.uint64, like=words) | 1 << 61
    words.view(np.float64).sort()
    words &= (1 << 29) - 1
    return words.view(np.int64)


def _lowest(ranks: Array, count: int) -> Array:
    """The indices of the `count` lowest ranks in each row, in no order but that of ties."""
    last = np.partition(ranks, count - 1)[..., count - 1 : count]
    chosen = ranks <= last
    if np.count_nonzero(chosen) > last.size * count:  # ties at the cut: the first ones get the places left
        tied = ranks == last
        places = count - np.count_nonzero(ranks < last, axis=-1)[..., None]
        chosen &= ~tied | (np.cumsum(tied, axis=-1) <= places)
    return (np.flatnonzero(chosen) % ranks.shape[-1]).reshape(*ranks.shape[:-1], count)


def offsets(indices: Array, length: int) -> Array:
    """Where `indices` into rows of this length are, once those are flattened."""
    rows = indices.shape[:-1]
    return indices + (np.arange(math.prod(rows), like=indices) * length).reshape(*rows, 1)


def picked(rows: Array, indices: Array) -> Array:
    """`np.take_along_axis` on the last axis, but faster where one flat index will do."""
    if rows.flags.c_contiguous:
        return rows.reshape(-1).take(offsets(indices, rows.shape[-1]))
    return np.take_along_axis(rows, indices, -1)


def _candidates(rows: Array, descending: bool, count: int) -> Array | None:
    """A few rising indices for each row, among which its first `count` are; `None` if ties or NaN hide them.

    The row is split into strided groups, and only the `count` groups with the best extrema can hold a winner.
    NumPy reduces strided groups much faster than the contiguous runs that `first_in_blocks` takes.
    """
    *others, length = rows.shape
    depth = math.isqrt(length // count) // 2  # a candidate costs several times what a leader does
    groups = length // depth
    strided = rows[..., : depth * groups].reshape(*others, depth, groups)
    extrema = strided.max(-2) if descending else strided.min(-2)
    ranks = _ranks(extrema, descending)
    best = ranks <= np.partition(ranks, count - 1)[..., count - 1 : count]
    if np.count_nonzero(best) > math.prod(others) * count or (not descending and (extrema != extrema).any()):
        return None
    firsts = (np.flatnonzero(best) % groups).reshape(*others, 1, count)
    members = (firsts + groups * np.arange(depth, like=rows)[:, None]).reshape(*others, depth * count)
    rest = np.arange(depth * groups, length, like=rows)
    return np.concatenate([members, np.broadcast_to(rest, (*others, rest.size))], -1)


def _one_by_one(ranks: Array, count: int) -> Array:
    """The first `count` indices, by striking out the lowest rank each time. No rank may be all ones."""
    found = []
    for _ in range(count):
        found.append(ranks.argmin(-1, keepdims=True))
        ranks.reshape(-1)[offsets(found[-1], ranks.shape[-1])] = np.iinfo(ranks.dtype).max
    return np.concatenate(found, -1)


def _across_rows(rows: Array, descending: bool, count: int) -> Array:
    """`_one_by_one` for many short rows. NumPy reduces those one call at a time, but columns all at once."""
    length = rows.shape[-1]
    ranks, found = _ranks(rows.reshape(-1, length).T, descending), []
    columns = np.arange(ranks.shape[1], like=ranks)
    countdown = np.arange(length, 0, -1, like=ranks).astype(np.uint8)[:, None]
    for _ in range(count):
        found.append(length - ((ranks == ranks.min(0)) * countdown).max(0).astype(np.int64))
        ranks.reshape(-1)[found[-1] * columns.size + columns] = np.iinfo(ranks.dtype).max
    return np.stack(found, -1).reshape(*rows.shape[:-1], count)


def first_sorted(rows: Array, descending: bool, count: int) -> Array:
    """The first `count` indices of a stable sort of each row."""
    length = rows.shape[-1]
    if count and 64 * max(count, 8) <= length and rows.size > LARGE:
        candidates = _candidates(rows, descending, count)
        if candidates is not None:
            return picked(candidates, first_sorted(picked(rows, candidates), descending, count))
    if not 0 < 2 * count < length:
        return _stable_order(_ranks(rows, descending))[..., :count]
    if count <= 4 and dtypes.is_float(rows.dtype):
        if length < 32 and rows.size > LARGE:
            return _across_rows(rows, descending, count)
        return _one_by_one(_ranks(rows, descending), count)
    ranks = _ranks(rows, descending)
    chosen = _lowest(ranks, count)
    return picked(chosen, _stable_order(picked(ranks, chosen)))


def first_in_blocks(first: Callable[[Array], Array], best: np.ufunc, rows: Array, count: int) -> Array:
    """`first(rows)`: for each row, the indices of its first `count` elements, where of ties the lower comes first.

    Of two elements, `best` gives the one that comes first. A long row is cut into runs, and only the
    `count` runs with the best extrema can hold a winner. Runs keep ties in order, so any data takes little memory.
    """

    def fill(out: Array, rows: Array) -> Array:
        *others, length = rows.shape
        depth = max(math.isqrt(length // (4 * count)), 1)
        if rows.size > _BLOCK * depth and (widest := max(others, default=1)) > 1:
            for half in slice(widest // 2), slice(widest // 2, None):
                part = along(others.index(widest), half)
                fill(out[part], rows[part])
        elif depth == 1 or rows.size <= _BLOCK:
            out[...] = first(rows)
        else:
            grouped = length - length % depth
            extrema = best.reduce(rows[..., :grouped].reshape(*others, -1, depth), -1)
            starts = np.sort(fill(out, extrema)) * depth
            members = (starts[..., None] + np.arange(depth)).reshape(*others, -1)
            rest = np.broadcast_to(np.arange(grouped, length), (*others, length - grouped))
            members = np.concatenate([members, rest], -1)
            out[...] = np.take_along_axis(members, fill(out, np.take_along_axis(rows, members, -1)), -1)
        return out

    return fill(np.empty((*rows.shape[:-1], count), np.int64), rows)
