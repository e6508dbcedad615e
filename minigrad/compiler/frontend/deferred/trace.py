"""`Deferring`: the trace of a deferred call. It is right by construction, since all of the function's Python runs."""

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from itertools import compress, repeat
from math import prod
from operator import attrgetter, call
from threading import get_ident
from types import FrameType
from typing import Any
from weakref import ref

import numpy as np

from ....autograd import tape
from ....autograd.modes import RECORDING
from ....autograd.trace import TRACE, Trace
from ....core.devices import DEVICE_ARRAYS, on_device
from ....core.dtypes import default_float
from ....core.errors import user_line
from ....core.graph import as_tuple
from ....core.handlers import is_under_handler
from ....core.lazy import Lazy
from ....core.op import Array, Op, Shape
from ....ops.arrays.shape import BroadcastTo
from ....ops.base.broadcasts import LARGE, keeping_broadcast
from ....ops.elementwise.arithmetic import Power
from ....passes.sparse_gradients import Scattered
from ....tensors.tensor import Tensor, recorded, wrap
from ....tensors.views import SharedArray
from ...program import build
from ..budget import Account, Tally
from .backward import run_stretch
from .branches import SizeBranch
from .claims import Claims
from .paths import Slot, Step
from .runner import Compile
from .segment import Pending, Segment, Unpaid
from .varying import MAY_VARY, generalized
from .writes import Writes

_data_of, _edge_of, _views_of = attrgetter("_data"), attrgetter("_edge"), attrgetter("_lost", "_sources")
_UNPAID = "compiling what was new in this call would not pay yet"
_MANY = 16  # operands
_LONG_LOOP = 16  # steps
_SHARED = "another thread used a tensor that it had computed"


