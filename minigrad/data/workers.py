"""The loader's side of its worker processes: a `ProcessPoolExecutor` that never outlives its owner.

Tasks and batches travel as temporary files, and only their names go through the pool. Its pipes would move a large
batch in small pieces, each of which waits for the GIL; and a worker that died in mid-message would hang it for good.
"""

import copy
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
import time
import warnings
import weakref
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any

from ..autograd.modes import AUTOCAST, RECORDING
from . import worker
from .fetching import Fetched, Next, Rows

_POLL = 0.1  # seconds between looks at the workers; Windows also needs them to notice Ctrl-C
_GRACE = 2  # seconds in which a worker may finish an unwanted batch, since it may be writing a cache


def can_start() -> bool:
    """False in a daemonic process, such as another worker, which may have no children."""
    return not multiprocessing.current_process().daemon


def _context(chosen: Any) -> Any:
    """The context to start workers in. Forking needs no `__main__` guard and no pickling, but is safe only on Linux."""
    if isinstance(chosen, str | None):
        usual = "fork" if sys.platform == "linux" else "spawn"
        # Any use of the module, even a progress bar's lock, sets the method to Python's default. So that is no choice.
        method, default = multiprocessing.get_start_method(allow_none=True), multiprocessing.get_all_start_methods()[0]
        return multiprocessing.get_context(chosen or (usual if method in (None, default) else method))
    return chosen


class _Pool:
    """All that has to be cleaned up."""

    def __init__(self, job: worker.Job, context: Any) -> None:
        self.processes: list[Any] = []
        self.pending: dict[Future[None], Path] = {}
        self._owner, self.method = os.getpid(), context.get_start_method()
        self.folder = Path(tempfile.mkdtemp(prefix="minigrad-loader-"))
        recording = copy.copy(context)
        recording.Process = partial(_process, context, self.processes)
        parcel = worker.Parcel(self.folder, job, worker.read_offsets() if self.method == "fork" else {})
        self.executor = ProcessPoolExecutor(job.num_workers, recording, worker.begin, (parcel,))
        _POOLS.add(self)

    def close(self, grace: float = _GRACE) -> None:
        if os.getpid() != self._owner:  # a forked child has only a copy
            return
        try:
            for path in self.pending.values():
                _remove(path)  # so that a task that has not begun does nothing
            wait(self.pending, grace)
        finally:
            self.pending.clear()
            for process in self.processes:
                if process.pid:
                    process.kill()
            with suppress(RuntimeError):  # the garbage collector may call this in the pool's own thread
                self.executor.shutdown()
            shutil.rmtree(self.folder, ignore_errors=True)


def _process(context: Any, processes: list[Any], **options: Any) -> Any:
    processes.append(process := context.Process(**options, name=f"{worker.NAME}{len(processes)}", daemon=True))
    return process


def _remove(path: Path, *ignored: object) -> None:
    with suppress(OSError):
        path.unlink()


def _close_all() -> None:
    for pool in list(_POOLS):
        pool.close()


_POOLS = weakref.WeakSet[_Pool]()
# `atexit` would come too late: `concurrent.futures` registers here to wait for all tasks, however long they take.
threading._register_atexit(_close_all)  # type: ignore[attr-defined]


class Workers:
    """Processes that fetch batches. They end when this is closed or dropped."""

    def __init__(self, job: worker.Job, context: Any) -> None:
        self._pool, self._names = _Pool(job, _context(context)), count()
        self.close = weakref.finalize(self, self._pool.close)

    def map(self, tasks: Iterator[Rows | Next], ahead: int, timeout: float) -> Iterator[Fetched]:
        """The results, in order. The first tasks start now, and a new one whenever a result is taken."""
        for future, path in self._pool.pending.items():  # of an epoch that was broken off
            _remove(path)
            future.add_done_callback(partial(_remove, worker.answer_to(path)))
        self._pool.pending = {future: path for future, path in self._pool.pending.items() if not future.done()}
        return self._results(deque(map(self._submit, islice(tasks, ahead))), tasks, timeout)

    def _results(self, queue: deque[Future[None]], tasks: Iterator[Rows | Next], timeout: float) -> Iterator[Fetched]:
        while queue:
            fetched = self._result(queue.popleft(), timeout)
            queue.extend(map(self._submit, islice(tasks, 1)))
            yield fetched

    def _submit(self, task: Rows | Next) -> Future[None]:
        path = self._pool.folder / str(next(self._names))
        try:
            path.write_bytes(pickle.dumps((task, RECORDING.get(), AUTOCAST.get())))
            with self._starting():
                future = self._pool.executor.submit(worker.serve, path)
        except BaseException as error:
            raise self._ended_by(error)  # noqa: B904
        self._pool.pending[future] = path
        return future

    @contextmanager
    def _starting(self) -> Iterator[None]:
        """A block in which the pool may start a worker."""
        with ExitStack() as stack:
            if not self._pool.processes:  # Python warns of a fork beside any thread, but `jit`'s are ready for one
                stack.enter_context(warnings.catch_warnings(action="ignore", category=DeprecationWarning))
            if sys.platform != "win32" and self._pool.method == "spawn":
                # It inherits the mask, so Ctrl-C cannot interrupt its imports, before it has come to ignore that.
                mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
                stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            yield

    def _result(self, future: Future[None], timeout: float) -> Fetched:
        start = time.monotonic()
        try:
            while not wait([future], _POLL).done:
                if any(process.exitcode is not None for process in self._pool.processes):
                    raise BrokenProcessPool
                if timeout and time.monotonic() - start > timeout:
                    raise RuntimeError(f"DataLoader timed out: no batch came in {timeout} seconds")
            future.result()
            path = self._pool.pending.pop(future)
            with worker.answer_to(path).open("rb") as file:
                answer = pickle.load(file)
            _remove(path)
            _remove(worker.answer_to(path))
        except BaseException as error:
            raise self._ended_by(error)  # noqa: B904
        if isinstance(answer, worker.Failure):
            self.close()
            raise answer.error()
        return answer  # type: ignore[no-any-return]

    def _ended_by(self, error: BaseException) -> BaseException:
        """End the workers at once, and give the error to raise."""
        if isinstance(error, BrokenProcessPool):
            error = RuntimeError(self._obituary())
        self.close.detach()
        self._pool.close(0)
        return error

    def _obituary(self) -> str:
        for process in self._pool.processes:
            process.join(_POLL)
        codes = [process.exitcode for process in self._pool.processes if process.exitcode is not None]
        code = min(codes, key=lambda code: code == -15, default=None)  # the pool itself terminates the others
        advice = "it crashed or was killed, perhaps for lack of memory; try num_workers=0"
        if code == 1 and self._pool.method != "fork":
            advice = "a worker imports the script, which must keep its work under `if __name__ == '__main__':`"
        return f"DataLoader: a worker died, with exit code {code}; {advice}"
