"""Where tensors live: on the host in NumPy, or on a GPU in CuPy, which is imported only when it is asked for.

CuPy's arrays take part in NumPy's dispatch, so ops call NumPy's functions on them. They do not mix with arrays on
the host, and CuPy computes on its current device, wherever the arrays are.
"""

import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from typing import Any

import numpy as np

CPU = "cpu"
# CuPy's array class, once that is in use. While this is empty, the hot paths skip all device checks.
DEVICE_ARRAYS: set[type] = set()
_INSTALL = "a GPU needs an NVIDIA driver and CuPy 14 or later; for CUDA 12, pip install 'cupy-cuda12x[ctk]>=14'"


def cupy() -> Any:
    try:
        module = import_module("cupy")
    except ImportError as error:
        raise RuntimeError(f"CuPy cannot be imported ({error}); {_INSTALL}") from error
    if module.ndarray not in DEVICE_ARRAYS:
        if int(module.__version__.split(".")[0]) < 14:  # before that, it promoted types as NumPy 1 did
            raise RuntimeError(f"CuPy {module.__version__} is too old; {_INSTALL}")
        DEVICE_ARRAYS.add(module.ndarray)
    return module


def _count_gpus() -> int:
    runtime = cupy().cuda.runtime
    try:
        return int(runtime.getDeviceCount())
    except RuntimeError as error:
        raise RuntimeError(f"CuPy finds no GPU ({error}); {_INSTALL}") from error


def as_device(device: str) -> str:
    """The full name of an available device: "cpu", or such as "cuda:0"."""
    if not isinstance(device, str) or "float" in device:
        raise TypeError(f"a device is a name such as 'cpu', not {device!r}; for another type, use .astype(dtype)")
    if device == CPU:
        return CPU
    if device == "auto":
        try:
            return as_device("cuda")
        except RuntimeError:
            return CPU
    if not (match := re.fullmatch(r"cuda(?::(\d+))?", device)):
        raise ValueError(f"a device is 'cpu', 'cuda', 'cuda:1' and so on, or 'auto', not {device!r}")
    if (number := int(match[1] or 0)) >= (count := _count_gpus()):
        raise RuntimeError(f"there is no device {device!r}: CuPy finds {count} GPUs, which count from 0")
    return f"cuda:{number}"


class Device(str):
    """The name of a device, such as "cpu" or "cuda:0". Any string serves as well."""

    __slots__ = ()

    def __new__(cls, type: str, index: int | None = None) -> "Device":
        return super().__new__(cls, type if index is None else f"{type}:{index}")

    @property
    def type(self) -> str:
        """The name without its number."""
        return self.partition(":")[0]


def device_and_dtype(target: Any, dtype: Any) -> tuple[Any, Any]:
    """What `to(target, dtype)` asks for, where the target is a device, a type or a tensor. Either may be `None`."""
    if target is None or (isinstance(target, str) and target not in np.sctypeDict and target != "bfloat16"):
        return target, dtype
    if hasattr(target, "device") and not isinstance(target, type):
        return device_of(target), target.dtype if dtype is None else dtype
    if isinstance(target, int):
        return f"cuda:{target}", dtype
    if dtype is not None:
        raise TypeError(f"to takes one type, but got {target!r} and {dtype!r}")
    return None, target


def on_device(x: Any) -> bool:
    """Whether `x` is an array that is not on the host."""
    return type(x) in DEVICE_ARRAYS


def is_array(x: Any) -> bool:
    """Whether `x` is a real array, on the host or not."""
    return isinstance(x, np.ndarray) or type(x) in DEVICE_ARRAYS


def device_of(x: Any) -> str:
    """The name of the device that an array, a tensor or a graph value is on."""
    return f"cuda:{x.device.id}" if type(x) in DEVICE_ARRAYS else getattr(x, "device", CPU)


def mixed(name: str, first: str, second: str) -> ValueError:
    return ValueError(f"{name}: the tensors are on different devices, {first} and {second}; move one with .to(device)")


def make_current(values: Iterable[Any]) -> Any:
    """Make the device of the first CuPy array in `values` the current one. Returns that array, or `None`."""
    for x in values:
        if type(x) in DEVICE_ARRAYS:
            x.device.use()
            return x
    return None


