"""Derivatives as functions, in the manner of JAX.

All rest on `vjp`, which differentiates with respect to nodes of its own on the one tape. Each call has its
own nodes, so nested calls cannot confuse their perturbations.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

from ..autograd import tape
from ..autograd.modes import RECORDING, STRICT_EXPORTS, holding, no_grad
from ..autograd.trace import TRACE
from ..core import dtypes, pytree
from ..core.op import Symbol
from ..core.sizes import same_shape
from ..ops.base.operands import operand
from ..tensors.creation import arange, asarray, eye, ones_like, zeros_like
from ..tensors.tensor import Tensor, differentiate, independent, wrap
from .vmap import vmap
from .vmap_levels import active_levels, unwrapped, with_batch_axes, wrapped

Argnums = int | Sequence[int]


def _is_float(leaf: Any) -> bool:
    return leaf is not None and not isinstance(leaf, str) and dtypes.is_differentiable(operand(leaf).dtype)


def _check_primals(name: str, leaves: list[Any]) -> None:
    for leaf in leaves:
        if hasattr(leaf, "named_parameters"):
            raise TypeError(f"{name} cannot differentiate a module; pass its parameters, and use mg.functional_call")
    if not any(map(_is_float, leaves)):
        raise TypeError(f"{name} differentiates with respect to floats, and got none; write 3.0 rather than 3")


class _Pullback:
    """A recorded call of `f`, as its VJP function: from cotangents of the results to those of the arguments."""

    def __init__(self, name: str, f: Callable[..., Any], primals: Sequence[Any], has_aux: bool) -> None:
        self._name, self._levels, self._has_aux = name, active_levels(), has_aux
        leaves, self._in_structure = pytree.flatten(tuple(primals))
        _check_primals(name, leaves)
        # Under `vmap`, each example needs a gradient of its own even for an input that all share.
        given = [with_batch_axes(asarray(leaf), self._levels) if _is_float(leaf) else None for leaf in leaves]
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
            self._outputs = [with_batch_axes(y, self._levels) if _is_float(y) else None for y in self.out_leaves]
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
        found = differentiate(outputs, grads, targets, create_graph or not last_use, create_graph)
        gradients = [
            x if x is None else wrapped(found[x._edge] if x._edge in found else zeros_like(x), self._levels)
            for x in self._inputs
        ]
        result: tuple[Any, ...] = pytree.unflatten(self._in_structure, gradients)
        return result


def _variable(x: Tensor, keeps_history: bool) -> Tensor:
    """The value of `x` at a new node, which leads on to the history of `x`, or else to a leaf of its own."""
    return (x if x._edge and keeps_history else wrap(x._read(), (tape.Node(), 0))).reshape(x.shape)


def _reaches_outside(results: list[Tensor | None], start: int) -> bool:
    ends = [y._edge[0] for y in results if y is not None and y._edge]
    inside = tape.ancestors(ends, start)
    nodes = [*ends, *[edge[0] for node in inside for edge in node.parents if edge]]
    return any(node.time < start or _is_users_leaf(node) for node in nodes)


def _is_users_leaf(node: tape.Node) -> bool:
    """Whether a node is the leaf of a user's tensor. The leaves that transforms make belong to no tensor."""
    return node.op is None and any(reference() is not None for reference in node.retained.values())


def _detached(leaf: Any) -> Any:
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
    pullback = _Pullback("vjp", f, primals, has_aux)
    return pullback.results(lambda cotangents: pullback(cotangents))


def _uneven_like(y: Tensor, start: int) -> Tensor:
    """Pseudo-random numbers from 1 to 2, in the shape and type of `y`."""
    steps = arange(y.size, dtype=dtypes.float64, device=y.device) + start * math.pi
    return asarray((steps * steps * math.e % 1 + 1).reshape(y.shape), y.dtype)


