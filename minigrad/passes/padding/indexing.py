"""The padded forms of indexing, assignment and scatters."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.dtypes import int64
from ...core.graph import Node, Value
from ...core.op import Shape, Spec
from ...ops.arrays import keys
from ...ops.arrays.index import AddAt, CheckRange, Index, read
from ...ops.arrays.keys import ARRAY, NEW_AXIS, REST, WHOLE, Key
from ...ops.arrays.shape import BroadcastTo
from ...ops.base.operands import cast
from ...ops.elementwise.arithmetic import add
from ...ops.elementwise.family import where
from ...ops.elementwise.logic import equal, greater_equal, less, logical_and, logical_or
from ...ops.neural.softmax import CheckLabels
from .builder import Builder, Dim, Padded, Unpaddable, agreeing, broadcastable, dims_of, resized

Example = tuple[Key, Shape, Sequence[Any]]  # a key, the shape that it indexes, and its arrays


class _Selection:
    """A key for a padded operand. It is the same at all sizes, since what has no fixed start is moved to the front."""

    def __init__(self, builder: Builder, x: Padded, key: Key, arrays: Sequence[Padded], past: list[Example]) -> None:
        self._builder, self._x = builder, x
        self.arrays = agreeing(arrays) if arrays else []
        given = [Spec(array.shape, int64) for array in arrays]
        self.dims = dims_of(keys.selected_shape(key, x.shape, given), [keys.selected_shape(*e) for e in past])
        first = keys.advanced_axis(key, len(x.dims))
        self.array_axes = range(first, first + max([len(array.dims) for array in arrays], default=0))
        self.moves: dict[int, tuple[Any, range, int]] = {}  # by axis: a name, the positions, their padded number
        self._indexed: list[int] = []
        entries, axis = [], 0
        expanded = [keys.expand_ellipsis(each, len(x.dims)) for each in (key, *[example[0] for example in past])]
        for entry, *earlier in zip(*expanded):
            self._indexed += [axis] if entry == ARRAY else []
            entries.append(entry if entry in (ARRAY, NEW_AXIS) else self._entry(axis, entry, earlier))
            axis += entry is not NEW_AXIS
        if REST in key:  # even if it stands for no axis, it keeps arrays apart
            entries.insert(key.index(REST), REST)
        self.key = tuple(entries)

    def _entry(self, axis: int, entry: Any, earlier: list[Any]) -> Any:
        dim, room = self._x.dims[axis], self._x.value.shape[axis]
        now, past = _positions(entry, dim.size), tuple(map(_positions, earlier, dim.past))
        length = Dim(len(now), tuple(map(len, past)))
        if type(entry) is not int and length == dim and now.step == 1:
            return WHOLE
        bound = min(self._builder.bound(length), room)
        if len({(each.start, each.step) for each in past}) > 1 or (now.step < 0 and length.is_padded):
            self.moves[axis] = (now, past, room), now, bound
            return 0 if type(entry) is int else (0, bound, 1)
        stop = now.start + bound * now.step
        return now.start if type(entry) is int else (now.start, stop if stop >= 0 else None, now.step)

    def at_front(self, x: Value, *, keeps_rest: bool) -> Value:
        for axis, (name, positions, bound) in self.moves.items():
            order = _order(positions, x.shape[axis])[: None if keeps_rest else bound]
            x = self._builder.taken(x, axis, ("front", name, len(order)), order.copy)
        return x

    def put_back(self, x: Value) -> Value:
        for axis, (name, positions, _) in self.moves.items():
            x = self._builder.taken(x, axis, ("back", name), _order(positions, x.shape[axis]).argsort)
        return x

    def indices(self, *, repeats: bool) -> list[Any]:
        """The key's arrays. Their padding is 0, or `repeats` the last true indices."""
        builder, result = self._builder, []
        for array, axis in zip(self.arrays, self._indexed):
            index = builder.repeated(array) if repeats else builder.filled(array, 0)
            if self._x.dims[axis].is_padded:  # they wrap around at the true size, and must fail beyond it
                size = builder.number(self._x.dims[axis])
                index = where(less(index, 0), add(index, size), index)
                index = where(logical_and(greater_equal(index, 0), less(index, size)), index, self._x.value.shape[axis])
            result.append(index)
        return result

    def spread(self, values: Padded, shape: Shape) -> Padded:
        """Values to write, in the padded `shape` of the selection."""
        source = broadcastable(values, tuple([dim.size for dim in self.dims]))
        own = [1 if room == 1 else wanted for room, wanted in zip(source.shape[::-1], shape[::-1])][::-1]
        return Padded(BroadcastTo(shape)(resized(source, own)), self.dims)


