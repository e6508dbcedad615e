"""`F.pad` as layers."""

from typing import Any, ClassVar

from ..ops.base.axes import ShapeLike, as_integers
from ..tensors.tensor import Tensor
from .module import Module
from .resampling import pad
from .spatial import spatial_input


class _Pad(Module):
    """`padding` is one width for all sides, or as in `F.pad`, two for each axis from the last."""

    _rank: ClassVar[int]
    _mode: ClassVar[str] = "constant"

    def __init__(self, padding: ShapeLike) -> None:
        super().__init__()
        widths = as_integers(type(self).__name__, "padding", padding)
        self.padding = widths * (2 * self._rank) if len(widths) == 1 else widths
        if len(self.padding) % 2 or (self._mode != "constant" and len(self.padding) != 2 * self._rank):
            raise ValueError(f"{type(self).__name__}: padding must be one integer or {2 * self._rank}, not {padding}")

    def forward(self, input: Any) -> Tensor:
        return pad(spatial_input(type(self).__name__, input, self._rank), self.padding, self._mode)

    def extra_repr(self) -> str:
        return str(self.padding)


class _ZeroPad(_Pad):
    value: float = 0.0

    def forward(self, input: Any) -> Tensor:
        return pad(input, self.padding, value=self.value)


class _ConstantPad(_ZeroPad):
    def __init__(self, padding: ShapeLike, value: float) -> None:
        super().__init__(padding)
        self.value = value

    def extra_repr(self) -> str:
        return f"padding={self.padding}, value={self.value}"


class ZeroPad1d(_ZeroPad):
    """Pads the last axis with zeros."""

    _rank = 1


class ZeroPad2d(_ZeroPad):
    """Pads the last two axes with zeros."""

    _rank = 2


class ZeroPad3d(_ZeroPad):
    """Pads the last three axes with zeros."""

    _rank = 3


class ConstantPad1d(_ConstantPad):
    """Pads the last axis with `value`."""

    _rank = 1


class ConstantPad2d(_ConstantPad):
    """Pads the last two axes with `value`."""

    _rank = 2


class ConstantPad3d(_ConstantPad):
    """Pads the last three axes with `value`."""

    _rank = 3


class ReflectionPad1d(_Pad):
    """Pads the last axis with a mirror image, without the edge itself."""

    _rank, _mode = 1, "reflect"


class ReflectionPad2d(_Pad):
    """Pads the last two axes with a mirror image, without the edge itself."""

    _rank, _mode = 2, "reflect"


class ReflectionPad3d(_Pad):
    """Pads the last three axes with a mirror image, without the edge itself."""

    _rank, _mode = 3, "reflect"


class ReplicationPad1d(_Pad):
    """Pads the last axis with copies of the edge."""

    _rank, _mode = 1, "replicate"


class ReplicationPad2d(_Pad):
    """Pads the last two axes with copies of the edge."""

    _rank, _mode = 2, "replicate"


class ReplicationPad3d(_Pad):
    """Pads the last three axes with copies of the edge."""

    _rank, _mode = 3, "replicate"


class CircularPad1d(_Pad):
    """Pads the last axis with the other end."""

    _rank, _mode = 1, "circular"


class CircularPad2d(_Pad):
    """Pads the last two axes with the other end."""

    _rank, _mode = 2, "circular"


class CircularPad3d(_Pad):
    """Pads the last three axes with the other end."""

    _rank, _mode = 3, "circular"
