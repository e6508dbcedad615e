"""Operator fusion: grouping statements into kernels, so that intermediate values stay in registers."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from ...core.op import Shape
from ...ops.linalg.product import Matmul
from . import memory
from .plan import Algorithm, Block, Gather, Item, NumPyCall, Repeat, Statement, fresh
from .tuning import Tuning
from .views import Buffer, View, common_shape, cuts


@dataclass(eq=False)
class Kernel:
    """One loop nest over `size` elements: an elementwise `body`, perhaps a matmul's epilogue or feeding folds."""

    size: int
    matmul: Statement | None = None
    body: list[Statement] = field(default_factory=list)
    folds: list[Statement] = field(default_factory=list)
    stored: list[View] = field(default_factory=list)  # the results of matmul and body that are needed outside
    cuts: set[int] = field(default_factory=set)
    operands: set[View] = field(default_factory=set)  # all that may come from memory or go there

    @property
    def shape(self) -> Shape:
        return common_shape(self.cuts) or ()

    @property
    def statements(self) -> list[Statement]:
        return [*filter(None, [self.matmul]), *self.body, *self.folds]

    @property
    def loaded(self) -> list[View]:
        """What the body and the folds read from memory."""
        made, loaded = {self.matmul.result} if self.matmul else set(), dict[View, None]()
        for stmt in (*self.body, *self.folds):
            loaded |= {x: None for x in stmt.inputs if x not in made}
            made.add(stmt.result)
        return list(loaded)

    @property
    def inputs(self) -> list[View]:
        return [*(self.matmul.inputs if self.matmul else ()), *self.loaded]

    @property
    def results(self) -> list[View]:
        return [*self.stored, *[fold.result for fold in self.folds]]

    def mapped(self, change: Callable[[Statement], Statement]) -> "Kernel":
        """A copy of the kernel, with `change` applied to each statement."""
        new = {stmt.result: change(stmt) for stmt in self.statements}
        body, folds = [*map(change, self.body)], [*map(change, self.folds)]
        stored = [new[x].result for x in self.stored]
        return Kernel(self.size, self.matmul and change(self.matmul), body, folds, stored, self.cuts)

    def can_overwrite(self, new: Buffer, old: Buffer) -> bool:
        """Whether `new` may alias `old`. The kernel loads an element before it stores it, and may read no other."""
        if self.matmul and any(x.buffer is old for x in self.matmul.inputs):
            return False
        touched = [x for x in (*self.loaded, *self.results) if x.buffer in (old, new)]
        return any(x.buffer is new for x in self.stored) and all(x.covers_buffer for x in touched)


class Loop:
    """A `Repeat`, with its items fused into steps."""

    def __init__(self, repeat: Repeat, steps: "list[Inner]") -> None:
        self.times, self.condition, self.kept, self.steps = repeat.times, repeat.condition, repeat.kept, steps
        self.inputs: list[View] = [*filter(None, [self.condition]), *[x for step in steps for x in step.inputs]]
        self.results: list[View] = [x for step in steps for x in step.results]


Inner: TypeAlias = Kernel | Algorithm | Loop


def nested(steps: Sequence[Inner]) -> Iterator[Inner]:
    """The steps, each loop followed by those within it."""
    for step in steps:
        yield step
        yield from nested(step.steps) if isinstance(step, Loop) else ()


def _lifetimes(steps: Sequence[Inner], start: int, spans: dict[Buffer, tuple[int, int]]) -> int:
    """Liveness, by the positions of kernels from `start` on. Gives the end. What a loop takes or keeps spans it all."""
    for step in steps:
        end, touched = start + 1, [x.buffer for x in (*step.inputs, *step.results)]
        if isinstance(step, Loop):
            touched = [x for x in touched if x in spans or x in step.kept]
            spans |= {x: spans.get(x, (start, start)) for x in touched}
            end = max(_lifetimes(step.steps, start, spans), end)
        spans |= {x: (spans.get(x, (start,))[0], end - 1) for x in touched}
        start = end
    return start


class Routine:
    """A `Block`, with its items fused into steps. Each group of examples is a task, with temporaries of its own."""

    polls = False  # whether it lets Python handle signals

    def __init__(self, block: Block, steps: list[Inner], tuning: Tuning) -> None:
        self.batch, self.group, self.steps = block.batch, block.group, steps
        self.tasks, self.has_loops = math.ceil(self.batch / self.group), any(isinstance(x, Loop) for x in steps)
        written = [x for step in steps for x in step.results]
        own = dict.fromkeys([x.buffer for x in written if x.buffer not in block.results])
        self.inputs = [x for step in steps for x in step.inputs if x.buffer not in own]
        self.outputs = [x for x in written if x.buffer not in own]
        # The small temporaries of loops lie on the stack, and the others in a workspace.
        self.locals = [x for x in own if self.has_loops and x.nbytes <= tuning.local_bytes]
        _lifetimes(steps, 0, spans := dict[Buffer, tuple[int, int]]())
        large = own.keys() - self.locals
        spans = {x: span for x, span in spans.items() if x in large}
        self.temporaries, self.workspace_size = memory.pack(spans, tuning.alignment)
        self.workspace: View | None = None  # for all tasks, if a thread's own will not do
        if self.workspace_size > tuning.workspace_bytes:
            self.take_own_workspace()

    def take_own_workspace(self) -> None:
        self.workspace = fresh((max(self.tasks * self.workspace_size, 1),), np.dtype(np.uint8))

    @property
    def results(self) -> list[View]:
        return [self.workspace, *self.outputs] if self.workspace else self.outputs


