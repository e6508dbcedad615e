"""The graph form: like the tape, a list of ops with their inputs."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..ops.base.dynamic import Require
from .devices import device_of, is_array
from .dtypes import DType
from .op import Array, Op, Operand, Primitive, Shape, Spec, Symbol
from .sizes import names_in, numbered, resolved, written


class Value(Symbol):
    """An input, a constant or a node's result. An op applied to one adds a node, shaped by the op's rule.

    In an `mg.Graph`, its shape may hold `Size`s. A name gets its number from the first shape that has it as a size.
    """

    __slots__ = ("graph", "shape", "dtype", "device", "is_constant", "content", "name")
    shape: Shape
    dtype: DType

    def __init__(self, graph: "Graph", like: Spec) -> None:
        self.graph, self.shape, self.dtype = graph, like.shape, like.dtype
        self.device = device_of(like)  # a GPU only in a trace of `jit`
        self.is_constant = False
        self.content: Any = None
        self.name = ""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def is_shaped_as(self, other: "Value") -> bool:
        """At any sizes."""
        return bool(written(self.shape) == written(other.shape))

    def _apply(self, op: Op, inputs: tuple[Array, ...]) -> Any:
        for x in inputs:
            if isinstance(x, Operand) and not isinstance(x, Value):  # a tensor records the op first
                return x._apply(op, inputs)
        return self.graph.apply(op, inputs)

    def _export(self, how: str) -> Array:
        return self.graph.known_content(self, how)  # type: ignore[attr-defined]

    def _rename(self, name: str) -> None:
        self.graph.rename(self, name)  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        return f"<{self.name or 'value'}: {self.dtype}{list(self.shape)}>"


class Node(NamedTuple):
    op: Op
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]

    @property
    def size_names(self) -> set[str]:
        """The sizes that the op's settings refer to. With any, it is no constant even if its inputs are."""
        return set(names_in(self.op._settings)) if isinstance(self.op, Primitive) else set()

    def op_at(self, sizes: Mapping[str, int]) -> Op:
        """The op, with numbers for the sizes in its settings."""
        if not (sizes and (names := self.size_names)):
            return self.op
        op = type(self.op)(*resolved(self.op._settings, sizes))
        if isinstance(op, Require) and not op.holds:
            op.message = f"{numbered(sorted(names), sizes)}, but {op.message}"
        return op


class Graph:
    """Nodes in an order in which they can run."""

    def __init__(self) -> None:
        self.inputs: list[Value] = []
        self.nodes: list[Node] = []
        self.outputs: list[Value] = []
        self.output_names: list[str] = []  # only in an `mg.Graph`, whose inputs go by the names of their values
        self._scalars: dict[tuple[DType, bytes], Value] = {}

    def constant(self, content: Any) -> Value:
        """A value that holds `content`: an array, a NumPy scalar, or a Python argument of a user's op."""
        key = (content.dtype, content.tobytes()) if isinstance(content, np.generic) else None
        if key in self._scalars:
            return self._scalars[key]
        value = Value(self, content if is_array(content) else np.asarray(content))  # type: ignore[arg-type]
        value.is_constant, value.content = True, content
        if key is not None:
            self._scalars[key] = value
        return value

    def apply(self, op: Op, inputs: Sequence[Array]) -> Any:
        """Add a node for an op that was called on values, and perhaps on arrays."""
        assert isinstance(op, Primitive), "only a run can tell the shapes of a user's op"
        values = [x if isinstance(x, Value) else self.constant(x) for x in inputs]
        return self.add(op, values, op.infer(*values))

    def add(self, op: Op, inputs: Sequence[Value], results: Any) -> Any:
        """Add a node. Gives a value for a `Spec` or array, and a tuple of values for a tuple of them."""
        several = type(results) is tuple
        outputs = tuple([Value(self, like) for like in (results if several else (results,))])
        self.nodes.append(Node(op, tuple(inputs), outputs))
        return outputs if several else outputs[0]


def names_in_shapes(values: Iterable[Value]) -> list[str]:
    """The names that the dynamic sizes of these values are made of."""
    return list(names_in(tuple([x.shape for x in values])))


def as_tuple(results: Any) -> tuple[Any, ...]:
    """An op's result or results, as a tuple."""
    return results if type(results) is tuple else (results,)
