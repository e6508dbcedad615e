"""Running a user's backward rule (a custom VJP): on read-only arguments, with its result checked."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import copy
from functools import partial
from operator import is_
from typing import Any, NoReturn

import numpy as np

from ..core import dtypes, pytree
from ..core.devices import is_array
from ..core.op import Array, Op, Operand, Symbol
from ..core.safeguards import owned, protected_call, read_only
from ..core.sizes import same_shape
from ..core.stash import watched
from ..ops.arrays.shape import Reshape
from ..ops.base.axes import broadcasts_to
from ..ops.base.operands import LateArray, LateFloat, cast, operand, widen
from .mimic import Mimic, Unmatched, as_tensors
from .modes import RECORDING, STRICT_EXPORTS, holding, without_autocast
from .trace import TRACE, Trace


def backward_on_arrays(op: Op, grad: Any, out: Any, inputs: Sequence[Array]) -> list[Array]:
    stale = op._stash.stale(op, out, inputs) if op._stash else ()
    with _refusing_reads(op, stale) if stale else nullcontext(op) as guarded:
        answer = protected_call(guarded, "backward", grad, out, *inputs)
    return _checked(op, answer, out, inputs, partial(owned, op))


@contextmanager
def _refusing_reads(op: Op, stale: set[str]) -> Iterator[Op]:
    """Raise if `backward` reads a stale attribute, except for a counter or a log that it adds to as well."""

    def tally(name: str) -> int:
        item = getattr(op, name, None)
        return item if type(item) is int else len(item) if isinstance(item, list | deque) else 0

    read, tallies = list[str](), {name: tally(name) for name in stale}
    try:
        yield watched(op, stale, read.append)
    finally:
        for name in read:
            if tally(name) <= tallies[name]:
                raise RuntimeError(
                    f"{op._name}.backward reads self.{name}, which a later call of forward has overwritten; "
                    "compute it from the inputs, or have forward return it as another output"
                )


def _checked(op: Op, answer: Any, out: Any, inputs: Sequence[Array], adopt: Callable[[Any], Array]) -> list[Array]:
    """The validated gradient, or `None`, for each input. One may still have the broadcast shape of the result."""
    gradients = list(answer) if isinstance(answer, (tuple, list)) else [answer]
    if len(gradients) != len(inputs):
        raise ValueError(
            f"{op._name}.backward returned {len(gradients)} gradients for {len(inputs)} inputs; "
            "it must return a tuple with one for each, and None for a null gradient"
        )
    out_shapes = [part.shape for part in (out if isinstance(out, tuple) else (out,))]
    for position, (gradient, x) in enumerate(zip(gradients, inputs)):
        if gradient is None or not (hasattr(x, "dtype") and dtypes.is_differentiable(x.dtype)):
            gradients[position] = None
            continue
        gradient = gradients[position] = adopt(gradient)
        if not dtypes.is_differentiable(gradient.dtype):
            raise TypeError(f"{op._name}.backward returned {gradient.dtype} for input {position}, not floats")
        if not same_shape(gradient.shape, x.shape) and not (
            any(same_shape(gradient.shape, y) for y in out_shapes) and broadcasts_to(x.shape, gradient.shape)
        ):
            raise ValueError(
                f"{op._name}.backward returned shape {gradient.shape} for input {position} of shape {x.shape}"
            )
    return gradients


class NoSecondDerivative(NotImplementedError):
    """A derivative was asked of a rule that works on arrays only."""


class OpaqueBackward(Op, file_name="opaque_backward"):
    """A user's backward rule as one op, which a trace calls back instead of looking inside.

    It takes the gradients of the float results, then the results, then the inputs.
    """

    inline = False
    op: Op
    differentiable_results: tuple[bool, ...]
    several_results: bool
    obstacle: str  # why the rule failed on tensors; graph files hold it under this name

    def _run(self, *arrays: Array) -> tuple[Array, ...]:
        rest = iter(arrays)
        grads = tuple([next(rest) if present else None for present in self.differentiable_results])
        outs = tuple([next(rest) for _ in grads])
        grad, out = (grads, outs) if self.several_results else (grads[0], outs[0])
        # A trace needs an array in every place, so an empty boolean one stands for a null gradient.
        null = np.empty(0, bool)
        return tuple([null if part is None else part for part in backward_on_arrays(self.op, grad, out, list(rest))])

    def backward(self, *arguments: Any) -> NoReturn:
        raise NoSecondDerivative(
            f"{self.op._name} has no second derivative: for that, its backward may use only NumPy functions "
            f"that work on tensors, and make buffers with np.zeros_like(x). On tensors it failed: {self.obstacle}"
        )


class InMethod(Trace):
    """A trace of a user's method on tensors. It refuses conversions to Python, which would drop a derivative."""

    def __init__(self, arguments: Sequence[Array], used: set[Array]) -> None:
        super().__init__(TRACE.get())
        self.arguments, self._used = arguments, used

    def intercept(self, op: Op, inputs: Sequence[Array]) -> Any:
        self._used.update([x for x in inputs if isinstance(x, Operand)])
        return super().intercept(op, inputs)

    def escape(self, tensor: Any, how: str) -> None:
        if (tensor._edge or tensor._dual()) and RECORDING.get():
            raise TypeError(f"{how} drops the gradient")
        super().escape(tensor, how)


