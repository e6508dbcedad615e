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
from ...core.op import Array, Effect, Op
from ...ops.arrays.fourier import Fft
from ...ops.arrays.search import Distinct
from ...ops.arrays.sorting import Argsort
from ...ops.base.call import Call
from ...passes.outlining import outline


def _is_unsafe(op: Op) -> bool:
    """Whether an op must not be captured, though CuPy would not refuse it.

    Thrust's sort waits for the device in C++. An FFT's plan and work area are freed once CuPy's cache drops them.
    """
    inner = [node.op for setting in op._settings if isinstance(setting, Graph) for node in setting.nodes]
    return op._effect is Effect.EXTERNAL or isinstance(op, Argsort | Distinct | Fft) or any(map(_is_unsafe, inner))


def empty(value: Value) -> Array:
    return library(value.device).empty(value.shape, value.dtype)


def _copy(buffers: Sequence[Array], arrays: Sequence[Array]) -> None:
    for buffer, array in zip(buffers, arrays):
        make_current([buffer])
        buffer[...] = array


class _Recorder:
    """Stream capture on one GPU, with a private memory pool that lives as long as the recorder."""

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
        if devices == {self.device} and not _is_unsafe(node.op):
            with suppress(RuntimeError):
                self.capture(partial(run_node, node, inputs))
                return True
        return False

    def launch(self, graph: Any) -> None:
        library(self.device)
        graph.launch()


def _phases(nodes: Sequence[Node], captured: set[Node]) -> Iterator[list[Node]]:
    """Partition nodes into few phases, each captured or not. An op with side effects waits for all before it."""
    ready: dict[Value, int] = {}
    phases: dict[Node, int] = {}
    for node in nodes:
        is_free = node.op._effect < Effect.EXTERNAL
        phase = max([ready.get(x, 0) for x in node.inputs] if is_free else phases.values(), default=0)
        phases[node] = phase + (phase % 2 != (node in captured))
        ready.update(dict.fromkeys(node.outputs, phases[node]))
    return (list(run) for _, run in groupby(sorted(nodes, key=phases.__getitem__), phases.__getitem__))


class CudaProgram:
    """A `Program` on a GPU. The first run goes op by op, to compile CuPy's kernels and find what can be captured."""

    finish = None

    def __init__(self, graph: Graph, replaces: Mapping[int, Value | None]) -> None:
        self._graph = graph
        self.own_arrays: list[Array] = []
        self.in_place = self.patched = set[int]()
        self._recorder = _Recorder(next(x.device for x in _values(graph) if x.device != CPU))
        self._inputs = [empty(x) for x in graph.inputs]
        self._outputs: list[Array] = []
        self._steps: list[Callable[[], object]] | None = None
        self._fallback_reason: str | None = None  # why it runs op by op
        self._captured: set[Node] = set()
        self._launches = 0

    def start(self, arrays: tuple[Array, ...]) -> tuple[Array, ...] | None:
        buffers = arrays[len(self._inputs) :]
        _copy(self._inputs, arrays)
        if self._steps is None:
            _copy(buffers, self._run_op_by_op())
            try:
                if not self._fallback_reason:
                    self._steps = self._record()
            except (RuntimeError, MemoryError) as error:
                self._fallback_reason = f"{type(error).__name__}: {error}"
            return arrays
        _copy([self._recorder.fault], [False])
        try:
            for step in self._steps:
                step()
            self._stop_at_fault()
        except _Fault:
            return None
        _copy(buffers, self._outputs)
        return arrays

    def _stop_at_fault(self) -> None:
        if self._recorder.fault:
            raise _Fault

    def _run_op_by_op(self) -> list[Array]:
        def apply(node: Node, inputs: list[Array]) -> Sequence[Array]:
            results = run_node(node, inputs)
            if not self._fallback_reason and self._recorder.can_capture(node, inputs):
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
            buffers = [empty(x) for x in node.outputs]
            if node.op._effect is Effect.EXTERNAL:
                steps.append(self._stop_at_fault)
            steps.append(lambda: _copy(buffers, run_node(node, inputs)))
            return buffers

        graph = self._graph
        phases = [(phase[0] in self._captured, phase) for phase in _phases(graph.nodes, self._captured)]
        outlined, calls = outline(graph, phases)
        self._outputs = interpret(outlined, self._inputs, apply)
        return steps

    def describe(self) -> list[str]:
        nodes, device = self._graph.nodes, self._recorder.device
        if self._steps is None:
            return [f"{len(nodes)} ops on {device}, one by one: {self._fallback_reason or 'no call has succeeded yet'}"]
        graphs = "graph" if self._launches == 1 else "graphs"
        lines = [f"{self._launches} CUDA {graphs} of {len(self._captured)} ops on {device}"]
        for where, is_there in (("on the host", CPU.__eq__), ("not captured", CPU.__ne__)):
            names = Counter(n.op._name for n in nodes if n not in self._captured and is_there(n.outputs[0].device))
            if names:
                lines.append(f"{where}: " + ", ".join(f"{count} {name}" for name, count in names.items()))
        return lines


class _Fault(Exception):
    """A captured op has met a value that it refuses."""


def _values(graph: Graph) -> Iterator[Value]:
    yield from (*graph.inputs, *graph.outputs)
    yield from (x for node in graph.nodes for x in node.outputs)


def uses_gpu(graph: Graph) -> bool:
    return any(x.device != CPU for x in _values(graph))
