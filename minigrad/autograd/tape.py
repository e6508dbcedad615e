"""The tape, and the backward walk over it. Nothing here recurses, and no node is part of a cycle."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from heapq import heappop, heappush
from itertools import count
from types import FunctionType, MappingProxyType
from typing import Any, TypeAlias

import numpy as np

from ..core import dtypes
from ..core.devices import DEVICE_ARRAYS, make_current
from ..core.op import Array, Op, Primitive, Spec
from ..core.side_effects import Once
from ..ops.arrays.index import Assign, Erased, Patch
from ..ops.arrays.reduce import sum_to
from ..ops.arrays.shape import BroadcastTo
from ..ops.base.axes import broadcast_shapes
from ..ops.base.broadcasts import LARGE, is_huge, repeats
from ..ops.base.operands import cast
from ..ops.elementwise.arithmetic import add, multiply
from ..ops.elementwise.family import Elementwise, drop_unused, where
from ..ops.elementwise.kinks import Kinked, PastKinks
from ..ops.linalg.product import matmul
from .accumulator import Accumulator
from .custom_rules import as_applied, custom_backward
from .modes import RECORDING, without_autocast
from .trace import TRACE

Edge: TypeAlias = tuple["Node", int]  # a node, and which of its results
# Turns what a node saved into what its rule should compute with: a tensor with that history.
Lift: TypeAlias = Callable[[Array, Edge | None], Array]

clock = count()
_NO_KEEPERS: Mapping[int, Callable[[], Any]] = MappingProxyType({})


class Node:
    """One use of an op, with the values that its backward rule reads; without an op, a leaf."""

    __slots__ = ("time", "op", "settings", "parents", "inputs", "out", "results", "hooks", "keepers", "__weakref__")

    def __init__(
        self, op: Op | None = None, parents: Sequence[Edge | None] = (), inputs: Any = (), out: Any = None
    ) -> None:
        self.time = next(clock)
        self.op = op
        self.settings = () if op is None or isinstance(op, Primitive) else op._settings  # a user may change theirs
        self.parents = parents  # for each input, where its gradient goes
        self.inputs = inputs  # or a function that restores them; None once a backward pass has freed the node
        self.out = out
        self.results = len(out) if type(out) is tuple else 1
        self.hooks: tuple[tuple[int, Callable[[Array], Array]], ...] = ()
        self.keepers: Mapping[int, Callable[[], Any]] = _NO_KEEPERS  # weakly, the tensors that want a `.grad`


class Backpropagation:
    """One backward pass. It finds the gradients at `targets`, or by default wherever there is a keeper."""

    def __init__(self, targets: Collection[Edge] | None, *, retain: bool, lift: Lift | None) -> None:
        self._targets, self._retain, self._lift = targets, retain, lift
        # For each result of a node that is still to be visited: nothing, one gradient, or an `Accumulator`.
        self._pending: dict[Node, list[Any]] = {}
        self._summing: set[Node] = set()  # those with an `Accumulator`
        self._queue: list[tuple[int, Node]] = []  # without the leaves, which come last
        self._found: dict[Edge, Array] = {}

    @without_autocast  # rules compute in the types that the forward pass had
    def run(self, seeds: Sequence[tuple[Edge, Array]]) -> dict[Edge, Array]:
        """A node is younger than its parents, so going by age visits it after all that feed its gradient."""
        targets, queue, pending = self._targets, self._queue, self._pending
        useful = None if targets is None else _leading_to(targets, [edge[0] for edge, _ in seeds])
        for edge, gradient in seeds:
            self._send(edge, gradient, gradient)
        probe = None
        while queue:
            node = heappop(queue)[1]
            grads = pending.pop(node)
            if targets or node.keepers or node.hooks or node in self._summing:
                self._complete(node, grads)
            if probe or type(node.op) is PastKinks:
                probe = probe or _Probe(useful, self._lift)
                for undefined in probe.meet(node, grads[0]):
                    self._send(*undefined)
            parents = node.parents if useful is None else [edge if edge in useful else None for edge in node.parents]
            if useful is None or any(parents):
                self._pass_through(node, parents, grads)
        for leaf, grads in pending.items():
            self._complete(leaf, grads)
        return self._found

    def _complete(self, node: Node, grads: list[Any]) -> None:
        """Finish the sums, call the hooks, and note what was asked for."""
        for position, grad in enumerate(grads):
            if grad is not None:
                wanted = position in node.keepers if self._targets is None else (node, position) in self._targets
                if type(grad) is Accumulator:
                    taker = None if wanted or node.hooks else type(node.op)
                    if taker is BroadcastTo and is_huge(grad.like) and type(node.inputs) is list:
                        grad.undo_broadcast(node.inputs[0].shape)
                    grad = grad.total(may_be_wide=taker is Assign)  # narrowing at each assignment would be quadratic
                for hooked, hook in node.hooks:
                    grad = hook(grad) if hooked == position else grad
                if wanted:
                    self._found[node, position] = grad
                grads[position] = grad

    def _send(self, edge: Edge, like: Spec, gradient: Array) -> None:
        node, position = edge
        grads = self._pending.get(node)
        if grads is None:
            grads = self._pending[node] = [None] * node.results
            if node.op:
                heappush(self._queue, (-node.time, node))
        if grads[position] is None and type(gradient) is not Patch and gradient.dtype == like.dtype:
            grads[position] = gradient
            return
        if type(grads[position]) is not Accumulator:
            grads[position] = Accumulator(like, grads[position])
            self._summing.add(node)
        grads[position].add(gradient)

    def _pass_through(self, node: Node, parents: Sequence[Edge | None], grads: list[Any]) -> None:
        """Run the node's rule, and send on each needed gradient in the shape and type of its input."""
        if callable(node.inputs):
            node.inputs()
        op, inputs, out, lift = node.op, node.inputs, node.out, self._lift
        assert op is not None
        if inputs is None:
            raise RuntimeError(
                f"backward has already passed through this {op._name} and freed what it had saved; "
                "to go through it again, pass retain_graph=True the first time"
            )
        grad = tuple(grads) if type(out) is tuple else grads[0]
        if DEVICE_ARRAYS:  # rules use the arrays' own operators too
            make_current(grads)
        at_kinks = None
        if lift:
            inputs, out = _lifted(node, lift)
            if isinstance(op, Kinked) and RECORDING.get():
                at_kinks = _at_kinks(op, grad, out, inputs)
        if not isinstance(op, Primitive):
            answer = custom_backward(as_applied(op, node.settings), grad, out, inputs, lifted=bool(lift))
        elif type(grad) is np.ndarray and grad.size > LARGE and isinstance(op, Elementwise) and repeats(grad):
            answer = op.backward_of_broadcast(grad, out, *inputs)
        else:
            answer = op.backward(grad, out, *inputs)
        if not self._retain:
            node.inputs = node.out = None

        erased = None
        for edge, like, gradient in zip(parents, inputs, answer if type(answer) is tuple else (answer,)):
            if edge is None or gradient is None:
                continue
            if type(gradient) is FunctionType:
                gradient = gradient()
            if type(gradient) is Erased:
                erased = edge, like, gradient
                continue
            if type(gradient) is not Patch:
                if op._singular:
                    gradient = drop_unused(grad, gradient)
                if at_kinks is not None:
                    gradient = PastKinks(op.steep)(cast(at_kinks, gradient.dtype), gradient)  # type: ignore[attr-defined]
                if (lift and gradient.ndim != like.ndim) or gradient.shape != like.shape:  # sizes may be symbolic
                    gradient = sum_to(gradient, like.shape)
                if gradient.dtype != like.dtype:
                    gradient = cast(gradient, like.dtype)
                if isinstance(gradient, np.generic):
                    gradient = np.asarray(gradient)
            self._send(edge, like, gradient)
        if erased:
            del grad, answer  # they would count as other owners of the buffer, and force a copy
            edge, like, places = erased
            rest = Accumulator(like, grads.pop())
            rest.erase(places)
            self._send(edge, like, rest.dense)


