"""Dropping the ops that change no bit, of which a backward pass has many. Only compiled code may: it has no tape."""

from collections.abc import Sequence

import numpy as np

from ..core.graph import Graph, Node, Value
from ..core.interpreter import rewrite
from ..ops.base.broadcasts import collapsed
from ..ops.elementwise.arithmetic import Divide, Multiply
from ..ops.elementwise.family import DropUnused
from ..ops.elementwise.kinks import PastKinks


def drop_identities(graph: Graph) -> None:
    """Drop products with 1, marks for the tape, and each `DropUnused` whose gradient cannot be 0 times inf."""
    scaled: dict[Value, Value] = {}  # of each product with a finite number other than 0, the other factor

    def kept(node: Node) -> Sequence[Value] | None:
        op, inputs, (result, *_) = node
        same = None
        if type(op) in (Multiply, Divide):
            for x, factor in [inputs, inputs[::-1]] if type(op) is Multiply else [inputs]:
                if _number(factor) == 1:
                    same = x
                elif _number(factor):
                    scaled[result] = x
        elif type(op) is PastKinks or (type(op) is DropUnused and cannot_drop(*inputs)):
            same = inputs[1]
        return [same] if same and same.shape == result.shape else None

    def cannot_drop(upstream: Value, gradient: Value) -> bool:
        return bool(_number(upstream)) or upstream in (gradient, scaled.get(gradient))

    rewrite(graph, kept)


def _number(x: Value) -> float | None:
    """The one finite real number that a constant holds, if it does."""
    if not (x.is_constant and x.dtype.kind == "f" and (content := collapsed(x.content)).size == 1):
        return None
    return content.item() if np.isfinite(content).all() else None
