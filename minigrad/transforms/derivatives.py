"""Reverse-mode derivatives as functions, in the manner of JAX.

They rest on `vjp`, which differentiates with respect to nodes of its own on the one tape. Each call has its own nodes,
so nested calls cannot confuse their perturbations.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..autograd import tape
from ..autograd.custom_rules import is_symbolic
from ..autograd.modes import RECORDING, STRICT_EXPORTS, holding
from ..autograd.trace import TRACE
from ..core import dtypes, pytree
from ..core.op import Symbol
from ..core.sizes import same_shape
from ..ops.base.operands import operand
from ..tensors.creation import arange, asarray, ones_like, zeros_like
from ..tensors.tensor import Tensor, differentiate, independent, wrap
from .duals import dual_levels
from .vmap_levels import active_levels, level_of, unwrapped, with_batch_axes, wrapped

Argnums = int | Sequence[int]


def can_vary(leaf: Any) -> bool:
    return leaf is not None and not isinstance(leaf, str) and dtypes.is_differentiable(operand(leaf).dtype)


def check_primals(name: str, leaves: list[Any]) -> None:
    for leaf in leaves:
        if hasattr(leaf, "named_parameters"):
            raise TypeError(f"{name} cannot differentiate a module; pass its parameters, and use mg.functional_call")
    if not any(map(can_vary, leaves)):
        raise TypeError(f"{name} differentiates with respect to floats, and got none; write 3.0 rather than 3")


class Pullback:
    """A recorded call of `f`, as its VJP function: from cotangents of the results to those of the arguments."""

    def __init__(self, name: str, f: Callable[..., Any], primals: Sequence[Any], has_aux: bool) -> None:
        self._name, self._has_aux, forward = name, has_aux, next(iter(dual_levels()), None)
        # Under `jvp` the tape records duals, which hide the batch axes of any `vmap` further out.
        self._levels = [level for level in active_levels() if not forward or level.is_within(forward)]
        leaves, self._in_structure = pytree.flatten(tuple(primals))
        check_primals(name, leaves)
        # Under `vmap`, each example needs a gradient of its own even for an input that all share.
        given = [with_batch_axes(asarray(leaf), self._levels) if can_vary(leaf) else None for leaf in leaves]
        if forward:
            given = [x if x is None or forward.dual_of(x) else forward.wrap(independent(x)) for x in given]
        start, was_recording = next(tape.clock), RECORDING.get()
        with holding(RECORDING, True), holding(STRICT_EXPORTS, True):
            self._inputs = [x if x is None else _variable(x, was_recording) for x in given]
            arguments = [
                leaf if x is None else wrapped(independent(x), self._levels) for leaf, x in zip(leaves, self._inputs)
            ]
            result = f(*pytree.unflatten(self._in_structure, arguments))
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError(f"{name}: with has_aux, the function must return a pair (result, aux)")
            aux: Any
            out, aux = result if has_aux else (result, None)
            out = pytree.map_leaves(lambda leaf: leaf if leaf is None else asarray(leaf), out)
            self.out_leaves, self.out_structure = pytree.flatten(out)
            self._outputs = [with_batch_axes(y, self._levels) if can_vary(y) else None for y in self.out_leaves]
            others = [unwrapped(x) for x in pytree.flatten(aux)[0] if isinstance(x, Tensor)]
        # Results get a history only if something outside can want one; otherwise they are plain values.
        is_in_body = (trace := TRACE.get()) is not None and trace.may_be_differentiated()
        self.keeps_graph = was_recording and (is_in_body or _reaches_outside([*self._outputs, *others], start))
        self.out, self.aux = (out, aux) if self.keeps_graph else pytree.map_leaves(_detached, (out, aux))

    def results(self, derivative: Any) -> tuple[Any, ...]:
        """What `vjp` and `jvp` return."""
        return (self.out, derivative, self.aux) if self._has_aux else (self.out, derivative)

    def _seeds(self, given: Any) -> list[Any]:
        """The cotangents, checked against the results that they belong to."""
        what = "tangents" if self._name == "jvp" else "cotangents"
        leaves = pytree.leaves_at(f"{self._name}: the {what}", self.out_structure, given)
        checked: list[Tensor | None] = []
        for leaf, like in zip(leaves, self._outputs):
            if like is None or leaf is None:
                checked.append(None)
                continue
            x = asarray(leaf, like.dtype)
            if not same_shape(x.shape, (shape := like.shape[len(self._levels) :])):
                raise ValueError(f"{self._name}: one of the {what} has shape {x.shape}, but its value {shape}")
            checked.append(with_batch_axes(x, self._levels))
        return checked

    def __call__(self, cotangents: Any, *, last_use: bool = False) -> tuple[Any, ...]:
        seeds = self._seeds(cotangents)
        pairs = [(y, seed) for y, seed in zip(self._outputs, seeds) if y is not None and seed is not None]
        has_history = any(unwrapped(seed)._edge for _, seed in pairs)
        create_graph = RECORDING.get() and (self.keeps_graph or has_history)
        targets = {x._edge for x in self._inputs if x is not None and x._edge}
        outputs, grads = [y for y, _ in pairs], [seed for _, seed in pairs]
        is_recorded = create_graph or _carries_tangents()
        found = differentiate(outputs, grads, targets, is_recorded or not last_use, is_recorded)
        found = {edge: _detached(x) for edge, x in found.items()} if is_recorded and not create_graph else found
        gradients = [
            x if x is None else wrapped(found[x._edge] if x._edge in found else zeros_like(x), self._levels)
            for x in self._inputs
        ]
        result: tuple[Any, ...] = pytree.unflatten(self._in_structure, gradients)
        return result

    def of_one(self, position: int, cotangent: Tensor) -> tuple[Any, ...]:
        """The gradients, given only that of one leaf of the result."""
        cotangents = [cotangent if at == position else None for at in range(len(self.out_leaves))]
        return self(pytree.unflatten(self.out_structure, cotangents))

    def uneven_point(self) -> list[Any]:
        """For each leaf of the result, a cotangent of which no element vanishes or cancels another."""
        return [uneven_like(y, at) if can_vary(y) else None for at, y in enumerate(self.out_leaves)]

    def transposed(self, point: Sequence[Any]) -> Callable[[Any], Any]:
        """The function from tangents of the arguments to those of the result.

        A pullback is linear in its cotangents, so pulling the tangents back through it pushes them forward. It is
        taken at a `point`, in which the tape takes zeros for unused elements.
        """
        if all(x is None for x in point):
            return lambda tangents: pytree.unflatten(self.out_structure, point)
        second = Pullback("jvp", self, (pytree.unflatten(self.out_structure, point),), False)
        second.keeps_graph = self.keeps_graph or any(isinstance(y, Tensor) and is_symbolic(y) for y in self.out_leaves)
        return lambda tangents: second(tangents)[0]


def _carries_tangents() -> bool:
    return any(not level.is_stopped() for level in dual_levels()[:1])


def _variable(x: Tensor, keeps_history: bool) -> Tensor:
    """The value of `x` at a new node, which leads on to the history of `x`, or else to a leaf of its own."""
    return (x if x._edge and keeps_history else wrap(x._read(), (tape.Node(), 0))).reshape(x.shape)


def _reaches_outside(results: list[Tensor | None], start: int) -> bool:
    ends = [y._edge[0] for y in results if y is not None and y._edge]
    inside = tape.ancestors(ends, start)
    nodes = [*ends, *[edge[0] for node in inside for edge in node.parents if edge]]
    return bool([node for node in nodes if node.time < start or (node.retained and _is_users_leaf(node))])


def _is_users_leaf(node: tape.Node) -> bool:
    """Whether a node is the leaf of a user's tensor. The leaves that transforms make belong to no tensor."""
    return node.op is None and any(reference() is not None for reference in node.retained.values())


