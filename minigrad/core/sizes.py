"""`Size`: a symbolic size, known only when a graph runs. It can appear in shapes and in the settings of ops."""

import math
import operator
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from functools import reduce, wraps
from typing import Any, NoReturn, ParamSpec, Protocol, TypeAlias, TypeVar

import numpy as np

from .contexts import context_variable
from .errors import AxisError, user_line

P = ParamSpec("P")
R = TypeVar("R")

# Plain data: a number, the name of a size, or `(operator, left, right)`.
Expression: TypeAlias = Any
Polynomial: TypeAlias = dict[tuple[Expression, ...], int]  # from factors to their coefficient

OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "/": operator.truediv,
    "**": operator.pow,
    "min": min,
    "max": max,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
}

# How NumPy's scalars hand over their arithmetic
_UFUNCS = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "divide": operator.truediv}


class Scope(Protocol):
    """The graph that a size belongs to."""

    def apply(self, op: Any, inputs: tuple[Any, ...]) -> Any:
        """Add a node, and give its value."""

    def tensor(self, op: Any) -> Any:
        """Add a node without inputs, and give its tensor."""

    def guess(self, size: "Size") -> Any:
        """The probable value of a size, from the example inputs."""

    def decide(self, condition: "Size", *, strict: bool) -> bool:
        """Assume a condition true or false, and guard that. `strict` holds except in a `shape_rule`."""


class HoldsSizes:
    """A setting that has dynamic sizes inside it, as the body of a loop may."""

    @property
    def sizes(self) -> tuple["Size", ...]:
        """One for each name."""
        raise NotImplementedError

    def with_sizes(self, change: Callable[[Any], Any]) -> Any:
        """A copy, with `change` applied to its shapes and settings."""
        raise NotImplementedError


class Alive(set[weakref.ref[Any]]):
    """A set of weak references. Unlike a `WeakSet`, it tells at no cost whether it is empty."""

    def include(self, member: Any) -> None:
        self.add(weakref.ref(member, self.discard))


DYNAMIC_GRAPHS = Alive()  # without any, no size has a scope, and nobody needs to look for one
STAGED: ContextVar[Any] = context_variable("staged", None)  # the subgraph that `stage` is making
_IS_STRICT = context_variable("is_strict", True)


class DynamicSizeError(TypeError):
    """Something would fix a size that must stay dynamic."""


def evaluate(expression: Expression, sizes: Mapping[str, int]) -> Any:
    if type(expression) is not tuple:
        return sizes[expression] if type(expression) is str else expression
    symbol, left, right = expression
    return OPERATORS[symbol](evaluate(left, sizes), evaluate(right, sizes))


def names_in(data: Any) -> Iterator[str]:
    """The names that the sizes in a shape or a setting are made of."""
    for size in sizes_in(data):
        yield from (leaf for leaf in _leaves(size.expression) if type(leaf) is str)


def sizes_in(data: Any) -> Iterator["Size"]:
    if type(data) is Size:
        yield data
    elif type(data) is tuple:
        for item in data:
            yield from sizes_in(item)
    elif isinstance(data, HoldsSizes):
        yield from data.sizes


def graph_for(settings: tuple[Any, ...]) -> Any:
    """The graph that an op joins for the sizes in its settings, whatever its inputs are; or `None`."""
    return next((STAGED.get() or size.scope for size in sizes_in(settings) if size.scope), None)


def resolved(data: Any, sizes: Mapping[str, int]) -> Any:
    """A shape or a setting, with numbers for its sizes."""
    if type(data) is tuple:
        return tuple([resolved(item, sizes) for item in data])
    if isinstance(data, HoldsSizes):
        return data.with_sizes(lambda part: resolved(part, sizes))
    return evaluate(data.expression, sizes) if type(data) is Size else data


def resolved_if_known(shape: tuple[Any, ...], sizes: Mapping[str, int]) -> tuple[Any, ...]:
    """A shape with numbers for its sizes, and `None` for those that `sizes` does not tell."""
    return tuple([resolved(size, sizes) if sizes.keys() >= set(names_in(size)) else None for size in shape])


