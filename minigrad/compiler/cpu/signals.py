"""Ctrl-C in a long native loop. That calls back into Python now and then, which runs the handlers of signals."""

import ctypes
from collections.abc import Iterator

_caught: list[BaseException] = []


def _polls() -> Iterator[bool]:
    """Gives whether a handler has raised. A function would not do, since a handler may run before its `try`."""
    while True:
        try:
            while True:
                yield bool(_caught)
        except GeneratorExit:
            return
        except BaseException as error:
            _caught.append(error)


next(_generator := _polls())
_callback = ctypes.CFUNCTYPE(ctypes.c_int64)(_generator.__next__)
POLL = ctypes.cast(_callback, ctypes.c_void_p).value or 0  # the address of a function, which gives 1 for "stop"


def raise_if_interrupted() -> None:
    if _caught:
        raise _caught.pop()
