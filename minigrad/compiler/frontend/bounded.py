"""Programs that serve a graph at many sizes: they are compiled for a bound, and get masks for the true size."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...core.graph import Graph, Value
from ...core.op import Array
from ...ops.arrays.index import Update
from ...passes.padding.builder import Unpaddable
from ...passes.padding.graphs import Examples, PaddedGraph, form, pad, simplified
from ...transforms.control.bodies import interned
from ..program import Program, build

_EXAMPLES = 6  # that a family keeps
_FAMILIES, _VARIANTS = 64, 8  # of a function, and of a family
# Padding may multiply the elements that a graph computes by this, and add so many.
_WASTE, _SLACK = 5, 200_000


def _rounded_up(size: float) -> int:
    """To 8, or else to the next number with at most three significant bits."""
    unit = max(1 << max(int(size).bit_length() - 3, 0), 8)
    return -int(-size // unit) * unit


def _generous(sizes: tuple[int, ...]) -> int:
    """A bound for all these sizes, and for the somewhat larger ones that their spread makes likely."""
    return _rounded_up(max(sizes) + (max(sizes) - min(sizes)) / 4)


def _tight(sizes: tuple[int, ...]) -> int:
    """A bound for the latest size."""
    return min(_rounded_up(1.5 * sizes[-1]), _generous(sizes))


def _elements(graph: Graph) -> int:
    """How many elements a graph's ops write."""
    busy = [node for node in graph.nodes if not node.op._is_view]
    return sum([x.size for op, inputs, outputs in busy for x in (inputs[1:] if isinstance(op, Update) else outputs)])


class BoundedProgram:
    """A `Program` for one size, which runs the one for its bound. It overwrites no input."""

    finish = None

    def __init__(self, program: Program, graph: Graph, padded: PaddedGraph, waste: int) -> None:
        self._program, self._given, self.waste = program, padded.given, waste
        self.kilobytes = sum([x.nbytes for x in padded.given]) // 1024  # that it holds for this size alone
        self._inputs = list(map(_padding, graph.inputs, padded.graph.inputs))
        self._outputs = list(map(_padding, graph.outputs, padded.graph.outputs))
        self.own_arrays: list[Array] = []
        self.in_place = self.patched = set[int]()

    def start(self, arrays: tuple[Array, ...]) -> tuple[Array, ...] | None:
        program, inputs, outputs = self._program, list(arrays[: len(self._inputs)]), arrays[len(self._inputs) :]
        for at, padding in enumerate(self._inputs):
            if padding:
                inputs[at] = np.zeros(padding.shape, arrays[at].dtype)
                inputs[at][padding.true] = arrays[at]
        results = [np.empty(padding.shape, y.dtype) if padding else y for y, padding in zip(outputs, self._outputs)]
        ready: Any = (*program.own_arrays, *inputs, *self._given, *results)
        ready = program.start(ready) if program.start else ready
        if ready is None or (program.finish and program.finish(ready)):
            return None
        for y, result, padding in zip(outputs, results, self._outputs):
            if padding:
                y[...] = result[padding.true]
        return arrays

    def describe(self) -> list[str]:
        first, *rest = self._program.describe()
        shapes = ", ".join(dict.fromkeys([str(padding.shape) for padding in self._inputs if padding]))
        return [f"{first}, for any sizes{f' up to {shapes}' if shapes else ' within its bounds'}", *rest]


class _Padding(NamedTuple):
    shape: tuple[int, ...]
    true: tuple[slice, ...]


def _padding(true: Value, padded: Value) -> _Padding | None:
    return None if true.shape == padded.shape else _Padding(padded.shape, tuple(map(slice, true.shape)))


class _Variant(NamedTuple):
    pad: Callable[[Graph], PaddedGraph]
    key: Hashable
    elements: int
    program: Program


class _Family:
    """Graphs of one form."""

    visits = 0
    is_unpaddable = False

    def __init__(self) -> None:
        self.examples: dict[Graph, None] = {}  # interned, the latest last
        self.variants: list[_Variant] = []  # the smallest first

    def note(self, graph: Graph) -> None:
        self.visits += 1
        self.examples.pop(graph := interned(graph), None)
        self.examples[graph] = None
        if len(self.examples) > _EXAMPLES:  # the extremes tell the most
            earlier = sorted(list(self.examples)[:-1], key=_elements)
            del self.examples[earlier[len(earlier) // 2]]


class Families:
    """The bounded programs of a function. A form of graph gets one when it comes for the `patience`-th time."""

    def __init__(self, patience: int) -> None:
        self._patience, self._families = patience, dict[Hashable, _Family]()
        self.is_learning = False  # whether the latest graph that got no program may yet lead to one

    def program_for(self, graph: Graph, may_compile: Callable[[int], bool]) -> BoundedProgram | None:
        """`may_compile` is told the number of ops, and is asked only if it is the last obstacle."""
        simple, self.is_learning = simplified(graph), False
        if not all(x.size for node in simple.nodes for x in (*node.inputs, *node.outputs)):
            return None  # it cannot be padded, which tells nothing of its family
        if (family := self._families.get(key := form(simple))) is None:
            if len(self._families) >= _FAMILIES:
                return None
            family = self._families[key] = _Family()
        elements = _elements(simple)
        most = _WASTE * elements + _SLACK
        for variant in family.variants:
            padded = _padded(variant.pad, simple) if elements <= variant.elements <= most else None
            if padded and _key(padded.graph) == variant.key:
                return BoundedProgram(variant.program, graph, padded, variant.elements - elements)
        if family.is_unpaddable or len(family.variants) >= _VARIANTS:
            return None
        family.note(simple)
        self.is_learning = family.visits < self._patience
        if self.is_learning or len(family.examples) < 2:
            return None
        examples = Examples(list(family.examples))
        for bound_of in _generous, _tight:
            if not (padded := _padded(padder := partial(pad, examples=examples, bound_of=bound_of), simple)):
                family.is_unpaddable = not family.variants
                return None
            if (cost := _cost(padded.graph, simple)) <= most and may_compile(len(graph.nodes)):
                program = build(padded.graph.copy(), {})
                variant = _Variant(padder, _key(padded.graph), cost, program)
                family.variants = sorted([*family.variants, variant], key=lambda each: each.elements)
                return BoundedProgram(program, graph, padded, cost - elements)
        return None


def _padded(padder: Callable[[Graph], PaddedGraph], graph: Graph) -> PaddedGraph | None:
    try:
        return padder(graph)
    except Unpaddable:
        return None


def _cost(padded: Graph, graph: Graph) -> int:
    """The elements that a bounded program writes, with its copies of inputs and outputs."""
    copied: Sequence[Value] = [new for old, new in zip(graph.inputs, padded.inputs) if new.shape != old.shape]
    return _elements(padded) + sum([x.size for x in (*copied, *padded.outputs)])


def _key(graph: Graph) -> Hashable:
    return interned(graph), *[x.strides for x in graph.inputs]
