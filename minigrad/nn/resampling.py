"""Resizing and padding of signals and images."""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from ..core import dtypes
from ..core.op import Array
from ..core.sizes import lenient, most, written
from ..ops.arrays import manipulation
from ..ops.arrays.index import take
from ..ops.arrays.window import Widths, cropped
from ..ops.base.axes import ShapeLike, as_integers
from ..ops.base.dynamic import positions
from ..ops.base.operands import cast, copy, operand, widen
from ..ops.elementwise.arithmetic import add, clip, minimum, multiply
from ..tensors.public import public
from ..tensors.tensor import Tensor
from .module import Module
from .pooling import adaptive_average
from .spatial import per_axis

Factors: TypeAlias = float | Sequence[float]

PADDING_MODES: dict[str, Any] = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}  # and NumPy's names
# The modes that interpolate, with the number of spatial axes that each is for. The others take any number.
_INTERPOLATING = {"linear": 1, "bilinear": 2, "trilinear": 3, "bicubic": 2}
_MODES = ["nearest", "nearest-exact", "area", *_INTERPOLATING]


@public
def pad(input: Any, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Array:
    """`input` with more elements before and after each axis, **from the last**: `(left, right, top, bottom, ...)`.

    A negative width crops. `mode` is `"constant"`, `"reflect"`, `"replicate"` or `"circular"`. `mg.pad` is NumPy's.

    >>> F.pad([[1, 2, 3]], (2, -1, 0, 1), value=9).tolist()
    [[9, 9, 1, 2], [9, 9, 9, 9]]
    """
    x, given = operand(input), as_integers("pad", "a width", pad)
    if len(given) % 2 or len(given) > 2 * x.ndim:
        raise ValueError(f"pad: {given} must hold two widths for each of the last axes of shape {x.shape}")
    if mode != "constant" and mode not in PADDING_MODES:
        raise ValueError(f"pad: mode must be one of {['constant', *PADDING_MODES]}, not {mode!r}")
    if mode != "constant" and value:
        raise ValueError(f"pad: a value needs mode='constant', not {mode!r}")
    pairs = [(0, 0)] * (x.ndim - len(given) // 2) + list(zip(given[::2], given[1::2]))[::-1]
    added: Widths = tuple([(most(before, 0), most(after, 0)) for before, after in pairs])
    removed: Widths = tuple([(most(-before, 0), most(-after, 0)) for before, after in pairs])
    for length, more, less in zip(x.shape, added, removed):
        limit = {"reflect": most(length - 1, 0), "circular": length - sum(less)}.get(mode)
        if lenient(sum(less) > length) or (limit is not None and lenient(most(*more) > limit)):
            raise ValueError(f"pad: the widths {given} are too much for shape {x.shape} in mode {mode!r}")
    if mode == "constant":
        return manipulation.pad(cropped(x, removed), added, constant_values=value) if x.ndim else copy(x)
    if mode == "circular":
        return manipulation.pad(cropped(x, removed), added, "wrap")
    return cropped(manipulation.pad(x, added, PADDING_MODES[mode]), removed)


def _either(condition: Any, a: float, b: float) -> Any:
    """`a if condition else b`, also for a comparison of dynamic sizes."""
    return a if a == b else condition * a + (1 - condition) * b


def _nearest(x: Array, axis: int, size: int, step: float, exact: bool) -> Array:
    length = x.shape[axis]
    if x.ndim == 4 and not exact and isinstance(step, float) and 1 / 3 < step < 1:
        # As in PyTorch, an image's side is kept or doubled evenly, whatever the factor.
        step = _either(size == length * int(1 / step), 1 / int(1 / step), step)
    # In float32, as in PyTorch, rounding decides on which side of a boundary a sample falls. In float64 it must not.
    real = dtypes.default_float()
    factor = round(1 / step) if isinstance(step, float) else 0
    if (
        factor
        and step == 1 / factor
        and lenient(size == length * factor)
        and (exact or float(np.float32(step)) >= step)
    ):
        return manipulation.repeat(x, factor, axis)  # its gradient is a plain sum
    places = multiply(positions(size).astype(real) + real.type(0.5 * exact), step)
    if real == dtypes.float64:
        places = places * (1 + 2**-50)
    return take(x, minimum(places.astype(np.int64), length - 1), axis)


def cubic_weight(distance: Array, a: float = -0.75) -> Array:
    """The weight of a neighbour in Keys' cubic convolution."""
    near, far = ((a + 2) * distance - (a + 3)) * distance**2 + 1, a * (distance - 1) * (distance - 2) ** 2
    return np.where(distance <= 1, near, far)


def _interpolated(x: Array, axis: int, size: int, step: float, align_corners: bool, cubic: bool) -> Array:
    length = x.shape[axis]
    if written(size) == written(length) and (not cubic or lenient(step == 1)):
        return copy(x)
    if not cubic and isinstance(step, float) and 1 / 2 < step < 1:  # dynamic sizes may yet turn out the same
        step = _either(size == length, 1.0, step)
    places = positions(size).astype(float)
    places = multiply(places, (length - 1) / most(size - 1, 1)) if align_corners else multiply(places + 0.5, step) - 0.5
    if not cubic:
        places = np.maximum(places, 0)
    terms = []
    for offset in (-1, 0, 1, 2) if cubic else (0, 1):
        sources = np.floor(places).astype(np.int64) + offset
        distance = np.abs(places - sources.astype(float)).reshape(size, *[1] * (x.ndim - axis - 1))
        weights = cubic_weight(distance) if cubic else 1 - distance
        terms.append(multiply(take(x, clip(sources, 0, length - 1), axis), weights.astype(x.dtype)))
    return functools.reduce(add, terms)


def _sizes_and_steps(
    lengths: Sequence[int], size: ShapeLike | None, scale_factor: Factors | None, recompute: bool | None
) -> tuple[tuple[int, ...], list[float]]:
    """The size of the result along each axis, and how far apart its samples lie in the input."""
    if (size is None) == (scale_factor is None):
        raise ValueError("interpolate: give either size or scale_factor")
    if scale_factor is not None:
        factors = np.ravel(scale_factor).tolist() * (1 if np.ndim(scale_factor) else len(lengths))
        if len(factors) != len(lengths) or not all(
            factor < math.inf and lenient(n * factor >= 1) for n, factor in zip(lengths, factors)
        ):
            raise ValueError(f"interpolate: scale_factor {scale_factor} does not fit the spatial sizes {lengths}")
        size = scaled = tuple([math.floor(length * factor) for length, factor in zip(lengths, factors)])
        if not recompute:
            return scaled, [1 / factor for factor in factors]
    sizes = per_axis("interpolate", "size", size, len(lengths))
    return sizes, [length / new for length, new in zip(lengths, sizes)]


@public
def interpolate(
    input: Any,
    size: ShapeLike | None = None,
    scale_factor: Factors | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Array:
    """`input`, which is `(batch, channels, *spatial)`, resampled to `size` or by `scale_factor`.

    `mode` is `"nearest"`, `"nearest-exact"`, `"area"`, `"linear"`, `"bilinear"`, `"trilinear"` or `"bicubic"`.
    With `align_corners`, the first and last samples stay where they are. `antialias` is missing.

    >>> F.interpolate([[[0.0, 4.0]]], scale_factor=2, mode="linear")
    Tensor([[[0., 1., 3., 4.]]])
    """
    x = operand(input)
    if mode not in _MODES:
        raise ValueError(f"interpolate: mode must be one of {_MODES}, not {mode!r}")
    if antialias:
        raise NotImplementedError("interpolate: antialias is not supported; mode='area' averages when it shrinks")
    if align_corners is not None and mode not in _INTERPOLATING:
        raise ValueError(f"interpolate: align_corners is for the modes {list(_INTERPOLATING)}, not {mode!r}")
    if x.ndim - 2 != _INTERPOLATING.get(mode, max(x.ndim - 2, 1)) or not all(map(lenient, x.shape[2:])):
        raise ValueError(
            f"interpolate: mode {mode!r} needs a batch, channels and {_INTERPOLATING.get(mode, 'one or more')} "
            f"spatial axes that are not empty, but the shape is {x.shape}"
        )
    sizes, steps = _sizes_and_steps(x.shape[2:], size, scale_factor, recompute_scale_factor)
    if mode == "area":
        return adaptive_average(x, sizes)
    y = widen(x) if mode in _INTERPOLATING else x
    for axis in reversed(range(2, x.ndim)):  # the last axis is the slowest to gather along, so it goes while small
        if mode in _INTERPOLATING:
            y = _interpolated(y, axis, sizes[axis - 2], steps[axis - 2], bool(align_corners), mode == "bicubic")
        else:
            y = _nearest(y, axis, sizes[axis - 2], steps[axis - 2], mode == "nearest-exact")
    return cast(y, dtypes.inexact(x.dtype)) if mode in _INTERPOLATING else y


class Upsample(Module):
    """`F.interpolate` as a layer."""

    def __init__(
        self,
        size: ShapeLike | None = None,
        scale_factor: Factors | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        super().__init__()
        if scale_factor is not None:
            scale_factor = (
                tuple(map(float, scale_factor)) if isinstance(scale_factor, Sequence) else float(scale_factor)
            )
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor

    def forward(self, input: Any) -> Tensor:
        return interpolate(
            input, self.size, self.scale_factor, self.mode, self.align_corners, self.recompute_scale_factor
        )

    def extra_repr(self) -> str:
        target = f"size={self.size!r}" if self.scale_factor is None else f"scale_factor={self.scale_factor}"
        return f"{target}, mode={self.mode!r}"