def jvp(
    f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """`f(*primals)`, and its Jacobian-vector product with `tangents`. With `has_aux`, `aux` comes third.

    >>> mg.jvp(mg.square, (3.0,), (1.0,))
    (Tensor(9.), Tensor(6.))
    """
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError("jvp: primals and tangents must be tuples, with an entry for each argument")
    pullback = _Pullback("jvp", f, primals, has_aux)
    points = [_uneven_like(y, at) if _is_float(y) else None for at, y in enumerate(pullback.out_leaves)]
    point = pytree.unflatten(pullback.out_structure, points)
    if not any(map(_is_float, pullback.out_leaves)):
        return pullback.results(point)
    has_history = any(isinstance(t, Tensor) and unwrapped(t)._edge for t in pytree.flatten(tangents)[0])
    # The pullback is linear in its cotangents, so pulling the tangents back through it pushes them forward.
    # That holds at any point where none vanish or cancel, since the tape takes zeros for unused elements.
    is_symbolic = any(isinstance(y, Tensor) and isinstance(unwrapped(y)._data, Symbol) for y in pullback.out_leaves)
    with nullcontext() if pullback.keeps_graph or has_history or is_symbolic else no_grad():
        (pushed,) = _Pullback("jvp", pullback, (point,), False)(tuple(tangents))
    return pullback.results(pushed)


def _pullback_of(
    name: str, f: Callable[..., Any], argnums: Argnums, has_aux: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> _Pullback:
    numbers = list(argnums) if isinstance(argnums, Iterable) else [argnums]
    if not all(-len(args) <= number < len(args) for number in numbers):
        raise TypeError(f"{name}: argnums is {argnums}, but the call has {len(args)} positional arguments")
    numbers = [number % len(args) for number in numbers]
    if len(set(numbers)) < len(numbers):
        raise ValueError(f"{name}: an argument is repeated in argnums {argnums}")

    def of_chosen(*chosen: Any) -> Any:
        replaced = dict(zip(numbers, chosen))
        return f(*[replaced.get(number, given) for number, given in enumerate(args)], **kwargs)

    return _Pullback(name, of_chosen, [args[number] for number in numbers], has_aux)


def value_and_grad(f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """The function that gives the value of the scalar function `f` and its `grad`.

    With `has_aux`, `f` returns `(value, aux)`, and the result is `((value, aux), gradient)`.
    """

    @functools.wraps(f, updated=())
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        pullback = _pullback_of("grad", f, argnums, has_aux, args, kwargs)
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


def jacobian(f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """The function that gives every derivative of `f`, with the shape of the result followed by the argument's.

    It takes one backward pass, batched over the elements of the result. The options are those of `grad`.

    >>> mg.jacobian(mg.cumsum)(mg.zeros(2))
    Tensor([[1., 0.],
            [1., 1.]])
    """

    @functools.wraps(f, updated=())
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        pullback = _pullback_of("jacobian", f, argnums, has_aux, args, kwargs)

        def block(position: int, y: Tensor) -> Any:
            def row(unit: Tensor) -> Any:
                cotangents = [unit if at == position else None for at in range(len(pullback.out_leaves))]
                gradients = pullback(pytree.unflatten(pullback.out_structure, cotangents))
                return gradients if isinstance(argnums, Iterable) else gradients[0]

            units = eye(y.size, dtype=y.dtype, device=y.device).reshape(y.size, *y.shape)
            rows = _of_both_parts(vmap(row), units) if y.dtype.kind == "c" else vmap(row)(units)
            return pytree.map_leaves(lambda x: x if x is None else independent(x.reshape(y.shape + x.shape[1:])), rows)

        blocks = [block(position, y) if _is_float(y) else None for position, y in enumerate(pullback.out_leaves)]
        result = pytree.unflatten(pullback.out_structure, blocks)
        return (result, pullback.aux) if has_aux else result

    return evaluate


def _of_both_parts(rows: Callable[[Tensor], Any], units: Tensor) -> Any:
    """The Jacobian of a complex result, from the gradients of its real and imaginary parts."""
    (first, structure), (second, _) = pytree.flatten(rows(units)), pytree.flatten(rows(units * 1j))
    if any(x is not None and x.dtype.kind == "c" for x in first):
        raise TypeError(
            "jacobian: a complex result has two derivatives in a complex argument; take those of its .real and .imag. "
            "For a holomorphic function, the first is the conjugate of the complex derivative"
        )
    return pytree.unflatten(structure, [a if a is None else a + 1j * b for a, b in zip(first, second)])


def hessian(f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """The function that gives every second derivative of `f`: the `jacobian` of its `jacobian`."""
    return jacobian(jacobian(f, argnums, has_aux), argnums, has_aux)
