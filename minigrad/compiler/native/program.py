"""A graph compiled: regions of native code, with NumPy between them for the ops that have no native form."""

import ctypes
from collections.abc import Callable, Mapping
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from ...dtypes import int64
from ...graph.form import Graph, Node, Value
from ...graph.run import run_node
from ...op import Array, Primitive
from .. import memory
from ..fusion import Kernel, Step, fuse
from ..layout import lay_out
from . import machine, rules, threads
from .frame import ARENA, FIRST_FREE_SLOT, Frame, Place, check_object_layout, fault_flag
from .ir import Function, Module, Pointer, Reg
from .loops import elementwise_cost, emit_loops, is_immediate
from .matmul import emit_product, product_cost

check_object_layout()

_SHORT_CALL = 200_000  # cycles. Below this, letting go of the GIL could cost more than the call.


class NativeProgram:
    """A `Program` in native code.

    Inputs, outputs, constants and results of NumPy each have a slot in one list of arrays; all other
    buffers share the arena.
    """

    def __init__(self, graph: Graph, replaces: Mapping[int, Value | None]) -> None:
        self._graph, self._target = graph, machine.host()
        self._layout, nodes, outputs = lay_out(graph)
        self._steps = fuse(nodes, self._layout, outputs, rules.has_native_form)
        self._last_use = memory.last_uses(self._steps, self._layout)
        self.in_place = self._safe_in_place(outputs, replaces)
        self._place_buffers(outputs)
        self._compile()

    def _safe_in_place(self, outputs: list[Value], replaces: Mapping[int, Value | None]) -> set[int]:
        # State must not change before the last step that can fail.
        last_risk = max((at for at, step in enumerate(self._steps) if _can_fail(step)), default=-1)
        writers = {x: at for at, step in enumerate(self._steps) for x in step.outputs}
        safe = set()
        for number, old in replaces.items():
            new = outputs[number]
            at, last_use = writers[new], self._last_use.get(old, -1)  # type: ignore[arg-type]
            if at > last_risk and (
                old is None or memory.can_overwrite(self._steps[at], at, new, old, last_use, self._layout)
            ):
                safe.add(number)
        return safe

    def _place_buffers(self, outputs: list[Value]) -> None:
        self._outputs = set(outputs)
        constants = [x for x in self._last_use if x.is_constant and x.dtype != object]
        constants = [x for x in constants if not is_immediate(x) or self._is_viewed(x)]
        from_numpy = [x for step in self._steps if isinstance(step, Node) for x in step.outputs]
        from_numpy = [x for x in from_numpy if x not in self._outputs]
        slotted = [*constants, *from_numpy, *self._graph.inputs, *outputs]
        self._places = {x: Place(slot) for slot, x in enumerate(slotted, FIRST_FREE_SLOT)}
        offsets, size = memory.pack(
            [
                (x, at, self._last_use[x])
                for at, step in enumerate(self._steps)
                for x in step.outputs
                if x not in self._places
            ],
            start=memory.ALIGNMENT,  # after the fault flag
        )
        self._places |= {x: Place(ARENA, offset) for x, offset in offsets.items()}
        self._transient = set(from_numpy)
        raw = np.zeros(size + memory.ALIGNMENT, np.uint8)
        self._arena = raw[-raw.ctypes.data % memory.ALIGNMENT :]
        contents = [np.asarray(x.content, order="C") for x in constants]
        self.own_arrays = (self._arena, threads.pool.memory, *contents, *[None] * len(from_numpy))

    def _is_viewed(self, constant: Value) -> bool:
        return any(view.base is constant for view in self._layout.values())

    def _compile(self) -> None:
        module = Module()
        self._share_out: Function | None = None
        runs = [list(run) for _, run in groupby(self._steps, key=lambda s: isinstance(s, Kernel) or id(s))]
        entries = [self._emit_region(module, run) if isinstance(run[0], Kernel) else None for run in runs]
        self.source = str(module)
        self._library = machine.compiled(self.source, self._target) if module.functions else None
        self._stages: list[tuple[Callable[[Any], Any], list[int]]] = []
        done = 0
        for run_of_steps, entry in zip(runs, entries):
            began, done = done, done + len(run_of_steps)
            spent = [self._places[x].slot for x in self._transient if began <= self._last_use[x] < done]
            self._stages.append((self._stage(run_of_steps, entry), spent))
        is_one_call = len(runs) == 1 and entries[0] and not self._share_out
        self.run = self._stages[0][0] if is_one_call else self._run_stages

    def _stage(self, steps: list[Any], entry: Function | None) -> Any:
        if entry is None or self._library is None:
            return partial(self._run_in_numpy, steps[0])
        cycles = sum(product_cost(kernel) + elementwise_cost(kernel) for kernel in steps)
        return self._library.function(entry.name, ctypes.py_object, release_gil=cycles > _SHORT_CALL)

    def _emit_region(self, module: Module, kernels: list[Any]) -> Function:
        """A function of the arrays that runs the kernels, and returns 1 as soon as one finds a fault."""
        region = module.function("region", Pointer)
        (arrays,) = region.parameters
        scratch = threads.caller_scratch(arrays)
        fault_flag(arrays).store(region.constant(int64, 0))
        for kernel in kernels:
            code = module.function("kernel", Pointer, Reg, Pointer)
            frame, task = Frame(code.parameters[0], self._layout, self._places), code.parameters[1]
            if kernel.product:
                tasks = emit_product(kernel, frame, task, code.parameters[2], self._target)
            else:
                tasks = emit_loops(kernel, frame, task, self._target)
            if tasks > 1 and threads.task_count(product_cost(kernel) + elementwise_cost(kernel)) > 1:
                self._share_out = self._share_out or threads.emit_share_out(module, self._target)
                region.call(self._share_out, arrays, region.address(code), tasks)
            else:
                with region.loop(0, tasks) as number:
                    region.call(code, arrays, number, scratch)
            if _can_fail(kernel):
                with region.when(fault_flag(arrays).load() != 0):
                    region.leave(1)
        return region

    def _array(self, value: Value, arrays: list[Array]) -> Array:
        if value.is_constant:
            return value.content
        base, shape, strides, offset = self._layout[value]
        slot, start = self._places[base]
        size = value.dtype.itemsize
        memory_of = arrays[slot].reshape(-1).view(np.uint8)
        return np.ndarray(shape, value.dtype, memory_of, start + offset * size, [step * size for step in strides])

    def _run_in_numpy(self, node: Node, arrays: list[Array]) -> None:
        inputs = [self._array(x, arrays) for x in node.inputs]
        if not isinstance(node.op, Primitive):  # a user's op may keep what it is given, and buffers are reused
            inputs = [x.copy() if isinstance(x, np.ndarray) else x for x in inputs]
        for value, result in zip(node.outputs, run_node(node, inputs)):
            slot = self._places[value].slot
            if value in self._outputs:
                arrays[slot].reshape(value.shape)[...] = result
            else:
                arrays[slot] = np.asarray(result, order="C", copy=None if result.base is None else True)

    def _run_stages(self, given: tuple[Array, ...]) -> bool:
        arrays = list(given)
        for stage, spent in self._stages:
            if isinstance(stage, partial):
                stage(arrays)
            else:
                if self._share_out:
                    threads.pool.wake()
                if stage(tuple(arrays)):
                    return True
            for slot in spent:
                arrays[slot] = None
        return False

    def describe(self) -> list[str]:
        kernels = sum(isinstance(step, Kernel) for step in self._steps)
        regions = sum(not isinstance(stage, partial) for stage, _ in self._stages)
        lines = [f"{kernels} native kernels in {regions} region{'s' * (regions != 1)}"]
        for step in self._steps:
            if isinstance(step, Kernel):
                lines.append(f"  native {step.shape}: {' '.join(node.op._name for node in step.nodes)}")
            else:
                lines.append(f"  NumPy {step.outputs[0].shape}: {step.op._name}")
        return lines


def _can_fail(step: Step) -> bool:
    return isinstance(step, Node) or any(type(node.op) in rules.FAULTS for node in step.body)
