"""A segment: the ops of a deferred call that have been recorded and have not run yet."""

from collections.abc import Callable, Sequence
from itertools import compress, count, repeat
from operator import attrgetter, call, is_
from typing import Any, NamedTuple, Protocol
from weakref import ref

import numpy as np

from ....core.cpython import ALONE, refcount
from ....core.graph import Node, as_tuple
from ....core.interpreter import interpret
from ....core.lazy import Lazy, forced
from ....core.op import Array, Primitive, Shape
from ....core.quantized import coded_type
from ....core.threads import LOCK, exclusively
from ....ops.arrays.shape import BroadcastTo
from ....ops.base.broadcasts import LARGE, repeats
from ....transforms.control.ops import Control
from ...program import build, is_too_large_to_fill
from ...schedule.patches import patch, patch_chains
from .branches import SizeBranch
from .paths import Slot, Step, constant, content_key
from .runner import Compile, NoProgram, Runner

_new, _slot_of, _layout_of = object.__new__, attrgetter("slot"), attrgetter("shape", "dtype", "strides")
_AT_ONCE = Step()  # stands in the trie for an op that cannot wait


class Unpaid(Exception):
    """The call has left the known paths, and compiling another would not pay."""

    def __init__(self, shapes: set[Shape]) -> None:
        self.shapes = shapes  # of the operands and results of the op


class Owner(Protocol):
    def demand(self, pending: "Pending") -> None: ...
    def explore(self, before: Step, key: Any, shapes: set[Shape]) -> SizeBranch | None:
        """Allow a new step, and tell its branch if it is for new sizes; or raise `Unpaid`."""


class Compiler(Protocol):
    """What a segment asks before it compiles."""

    def replacements(self) -> dict[Slot, int]: ...
    def may_specialize(self) -> bool: ...
    def compiler(self) -> Compile | None: ...


class Pending(Lazy):
    """The result of a deferred op."""

    __slots__ = ("slot", "segment")
    slot: Slot
    segment: "Segment | None"  # until that has run
    # As fast as slots to read, and a pending is quicker to make.
    shape, dtype = property(attrgetter("slot.shape")), property(attrgetter("slot.dtype"))
    ndim, size = property(attrgetter("slot.layout.ndim")), property(attrgetter("slot.layout.size"))

    def force(self) -> Array:
        if self.array is None and (segment := self.segment):
            if segment.owner:
                segment.owner.demand(self)
            elif segment.failure is None:
                segment.evaluate()
            if self.array is None:
                error = segment.failure and segment.failure.error
                raise RuntimeError(f"this tensor has no value, since its jitted call failed: {error}") from error
        return forced(self.array)

    @property
    def is_copy(self) -> bool:
        return self.slot.is_copy


class Failure(NamedTuple):
    error: BaseException
    number: int  # of the op that raised, counting from 1
    values: dict[Slot, Array]


class Shortcut(NamedTuple):
    """A stretch of ops that depends on nothing but its key and its operands."""

    end: Step
    results: list[Slot]
    notes: Any
    may_fail: bool


