"""`stage`: turning a function into a graph, by running it on symbolic tensors."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..autograd import tape
from ..autograd.modes import holding
from ..core import pytree
from ..core.errors import user_line
from ..core.graph import Graph, Value, names_in_shapes
from ..core.op import Array, Op
from ..core.sizes import DYNAMIC_GRAPHS, STAGED, Size, names_in, sizes_in
from ..ops.arrays.shape import BroadcastTo
from ..tensors.tensor import Tensor, wrap
from ..tensors.transactions import Transaction


class Subgraph(Graph):
    """The graph of a function that is staged for another. Ops on dynamic sizes join it, and not their own graph."""

    def tensor(self, op: Op) -> Tensor:
        return wrap(self.apply(op, ()))


class Recorder(Transaction):
    """A trace that builds a graph. No enclosing trace sees the ops, and the tape from before it is out of reach."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(None)
        self.graph = graph

    def before_write(self, tensor: Tensor) -> None:
        if not self.made(tensor):
            tensor._is_state = True  # so that other threads wait, and do not see what is to be undone
        super().before_write(tensor)

    def before_change(self, tensor: Tensor, what: str) -> None:
        super().before_change(tensor, what)
        if what == "the hooks" and not self.made(tensor) and tensor._edge and tensor._edge[0].time < self.start:
            self.refuse(f"it registers a hook on, or retains the gradient of, an outside tensor at {user_line()}")

    def before_backward(self, node: tape.Node) -> None:
        if node.time < self.start:
            self.refuse(f"the backward pass at {user_line()} goes through ops that were recorded before the call")


class Staging(Recorder):
    """The trace of `stage`. Symbolic values add the nodes themselves, so it only captures the outside tensors."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.captured: dict[Tensor, Array] = {}

    def builds_graph(self, steps: float = math.inf) -> bool:
        return True

    def runs_python(self) -> bool:
        return False

    def capture(self, tensor: Tensor) -> Array:
        """The placeholder for an outside tensor: one more input of the graph."""
        self.graph.inputs.append(value := Value(self.graph, tensor._data))
        return value

    def read(self, tensor: Tensor) -> Array:
        if not (held := self.hold(tensor)) or held.written:
            return tensor._data
        if tensor not in self.captured:
            self.captured[tensor] = self.capture(tensor)
        return self.captured[tensor]

    def escape(self, tensor: Tensor, how: str) -> None:
        if isinstance(self.read(tensor), Value):
            self.refuse(f"{how} at {user_line()} needs a value that is not known until the graph runs")

    def refuse(self, reason: str) -> None:
        raise TypeError(f"a graph cannot capture this function: {reason}")

    def pull(self, source: Callable[[], tuple[float, ...]]) -> Any:
        self.refuse(f"it steps an optimizer at {user_line()}; return the gradients instead")


def _captured_sizes(graph: Graph) -> list[Tensor]:
    """For each dynamic size that the ops use and no input's shape gives, a tensor of that length."""
    used = sizes_in(tuple([node.op._settings for node in graph.nodes if node.size_names]))
    scopes = {name: size.scope for size in used if size.scope for name in names_in(size)}
    given = set(names_in_shapes(graph.inputs))
    shapes: list[Any] = [(Size(name, scope),) for name, scope in scopes.items() if name not in given]
    return [wrap(BroadcastTo(shape)(np.asarray(False))) for shape in shapes]


class Staged(NamedTuple):
    graph: Graph  # its inputs are the arguments and then the `captured`; its outputs are the leaves of the result
    captured: list[Tensor]  # the outside tensors that the function read, and any that stand for outside sizes
    written: dict[Tensor, Value]  # those that it wrote, with their last values
    structure: pytree.Structure  # of the result


def stage(function: Callable[..., Any], specs: Sequence[Any], trace: Staging | None = None) -> Staged:
    """The graph of `function`, for arguments with these shapes and types. It computes and changes nothing.

    It works inside any other trace, whose tensors it captures like all from outside. A `trace` of the caller's can
    bring its own kind of graph, whose values may be among the `specs`, and its own way to capture.
    """
    trace = trace or Staging(Subgraph())
    graph = trace.graph
    graph.inputs = [x if isinstance(x, Value) and x.graph is graph else Value(graph, x) for x in specs]
    with holding(STAGED, graph if isinstance(graph, Subgraph) else None), trace.undone():
        leaves, structure = pytree.flatten(function(*map(wrap, graph.inputs.copy())))
        graph.outputs = [graph.value_of(y._read() if isinstance(y, Tensor) else y) for y in leaves]
        written = {tensor: graph.value_of(tensor._data) for tensor, held in trace.held.items() if held.written}
        captured = list(trace.captured)
    sizes = _captured_sizes(graph) if DYNAMIC_GRAPHS and type(graph) is Subgraph else []
    graph.inputs += [Value(graph, x._data) for x in sizes]
    return Staged(graph, captured + sizes, written, structure)
