"""The scheduler's IR: statements on views of buffers. Its builder, `Plan`, chooses layouts and splits reductions."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

import numpy as np

from ...core.dtypes import DType, float32, float64, int64
from ...core.graph import Node
from ...core.op import Op, Shape
from ...ops.arrays.reduce import Reduction, Sum
from ...ops.base.axes import with_size
from ...ops.base.broadcasts import collapsed
from ...ops.base.operands import Cast
from ...ops.elementwise.arithmetic import Add, Multiply
from ...ops.linalg.product import Matmul
from .tuning import Tuning
from .views import Buffer, Runs, View, common_shape, cuts, inner_stride, length, merged, run, split


class Offset(Op):
    """The offset in memory of an index along an axis, with a bounds check."""

    size: int
    stride: int


class Gather(Op):
    """Loads from its first operand, at the offsets in its second."""


class Scatter(Op):
    """Stores its first operand at the offsets in its second. With a `fold`, it accumulates there."""

    fold: type[Reduction] | None


class Best(Op):
    """Top-k: the indices of the `count` largest or smallest elements, the best first, `stride` apart in the result."""

    count: int
    largest: bool
    nan_wins: bool
    stride: int


class ProductSum(Sum, internal=True):
    """The sum of a dot product. As in any matrix product, it accumulates in its own type."""


class Statement(NamedTuple):
    """An op on flattened views of one length; only the operands of a matmul keep their axes.

    Any other is elementwise, or a fold: a reduction, scan, top-k or scatter. A fold carries a dependence along the
    runs where `folded` has a stride of 0, and so must visit those elements in order.
    """

    op: Op
    inputs: tuple[View, ...]
    result: View
    folded: Runs | None = None


class NumPyCall(NamedTuple):
    """A node without a native form, which falls back to NumPy."""

    node: Node
    inputs: tuple[View, ...]
    results: tuple[View, ...]
    is_patch: bool = False  # whether it updates its first input in place; see `patches.py`


class Algorithm(NamedTuple):
    """An op with a kernel of its own, such as a factorization; see `algorithms.py`. Each view is strided."""

    op: Op
    inputs: tuple[View, ...]
    results: tuple[View, ...]


class Repeat(NamedTuple):
    """A loop of so many steps; or with a `condition`, a `while` if there is no number and an `if` if that is 1."""

    times: int | None
    condition: View | None
    body: "list[Item]"
    kept: set[Buffer]  # what it writes for its later steps, or for the items after it


class Block(NamedTuple):
    """One native function, which runs for each `group` of the `batch` examples. Only its `results` outlive it."""

    batch: int
    group: int
    body: "list[Item]"
    results: set[Buffer]


Item: TypeAlias = Statement | Algorithm | NumPyCall | Repeat | Block


def constant(content: np.ndarray) -> View:
    """A view of a constant. A uniform one, such as the zeros that a gradient starts from, is a broadcast scalar."""
    shape, content = content.shape, collapsed(content)
    if content.size > 1 and content.dtype.kind in "biuf" and content.itemsize <= 8:
        bits = content.view(f"u{content.itemsize}")
        content = np.array(content.flat[0]) if bits.min() == bits.max() else content
    return Buffer(content.size, content.dtype, np.array(content, order="C")).view(content.shape).broadcast(shape)


def fresh(shape: Shape, dtype: DType, order: Sequence[int] | None = None) -> View:
    """A view of a new buffer."""
    return Buffer(math.prod(shape), dtype).view(shape, order)


def order_like(*views: View) -> list[int]:
    """An order of axes that most of the largest of these views lie in, as with NumPy's `order="K"`."""
    sizes = [view.collapse().size for view in views]
    orders = [view.order for view, size in zip(views, sizes) if size == max(sizes)]
    order, everything = max(orders, key=orders.count), range(views[0].ndim)
    if order == sorted(order):
        return list(everything)
    return [*order[:-1], *[axis for axis in everything if axis not in order], order[-1]]


