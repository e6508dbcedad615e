"""What the tape saves of an op's inputs for the backward pass."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core import dtypes
from ..core.devices import DEVICE_ARRAYS
from ..core.lazy import Lazy
from ..core.op import Array, Op, Spec
from ..ops.base.broadcasts import LARGE, keeping_broadcast


def pins_large_base(view: Array) -> bool:
    """Whether saving this view would keep a far larger array alive, and force a copy of that at its next write."""
    base = view.base
    return type(base) is np.ndarray and base.size > LARGE and base.size > 8 * view.size


def to_save(op: Op, inputs: Sequence[Any], arrays: list[Array], may_copy_views: bool) -> list[Any]:
    """The inputs as the tape saves them: a `Spec` if the rule reads no data, and a copy of a user's own array."""
    saved = []
    for given, array in zip(inputs, arrays):
        if isinstance(array, (np.ndarray, Lazy)) or type(array) in DEVICE_ARRAYS:
            if not op._reads_inputs and dtypes.is_differentiable(array.dtype):
                array = Spec(array.shape, array.dtype)
            elif given is array or (may_copy_views and pins_large_base(array)):  # the user may change theirs
                array = keeping_broadcast(lambda part: part.copy(order="K"), array)
        saved.append(array)
    return saved
