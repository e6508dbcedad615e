"""Ops for graphs with dynamic sizes: they turn a `Size` into a tensor, or a tensor into a size."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from ...core import dtypes
from ...core.devices import on_device
from ...core.dtypes import DType
from ...core.op import Array, Effect, Primitive, Spec, Symbol
from ...core.sizes import Size, graph_for, most, names_in, numbered


class Number(Primitive):
    """A size as a 0-d tensor."""

    number: float | Size
    dtype: DType

    def forward(self) -> Array:
        return np.asarray(self.number, self.dtype)

    def infer(self) -> Spec:
        return Spec((), self.dtype)


class Arange(Primitive):
    start: int
    stop: int
    step: int

    def forward(self) -> Array:
        return np.arange(self.start, self.stop, self.step, dtype=np.int64)

    def infer(self) -> Spec:
        return Spec((most(-((self.start - self.stop) // self.step), 0),), dtypes.int64)


def apply_nullary(op: Primitive) -> Array:
    """The result of an op without inputs: an array, or with a size among its settings, a symbolic tensor."""
    graph = graph_for(op._settings)
    return graph.tensor(op) if graph else op()


def positions(start: Any, stop: Any = None, *, like: Array = None) -> Array:
    """`np.arange`, also of sizes. It is on the GPU if the array `like` is."""
    start, stop = (0, start) if stop is None else (start, stop)
    if type(start) is Size or type(stop) is Size:
        return apply_nullary(Arange(start, stop, 1))
    return np.arange(start, stop, like=like) if on_device(like) else np.arange(start, stop)


class Require(Primitive):
    """A shape guard: checks at run time what tracing assumed of the sizes. Gives true, or raises `ValueError`."""

    holds: bool | Size
    message: str
    _effect = Effect.CHECK

    def _at(self, sizes: Mapping[str, int]) -> Self:
        numbers = numbered(sorted(set(names_in(self.holds))), sizes)
        return super()._at(sizes)._with(message=f"{numbers}, but {self.message}")

    def forward(self) -> Array:
        if not self.holds:
            raise ValueError(self.message)
        return np.asarray(True)

    def infer(self) -> Spec:
        return Spec((), dtypes.bool_)


class AsSize(Primitive):
    """An empty array of shape `(0, max(n, 0), max(-n, 0))`, which makes the integer `n` known as a size."""

    _effect = Effect.MAY_FAIL

    def forward(self, n: Array) -> Array:
        return np.empty((0, max(int(n), 0), max(-int(n), 0)), bool)

    def infer(self, n: Spec) -> Spec:
        return Spec((0, None, None), dtypes.bool_)


def as_size(x: Any) -> Any:
    """The `Size` of an integer that is not known until a graph runs, or of a symbolic tensor with one; else `None`."""
    if isinstance(getattr(x, "_data", None), Symbol) and not x.ndim and dtypes.is_integer(x.dtype):
        _, above, below = AsSize()(x).shape
        return above - below
    return x if type(x) is Size and x.is_integer else None
