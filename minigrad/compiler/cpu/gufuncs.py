"""The kernel that calls LAPACK, for the factorizations without one of their own. Our threads share the matrices."""

import math

import llvmlite.binding as llvm

from ...core import lapack
from ...core.dtypes import int64
from ..schedule.algorithms import SIGNATURES
from ..schedule.plan import Algorithm
from ..schedule.views import View, inner_stride
from .body import Frame
from .ir import Pointer, Reg, minimum
from .machine import Target


def gufunc_cost(step: Algorithm) -> float:
    """The estimated time, in cycles."""
    count, *sides = step.inputs[0].shape
    return count * (2000 + math.prod(sides) * (min(sides) + 100))


def emit_gufunc(step: Algorithm, frame: Frame, wanted: int, target: Target) -> int:
    """Emit one task's share of the matrices, and give the number of tasks."""
    code, count, name = frame.code, step.inputs[0].shape[0], step.op.name  # type: ignore[attr-defined]
    cores = [axes.strip("()").split(",") for axes in SIGNATURES[name].replace("->", ",").split("),")]
    operands = [*step.inputs, *step.results][: len(cores)]
    sizes = {axis: size for axes, x in zip(cores, operands) for axis, size in zip(axes, x.shape[1:], strict=True)}
    assert all(x.covers_buffer and x.shape == (count, *map(sizes.get, axes)) for axes, x in zip(cores, operands))
    steps = [[8 * math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)] for x in operands]  # all are contiguous
    strides = [each[0] for each in steps] + [stride for each in steps for stride in each[1:]]
    share = math.ceil(count / min(wanted, target.tuning.max_work_slots if lapack.thread_controls()[0] else 1))
    first = code.coerce(frame.task * share)[0]
    taken = minimum(count - first, share)
    starts = [frame.address(x) + first * inner_stride(x.axes[0]) for x in operands]
    addresses, numbers = code.stack(int64, len(starts)), code.stack(int64, 1 + len(sizes) + len(strides))
    for at, start in enumerate(starts):
        (addresses + at).point_to(start)
    for at, number in enumerate(code.coerce(taken, *sizes.values(), *strides)):
        (numbers + at).store(number)
    _require_finite(operands[0], starts[0], taken)  # or LAPACK may complain to Python, or never end
    llvm.add_symbol(f"numpy_{name}", lapack.inner_loop(name, SIGNATURES[name]))
    code.module.declarations[f"declare i64 @numpy_{name}(ptr, ptr, ptr, i64)"] = None
    code.call(f"numpy_{name}", addresses, numbers, numbers + (1 + len(sizes)), 0)
    _require_finite(operands[-1], starts[-1], taken)  # a loop that fails gives NaN
    return math.ceil(count / share)


def _require_finite(x: View, start: Pointer, matrices: Reg) -> None:
    with start.code.loop(0, matrices * math.prod(x.shape[1:])) as at:
        is_finite = (start + at).load().intrinsic("fabs") < math.inf
        with start.code.when(~is_finite):
            start.code.ret(1)
