"""`jit`: for each call, choose among the three ways to run it: whole, deferred or eagerly."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from enum import Enum, auto
from types import FunctionType
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar, overload

from ...autograd.modes import holding
from ...autograd.trace import TRACE
from ...core.cpython import frame_at
from ...core.errors import JitError, JitWarning, warn
from ...core.threads import exclusively, in_turn, locked
from ...nn import Module
from ..cpu import cores
from .arguments import Arguments, Records, TooManyLeaves
from .budget import Account, Tally
from .deferred.calls import Deferrer
from .deferred.trace import Deferring
from .whole.call import EXCEPTIONAL, NEW_NUMBER, Compiled, GuardFailure
from .whole.compiling import NOT_RUN, compile_whole, outline
from .whole.watch import Watch, Witness
from .wrappers import JittedCallable, as_module

if TYPE_CHECKING:
    from ...graph.editing import Graph
    from .graphs import JittedGraph

M = TypeVar("M", bound=Module)
P = ParamSpec("P")
R = TypeVar("R", covariant=True)

_TOO_SMALL = "deferring its few small ops would cost more than it saves"
_NEW_SHAPES = "its arguments have new shapes or types, and compiling for those would not pay yet"
_VARIANTS = 4  # whole calls for one signature, as in training and in evaluation mode


class Jitted(Protocol[P, R]):
    """What `jit` makes of a function."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...
    def explain(self) -> str: ...
    def __get__(self, instance: Any, owner: Any = None) -> "Jitted[..., R]": ...


class _Outlook(Enum):
    """Whether a function's calls may run whole. It only ever gets worse."""

    GOOD = auto()  # no call has been denied. So a watched call that fails is undone, as a whole one would be
    DOUBTFUL = auto()  # one has, but it may have been setting things up; some later ones are watched
    NONE = auto()  # it is no use watching it


