"""Lowering a graph to a `Plan`: each op becomes a view, statements for kernels, or a call of NumPy.

The view of a complex value is real, with a last axis for the two parts. Only NumPy knows it for complex.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import reduce
from itertools import accumulate
from typing import Any

import numpy as np

from ...core.dtypes import DType, float32, float64, int64, real_type
from ...core.graph import Graph, Node, Value
from ...core.interpreter import interpret
from ...core.op import Op, Shape, Spec
from ...ops.arrays import keys
from ...ops.arrays.cumulative import Cumulative
from ...ops.arrays.index import AddAt, Assign, Index, Slice, needs_float64
from ...ops.arrays.reduce import Argmax, ArgReduction, Max, Reduction, Sum
from ...ops.arrays.scatter import MaxAt
from ...ops.arrays.shape import BroadcastTo, Concatenate, Reshape, Transpose
from ...ops.arrays.sorting import Argsort, Pick, Place
from ...ops.arrays.window import Fold, Pad, Unfold, Windowed
from ...ops.base.operands import Cast, Stack
from ...ops.elementwise.arithmetic import Add, Complex, ComplexPart
from ...ops.elementwise.family import Elementwise
from ...ops.elementwise.logic import LogicalNot
from ...ops.linalg.product import Matmul
from ...ops.linalg.solvers import MatrixOp
from ...ops.neural.loop import Loop
from ...passes.decomposition import as_scan, decompose, expand
from ...passes.fourier import ShortFft
from ...passes.padding.masked import Masked
from ...transforms.control.ops import Cond, Control, Scan, While
from ...transforms.staging import stage
from . import algorithms
from .bounds import check_bounds
from .patches import patch_chains
from .plan import NumPyCall, Plan, constant, fresh, order_like
from .tuning import Tuning
from .views import Buffer, View, run

_VIEWS = Transpose | BroadcastTo | Reshape | Slice | Unfold | ComplexPart


class Lowering:
    """A graph's `plan`, with the buffers of its `inputs` and `outputs`. `has_rule` says which ops are native."""

    def __init__(
        self, graph: Graph, has_rule: Callable[[Op, DType], bool], tuning: Tuning, replaces: Mapping[int, Value | None]
    ) -> None:
        self.plan, self._has_rule = Plan(tuning), has_rule
        self._constants: dict[Value, View] = {}
        self._users: defaultdict[Value, list[Node | None]] = defaultdict(list)  # `None` for the caller
        # The values in each buffer that kernels write. When none has a user left, the buffer is dead.
        self._aliases: dict[Buffer, list[Value]] = {}
        self._done: set[int] = set()
        expand(graph, self._decomposition)
        given = list(map(_input, graph.inputs))
        self.inputs = [x.buffer for x in given]
        chains = patch_chains(graph, [x for x in replaces.values() if x])
        # The outputs that are inputs with patches. Each starts as its input, and is read in place of that.
        self.patched = {
            at for at, x in replaces.items() if x in chains and chains[x][-1].outputs[0] is graph.outputs[at]
        }
        self._patches = {node.outputs[0] for at in self.patched for node in chains[replaces[at]]}  # type: ignore[index]
        patched = {replaces[at]: _fresh_for(graph.outputs[at]) for at in self.patched}
        results = self._lower(graph, list(map(patched.get, graph.inputs, given)))
        made = {x.buffer for item in self.plan.items if isinstance(item, NumPyCall) for x in item.results}
        made |= self._aliases.keys()
        self.outputs: list[Buffer] = []
        made -= {x.buffer for x in patched.values()}
        for at, x in enumerate(results):
            is_own = at in self.patched or (x.buffer in made and x.covers_buffer)
            self.outputs.append((x if is_own else self._copy_of(x)).buffer)
            made.discard(x.buffer)
        check_bounds(self.plan.items)

    def _decomposition(self, node: Node) -> Graph | None:
        """The decomposition of an elementwise op that lacks only a rule to be native."""
        op, inputs, outputs = node
        if not isinstance(op, Elementwise) or not op.decompose or self._has_rule(op, outputs[0].dtype):
            return None
        if not all(map(_fits_kernels, (*inputs, *outputs))):
            return None
        body = stage(op.decompose, inputs).graph
        decompose(body)
        return body

    def _copy_of(self, x: View) -> View:
        if _fits_kernels(x):
            return self.plan.copy(x)
        source, result = (Value(Graph(), Spec(x.shape, x.dtype)) for _ in range(2))
        return self._in_numpy(Node(Cast(x.dtype), (source,), (result,)), [x])[0]

    def _lower(self, graph: Graph, given: Sequence[View]) -> list[View]:
        for user, inputs in [*[(node, node.inputs) for node in graph.nodes], (None, graph.outputs)]:
            for x in inputs:
                self._users[x].append(user)
        outputs: list[Any] = interpret(graph, list[Any](given), self._lower_node, lambda constant: constant)
        return list(map(self._view, outputs))

    def _lower_node(self, node: Node, inputs: list[Any]) -> list[View]:
        self._done.add(id(node))
        if node.outputs[0] in self._patches:
            results = [self.plan.mark_rewritten(inputs[0])]
            operands = tuple([x for x in inputs if isinstance(x, View)])
            self.plan.items.append(NumPyCall(node, operands, tuple(results), is_patch=True))
        elif not self._is_native(node):
            results = self._in_numpy(node, [x for x in inputs if isinstance(x, View)])
        elif isinstance(node.op, Loop | Masked | Control | MatrixOp):
            given, results = list(map(self._view, inputs)), [fresh(y.shape, y.dtype) for y in node.outputs]
            self._aliases |= {x.buffer: [] for x in results}
            if isinstance(node.op, Loop):
                self._recurrent(node, node.op, given, results)
            elif isinstance(node.op, Masked):
                self._recurrent(_unmasked(node), node.op.loop, given[1:], results, given[0])
            elif isinstance(node.op, Control):
                self._control(node.op, given, results)
            else:
                algorithms.matrices(self.plan, node.op, given, results)
        elif isinstance(node.op, ShortFft):
            results = algorithms.fft(self.plan, node.op, list(map(self._view, inputs)))
            self._aliases |= {x.buffer: [] for x in results}
        else:
            results = [self._result(node, *map(self._view, inputs))]
            if not isinstance(node.op, _VIEWS):
                self._aliases.setdefault(results[0].buffer, [])
        for value, view in zip(node.outputs, results):
            self._aliases.get(view.buffer, []).append(value)
        return results

    def _view(self, x: View | Value) -> View:
        """A constant gets a buffer only when native code needs it."""
        if isinstance(x, Value) and x not in self._constants:
            self._constants[x] = constant(
                np.stack([x.content.real, x.content.imag], -1) if x.dtype.kind == "c" else np.asarray(x.content)
            )
        return self._constants[x] if isinstance(x, Value) else x

    def _in_numpy(self, node: Node, inputs: Sequence[View]) -> list[View]:
        results = list(map(_fresh_for, node.outputs))
        self.plan.items.append(NumPyCall(node, tuple(inputs), tuple(results)))
        return results

    def _is_native(self, node: Node) -> bool:
        op, inputs, outputs = node
        if isinstance(op, Complex | ComplexPart):
            return all(x.size and x.dtype.char in "fdFD" for x in (*inputs, *outputs))
        if not all(map(_fits_kernels, (*inputs, *outputs))):
            return False
        if isinstance(op, Masked):
            return self._is_native(_unmasked(node))
        if isinstance(op, Loop):
            states, sequences, _ = op.split(inputs)
            batches = {x.shape[:1] for x in states} | {x.shape[1:2] for x in (*sequences, *outputs)}
            return len(batches) == 1 and self._is_native_body(_scan_of_group(node, op).body)
        if isinstance(op, Control):
            fits = len(inputs) + len(outputs) < self.plan.tuning.max_loop_operands // 2
            return fits and (not isinstance(op, Scan) or op.steps(inputs)) and all(map(self._is_native_body, op.bodies))
        if isinstance(op, MatrixOp):
            return algorithms.has_algorithm(op, inputs, self.plan.tuning)
        if isinstance(op, Assign):  # its values may broadcast to nothing
            return 0 not in keys.selected_shape(op.key, inputs[0].shape, inputs[2:])  # type: ignore[arg-type]
        if isinstance(op, Argsort):
            return op.count <= self.plan.tuning.max_top_k or self._can_sort(op, inputs[0].shape)
        if isinstance(op, MaxAt):
            return keys.ARRAY in op.key
        if isinstance(op, Matmul | AddAt | Fold):
            return outputs[0].dtype.kind in ("f" if isinstance(op, Matmul) else "fiu")
        moves = _VIEWS | Concatenate | Stack | Pad | Index | Pick | Place | ArgReduction | ShortFft
        return isinstance(op, moves) or self._has_rule(op, outputs[0].dtype)

    def _can_sort(self, op: Argsort, shape: Shape) -> bool:
        return shape[op.axis] <= self.plan.tuning.max_sorted and self._has_rule(op, int64)

    def _is_native_body(self, body: Graph) -> bool:
        expand(body, self._decomposition)
        return all(map(self._is_native, body.nodes))

    def _result(self, node: Node, x: View, *others: View) -> View:
        plan, op, shape, dtype = self.plan, node.op, node.outputs[0].shape, node.outputs[0].dtype
        match op:
            case Transpose():
                return x.transpose(op.axes)
            case BroadcastTo():
                return x.broadcast(shape)
            case Reshape():
                return plan.reshape(x, shape)
            case Slice():
                return plan.strided(x).at(op.key)
            case Unfold():
                return _windows(op, plan.strided(x))
            case ComplexPart():
                return plan.strided(x).along(len(shape), int(op.imaginary))
            case Complex():
                result = _fresh_for(node.outputs[0])
                for at, part in enumerate((x, *others)):
                    plan.write(result.along(len(shape), at), part)
                return result
            case Elementwise() | Cast():
                return plan.compute(op, dtype, x, *others)
            case Matmul():
                return plan.matmul(x, others[0], transposed=self._is_only_transposed(node.outputs[0]))
            case ArgReduction():
                places = plan.best(x, op.axes[0], 1, largest=isinstance(op, Argmax), nan_wins=True)
                return places if op.keepdims else places.along(op.axes[0], 0)
            case Reduction():
                return plan.reduce(op, x)
            case Cumulative():
                return plan.scan(op, x, op.axis, op.reverse)
            case Argsort() if self._can_sort(op, x.shape) and not algorithms.suits_lanes(op, x, plan.tuning):
                return algorithms.argsort(plan, op, x)
            case Argsort():
                return plan.best(x, op.axis, op.count, largest=op.descending, nan_wins=op.descending)
            case Pick():
                return plan.gather(*self._along(plan.strided(x), op.axis, others[0]))
            case Place():
                result = plan.mark_rewritten(plan.write(fresh(shape, dtype), _filled(0, dtype)))
                plan.scatter(*self._along(result, op.axis, others[0]), x)
                return result
            case Index():
                return plan.gather(*self._picked(plan.strided(x), op.key, others))
            case Concatenate() | Stack():
                return self._joined(op, (x, *others), shape)
            case Pad():
                return self._padded(op, x, shape)
            case Fold():
                return self._folded(op, x, shape)
            case Assign():
                return self._updated(x, [(op.key, others[0], others[1:])])
            case MaxAt():
                return self._updated(x, [(op.key, others[0], others[1:])], Max)
        assert isinstance(op, AddAt)
        return self._updated(x, list(op.patches(others)), Sum)

    def _is_only_transposed(self, matrix: Value) -> bool:
        swap = (*range(matrix.ndim - 2), matrix.ndim - 1, matrix.ndim - 2)
        return all(user and isinstance(user.op, Transpose) and user.op.axes == swap for user in self._users[matrix])

    # Indexing

    def _along(self, x: View, axis: int, indices: View) -> tuple[View, View]:
        """The start of each row for each of its indices, and the offsets from there."""
        return x.along(axis, (0, 1, 1)).broadcast(indices.shape), self.plan.offsets(indices, x.axes[axis])

    def _picked(self, x: View, key: keys.Key, arrays: Sequence[View]) -> tuple[View, View]:
        """What the key would select if all arrays were zero, and the offsets from there."""
        entries = [entry for entry in keys.expand_ellipsis(key, x.ndim) if entry is not keys.NEW_AXIS]
        axes = [axis for axis, entry in zip(x.axes, entries) if entry == keys.ARRAY]
        offsets = reduce(lambda a, b: self.plan.compute(Add(), int64, a, b), map(self.plan.offsets, arrays, axes))
        rest, at = x.at(tuple([0 if entry == keys.ARRAY else entry for entry in key])), keys.advanced_axis(key, x.ndim)
        starts = rest.with_axes([*rest.axes[:at], *[run(size, 0) for size in offsets.shape], *rest.axes[at:]])
        return starts, offsets.with_axes([*offsets.axes, *[()] * (rest.ndim - at)])

    def _updated(
        self, x: View, patches: Sequence[tuple[keys.Key, View, Sequence[View]]], fold: type[Reduction] | None = None
    ) -> View:
        plan, dtype, adds = self.plan, x.dtype, fold is Sum
        has_arrays = any(arrays for _, _, arrays in patches)
        if adds and not has_arrays and x.is_immediate and not x.buffer.content and _cover_once(x.shape, patches):
            result = fresh(x.shape, dtype)
            for key, values, _ in patches:
                plan.write(result.at(key), values)
            return result
        terms = sum(values.size for _, values, _ in patches)
        carried = float64 if adds and has_arrays and needs_float64(x, terms) else dtype
        read = [part.buffer for _, values, arrays in patches for part in (values, *arrays)]
        is_dead = carried == dtype and self._is_dead(x) and x.buffer not in read
        result = plan.mark_rewritten(x if is_dead else plan.write(fresh(x.shape, carried, order_like(x)), x))
        for key, values, arrays in patches:
            values = values if carried == dtype else plan.compute(Cast(carried), carried, values)
            if arrays:
                plan.scatter(*self._picked(result, key, arrays), values, fold)
            else:
                plan.write(result.at(key), values, adds=adds)
        return result if carried == dtype else plan.compute(Cast(dtype), dtype, result)

    def _is_dead(self, x: View) -> bool:
        """Whether nothing reads the view again, so that it can be updated in place. That keeps row loops linear."""
        users = [user for value in self._aliases.get(x.buffer, ()) for user in self._users[value]]
        is_unread = x.buffer in self._aliases and all(id(user) in self._done for user in users)
        if is_unread:
            self._aliases[x.buffer].clear()
        return is_unread and x.covers_buffer and x.is_strided

    # Concatenation, padding and col2im

    def _joined(self, op: Concatenate | Stack, parts: Sequence[View], shape: Shape) -> View:
        if isinstance(op, Stack):
            parts = [x.with_axes([*x.axes[: op.axis], (), *x.axes[op.axis :]]) for x in parts]
        result = fresh(shape, parts[0].dtype, order_like(*parts))
        for x, end in zip(parts, accumulate([x.shape[op.axis] for x in parts])):
            self.plan.write(result.along(op.axis, (end - x.shape[op.axis], end, 1)), x)
        return result

    def _padded(self, op: Pad, x: View, shape: Shape) -> View:
        result = inner = fresh(shape, x.dtype, order_like(x))
        for axis, (before, after) in enumerate(op.widths):
            end = shape[axis] - after
            for start, stop in (0, before), (end, shape[axis]):
                if start < stop:
                    self.plan.write(inner.along(axis, (start, stop, 1)), _filled(op.fill, x.dtype))
            inner = inner.along(axis, (before, end, 1))
        self.plan.write(inner, x)
        return result

    def _folded(self, op: Fold, x: View, shape: Shape) -> View:
        """Lower `Fold` (col2im). Where windows overlap, it adds one tap at a time."""
        plan, x = self.plan, self.plan.strided(x)
        result = fresh(shape, x.dtype, order_like(x.at((keys.REST, *[0] * op.rank))))
        windows = _windows(op, result)
        overlaps = [span > stride for span, stride in zip(op.span, op.stride)]
        if any(overlaps) or windows.size < result.size:
            plan.mark_rewritten(plan.write(result, _filled(0, x.dtype)))
        for taps in np.ndindex(*[size if overlap else 1 for size, overlap in zip(op.size, overlaps)]):
            key = (keys.REST, *[tap if overlap else keys.WHOLE for tap, overlap in zip(taps, overlaps)])
            plan.write(windows.at(key), x.at(key), adds=any(overlaps))
        return result

    # Loops and branches

    def _control(self, op: Control, inputs: Sequence[View], results: Sequence[View]) -> None:
        with self.plan.block(results):
            if isinstance(op, Cond):
                self._branches(op, inputs, results)
                return
            assert isinstance(op, Scan | While)
            last = self._scan(op, inputs, results[op.carries :]) if isinstance(op, Scan) else self._while(op, inputs)
            for result, x in zip(results, last):
                self.plan.write(result, x)

    def _recurrent(
        self, node: Node, op: Loop, inputs: Sequence[View], results: Sequence[View], taken: View | None = None
    ) -> None:
        """A scan whose examples are independent, so that each thread can take a group of them through all steps."""
        plan, batch, (states, sequences, fixed) = self.plan, inputs[0].shape[0], op.split(inputs)
        group = batch if plan.depth else plan.group_size(batch)

        def grouped(views: Sequence[View], axis: int) -> Sequence[View]:
            return views if group == batch else [plan.strided(x).moving(axis, 0, group) for x in views]

        given, stacks = [*grouped(states, 0), *grouped(sequences, 1), *fixed], grouped(results, 1)
        with plan.block(results, batch, group):
            self._scan(_scan_of_group(node, op, group), given, stacks, taken)

    def _inner(self, body: Graph, given: Sequence[View], carries: int = 0) -> list[View]:
        """Lower a body, which may update its `carries` in place, and nothing else from outside."""
        outer = self._users, self._aliases, self._done
        self._users, self._done = defaultdict(list), set()
        self._aliases = {x.buffer: [value] for x, value in zip(given[:carries], body.inputs)}
        results = self._lower(body, given)
        self._users, self._aliases, self._done = outer
        return results

    def _variables(self, first: Sequence[View]) -> list[View]:
        return [self.plan.mark_rewritten(self.plan.copy(x)) for x in first]

    def _carry_over(self, carries: Sequence[View], new: Sequence[View]) -> None:
        """Assign all at once: a new value may lie in the memory of another."""
        buffers = {x.buffer for x in carries}
        pairs = [(old, self.plan.copy(x) if x.buffer in buffers else x) for old, x in zip(carries, new) if x != old]
        for old, x in pairs:
            self.plan.write(self.plan.mark_rewritten(old), x)

    def _scan(self, op: Scan, inputs: Sequence[View], stacks: Sequence[View], taken: View | None = None) -> list[View]:
        """Fill the stacks, and give the last carries. A step that is not to be `taken` only stacks zeros."""
        plan, (first, sequences, invariants), way = self.plan, op.split(inputs), (None, None, -1 if op.reverse else 1)
        carries, sequences = self._variables(first), list(map(plan.strided, sequences))
        items, entries = ([x.along(0, way).moving(0, plan.depth) for x in each] for each in (sequences, stacks))
        flag, kept = taken and plan.strided(taken).along(0, way).moving(0, plan.depth), [*carries, *stacks]
        with plan.repeat(op.steps(inputs), None, kept):
            if flag:
                with plan.repeat(1, plan.compute(LogicalNot(), flag.dtype, flag), kept):
                    for entry in entries:
                        plan.write(plan.mark_rewritten(entry), _filled(0, entry.dtype))
            with plan.repeat(1, flag, kept) if flag else nullcontext():
                results = self._inner(op.body, [*carries, *items, *invariants], op.carries)
                for entry, y in zip(entries, results[op.carries :]):
                    plan.write(entry, y)
                self._carry_over(carries, results)
        return carries

    def _while(self, op: While, inputs: Sequence[View]) -> list[View]:
        carries = self._variables(inputs[: op.carries])
        with self.plan.repeat(None, carries[-1], carries):
            self._carry_over(carries, self._inner(op.body, [*carries, *inputs[op.carries :]], op.carries))
        return carries

    def _branches(self, op: Cond, inputs: Sequence[View], results: Sequence[View]) -> None:
        plan = self.plan
        conditions = plan.copy(inputs[0]), plan.compute(LogicalNot(), inputs[0].dtype, inputs[0])
        for condition, body in zip(conditions, op.bodies):
            with plan.repeat(1, condition, results):
                for result, y in zip(results, self._inner(body, inputs[1:])):
                    plan.write(plan.mark_rewritten(result), y)


