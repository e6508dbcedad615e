"""A graph compiled for the CPU: regions of native code, and NumPy between them for ops without a native form."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ...core.graph import Graph, Value
from ...core.interpreter import run_node
from ...core.op import Array, Effect, Primitive
from ...ops.base.operands import Cast
from ...transforms.control.ops import Control
from ..schedule import memory
from ..schedule.algorithms import Gufunc, Sorting
from ..schedule.chains import chained
from ..schedule.fusion import Kernel, Loop, Routine, Step, fuse, nested
from ..schedule.lowering import Lowering
from ..schedule.patches import UndoLog, patch
from ..schedule.plan import Algorithm, NumPyCall, Statement
from ..schedule.views import Buffer, View
from . import arena, machine, rules, runner, signals, thread_pool
from .host_loops import with_compiled_bodies
from .ir import Module
from .kernels import cost, emit
from .runner import ARENA, FIRST_FREE_SLOT, SCHEDULE, Call, Place

_SHORT_CALL = 200_000  # cycles. Below this, releasing the GIL or waking threads could cost more than the call.
_LONG_CALL = 1_000_000_000  # cycles, after which Python gets a chance to notice Ctrl-C


class NativeProgram:
    """A `Program` in native code.

    Inputs, outputs, constants and results of NumPy each have a slot in one list of arrays; all other
    buffers share the arena.
    """

    def __init__(self, graph: Graph, replaces: Mapping[int, Value | None]) -> None:
        self._target = machine.host()
        tuning = self._target.tuning
        lowered = Lowering(graph, rules.has_rule, tuning, replaces)
        self._inputs, self._outputs, self.patched = lowered.inputs, lowered.outputs, lowered.patched
        kept = set(self._outputs)
        self._steps = chained(fuse(lowered.plan.items, kept, lowered.plan.rewritten, tuning), kept, tuning)
        self._costs = {step: cost(step) for step in self._steps if not isinstance(step, NumPyCall)}
        for step in self._steps:
            if isinstance(step, Routine) and self._is_long_loop(step):
                step.polls = True
                step.take_own_workspace()  # since a signal's handler may run other programs
        self._lifetimes = self._find_lifetimes()
        module, is_long = Module(), sum(self._costs.values()) > _SHORT_CALL
        self._code = {step: emit(step, module, self._target, parallel=is_long) for step in self._costs}
        self._groups = self._grouped()
        buffers: dict[Value | None, Buffer] = dict(zip(graph.inputs, self._inputs))
        others = {number: buffers.get(old) for number, old in replaces.items() if number not in self.patched}
        self.in_place = self._safe_in_place(others) | self.patched
        calls = [step.node.op for step in self._steps if isinstance(step, NumPyCall)]
        self._calls_back = any(op._effect is Effect.EXTERNAL or isinstance(op, Control) for op in calls)
        self._calls_back |= any(map(_polls, self._steps))
        self._library = machine.compiled(str(module), self._target) if self._code else None
        self._place_buffers()
        self._make_stages()

    def _is_long_loop(self, step: Routine) -> bool:
        times: list[Any] = [loop.times for loop in nested(step.steps) if isinstance(loop, Loop)]
        is_long = None in times or max(self._costs[step], 100 * math.prod(times)) > _LONG_CALL
        return step.has_loops and step.tasks == 1 and is_long

    def _find_lifetimes(self) -> dict[Buffer, tuple[int, int]]:
        return memory.lifetimes(self._steps)

    def _grouped(self) -> list[list[Step]]:
        """The steps of each stage: one call of NumPy, or a region of native kernels."""
        costs = [0 if isinstance(step, NumPyCall) else self._costs[step] for step in self._steps]
        periods = {id(step): spent // _LONG_CALL for step, spent in zip(self._steps, accumulate(costs, initial=0))}
        alone = {id(step) for step in self._steps if isinstance(step, NumPyCall) or _polls(step)}
        groups = groupby(self._steps, lambda step: (id(step) in alone and id(step), periods[id(step)]))
        return [list(steps) for _, steps in groups]

    def _safe_in_place(self, replaces: Mapping[int, Buffer | None]) -> set[int]:
        """The outputs that can overwrite the state that they replace (buffer donation)."""
        # State must not change before the last step that can fail, nor before the last stage.
        risks = [at for at, step in enumerate(self._steps) if _can_fail(step)]
        last_risk = max([*risks, sum(map(len, self._groups[:-1])) - 1])
        safe = set()
        for number, old in replaces.items():
            new = self._outputs[number]
            written, read = self._lifetimes[new][0], self._lifetimes[old][1] if old in self._lifetimes else -1
            writer = self._steps[written]
            can_share = read == written and old and isinstance(writer, Kernel) and writer.can_overwrite(new, old)
            if written > last_risk and (read < written or can_share):
                safe.add(number)
        return safe

    def _place_buffers(self) -> None:
        addressed = dict.fromkeys(x.buffer for code in self._code.values() for x in code.operands)
        constants = [buffer for buffer in addressed if buffer.content is not None]
        from_numpy = [x.buffer for step in self._steps if isinstance(step, NumPyCall) for x in step.results]
        self._transient = [buffer for buffer in from_numpy if buffer not in self._outputs]
        slotted = [*constants, *self._transient, *self._inputs, *self._outputs]
        self._places = {buffer: Place(slot) for slot, buffer in enumerate(slotted, FIRST_FREE_SLOT)}
        spans = {x: span for x, span in self._lifetimes.items() if x not in self._places and x.content is None}
        alignment = self._target.tuning.alignment
        offsets, size = memory.pack(spans, alignment)
        self._places |= {buffer: Place(ARENA, offset) for buffer, offset in offsets.items()}
        contents = [buffer.content for buffer in constants]
        self.own_arrays: list[Array] = [None, thread_pool.pool.memory, None, *contents, *[None] * len(self._transient)]
        (arena.Arena() if self._calls_back else arena.SHARED).lend(self, size, alignment)

    def _place(self, x: View) -> Place:
        slot, start = self._places[x.buffer]
        return Place(slot, start + x.offset * x.dtype.itemsize)

    def _make_stages(self) -> None:
        """Pair each stage, a function of the arrays, with the slots that are dead after it."""
        self._stages: list[tuple[Callable[[list[Array], UndoLog], Any], list[int]]] = []
        done, region, ending = 0, None, dict[int, list[int]]()
        for x in self._transient:
            ending.setdefault(self._lifetimes[x][1], []).append(self._places[x].slot)
        for steps in self._groups:
            began, done = done, done + len(steps)
            spent = [slot for position in range(began, done) for slot in ending.get(position, ())]
            if isinstance(steps[0], NumPyCall):
                self._stages.append((self._numpy_stage(steps[0]), spent))
            elif steps is self._groups[-1] and not _polls(steps[0]):
                region = self._region(steps)
            else:
                self._stages.append((self._region(steps).call, spent))
        self._last = region
        self.finish = region.run if region else None
        self.start: Callable[..., tuple[Array, ...] | None] | None = self._start
        if region and not self._stages:
            self.own_arrays[SCHEDULE] = region.schedule
            self.start = thread_pool.pool.wake if region.is_parallel else None

    def _numpy_stage(self, step: NumPyCall) -> Callable[[list[Array], UndoLog], None]:
        if isinstance(step.node.op, Control):
            step = step._replace(node=with_compiled_bodies(step.node, lambda body: type(self)(body, {})))
        return partial(self._patch if step.is_patch else self._run_in_numpy, step)

    def _region(self, steps: list[Any]) -> "Region":
        assert self._library
        calls = []
        for name, tasks, is_parallel, operands, _ in map(self._code.__getitem__, steps):
            calls.append(Call(self._library.address(name), tasks, is_parallel, list(map(self._place, operands))))
        run = runner.runner(self._target, release_gil=sum(self._costs[step] for step in steps) > _SHORT_CALL)
        wakes = any(self._code[step].is_parallel or self._code[step].forks for step in steps)
        return Region(run, runner.schedule(calls, calls_blas=any(map(_calls_blas, steps))), wakes)

    def _array(self, x: View, arrays: list[Array]) -> Array:
        size = x.dtype.itemsize
        if x.buffer.content is None:
            source, start = arrays[self._places[x.buffer].slot], self._place(x).offset
        else:
            source, start = x.buffer.content, x.offset * size
        if not x.buffer.size:
            return np.empty(x.shape, x.dtype)
        runs = sum(x.axes, ())
        shape, strides = [count for count, _ in runs], [stride * size for _, stride in runs]
        return np.ndarray(shape, x.dtype, as_bytes(source, x.buffer), start, strides).reshape(x.shape)

    def _operands(self, step: NumPyCall, arrays: list[Array]) -> list[Array]:
        views = iter(step.inputs)
        return [x.content if x.is_constant else _typed(self._array(next(views), arrays), x) for x in step.node.inputs]

    def _patch(self, step: Any, arrays: list[Array], log: UndoLog) -> None:
        target, *operands = self._operands(step, arrays)
        patch(step.node.op, target, operands, log)

    def _run_in_numpy(self, step: NumPyCall, arrays: list[Array], log: UndoLog) -> None:
        node, inputs = step.node, self._operands(step, arrays)
        if not isinstance(node.op, Primitive):  # a user's op may keep what it is given, and buffers are reused
            inputs = [x.copy() if isinstance(x, np.ndarray) else x for x in inputs]
        elif isinstance(node.op, Control):  # or each step would copy them
            inputs = [np.asarray(x, order="C") for x in inputs]
        for x, result in zip(step.results, run_node(node, inputs)):
            slot = self._places[x.buffer].slot
            if x.buffer in self._outputs:
                arrays[slot].reshape(result.shape)[...] = result
            else:
                arrays[slot] = np.asarray(result, order="C", copy=None if result.base is None else True)

    def _start(self, given: tuple[Array, ...], log: Any = None) -> tuple[Array, ...] | None:
        arrays = list(given)
        for stage, spent in self._stages:
            if stage(arrays, log):
                return None
            for slot in spent:
                arrays[slot] = None
        return self._last.prepare(arrays) if self._last else given

    def describe(self) -> list[str]:
        regions = sum(not isinstance(steps[0], NumPyCall) for steps in self._groups)
        lines = [f"{len(self._code)} native kernels in {regions} region{'' if regions == 1 else 's'}"]
        calls = [step for step in self._steps if isinstance(step, NumPyCall)]
        if in_numpy := dict.fromkeys([step.node.op._name for step in calls if not step.is_patch]):
            lines[0] += f", with {', '.join(in_numpy)} in NumPy"
        for step in self._steps:
            if isinstance(step, NumPyCall):
                lines.append(
                    f"  {'in place' if step.is_patch else 'NumPy'} {step.results[0].shape}: {step.node.op._name}"
                )
            else:
                lines += _described(step)
        return lines


def as_bytes(array: Array, buffer: Buffer) -> Array:
    """The memory of an array that holds a buffer. For a strided input, that includes the gaps."""
    flat = array.reshape(-1) if array.flags.c_contiguous else as_strided(array, (buffer.size,), (array.itemsize,))
    return flat.view(np.uint8)


def _typed(array: Array, value: Value) -> Array:
    """The array of a view as NumPy knows the value, which if complex has no axis for its parts."""
    return array.view(value.dtype)[..., 0] if value.dtype.kind == "c" else array


def _named(stmt: Statement) -> str:
    is_copy = isinstance(stmt.op, Cast) and stmt.inputs[0].dtype == stmt.result.dtype
    return "copy" if is_copy else stmt.op._name.lower()


class Region(NamedTuple):
    """Consecutive kernels that one call of the native runner executes."""

    run: Callable[[tuple[Array, ...]], int]
    schedule: Array
    is_parallel: bool

    def prepare(self, arrays: list[Array]) -> tuple[Array, ...]:
        if self.is_parallel:
            thread_pool.pool.wake()
        arrays[SCHEDULE] = self.schedule
        return tuple(arrays)

    def call(self, arrays: list[Array], log: UndoLog) -> int:
        if fault := self.run(self.prepare(arrays)):
            signals.raise_if_interrupted()
        return fault


def _described(step: Any, repeated: str = "") -> list[str]:
    if isinstance(step, Routine | Loop):
        if isinstance(step, Loop):
            repeated += f"{step.times} times " if not step.condition else "if chosen " if step.times else "repeatedly "
        elif not step.has_loops:
            repeated = f"{step.tasks} times "
        return [line for inner in step.steps for line in _described(inner, repeated)]
    if isinstance(step, Algorithm):
        name = step.op.name if isinstance(step.op, Gufunc) else getattr(step.op, "op", step.op)._name.lower()
        return [f"  native {repeated}{step.inputs[0].shape}: {name}"]
    return [f"  native {repeated}{step.shape}: {' '.join(map(_named, step.statements))}"]


def _calls_blas(step: Any) -> bool:
    inner = nested(step.steps) if isinstance(step, Routine) else [step]
    return any(isinstance(each, Algorithm) and isinstance(each.op, Gufunc) for each in inner)


def _polls(step: Step) -> bool:
    return isinstance(step, Routine) and step.polls


def _can_fail(step: Any) -> bool:
    if isinstance(step, Routine | Loop):
        return _polls(step) or any(map(_can_fail, step.steps))  # type: ignore[arg-type]
    if isinstance(step, Algorithm):
        return not isinstance(step.op, Sorting)
    return not isinstance(step, Kernel) or any(rules.can_fail(stmt.op, stmt.result.dtype) for stmt in step.body)