class _Dispatcher:
    """All that is known of a function: its whole calls, its deferred ones, and how the latest ran."""

    def __init__(self, function: Callable[..., Any], strict: bool) -> None:
        self._function, self._strict = function, strict
        self._name = getattr(function, "__qualname__", type(function).__name__)
        self._latest: Compiled | Tally | str = "it has not been called"
        self._outlook, self._why_not_whole = _Outlook.GOOD, ""
        self._takes_much = self._has_warned = False
        self._earlier_compilations, self._records = 0, Records()
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._threads = cores.setting["threads"]
        self._forward, self._backward = Deferrer(is_patient=self._strict), Deferrer(is_patient=self._strict)
        self._budget = self._forward.budget
        self._fast_path: Callable[[Any], Any] | None = None  # of the latest call, if its arguments were its leaves

    def as_function(self) -> Any:
        """The jitted function: a plain one, which binds as a method does, and is quicker to call than an object."""
        function, call = self._function, self._call

        @functools.wraps(function, updated=())
        def jitted(*args: Any, **kwargs: Any) -> Any:
            if TRACE.get() is not None:  # inside another trace, it becomes part of that
                return function(*args, **kwargs)
            return in_turn(call, args, kwargs)

        jitted.explain = self.explain  # type: ignore[attr-defined]
        return jitted

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (fast_path := self._fast_path) and not kwargs:
            result = locked(fast_path, args)
            if type(result) is not GuardFailure:
                self._budget.hits += 1
                return result
            if result is EXCEPTIONAL:
                return self._function(*args, **kwargs)
        self._fast_path = None
        if self._threads != cores.setting["threads"]:
            self._earlier_compilations = self._compilations()
            self._start_afresh()
        arguments = self._flattened(args, kwargs)
        if (signature := arguments.signature()) is None:  # its ops join the graph of its symbolic arguments
            return self._function(*args, **kwargs)
        account = self._budget.accounts.get(signature) or self._budget.open(signature, arguments.size())
        outlook = self._outlook
        if account.variants and (result := self._run_whole(account, arguments)) is not NOT_RUN:
            return result
        if arguments.records and self._records.note_miss(arguments.records):
            self._outlook = outlook
            return self._call(args, kwargs)
        if not account.should_defer():
            account.note_eager_call()
            self._latest = _TOO_SMALL if account.has_given_up else account.last_obstacle or _NEW_SHAPES
            return self._function(*args, **kwargs)
        backward = functools.partial(self._backward.backward, signature, account.size)
        if self._outlook is not _Outlook.NONE and account.is_due_for_watch() and account.may_compile(True):
            if sys.gettrace() is None:
                return self._try_whole(account, arguments, backward)
            self._why_not_whole = "a debugger or a coverage tool is following it"
        try:
            return self._forward.run(account, functools.partial(self._function, *args, **kwargs), backward)
        finally:
            self._note_deferred()

    def _flattened(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        try:
            return Arguments.of(args, kwargs, is_shallow=self._takes_much, opens=self._records.opens)
        except TooManyLeaves:
            if not self._records.are_too_large:
                self._records.are_too_large = True
                return self._flattened(args, kwargs)
            self._takes_much = True
            self._stop_watching("its arguments have too many items to check on each call")
            return self._flattened(args, kwargs)

    def _run_whole(self, account: Account, arguments: Arguments) -> Any:
        failures = []
        for compiled in account.variants:
            if compiled.structure != arguments.structure:
                failures.append(GuardFailure("its arguments were nested in another way"))
            elif (result := exclusively(compiled.call, arguments.leaves)) is EXCEPTIONAL:
                return self._function(*arguments.args, **arguments.kwargs)
            elif type(result) is GuardFailure:
                failures.append(result)
            else:
                self._budget.hits += 1
                self._use(compiled)
                return result
        if self._outlook is _Outlook.NONE:
            return NOT_RUN
        reason, varies = failures[0]
        self._why_not_whole = reason
        if varies or len(failures) >= _VARIANTS or (len(failures) > 1 and self._budget.hits == 0):
            self._stop_watching(
                reason if varies else f"{reason}, and other things had before", keep=failures[0] is NEW_NUMBER
            )
        return NOT_RUN

    def _stop_watching(self, reason: str, *, keep: bool = False) -> None:
        """Go the deferred way from now on, or if it is to `keep` its whole calls, wherever those do not serve."""
        self._outlook, self._why_not_whole = _Outlook.NONE, reason
        self._budget.give_up_whole_calls(keep=keep)

    def _use(self, compiled: Compiled) -> None:
        self._latest, self._fast_path = compiled, None if compiled.structure else compiled.call

    def _try_whole(self, account: Account, arguments: Arguments, backward: Any) -> Any:
        """Make a deferred call under a watch. If that shows it closed, drop its ops and make it a whole one instead."""
        with closing(Witness(frame_at())) as witness:
            watch, call = Watch(self._function, arguments, witness), self._forward.begin(account, witness)
            end = functools.partial(self._forward.end, call, account, backward=backward)
            with self._undoing_failure(call, watch, witness):
                result = self._run_watched(call, watch, arguments, end)
                if not (is_closed := not watch.why_open() and witness.is_alone()):
                    end(has_raised=False)
            if not is_closed:
                self._note_denied(witness.denial or "another thread overtook it")
                return result
            expected, tally = outline(result), call.abandon()
            witness.undo()
            del result
            attempt = compile_whole(self._function, arguments, watch, expected, backward)
        if attempt.result is not NOT_RUN:
            return attempt.result
        if attempt.compiled is None:
            return self._run_denied(account, arguments, backward, attempt.denial or "it cannot be traced")
        account.note(tally)
        account.variants, account.calls_not_whole = [attempt.compiled, *account.variants], 0
        self._use(attempt.compiled)
        result = exclusively(attempt.compiled.call, arguments.leaves)
        # A guard fails only if another thread has changed something.
        return self._function(*arguments.args, **arguments.kwargs) if type(result) is GuardFailure else result

    def _run_denied(self, account: Account, arguments: Arguments, backward: Any, denial: str) -> Any:
        """Make a call anew that seemed closed and could not be compiled whole. The watch only serves to undo it."""
        with closing(Witness(frame_at())) as witness:
            watch, call = Watch(self._function, arguments, witness), self._forward.begin(account, witness)
            end = functools.partial(self._forward.end, call, account, backward=backward)
            with self._undoing_failure(call, watch, witness):
                result = self._run_watched(call, watch, arguments, end)
                end(has_raised=False)
            self._note_denied(denial)
            return result

    def _run_watched(self, call: Deferring, watch: Watch, arguments: Arguments, end: Callable[..., None]) -> Any:
        """The function's result. The call's last ops are left waiting, unless it raises."""
        try:
            with holding(TRACE, call), watch.followed():
                return self._function(*arguments.args, **arguments.kwargs)
        except BaseException:
            end(has_raised=True)
            raise

    @contextmanager
    def _undoing_failure(self, call: Deferring, watch: Watch, witness: Witness) -> Iterator[None]:
        """If a call that might have been whole fails, it changes no tensor, as a whole one would not."""
        try:
            yield
        except BaseException as error:
            is_atomic = error is call.data_error or isinstance(error, KeyboardInterrupt | MemoryError)
            if is_atomic and self._outlook is _Outlook.GOOD and not watch.why_open():
                witness.undo()
            raise

    def _note_denied(self, reason: str) -> None:
        if self._outlook is _Outlook.GOOD:
            self._outlook = _Outlook.DOUBTFUL
        self._why_not_whole = reason
        self._note_deferred()

    def _note_deferred(self) -> None:
        tally = self._forward.latest
        assert tally
        self._latest = tally.eager_reason or tally
        if tally.obstacle and self._strict:
            raise JitError(f"{self._name} cannot be compiled: {tally.obstacle}")
        if tally.obstacle and not self._has_warned:
            self._has_warned = True
            warn(f"{self._name} runs eagerly: {tally.obstacle}", JitWarning)

    def _compilations(self) -> int:
        return self._earlier_compilations + self._budget.compilations + self._backward.budget.compilations

    def explain(self) -> str:
        """In which way the latest call ran and why, its kernels, and in how many calls anything was compiled."""
        latest, backward = self._latest, self._backward.latest
        if isinstance(latest, str):
            lines = [f"{self._name} runs eagerly, in NumPy: {latest}"]
        elif isinstance(latest, Tally):
            why = self._why_not_whole or "its arguments have sizes that vary"
            lines = [f"{self._name} runs as a deferred call, with its Python: {why}", *_described(latest)]
        else:
            first, *rest = latest.program.describe()
            lines = [f"{self._name} runs as a whole call, without its Python: {first}", *rest]
        if backward and backward.programs and not backward.eager_reason:
            lines += ["the backward pass through its results is compiled", *_described(backward)]
        return "\n".join([*lines, f"compiled {self._compilations()} times"])


def _described(tally: Tally) -> list[str]:
    lines = [line for program in dict.fromkeys(tally.programs) for line in program.describe()]
    return [*lines, f"in NumPy, at once: {', '.join(dict.fromkeys(tally.at_once))}"] if tally.at_once else lines


@overload
def jit(fn: M, *, strict: bool = False) -> M: ...  # type: ignore[overload-overlap]
@overload
def jit(fn: Callable[P, R], *, strict: bool = False) -> Jitted[P, R]: ...
@overload
def jit(fn: "Graph", *, strict: bool = False) -> "JittedGraph": ...
@overload
def jit(*, strict: bool = False) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
def jit(fn: Any = None, *, strict: bool = False) -> Any:
    """Compile a function, such as a whole training step, to native code. It changes speed, not results.

    A function that only computes with tensors runs whole, without its Python. Any other runs its Python on each call,
    and its ops as compiled stretches. If it has to run eagerly for good, there is one `JitWarning`, or with `strict` a
    `JitError`. `.explain()` on the result says what happened.
    Given a module, it gives a module with the same members. Given an `mg.Graph`, it makes a native form of `run`.

    >>> total = mg.zeros(2)
    >>> @mg.jit
    ... def accumulate(x):
    ...     total[...] = total + 2 * x
    >>> accumulate(mg.ones(2)), accumulate(mg.ones(2)), total
    (None, None, Tensor([4., 4.]))
    """
    if fn is None:
        return functools.partial(jit, strict=strict)
    if callable(fn):
        jitted, rebuild = _Dispatcher(fn, strict).as_function(), functools.partial(jit, strict=strict)
        if isinstance(fn, Module):
            return as_module(fn, jitted, rebuild)
        return jitted if isinstance(fn, FunctionType) else JittedCallable(jitted, rebuild)
    from ...graph.editing import Graph  # only now, so that a training step does not wait for these
    from .graphs import JittedGraph

    if not isinstance(fn, Graph):
        raise TypeError(f"jit takes a function or a Graph, not a {type(fn).__name__}")
    return JittedGraph(fn)
