"""The tensors of a state dict."""

from typing import Any

from ..autograd.trace import TRACE
from ..core.devices import is_array
from ..core.dtypes import DTypeLike
from ..ops.base.operands import detach
from .tensor import Tensor
from .views import as_view


class Snapshot(Tensor):
    """A tensor of a state dict. It refuses writes, which in PyTorch would reach the model and here would not."""

    __slots__ = ()

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        if isinstance(data, Tensor):  # a write to a row of this would reach that in PyTorch
            as_view(self, detach, [data])

    def _check_writable(self) -> None:
        raise TypeError(
            "a state dict is a snapshot, so a write to its tensors would reach nothing; "
            "replace the entry and call load_state_dict, or take a .copy()"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor, *super().__reduce__()[1:]


def copy_beside(param: Tensor, value: Any, dtype: DTypeLike = None) -> Tensor:
    """A copy of `value` on the device of `param`."""
    return in_c_order(Tensor(value, dtype, device=param.device))


def in_c_order(tensor: Tensor) -> Tensor:
    """Make a long-lived tensor contiguous. `jit` would copy a transpose or a broadcast on every call."""
    if TRACE.get() is None and is_array(tensor._data) and not tensor._data.flags.c_contiguous:
        tensor._data = tensor._data.copy(order="C")
    return tensor