class Segment:
    """A walk down the trie, with the arrays that are its inputs and the results that wait for it."""

    __slots__ = (
        "owner", "step", "arrays", "inputs", "positions", "pendings", "is_baking", "is_risky", "outputs", "failure",
        "was_interpreted", "steps", "interruption",
    )  # fmt: skip

    def __init__(self, owner: Owner, root: Step) -> None:
        self.owner: Owner | None = owner
        self.step = root
        self.arrays: list[Array] = []
        self.inputs: list[Slot] = []
        self.positions: dict[int, int] = {}  # of the arrays, by their ids
        self.pendings: list[ref[Pending]] = []
        self.steps: dict[int, Step] = {}  # of the tape's nodes, by their times
        self.is_baking = False  # whether arrays that are not yet inputs become constants
        self.is_risky = False  # whether an op may yet fail
        self.outputs: tuple[dict[Slot, int], list[Array]] | None = None  # of its runner, and the place of each
        self.was_interpreted = False
        self.failure: Failure | None = None
        self.interruption: BaseException | None = None  # such as Ctrl-C, after which no loop is run again

    # Recording

    def pending(self, slot: Slot) -> Pending:
        pending = _new(Pending)
        pending.array, pending.slot, pending.segment = None, slot, self
        self.pendings.append(ref(pending))
        return pending

    def pendings_for(self, slots: Sequence[Slot]) -> list[Pending]:
        pendings = list(map(_new, repeat(Pending, len(slots))))
        for pending, slot in zip(pendings, slots):
            pending.array, pending.slot, pending.segment = None, slot, self
        self.pendings += map(ref, pendings)
        return pendings

    def _many_references(self, arrays: Sequence[Array]) -> Sequence[Any]:
        """`_references` without a loop in Python, which for an optimizer would take longer than its step."""
        if not {*map(getattr, arrays, repeat("segment"), repeat(self))} <= {self}:
            arrays = [x.force() if type(x) is Pending and x.segment is not self else x for x in arrays]
        known = list(map(getattr, arrays, repeat("slot"), map(self.positions.get, map(id, arrays))))
        fresh = list(compress(arrays, map(is_, known, repeat(None))))
        if len(positions := dict(zip(map(id, fresh), count(len(self.arrays))))) < len(fresh):
            return self._references(arrays, [])
        self.positions |= positions
        self.arrays += fresh
        return *known, *map(_layout_of, fresh)

    def _references(self, arrays: Sequence[Array], references: list[Any]) -> list[Any]:
        """Add to a key of the trie what each operand is: a result, an input, a new input of a shape, or a constant."""
        positions, inputs = self.positions, self.arrays
        for x in arrays:
            if type(x) is Pending:
                if x.segment is self:
                    references.append(x.slot)
                    continue
                x = x.force()
            if (position := positions.get(id(x))) is not None:
                references.append(position)
            elif self.is_baking or type(x) is not np.ndarray:
                references.append(content_key(x))
            else:
                positions[id(x)] = len(inputs)
                inputs.append(x)
                references.append((x.shape, x.dtype) if x.flags.c_contiguous else (x.shape, x.dtype, x.strides))
        return references

    def add(self, op: Primitive, arrays: Sequence[Array]) -> Step | None:
        """Record an op. `None` if it has to run at once, as when the size of its result depends on the data."""
        key = tuple(self._references(arrays, [type(op), op._key_of(op)]))
        try:
            step = self.step.next.get(key)
        except TypeError:  # a setting that cannot be hashed
            step = _AT_ONCE
        if (step := step or self._explore(key, op, arrays)) is _AT_ONCE:
            self.drop_unused_inputs()
            return None
        if step.inputs:
            self.inputs += step.inputs
        self.step = step
        return step

    def _explore(self, key: Any, op: Primitive, arrays: Sequence[Array]) -> Step:
        try:
            results = op.infer(*arrays)
        except Exception:  # running it raises what eager mode does
            return _AT_ONCE
        specs = [*arrays, *as_tuple(results)]
        if any(None in x.shape or 0 in x.shape or coded_type(x.dtype) for x in specs):
            return _AT_ONCE
        step = self._branch(key, set() if self.is_baking else {x.shape for x in specs})
        step.compute(op, list(map(self._slot_of, arrays, repeat([*self.inputs, *step.inputs]))), results)
        self.step.next[key] = step
        return step

    def _slot_of(self, x: Array, inputs: Sequence[Slot]) -> Slot:
        if type(x) is Pending and x.segment is self:
            return x.slot
        x = forced(x)
        return inputs[self.positions[id(x)]] if id(x) in self.positions else constant(x)

    def _branch(self, key: Any, shapes: set[Shape]) -> Step:
        """A step that no call has taken yet, with the new inputs."""
        try:
            if not self.owner:
                raise Unpaid(shapes)
            branch = self.owner.explore(self.step, key, shapes)
        except Unpaid:
            self.drop_unused_inputs()
            raise
        step = Step(self.step, [Slot(self.arrays[at], at) for at in range(len(self.inputs), len(self.arrays))])
        step.branch = branch
        return step

    def drop_unused_inputs(self) -> None:
        while len(self.arrays) > len(self.inputs):
            del self.positions[id(self.arrays.pop())]

    def memoized(
        self, key: tuple[Any, ...], operands: Sequence[Array], compute: Callable[[], tuple[list[Array], Any]]
    ) -> tuple[list[Array], Any, bool]:
        """The arrays and the notes that `compute` gives, and whether its ops may fail. It is called only once.

        It has to depend on nothing but the key and the operands, so any other array that it uses is a constant.
        """
        key = *key, *self._many_references(operands)
        if (start := self.step.next.get(key)) is None:
            start = self.step.next[key] = self._branch(key, set())
        self.inputs += start.inputs
        if shortcut := start.shortcut:
            self.step, slots, notes, may_fail = shortcut
            return self.pendings_for(slots), notes, may_fail
        self.step, self.is_baking = start, True
        try:
            results, notes = compute()
        finally:
            self.is_baking = False
        may_fail = any(step.may_fail and step.count > start.count for step in self.step.path())
        if self.owner:  # it has not had to run meanwhile
            origins = list(map(self._slot_of, results, repeat(self.inputs)))
            start.shortcut = Shortcut(self.step, origins, notes, may_fail)
            results = self.pendings_for(origins)  # as later calls will have them
        return results, notes, may_fail

    # Running

    def peek(self, slot: Any) -> Array:
        """The array of a slot with a `peek_cost`."""
        if slot.node is None:
            return slot.content if slot.is_constant else self.arrays[slot.position]
        return slot.node.op._run(*map(self.peek, slot.node.inputs))

    def _waiting(self) -> list[Pending]:
        return [pending for pending in map(call, self.pendings) if pending is not None]

    def run(self, compiler: Compiler | None, kept: Callable[[], list[Slot]]) -> Runner | None:
        """Give the results that are still in use their arrays. Returns the runner, if one did that.

        It may compile only with a `compiler`. If an op fails, `failure` has the `kept` values.
        """
        waiting, runner = self._waiting(), self.step.runner
        if self.outputs is None:
            if runner is None or not runner.places.keys() >= {*map(_slot_of, waiting)}:
                runner = self._runner_for(waiting, compiler)
            elif runner.waste is not None and compiler and compiler.may_specialize():
                runner = self._new_runner(waiting, compiler.replacements(), build)
            elif self.step.branch:
                self.step.branch.is_reused = True
            if runner is None or self._is_stuck() or not self._run_compiled(runner):
                runner, self.was_interpreted = None, self.is_risky or any(each.array is None for each in waiting)
                if self.was_interpreted:
                    self.evaluate(kept(), is_last=True)
        self._deliver(waiting)
        self.owner, self.arrays, self.outputs = None, [], None
        return runner  # type: ignore[no-any-return]

    def _is_stuck(self) -> bool:
        path = self.step.path() if self.interruption else ()
        return any(step.node and isinstance(step.node.op, Control) for step in path)

    def _deliver(self, waiting: list[Pending]) -> None:
        places, outputs = self.outputs or ({}, [])
        for pending in waiting:
            if pending.array is None:
                if pending.slot not in places:
                    continue
                pending.array = outputs[places[pending.slot]]
            pending.segment = None

    def _run_compiled(self, runner: Runner) -> bool:
        try:
            exclusively(runner.run, self)
        except Exception:  # of an op in NumPy. Running them one by one tells which
            return False
        except BaseException as error:
            self.interruption = error
            raise
        return self.outputs is not None

    def _runner_for(self, waiting: list[Pending], compiler: Compiler | None) -> Runner | None:
        """A runner for the results that are not views of inputs."""
        for pending in waiting:
            if pending.slot.is_view and pending.array is None:
                pending.array = self.peek(pending.slot)
        wanted, earlier = [pending.slot for pending in waiting if pending.array is None], self.step.runner
        if earlier and earlier.places.keys() >= set(wanted):
            return earlier  # type: ignore[no-any-return]
        if not (compiler and self.owner and (wanted or self.is_risky)):
            return None
        if self._would_fill_a_huge_broadcast(wanted):
            return None
        compile = compiler.compiler()
        return self._new_runner(waiting, compiler.replacements(), compile) if compile else None

    def _new_runner(self, waiting: list[Pending], replaced: dict[Slot, int], compile: Compile) -> Runner | None:
        wanted, earlier = [pending.slot for pending in waiting if pending.array is None], self.step.runner
        outputs = list(dict.fromkeys([*(earlier.places if earlier else ()), *wanted]))
        donors = {at: slot for slot, at in {**(earlier.replaces if earlier else {}), **replaced}.items()}
        replaces = {slot: at for at, slot in donors.items() if slot in outputs and slot.spec == self.inputs[at].spec}
        try:
            runner = self.step.runner = exclusively(Runner, self.step, outputs, replaces, compile)
        except NoProgram:
            return None
        return runner

    def _is_spare(self, position: Any) -> bool:
        return refcount(self.arrays[position]) == ALONE and self.arrays[position].base is None

    def _would_fill_a_huge_broadcast(self, outputs: list[Slot]) -> bool:
        ops, given = [step.node.op for step in self.step.path() if step.node], list(filter(repeats, self.arrays))
        return any(map(is_too_large_to_fill, [*given, *outputs] if given or BroadcastTo in map(type, ops) else ()))

    def evaluate(self, kept: Sequence[Slot] = (), *, is_last: bool = False) -> None:
        """Run the ops in NumPy. After one fails, the results that do not depend on it still get their arrays.

        If this `is_last` use of the inputs, those that only the segment holds may be patched in place.
        """
        count, first = 0, list[tuple[BaseException, int]]()
        patches: set[Any] = set()

        def apply(node: Node, operands: list[Array]) -> Sequence[Array]:
            nonlocal count
            count += 1
            try:
                if node.outputs[0] in patches and not first:
                    patch(node.op, operands[0], operands[1:], [])  # type: ignore[arg-type]
                    return operands[:1]
                if self.interruption and isinstance(node.op, Control):
                    first.append((self.interruption, count))
                elif not (first and any(x is None for x in operands)):
                    return as_tuple(node.op._run(*operands))
            except Exception as error:
                first.append((error, count))
            except BaseException as error:
                self.interruption = error
                raise
            return [None] * len(node.outputs)

        with LOCK:  # it may be another thread that asks
            if self.outputs:
                self._deliver(self._waiting())
            waiting = [pending for pending in self._waiting() if pending.array is None]
            if self.outputs or not (waiting or self.owner):
                return
            graph = self.step.graph([*[pending.slot for pending in waiting], *kept])
            if is_last and (spare := [x for x in self.inputs if x.size > LARGE and self._is_spare(x.position)]):
                patches.update(node.outputs[0] for chain in patch_chains(graph, spare).values() for node in chain)
            values = dict[Any, Array](zip(graph.outputs, interpret(graph, self.arrays, apply)))
            for pending in waiting:
                pending.array = values[pending.slot]
            self.failure = Failure(*first[0], {slot: values[slot] for slot in kept}) if first else None
