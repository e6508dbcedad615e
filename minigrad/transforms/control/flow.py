"""`scan`, `while_loop` and `cond`. Each is plain Python, unless a graph is built or examples go their own ways."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from ...autograd.modes import RECORDING, holding
from ...autograd.trace import TRACE, NotClosed, Trace
from ...core import dtypes, pytree
from ...core.devices import CPU
from ...core.errors import user_line
from ...core.op import Spec, Symbol
from ...core.sizes import Size, lenient, same_shape
from ...ops.base.axes import as_integer
from ...ops.base.operands import LateArray, cast, stack
from ...ops.elementwise.checks import Refuse
from ...tensors.creation import asarray, zeros
from ...tensors.tensor import Tensor, independent, wrap
from ...tensors.transactions import Transaction
from ..checkpoint import checkpoint as checkpointed
from ..vmap_levels import active_levels, level_of
from .carries import Carry, Form, Retyped, tensors_of
from .closures import Closure, closure_of
from .ops import Cond, Control, Scan, While, sources_of

_LONGEST_UNROLLED = 32  # steps of a Python loop that `jit` compiles one by one


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    *,
    reverse: bool = False,
    checkpoint: bool = False,
) -> tuple[Any, Any]:
    """The last carry and the stacked `y`s of `carry, y = f(carry, x)`, for each `x` along the first axis of `xs`.

    All are pytrees. Without `xs`, `f` gets `None`, `length` times. With `reverse` it goes from the last `x` to the
    first, and each `y` stays beside its `x`. With `checkpoint`, the gradient keeps about the square root of the steps.

    >>> mg.scan(lambda total, x: (total + x, total), 0, mg.tensor([1, 2, 3]))
    (Tensor(6), Tensor([0, 1, 3]))
    """
    loop = _Scanning(f, init, xs, length, reverse)
    trace, steps = TRACE.get(), loop.steps
    is_chunked = checkpoint and RECORDING.get() and type(steps) is int and steps > 3
    if type(steps) is int and not steps:
        return loop.of_no_steps()
    is_wanted = is_chunked or (trace and trace.builds_graph(steps))
    if closure := _tried("scan", loop.closure, is_wanted, is_needed=type(steps) is Size, steps=steps):
        return loop.as_op(closure, is_chunked=is_chunked)
    return loop.in_python(math.isqrt(steps) if is_chunked else steps)


def _arrays_on(device: str, tree: Any) -> Any:
    """`tree` with its NumPy arrays as tensors on `device`: they follow a tensor there, as the operands of an op do."""
    leaves, structure = pytree.flatten(tree)
    return pytree.unflatten(structure, [asarray(x, device=device) if type(x) is np.ndarray else x for x in leaves])


class _Scanning:
    """One call of `scan`."""

    def __init__(self, f: Callable[..., Any], init: Any, xs: Any, length: Any, reverse: bool) -> None:
        devices = (x.device for x in pytree.flatten((init, xs))[0] if isinstance(x, Tensor) and x.device != CPU)
        self._device = device = next(devices, CPU)
        if device != CPU:
            init, xs = _arrays_on(device, (init, xs))
        self._f, self._reverse, self._items, self._sequences = f, bool(reverse), Form(xs), tensors_of(xs)
        self._carry = Carry("scan", "carry", init, self._sequences)
        self._outputs: Any = None  # the form of a `y`
        if not all(x.ndim for x in self._sequences):
            raise ValueError("scan: each leaf of xs needs an axis to go along; to go through a list, make it a tensor")
        lengths: list[Any] = [x.shape[0] for x in self._sequences]
        lengths += [] if length is None else [length if type(length) is Size else as_integer("scan", "length", length)]
        if not lengths or any(lenient(each != lengths[0]) or lenient(each < 0) for each in lengths):
            raise ValueError(f"scan needs one number of steps, from xs or from length, but has {lengths or 'none'}")
        self.steps = lengths[0]

    def _step(self, *tensors: Tensor, is_staged: bool = False) -> list[Tensor]:
        """From the tensors of a carry and an `x`, those of the next carry and of `y`."""
        n = len(tensors) - len(self._sequences)
        result = self._f(self._carry.form.build(tensors[:n]), self._items.build(tensors[n:]))
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(f"scan: f must return a pair (carry, y), not a {type(result).__name__}; y may be None")
        carry = self._carry.checked(result[0], is_staged=is_staged)
        self._outputs = self._outputs or Form(result[1])
        for y in self._outputs.leaves(result[1], "y", "scan: each y must have one structure"):
            carry.append(independent(y if type(y) is Tensor else asarray(y)))
        return carry

    def _results(self, carry: Sequence[Tensor], stacks: Sequence[Tensor]) -> tuple[Any, Any]:
        return self._carry.form.build(carry), self._outputs.build(stacks)

    def in_python(self, chunk: int) -> tuple[Any, Any]:
        """Run the loop. With more steps than one `chunk`, the backward pass runs each chunk again."""
        carry, rows = self._carry.first(), list[Sequence[Tensor]]()
        times, n = range(self.steps)[:: -1 if self._reverse else 1], len(carry)

        def run(times: range, *carry: Tensor) -> tuple[Sequence[Tensor], list[Sequence[Tensor]]]:
            carry, rows = tuple(map(independent, carry)), list[Sequence[Tensor]]()
            for time in times:
                results = self._step(*carry, *[independent(x[time]) for x in self._sequences])
                carry = tuple(results[:n])
                rows.append(results[n:])
            return carry, rows

        for start in range(0, self.steps, chunk):
            arguments = times[start : start + chunk], *carry
            carry, more = run(*arguments) if chunk == self.steps else checkpointed(run, *arguments)  # type: ignore
            rows += more
        return self._results(carry, [stack(column[:: -1 if self._reverse else 1]) for column in zip(*rows)])

    def _specs(self) -> list[Any]:
        return [*self._carry.first(), *[Spec(x.shape[1:], x.dtype) for x in self._sequences]]

    def closure(self) -> Closure:
        closure = closure_of([partial(self._step, is_staged=True)], self._specs(), {"the body": self._f})
        if not (closure.bodies[0].inputs and closure.bodies[0].outputs):
            raise TypeError("it computes no tensor")
        return closure

    def as_op(self, closure: Closure, *, is_chunked: bool) -> tuple[Any, Any]:
        carry, length = self._carry.first(), None if self._sequences else self.steps
        op = Scan(closure.bodies[0], len(closure.written) + len(carry), len(self._sequences), length, self._reverse)
        results = _applied(op, closure, [*carry, *self._sequences], op.in_chunks if is_chunked else op)
        return self._results(results[: len(carry)], results[len(carry) :])

    def of_no_steps(self) -> tuple[Any, Any]:
        """The first carry, and empty stacks. Only a run of `f` tells their shapes; if that cannot be undone, `None`."""
        specs, roots, found = self._specs(), {"the body": self._f}, list[Tensor]()
        device = self._device

        def step(*tensors: Tensor) -> list[Tensor]:
            found[:] = self._step(*tensors)
            return found

        with suppress(Exception):
            closure_of([step], specs, roots)
        if self._outputs is None:  # it needs values
            with suppress(Exception), Transaction(TRACE.get()).undone():
                Trace.run_if_closed(roots, lambda: step(*[zeros(x.shape, x.dtype, device=device) for x in specs]))
        carry, self._outputs = self._carry.first(), self._outputs or Form(None)
        return self._results(carry, [zeros((0, *y.shape), y.dtype, device=device) for y in found[len(carry) :]])


def while_loop(
    condition: Callable[[Any], Any], body: Callable[[Any], Any], init: Any, *, max_steps: int | None = None
) -> Any:
    """The state, a pytree, after `while condition(state): state = body(state)`. Going past `max_steps` raises.

    Under `vmap`, each example takes its own number of steps. To compile its gradient, `jit` needs `max_steps`.

    >>> mg.while_loop(lambda x: x < 100, lambda x: 2 * x, 3)
    Tensor(192)
    """
    if max_steps is not None and (max_steps := as_integer("while_loop", "max_steps", max_steps)) < 0:
        raise ValueError(f"while_loop: max_steps must be 0 or more, not {max_steps}")
    carry, trace, steps = Carry("while_loop", "state", init), TRACE.get(), 0
    state, too_many = carry.first(), f"while_loop: the condition still holds after max_steps={max_steps} steps"

    def holds(state: Sequence[Tensor]) -> Any:
        return _predicate("while_loop: the condition", condition(carry.form.build(map(independent, state))))

    def step(*tensors: Tensor) -> list[Tensor]:
        *state, count, _ = tensors
        if max_steps is not None:
            Refuse(too_many, "RuntimeError")(count >= max_steps, count)
        state = carry.checked(body(carry.form.build(state)), is_staged=True)
        return [*state, count + 1, asarray(holds(state))]

    def operands() -> list[Tensor]:
        return [*(state if steps else carry.first()), asarray(steps), asarray(going)]

    def closure() -> Closure:
        made = closure_of([step], operands(), {"the body": body, "the condition": condition})
        return _with_own_streams(made, going)

    while True:
        going = holds(state)
        is_wanted = not steps and trace and trace.builds_graph(math.inf)
        if made := _tried("while_loop", closure, is_wanted, is_needed=_is_unknown(going)):
            return carry.form.build(_applied(While(made.bodies[0], max_steps), made, operands()))
        if not going:
            return carry.form.build(state)
        if steps == max_steps:
            raise RuntimeError(too_many)
        state, steps = carry.checked(body(carry.form.build(state))), steps + 1


def cond(predicate: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any) -> Any:
    """`if_true(*operands) if predicate else if_false(*operands)`, a pytree.

    Under `vmap`, each example takes its own branch. The other neither fails nor reaches the gradient.

    >>> mg.vmap(lambda x: mg.cond(x > 0, mg.sqrt, mg.negative, x))(mg.tensor([4.0, -3.0]))
    Tensor([2., 3.])
    """
    chooser, trace, forms = _predicate("cond: the predicate", predicate), TRACE.get(), list[Form]()

    def branch(function: Callable[..., Any]) -> list[Tensor]:
        forms.append(Form(result := function(*operands)))
        return [*tensors_of(forms[0].leaves(result, "the result", _UNLIKE)), asarray(False)]  # an op needs a result

    def closure() -> Closure:
        roots = {"if_true": if_true, "if_false": if_false, "the operands": operands}
        made = closure_of([partial(branch, if_true), partial(branch, if_false)], [], roots)
        for at, pair in enumerate(zip(*[body.outputs[len(made.written) :] for body in made.bodies])):
            if pair[0].dtype != pair[1].dtype or not same_shape(pair[0].shape, pair[1].shape):
                first, then = (f"{y.dtype}{list(y.shape)}" for y in pair)
                error = TypeError if pair[0].dtype != pair[1].dtype else ValueError
                raise error(f"{_UNLIKE}: {forms[0].path('the result', at)} is {first} and then {then}")
        tracked = {at for at, x in enumerate([*made.written, *made.invariants]) if getattr(x, "_has_history", False)}
        reached = {frozenset().union(*sources_of(body)) & tracked for body in made.bodies}
        if len(reached) > 1 and RECORDING.get() and not _is_unknown(chooser):  # and `.grad` may have to stay `None`
            raise TypeError("its branches send gradients to different tensors")
        return _with_own_streams(made, chooser)

    is_wanted = isinstance(chooser, Tensor) and trace and trace.builds_graph(1)
    if made := _tried("cond", closure, is_wanted, is_needed=_is_unknown(chooser)):
        op = Cond(*made.bodies)
        return forms[0].build(_applied(op, made, [], partial(op, chooser)))
    return pytree.map_leaves(_as_result, (if_true if chooser else if_false)(*operands))


_UNLIKE = "cond: both branches must give one structure, with the same shapes and types"


def _as_result(leaf: Any) -> Any:
    return independent(asarray(leaf)) if isinstance(leaf, Tensor | np.ndarray | np.number | int | float) else leaf


def _predicate(what: str, x: Any) -> Any:
    """`x` as a boolean of Python's, or if it is a tensor, as one without axes."""
    x = asarray(x) if isinstance(x, LateArray | Size) else x  # as in a custom op's method, or of a dynamic axis
    if not isinstance(x, Tensor):
        return bool(x)
    if lenient(x.size != 1):
        raise ValueError(f"{what} must be one number, but has shape {x.shape}; use .any() or .all()")
    return cast(x.reshape(()) if x.ndim else x, dtypes.bool_)


