"""The fast path of guards: checks on Python objects that native code makes, several times as fast as Python would.

A probe reads one word, from memory or by a function of Python's C API, and compares some of its bits. Later probes
may take that word for an address. The first to fail ends the run, so a probe is safe if those before it have checked
the type of its object. Where one fails, the guard is checked again in Python.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ....core import cpython
from ....core.dtypes import DType
from ....core.op import Shape

_ALL_BITS, _INT_BITS, _C_CONTIGUOUS = -1, 0xFFFFFFFF, 1


class Probe(NamedTuple):
    source: int  # the probe whose word is added to the address. The first one's is zero.
    address: int
    function: int = 0  # called with the address and the key; without one, the word at the address is read
    key: int = 0
    mask: int = 0
    expected: int = 0
    word: int = 0


class Probes:
    def __init__(self) -> None:
        self.rows = [Probe(0, 0)]
        self._kept: list[Any] = []  # or another object could get the address

    def __len__(self) -> int:
        return len(self.rows)

    def address(self, item: Any) -> int:
        self._kept.append(item)
        return id(item)

    def add(self, probe: Probe) -> "Found":
        self.rows.append(probe)
        return Found(self, len(self.rows) - 1, 0)

    def at(self, item: Any) -> "Found":
        return Found(self, 0, self.address(item))

    def compiled(self) -> Callable[[], int]:
        """A function that gives how many probes have passed; none, if there is no native code."""
        try:
            from ...cpu.probing import prober
        except (ImportError, OSError):
            return int
        return prober(self.rows, self._kept) if cpython.CAN_READ_OBJECTS else int


class Found(NamedTuple):
    """An object or a number that the probes will reach at run time. Its methods add probes on it."""

    probes: Probes
    source: int
    address: int

    def _field(self, offset: int) -> "Found":
        return self.probes.add(Probe(self.source, self.address + offset))

    def slot(self, kind: type, name: str) -> "Found":
        return self._field(cpython.slot_offset(kind, name))

    def target(self) -> "Found":
        """What a pointer points to."""
        return self._field(0)

    def first_item(self) -> "Found":
        """The first item of a tuple."""
        return self._field(cpython.ITEMS)

    def call(self, function: str, key: int = 0) -> "Found":
        """The result of a function of the C API, which must not give a new reference."""
        return self.probes.add(Probe(self.source, self.address, cpython.c_address(function), key))

    def equals(self, number: int, mask: int = _ALL_BITS) -> None:
        self.probes.rows[self.source] = self.probes.rows[self.source]._replace(mask=mask, expected=number)

    def is_(self, item: Any) -> None:
        self.equals(self.probes.address(item))

    def is_a(self, kind: type) -> "Found":
        self._field(cpython.TYPE).is_(kind)
        return self

    def has_length(self, length: int) -> None:
        """Check the length of a list or a dict."""
        self._field(cpython.LENGTH).equals(length)

    def has_owners(self, count: int) -> "Found":
        self._field(cpython.REFERENCES).equals(count, _INT_BITS)
        return self

    def holds(self, dtype: DType) -> None:
        """Check for an array of this dtype."""
        self.is_a(np.ndarray)._field(cpython.DTYPE).is_(dtype)

    def is_array(self, shape: Shape, dtype: DType, *, owners: int = 0) -> None:
        """Check for a C-contiguous array. With `owners`, also that only so many references can see its memory."""
        self.holds(dtype)
        self._field(cpython.FLAGS).equals(_C_CONTIGUOUS, _C_CONTIGUOUS)
        self._field(cpython.NDIM).equals(len(shape), _INT_BITS)
        sizes = self._field(cpython.SHAPE)
        for axis, size in enumerate(shape):
            sizes._field(axis * cpython.WORD).equals(size)
        if owners:
            self.has_owners(owners)._field(cpython.BASE).equals(0)
