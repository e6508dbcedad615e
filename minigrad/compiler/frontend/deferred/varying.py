"""Python numbers in an op's settings that differ from call to call, and so are turned into operands.

A position, as in `cache[:, t] = k` or `data[i : i + 32]`, would otherwise be compiled in, and so would an exponent.
"""

from collections import defaultdict
from typing import Any

import numpy as np

from ....core.op import Array, Op
from ....ops.arrays import keys
from ....ops.arrays.index import Assign, Index, Select, Slice, read
from ....ops.arrays.shape import broadcast_to, moveaxis
from ....ops.elementwise.arithmetic import Power

MAY_VARY = {Slice, Select, Index, Assign, Power}
_LONGEST, _MOST_RIVALS = 1 << 12, 8


class History:
    """For the first, second and later such op of a call: its numbers when it was first seen, and which have varied.

    Branches put different ops in one place, which are told apart by the form of their keys.
    """

    def __init__(self) -> None:
        self._seen = defaultdict[int, list[tuple[Any, set[int]]]](list)

    def varied(self, number: int, op: Any, inputs: Any) -> set[int]:
        """Which entries of the key of op `number` have varied; for a power, entry 0 is the exponent."""
        key = op.key if type(op) is not Power else [x.item() for x in inputs[1:] if isinstance(x, np.generic)]
        if number >= _LONGEST:
            return set()
        for first, varied in (rivals := self._seen[number]):
            if key == first:
                return varied
            if list(map(_form, key)) == list(map(_form, first)):
                varied.update([at for at, (old, new) in enumerate(zip(first, key)) if old != new])
                return varied
        if len(rivals) < _MOST_RIVALS:
            rivals.append((key, set()))
        return set()


def _form(entry: Any) -> Any:
    """What must stay the same in an entry of a key, for the result to keep its shape."""
    if type(entry) is tuple and type(entry[0]) is int is type(entry[1]):
        return entry[1] - entry[0], entry[2]
    return type(entry) if type(entry) in (int, float) else entry


def generalized(op: Op, inputs: Any, varied: set[int]) -> Any:
    """The result of the op, with arrays in place of the entries that have `varied`; `None` if that cannot be."""
    if type(op) is Power:
        return op(inputs[0], np.asarray(inputs[1]))
    assert isinstance(op, Index | Assign)
    x, given = inputs[0], list(inputs[1 if isinstance(op, Index) else 2 :])
    spans = [at for at in sorted(varied) if type(op.key[at]) is tuple]
    try:
        shape = keys.selected_shape(op.key, x.shape, given)
    except (IndexError, ValueError):
        return None
    if 0 in shape or (spans and given):
        return None
    key, arrays, homes = list(op.key), list[Array](), list[int]()
    axis = place = 0  # in `x`, and in the result
    for at, entry in enumerate(op.key):
        if entry == keys.ARRAY:
            arrays.append(given.pop(0))
        elif at in spans:
            taken = np.arange(*slice(*entry).indices(x.shape[axis]))
            arrays.append(taken.reshape(-1, *[1] * (len(spans) - 1 - len(homes))))
            homes.append(place)
        elif at in varied:
            arrays.append(np.array(entry))
        key[at] = keys.ARRAY if at in varied else entry
        covered = x.ndim - sum(each not in (keys.NEW_AXIS, keys.REST) for each in op.key) if entry == keys.REST else 1
        axis += 0 if entry is keys.NEW_AXIS else covered
        place += 0 if type(entry) is int else covered
    first = keys.advanced_axis(tuple(key), x.ndim)
    places = list(range(first, first + len(homes)))
    if isinstance(op, Index):
        result = read(tuple(key), x, *arrays)
        return result if places == homes else moveaxis(result, places, homes)
    values = inputs[1] if places == homes else moveaxis(broadcast_to(inputs[1], shape), homes, places)
    return Assign(False, tuple(key))(x, values, *arrays)
