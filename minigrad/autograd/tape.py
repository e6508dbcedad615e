"""The tape, and the backward pass over it: reverse-mode differentiation.

Each recorded op is a `Node` with an edge to each of its parents. A node is created after its parents, so going from
the newest to the oldest is a reverse topological order. Nothing here recurses, and no node is part of a cycle.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from heapq import heappop, heappush
from itertools import count
from operator import attrgetter
from types import FunctionType, MappingProxyType
from typing import Any, TypeAlias

import numpy as np

from ..core.devices import DEVICE_ARRAYS, make_current
from ..core.op import Array, Op, Spec
from ..core.sizes import same_shape
from ..ops.arrays.index import Erased, Patch
from ..ops.arrays.reduce import sum_to
from ..ops.base.broadcasts import LARGE, is_huge, repeats
from ..ops.base.values import is_free_of_nan
from ..ops.elementwise.family import drop_unused
from .accumulator import Accumulator
from .complex_rules import as_gradient_of, complex_backward
from .custom_rules import as_applied, custom_backward
from .modes import without_autocast
from .trace import TRACE

Edge: TypeAlias = tuple["Node", int]  # a node, and which of its results
# Turns a saved array into a tensor with that edge, so that the backward pass can itself be recorded or traced.
Lift: TypeAlias = Callable[[Array, Edge | None], Array]
Mark: TypeAlias = Callable[[Array], Array] | None  # applied to each gradient from a rule; see `kinks.py`

clock = count()
_NONE_RETAINED: Mapping[int, Callable[[], Any]] = MappingProxyType({})


class Node:
    """One call of an op, with the values saved for its backward rule. A node without an op is a leaf."""

    __slots__ = (
        "time", "op", "settings", "parents", "inputs", "out", "n_results", "hooks", "retained", "compiled",
        "__weakref__",
    )  # fmt: skip

    def __init__(
        self, op: Op | None = None, parents: Sequence[Edge | None] = (), inputs: Any = (), out: Any = None
    ) -> None:
        self.time = next(clock)
        self.op = op
        self.settings = op._settings if op and op._is_custom else ()  # a user may change theirs
        self.parents = parents  # for each input, where its gradient goes
        self.inputs = inputs  # or under `checkpoint`, a function that restores them; None once freed
        self.out = out
        self.n_results = len(out) if type(out) is tuple else 1
        self.hooks: tuple[tuple[int, Callable[[Array], Array]], ...] = ()
        self.retained: Mapping[int, Callable[[], Any]] = _NONE_RETAINED  # weakly, the tensors that get a `.grad`
        # For a node from a jitted call, what tries to take a pass through all nodes of that call, in native code.
        self.compiled: Callable[[Backpropagation], bool] | None = None


class Backpropagation:
    """One backward pass. It finds the gradients at `targets`, or by default wherever a tensor retains its `.grad`.

    `retain` is `retain_graph`: nodes keep their saved values. It is unrelated to `Node.retained`, which `retain_grad`
    fills. With `lift`, rules run on tensors, and so are recorded or traced; without it, on bare arrays.
    """

    def __init__(self, targets: Collection[Edge] | None, *, retain: bool, lift: Lift | None) -> None:
        self._targets, self._retain, self._lift = targets, retain, lift
        # For each result of a node that is still to be visited: nothing, one gradient, or an `Accumulator`.
        self._pending: dict[Node, list[Any]] = {}
        self._summing: set[Node] = set()  # the nodes with an `Accumulator`
        self._queue: list[tuple[int, Node]] = []  # a heap, newest first; without the leaves, which come last
        self._needed: set[Edge | None] | None = None  # with targets, the edges that lead to them
        self._found: dict[Edge, Array] = {}

    @without_autocast  # rules compute in the types that the forward pass had
    def run(self, seeds: Sequence[tuple[Edge, Array]]) -> dict[Edge, Array]:
        """Propagate the `seeds`, the gradients of the outputs, and return the gradients that were asked for."""
        targets, queue, pending = self._targets, self._queue, self._pending
        if targets is not None and self._needed is None:
            self._needed = leading_to(targets, [edge[0] for edge, _ in seeds])
        needed, ends = self._needed, {node for node, _ in targets or ()}
        for edge, gradient in seeds:
            self._accumulate(edge, gradient, gradient)
        while queue:
            if (compiled := queue[0][1].compiled) and not self._lift and compiled(self):
                continue
            node = heappop(queue)[1]
            grads = pending.pop(node)
            if node in ends or node.retained or node.hooks or node in self._summing:
                self._finalize(node, grads)
            parents = node.parents if needed is None else [edge if edge in needed else None for edge in node.parents]
            if needed is None or any(parents):
                self._apply_rule(node, parents, grads)
        for leaf, grads in pending.items():
            if targets is not None or leaf.hooks or leaf in self._summing:
                self._finalize(leaf, grads)
            elif leaf.retained:  # the usual case, which needs no finalizing
                self._found[leaf, 0] = grads[0]
        return self._found

    def seeds_since(self, since: int) -> list[tuple[Edge, Array]]:
        """The gradients that wait at the queued nodes from this time on."""
        seeds, ahead = [], [0]
        for at in ahead:  # grows as it goes, over just the top of the heap
            if at < len(self._queue) and (node := self._queue[at][1]).time >= since:
                ahead += 2 * at + 1, 2 * at + 2
                seeds += [((node, position), grad) for position, grad in enumerate(self._pending[node])]
        seeds.sort(key=lambda seed: seed[0][0].time)
        return [(edge, grad.total() if type(grad) is Accumulator else grad) for edge, grad in seeds if grad is not None]

    def skip_since(self, since: int, found: Mapping[Edge, Array]) -> None:
        """Go on before this time, given what another pass from `seeds_since` has found and has sent further back."""
        while self._queue and self._queue[0][1].time >= since:
            del self._pending[heappop(self._queue)[1]]
        for edge, gradient in found.items():
            if edge[0].op and edge[0].time >= since:
                self._found[edge] = gradient
            else:
                self._accumulate(edge, gradient, gradient)

    def _finalize(self, node: Node, grads: list[Any]) -> None:
        """Total a node's accumulated gradients, call its hooks, and keep those that were asked for."""
        for position, grad in enumerate(grads):
            if grad is not None:
                wanted = position in node.retained if self._targets is None else (node, position) in self._targets
                if type(grad) is Accumulator:
                    grad = _total(grad, None if wanted or node.hooks else node)
                for hooked, hook in node.hooks:
                    grad = hook(grad) if hooked == position else grad
                if wanted:
                    self._found[node, position] = grad
                grads[position] = grad

    def _accumulate(self, edge: Edge, like: Spec, gradient: Array) -> None:
        """Add a gradient to what is pending at an edge, and queue its node. `like` has the total's shape and type."""
        node, position = edge
        grads = self._pending.get(node)
        if grads is None:
            grads = self._pending[node] = [None] * node.n_results
            if node.op:
                heappush(self._queue, (-node.time, node))
        earlier = grads[position]
        if type(gradient) is not Patch and gradient.dtype == like.dtype:
            if earlier is None:
                grads[position] = gradient
                return
            if type(earlier) is np.ndarray is type(gradient) and gradient.itemsize > 2 and gradient.size <= LARGE:
                grads[position] = np.asarray(earlier + gradient)  # all that an accumulator would do
                return
        if type(earlier) is not Accumulator:
            grads[position] = Accumulator(like, earlier)
            self._summing.add(node)
        del earlier  # it would count as another owner of the sum
        grads[position].add(gradient)

    def _apply_rule(self, node: Node, parents: Sequence[Edge | None], grads: list[Any], mark: Mark = None) -> None:
        """Run a node's backward rule (its VJP), and accumulate each needed gradient in its input's shape and type."""
        if callable(node.inputs):  # a checkpoint: the call puts the saved values back in the node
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
        if lift:
            inputs, out = lifted(node, lift)
        if op._is_custom:
            answer = custom_backward(as_applied(op, node.settings), grad, out, inputs, lifted=bool(lift))
        elif type(grad) is tuple and op._is_told_what_is_needed:
            answer = op.backward(grad, out, *inputs, needed=[edge is not None for edge in parents])
        elif inputs[0].dtype.kind == "c":
            answer = complex_backward(op, grad, out, inputs)
        elif type(grad) is np.ndarray and grad.size > LARGE and repeats(grad):
            answer = op._backward_of_broadcast(grad, out, *inputs)
        else:
            answer = op.backward(grad, out, *inputs)
        if not self._retain:
            node.inputs = node.out = None

        erased, is_eager = None, lift and TRACE.get() is None  # then the values of tensors can be looked at
        for edge, like, gradient in zip(parents, inputs, answer if type(answer) is tuple else (answer,)):
            if edge is None or gradient is None:
                continue
            if type(gradient) is FunctionType:  # computed only if needed
                gradient = gradient()
            if type(gradient) is Erased:  # `grad` with zeros at an index; done last, since it may be in place
                erased = edge, like, gradient
                continue
            if type(gradient) is not Patch:  # a patch is sparse, and the accumulator adds it as it is
                if op._singular and not is_free_of_nan(getattr(gradient, "_data", None) if is_eager else gradient):
                    gradient = drop_unused(grad, gradient)
                if mark:
                    gradient = mark(gradient)
                if not same_shape(gradient.shape, like.shape) if lift else gradient.shape != like.shape:
                    gradient = sum_to(gradient, like.shape)  # undo broadcasting
                if gradient.dtype != like.dtype:
                    gradient = as_gradient_of(gradient, like.dtype)
                if isinstance(gradient, np.generic):
                    gradient = np.asarray(gradient)
            self._accumulate(edge, like, gradient)
        if erased:
            del grad, answer  # they would count as other owners of the buffer, and force a copy
            edge, like, places = erased
            rest = Accumulator(like, grads.pop())
            rest.erase(places)
            self._accumulate(edge, like, rest.dense)