def _detached(leaf: Any) -> Any:
    if isinstance(leaf, Tensor) and _carries_tangents():  # which go on, without the tape of the duals
        if level := level_of(leaf):
            return level.wrap(_detached(leaf._data.examples))
        return wrap(leaf._data, leaf._data.primal._edge) if leaf._dual() else independent(leaf)
    if isinstance(leaf, Tensor) and isinstance(leaf._data, Symbol):  # a graph may yet be differentiated
        return wrap(leaf._read())
    return independent(leaf.detach()) if isinstance(leaf, Tensor) else leaf


def vjp(f: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`f(*primals)`, and its vector-Jacobian product: a function from cotangents to a tuple of the primals'.

    With `has_aux`, `f` returns `(result, aux)`, and `aux` comes third.

    >>> y, pullback = mg.vjp(mg.square, mg.tensor([1.0, 2.0]))
    >>> pullback(mg.tensor([1.0, 10.0]))
    (Tensor([ 2., 40.]),)
    """
    pullback = Pullback("vjp", f, primals, has_aux)
    return pullback.results(lambda cotangents: pullback(cotangents))


def uneven_like(y: Tensor, start: int) -> Tensor:
    """Pseudo-random numbers from 1 to 2, in the shape and type of `y`."""
    steps = arange(y.size, dtype=dtypes.float64, device=y.device) + start * math.pi
    return asarray((steps * steps * math.e % 1 + 1).reshape(y.shape), y.dtype)


def partially_applied(
    name: str, f: Callable[..., Any], argnums: Argnums, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """`f` as a function of the arguments numbered `argnums`, and those."""
    numbers = list(argnums) if isinstance(argnums, Iterable) else [argnums]
    if not all(-len(args) <= number < len(args) for number in numbers):
        raise TypeError(f"{name}: argnums is {argnums}, but the call has {len(args)} positional arguments")
    numbers = [number % len(args) for number in numbers]
    if len(set(numbers)) < len(numbers):
        raise ValueError(f"{name}: an argument is repeated in argnums {argnums}")

    def of_chosen(*chosen: Any) -> Any:
        replaced = dict(zip(numbers, chosen))
        return f(*[replaced.get(number, given) for number, given in enumerate(args)], **kwargs)

    return of_chosen, tuple([args[number] for number in numbers])


def value_and_grad(f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """The function that gives the value of the scalar function `f` and its `grad`.

    With `has_aux`, `f` returns `(value, aux)`, and the result is `((value, aux), gradient)`.
    """

    @functools.wraps(f, updated=())
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        pullback = Pullback("grad", *partially_applied("grad", f, argnums, args, kwargs), has_aux)
        value = pullback.out
        if not isinstance(value, Tensor) or value.shape != () or not dtypes.is_float(value.dtype):
            found = f"{value.dtype} of shape {value.shape}" if isinstance(value, Tensor) else type(value).__name__
            raise TypeError(f"grad needs a function that returns one float, not {found}; for more, use mg.jacobian")
        gradients = pullback(ones_like(value), last_use=True)
        return (value, pullback.aux) if has_aux else value, gradients if isinstance(argnums, Iterable) else gradients[0]

    return evaluate


def grad(f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """The function that gives the gradient of the scalar function `f` in the arguments numbered `argnums`.

    An argument may be a tensor, an array, a float, or a pytree (see `mg.tree`) of those, and its
    gradient is nested likewise. With `has_aux`, `f` returns `(value, aux)`, and the result is `(gradient, aux)`.

    >>> mg.grad(mg.grad(lambda x: x**3))(2.0)
    Tensor(12.)
    """
    both = value_and_grad(f, argnums, has_aux)

    @functools.wraps(f, updated=())
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        value, gradient = both(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return evaluate
