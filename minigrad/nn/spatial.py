"""Checks of the arguments that convolution, pooling and resampling share."""

from typing import Any

from ..core.op import Array, Shape
from ..core.sizes import any_below, lenient
from ..ops.arrays.window import Widths, Windowed, extended
from ..ops.base.axes import as_integers
from ..ops.base.operands import operand


def per_axis(name: str, what: str, value: Any, rank: int, least: int = 1) -> Shape:
    """A setting for each spatial axis, from one for all or one for each."""
    values = as_integers(name, what, value)
    if len(values) not in (1, rank):
        raise ValueError(f"{name}: {what} must be one integer{f' or {rank}' * (rank > 1)}, not {value}")
    if any_below(values, least):
        raise ValueError(f"{name}: {what} must be at least {least}, not {value}")
    return values * (rank // len(values))


def spatial_input(name: str, input: Any, rank: int) -> Array:
    """`input` as an operand with `rank` spatial axes, after the channels and perhaps a batch."""
    x, axes = operand(input), ("length", "height, width", "depth, height, width")[rank - 1]
    if x.ndim - rank not in (1, 2):
        raise ValueError(
            f"{name}: the input must be (batch, channels, {axes}) or (channels, {axes}), but has shape {x.shape}"
        )
    if not all(map(lenient, x.shape[-rank:])):
        raise ValueError(f"{name}: the {axes} of shape {x.shape} must be at least 1")
    return x


def check_fit(name: str, window: Windowed, shape: Shape, padding: Widths) -> None:
    room = extended(shape[-window.rank :], padding)
    if any(lenient(span > length) for span, length in zip(window.span, room)):
        raise ValueError(
            f"{name}: the kernel spans {window.span}, but an input of shape {shape} has only {room} with its padding; "
            "use a smaller kernel or more padding"
        )