@without_autocast  # which does not reach the method on arrays either
def on_tensors(op: Op, method: Callable[..., Any], *arguments: Any) -> tuple[Any, Any]:
    """Call a method of a user's op on tensors. Returns its result, and a pytree of which arguments it used.

    The method gets mimics of them, and so computes as it does on arrays.
    """
    leaves, structure = pytree.flatten(arguments, opens=pytree.never)
    given: list[Array] = [Reshape(x.shape)(x) if isinstance(x, Operand) else x for x in leaves]  # each is told apart
    used: set[Array] = set()
    with holding(STRICT_EXPORTS, True), holding(TRACE, trace := InMethod(given, used)):
        mimics = [Mimic.of_argument(x) if isinstance(x, Operand) else read_only(x) for x in given]
        try:
            result = as_tensors(method(*pytree.unflatten(structure, mimics)))
        except Unmatched as error:
            raise TypeError(str(error)) from error
        finally:
            trace.arguments = ()  # the tensors that were made keep the trace alive
    used.update([x for x in pytree.flatten(result)[0] if isinstance(x, Operand)])
    return result, pytree.unflatten(structure, [isinstance(x, Operand) and x in used for x in given])


def forward_on_tensors(op: Op, *inputs: Any) -> Any:
    """The results of a user's `forward` on tensors. Those that depend on no input may be arrays."""
    if op._stash and op._stash.has_data:
        raise TypeError("it keeps state on self")
    out, _ = on_tensors(op, op.forward, *inputs)
    return tuple([_adopted(op, part) for part in out]) if isinstance(out, tuple) else _adopted(op, out)


def _adopted(op: Op, result: Any) -> Array:
    return result if isinstance(result, Operand) else owned(op, result)


def _with_own_derivatives(op: Op, out: tuple[Array, ...], inputs: Sequence[Array], auxiliary: list[int]) -> Any:
    """The op's results, with the `auxiliary` ones recomputed by `forward` so that they can be differentiated.

    Those are the results that `backward` reads and whose gradients it ignores.
    """
    try:
        again = forward_on_tensors(op, *inputs)
        new = {at: cast(np.zeros_like(out[at]) + again[at], out[at].dtype) for at in auxiliary}
        for old, recomputed in [(out[at]._data, new[at]._data) for at in auxiliary]:
            if type(old) is np.ndarray and not np.allclose(widen(old), widen(recomputed), 1e-2, 1e-5, equal_nan=True):
                raise ValueError("it gave other values")
    except Exception as error:
        new = {at: _without_derivative(op, at, out[at], str(error)) for at in auxiliary}
    return tuple([new.get(at, part) for at, part in enumerate(out)])


def _without_derivative(op: Op, position: int, result: Array, reason: str) -> Array:
    def refuse(grad: Array) -> NoReturn:
        raise NoSecondDerivative(
            f"{op._name} has no second derivative: its backward reads out[{position}] and ignores grad[{position}]. "
            f"Add the term for grad[{position}], or compute that value from the inputs. "
            f"On tensors, forward failed: {reason}"
        )

    if is_symbolic(result) or result._dual():  # a graph keeps no hook, and forward mode calls none
        refuse(result)
    result = result.copy()
    if result.requires_grad:
        result.register_hook(refuse)
    return result


def is_symbolic(tensor: Any) -> bool:
    """Whether a tensor is a value of a graph, which may be differentiated whatever the grad mode is now."""
    data = tensor._data
    return is_symbolic(data.examples) if hasattr(data, "examples") else isinstance(data, Symbol)