def rescoped(data: Any, scope: Scope) -> Any:
    """A shape or a setting, with its sizes belonging to another graph."""
    if type(data) is tuple:
        return tuple([rescoped(item, scope) for item in data])
    if isinstance(data, HoldsSizes):
        return data.with_sizes(lambda part: rescoped(part, scope))
    return Size(data.expression, scope) if type(data) is Size else data


def written(data: Any) -> Any:
    """A shape or a setting with bare expressions for its sizes, which can be compared without adding a guard."""
    if type(data) is tuple:
        return tuple(map(written, data))
    return data.expression if type(data) is Size else data


def numbered(names: Iterable[str], sizes: Mapping[str, int]) -> str:
    """The bound sizes among `names`, as text for an error: `batch = 2, time = 3`."""
    return ", ".join([f"{name} = {sizes[name]}" for name in dict.fromkeys(names) if name in sizes])


def _leaves(expression: Expression) -> list[Any]:
    return [*_leaves(expression[1]), *_leaves(expression[2])] if type(expression) is tuple else [expression]


def _is_integer(expression: Expression) -> bool:
    if type(expression) is not tuple:
        return type(expression) is not float
    symbol, left, right = expression
    return symbol != "/" and _is_integer(left) and _is_integer(right) and (symbol != "**" or _least(right) >= 0)


def _least(expression: Expression) -> float:
    """A lower bound of an expression, given that no named size is negative."""
    if type(expression) is not tuple:
        return 0 if type(expression) is str else float(expression)
    symbol, left, right = expression[0], _least(expression[1]), _least(expression[2])
    if symbol in ("+", "min", "max"):
        return float(OPERATORS[symbol](left, right))
    return 0 if right >= 0 and (left >= 0 or symbol == "%") else -math.inf


def _expanded(expression: Expression) -> Polynomial:
    if isinstance(expression, int):
        return {(): int(expression)}
    if type(expression) is str or expression[0] not in ("+", "*"):
        return {(expression,): 1}
    left, right, terms = _expanded(expression[1]), _expanded(expression[2]), Counter[Any]()
    if expression[0] == "+":
        terms.update(left)
        terms.update(right)
    else:
        for factors, coefficient in left.items():
            terms.update({tuple(sorted(factors + more, key=repr)): coefficient * by for more, by in right.items()})
    return terms


def _collected(terms: Polynomial) -> Expression:
    """The canonical expression of a polynomial."""
    products = [
        reduce(lambda a, b: ("*", a, b), factors if factors and coefficient == 1 else (coefficient, *factors))
        for factors, coefficient in sorted(terms.items(), key=lambda term: (not term[0], repr(term)))
        if coefficient
    ]
    return reduce(lambda a, b: ("+", a, b), products) if products else 0


def _divided(symbol: str, left: Expression, right: Expression) -> Expression:
    """`//` or `%`, with the multiples of `right` taken out of `left`, so that `(n - 2) // 2 + 1` is `n // 2`."""
    (divisors, by), *others = _expanded(right).items()
    if others or not by:
        return int(symbol == "//") if left == right else (symbol, left, right)
    whole, terms = {}, _expanded(left)
    for factors, coefficient in terms.items():
        if Counter(divisors) <= Counter(factors):
            whole[tuple((Counter(factors) - Counter(divisors)).elements())], terms[factors] = divmod(coefficient, by)
    rest = _collected(terms)
    if rest == 0 or (type(rest) is int and not divisors):
        return _collected(whole) if symbol == "//" else rest
    return (symbol, rest, right) if symbol == "%" else _simplified("+", _collected(whole), (symbol, rest, right))


