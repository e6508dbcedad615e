"""The padded form of each op. Most run as they are; one that combines elements first fills the padding."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ...core.dtypes import DType, bool_, is_float
from ...core.graph import Node, Value
from ...core.op import Effect
from ...ops.arrays.cumulative import Cummax, Cummin, Cumprod, Cumsum, Cumulative, Recurrence
from ...ops.arrays.index import CheckRange, Index, Update
from ...ops.arrays.reduce import All, Argmax, Argmin, Max, Min, Prod, Reduction, Sum
from ...ops.arrays.reduce import Any as AnyOf
from ...ops.arrays.search import Searchsorted
from ...ops.arrays.shape import BroadcastTo, Concatenate, Reshape, Transpose
from ...ops.arrays.sorting import Argsort, Pick, Place
from ...ops.arrays.window import Fold, Pad, Unfold
from ...ops.base.axes import with_size
from ...ops.base.batching import AlongAxis
from ...ops.base.operands import Cast, Detach, Stack
from ...ops.elementwise.arithmetic import minimum
from ...ops.elementwise.family import Elementwise
from ...ops.linalg.product import Matmul
from ...ops.linalg.solvers import MatrixOp, Solver
from ...ops.neural.softmax import CheckLabels
from .builder import Builder, Dim, Dims, Padded, Unpaddable, agreeing, broadcastable, resized
from .indexing import pad_check, pad_index, pad_update

_IDENTITIES = {Sum: -0.0, Cumsum: -0.0, Prod: 1, Cumprod: 1, AnyOf: False, All: True}
_LARGEST = {Max: True, Argmax: True, Cummax: True, Min: False, Argmin: False, Cummin: False}


def pad_op(builder: Builder, op: Any, inputs: Sequence[Padded], dims: Dims, examples: Sequence[Node]) -> Any:
    """The results of an op on padded operands. Its first result has these `dims`, and `examples` are the same node."""
    x = inputs[0]
    match op:  # those whose settings hold sizes
        case Reshape():
            return _reshaped(builder, x, dims)
        case BroadcastTo():
            source = broadcastable(x, op.shape)
            own = (1,) * (len(dims) - len(x.dims)) + source.shape
            return BroadcastTo(tuple([builder.bound(d) if size == 1 else size for size, d in zip(own, dims)]))(source)
        case Index():
            return pad_index(builder, op, inputs, examples)
        case Update():
            return pad_update(builder, op, inputs, examples)
        case CheckRange() | CheckLabels():
            return pad_check(builder, op, x, examples)
        case Pad():
            return _surrounded(builder, op, x, dims, examples)
        case Argsort():
            worst = _worst(x.value.dtype, True) if op.descending else _last_in_order(x.value.dtype)
            count = min(builder.bound(dims[op.axis]), x.value.shape[op.axis])
            return op._with(count=count)(builder.filled(x, worst, [op.axis]))  # the sort is stable
        case Place():
            values, indices = agreeing(inputs)
            bound = builder.bound(dims[op.axis])  # the padding goes to one more place
            placed = op._with(length=bound + 1)(values.value, builder.filled(indices, bound))
            return resized(placed, with_size(placed.shape, op.axis, bound))
        case Fold():
            return _folded(builder, op, x, dims)
    if op._effect is Effect.EXTERNAL or (op._fields and len({repr(each.op) for each in examples}) > 1):
        raise Unpaddable(op._name)
    return _with_fixed_settings(builder, op, inputs)


def _with_fixed_settings(builder: Builder, op: Any, inputs: Sequence[Padded]) -> Any:
    x, rank = inputs[0], max([len(each.dims) for each in inputs])
    match op:
        case Transpose() | Unfold():
            return op(x.value)
        case Elementwise() | Cast() | Detach() | Stack():
            return op(*[builder.repeated(each) if op._effect else each.value for each in agreeing(inputs)])
        case Reduction():
            return op(builder.filled(x, _identity(op, x), op.axes) if x.padded_axes(op.axes) else x.value)
        case Cumulative():
            return op(builder.filled(x, _identity(op, x), [op.axis]) if op.reverse else x.value)
        case Recurrence() if x.padded_axes([op.axis]):  # a link of zero passes nothing on
            terms, links = [builder.filled(each, 0, [op.axis]) for each in agreeing(inputs, _other_axes(op.axis, rank))]
            return op(terms, resized(links, with_size(links.shape, op.axis, terms.shape[op.axis] - 1)))
        case Matmul():
            left, right = agreeing(inputs, range(-rank, -2))
            depth, (a, b) = min(left.value.shape[-1], right.value.shape[-2]), (len(left.dims) - 1, len(right.dims) - 2)
            return op(*[builder.filled(_cut(each, axis, depth), 0, [axis]) for each, axis in ((left, a), (right, b))])
        case MatrixOp() if not any(dim.is_padded for dim in _sides(op, inputs)):
            return op(*map(builder.repeated, agreeing(inputs, range(-rank, -2))))
        case Searchsorted() if not x.padded_axes():
            return op(x.value, inputs[1].value)
        case Searchsorted():
            found = op(builder.filled(x, _last_in_order(x.value.dtype)), inputs[1].value)
            return minimum(found, builder.number(x.dims[0]))
        case Concatenate():
            return _joined(builder, op, agreeing(inputs, _other_axes(op.axis, rank)))
        case Pick():
            source, indices = agreeing(inputs, _other_axes(op.axis, rank))
            return op(source.value, builder.filled(indices, 0))
        case AlongAxis() if not any(each.padded_axes([op.axis]) for each in inputs):
            return op(*[each.value for each in agreeing(inputs, _other_axes(op.axis, rank))])
    raise Unpaddable(op._name)


def _sides(op: MatrixOp, inputs: Sequence[Padded]) -> list[Dim]:
    """The sizes that a factorization depends on. The columns of a right side are independent, as a stack is."""
    sides = [dim for x in inputs for dim in x.dims[-2:]]
    return sides[:-1] if isinstance(op, Solver) else sides


def _other_axes(axis: int, rank: int) -> list[int]:
    return [each - rank for each in range(rank) if each != axis]


def _cut(x: Padded, axis: int, size: int) -> Padded:
    return Padded(resized(x.value, with_size(x.value.shape, axis, size)), x.dims)


def _worst(dtype: DType, largest_wins: bool) -> Any:
    if is_float(dtype):
        return -np.inf if largest_wins else np.inf
    if dtype.kind not in "biu":
        raise Unpaddable(f"the order of {dtype}")
    return not largest_wins if dtype == bool_ else np.iinfo(dtype).min if largest_wins else np.iinfo(dtype).max


def _last_in_order(dtype: DType) -> Any:
    return np.nan if is_float(dtype) else _worst(dtype, False)


def _identity(op: Any, x: Padded) -> Any:
    if type(op) in _LARGEST:
        return _worst(x.value.dtype, _LARGEST[type(op)])
    if type(op) not in _IDENTITIES:
        raise Unpaddable(op._name)
    return _IDENTITIES[type(op)]


def _products(dims: Sequence[Dim], examples: int) -> list[tuple[int, ...]]:
    """The number of elements in the first 0, 1, 2 and more axes, now and in each example."""
    sizes = [(dim.size, *dim.past) for dim in dims]
    return list(accumulate(sizes, lambda a, b: tuple(map(int.__mul__, a, b)), initial=(1,) * (examples + 1)))


def _reshaped(builder: Builder, x: Padded, dims: Dims) -> Any:
    """Reshape each group of axes that maps to a group of axes. It is a view if only their first are padded."""
    examples = len((*x.dims, *dims)[0].past) if x.dims or dims else 0
    before, after = _products(x.dims, examples), _products(dims, examples)
    cuts = [(before.index(size), after.index(size)) for size in dict.fromkeys(before) if size in after]
    value, done = x.value, 0  # the axes before `done` have their new shape
    for (first, start), (last, stop) in pairwise([*cuts[:-1], (len(x.dims), len(dims))] if len(cuts) > 1 else []):
        old, new, rooms = x.dims[first:last], dims[start:stop], value.shape[done : done + last - first]
        outer, inner = value.shape[:done], value.shape[done + last - first :]
        unit = math.prod([dim.size for dim in new if not dim.is_padded])
        if _is_contiguous(old) and _is_contiguous(new):
            count = math.prod(rooms) // unit
            shape = [count if dim.is_padded else dim.size for dim in new]
            value = resized(Reshape((*outer, math.prod(rooms), *inner))(value), (*outer, math.prod(shape), *inner))
        else:
            shape = list(map(builder.bound, new))
            places = _places([dim.size for dim in old], rooms, [dim.size for dim in new], shape)
            flat = Reshape((*outer, math.prod(rooms), *inner))(value)
            value = builder.taken(flat, done, ("reshape", old, rooms, new), places.copy)
        value, done = Reshape((*outer, *shape, *inner))(value), done + len(shape)
    return value if len(cuts) > 1 else Reshape((1,) * len(dims))(value)


def _is_contiguous(dims: Sequence[Dim]) -> bool:
    """Whether the true elements come before all padding."""
    return not any(dim.is_padded for dim in [dim for dim in dims if dim.is_padded or dim.size != 1][1:])


def _places(old: Sequence[int], old_bounds: Sequence[int], new: Sequence[int], new_bounds: Sequence[int]) -> Any:
    """For each element of one padded shape, where another has it."""
    true = np.arange(math.prod(old_bounds)).reshape(old_bounds)[tuple(map(slice, old))]
    places = np.zeros(new_bounds, np.int64)
    places[tuple(map(slice, new))] = true.reshape(new)
    return places.ravel()


def _joined(builder: Builder, op: Concatenate, parts: Sequence[Padded]) -> Any:
    joined = op(*[x.value for x in parts])
    if not any(x.padded_axes([op.axis]) for x in parts[:-1]):
        return joined
    dims, rooms = tuple([x.dims[op.axis] for x in parts]), tuple([x.value.shape[op.axis] for x in parts])
    true = np.concatenate([start + np.arange(dim.size) for start, dim in zip(accumulate(rooms, initial=0), dims)])
    return builder.taken(joined, op.axis, ("join", dims, rooms), lambda: np.pad(true, (0, sum(rooms) - len(true))))


def _surrounded(builder: Builder, op: Pad, x: Padded, dims: Dims, examples: Sequence[Any]) -> Value:
    value, widths = builder.filled(x, op.fill, [axis for axis, dim in enumerate(dims) if dim != x.dims[axis]]), []
    for axis, (dim, (before, after)) in enumerate(zip(dims, op.widths)):
        befores, afters = zip(*[each.op.widths[axis] for each in examples])
        if len(set(befores)) > 1:
            value = _shifted(builder, Padded(value, x.dims), axis, Dim(before, befores), builder.bound(dim), op.fill)
            before = 0
        is_fixed = len(set(befores)) == len(set(afters)) == 1 and x.dims[axis].is_padded
        widths.append((before, after if is_fixed else max(builder.bound(dim) - before - value.shape[axis], 0)))
    return Pad(tuple(widths), op.fill)(value)  # type: ignore[no-any-return]


def _shifted(builder: Builder, x: Padded, axis: int, shift: Dim, bound: int, fill: Any) -> Value:
    """`x` moved along an axis of `bound` elements, whose others are the `fill`."""
    dim, room = x.dims[axis], x.value.shape[axis]
    places = np.full(bound, room)
    places[shift.size : shift.size + dim.size] = np.arange(dim.size)
    source = resized(x.value, with_size(x.value.shape, axis, room + 1), fill)
    return builder.taken(source, axis, ("shift", shift, dim, room, bound), places.copy)


def _folded(builder: Builder, op: Fold, x: Padded, dims: Dims) -> Any:
    first = len(x.dims) - 2 * op.rank
    if x.padded_axes(range(first + op.rank, len(x.dims))):
        raise Unpaddable("windows of varying size")
    axes = zip(dims[first:], x.value.shape[first:], op.stride, op.span)
    spatial = [count * stride + span - 1 if dim.is_padded else dim.size for dim, count, stride, span in axes]
    op = op._with(spatial=tuple(spatial))
    windows = builder.filled(x, -0.0, range(first, first + op.rank))
    return op(resized(windows, (*windows.shape[:first], *op.positions(op.spatial), *op.size)))
