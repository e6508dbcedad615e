"""Running a user's `jvp`, the forward-mode rule of a custom op."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from ..core.dtypes import is_differentiable
from ..core.graph import as_tuple
from ..core.op import Array, Op, Operand
from ..core.safeguards import owned, protected_call
from ..core.sizes import same_shape
from ..ops.base.axes import broadcasts_to
from .custom_rules import NoSecondDerivative, is_symbolic, on_tensors
from .modes import RECORDING
from .trace import Trace


def custom_jvp(op: Any, tangents: Sequence[Array], out: Any, *inputs: Any) -> tuple[Array, ...]:
    """The tangents of the op's results. Its rule gets zeros for a float input that has none, and `None` for others."""
    tangents = tuple([_zeros_for(x) if t is None else t for t, x in zip(tangents, inputs)])
    operands: list[Any] = [x for x in (*tangents, *as_tuple(out), *inputs) if isinstance(x, Operand)]
    failure, is_tracked = "", any(x._dual() or (RECORDING.get() and x._has_history) for x in operands)
    if is_tracked or any(map(is_symbolic, operands)) or Trace.is_inline(op, inputs):
        try:
            if op._stash and op._stash.has_data:
                raise TypeError("it keeps state on self")
            return _checked(op, on_tensors(op, op.jvp, tangents, out, *inputs)[0], out)
        except Exception as error:  # if it is broken, it fails again on arrays
            failure = str(error)
    rule = _OpaqueJvp(op, tuple([t is not None for t in tangents]), isinstance(out, tuple), failure)
    return rule(*[t for t in tangents if t is not None], *inputs, *as_tuple(out))  # type: ignore[no-any-return]


def _zeros_for(x: Any) -> Any:
    if type(x) in (float, complex):
        return 0.0
    return np.zeros_like(x) if hasattr(x, "dtype") and is_differentiable(x.dtype) else None


def _checked(op: Op, answer: Any, out: Any) -> tuple[Array, ...]:
    results, tangents = (
        as_tuple(out),
        tuple(answer) if isinstance(out, tuple) and isinstance(answer, tuple | list) else (answer,),
    )
    if len(tangents) != len(results):
        raise ValueError(f"{op._name}.jvp returned {len(tangents)} tangents for {len(results)} results")
    tangents = tuple([t if t is None or isinstance(t, Operand) else owned(op, t) for t in tangents])
    for position, (t, y) in enumerate(zip(tangents, results)):
        if t is not None and not (same_shape(t.shape, y.shape) or broadcasts_to(t.shape, y.shape)):
            raise ValueError(f"{op._name}.jvp returned shape {t.shape} for result {position} of shape {y.shape}")
    return tuple([np.zeros_like(y) if t is None else t for t, y in zip(tangents, results)])


class _OpaqueJvp(Op):
    """A user's `jvp` as one op that is called back. It takes the tangents, the inputs and the results."""

    inline = False
    op: Op
    has_tangent: tuple[bool, ...]
    several_results: bool
    failure: str  # of the rule on tensors

    def _run(self, *arrays: Array) -> tuple[Array, ...]:
        rest = iter(arrays)
        tangents = tuple([next(rest) if flag else None for flag in self.has_tangent])
        inputs, outs = [next(rest) for _ in tangents], tuple(rest)
        out = outs if self.several_results else outs[0]
        return _checked(self.op, protected_call(self.op, "jvp", tangents, out, *inputs), out)

    def backward(self, *arguments: Any) -> NoReturn:
        raise NoSecondDerivative(
            f"the jvp of {self.op._name} has no derivative: for that, it may use only NumPy functions that work on "
            f"tensors. On tensors it failed: {self.failure}"
        )
