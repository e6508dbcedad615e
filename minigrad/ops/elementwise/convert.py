"""`astype`: conversions that the user asks for, which unlike a cast may quantize and dequantize."""

import numpy as np

from ...core import dtypes
from ...core.dtypes import DType, DTypeLike, as_dtype
from ...core.op import Array, Operand, Spec
from ...core.quantized import CodedType, coded_type, codes_of
from ..base.batching import Broadcasting
from ..base.broadcasts import keeping_broadcast
from ..base.numpy_api import implements
from ..base.operands import Cast, cast, detach, operand, widen
from .arithmetic import clip
from .family import where


class Codes(Broadcasting):
    """The stored codes of a quantized or low-bit tensor, as plain integers."""

    def forward(self, x: Array) -> Array:
        return codes_of(x)

    def infer(self, x: Spec) -> Spec:
        return Spec(x.shape, getattr(coded_type(x.dtype), "dtype", x.dtype))


class Encode(Cast):
    """Whole floats as the codes of a quantized type."""

    def forward(self, x: Array) -> Array:
        return super().forward(keeping_broadcast(self.integers, x))

    def integers(self, x: Array) -> Array:
        if np.isnan(x).any():
            raise ValueError(f"astype: {coded_type(self.dtype)} has no code for NaN")
        return x.astype(np.int64)


def _steps(x: Array, q: CodedType) -> Array:
    """The quantized codes of `x` before saturation; in float64, which holds 32-bit codes exactly."""
    assert q.qparams
    wide = cast(x, dtypes.float64) if dtypes.is_integer(x.dtype) and q.itemsize > 2 else widen(x)
    return cast(np.rint(wide / q.qparams.scale), dtypes.float64) + q.qparams.zero_point


def _values(codes: Array, q: CodedType, dtype: DType) -> Array:
    if q.qparams is None:
        return cast(codes, dtype)
    wide = dtypes.float64 if dtype.itemsize >= 8 or (dtypes.is_integer(dtype) and q.itemsize > 2) else dtypes.float32
    return cast((cast(codes, wide) - q.qparams.zero_point) * q.qparams.scale, dtype)


@implements(np.astype)
def astype(x: Array, dtype: DTypeLike, *, copy: bool = True) -> Array:
    """`x` converted to `dtype`. Between float types the gradient passes through.

    To a quantized type, `x / scale` is rounded to even, the zero point is added, and the code saturates.
    With `copy=False`, a tensor that has the type already is itself the result.
    """
    x, dtype = operand(x), as_dtype(dtype, coded=True)
    source, target = coded_type(x.dtype), coded_type(dtype)
    if not copy and isinstance(x, Operand) and x.dtype == dtype:
        return x
    if source and source != target:
        x = _values(Codes()(x), source, dtypes.float32 if target else dtype)
    if target and target.qparams and source != target:
        return Encode(dtype)(clip(_steps(detach(x), target), target.lowest, target.highest))
    return Cast(dtype)(x)


def fake_quantize(x: Array, dtype: DTypeLike) -> Array:
    """`x` rounded to the values of a quantized type, but still in floats.

    The gradient passes straight through, and is zero where the code saturates.
    """
    x, q = operand(x), coded_type(dtype)
    if q is None or q.qparams is None:
        raise TypeError(f"fake_quantize needs a quantized type such as mg.qint8(scale), not {dtype!r}")
    x = cast(x, dtypes.inexact(x.dtype))
    steps = _steps(fixed := detach(x), q)
    codes = clip(steps, q.lowest, q.highest)
    return _values(codes, q, x.dtype) + where(codes == steps, x - fixed, 0)
