"""Generating the source of a Python function at run time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class Source:
    """The body of a function. Objects enter it by `name`, so no text of the user's ever becomes code."""

    def __init__(self, **namespace: Any) -> None:
        self._namespace = namespace
        self._names: dict[int, str] = {}
        self._lines: list[str] = []

    def name(self, item: Any) -> str:
        name = self._names.setdefault(id(item), f"_{len(self._names)}")
        self._namespace[name] = item
        return name

    def define(self, names: dict[str, Any]) -> None:
        self._namespace.update(names)

    def add(self, *lines: str) -> None:
        self._lines += lines

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.add(head)
        start = len(self._lines)
        yield
        self._lines[start:] = ["    " + line for line in self._lines[start:] or ["pass"]]

    def function(self, parameters: str) -> Callable[..., Any]:
        text = "\n    ".join([f"def compiled_call({parameters}):", *self._lines])
        exec(compile(text, "<minigrad.jit>", "exec"), self._namespace)
        function: Callable[..., Any] = self._namespace.pop("compiled_call")
        return function
