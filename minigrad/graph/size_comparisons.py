"""Comparisons of dynamic sizes: their normal form, and a guess at them from `hints`, the sizes of a trace."""

import itertools
from collections.abc import Mapping
from typing import Any

from ..core.sizes import Size, evaluate, names_in

# Placeholders for a size of which there is no example: in comparisons, and in trial runs of a custom op.
_AMPLE, SMALL = 1 << 16, 4
_OPPOSITES = {"==": "!=", "!=": "==", "<": "<=", "<=": "<"}  # with the sides exchanged


def negated(condition: Size) -> Size:
    symbol, left, right = condition.expression
    return Size((_OPPOSITES[symbol], right, left), condition.scope)


def ordered(equation: Size) -> Size:
    """An equation with its sides in canonical order, and a number on the right."""
    symbol, *sides = equation.expression
    return Size((symbol, *sorted(sides, key=lambda side: (type(side) is int, repr(side)))), equation.scope)


def estimate(size: Size, hints: Mapping[str, int]) -> Any:
    return evaluate(size.expression, {name: hints.get(name, _AMPLE) for name in names_in(size)})


def matches(equation: Size, hints: Mapping[str, int]) -> bool:
    """Whether a shape rule should take two sizes for equal. None is 0 or 1, but for that of a slice such as `x[:1]`."""
    names, (_, left, right) = sorted(set(names_in(equation))), equation.expression

    def holds_from(first: int) -> bool:
        return bool(evaluate(equation.expression, dict(zip(names, itertools.count(first, first)))))

    if right in (-1, 0, 1):
        return right == 1 and holds_from(_AMPLE)
    if hints.keys() >= set(names):
        return bool(estimate(equation, hints))
    return set(names_in(Size(left))) != set(names_in(Size(right))) or holds_from(SMALL) or holds_from(_AMPLE)
