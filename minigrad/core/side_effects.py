"""Ops with side effects, which must happen once a call, however often `jit` restarts that call."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from .op import QUIET, Array, Op


class Journal:
    """The results of the `Once` ops within one call. After `rewind`, those ops replay them instead of running."""

    __slots__ = ("_results", "_position", "_outer", "_restore")

    def __enter__(self) -> None:
        self._results: list[Any] = []
        self._position, self._outer = 0, _JOURNAL.get()
        self._restore = _JOURNAL.set(self)

    def __exit__(self, *exception: object) -> None:
        _JOURNAL.reset(self._restore)

    def result_of(self, act: Callable[[], Any]) -> Any:
        if self._position == len(self._results):
            self._results.append(self._outer.result_of(act) if self._outer else act())
        self._position += 1
        return self._results[self._position - 1]


_JOURNAL: ContextVar[Journal | None] = ContextVar("journal", default=None)


def rewind() -> None:
    """Restart the current call's journal, so that its `Once` ops replay their results."""
    if journal := _JOURNAL.get():
        journal._position = 0


def has_acted() -> bool:
    return bool((journal := _JOURNAL.get()) and journal._results)


class Once(Op):
    """An op with a side effect. It is no `Primitive`, so passes neither drop, merge, fold nor reorder it."""

    def _run(self, *inputs: Array) -> Any:
        act = partial(QUIET.copy().run, self.forward, *inputs)
        return journal.result_of(act) if (journal := _JOURNAL.get()) else act()
