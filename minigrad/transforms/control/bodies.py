"""Bodies, the graphs that loops and branches hold, and how their derivatives and batched forms are made."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

from ...autograd import tape
from ...autograd.modes import RECORDING, holding, without_autocast
from ...core.graph import Graph, Node, Value, as_tuple
from ...core.interpreter import interpret
from ...core.liveness import live_nodes
from ...core.op import Array, Spec
from ...core.sizes import DYNAMIC_GRAPHS, HoldsSizes, Size, names_in, sizes_in
from ...ops.base.broadcasts import collapsed
from ...tensors.creation import asarray, zeros_like
from ...tensors.tensor import Tensor, differentiate, wrap
from ..forward import jvp
from ..staging import Staging, Subgraph, stage
from ..vmap import vmap
from ..vmap_levels import level_of

_BODIES = WeakValueDictionary[Any, Graph]()


class Body(Subgraph, HoldsSizes):
    """Its dynamic sizes are those of the graph around it, which gives them numbers as it does in any other setting."""

    @cached_property
    def sizes(self) -> tuple[Size, ...]:
        shapes = [x.shape for x in (*self.inputs, *[y for node in self.nodes for y in node.outputs])]
        found = sizes_in((*shapes, *[node.op._settings for node in self.nodes if not node.op._is_custom]))
        return tuple({name: Size(name, size.scope) for size in found for name in names_in(size)}.values())

    def with_sizes(self, change: Callable[[Any], Any]) -> "Body":
        if not self.sizes:
            return self

        def add(node: Node, inputs: list[Value]) -> Any:
            op = type(node.op)(*change(node.op._settings)) if node.size_names else node.op
            return body.add(op, inputs, tuple([Spec(change(y.shape), y.dtype) for y in node.outputs]))

        body = Body()
        body.inputs = [Value(body, Spec(change(x.shape), x.dtype)) for x in self.inputs]
        body.outputs = interpret(self, body.inputs, add, lambda constant: constant)
        return body


def interned(graph: Graph) -> Graph:
    """The one graph with this structure, so that ops with equal bodies are equal. Nothing may change it from now on."""
    if DYNAMIC_GRAPHS and (body := Body(graph.inputs, graph.nodes, graph.outputs)).sizes:  # they belong to one graph
        return body
    values = [*graph.inputs, *[x for node in graph.nodes for x in node.outputs]]
    numbers = {x: number for number, x in enumerate(values)}

    def key(x: Value) -> Any:
        return (
            numbers[x]
            if x in numbers
            else (x.shape, x.dtype, collapsed(x.content).shape, collapsed(x.content).tobytes())
        )

    nodes = [(repr(node.op), *map(key, node.inputs)) for node in graph.nodes]
    inputs = tuple([(x.shape, x.dtype) for x in graph.inputs])
    return _BODIES.setdefault((inputs, *nodes, tuple(map(key, graph.outputs))), graph)


def body_of(function: Callable[..., Sequence[Array]], specs: Sequence[Any], *, keeps_checks: bool = True) -> Graph:
    """The body that computes a function of other bodies. If it only repeats their work, it needs no checks."""
    graph = without_autocast(stage)(
        lambda *inputs: list(function(*inputs)), [Spec(x.shape, x.dtype) for x in specs], Staging(Body())
    ).graph
    graph.nodes = live_nodes(graph, lambda node: keeps_checks and bool(node.op._effect))
    return interned(graph)


def runner(body: Graph) -> Callable[[Sequence[Array]], list[Array]]:
    """The function that runs a body, on arrays or tensors. It need not check their shapes at each step."""
    return lambda inputs: interpret(body, inputs, _applied)


def _applied(node: Node, operands: list[Array]) -> Sequence[Array]:
    return as_tuple(node.op(*operands))


def pulled_back(
    function: Callable[[Sequence[Array]], Sequence[Array]],
    inputs: Sequence[Tensor],
    wanted: Sequence[int],
    cotangents: Mapping[int, Tensor],
    totals: Mapping[int, Tensor] = {},
) -> dict[int, Tensor]:
    """The gradients of the `wanted` inputs, given those of some results. Each starts from its total so far, if any."""
    create_graph = RECORDING.get()  # so that kinks are marked for a second derivative
    with holding(RECORDING, True):
        given = [_variable(x) if at in wanted else x for at, x in enumerate(inputs)]
        results = function(given)
    pairs = [(given[at], total) for at, total in totals.items()]
    pairs += [(results[at], _variable(grad)) for at, grad in cotangents.items() if isinstance(results[at], Tensor)]
    edges: dict[int, Any] = {at: given[at]._edge for at in wanted}
    found = differentiate([y for y, _ in pairs], [grad for _, grad in pairs], {*edges.values()}, False, create_graph)
    return {at: found[edge] if edge in found else zeros_like(inputs[at]) for at, edge in edges.items()}


def _variable(x: Tensor) -> Tensor:
    return wrap(x._read(), (tape.Node(), 0))


def with_tangents(body: Graph, moving: Sequence[bool], moved: Sequence[bool]) -> Callable[..., list[Array]]:
    """A body in forward mode. Each input that is `moving`, and each result that is `moved`, has its tangent next."""

    def on_pairs(*operands: Array) -> list[Array]:
        rest = iter(operands)
        primals, tangents = zip(*[(next(rest), next(rest) if flag else None) for flag in moving])
        results, pushed = jvp(lambda *inputs: runner(body)(inputs), primals, tangents)
        return [x for y, t, flag in zip(results, pushed, moved) for x in (y, t)[: 1 + flag]]

    return on_pairs


def on_examples(body: Graph, inputs: Sequence[Array], mapped: Sequence[bool]) -> tuple[list[Array], list[bool]]:
    """Run a body under `vmap`. Gives its results, and which of them have a batch axis."""
    if not any(mapped):
        return runner(body)(inputs), [False] * len(body.outputs)
    flags: list[bool] = []

    def for_one(*inputs: Array) -> tuple[list[Array], list[Array]]:
        results = runner(body)(inputs)
        flags.extend([level_of(y) is not None for y in results])
        return [y if flag else None for y, flag in zip(results, flags)], [
            y if not flag else None for y, flag in zip(results, flags)
        ]

    batched, shared = vmap(for_one, tuple([0 if flag else None for flag in mapped]), (0, None))(*inputs)
    return [asarray(y if flag else x) for y, x, flag in zip(batched, shared, flags)], flags