def _fresh_for(x: Value) -> View:
    return fresh((*x.shape, 2), real_type(x.dtype)) if x.dtype.kind == "c" else fresh(x.shape, x.dtype)


def _input(x: Value) -> View:
    if x.strides is None:
        return _fresh_for(x)
    steps = [stride // x.dtype.itemsize for stride in x.strides]
    span = 1 + sum([(size - 1) * step for size, step in zip(x.shape, steps)])
    return View(Buffer(span, x.dtype), tuple(map(run, x.shape, steps)))


def _fits_kernels(x: Any) -> bool:
    return bool(math.prod(x.shape)) and (x.dtype.kind in "biu" or x.dtype in (float32, float64))


def _filled(number: float, dtype: DType) -> View:
    return constant(np.full((), number, dtype))


def _windows(op: Windowed, x: View) -> View:
    return x.windows(op.size, op.stride, op.dilation, op.positions(x.shape))


def _cover_once(shape: Shape, patches: Sequence[tuple[keys.Key, View, object]]) -> bool:
    """Whether the patches cover every element just once, as the gradients of the parts of a split do."""
    if sum(values.size for _, values, _ in patches) != math.prod(shape):
        return False
    covered = np.zeros(shape, bool)
    for key, _, _ in patches:
        covered[keys.to_numpy(key, ())] = True
    return bool(covered.all())


def _unmasked(node: Node) -> Node:
    return Node(node.op.loop, node.inputs[1:], node.outputs)  # type: ignore[attr-defined]


def _scan_of_group(node: Node, op: Loop, examples: int = 1) -> Scan:
    """A recurrent layer as a scan over that many examples."""
    states, sequences, fixed = op.split(node.inputs)
    specs = [Spec((examples, *x.shape[1:]), x.dtype) for x in states]
    specs += [Spec((x.shape[0], examples, *x.shape[2:]), x.dtype) for x in sequences]
    scan = as_scan(op, [*specs, *fixed])
    decompose(scan.body)
    return scan