def library(device: str) -> Any:
    """NumPy, or CuPy with `device` as its current one."""
    if device == CPU:
        return np
    module = cupy()
    module.cuda.Device(int(device.removeprefix("cuda:"))).use()
    return module


def to_host(x: Any) -> Any:
    return x.get() if on_device(x) else x


def to_device(x: Any, device: str) -> Any:
    """The array `x` on `device`, copied unless it is there."""
    if device == CPU:
        return to_host(x)
    if x.dtype.names:
        raise no_codes(device)
    if not on_device(x):
        return library(device).asarray(x)
    if device_of(x) == device:
        return x
    # No stream orders the work of two GPUs, and CuPy copies between them only what is contiguous.
    source = library(device_of(x)).asarray(x, order="C")
    source.device.synchronize()
    moved = library(device).asarray(source)
    moved.device.synchronize()
    return moved


def no_codes(device: str) -> ValueError:
    return ValueError(f"low-bit and quantized tensors cannot be on {device}; keep them on the CPU, or use .astype()")


def adopted(data: Any) -> Any:
    """Another library's GPU array as a CuPy array, without a copy."""
    module = cupy()
    return data if type(data) is module.ndarray else module.from_dlpack(data)


def beside(like: Any, x: Any) -> Any:
    """`x`, moved to the GPU of `like` if it is an array on the host. Scalars need no transfer."""
    return to_device(x, device_of(like)) if on_device(like) and isinstance(x, np.ndarray) else x


def together(values: Sequence[Any]) -> list[Any]:
    """`values`, with the host's arrays among them moved to the device of the others, which becomes the current one."""
    like = make_current(values)
    return [beside(like, x) for x in values]


def ufunc_at(ufunc: np.ufunc, out: Any, index: Any, values: Any) -> None:
    """`ufunc.at` for `np.add` and `np.maximum`. NumPy's dispatch to CuPy would refuse a tuple as the index."""
    if not on_device(out):
        ufunc.at(out, index, values)
    elif out.dtype.kind == "c":  # CuPy has no atomic ops for these
        before, imag, lost = out.real.copy(), values.imag, out.real.dtype.type(-np.inf)
        ufunc_at(ufunc, out.real, index, values.real)
        if ufunc is np.maximum:  # the imaginary parts only break ties
            out.imag[...] = np.where(before < out.real, lost, out.imag)
            imag = np.where(values.real < out.real[index], lost, imag)
        ufunc_at(ufunc, out.imag, index, imag)
    elif out.dtype.kind == "f" and ufunc is np.maximum:  # CuPy's drops NaN, and rounds float64 to float32
        nan, bits = out.dtype.type(np.nan), f"i{out.itemsize}"
        ranks, new = [_ordered(np.where(np.isnan(x), nan, x).view(bits)) for x in (out, values)]
        ufunc_at(ufunc, ranks, index, new)
        out[...] = _ordered(ranks).view(out.dtype)
    else:
        getattr(cupy(), ufunc.__name__).at(out, index, values)


def _ordered(bits: Any) -> Any:
    """The bits of floats as integers in the same order, with NaN last; and back again."""
    return np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def full_beside(like: Any, shape: Any, value: Any, dtype: Any = None) -> Any:
    """`np.full_like` for a shape that may be `()`, which CuPy would take for none."""
    if on_device(like):
        return library(device_of(like)).full(shape, value, like.dtype if dtype is None else dtype)
    return np.full_like(like, value, dtype, shape=shape)


def linalg_errors(x: Any) -> AbstractContextManager[Any]:
    """A context in which CuPy raises for a singular matrix, instead of returning garbage."""
    return import_module("cupyx").errstate(linalg="raise") if on_device(x) else nullcontext()


_deferred = threading.local()  # not a context variable, since each op runs in a context of its own


def any_fault(wrong: Any) -> bool:
    """Whether any element of `wrong` is true. Under `faults_into`, a GPU sets a flag instead and this is false."""
    if type(wrong) in DEVICE_ARRAYS and (flag := getattr(_deferred, "flag", None)) is not None:
        flag |= wrong.any()
        return False
    return bool(wrong.any())


@contextmanager
def faults_into(flag: Any) -> Iterator[None]:
    """Have checks set a flag on the device instead of raising, which would have to synchronize with it."""
    _deferred.flag = flag
    try:
        yield
    finally:
        _deferred.flag = None
