"""Functionalizing a trace: the tensors that it read become inputs, and its side effects on tensors become outputs."""

from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import numpy as np

from ....autograd.tape import Edge
from ....core import pytree
from ....core.devices import CPU
from ....core.graph import Value
from ....core.lazy import Lazy, forced
from ....core.op import Array, Op, Primitive
from ....ops.base.broadcasts import repeats
from ....passes.sparse_gradients import scatters
from ....tensors.snapshot import Snapshot
from ....tensors.tensor import Tensor
from ....tensors.views import ReadOnly, Source
from ...program import is_too_large_to_fill
from .arrays import ArrayArgument
from .floats import concrete
from .guards import PLAIN
from .tape_replay import TapeTemplate
from .tracer import Held, Tracer

# Sources by number, or `None` for one that the call drops; each with its op, unless it is `ReadOnly`.
Route: TypeAlias = list[tuple[int | None, Op | ReadOnly | None]]


class Effects:
    """The inputs, outputs and side effects of a trace.

    Tensors are known by number: the arguments, then `state`, then `.grad`s that were read, then `created`.
    The graph gets an input for each but the created, ahead of those that it has. Its outputs are the new
    values of the `written`, then the `plain_grads`, then the `created`, then the parts of the `sparse_grads`
    and what the tape saves.
    """

    def __init__(self, tracer: Tracer, given: Sequence[Any], named: Collection[Tensor], result: Any) -> None:
        self._tracer = tracer
        arguments = [leaf for leaf in given if isinstance(leaf, Tensor)]
        for node in tracer.graph.nodes:  # a user's op keeps the float arguments among its settings
            if not isinstance(node.op, Primitive):
                pytree.map_leaves(concrete, vars(node.op))
        leaves, self.structure = pytree.flatten(result, opens=pytree.is_bare)
        returned = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        for tensor in (*arguments, *returned):
            tracer.hold(tensor)
        for held in list(tracer.held.values()):
            if held.grad_written and held.tensor._grad is not None:
                tracer.hold(held.tensor._grad)
        self._find_inputs(arguments, named)
        self._find_outputs(returned)
        self.results = [self._result(leaf) for leaf in leaves]
        if any(source() != numbers for source, numbers in zip(tracer.sources, tracer.pulled)):
            tracer.refuse("it changes a setting of an optimizer after its step")
        for x in (*given, *self.numbers):
            array = x._data if isinstance(x, Tensor) else x
            if isinstance(array, np.ndarray | Lazy) and is_too_large_to_fill(array) and repeats(forced(array)):
                tracer.refuse(f"it takes or gives a broadcast of shape {array.shape}, which compiled code would fill")

    def _find_inputs(self, arguments: Sequence[Tensor], named: Collection[Tensor]) -> None:
        tracer, outside = self._tracer, self._tracer.held.values()
        given = set(arguments)
        # What the function can reach by name is state, however else it came by it.
        self.state = [h.tensor for h in outside if h.tensor in named or not (h.tensor in given or h.grad_of)]
        readers = [h for h in outside if h.grad_read]
        routes = [*arguments, *self.state, *[h.grad for h in readers if h.grad is not None]]
        self.numbers = {tensor: number for number, tensor in reversed(list(enumerate(routes)))}
        self.numbers |= {tensor: number for number, tensor in enumerate(self.state, len(arguments))}
        self.grads_read = [self.numbers[h.tensor] for h in readers if h.grad is not None]
        self.grads_absent = [self.numbers[h.tensor] for h in readers if h.grad is None]
        self.aliases = [(number, self.numbers[t]) for number, t in enumerate(routes) if self.numbers[t] != number]
        self.held: list[Held] = [tracer.held[tensor] for tensor in routes]
        tracer.graph.inputs = [
            held.value if self.numbers[held.tensor] == number else Value(tracer.graph, held.array)
            for number, held in enumerate(self.held)
        ] + tracer.graph.inputs

    def _find_outputs(self, returned: list[Tensor]) -> None:
        tracer, outside = self._tracer, list(self._tracer.held.values())
        grads = {held.tensor: held.tensor._grad for held in outside if held.grad_written}
        mentions = [*returned, *[grad for grad in grads.values() if grad is not None]]
        for tensor in mentions:  # grows as it goes
            if tensor not in tracer.held and tensor not in grads and tensor._grad is not None:
                grads[tensor] = tensor._grad
                mentions.append(tensor._grad)
        # A plain gradient is one that nothing else refers to, so the next may take over its tensor and array.
        plain = {
            owner: grad
            for owner, grad in grads.items()
            if owner in tracer.held
            and not (grad is None or grad in tracer.held or grad in grads or grad._edge)
            and sum(each is grad for each in mentions) == 1
        }
        taken, known = {*plain.values(), *self.numbers}, scatters(tracer.graph)
        sparse = {owner: known[x] for owner, grad in plain.items() if (x := tracer.known(grad._data)) in known}
        sparse = {owner: node for owner, node in sparse.items() if node.outputs[0].device == CPU}
        plain = {owner: grad for owner, grad in plain.items() if owner not in sparse}
        created = [tensor for tensor in dict.fromkeys(mentions) if tensor not in taken]
        if any(not tracer.made(tensor) for tensor in created):
            tracer.refuse("it gives a new tensor a .grad from before the call")
        for kind in {type(tensor) for tensor in created} - {Tensor, Snapshot}:
            tracer.refuse(f"it returns a new {kind.__name__}")
        self.numbers |= {tensor: number for number, tensor in enumerate(created, len(self.held))}
        written = [held.tensor for held in outside if held.written]
        self.written = [self.numbers[tensor] for tensor in written]
        self.plain_grads = [self.numbers[owner] for owner in plain]
        self.created = len(created)
        self.snapshots = [self.numbers[tensor] for tensor in created if type(tensor) is Snapshot]
        self.views = {self.numbers[tensor]: self._route(tensor._sources) for tensor in created if tensor._sources}
        self.lost_writes = [
            (self._route(write.sources), write.function, write.place) for write in tracer.lost_writes(self.numbers)
        ]
        self.other_grads = [
            (self.numbers[owner], None if grad is None else self.numbers[grad])
            for owner, grad in grads.items()
            if owner not in plain and owner not in sparse
        ]
        tracer.graph.outputs = [tracer.value_of(tracer.read(t)) for t in (*written, *plain.values(), *created)]
        self.saved_inputs: set[Value] = set()  # those that outlive the call, and so must not be overwritten
        self.sparse_grads = [
            (self.numbers[t], node, list(map(self._slot, node.inputs[1:]))) for t, node in sparse.items()
        ]

        with_new_history = [held.tensor for held in outside if _history_changed(held)]
        with_new_history += [tensor for tensor in created if tensor._edge]
        self.edges = [(self.numbers[t], t._edge, _keeps_grad(t)) for t in with_new_history]
        self.old_edges: list[tuple[int, Edge | None]] = [
            (number, held.edge) for number, held in enumerate(self.held) if held.edge
        ]
        # A leaf that was frozen and thawed again has a new node, which stands for the same leaf.
        self.old_edges += [
            (self.numbers[h.tensor], h.tensor._edge) for h in outside if h.edge and not _history_changed(h)
        ]
        ends = [edge for _, edge, _ in self.edges if edge]
        old_nodes = {edge[0] for _, edge in self.old_edges if edge}
        self.history = TapeTemplate(ends, tracer.start, self._saved_slot, old_nodes)
        if self.history.has_hooks:
            tracer.refuse("its results carry a hook that was registered inside the call")
        if any(not _history_changed(h) and h.tensor._edge and h.tensor._edge[0].hooks != h.hooks for h in outside):
            tracer.refuse("it changes the hooks of an outside tensor")

    def forget_traced_data(self) -> None:
        """Let go of the trace's arrays, and of the tapes behind its inputs, for whose edges tokens now stand."""
        tokens: dict[Any, Any] = {edge: object() for _, edge in self.old_edges if edge and edge[0].op}
        self.old_edges = [(number, tokens.get(edge, edge)) for number, edge in self.old_edges]
        self.edges = [(number, tokens.get(edge, edge), keeps_grad) for number, edge, keeps_grad in self.edges]
        for node, _, _ in self.history.nodes:
            node.inputs, node.out, node.parents = None, None, [tokens.get(edge, edge) for edge in node.parents]

    def _route(self, sources: Sequence[Source]) -> Route:
        """The sources of a view, up to one from before the call, whose own may differ from call to call."""
        route: Route = []
        for reference, op, _ in sources:
            number = self.numbers.get(source) if isinstance(source := reference(), Tensor) else None
            route.append((number, source if type(source) is ReadOnly else op))
            if number is not None and number < len(self.held):
                break
        return route

    def _saved_slot(self, array: Array) -> int | None:
        return None if (value := self._tracer.known(array)) is None else self._slot(value)

    def _slot(self, value: Value) -> int:
        """The place, among the program's inputs and outputs, of an array with this value that outlives the call."""
        graph = self._tracer.graph
        if value in graph.inputs[: len(self.held)]:
            self.saved_inputs.add(value)
            return graph.inputs.index(value)
        if value not in graph.outputs:
            graph.outputs.append(value)
        return len(graph.inputs) + graph.outputs.index(value)

    def _result(self, leaf: Any) -> tuple[int | None, Any]:
        """The number of a tensor, or else a constant."""
        if isinstance(leaf, Tensor):
            return self.numbers[leaf], None
        if isinstance(leaf, ArrayArgument) or not isinstance(leaf, PLAIN):
            self._tracer.refuse(f"it returns a {leaf.__class__.__name__}")
        return None, concrete(leaf)


def _history_changed(held: Held) -> bool:
    old, new = held.edge, held.tensor._edge
    return old is not new and not (old and new and old[0].op is None and new[0].op is None)


def _keeps_grad(tensor: Tensor) -> bool:
    edge = tensor._edge
    reference = edge and edge[0].retained.get(edge[1])
    return bool(reference and reference() is tensor)
