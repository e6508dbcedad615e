"""The backward pass as one entry of a segment. Its key is the structure of the tape, so its rules run only once."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ....autograd.accumulator import Accumulator
from ....autograd.kinks import KinkAware
from ....autograd.modes import RECORDING
from ....autograd.tape import Backpropagation, Edge, Node, clock
from ....core.lazy import Lazy
from ....core.op import Array, Spec
from ....tensors.tensor import Tensor, lift, wrap
from .nodes import NewNodes
from .paths import NEED_THE_WHOLE_PASS, Step, content_key

Seeds = Sequence[tuple[Edge, Tensor]]


class _Stretch(KinkAware):
    """The part of a pass that goes through the ops recorded since some time. It also finds what they send further."""

    def __init__(self, whole: Backpropagation, since: int) -> None:
        super().__init__(whole._targets, retain=whole._retain, lift=lift)
        self._needed, self._since = whole._needed, since
        self._beyond: dict[Edge, Accumulator] = {}

    def run(self, seeds: Sequence[tuple[Edge, Array]]) -> dict[Edge, Array]:
        return super().run(seeds) | {edge: parts.total() for edge, parts in self._beyond.items()}

    def _accumulate(self, edge: Edge, like: Spec, gradient: Array) -> None:
        if edge[0].op and edge[0].time >= self._since:
            super()._accumulate(edge, like, gradient)
        else:
            self._beyond.setdefault(edge, Accumulator(like)).add(gradient)


def _described(backward: Backpropagation, seeds: Seeds, since: int, steps: Mapping[int, Step]) -> Any:
    """The nodes of a stretch, a key for all that the pass depends on, and its operands; `None` if it runs user code.

    A node that has one of the segment's `steps` needs no operands: that tells its op and all that it has saved.
    """
    targets, needed = backward._targets, backward._needed
    nodes = list(dict.fromkeys([edge[0] for edge, _ in seeds]))
    numbers = {node: number for number, node in enumerate(nodes)}
    key: list[Any] = [_Stretch, backward._retain, *[(numbers[node], at) for (node, at), _ in seeds]]
    operands, note = [seed._data for _, seed in seeds], key.append
    for node in nodes:  # grows as it goes
        if node.op is None or node.time < since:
            note(None)
            continue
        if targets is not None or node.retained:
            results = range(node.n_results)
            note(tuple([at in node.retained if targets is None else (node, at) in targets for at in results]))
        if node.hooks:
            return None
        if needed is not None and needed.isdisjoint(node.parents):
            note(Node)  # its rule does not run
            continue
        if node.inputs is None or not (step := steps.get(node.time) or _saved(node, operands)):
            return None
        note(step)
        for edge in node.parents:
            if edge is None or (needed is not None and edge not in needed):
                note(...)
                continue
            if (number := numbers.get(edge[0])) is None:
                number = numbers[edge[0]] = len(nodes)
                nodes.append(edge[0])
            key += number, edge[1]
    return nodes, tuple(key), operands


def _saved(node: Node, operands: list[Array]) -> Any:
    """A key for a node's op and what it has saved, whose arrays it adds to `operands`; `None` if there is none."""
    op, saved, out = node.op, node.inputs, node.out
    if op is None or op._is_custom or isinstance(op, NEED_THE_WHOLE_PASS) or callable(saved):
        return None
    key = [op._key_of(op)]
    for x in (*saved, *out) if type(out) is tuple else (*saved, out):
        if type(x) is np.ndarray or isinstance(x, Lazy):
            operands.append(x)
            key.append(Lazy)
        elif x is None or type(x) is Spec:
            key.append(x)
        elif isinstance(x, np.generic):
            key.append(content_key(x))
        else:
            return None
    return tuple(key)


def _with_histories(nodes: list[Node], seeds: Seeds, since: int) -> tuple[list[Node], tuple[Any, ...]]:
    """With `create_graph`, any edge of a seed or a saved value may become a parent. Gives all nodes, and a key."""
    numbers = {node: number for number, node in enumerate(nodes)}
    groups = [[seed._edge for _, seed in seeds], *[node.parents for node in nodes if node.time >= since]]
    key = [tuple([edge and (numbers.setdefault(edge[0], len(numbers)), edge[1]) for edge in edges]) for edges in groups]
    return list(numbers), tuple(key)


def run_stretch(call: Any, backward: Backpropagation, seeds: Seeds, since: int) -> Any:
    """Record a pass through the nodes since a time in a deferred `call`. Gives what `skip_since` takes, or `None`."""
    if (description := _described(backward, seeds, since, call.steps)) is None:
        return None
    nodes, key, operands = description
    if call.outer:
        for node in nodes:
            if node.op and node.time >= since:
                call.before_backward(node)

    steps, sources = call.steps, nodes
    if RECORDING.get():
        sources, histories = _with_histories(nodes, seeds, since)
        key = *key, histories

    def compute() -> tuple[list[Array], Any]:
        start, numbers = next(clock), {node: number for number, node in enumerate(nodes)}
        found = _Stretch(backward, since).run(seeds)
        freed = [number for node, number in numbers.items() if node.time >= since and node.inputs is None]
        arrays = [grad._data for grad in found.values()]
        ends = [grad._edge if RECORDING.get() else None for grad in found.values()]
        new = NewNodes(ends, start, sources, steps, arrays)
        return arrays, ([(numbers[node], at) for node, at in found], freed, new)

    if (answer := call.memoize(key, operands, compute)) is None:
        return None
    arrays, (edges, freed, new) = answer
    for number in freed:
        nodes[number].inputs = nodes[number].out = None
    gradients = map(wrap, arrays, new.make(sources, steps, arrays))
    return {(nodes[number], at): gradient for (number, at), gradient in zip(edges, gradients)}
