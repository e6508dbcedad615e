"""Deferred calls of one function, and the backward passes through the tapes that its compiled calls leave."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from ....autograd.kinks import KinkAware
from ....autograd.tape import Backpropagation, ancestors
from ....autograd.trace import TRACE, Trace
from ....core.cpython import frame_at
from ....core.threads import in_turn
from ....tensors.tensor import wrap
from ..budget import Account, Budget, Tally
from .backward import run_stretch
from .paths import Step
from .trace import Deferring


class Deferrer:
    """The trie that a function's deferred calls share, and the budget by which it grows."""

    def __init__(self, *, is_patient: bool) -> None:
        self.budget, self._root = Budget(is_patient=is_patient), Step()
        self.latest: Tally | None = None

    def begin(self, account: Account, outer: Trace | None = None) -> Deferring:
        """The trace for a call that the caller makes."""
        return Deferring(outer, self._root, account, frame_at(1))

    def end(self, call: Deferring, account: Account, *, has_raised: bool, backward: Any = None) -> None:
        try:
            # A traceback keeps values alive that no other call needs, which is no reason to compile.
            call.end(may_compile=not has_raised, compiled=backward and partial(backward, call.start))
        finally:
            self.latest = call.tally
            account.note(call.tally)

    def run(self, account: Account, action: Callable[[], Any], backward: Any = None) -> Any:
        call, has_raised = self.begin(account), True
        restore = TRACE.set(call)
        try:
            result = action()
            has_raised = False
            return result
        finally:
            TRACE.reset(restore)
            self.end(call, account, has_raised=has_raised, backward=backward)

    def backward(self, signature: Hashable, size: int, since: int, backward: Backpropagation) -> bool:
        """Take a backward pass through the nodes that a call has made `since` some time. False if it has to do that."""
        seeds = backward.seeds_since(since)
        account = self.budget.accounts.get(signature) or self.budget.open(signature, size)
        has_probes = type(backward) is not Backpropagation and (type(backward) is not KinkAware or backward._probe)

        def record() -> Any:
            return run_stretch(TRACE.get(), backward, [(edge, wrap(grad)) for edge, grad in seeds], since)

        if has_probes or not account.should_defer():
            account.note_eager_call()
        elif (found := in_turn(self.run, account, record)) is not None:
            backward.skip_since(since, {edge: gradient._value() for edge, gradient in found.items()})
            return True
        for node in ancestors([edge[0] for edge, _ in seeds], since):
            node.compiled = None
        return False
