"""The trie of op sequences that a function's calls have recorded. Each path from its root is a graph."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ....autograd.complex_rules import lacks_rule
from ....core.dtypes import DType, is_differentiable
from ....core.graph import Graph, Node, Value, as_tuple
from ....core.op import Array, Effect, Primitive, Shape, Spec
from ....ops.arrays.index import Index, Update
from ....ops.arrays.shape import Reshape
from ....ops.base.broadcasts import collapsed
from ....ops.base.operands import Cast
from ....ops.elementwise.family import Elementwise
from ....ops.elementwise.kinks import PastKinks
from ....ops.linalg.decompositions import Spectral
from ....ops.neural.loop import Loop
from ....transforms.control.ops import Control
from .branches import SizeBranch

NEED_THE_WHOLE_PASS = (PastKinks, Spectral)  # see `autograd/kinks.py` and `autograd/repeated_eigenvalues.py`
_MOST_PEEKED = 16  # ops that NumPy may run to give one value ahead of the others
_ELEMENTS_PER_OP = 5000  # that NumPy goes through in the time that Python needs for an op
_OPS_PER_CELL = 12  # in a step of a recurrent layer
_NO_GRAPH = Graph()


class Slot(Value):
    """An input or a result along a path."""

    __slots__ = ("spec", "position", "node", "peek_cost", "is_view", "layout", "is_copy")

    def __init__(self, like: Spec, position: int | None = None, node: Node | None = None) -> None:
        super().__init__(_NO_GRAPH, like)
        self.spec = Spec(like.shape, like.dtype)
        self.position, self.node = position, node  # among the inputs; or else what computes it
        # How many ops NumPy needs for it, if it gives the very bits of native code: integer arithmetic and views.
        self.peek_cost: int | None = 0 if node is None else None
        self.is_view = node is None  # of an input
        # An array without memory, with the strides that eager mode would give it
        self.layout = _layout(like.shape, like.dtype, getattr(like, "strides", None))
        self.is_copy = False  # whether it is a reshape that NumPy cannot make a view


@lru_cache(1024)
def _layout(shape: Shape, dtype: DType, strides: Shape | None) -> Array:
    strides = strides or tuple([math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))])
    return as_strided(np.empty(1, dtype), shape, strides)


def constant(content: Array) -> Slot:
    slot = Slot(content)
    slot.is_constant, slot.content = True, content
    return slot


def content_key(x: Array) -> Any:
    """What tells a constant from any other."""
    return type(x), x.shape, x.dtype, x.strides, collapsed(x).tobytes()


class Step:
    """A node of the trie: one op, or without one just some new inputs."""

    def __init__(self, before: "Step | None" = None, inputs: Sequence[Slot] = ()) -> None:
        self.before, self.inputs = before, inputs
        self.node: Any = None  # a `Node` of slots
        self.several = self.may_fail = False
        self.count: int = before.count if before else 0  # of the ops up to here
        self.elements: int = before.elements if before else 0  # that those read and write
        # For its node on the tape: which results have an edge, unless it is unusual; and the operands saved as specs.
        self.edges: list[int] | None = None
        self.unread: list[tuple[int, Spec]] = []
        self.next: dict[Any, Step] = {}
        self.branch: SizeBranch | None = before.branch if before else None  # if it was recorded for new sizes
        self.runner: Any = None  # the compiled graph of the path that ends here
        self.shortcut: Any = None  # where a memoized stretch that starts here ends

    def compute(self, op: Primitive, operands: Sequence[Slot], results: Any) -> None:
        """Make this the step of an op, whose `results` are as `infer` gives them."""
        outputs = tuple([Slot(like) for like in as_tuple(results)])
        self.node, self.several = Node(op, tuple(operands), outputs), type(results) is tuple
        self.may_fail = op._effect > Effect.NONE or isinstance(op, Control)  # a loop may be interrupted for good
        self.count += 1
        if self.branch:
            constants = [collapsed(np.asarray(x.content)) for x in operands if x.is_constant]
            self.branch.kilobytes += 1 + 2 * sum([x.nbytes for x in constants]) // 1024  # the key has a copy
        floats = [at for at, slot in enumerate(outputs) if is_differentiable(slot.dtype)]
        is_usual = not lacks_rule(op, operands) and not isinstance(op, NEED_THE_WHOLE_PASS)
        self.edges = floats if floats and is_usual else None
        self.unread = [
            (at, x.spec) for at, x in enumerate(operands) if not op._reads_inputs and is_differentiable(x.dtype)
        ]
        if not op._is_view:
            touched = [*operands[1:]] if isinstance(op, Update) else [*operands[isinstance(op, Index) :], *outputs]
            self.elements += sum([x.size for x in touched])
        if isinstance(op, Control):
            self.elements += _ELEMENTS_PER_OP * op.work(*operands)
        elif isinstance(op, Loop):
            self.elements += _ELEMENTS_PER_OP * _OPS_PER_CELL * outputs[0].shape[0]
        costs: list[Any] = [x.peek_cost for x in operands]
        for slot in outputs:
            is_exact = op._is_view or (isinstance(op, Elementwise | Cast) and slot.dtype.kind in "biu")
            can_peek = is_exact and None not in costs and sum(costs) < _MOST_PEEKED
            slot.node, slot.peek_cost = self.node, sum(costs) + 1 if can_peek else None
            slot.is_view = can_peek and op._is_view and all(x.is_view for x in operands)
        if op._is_view and len(operands) == 1:
            _follow_layout(op, operands[0].layout, outputs[0])

    def path(self) -> "list[Step]":
        """The steps from the root to here."""
        steps = [self]
        while before := steps[-1].before:
            steps.append(before)
        return steps[::-1]

    def graph(self, outputs: Sequence[Value]) -> Graph:
        path = self.path()
        return Graph([x for step in path for x in step.inputs], [step.node for step in path if step.node], outputs)


def _follow_layout(op: Primitive, source: Array, result: Slot) -> None:
    try:
        result.layout = source.reshape(result.shape, copy=False) if type(op) is Reshape else op.forward(source)
    except ValueError:
        result.is_copy, result.is_view = True, False
