"""When to compile, and when deferring is worth it. All is judged by counts and sizes, so that runs repeat.

Costs are rough microseconds. Past the first few compilations, each is earned by eager calls that cost several times as
much, as in ski rental. So a function that compiling cannot help stays within 1.5 times eager mode's time.
Sizes that have not earned a program of their own are recorded all the same, and share one that is compiled for a bound.
"""

from collections.abc import Hashable
from typing import Any

from ...core.graph import Graph
from ...core.op import Shape
from ..program import Program, build
from .bounded import Families
from .deferred.branches import SizeBranches
from .deferred.varying import History

_FREE = 3  # signatures, and also compilations, that need not be earned
_MOST_FREE = 10  # compilations, with those for new branches of a function whose other calls have been served
_ACCOUNTS = 1024
_WATCHED_CALLS = {1, 2, 3, *[10**power for power in range(1, 10)]}
_MARKUP = 2.5  # the eager time that earns a compilation, over its own
_LONGEST_PAUSE = 255  # eager calls between attempts at deferring that fail
_TOLERANCE = 1.5  # the cost of a deferred call, over that of an eager one, from which it counts as a loss
_PATIENCE = 5000  # what deferring may lose before it is given up
_FREE_SIZES = 40  # calls with new sizes that are recorded before any has to be earned
_WORTH_BOUNDING = 1000  # the eager cost of a call, below which its Python would eat the gain
_SIZES_SEEN = 4  # calls with new sizes, after which to choose their bound
_EXPLORING_SHARE = 0.05  # of eager time, that may go into recording new sizes

_NEW_OP = 250  # recording an op for new sizes, and padding it
_COMPILATION, _COMPILED_OP = 50_000, 3000
_EAGER_OP, _EAGER_INNER_OP, _ELEMENT = 2.5, 1.0, 1 / 2000  # an inner op is one of a backward rule or an optimizer
_EAGER_STRETCH = 15
_CALL, _SEGMENT, _RECORDED_OP, _LIFTED_OP, _OP_AT_ONCE = 20, 15, 4.0, 5.0, 10.0


class Tally:
    """What one deferred call has done."""

    explored = False  # whether it recorded or compiled something new
    eager_reason: str | None = None  # why some of its ops ran in NumPy instead
    obstacle: str | None = None  # set if that will always be so
    recorded = lifted = 0  # the ops that Python went through, and those of backward rules among them
    stretches = 0  # its backward passes and steps of optimizers
    peeked = 0  # the ops that NumPy ran ahead of their segments
    ops = elements = 0  # of its segments
    has_new_sizes = False  # whether it recorded ops for a bounded program
    is_bounded, waste = False, 0  # whether it ran one, and the elements that were padding
    has_compiled_bounded = False
    is_learning = False  # whether it ran in NumPy only to see more sizes first

    def __init__(self) -> None:
        self.programs: list[Any] = []
        self.at_once: list[str] = []  # the ops that could not wait
        self.detoured: list[int] = []  # for each of those that only had new sizes, its elements
        self.shapes: set[Shape] = set()  # of the new ops that it recorded

    def add_segment(self, ops: int, elements: int, program: Any) -> None:
        self.ops, self.elements = self.ops + ops, self.elements + elements
        if program:
            self.programs.append(program)

    def eager_cost(self) -> float:
        outer = self.recorded - self.lifted
        inner = max(self.ops - outer, 0)
        python = _EAGER_OP * (outer + len(self.at_once)) + _EAGER_INNER_OP * inner + _EAGER_STRETCH * self.stretches
        return python + _ELEMENT * self.elements

    def deferred_cost(self) -> float:
        python = _RECORDED_OP * self.recorded + _LIFTED_OP * self.lifted + _OP_AT_ONCE * len(self.at_once)
        return _CALL + _SEGMENT * len(self.programs) + python + _EAGER_OP * self.peeked + _ELEMENT * self.elements / 2


class _Backoff:
    """Pauses that grow with each failure in a row."""

    _pause = _left = 0

    def is_due(self) -> bool:
        self._left -= 1
        return self._left < 0

    def note(self, *, has_failed: bool) -> None:
        self._left = self._pause // 2 if has_failed else 0
        self._pause = min(2 * self._pause + 1, 2 * _LONGEST_PAUSE) if has_failed else 0


