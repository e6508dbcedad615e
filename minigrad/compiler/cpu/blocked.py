"""Kernels for large triangular systems, the Cholesky factorization and its gradient.

Each is a forward substitution on panels of columns, and so mostly a matrix product. A job is the work on one panel.
Threads take the jobs in order, and wait only for parts of earlier ones, so their number changes no bit.
"""

import math
from typing import Any

from ...core.dtypes import DType, int64
from ...ops.linalg.decompositions import Cholesky, CholeskyGradient
from ...ops.linalg.solvers import SolveTriangular
from ..schedule.memory import aligned
from ..schedule.plan import Algorithm
from ..schedule.views import View, inner_stride
from . import thread_pool
from .body import Frame
from .ir import Function, Module, Pointer, Reg, Variable, minimum
from .machine import Target
from .matrices import NEGLIGIBLE
from .panels import Matrix, Panel


def blocked_cost(step: Algorithm) -> float:
    """The estimated time, in cycles."""
    (count, n, _), columns = step.inputs[0].shape, step.inputs[-2].shape[-1]
    return count * (n + 48) * n * (columns + 48) / 48


def emit_blocked(step: Algorithm, frame: Frame, wanted: int, target: Target) -> int:
    """Emit one task, and give the number of tasks."""
    return _KINDS[type(step.op.op)](step, frame, wanted, target).emit()  # type: ignore[attr-defined]


