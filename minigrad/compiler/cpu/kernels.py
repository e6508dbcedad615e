"""Code generation for one step of the schedule: a kernel, or a loop over kernels, as a native function."""

from typing import NamedTuple

from ..schedule.fusion import Kernel, Loop
from ..schedule.views import View
from .body import Frame, elementwise_cost
from .ir import Module, minimum
from .loops import emit_loops
from .machine import Target
from .matmul import emit_matmul, matmul_cost
from .thread_pool import SCRATCH_BYTES, task_count


class Emitted(NamedTuple):
    name: str
    tasks: int
    is_parallel: bool
    operands: list[View]


def cost(step: Kernel | Loop) -> float:
    """A step's estimated time, in cycles."""
    if isinstance(step, Loop):
        return step.times * step.tasks * sum(map(cost, step.kernels))
    return matmul_cost(step) + elementwise_cost(step)


def emit(step: Kernel | Loop, module: Module, target: Target, *, parallel: bool) -> Emitted:
    """Add a step's function to the module. If `parallel`, it is divided into tasks as far as that pays."""
    frame, wanted = Frame(module), task_count(cost(step)) if parallel else 1
    if isinstance(step, Loop):
        tasks = _emit_time_loop(step, frame, target)
    else:
        tasks = (emit_matmul if step.matmul else emit_loops)(step, frame, wanted, target)
    return Emitted(frame.code.finish("kernel"), tasks, min(tasks, wanted) > 1, frame.operands)


def _emit_time_loop(loop: Loop, frame: Frame, target: Target) -> int:
    """Take one group of examples through all time steps, so that threads need no barrier. Gives the number of groups.

    The last group may overlap the one before. Both then write the same numbers.
    """
    code, kernels = frame.code, [emit(kernel, frame.code.module, target, parallel=False) for kernel in loop.kernels]
    if loop.workspace:
        workspace = frame.address(loop.workspace) + frame.task * loop.workspace_size
    else:
        workspace = frame.scratch + SCRATCH_BYTES
    buffers = dict.fromkeys([x.buffer for x in (*loop.inputs, *loop.outputs)])
    starts = {buffer: frame.address(View(buffer, ())) for buffer in buffers}
    starts |= {buffer: (workspace + offset).to(buffer.dtype) for buffer, offset in loop.temporaries.items()}
    example = minimum(frame.task * loop.group, loop.batch - loop.group)
    addresses = code.stack_words(max(len(kernel.operands) for kernel in kernels))
    with code.loop(0, loop.times) as time_step:
        for name, tasks, _, operands in kernels:
            for number, x in enumerate(operands):
                moved = sum([count * loop_strides for count, loop_strides in zip((time_step, example), x.loop_strides)])
                (addresses + number).point_to(starts[x.buffer] + (x.offset + moved))
            with code.loop(0, tasks) as task, code.when(code.call(name, addresses, task, frame.scratch) != 0):
                code.ret(1)
    return loop.tasks
