"""From a graph to ONNX steps: each op by its rule, or failing that, by the ops that it stands for."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...autograd.custom_rules import NotTraceable
from ...core import dtypes
from ...core.dtypes import bool_, float32, float64, int64
from ...core.graph import Graph, Node, Value
from ...core.liveness import live_nodes
from ...core.op import Effect, Fused, Op, Primitive, Spec
from ...core.sizes import DynamicSizeError, Expression, Size, evaluate, names_in, rescoped, written
from ...ops.arrays.index import Slice
from ...ops.arrays.shape import Reshape
from ...ops.base.broadcasts import collapsed
from ...ops.base.call import Call
from ...ops.base.dynamic import Require
from ...ops.elementwise.family import Elementwise
from ...ops.linalg.product import Affine, Matmul, StackedAffine
from ...ops.neural.loop import Loop
from ...ops.neural.recurrent import Elman, Gru, Lstm
from ...passes.decomposition import as_scan
from ...transforms.control.ops import Cond, Control, Scan, While
from ...transforms.staging import Staging, Subgraph, stage
from ..inlining import body_of, is_plain
from . import arrays, control, elementwise, layers
from .builder import Board, Body, NoForm, Wire, working_type

_RULES = elementwise.RULES | arrays.RULES | layers.RULES
# Rules for the ops that make a tensor of sizes alone.
_MAKERS: dict[str, Callable[[Any, Board], Wire]] = {
    "number": lambda op, board: board.of(op.number, working_type(op.dtype)),
    "arange": lambda op, board: board.of(op.start, int64)("Range", op.stop, op.step),
    "require": lambda op, board: board.of(op.holds, bool_),
}
# Where the ops that check values find them wrong.
_FAULTS: dict[str, Callable[..., Wire]] = {
    "require": lambda op, board: ~board.of(op.holds, bool_),
    "refuse": lambda op, board, wrong, values: wrong,
    "check_increasing": lambda op, board, a, b: ~(a <= b),
    "check_range": lambda op, board, x: (x.cast(int64) < op.start) | (x.cast(int64) >= op.stop),
    "check_labels": lambda op, board, x: ((x < 0) | (x >= op.classes)) & ~x.cast(int64).equals(op.ignored),
}
_ARITHMETIC = {"+": "add", "*": "multiply", "//": "floor_divide", "%": "remainder", "/": "divide", "**": "power"}
_ARITHMETIC |= {"min": "minimum", "max": "maximum", "==": "equal", "!=": "not_equal", "<": "less", "<=": "less_equal"}


class Draft(Subgraph):
    """A graph for the ops that one node stands for. It has its own sizes, so the user's graph stays as it is."""

    def __init__(self, facts: Sequence[Expression]) -> None:
        super().__init__()
        self.facts = facts

    def guess(self, size: Size) -> Any:
        return evaluate(size.expression, {name: 10007 + 100 * place for place, name in enumerate(names_in(size))})

    def decide(self, condition: Size, *, strict: bool) -> bool:
        """As the graph requires; else as for large and unequal sizes, the case that takes no shortcut."""
        symbol, *sides = condition.expression
        if symbol in ("==", "!=") and any(("==", *pair) in self.facts for pair in (sides, sides[::-1])):
            return bool(symbol == "==")
        return condition.expression in self.facts or bool(self.guess(condition))


