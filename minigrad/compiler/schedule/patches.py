"""Small writes to a large input, such as a row of a replay buffer or a KV cache, made in the input's own memory.

Such a patch may have to come before an op that can fail. So it is made from Python, which logs what it overwrites.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TypeAlias

from ...core.graph import Graph, Node, Value
from ...core.op import Array, Effect
from ...ops.arrays import keys
from ...ops.arrays.index import Update, is_small_update

UndoLog: TypeAlias = list[Callable[[], None]]


def patch_chains(graph: Graph, spare: Collection[Value]) -> dict[Value, list[Node]]:
    """For those `spare` inputs that can be patched in place, the updates that make an output of each."""
    if any(node.op._effect is Effect.EXTERNAL for node in graph.nodes):  # user code must not see half a call
        return {}
    source: dict[Value, Value] = {}  # of a view
    readers = defaultdict[Value, list[Node]](list)  # of a value or its views
    for node in graph.nodes:
        for x in node.inputs:
            readers[source.get(x, x)].append(node)
        if node.op._is_view:
            source[node.outputs[0]] = source.get(node.inputs[0], node.inputs[0])
    seen_outside = {source.get(x, x) for x in graph.outputs}
    chains = {}
    for first in spare:
        x, chain = first, []
        while x not in seen_outside and readers[x] and _patches(node := readers[x][-1], x):
            chain.append(node)
            x = node.outputs[0]
        if chain and x in graph.outputs:
            chains[first] = chain
    return chains


def _patches(node: Node, x: Value) -> bool:
    return isinstance(node.op, Update) and node.inputs[0] is x and is_small_update(node.op, *node.inputs)


def patch(op: Update, target: Array, operands: Sequence[Array], log: UndoLog) -> None:
    """Apply an update in place. If an index is out of range, it raises and has changed nothing."""
    for key, _, arrays in op.patches(tuple(operands)):
        index = keys.to_numpy(key, [array.copy() for array in arrays])  # they may lie in memory that is used again
        log.append(partial(target.__setitem__, index, target[index].copy()))
    op.write(target, *operands)


def undo(log: UndoLog) -> None:
    while log:
        log[-1]()
        log.pop()
