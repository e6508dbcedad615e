"""The ONNX forms of ops that move, index, reduce and order elements."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from ...core.dtypes import bool_, float32, float64, int64, uint64
from ...core.sizes import Size, written
from ...ops.arrays import keys
from ...ops.arrays.cumulative import Cumprod
from ...ops.arrays.keys import NEW_AXIS, WHOLE, Key
from ...ops.base.axes import with_size
from ...ops.kernels.summation import SHORT_SUM
from .builder import FIRST, LAST, NoForm, Wire, int32


def _sliced(x: Wire, axis: int, start: Any, stop: Any, step: Any) -> Wire:
    if step is not None and (step >= 0) is not True:  # going backwards, ONNX clamps the start unlike Python
        if (step <= 0) is not True:  # only a run knows which way
            raise NoForm
        x, step = x.flip(axis), -step
        start, stop = (None if bound is None else -1 - bound for bound in (start, stop))
    bounds = [0 if start is None else start, LAST if stop is None else stop, 1 if step is None else step]
    if written(tuple(bounds)) == (0, LAST, 1):
        return x
    return x.slice(axis, *[max(FIRST, min(bound, LAST)) if type(bound) is int else bound for bound in bounds])


def _indexed(x: Wire, ndim: int, key: Key, arrays: Sequence[Wire]) -> Wire:
    """`x[key]`: first the new axes, then the slices, then the integers and arrays."""
    entries, remaining = keys.expand_ellipsis(key, ndim), iter(arrays)
    x = x.unsqueeze(*[axis for axis, entry in enumerate(entries) if entry is NEW_AXIS])
    picks = {}
    for axis, entry in enumerate(entries):
        if entry is NEW_AXIS or type(entry) is tuple:
            x = _sliced(x, axis, *entry or WHOLE)
        else:
            picks[axis] = (next(remaining) if type(entry) is str else x.board.of(entry, int64)).cast(int64)
    if not arrays or len(picks) == 1:
        for axis in reversed(picks):
            x = x.take(picks[axis], axis)
        return x
    others = [axis for axis in range(len(entries)) if axis not in picks]
    shape = reduce(Wire.__add__, picks.values())("Shape")
    first, *rest = [pick("Expand", shape).unsqueeze(-1) for pick in picks.values()]
    x = x.transpose([*picks, *others])("GatherND", first.joined(-1, *rest))
    depth, at = max(array.ndim for array in arrays), keys.advanced_axis(key, ndim)
    return x.transpose([*range(depth, depth + at), *range(depth), *range(depth + at, depth + len(others))])


def _offsets(x: Wire) -> Wire:
    """Where each element lies in `x` flattened. An op that reads these tells its reverse where to write."""
    return x.board.range(x("Size")).reshape_as(x)


def _combined(x: Wire, offsets: Wire, values: Wire, reduction: str) -> Wire:
    values = values("Expand", offsets("Shape")).flat()
    return x.flat().scattered(offsets.flat(), values, reduction=reduction).reshape_as(x)


def _last_turns(x: Wire, offsets: Wire) -> Wire:
    """For each write, the last that goes to the same place. ONNX leaves open which of those would win."""
    return _combined(x.board.full(x("Shape"), 0, int64), offsets, _offsets(offsets), "max").flat().take(offsets)


def _assign(op: Any, x: Wire, values: Wire, *arrays: Wire) -> Wire:
    offsets = _indexed(_offsets(x), x.ndim, op.key, arrays)
    if arrays:
        values = values("Expand", offsets("Shape")).flat().take(_last_turns(x, offsets))
    return _combined(x, offsets, values, "none")


def _last_writes(op: Any, *arrays: Wire) -> Wire:
    x = arrays[0].board.full(op.shape, 0, int64)
    offsets = _indexed(_offsets(x), len(op.shape), op.key, arrays)
    return _last_turns(x, offsets).equals(_offsets(offsets))


def _add_at(op: Any, x: Wire, *inputs: Wire) -> Wire:
    offsets, total = _offsets(x), x
    for key, values, arrays in op.patches(inputs):
        total = _combined(total, _indexed(offsets, x.ndim, key, arrays), values, "add")
    return total


def _max_at(op: Any, x: Wire, values: Wire, *arrays: Wire) -> Wire:
    offsets = _indexed(_offsets(x), x.ndim, op.key, arrays)
    out = _combined(x, offsets, values, "max")
    return _combined(x.is_nan(), offsets, values.is_nan(), "max").choose(math.nan, out) if x.is_float else out


def _unfolded(op: Any, x: Wire, batch: int) -> Wire:
    """The windows of the axes after the first `batch`."""
    for axis, size, stride, dilation, span in reversed(
        [*zip(range(batch, LAST), op.size, op.stride, op.dilation, op.span)]
    ):
        starts = x.board.of(0, int64)("Range", x.length(axis) - (span - 1), stride)
        x = x.take(starts.unsqueeze(1) + x.board.range(size) * dilation, axis)
    end = batch + 2 * op.rank
    return x.transpose([*range(batch), *range(batch, end, 2), *range(batch + 1, end, 2)])


def _fold(op: Any, windows: Wire) -> Wire:
    batch = windows.ndim - 2 * op.rank
    out = windows.board.full([*windows.shape[:batch], *op.spatial], 0, windows.dtype)
    return _combined(out, _unfolded(op, _offsets(out), batch), windows, "add")


def _pad(op: Any, x: Wire) -> Wire:
    return x("Pad", [pair[side] for side in (0, 1) for pair in op.widths], op.fill) if op.widths else x


def _sum(op: Any, x: Wire) -> Wire:
    """ONNX Runtime adds floats one by one, and integers as floats."""
    if x.is_float:
        is_short = type(count := op.count(x)) is int and count <= SHORT_SUM
        return (x if is_short else x.cast(float64)).reduce("ReduceSum", op.axes, op.keepdims)
    for axis in op.axes:
        x = _cumsum(x.cast(int64)("Pad", [1, 0], 0, [axis]), axis).slice(axis, -1)
    return x if op.keepdims or not op.axes else x("Squeeze", op.axes)


def _signed(x: Wire) -> Wire:
    """In the same order, and of a type that ONNX Runtime can rank."""
    return x.cast(int64) ^ FIRST if x.dtype == uint64 else x.cast(int32) if x.dtype == bool_ else x


def extreme(x: Wire, kind: str, axes: Sequence[int], keepdims: bool = True) -> Wire:
    """ONNX does not say what NaN does to a maximum."""
    signed = _signed(x)
    out = _by_halves(signed, kind, axes, keepdims) if signed.dtype == int64 else signed.reduce(kind, axes, keepdims)
    if x.is_float:
        return x.is_nan().any(axes, keepdims).choose(math.nan, out)
    return out ^ FIRST if x.dtype == uint64 else out


def _by_halves(x: Wire, kind: str, axes: Sequence[int], keepdims: bool) -> Wire:
    """The extreme of int64, on which ONNX Runtime before 1.32 errs from 2**31 on. float64 holds each half exactly."""
    low = x & 0xFFFFFFFF
    high = (x - low).cast(float64)
    is_best = high.equals(high.reduce(kind, axes))
    rest = is_best.choose(low.cast(float64), -math.inf if kind == "ReduceMax" else math.inf)
    return high.reduce(kind, axes, keepdims).cast(int64) + rest.reduce(kind, axes, keepdims).cast(int64)


def _position(op: Any, x: Wire) -> Wire:
    along = {"axis": op.axes[0], "keepdims": int(op.keepdims)}
    out = _signed(x)("ArgMax" if op._name == "argmax" else "ArgMin", **along)
    return x.is_nan().any(op.axes, op.keepdims).choose(x.is_nan()("ArgMax", **along), out) if x.is_float else out


def _limits(x: Wire) -> tuple[Any, Any]:
    if x.is_float or x.dtype == bool_:
        return (-math.inf, math.inf) if x.is_float else (False, True)
    return np.iinfo(x.dtype).min, np.iinfo(x.dtype).max


def _argsort(x: Wire, axis: int, count: Any, descending: Any = False) -> Wire:
    """`TopK` puts the lower index of a tie first, as we do, but has no place for NaN."""
    # An older ONNX Runtime crashes if there are no rows, so an axis that may be empty gets one more.
    spare = [at for at, size in enumerate(x.shape or ()) if at != axis and (type(size) is not int or not size)]

    def top(x: Wire, count: Any) -> Wire:
        if spare:
            x = x("Pad", [0] * len(spare) + [1] * len(spare), 0, spare)
        if may_be_none := type(count) is not int or not count:  # it takes at least one, so there is one more
            x = x("Pad", [0, 1], _limits(x)[not descending], [axis])
        inputs = [x, x.board.of([count + 1 if may_be_none else count], int64)]
        order = x.board.add("TopK", inputs, [x.dtype, int64], axis=axis, largest=int(descending))[1]
        padded = spare + [axis] * may_be_none
        return order("Slice", [0] * len(padded), [-1] * len(padded), padded) if padded else order

    if type(descending) is Size:  # for `topk`, it can follow from the sign of an input
        return x.board.of(descending, bool_).choose(_argsort(x, axis, count, True), _argsort(x, axis, count))
    if not x.is_float:
        return top(_signed(x), count)
    if x.dtype == float32:  # float64 has room above all its numbers
        return top(x.is_nan().choose(math.inf, x.cast(float64)("Min", 1e300)), count)
    order = top(x.is_nan().choose(0, x), x.length(axis))
    return order("GatherElements", top(x.is_nan().cast(int32)("GatherElements", order, axis=axis), count), axis=axis)


def _cumsum(x: Wire, axis: int = 0, **attributes: int) -> Wire:
    return x("CumSum", x.board.of(axis, int32), **attributes)


def _searchsorted(ordered: Wire, values: Wire, side: str) -> Wire:
    """Sorts both together, and counts the elements of `ordered` that come before each value."""
    first, second = (values.flat(), ordered) if side == "left" else (ordered, values.flat())
    both, border = first.joined(0, second), first("Size")
    order = _argsort(both, 0, both("Size"))
    counts = order.scattered(order, _cumsum((order >= border if side == "left" else order < border).cast(int64)))
    return (counts.slice(0, 0, border) if side == "left" else counts.slice(0, border)).reshape_as(values)


def _distinct(op: Any, x: Wire) -> list[Wire]:
    """`Unique`, of each element's rank, since it has no place for NaN."""
    flat = x.flat()
    order = _argsort(flat, 0, flat("Size"))
    own, before = flat.take(order), flat.take(order.take(_offsets(order) - 1))
    same = own.equals(before) | (own.is_nan() & before.is_nan()) if op.equal_nan else own.equals(before)
    ranks = order.scattered(order, _cumsum((~same).cast(int64))).reshape(x.shape[0], math.prod(x.shape[1:]))
    rows = ranks("Pad", [0, 0, 0, 1], 0)("Pad", [0, 0, 1, 0], LAST)  # ONNX Runtime crashes if they are empty
    return [part.slice(0, 0, -1) for part in x.board.add("Unique", [rows], [int64] * 4, axis=0)[1:]]


