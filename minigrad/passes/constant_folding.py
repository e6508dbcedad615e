"""Constant folding: computing ahead of time what depends on constants alone."""

import hashlib
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np

from ..core.graph import Graph, Node, Value, names_in_shapes
from ..core.interpreter import run_node
from ..core.op import Array, Effect, Primitive
from ..ops.base.broadcasts import collapsed
from ..ops.base.operands import Cast

_SMALL = 1 << 16  # a constant may grow to so many elements


def fold_constants(graph: Graph) -> None:
    """Turn the results of built-in ops on constants into constants, under the same names."""
    known = {x: x.content for node in graph.nodes for x in node.inputs if x.is_constant}
    for node in graph.nodes:
        if all(x in known for x in node.inputs) and _is_worth_folding(node, [known[x] for x in node.inputs]):
            with suppress(ValueError, IndexError, RuntimeError):  # the error belongs to the run
                known.update(zip(node.outputs, run_node(node, [known[x] for x in node.inputs])))
    computed = [node.outputs for node in graph.nodes if node.outputs[0] in known]
    folded = {x for outputs in computed if all(_is_dense(known[x]) for x in outputs) for x in outputs}
    for x in folded - _second_copies(graph, known, folded):
        x.is_constant, x.content = True, known[x]
    graph.nodes = [node for node in graph.nodes if not node.outputs[0].is_constant]


def _second_copies(graph: Graph, known: Collection[Value], folded: set[Value]) -> set[Value]:
    """The views and casts that would have a file hold elements twice, as `w.T` does beside a tied `w`."""
    sources: dict[Value, Value] = {}
    for op, inputs, (x, *_) in graph.nodes:
        if x in known and (op._is_view or isinstance(op, Cast)):
            sources[x] = sources.get(inputs[0], inputs[0])
    used = set(graph.outputs)
    for _, inputs, outputs in reversed(graph.nodes):
        if outputs[0] not in known or (outputs[0] in used and outputs[0] not in folded):
            used.update(inputs)
    stored = Counter[Value]()
    for x in used:
        if x.is_constant or x in folded:
            stored[sources.get(x, x)] += x.size
    # A vector that only gains axes, as a bias does, takes too little memory to be worth an op on each run.
    return {x for x, source in sources.items() if stored[source] > source.size and not _is_lifted_vector(x, source)}


def _is_lifted_vector(x: Value, source: Value) -> bool:
    return source.ndim == 1 < x.ndim and x.size == source.size == max(x.shape)


def _is_worth_folding(node: Node, arrays: list[Array]) -> bool:
    if node.op._effect is Effect.EXTERNAL or node.size_names or names_in_shapes(node.outputs):
        return False
    stored = sum(collapsed(np.asarray(x)).size for x in arrays if x.size)
    return max(x.size for x in (*node.inputs, *node.outputs)) <= max(stored, _SMALL)


def _is_dense(array: Array) -> bool:
    """Whether a file would keep the array's strides, on which the order of later sums depends."""
    return bool(array.transpose(np.argsort(array.strides)).flags.f_contiguous)


def merge_constants(graph: Graph, apart: Collection[Value]) -> None:
    """Let built-in ops share the constants that have the same bits in the same layout, and no name of their own."""
    firsts: dict[Any, Value] = {}
    new: dict[Value, Value] = {}
    for x in dict.fromkeys(x for op, inputs, _ in graph.nodes if isinstance(op, Primitive) for x in inputs):
        if x.is_constant and x not in apart and isinstance(x.content, np.ndarray | np.generic):
            digest = hashlib.sha256(collapsed(np.asarray(x.content)).tobytes()).digest()
            name = "" if re.fullmatch(r"constant(_\d+)?", x.name) else x.name
            new[x] = firsts.setdefault((name, x.dtype, x.shape, x.content.strides, digest), x)
    graph.nodes = [node._replace(inputs=tuple([new.get(x, x) for x in node.inputs])) for node in graph.nodes]