def _positions(entry: Any, size: int) -> range:
    return range(entry % size, entry % size + 1) if type(entry) is int else range(size)[slice(*entry)]


def _order(positions: range, size: int) -> Any:
    """A permutation that starts with these positions."""
    first, is_left = np.array(positions, int64), np.ones(size, bool)
    is_left[first] = False
    return np.concatenate([first, np.flatnonzero(is_left)])


def pad_index(builder: Builder, op: Index, inputs: Sequence[Padded], examples: Sequence[Node]) -> Value:
    past: list[Any] = [(each.key, x.shape, arrays) for each, (x, *arrays), _ in examples]  # type: ignore[attr-defined]
    chosen = _Selection(builder, inputs[0], op.key, inputs[1:], past)
    source = chosen.at_front(inputs[0].value, keeps_rest=False)
    return read(chosen.key, source, *chosen.indices(repeats=False))  # type: ignore[no-any-return]


def pad_update(builder: Builder, op: Any, inputs: Sequence[Padded], examples: Sequence[Node]) -> Value:
    """The padding of the values adds nothing, writes what is there already, or repeats the last true write."""
    x, result, sums = inputs[0], inputs[0].value, list[tuple[Key, list[Value]]]()
    patches = [each.patches(operands[1:]) for each, operands, _ in examples]  # type: ignore[attr-defined]

    def summed(target: Value) -> Any:
        all_keys, operands = tuple([key for key, _ in sums]), [part for _, parts in sums for part in parts]
        sums.clear()
        return AddAt(False, all_keys)(target, *operands) if all_keys else target

    for (key, given, arrays), *earlier in zip(op.patches(tuple(inputs[1:])), *patches):
        past = [(patch.key, node.inputs[0].shape, patch.arrays) for patch, node in zip(earlier, examples)]
        chosen = _Selection(builder, x, key, arrays, past)
        indices = chosen.indices(repeats=not isinstance(op, AddAt))
        values = chosen.spread(given, keys.selected_shape(chosen.key, result.shape, indices))
        result = chosen.at_front(summed(result), keeps_rest=True) if chosen.moves else result
        if isinstance(op, AddAt):
            sums.append((chosen.key, [builder.filled(values, -0.0), *indices]))
        else:
            values = Padded(builder.repeated(values, chosen.array_axes), values.dims)
            sliced = values.padded_axes([axis for axis in range(len(values.dims)) if axis not in chosen.array_axes])
            new = builder.filled(values, read(chosen.key, result, *indices), sliced) if sliced else values.value
            result = type(op)(False, chosen.key)(result, new, *indices)
        result = chosen.put_back(summed(result)) if chosen.moves else result
    return summed(result)  # type: ignore[no-any-return]


def pad_check(builder: Builder, op: CheckRange | CheckLabels, x: Padded, examples: Sequence[Node]) -> Value:
    """A check of indices against a size that has varied."""
    name = "stop" if isinstance(op, CheckRange) else "classes"
    stop = Dim(getattr(op, name), tuple([getattr(each.op, name) for each in examples]))
    index, bound, wraps = builder.repeated(x), builder.bound(stop), getattr(op, "start", 0) < 0
    if not stop.is_padded:
        return op(index)  # type: ignore[no-any-return]
    if index.dtype == np.uint64 or getattr(op, "start", 0) not in (0, -stop.size) or getattr(op, "ignored", -1) >= 0:
        raise Unpaddable(op._name)
    wide, size = cast(index, int64), builder.number(stop)
    is_valid = logical_and(greater_equal(add(wide, size) if wraps else wide, 0), less(wide, size))
    if isinstance(op, CheckLabels):
        checked = op._with(classes=bound)(where(logical_or(is_valid, equal(wide, op.ignored)), wide, bound))
        return cast(checked, index.dtype)  # type: ignore[no-any-return]
    return op._with(start=-bound * wraps, stop=bound)(where(is_valid, wide, bound))  # type: ignore[no-any-return]
