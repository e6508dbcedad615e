"""Kernels for small linear algebra: one matrix in each SIMD lane, in float64 as in NumPy.

Where a pivot is lost in rounding, a kernel reports a fault. NumPy then decides whether that is an error.
"""

import math
from collections.abc import Iterator
from typing import Any

from ...core.dtypes import float64
from ...ops.linalg import decompositions, solvers
from ..schedule.plan import Algorithm
from ..schedule.views import View, inner_stride
from . import transcendental
from .body import Frame
from .ir import Pointer, Reg, Variable, minimum
from .loops import vectors
from .machine import Target

_UNROLLED = 4  # rows, up to which a matrix lies in registers
NEGLIGIBLE = 1e-13  # a pivot, over the largest element of its column


def matrices_cost(step: Algorithm) -> float:
    """The estimated time, in cycles."""
    count, n, _ = step.inputs[0].shape
    return count * n * (n + 4) * (n + step.inputs[-1].shape[-1]) / 2


def emit_matrices(step: Algorithm, frame: Frame, wanted: int, target: Target) -> int:
    """Emit one task's share of the matrices, and give the number of tasks."""
    count, lanes = step.inputs[0].shape[0], target.vector_bytes // 8
    share = math.ceil(count / wanted / lanes) * lanes
    starts = {x: frame.address(x) for x in dict.fromkeys((*step.inputs, *step.results))}
    first = frame.task * share
    for index, width in vectors(frame.code, first, minimum(first + share, count), count, lanes):
        _Lanes(step, frame, {x: start + index * inner_stride(x.axes[0]) for x, start in starts.items()}, width).emit()
    return math.ceil(count / share)


