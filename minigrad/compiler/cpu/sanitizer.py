"""`MINIGRAD_CHECK_BUFFERS`, a sanitizer for the compiler: a kernel that writes out of bounds raises."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from ...core.dtypes import DType
from ...core.errors import JitError
from ...core.op import Array
from ..schedule.fusion import Routine
from ..schedule.memory import aligned
from ..schedule.views import Buffer
from . import runner, thread_pool
from .program import NativeProgram, Region, as_bytes
from .runner import FIRST_FREE_SLOT, Call, Place

_ZONE = 4096  # bytes on each side of a buffer


class _Guarded:
    """A copy of some bytes between two guard zones."""

    def __init__(self, original: np.ndarray, dtype: DType, number: int) -> None:
        # Each buffer has a filling of its own. For floats it is a signalling NaN, which even `+= 0` changes.
        unsigned = np.dtype(f"u{dtype.itemsize}")
        word = np.array(np.inf, dtype).view(unsigned) + number + 1 if dtype.kind == "f" else 0xA5 ^ (number % 64)
        self._zone = np.full(_ZONE // dtype.itemsize, word, unsigned).view(np.uint8)
        self._all = np.concatenate([self._zone, original, self._zone])
        self.original, self.inside = original, self._all[_ZONE:-_ZONE]

    def is_intact(self) -> bool:
        return self._all[:_ZONE].tobytes() == self._zone.tobytes() == self._all[-_ZONE:].tobytes()


class CheckedProgram(NativeProgram):
    """A program that reuses no memory, and runs each kernel on one thread, on guarded copies of its buffers."""

    def _find_lifetimes(self) -> dict[Buffer, tuple[int, int]]:
        for step in self._steps:
            if isinstance(step, Routine):
                _space_out(step, self._target.tuning.alignment)
        return dict.fromkeys(super()._find_lifetimes(), (0, len(self._steps)))

    def _safe_in_place(self, replaces: Mapping[int, Buffer | None]) -> set[int]:
        return set()

    def _region(self, steps: list[Any]) -> Region:
        return Region(lambda arrays: any(map(partial(self._run_checked, arrays), steps)), None, is_parallel=False)

    def _run_checked(self, arrays: tuple[Array, ...], step: Any) -> int:
        assert self._library
        name, tasks, _, operands, _ = self._code[step]
        buffers = list(dict.fromkeys(x.buffer for x in operands))
        copies = [_Guarded(self._bytes(buffer, arrays), buffer.dtype, n) for n, buffer in enumerate(buffers)]
        places = [Place(FIRST_FREE_SLOT + buffers.index(x.buffer), x.offset * x.dtype.itemsize) for x in operands]
        schedule = runner.schedule([Call(self._library.address(name), tasks, False, places)])
        scratch = _Guarded(thread_pool.new_memory(workspace=0).view(np.uint8), np.dtype(np.uint8), len(buffers))
        for gap in _gaps(step, copies[0].inside):
            gap[:] = 0xA5
        run = runner.runner(self._target, release_gil=True)
        fault: int = run((schedule, scratch.inside, None, *[copy.inside for copy in copies]))

        def require(condition: object, where: str) -> None:
            if not condition:
                raise JitError(f"kernel {self._steps.index(step)} wrote {where}; this is a bug in minigrad")

        require(scratch.is_intact(), "outside its scratch space")
        require(all((gap == 0xA5).all() for gap in _gaps(step, copies[0].inside)), "outside a loop's temporary")
        for buffer, copy in zip(buffers, copies):
            require(copy.is_intact(), f"outside a buffer of {buffer.size} {buffer.dtype}")
            if any(x.buffer is buffer for x in step.results):
                copy.original[:] = copy.inside
            require(np.array_equal(copy.original, copy.inside), "into a buffer that it should only read")
        return fault

    def _bytes(self, buffer: Buffer, arrays: tuple[Array, ...]) -> Any:
        slot, start = self._places[buffer]
        return as_bytes(arrays[slot], buffer)[start : start + buffer.nbytes]


def _space_out(loop: Routine, alignment: int) -> None:
    """Put a guard zone after each of the temporaries, which share one buffer."""
    buffers, loop.locals = [*loop.temporaries, *loop.locals], []
    sizes = [aligned(buffer.nbytes, alignment) + _ZONE for buffer in buffers]
    *offsets, loop.workspace_size = accumulate(sizes, initial=0)
    loop.temporaries = dict(zip(buffers, offsets))
    loop.take_own_workspace()


def _gaps(step: Any, workspace: np.ndarray) -> Iterator[np.ndarray]:
    if isinstance(step, Routine):
        for buffer, start in step.temporaries.items():
            yield workspace.reshape(step.tasks, -1)[:, start + buffer.nbytes :][:, :_ZONE]
