"""What the tape saves of an op's inputs for the backward pass."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ..core import dtypes
from ..core.devices import DEVICE_ARRAYS
from ..core.lazy import Lazy
from ..core.op import Array, Op, Spec
from ..ops.base.broadcasts import LARGE, keeping_broadcast

_spec = lru_cache(1024)(Spec)  # three times as quick as making one


def pins_large_base(view: Array) -> bool:
    """Whether saving this view would keep a far larger array alive, and force a copy of that at its next write."""
    base = view.base
    return type(base) is np.ndarray and base.size > LARGE and base.size > 8 * view.size


def specs_of(arrays: list[Array]) -> list[Any]:
    """`to_save` for a rule that reads no data, given only NumPy's scalars and the arrays of tensors."""
    saved = []
    for x in arrays:
        saved.append(_spec(x.shape, x.dtype) if type(x) is np.ndarray and dtypes.is_differentiable(x.dtype) else x)
    return saved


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