class _Probe(Backpropagation):
    """Runs just ahead of a pass through a recorded gradient, to find where that needs the slope at a kink twice.

    It starts from the gradient that came to each kink. If it arrives at a kink, then that gradient changes with the
    result there. It is a pass of its own, in finite numbers, so that unused elements come out as zeros.
    """

    def __init__(self, useful: set[Edge | None] | None, lift: Lift | None) -> None:
        super().__init__((), retain=True, lift=lift)
        self._useful = useful
        self._steep: Array = np.zeros((), np.float32)  # the sum of what has come to infinite slopes

    def meet(self, node: Node, grad: Array) -> Iterator[tuple[Edge, Spec, Array]]:
        """Catch up with the pass, which is about to take `grad` through `node`. Gives the NaN that it must send too."""
        op, arrived, parents = node.op, self._advance_through(node), self._parents(node)
        if type(op) is PastKinks and node.inputs and parents[0]:
            # Behind an infinite slope, even a change of the second order counts.
            moved, like = cast((grad != 0) | op.steep, dtypes.float32), node.inputs[0]
            self._send(parents[0], like, cast(sum_to(moved, like.shape) != 0, like.dtype))
            if op.steep:
                self._steep = add(self._steep, sum_to(grad, ()))
        elif isinstance(op, Kinked) and arrived is not None:
            inputs, out = _lifted(node, self._lift) if self._lift else (node.inputs, node.out)
            if (kinks := op.kinks(out, *inputs)) is None:
                return
            hit, grad = (op.aligned(x, inputs[0]) for x in (cast(kinks & (arrived != 0), grad.dtype), grad))
            for edge, like in zip(parents, inputs):
                if edge:
                    nan = self._nan(op, hit, BroadcastTo(broadcast_shapes(op._name, grad.shape, like.shape))(grad))
                    yield edge, like, cast(sum_to(where(hit, nan, 0), like.shape), like.dtype)

    def _nan(self, op: Kinked, hit: Array, grad: Array) -> Array:
        """A multiple of what this pass carries, so that `jvp`, which transposes it, finds the NaN too."""
        nan = multiply(grad, np.nan)
        if op.steep:  # there the tangent may be 0, which only a matrix product does not take for unused
            nan = add(nan, matmul(where(hit, np.nan, 0)[..., None], self._steep[None]))
        return nan

    def _advance_through(self, last: Node) -> Array | None:
        """Gives what arrives at that node."""
        arrived = None
        while self._queue and self._queue[0][1].time >= last.time:
            node = heappop(self._queue)[1]
            grads = [each.total() if type(each) is Accumulator else each for each in self._pending.pop(node)]
            if any(parents := self._parents(node)) and not isinstance(node.op, Once):
                arrived = grads[0] if node is last and isinstance(node.op, Kinked) else None
                self._pass_through(node, parents, grads)
        return arrived

    def _parents(self, node: Node) -> list[Edge | None]:
        return [edge if self._useful is None or edge in self._useful else None for edge in node.parents]


def _at_kinks(op: Kinked, grad: Array, out: Array, inputs: list[Array]) -> Array | None:
    """The part of `grad` that comes to kinks, unless it is sure to be empty or constant."""
    if not grad._has_history or (kinks := op.kinks(out, *inputs)) is None:
        return None
    return op.aligned(where(kinks, grad, 0), inputs[0]) if TRACE.get() or kinks.any() else None


def _lifted(node: Node, lift: Lift) -> tuple[list[Array], Any]:
    if trace := TRACE.get():
        trace.before_backward(node)
    inputs = [lift(x, edge) for x, edge in zip(node.inputs, node.parents)]
    if type(node.out) is tuple:
        return inputs, tuple([lift(part, (node, position)) for position, part in enumerate(node.out)])
    return inputs, lift(node.out, (node, 0))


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
