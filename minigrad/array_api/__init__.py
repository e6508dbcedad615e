"""The Python array API standard, 2024.12, for libraries that are written against it.

These are minigrad's own functions, on its own tensors. Only where the standard spells one differently is there an
adapter, so gradients, `vmap` and `jit` work as they do elsewhere.

>>> x = mg.tensor([3.0, 1.0, 2.0], requires_grad=True)
>>> xp = x.__array_namespace__()
>>> mg.gradients(xp.sum(xp.cumulative_sum(xp.sort(x))), x)
(Tensor([1., 3., 2.]),)
"""

from math import e, inf, nan, pi  # noqa: I001

from ..tensors.functions import (
    abs, acos, acosh, add, all, any, arange, argmax, argmin, asarray, asin, asinh, atan, atan2, atanh, bitwise_and,
    bitwise_or, bitwise_xor, bool, broadcast_to, ceil, clip, complex128, complex64, concat, conj, copysign, cos, cosh,
    count_nonzero, diff, divide, equal, exp, expm1, eye, flip, float32, float64, floor, floor_divide, full, full_like,
    greater, greater_equal, hypot, imag, int16, int32, int64, int8, isfinite, isinf, isnan, less, less_equal, linspace,
    log, log10, log1p, log2, logaddexp, logical_and, logical_not, logical_or, logical_xor, matmul, max, maximum, mean,
    min, minimum, moveaxis, multiply, negative, nonzero, not_equal, ones, ones_like, positive, pow, prod, real,
    reciprocal, remainder, repeat, roll, round, searchsorted, sign, signbit, sin, sinh, sqrt, square, squeeze, stack,
    std, subtract, sum, take, take_along_axis, tan, tanh, tensordot, tile, tril, triu, trunc, uint16, uint32, uint64,
    uint8, unstack, var, where, zeros, zeros_like,
)  # fmt: skip
from ..tensors.functions import invert as bitwise_invert
from ..tensors.functions import left_shift as bitwise_left_shift
from ..tensors.functions import right_shift as bitwise_right_shift
from ..tensors.functions import transpose as permute_dims
from .. import fft
from . import linalg, special
from .adapters import (
    argsort, astype, broadcast_arrays, cumulative_prod, cumulative_sum, expand_dims, from_dlpack, meshgrid, nextafter,
    reshape, sort, unique_all, unique_counts, unique_inverse, unique_values,
)  # fmt: skip
from .inspection import __array_namespace_info__, can_cast, finfo, iinfo, isdtype, result_type
from .linalg import matrix_transpose, vecdot

__array_api_version__ = "2024.12"

newaxis = None
empty, empty_like = zeros, zeros_like

__all__ = [
    "__array_api_version__", "__array_namespace_info__", "fft", "linalg", "special",
    "e", "inf", "nan", "newaxis", "pi",
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float32", "float64",
    "complex64", "complex128", "astype", "can_cast", "finfo", "iinfo", "isdtype", "result_type",
    "arange", "asarray", "empty", "empty_like", "eye", "from_dlpack", "full", "full_like", "linspace", "meshgrid",
    "ones", "ones_like", "tril", "triu", "zeros", "zeros_like",
    "abs", "acos", "acosh", "add", "asin", "asinh", "atan", "atan2", "atanh", "bitwise_and", "bitwise_invert",
    "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor", "ceil", "clip", "conj", "copysign", "cos",
    "cosh", "divide", "equal", "exp", "expm1", "floor", "floor_divide", "greater", "greater_equal", "hypot", "imag",
    "isfinite", "isinf", "isnan", "less", "less_equal", "log", "log1p", "log2", "log10", "logaddexp", "logical_and",
    "logical_not", "logical_or", "logical_xor", "maximum", "minimum", "multiply", "negative", "nextafter", "not_equal",
    "positive", "pow", "real", "reciprocal", "remainder", "round", "sign", "signbit", "sin", "sinh", "sqrt", "square",
    "subtract", "tan", "tanh", "trunc",
    "take", "take_along_axis", "matmul", "matrix_transpose", "tensordot", "vecdot",
    "broadcast_arrays", "broadcast_to", "concat", "expand_dims", "flip", "moveaxis", "permute_dims", "repeat",
    "reshape", "roll", "squeeze", "stack", "tile", "unstack",
    "argmax", "argmin", "count_nonzero", "nonzero", "searchsorted", "where", "argsort", "sort",
    "unique_all", "unique_counts", "unique_inverse", "unique_values",
    "all", "any", "cumulative_prod", "cumulative_sum", "diff", "max", "mean", "min", "prod", "std", "sum", "var",
]  # fmt: skip
