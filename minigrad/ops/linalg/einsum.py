"""Einstein summation, written in diagonals, sums, transposes and matrix products."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from ...core import dtypes
from ...core.op import Array
from ...core.sizes import lenient, same_shape, shape_rule
from ..arrays.manipulation import diagonal
from ..arrays.reduce import Sum
from ..arrays.shape import Reshape, Transpose
from ..base.axes import as_integer
from ..base.numpy_api import implements
from ..base.operands import cast, promote
from ..base.precision import low_precision
from ..elementwise.arithmetic import multiply
from .product import matmul

_LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
_SUBSCRIPTS = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class Term(NamedTuple):
    """An operand, with a label for each axis: a letter, or "...1" for the last axis that an ellipsis stands for."""

    labels: list[str]
    value: Array

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.labels, self.value.shape))

    def grouped(self, *groups: Sequence[str]) -> Array:
        """The value with one axis for each group of labels."""
        moved = Transpose(tuple([self.labels.index(label) for group in groups for label in group]))(self.value)
        shape = tuple([math.prod(map(self.sizes.__getitem__, group)) for group in groups])
        return moved if same_shape(moved.shape, shape) else Reshape(shape)(moved)

    def summed_to(self, needed: Collection[str]) -> "Term":
        axes = tuple([axis for axis, label in enumerate(self.labels) if label not in needed])
        return Term([label for label in self.labels if label in needed], Sum(axes, False)(self.value)) if axes else self


def _from_sublists(arguments: Sequence[Any]) -> tuple[str, Sequence[Array]]:
    def letter(label: Any) -> str:
        if label is not ... and not 0 <= as_integer("einsum", "a label", label) < len(_LETTERS):
            raise ValueError(f"einsum: labels are numbers from 0 to {len(_LETTERS) - 1}, not {label}")
        return "..." if label is ... else _LETTERS[label]

    inputs = ",".join(["".join(map(letter, labels)) for labels in arguments[1::2]])
    return inputs + ("->" + "".join(map(letter, arguments[-1])) if len(arguments) % 2 else ""), arguments[:-1:2]


def _labels(subscripts: str, ndim: int) -> list[str]:
    """The labels of `subscripts`, with any ellipsis expanded so that there are `ndim`."""
    if not (match := _SUBSCRIPTS.fullmatch(subscripts)):
        raise ValueError(f"einsum: the subscripts {subscripts!r} must be letters, with at most one '...'")
    before, ellipsis, after = match.groups()
    hidden = ndim - len(before + after) if ellipsis else 0
    return [*before, *[f"...{place}" for place in range(hidden, 0, -1)], *after]


def _parse(equation: str, operands: Sequence[Array]) -> tuple[list[Term], list[str]]:
    """The terms, and the labels of the result."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if inputs.count(",") + 1 != len(operands):
        raise ValueError(f"einsum: {equation!r} is for {inputs.count(',') + 1} operands, but got {len(operands)}")
    terms = []
    for subscripts, x in zip(inputs.split(","), operands):
        terms.append(Term(_labels(subscripts, x.ndim), x))
        if len(terms[-1].labels) != x.ndim:
            raise ValueError(f"einsum: the subscripts {subscripts!r} do not fit an operand of shape {x.shape}")
    counts = Counter(label for term in terms for label in term.labels)
    hidden = sum(label not in _LETTERS for label in counts)
    if not arrow:
        output = "..." + "".join([letter for letter in _LETTERS if counts[letter] == 1])
    if hidden and "..." not in output:
        raise ValueError(f"einsum: the result in {equation!r} needs a '...' for the axes that it stands for")
    result = _labels(output, hidden + len(output) - len("..."))
    if wrong := [label for label in result if label not in counts or result.count(label) > 1]:
        raise ValueError(f"einsum: {wrong[0]!r} in the result of {equation!r} is repeated, or is in no operand")
    return terms, result


