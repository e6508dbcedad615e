"""Kernels for large matrices: triangular systems, the Cholesky factorization and its gradient, and LU.

Each is a substitution on panels of columns, and so mostly a matrix product. A job is the work on one panel.
Threads take the jobs in order, and wait only for parts of earlier ones, so their number changes no bit.
"""

import math
from collections.abc import Callable
from typing import Any

from ...core.dtypes import DType, int64
from ...ops.linalg.decompositions import Cholesky, CholeskyGradient
from ...ops.linalg.solvers import Det, Inv, Slogdet, Solve, SolveTriangular
from ..schedule.memory import aligned
from ..schedule.plan import Algorithm
from ..schedule.views import View, inner_stride
from . import thread_pool, transcendental
from .body import Frame
from .ir import Function, Module, Pointer, Reg, Variable, minimum
from .machine import Target
from .matrices import NEGLIGIBLE
from .panels import Matrix, Panel
from .polynomials import magnitude

_AHEAD = 48  # steps


def blocked_cost(step: Algorithm) -> float:
    """The estimated time, in cycles."""
    (count, n, _), columns = step.inputs[0].shape, step.op.columns  # type: ignore[attr-defined]
    return float(count * (n + 48) * n * (n + 2 * columns + 48) / 64)


def emit_blocked(step: Algorithm, frame: Frame, wanted: int, target: Target) -> int:
    """Emit one task, and give the number of tasks."""
    return _KINDS[type(step.op.op)](step, frame, wanted, target).emit()  # type: ignore[attr-defined]


