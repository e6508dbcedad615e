"""What all kernels share: the calling convention, and the elementwise body on one SIMD vector at a time."""

from collections.abc import Sequence
from typing import Any

from ...core.dtypes import int64
from ...ops.elementwise.arithmetic import FloorDivide, Power, Remainder
from ...ops.elementwise.family import Inexact
from ..schedule.fusion import Kernel
from ..schedule.plan import Gather
from ..schedule.views import View
from . import rules
from .ir import Function, Module, Pointer, Reg, vector_of
from .machine import Target
from .thread_pool import OPERANDS

_HEAVY = Inexact | Power | FloorDivide | Remainder  # a quotient, a root or a polynomial


class Frame:
    """A kernel's function. It gets the addresses of its operands, the number of a task and scratch space.

    It returns 1 if it meets a value that an op refuses. Since it knows no buffer, kernels that do the same share it.
    """

    def __init__(self, module: Module) -> None:
        self.code = Function(module, Pointer, Reg, Pointer)
        self._addresses, self.task, self.scratch = self.code.parameters
        self.operands: list[View] = []

    @property
    def pool(self) -> Pointer:
        """The thread pool's memory, if it is the runner that has called this."""
        pool: Pointer = self._addresses.to(int64) + -OPERANDS
        return pool

    def address(self, x: View) -> Pointer:
        self.operands.append(x)
        pointer: Pointer = (self._addresses + 8 * (len(self.operands) - 1)).follow(x.dtype)
        return pointer


class Body:
    """The elementwise statements of a kernel, and pointers to its operands."""

    def __init__(self, kernel: Kernel, frame: Frame) -> None:
        self.kernel, self.code = kernel, frame.code
        self.operands = [x for x in dict.fromkeys([*kernel.loaded, *kernel.results]) if not x.is_immediate]
        self.start = [frame.address(x) for x in self.operands]

    def emit(self, at: Sequence[Pointer], strides: Sequence[int], lanes: int, given: dict[View, Reg]) -> "Elements":
        """Load, compute and store `lanes` elements, which start `at` a pointer for each operand."""
        known = Elements(self.code, dict(zip(self.operands, zip(at, strides))), lanes)
        known.update(given)
        for op, inputs, result, _ in self.kernel.body:
            if isinstance(op, Gather):
                value = known.gathered(inputs[0], known[inputs[1]])
            elif type(op) in rules.CHECKED:
                fault, value = rules.CHECKED[type(op)](op, *[known[x] for x in inputs])
                with self.code.when(fault.any()):
                    self.code.ret(1)
            else:
                value = rules.ELEMENTWISE[type(op)](*[known[x] for x in inputs])
            known[result] = value.astype(result.dtype)
        for fold in self.kernel.folds:  # loaded now, since a result may be stored over them
            known.update({x: known[x] for x in fold.inputs})
        for x in self.kernel.stored:
            pointer, stride = known.places[x]
            pointer.store(known[x].splat(lanes), stride)
        return known


class Elements(dict[View, Reg]):
    """The register of each view, loaded on first use. It is a scalar if all lanes would be the same."""

    def __init__(self, code: Function, places: dict[View, tuple[Pointer, int]], lanes: int) -> None:
        self.code, self.places, self.lanes = code, places, lanes

    def __missing__(self, x: View) -> Reg:
        if x.is_immediate:
            return self.code.constant(x.dtype, x.buffer.content.reshape(()))
        pointer, stride = self.places[x]
        return self.setdefault(x, pointer.load(self.lanes, stride))

    def gathered(self, table: View, offsets: Reg) -> Any:
        if table.is_immediate:
            return self[table]
        pointer, stride = self.places[table]
        if offsets.lanes == 1:
            return (pointer + offsets).load(self.lanes, stride)
        return vector_of([(pointer + lane * stride + offsets.lane(lane)).load() for lane in range(self.lanes)])


def lanes_for(kernel: Kernel, target: Target) -> int:
    """The SIMD width: two registers of the kernel's narrowest float, or else of 32-bit integers."""
    sizes = [x.dtype.itemsize for stmt in kernel.statements for x in (*stmt.inputs, stmt.result) if x.dtype.kind == "f"]
    return 2 * target.vector_bytes // min(sizes, default=4)


def elementwise_cost(kernel: Kernel) -> float:
    """The estimated time of a kernel apart from its matmul, in cycles."""
    heavy = sum(isinstance(stmt.op, _HEAVY) for stmt in kernel.body)
    return kernel.size * (len(kernel.statements) + len(kernel.inputs) + len(kernel.results) + 8 * heavy) / 12
