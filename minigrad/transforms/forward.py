"""Forward mode: `jvp` carries a tangent beside each value, and keeps no tape.

An op's tangent comes from its `jvp` rule; or else from its decomposition, or from transposing its backward rule.

A subgradient at a kink must not pass for a slope in a second derivative. So where one may be taken, a probe starts at
each kink and goes on as a second tangent. It does what `autograd/kinks.py` does for the tape.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count, repeat
from operator import call, is_
from types import FunctionType
from typing import Any

import numpy as np

from ..autograd.custom_rules import NoSecondDerivative
from ..autograd.custom_tangents import custom_jvp
from ..autograd.modes import RECORDING, holding, without_autocast
from ..autograd.trace import TRACE, Trace, is_transformed
from ..core import pytree
from ..core.dtypes import is_differentiable
from ..core.graph import as_tuple
from ..core.op import Array, Fused, OnComplex, Op
from ..core.sizes import same_shape
from ..ops.arrays.reduce import sum_to
from ..ops.arrays.shape import broadcast_to
from ..ops.base.operands import cast, operand, stack
from ..ops.base.tangents import linear
from ..ops.elementwise.arithmetic import conjugated, real
from ..ops.elementwise.family import where
from ..ops.elementwise.kinks import Kinked, PastKinks
from ..ops.linalg.decompositions import Eigh, Qr, Spectral, Svd, in_gauge
from ..ops.linalg.spectral import Recompose
from ..tensors.creation import arange, asarray, zeros_like
from ..tensors.tensor import Tensor, independent, recorded, wrap
from .derivatives import Pullback, can_vary, check_primals, uneven_like
from .duals import Dual, DualLevel, Tangents
from .freezing import Frozen
from .vmap import Mapped, vmap

Push = Callable[[Sequence[Any]], Sequence[Any]]  # from a tangent or `None` for each operand, those of the results
_MOST_ROWS = 4096  # elements of a result, for each of which an opaque backward rule may be called


class Forward(DualLevel):
    """Applies each op to the primals, and its rule to the tangents. Rules run under the trace `rules`."""

    def __init__(self, rules: Trace | None) -> None:
        super().__init__()
        self._rules, self._kinks = rules, count()

    def intercept(self, op: Op, inputs: Sequence[Array]) -> Any:
        duals = list(map(self.dual_of, inputs))
        if not any(duals):
            return self.outer and self.outer.intercept(op, inputs)
        if isinstance(op, Frozen):
            return as_tuple(op.op(*op.given(inputs)))
        is_cut, rule = not op._differentiable or self.is_stopped(), _rule_of(op, inputs)
        if not (is_cut or rule) and isinstance(op, Fused) and not op.batch:
            return op.decompose(*inputs)
        primals = [dual.primal if dual else x for dual, x in zip(duals, inputs)]
        is_recorded = any(map(getattr, inputs, repeat("_edge"), repeat(None))) and RECORDING.get()
        restore = TRACE.set(self.outer)
        try:
            out, tangents = (op(*primals), None) if is_cut else self._pushed(op, rule, primals, duals, is_recorded)
        finally:
            TRACE.reset(restore)
        if tangents is None:
            return pytree.map_leaves(independent, out)
        parts = [Dual(y, t, self) if is_differentiable(y.dtype) else y._read() for y, t in zip(as_tuple(out), tangents)]
        if is_recorded:
            arrays = [x._read() if isinstance(x, Tensor) else x for x in inputs]
            return recorded(op, inputs, arrays, tuple(parts) if type(out) is tuple else parts[0])
        return tuple(map(wrap, parts)) if type(out) is tuple else wrap(parts[0])

    def _pushed(self, op: Op, rule: Any, primals: list[Any], duals: list[Dual | None], is_recorded: bool) -> Any:
        """The op's result, and the `Tangents` of each of its parts."""
        if isinstance(op, Recompose):  # its rule makes up for the tangents of the vectors, which may not exist
            duals = [duals[0], None, duals[2], None]
        tangents, probes = zip(*[dual.tangents if dual else (None, None) for dual in duals])
        if rule:
            out = op(*primals)
            push: Any = lambda given: as_tuple(rule(given, out, *primals))  # noqa: E731
        else:
            out, push = _transposed(op, primals, [dual is not None for dual in duals])
        results = as_tuple(out)

        def may_go_twice() -> bool:
            return is_recorded or self.is_nested or results[0]._has_history

        def on_demand(at: int) -> Tangents:
            # At a cotangent of zero, the rule of a singular value of 0 gives its slope to one side.
            one = partial(push, only=at, scale=0 if at == op.values_at and may_go_twice() else 1)  # type: ignore[attr-defined]
            return self._through(one, tangents, results)[at], self._through(one, probes, results)[at]

        if isinstance(op, Spectral) and len(results) > 1:  # vectors of repeated values raise, and may not be used
            return out, [partial(on_demand, at) for at in range(len(results))]
        first, second = self._through(push, tangents, results), self._through(push, probes, results)
        if isinstance(op, Kinked) and may_go_twice():
            with holding(TRACE, self._rules):
                second[0] = _probe_from(op, results[0], primals, tangents, second[0], next(self._kinks))
        elif type(op) is PastKinks and probes[0] is not None:
            with holding(TRACE, self._rules):
                first[0] = _fitted(where(probes[0] != 0, np.nan, 0 if first[0] is None else first[0]), results[0])
        return out, list(map(self._pair, first, second, results))

    def _pair(self, tangent: Any, probe: Any, y: Tensor) -> Tangents | Callable[[], Tangents]:
        if type(tangent) is not FunctionType and type(probe) is not FunctionType:
            return tangent, probe
        return lambda: (*self._through(_called, (tangent, probe), (y, y)),)

    def _through(self, push: Push, tangents: Sequence[Any], results: Sequence[Tensor]) -> list[Any]:
        if all(map(is_, tangents, repeat(None))):
            return [None] * len(results)
        restore = TRACE.set(self._rules)
        try:
            return list(map(_fitted, _without_autocast(push, tangents), results))
        finally:
            TRACE.reset(restore)