def _fits(*all_runs: Runs) -> bool:
    return common_shape(set().union(*map(cuts, all_runs))) is not None


class Plan:
    """A list of statements, with a method to add each kind."""

    def __init__(self, tuning: Tuning) -> None:
        self.tuning = tuning
        self.items: list[Item] = []
        self.rewritten = Counter[Buffer]()  # and how often; in all others, each element is written once
        self.depth = 0  # of the block and the loops that items are being added to
        self._packed: dict[View, View] = {}
        self._offsets: dict[tuple[View, int, int, int], View] = {}

    def copy(self, x: View, order: Sequence[int] | None = None) -> View:
        """A contiguous copy, by default in C order."""
        return self.write(fresh(x.shape, x.dtype, order), x)

    def strided(self, x: View) -> View:
        return x if x.is_strided else self.copy(x, order_like(x))

    def reshape(self, x: View, shape: Shape) -> View:
        return x.reshape(shape) or self.copy(x).buffer.view(shape)

    def _add(self, op: Op, inputs: Sequence[View], result: View, order: Sequence[int]) -> View:
        if not _fits(*[x.flatten(order).runs for x in (*inputs, result)]):
            inputs = [self.strided(x) for x in inputs]
        target = result.flatten(order)
        folded = target.runs if isinstance(op, Scatter | Best) else None
        self.items.append(Statement(op, tuple([x.flatten(order) for x in inputs]), target, folded))
        return result

    def compute(self, op: Op, dtype: DType, *inputs: View) -> View:
        """An elementwise op. Along an axis where all operands are broadcast, it is computed once."""
        shape = np.broadcast_shapes(*[x.shape for x in inputs])
        needed = np.broadcast_shapes(*[x.collapse().shape for x in inputs])
        operands = [x.collapse().broadcast(needed) for x in inputs]
        order = order_like(*operands)
        return self._add(op, operands, fresh(needed, dtype, order), order).broadcast(shape)

    def write(self, target: View, x: View, *, adds: bool = False) -> View:
        x = x.broadcast(target.shape)
        # In the order of `x`, the kernel that computes it can write it too.
        order = order_like(x if x.order[-1:] == target.order[-1:] else target)
        return self._add(Add() if adds else Cast(target.dtype), (target, x) if adds else (x,), target, order)

    def mark_rewritten(self, x: View) -> View:
        self.rewritten[x.buffer] += 1
        return x

    def offsets(self, indices: View, axis: Runs) -> View:
        """Indices as checked offsets. They are cached, since a second check would delay in-place updates of state."""
        key = indices, self.rewritten[indices.buffer], length(axis), inner_stride(axis)
        if key not in self._offsets:
            self._offsets[key] = self.compute(Offset(*key[2:]), int64, indices)
        return self._offsets[key]

    def gather(self, table: View, offsets: View) -> View:
        order = range(table.ndim)
        return self._add(Gather(), (table, offsets.broadcast(table.shape)), fresh(table.shape, table.dtype), order)

    def scatter(self, target: View, offsets: View, values: View, fold: type[Reduction] | None = None) -> None:
        inputs = values.broadcast(target.shape), offsets.broadcast(target.shape)
        self._add(Scatter(fold), inputs, target, range(target.ndim))

    def _splits(self, wanted: int, examples: int, is_possible: Callable[[int], bool]) -> int:
        """Into how many equal parts to split a sum: about as many as wanted, and if possible between the examples."""
        wanted = min(wanted, self.tuning.max_splits)

        def penalty(parts: int) -> tuple[bool, float]:
            return examples >= self.tuning.min_groups and examples % parts != 0, abs(math.log(parts / wanted))

        return min(filter(is_possible, range(2, 2 * wanted + 1)), key=penalty, default=1) if wanted > 1 else 1

    def reduce(self, op: Reduction, x: View) -> View:
        order = order_like(x)
        result = fresh(op.kept_shape(x), x.dtype, order)  # type: ignore[arg-type]
        target = result.broadcast(x.shape).flatten(order)
        source = (x if _fits(x.flatten(order).runs, target.runs) else self.copy(x, order)).flatten(order)
        (outer, moves), *rest = target.runs or [(1, 1)]

        def in_parts(parts: int) -> Runs:
            return merged([run(parts, result.size), run(outer // parts, 0), tuple(rest)])

        def can_divide(parts: int) -> bool:
            return not outer % parts and _fits(source.runs, in_parts(parts))

        wanted = min(x.size // result.size // self.tuning.sum_split_terms, x.size // self.tuning.split_size)
        if not moves and wanted > 1 and (parts := self._splits(wanted, x.shape[order[0]], can_divide)) > 1:
            partial = Buffer(parts * result.size, float64 if type(op) is Sum and x.dtype == float32 else x.dtype)
            self.items.append(Statement(op, (source,), View(partial, (in_parts(parts),)), in_parts(parts)))
            source = partial.view((partial.size,))
            target = target.with_axes([merged([run(parts, 0), run(result.size, 1)])])
        self.items.append(Statement(op, (source,), target, target.runs))
        return result.with_axes([runs for axis, runs in enumerate(result.axes) if op.keepdims or axis not in op.axes])

    def scan(self, op: Op, x: View, axis: int, reverse: bool) -> View:
        x, order = self.strided(x), order_like(x)
        result = fresh(x.shape, x.dtype, order)
        source, target = (view.along(axis, (None, None, -1 if reverse else 1)).flatten(order) for view in (x, result))
        folded = result.along(axis, (0, 1, 1)).broadcast(x.shape).flatten(order).runs
        self.items.append(Statement(op, (source,), target, folded))
        return result

    def best(self, x: View, axis: int, count: int, *, largest: bool, nan_wins: bool) -> View:
        order = order_like(x)
        result = fresh(with_size(x.shape, axis, count), int64, order)
        op = Best(count, largest, nan_wins, inner_stride(result.axes[axis]))
        self._add(op, (x,), result.along(axis, (0, 1, 1)).broadcast(x.shape), order)
        return result

    def matmul(self, left: View, right: View, *, transposed: bool = False) -> View:
        """A matrix product. `transposed` asks for a column-major result."""
        rows, columns = left.axes[-2], right.axes[-1]
        if length(rows) * math.prod(right.shape[-2:]) <= self.tuning.max_tiny_matmul:
            left, right = left.with_axes([*left.axes, ()]), right.with_axes([*right.axes[:-2], (), *right.axes[-2:]])
            shape = np.broadcast_shapes(left.shape, right.shape)
            operands, order = [left.broadcast(shape), right.broadcast(shape)], range(len(shape))
            terms = self._add(Multiply(), operands, fresh(shape, left.dtype), order)
            return self.reduce(Sum((len(shape) - 2,), False), terms)
        if self.depth and not columns and left.shape[-1] <= self.tuning.row_padding and left.is_strided:
            return self._gemm(right.mT, left.mT).mT  # short rows, which the loop has transposed once
        if not (rows and columns) and inner_stride(left.axes[-1]) == 1 == inner_stride(right.axes[-2]):
            # With a vector, tiles would be mostly padding. Dot products read both operands contiguously.
            left = left.with_axes([*left.axes[:-1], (), left.axes[-1]])
            right = right.with_axes([*right.axes[:-2], (), columns, right.axes[-2]])
            terms = self.compute(Multiply(), left.dtype, left, right)
            kind = ProductSum if terms.shape[-1] <= self.tuning.split_size else Sum
            return self.reduce(kind((terms.ndim - 1,), False), terms)
        left_is_strided, right_is_strided = (x.with_axes(x.axes[-2:]).is_strided for x in (left, right))
        # Copying a few weights costs less than a column-major result does in the kernels that read it.
        is_small = right.size <= right.buffer.size and 2 * right.shape[-2] <= left.shape[-2]
        if left_is_strided and (transposed or not (right_is_strided or is_small)):
            return self._gemm(right.mT, left.mT).mT
        return self._gemm(left, right if right_is_strided else self.copy(right))

    def _gemm(self, left: View, right: View) -> View:
        """A matmul statement. Only its left operand may have axes of several runs."""
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        (m, k), n = left.shape[-2:], right.shape[-1]
        left, right = left.broadcast((*batch, m, k)), right.broadcast((*batch, k, n))
        # Split-K: a small result of long sums, such as a weight's gradient, is a sum of partial products.
        is_small, terms = math.prod(batch) * m * n <= 32 * k, left.axes[-1]
        wanted = min(k // self.tuning.matmul_split_terms, max(32, k // (4 * m))) if is_small else 1
        examples = terms[0][0] if terms else 1
        parts = self._splits(wanted, examples, lambda n: not k % n and bool(split(terms, (n, k // n))))
        if parts > 1:
            across, depth = split(left.axes[-1], (parts, k // parts)) or ()
            left = left.with_axes([across, *left.axes[:-1], depth])
            across, depth = split(right.axes[-2], (parts, k // parts)) or ()
            right = right.with_axes([across, *right.axes[:-2], depth, right.axes[-1]])
        result = fresh((*left.shape[:-1], n), left.dtype)
        self.items.append(Statement(Matmul(), (left, right), result.flatten(range(result.ndim))))
        return self.reduce(Sum((0,), False), result) if parts > 1 else result

    @contextmanager
    def _nested(self) -> Iterator[list[Item]]:
        outer, offsets, self.items = self.items, self._offsets.copy(), []
        self.depth += 1
        yield self.items
        self.items, self._offsets, self.depth = outer, offsets, self.depth - 1

    @contextmanager
    def repeat(self, times: int | None, condition: View | None, kept: Sequence[View]) -> Iterator[None]:
        """Make a loop of the items that are added in a `with` block. It has to be within a `block`."""
        with self._nested() as body:
            yield
        self.items.append(Repeat(times, condition, body, {x.buffer for x in kept}))

    @contextmanager
    def block(self, results: Sequence[View], batch: int = 1, group: int = 1) -> Iterator[None]:
        """Make one native function of the items that are added in a `with` block, unless they are within one."""
        if self.depth:
            yield
            return
        with self._nested() as body:
            yield
        self._pack_weights(body, {x.buffer for item in leaves(body) for x in results_of(item)})
        self.items.append(Block(batch, group, body, {x.buffer for x in results}))

    def group_size(self, batch: int) -> int:
        """How many independent examples a thread should take through a loop together."""
        most = self.tuning.max_group_examples
        return math.ceil(batch / max(math.ceil(batch / most), 2 if batch >= most // 2 else 1))

    def _pack_weights(self, body: list[Item], made: set[Buffer]) -> None:
        """Pack each matrix that a loop multiplies by once, before it. Padding the rows avoids cache conflicts."""
        for position, item in enumerate(body):
            if isinstance(item, Repeat):
                self._pack_weights(item.body, made)
            elif isinstance(item, Statement) and isinstance(item.op, Matmul):
                left, right = item.inputs
                if right.ndim == 2 and right.buffer not in made and not right.loop_strides:
                    if right not in self._packed or right.buffer in self.rewritten:
                        depth, width = right.shape
                        rows = fresh((depth, width + self.tuning.row_padding), right.dtype).along(1, (0, width, 1))
                        self._packed[right] = self.write(rows, right)
                    body[position] = item._replace(inputs=(left, self._packed[right]))


def leaves(items: Iterable[Item]) -> Iterator[Statement | Algorithm | NumPyCall]:
    """The items, with those of loops and blocks in their place."""
    for item in items:
        yield from leaves(item.body) if isinstance(item, Repeat | Block) else [item]


def results_of(item: Statement | Algorithm | NumPyCall) -> Sequence[View]:
    return [item.result] if isinstance(item, Statement) else item.results