class Deferring(Trace):
    """Gives each op's result as a `Pending`, and runs a segment when Python needs a value or the call ends.

    An op runs at once if it cannot wait, or if it depends on no tensor from outside the call. Once the trace is
    suspended, all do. If an op fails later than in eager mode, the writes that were recorded after it are undone.
    """

    gives_values = True
    _may_detour = False  # whether the op that is being recorded has no gradient
    outer: Any  # the `Witness` of a watched call
    _thread: int | None  # the one whose ops are deferred; none once it is suspended
    _owner: int | None  # the same, until no tensor holds a `Pending` of it

    def __init__(self, outer: Trace | None, root: Step, account: Account, caller: FrameType) -> None:
        self.outer, self.start, self.tally = outer, next(tape.clock), Tally()
        self.data_error: BaseException | None = None  # the latest that depended on the values in a tensor
        self._root, self._account, self._caller = root, account, caller
        self._begin_segment()
        self._thread = self._owner = get_ident()
        self._live: dict[int, ref[Array]] = {}  # arrays that depend on the outside, even in a tensor that is made here
        self._tensors: list[ref[Tensor]] = []  # all that may hold a `Pending`
        self._detour_at: Step | None = None  # where the latest detour left the path
        self._overdue: BaseException | None = None  # an error that eager mode would have raised earlier
        self._numbered, self._is_generalizing = 0, False
        self._claims = None if account.has_compiled else Claims()

    def _begin_segment(self) -> None:
        self._segment = Segment(self, self._root)
        self._writes = Writes(self._segment)

    # Ops

    def intercept(self, op: Any, inputs: Sequence[Array]) -> Any:
        """The op's result, which waits; or `None` if the caller is to run it now."""
        if self._thread != get_ident():
            return self._step_aside()
        if self.outer:
            self.outer.intercept(op, inputs)
        if self._claims:
            self._claims.add(inputs, self)
        if op._is_custom:
            return self._at_once(op, inputs)
        if type(op) in MAY_VARY and (result := self._generalized(op, inputs)) is not None:
            return result
        if len(inputs) > _MANY and (result := self._collated(op, inputs)) is not None:
            return result
        if self._detour_at is self._segment.step and self._takes_detour(op, inputs, {*map(_shape_of, inputs)}):
            return None  # as it would below, but sooner
        parents: list[tape.Edge | None] = []
        arrays = self._operands(op, inputs, parents)
        return arrays and self._defer(op, inputs, arrays, parents)

    def _operands(self, op: Op, inputs: Sequence[Array], parents: list[tape.Edge | None]) -> Any:
        """The arrays for an op to wait with, or `None` if it is to run now. Their edges are added to `parents`."""
        segment, arrays, is_live = self._segment, [], False
        for x in inputs:
            if isinstance(x, Tensor):
                array = x._data
                if type(array) is Pending:
                    is_live = True
                elif type(array) is not np.ndarray:
                    if not isinstance(array, Lazy):
                        return self._on_other_data(op, inputs, array)
                    array, is_live = array.force(), True
                elif x._sources and type(x._sources[-1][0]) is SharedArray:
                    return self._at_once(op, inputs)  # its owner may change it
                elif not is_live:
                    is_live = not self.made(x) or id(array) in segment.positions or self._is_live(array)
                arrays.append(array)
                parents.append(x._edge)
                continue
            if isinstance(x, np.generic):
                arrays.append(x if segment.is_baking or (type(op) is Power and arrays) else np.array(x))
            elif not isinstance(x, np.ndarray):
                return self._on_other_data(op, inputs, x)
            elif x.size > LARGE and type(op) in MAY_VARY and not arrays:  # of which an index may take little
                return self._at_once(op, inputs)
            else:
                arrays.append(keeping_broadcast(np.array, x))  # its owner may change it
            parents.append(None)
        return arrays if is_live else None

    def _defer(self, op: Any, inputs: Sequence[Array], arrays: list[Array], parents: list[tape.Edge | None]) -> Any:
        """Add an op to the segment, and give its results as tensors; `None` if it is to run now after all."""
        segment = self._segment
        before = segment.step
        self._may_detour = not (any(parents) and RECORDING.get()) and not segment.is_baking
        try:
            step = segment.add(op, arrays)
        except Unpaid as unpaid:
            if not self._takes_detour(op, inputs, unpaid.shapes):
                shapes = ", ".join(str(x.shape) for x in arrays)
                self._go_eager(f"{_UNPAID}: {op._name} of {shapes} at {user_line()}")
            return None
        if step is None:
            return self._at_once(op, inputs)
        self.tally.recorded += 1
        out: Any = segment.pendings_for(step.node.outputs) if step.several else segment.pending(step.node.outputs[0])
        if step.may_fail and not segment.is_baking:
            self._check(op, step.node.inputs, before)
        if not (any(parents) and op._differentiable and RECORDING.get()):
            return tuple(map(wrap, out)) if step.several else wrap(out)
        if step.edges is None:
            return recorded(op, inputs, arrays, tuple(out) if step.several else out)
        return _on_tape(segment, step, op, parents, arrays, out)

    def _takes_detour(self, op: Op, inputs: Sequence[Array], shapes: set[Shape]) -> bool:
        """Prepare for an op to run now, if it has sizes that vary. The ops behind it may be worth compiling.

        Not if it has a gradient, since the backward pass would have those sizes too.
        """
        has_gradient = RECORDING.get() and any(getattr(x, "_edge", None) for x in inputs)
        if has_gradient or self._segment.is_baking or not self._account.may_detour(self.tally, shapes):
            return False
        self.tally.detoured.append(sum(map(prod, shapes)))
        self._at_once(op, inputs)
        self._detour_at = self._segment.step
        return True

    def _generalized(self, op: Op, inputs: Sequence[Array]) -> Any:
        if self._is_generalizing or self._segment.is_baking:
            return None
        self._numbered += 1
        if not (varied := self._account.history.varied(self._numbered - 1, op, inputs)):
            return None
        self._is_generalizing = True
        try:
            return generalized(op, inputs, varied)
        finally:
            self._is_generalizing = False

    def _collated(self, op: Op, inputs: Sequence[Array]) -> Any:
        """Join many tensors now, as for a batch, unless one waits. NumPy takes less time than recording them would."""
        arrays = list(map(getattr, inputs, repeat("_data"), repeat(None)))  # `None` for what is no tensor
        if self._segment.is_baking or {*map(type, arrays)} != {np.ndarray}:
            return None
        self._at_once(op, ())
        out = op._run(*arrays)
        self._note_live(out)
        return recorded(op, inputs if any(map(_edge_of, inputs)) else (), arrays, out)

    def _on_other_data(self, op: Op, inputs: Sequence[Array], data: Any) -> Any:
        if not on_device(data):
            return self._at_once(op, inputs)
        return self._go_eager("on a GPU, only a whole call is compiled")

    def _at_once(self, op: Op, inputs: Sequence[Array]) -> Any:
        """Prepare for an op that runs in NumPy now."""
        for x in inputs:
            if isinstance(x, Tensor) and type(x._data) is Pending:
                self._compute(x._data)
        if self._segment.is_risky:
            self._flush()
        self.tally.at_once.append(op._name)

    def record(self, op: Op, inputs: Sequence[Array], out: Any) -> Any:
        if self._thread is not None and any(isinstance(x, Lazy) or self._is_live(x) for x in inputs):
            self._note_live(out)
        return out

    def _note_live(self, out: Any) -> None:
        self._live.update({id(x): ref(x) for x in as_tuple(out) if type(x) is np.ndarray})

    def _is_live(self, array: Array) -> bool:
        return (alive := self._live.get(id(array))) is not None and alive() is array

    def read(self, tensor: Tensor) -> Array:
        if self._thread != get_ident():
            return tensor._value()
        array = tensor._data
        if type(array) is np.ndarray and not self.made(tensor):
            self._live[id(array)] = ref(array)
        return array

    def made(self, tensor: Tensor) -> bool:
        born: Any = tensor._born_in
        return born is self or (born is not None and born.is_within(self))

    def pull(self, source: Callable[[], tuple[float, ...]]) -> Tensor:
        numbers = np.array(source(), np.float64)
        if self._thread is not None:
            self._live[id(numbers)] = ref(numbers)
        return wrap(numbers)

    # Stretches that are recorded only once

    def memoize(self, key: tuple[Hashable, ...], operands: Sequence[Array], compute: Callable[[], Any]) -> Any:
        """What `Segment.memoized` gives, without the risk; `None` if the trace has been suspended instead."""
        segment, before, recorded, self._may_detour = self._segment, self._segment.step, self.tally.recorded, False
        if not {np.ndarray, Pending} >= {*map(type, operands)}:
            operands = [x if type(x) in (np.ndarray, Pending) else x.force() for x in operands]
        try:
            results, notes, may_fail = segment.memoized((*key, default_float()), operands, compute)
        except Unpaid:
            return self._go_eager(f"{_UNPAID}, from {user_line()} on")
        self.tally.recorded, self.tally.stretches = recorded + 1, self.tally.stretches + 1
        if may_fail and segment is self._segment:
            self._take_risk(before)
        return results, notes

    @property
    def steps(self) -> dict[int, Step]:
        """By their times, those nodes of the tape whose saved values are all in the current segment."""
        return self._segment.steps

    def _can_memoize(self) -> bool:
        return self._thread == get_ident() and not self._segment.is_baking

    def memoized(self, key: Hashable, tensors: Sequence[Tensor], action: Callable[[], Any]) -> Any:
        if self._segment.step.branch and self._can_memoize() and not (self.outer and self.outer.is_watching):
            self._flush()  # so that what follows is recorded and compiled once, for all sizes
            if self.tally.eager_reason:
                self._go_eager(self.tally.eager_reason)
        if self.tally.programs or Scattered in map(type, map(_data_of, tensors)):
            for tensor in tensors:
                self._record_again(tensor)
        arrays, has_run = list(map(_data_of, tensors)), False

        def compute() -> tuple[list[Array], list[bool]]:
            nonlocal has_run
            has_run = True
            result = action()
            is_written = [tensor._data is not array for tensor, array in zip(tensors, arrays)]
            written = list(map(_data_of, compress(tensors, is_written)))
            return written if result is None else [*written, result._data], is_written

        is_plain = not (any(map(any, map(_views_of, tensors))) or (DEVICE_ARRAYS and any(map(on_device, arrays))))
        before = self._segment.step.elements if self._can_memoize() else 0
        if not (is_plain and self._can_memoize() and (answer := self.memoize((key,), arrays, compute))):
            return action()
        self.tally.elements -= (self._segment.step.elements - before) * 3 // 4  # an eager optimizer stays in the cache
        results, written = answer[0], list(compress(tensors, answer[1]))
        if not has_run:
            self._write_all(written, results)
        return wrap(results[-1]) if len(results) > len(written) else None

    def _record_again(self, tensor: Tensor) -> None:
        """Put a sparse gradient from an earlier segment into this one, whose program can then keep it sparse."""
        data, segment = tensor._data, self._segment
        data = data.array if type(data) is Pending else data
        if type(data) is Scattered and data.array is None and self._can_memoize():
            with suppress(Unpaid):
                zeros: Any = segment.add(BroadcastTo(data.shape), [data.dtype.type(0)])
                step: Any = segment.add(data.op, [segment.pending(zeros.node.outputs[0]), *data.operands])
                tensor._data = segment.pending(step.node.outputs[0])
                self._tensors.append(ref(tensor))

    def _write_all(self, tensors: list[Tensor], arrays: list[Array]) -> None:
        is_observed = self.outer or self._segment.is_risky or self._overdue
        if not is_observed:
            self._tensors += map(ref, tensors)
            self._writes.note_writes(tensors)
        for tensor, array in zip(tensors, arrays):
            if is_observed:
                self.before_write(tensor)
            tensor._is_state, tensor._data = True, array
            if is_observed:
                self.after_write(tensor)

    def backpropagate(self, backward: tape.Backpropagation, seeds: Sequence[tuple[tape.Edge, Array]]) -> Any:
        if not self._can_memoize():
            return backward.run(seeds)
        since, recorded = 0, self.tally.recorded
        if targets := backward._targets:
            backward._needed = tape.leading_to(targets, [edge[0] for edge, _ in seeds])
            since = min(node.time for node, _ in targets)
        if (found := run_stretch(self, backward, seeds, since)) is not None:
            backward.skip_since(since, found)
            return backward.run(())
        found = backward.run(seeds)
        self.tally.lifted += self.tally.recorded - recorded
        return found

    # Errors that depend on the data

    def _check(self, op: Any, operands: Any, before: Step) -> None:
        """Check an op's indices now if they are known. Else it is a risk that the segment takes."""
        if op._checked is None or any(x.peek_cost is None for x in operands[op._checked]):
            return self._take_risk(before)
        known = list(operands)
        try:
            known[op._checked] = map(self._segment.peek, operands[op._checked])
            op._check_values(*known)
            return None
        except Exception:
            self._segment.is_risky = True
        return self._flush(may_compile=False, current=before)  # NumPy raises what eager mode would

    def _take_risk(self, before: Step) -> None:
        self._segment.is_risky = True
        if is_under_handler(self._caller):
            self._flush(current=before)

    # Changes to tensors

    def note_tensor(self, tensor: Tensor) -> None:
        if self._thread is not None:
            self._tensors.append(ref(tensor))

    def _log(self, tensor: Tensor, attribute: str) -> None:
        if self._overdue:  # it was caught by a handler that eager mode would not have reached
            raise self._overdue
        self._writes.save(tensor, attribute)

    def before_write(self, tensor: Tensor) -> None:
        if self._thread == get_ident():
            if self._segment.is_risky or self._overdue:
                self._log(tensor, "_data")
            self._writes.note_write(tensor)
            if tensor._born_in is not self and not self.made(tensor):
                tensor._is_state = True  # so that other threads wait for the call to end
                self._tensors.append(ref(tensor))
        if self.outer:
            self.outer.before_write(tensor)

    def before_grad(self, tensor: Tensor, *, writing: bool) -> None:
        if writing and self._thread == get_ident() and (self._segment.is_risky or self._overdue):
            self._log(tensor, "_grad")
        if self.outer:
            self.outer.before_grad(tensor, writing=writing)

    def before_change(self, tensor: Tensor, what: str) -> None:
        if self._thread == get_ident() and (self._segment.is_risky or self._overdue):
            self._log(tensor, "_edge")
        super().before_change(tensor, what)

    # Running segments

    def explore(self, before: Step, key: Any, shapes: set[Shape]) -> SizeBranch | None:
        account, branch = self._account, before.branch
        is_new_branch = not branch and all(other[0] is not key[0] for other in list(before.next))
        if account.may_explore(self.tally, is_new_branch, shapes):
            return branch
        takes_detour = self._may_detour and account.may_detour(self.tally, shapes)
        if takes_detour or not account.budget.may_record_sizes(self.tally, is_new_branch):
            raise Unpaid(shapes)
        if before.next or not branch:
            account.budget.branches.add(branch := SizeBranch(before.next, key))
        return branch

    def replacements(self) -> dict[Slot, int]:
        return self._writes.replacements()

    def may_specialize(self) -> bool:
        return self._account.has_earned() and self._account.may_explore(self.tally, False, set())

    def compiler(self) -> Compile | None:
        """What may compile the segment: for its own sizes, or for a bound."""
        is_for_new_sizes = bool(self._segment.step.branch)
        if self._account.may_explore(self.tally, not is_for_new_sizes, set()):
            return build
        return partial(self._account.budget.program_for, self.tally) if is_for_new_sizes else None

    def escape(self, tensor: Tensor, how: str) -> None:
        super().escape(tensor, how)
        if self._thread == get_ident() and self._segment.is_risky:
            self._flush()

    def demand(self, pending: Pending) -> None:
        if self._thread == get_ident():
            self.note_effect("it needs the elements of a tensor")
            self._compute(pending)
        elif segment := pending.segment:
            self.note_effect(_SHARED)
            self._thread = None  # so that the call's next op finds out
            segment.evaluate()

    def _compute(self, pending: Pending) -> None:
        if pending.array is None and pending.segment is self._segment:
            if pending.slot.peek_cost is None or self._segment.is_risky:
                self._flush()
            else:
                pending.array = self._segment.peek(pending.slot)
                self.tally.peeked += pending.slot.peek_cost

    def _flush(self, *, may_compile: bool = True, current: Step | None = None) -> None:
        """Run the segment, and begin another. An error of the ops after `current` is raised where it belongs."""
        segment, writes, tally = self._segment, self._writes, self.tally
        if segment.step is self._root:
            return
        if self.outer and not self.outer.is_watching:  # the old arrays that it holds could not be overwritten
            self.outer.held.clear()
            self.outer = None
        runner = segment.run(self if may_compile else None, writes.saved_slots)
        self._begin_segment()
        tally.add_segment(segment.step.count, segment.step.elements, runner and runner.program)
        if runner and runner.waste is not None:
            tally.is_bounded, tally.waste = True, tally.waste + runner.waste
        if failure := segment.failure:
            for tensor in writes.undo_after_failure():
                self.after_write(tensor)
            self.data_error = failure.error
            if current is None or failure.number <= current.count:
                self._overdue = failure.error
            raise failure.error
        if may_compile and segment.was_interpreted:
            tally.eager_reason = _UNPAID

    def suspend(self, reason: str, *, is_obstacle: bool = True) -> None:
        super().suspend(reason)
        if self._thread == get_ident():
            self.tally.obstacle = reason if is_obstacle else None
            self._go_eager(reason)

    def for_callback(self) -> Trace | None:
        return self.outer.for_callback() if self.outer and self.outer.is_watching else None

    def builds_graph(self, steps: float = math.inf) -> bool:
        is_worth_staging = steps >= _LONG_LOOP or (self.outer and self.outer.is_watching)  # which each call does anew
        return self._thread == get_ident() and bool(is_worth_staging)

    def _go_eager(self, reason: str) -> None:
        self.tally.eager_reason = reason
        self._flush(may_compile=False)
        self._settle()
        self._step_aside()

    def _step_aside(self) -> None:
        """Let this thread's later ops take the fast path, as they would without `jit`."""
        if self._owner == get_ident():
            self._go_eager(_SHARED)
        elif TRACE.get() is self:
            TRACE.set(self.outer if self.outer and self.outer.is_watching else None)

    def _settle(self, compiled: Any = None) -> None:
        """Put arrays in the place of all `Pending`s, and tell the tape's nodes of their `compiled` backward pass."""
        roots, self._thread, self._owner = [], None, None
        for tensor in map(call, self._tensors):
            if tensor is not None:
                if type(pending := tensor._data) is Pending and pending.array is not None:
                    tensor._data = pending.array
                    if self.outer:
                        self.outer.after_write(tensor)
                if (edge := tensor._edge) and edge[0].inputs:
                    roots.append(edge[0])
        for node in tape.ancestors(roots, self.start) if roots else ():
            if type(node.inputs) is list:
                node.inputs, node.out, node.compiled = _settled(node.inputs), _settled(node.out), compiled

    def end(self, *, may_compile: bool, compiled: Any = None) -> None:
        """Run what is left, at the end of the call."""
        try:
            if self._owner is not None:
                try:
                    self._flush(may_compile=may_compile)
                finally:
                    if self._segment.step is not self._root:  # Ctrl-C, which must leave no tensor without a value
                        self._flush(may_compile=False)
                    self._settle(compiled)
            if self._overdue:
                raise self._overdue
        finally:
            self._close()

    def abandon(self) -> Tally:
        """End the call without running what is left, since it is to be compiled whole."""
        self.tally.add_segment(self._segment.step.count, self._segment.step.elements, None)
        self.tally.explored, self.tally.eager_reason = True, None
        self._close()
        return self.tally

    def _close(self) -> None:
        """Let go of all that the call has used, since each tensor that it made keeps this trace alive."""
        self._thread = self._owner = self._segment.owner = None
        if self._claims:
            self._claims.release()
        del self._root, self._account, self._caller, self._segment, self._writes
        del self._live, self._tensors, self._overdue, self._claims, self._detour_at


def _on_tape(segment: Segment, step: Step, op: Op, parents: list[Any], saved: list[Array], out: Any) -> Any:
    """As `recorded`, but quicker, since the op's step knows what to save and which results get an edge."""
    for at, spec in step.unread:
        saved[at] = spec
    if not step.several:
        node = tape.Node(op, parents, saved, out if op._reads_output else None)
        segment.steps[node.time] = step
        return wrap(out, (node, 0))
    node = tape.Node(op, parents, saved, tuple(out) if op._reads_output else (None,) * len(out))
    segment.steps[node.time] = step
    return tuple([wrap(part, (node, at) if at in (step.edges or ()) else None) for at, part in enumerate(out)])


def _shape_of(x: Array) -> Shape:
    return getattr(x, "shape", ())


def _settled(saved: Any) -> Any:
    if type(saved) in (list, tuple):
        return type(saved)(map(_settled, saved))
    return saved.array if type(saved) is Pending and saved.array is not None else saved
