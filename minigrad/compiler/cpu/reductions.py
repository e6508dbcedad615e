"""Code for folds, the statements with a loop-carried dependence: reductions, scans, top-k and scatters.

Each SIMD lane has an accumulator of its own. If the lanes lie along the folded axis, they are combined horizontally.
"""

from typing import Any, NamedTuple

import numpy as np

from ...core.dtypes import float32, float64, int64
from ...ops.arrays.cumulative import Cumsum, Cumulative
from ...ops.arrays.reduce import Sum
from ...ops.kernels.summation import SHORT_SUM
from ..schedule.plan import Best, Scatter, Statement
from . import rules
from .body import Elements
from .ir import Function, Pointer, Reg, Variable


class Extent(NamedTuple):
    lanes: int
    along_lanes: bool
    terms: int  # that are folded together


class Folding:
    """The emitter of one fold. It is made before the folded loops, and `add` is called for each vector in them."""

    def __init__(self, stmt: Statement, code: Function, extent: Extent) -> None:
        self.op: Any = stmt.op
        self.stmt, self.code, self.extent = stmt, code, extent
        self.begin()

    def begin(self) -> None:
        pass

    def add(self, elements: Elements) -> None:
        raise NotImplementedError

    def finish(self, result: Pointer, stride: int) -> None:
        pass


class Reducing(Folding):
    def begin(self) -> None:
        dtype, self.fold = self.stmt.inputs[0].dtype, rules.FOLDS[type(self.op)]
        is_long = isinstance(self.op, Cumsum) or (type(self.op) is Sum and self.extent.terms > SHORT_SUM)
        self.carried = float64 if is_long and dtype == float32 else dtype
        self.identity = self.fold.identity(self.carried)
        self.running = Variable(self.code.constant(self.carried, self.identity, self.extent.lanes))

    def terms(self, elements: Elements) -> Reg:
        terms = elements[self.stmt.inputs[0]].astype(self.carried).splat(elements.lanes)
        return terms.padded(self.extent.lanes, self.identity)

    def add(self, elements: Elements) -> None:
        self.running.value = self.fold.combine(self.running.value, self.terms(elements))

    def finish(self, result: Pointer, stride: int) -> None:
        total = self.running.value
        if self.extent.along_lanes:
            total = total.padded(1 << (total.lanes - 1).bit_length(), self.identity)
            while half := total.lanes // 2:
                total = self.fold.combine(total.shuffle(range(half)), total.shuffle(range(half, 2 * half)))
        result.store(total.astype(result.dtype), stride)


class Scanning(Reducing):
    def add(self, elements: Elements) -> None:
        terms, before, lanes = self.terms(elements), self.running.value, self.extent.lanes

        def delayed(x: Reg, places: int, filler: Reg) -> Reg:
            return x.shuffle([lanes] * places + list(range(lanes - places)), filler)

        if self.extent.along_lanes:
            nothing = self.code.constant(self.carried, self.identity, lanes)
            for level in range((lanes - 1).bit_length()):
                terms = self.fold.combine(delayed(terms, 1 << level, nothing), terms)
            after = self.fold.combine(before, terms)
            self.running.value, before = after.lane(lanes - 1), delayed(after, 1, before)
        else:
            self.running.value = after = self.fold.combine(before, terms)
        pointer, stride = elements.places[self.stmt.result]
        result = before if self.op.exclusive else after
        pointer.store(result.shuffle(range(elements.lanes)).astype(pointer.dtype), stride)

    def finish(self, result: Pointer, stride: int) -> None:
        pass


class Selecting(Folding):
    """Top-k by insertion: each lane keeps its best values in order, with their indices. Ties keep the first."""

    def begin(self) -> None:
        whole = np.dtype(np.int32) if self.extent.terms < 2**31 else int64
        self.seen = Variable(self.code.constant(whole, 0))
        self.values, self.places = (
            [Variable(self.code.constant(dtype, 0, self.extent.lanes)) for _ in range(self.op.count)]
            for dtype in (self.stmt.inputs[0].dtype, whole)
        )

    def _beats(self, x: Reg, rank: int) -> Any:
        held = self.values[rank].value
        better = ~(x <= held) if self.op.largest else ~(x >= held)  # also if either is NaN
        return better & (held == held if self.op.nan_wins else x == x) | (self.seen.value <= rank)

    def add(self, elements: Elements) -> None:
        x, place = elements[self.stmt.inputs[0]].splat(elements.lanes), self.seen.value
        with self.code.when(self._beats(x, self.op.count - 1).any() | (self.op.count <= 2)):
            beats = [self._beats(x, rank) for rank in range(self.op.count)]
            for held, new in (self.values, x), (self.places, place):
                for rank in reversed(range(self.op.count)):
                    arriving = beats[rank - 1].select(held[rank - 1].value, new) if rank else new
                    held[rank].value = beats[rank].select(arriving, held[rank].value)
        self.seen.value = place + 1

    def finish(self, result: Pointer, stride: int) -> None:
        for rank, place in enumerate(self.places):
            (result + rank * self.op.stride).store(place.value.astype(int64), stride)


class Scattering(Folding):
    def add(self, elements: Elements) -> None:
        values, offsets = [elements[x] for x in self.stmt.inputs]
        pointer, stride = elements.places[self.stmt.result]
        if offsets.lanes == 1 and stride:
            writes = [(pointer + offsets, values.splat(elements.lanes))]
        else:
            writes = [(pointer + at * stride + offsets.lane(at), values.lane(at)) for at in range(elements.lanes)]
        for place, value in writes:
            if self.op.fold:
                value = rules.FOLDS[self.op.fold].combine(place.load(value.lanes, stride), value)
            place.store(value, stride)


def begin(stmt: Statement, code: Function, extent: Extent) -> Folding:
    kinds = (Scatter, Scattering), (Best, Selecting), (Cumulative, Scanning), (object, Reducing)
    return next(kind for family, kind in kinds if isinstance(stmt.op, family))(stmt, code, extent)