def _product(module: Module, dtype: DType, height: int, lanes: int, width: int, down: int, across: int) -> str:
    """A function that subtracts from `height` rows of a panel their coefficients times `depth` known rows."""
    code = Function(module, Pointer, Pointer, Pointer, Reg)
    own, known = (Panel(start.to(dtype), width, lanes) for start in code.parameters[:2])
    sums = [[Variable(code.constant(dtype, 0, lanes)) for _ in range(width // lanes)] for _ in range(height)]
    with code.loop(0, code.parameters[3]) as k:
        vectors, column = known[k], code.parameters[2].to(dtype) + k * across
        # The coefficients come from far: those of a later step in a strip, or else of a later tile
        (column + (_AHEAD * across if down == 1 else k * (height - 1) + 2 * height * down)).prefetch()
        for row, totals in enumerate(sums):
            coefficient = (column + row * down).load().splat(lanes)
            for total, x in zip(totals, vectors):
                total.value = x.fma(coefficient, total.value)
    for row, totals in enumerate(sums):
        own[row] = [b - total.value for b, total in zip(own[row], totals)]
    return code.finish("product")


def _corner(module: Module, dtype: DType, height: int, lanes: int, width: int, down: int, across: int) -> str:
    """A function that solves for `height` rows of a panel with a lower triangle, in registers."""
    code = Function(module, Pointer, Pointer)
    own, triangle = (
        Panel(code.parameters[0].to(dtype), width, lanes),
        Matrix(code.parameters[1].to(dtype), down, across),
    )
    rows = [own[row] for row in range(height)]
    for k in range(height):
        inverse = (1 / triangle[k, k]).splat(lanes)
        own[k] = rows[k] = [x * inverse for x in rows[k]]
        for row in range(k + 1, height):
            rows[row] = _less(rows[row], triangle[row, k], rows[k])
    return code.finish("corner")


def _less(row: list[Reg], factor: Reg, other: list[Reg]) -> list[Reg]:
    negative = (-factor).splat(row[0].lanes)
    return [y.fma(negative, x) for x, y in zip(row, other)]


class _Jobs:
    """The work space has the panels of the matrix, and then those of the right side. Each has two spare rows.

    The panels of a lower triangle are strips: each holds a block of its rows, transposed.
    """

    def __init__(self, step: Algorithm, frame: Frame, wanted: int, target: Target) -> None:
        *self.results, self._work, self._counters = step.results
        self.op, self.columns, self.inputs = step.op.op, step.op.columns, step.inputs[:-1]  # type: ignore[attr-defined]
        self.frame, self.code, self.target = frame, frame.code, target
        self._starts = {x: frame.address(x) for x in dict.fromkeys((*step.inputs, *step.results))}
        self.count, self.n, _ = self.inputs[0].shape
        self.lanes, vectors = target.vector_bytes // self._work.dtype.itemsize, 3 if target.vector_bytes > 16 else 4
        self.width = vectors * self.lanes
        self.height = 1 << (target.vector_registers * 3 // 4 // vectors).bit_length() - 1  # of a tile
        self.blocks = math.ceil(self.n / self.width)
        self.jobs, self.spare = self.blocks + math.ceil(self.columns / self.width), self.blocks * self.width
        assert self.jobs * (self.spare + 2) * self.width <= self._work.shape[1] and self.jobs < self._counters.shape[1]
        self._wanted, self._is_shared = wanted, self._work.shape[0] == self.count < wanted

    def emit(self) -> int:
        code, count, task = self.code, self.count, self.code.coerce(self.frame.task)[0]
        self._is_sound = Variable(task == task)  # a fault cannot return at once, since others may wait for this job
        if self._is_shared:
            with code.forever() as break_unless:
                ticket = thread_pool.take_ticket(self._starts[self._counters])
                break_unless(ticket < count * self.jobs)
                self._begin(ticket % count, ticket % count, ticket // count)
            tasks = min(self._wanted, count * self.jobs)
        else:
            share = math.ceil(count / min(self._wanted, self._work.shape[0]))
            first = task * share
            with code.loop(first, minimum(first + share, count)) as problem, code.loop(0, self.jobs) as job:
                self._begin(problem, task, *code.coerce(job))
            tasks = math.ceil(count / share)
        with code.when(~self._is_sound.value):
            code.ret(1)
        return tasks

    def _begin(self, problem: Reg, slot: Reg, job: Reg) -> None:
        self._problem, self._job = problem, job
        self._panels, self._progress = (self._starts[x] + slot * x.shape[1] for x in (self._work, self._counters))
        self.run(job)

    def run(self, job: Reg) -> None:
        raise NotImplementedError

    def start(self, x: View) -> Pointer:
        return self._starts[x] + self._problem * inner_stride(x.axes[0])  # type: ignore[no-any-return]

    def matrix(self, x: View) -> Matrix:
        return Matrix(self.start(x), *map(inner_stride, x.axes[1:]))

    def panel(self, job: Any) -> Panel:
        return Panel(self._panels + job * ((self.spare + 2) * self.width), self.width, self.lanes)

    def right_side(self, job: Reg) -> tuple[Panel, Reg, Reg]:
        """Its panel, which is no wider than needed; the first of its columns, and how many it has."""
        first, width = (job - self.blocks) * self.width, min(self.width, aligned(self.columns, self.lanes))
        return Panel(self.panel(job).start, width, self.lanes), first, minimum(self.columns - first, self.width)

    def fill(self, panel: Panel, source: Matrix, rows: Any, columns: Any) -> None:
        """Pack these rows, and zeros up to a whole tile."""
        panel.pack(source, rows, columns)
        panel.below(rows).pack(source, -rows & self.height - 1, 0)

    def span(self, block: Any) -> tuple[Any, Any]:
        """The first row of a block, and how many it has."""
        return block * self.width, minimum(self.n - block * self.width, self.width)

    def require(self, condition: Reg) -> None:
        self._is_sound.value &= condition

    def publish(self, progress: Any) -> None:
        if self._is_shared:
            thread_pool.publish(self._progress + (self._job + 1), *self.code.coerce(progress))

    def wait(self, job: Any, progress: Any) -> None:
        if self._is_shared:
            thread_pool.wait_until(self.frame.pool, self._progress + (job + 1), progress, self.target)

    def _call(self, make: Callable[..., str], own: Panel, coefficients: Matrix, *arguments: Any) -> None:
        name = self.code.module.once(
            make, own.start.dtype, self.height, self.lanes, own.width, coefficients.down, coefficients.across
        )
        self.code.call(name, own.start, *arguments)

    def subtract(self, own: Panel, coefficients: Matrix, known: Panel, depth: Any) -> None:
        """From a tile of rows, subtract a product."""
        self._call(_product, own, coefficients, known.start, coefficients.corner, depth)

    def substitute(self, panel: Panel, block: Any, *, solves: bool = True) -> None:
        """Solve for a block of rows; or only subtract what the earlier blocks add to them."""
        first, rows = self.span(block)
        with self.code.loop(0, rows, self.height) as row:
            own, lower = panel.below(first + row), self.panel(block).matrix.T.at(row, 0)
            self.subtract(own, lower, panel, first + row if solves else first)
            if solves:
                self._call(_corner, own, lower, lower.at(0, first + row).corner)

    def right_of(self, row: list[Reg], column: Reg) -> list[Reg]:
        """A row of a panel, with zeros up to this column."""
        lanes = self.code.arange(int64, self.lanes)
        return [(lanes + at * self.lanes > column).select(x, 0) for at, x in enumerate(row)]

    def less_products(self, row: list[Reg], coefficients: Matrix, known: Panel, start: Any, stop: Any) -> list[Reg]:
        """A row, less its coefficients times some known rows."""
        rest = list(map(Variable, row))
        with self.code.loop(start, stop) as k:
            for each, x in zip(rest, _less([each.value for each in rest], coefficients[0, k], known[k])):
                each.value = x
        return [each.value for each in rest]

    def pack_strip(self, lower: Matrix, block: Reg) -> None:
        first, rows = self.span(block)
        self.fill(self.panel(block), lower.at(first, 0).T, first + rows, rows)
        with self.code.loop(first, first + rows) as row:
            inverse = magnitude(1 / lower[row, row])
            self.require((inverse > 0) & (inverse < math.inf))
        self.publish(1)


class _Solve(_Jobs):
    """After the strips come the panels of the right side. An upper triangle is a lower one, read backwards."""

    def run(self, job: Reg) -> None:
        code, flips = self.code, 0 if self.op.lower else self.n
        with code.when(job < self.blocks):
            self.pack_strip(self.matrix(self.inputs[0]).flipped(flips, flips), job)
        with code.when(job >= self.blocks):
            panel, first, columns = self.right_side(job)
            b, x = (self.matrix(each).flipped(flips, 0).at(0, first) for each in (self.inputs[1], self.results[0]))
            self.fill(panel, b, self.n, columns)
            with code.loop(0, self.blocks) as block:
                self.wait(block, 1)
                self.substitute(panel, block)
            panel.unpack(x, self.n, columns)


class _Cholesky(_Jobs):
    """Each strip of the factor solves a system with the strips before it."""

    def run(self, job: Reg) -> None:
        code, panel, (first, rows) = self.code, self.panel(job), self.span(job)
        a, factor = (self.matrix(x).at(first, 0) for x in (self.inputs[0], self.results[0]))
        self.fill(panel, a.T, first + rows, rows)
        with code.loop(0, job) as block:
            self.wait(block, 1)
            self.substitute(panel, block)
        self.substitute(panel, job, solves=False)
        self._factorize(panel.below(first), a.at(0, first), rows)
        self.publish(1)
        panel.unpack(factor.T, first + rows, rows)
        with code.loop(0, rows) as row, code.loop(first + rows, self.n, self.lanes) as column:
            with code.when(column + self.lanes <= self.n):
                factor.at(row, column).corner.store(code.constant(factor.corner.dtype, 0, self.lanes))
            with code.when(column + self.lanes > self.n), code.loop(column, self.n) as last:
                factor.at(row, last).corner.store(code.constant(factor.corner.dtype, 0))

    def _factorize(self, block: Panel, original: Matrix, rows: Reg) -> None:
        code = self.code
        with code.loop(0, rows) as j:
            pivot = (block.row(j) + j).load()
            self.require(pivot > magnitude(original[j, j].astype(pivot.dtype)) * NEGLIGIBLE)
            root = pivot.intrinsic("sqrt")
            block[j] = column = self.right_of([x * (1 / root) for x in block[j]], j)
            (block.row(j) + j).store(root)
            with code.loop(j + 1, rows) as i:
                block[i] = _less(block[i], (block.row(j) + i).load(), column)


class _Gradient(_Jobs):
    """Read backwards, the symmetric result solves a lower triangular system, from its diagonal down.

    What is above the diagonal is known from the earlier panels.
    """

    def run(self, job: Reg) -> None:
        code, n = self.code, self.n
        lower, grad, result = (self.matrix(x).flipped(n, n) for x in (*self.inputs, *self.results))
        with code.when(job < self.blocks):
            self.pack_strip(lower.T, job)
        with code.when(job >= self.blocks):
            own, panel = job - self.blocks, self.panel(job)
            first, rows = self.span(own)
            self.fill(panel.below(first), grad.T.at(first, first), n - first, rows)
            with code.loop(0, own) as block:
                self.wait(self.blocks + block, own + 1)
                mirror = self.panel(self.blocks + block).below(first).matrix.T
                panel.below(block * self.width).pack(mirror, self.width, rows)
            self.wait(own, 1)
            self.substitute(panel, own, solves=False)
            self._diagonal(panel.below(first), self.panel(own).below(first), rows)
            with code.loop(own + 1, self.blocks) as block:
                self.wait(block, 1)
                self.substitute(panel, block)
                self.publish(block + 1)
            panel.unpack(result.at(0, first), n, rows)

    def _diagonal(self, block: Panel, strip: Panel, rows: Reg) -> None:
        code = self.code
        with code.loop(0, rows) as j:
            inverse, last = 1 / (strip.row(j) + j).load(), Variable((block.row(j) + j).load())
            block[j] = [x * inverse for x in self.less_products(block[j], strip.matrix.T.at(j, 0), block, 0, j)]
            with code.loop(0, j) as k:
                (block.row(k) + j).store(x := (block.row(j) + k).load())
                last.value = x.fma(-(strip.row(k) + j).load(), last.value)
            (block.row(j) + j).store(last.value * inverse)


class _Elimination(_Jobs):
    """LU with partial pivoting. Each panel gets the row swaps and the multipliers of those before it, in turn.

    Its spare rows hold the places of its pivots, and the largest element of each column.
    """

    def run(self, job: Reg) -> None:
        code, n = self.code, self.n
        with code.when(job < self.blocks):
            panel, (first, columns) = self.panel(job), self.span(job)
            self.fill(panel, self.matrix(self.inputs[0]).at(0, first), n, columns)
            panel[self.spare + 1] = list(map(magnitude, panel[0]))
            with code.loop(1, n) as i:
                pairs = zip(map(magnitude, panel[i]), panel[self.spare + 1])
                panel[self.spare + 1] = [(x > largest).select(x, largest) for x, largest in pairs]
            self._eliminate(panel, job)
            self._factorize(panel, first, columns)
            self.publish(1)
        if self.columns:
            with code.when(job >= self.blocks):
                self._solve(*self.right_side(job))
        else:
            with code.when(job == self.blocks - 1):
                self._determinant()

    def _pivot_row(self, factors: Panel, column: Any) -> Any:
        return factors.matrix[self.spare, column].view(int64)

    def _eliminate(self, panel: Panel, blocks: Any) -> None:
        code = self.code
        with code.loop(0, blocks) as block:
            self.wait(block, 1)
            factors, (first, rows) = self.panel(block), self.span(block)
            known = panel.below(first)
            with code.loop(0, rows) as j:
                other = self._pivot_row(factors, j)
                known[j], panel[other] = panel[other], known[j]
            with code.loop(1, rows) as j:
                known[j] = self.less_products(known[j], factors.matrix.at(first + j, 0), known, 0, j)
            with code.loop(first + self.width, self.n, self.height) as top:
                self.subtract(panel.below(top), factors.matrix.at(top, 0), known, self.width)

    def _factorize(self, panel: Panel, first: Reg, columns: Reg) -> None:
        code, a = self.code, panel.matrix
        with code.loop(0, columns) as j:
            top = first + j
            place, size = Variable(top), Variable(magnitude(a[top, j]))
            with code.loop(top + 1, self.n) as i, code.when(magnitude(a[i, j]) > size.value):
                place.value, size.value = i, magnitude(a[i, j])
            panel[top], panel[place.value] = panel[place.value], panel[top]
            a.at(self.spare, j).corner.to(int64).store(place.value)
            inverse, row = 1 / a[top, j], self.right_of(panel[top], j)
            self.require((size.value > a[self.spare + 1, j] * NEGLIGIBLE) & (magnitude(inverse) < math.inf))
            with code.loop(top + 1, self.n) as i:
                multiplier = a[i, j] * inverse
                panel[i] = _less(panel[i], multiplier, row)
                a.at(i, j).corner.store(multiplier)

    def _solve(self, panel: Panel, first: Reg, columns: Reg) -> None:
        code = self.code
        if isinstance(self.op, Inv):
            self.fill(panel, self.matrix(self.inputs[0]), self.n, 0)
            with code.loop(0, columns) as j:
                panel.matrix.at(first + j, j).corner.store(code.constant(panel.start.dtype, 1))
        else:
            self.fill(panel, self.matrix(self.inputs[1]).at(0, first), self.n, columns)
        self._eliminate(panel, self.blocks)
        with code.loop(0, self.blocks) as done:
            upper, (top, rows) = self.panel(self.blocks - 1 - done).matrix, self.span(self.blocks - 1 - done)
            known = panel.below(top)
            with code.loop(0, rows) as step:
                j = rows - 1 - step
                rest = self.less_products(known[j], upper.at(top + j, 0), known, j + 1, rows)
                known[j] = [x * (1 / upper[top + j, j]) for x in rest]
            with code.loop(0, top, self.height) as row:
                self.subtract(panel.below(row), upper.at(row, 0), known, rows)
        panel.unpack(self.matrix(self.results[0]).at(0, first), self.n, columns)

    def _determinant(self) -> None:
        """As in NumPy, by the sum of the logarithms."""
        sign, total = (Variable(self.code.constant(self._work.dtype, start)) for start in (1, 0))
        with self.code.loop(0, self.n) as row:
            i = self.code.coerce(row)[0]
            factors, j = self.panel(i // self.width), i % self.width
            pivot = factors.matrix[i, j]
            sign.value = ((pivot < 0) ^ (self._pivot_row(factors, j) != i)).select(-sign.value, sign.value)
            total.value += transcendental.log(magnitude(pivot))
        is_split = isinstance(self.op, Slogdet)
        values = [sign.value, total.value] if is_split else [sign.value * transcendental.exp(total.value)]
        for y, value in zip(self.results, values):
            self.start(y).store(value.astype(y.dtype))


_KINDS: dict[type, type[_Jobs]] = {SolveTriangular: _Solve, Cholesky: _Cholesky, CholeskyGradient: _Gradient}
_KINDS |= dict.fromkeys([Solve, Inv, Det, Slogdet], _Elimination)
