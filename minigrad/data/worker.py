"""Inside a worker process: setting it up, and serving one task after another."""

import contextvars
import multiprocessing
import os
import pickle
import shutil
import signal
import stat
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..autograd.modes import AUTOCAST, RECORDING
from ..core import dtypes
from ..tensors.tensor import Tensor, wrap
from .fetching import Fetcher, WorkerInfo, current_worker
from .randomness import CopiedGenerators, Streams, derived

NAME = "minigrad-loader-"  # of a worker's process, before its number
_DESCRIPTORS = Path("/proc/self/fd")


class Job(NamedTuple):
    """What a worker needs for all its tasks."""

    fetcher: Fetcher
    worker_init_fn: Callable[[int], object] | None
    num_workers: int
    seed: int
    default_dtype: dtypes.DType


@dataclass
class Parcel:
    """A job on its way to a worker. A forked worker inherits it, and any other finds it in a file.

    In the pipe that starts a process, a large dataset would block the parent for good if the process died early.
    """

    folder: Path
    job: Job | Path
    offsets: dict[int, int] = field(default_factory=dict)  # from `read_offsets`, for a fork

    def __reduce__(self) -> tuple[Any, ...]:
        path = self.folder / os.urandom(8).hex()
        try:
            with path.open("wb") as file:
                ForkingPickler(file, pickle.HIGHEST_PROTOCOL).dump(self.job)
        except (AttributeError, TypeError, pickle.PicklingError) as error:
            raise TypeError(
                f"DataLoader: workers that are not forked need a dataset and functions that can be pickled ({error}); "
                "define them at the top level of a module, or set num_workers=0"
            ) from error
        return Parcel, (self.folder, path)

    def open(self) -> Job:
        if isinstance(path := self.job, Path):
            with path.open("rb") as file:
                self.job = pickle.load(file)
            path.unlink()
        return self.job  # type: ignore[return-value]


class Failure:
    """An exception on its way to the loader, with its traceback as text."""

    def __init__(self, error: BaseException) -> None:
        self._note = (
            f"It was raised in worker {_number()} of a DataLoader:\n{''.join(traceback.format_exception(error))}"
        )
        self._summary, self._pickle = f"{type(error).__name__}: {error}", b""
        with suppress(Exception):
            self._pickle = pickle.dumps(error)

    def error(self) -> BaseException:
        error: BaseException = RuntimeError(self._summary)
        with suppress(Exception):  # not every exception survives pickling
            error = pickle.loads(self._pickle)
        error.add_note(self._note.rstrip())
        return error


class _BatchPickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, Tensor) and item.requires_grad:
            raise RuntimeError("a gradient cannot flow back into a worker; .detach() the batch, or set num_workers=0")
        if type(item) is Tensor and type(array := item._value()) is np.ndarray:
            return wrap, (array,)  # which spares the loader a copy
        return NotImplemented


_ready: list[Any] = []  # the fetcher and the copied generators; or the failure to set them up


def _number() -> int:
    return int(multiprocessing.current_process().name.removeprefix(NAME))


def begin(parcel: Parcel) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the loader, which ends its workers
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the script's own handler may save a checkpoint
    threading.Thread(target=_follow_parent, args=(parcel.folder,), daemon=True).start()
    try:
        _reopen(parcel.offsets)
        _ready[:] = contextvars.Context().run(_set_up, parcel.open())
    except BaseException as error:
        _ready[:] = [Failure(error)]


def read_offsets() -> dict[int, int]:
    """By descriptor, the offset of each regular file that is open for reading only, where the system lists them."""
    offsets = {}
    for link in _DESCRIPTORS.glob("*"):
        with suppress(OSError):
            if stat.S_ISREG(link.stat().st_mode) and not link.lstat().st_mode & stat.S_IWUSR:
                offsets[int(link.name)] = os.lseek(int(link.name), 0, os.SEEK_CUR)
    return offsets


def _reopen(offsets: dict[int, int]) -> None:
    """Give a forked worker offsets of its own. With shared ones, it would read where another has just sought."""
    for descriptor, offset in offsets.items():
        with suppress(OSError), (_DESCRIPTORS / str(descriptor)).open("rb", buffering=0) as own:
            own.seek(offset)
            os.dup2(own.fileno(), descriptor)


def _follow_parent(folder: Path) -> None:
    """End with the parent, even if that is killed."""
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _set_up(job: Job) -> list[Any]:
    dtypes.set_default_dtype(job.default_dtype)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # OpenMP's threads hang after a fork
    generators, seed = CopiedGenerators(), derived(job.seed, _number())
    current_worker[:] = [WorkerInfo(_number(), job.num_workers, seed >> 32, job.fetcher.dataset)]
    if job.worker_init_fn:
        with Streams(seed):
            job.worker_init_fn(_number())
    return [job.fetcher, generators]


def answer_to(task: Path) -> Path:
    return task.with_suffix(".answer")


def serve(path: Path) -> None:
    """Do the task in this file, unless it has been withdrawn, and leave the answer beside it."""
    with suppress(FileNotFoundError):
        task = path.read_bytes()
        try:
            _send(_ready[0] if isinstance(_ready[0], Failure) else contextvars.Context().run(_fetch, task), path)
        except BaseException as error:
            _send(Failure(error), path)
    for stream in filter(None, (sys.stdout, sys.stderr)):  # a worker ends by being killed
        with suppress(OSError, ValueError):
            stream.flush()


def _fetch(message: bytes) -> Any:
    (fetcher, generators), (task, is_recording, autocast) = _ready, pickle.loads(message)
    RECORDING.set(is_recording)
    AUTOCAST.set(autocast)
    if task.seed is not None:
        generators.seed(task.seed)
    return fetcher(task)


def _send(answer: Any, path: Path) -> None:
    with answer_to(path).open("wb") as file:
        _BatchPickler(file, pickle.HIGHEST_PROTOCOL).dump(answer)
