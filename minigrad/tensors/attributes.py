"""A tensor's shape, type and device, and in a graph its name."""

import math
from functools import lru_cache
from operator import attrgetter
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from ..core.devices import CPU, Device, device_of
from ..core.dtypes import DType
from ..core.op import Array, Operand, Shape, Symbol
from ..core.quantized import QParams, coded_type
from ..core.sizes import Size, size_along

_CPU = Device(CPU)


class Count(int):
    """A tensor's `size`: NumPy's number of elements, which can also be called as PyTorch's method."""

    shape_counted: Shape

    @overload
    def __call__(self, dim: None = None) -> Shape: ...
    @overload
    def __call__(self, dim: int) -> int: ...
    def __call__(self, dim: int | None = None) -> Any:
        return size_along(self.shape_counted, dim)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        # NumPy takes a subclass of `int` for int64, which would turn float32 into float64.
        return getattr(ufunc, method)(*[int(x) if type(x) is Count else x for x in inputs], **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def _count(shape: Shape) -> Any:
    number: Any = math.prod(shape)
    count = Size(number.expression, number.scope) if type(number) is Size else Count(number)
    count.shape_counted = shape
    return count


_known_count = lru_cache(1024)(_count)  # not for dynamic sizes, which cannot be compared


class Attributes(Operand):
    __slots__ = ()
    _data: Array

    if TYPE_CHECKING:

        @property
        def ndim(self) -> int: ...

    else:  # every op reads these, and `attrgetter` needs no Python frame
        shape = property(attrgetter("_data.shape"), doc="The size along each axis.")
        ndim = property(attrgetter("_data.ndim"), doc="The number of axes.")

    @property
    def size(self) -> Count:
        """The number of elements. As in PyTorch, `x.size(0)` is the size along an axis, and `x.size()` the shape."""
        data = self._data
        return (_known_count if type(data) is np.ndarray else _count)(data.shape)  # type: ignore[no-any-return]

    @property
    def dtype(self) -> DType:
        """The type of the elements: a NumPy dtype, or a low-bit or quantized type."""
        dtype = self._data.dtype
        return dtype if dtype.names is None else coded_type(dtype)  # type: ignore[return-value]

    @property
    def qparams(self) -> QParams | None:
        """The `scale` and `zero_point` of a quantized tensor; `None` for any other."""
        return getattr(self.dtype, "qparams", None)

    @property
    def name(self) -> str:
        """What a symbolic tensor is called in its graph. Can be assigned."""
        if isinstance(self._data, Symbol):
            return self._data.name
        if "name" not in getattr(self, "__dict__", ()):
            raise AttributeError("only the symbolic tensors of a graph have a .name")
        return str(vars(self)["name"])

    @name.setter
    def name(self, name: str) -> None:
        if isinstance(self._data, Symbol):
            self._data._rename(name)
        else:
            self.__dict__["name"] = name  # a parameter takes any attribute

    @property
    def device(self) -> Device:
        """Where the elements are: "cpu", or a GPU such as "cuda:0"."""
        return _CPU if type(self._data) is np.ndarray else Device(device_of(self._data))
