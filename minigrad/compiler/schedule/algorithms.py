"""Lowering the ops that have an algorithm of their own, which nothing is fused into."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.dtypes import float64, int64
from ...core.op import Op
from ...ops.arrays.sorting import Argsort
from ...ops.base.axes import with_size
from ...ops.linalg.decompositions import Cholesky, CholeskyGradient
from ...ops.linalg.solvers import Cofactors, Det, Inv, Slogdet, Solve, SolveTriangular
from ...passes.fourier import ShortFft, roots
from .memory import aligned
from .plan import Algorithm, Plan, constant, fresh, order_like
from .tuning import Tuning
from .views import View, merged

_BLOCKED_OPS = SolveTriangular | Cholesky | CholeskyGradient
_SMALL_OPS = _BLOCKED_OPS | Solve | Inv | Det | Slogdet | Cofactors


class Blocked(Op):
    """An op on large matrices. Its last results are a row of work space and of counters for each one under way."""

    op: Op


class Sorting(Op):
    """The indices that sort each row. With work space as a second result, only the first few of them."""

    descending: bool


def _is_small(inputs: Sequence[Any], tuning: Tuning) -> bool:
    return bool(max([side for x in inputs for side in x.shape[-2:]]) <= tuning.max_matrix_side)


def has_algorithm(op: Op, inputs: Sequence[Any], tuning: Tuning) -> bool:
    """Whether an op on matrices is native."""
    kinds = _SMALL_OPS if _is_small(inputs, tuning) else _BLOCKED_OPS
    return isinstance(op, kinds) and not getattr(op, "check_finite", False)


def sorts_in_lanes(op: Argsort, x: Any, tuning: Tuning) -> bool:
    """Whether a top-k is a fold, which gives each row a SIMD lane, and not an algorithm."""
    return bool(op.count <= tuning.max_top_k and x.shape[op.axis] <= tuning.max_top_k_row)


def _in_memory(plan: Plan, x: View) -> View:
    return plan.strided(plan.copy(x) if x.is_immediate else x)


def matrices(plan: Plan, op: Op, inputs: Sequence[View], results: Sequence[View]) -> None:
    """Linear algebra, with one batch axis. The inputs broadcast against each other, and the results are new."""
    batch = np.broadcast_shapes(*[x.shape[:-2] for x in inputs])

    def stacked(x: View, rank: int) -> View:
        own = x.shape[x.ndim - rank :]
        return _in_memory(plan, plan.reshape(x.broadcast((*batch, *own)), (math.prod(batch), *own)))

    operands, targets = (
        tuple([stacked(x, 2) for x in inputs]),
        tuple([stacked(y, y.ndim - len(batch)) for y in results]),
    )
    if _is_small(inputs, plan.tuning):
        plan.items.append(Algorithm(op, operands, targets))
        return
    narrowest, widest = plan.tuning.panel_widths
    rows, columns = aligned(inputs[0].shape[-1], widest), sum([aligned(x.shape[-1], widest) for x in inputs])
    slots = min(math.prod(batch), plan.tuning.max_work_slots)
    work = fresh((slots, rows * columns), float64 if isinstance(op, Cholesky) else inputs[0].dtype)  # as in NumPy
    counters = fresh((slots, 1 + columns // narrowest), int64)
    plan.mark_rewritten(plan.write(counters, constant(np.zeros((), int64))))
    plan.items.append(Algorithm(Blocked(op), (*operands, counters), (*targets, work, counters)))


def argsort(plan: Plan, op: Argsort, x: View) -> View:
    others = [axis for axis in order_like(x) if axis != op.axis]
    length, rows = x.shape[op.axis], _in_memory(plan, x)
    selects = 5 * op.count + 64 <= length  # if not, it is as fast to sort all
    result = fresh(with_size(x.shape, op.axis, op.count if selects else length), int64, [*others, op.axis])
    rows, orders = (y.with_axes([merged([y.axes[axis] for axis in others]), y.axes[op.axis]]) for y in (rows, result))
    work = fresh((min(rows.shape[0], plan.tuning.max_work_slots), aligned(6 * op.count + 128, 8)), int64)
    plan.items.append(Algorithm(Sorting(op.descending), (rows,), (orders, work) if selects else (orders,)))
    return result.along(op.axis, (0, op.count, 1))


def fft(plan: Plan, op: ShortFft, parts: Sequence[View]) -> list[View]:
    """The views have three axes: the transforms lie along the second, and SIMD lanes along the third."""
    order, n = order_like(*parts), parts[0].shape[-1]
    shape, at = tuple([parts[0].shape[axis] for axis in order]), order.index(parts[0].ndim - 1)
    before, after = math.prod(shape[:at]), math.prod(shape[at + 1 :])
    inputs = [plan.strided(plan.reshape(x.transpose(order), (before, n, after))) for x in parts]
    results = [fresh((before, n, after), x.dtype) for x in parts]
    axes = (0, 1, 2) if after >= min(before, 8) else (2, 1, 0)
    table = constant(np.append(roots(np.arange(n), n).view(float64), [op.scale, 0]).astype(parts[0].dtype))
    inputs, targets = ([x.transpose(axes) for x in each] for each in (inputs, results))
    plan.items.append(Algorithm(op, (*inputs, table), tuple(targets)))
    return [y.buffer.view(parts[0].shape, order) for y in results]
