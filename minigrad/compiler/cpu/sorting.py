"""The kernel of a stable sort, and of a top-k of long rows. It calls NumPy's SIMD sort of floats, without Python.

As in `ops/kernels/topk.py`, that sorts words which hold a rank and an index, so that no two are equal.
"""

import math
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from ...core import cpython
from ...core.dtypes import int64
from ..schedule.memory import aligned
from ..schedule.plan import Algorithm
from ..schedule.views import inner_stride
from .body import Frame
from .ir import Pointer, Reg, Variable, minimum
from .loops import unravel, vectors
from .machine import Target

_LANES = 32
_FLOAT = 1 << 61  # with this bit above the others, a word is a positive, normal float
_UINT64 = np.dtype(np.uint64)


def sorting_cost(step: Algorithm) -> float:
    """The estimated time, in cycles."""
    (rows, length), count = step.inputs[0].shape, step.results[0].shape[1]
    return rows * (length + min(3 * count, length) * 2 * math.log2(count + 1) + 200)


def emit_sorting(step: Algorithm, frame: Frame, wanted: int, target: Target) -> int:
    """Emit one task's share of the rows, and give the number of tasks."""
    (x,), (result, *work), code = step.inputs, step.results, frame.code
    (rows, length), count = x.shape, result.shape[1]
    share = math.ceil(rows / min([wanted, *[each.shape[0] for each in work]]))
    source, orders, *slots = map(frame.address, (x, *step.results))
    with code.loop(frame.task * share, minimum(frame.task * share + share, rows)) as number:
        places = unravel(number, [size for size, _ in x.axes[0]])
        start = source + sum([place * stride for place, (_, stride) in zip(places, x.axes[0])])
        row = _Row(start, length, inner_stride(x.axes[1]), step.op.descending)  # type: ignore[attr-defined]
        if work:
            row.select(orders + number * count, count, slots[0] + frame.task * work[0].shape[1], work[0].shape[1])
        else:
            row.sort(orders + number * count)
    return math.ceil(rows / share)


def _sort(words: Pointer, count: Reg | int) -> None:
    llvm.add_symbol("numpy_sort", cpython.numpy_sort())  # linked by name, since cached code holds no address
    words.code.module.declarations["declare i64 @numpy_sort(ptr, i64, i64)"] = None
    words.code.call("numpy_sort", words, count, 0)


class _Row:
    """A word has 61 bits. Of a 64-bit rank it takes the high ones, and where those tie, the rest."""

    def __init__(self, start: Pointer, length: int, stride: int, descending: bool) -> None:
        self.code, self.start, self.length, self.stride = start.code, start, length, stride
        self.descending, self.is_wide = descending, start.dtype.itemsize == 8
        self.index_bits = (length - 1).bit_length()
        self.index_mask, self.dropped = (1 << self.index_bits) - 1, self.index_bits + 3 if self.is_wide else 0

    def ranks(self, index: Any, lanes: int = 1) -> Any:
        """Unsigned integers in the order wanted, with NaN highest and -0.0 equal to 0.0."""
        x, size = (self.start + index * self.stride).load(lanes, self.stride).splat(lanes), 8 if self.is_wide else 4
        signed, unsigned, highest = np.dtype(f"i{size}"), np.dtype(f"u{size}"), (1 << 8 * size - 1) - 1
        if x.dtype.kind == "f":
            bits = (x + 0).view(signed)
            x = (x != x).select(highest, bits ^ (bits >> 8 * size - 1) & highest)
        ranks = x.astype(signed).view(unsigned) ^ ~highest if x.dtype.kind == "i" else x.astype(unsigned)
        return ~ranks if self.descending else ranks

    def _word(self, rank: Reg, index: Any) -> Any:
        return ((rank.astype(_UINT64) >> self.dropped) << self.index_bits).view(int64) | index | _FLOAT

    def _order(self, words: Pointer, count: Any) -> None:
        """Sort the words. Their low bits are then the indices in order."""
        code = self.code
        _sort(words, count)
        if not self.is_wide:
            return
        first = Variable(code.constant(int64, 0))
        with code.loop(1, code.coerce(count)[0] + 1) as end:
            start = first.value
            differ = ((words + minimum(end, count - 1)).load() ^ (words + start).load()) >> self.index_bits != 0
            with code.when(differ | (end == count)):
                with code.when(end - start > 1):
                    with code.loop(start, end) as at:
                        index = (words + at).load() & self.index_mask
                        rest = self.ranks(index).view(int64) & (1 << self.dropped) - 1
                        (words + at).store(rest << self.index_bits | index | _FLOAT)
                    _sort(words + start, end - start)
                first.value = end

    def _store_indices(self, result: Pointer, words: Pointer, count: int) -> None:
        for at, lanes in vectors(self.code, 0, count, count, _LANES // 4):
            (result + at).store((words + at).load(lanes) & self.index_mask)

    def sort(self, result: Pointer) -> None:
        for at, lanes in vectors(self.code, 0, self.length, self.length, _LANES // 2):
            (result + at).store(self._word(self.ranks(at, lanes), self.code.arange(int64, lanes) + at))
        self._order(result, self.length)
        self._store_indices(result, result, self.length)

    def _bound(self, count: int, words: Pointer) -> Any:
        """A rank that at least `count` elements reach, and usually few more: from the best of strided groups."""
        code, groups = self.code, aligned(3 * count // 2, _LANES)
        best = (words + groups).to(_UINT64 if self.is_wide else np.dtype(np.uint32))
        with code.loop(0, groups, _LANES) as at:
            (best + at).store(self.ranks(at, _LANES))
        with code.loop(groups, self.length - groups + 1, groups) as first, code.loop(0, groups, _LANES) as at:
            (best + at).store(minimum((best + at).load(_LANES), self.ranks(first + at, _LANES)))
        with code.loop(0, groups, _LANES // 4) as at:
            (words + at).store(self._word((best + at).load(_LANES // 4), 0))
        _sort(words, groups)
        high = ((words + (count - 1)).load() ^ _FLOAT) >> self.index_bits
        return (high << self.dropped | (1 << self.dropped) - 1).astype(best.dtype)

    def select(self, result: Pointer, count: int, words: Pointer, capacity: int) -> None:
        """Collect the elements within a bound. Whenever they fill the work space, keep the best and tighten it."""
        code, bound = self.code, Variable(self._bound(count, words))
        position, held = Variable(code.constant(int64, 0)), Variable(code.constant(int64, 0))
        with code.forever() as go_on_if:
            with code.forever() as break_unless:
                break_unless((position.value < self.length) & (held.value <= capacity - _LANES))
                at = minimum(position.value, self.length - _LANES)  # the last vector overlaps the one before
                chosen = Variable((self.ranks(at, _LANES) <= bound.value).bits() >> position.value - at)
                with code.forever() as is_left:
                    is_left(chosen.value != 0)
                    index = position.value + chosen.value.trailing_zeros()
                    (words + held.value).store(self._word(self.ranks(index), index))
                    held.value += 1
                    chosen.value &= chosen.value - 1
                position.value += _LANES
            self._order(words, held.value)
            last = self.ranks((words + (count - 1)).load() & self.index_mask)
            go_on_if((position.value < self.length) & (last != 0))
            bound.value, held.value = last - 1, code.constant(int64, count)  # later elements lose ties
            with code.loop(0, count) as at:
                index = (words + at).load() & self.index_mask
                (words + at).store(self._word(self.ranks(index), index))
        self._store_indices(result, words, count)
