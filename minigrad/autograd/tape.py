"""The tape, and the backward walk over it. Nothing here recurses, and no node is part of a cycle."""

from collections.abc import Callable, Collection, Iterable
from heapq import heappop, heappush
from itertools import count
from types import FunctionType
from typing import Any, TypeAlias

from ..op import Array, Op, Primitive, Spec
from ..ops.elementwise import Elementwise, drop_unused
from ..ops.index import Erased, Patch
from ..ops.operands import cast
from ..ops.reduce import sum_to
from .accumulator import Accumulator
from .custom import custom_backward
from .mode import RECORDING, TRACE

Edge: TypeAlias = tuple["Node", int]  # a node, and which of its results
# Turns what a node saved into what its rule should compute with: a tensor with that history.
Lift: TypeAlias = Callable[[Array, Edge | None], Array]

clock = count()


class Node:
    """One use of an op, with the values that its backward rule reads; without an op, a leaf."""

    __slots__ = ("time", "op", "parents", "inputs", "out", "results", "hooks", "keepers", "__weakref__")

    def __init__(
        self, op: Op | None = None, parents: tuple[Edge | None, ...] = (), inputs: Any = (), out: Any = None
    ) -> None:
        self.time = next(clock)
        self.op = op
        self.parents = parents  # for each input, where its gradient goes
        self.inputs = inputs  # None once a backward pass has freed the node
        self.out = out
        self.results = len(out) if type(out) is tuple else 1
        self.hooks: tuple[tuple[int, Callable[[Array], Array]], ...] = ()
        self.keepers: dict[int, Callable[[], Any]] | None = None  # weakly, the tensors that want a `.grad`


def backpropagate(
    seeds: Iterable[tuple[Edge, Array]], targets: Collection[Edge] | None, *, retain: bool, lift: Lift | None
) -> dict[Edge, Array]:
    """The gradients at `targets`, or by default at every result that has a keeper.

    A node is younger than its parents, so going by age visits it after all that feed its gradient.
    """
    pending: dict[Node, list[Accumulator | None]] = {}
    queue: list[tuple[int, Node]] = []
    found: dict[Edge, Array] = {}
    seeds = list(seeds)
    useful = None if targets is None else _leading_to(targets, [edge[0] for edge, _ in seeds])

    def send(edge: Edge, like: Spec, gradient: Array) -> None:
        node, position = edge
        if node not in pending:
            pending[node] = [None] * node.results
            heappush(queue, (-node.time, node))
        sums = pending[node]
        accumulator = sums[position] = sums[position] or Accumulator(like)
        accumulator.add(gradient)

    for edge, gradient in seeds:
        send(edge, gradient, gradient)
    while queue:
        node = heappop(queue)[1]
        sums = pending.pop(node)
        for position, hook in node.hooks:
            if accumulator := sums[position]:
                accumulator.dense = hook(accumulator.total())
        if targets is not None or node.keepers:
            for position, accumulator in enumerate(sums):
                wanted = position in (node.keepers or ()) if targets is None else (node, position) in targets
                if accumulator and wanted:
                    found[node, position] = accumulator.total()
        parents = node.parents
        if useful is not None:
            parents = tuple([edge if edge in useful else None for edge in parents])
        if any(parents):
            for edge, like, gradient in _input_gradients(node, parents, sums, lift):
                send(edge, like, gradient)
            gradient = None  # the last one must have a single owner too, to be written in place
            if not retain:
                node.inputs = node.out = None
    return found


def ancestors(nodes: Iterable[Node], since: int = 0) -> list[Node]:
    """The given nodes and all that they came from, oldest first, back to a time."""
    stack = [node for node in nodes if node.time >= since]
    seen = set(stack)
    while stack:
        for edge in stack.pop().parents:
            if edge and edge[0] not in seen and edge[0].time >= since:
                seen.add(edge[0])
                stack.append(edge[0])
    return sorted(seen, key=lambda node: node.time)


def _leading_to(targets: Collection[Edge], roots: list[Node]) -> set[Edge | None]:
    """The edges from which a target can be reached."""
    useful: set[Edge | None] = set(targets)
    for node in ancestors(roots, min((node.time for node, _ in targets), default=0)):
        if not useful.isdisjoint(node.parents):
            useful.update((node, position) for position in range(node.results))
    return useful


def _input_gradients(
    node: Node, parents: tuple[Edge | None, ...], sums: list[Any], lift: Lift | None
) -> list[tuple[Edge, Spec, Array]]:
    """Run the node's rule, and bring each needed gradient to the shape and type of its input."""
    op, inputs, out = node.op, node.inputs, node.out
    assert op is not None
    if inputs is None:
        raise RuntimeError(
            f"backward has already passed through this {op._name} and freed what it had saved; "
            "to go through it again, pass retain_graph=True the first time"
        )
    several = type(out) is tuple
    grad = tuple([each and each.total() for each in sums]) if several else sums[0].total()
    if lift:
        if trace := TRACE.get():
            trace.before_backward(node)
        inputs = [lift(x, edge) for x, edge in zip(inputs, node.parents)]
        out = tuple([lift(part, (node, at)) for at, part in enumerate(out)]) if several else lift(out, (node, 0))
    if isinstance(op, Primitive):
        answer = op.backward(grad, out, *inputs)
    else:
        answer = custom_backward(op, grad, out, inputs, opaque=bool(lift) and not RECORDING.get())

    singular = isinstance(op, Elementwise) and op.singular
    gradients = []
    for edge, like, gradient in zip(parents, inputs, answer if type(answer) in (tuple, list) else (answer,)):
        if edge is None or gradient is None:
            continue
        if type(gradient) is FunctionType:
            gradient = gradient()
        if type(gradient) not in (Patch, Erased):
            if singular:
                gradient = drop_unused(grad, gradient)
            if gradient.shape != like.shape:
                gradient = sum_to(gradient, like.shape)
            gradient = cast(gradient, like.dtype)
        gradients.append((edge, like, gradient))
    if gradients and type(gradients[0][2]) is Erased:
        del grad, answer  # which would count as other owners of the buffer
        edge, like, where = gradients[0]
        gradients[0] = edge, like, sums[0].erased(where)
    return gradients
