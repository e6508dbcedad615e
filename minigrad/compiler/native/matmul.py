"""The matrix product, with the kernel's elementwise nodes applied while each block is still in the cache.

A task computes one block of the result in its scratch space. It copies a panel of the right operand into
the order in which it is read, and runs register tiles down that panel.
"""

import math
from typing import Any, NamedTuple

from ...dtypes import DType
from ..fusion import Kernel
from .frame import Frame
from .ir import Function, Module, Pointer, Reg, Variable, smaller
from .loops import Axis, Body, advanced, elementwise_cost, lanes_for, vectors
from .machine import Target
from .threads import SCRATCH_BYTES, task_count

_DEPTH = 256  # of a panel, which then fills half of a 32 kB first-level cache
_UNROLL = 4
_BLOCK = 128  # rows and columns of a task's block, at most, before rounding up to whole tiles


class Blocking(NamedTuple):
    tile_rows: int
    tile_columns: int
    rows: int
    columns: int
    depth: int


def _even_share(size: int, limit: int, unit: int) -> int:
    """The size of equal parts, about `limit` at most, rounded up to whole units."""
    return math.ceil(size / math.ceil(size / limit) / unit) * unit


def _blocking(m: int, n: int, k: int, dtype: DType, tasks: int, target: Target) -> Blocking:
    lanes = target.vector_bytes // dtype.itemsize
    vectors_across = min(4 if target.is_arm else 2, math.ceil(n / lanes))
    # Three quarters of the registers hold sums; the rest hold operands.
    tile_rows, tile_columns = min(target.vector_registers * 3 // 4 // vectors_across, 12), vectors_across * lanes
    if m <= 8 * tile_rows and m % tile_rows and m % (shorter := tile_rows * 2 // 3) == 0:
        tile_rows = shorter  # a last tile of a row or two takes as long as one of these
    rows, columns = _even_share(m, _BLOCK, tile_rows), _even_share(n, _BLOCK, tile_columns)
    while math.ceil(m / rows) * math.ceil(n / columns) < tasks:
        if columns > tile_columns:  # first, since each block of rows copies the panels again
            columns = _even_share(n, columns - tile_columns, tile_columns)
        elif rows > 4 * tile_rows:
            rows = _even_share(m, rows - tile_rows, tile_rows)
        else:
            break
    return Blocking(tile_rows, tile_columns, rows, columns, _even_share(k, _DEPTH, 4))


def product_cost(kernel: Kernel) -> float:
    """Roughly, in cycles."""
    return math.prod(kernel.shape) * kernel.product.inputs[0].shape[-1] / 14 if kernel.product else 0


def emit_product(kernel: Kernel, frame: Frame, task: Reg, scratch: Pointer, target: Target) -> int:
    """Emit one task of the kernel, and give the number of tasks."""
    assert kernel.product
    _, (left, right), (result,) = kernel.product
    code, body, (*batch, m, n), k = task.code, Body(kernel, frame), kernel.shape, left.shape[-1]
    left_strides = frame.layout[left].broadcast((*batch, m, k)).strides
    right_strides = frame.layout[right].broadcast((*batch, k, n)).strides
    wanted = task_count(product_cost(kernel) + elementwise_cost(kernel)) / math.prod(batch)
    sizes = _blocking(m, n, k, result.dtype, math.ceil(wanted), target)
    panel = scratch.to(result.dtype)
    block = panel + sizes.depth * sizes.tile_columns
    assert (sizes.depth * sizes.tile_columns + sizes.rows * sizes.columns) * result.dtype.itemsize <= SCRATCH_BYTES

    counts = (*batch, math.ceil(m / sizes.rows), math.ceil(n / sizes.columns))
    *position, row_block, column_block = (
        task // math.prod(counts[axis + 1 :]) % count if count > 1 else 0 for axis, count in enumerate(counts)
    )
    top, side = row_block * sizes.rows, column_block * sizes.columns
    bottom, far_side = smaller(top + sizes.rows, m), smaller(side + sizes.columns, n)
    a = frame.first(left) + sum(index * stride for index, stride in zip(position, left_strides))
    b = frame.first(right) + sum(index * stride for index, stride in zip(position, right_strides))

    with code.loop(0, k, sizes.depth) as front, code.loop(side, far_side, sizes.tile_columns) as column:
        depth = smaller(k - front, sizes.depth)
        source = b + (front * right_strides[-2] + column * right_strides[-1])
        for _, width in vectors(code, column, smaller(column + sizes.tile_columns, n), n, sizes.tile_columns):
            _pack(panel, source, right_strides[-2:], depth, width, sizes.tile_columns, target)
        for row, height in vectors(code, top, bottom, m, sizes.tile_rows):
            tile = _tile(code.module, result.dtype, height, left_strides[-2:], sizes)
            rows = a + (row * left_strides[-2] + front * left_strides[-1])
            code.call(tile, rows, panel, block + ((row - top) * sizes.columns + (column - side)), depth, front)

    *batch_axes, down, across = (
        Axis(size, tuple([strides[axis] for strides in body.strides])) for axis, size in enumerate(kernel.shape)
    )
    at = body.start
    for axis, index in zip(batch_axes, position):
        at = advanced(at, axis, index)
    with code.loop(top, bottom) as row:
        at, sums = advanced(at, down, row), block + ((row - top) * sizes.columns - side)
        for column, width in vectors(code, side, far_side, n, min(lanes_for(kernel, target), sizes.tile_columns)):
            body.emit(advanced(at, across, column), across, width, {result: (sums + column).load(width)})
    return math.prod(counts)


def _tile(module: Module, dtype: DType, height: int, strides: tuple[int, ...], sizes: Blocking) -> Function:
    """A function that multiplies `height` rows by a panel. Past the first panel, it adds to the block."""
    code = module.function("tile", Pointer, Pointer, Pointer, Reg, Reg)
    rows, panel, block = (pointer.to(dtype) for pointer in code.parameters[:3])
    depth, front = code.parameters[3:]
    width = sizes.tile_columns
    sums = [Variable(code.constant(dtype, 0, width)) for _ in range(height)]

    def add_product(step: Any) -> None:
        factors, column = (panel + step * width).load(width), rows + step * strides[1]
        for row, total in enumerate(sums):
            total.value = factors.times_plus((column + row * strides[0]).load(), total.value)

    unrolled = depth & -_UNROLL
    with code.loop(0, unrolled, _UNROLL) as step:
        for ahead in range(_UNROLL):
            add_product(step + ahead)
    with code.loop(unrolled, depth) as step:
        add_product(step)
    with code.when(front > 0):
        for row, total in enumerate(sums):
            total.value += (block + row * sizes.columns).load(width)
    for row, total in enumerate(sums):
        (block + row * sizes.columns).store(total.value)
    return code


def _pack(
    panel: Pointer, source: Pointer, strides: tuple[int, ...], depth: Any, width: int, full: int, target: Target
) -> None:
    """Copy `depth` rows of `width` columns into the panel, whose rows are `full` wide and padded with zeros."""
    code, (down, across) = panel.code, strides
    done: Any = 0
    if down == 1 and across > 1:  # a transposed operand: read along its memory, and turn squares in registers
        square, lanes = 16 // panel.dtype.itemsize, target.vector_bytes // panel.dtype.itemsize
        done = depth - depth % square
        with code.loop(0, done, square) as row:
            for first in range(0, full, lanes):
                columns = [
                    (source + row + column * across).load(square)
                    if column < width
                    else code.constant(panel.dtype, 0, square)
                    for column in range(first, first + lanes)
                ]
                for offset, vector in enumerate(_transposed(columns)):
                    (panel + (row + offset) * full + first).store(vector)
    with code.loop(done, depth) as row:
        (panel + row * full).store((source + row * down).load(width, across).spread(width).padded(full, 0))


def _transposed(columns: list[Reg]) -> list[Reg]:
    """Rows from 128-bit columns, by shuffles that stay within 128 bits, where they are cheap."""
    square, lanes = columns[0].lanes, len(columns)
    rows = [_joined(columns[first::square]) for first in range(square)]
    half = square // 2
    low = [base + lane // 2 + lane % 2 * lanes for base in range(0, lanes, square) for lane in range(square)]
    high = [pick + half for pick in low]
    for _ in range(half.bit_length()):
        rows = [a.shuffle(picks, b) for a, b in zip(rows[:half], rows[half:]) for picks in (low, high)]
    return rows


def _joined(parts: list[Reg]) -> Reg:
    while len(parts) > 1:
        parts = [a.shuffle(range(2 * a.lanes), b) for a, b in zip(parts[::2], parts[1::2])]
    return parts[0]
