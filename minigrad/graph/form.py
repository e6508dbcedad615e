"""The graph form: like the tape, a list of ops with their inputs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..dtypes import DType
from ..op import Array, Op, Operand, Primitive, Shape, Spec


class Value(Operand):
    """An input, a constant or a node's result. An op applied to one adds a node, shaped by the op's rule."""

    __slots__ = ("graph", "shape", "dtype", "is_constant", "content")
    shape: Shape
    dtype: DType

    def __init__(self, graph: "Graph", like: Spec) -> None:
        self.graph, self.shape, self.dtype = graph, like.shape, like.dtype
        self.is_constant = False
        self.content: Any = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def _apply(self, op: Op, inputs: tuple[Array, ...]) -> Any:
        assert isinstance(op, Primitive), "only a run can tell the shapes of a user's op"
        values = [x if isinstance(x, Value) else self.graph.constant(x) for x in inputs]
        return self.graph.add(op, values, op.infer(*values))


class Node(NamedTuple):
    op: Op
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]


class Graph:
    """Nodes in an order in which they can run."""

    def __init__(self) -> None:
        self.inputs: list[Value] = []
        self.nodes: list[Node] = []
        self.outputs: list[Value] = []
        self._scalars: dict[tuple[DType, bytes], Value] = {}

    def constant(self, content: Any) -> Value:
        """A value that holds `content`: an array, a NumPy scalar, or a Python argument of a user's op."""
        key = (content.dtype, content.tobytes()) if isinstance(content, np.generic) else None
        if key in self._scalars:
            return self._scalars[key]
        value = Value(self, np.asarray(content))  # type: ignore[arg-type]
        value.is_constant, value.content = True, content
        if key is not None:
            self._scalars[key] = value
        return value

    def add(self, op: Op, inputs: Sequence[Value], results: Any) -> Any:
        """Add a node. Gives a value for a `Spec` or array, and a tuple of values for a tuple of them."""
        several = type(results) is tuple
        outputs = tuple([Value(self, like) for like in (results if several else (results,))])
        self.nodes.append(Node(op, tuple(inputs), outputs))
        return outputs if several else outputs[0]


def as_tuple(results: Any) -> tuple[Any, ...]:
    """An op's result or results, as a tuple."""
    return results if type(results) is tuple else (results,)