class _Lanes:
    """As many problems as there are lanes. `self[i, j]` is an element of the matrix, with the right side beside it."""

    def __init__(self, step: Algorithm, frame: Frame, starts: dict[View, Pointer], lanes: int) -> None:
        self.step, self.code, self.starts, self.lanes = step, frame.code, starts, lanes
        self.n = n = step.inputs[0].shape[-1]
        is_inverse = isinstance(step.op, solvers.Inv | solvers.Cofactors)
        self.width = n + (n if is_inverse else sum([b.shape[-1] for b in step.inputs[1:]]))
        self.is_unrolled = self.width <= 2 * _UNROLLED >= 2 * n
        words = (n + 1) * self.width * lanes
        self.work = self.code.stack(float64, words) if self.is_unrolled else frame.scratch.to(float64)

    def __getitem__(self, at: tuple[Any, Any]) -> Any:
        return (self.work + (at[0] * self.width + at[1]) * self.lanes).load(self.lanes)

    def __setitem__(self, at: tuple[Any, Any], value: Any) -> None:
        (self.work + (at[0] * self.width + at[1]) * self.lanes).store(self.number(value))

    def number(self, value: Any) -> Reg:
        return value.splat(self.lanes) if isinstance(value, Reg) else self.code.constant(float64, value, self.lanes)

    def each(self, start: Any, stop: Any) -> Iterator[Any]:
        if self.is_unrolled:
            yield from range(start, stop)
        else:
            with self.code.loop(start, stop) as index:
                yield index

    def _place(self, x: View, *index: Any) -> tuple[Pointer, int]:
        across, *strides = map(inner_stride, x.axes)
        return self.starts[x] + sum([at * stride for at, stride in zip(index, strides) if stride]), across

    def load(self, x: View, *index: Any) -> Reg:
        pointer, across = self._place(x, *index)
        return pointer.load(self.lanes, across).astype(float64)

    def store(self, x: View, value: Any, *index: Any) -> None:
        pointer, across = self._place(x, *index)
        pointer.store(self.number(value).astype(x.dtype), across)

    def require(self, condition: Reg) -> None:
        with self.code.when((~condition).any()):
            self.code.ret(1)

    def emit(self) -> None:
        (op, (a, *sides), results), n = self.step, self.n
        for i in self.each(0, n):
            for j in self.each(0, n):
                self[i, j] = self.load(a, i, j)
            for j in self.each(0, self.width - n):
                self[i, n + j] = self.load(sides[0], i, j) if sides else _one_if(self.code.coerce(i)[0] == j)
        if isinstance(op, decompositions.Cholesky):
            return self._cholesky(results[0])
        if isinstance(op, decompositions.CholeskyGradient):
            return self._cholesky_gradient(results[0])
        if isinstance(op, solvers.SolveTriangular):
            return self._substitute(results[0], lower=op.lower)
        sign = self._eliminate(may_be_singular=isinstance(op, solvers.Det))
        if isinstance(op, solvers.Slogdet):
            return self._slogdet(sign, *results)
        if isinstance(op, solvers.Det):
            return self.store(results[0], self._determinant(sign))
        if isinstance(op, solvers.Cofactors):
            self.starts[results[0].mT] = self.starts[results[0]]
            return self._substitute(results[0].mT, lower=False, factor=self._determinant(sign))
        return self._substitute(results[0], lower=False)

    def _eliminate(self, *, may_be_singular: bool) -> Reg:
        """Gaussian elimination with partial pivoting, which leaves an upper triangle. Gives the permutation's sign."""
        n, sign = self.n, Variable(self.number(1))
        for j in self.each(0, n):  # the row after the last holds each column's largest element
            self[n, j] = 0
            for i in self.each(0, n):
                self[n, j] = (_abs(self[i, j]) > self[n, j]).select(_abs(self[i, j]), self[n, j])
        for k in self.each(0, n):
            for i in self.each(k + 1, n):
                swaps = _abs(self[i, k]) > _abs(self[k, k])
                sign.value = swaps.select(-sign.value, sign.value)
                for j in self.each(k, self.width):
                    self[k, j], self[i, j] = swaps.select(self[i, j], self[k, j]), swaps.select(self[k, j], self[i, j])
            pivot = self[k, k]
            if not may_be_singular:
                self.require(_abs(pivot) > self[n, k] * NEGLIGIBLE)
            for i in self.each(k + 1, n):
                factor = self[i, k] / (pivot == 0).select(1, pivot)
                for j in self.each(k + 1, self.width):
                    self[i, j] -= factor * self[k, j]
        return sign.value

    def _substitute(self, result: View, *, lower: bool, factor: Reg | None = None) -> None:
        """Solve with one triangle, for each column of the right side."""
        n = self.n
        for step in self.each(0, n):
            i = step if lower else n - 1 - step
            self.require(self[i, i] != 0)
            for j in self.each(n, self.width):
                rest = Variable(self[i, j])
                for k in self.each(0, i) if lower else self.each(i + 1, n):
                    rest.value -= self[i, k] * self[k, j]
                self[i, j] = x = rest.value / self[i, i]
                self.store(result, x if factor is None else x * factor, i, j - n)

    def _determinant(self, sign: Reg) -> Reg:
        product, is_singular = Variable(sign), Variable(sign == 0)
        for i in self.each(0, self.n):
            product.value *= self[i, i]
            is_singular.value |= self[i, i] == 0
            size = _abs(product.value)
            self.require((size < math.inf) & ((size > 1e-300) | is_singular.value))  # NumPy adds logarithms
        return is_singular.value.select(0, product.value)

    def _slogdet(self, sign: Reg, signs: View, logarithms: View) -> None:
        product, total = Variable(sign), Variable(self.number(0))
        for i in self.each(0, self.n):
            product.value = (self[i, i] < 0).select(-product.value, product.value)
            total.value += transcendental.log(_abs(self[i, i]))
        self.store(signs, product.value)
        self.store(logarithms, total.value)

    def _cholesky(self, result: View) -> None:
        for j in self.each(0, self.n):
            original = self[j, j]
            for i in self.each(j, self.n):
                for k in self.each(0, j):
                    self[i, j] -= self[i, k] * self[j, k]
            self.require(self[j, j] > _abs(original) * NEGLIGIBLE)
            self[j, j] = root = self[j, j].intrinsic("sqrt")
            self.store(result, root, j, j)
            for i in self.each(j + 1, self.n):
                self[i, j] /= root
                self.store(result, self[i, j], i, j)
                self.store(result, 0, j, i)

    def _cholesky_gradient(self, result: View) -> None:
        """From the last row and column back, the result takes the place of the right side."""
        n = self.n
        for column in self.each(0, n):
            j = n - 1 - column
            self.require(self[j, j] != 0)
            for row in self.each(0, column + 1):
                i = n - 1 - row
                rest = Variable(self[i, n + j])
                for k in self.each(j + 1, n):
                    rest.value -= self[i, n + k] * self[k, j]
                self[i, n + j] = self[j, n + i] = x = rest.value / self[j, j]
                self.store(result, x, i, j)
                self.store(result, x, j, i)


def _abs(x: Reg) -> Any:
    return x.intrinsic("fabs")


def _one_if(condition: Any) -> Reg:
    return condition.astype(float64)  # type: ignore[no-any-return]
