"""Common subexpression elimination."""

from collections.abc import Collection, Sequence
from typing import Any

from ..core.graph import Graph, Node, Value
from ..core.interpreter import rewrite
from ..core.op import Effect
from ..core.sizes import written
from ..ops.arrays.shape import BroadcastTo, Reshape
from ..ops.base.operands import Detach


def eliminate_common_subexpressions(graph: Graph, apart: Collection[Value] = ()) -> None:
    """Compute each value once, except those to keep `apart`, and drop the ops that change nothing."""
    seen: dict[Any, tuple[Value, ...]] = {}

    def earlier(node: Node) -> Sequence[Value] | None:
        op, inputs, outputs = node
        if op._effect is Effect.EXTERNAL or any(x in apart for x in outputs):
            return None
        if isinstance(op, Detach | Reshape | BroadcastTo) and inputs[0].is_shaped_as(outputs[0]):
            return inputs
        # Sizes that depend on the data have names of their own, which later ops may refer to.
        first = seen.setdefault((repr(op), inputs, *[written(x.shape) for x in outputs]), outputs)
        return None if first is outputs else first

    rewrite(graph, earlier)