def _tile(module: Module, dtype: DType, height: int, lanes: int, width: int, strip_width: int) -> str:
    """A function for `height` rows of a panel, from `top` on, whose coefficients are columns of a `strip`.

    It subtracts the multiples of the first `depth` rows. If those are all before `top`, it also solves for its own.
    """
    code = Function(module, Pointer, Pointer, Reg, Reg, Reg)
    panel, strip = Panel(code.parameters[0].to(dtype), width, lanes), code.parameters[1].to(dtype)
    top, depth, solves = code.parameters[2:]
    sums = [[Variable(code.constant(dtype, 0, lanes)) for _ in range(width // lanes)] for _ in range(height)]
    with code.loop(0, depth) as k:
        known, coefficients = panel[k], strip + k * strip_width
        for row, totals in enumerate(sums):
            coefficient = (coefficients + row).load().splat(lanes)
            for total, x in zip(totals, known):
                total.value = x.fma(coefficient, total.value)
    own, corner = panel.below(top), strip + top * strip_width
    for row, totals in enumerate(sums):
        own[row] = [b - total.value for b, total in zip(own[row], totals)]
    with code.when(solves != 0):
        rows = [own[row] for row in range(height)]
        for k in range(height):
            inverse = (1 / (corner + (k * strip_width + k)).load()).splat(lanes)
            own[k] = rows[k] = [x * inverse for x in rows[k]]
            for row in range(k + 1, height):
                rows[row] = _less(rows[row], (corner + (k * strip_width + row)).load(), rows[k])
    return code.finish("substitute")


def _less(row: list[Reg], factor: Reg, other: list[Reg]) -> list[Reg]:
    negative = (-factor).splat(row[0].lanes)
    return [y.fma(negative, x) for x, y in zip(row, other)]


class _Jobs:
    """The first panels of the work space are strips: each holds a block of rows of the lower triangle, transposed."""

    def __init__(self, step: Algorithm, frame: Frame, wanted: int, target: Target) -> None:
        *self.results, self._work, self._counters = step.results
        self.op, self.inputs = step.op.op, step.inputs[:-1]  # type: ignore[attr-defined]
        self.frame, self.code, self.target = frame, frame.code, target
        self._starts = {x: frame.address(x) for x in dict.fromkeys((*step.inputs, *step.results))}
        self.count, self.n, _ = self.inputs[0].shape
        self.lanes, vectors = target.vector_bytes // self._work.dtype.itemsize, 3 if target.vector_bytes > 16 else 4
        self.width = vectors * self.lanes
        self.height = 1 << (target.vector_registers * 3 // 4 // vectors).bit_length() - 1  # of a tile
        self.blocks = math.ceil(self.n / self.width)
        self.jobs = sum([math.ceil(x.shape[-1] / self.width) for x in self.inputs])
        assert self.jobs * self.blocks * self.width**2 <= self._work.shape[1] and self.jobs < self._counters.shape[1]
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

    def matrix(self, x: View) -> Matrix:
        between, down, across = map(inner_stride, x.axes)
        return Matrix(self._starts[x] + self._problem * between, down, across)

    def panel(self, job: Any) -> Panel:
        return Panel(self._panels + job * (self.blocks * self.width**2), self.width, self.lanes)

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

    def substitute(self, panel: Panel, block: Any, *, solves: bool = True) -> None:
        """Solve for a block of rows; or only subtract what the earlier blocks add to them."""
        code, (first, rows), strip = self.code, self.span(block), self.panel(block).start
        tile = code.module.once(_tile, strip.dtype, self.height, self.lanes, panel.width, self.width)
        with code.loop(0, rows, self.height) as row:
            code.call(tile, panel.start, strip + row, first + row, first + row if solves else first, int(solves))

    def pack_strip(self, lower: Matrix, block: Reg) -> None:
        first, rows = self.span(block)
        self.panel(block).pack(lower.at(first, 0).T, first + rows, rows)
        with self.code.loop(first, first + rows) as row:
            inverse = (1 / lower.at(row, row).corner.load()).intrinsic("fabs")
            self.require((inverse > 0) & (inverse < math.inf))
        self.publish(1)


class _Solve(_Jobs):
    """After the strips come the panels of the right side. An upper triangle is a lower one, read backwards."""

    def run(self, job: Reg) -> None:
        code, flips, m = self.code, 0 if self.op.lower else self.n, self.inputs[1].shape[-1]
        with code.when(job < self.blocks):
            self.pack_strip(self.matrix(self.inputs[0]).flipped(flips, flips), job)
        with code.when(job >= self.blocks):
            first = (job - self.blocks) * self.width
            b, x = (self.matrix(each).flipped(flips, 0).at(0, first) for each in (self.inputs[1], self.results[0]))
            panel = Panel(self.panel(job).start, min(self.width, aligned(m, self.lanes)), self.lanes)
            panel.pack(b, self.n, columns := minimum(m - first, self.width))
            with code.loop(0, self.blocks) as block:
                self.wait(block, 1)
                self.substitute(panel, block)
            panel.unpack(x, self.n, columns)


class _Cholesky(_Jobs):
    """Each strip of the factor solves a system with the strips before it."""

    def run(self, job: Reg) -> None:
        code, panel, (first, rows) = self.code, self.panel(job), self.span(job)
        a, factor = (self.matrix(x).at(first, 0) for x in (self.inputs[0], self.results[0]))
        panel.pack(a.T, first + rows, rows)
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
        lanes = code.arange(int64, self.lanes)
        with code.loop(0, rows) as j:
            pivot = (block.row(j) + j).load()
            self.require(pivot > original.at(j, j).corner.load().astype(pivot.dtype).intrinsic("fabs") * NEGLIGIBLE)
            root = pivot.intrinsic("sqrt")
            scaled = [x * (1 / root) for x in block[j]]
            block[j] = column = [(lanes + at * self.lanes > j).select(x, 0) for at, x in enumerate(scaled)]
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
            panel.below(first).pack(grad.T.at(first, first), n - first, rows)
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
            rest = list(map(Variable, block[j]))
            with code.loop(0, j) as k:
                for each, x in zip(rest, _less([each.value for each in rest], (strip.row(k) + j).load(), block[k])):
                    each.value = x
            block[j] = [each.value * inverse for each in rest]
            with code.loop(0, j) as k:
                (block.row(k) + j).store(x := (block.row(j) + k).load())
                last.value = x.fma(-(strip.row(k) + j).load(), last.value)
            (block.row(j) + j).store(last.value * inverse)


_KINDS: dict[type, type[_Jobs]] = {SolveTriangular: _Solve, Cholesky: _Cholesky, CholeskyGradient: _Gradient}
