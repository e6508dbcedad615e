"""Running a minigrad function thousands of times, at the cost of only those ops whose inputs have changed."""

from collections.abc import Sequence
from typing import Any

from ...autograd.trace import TRACE, Trace
from ...core.op import Array, Op


class Replay(Trace):
    """A record of the ops of one run. The arrays are kept alive, so their `id`s can name the values of later runs."""

    def __init__(self, inputs: Sequence[Array]) -> None:
        super().__init__(TRACE.get())
        self.is_complete = True  # whether the ops are all that the results depend on
        self._inputs = inputs
        self._steps: list[tuple[Op, Sequence[Array], set[int], tuple[Array, ...]]] = []
        self._latest: dict[int, Array] = {}

    def record(self, op: Op, inputs: Sequence[Array], out: Any) -> Any:
        out = super().record(op, inputs, out)
        parts = tuple([part.view() for part in _parts(out)])  # an op may return its input
        self._steps.append((op, inputs, set(map(id, inputs)), parts))
        return parts if type(out) is tuple else parts[0]

    def escape(self, tensor: Any, how: str) -> None:
        self.is_complete = False
        super().escape(tensor, how)

    def run(self, inputs: Sequence[Array], wanted: Sequence[Array]) -> list[Array] | None:
        """What the `wanted` arrays become for these inputs. `None` if a size changes, which Python may have used."""
        values, changed = self._latest.copy(), set()
        for first, new in zip(self._inputs, inputs):
            if new.tobytes() != values.get(id(first), first).tobytes():
                values[id(first)] = new
                changed.add(id(first))
        for op, operands, names, parts in self._steps:
            if not changed.isdisjoint(names):
                for first, new in zip(parts, _parts(op(*[values.get(id(x), x) for x in operands]))):
                    if new.shape != first.shape:
                        return None
                    values[id(first)] = new
                    changed.add(id(first))
        self._latest = values
        return [values.get(id(y), y) for y in wanted]


def _parts(out: Any) -> tuple[Array, ...]:
    return out if type(out) is tuple else (out,)