_without_autocast = without_autocast(call)


def _called(tangents: Sequence[Any]) -> list[Any]:
    return [tangent() if type(tangent) is FunctionType else tangent for tangent in tangents]


def _rule_of(op: Any, inputs: Sequence[Array]) -> Any:
    """The op's `jvp`, as a function of tensors; `None` if it has none for these inputs."""
    if not op._is_custom:
        has_own_rule = op._on_complex is OnComplex.OWN_RULE and not op._is_told_what_is_needed
        is_real_only = has_own_rule and type(op).jvp is not linear
        return None if is_real_only and any(x.dtype.kind == "c" for x in inputs) else op.jvp
    if isinstance(op, Mapped):
        return _rule_of(op.op, inputs) and partial(_mapped_jvp, op)
    return partial(custom_jvp, op) if callable(getattr(type(op), "jvp", None)) else None


def _mapped_jvp(op: Mapped, tangents: Sequence[Any], out: Any, *inputs: Any) -> Any:
    return vmap(_rule_of(op.op, inputs), (op.axes, 0, *op.axes))(tuple(tangents), out, *inputs)


def _fitted(tangent: Any, y: Tensor) -> Any:
    """A tangent in the shape and type of its value."""
    if tangent is None or not is_differentiable(y.dtype):
        return None
    if type(tangent) is FunctionType:
        return tangent
    tangent = tangent if isinstance(tangent, Tensor) else asarray(tangent)
    return cast(tangent if same_shape(tangent.shape, y.shape) else broadcast_to(tangent, y.shape), y.dtype)


def _transposed(op: Op, primals: list[Any], moving: list[bool]) -> tuple[Any, Any]:
    """The op's result, and a `Push` that is the transpose of its backward rule. Its tape lasts as long as that."""

    def applied(*given: Tensor) -> Any:
        rest = iter(given)
        return op(*[next(rest) if flag else x for x, flag in zip(primals, moving)])

    chosen = [x for x, flag in zip(primals, moving) if flag]
    pullback = Pullback("jvp", applied, chosen, False)

    def push(tangents: Sequence[Any], only: int | None = None, scale: int = 1) -> Sequence[Any]:
        given = tuple([zeros_like(x) if t is None else t for t, x, flag in zip(tangents, primals, moving) if flag])
        point = pullback.uneven_point()
        point = point if only is None else [x * scale if at == only else None for at, x in enumerate(point)]
        point = in_gauge(op, pullback.out, point) if isinstance(op, Eigh | Svd | Qr) else point
        try:
            return pytree.flatten(pullback.transposed(point)(given))[0]
        except NoSecondDerivative:
            return [_row_by_row(op, pullback, at, given) for at in range(len(pullback.out_leaves))]

    return pullback.out, push


