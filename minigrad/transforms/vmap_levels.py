"""Batched tensors, which differ by example under `vmap`. Each wraps a tensor with a leading batch axis."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from ..autograd.custom_rules import InMethod
from ..autograd.modes import holding
from ..autograd.trace import TRACE, Trace
from ..core.dtypes import DType
from ..core.op import Array, Op, Operand, Shape, Spec
from ..ops.arrays.shape import broadcast_to, moveaxis
from ..tensors.creation import asarray
from ..tensors.tensor import Tensor, wrap


class Batched(Operand):
    """What a tensor holds in place of an array while it differs by example."""

    __slots__ = ("examples", "level", "shape", "dtype", "ndim", "size")
    shape: Shape
    dtype: DType

    def __init__(self, examples: Tensor, level: "Level") -> None:
        self.examples, self.level = examples, level
        one = Spec(examples.shape[1:], examples.dtype)
        self.shape, self.dtype, self.ndim, self.size = one.shape, one.dtype, one.ndim, one.size

    @property
    def device(self) -> str:
        return self.examples.device

    @property
    def _has_history(self) -> bool:
        return self.examples._has_history

    def _apply(self, op: Op, inputs: tuple[Array, ...]) -> NoReturn:
        raise RuntimeError(f"{op._name}: this tensor belongs to a call of vmap that has ended; return it from there")

    def __repr__(self) -> str:
        return f"<{self.level.size} examples of shape {self.shape}>"


class Shared(NamedTuple):
    """A result of a batching rule that is the same for all examples, and so has no batch axis."""

    value: Tensor


def level_of(x: Any) -> "Level | None":
    return x._data.level if isinstance(x, Tensor) and type(x._data) is Batched else None


class Level(Trace):
    """The trace of one call of `vmap`. Nested calls are nested levels."""

    def __init__(self, size: int) -> None:
        super().__init__(TRACE.get())
        self.size = size

    def wrap(self, examples: Array) -> Tensor:
        if type(examples) is Shared:
            return examples.value
        return wrap(Batched(asarray(examples), self))

    def unwrap(self, x: Tensor) -> Tensor:
        """`x` with this level's batch axis in front, broadcast if `x` does not differ by example."""
        examples: Tensor = x._data.examples if level_of(x) is self else broadcast_to(x, (self.size, *x.shape))
        return examples

    def for_callback(self) -> Trace | None:
        return self.outer and self.outer.for_callback()

    def before_write(self, tensor: Tensor) -> None:
        if not self.made(tensor):
            raise RuntimeError("a function under vmap cannot write to a tensor from outside; return the value instead")
        super().before_write(tensor)

    def before_grad(self, tensor: Tensor, *, writing: bool) -> None:
        if writing and not self.made(tensor):
            raise RuntimeError("a function under vmap cannot change .grad; use mg.grad, and return the result")
        super().before_grad(tensor, writing=writing)

    def before_change(self, tensor: Tensor, what: str) -> None:
        if what == "requires_grad" and level_of(tensor):
            raise RuntimeError("under vmap, requires_grad cannot be set; use mg.grad or .detach()")
        super().before_change(tensor, what)

    def escape(self, tensor: Tensor, how: str) -> None:
        if level_of(tensor):
            raise TypeError(f"{how} needs one value, but under vmap this tensor has one for each example")
        super().escape(tensor, how)


def active_levels() -> list[Level]:
    """The calls of `vmap` that we are inside, outermost first. A custom op's method is in those of its arguments."""
    levels, methods, trace = [], list[InMethod](), TRACE.get()
    while trace is not None:
        if isinstance(trace, InMethod):
            methods.append(trace)
        elif isinstance(trace, Level) and all(any(_is_in(trace, x) for x in each.arguments) for each in methods):
            levels.append(trace)
        trace = trace.outer
    return levels[::-1]


def _is_in(level: Level, x: Any) -> bool:
    return (own := level_of(x)) is not None and (own is level or _is_in(level, x._data.examples))


def unwrapped(x: Tensor) -> Tensor:
    """The ordinary tensor inside all levels, which has the history."""
    while level_of(x):
        x = x._data.examples
    return x


def with_batch_axes(x: Tensor, levels: Sequence[Level]) -> Tensor:
    """`x` with a leading batch axis for each of these levels. It stays wrapped for levels that began later."""
    if isinstance(later := _later(x, levels), Level):
        return later.wrap(moveaxis(with_batch_axes(x._data.examples, levels), len(levels), 0))
    if later:
        return x._data.mapped(lambda part: with_batch_axes(part, levels))  # type: ignore[no-any-return]
    for level in reversed(levels):
        x = level.unwrap(x)
    return x


def wrapped(x: Tensor, levels: Sequence[Level]) -> Tensor:
    """`x` with its leading batch axes hidden in these levels: the inverse of `with_batch_axes`."""
    if isinstance(later := _later(x, levels), Level):
        return later.wrap(wrapped(moveaxis(x._data.examples, 0, len(levels)), levels))
    if later:
        return x._data.mapped(lambda part: wrapped(part, levels))  # type: ignore[no-any-return]
    for level in levels:
        x = level.wrap(x)
    return x


def _later(x: Tensor, levels: Sequence[Level]) -> Trace | None:
    """The call of `vmap` or `jvp` that wraps `x`, if it began within all these levels."""
    own = getattr(x._data, "level", None)
    return own if own and levels and own is not levels[-1] and own.is_within(levels[-1]) else None


def for_each_example(draw: Callable[[Shape], Tensor], shape: Shape) -> Tensor:
    """`draw(shape)`, and under `vmap` another draw for each example. `draw` may write to outside state."""
    levels = active_levels()
    if not levels:
        return draw(shape)
    with holding(TRACE, levels[0].outer):
        drawn = draw((*[level.size for level in levels], *shape))
    return wrapped(drawn, levels)