class Translation:
    def __init__(self, graph: Graph) -> None:
        self.board = Board(lambda size: self._computed(size.expression))
        self.wires: dict[Value, Wire] = {}
        self.constants: dict[Value, Wire] = {}  # of a broadcast, what it repeats
        self.axes: dict[str, tuple[Wire, int]] = {}  # where each named size can be read
        self.facts = _facts(graph)
        self.makers = {x: node for node in graph.nodes for x in node.outputs}
        self.users: dict[Value, list[Op | None]] = {}  # `None` stands for an output

    def bind(self, value: Value, wire: Wire) -> None:
        wire = self.wires[value] = wire.cast(value.dtype)
        wire.name = wire.name or value.name
        for axis, size in enumerate[Any](value.shape):
            if type(size) is Size and type(size.expression) is str:
                self.axes.setdefault(size.expression, (wire, axis))

    def check_sizes(self, value: Value, wire: Wire) -> None:
        """ONNX Runtime does not compare the axes of inputs that share a name."""
        for axis, size in enumerate[Any](value.shape):
            if type(size) is Size and self.axes.get(size.expression) != (wire, axis):
                self.board.faults.append(~wire.length(axis).equals(self._computed(size.expression)))

    def wire(self, value: Value) -> Wire:
        if value in self.wires:
            return self.wires[value]
        content = np.asarray(value.content)
        if value not in self.constants:
            self.constants[value] = self.board.constant(collapsed(content) if content.size else content)
            self.constants[value].name = value.name
        if (wire := self.constants[value]).content.shape == content.shape:
            return wire
        return wire.cast(working_type(wire.dtype))("Expand", content.shape).cast(wire.dtype)

    def operand(self, value: Value) -> Wire:
        wire = self.wire(value).cast(working_type(value.dtype))
        wire.shape = value.shape
        return wire

    def _computed(self, expression: Expression) -> Wire:
        if type(expression) is str:
            wire, axis = self.axes[expression]
            return wire.length(axis)
        if type(expression) is not tuple:
            return self.board.of(expression, float64 if type(expression) is float else int64)
        dtype = int64 if Size(expression).is_integer else float64
        sides = [self._computed(side).cast(dtype) for side in expression[1:]]
        return _RULES[_ARITHMETIC[expression[0]]](None, *sides)  # type: ignore[no-any-return]

    def add_all(self, graph: Graph) -> list[Wire]:
        """The outputs of a graph whose inputs have been bound. Rules look back at earlier wires, so all are kept."""
        nodes, outputs = live_nodes(graph, _is_check), graph.outputs
        self.users.update({x: [*self.users.get(x, ()), None] for x in outputs})
        for node in nodes:
            for x in node.inputs:
                self.users.setdefault(x, []).append(node.op)
        for node in nodes:
            self._add(node)
        return [self.wire(x) for x in outputs]

    def _add(self, node: Node) -> None:
        try:
            results = self._results(node)
        except NoForm as error:
            raise (
                error if error.args and (_is_traced(node.op) or isinstance(node.op, Control)) else NoForm(node)
            ) from None
        for value, wire in zip(node.outputs, results):
            self.bind(value, wire)

    def _results(self, node: Node) -> Sequence[Wire]:
        """Results at the end that nothing uses may be left out."""
        op, inputs, outputs = node
        if _is_traced(op):
            return self._inlined(node)
        if not isinstance(op, Primitive) or not all(dtypes.kind(x.dtype) in "buif" for x in (*inputs, *outputs)):
            raise NoForm
        if isinstance(op, Control):
            return self._control(node, [self.wire(x) for x in inputs])
        if isinstance(op, Call):  # which may have the name of a user's op
            return self._traced(Call.decompose, op, inputs, [self.wire(x) for x in inputs])
        if op._name in _FAULTS:
            self.board.faults.append(
                _FAULTS[op._name](op, self.board, *map(self.operand, inputs)).flat().any([0], False)
            )
        if op._name in _MAKERS:
            return [_MAKERS[op._name](op, self.board)]
        count = max([place + 1 for place, x in enumerate(outputs) if x in self.users], default=1)
        if isinstance(op, Loop):
            return self._recurrent(node, count) or self._traced(_scanned, op, inputs, [self.wire(x) for x in inputs])
        results = _RULES[op._name](op, *map(self.operand, inputs)) if op._name in _RULES else None
        if len(results := [results] if isinstance(results, Wire) else results or []) >= count:
            return results
        operands = [self.wire(x) for x in inputs]
        if formula := elementwise.FORMULAS.get(op._name, op.decompose if isinstance(op, Elementwise) else None):
            specs = [Spec((), working_type(x.dtype)) for x in inputs]
            return self._traced(lambda op, *tensors: formula(*tensors), op, specs, operands, 1)
        if isinstance(op, Fused):
            return self._traced(type(op).decompose, op, inputs, operands, count)
        raise NoForm

    def _inlined(self, node: Node) -> list[Wire]:
        body = body_of(node)
        self.wires.update({own: self.wire(x) for own, x in zip(body.inputs, node.inputs) if not is_plain(x)})
        self.facts += _facts(body)
        return self.add_all(body)

    def _traced(
        self,
        function: Callable[..., Any],
        op: Op,
        specs: Sequence[Any],
        wires: Sequence[Wire],
        count: int | None = None,
    ) -> list[Wire]:
        """The first `count` results of `function(op, *tensors)`."""
        draft = Draft(self.facts)
        specs = [Spec(rescoped(x.shape, draft), x.dtype) for x in specs]
        try:
            stage(partial(function, type(op)(*rescoped(op._settings, draft))), specs, Staging(draft))
        except DynamicSizeError:
            raise NoForm from None
        self.wires.update({value: wire.cast(value.dtype) for value, wire in zip(draft.inputs, wires)})
        draft.outputs = draft.outputs[:count]
        return self.add_all(draft)

    def _control(self, node: Node, wires: Sequence[Wire]) -> list[Wire]:
        def inline(body: Graph, given: Sequence[Wire]) -> list[Wire]:
            self.wires.update({x: wire.of_rank(x.ndim) for x, wire in zip(body.inputs, given)})
            return [wire.of_rank(y.ndim) for y, wire in zip(body.outputs, self.add_all(body))]

        match node.op:
            case Scan():
                return control.scan(self.board, inline, node, wires, self.facts)
            case While():
                return control.while_loop(self.board, inline, node.op, wires)
            case Cond():
                return control.cond(self.board, inline, node.op.bodies, wires)
        raise NoForm

    def _recurrent(self, node: Node, count: int) -> list[Wire] | None:
        """ONNX's own cells. They start with the linear map of the input, and keep no state but `h` for each step."""
        op: Any = node.op
        if type(op) not in (Elman, Gru, Lstm) or count > op._states:
            return None
        states, (sequence,), fixed = op.split(node.inputs)
        linear = self.makers.get(sequence)
        if linear and type(linear.op) is Reshape:
            linear = self.makers.get(linear.inputs[0])
        if not linear or type(linear.op) not in (Affine, StackedAffine, Matmul) or sequence.dtype != float32:
            return None
        x, weight, *bias = linear.inputs
        is_whole = written(linear.outputs[0].shape[-1]) == written(sequence.shape[-1])
        if weight.ndim != 2 or not is_whole or (type(op) is Lstm and fixed[1:]):
            return None
        for user in self.users[node.outputs[1]] if count > 1 else ():
            if not (type(user) is Slice and written(user.key) == (0 if op.reverse else -1,)):
                return None
        return layers.recurrent(
            op,
            self.operand(x).reshape(*sequence.shape[:2], x.shape[-1]),
            self.operand(weight) if bias else self.operand(weight).transpose([1, 0]),
            self.operand(bias[0]) if bias else None,
            *map(self.operand, (*states, *fixed)),
        )


