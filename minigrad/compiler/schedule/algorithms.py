"""Lowering the ops that have an algorithm of their own, which nothing is fused into."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core import lapack
from ...core.dtypes import bool_, float64, int64
from ...core.op import Op
from ...ops.arrays.sorting import Argsort
from ...ops.base.axes import with_size
from ...ops.elementwise.arithmetic import Multiply
from ...ops.elementwise.family import Where
from ...ops.elementwise.logic import LessEqual
from ...ops.linalg.decompositions import Cholesky, CholeskyGradient, Eigh, Qr, Svd, Svdvals
from ...ops.linalg.solvers import Cofactors, Det, Inv, Slogdet, Solve, Solver, SolveTriangular
from ...ops.linalg.spectral import Recompose
from ...passes.fourier import ShortFft, roots
from .memory import aligned
from .plan import Algorithm, Plan, constant, fresh, order_like
from .tuning import Tuning
from .views import View, merged

_BLOCKED_OPS = SolveTriangular | Cholesky | CholeskyGradient | Solve | Inv | Det | Slogdet
SIGNATURES = {
    "eigh_lo": "(m,m)->(m),(m,m)",
    "eigh_up": "(m,m)->(m),(m,m)",
    "svd": "(m,n)->(p)",
    "svd_s": "(m,n)->(m,p),(p),(p,n)",
    "svd_f": "(m,n)->(m,m),(p),(n,n)",
    "qr_r_raw": "(m,n)->(p)",
    "qr_reduced": "(m,n),(k)->(m,k)",
    "qr_complete": "(m,n),(n)->(m,m)",
}


class Blocked(Op):
    """An op on large matrices. Its last results are a row of work space and of counters for each one under way."""

    op: Op
    columns: int  # of its right side


class Gufunc(Op):
    """One of NumPy's calls of LAPACK, on contiguous float64."""

    name: str


class Sorting(Op):
    """The indices that sort each row. With work space as a second result, only the first few of them."""

    descending: bool


def _is_small(inputs: Sequence[Any], tuning: Tuning) -> bool:
    return bool(max([side for x in inputs for side in x.shape[-2:]]) <= tuning.max_matrix_side)


def _gufuncs(op: Op, a: Any) -> list[str]:
    match op:
        case Eigh():
            return ["eigh_lo" if op.lower else "eigh_up"]
        case Svd():
            return ["svd_f" if op.full else "svd_s"]
        case Qr():
            return ["qr_r_raw", "qr_complete" if op.complete and a.shape[-2] > a.shape[-1] else "qr_reduced"]
    return ["svd"] if isinstance(op, Svdvals) else []


def has_algorithm(op: Op, inputs: Sequence[Any], tuning: Tuning) -> bool:
    """Whether an op on matrices is native."""
    if names := _gufuncs(op, inputs[0]):
        sides = inputs[0].shape[-2:]
        is_quick = math.prod(sides) * min(sides) <= tuning.max_lapack_side**3
        return is_quick and all(lapack.inner_loop(name, SIGNATURES[name]) for name in names)
    if isinstance(op, Cofactors):
        return _is_small(inputs, tuning)
    return isinstance(op, _BLOCKED_OPS | Recompose) and not getattr(op, "check_finite", False)


def suits_lanes(op: Argsort, x: View, tuning: Tuning) -> bool:
    """Whether a top-k is faster as a fold, which gives each row a SIMD lane: if rows are short, or lie side by side."""
    is_across = any(axis != op.axis and x.shape[axis] >= 8 for axis in x.order[-1:])
    return op.count <= tuning.max_top_k and (is_across or x.shape[op.axis] <= tuning.max_top_k_row)


def _in_memory(plan: Plan, x: View) -> View:
    return plan.strided(plan.copy(x) if x.is_immediate else x)


def matrices(plan: Plan, op: Op, inputs: Sequence[View], results: Sequence[View]) -> None:
    """Linear algebra, with one batch axis. The inputs broadcast against each other, and the results are new."""
    if isinstance(op, Recompose):
        vectors, row = inputs[1:3]
        plan.write(results[0], plan.matmul(plan.compute(Multiply(), row.dtype, vectors, row), vectors.mT))
        return
    batch = np.broadcast_shapes(*[x.shape[:-2] for x in inputs])

    def stacked(x: View, rank: int) -> View:
        own = x.shape[x.ndim - rank :]
        return _in_memory(plan, plan.reshape(x.broadcast((*batch, *own)), (math.prod(batch), *own)))

    operands, targets = [stacked(x, 2) for x in inputs], [stacked(y, y.ndim - len(batch)) for y in results]
    if names := _gufuncs(op, inputs[0]):
        _by_lapack(plan, names, operands[0], targets)
    elif _is_small(inputs, plan.tuning):
        plan.items.append(Algorithm(op, tuple(operands), tuple(targets)))
    else:
        _blocked(plan, op, operands, targets)


def _blocked(plan: Plan, op: Op, inputs: Sequence[View], results: Sequence[View]) -> None:
    (count, n, _), (narrowest, widest) = inputs[0].shape, plan.tuning.panel_widths
    columns = results[0].shape[-1] if isinstance(op, Solver | Inv) else 0
    slots, width = min(count, plan.tuning.max_work_slots), aligned(n, widest) + aligned(columns, widest)
    dtype = inputs[0].dtype if isinstance(op, SolveTriangular | CholeskyGradient) else float64  # as in eager mode
    work, counters = (
        fresh((slots, (aligned(n, widest) + 2) * width), dtype),
        fresh((slots, 1 + width // narrowest), int64),
    )
    plan.mark_rewritten(plan.write(counters, constant(np.zeros((), int64))))
    plan.items.append(Algorithm(Blocked(op, columns), (*inputs, counters), (*results, work, counters)))


def _by_lapack(plan: Plan, names: Sequence[str], a: View, results: Sequence[View]) -> None:
    a, wide = plan.write(fresh(a.shape, float64), a), [fresh(y.shape, float64) for y in results]
    if len(names) == 1:
        plan.items.append(Algorithm(Gufunc(names[0]), (a,), tuple(wide)))
    else:  # QR leaves R in its operand, and below that the reflections that make Q
        scales, (rows, columns) = fresh((a.shape[0], min(a.shape[1:])), float64), results[1].shape[1:]
        plan.items.append(Algorithm(Gufunc(names[0]), (a,), (scales, plan.mark_rewritten(a))))
        plan.items.append(Algorithm(Gufunc(names[1]), (a, scales), (wide[0],)))
        upper = plan.compute(LessEqual(), bool_, constant(np.arange(rows)[:, None]), constant(np.arange(columns)))
        wide[1] = plan.compute(Where(), float64, upper, a.along(1, (0, rows, 1)), constant(np.zeros(())))
    for y, x in zip(results, wide):
        plan.write(y, x)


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
