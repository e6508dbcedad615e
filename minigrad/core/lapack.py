"""The LAPACK and BLAS that NumPy was built with, as C functions. Each has a fallback, for where it is not found.

Native code calls the inner loops of NumPy's gufuncs on its own buffers, without the GIL.
"""

import ctypes
from contextlib import suppress
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from . import cpython

_GUFUNCS: Any = getattr(np.linalg, "_umath_linalg", None)
_ROW_MAJOR, _AS_IT_IS, _TRANSPOSED, _UPPER, _LOWER, _NOT_UNIT, _LEFT = 101, 111, 112, 121, 122, 131, 141  # of CBLAS


class _Ufunc(ctypes.Structure):
    """What follows the header in a `PyUFuncObject`. It is part of NumPy's binary interface."""

    _fields_ = (
        *[(name, ctypes.c_int) for name in ("nin", "nout", "nargs", "identity")],
        *[(name, ctypes.POINTER(ctypes.c_void_p)) for name in ("functions", "data")],
        ("ntypes", ctypes.c_int),
    )


def inner_loop(name: str, signature: str) -> int:
    """The address of a gufunc's loop for float64; 0 if this NumPy has none of that name and signature."""
    gufunc = getattr(_GUFUNCS, name, None)
    if not (isinstance(gufunc, np.ufunc) and gufunc.signature == signature and cpython.CAN_READ_ARRAYS):
        return 0
    fields, types = _Ufunc.from_address(id(gufunc) + cpython.ARRAY_DATA), f"{'d' * gufunc.nin}->{'d' * gufunc.nout}"
    if (fields.nargs, fields.ntypes) != (gufunc.nargs, gufunc.ntypes) or types not in gufunc.types:
        return 0
    return fields.functions[gufunc.types.index(types)] or 0


@cache
def _openblas(name: str) -> Any:
    """A function of NumPy's OpenBLAS, whose builds have various affixes; `None` with another BLAS."""
    # Windows does not look for a symbol in the libraries that another has loaded.
    bundled = (Path(np.__file__).parents[1] / "numpy.libs").glob("*openblas*.dll")
    for path, prefix, suffix in product([getattr(_GUFUNCS, "__file__", ""), *bundled], ("scipy_", ""), ("64_", "")):
        with suppress(OSError, AttributeError):
            library = ctypes.CDLL(str(path))
            describe = library[f"{prefix}openblas_get_config{suffix}"]
            describe.restype = ctypes.c_char_p
            function: Any = library[f"{prefix}{name}{suffix}"]
            function.integer = ctypes.c_int64 if b"USE64BITINT" in describe() else ctypes.c_int
            return function
    return None


def thread_controls() -> tuple[int, ...]:
    """The addresses of the functions that get and set the number of OpenBLAS's threads; zeros with another BLAS."""
    functions = [_openblas(f"openblas_{verb}_num_threads") for verb in ("get", "set")]
    return tuple([ctypes.cast(each, ctypes.c_void_p).value or 0 for each in functions]) if all(functions) else (0, 0)


@cache
def _trsm(char: str) -> Any:
    if function := char in "fd" and _openblas(f"cblas_{'s' if char == 'f' else 'd'}trsm"):
        size, number = function.integer, ctypes.c_float if char == "f" else ctypes.c_double
        function.argtypes = *[ctypes.c_int] * 5, size, size, number, ctypes.c_void_p, size, ctypes.c_void_p, size
        function.restype = None
    return function


def solve_triangular(a: np.ndarray, b: np.ndarray, *, lower: bool) -> np.ndarray | None:
    """The solution by BLAS, which NumPy has no function for; `None` if that cannot take these operands."""
    trsm, (n, m) = _trsm(a.dtype.char), b.shape[-2:]
    if not (trsm and a.dtype == b.dtype and a.dtype.isnative and a.shape[-2:] == (n, n) and 0 < n * m < 1 << 31):
        return None
    is_turned = a.strides[-2] < a.strides[-1]
    a = np.require(a.mT if is_turned else a, requirements=["C", "A"])
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    x = np.empty((*stack, n, m), b.dtype)
    x[...] = b
    triangle, transposition = _LOWER if lower != is_turned else _UPPER, _TRANSPOSED if is_turned else _AS_IT_IS
    for at in np.ndindex(stack):
        matrix = np.broadcast_to(a, (*stack, n, n))[at] if at else a
        trsm(
            _ROW_MAJOR, _LEFT, triangle, transposition, _NOT_UNIT, n, m, 1, matrix.ctypes.data, n, x[at].ctypes.data, m
        )
    return x
