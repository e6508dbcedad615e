"""Buffers, and strided views of them: the memory layout of each value."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from operator import mul
from typing import NamedTuple, TypeAlias

from ...core.dtypes import DType
from ...core.op import Array, Shape
from ...ops.arrays import keys

# A nested layout: (size, stride) pairs, outermost first, each size above 1. An axis is usually one run. Where a
# reshape has joined axes that are not contiguous it is several, so that nothing need be copied.
Runs: TypeAlias = tuple[tuple[int, int], ...]


class Buffer:
    """Memory for `size` elements. A constant's buffer has its `content`."""

    __slots__ = ("size", "dtype", "content")

    def __init__(self, size: int, dtype: DType, content: Array = None) -> None:
        self.size, self.dtype, self.content = size, dtype, content

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def view(self, shape: Shape, order: Sequence[int] | None = None) -> "View":
        """The whole buffer, with the axes in `order` from the outermost in memory to the innermost."""
        axes, stride = {}, 1
        for axis in reversed(order or range(len(shape))):
            axes[axis] = run(shape[axis], stride)
            stride *= shape[axis]
        return View(self, tuple([axes[axis] for axis in range(len(shape))]))


def run(size: int, stride: int) -> Runs:
    return ((size, stride),) if size != 1 else ()


def length(runs: Runs) -> int:
    return math.prod([size for size, _ in runs])


def inner_stride(runs: Runs) -> int:
    return runs[-1][1] if runs else 0


def merged(axes: Iterable[Runs]) -> Runs:
    """Coalesce axes: the fewest runs that count through all of them."""
    runs: list[tuple[int, int]] = []
    for axis in axes:
        for size, stride in axis:
            joins = runs and runs[-1][1] == size * stride
            runs.append((size * runs.pop()[0] if joins else size, stride))
    return tuple(runs)


def split(runs: Runs, shape: Shape) -> tuple[Runs, ...] | None:
    """Distribute runs over the axes of a shape; `None` if a run would have to be cut unevenly."""
    left, axes = list(runs), []
    for wanted in reversed(shape):
        axis: Runs = ()
        while wanted > 1:
            size, stride = left.pop()
            taken = min(size, wanted)
            if max(size, wanted) % taken:
                return None
            axis, wanted = ((taken, stride), *axis), wanted // taken
            left += run(size // taken, stride * taken)
        axes.append(axis)
    return tuple(axes[::-1])


def cuts(runs: Runs) -> set[int]:
    """The loop boundaries that runs need: after how many elements each counter wraps around."""
    return set(accumulate([size for size, _ in reversed(runs)], mul))


def common_shape(all_cuts: set[int]) -> Shape | None:
    """The one loop nest that has all these cuts, if there is any."""
    steps = list(pairwise(sorted(all_cuts | {1})))[::-1]
    return None if any(outer % inner for inner, outer in steps) else tuple([outer // inner for inner, outer in steps])


class View(NamedTuple):
    """A strided view of a buffer. In a block, `loop_strides` move it with each example, then with each loop's step."""

    buffer: Buffer
    axes: tuple[Runs, ...]
    offset: int = 0
    loop_strides: tuple[int, ...] = ()

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def shape(self) -> Shape:
        return tuple(map(length, self.axes))

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def runs(self) -> Runs:
        return merged(self.axes)

    @property
    def size(self) -> int:
        return length(self.runs)

    @property
    def is_strided(self) -> bool:
        """Whether each axis has a single stride, as in a NumPy array."""
        return all(len(axis) <= 1 for axis in self.axes)

    @property
    def covers_buffer(self) -> bool:
        """Whether the view is its whole buffer, contiguous and in order."""
        return self.runs == run(self.buffer.size, 1) and not self.loop_strides

    @property
    def is_immediate(self) -> bool:
        """Whether the view is one constant number, which is written into the code."""
        return self.buffer.content is not None and self.buffer.size == 1

    @property
    def order(self) -> list[int]:
        """The axes that move through memory, the outermost first."""
        moving = [axis for axis, runs in enumerate(self.axes) if inner_stride(runs)]
        return sorted(moving, key=lambda axis: -abs(inner_stride(self.axes[axis])))

    def extent(self, steps: Sequence[int] = ()) -> tuple[int, int]:
        """The lowest and the highest offset. In a loop, over that many `steps` of each loop stride."""
        moves = [(size - 1) * stride for size, stride in self.runs] + list(map(mul, steps, self.loop_strides))
        return self.offset + sum([min(move, 0) for move in moves]), self.offset + sum([max(move, 0) for move in moves])

    def with_axes(self, axes: Iterable[Runs]) -> "View":
        return View(self.buffer, tuple(axes), self.offset, self.loop_strides)

    def flatten(self, order: Iterable[int]) -> "View":
        """One axis through all elements, in this order of axes. Equal results visit the same elements in order."""
        return self.with_axes([merged([self.axes[axis] for axis in order])])

    def transpose(self, axes: Iterable[int]) -> "View":
        return self.with_axes([self.axes[axis] for axis in axes])

    @property
    def mT(self) -> "View":
        return self.with_axes([*self.axes[:-2], self.axes[-1], self.axes[-2]])

    def broadcast(self, shape: Shape) -> "View":
        axes = ((),) * (len(shape) - self.ndim) + self.axes
        return self.with_axes([runs or run(size, 0) for runs, size in zip(axes, shape)])

    def collapse(self) -> "View":
        """Undo broadcasting: size 1 along the axes with a stride of 0."""
        return self.with_axes([runs if any(stride for _, stride in runs) else () for runs in self.axes])

    def reshape(self, shape: Shape) -> "View | None":
        axes = split(self.runs, shape)
        return None if axes is None else self.with_axes(axes)

    def at(self, key: keys.Key) -> "View":
        """Basic indexing of a strided view: the key has no arrays."""
        old, offset, axes = iter(self.axes), self.offset, list[Runs]()
        for entry in keys.expand_ellipsis(key, self.ndim):
            runs = () if entry is keys.NEW_AXIS else next(old)
            if type(entry) is int:
                offset += entry % length(runs) * inner_stride(runs)
            else:
                taken = range(length(runs))[slice(*entry or keys.WHOLE)]
                offset += taken.start * inner_stride(runs)
                axes.append(run(len(taken), taken.step * inner_stride(runs)))
        return View(self.buffer, tuple(axes), offset, self.loop_strides)

    def along(self, axis: int, entry: int | tuple[int | None, ...]) -> "View":
        return self.at((*[keys.WHOLE] * axis, entry))

    def moving(self, axis: int, depth: int, size: int | None = None) -> "View":
        """The part along a strided axis that the loop at some depth is at: one element, or a group of some `size`."""
        stride, strides = inner_stride(self.axes[axis]), [*self.loop_strides, *[0] * (depth + 1)]
        strides[depth] = stride
        axes = (*self.axes[:axis], *([run(size, stride)] if size else []), *self.axes[axis + 1 :])
        return View(self.buffer, axes, self.offset, tuple(strides[: max(depth + 1, len(self.loop_strides))]))

    def windows(self, size: Shape, stride: Shape, dilation: Shape, counts: Shape) -> "View":
        """Sliding windows (im2col without a copy) over the last axes of a strided view: positions, then taps."""
        steps = [inner_stride(runs) for runs in self.axes[self.ndim - len(size) :]]
        places = map(run, counts, map(mul, steps, stride))
        within = map(run, size, map(mul, steps, dilation))
        return self.with_axes([*self.axes[: self.ndim - len(size)], *places, *within])
