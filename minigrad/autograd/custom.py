"""Running a user's backward rule: on read-only arguments, with its answer checked."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

import numpy as np

from .. import dtypes, tree
from ..op import Array, Op, Operand
from ..ops.axes import broadcasts_to
from ..ops.operands import LateFloat, operand
from ..ops.shape import Reshape
from .mode import RECORDING, STRICT_EXPORTS


def checked_backward(op: Op, grad: Any, out: Any, inputs: Sequence[Array]) -> list[Array]:
    """A gradient or `None` for each input. One may still have the broadcast shape of the result."""
    answer = op._protected(op.backward, grad, out, *inputs)
    gradients = list(answer) if isinstance(answer, (tuple, list)) else [answer]
    if len(gradients) != len(inputs):
        raise ValueError(
            f"{op._name}.backward returned {len(gradients)} gradients for {len(inputs)} inputs; "
            "it must return a tuple with one for each, and None for a null gradient"
        )
    out_shapes = [part.shape for part in (out if isinstance(out, tuple) else (out,))]
    for position, (gradient, x) in enumerate(zip(gradients, inputs)):
        if gradient is None or not (hasattr(x, "dtype") and dtypes.is_float(x.dtype)):
            gradients[position] = None
            continue
        gradient = gradients[position] = gradient if isinstance(gradient, Operand) else op._owned(gradient)
        if not dtypes.is_float(gradient.dtype):
            raise TypeError(f"{op._name}.backward returned {gradient.dtype} for input {position}, not floats")
        if gradient.shape != x.shape and not (gradient.shape in out_shapes and broadcasts_to(x.shape, gradient.shape)):
            raise ValueError(
                f"{op._name}.backward returned shape {gradient.shape} for input {position} of shape {x.shape}"
            )
    return gradients


class OpaqueBackward(Op):
    """A user's backward rule as one op, which a trace calls back instead of looking inside.

    It takes the gradients of the float results, then the results, then the inputs.
    """

    op: Op
    differentiable_results: tuple[bool, ...]
    several_results: bool

    def forward(self, *arrays: Array) -> tuple[Array, ...]:
        rest = iter(arrays)
        grads = tuple([next(rest) if present else None for present in self.differentiable_results])
        outs = tuple([next(rest) for _ in grads])
        grad, out = (grads, outs) if self.several_results else (grads[0], outs[0])
        # A trace needs an array in every place, so an empty boolean one stands for a null gradient.
        null = np.empty(0, bool)
        return tuple([null if part is None else part for part in checked_backward(self.op, grad, out, list(rest))])

    def backward(self, *arguments: Any) -> NoReturn:
        raise NotImplementedError(
            f"{self.op._name} has no second derivative: for that, its backward may use only NumPy functions "
            "that work on tensors, and make buffers with np.zeros_like(x)"
        )


def _recorded_backward(op: Op, arguments: tuple[Any, Any, Sequence[Array]]) -> list[Array]:
    """The rule, run on tensors. It gets views of them, so that a write reaches nobody else's."""
    leaves, structure = tree.flatten(arguments)
    views: list[Array] = [Reshape(x.shape)(x) if isinstance(x, Operand) else x for x in leaves]
    before = [(view, view._data) for view in views if isinstance(view, Operand)]  # type: ignore[attr-defined]
    restore = STRICT_EXPORTS.set(True)
    try:
        gradients = checked_backward(op, *tree.unflatten(structure, views))
    finally:
        STRICT_EXPORTS.reset(restore)
    if any(view._data is not data for view, data in before):  # type: ignore[attr-defined]
        raise ValueError(f"{op._name}.backward writes into one of its arguments")
    return gradients


def custom_backward(op: Op, grad: Any, out: Any, inputs: Sequence[Array], *, opaque: bool) -> tuple[Array, ...]:
    several = isinstance(out, tuple)
    if several:  # the rule should not have to ask which of its float results were used
        grad = tuple(
            np.zeros_like(part) if each is None and dtypes.is_float(part.dtype) else each
            for each, part in zip(grad, out)
        )
    if RECORDING.get():
        # A rule that fails on tensors still has a first derivative; one that is broken fails again on arrays.
        with suppress(TypeError, ValueError, AttributeError):
            return tuple(_recorded_backward(op, (grad, out, inputs)))
    elif not opaque:
        return tuple(checked_backward(op, grad, out, inputs))
    grads, outs = (grad, out) if several else ((grad,), (out,))
    rule = OpaqueBackward(op, tuple([each is not None for each in grads]), several)
    gradients = rule(*[each for each in grads if each is not None], *outs, *inputs)
    return tuple([None if part.dtype == dtypes.bool_ else part for part in gradients])


def custom_argument(value: Any) -> Any:
    """An argument of a user's op: numbers stay Python's, and other data becomes an array."""
    if isinstance(value, LateFloat):
        return float(value)  # type: ignore[arg-type]
    return value if value is None or isinstance(value, (int, float, complex, str)) else operand(value)