def _total(parts: Accumulator, consumer: Node | None) -> Array:
    """The accumulated gradient. If only the rule of `consumer` will see it, it takes the form that suits that rule."""
    if not (consumer and consumer.op):
        return parts.total()
    if consumer.op._is_broadcast and is_huge(parts.like) and type(consumer.inputs) is list:
        parts.undo_broadcast(consumer.inputs[0].shape)
    return parts.total(may_be_wide=consumer.op._takes_wide_gradient)


def lifted(node: Node, lift: Lift) -> tuple[list[Array], Any]:
    """The inputs and the result that a node has saved, as tensors with their history."""
    if callable(node.inputs):
        node.inputs()
    if trace := TRACE.get():
        trace.before_backward(node)
    inputs = [lift(x, edge) for x, edge in zip(node.inputs, node.parents)]
    if type(node.out) is tuple:
        return inputs, tuple([lift(part, (node, position)) for position, part in enumerate(node.out)])
    return inputs, lift(node.out, (node, 0))


def ancestors(nodes: Iterable[Node], since: int = 0) -> list[Node]:
    """The given nodes and their ancestors, oldest first, leaving out those from before the time `since`."""
    stack = [node for node in nodes if node.time >= since]
    seen = set(stack)
    while stack:
        for edge in stack.pop().parents:
            if edge and (parent := edge[0]) not in seen and parent.time >= since:
                seen.add(parent)
                stack.append(parent)
    return sorted(seen, key=attrgetter("time"))


def leading_to(targets: Collection[Edge], roots: list[Node]) -> set[Edge | None]:
    """The edges from which a target can be reached."""
    needed: set[Edge | None] = set(targets)
    for node in ancestors(roots, min((node.time for node, _ in targets), default=0)):
        if not needed.isdisjoint(node.parents):
            for position in range(node.n_results):
                needed.add((node, position))
    return needed
