"""Code generation for one step of the schedule: a kernel, or a routine of kernels and loops, as a native function."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...core.dtypes import int64
from ...ops.linalg.solvers import MatrixOp
from ...passes.fourier import ShortFft
from ..schedule.algorithms import Blocked, Gufunc, Sorting
from ..schedule.fusion import Inner, Kernel, Loop, Routine
from ..schedule.plan import Algorithm
from ..schedule.views import Buffer, View
from . import thread_pool
from .blocked import blocked_cost, emit_blocked
from .body import Frame, elementwise_cost
from .fourier import emit_fft, fft_cost
from .gufuncs import emit_gufunc, gufunc_cost
from .ir import Module, Pointer, Reg, Variable, minimum
from .loops import emit_loops
from .machine import Target
from .matmul import emit_matmul, matmul_cost
from .matrices import emit_matrices, matrices_cost
from .sorting import emit_sorting, sorting_cost

_INLINED = 2000  # cycles, up to which a kernel in a loop is not worth a call
_TYPICAL_STEPS = 100  # of a loop that ends by a condition
_POLLING_PERIOD = 30_000_000  # cycles
_KERNEL_LATENCY = 30  # cycles, which even the smallest may take if it waits for the one before
# For the op of each `Algorithm`, its cost and its emitter
_ALGORITHMS = {
    MatrixOp: (matrices_cost, emit_matrices),
    Blocked: (blocked_cost, emit_blocked),
    Gufunc: (gufunc_cost, emit_gufunc),
    Sorting: (sorting_cost, emit_sorting),
    ShortFft: (fft_cost, emit_fft),
}


class Emitted(NamedTuple):
    name: str
    tasks: int
    is_parallel: bool  # whether threads share its tasks
    operands: list[View]
    forks: bool = False  # whether, as one task, it has threads share kernels within it


def _algorithm(step: Algorithm) -> tuple[Callable[[Algorithm], float], Callable[..., int]]:
    return next(functions for kind, functions in _ALGORITHMS.items() if isinstance(step.op, kind))


def cost(step: Inner | Routine) -> float:
    """A step's estimated time, in cycles."""
    if isinstance(step, Routine):
        return step.tasks * sum(map(cost, step.steps))
    if isinstance(step, Loop):
        return (_TYPICAL_STEPS if step.times is None else step.times) * sum(map(cost, step.steps))
    return _algorithm(step)[0](step) if isinstance(step, Algorithm) else matmul_cost(step) + elementwise_cost(step)


def emit(step: Kernel | Algorithm | Routine, module: Module, target: Target, *, parallel: bool) -> Emitted:
    """Add a step's function to the module. If `parallel`, it is divided into tasks as far as that pays."""
    frame, wanted, forks = Frame(module), thread_pool.task_count(cost(step)) if parallel else 1, False
    if isinstance(step, Routine):
        tasks, forks = step.tasks, _RoutineWriter(step, frame, target, parallel and step.tasks == 1).forks
    else:
        tasks = _emit_kernel(step, frame, wanted, target)
    return Emitted(frame.code.finish("kernel"), tasks, min(tasks, wanted) > 1, frame.operands, forks)


def _emit_kernel(kernel: Kernel | Algorithm, frame: Any, wanted: int, target: Target) -> int:
    if isinstance(kernel, Algorithm):
        return _algorithm(kernel)[1](kernel, frame, wanted, target)
    return (emit_matmul if kernel.matmul else emit_loops)(kernel, frame, wanted, target)


class _RoutineWriter:
    """Emits a routine, and is the frame of the kernels that it inlines.

    A task takes one group of examples through all steps, so threads need no barrier. The last group may overlap the
    one before; both then write the same numbers.
    """

    task, forks = 0, False

    def __init__(self, routine: Routine, frame: Frame, target: Target, may_fork: bool) -> None:
        self.code, self.scratch, self._pool = frame.code, frame.scratch, frame.pool
        self._routine, self._target, self._may_fork = routine, target, may_fork
        if routine.workspace:
            workspace = frame.address(routine.workspace) + frame.task * routine.workspace_size
        else:
            workspace = frame.scratch + thread_pool.SCRATCH_BYTES
        buffers = dict.fromkeys([x.buffer for x in (*routine.inputs, *routine.outputs)])
        self._starts: dict[Buffer, Pointer] = {buffer: frame.address(View(buffer, ())) for buffer in buffers}
        self._starts |= {x: (workspace + offset).to(x.dtype) for x, offset in routine.temporaries.items()}
        self._starts |= {buffer: self.code.stack(buffer.dtype, buffer.size) for buffer in routine.locals}
        self._counts = [minimum(frame.task * routine.group, routine.batch - routine.group)]  # then each loop's step
        self._addresses = self.code.stack(int64, target.tuning.max_addresses)
        self._since_poll = Variable(self.code.constant(int64, 0))
        self._emit(routine.steps)

    def address(self, x: View) -> Pointer:
        moves = [count * stride for count, stride in zip(self._counts, x.loop_strides) if stride]
        return self._starts[x.buffer] + sum(moves, x.offset)

    def _emit(self, steps: Sequence[Inner]) -> None:
        for step in steps:
            if isinstance(step, Loop):
                self._loop(step)
            elif self._routine.has_loops and cost(step) < _INLINED:
                with self.code.unrolling():
                    tasks = _emit_kernel(step, self, 1, self._target)
                assert tasks == 1
            else:
                self._call(emit(step, self.code.module, self._target, parallel=self._may_fork))

    def _loop(self, loop: Loop) -> None:
        code = self.code
        if loop.condition is None:
            with code.loop(0, loop.times) as count:  # type: ignore[arg-type]
                self._step(loop, count)
        elif loop.times is None:
            with code.forever() as break_unless:
                break_unless(self.address(loop.condition).load())
                self._step(loop, 0)
        else:
            with code.when(self.address(loop.condition).load()):
                self._step(loop, 0)

    def _step(self, loop: Loop, count: Reg | int) -> None:
        self._counts.append(count)
        self._emit(loop.steps)
        self._counts.pop()
        if self._routine.polls and loop.times != 1:
            self._since_poll.value += int(sum([cost(step) + _KERNEL_LATENCY for step in loop.steps], _KERNEL_LATENCY))
            with self.code.when(self._since_poll.value > _POLLING_PERIOD):
                self._since_poll.value = self.code.constant(int64, 0)
                self._stop_unless_zero(thread_pool.poll(self._pool))

    def _call(self, kernel: Emitted) -> None:
        code, addresses = self.code, self._pool + thread_pool.OPERANDS if kernel.is_parallel else self._addresses
        for number, x in enumerate(kernel.operands):
            (addresses + number).point_to(self.address(x))
        if kernel.is_parallel:
            self.forks, function = True, Pointer(code, int64, f"@{kernel.name}")
            tasks = code.constant(int64, kernel.tasks)
            return self._stop_unless_zero(thread_pool.parallel_for(self._pool, function, tasks, self._target))
        with code.loop(0, kernel.tasks) as task:
            return self._stop_unless_zero(code.call(kernel.name, addresses, task, self.scratch))

    def _stop_unless_zero(self, fault: Reg) -> None:
        with self.code.when(fault != 0):
            self.code.ret(1)
