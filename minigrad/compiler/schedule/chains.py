"""Tiling across kernels: a chain runs on a few examples at a time, so that its intermediates stay in the cache.

A chain is a `Routine` without a loop. Its groups depend on the shapes alone, so the number of threads changes no bit.
"""

import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Set
from dataclasses import replace
from typing import Any, NamedTuple

from ...ops.linalg.product import Matmul
from .bounds import check_bounds
from .fusion import Kernel, Routine, Step
from .plan import Best, Block, Gather, NumPyCall, Scatter, Statement
from .tuning import Tuning
from .views import Buffer, Runs, View, common_shape, inner_stride, length, merged, split

# Bounds on the search, and so on compile time
_MAX_GROUPS = 1024
_LOOKAHEAD = 48  # steps in a row that stay outside, after which a chain ends


class _NotTileable(Exception):
    """A kernel cannot be divided into that many groups."""


def _divided(runs: Runs, groups: int) -> tuple[int, Runs]:
    """The stride from one group to the next, and the runs of one."""
    parts = None if length(runs) % groups else split(runs, (groups, length(runs) // groups))
    if parts is None or len(parts[0]) > 1:
        raise _NotTileable
    return inner_stride(parts[0]), parts[1]


def _part(x: View, groups: int, leading: int = 1) -> View:
    """One group's tile of a view, whose `leading` axes become one."""
    loop_strides, runs = _divided(merged(x.axes[:leading]), groups)
    return View(x.buffer, (runs, *x.axes[leading:]), x.offset, (loop_strides,))


def _tiled_statement(stmt: Statement, groups: int, tuning: Tuning) -> Statement:
    op, inputs, result, folded = stmt
    if isinstance(op, Scatter | Best):  # they write beyond their views
        raise _NotTileable
    if isinstance(op, Matmul):
        left, right = inputs
        if math.prod(left.shape[:-2]) > 1:
            inputs = _part(left, groups, left.ndim - 2), _part(right, groups, right.ndim - 2)
        elif left.shape[-2] >= groups * tuning.min_group_rows:
            inputs = _part(left, groups, left.ndim - 1), right.with_axes(right.axes[-2:])
        else:
            raise _NotTileable
        return Statement(op, inputs, _part(result, groups))
    if folded is not None:
        loop_strides, folded = _divided(folded, groups)
        if not loop_strides:
            raise _NotTileable
    return Statement(op, tuple([_part(x, groups) for x in inputs]), _part(result, groups), folded)


def _tiled_kernel(kernel: Kernel, groups: int, tuning: Tuning) -> Kernel | None:
    size = kernel.size // groups
    if kernel.size % groups or common_shape(kernel.cuts | {size}) is None:
        return None
    try:
        part = kernel.mapped(lambda stmt: _tiled_statement(stmt, groups, tuning))
    except _NotTileable:
        return None
    return replace(part, size=size, cuts={cut for cut in kernel.cuts if cut < size} | {size})


def _footprint(x: View) -> int | None:
    """The size of each group's region of the buffer, if the groups stay within disjoint regions."""
    lowest, highest = x.extent()
    return x.loop_strides[0] if x.loop_strides and 0 <= lowest <= highest < x.loop_strides[0] else None


def _footprints(part: Kernel) -> Iterator[tuple[Buffer, int | None]]:
    yield from [(x.buffer, _footprint(x)) for x in (*part.inputs, *part.results)]
    yield from [(stmt.inputs[0].buffer, None) for stmt in part.body if isinstance(stmt.op, Gather)]


class _Use(NamedTuple):
    """A step, and its buffers."""

    step: Step
    touched: set[Buffer]
    written: set[Buffer]


def _use(step: Step) -> _Use:
    return _Use(step, {x.buffer for x in (*step.inputs, *step.results)}, {x.buffer for x in step.results})


class _Steps:
    """Some steps, and the buffers that they touch."""

    def __init__(self) -> None:
        self.uses: list[_Use] = []
        self.touched, self.written = set[Buffer](), set[Buffer]()

    def add(self, use: _Use) -> None:
        self.uses.append(use)
        self.touched |= use.touched
        self.written |= use.written

    def conflicts(self, use: _Use) -> set[Buffer]:
        """The buffers through which the step has a data dependence on these steps."""
        return (use.touched & self.written) | (use.written & self.touched)


class _Chain(_Steps):
    """The first of some steps, with all later ones that can be tiled into the same groups."""

    def __init__(self, uses: Iterable[_Use], groups: int, kept: Set[Buffer], tuning: Tuning) -> None:
        super().__init__()
        self.groups, self.tuning = groups, tuning
        self.parts, self.independents = deque[Kernel](), list[_Use]()
        self.footprints: dict[Buffer, int | None] = {}
        self.passed = self.uncached = 0  # bytes between its kernels, and those of them whose tiles are too large
        later, outside = _Steps(), 0
        for use in uses:
            # An output may overwrite some state, so it must not get ahead of a step that reads that.
            if later.conflicts(use) or use.written & kept:
                later.add(use)
            elif self.uses and not self.conflicts(use) and not isinstance(use.step, NumPyCall):
                self.independents.append(use)
            elif part := self._admit(use):
                self.parts.append(part)
                outside = 0
            else:
                later.add(use)
            if not self.uses or (outside := outside + 1) > _LOOKAHEAD:
                break

    def _admit(self, use: _Use) -> Kernel | None:
        if not (isinstance(use.step, Kernel) and (part := _tiled_kernel(use.step, self.groups, self.tuning))):
            return None
        footprints, shared = self.footprints.copy(), self.conflicts(use)
        for buffer, footprint in _footprints(part):
            footprints[buffer] = footprint if footprints.get(buffer, footprint) == footprint else None
        if len(footprints) >= self.tuning.max_addresses or not all(footprints[buffer] for buffer in shared):
            return None
        self.passed += sum(x.nbytes for x in shared)
        self.uncached += sum(x.nbytes for x in shared if x.nbytes > self.groups * self.tuning.cached_bytes)
        self.footprints = footprints
        self.add(use)
        return part

    def absorb_producers(self) -> list[_Use]:
        """Take in earlier steps that the chain needs, such as for padding. Gives those that must run before it."""
        before = _Steps()
        for use in reversed(self.independents):
            if not before.conflicts(use) and self.conflicts(use) and (part := self._admit(use)):
                self.parts.appendleft(part)
            elif before.conflicts(use) or self.conflicts(use):
                before.add(use)
        return before.uses[::-1]

    def as_routine(self, users: Counter[Buffer]) -> Routine:
        """The chain as one step. A buffer that no other step uses shrinks to one group's footprint."""
        inside = _users(self.uses)
        own = {
            x: Buffer(footprint, x.dtype)
            for x in self.written
            if (footprint := self.footprints[x]) and inside[x] == users[x]
        }

        def moved(x: View) -> View:
            return View(own[x.buffer], x.axes, x.offset) if x.buffer in own else x

        def with_moves(stmt: Statement) -> Statement:
            return stmt._replace(inputs=tuple(map(moved, stmt.inputs)), result=moved(stmt.result))

        kernels = [part.mapped(with_moves) for part in self.parts]
        statements: list[Any] = [stmt for kernel in kernels for stmt in kernel.statements]
        block = Block(self.groups, 1, statements, self.written - own.keys())
        check_bounds([block])
        return Routine(block, [*kernels], self.tuning)


def _users(uses: Iterable[_Use]) -> Counter[Buffer]:
    return Counter([buffer for use in uses for buffer in use.touched])


def _best_chain(uses: deque[_Use], kept: Set[Buffer], tuning: Tuning) -> _Chain | None:
    first, chains = uses[0].step, list[_Chain]()
    size = first.size if isinstance(first, Kernel) and first.size >= tuning.uncached_size else 0
    for groups in range(tuning.min_groups, min(size // tuning.min_group_size, _MAX_GROUPS) + 1):
        # Dividing a chain's groups further lets no more steps join, so it pays only if they are too large.
        if not size % groups and all(groups % chain.groups or chain.uncached for chain in chains):
            chains.append(_Chain(uses, groups, kept, tuning))
    return max([each for each in chains if each.passed], key=lambda each: each.passed - each.uncached / 2, default=None)


def chained(steps: list[Step], kept: Set[Buffer], tuning: Tuning) -> list[Step]:
    """Reorder and tile steps into chains where that pays. A step that cannot join one goes before or after it."""
    done, left = list[Step](), deque(map(_use, steps))
    users = _users(left)
    while left:
        if chain := _best_chain(left, kept, tuning):
            before = chain.absorb_producers()
            done += [*[use.step for use in before], chain.as_routine(users)]
            taken = set(map(id, [*before, *chain.uses]))
            left = deque([use for use in left if id(use) not in taken])
        else:
            done.append(left.popleft().step)
    return done
