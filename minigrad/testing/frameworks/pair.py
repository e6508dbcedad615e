"""The adapter for a pair of NumPy functions: the forward pass, and a `vjp` that the user hands in."""

from collections.abc import Sequence
from typing import Any, Protocol, cast

from ...core.op import Array
from .base import Flat, Framework, Pass, Snapshot


class WithRule(Protocol):
    """A flat function that comes with its own pullback."""

    def with_pullback(self, inputs: Sequence[Array], how: Pass) -> tuple[list[Array], Any]: ...


class NumPyPair(Framework):
    features = frozenset({"strides"})

    def pullback(self, f: Flat, inputs: Sequence[Array], how: Pass) -> tuple[list[Array], Flat]:
        def pull(grads: Sequence[Array]) -> list[Array]:
            given = Snapshot(self, how, inputs=inputs, grads=grads)
            found: list[Array] = rule(grads)
            given.refuse_writes("backward")
            return found

        given = Snapshot(self, how, inputs=inputs)
        outputs, rule = cast(WithRule, f).with_pullback(inputs, how)
        given.refuse_writes("forward")
        return outputs, pull
