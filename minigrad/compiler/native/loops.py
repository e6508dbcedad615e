"""Kernels of elementwise ops and reductions."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from ...dtypes import float32, float64, int64
from ...graph.form import Value
from ...ops.elementwise import Analytic
from ...ops.reduce import SHORT_SUM, Reduction, Sum
from ..fusion import Kernel
from ..layout import dense_strides, merged_axes
from . import rules
from .frame import Frame, fault_flag
from .ir import Function, Pointer, Reg, Variable, smaller
from .machine import Target
from .threads import task_count


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each value that the kernel reads or writes


def is_immediate(value: Value) -> bool:
    """Whether the value is written into the code, and needs no buffer."""
    return value.is_constant and not value.shape


def fold_lanes(vector: Reg, combine: Callable[[Reg, Reg], Reg], identity: Any) -> Reg:
    vector = vector.padded(1 << (vector.lanes - 1).bit_length(), identity)
    while vector.lanes > 1:
        half = vector.lanes // 2
        vector = combine(vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
    return vector


class Body:
    """A kernel's elementwise nodes, ready to be emitted for one vector of elements at a time."""

    def __init__(self, kernel: Kernel, frame: Frame) -> None:
        self.kernel, self.frame, self.code = kernel, frame, frame.arrays.code
        self.loaded = [x for x in kernel.loaded if not is_immediate(x)]
        self.start = [frame.first(x) for x in (*self.loaded, *kernel.stored)]
        self.strides = [frame.layout[x].broadcast(kernel.shape).strides for x in (*self.loaded, *kernel.stored)]

    def emit(self, at: Sequence[Pointer], along: Axis, lanes: int, given: dict[Value, Reg]) -> dict[Value, Reg]:
        """Load, compute and store `lanes` elements. Gives the register of each value."""
        known = {x: self.code.constant(x.dtype, x.content) for x in self.kernel.loaded if is_immediate(x)} | given
        for value, pointer, stride in zip(self.loaded, at, along.strides):
            known[value] = pointer.load(lanes, stride)
        for op, inputs, (result,) in self.kernel.body:
            operands = [known[x] for x in inputs]
            if type(op) in rules.FAULTS:
                with self.code.when(fold_lanes(rules.FAULTS[type(op)](op, *operands), operator.or_, False)):
                    fault_flag(self.frame.arrays).store(self.code.constant(int64, 1))
            known[result] = rules.ELEMENTWISE[type(op)](*operands).astype(result.dtype)
        for value, pointer in zip(self.kernel.stored, at[len(self.loaded) :]):
            pointer.store(known[value].spread(lanes))
        return known


def advanced(at: Sequence[Pointer], axis: Axis, index: Reg | int) -> list[Pointer]:
    return [pointer + index * stride if stride else pointer for pointer, stride in zip(at, axis.strides)]


def vectors(code: Function, start: Any, stop: Any, size: int, lanes: int) -> Iterator[tuple[Any, int]]:
    """Loop from `start` to `stop` along an axis of `size`, yielding the index and the width.

    The caller's loop body is emitted twice: for whole vectors, and for the narrower one at the axis's end.
    """
    whole = size - size % lanes
    if whole:
        with code.loop(start, smaller(stop, whole), lanes) as index:
            yield index, lanes
    if whole < size:
        with ExitStack() as scope:
            if isinstance(stop, Reg):
                scope.enter_context(code.when(stop == size))
            yield whole, size - whole


@contextmanager
def _nested(code: Function, at: list[Pointer], axes: Sequence[Axis], first: Any = None) -> Iterator[list[Pointer]]:
    """Loop over the axes, or over a range `first` of the outermost, with the pointers moving along."""
    with ExitStack() as loops:
        for axis in axes:
            at = advanced(at, axis, loops.enter_context(code.loop(*(first or (0, axis.size)))))
            first = None
        yield at


