"""Eager convolution as im2col and matrix products, in tiles of a few groups and rows of windows."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from ...core.op import Array, Shape
from ..arrays.window import Unfold, Widths, extended, interior

# The windows are copied out a tile at a time: this many elements, which stay in the cache,
TILE = 1 << 17
# or at least this many windows, which keep a matrix product efficient.
TILE_WINDOWS = 512
# From this size, the batch makes a better innermost axis than the rows of an image do.
LONG_BATCH = 8
# From this many windows, and a few times more than there are filters, a row is worth a product of its own.
LONG_ROW = 64


class Im2col:
    """The memory layout and the tiles of im2col, for an input of shape `x`.

    In memory the channels come first, and the batch last or next to last, so that copying windows and pooling the
    result both move long runs. The next convolution finds its input in that order already.

    Where rows are long, only the windows along each row of the input are copied. Those of the rows that a filter covers
    then lie together as one matrix, which overlaps that of the next row.
    """

    def __init__(self, unfold: Unfold, padding: Widths, groups: int, x: Shape, filters: int, may_share: bool) -> None:
        self.unfold, self.padding, self.groups = unfold, padding, groups
        self.padded_shape = (*x[:2], *extended(x[2:], padding))
        self.is_pointwise = self.padded_shape == x and {*unfold.size, *unfold.stride} == {1}  # the input is its windows
        *outer, last = range(2, len(x))
        self.order = (1, *outer, last, 0) if x[0] >= min(LONG_BATCH, x[-1]) else (1, *outer, 0, last)
        self.back = [self.order.index(axis) for axis in range(len(x))]
        self.depth = x[1] // groups * math.prod(unfold.size)

        grid = (*x[:2], *unfold.positions(self.padded_shape))
        self.positions = grid[2:]
        rows, *others = [grid[axis] for axis in self.order[1:]]
        self.row = row = math.prod(others)
        size, stride = unfold.size[0], unfold.stride[0]
        overlaps = len(x) > 3 and unfold.dilation[0] == 1 and stride < size <= self.depth
        self.shares_rows = may_share and overlaps and row >= max(LONG_ROW, 4 * filters // groups)
        copied = max(self.depth // size * stride if self.shares_rows else self.depth, 1)  # for each window
        count = min(math.ceil(TILE / max(copied * rows * row, 1)), groups)
        step = math.ceil(max(TILE // (copied * count), TILE_WINDOWS) / max(row, 1))
        step = max(step, 4 * size) if self.shares_rows else step  # the rows between two tiles are copied twice
        # For each tile, its groups, its rows, and those as columns of the matrices
        self.tiles = [
            (slice(group, group + count), slice(at, at + step), slice(at * row, (at + step) * row))
            for group in range(0, groups, count)
            for at in range(0, rows, step)
        ]

    def new(self, like: Array, shape: Shape, make: Callable[..., Array] = np.empty_like) -> Array:
        """An array of this shape, laid out in memory in the `order`."""
        return make(like, order="C", shape=[shape[axis] for axis in self.order]).transpose(self.back)

    def grouped(self, x: Array) -> Array:
        """A view in which the first axis, which holds the channels, is split into groups."""
        return x.reshape(self.groups, len(x) // self.groups, *x.shape[1:])

    def matrices(self, y: Array) -> Array:
        """For each group, a matrix with a channel in each row. It is a view of what `new` made."""
        y = contiguous(_channels_outermost(y).transpose(self.order))
        return self.grouped(y.reshape(len(y), math.prod(y.shape[1:])))

    def reordered(self, weight: Array) -> Array:
        """`weight` with its axes in the order of a column of `factors`. This is its own inverse."""
        return weight.swapaxes(1, 2) if self.shares_rows else weight

    def factors(self, x: Array, y: Array) -> Iterator[tuple[slice, Array, Array]]:
        """Each tile's groups; for each group, a stack of matrices with a window in each column; and `y` to match."""
        matrices = self.matrices(y)
        for (groups, _, across), columns in zip(self.tiles, self._stacks(x)):
            count, height, _, width = columns.shape
            part = matrices[groups, :, across].reshape(count, matrices.shape[1], height, width)
            yield groups, columns, part.swapaxes(1, 2)

    def _stacks(self, x: Array) -> Iterator[Array]:
        source = x
        if self.is_pointwise:
            source = self.matrices(x)
            return (source[groups, None, :, across] for groups, _, across in self.tiles)
        if x.shape != self.padded_shape or not x.transpose(self.order).flags.c_contiguous:
            source = self.new(x, self.padded_shape, np.zeros_like)
            source[interior(self.padding)] = _channels_outermost(x)
        return self._shared_columns(source) if self.shares_rows else self._columns(source)

    def _columns(self, x: Array) -> Iterator[Array]:
        windows = self.unfold.forward(x)
        windows = self.grouped(windows.transpose(1, *range(x.ndim, windows.ndim), *self.order[1:]))
        for groups, rows, _ in self.tiles:
            tile = contiguous(windows[(groups, *[slice(None)] * (x.ndim - 1), rows)])
            yield tile.reshape(len(tile), 1, self.depth, math.prod(tile.shape[x.ndim :]))

    def _shared_columns(self, x: Array) -> Iterator[Array]:
        windows = Unfold(*[setting[1:] for setting in self.unfold._settings]).forward(x)
        windows = self.grouped(windows.transpose(1, 2, *range(x.ndim, windows.ndim), *self.order[2:])).swapaxes(1, 2)
        size, stride = self.unfold.size[0], self.unfold.stride[0]
        for groups, rows, _ in self.tiles:
            tile = contiguous(windows[groups, rows.start * stride : (rows.stop - 1) * stride + size])
            shape, line = (len(tile), (tile.shape[1] - size) // stride + 1, self.depth, self.row), self.row * x.itemsize
            steps = tile.nbytes // len(tile), self.depth // size * stride * line, line, x.itemsize
            yield np.ndarray(shape, x.dtype, tile, 0, steps)  # `Unfold` would take longer than a small product


def _channels_outermost(x: Array) -> Array:
    """`x`, copied if its examples lie whole pages apart: their cache conflict misses cost more than the copy."""
    is_aliased = type(x) is np.ndarray and x.flags.c_contiguous and len(x) >= LONG_BATCH and not x.strides[0] % 4096
    return x.swapaxes(0, 1).copy().swapaxes(0, 1) if is_aliased else x


def contiguous(x: Array) -> Array:
    if x.flags.c_contiguous:
        return x
    run = x.shape[-1] * x.itemsize
    if type(x) is np.ndarray and x.strides[-1] == x.itemsize and x.strides[-2] != run:
        return x.view(f"V{run}").copy().view(x.dtype)  # NumPy moves a short run faster as one element
    return x.copy()
