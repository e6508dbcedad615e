"""Ops with side effects, which must happen once a call."""

from typing import Any

from .op import QUIET, Array, Op


class Once(Op):
    """An op with a side effect. It is no `Primitive`, so passes neither drop, merge, fold nor reorder it."""

    inline = False

    def _run(self, *inputs: Array) -> Any:
        return QUIET.copy().run(self.forward, *inputs)