def _scanned(op: Loop, *inputs: Any) -> Any:
    return as_scan(op, inputs)(*inputs)[op._states :]


def _is_traced(op: Op) -> bool:
    return op._is_custom and op.inline is not False


def _facts(graph: Graph) -> list[Expression]:
    return [written(node.op.holds) for node in graph.nodes if isinstance(node.op, Require)]


def _is_check(node: Node) -> bool:
    if isinstance(node.op, Control | Call):
        return node.op._effect >= Effect.CHECK
    return isinstance(node.op, Primitive) and node.op._name in _FAULTS


def translated(graph: Graph) -> Body:
    translation = Translation(graph)
    inputs = [Wire(translation.board, x.dtype) for x in graph.inputs]
    for value, wire in zip(graph.inputs, inputs):
        translation.bind(value, wire)
        translation.check_sizes(value, wire)
    try:
        outputs = translation.add_all(graph)
    except NotTraceable as error:
        raise NotImplementedError(f"to_onnx: {error}") from error
    except NoForm as error:
        op, operands, results = error.args[0]
        fix = "replace that value, or remove the outputs that need it"
        if op._name == "random_state":
            fix = "the graph draws random numbers; make the noise an input, or for dropout call model.eval() first"
        elif not isinstance(op, Primitive) and operands:
            fix = f"it is called back, and a file cannot do that; {fix}"
        raise NotImplementedError(
            f"to_onnx: the op {op._name} has no ONNX form, where it gives {results[0]} from {list(operands)}; {fix}"
        ) from None
    for fault in translation.board.fault():  # ONNX cannot assert, but it is an error to gather from beyond the end
        checked = outputs[0].unsqueeze(0).take(fault.cast(int64))
        checked.name = "check_of_sizes_and_values"
        outputs[0] = checked("Identity")
    return Body(inputs, translation.board.steps, outputs)
