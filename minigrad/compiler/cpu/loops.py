"""Kernels without a matmul: vectorized loop nests around elementwise statements and folds."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from ..schedule.fusion import Kernel
from ..schedule.plan import Best, Scatter
from ..schedule.views import inner_stride, split
from . import reductions
from .body import Body, Frame, lanes_for
from .ir import Function, Pointer, Reg, minimum
from .machine import Target

_UNROLLED = 36  # ops, at most, that a loop within a fold may grow to
_UNROLLED_INLINE = 64  # the same for all loops of a small kernel within a loop
_UNROLLED_VECTORS = 2  # along one axis of such a kernel
CACHE_LINE = 64  # bytes
CONFLICTING = 256  # rows that are a multiple of this many bytes apart share few places in the cache
_UNTILED = 64  # such rows that stay in it all the same


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each operand of the kernel
    is_folded: bool = False


def unravel(number: Any, sizes: Sequence[int]) -> list[Any]:
    """The index along each axis of the element with this flat index."""
    places = []
    for axis, size in enumerate(sizes):
        inner, is_first = math.prod(sizes[axis + 1 :]), math.prod(sizes[:axis]) == 1
        place = 0 if size == 1 else number // inner if inner > 1 else number
        places.append(place if is_first else place % size)
    return places


def vectors(code: Function, start: Any, stop: Any, size: int, lanes: int) -> Iterator[tuple[Any, int]]:
    """Loop from `start` to `stop` along an axis of `size`, yielding the index and the width.

    The caller's loop body is emitted twice: for whole vectors, and for the narrower one at the axis's end.
    """
    whole = size - size % lanes
    if code.unrolls and whole <= _UNROLLED_VECTORS * lanes and type(start) is int is type(stop):
        yield from [(index, lanes) for index in range(start, min(stop, whole), lanes)]
    elif whole:
        with code.loop(start, minimum(stop, whole), lanes) as index:
            yield index, lanes
    if whole < size:
        with ExitStack() as scope:
            if isinstance(stop, Reg):
                scope.enter_context(code.when(stop == size))
            yield whole, size - whole


def _advanced(at: Sequence[Pointer], axis: Axis, index: Reg | int) -> list[Pointer]:
    return [pointer + index * stride if stride else pointer for pointer, stride in zip(at, axis.strides)]


def _nested(code: Function, at: list[Pointer], axes: Sequence[Axis], spans: Any = (), unroll: int = 1) -> Iterator[Any]:
    """Loop over the axes, or `spans` of them, yielding the pointers. Up to `unroll` iterations are unrolled."""
    if not axes:
        yield at
    elif math.prod([axis.size for axis in axes]) <= unroll:
        for index in range(axes[0].size):
            yield from _nested(code, _advanced(at, axes[0], index), axes[1:], unroll=unroll)
    else:
        with code.loop(*(spans[0] if spans else (0, axes[0].size))) as index:
            yield from _nested(code, _advanced(at, axes[0], index), axes[1:], spans[1:], unroll)


def _axes(kernel: Kernel, body: Body) -> list[Axis]:
    """The loop order, from the outermost axis to the vectorized one."""
    shape = kernel.shape
    strides = [map(inner_stride, split(x.runs, shape) or ()) for x in body.operands]
    folded = kernel.folds[0].folded if kernel.folds else ((kernel.size, 1),)
    is_folded = [not inner_stride(runs) for runs in split(folded or (), shape) or ()]
    axes = [Axis(size, tuple([next(each) for each in strides]), flag) for size, flag in zip(shape, is_folded)]
    single = Axis(1, (0,) * len(body.operands))
    # Lanes are wasted on a short axis, and a selection needs them for separate rows.
    free = [position for position, axis in enumerate(axes) if not axis.is_folded and axis.size >= 8]
    selects = any(isinstance(fold.op, Best) for fold in kernel.folds)
    if not axes or (selects and axes[-1].is_folded and not free):
        axes.append(single)
    elif free and (axes[-1].size <= 3 or (selects and axes[-1].is_folded)):
        axes.append(axes.pop(free[-1]))
    return axes


def _tiled(axes: list[Axis], itemsize: int) -> list[Axis]:
    """Loop tiling for an operand that is transposed: use up each of its cache lines before going on to others."""
    *outer, last = axes
    width = CACHE_LINE // itemsize
    if last.is_folded or last.size <= _UNTILED or last.size % width:
        return axes
    far = [stride and not stride * itemsize % CONFLICTING for stride in last.strides]
    for at, axis in enumerate(outer):
        if not axis.is_folded and any(a == 1 and conflicts for a, conflicts in zip(axis.strides, far)):
            across = Axis(last.size // width, tuple([stride * width for stride in last.strides]))
            return [*outer[:at], across, *outer[at:], last._replace(size=width)]
    return axes


def _spans(sizes: Sequence[tuple[int, int]], wanted: int, task: Reg) -> tuple[list[tuple[Any, Any]], int]:
    """A task's range along axes of these sizes and units, and the number of tasks."""
    shares, counts = [], list[int]()
    for size, unit in sizes:
        shares.append(math.ceil(size / max(1, wanted // math.prod(counts)) / unit) * unit)
        counts.append(math.ceil(size / shares[-1]))
    starts = [place * share for place, share in zip(unravel(task, counts), shares)]
    spans = [(start, minimum(start + share, size)) for start, share, (size, _) in zip(starts, shares, sizes)]
    return spans, math.prod(counts)


def emit_loops(kernel: Kernel, frame: Frame, wanted: int, target: Target) -> int:
    """Emit one task's share of the kernel, and give the number of tasks, which is about as `wanted`."""
    code, body, lanes = frame.code, Body(kernel, frame), lanes_for(kernel, target)
    axes = _axes(kernel, body)
    has_order = any(isinstance(fold.op, Scatter) for fold in kernel.folds)
    *outer, last = axes if has_order else _tiled(axes, 2 * target.vector_bytes // lanes)
    free, folded = [axis for axis in outer if not axis.is_folded], [axis for axis in outer if axis.is_folded]
    count = math.prod([axis.size for axis in (*outer, last) if axis.is_folded])
    unroll = _UNROLLED // len(kernel.statements) if last.size <= lanes or not last.is_folded else 1

    def fold(at: list[Pointer], width: int) -> None:
        running = [
            reductions.begin(stmt, code, reductions.Extent(width, last.is_folded, count)) for stmt in kernel.folds
        ]
        for part in _nested(code, at, folded, unroll=unroll):
            for index, taken in vectors(code, 0, last.size, last.size, lanes) if last.is_folded else [(0, width)]:
                elements = body.emit(_advanced(part, last, index), last.strides, taken, {})
                for each in running:
                    each.add(elements)
        for each in running:
            position = body.operands.index(each.stmt.result)
            each.finish(at[position], last.strides[position])

    # Tasks never divide a fold, so their number changes no result.
    divisible = [(axis.size, 1) for axis in free] + ([] if last.is_folded else [(last.size, lanes)])
    spans, tasks = _spans(divisible, wanted, frame.task)
    if code.unrolls:  # so that small temporaries have constant offsets, and can stay in registers
        unroll = _UNROLLED_INLINE // len(kernel.statements) if last.size <= lanes else unroll
    rows = unroll // math.prod([axis.size for axis in folded]) if code.unrolls else 1
    for row in _nested(code, body.start, free, spans, rows):
        if last.is_folded:
            fold(row, min(lanes, last.size))
        else:
            for index, width in vectors(code, *spans[-1], last.size, lanes):
                fold(_advanced(row, last, index), width)
    return tasks
