"""Computing on a large broadcast (an array with strides of 0) without materializing it."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from ...core.dtypes import DType
from ...core.op import Array, Shape

# Below this many elements, computing on a broadcast in full is faster than collapsing it first.
LARGE = 1 << 14
# Beyond this many, working memory matters more than a few calls.
HUGE = 1 << 24


def collapsed(x: Array) -> Array:
    """The elements that a broadcast repeats, as a view with size 1 along the repeated axes."""
    if 0 not in x.strides:
        return x
    return x[tuple([slice(None) if stride else slice(1) for stride in x.strides])]


def broadcast(x: Array, shape: Shape) -> Array:
    """`np.broadcast_to`, which takes several times as long to find the strides."""
    if type(x) is not np.ndarray or x.dtype.char not in "fd" or not (0 < x.size <= LARGE and x.flags.c_contiguous):
        return np.broadcast_to(x, shape)
    view = np.ndarray(shape, x.dtype, x, 0, _strides(x.shape, shape, x.dtype))
    view.setflags(write=False)
    return view


@lru_cache(256)
def _strides(source: Shape, shape: Shape, dtype: DType) -> Shape:
    return np.broadcast_to(np.empty(source, dtype), shape).strides


def stretched(part: Array, shape: Shape) -> Array:
    """`part` broadcast to `shape`, which undoes `collapsed`. An array of that shape is returned as it is."""
    return part if part.shape == shape else np.broadcast_to(part, shape)


def repeats(x: Array) -> bool:
    """Whether this array is a broadcast, and holds fewer elements than it stands for."""
    return 0 in x.strides and bool(collapsed(x).size < x.size)


def is_huge(x: Array) -> bool:
    """Whether `x` has more than `HUGE` elements. False for a dynamic size, which a comparison would specialize."""
    return isinstance(size := x.size, int) and size > HUGE


def keeping_broadcast(function: Callable[[Array], Array], x: Array) -> Array:
    """An elementwise `function` of `x`, computed once for each element that a large broadcast repeats."""
    return stretched(function(collapsed(x)), x.shape) if x.size > LARGE else function(x)
