"""The base classes of elementwise ops, and the factories of their functions.

The functions first promote all operands to one type, so `forward` and `backward` never promote.
"""

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, ClassVar

import numpy as np

from ...core import dtypes
from ...core.devices import on_device
from ...core.dtypes import DType
from ...core.graph import as_tuple
from ...core.op import Array, OnComplex, Operand, Spec
from ..base.axes import broadcast_shapes
from ..base.batching import Broadcasting
from ..base.broadcasts import LARGE, collapsed, stretched
from ..base.numpy_api import implements
from ..base.operands import cast, operand, promote
from ..base.values import is_free_of_nan


class Elementwise(Broadcasting, family=True):
    """The base of elementwise ops. By default, the result has the type of the last operand.

    A subclass gives `compute` and `backward`; `unary` or `binary` makes its function, with the class's docstring.
    Derive from `Inexact` if integers give floats, and mix in `Kinked` if the derivative is missing at some points.
    An op that takes complex numbers and is not holomorphic must say so, in `_on_complex`.
    """

    # A ufunc, or a method that acts like one. A plain function, as `np.where` is, needs `staticmethod`.
    compute: ClassVar[Any]
    decompose: ClassVar[Any] = None  # optionally, a decomposition, for a back end that has no rule for this op
    kinds: ClassVar[str] = "buifc"  # the `dtype.kind`s that the common type may have; others are refused
    _singular = True
    _on_complex = OnComplex.HOLOMORPHIC

    def forward(self, *inputs: Array) -> Array:
        for x in inputs:
            if x.size > LARGE and 0 in x.strides:  # a large broadcast stays one
                shape = self.infer(*inputs).shape
                return stretched(self.compute(*map(collapsed, inputs)), shape)
        return self.compute(*inputs)

    def _backward_of_broadcast(self, grad: Array, *arguments: Array) -> tuple[Any, ...]:
        """`backward` on just the elements that its arrays repeat, since NumPy's operators would materialize them."""
        answer = self.backward(*[collapsed(x) if type(x) is np.ndarray else x for x in (grad, *arguments)])

        def spread(gradient: Any) -> Any:
            if type(gradient) is FunctionType:
                return lambda: spread(gradient())
            return gradient if gradient is None else stretched(gradient, grad.shape)

        return tuple(map(spread, answer if type(answer) is tuple else (answer,)))

    def infer(self, *inputs: Spec) -> Spec:
        return Spec(broadcast_shapes(self._name, *[x.shape for x in inputs]), inputs[-1].dtype)

    def operand_type(self, common: DType) -> DType:
        if dtypes.kind(common) not in self.kinds:
            raise TypeError(f"{self._name} is not defined for {common}; convert with .astype() first")
        return common

    def prepare(self, *values: Any) -> list[Array]:
        return promote(*values, rule=self.operand_type)

    def jvp(self, tangents: Sequence[Array], out: Array, *inputs: Array) -> Array:
        """The Jacobian in each operand is diagonal, so the backward rule is the forward one too."""
        total = None
        for at, tangent in enumerate(tangents):
            if tangent is None or (part := as_tuple(self.backward(tangent, out, *inputs))[at]) is None:
                continue
            part = part() if type(part) is FunctionType else part
            part = drop_unused(tangent, part) if self._singular else part
            total = part if total is None else total + part
        return total


class Inexact(Elementwise, family=True):
    """An elementwise op that promotes integers and booleans to floating point."""

    def operand_type(self, common: DType) -> DType:
        return super().operand_type(dtypes.inexact(common))


class NonDifferentiable(Elementwise, family=True):
    """An elementwise op without a gradient."""

    _differentiable = False


class Predicate(NonDifferentiable, family=True):
    def infer(self, *inputs: Spec) -> Spec:
        return Spec(super().infer(*inputs).shape, dtypes.bool_)


def unary(op: Elementwise) -> Callable[[Array], Array]:
    """The function of an op with one operand, which takes the place of its ufunc on tensors.

    If NumPy's function is no ufunc, register the result yourself: `implements(np.name)(unary(op))`.
    """
    ready = _ready_types(op)

    def function(x: Array, /) -> Array:
        if isinstance(x, Operand) and x.dtype in ready:
            return x._apply(op, (x,))
        return op(*op.prepare(x))

    return _described(function, op)


