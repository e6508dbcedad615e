"""Sets and orders. Values are read at indices, which gives them their gradient."""

from typing import Any

import numpy as np

from ..core import dtypes
from ..core.op import Array
from ..ops.arrays.index import take
from ..ops.arrays.search import isin, unique
from ..ops.arrays.shape import axis_or_flat, concatenate
from ..ops.arrays.sorting import argsort, sort
from ..ops.base.axes import as_integers
from ..ops.base.operands import cast, promote
from .common import composes, known

# NumPy has no public names for these named tuples.
_All, _Counts, _Inverse = [type(each([0])) for each in (np.unique_all, np.unique_counts, np.unique_inverse)]


@composes(np.unique_all)
def unique_all(x: Array, /) -> Any:
    """The distinct `values`, their first `indices`, `inverse_indices` and `counts`. NaNs are all distinct."""
    return _All(*unique(x, True, True, True, equal_nan=False))


@composes(np.unique_counts)
def unique_counts(x: Array, /) -> Any:
    """The `values` and `counts` of `unique_all`."""
    return _Counts(*unique(x, return_counts=True, equal_nan=False))


@composes(np.unique_inverse)
def unique_inverse(x: Array, /) -> Any:
    """The `values` and `inverse_indices` of `unique_all`."""
    return _Inverse(*unique(x, return_inverse=True, equal_nan=False))


@composes(np.unique_values)
def unique_values(x: Array, /) -> Array:
    """The `values` of `unique_all`."""
    return unique(x, equal_nan=False)


@composes(np.union1d)
def union1d(ar1: Array, ar2: Array) -> Array:
    return unique(concatenate([ar1, ar2], None))


@composes(np.intersect1d)
def intersect1d(ar1: Array, ar2: Array, assume_unique: bool = False, return_indices: bool = False) -> Any:
    (a, in_a), (b, in_b) = [unique(x, return_index=True) for x in promote(ar1, ar2)]
    is_shared = isin(a, b)
    shared, at_a = [take(x, np.flatnonzero(is_shared)) for x in (a, in_a)]
    return (shared, at_a, take(in_b, np.flatnonzero(isin(b, a)))) if return_indices else shared


def _without(a: Array, b: Array) -> Array:
    return take(a, np.flatnonzero(isin(a, b, invert=True)))


@composes(np.setdiff1d)
def setdiff1d(ar1: Array, ar2: Array, assume_unique: bool = False) -> Array:
    return _without(ar1 if assume_unique else unique(ar1), promote(ar1, ar2)[1])


@composes(np.setxor1d)
def setxor1d(ar1: Array, ar2: Array, assume_unique: bool = False) -> Array:
    a, b = [x if assume_unique else unique(x) for x in promote(ar1, ar2)]
    return sort(concatenate([_without(a, b), _without(b, a)])).values


@composes(np.lexsort)
def lexsort(keys: Any, axis: int = -1) -> Array:
    order = None
    for key in keys:  # stable sorts, from the least significant key
        for part in (np.imag(key), np.real(key)) if np.iscomplexobj(key) else (key,):
            if order is not None and np.shape(part) != order.shape:
                raise ValueError(f"lexsort: all keys must have one shape, not {order.shape} and {np.shape(part)}")
            ranks = argsort(part if order is None else np.take_along_axis(promote(part)[0], order, axis), axis)
            order = ranks if order is None else np.take_along_axis(order, ranks, axis)
    if order is None:
        raise TypeError("lexsort needs at least one key")
    return order


@composes(np.sort_complex)
def sort_complex(a: Array) -> Array:
    keys = [np.imag(a), np.real(a), np.isnan(np.imag(a)), np.isnan(np.real(a))] if a.dtype.kind == "c" else [a]
    dtype = dtypes.common(dtypes.inexact(a.dtype), dtypes.complex64)
    return cast(np.take_along_axis(a, lexsort(keys), -1), dtype)


@composes(np.argpartition)
def argpartition(a: Array, kth: Any, axis: int | None = -1) -> Array:
    """A full sort, which is one of the orders that NumPy allows."""
    a, axis = axis_or_flat("partition", a, axis)
    for k in as_integers("partition", "kth", known(kth)):
        if a.size and not -a.shape[axis] <= k < a.shape[axis]:
            raise ValueError(f"partition: kth={k} is out of range for {a.shape[axis]} elements")
    return argsort(a, axis)


@composes(np.partition)
def partition(a: Array, kth: Any, axis: int | None = -1) -> Array:
    return np.take_along_axis(a, argpartition(a, kth, axis), axis)