def backward_on_tensors(op: Op, grad: Any, out: Any, inputs: Sequence[Array], is_last: bool = False) -> list[Array]:
    """The gradients from a user's rule. They can be differentiated again, unless this `is_last`."""

    def refuse(name: str) -> NoReturn:
        raise TypeError(f"it reads self.{name}, which forward has stored")

    stored = {*op._stash.written, *op._stash.owners} if op._stash else ()
    rule = (watched(op, stored, refuse) if stored else op).backward
    answer, (grads_used, outs_used, *_) = on_tensors(op, rule, grad, out, *inputs)
    if isinstance(out, tuple) and not is_last and (RECORDING.get() or is_symbolic(out[0])):
        auxiliary = [at for at, each in enumerate(grad) if each is not None and outs_used[at] and not grads_used[at]]
        if auxiliary:
            answer, _ = on_tensors(op, rule, grad, _with_own_derivatives(op, out, inputs, auxiliary), *inputs)
    gradients = _checked(op, answer, out, inputs, partial(_adopted, op))
    # A constant, such as `np.zeros(x.shape)`, must become a tensor too.
    return [np.zeros_like(x) + each if is_array(each) else each for each, x in zip(gradients, inputs)]


class NotTraceable(TypeError):
    """A method of an inline op fails on tensors."""


def not_traceable(op: Op, method: str, error: Exception) -> NotTraceable:
    if isinstance(error, NotTraceable):
        return error
    subject = f"{op._name} has inline = True, but its {method}" if op.inline else f"the {method} of {op._name}"
    return NotTraceable(f"{subject} cannot be traced ({error})")


def or_explain(function: Callable[..., Any], op: Op, method: str, *arguments: Any) -> Any:
    try:
        return function(op, *arguments)
    except Exception as error:
        raise not_traceable(op, method, error) from error


def duplicate(op: Op) -> Op:
    """A shallow copy. `copy` would leave a note in the class, which guards take for a side effect."""
    if getattr(op, "__slots__", None):
        return copy(op)
    twin = object.__new__(type(op))
    vars(twin).update(vars(op))
    return twin


def as_applied(op: Op, settings: tuple[Any, ...]) -> Op:
    """The op with the settings that it had in `forward`: a copy, if its fields have been assigned since."""
    if not all(map(is_, settings, op._settings)):
        op = duplicate(op)
        vars(op).update(zip(op._fields, settings))
    return op


def with_all_gradients(grads: tuple[Array, ...], outs: tuple[Array, ...]) -> tuple[Array, ...]:
    """Zeros for the float results that were not used, since a rule should not have to ask which were."""
    return tuple(
        [np.zeros_like(y) if g is None and dtypes.is_differentiable(y.dtype) else g for g, y in zip(grads, outs)]
    )


def custom_backward(op: Op, grad: Any, out: Any, inputs: Sequence[Array], *, lifted: bool) -> tuple[Array, ...]:
    """The gradients from a user's rule. If the arguments are `lifted` to tensors, so are the gradients."""
    several = isinstance(out, tuple)
    grad = with_all_gradients(grad, out) if several else grad
    if not lifted:
        return tuple(backward_on_arrays(op, grad, out, inputs))
    failure = ""
    if RECORDING.get() or Trace.is_inline(op, inputs):
        try:
            return tuple(backward_on_tensors(op, grad, out, inputs))
        except Exception as error:  # it may still have a first derivative; if it is broken, it fails again on arrays
            failure = str(error)
            if op.inline and (trace := TRACE.get()):
                trace.refuse(str(not_traceable(op, "backward", error)))
    grads, outs = (grad, out) if several else ((grad,), (out,))
    rule = OpaqueBackward(op, tuple([each is not None for each in grads]), several, failure)
    gradients = rule(*[each for each in grads if each is not None], *outs, *inputs)
    return tuple([None if part.dtype == dtypes.bool_ else part for part in gradients])


def custom_argument(value: Any) -> Any:
    """An argument of a user's op: numbers stay Python's, and other data becomes an array."""
    if isinstance(value, LateFloat):
        return float(value)  # type: ignore[arg-type]
    is_plain = value is None or (isinstance(value, (int, float, complex, str)) and not isinstance(value, LateArray))
    return value if is_plain else operand(value)
