"""A step of a program as a native function."""

from typing import NamedTuple

from ..schedule.fusion import Kernel, Loop
from ..schedule.views import View
from .body import Frame, elementwise_cost
from .ir import Module, smaller
from .loops import emit_loops
from .machine import Target
from .matmul import emit_product, product_cost
from .thread_pool import SCRATCH_BYTES, task_count


class Emitted(NamedTuple):
    name: str
    tasks: int
    is_shared: bool
    operands: list[View]


def cost(step: Kernel | Loop) -> float:
    """Roughly, in cycles."""
    if isinstance(step, Loop):
        return step.times * step.tasks * sum(map(cost, step.kernels))
    return product_cost(step) + elementwise_cost(step)


def emit(step: Kernel | Loop, module: Module, target: Target, *, divided: bool) -> Emitted:
    """If `divided`, into tasks for threads to share, as far as that pays."""
    frame, wanted = Frame(module), task_count(cost(step)) if divided else 1
    if isinstance(step, Loop):
        tasks = _emit_turns(step, frame, target)
    else:
        tasks = (emit_product if step.product else emit_loops)(step, frame, wanted, target)
    return Emitted(frame.code.finish("kernel"), tasks, min(tasks, wanted) > 1, frame.operands)


def _emit_turns(loop: Loop, frame: Frame, target: Target) -> int:
    """One group of examples through all turns, so that no thread waits for another. Gives the number of groups.

    The last group may overlap the one before. Both then write the same numbers.
    """
    code, kernels = frame.code, [emit(kernel, frame.code.module, target, divided=False) for kernel in loop.kernels]
    room = frame.address(loop.room) + frame.task * loop.room_size if loop.room else frame.scratch + SCRATCH_BYTES
    buffers = dict.fromkeys([x.buffer for x in (*loop.inputs, *loop.paced)])
    starts = {buffer: frame.address(View(buffer, ())) for buffer in buffers}
    starts |= {buffer: (room + offset).to(buffer.dtype) for buffer, offset in loop.temporaries.items()}
    example = smaller(frame.task * loop.group, loop.batch - loop.group)
    addresses = code.stack_words(max(len(kernel.operands) for kernel in kernels))
    with code.loop(0, loop.times) as turn:
        for name, tasks, _, operands in kernels:
            for number, x in enumerate(operands):
                moved = sum([count * pace for count, pace in zip((turn, example), x.pace)])
                (addresses + number).point_to(starts[x.buffer] + (x.offset + moved))
            with code.loop(0, tasks) as task, code.when(code.call(name, addresses, task, frame.scratch) != 0):
                code.leave(1)
    return loop.tasks
