"""What the tape keeps of an op's inputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core import dtypes
from ..core.devices import DEVICE_ARRAYS
from ..core.op import Array, Op, Spec
from ..ops.base.broadcasts import LARGE, keeping_broadcast


def pins_large_base(view: Array) -> bool:
    """Whether keeping this view would keep far more alive, and force a copy of all that at its next write."""
    base = view.base
    return type(base) is np.ndarray and base.size > LARGE and base.size > 8 * view.size


def to_save(op: Op, inputs: Sequence[Any], arrays: list[Array], may_copy_views: bool) -> list[Any]:
    """What the tape keeps of the inputs."""
    saved = []
    for given, array in zip(inputs, arrays):
        if isinstance(array, np.ndarray) or type(array) in DEVICE_ARRAYS:
            if not op._reads_inputs and dtypes.is_float(array.dtype):
                array = Spec(array.shape, array.dtype)
            elif given is array or (may_copy_views and pins_large_base(array)):  # the user may change theirs
                array = keeping_broadcast(lambda part: part.copy(order="K"), array)
        saved.append(array)
    return saved