def lanes_for(kernel: Kernel, target: Target) -> int:
    """As many as fill a register with the kernel's narrowest float, or with 32-bit integers."""
    sizes = [x.dtype.itemsize for node in kernel.nodes for x in node.outputs if x.dtype.kind == "f"]
    return 2 * target.vector_bytes // min(sizes, default=4)


def elementwise_cost(kernel: Kernel) -> float:
    """Roughly, in cycles."""
    heavy = sum(isinstance(node.op, Analytic) for node in kernel.body)  # a quotient, a root or a polynomial
    return math.prod(kernel.shape) * (len(kernel.nodes) + len(kernel.inputs) + len(kernel.stored) + 8 * heavy) / 12


def emit_loops(kernel: Kernel, frame: Frame, task: Reg, target: Target) -> int:
    """Emit one task's share of the kernel, and give the number of tasks."""
    code, body, lanes = task.code, Body(kernel, frame), lanes_for(kernel, target)
    at, strides = body.start, body.strides
    if kernel.reduction:  # its result comes last, and stands still along the reduced axes
        op, (source,), (result,) = kernel.reduction
        assert isinstance(op, Reduction)
        at, strides = [*at, frame.first(result)], [*strides, dense_strides(op.kept_shape(source))]  # type: ignore[arg-type]
    *outer, last = [Axis(*axis) for axis in merged_axes(kernel.shape, strides)] or [Axis(1, (1,) * len(at))]
    reduced = [axis for axis in outer if kernel.reduction and not axis.strides[-1]]
    kept = [axis for axis in outer if not (kernel.reduction and not axis.strides[-1])]
    across_lanes = bool(kernel.reduction) and not last.strides[-1]

    # Tasks divide the outermost axis that is not reduced, so their number never changes a result.
    size, unit = (kept[0].size, 1) if kept else (1, 1) if across_lanes else (last.size, 4 * lanes)
    share = math.ceil(size / task_count(elementwise_cost(kernel)) / unit) * unit
    span = (task * share, smaller(task * share + share, size)) if share < size else (0, size)

    with _nested(code, at, kept, span) as row:
        if across_lanes:
            total = _Total(body, lanes if last.size > lanes else last.size, [*reduced, last])
            with _nested(code, row, reduced) as part:
                for index, width in vectors(code, 0, last.size, last.size, lanes):
                    total.add(advanced(part, last, index), last, width)
            total.store(row[-1], across_lanes=True)
        else:
            start, stop = (0, last.size) if kept else span
            for index, width in vectors(code, start, stop, last.size, lanes):
                column = advanced(row, last, index)
                if not kernel.reduction:
                    body.emit(column, last, width, {})
                    continue
                total = _Total(body, width, reduced)
                with _nested(code, column, reduced) as part:
                    total.add(part, last, width)
                total.store(column[-1], across_lanes=False)
    return math.ceil(size / share)


class _Total:
    """The running result of a kernel's reduction, one in each lane."""

    def __init__(self, body: Body, lanes: int, axes: Sequence[Axis]) -> None:
        assert body.kernel.reduction
        op, (self.source,), _ = body.kernel.reduction
        is_long = isinstance(op, Sum) and math.prod(axis.size for axis in axes) > SHORT_SUM
        self.carried = float64 if is_long and self.source.dtype == float32 else self.source.dtype
        self.body, self.lanes, self.fold = body, lanes, rules.REDUCTIONS[type(op)]
        self.identity = self.fold.identity(self.carried)
        self.running = Variable(body.code.constant(self.carried, self.identity, lanes))

    def add(self, at: Sequence[Pointer], along: Axis, width: int) -> None:
        terms = self.body.emit(at, along, width, {})[self.source].astype(self.carried).spread(width)
        self.running.value = self.fold.combine(self.running.value, terms.padded(self.lanes, self.identity))

    def store(self, pointer: Pointer, *, across_lanes: bool) -> None:
        result = self.running.value
        if across_lanes:
            result = fold_lanes(result, self.fold.combine, self.identity)
        pointer.store(result.astype(self.source.dtype))
