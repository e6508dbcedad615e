"""A tensor's shape, type and device, and in a graph its name."""

from operator import attrgetter
from typing import TYPE_CHECKING

from ..core.devices import device_of
from ..core.dtypes import DType
from ..core.op import Array, Operand, Symbol
from ..core.quantized import QParams, coded_type
from .spellings import Spellings


class Attributes(Operand, Spellings):
    __slots__ = ()
    _data: Array

    if TYPE_CHECKING:

        @property
        def ndim(self) -> int: ...
        @property
        def size(self) -> int: ...

    else:  # every op reads these, and `attrgetter` needs no Python frame
        shape = property(attrgetter("_data.shape"), doc="The size along each axis.")
        ndim = property(attrgetter("_data.ndim"), doc="The number of axes.")
        size = property(attrgetter("_data.size"), doc="The number of elements.")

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
    def device(self) -> str:
        """Where the elements are: "cpu", or a GPU such as "cuda:0"."""
        return device_of(self._data)
