"""Dual tensors, which carry a tangent under `jvp`. Each wraps an ordinary tensor, its primal.

The tape has two layers there. Primals and tangents are recorded as usual, for gradients that are taken outside. The
duals are recorded too, for those that are taken inside, whose backward rules thus run on duals.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn
from weakref import ref

from ..autograd.modes import RECORDING, STRICT_EXPORTS, holding
from ..autograd.trace import TRACE, Trace
from ..core.dtypes import DType
from ..core.op import Array, Op, Operand, Shape
from ..tensors.tensor import Tensor, wrap

# The tangent, and a probe that starts at kinks; see `forward.py`. `None` is zero.
Tangents = tuple[Tensor | None, Tensor | None]


class Dual(Operand):
    """What a tensor holds in place of an array while it has a tangent."""

    __slots__ = ("primal", "_tangents", "level", "shape", "dtype", "ndim", "size")
    shape: Shape
    dtype: DType
    _is_dual = True

    def __init__(self, primal: Tensor, tangents: Tangents | Callable[[], Tangents], level: "DualLevel") -> None:
        self.primal, self._tangents, self.level, data = primal, tangents, level, primal._data
        self.shape, self.dtype, self.ndim, self.size = data.shape, data.dtype, data.ndim, data.size

    @property
    def tangents(self) -> Tangents:
        if callable(self._tangents):
            self._tangents = self._tangents()
        return self._tangents

    @property
    def device(self) -> str:
        return self.primal.device

    @property
    def _has_history(self) -> bool:
        return True

    def mapped(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """The dual tensor after a change of layout, which the `function` makes to the primal and the tangents."""
        with holding(TRACE, self.level.outer):
            primal, (tangent, probe) = function(self.primal), [t if t is None else function(t) for t in self.tangents]
        return self.level.wrap(primal, (tangent, probe))

    def _apply(self, op: Op, inputs: tuple[Array, ...]) -> NoReturn:
        raise RuntimeError(f"{op._name}: this value belongs to a call of jvp that has ended; return it from there")


class DualLevel(Trace):
    """The trace of one call of `jvp`. Nested calls are nested levels, so none confuses another's tangents."""

    is_nested = False  # whether another level has begun within it

    def __init__(self) -> None:
        super().__init__(TRACE.get())
        self._modes_outside, self._is_in_last_pass = RECORDING.depth(), False
        self._duals: list[ref[Tensor]] = []
        self._limit = 1024
        self._replaced: Any = None
        for level in dual_levels():
            level.is_nested = True

    def dual_of(self, x: Any) -> Dual | None:
        return x._data if isinstance(x, Tensor) and type(x._data) is Dual and x._data.level is self else None

    def wrap(self, primal: Tensor, tangents: Tangents = (None, None)) -> Tensor:
        return wrap(Dual(primal, tangents, self), primal._edge)

    def is_stopped(self) -> bool:
        """Whether tangents are cut off, as gradients are: by the function's `no_grad`, or in a plain backward pass."""
        return not RECORDING.get() and (self._is_in_last_pass or RECORDING.depth() > self._modes_outside)

    def backpropagate(self, backward: Any, seeds: Sequence[tuple[Any, Array]]) -> Any:
        before, self._is_in_last_pass = self._is_in_last_pass, True
        try:
            return backward.run(seeds)
        finally:
            self._is_in_last_pass = before

    def read(self, tensor: Tensor) -> Array:
        return tensor._data if self.dual_of(tensor) else super().read(tensor)

    def note_tensor(self, tensor: Tensor) -> None:
        if type(tensor._data) is Dual:
            self._remember(tensor)
        if self.outer:
            self.outer.note_tensor(tensor)

    def _remember(self, tensor: Tensor) -> None:
        self._duals.append(ref(tensor))
        if len(self._duals) > self._limit:
            self._duals = [*{id(alive()): alive for alive in self._duals}.values()]  # the dead ones become one
            self._limit = 2 * len(self._duals) + 1024

    def before_write(self, tensor: Tensor) -> None:
        self._replaced = self.dual_of(tensor)
        super().before_write(tensor)

    def after_write(self, tensor: Tensor) -> None:
        old, new, self._replaced = self._replaced, self.dual_of(tensor), None
        if self.is_stopped() and (old or new):  # it keeps its derivative, as it keeps its history
            value = new.primal if new else wrap(tensor._data)
            primal = wrap(value._read(), old.primal._edge if old else tensor._edge)
            tensor._data = Dual(primal, old.tangents, self) if old else primal._data
        if self.dual_of(tensor):
            self._remember(tensor)
        super().after_write(tensor)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Trace a block. After it, the duals that are still alive, in a module's state say, become their primals."""
        try:
            with holding(TRACE, self), holding(STRICT_EXPORTS, True):
                yield
        finally:
            for tensor in [alive() for alive in self._duals]:
                if tensor is not None and (dual := self.dual_of(tensor)):
                    tensor._data = dual.primal._read()
                    tensor._edge = tensor._edge if tensor._edge and tensor.is_leaf else dual.primal._edge
                    if self.outer:
                        self.outer.note_tensor(tensor)
                        self.outer.after_write(tensor)
            self._duals = []


def dual_levels() -> list[DualLevel]:
    """The calls of `jvp` that we are inside, innermost first."""
    levels, trace = [], TRACE.get()
    while trace is not None:
        if isinstance(trace, DualLevel):
            levels.append(trace)
        trace = trace.outer
    return levels
