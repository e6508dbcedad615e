"""GEMM: a blocked matrix product, with the kernel's elementwise body as an epilogue on each cached block.

A task computes one block of the result in its scratch space. It packs a panel of the right operand into the order
in which it is read, and runs a microkernel on register tiles down that panel. The left operand may be the windows
of an image, which makes a convolution an implicit GEMM: im2col is a table of offsets, not a copy.
"""

import math
from itertools import accumulate, product
from typing import Any, NamedTuple

from ...core.dtypes import DType, int64
from ..schedule.fusion import Kernel
from ..schedule.views import Runs, View, inner_stride, split
from .body import Body, Frame, lanes_for
from .ir import Function, Module, Pointer, Reg, Variable, minimum
from .loops import CACHE_LINE, CONFLICTING, unravel, vectors
from .machine import Target
from .thread_pool import SCRATCH_BYTES

_DEPTH = 256  # of a panel two vectors wide, which then fills half of a 32 kB first-level cache
_UNROLLED = 48  # multiply-adds in the loop of a microkernel, at most; more would only slow compiling
# How many indirect rows x86 has address registers for. With more, LLVM spills vectors too, and to unaligned places.
_ROW_ADDRESSES = 8
# By the vectors across a tile, the time for each. A tile of another width may still win by padding the rows less.
_TILE_COSTS, _ARM_TILE_COSTS = {2: 1.0, 3: 1.03, 1: 1.3}, {4: 1.0, 3: 1.03, 2: 1.1, 1: 1.3}
_BLOCK = 128  # rows and columns of a task's block, at most, before rounding up to whole tiles
_FEW_ROWS = 32  # up to so many, copying a panel costs more than it saves
_WIDE = 1024  # bytes in a row of a transposed left operand, from which it is worth packing


class Blocking(NamedTuple):
    """The sizes of a register tile and of a cache block."""

    tile_rows: int
    tile_columns: int
    rows: int
    columns: int
    depth: int
    lanes: int


class _Strides(NamedTuple):
    """The strides that a microkernel is specialized for."""

    down: int | None  # in the left operand; `None` if its offsets are looked up
    across: int | None
    panel: int


def _even_share(size: int, limit: int, unit: int) -> int:
    """The size of equal parts, about `limit` at most, rounded up to whole units."""
    return math.ceil(size / math.ceil(size / limit) / unit) * unit


