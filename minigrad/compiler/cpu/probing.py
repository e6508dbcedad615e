"""The native interpreter for a table of probes, the fast path of `jit`'s guards."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from ...core.dtypes import int64
from . import machine
from .ir import Function, Module, Pointer, Variable
from .objects import as_builtin, data_of

_FIELDS = 7  # as in `Probe`


@cache
def _run_probes() -> Callable[[Any], int]:
    code = Function(Module(), Pointer)
    table = data_of(code.parameters[0], 0).to(int64)
    rows, words = table + 1, table + _FIELDS
    with code.loop(1, table.load()) as number:
        row = rows + number * _FIELDS
        source, address, function, key, mask, expected = [(row + field).load() for field in range(_FIELDS - 1)]
        address += (words + source * _FIELDS).load()
        word = Variable(code.constant(int64, 0))
        with code.when(function == 0):
            word.value = Pointer(code, int64, code.define(f"inttoptr {address} to ptr")).load()
        with code.when(function != 0):
            word.value = code.call((row + 2).follow(int64), address, key)
        (words + number * _FIELDS).store(word.value)
        with code.when(word.value & mask != expected):
            code.ret(number)
    code.ret(table.load())
    name = code.finish("probe")
    return as_builtin(machine.compiled(str(code.module), machine.host()), name)


def prober(rows: Sequence[Sequence[int]], kept: Any) -> Callable[[], int]:
    """A function that gives the number of the first probe to fail, or else how many there are."""
    table = np.array([len(rows), *[field for row in rows for field in row]], int64)
    return partial(_run_probes(), (table, kept))
