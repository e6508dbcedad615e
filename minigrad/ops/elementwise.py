"""Ops that work element by element, with broadcasting.

Their functions first bring all operands to one type, so `forward` and `backward` never promote.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from .. import dtypes
from ..dtypes import DType
from ..op import Array, Operand, Primitive, Spec
from .axes import broadcast_shapes
from .numpy_api import implements
from .operands import LARGE, cast, collapsed, operand, promote


class Elementwise(Primitive):
    """The family. By default, `forward` is `ufunc` and the result has the type of the last operand."""

    ufunc: ClassVar[Any]
    kinds: ClassVar[str] = "buifc"  # of the common type; others are refused
    # Whether the slope can be inf or NaN, so that the tape must keep it from unused elements.
    singular: ClassVar[bool] = True

    def forward(self, *inputs: Array) -> Array:
        return self.ufunc(*inputs)

    def infer(self, *inputs: Spec) -> Spec:
        return Spec(broadcast_shapes(self._name, *[x.shape for x in inputs]), inputs[-1].dtype)

    def operand_type(self, common: DType) -> DType:
        if dtypes.kind(common) not in self.kinds:
            raise TypeError(f"{self._name} is not defined for {common}; convert with .astype() first")
        return common

    def prepare(self, *values: Any) -> list[Array]:
        return promote(*values, rule=self.operand_type)

    def _run(self, *inputs: Array) -> Array:
        for x in inputs:
            if x.size > LARGE and 0 in x.strides:
                shape = self.infer(*inputs).shape
                out = super()._run(*map(collapsed, inputs))
                return out if out.shape == shape else np.broadcast_to(out, shape)
        return super()._run(*inputs)


class Analytic(Elementwise):
    """Computes in floating point, whatever it is given."""

    def operand_type(self, common: DType) -> DType:
        return super().operand_type(dtypes.inexact(common))


class Discrete(Elementwise):
    """Has no gradient."""

    _differentiable = False


class Predicate(Discrete):
    def infer(self, *inputs: Spec) -> Spec:
        return Spec(super().infer(*inputs).shape, dtypes.bool_)


def unary(op: Elementwise) -> Callable[[Array], Array]:
    """The function of an op with one operand, which takes the place of its ufunc on tensors."""

    def function(x: Array, /) -> Array:
        return op(*op.prepare(x))

    return _described(function, op)


def binary(op: Elementwise) -> Callable[[Array, Array], Array]:
    """The function of an op with two operands, which takes the place of its ufunc on tensors."""

    def function(a: Array, b: Array, /) -> Array:
        if isinstance(a, Operand):
            # The usual case, a float tensor with a number or with its own type, skips the general rules.
            dtype = a.dtype
            if dtype in _PLAIN_FLOATS and op.operand_type(dtype) is dtype:
                if isinstance(b, Operand) and b.dtype is dtype:
                    return op(a, b)
                if type(b) in (float, int) and -1e38 < b < 1e38:
                    return op(a, dtype.type(b))
        return op(*op.prepare(a, b))

    return _described(function, op)


_PLAIN_FLOATS = {dtypes.float32, dtypes.float64}


def _described(function: Callable[..., Array], op: Elementwise) -> Callable[..., Array]:
    function.__name__ = function.__qualname__ = op._name
    function.__doc__ = op.__doc__
    return implements(op.ufunc)(function) if hasattr(op, "ufunc") else function


class Where(Elementwise):
    ufunc = staticmethod(np.where)
    singular = _reads_inputs = False

    def backward(self, grad: Array, out: Spec, condition: Array, a: Spec, b: Spec) -> tuple[Any, ...]:
        return None, lambda: where(condition, grad, 0), lambda: where(condition, 0, grad)


@implements(np.where)
def where(condition: Array, a: Array, b: Array, /) -> Array:
    """`a` where `condition` holds, else `b`. What is not chosen adds exactly zero to any gradient."""
    return Where()(cast(operand(condition), dtypes.bool_), *promote(a, b))


class DropUnused(Elementwise):
    """Zero for the NaN that an infinite slope makes of an `upstream` gradient of zero.

    Its own derivative is that of `gradient`. A plain `where(upstream == 0, ...)` would cut second
    derivatives wherever a first one happens to vanish.
    """

    singular = _reads_inputs = False

    def forward(self, upstream: Array, gradient: Array) -> Array:
        lost = gradient != gradient
        if not np.count_nonzero(lost) and np.broadcast(upstream, gradient).shape == gradient.shape:
            return gradient
        return np.where(lost & (upstream == 0), gradient.dtype.type(0), gradient)

    def backward(self, grad: Array, out: Spec, upstream: Spec, gradient: Spec) -> tuple[Any, ...]:
        return None, grad


drop_unused = DropUnused()
