"""`jit`: for each call, run cached code whose guards hold, recompile, or fall back to eager mode."""

import functools
import operator
import time
from collections.abc import Callable
from contextlib import closing
from types import FunctionType
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar, overload

from ...autograd.trace import TRACE
from ...core import pytree, side_effects
from ...core.errors import JitError, JitWarning, warn
from ...core.op import Symbol
from ...core.threads import LOCK, exclusively, has_turn, in_turn
from ...nn import Module
from ...tensors.tensor import Tensor
from ...tensors.views import reports_earlier_write
from ..cpu import cores
from .whole import arguments
from .whole.call import EXCEPTIONAL, NEW_SIGNATURE, Compiled, GuardFailure, compile_call
from .whole.effects import Effects
from .whole.floats import concrete
from .whole.guards import ITEM, TYPE, Change
from .whole.reachability import Reachable
from .whole.tracer import Tracer
from .wrappers import JittedCallable, as_module

if TYPE_CHECKING:
    from ...graph.editing import Graph
    from .graphs import JittedGraph

M = TypeVar("M", bound=Module)
P = ParamSpec("P")
R = TypeVar("R", covariant=True)

_SIGNATURES, _VARIANTS = 32, 8  # kept for a function, and for each signature
# A trace costs as much as many eager calls. Past the first few, each is earned by so many compiled or eager ones.
_FREE_TRACES, _HITS_PER_TRACE, _MISSES_PER_TRACE = 64, 100, 1000
_MANY_TRACES, _MANY_SECONDS = 8, 10.0  # past both, warn if they have hardly been used
_SIZES = 16  # traces for sizes that depend on the data, after which a function gives up on them
_NOT_RUN = object()


