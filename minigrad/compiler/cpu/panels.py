"""Panels: a few SIMD vectors' worth of columns of a matrix, packed so that their rows follow each other."""

from dataclasses import dataclass
from typing import Any

from ...core.dtypes import DType
from .ir import Function, Module, Pointer, Reg


@dataclass(frozen=True)
class Matrix:
    """The first element of a matrix, and its strides."""

    corner: Pointer
    down: int
    across: int

    @property
    def T(self) -> "Matrix":
        return Matrix(self.corner, self.across, self.down)

    def at(self, row: Any, column: Any) -> "Matrix":
        return Matrix(self.corner + (row * self.down + column * self.across), self.down, self.across)

    def __getitem__(self, place: tuple[Any, Any]) -> Any:
        return self.at(*place).corner.load()

    def flipped(self, rows: int, columns: int) -> "Matrix":
        """With the last row first, and the last column. Along an axis whose size is given as 0, it stays as it is."""
        corner = self.at(max(rows - 1, 0), max(columns - 1, 0)).corner
        return Matrix(corner, -self.down if rows else self.down, -self.across if columns else self.across)


@dataclass(frozen=True)
class Panel:
    """Rows of `width` elements, in vectors of `lanes`."""

    start: Pointer
    width: int
    lanes: int

    def row(self, number: Reg | int) -> Pointer:
        return self.start + number * self.width

    def below(self, rows: Any) -> "Panel":
        return Panel(self.row(rows), self.width, self.lanes)

    @property
    def matrix(self) -> Matrix:
        return Matrix(self.start, self.width, 1)

    def __getitem__(self, row: Any) -> Any:
        start = self.row(row)
        return [(start + column).load(self.lanes) for column in range(0, self.width, self.lanes)]

    def __setitem__(self, row: Any, vectors: list[Reg]) -> None:
        start = self.row(row)
        for part, vector in enumerate(vectors):
            (start + part * self.lanes).store(vector)

    def pack(self, source: Matrix, rows: Any, columns: Any) -> None:
        """Fill these rows from a matrix. The lanes beyond its columns get zeros, since denormal garbage is slow."""
        self._copy(source, rows, columns, packs=True)

    def unpack(self, target: Matrix, rows: Any, columns: Any) -> None:
        self._copy(target, rows, columns, packs=False)

    def _copy(self, matrix: Matrix, rows: Any, columns: Any, *, packs: bool) -> None:
        code, corner, down, across = self.start.code, matrix.corner, matrix.down, matrix.across
        units = (0, across) if abs(across) == 1 else (down, 0) if abs(down) == 1 else (0, 0)
        copy = code.module.once(_copier, self.start.dtype, self.width, self.lanes, corner.dtype, units, packs)
        code.call(copy, self.start, corner, down, across, rows, columns)


def _copier(
    module: Module, dtype: DType, width: int, lanes: int, outside: DType, units: tuple[int, int], packs: bool
) -> str:
    """A function for all matrices with these `units`: their strides where those are 1 or -1, and otherwise 0."""
    code = Function(module, Pointer, Pointer, Reg, Reg, Reg, Reg)
    start, corner, down, across, rows, columns = code.parameters
    panel, matrix = Panel(start.to(dtype), width, lanes).matrix, Matrix(corner.to(outside), down, across)
    source, target = (matrix, panel) if packs else (panel, matrix)
    step = sum(units)
    source_step, target_step = (step, 1) if packs else (1, step)
    whole_rows, whole_columns = rows & -lanes if units[0] else rows, columns & (-lanes if step else 0)
    if packs:
        with code.when(columns < width), code.loop(0, rows) as row, code.loop(whole_columns, width, lanes) as column:
            panel.at(row, column).corner.store(code.constant(dtype, 0, lanes))
    if step:
        side = lanes if units[0] else 1  # a transposed matrix goes through the registers in squares
        with code.loop(0, whole_rows, side) as row, code.loop(0, whole_columns, lanes) as column:
            here, there = panel.at(row, column).corner, matrix.at(row, column).corner
            places = [[here + line * width for line in range(side)], [there + line * across for line in range(side)]]
            sources, targets = places[::-1] if packs else places
            vectors = [place.load(lanes, source_step).astype(target.corner.dtype) for place in sources]
            for place, vector in zip(targets, _transposed(vectors)):
                place.store(vector, target_step)
    with (
        code.loop((whole_columns < columns).select(0, whole_rows), rows) as row,
        code.loop((row < whole_rows).select(whole_columns, 0), columns) as column,
    ):
        target.at(row, column).corner.store(source[row, column].astype(target.corner.dtype))
    return code.finish("copy")


def _transposed(rows: list[Reg]) -> list[Reg]:
    """Swap the off-diagonal blocks of ever larger squares. Each step is one cheap shuffle on any CPU."""
    count, rows = len(rows), rows.copy()
    for bit in [1 << level for level in range(count.bit_length() - 1)]:
        low = [count + lane - bit if lane & bit else lane for lane in range(count)]
        for top in range(count):
            if not top & bit:
                a, b = rows[top], rows[top + bit]
                rows[top], rows[top + bit] = a.shuffle(low, b), a.shuffle([pick + bit for pick in low], b)
    return rows