class Budget:
    """The accounts of one function."""

    def __init__(self, *, is_patient: bool) -> None:
        self.is_patient = is_patient  # whether it goes on deferring at a loss
        self.accounts: dict[Hashable, Account] = {}
        self.compilations = self.discarded = self.hits = self.misses = 0
        self.signatures = 0
        self.strangers = _Backoff()  # shared by the signatures that have not compiled
        self.eager_cost, self.price, self.size = 0.0, float(_COMPILATION), 0  # of the last call that was recorded whole
        self.branches, self._families = SizeBranches(), Families(_SIZES_SEEN)
        self._free_sizes, self.savings, self._highest_cost = _FREE_SIZES, 0.0, 0.0

    def may_record_sizes(self, tally: Tally, is_new_branch: bool) -> bool:
        """Whether a call may record ops that are new only by their sizes, or that follow such."""
        if not tally.has_new_sizes and (not is_new_branch or tally.is_bounded or tally.detoured):
            is_worth_it = self.is_patient or self._highest_cost >= _WORTH_BOUNDING
            tally.has_new_sizes = is_worth_it and (self._free_sizes > 0 or self.savings > 0)
        return tally.has_new_sizes

    def program_for(self, tally: Tally, graph: Graph, replaces: Any) -> Program | None:
        """The program for a segment with new sizes, if there is one or it is worth compiling."""

        def may_compile(ops: int) -> bool:
            price = 0 if self.compilations < _MOST_FREE else _MARKUP * (_COMPILATION + _COMPILED_OP * ops)
            if price and price > self.savings:
                return False
            self.savings, tally.has_compiled_bounded = self.savings - price, True
            return True

        if not self.may_record_sizes(tally, False):
            return None
        self.savings -= _NEW_OP * len(graph.nodes) if self._free_sizes <= 0 else 0
        program = self._families.program_for(graph, may_compile)
        if program is None and self._families.is_learning and tally.is_bounded and may_compile(len(graph.nodes)):
            return build(graph, replaces)  # it follows ops with new sizes, as an optimizer does, and may have none
        tally.is_learning = self._families.is_learning
        if program is None and not tally.is_learning:
            self._free_sizes -= _FREE_SIZES // 10
        return program

    def note_sizes(self, tally: Tally) -> None:
        self.compilations += tally.has_compiled_bounded and not tally.explored
        self._free_sizes -= tally.has_new_sizes
        self._highest_cost = max(self._highest_cost, tally.eager_cost())
        if tally.is_bounded and not tally.eager_reason:
            self.savings += tally.eager_cost() - tally.deferred_cost()

    def open(self, signature: Hashable, size: int) -> "Account":
        """An account for a new signature, whose arguments have this many elements."""
        if len(self.accounts) >= _ACCOUNTS:
            kept = [each for each in self.accounts.items() if each[1].has_compiled or each[1].earned > self.price / 8]
            self.accounts = dict(kept[: _ACCOUNTS // 2])
        self.signatures += 1
        account = self.accounts[signature] = Account(self, size, is_early=self.signatures <= _FREE)
        return account

    def give_up_whole_calls(self, *, keep: bool) -> None:
        """Let each signature that had whole calls compile deferred ones instead, as if it had not."""
        for account in self.accounts.values():
            self.discarded += len(account.variants)
            account.has_credit |= bool(account.variants)
            account.variants = account.variants if keep else []


class Account:
    """What a function has compiled, earned and lost for one signature."""

    has_compiled = has_given_up = _has_rejoined = _shuns_detours = False
    earned = _loss = 0.0
    _purchases = 0
    last_obstacle: str | None = None  # why its last attempt at deferring failed

    def __init__(self, budget: Budget, size: int, *, is_early: bool) -> None:
        self.budget, self.size = budget, size
        self._is_early = is_early  # whether it is among the first signatures
        self.has_credit = is_early  # for one compilation
        self._backoff = budget.strangers
        self.history = History()
        self._shapes: set[Shape] = set()  # of the ops that it has recorded
        self._usual_shapes: set[Shape] = set()  # of those, the ones that were in several calls
        self.variants: list[Any] = []  # its whole calls
        self.calls_not_whole = 0  # since the last of those was compiled

    def _is_free(self, is_new_branch: bool) -> bool:
        budget = self.budget
        is_served = self.has_compiled and 2 * budget.hits > budget.misses and budget.compilations < _MOST_FREE
        is_among_first = self._is_early and budget.compilations - budget.discarded < _FREE
        return self.has_credit or is_among_first or (is_new_branch and is_served)

    def has_earned(self) -> bool:
        return bool(self.earned >= _MARKUP * self.budget.price * 2**self._purchases)

    def may_compile(self, is_new_branch: bool) -> bool:
        return self._is_free(is_new_branch) or self.has_earned()

    def may_detour(self, tally: Tally, shapes: set[Shape]) -> bool:
        """Whether an op has sizes that vary, though the signature does not, and NumPy is quick enough for such."""
        if self._shuns_detours or tally.has_new_sizes:
            return False
        return self.has_compiled and not shapes <= (self._usual_shapes or self._shapes)

    def may_explore(self, tally: Tally, is_new_branch: bool, shapes: set[Shape]) -> bool:
        """Whether a call may record something new, with these shapes. The first path behind a detour is free."""
        if tally.has_new_sizes or (tally.detoured and self.may_detour(tally, shapes)):
            return False
        if not (tally.explored or self.may_compile(is_new_branch)):
            if self._has_rejoined or not tally.detoured:
                return False
            self._has_rejoined = True
        tally.explored = True
        tally.shapes |= shapes
        return True

    def should_defer(self) -> bool:
        return not self.has_given_up and (self._backoff.is_due() or self.may_compile(False))

    def is_due_for_watch(self) -> bool:
        """Whether to see if this call is closed. The first may only be setting things up; later, it is seldom tried."""
        self.calls_not_whole += 1
        return self.calls_not_whole in _WATCHED_CALLS

    def note_eager_call(self) -> None:
        budget = self.budget
        budget.misses += 1
        budget.savings += _EXPLORING_SHARE * budget.eager_cost
        self.earned += budget.eager_cost * (min(self.size / budget.size, 1) if budget.size else 1)

    def _note_detour(self, tally: Tally) -> None:
        self._shuns_detours = _ELEMENT * sum(tally.detoured) > _WORTH_BOUNDING / 2
        if tally.eager_reason:
            tally.explored = tally.explored and bool(tally.programs)  # or it has recorded ops in vain
        elif not tally.is_bounded and tally.deferred_cost() > _TOLERANCE * tally.eager_cost():
            tally.eager_reason = "most of its ops have new sizes, and compiling for those would not pay yet"
        else:
            self.earned += _EAGER_OP * len(tally.detoured) + _ELEMENT * sum(tally.detoured)

    def note(self, tally: Tally) -> None:
        """Book a call that was deferred, at least in part."""
        budget = self.budget
        budget.note_sizes(tally)
        if tally.detoured:
            self._note_detour(tally)
        if tally.is_bounded:
            self.earned += _ELEMENT * tally.waste / 2
            if self._backoff is budget.strangers:
                self._backoff = _Backoff()
                budget.strangers.note(has_failed=False)
        if tally.explored:
            if not self._is_free(True):
                self._purchases += 1
            if not self.has_compiled:
                self._backoff = _Backoff()
            self.has_compiled, self.has_credit, self.earned = True, False, 0.0
            self._usual_shapes |= self._shapes & tally.shapes
            self._shapes |= tally.shapes
            budget.compilations += 1
            budget.misses += 1
        self._backoff.note(has_failed=bool(tally.eager_reason) and not tally.is_learning)
        self.last_obstacle = tally.eager_reason
        if tally.eager_reason:
            self.note_eager_call()
            return
        eager = tally.eager_cost()
        budget.eager_cost, budget.price, budget.size = eager, _COMPILATION + _COMPILED_OP * tally.ops, self.size
        if not tally.explored:
            budget.hits += 1
            self._loss = max(self._loss + tally.deferred_cost() - _TOLERANCE * eager, 0)
            self.has_given_up = self._loss > _PATIENCE and not budget.is_patient