def _without_repeats(term: Term) -> Term:
    labels, x = term
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            first = labels.index(label)
            second = labels.index(label, first + 1)
            if lenient(x.shape[first] != x.shape[second]):
                raise ValueError(
                    f"einsum: the axes {label!r} of the operand of shape {term.value.shape} differ in size"
                )
            x = diagonal(x, 0, first, second)
            labels = [*[other for axis, other in enumerate(labels) if axis not in (first, second)], label]
    return Term(labels, x)


@shape_rule
def _sizes(terms: Sequence[Term]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for term in terms:
        for label, size in term.sizes.items():
            if sizes.get(label, 1) == 1:
                sizes[label] = size
            elif size not in (1, sizes[label]):
                shapes = " and ".join([str(term.value.shape) for term in terms])
                raise ValueError(f"einsum: {label[:3]!r} has the sizes {sizes[label]} and {size} in shapes {shapes}")
    return sizes


def _without_broadcasts(term: Term, sizes: dict[str, int]) -> Term:
    """`term` without the axes of size 1 that it broadcasts, since it does not vary along them."""
    labels = [label for label, size in term.sizes.items() if lenient(size == sizes[label])]
    return term if labels == term.labels else Term(labels, Reshape(tuple(map(sizes.__getitem__, labels)))(term.value))


def _contracted(a: Term, b: Term, needed: Collection[str]) -> Term:
    """The product of two terms, summed over the labels that are not `needed`."""
    a, b = a.summed_to({*needed, *b.labels}), b.summed_to({*needed, *a.labels})
    stack = [label for label in a.labels if label in b.labels and label in needed]
    depth = [label for label in a.labels if label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    front = [stack] if stack else []
    left, right = a.grouped(*front, rows, depth), b.grouped(*front, depth, columns)
    product = matmul(left, right) if depth else multiply(left, right)
    labels, sizes = stack + rows + columns, a.sizes | b.sizes
    return Term(labels, Reshape(tuple([sizes[label] for label in labels]))(product))


def _reduced(terms: list[Term], result: list[str], sizes: dict[str, int]) -> Term:
    """Contract along a greedy path. Outer products come last; before that, whichever pair frees the most memory."""

    def others(pair: tuple[int, int]) -> list[Term]:
        return [term for place, term in enumerate(terms) if place not in pair]

    def needed(pair: tuple[int, int]) -> set[str]:
        return set(result).union(*[term.labels for term in others(pair)])

    def cost(pair: tuple[int, int]) -> tuple[bool, int, int]:
        a, b = (set(terms[place].labels) for place in pair)
        first, second, work, out = (math.prod(map(sizes.__getitem__, x)) for x in (a, b, a | b, (a | b) & needed(pair)))
        return a.isdisjoint(b), out - first - second, work

    while len(terms) > 1:
        pair = shape_rule(min)(combinations(range(len(terms)), 2), key=cost)
        terms = [*others(pair), _contracted(terms[pair[0]], terms[pair[1]], needed(pair))]
    return terms[0].summed_to(result)


@implements(np.einsum)
@low_precision
def einsum(*operands: Any, optimize: Any = True) -> Array:
    """Products, summed over the labels that the result lacks: `einsum("ij,jk->ik", a, b)`, or NumPy's sublist form.

    The order of the products is always chosen here, whatever `optimize` says.

    >>> mg.einsum("ii,j", mg.eye(2), [1.0, 3.0])
    Tensor([2., 6.])
    """
    if len(operands) < 2:
        raise ValueError("einsum needs subscripts and at least one operand")
    equation, given = (operands[0], operands[1:]) if isinstance(operands[0], str) else _from_sublists(operands)
    values = promote(*given)
    dtype = values[0].dtype
    terms, result = _parse(equation, [cast(x, dtypes.widened(dtype)) for x in values])
    terms = list(map(_without_repeats, terms))
    sizes = _sizes(terms)
    total = _reduced([_without_broadcasts(term, sizes) for term in terms], result, sizes)
    return cast(total.grouped(*[[label] for label in result]), dtype)
