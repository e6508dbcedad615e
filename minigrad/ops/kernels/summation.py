"""Long sums of arrays, accurately and fast. NumPy adds pairwise along contiguous memory, but elsewhere one by one."""

import numpy as np

from ...core import dtypes
from ...core.op import Array
from ..base.broadcasts import LARGE

_DEPTH = 32  # so few float32 terms can be added one by one


def memory_order(x: Array) -> list[int]:
    """The axes, from the one with the longest stride."""
    return list(range(x.ndim)) if x.flags.c_contiguous else sorted(range(x.ndim), key=lambda axis: -x.strides[axis])


def long_sum(x: Array, axes: tuple[int, ...]) -> Array:
    """The sum of floats of up to 32 bits, in float32 or float64."""
    if x.dtype == dtypes.float32:
        order = memory_order(x)
        if tuple(sorted(order[-len(axes) :])) == axes and x.transpose(order).flags.c_contiguous:
            return x.sum(axes)
        if axes[0] == 0 and x.size > LARGE and x.flags.c_contiguous:  # float64 is slow, so it gets fewer terms
            leading = sum([place == axis for place, axis in enumerate(axes)])
            x = _fewer_rows(x.reshape(-1, *x.shape[leading:]))
            axes = tuple([axis - leading + 1 for axis in axes[leading - 1 :]])
    return x.sum(axes, dtypes.float64)


def _fewer_rows(rows: Array) -> Array:
    """Partial sums of up to `_DEPTH` rows each, which have the same total."""
    depth = min(len(rows), _DEPTH)
    whole = len(rows) - len(rows) % depth
    sums = rows[:whole].reshape(depth, -1, *rows.shape[1:]).sum(0)
    return sums if whole == len(rows) else np.concatenate([sums, rows[whole:]])