class Jitted(Protocol[P, R]):
    """What `jit` makes of a function."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...
    def explain(self) -> str: ...
    def __get__(self, instance: Any, owner: Any = None) -> "Jitted[..., R]": ...


class _Dispatcher:
    """A function's compiled variants, and the record of its tracing."""

    def __init__(self, function: Callable[..., Any], strict: bool) -> None:
        self._function, self._strict = function, strict
        self._name = getattr(function, "__qualname__", type(function).__name__)
        # By signature, oldest first: its compiled variants, or why it runs eagerly.
        self._cache: dict[Any, list[Compiled] | str] = {}
        self._latest: Compiled | str = "it has not been called"
        self._fast_path: Callable[[Any], Any] | None = None  # its code, if the arguments were their own leaves
        self._traces, self._why_traced = 0, "it was the first call"
        self._hits = self._misses = 0
        self._seconds_tracing = 0.0
        self._new_sizes = 0
        self._changed_last_time: str | None = None
        self._has_warned = False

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
        result = None
        if (fast_path := self._fast_path) and not kwargs:
            with LOCK:
                result = fast_path(args)
            if type(result) is not GuardFailure:
                self._hits += 1
                return result
        with side_effects.Journal():
            result = _NOT_RUN if result is EXCEPTIONAL else self._find_or_trace(args, kwargs)
            side_effects.rewind()
            return self._function(*args, **kwargs) if result is _NOT_RUN else result

    def _find_or_trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        signature, leaves = arguments.split(args, kwargs)
        if any(isinstance(x, Tensor) and isinstance(x._data, Symbol) for x in leaves):  # its ops join that graph
            return _NOT_RUN
        variants = self._cache.get(signature, [])
        if isinstance(variants, str):
            self._latest, self._fast_path = variants, None
            return _NOT_RUN
        reasons, resized = list[str](), None
        for compiled in variants:
            if (result := exclusively(compiled.call, leaves)) is EXCEPTIONAL:
                return _NOT_RUN
            if type(result) is not GuardFailure:
                self._use(compiled, args, kwargs, leaves)
                self._hits += 1
                return result
            side_effects.rewind()
            reasons.append(result.reason)
            resized = result.reason if result.is_data_dependent else resized
        self._fast_path = None
        self._new_sizes += bool(resized)
        if resized and self._new_sizes > _SIZES:
            self._fall_back(signature, f"{resized}, and keeps changing; use mg.where to keep one size")
            return _NOT_RUN
        if not self._is_worth_tracing():
            return _NOT_RUN
        start = time.thread_time()
        with closing(Tracer()) as tracer:
            result = self._trace(tracer, args, kwargs, reasons)
        self._seconds_tracing += time.thread_time() - start
        return result

    def _use(self, compiled: Compiled, args: tuple[Any, ...], kwargs: dict[str, Any], leaves: list[Any]) -> None:
        is_flat = not kwargs and len(args) == len(leaves) and all(map(operator.is_, args, leaves))
        fast_path = compiled.call if is_flat and not side_effects.has_acted() else None  # which keeps no journal
        self._latest, self._fast_path, self._changed_last_time = compiled, fast_path, None

    def _is_worth_tracing(self) -> bool:
        self._misses += 1
        if self._traces >= _FREE_TRACES + self._hits // _HITS_PER_TRACE + self._misses // _MISSES_PER_TRACE:
            self._latest = f"what it depends on is new too often; last, {self._why_traced}"
            return False
        if self._traces >= max(_MANY_TRACES, self._hits // 10) and self._seconds_tracing > _MANY_SECONDS:
            self._warn_once(
                f"{self._name} has spent {self._seconds_tracing:.0f} s on compiling {self._traces} times, last because "
                f"{self._why_traced}; pad its arguments to a few shapes, keep what varies in a tensor, or drop jit"
            )
        return True

    def _trace(self, tracer: Tracer, args: tuple[Any, ...], kwargs: dict[str, Any], reasons: list[str]) -> Any:
        """Call the function under a tracer. Then keep its results, or undo it and run the compiled code."""
        signature, leaves = arguments.split(args, kwargs)
        if self._changed_last_time:
            reasons = [f"the call before had changed {self._changed_last_time}"]
        if self._traces:
            self._why_traced = reasons[0] if reasons else NEW_SIGNATURE
        self._traces += 1
        names = getattr(getattr(self._function, "__code__", None), "co_varnames", ())
        reach = Reachable(self._function, arguments.objects(args, kwargs, names))
        if reach.array_test and any(map(arguments.is_data, leaves)):
            self._fall_back(signature, f"an array argument would pass for a tensor at {reach.array_test}; pass tensors")
            return _NOT_RUN
        reach.guards.add("the number of threads", ITEM, cores.setting, "threads")
        for tensor in reach.tensors if reach.asks_about_history else ():
            tracer.hold(tensor)
        restore = TRACE.set(tracer)
        try:
            proxies = arguments.Proxies(tracer, args, kwargs)
            try:
                result = self._function(*proxies.args, **proxies.kwargs)
                proxies.check_views()
            except (TypeError, AttributeError) as error:  # perhaps it needs a real array or float
                _undo(tracer, reach)
                if not proxies.can_be_withdrawn() or reach.generators.used() or any(reach.guards.changes()):
                    raise
                if reports_earlier_write(error, tracer.start):
                    raise
                tracer.refuse(f"it uses an array or float argument as only NumPy or Python can ({error})")
                proxies.withdraw()
                side_effects.rewind()
                result = _NOT_RUN
            if result is _NOT_RUN:
                result = self._function(*args, **kwargs)
            with LOCK:
                effects = Effects(tracer, leaves, reach, result)
        except BaseException:
            _undo(tracer, reach)
            raise
        finally:
            TRACE.reset(restore)
        proxies.copy_back_mutations()

        changes = list(reach.guards.changes())
        flips = [change.flip for change in changes if change.flip]
        self._check_side_effects(reach, tracer, [change for change in changes if not change.flip])
        if tracer.fallback_reason or tracer.postponed:
            _concretize_floats(reach.containers)
            self._run_eagerly(signature, tracer, reach)
            return _with_plain_floats(result)

        with LOCK:
            tracer.catch_up()
            # A thread that has overtaken the call may have built on its writes, which then have to stand.
            is_final = not has_turn() and any(held.is_contested for held in tracer.held.values())
            if not is_final:
                tracer.undo()
                side_effects.rewind()
                for holder, key, value in flips:
                    holder[key] = not value
                effects.history.forget_traced_arrays()
            for tensor, path in reach.convertible.items():
                if tensor not in tracer.held:  # no op has read it, but the code may have asked for its type
                    reach.guards.add(f"the type or device of {path}", TYPE, tensor)
            guarded = proxies.guarded
            compiled = compile_call(tracer.graph, effects, reach.guards, flips, leaves, guarded, tracer.sources)
            self._remember(signature, [compiled, *self._cache.get(signature, ())][:_VARIANTS])
            self._use(compiled, args, kwargs, leaves)
        if is_final:
            return _with_plain_floats(result)
        del result, effects, proxies  # they hold the traced arrays, which would take as much memory again
        result = exclusively(compiled.call, leaves)
        return _NOT_RUN if type(result) is GuardFailure else result  # only if another thread has changed something

    def _check_side_effects(self, reach: Reachable, tracer: Tracer, changes: list[Change]) -> None:
        """Postpone compiling for a side effect on Python state that may happen only once. Refuse any other."""
        if generator := reach.generators.used():
            tracer.refuse(f"it draws from {generator}, which compiled code cannot; use mg.random")
        if any(source() != numbers for source, numbers in zip(tracer.sources, tracer.pulled)):
            tracer.refuse("it changes a setting of an optimizer after its step; do that outside")
        if reach.fallback_reason:
            tracer.refuse(reach.fallback_reason)
        for path, may_be_once, _ in changes:
            if not may_be_once or path == self._changed_last_time:
                advice = "do that outside" if ".param_groups[" in path else "keep it in a tensor and write to that"
                tracer.refuse(f"it changes {path}, which is Python state; {advice}")
        self._changed_last_time = changes[0].path if changes else None
        if changes:
            tracer.postpone(f"it changed {changes[0].path}")
        elif cached := reach.filled_cache():
            tracer.postpone(f"it added to the cache of {cached}")

    def _run_eagerly(self, signature: Any, tracer: Tracer, reach: Reachable) -> None:
        if tracer.fallback_reason is None:
            self._latest = f"{tracer.postponed}; the next call will be compiled"
            return
        if self._strict:
            _undo(tracer, reach)
        self._fall_back(signature, tracer.fallback_reason)

    def _fall_back(self, signature: Any, fallback_reason: str) -> None:
        if self._strict:
            raise JitError(f"{self._name} cannot be compiled: {fallback_reason}")
        self._remember(signature, fallback_reason)
        self._warn_once(f"{self._name} runs eagerly: {fallback_reason}")

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(message, JitWarning)

    def _remember(self, signature: Any, entry: list[Compiled] | str) -> None:
        if isinstance(entry, str):
            self._latest, self._fast_path = entry, None
        self._cache.pop(signature, None)
        self._cache[signature] = entry
        if len(self._cache) > _SIGNATURES:
            del self._cache[next(iter(self._cache))]

    def explain(self) -> str:
        """How the latest call ran: its kernels and any ops that are not native, and why it was last traced."""
        if isinstance(self._latest, str):
            lines = [f"{self._name} runs eagerly, in NumPy: {self._latest}"]
        else:
            first, *rest = self._latest.program.describe()
            lines = [f"{self._name} runs as {first}", *rest]
        if self._traces:
            times = "time" if self._traces == 1 else "times"
            lines.append(f"traced {self._traces} {times}, last because {self._why_traced}")
        return "\n".join(lines)


def _undo(tracer: Tracer, reach: Reachable) -> None:
    tracer.undo()
    reach.forget_new_optimizer_state()


def _with_plain_floats(result: Any) -> Any:
    has_proxies = any(concrete(leaf) is not leaf for leaf in pytree.flatten(result)[0])
    return pytree.map_leaves(concrete, result) if has_proxies else result


def _concretize_floats(containers: list[Any]) -> None:
    """Put plain floats where the call has stored the proxies of its float arguments."""
    for container in containers:
        if isinstance(container, dict | list):
            for key, item in list(container.items() if isinstance(container, dict) else enumerate(container)):
                if concrete(item) is not item:
                    container[key] = concrete(item)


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

    The tensors that the function reaches are read afresh on each call, and its writes to them take effect.
    Where compiled code could not do what the function does, the function runs as it is, with one
    `JitWarning`; or with `strict`, `JitError` is raised. `.explain()` on the result says what happened.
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
