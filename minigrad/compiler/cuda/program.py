"""Running a trace on a GPU: as CUDA graphs, with the ops that cannot be captured run between them.

CuPy refuses to capture cuBLAS, so matrix products are among those, as is whatever waits for the device or runs on
the host. A graph holds addresses, so every value has a buffer that is the same on each run.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Any

from ...core.devices import CPU, cupy, faults_into, library, make_current
from ...core.graph import Graph, Node, Value
from ...core.interpreter import interpret, run, run_node
from ...core.op import Array, Effect
from ...ops.arrays.search import Distinct
from ...ops.arrays.sorting import Argsort
from ...ops.base.call import Call
from ...passes.outlining import outline

_SORTING = (Argsort, Distinct)  # Thrust waits for the device in C++, where CuPy cannot refuse it in time


def empty(value: Value) -> Array:
    return library(value.device).empty(value.shape, value.dtype)


def _copy(rooms: Sequence[Array], arrays: Sequence[Array]) -> None:
    for room, array in zip(rooms, arrays):
        make_current([room])
        room[...] = array


class _Recorder:
    """Captures ops on one GPU. Their memory is its own, and is not given back for as long as it lives."""

    def __init__(self, device: str) -> None:
        self.device, cuda, blocks = device, library(device).cuda, []

        def reserve(size: int) -> Any:
            blocks.append(cuda.MemoryPointer(cuda.Memory(size), 0))
            return blocks[-1]

        self._stream, self._pool = cuda.Stream(non_blocking=True), cuda.MemoryPool(reserve)
        self.fault = cupy().zeros((), bool)

    def capture(self, work: Callable[[], object]) -> Any:
        """The CUDA graph of `work`, which computes nothing now. `RuntimeError` if CuPy refuses."""
        with library(self.device).cuda.using_allocator(self._pool.malloc), self._stream, faults_into(self.fault):
            self._stream.begin_capture()
            try:
                work()
            finally:
                graph = self._stream.end_capture()
        return graph

    def can_capture(self, node: Node, inputs: Sequence[Array]) -> bool:
        devices = {x.device for x in (*node.inputs, *node.outputs) if not x.is_constant}
        if devices == {self.device} and node.op._effect < Effect.EXTERNAL and not isinstance(node.op, _SORTING):
            with suppress(RuntimeError):
                self.capture(partial(run_node, node, inputs))
                return True
        return False

    def launch(self, graph: Any) -> None:
        library(self.device)
        graph.launch()


def _phases(nodes: Sequence[Node], captured: set[Node]) -> Iterator[list[Node]]:
    """The nodes in as few runs as may be, each either captured or not. Ops with effects wait for all before them."""
    ready: dict[Value, int] = {}
    phases: dict[Node, int] = {}
    for node in nodes:
        is_free = node.op._effect < Effect.EXTERNAL
        phase = max([ready.get(x, 0) for x in node.inputs] if is_free else phases.values(), default=0)
        phases[node] = phase + (phase % 2 != (node in captured))
        ready.update(dict.fromkeys(node.outputs, phases[node]))
    return (list(run) for _, run in groupby(sorted(nodes, key=phases.__getitem__), phases.__getitem__))


class CudaProgram:
    """Its first run goes op by op, which has CuPy compile the kernels, and shows which ops can be captured."""

    finish = None

    def __init__(self, graph: Graph, replaces: Mapping[int, Value | None]) -> None:
        self._graph = graph
        self.own_arrays: tuple[Array, ...] = ()
        self.in_place: set[int] = set()
        self._recorder = _Recorder(next(x.device for x in _values(graph) if x.device != CPU))
        self._inputs = [empty(x) for x in graph.inputs]
        self._outputs: list[Array] = []
        self._steps: list[Callable[[], object]] | None = None
        self._obstacle: str | None = None  # why it keeps going op by op
        self._captured: set[Node] = set()
        self._launches = 0

    def start(self, arrays: tuple[Array, ...]) -> tuple[Array, ...] | None:
        rooms = arrays[len(self._inputs) :]
        _copy(self._inputs, arrays)
        if self._steps is None:
            _copy(rooms, self._run_op_by_op())
            try:
                if not self._obstacle:
                    self._steps = self._record()
            except (RuntimeError, MemoryError) as error:
                self._obstacle = f"{type(error).__name__}: {error}"
            return arrays
        _copy([self._recorder.fault], [False])
        try:
            for step in self._steps:
                step()
            self._stop_at_fault()
        except _Fault:
            return None
        _copy(rooms, self._outputs)
        return arrays

    def _stop_at_fault(self) -> None:
        if self._recorder.fault:
            raise _Fault

    def _run_op_by_op(self) -> list[Array]:
        def apply(node: Node, inputs: list[Array]) -> Sequence[Array]:
            results = run_node(node, inputs)
            if not self._obstacle and self._recorder.can_capture(node, inputs):
                self._captured.add(node)
            return results

        return interpret(self._graph, self._inputs, apply)

    def _record(self) -> list[Callable[[], object]]:
        steps: list[Callable[[], object]] = []

        def apply(node: Node, inputs: list[Array]) -> Sequence[Array]:
            if isinstance(op := node.op, Call) and op in calls:
                results: list[Array] = []
                captured = self._recorder.capture(lambda: results.extend(run(op.graph, inputs)))
                steps.append(partial(self._recorder.launch, captured))
                self._launches += 1
                return results
            rooms = [empty(x) for x in node.outputs]
            steps.extend([self._stop_at_fault] if node.op._effect is Effect.EXTERNAL else [])
            steps.append(partial(_run_into, rooms, node, inputs))
            return rooms

        graph = self._graph
        phases = [(phase[0] in self._captured, phase) for phase in _phases(graph.nodes, self._captured)]
        outlined, calls = outline(graph, phases)
        self._outputs = interpret(outlined, self._inputs, apply)
        return steps

    def describe(self) -> list[str]:
        nodes, device = self._graph.nodes, self._recorder.device
        if self._steps is None:
            return [f"{len(nodes)} ops on {device}, one by one: {self._obstacle or 'no call has succeeded yet'}"]
        lines = [f"{self._launches} CUDA graph{'s' * (self._launches != 1)} of {len(self._captured)} ops on {device}"]
        for where, is_there in (("on the host", CPU.__eq__), ("not captured", CPU.__ne__)):
            names = Counter(n.op._name for n in nodes if n not in self._captured and is_there(n.outputs[0].device))
            lines += [f"{where}: " + ", ".join(f"{count} {name}" for name, count in names.items())] * bool(names)
        return lines


class _Fault(Exception):
    """A captured op has met a value that it refuses."""


def _run_into(rooms: Sequence[Array], node: Node, inputs: Sequence[Array]) -> None:
    _copy(rooms, run_node(node, inputs))


def _values(graph: Graph) -> Iterator[Value]:
    yield from (*graph.inputs, *graph.outputs)
    yield from (x for node in graph.nodes for x in node.outputs)


def uses_gpu(graph: Graph) -> bool:
    return any(x.device != CPU for x in _values(graph))
