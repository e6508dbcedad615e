"""Quick looks at the values of an array on the host, by which an op takes a short way where nothing is extreme."""

import math

import numpy as np

from ...core.op import Array
from .broadcasts import HUGE, LARGE

# On a small array, `argmax` takes a third of the time of `max`. Both stop at a NaN, as `argmin` and `min` do.


def is_free_of_nan(x: Array) -> bool:
    """Whether `x` is seen to have no NaN. A tensor or an array on a GPU may have one, as may a huge broadcast."""
    if type(x) is not np.ndarray:
        return isinstance(x, np.generic) and bool(x == x)
    if x.dtype.char not in "fd" or not x.size:
        return x.size <= HUGE and not np.count_nonzero(x != x)
    if x.size > HUGE and 0 in x.strides:
        return False
    return not math.isnan(x.item(x.argmax()) if x.size <= LARGE else x.max())


def is_between(low: float, x: Array, high: float) -> bool:
    """Whether all elements of a real array lie strictly between two bounds, which a NaN does not."""
    if x.size > LARGE:
        return bool(low < x.min() and x.max() < high)
    return not x.size or (low < x.item(x.argmin()) and x.item(x.argmax()) < high)