def _scanned(op: Any, step: Callable[..., Wire], first: Wire, *sequences: Wire) -> Wire:
    """Each running `step(total, *items)`, from `first`. An extra item keeps `Scan` from being empty."""
    ndim, start = sequences[0].ndim, first("Squeeze", [op.axis])
    items = [(x.flip(op.axis) if op.reverse else x).cast(first.dtype).joined(op.axis, first) for x in sequences]
    items = [x.transpose([op.axis, *range(op.axis), *range(op.axis + 1, ndim)]) for x in items]

    def running(total: Wire, *items: Wire) -> list[Wire]:
        new = step(total.of_rank(ndim - 1), *items).of_rank(ndim - 1)
        return [new, total if getattr(op, "exclusive", False) else new]

    _, out = first.board.scan(running, [start], items, False)
    out = out.slice(0, 0, -1).transpose([*range(1, op.axis + 1), 0, *range(op.axis + 1, ndim)])
    return out.flip(op.axis) if op.reverse else out


def _row(x: Wire, axis: int, fill: Any) -> Wire:
    """One step of a scan along `x`, in the type that the scan is carried in."""
    return x.board.full(with_size(x.shape, axis, 1), fill, float64 if x.is_float else x.dtype)


def _prod(op: Any, x: Wire) -> Wire:
    if x.is_float:
        return x.reduce("ReduceProd", op.axes, op.keepdims)
    for axis in op.axes:  # ONNX Runtime would multiply integers as floats
        ones = _row(x, axis, 1)
        x = _scanned(Cumprod(axis, False, False), Wire.__mul__, ones, x)
        x = ones.joined(axis, x).slice(axis, -1)
        x.shape = ones.shape
    return x if op.keepdims or not op.axes else x("Squeeze", op.axes)


