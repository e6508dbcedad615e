"""This process as one rank of an MPI job: joining it, keeping in step with the others, and leaving it."""

import atexit
import os
import signal
import sys
import time
import zlib
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from ..core.op import Array
from .launcher import is_mpichs_rank, launched, own_cpus

_ENDED = "has ended"
_PIECE = 1 << 26  # bytes in one message. Open MPI counts in 32 bits, and a sum takes as much memory again.


def _pieces(flat: Array) -> list[Array]:
    size = _PIECE // flat.itemsize
    return [flat[start : start + size] for start in range(0, flat.size, size)]


class Job:
    def __init__(self, mpi: Any) -> None:
        self._mpi, self._pid = mpi, os.getpid()
        self._world = mpi.COMM_WORLD.Dup()  # so that the user's own messages cannot meet ours
        self.rank: int = self._world.rank
        self.size: int = self._world.size
        self._report, sys.excepthook = sys.excepthook, self._abort
        atexit.register(self._leave)

    def agree(self, action: str, number: float = 0) -> Array:
        """Check that all ranks enter one collective, since MPI would hang or mix up bytes. Gathers their numbers."""
        actions, numbers = self._meet(action, number)
        for rank, other in enumerate(actions):
            if other != action:
                error = RuntimeError if other == _ENDED else ValueError
                raise error(f"the ranks are out of step: rank {self.rank} {action}, but rank {rank} {other}")
        return numbers

    def _meet(self, action: str, number: float) -> tuple[list[str], Array]:
        table = np.empty((self.size, 2))
        self._world.Allgather(np.array([zlib.crc32(action.encode()), number], np.float64), table)
        is_same = len(set(table[:, 0].tolist())) == 1
        return [action] if is_same else self._world.allgather(action), table[:, 1]

    def all_reduce(self, array: Array) -> None:
        for piece in _pieces(array.reshape(-1)):
            self._world.Allreduce(self._mpi.IN_PLACE, piece)

    def broadcast(self, array: Array) -> None:
        for piece in _pieces(array.reshape(-1).view(np.uint8)):
            self._world.Bcast(piece)

    def _is_running(self) -> bool:
        return os.getpid() == self._pid and not self._mpi.Is_finalized()

    def _abort(self, *exception: Any) -> None:
        self._report(*exception)
        if self._is_running():
            _flush()
            time.sleep(0.5)  # on an abort, the launcher drops the output that it has not yet forwarded
            self._mpi.COMM_WORLD.Abort(1)

    def _leave(self) -> None:
        # Whatever its status, a rank that ends says so to those that wait for it.
        _flush()
        while self._is_running() and set(self._meet(_ENDED, 0)[0]) != {_ENDED}:
            pass


@cache
def current() -> Job | None:
    """The job, which the first call joins; `None` for a process on its own."""
    if (size := launched()) == 1:
        return None
    try:
        mpi = import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:  # the latter if it finds no MPI library
        raise ImportError(
            f"this process is one of several from an MPI launcher, but cannot reach the others ({error}); "
            "pip install mpi4py, and mpich if the system has no MPI"
        ) from error
    if size and mpi.COMM_WORLD.size != size:
        raise RuntimeError(
            f"the launcher started {size} processes, but MPI sees {mpi.COMM_WORLD.size}; "
            "use the mpiexec of the MPI library that mpi4py loads"
        )
    _limit_blas()
    return Job(mpi) if mpi.COMM_WORLD.size > 1 else None


def _leave_unjoined() -> None:
    """End the job if this rank exits before it has joined, since MPICH's launcher would leave the others waiting."""
    if current.cache_info().currsize or not is_mpichs_rank():
        return
    _flush()
    if hasattr(sys, "last_value"):  # an uncaught exception; a signal does make the launcher end the job
        signal.raise_signal(signal.SIGTERM)
    if "mpi4py.MPI" not in sys.modules:  # else the program has started MPI itself, and the others may never join
        with suppress(ImportError):
            if job := current():
                job._leave()


def _flush() -> None:
    for stream in sys.stdout, sys.stderr:
        with suppress(OSError, ValueError, AttributeError):  # closed, or None
            stream.flush()


def _limit_blas() -> None:
    """Limit BLAS to this rank's CPUs. NumPy has loaded it by now, so it is too late for an environment variable."""
    with suppress(ImportError):
        for library in import_module("threadpoolctl").ThreadpoolController().select(user_api="blas").lib_controllers:
            library.set_num_threads(min(library.num_threads, own_cpus()))


if launched() != 1:
    atexit.register(_leave_unjoined)
