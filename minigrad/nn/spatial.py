"""What convolution, pooling and resampling share: their 1-D, 2-D and 3-D forms, and checks of their arguments."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

from ..core.op import Array, Shape
from ..core.sizes import any_below, lenient
from ..ops.arrays.window import Widths, Windowed, extended
from ..ops.base.axes import as_integers
from ..ops.base.operands import operand
from ..tensors.public import public
from ..tensors.tensor import Tensor

P = ParamSpec("P")


def with_rank(function: Callable[Concatenate[int, P], Array], rank: int) -> Callable[P, Tensor]:
    """The public form of `function(rank, ...)` for that many spatial axes: `conv2d` from `conv`."""

    @functools.wraps(function)
    def bound(*args: P.args, **kwargs: P.kwargs) -> Array:
        return function(rank, *args, **kwargs)

    bound.__name__ = bound.__qualname__ = f"{function.__name__}{rank}d"
    vars(bound)["__signature__"] = inspect.signature(functools.partial(function, rank))
    return public(bound)


def per_axis(name: str, what: str, value: Any, rank: int, least: int = 1) -> Shape:
    """A setting for each spatial axis, from one for all or one for each."""
    values = as_integers(name, what, value)
    if len(values) not in (1, rank):
        wanted = "one integer" if rank == 1 else f"one integer or {rank}"
        raise ValueError(f"{name}: {what} must be {wanted}, not {value}")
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
    sizes = extended(shape[-window.rank :], padding)
    if any(lenient(span > length) for span, length in zip(window.span, sizes)):
        raise ValueError(
            f"{name}: the kernel spans {window.span}, but an input of shape {shape} has only {sizes} with its padding; "
            "use a smaller kernel or more padding"
        )
