"""Float arguments of a jitted function: inputs of the graph, until a use in Python specializes it on their value."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ....autograd.trace import TRACE
from ....core.op import Array, Operand
from ....ops.base.operands import LateFloat
from ....tensors.tensor import Tensor


class FloatUses:
    """What Python has learnt of a call's float arguments, which go by their positions."""

    def __init__(self) -> None:
        self.fixed: set[int] = set()  # their values
        self.comparisons: dict[tuple[Callable[[Any, Any], bool], int, float], bool] = {}


def _traced(function: Callable[[Any, Any], Any], *, reflected: bool = False) -> Callable[..., Any]:
    """Arithmetic among floats, which the graph can do as well as Python."""

    def method(self: "FloatArgument", other: Any) -> Any:
        if isinstance(other, Operand):
            return NotImplemented
        pair = (other, self) if reflected else (self, other)
        if not (self._is_live() and isinstance(other, int | float)):
            return function(*map(concrete, pair))
        late = [x for x in pair if type(x) is FloatArgument]
        value = function(*[x._value if type(x) is FloatArgument else x for x in pair])
        operand = function(*[x.operand if type(x) is FloatArgument else x for x in pair])
        return FloatArgument(value, operand, self._uses, frozenset().union(*[x._origins for x in late]))

    return method


def _guarding(function: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    """A method that needs the concrete value, and so guards the compiled code on it."""

    def method(self: "FloatArgument", *others: Any) -> Any:
        if any(isinstance(other, Operand) for other in others):
            return NotImplemented
        return function(*map(concrete, (*others, self) if reflected else (self, *others)))

    return method


def _comparing(function: Callable[[Any, Any], bool]) -> Callable[..., Any]:
    """A comparison. That of an argument itself with a plain number, as in a check of its range, guards its outcome."""

    def method(self: "FloatArgument", other: Any) -> Any:
        if not (self._position is not None and type(other) in (int, float) and self._is_live()):
            return _guarding(function)(self, other)
        return self._uses.comparisons.setdefault((function, self._position, other), function(self._value, other))

    return method


def concrete(x: Any) -> Any:
    """The plain float of a `FloatArgument`, whose value is guarded from then on; anything else as it is."""
    if type(x) is not FloatArgument:
        return x
    if x._is_live():
        x._uses.fixed.update(x._origins)
    return x._value


class FloatArgument(LateFloat):
    """A proxy for a float argument. It cannot subclass `float`, which C code would read without telling us."""

    __slots__ = ("_value", "_uses", "_origins", "_position")

    def __init__(self, value: float, operand: Array, uses: FloatUses, origin: int | frozenset[int]) -> None:
        """Its `origin` is its position among the arguments, or the positions of those that it is computed from."""
        self._value, self.operand, self._uses = value, operand, uses
        self._position = origin if isinstance(origin, int) else None
        self._origins = frozenset([origin]) if isinstance(origin, int) else origin

    def _is_live(self) -> bool:
        return TRACE.get() is not None and hasattr(self.operand._born_in, "graph")  # until its tracer is closed

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for `isinstance(x, float)`
        return float

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(float, name):
            raise AttributeError(f"'float' object has no attribute {name!r}")
        return getattr(concrete(self), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(concrete(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(x, Tensor) for x in inputs):
            return NotImplemented
        return getattr(ufunc, method)(*map(concrete, inputs), **options)

    def __truediv__(self, other: Any) -> Any:
        return _traced(operator.truediv)(self, concrete(other))

    def __neg__(self) -> Any:
        return self * -1

    __add__, __radd__ = _traced(operator.add), _traced(operator.add, reflected=True)
    __sub__, __rsub__ = _traced(operator.sub), _traced(operator.sub, reflected=True)
    __mul__, __rmul__ = _traced(operator.mul), _traced(operator.mul, reflected=True)
    __rtruediv__ = _guarding(operator.truediv, reflected=True)  # which raises for 0, as the graph would not
    __pow__, __rpow__ = _guarding(pow), _guarding(pow, reflected=True)
    __mod__, __rmod__ = _guarding(operator.mod), _guarding(operator.mod, reflected=True)
    __floordiv__, __rfloordiv__ = _guarding(operator.floordiv), _guarding(operator.floordiv, reflected=True)
    __divmod__, __rdivmod__ = _guarding(divmod), _guarding(divmod, reflected=True)
    __lt__, __le__, __eq__ = _comparing(operator.lt), _comparing(operator.le), _comparing(operator.eq)
    __gt__, __ge__, __ne__ = _comparing(operator.gt), _comparing(operator.ge), _comparing(operator.ne)
    __float__, __int__, __trunc__, __round__ = (_guarding(float), _guarding(int), _guarding(int), _guarding(round))
    __bool__, __hash__, __abs__, __pos__ = (_guarding(bool), _guarding(hash), _guarding(abs), _guarding(float))
    __repr__, __format__ = _guarding(repr), _guarding(format)
    __reduce_ex__ = _guarding(lambda value, protocol: (float, (value,)))
