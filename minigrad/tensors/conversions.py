"""How a tensor's value leaves minigrad: as text, as Python numbers or as an array."""

import sys
from typing import Any

import numpy as np

from ..autograd.modes import RECORDING, STRICT_EXPORTS
from ..autograd.tape import Edge
from ..autograd.trace import TRACE, is_staged
from ..core import dtypes
from ..core.cpython import frame_at
from ..core.devices import CPU, device_of, is_array, make_current, on_device, to_host
from ..core.dtypes import DTypeLike
from ..core.errors import user_line, warn
from ..core.lazy import Lazy, has_elements
from ..core.op import Array, Operand, Symbol
from ..core.quantized import codes_of, no_arithmetic
from ..core.safeguards import read_only
from ..core.threads import QUEUE, exclusively
from ..ops.base import dlpack
from ..ops.base.numpy_api import call_instead
from . import views
from .methods import Methods
from .spellings import TensorT


def _asks_for_arrays(function: Any, args: tuple[Any, ...]) -> bool:
    """Whether this call is how a library turns its arguments into arrays: SciPy's for C code, matplotlib's for bars."""
    return function in (np.atleast_1d, np.atleast_2d) or (
        function is np.broadcast_arrays and any(x is None for x in args)
    )


def _is_in_sparse_product() -> bool:
    """Whether `sparse @ tensor` asks for an array. SciPy leaves the product to us only if it gets a 0-d object."""
    asking = frame_at(1).f_back
    caller = asking and asking.f_back
    return bool(caller and caller.f_code.co_qualname == "_spbase.__matmul__")


class Conversions(Methods[TensorT]):
    __slots__ = ()
    _data: Array
    _edge: Edge | None
    _lost: dict[int, views.LostWrite] | None
    _is_state: bool

    def _content(self) -> Array:
        """What the tensor holds, which nothing changes while the caller has it."""
        if self._lost:
            views.report(self)
        array = self._data  # taken first: a step that begins later sees the reference, and leaves the array alone
        return exclusively(getattr, self, "_data") if self._is_state and QUEUE else array

    def _value(self) -> Array:
        """The tensor's array, computed now if it was lazy."""
        array = self._content()
        return array.force() if isinstance(array, Lazy) else array

    def _read(self) -> Array:
        """What an op computes with: the tensor's array, or the current trace's placeholder for it."""
        if (trace := TRACE.get()) is None:
            is_plain = type(array := self._data) is np.ndarray and not (self._lost or self._is_state)
            return array if is_plain else self._value()
        self._content()
        return trace.read(self)

    def _shown(self) -> Array:
        if trace := TRACE.get():
            trace.note_effect(f"it formats a tensor at {user_line()}")
        return dual.primal._shown() if (dual := self._dual()) else self._value()

    def _dual(self) -> Any:
        return self._data if isinstance(self._data, Operand) and self._data._is_dual else None

    def __repr__(self) -> str:
        if isinstance(data := self._shown(), Symbol):
            return f"{type(self).__name__}({data})"
        notes = "" if self.dtype in dtypes.PYTHON_DEFAULTS.values() and data.size else f", dtype={self.dtype}"
        notes = (f", shape={self.shape}" if not data.size and data.ndim > 1 else "") + notes
        notes += "" if (device := device_of(data)) == CPU else f", device={device!r}"
        notes += ", requires_grad=True" if self._edge else ""
        name = type(self).__name__
        data = codes_of(to_host(data)) if is_array(data) else data
        content = np.array2string(data, separator=", ", prefix=name + "(") if is_array(data) else repr(data)
        return f"{name}({content}{notes})"

    def __format__(self, spec: str) -> str:
        if dual := self._dual():
            return format(dual.primal, spec)
        is_number = not self.shape or (spec and self._data.size == 1)
        return format(codes_of(self._shown()).item() if is_number and has_elements(self._data) else str(self), spec)

    def _export(self, how: str) -> Array:
        if trace := TRACE.get():
            if dual := self._dual():
                self._content()
                return dual.primal._export(how)
            self._content()
            trace.escape(self, how)
        data = self._value()
        return data._export(how) if isinstance(data, Symbol) else data

    def _is_recorded(self) -> bool:
        if dual := self._dual():
            return not dual.level.is_stopped()
        return self._edge is not None and self._edge[0].inputs is not None and RECORDING.get()

    def _scalar(self, how: str) -> Any:
        if getattr(self.dtype, "qparams", None) and how != ".item()":
            raise no_arithmetic(self.dtype)
        if isinstance(self._data, Symbol):
            self._export(how)  # that it has no value matters more than its size
        if self._data.size != 1:
            hint = ".any() or .all()" if how.startswith("branch") else "a reduction or an index"
            raise ValueError(f"{how} needs one element, but the shape is {self.shape}; use {hint}")
        return codes_of(self._export(how)).item()

    def numpy(self) -> np.ndarray[Any, Any]:
        """The value as a read-only array: without a copy, unless it is on a GPU."""
        array: np.ndarray[Any, Any] = read_only(codes_of(to_host(self._export(".numpy()"))))
        return array

    def item(self) -> Any:
        """The one element, as a Python number."""
        return self._scalar(".item()")

    def tolist(self) -> Any:
        """The elements as nested lists of Python numbers."""
        return codes_of(self._export(".tolist()")).tolist()

    def __array__(self, dtype: DTypeLike = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if "scipy.sparse" in sys.modules and _is_in_sparse_product():
            return np.empty((), object)
        self._check_unrecorded()
        return np.array(self.numpy(), dtype, copy=copy)

    def _check_unrecorded(self) -> None:
        if self._is_recorded():
            raise TypeError("converting this tensor to an array would drop its gradient; to do so, use t.numpy()")

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if _asks_for_arrays(function, args) and all(x._is_plain() for x in args if isinstance(x, Conversions)):
            return function(*[np.array(x) if isinstance(x, Conversions) else x for x in args], **kwargs)
        return call_instead(function, args, kwargs)

    def _is_plain(self) -> bool:
        """Whether converting this tensor to an array would lose nothing."""
        return isinstance(self._data, np.ndarray | Lazy) and not self._is_recorded() and not is_staged()

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        options = {"stream": stream, "max_version": max_version, "dl_device": dl_device}
        if self._lost:  # after a `TypeError`, a caller that gave a version tries again without, and must fail again
            views.report(self, keep=max_version is not None)
        if copy is False:
            raise BufferError("a tensor is a value, so DLPack export copies it; leave out copy=False")
        if not on_device(self._data):
            return dlpack.exported(np.array(self), **options)
        self._check_unrecorded()
        return dlpack.exported(make_current([self._export("DLPack export")]).copy(), **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._data.__dlpack_device__() if on_device(self._data) else (1, 0)

    def __bool__(self) -> bool:
        return bool(self._scalar("branching on a tensor"))

    def __int__(self) -> int:
        return int(self._scalar("int()"))

    def __float__(self) -> float:
        if self._is_recorded():
            if STRICT_EXPORTS.get() or frame_at(1).f_globals.get("__name__", "").startswith("scipy."):
                raise TypeError("float() of this tensor would drop its gradient; to do so, use .item()")
            warn("float() of this tensor drops its gradient; to do so, use .item()")
        return float(self._scalar("float()"))

    def __complex__(self) -> complex:
        return complex(float(self) if self._edge else self._scalar("complex()"))

    def __index__(self) -> int:
        if self._data.ndim or not dtypes.is_integer(self.dtype):
            raise TypeError(f"only a 0-d integer tensor is an integer, not {self.dtype} of shape {self.shape}")
        return int(self._scalar("using a tensor as a Python integer"))
