"""Passes on loops and branches, for the compiler: merging, removing dead results, and loop-invariant code motion."""

from collections.abc import Collection, Sequence
from itertools import compress
from typing import Any

from ..core.graph import Graph, Node, Value
from ..core.interpreter import rewrite, run
from ..core.op import Effect, Spec
from ..transforms.control.bodies import interned
from ..transforms.control.ops import Cond, Control, Scan, While
from ..transforms.staging import stage
from .common_subexpressions import eliminate_common_subexpressions
from .decomposition import decompose
from .identities import drop_identities


def optimize_loops(graph: Graph) -> None:
    """Run all three passes, on a graph with static shapes. The bodies of its ops are replaced, never changed."""
    if any(isinstance(node.op, Control) for node in graph.nodes):
        _merge(graph, {})
        _prune(graph)
        _hoist(graph)


def _merge(graph: Graph, simplified: dict[Any, Graph]) -> None:
    """Simplify the bodies, and have each scan stack its carries. So it equals the one that its backward pass runs."""

    def simplify(body: Graph, specs: Sequence[Spec], known: dict[int, Any]) -> Graph:
        if (
            key := (body, *[x.shape for x in specs], *[(at, x.tobytes()) for at, x in known.items()])
        ) not in simplified:
            new = stage(lambda *inputs: run(body, inputs), [Spec(x.shape, x.dtype) for x in specs]).graph
            numbers = {new.inputs[at]: new.constant(x) for at, x in known.items()}
            new.nodes = [node._replace(inputs=tuple([numbers.get(x, x) for x in node.inputs])) for node in new.nodes]
            decompose(new)
            drop_identities(new)
            _merge(new, simplified)
            simplified[key] = interned(new)
        return simplified[key]

    def extended(node: Node) -> Sequence[Value] | None:
        op, inputs, outputs = node
        if not isinstance(op, Control):
            return None
        specs, first = op.given(inputs), op.carries + getattr(op, "sequences", 0)
        numbers = {at: x for at, x in enumerate(inputs[op._first :]) if at >= first and x.is_constant and not x.shape}
        known = {at: x.content for at, x in numbers.items()}
        op = (op.with_history() if isinstance(op, Scan) else op).with_bodies(lambda body: simplify(body, specs, known))
        return graph.add(op, inputs, op.infer(*inputs))[: len(outputs)]  # type: ignore[no-any-return]

    rewrite(graph, extended)
    eliminate_common_subexpressions(graph)


def _liveness(graph: Graph, outputs: Collection[Value]) -> tuple[list[tuple[Node, list[bool], list[bool]]], set[Value]]:
    """The nodes that are needed, each with which of its operands and results are; and all the values that are."""
    needed, live = set(outputs), []
    for node in reversed(graph.nodes):
        op, inputs, results = node
        reads, gives = [True] * len(inputs), [y in needed for y in results]
        if any(gives) or op._effect:
            if isinstance(op, Control):
                reads, gives = _needs(op, gives)
            needed.update(compress(inputs, reads))
            live.append((node, reads, gives))
    return live[::-1], needed


def _needs(op: Control, used: list[bool]) -> tuple[list[bool], list[bool]]:
    """Which operands and results an op has to keep. A carry that any step needs is both."""
    gives = used.copy()
    gives[-1 if isinstance(op, While) else 0] |= isinstance(op, While) or not any(used)
    while True:
        each = [(body.inputs, _liveness(body, list(compress(body.outputs, gives)))[1]) for body in op.bodies]
        reads = [any(flags) for flags in zip(*[[x in needed for x in inputs] for inputs, needed in each])]
        carried = list(map(max, reads[: op.carries], gives))
        if carried == gives[: op.carries]:
            return [*[True] * op._first, *carried, *reads[op.carries :]], gives
        gives[: op.carries] = carried


def _prune(graph: Graph) -> None:
    """Dead code elimination that looks into bodies, and drops the carries, sequences and stacks that nothing needs."""
    graph.nodes = [_pruned(*each) for each in _liveness(graph, graph.outputs)[0]]


def _pruned(node: Node, reads: list[bool], gives: list[bool]) -> Node:
    op, inputs, outputs = node
    if not isinstance(op, Control):
        return node

    def pruned(body: Graph) -> Graph:
        body = Graph(compress(body.inputs, reads[op._first :]), body.nodes, compress(body.outputs, gives))
        _prune(body)
        return body

    counts = {}
    if isinstance(op, Scan):
        carries, sequences, _ = map(sum, op.split(reads))
        counts = {"carries": carries, "sequences": sequences, "length": None if sequences else op.steps(inputs)}
    return Node(op.with_bodies(pruned, **counts), tuple(compress(inputs, reads)), tuple(compress(outputs, gives)))


def _hoist(graph: Graph) -> None:
    """Compute before a loop what is the same in each of its steps."""

    def inner_first(body: Graph) -> Graph:
        _hoist(body)
        return body

    def hoisted(node: Node) -> Sequence[Value] | None:
        op, inputs, outputs = node
        if not isinstance(op, Control):
            return None
        op = op.with_bodies(inner_first)
        if isinstance(op, Cond) or (isinstance(op, Scan) and not op.steps(inputs)):
            return graph.add(op, inputs, outputs)  # type: ignore[no-any-return]
        body, first = op.body, op.carries + getattr(op, "sequences", 0)
        outside, kept = dict(zip(body.inputs[first:], inputs[first:])), []
        for each in body.nodes:
            may_move = not each.op._effect or (isinstance(op, Scan) and each.op._effect is Effect.MAY_FAIL)
            if may_move and all(x in outside or x.is_constant for x in each.inputs):
                operands = [outside.get(x) or graph.constant(x.content) for x in each.inputs]
                outside.update(zip(each.outputs, graph.add(each.op, operands, each.outputs)))
            else:
                kept.append(each)
        used = {*body.outputs, *[x for each in kept for x in each.inputs]}
        outside = {inner: outer for inner, outer in outside.items() if inner in used}
        op = op._with(body=Graph([*body.inputs[:first], *outside], kept, body.outputs))
        return graph.add(op, [*inputs[:first], *outside.values()], outputs)  # type: ignore[no-any-return]

    rewrite(graph, hoisted)