def _simplified(symbol: str, left: Expression, right: Expression) -> Expression:
    if not (_is_integer(left) and _is_integer(right)):  # floats must round as they do in Python
        return symbol, left, right
    if symbol in ("+", "*"):
        return _collected(_expanded((symbol, left, right)))
    if symbol in ("//", "%"):
        return _divided(symbol, left, right)
    if symbol not in ("/", "**"):
        for sign, low, high in (-1, left, right), (1, right, left):
            gap = _collected(_expanded(("+", high, ("*", -1, low))))
            if (least := _least(gap)) >= 0 and symbol in ("min", "max"):
                return low if symbol == "min" else high
            if least >= 0 and (gap == 0 or least > 0 or (symbol, sign) in (("<=", -1), ("<", 1))):
                return OPERATORS[symbol](0 if gap == 0 else sign, 0)
    return symbol, left, right


def _combined(symbol: str, left: Any, right: Any) -> Any:
    parts = [x.item() if isinstance(x, np.generic) else x for x in (left, right)]
    if not all(isinstance(x, Size | int | float) for x in parts):
        return NotImplemented
    expression = _simplified(symbol, *map(written, parts))
    return _as_number(expression, next(x.scope for x in parts if type(x) is Size))


def _as_number(expression: Expression, scope: Scope | None) -> Any:
    return Size(expression, scope) if type(expression) in (str, tuple) else expression


def least(a: Any, b: Any) -> Any:
    """A symbolic `min`, which need not know which of two sizes is the smaller."""
    return _combined("min", a, b) if type(a) is Size or type(b) is Size else min(a, b)


def most(a: Any, b: Any) -> Any:
    """A symbolic `max`, which need not know which of two sizes is the larger."""
    return _combined("max", a, b) if type(a) is Size or type(b) is Size else max(a, b)


def likely(condition: Any) -> bool:
    """A guess at a comparison of sizes, without a guard, for a choice between two paths that are both right."""
    return bool(condition.scope.guess(condition) if type(condition) is Size and condition.scope else condition)


def shape_rule(function: Callable[P, R]) -> Callable[P, R]:
    """Have the comparisons of sizes in `function` answered leniently, where any other is a branch and is refused.

    A dynamic size is taken to be neither 0 nor 1, and to differ from one that it did not equal in the trace. No run
    checks that, so "not equal" must lead to an error, or to code that is right for all sizes. Each run checks any
    other answer.
    """

    @wraps(function)
    def rule(*args: P.args, **kwargs: P.kwargs) -> R:
        if not DYNAMIC_GRAPHS:
            return function(*args, **kwargs)
        token = _IS_STRICT.set(False)
        try:
            return function(*args, **kwargs)
        finally:
            _IS_STRICT.reset(token)

    return rule


def lenient(condition: Any) -> Any:
    """Whether a comparison holds or a size is not 0, decided as in a `shape_rule`."""
    return _decided(condition, strict=False) if type(condition) is Size else condition


def same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """`a == b`, decided as in a `shape_rule`. Nothing is assumed of shapes that are known to differ."""
    if not DYNAMIC_GRAPHS:
        return a == b
    agree = list(map(operator.eq, a, b))
    return len(a) == len(b) and all(each for each in agree if type(each) is not Size) and all(map(lenient, agree))


def any_below(sizes: Sequence[Any], bound: int) -> bool:
    """Whether any size is less than `bound`, decided as in a `shape_rule`."""
    return any(lenient(size < bound) for size in sizes) if DYNAMIC_GRAPHS else bool(sizes) and min(sizes) < bound


def _decided(size: "Size", *, strict: bool) -> bool:
    condition = size if size.is_comparison else size != 0
    if type(condition) is not Size:
        return bool(condition)
    if size.scope is None:
        size.__index__()
    return size.scope.decide(condition, strict=strict)


def _operator(symbol: str, *, reflected: bool = False) -> Callable[["Size", Any], Any]:
    return lambda self, other: _combined(symbol, other, self) if reflected else _combined(symbol, self, other)