def _is_unknown(x: Any) -> bool:
    """Whether Python cannot branch on it."""
    return isinstance(x, Tensor) and (level_of(x) is not None or isinstance(x._read(), Symbol))


def _tried(
    name: str, make: Callable[[], Closure], is_wanted: Any, *, is_needed: bool, steps: int = 0
) -> Closure | None:
    """The closure; or `None` if plain Python will do and there can be none. That also raises the code's own errors."""
    if not (is_wanted or is_needed):
        return None
    trace = TRACE.get()
    try:
        try:
            return make()
        except Retyped:
            return make()
    except Exception as error:
        if isinstance(error, NotClosed) and (is_needed or (trace and not trace.runs_python())):
            raise TypeError(f"{name} cannot be traced, since it is not closed: {error}") from None
        if is_needed:
            raise
        if trace and trace.runs_python():
            reason = f"the {name} at {user_line()} runs as Python, since {error}"
            trace.note_effect(reason)
            if steps > _LONGEST_UNROLLED:
                trace.suspend(reason, is_obstacle=False)
        return None


def _with_own_streams(closure: Closure, predicate: Any) -> Closure:
    """Under `vmap`, examples that go their own ways draw different amounts, so each gets a stream of its own."""
    if not closure.generators:
        return closure
    if not level_of(predicate):
        raise TypeError("it draws random numbers under vmap")
    streams = [closure.generators[x]._bits((), CPU) if x in closure.generators else x for x in closure.written]
    return closure._replace(written=streams, generators={})


def _applied(op: Control, closure: Closure, arguments: Sequence[Tensor], call: Any = None) -> list[Tensor]:
    """The results of an op on a closure, whose writes it makes."""
    operands = [*closure.written, *arguments, *closure.invariants]
    results = (call or op)(*[asarray(x) if at == 0 else x for at, x in enumerate(operands)])
    tracked = {at + op._first for at, x in enumerate(operands) if getattr(x, "_has_history", False)}
    results = [independent(y) if tracked & each else _untracked(y) for y, each in zip(results, op.sources)]
    levels = active_levels()
    for tensor, value in zip(closure.written, results):
        with holding(TRACE, levels[0].outer if levels and tensor in closure.generators else TRACE.get()):
            tensor._rebind(value)
    return results[len(closure.written) :]


def _untracked(x: Tensor) -> Tensor:
    """`x` without the history that an op gives to all its results. In a graph it stays the same value."""
    return level.wrap(_untracked(x._data.examples)) if (level := level_of(x)) else wrap(x._read())