def binary(op: Elementwise) -> Callable[[Array, Array], Array]:
    """As `unary`, for an op with two operands."""
    ready = _ready_types(op)

    def function(a: Array, b: Array, /) -> Array:
        if isinstance(a, Operand) and (dtype := a.dtype) in ready:
            if isinstance(b, Operand) and b.dtype is dtype:
                return a._apply(op, (a, b))
            if type(b) in (float, int) and -1e38 < b < 1e38:
                return a._apply(op, (a, dtype.type(b)))
        elif type(a) in (float, int) and isinstance(b, Operand) and b.dtype in ready and -1e38 < a < 1e38:
            return b._apply(op, (b.dtype.type(a), b))
        return op(*op.prepare(a, b))

    return _described(function, op)


def _ready_types(op: Elementwise) -> set[DType]:
    """Which of float32 and float64 the op takes as they are, so that they can skip type promotion."""
    return {each for each in (dtypes.float32, dtypes.float64) if "f" in op.kinds and op.operand_type(each) == each}


def _described(function: Callable[..., Array], op: Elementwise) -> Callable[..., Array]:
    function.__name__ = function.__qualname__ = op._name
    function.__doc__ = op.__doc__
    return implements(op.compute)(function) if isinstance(op.compute, np.ufunc) else function


class Where(Elementwise):
    _singular = _reads_inputs = False

    def compute(self, condition: Array, a: Array, b: Array) -> Array:
        is_worth_it = type(condition) is np.ndarray and condition.size > _MANY_BRANCHES
        return _selected(condition, a, b) if is_worth_it and b.dtype.char in "fd" else np.where(condition, a, b)

    def backward(self, grad: Array, out: None, condition: Array, a: Spec, b: Spec) -> tuple[Any, ...]:
        return None, lambda: where(condition, grad, 0), lambda: where(condition, 0, grad)

    def _operand_types(self, *given: DType) -> list[DType]:
        return [dtypes.bool_, given[-1], given[-1]]


def _selected(condition: Array, a: Array, b: Array) -> Array:
    """`np.where` in integer arithmetic on the bits. NumPy branches on each element, and often mispredicts."""
    first, second = a.view(bits := f"i{a.itemsize}"), b.view(bits)
    if not second.ndim and not second:
        return (first * condition).view(a.dtype)
    if not first.ndim and not first:
        return (second * ~condition).view(a.dtype)
    out = (first ^ second) * condition
    out ^= second
    return out.view(a.dtype)


_MANY_BRANCHES = 2048
_where = Where()


def where(condition: Array, a: Array, b: Array, /) -> Array:
    return _where(cast(operand(condition), dtypes.bool_), *promote(a, b))


class DropUnused(Elementwise):
    """`gradient`, with 0 for each NaN that came of an `upstream` gradient of 0 times an inf or NaN derivative.

    A plain `where(upstream == 0, ...)` would cut second derivatives wherever a first one happens to vanish.
    """

    _singular = False
    _takes = "floats"

    def compute(self, upstream: Array, gradient: Array) -> Array:
        if is_free_of_nan(gradient):
            return gradient  # `upstream` broadcasts to its shape
        lost = gradient != gradient
        if not (on_device(gradient) or lost.any()):  # on a GPU, synchronizing costs more than the work
            return gradient
        return np.where(lost & (upstream == 0), gradient.dtype.type(0), gradient)

    def _operand_types(self, *given: DType) -> list[DType]:
        return [given[0] if dtypes.real_type(given[-1]) == given[0] else given[-1], given[-1]]  # as from `abs`

    def backward(self, grad: Array, out: None, upstream: Array, gradient: Array) -> tuple[Any, ...]:
        if is_free_of_nan(gradient):
            return None, grad
        return None, where((gradient != gradient) & (upstream == 0), 0, grad)


_drop_unused = DropUnused()


def drop_unused(upstream: Array, gradient: Array) -> Array:
    """`DropUnused`, which is not even dispatched where it is seen to have nothing to do."""
    return gradient if is_free_of_nan(gradient) else _drop_unused(upstream, gradient)