def size_along(shape: tuple[Any, ...], dim: int | None) -> Any:
    """What PyTorch's `x.size(dim)` gives."""
    if dim is not None and not -len(shape) <= dim < len(shape):
        raise AxisError(f"size: axis {dim} is out of range for shape {shape}")
    return shape if dim is None else shape[dim]


class Size:
    """An expression over named sizes. Arithmetic and comparisons give others, and only `bool` has to decide."""

    __slots__ = ("expression", "scope", "shape_counted")
    shape_counted: tuple[Any, ...]  # only in a tensor's `size`

    def __init__(self, expression: Expression, scope: Scope | None = None) -> None:
        self.expression, self.scope = expression, scope

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", reflected=True)
    __mod__, __rmod__ = _operator("%"), _operator("%", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)
    __pow__, __rpow__ = _operator("**"), _operator("**", reflected=True)
    __lt__, __gt__ = _operator("<"), _operator("<", reflected=True)
    __le__, __ge__ = _operator("<="), _operator("<=", reflected=True)
    __ne__ = _operator("!=")

    def __eq__(self, other: object) -> Any:
        if other is None or type(other) is str:  # as it was declared
            return other is None or other == self.expression
        return _combined("==", self, other)

    def __hash__(self) -> int:
        return 0  # sizes with different names may turn out equal

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(hasattr(x, "_apply") for x in inputs):  # a tensor knows what to do
            return NotImplemented
        if ufunc is np.sqrt:
            return self**0.5
        if ufunc.__name__ not in _UFUNCS or method != "__call__" or any(getattr(x, "ndim", 0) for x in inputs):
            self.__index__()
        return _UFUNCS[ufunc.__name__](*[x.item() if hasattr(x, "item") else x for x in inputs])

    def __call__(self, dim: int | None = None) -> Any:
        return size_along(self.shape_counted, dim)

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other if isinstance(other, Size | int | float | np.number) else NotImplemented

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __abs__(self) -> Any:
        return most(self, 0) + most(-self, 0)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __floor__(self) -> Any:
        return operator.floordiv(*self._ratio())

    def __ceil__(self) -> Any:
        above, below = self._ratio()
        return -(-above // below)

    def _ratio(self) -> tuple[Any, Any]:
        """Two integer sizes whose quotient rounds as this size does."""
        match self.expression:
            case whole if _is_integer(whole):
                return self, 1
            case ("/", above, below) if _is_integer(("*", above, below)):
                return _as_number(above, self.scope), _as_number(below, self.scope)
            case ("*", whole, float(factor)) | ("*", float(factor), whole) if (
                _is_integer(whole) and not factor % 2**-10
            ):
                return _as_number(whole, self.scope) * factor.as_integer_ratio()[0], factor.as_integer_ratio()[1]
        return self.__index__()

    @property
    def is_integer(self) -> bool:
        return _is_integer(self.expression)

    @property
    def is_comparison(self) -> bool:
        return type(self.expression) is tuple and self.expression[0] in ("==", "!=", "<", "<=")

    def __bool__(self) -> bool:
        return _decided(self, strict=_IS_STRICT.get())

    def __index__(self) -> NoReturn:
        raise DynamicSizeError(
            f"{user_line()} needs the size {self} as a Python number, but it is not known until the graph runs. "
            "Write x.shape[0] for len(x), n ** 0.5 for math.sqrt(n) and mg for np, or do not make that axis dynamic"
        )

    __int__ = __float__ = __index__

    def __repr__(self) -> str:
        return _text(self.expression).replace("+ -1 * ", "- ").replace("+ -", "- ")


def _text(expression: Expression, within: str = "+") -> str:
    if type(expression) is not tuple:
        return str(expression)
    symbol, left, right = expression
    if symbol in ("min", "max"):
        return f"{symbol}({_text(left)}, {_text(right)})"
    inner = symbol if symbol in ("+", "*") else "+" if symbol in ("==", "!=", "<", "<=") else ""
    text = f"{_text(left, inner)} {symbol} {_text(right, inner)}"
    return text if within in ("+", symbol) else f"({text})"