def _blocking(left: View, n: int, tasks: int, target: Target) -> Blocking:
    (m, k), dtype = left.shape[-2:], left.dtype
    lanes = target.vector_bytes // dtype.itemsize
    costs = _ARM_TILE_COSTS if target.is_arm else _TILE_COSTS
    vectors_across = min(costs, key=lambda count: math.ceil(n / (count * lanes)) * count * costs[count])
    # Three quarters of the registers hold sums; the rest hold operands.
    tile_rows, tile_columns = min(target.vector_registers * 3 // 4 // vectors_across, 12), vectors_across * lanes
    if _stride(left.axes[-2]) is None and not target.is_arm:
        tile_rows = min(tile_rows, _ROW_ADDRESSES)
    if m <= 8 * tile_rows and m % tile_rows and m % (shorter := tile_rows * 2 // 3) == 0:
        tile_rows = shorter  # a last tile of a row or two takes as long as one of these
    rows, columns = _even_share(m, _BLOCK, tile_rows), _even_share(n, _BLOCK, tile_columns)
    while math.ceil(m / rows) * math.ceil(n / columns) < tasks:
        can_lose_rows = rows > 4 * tile_rows
        if columns > tile_columns and not (can_lose_rows and 2 * rows >= columns):
            columns = _even_share(n, columns - tile_columns, tile_columns)
        elif can_lose_rows:
            rows = _even_share(m, rows - tile_rows, tile_rows)
        else:
            break
    return Blocking(
        tile_rows, tile_columns, rows, columns, _even_share(k, _DEPTH * 2 // max(vectors_across, 2), 4), lanes
    )


def matmul_cost(kernel: Kernel) -> float:
    """The estimated time of a kernel's matmul, in cycles."""
    return kernel.size * kernel.matmul.inputs[0].shape[-1] / 14 if kernel.matmul else 0


def _offset(index: Any, runs: Runs) -> Any:
    """The offset of the element at `index` along an axis."""
    places = unravel(index, [size for size, _ in runs])
    return sum([place * stride for place, (_, stride) in zip(places, runs) if stride])


def emit_matmul(kernel: Kernel, frame: Frame, wanted: int, target: Target) -> int:
    """Emit one task of the kernel, and give the number of tasks, which is about as `wanted`."""
    matmul = _Matmul(kernel, frame, wanted, target)
    counts = matmul.counts
    share = max(1, math.prod(counts) // (2 * wanted if wanted > 1 else 1))  # blocks to a task
    with frame.code.loop(frame.task * share, minimum(frame.task * share + share, math.prod(counts))) as number:
        matmul.emit_block(*unravel(number, counts))
    return math.ceil(math.prod(counts) / share)


class _Matmul:
    def __init__(self, kernel: Kernel, frame: Frame, wanted: int, target: Target) -> None:
        assert kernel.matmul
        self.kernel, self.code, self.target, self.body = kernel, frame.code, target, Body(kernel, frame)
        (self.left, self.right), self.result = kernel.matmul.inputs, kernel.matmul.result
        self.starts, dtype = (frame.address(self.left), frame.address(self.right)), self.result.dtype
        (*batch, self.m, self.k), self.n = self.left.shape, self.right.shape[-1]
        self.sizes = sizes = _blocking(self.left, self.n, math.ceil(wanted / math.prod(batch)), target)
        self.counts = math.prod(batch), math.ceil(self.m / sizes.rows), math.ceil(self.n / sizes.columns)
        # For each operand of the body, its runs down all rows and along one.
        self.row_runs = [split(x.runs, (kernel.size // self.n, self.n)) or () for x in self.body.operands]

        self.right_strides = down, across = tuple(map(inner_stride, self.right.axes[-2:]))
        is_even = self.n % sizes.tile_columns == 0
        is_cached = down * dtype.itemsize % CONFLICTING != 0 or sizes.depth * down * dtype.itemsize <= 1 << 14
        self.packs = not (
            is_even and across == 1 and is_cached and (sizes.rows <= _FEW_ROWS or down <= 2 * sizes.tile_columns)
        )
        self.is_direct = is_even and bool(kernel.stored) and not kernel.body  # the tiles go straight into the result

        # Where the left operand has axes of several runs, as image windows do, its offsets are looked up.
        self.row_offsets = frame.scratch.to(int64)
        self.column_offsets = self.row_offsets + 2 * _BLOCK
        self.panel = (self.column_offsets + _DEPTH).to(dtype)
        self.block = self.panel + sizes.depth * sizes.tile_columns
        self.strips = self.block + sizes.rows * sizes.columns
        used = (sizes.depth * (sizes.tile_columns + sizes.rows) + sizes.rows * sizes.columns) * dtype.itemsize
        # In a wide transposed left operand, the steps of a tile are too far apart for the prefetcher.
        is_wide = _stride(self.left.axes[-2]) == 1 and inner_stride(self.left.axes[-1]) * dtype.itemsize >= _WIDE
        self.packs_left = is_wide and sizes.columns >= 4 * sizes.tile_columns
        assert 8 * (2 * _BLOCK + _DEPTH) + used <= SCRATCH_BYTES

    def emit_block(self, matrix: Any, row_block: Any, column_block: Any) -> None:
        code, sizes, m, n, (rows, columns) = self.code, self.sizes, self.m, self.n, self.left.axes[-2:]
        top, side = row_block * sizes.rows, column_block * sizes.columns
        bottom, far_side = minimum(top + sizes.rows, m), minimum(side + sizes.columns, n)
        a, b = [start + _offset(matrix, sum(x.axes[:-2], ())) for start, x in zip(self.starts, (self.left, self.right))]
        # Where element (0, 0) of the matrix would be, and the stride of its rows
        sums, row_stride = self.block + (0 - top * sizes.columns - side), sizes.columns
        if self.is_direct:
            sums, row_stride = self.body.start[0] + matrix * (m * n), n
        strides = _Strides(_stride(rows), _stride(columns), sizes.tile_columns if self.packs else self.right_strides[0])
        if self.packs_left:
            strides = strides._replace(across=sizes.tile_rows)

        _tabulate(self.row_offsets, rows, top, bottom)
        with code.loop(0, self.k, sizes.depth) as front:
            depth = minimum(self.k - front, sizes.depth)
            if self.packs_left:
                self._pack_left(a, top, bottom, front, depth)
            else:
                _tabulate(self.column_offsets, columns, front, front + depth)
            with code.loop(side, far_side, sizes.tile_columns) as column:
                panel = self._panel(b + (front * self.right_strides[0] + column * self.right_strides[1]), column, depth)
                for row, height in vectors(code, top, bottom, m, sizes.tile_rows):
                    if not self.is_direct and self.kernel.size >= self.target.tuning.uncached_size:
                        self._prefetch(matrix * m + row, height, column)
                    tile = code.module.once(_microkernel, a.dtype, height, sizes.tile_columns, sizes.lanes, strides)
                    corner = a + (row * (strides.down or 0) + front * (strides.across or 0))
                    corner = self.strips + (row - top) * sizes.depth if self.packs_left else corner
                    offsets = self.row_offsets + (row - top), self.column_offsets
                    code.call(
                        tile, corner, *offsets, panel, sums + (row * row_stride + column), row_stride, depth, front
                    )
        if not self.is_direct:
            with code.loop(top, bottom) as row:
                self._emit_epilogue(matrix * m + row, sums + row * row_stride, side, far_side)

    def _pack_left(self, source: Pointer, top: Any, bottom: Any, front: Any, depth: Any) -> None:
        """Pack the left operand into a strip for each tile's rows."""
        with self.code.loop(0, depth) as step:
            column = source + _offset(front + step, self.left.axes[-1])
            strips = self.strips + step * self.sizes.tile_rows
            for row, height in vectors(self.code, top, bottom, self.m, self.sizes.tile_rows):
                (strips + (row - top) * self.sizes.depth).store((column + row).load(height))

    def _panel(self, source: Pointer, column: Any, depth: Any) -> Any:
        if not self.packs:
            return source
        full = self.sizes.tile_columns
        for _, width in vectors(self.code, column, minimum(column + full, self.n), self.n, full):
            _pack(self.panel, source, self.right_strides, depth, width, full, self.target)
        return self.panel

    def _prefetch(self, row: Any, height: int, column: Any) -> None:
        """Prefetch the epilogue's operands, which then arrive while the tile is being computed."""
        for start, (down, across) in zip(self.body.start, self.row_runs):
            if _stride(down) and _stride(across) == 1:
                corner = start + (row * inner_stride(down) + column)
                lines = range(0, self.sizes.tile_columns, CACHE_LINE // start.dtype.itemsize)
                for below, ahead in product(range(height), lines):
                    (corner + (below * inner_stride(down) + ahead)).prefetch()

    def _emit_epilogue(self, row: Any, sums: Pointer, side: Any, far_side: Any) -> None:
        starts = [start + _offset(row, down) for start, (down, _) in zip(self.body.start, self.row_runs)]
        strides = [inner_stride(across) for _, across in self.row_runs]
        lanes = math.gcd(lanes_for(self.kernel, self.target), self.sizes.columns if self.counts[2] > 1 else 0)
        for column, width in vectors(self.code, side, far_side, self.n, lanes):
            at = [start + column * stride if stride else start for start, stride in zip(starts, strides)]
            self.body.emit(at, strides, width, {self.result: (sums + column).load(width)})


def _stride(axis: Runs) -> int | None:
    return inner_stride(axis) if len(axis) <= 1 else None


def _tabulate(table: Pointer, axis: Runs, start: Any, stop: Any) -> None:
    """Store the offsets of a range along an axis of several runs. Only each inner run's start takes divisions."""
    if len(axis) <= 1:
        return
    code, (*outer, (size, stride)) = table.code, axis
    with code.loop(start // size, (stop + (size - 1)) // size) as number:
        first, offset = number * size, _offset(number, tuple(outer))
        with code.loop(first - minimum(0, first - start), minimum(first + size, stop)) as index:
            (table + (index - start)).store(*code.coerce(offset + (index - first) * stride))


def _microkernel(module: Module, dtype: DType, height: int, width: int, lanes: int, strides: _Strides) -> str:
    """A function that multiplies `height` rows by a panel in registers. Past the first panel, it adds to the block."""
    code = Function(module, Pointer, Pointer, Pointer, Pointer, Pointer, Reg, Reg, Reg)
    corner, row_offsets, column_offsets, panel, block = map(
        Pointer.to, code.parameters, (dtype, int64, int64, dtype, dtype)
    )
    row_stride, depth, front = code.parameters[5:]
    down, across = strides.down, strides.across
    parts = range(0, width, lanes)
    sums = {(row, part): Variable(code.constant(dtype, 0, lanes)) for row in range(height) for part in parts}
    rows = [corner + (row_offsets + row).load() for row in range(height)] if down is None else []

    def add_product(step: Any) -> None:
        factors = {part: (panel + step * strides.panel + part).load(lanes) for part in parts}
        column = (column_offsets + step).load() if across is None else step * across
        first = corner + column
        for row in range(height):
            element = (rows[row] + column if down is None else first + row * down).load().splat(lanes)
            for part, factor in factors.items():
                sums[row, part].value = factor.fma(element, sums[row, part].value)

    unroll = 4 if 4 * len(sums) <= _UNROLLED else 2
    unrolled = depth & -unroll
    with code.loop(0, unrolled, unroll) as step:
        for ahead in range(unroll):
            add_product(step + ahead)
    with code.loop(unrolled, depth) as step:
        add_product(step)
    starts = list(accumulate([row_stride] * (height - 1), Pointer.__add__, initial=block))
    with code.when(front > 0):
        for (row, part), total in sums.items():
            total.value += (starts[row] + part).load(lanes)
    for (row, part), total in sums.items():
        (starts[row] + part).store(total.value)
    return code.finish("tile")


def _pack(
    panel: Pointer, source: Pointer, strides: tuple[int, ...], depth: Any, width: int, full: int, target: Target
) -> None:
    """Copy `depth` rows of `width` columns into the panel, whose rows are `full` wide and padded with zeros."""
    code, (down, across) = panel.code, strides
    done: Any = 0
    if down == 1 and across > 1:  # a transposed operand: read along its memory, and transpose squares in registers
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
        (panel + row * full).store((source + row * down).load(width, across).splat(width).padded(full, 0))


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
