"""`Graph`: the intermediate representation, a list of ops with their inputs and results in SSA form."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .devices import device_of, is_array
from .dtypes import DType
from .op import Array, Op, Operand, Primitive, Shape, Spec, Symbol
from .sizes import DYNAMIC_GRAPHS, names_in, shape_rule, written


class Value(Symbol):
    """A graph's input, constant or node result. An op applied to one adds a node, shaped by shape inference.

    In an `mg.Graph`, its shape may hold `Size`s. A name gets its number from the first shape that has it as a size.
    """

    __slots__ = ("graph", "shape", "dtype", "device", "is_constant", "content", "name", "strides")
    shape: Shape
    dtype: DType

    def __init__(self, graph: "Graph", like: Spec) -> None:
        self.graph, self.shape, self.dtype = graph, like.shape, like.dtype
        self.device = device_of(like)  # a GPU only in a trace of `jit`
        self.is_constant = False
        self.content: Any = None
        self.name = ""
        self.strides: tuple[int, ...] | None = None  # in bytes, for an input of compiled code that is not C-contiguous

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def is_shaped_as(self, other: "Value") -> bool:
        """Whether the two values have the same shape, whatever the dynamic sizes turn out to be."""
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
        """The dynamic sizes in the op's settings. With any, the node is not constant even if its inputs are."""
        return set(names_in(self.op._settings)) if isinstance(self.op, Primitive) else set()

    @property
    def all_size_names(self) -> set[str]:
        """Those in the shapes of its operands and results too."""
        return self.size_names.union(names_in_shapes(self.inputs + self.outputs))

    def op_at(self, sizes: Mapping[str, int]) -> Op:
        """The op, with numbers for the sizes in its settings."""
        return self.op._at(sizes) if sizes and self.size_names else self.op  # type: ignore[attr-defined]


class Graph:
    """A computation, as nodes in topological order. A graph can be the setting of an op."""

    def __init__(self, inputs: Iterable[Value] = (), nodes: Iterable[Node] = (), outputs: Iterable[Value] = ()) -> None:
        self.inputs, self.nodes, self.outputs = list(inputs), list(nodes), list(outputs)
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

    def value_of(self, x: Array) -> Value:
        if isinstance(x, Value) and x.graph is not self:
            raise ValueError(f"{x} belongs to another graph")
        return x if isinstance(x, Value) else self.constant(x)

    def apply(self, op: Op, inputs: Sequence[Array]) -> Any:
        """Add a node for an op that was called on values, and perhaps on arrays."""
        values = list(map(self.value_of, inputs))
        if isinstance(op, Primitive):
            return self.add(op, values, (shape_rule(op.infer) if DYNAMIC_GRAPHS else op.infer)(*values))
        # A custom op has no shape inference, so a run on ones has to tell.
        return self.add(op, values, op(*[x.content if x.is_constant else np.ones(x.shape, x.dtype) for x in values]))

    def add(self, op: Op, inputs: Sequence[Value], results: Any) -> Any:
        """Add a node. Gives a value for a `Spec` or array, and a tuple of values for a tuple of them."""
        several = type(results) is tuple
        outputs = tuple([Value(self, like) for like in (results if several else (results,))])
        self.nodes.append(Node(op, tuple(inputs), outputs))
        return outputs if several else outputs[0]

    def copy(self) -> "Graph":
        """An equal graph with values of its own, which passes may change."""
        graph, new = Graph(), dict[Value, Value]()

        def copied(values: Iterable[Value]) -> list[Value]:
            return [new.get(x) or new.setdefault(x, graph.constant(x.content)) for x in values]

        for x in self.inputs:
            graph.inputs.append(new.setdefault(x, Value(graph, x)))  # type: ignore[arg-type]
            new[x].strides = x.strides
        for op, inputs, outputs in self.nodes:
            new.update(zip(outputs, graph.add(op, copied(inputs), outputs)))
        graph.outputs = copied(self.outputs)
        return graph


def names_in_shapes(values: Iterable[Value]) -> list[str]:
    """The names that the dynamic sizes of these values are made of."""
    return list(names_in(tuple([x.shape for x in values])))


def as_tuple(results: Any) -> tuple[Any, ...]:
    """An op's result or results, as a tuple."""
    return results if type(results) is tuple else (results,)
