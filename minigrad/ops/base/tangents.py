"""Forward-mode rules that many ops share. A class takes one by `jvp = linear`."""

from collections.abc import Sequence
from functools import reduce
from operator import add

import numpy as np

from ...core.dtypes import is_differentiable
from ...core.op import Array, Op


def linear(op: Op, tangents: Sequence[Array], out: Array, *inputs: Array) -> Array:
    """The rule of an op that is linear in all its float operands together: itself."""
    return op(*[_or_zeros(tangent, x) for tangent, x in zip(tangents, inputs)])


def _or_zeros(tangent: Array, x: Array) -> Array:
    return tangent if tangent is not None else np.zeros_like(x) if is_differentiable(x.dtype) else x


def multilinear(op: Op, tangents: Sequence[Array], out: Array, *inputs: Array) -> Array:
    """The rule of an op that is linear in each operand: the product rule."""
    return total_of(*[op(*inputs[:at], t, *inputs[at + 1 :]) for at, t in enumerate(tangents) if t is not None])


def total_of(*tangents: Array) -> Array:
    """The sum, where `None` is zero."""
    terms = [tangent for tangent in tangents if tangent is not None]
    return reduce(add, terms) if terms else None


def times_transposed(a: Array, b: Array) -> Array:
    """`a @ b.mT`, where `None` is zero."""
    return None if a is None or b is None else a @ b.mT