Step: TypeAlias = Kernel | Algorithm | Routine | NumPyCall
# For each buffer, the steps that touch it, each with its pointwise views. `None` stands for any other kind of access.
_Accesses: TypeAlias = defaultdict[Buffer, defaultdict[int, set[View | None]]]


def fuse(items: Sequence[Item], kept: Collection[Buffer], rewritten: Collection[Buffer], tuning: Tuning) -> list[Any]:
    """Fuse items into steps. From the last item back, each sinks into the first step that must follow it, if it fits.

    Running a statement later, but before all that depends on it, is always valid, so no cycle can arise.
    """
    steps: list[Any] = []  # last first
    reads: _Accesses = defaultdict(lambda: defaultdict(set))
    writes: _Accesses = defaultdict(lambda: defaultdict(set))

    def note(accesses: _Accesses, views: Sequence[View], position: int, pointwise: Sequence[View] = ()) -> None:
        for x in views:
            accesses[x.buffer][position].add(x if x in pointwise else None)

    for item in reversed(items):
        if not isinstance(item, Statement):
            if isinstance(item, Repeat):
                steps.append(Loop(item, fuse(item.body, item.kept, rewritten, tuning)))
            elif isinstance(item, Block):
                steps.append(Routine(item, fuse(item.body, item.results, rewritten, tuning), tuning))
            else:
                steps.append(item)
            note(reads, steps[-1].inputs, len(steps) - 1)
            note(writes, steps[-1].results, len(steps) - 1)
            continue
        result, pointwise = item.result, _pointwise(item)
        later = [(result, reads[result.buffer])]
        later += [(x, writes[x.buffer]) for x in (*item.inputs, result) if x.buffer in rewritten]
        successor = max([position for _, accesses in later for position in accesses], default=-1)
        can_meet = all(x in pointwise and accesses[successor] == {x} for x, accesses in later if successor in accesses)
        candidates = [successor] if can_meet and successor >= 0 else []
        if len(steps) - 1 > successor and not isinstance(item.op, Matmul):
            candidates.append(len(steps) - 1)  # horizontal fusion with its neighbour, which often has the same inputs
        if candidates and _new_streams(item, steps[candidates[0]]) > 1:
            candidates.reverse()  # its operands would all be stored, instead of its result
        position = next((candidate for candidate in candidates if _fits(item, steps[candidate], tuning)), len(steps))
        if position == len(steps):
            steps.append(Kernel(result.size))
        kernel = steps[position]
        assert isinstance(kernel, Kernel)
        is_needed = result.buffer in kept or reads[result.buffer].keys() - {position} or not result.covers_buffer
        _join(item, kernel, stores=bool(is_needed) and result not in kernel.stored)
        note(reads, item.inputs, position, pointwise)
        note(writes, [result], position, pointwise)
    return steps[::-1]


def _pointwise(stmt: Statement) -> Sequence[View]:
    """The operands that a statement accesses only at the kernel's current element."""
    if isinstance(stmt.op, Matmul):
        return (stmt.result,)
    if stmt.folded is not None:
        return stmt.inputs
    inputs = stmt.inputs[1:] if isinstance(stmt.op, Gather) else stmt.inputs
    return (*inputs, stmt.result)


def _new_streams(stmt: Statement, step: Step) -> int:
    """How many operands of full size the statement would add to the step."""
    large = {x for x in stmt.inputs if all(stride for _, stride in x.runs)}
    return len(large - step.operands) if isinstance(step, Kernel) else 0


def _cuts(stmt: Statement) -> set[int]:
    if isinstance(stmt.op, Matmul):
        return {stmt.inputs[1].shape[-1], stmt.result.size}
    return cuts(stmt.folded or ()).union(*[cuts(x.runs) for x in (*stmt.inputs, stmt.result)])


def _fits(stmt: Statement, kernel: Step, tuning: Tuning) -> bool:
    """Whether the statement can be fused into the kernel."""
    if not isinstance(kernel, Kernel) or kernel.size != stmt.result.size:
        return False
    if len(kernel.operands) + len(stmt.inputs) >= tuning.max_operands:
        return False
    if stmt.folded is not None and not (kernel.folds and kernel.folds[0].folded == stmt.folded):
        return False
    if stmt.folded is not None and any(later.result in stmt.inputs for later in kernel.body):
        return False  # folds come after the body, so it would see what a later statement writes over its operand
    is_matmul, all_cuts = isinstance(stmt.op, Matmul), kernel.cuts | _cuts(stmt)
    if is_matmul and (kernel.matmul or kernel.folds):
        return False
    if is_matmul and kernel.size < tuning.uncached_size and len(kernel.body) > tuning.max_cached_epilogue:
        return False  # the result stays in the cache anyway, and one flat loop beats a loop for each row
    matmul = stmt if is_matmul else kernel.matmul
    if matmul and min(all_cuts - {1}, default=1) < matmul.inputs[1].shape[-1]:
        return False  # each operand needs one stride along a row
    return common_shape(all_cuts) is not None


def _join(stmt: Statement, kernel: Kernel, *, stores: bool) -> None:
    kernel.cuts |= _cuts(stmt)
    kernel.operands.discard(stmt.result)
    kernel.operands.update([x for x in stmt.inputs if not x.is_immediate])
    if stmt.folded is not None:
        kernel.folds.insert(0, stmt)
    elif isinstance(stmt.op, Matmul):
        kernel.matmul = stmt
    else:
        kernel.body.insert(0, stmt)
    if stores and stmt.folded is None:
        kernel.stored.append(stmt.result)
    if stmt.result in kernel.results:
        kernel.operands.add(stmt.result)
