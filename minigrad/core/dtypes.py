"""Number types: which ones exist, the defaults, and type promotion."""

from functools import cache
from typing import Any, TypeAlias

import numpy as np

from .quantized import coded_type, no_arithmetic

DType: TypeAlias = np.dtype[Any]
DTypeLike: TypeAlias = Any

bool_: DType = np.dtype(np.bool_)
int64: DType = np.dtype(np.int64)
uint64: DType = np.dtype(np.uint64)
float32: DType = np.dtype(np.float32)
float64: DType = np.dtype(np.float64)
complex64: DType = np.dtype(np.complex64)

# The types of Python's numbers, in the order of their ranks. `set_default_dtype` changes the last two.
PYTHON_DEFAULTS: dict[Any, DType] = {bool: bool_, int: int64, float: float32, complex: complex64}
_RANKS = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}


def default_float() -> DType:
    return PYTHON_DEFAULTS[float]


def set_default_dtype(dtype: DTypeLike) -> None:
    """Make float32 or float64 the type of Python's floats, of new tensors and layers, and of quotients of integers.

    It holds for the whole process, and complex numbers follow it. Tensors that exist keep their types.
    """
    if dtype is None or (given := as_dtype(dtype)) not in (float32, float64):
        raise TypeError(f"set_default_dtype takes float32 or float64, not {dtype}; for 16 bits, use mg.autocast")
    real = float32 if given == float32 else float64  # the one instance, which `jit` compares
    PYTHON_DEFAULTS.update({float: real, complex: np.promote_types(real, complex64)})
    inexact.cache_clear()


def as_dtype(dtype: DTypeLike, *, coded: bool = False) -> DType:
    """`dtype` as a NumPy dtype in native byte order. A low-bit or quantized type is allowed only with `coded`."""
    if special := coded_type(dtype):
        if not coded:
            raise TypeError(f"{special} cannot be used here; make a tensor of numbers and convert it with .astype()")
        tagged: DType = special.tagged
        return tagged
    if isinstance(dtype, int):
        raise TypeError(
            f"{dtype} is not a data type; give a shape as one tuple, and options such as keepdims by name. "
            "PyTorch's Tensor(2, 3) is mg.zeros(2, 3)"
        )
    result: DType = bfloat16() if isinstance(dtype, str) and dtype == "bfloat16" else np.dtype(dtype)
    if kind(result) not in _RANKS:
        raise TypeError(f"tensors hold booleans and numbers, not dtype {result}")
    return result if result.isnative else result.newbyteorder("=")


def bfloat16() -> DType:
    import ml_dtypes  # on first use, since it slows the import

    dtype: DType = np.dtype(ml_dtypes.bfloat16)
    return dtype


@cache
def kind(dtype: DType) -> str:
    """NumPy's `dtype.kind`, but "f" for bfloat16 too."""
    return "f" if dtype.name == "bfloat16" else dtype.kind


@cache
def is_float(dtype: DType) -> bool:
    return kind(dtype) == "f"


@cache
def is_differentiable(dtype: DType) -> bool:
    """Whether values of this type can have a gradient."""
    return kind(dtype) in "fc"


def is_integer(dtype: DType) -> bool:
    return kind(dtype) in "iu"


def _arithmetic_kind(dtype: DType) -> str:
    if coded_type(dtype):
        raise no_arithmetic(dtype)
    return kind(dtype)


@cache
def rank(dtype: DType) -> int:
    """The place of `dtype` in the order bool < integer < float < complex."""
    return _RANKS[_arithmetic_kind(dtype)]


@cache
def inexact(dtype: DType) -> DType:
    """The type of a quotient, mean or square root of `dtype`."""
    return dtype if kind(dtype) in "fc" else default_float()


@cache
def real_type(dtype: DType) -> DType:
    """The type of the parts of a complex type; any other is its own."""
    return np.empty(0, dtype).real.dtype


@cache
def widened(dtype: DType) -> DType:
    """The accumulation type: float32 for 16-bit floats, and any other type itself."""
    return float32 if _arithmetic_kind(dtype) == "f" and dtype.itemsize < 4 else dtype


@cache
def summed(dtype: DType) -> DType:
    """The type of a sum or product: booleans and small integers become 64 bits wide."""
    return {"b": int64, "i": int64, "u": uint64}.get(_arithmetic_kind(dtype), dtype)


@cache
def common(a: DType, b: DType) -> DType:
    """The promoted type of `a` and `b`. Unlike in NumPy, an integer never widens a float."""
    if coded_type(a) == coded_type(b) and (a == b or coded_type(a)):
        return a
    low, high = sorted((a, b), key=rank)
    if rank(low) < rank(float32) <= rank(high):
        return high
    return np.promote_types(widened(a), widened(b))
