"""Bodies, the graphs that loops and branches hold, and how their derivatives and batched forms are made."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

from ...autograd import tape
from ...autograd.modes import RECORDING, holding, without_autocast
from ...core.graph import Graph, Node, Value, as_tuple, names_in_shapes
from ...core.interpreter import interpret, run
from ...core.liveness import live_nodes
from ...core.op import Array, Spec
from ...ops.base.broadcasts import collapsed
from ...tensors.creation import asarray, zeros_like
from ...tensors.tensor import Tensor, differentiate, wrap
from ..staging import stage
from ..vmap import vmap
from ..vmap_levels import level_of

_BODIES = WeakValueDictionary[Any, Graph]()


def interned(graph: Graph) -> Graph:
    """The one graph with this structure, so that ops with equal bodies are equal. Nothing may change it from now on."""
    values = [*graph.inputs, *[x for node in graph.nodes for x in node.outputs]]
    if names_in_shapes(values):  # they belong to one graph
        return graph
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
        lambda *inputs: list(function(*inputs)), [Spec(x.shape, x.dtype) for x in specs]
    ).graph
    graph.nodes = live_nodes(graph, lambda node: keeps_checks and bool(node.op._effect))
    return interned(graph)


def runner(body: Graph) -> Callable[[Sequence[Array]], list[Array]]:
    """The function that runs a body, on arrays or tensors. With static shapes, it need not check those at each step."""
    if names_in_shapes(body.inputs):
        return lambda inputs: run(body, inputs)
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


def on_examples(body: Graph, inputs: Sequence[Array], mapped: Sequence[bool]) -> tuple[list[Array], list[bool]]:
    """Run a body under `vmap`. Gives its results, and which of them have a batch axis."""
    if not any(mapped):
        return run(body, inputs), [False] * len(body.outputs)
    flags: list[bool] = []

    def for_one(*inputs: Array) -> tuple[list[Array], list[Array]]:
        results = run(body, inputs)
        flags.extend([level_of(y) is not None for y in results])
        return [y if flag else None for y, flag in zip(results, flags)], [
            y if not flag else None for y, flag in zip(results, flags)
        ]

    batched, shared = vmap(for_one, tuple([0 if flag else None for flag in mapped]), (0, None))(*inputs)
    return [asarray(y if flag else x) for y, x, flag in zip(batched, shared, flags)], flags