def _row_by_row(op: Op, pullback: Pullback, position: int, tangents: Sequence[Tensor]) -> Tensor | None:
    """The tangent of one result of an op whose backward rule works on arrays only, by a call for each element."""
    if not can_vary(y := pullback.out_leaves[position]):
        return None
    if y.size > _MOST_ROWS:
        raise NoSecondDerivative(
            f"{op._name} has no jvp method, and its backward works on arrays only. That would take a call for each of "
            f"{y.size} results, and the limit is {_MOST_ROWS}; define jvp(self, tangents, out, *inputs)"
        )

    def along(unit: Tensor) -> Any:
        gradients = pullback.of_one(position, unit)
        return sum([real((conjugated(gradient) * t).sum()) for gradient, t in zip(gradients, tangents)])

    units = [cast(arange(y.size).reshape(y.shape) == at, y.dtype) for at in range(y.size)]
    rows = [along(unit) + 1j * along(1j * unit) if y.dtype.kind == "c" else along(unit) for unit in units]
    return stack(rows).reshape(y.shape) if rows else None


def _probe_from(op: Any, out: Tensor, inputs: Sequence[Array], tangents: Sequence[Any], probe: Any, number: int) -> Any:
    """The probe, with new starts at those kinks of the op that the tangents move."""
    moving = [tangent for tangent in tangents if tangent is not None]
    if not moving or (kinks := op.kinks(out, *inputs)) is None or not (is_transformed() or kinks.any()):
        return probe
    if not op.steep:  # behind an infinite derivative, even a change of the second order counts
        like = op.aligned(out, inputs[0])
        moved = sum([cast(tangent != 0, out.dtype) for tangent in moving]) + zeros_like(like)
        moved = sum_to(moved, like.shape) != 0
        kinks = kinks & (moved[..., 0] if isinstance(op, Spectral) else moved.reshape(out.shape))
    start = where(kinks, uneven_like(out, number), 0)
    return start if probe is None else probe + start


def pushed_forward(
    name: str, f: Callable[..., Any], primals: Sequence[Any], tangents: Any, has_aux: bool, rules: Trace | None
) -> tuple[Any, Any, Any]:
    """The result of `f`, its tangents and its `aux`. The tangents, given and returned, belong to the trace `rules`."""
    leaves, structure = pytree.flatten(tuple(primals))
    check_primals(name, leaves)
    level, given = Forward(rules), []
    for leaf, tangent in zip(leaves, pytree.leaves_at(f"{name}: the tangents", structure, tangents)):
        x = independent(asarray(leaf)) if can_vary(leaf) else None
        if x is not None and x.dtype.kind != "c" and can_vary(tangent) and operand(tangent).dtype.kind == "c":
            raise TypeError(f"{name}: one of the tangents is complex, but its value is {x.dtype}; make both complex")
        with holding(TRACE, rules):
            tangent = None if x is None or tangent is None else independent(asarray(tangent, x.dtype))
        if x is not None and tangent is not None and not same_shape(tangent.shape, x.shape):
            raise ValueError(f"{name}: one of the tangents has shape {tangent.shape}, but its value {x.shape}")
        given.append((x, tangent))
    with level.entered():
        arguments = [leaf if x is None else level.wrap(x, (t, None)) for leaf, (x, t) in zip(leaves, given)]
        result = f(*pytree.unflatten(structure, arguments))
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(f"{name}: with has_aux, the function must return a pair (result, aux)")
        out, aux = result if has_aux else (result, None)
        outs, out_structure = pytree.flatten(pytree.map_leaves(lambda y: y if y is None else asarray(y), out))
        found = [dual.tangents if (dual := level.dual_of(y)) else (None, None) for y in outs]
    with holding(TRACE, rules):
        pushed = [_finished(y, *each) if can_vary(y) else None for y, each in zip(outs, found)]
    outs = [y if y is None else wrap(y._read(), y._edge if RECORDING.get() else None) for y in outs]
    return pytree.unflatten(out_structure, outs), pytree.unflatten(out_structure, pushed), aux


def _finished(y: Tensor, tangent: Tensor | None, probe: Tensor | None) -> Tensor:
    tangent = zeros_like(y) if tangent is None else tangent
    tangent = tangent if probe is None else PastKinks(False)(probe, tangent)
    return wrap(tangent._read(), tangent._edge if RECORDING.get() else None)


def jvp(
    f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """`f(*primals)`, and its Jacobian-vector product with `tangents`, in forward mode. With `has_aux`, `aux` is third.

    >>> mg.jvp(mg.square, (3.0,), (1.0,))
    (Tensor(9.), Tensor(6.))
    """
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError("jvp: primals and tangents must be tuples, with an entry for each argument")
    return pushed_forward("jvp", f, primals, tuple(tangents), has_aux, TRACE.get())[: 2 + has_aux]
