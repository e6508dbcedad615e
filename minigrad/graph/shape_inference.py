"""Shape inference for a custom op, which has no rule for it: by trial runs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.graph import Value, as_tuple
from ..core.op import Array, Op, Spec
from ..core.sizes import Size


def infer_by_trial(op: Op, inputs: Sequence[Value], examples: Sequence[Array]) -> Any:
    """The `Spec`s of a custom op's results, from a run. A second run tells which axes follow dynamic sizes."""
    first = op(*examples)
    axes = [(size, at, axis) for at, x in enumerate(inputs) for axis, size in enumerate(x.shape)]
    dynamic = [entry for entry in axes if isinstance(entry[0], Size)]
    second, larger = first, examples
    if dynamic:
        larger = [
            np.resize(a, [2 * n + 3 if isinstance(size, Size) else n for n, size in zip(a.shape, x.shape)])
            if Size in map(type, x.shape)
            else a
            for a, x in zip(examples, inputs)
        ]
        try:
            second = op(*larger)
        except Exception:  # such data is not what it takes, so any axis may vary
            second = None

    def size_of(part: int, axis: int, number: int) -> Any:
        other = None if second is None else as_tuple(second)[part].shape[axis]
        for size, at, each in sorted(dynamic, key=lambda entry: entry[2] != axis):
            if (examples[at].shape[each], larger[at].shape[each]) == (number, other):
                return size
        return number if other == number else None

    specs = [
        Spec(tuple([size_of(part, axis, number) for axis, number in enumerate(y.shape)]), y.dtype)
        for part, y in enumerate(as_tuple(first))
    ]
    return tuple(specs) if type(first) is tuple else specs[0]
