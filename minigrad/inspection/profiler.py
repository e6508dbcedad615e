"""`profile`: the calls, time and memory of each op, forward and backward."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from ..autograd.tape import Node
from ..autograd.trace import TRACE, Trace
from ..core.graph import as_tuple
from ..core.op import Array, Op
from .tables import in_bytes, table


@dataclass
class Cost:
    """What the calls of one op took. `bytes` is the size of their new arrays, in all."""

    calls: int = 0
    seconds: float = 0.0
    bytes: int = 0


class Profile:
    """The `Cost` of each op by name, in `forward` and in `backward`; and the `seconds` of the whole block."""

    def __init__(self) -> None:
        self.forward: dict[str, Cost] = {}
        self.backward: dict[str, Cost] = {}
        self.seconds = 0.0

    def __repr__(self) -> str:
        costs = [(name, way, cost) for way in ("forward", "backward") for name, cost in getattr(self, way).items()]
        costs.sort(key=lambda row: -row[2].seconds)
        total = sum(cost.seconds for *_, cost in costs)
        rows = [
            (name, way, f"{c.calls:,}", f"{c.seconds * 1e3:.3f}", f"{c.seconds / (total or 1):.0%}", in_bytes(c.bytes))
            for name, way, c in costs
        ]
        foot = f"{total * 1e3:.3f} ms in ops, of {self.seconds * 1e3:.3f} ms; all run eagerly, under mg.jit too"
        return table(("Op", "Pass", "Calls", "ms", "Share", "Memory"), rows, text_columns=2, foot=foot)


@contextmanager
def profile() -> Iterator[Profile]:
    """A context manager that measures the ops of this thread. Print what it gives for a table, the slowest first.

    A jitted function runs eagerly meanwhile, so its ops are shown, but not its compiled speed.

    >>> x = mg.ones(1000, requires_grad=True)
    >>> with mg.profile() as p:
    ...     mg.exp(x).sum().backward()
    >>> p.forward["exp"].bytes, p.backward["exp"].calls
    (4000, 1)
    """
    profiler = _Profiler(TRACE.get(), result := Profile())
    profiler.refuse("it calls mg.profile")
    profiler.suspend("it calls mg.profile")
    restore, start = TRACE.set(profiler), perf_counter()
    try:
        yield result
    finally:
        result.seconds = perf_counter() - start
        TRACE.reset(restore)


class _Profiler(Trace):
    is_observer = True

    def __init__(self, outer: Trace | None, result: Profile) -> None:
        super().__init__(outer)
        self._result = result
        self._current: Cost | None = None  # the op or the rule under way, which pays for all within it

    def _charged(self, costs: dict[str, Cost], op: Op, work: Any, *arguments: Any) -> Any:
        if self._current:
            return work(*arguments)
        cost = self._current = costs.setdefault(op._name, Cost())
        start = perf_counter()
        try:
            return work(*arguments)
        finally:
            cost.seconds += perf_counter() - start
            cost.calls += 1
            self._current = None

    def intercept(self, op: Op, inputs: Sequence[Array]) -> Any:
        if (result := super().intercept(op, inputs)) is not None or self._current:
            return result
        return self._charged(self._result.forward, op, op, *inputs)

    def record(self, op: Op, inputs: Sequence[Array], out: Any) -> Any:
        if self._current:
            self._current.bytes += sum(_new_bytes(y, op, inputs) for y in as_tuple(out))
        return super().record(op, inputs, out)

    def backward_class(self, usual: Any) -> Any:
        profiler = self

        class Timed(super().backward_class(usual)):  # type: ignore[misc]
            def _apply_rule(self, node: Node, *rest: Any) -> None:
                assert node.op is not None
                profiler._charged(profiler._result.backward, node.op, super()._apply_rule, node, *rest)

        return Timed


def _new_bytes(out: Array, op: Op, inputs: Sequence[Array]) -> int:
    if type(out) is not np.ndarray:
        return 0 if op._is_view else getattr(out, "nbytes", 0)
    if any(type(x) is np.ndarray and np.may_share_memory(out, x) for x in inputs):
        return 0
    return int(out.base.nbytes if type(out.base) is np.ndarray else out.nbytes)
