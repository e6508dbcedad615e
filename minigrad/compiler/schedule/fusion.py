"""Grouping work into kernels, so that what passes between ops never leaves the registers."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from ...core.op import Shape
from ...ops.linalg.product import Matmul
from . import memory
from .plan import Gather, InNumPy, Item, Repeat, Work, fresh
from .tuning import Tuning
from .views import Buffer, View, common_shape, cuts


@dataclass(eq=False)
class Kernel:
    """One pass over `size` elements: elementwise work, perhaps fed by a product or feeding folds."""

    size: int
    product: Work | None = None
    body: list[Work] = field(default_factory=list)
    folds: list[Work] = field(default_factory=list)
    stored: list[View] = field(default_factory=list)  # the results of product and body that are needed outside
    cuts: set[int] = field(default_factory=set)
    operands: set[View] = field(default_factory=set)  # all that may come from memory or go there

    @property
    def shape(self) -> Shape:
        return common_shape(self.cuts) or ()

    @property
    def works(self) -> list[Work]:
        return [*filter(None, [self.product]), *self.body, *self.folds]

    @property
    def loaded(self) -> list[View]:
        """What the body and the folds read from memory."""
        made, loaded = {self.product.result} if self.product else set(), dict[View, None]()
        for work in (*self.body, *self.folds):
            loaded |= {x: None for x in work.inputs if x not in made}
            made.add(work.result)
        return list(loaded)

    @property
    def inputs(self) -> list[View]:
        return [*(self.product.inputs if self.product else ()), *self.loaded]

    @property
    def results(self) -> list[View]:
        return [*self.stored, *[fold.result for fold in self.folds]]

    def mapped(self, change: Callable[[Work], Work]) -> "Kernel":
        """The same kernel on other views."""
        new = {work.result: change(work) for work in self.works}
        body, folds = [*map(change, self.body)], [*map(change, self.folds)]
        stored = [new[x].result for x in self.stored]
        return Kernel(self.size, self.product and change(self.product), body, folds, stored, self.cuts)

    def can_overwrite(self, new: Buffer, old: Buffer) -> bool:
        """Whether it may write `new` over `old`. It loads an element before it stores it, so it may read just that."""
        if self.product and any(x.buffer is old for x in self.product.inputs):
            return False
        touched = [x for x in (*self.loaded, *self.results) if x.buffer in (old, new)]
        return any(x.buffer is new for x in self.stored) and all(x.is_whole for x in touched)


class Loop:
    """Kernels that run once for each turn. Each group of examples is a task, with room of its own for temporaries."""

    def __init__(self, repeat: Repeat, kernels: list[Kernel], tuning: Tuning) -> None:
        self.times, self.batch, self.group, self.kernels = repeat.times, repeat.batch, repeat.group, kernels
        self.tasks, results = math.ceil(self.batch / self.group), [x for kernel in kernels for x in kernel.results]
        temporaries = {x.buffer for x in results if not x.pace}
        spans = {buffer: span for buffer, span in memory.lifetimes(kernels).items() if buffer in temporaries}
        self.temporaries, self.room_size = memory.pack(spans, tuning.alignment)
        self.room: View | None = None  # for all tasks, if a thread's own is too small
        if self.room_size > tuning.workspace_bytes:
            self.room = fresh((self.tasks * self.room_size,), np.dtype(np.uint8))
        self.inputs = [x for kernel in kernels for x in kernel.inputs if x.buffer not in temporaries]
        self.paced = [x for x in results if x.pace]

    @property
    def results(self) -> list[View]:
        return [self.room, *self.paced] if self.room else self.paced


Step: TypeAlias = Kernel | Loop | InNumPy
# For each buffer, the steps that touch it, each with its walks. `None` stands for any other kind of access.
_Accesses: TypeAlias = defaultdict[Buffer, defaultdict[int, set[View | None]]]


def fuse(items: Sequence[Item], kept: Collection[Buffer], rewritten: Collection[Buffer], tuning: Tuning) -> list[Step]:
    """The steps, in order. From the last item back, each sinks into the first step that must follow it, if it fits.

    Doing work later, but before all that depends on it, is always valid, so no cycle can arise.
    """
    steps: list[Step] = []  # last first
    reads: _Accesses = defaultdict(lambda: defaultdict(set))
    writes: _Accesses = defaultdict(lambda: defaultdict(set))

    def note(accesses: _Accesses, views: Sequence[View], position: int, in_step: Sequence[View] = ()) -> None:
        for x in views:
            accesses[x.buffer][position].add(x if x in in_step else None)

    for item in reversed(items):
        if not isinstance(item, Work):
            if isinstance(item, Repeat):
                steps.append(Loop(item, fuse(item.body, (), rewritten, tuning), tuning))  # type: ignore[arg-type]
            else:
                steps.append(item)
            note(reads, steps[-1].inputs, len(steps) - 1)
            note(writes, steps[-1].results, len(steps) - 1)
            continue
        result, in_step = item.result, _in_step(item)
        later = [(result, reads[result.buffer])]
        later += [(x, writes[x.buffer]) for x in (*item.inputs, result) if x.buffer in rewritten]
        deadline = max([position for _, accesses in later for position in accesses], default=-1)
        can_meet = all(x in in_step and accesses[deadline] == {x} for x, accesses in later if deadline in accesses)
        homes = [deadline] if can_meet and deadline >= 0 else []
        if len(steps) - 1 > deadline and not isinstance(item.op, Matmul):
            homes.append(len(steps) - 1)  # horizontal fusion with its neighbour, which often has the same inputs
        if homes and _new_streams(item, steps[homes[0]]) > 1:  # they would all be stored, instead of its result
            homes.reverse()
        position = next((home for home in homes if _fits(item, steps[home], tuning)), len(steps))
        if position == len(steps):
            steps.append(Kernel(result.size))
        kernel = steps[position]
        assert isinstance(kernel, Kernel)
        is_needed = result.buffer in kept or reads[result.buffer].keys() - {position} or not result.is_whole
        _join(item, kernel, stores=bool(is_needed) and result not in kernel.stored)
        note(reads, item.inputs, position, in_step)
        note(writes, [result], position, in_step)
    return steps[::-1]


def _in_step(work: Work) -> Sequence[View]:
    """The operands of which it touches just the element that the kernel is at."""
    if isinstance(work.op, Matmul):
        return (work.result,)
    if work.folded is not None:
        return work.inputs
    inputs = work.inputs[1:] if isinstance(work.op, Gather) else work.inputs
    return (*inputs, work.result)


def _new_streams(work: Work, step: Step) -> int:
    """How many operands of full size the work would bring into the step."""
    large = {x for x in work.inputs if all(stride for _, stride in x.runs)}
    return len(large - step.operands) if isinstance(step, Kernel) else 0


def _cuts(work: Work) -> set[int]:
    if isinstance(work.op, Matmul):
        return {work.inputs[1].shape[-1], work.result.size}
    return cuts(work.folded or ()).union(*[cuts(x.runs) for x in (*work.inputs, work.result)])


def _fits(work: Work, kernel: Step, tuning: Tuning) -> bool:
    if not isinstance(kernel, Kernel) or kernel.size != work.result.size:
        return False
    if len(kernel.operands) + len(work.inputs) >= tuning.max_operands:
        return False
    if work.folded is not None and not (kernel.folds and kernel.folds[0].folded == work.folded):
        return False
    if work.folded is not None and any(later.result in work.inputs for later in kernel.body):
        return False  # folds come after the body, so it would see what later work writes over its operand
    is_product, all_cuts = isinstance(work.op, Matmul), kernel.cuts | _cuts(work)
    if is_product and (kernel.product or kernel.folds):
        return False
    if is_product and kernel.size < tuning.uncached_size and len(kernel.body) > tuning.max_cached_epilogue:
        return False  # the result stays in the cache anyway, and one flat loop beats a loop for each row
    product = work if is_product else kernel.product
    if product and min(all_cuts - {1}, default=1) < product.inputs[1].shape[-1]:
        return False  # each operand needs one stride along a row
    return common_shape(all_cuts) is not None


def _join(work: Work, kernel: Kernel, *, stores: bool) -> None:
    kernel.cuts |= _cuts(work)
    kernel.operands.discard(work.result)
    kernel.operands.update([x for x in work.inputs if not x.is_immediate])
    if work.folded is not None:
        kernel.folds.insert(0, work)
    elif isinstance(work.op, Matmul):
        kernel.product = work
    else:
        kernel.body.insert(0, work)
    if stores and work.folded is None:
        kernel.stored.append(work.result)
    if work.result in kernel.results:
        kernel.operands.add(work.result)