def _running_extreme(op: Any, x: Wire) -> Wire:
    low, high = _limits(x)
    kind, start = ("Max", low) if op._name == "cummax" else ("Min", high)
    return _scanned(op, lambda total, item: total(kind, item), _row(x, op.axis, start), x)


def _recurrence(op: Any, terms: Wire, links: Wire) -> Wire:
    def step(total: Wire, term: Wire, link: Wire) -> Wire:
        return term + (total.equals(0) | link.equals(0)).choose(0, total * link)

    zeros, links = _row(terms, op.axis, 0), links.cast(float64)
    links = links.joined(op.axis, zeros) if op.reverse else zeros.joined(op.axis, links)
    return _scanned(op, step, zeros, terms, links.slice(op.axis, 0, terms.length(op.axis)))


def _place(op: Any, values: Wire, indices: Wire) -> Wire:
    shape = with_size(values.shape, op.axis, op.length)
    return values.board.full(shape, 0, values.dtype).scattered(indices, values, axis=op.axis)


def _stack(op: Any, *parts: Wire) -> Wire:
    first, *others = [part.unsqueeze(op.axis) for part in parts]
    return first.joined(op.axis, *others)


RULES: dict[str, Callable[..., Any]] = {
    "reshape": lambda op, x: x.reshape(*op.shape),
    "transpose": lambda op, x: x.transpose(op.axes),
    "broadcast_to": lambda op, x: x("Expand", op.shape),
    "concatenate": lambda op, x, *others: x.joined(op.axis, *others),
    "stack": _stack,
    "as_size": lambda op, n: n.board.full([0, n.cast(int64)("Max", 0), (-n.cast(int64))("Max", 0)], False, bool_),
    "pad": _pad,
    "unfold": lambda op, x: _unfolded(op, x, x.ndim - op.rank),
    "fold": _fold,
    **dict.fromkeys(["index", "slice", "select"], lambda op, x, *arrays: _indexed(x, x.ndim, op.key, arrays)),
    "assign": _assign,
    "last_writes": _last_writes,
    "add_at": _add_at,
    "max_at": _max_at,
    "nonzero": lambda op, mask: mask.cast(bool_)("NonZero"),
    "sum": _sum,
    "prod": _prod,
    "max": lambda op, x: extreme(x, "ReduceMax", op.axes, op.keepdims),
    "min": lambda op, x: extreme(x, "ReduceMin", op.axes, op.keepdims),
    "any": lambda op, x: x.any(op.axes, op.keepdims),
    "all": lambda op, x: ~(~x.cast(bool_)).any(op.axes, op.keepdims),
    "argmax": _position,
    "argmin": _position,
    "argsort": lambda op, x: _argsort(x, op.axis, op.count, op.descending),
    "pick": lambda op, x, indices: x("GatherElements", indices, axis=op.axis),
    "place": _place,
    "searchsorted": lambda op, ordered, values: _searchsorted(ordered, values, op.side),
    "repeated_indices": lambda op, counts: _searchsorted(
        _cumsum(counts.cast(int64)), counts.board.range(counts.cast(int64).reduce("ReduceSum", [0], False)), "right"
    ),
    "distinct": _distinct,
    "cumsum": lambda op, x: _cumsum(
        x.cast(float64) if x.is_float else x, op.axis, exclusive=int(op.exclusive), reverse=int(op.reverse)
    ),
    "cumprod": lambda op, x: _scanned(op, Wire.__mul__, _row(x, op.axis, 1), x),
    "cummax": _running_extreme,
    "cummin": _running_extreme,
    "recurrence": _recurrence,
}
