"""`vmap`: running code that is written for one example on a whole batch.

Inside, a tensor that differs by example wraps one with the examples along a first axis. Ops are turned into
ops on those, so the tape and the tracer only ever see ordinary tensors.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from .. import tree
from ..dtypes import DType
from ..op import Array, Fused, Op, Operand, Primitive, Shape, Spec
from ..ops.axes import one_axis
from ..ops.operands import stack
from ..ops.shape import broadcast_to, moveaxis
from .creation import asarray
from .mode import TRACE, Trace
from .tensor import Tensor, independent, wrap


class Batched(Operand):
    """What a tensor holds in place of an array while it differs by example."""

    __slots__ = ("examples", "level", "shape", "dtype", "ndim", "size")
    shape: Shape
    dtype: DType

    def __init__(self, examples: Tensor, level: "Level") -> None:
        self.examples, self.level = examples, level
        one = Spec(examples.shape[1:], examples.dtype)
        self.shape, self.dtype, self.ndim, self.size = one.shape, one.dtype, one.ndim, one.size

    def _apply(self, op: Op, inputs: tuple[Array, ...]) -> NoReturn:
        raise RuntimeError(f"{op._name}: this tensor belongs to a call of vmap that has ended; return it from there")

    def __repr__(self) -> str:
        return f"<{self.level.size} examples of shape {self.shape}>"


def _level_of(x: Any) -> "Level | None":
    return x._data.level if isinstance(x, Tensor) and type(x._data) is Batched else None


class Level(Trace):
    """One call of `vmap`, while it lasts."""

    def __init__(self, size: int) -> None:
        super().__init__(TRACE.get())
        self.size = size

    def wrap(self, examples: Array) -> Tensor:
        return wrap(Batched(asarray(examples), self))

    def unwrap(self, x: Tensor) -> Tensor:
        """All examples along a first axis, whether or not `x` differs by example."""
        examples: Tensor = x._data.examples if _level_of(x) is self else broadcast_to(x, (self.size, *x.shape))
        return examples

    def intercept(self, op: Op, inputs: Sequence[Array]) -> Any:
        mapped = [_level_of(x) is self for x in inputs]
        if not any(mapped):
            return super().intercept(op, inputs)
        if isinstance(op, Fused) and not op.batch:
            return op.decompose(*inputs)
        inner = [x._data.examples if is_mapped else x for x, is_mapped in zip(inputs, mapped)]
        if isinstance(op, Primitive):
            op.infer(*inputs)  # so that an error names the shapes that the user's code sees
        out = op.batch(inner, mapped) if isinstance(op, Primitive) and op.batch else self._loop(op, inner, mapped)
        return tuple(map(self.wrap, out)) if type(out) is tuple else self.wrap(out)

    def _loop(self, op: Op, inputs: list[Array], mapped: list[bool]) -> Any:
        if not self.size:
            raise ValueError(f"vmap runs {op._name} once for each example, so it needs at least one")
        outs = [op(*[x[at] if is_mapped else x for x, is_mapped in zip(inputs, mapped)]) for at in range(self.size)]
        columns = list(zip(*outs)) if type(outs[0]) is tuple else [tuple(outs)]
        if any(len({part.shape for part in column}) > 1 for column in columns):
            raise ValueError(f"vmap: the size of the result of {op._name} differs by example; use mg.where, not a mask")
        return tuple(map(stack, columns)) if type(outs[0]) is tuple else stack(outs)

    def before_write(self, tensor: Tensor) -> None:
        if not self.made(tensor):
            raise RuntimeError("a function under vmap cannot write to a tensor from outside; return the value instead")
        super().before_write(tensor)

    def before_grad(self, tensor: Tensor, *, writing: bool) -> None:
        if writing and not self.made(tensor):
            raise RuntimeError("a function under vmap cannot change .grad; use mg.grad, and return the result")
        super().before_grad(tensor, writing=writing)

    def escape(self, tensor: Tensor, how: str) -> None:
        if _level_of(tensor):
            raise TypeError(f"{how} needs one value, but under vmap this tensor has one for each example")
        super().escape(tensor, how)


def active_levels() -> list[Level]:
    """The calls of `vmap` that we are inside, outermost first."""
    levels, trace = [], TRACE.get()
    while trace is not None:
        levels += [trace] if isinstance(trace, Level) else []
        trace = trace.outer
    return levels[::-1]


def unwrapped(x: Tensor) -> Tensor:
    """The ordinary tensor inside all levels, which has the history."""
    while _level_of(x):
        x = x._data.examples
    return x


def spelled_out(x: Tensor, levels: Sequence[Level]) -> Tensor:
    """`x` with an axis for each of these levels, in front. It stays wrapped for levels that began later."""
    if (later := _level_of(x)) and later not in levels:
        return later.wrap(moveaxis(spelled_out(x._data.examples, levels), len(levels), 0))
    for level in reversed(levels):
        x = level.unwrap(x)
    return x


def wrapped(x: Tensor, levels: Sequence[Level]) -> Tensor:
    """The reverse of `spelled_out`."""
    if later := _level_of(x):
        return later.wrap(wrapped(moveaxis(x._data.examples, 0, len(levels)), levels))
    for level in levels:
        x = level.wrap(x)
    return x


def for_each_example(draw: Callable[[Shape], Tensor], shape: Shape) -> Tensor:
    """`draw(shape)`, and under `vmap` another draw for each example. `draw` may write to outside state."""
    levels = active_levels()
    if not levels:
        return draw(shape)
    restore = TRACE.set(levels[0].outer)
    try:
        drawn = draw((*[level.size for level in levels], *shape))
    finally:
        TRACE.reset(restore)
    return wrapped(drawn, levels)


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """The function that applies `f` to each example of its arguments, in batched ops rather than a loop.

    `in_axes` says along which axis the examples lie, or with `None` that an argument is shared: one entry
    for all, or a tuple with one (or a nest of them) for each argument. Keyword arguments are mapped along
    axis 0. `out_axes` says the same of the results. Random draws differ by example.

    >>> mg.vmap(mg.dot, in_axes=(0, None))(mg.eye(2), mg.tensor([3.0, 4.0]))
    Tensor([3., 4.])
    """

    @functools.wraps(f, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = tree.flatten((args, kwargs))
        axes = tree.spread("in_axes", (tuple(in_axes) if type(in_axes) is list else in_axes, 0), (args, kwargs))
        batches = {}
        for position, (leaf, axis) in enumerate(zip(leaves, axes)):
            if axis is not None and leaf is not None:
                x = asarray(leaf)
                batches[position] = moveaxis(x, one_axis("vmap", axis, x.ndim), 0)
        sizes = {len(batch) for batch in batches.values()}
        if len(sizes) != 1:
            raise ValueError(f"vmap needs one number of examples, but the mapped arguments have {sorted(sizes)}")

        level = Level(*sizes)
        restore = TRACE.set(level)
        try:
            given = [level.wrap(batches[at]) if at in batches else leaf for at, leaf in enumerate(leaves)]
            inner_args, inner_kwargs = tree.unflatten(structure, given)
            result = f(*inner_args, **inner_kwargs)
        finally:
            TRACE.reset(restore)
        outs, out_structure = tree.flatten(result)
        placed = map(functools.partial(_placed, level), outs, tree.spread("out_axes", out_axes, result))
        return tree.unflatten(out_structure, placed)

    return mapped


def _placed(level: Level, out: Any, axis: int | None) -> Any:
    if axis is None and _level_of(out) is level:
        raise ValueError("vmap: out_axes is None for a result that differs by example")
    if axis is None or out is None:
        return out
    examples = level.unwrap(asarray(out))
    return independent(moveaxis(examples, 0, one_axis("vmap", axis, examples.ndim)))
