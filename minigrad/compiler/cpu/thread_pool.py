"""The thread pool, for fork-join parallelism within a kernel.

Workers are Python threads that spin inside native code. A kernel's tasks are claimed one at a time by a
compare-and-swap, so the caller never waits for a worker that is asleep: it does those tasks itself. A spinning
thread yields its CPU now and then, since the thread that it waits for may need just that one.
"""

import atexit
import ctypes
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from ...core.dtypes import int64
from . import machine, signals
from .cores import get_num_threads, setting
from .ir import Function, Module, Pointer, Reg, Variable
from .machine import TUNING, Target

SCRATCH_BYTES = 1 << 19  # for each thread, followed by its workspace for a loop's temporaries
# The words of the pool's memory, on separate cache lines where different threads write them.
_UNCLAIMED, _KERNEL, _FINISHED, _STOP, _RUNNING, _YIELD, _SLEEP, _POLL, OPERANDS = 0, 1, 16, 32, 33, 34, 35, 36, 48
_HEADER_WORDS = OPERANDS + TUNING.max_loop_operands
_SPINS = 20_000  # about half a millisecond, which bridges the Python between two steps
_RUNNING_SPIN_FACTOR = 32  # times as long, while a program is running: nothing could wake a worker until it ends
_SPINS_PER_YIELD = 512
_SPINS_BEFORE_SLEEP = 8192  # after which a worker has probably lost its CPU in the middle of a task
_MIN_TASK_CYCLES = 10_000


def task_count(cycles: float) -> int:
    """Into how many tasks to divide work: a few for each thread, to even out their speeds."""
    return 1 if get_num_threads() == 1 else max(1, min(int(cycles // _MIN_TASK_CYCLES), 8 * get_num_threads()))


def _aligned_scratch(memory: Pointer) -> Pointer:
    address = memory.code.value(int64, 1, f"ptrtoint {memory} to i64")
    gap: Reg = -address & 63
    return memory.to(np.dtype(np.uint8)) + gap


def caller_scratch(pool: Pointer) -> Pointer:
    return _aligned_scratch(pool + _HEADER_WORDS)


def _read(word: Pointer) -> Reg:
    return word.code.value(int64, 1, f"load atomic i64, {word} acquire, align 8")


def mark_running(pool: Pointer, flag: bool) -> None:
    pool.code.emit(f"store atomic i64 {int(flag)}, {pool + _RUNNING} monotonic, align 8")


def poll(pool: Pointer) -> Reg:
    """Emit a call that lets Python handle signals, and gives 1 if a handler has raised."""
    return pool.code.call((pool + _POLL).follow(int64))


def _pause(pool: Pointer, spins: Variable, target: Target) -> None:
    code = pool.code
    if target.triple.startswith("x86"):
        code.module.declarations["declare void @llvm.x86.sse2.pause()"] = None
        code.emit("call void @llvm.x86.sse2.pause()")
    spins.value += 1
    with code.when(spins.value % _SPINS_PER_YIELD == 0):
        code.call((pool + _YIELD).follow(int64))


def take_ticket(counter: Pointer) -> Reg:
    """Emit code that gives each caller the next number."""
    return counter.code.value(int64, 1, f"atomicrmw add {counter}, i64 1 monotonic")


def publish(word: Pointer, progress: Reg) -> None:
    word.code.emit(f"store atomic {progress}, {word} release, align 8")


def wait_until(pool: Pointer, word: Pointer, progress: Reg | int, target: Target) -> None:
    """Emit code that waits until another task, which must be running, has published this much."""
    spins = Variable(pool.code.constant(int64, 0))
    with pool.code.forever() as break_unless:
        break_unless(_read(word) < progress)
        _pause(pool, spins, target)


def _do_tasks(pool: Pointer, scratch: Pointer, *, from_front: bool) -> Reg:
    """Claim and run tasks until none is left. Gives whether there was any.

    One word holds the first and the end of the unclaimed range. The caller takes from the front and workers
    from the back, so that each tends to get the data that its cache has from the last kernel.
    """
    code = pool.code
    worked = Variable(code.constant(int64, 0))
    with code.forever() as break_unless:
        unclaimed = _read(pool + _UNCLAIMED)
        first, end = unclaimed >> 32, unclaimed & 0xFFFFFFFF
        break_unless(first < end)
        rest = unclaimed + (1 << 32 if from_front else -1)
        swap = code.define(f"cmpxchg {pool + _UNCLAIMED}, {unclaimed}, {rest} acq_rel monotonic")
        with code.when(code.value(np.dtype(bool), 1, f"extractvalue {{i64, i1}} {swap}, 1")):
            # Read only now: the job cannot change while a claimed task is unfinished.
            fault = code.call(
                (pool + _KERNEL).follow(int64), pool + OPERANDS, first if from_front else end - 1, scratch
            )
            code.define(f"atomicrmw add {pool + _FINISHED}, {(fault << 32) + 1} release")
            worked.value = code.constant(int64, 1)
    return worked.value != 0  # type: ignore[no-any-return]


def parallel_for(pool: Pointer, kernel: Pointer, tasks: Reg, target: Target) -> Reg:
    """Emit code that runs a kernel's tasks on all threads and waits for them. Gives how many met a fault."""
    code = pool.code
    (pool + _KERNEL).point_to(kernel)
    code.emit(f"store atomic i64 0, {pool + _FINISHED} monotonic, align 8")
    code.emit(f"store atomic {tasks}, {pool + _UNCLAIMED} release, align 8")
    _do_tasks(pool, caller_scratch(pool), from_front=True)
    spins = Variable(code.constant(int64, 0))
    with code.forever() as break_unless:
        break_unless(_read(pool + _FINISHED) & 0xFFFFFFFF < tasks)
        _pause(pool, spins, target)
        with code.when(spins.value > _SPINS_BEFORE_SLEEP):  # the system moves a waiting thread only to an idle CPU
            code.call((pool + _SLEEP).follow(int64), 1)
    return _read(pool + _FINISHED) >> 32  # type: ignore[no-any-return]


def _emit_worker(module: Module, target: Target) -> str:
    """A function of the pool and scratch space, which does tasks until there has been none for a while."""
    code = Function(module, Pointer, Pointer)
    pool, scratch = code.parameters[0].to(int64), _aligned_scratch(code.parameters[1])
    idle, spins = Variable(code.constant(int64, 0)), Variable(code.constant(int64, 0))
    with code.forever() as break_unless:
        waited = idle.value + (_read(pool + _RUNNING) != 0).select(1, _RUNNING_SPIN_FACTOR)
        worked = _do_tasks(pool, scratch, from_front=False)
        idle.value, spins.value = worked.select(0, waited), worked.select(0, spins.value)
        break_unless((idle.value < _SPINS * _RUNNING_SPIN_FACTOR) & (_read(pool + _STOP) == 0))
        _pause(pool, spins, target)
    return code.finish("worker")


def new_memory(workspace: int = TUNING.workspace_bytes) -> np.ndarray:
    """The pool's words, followed by the caller's scratch space."""
    memory = np.zeros(_HEADER_WORDS + (SCRATCH_BYTES + workspace + 64) // 8, np.int64)
    if sys.platform == "win32":
        waits = [ctypes.windll.kernel32.SwitchToThread] * 2
    else:
        waits = [ctypes.CDLL(None).sched_yield, ctypes.CDLL(None).usleep]
    memory[[_YIELD, _SLEEP]] = [ctypes.cast(wait, ctypes.c_void_p).value or 0 for wait in waits]
    memory[_POLL] = signals.POLL
    return memory


class Pool:
    """The worker threads and their shared memory, for one caller at a time. Workers start when first woken."""

    def __init__(self) -> None:
        self.memory = new_memory()
        self._workers: dict[threading.Thread, threading.Lock] = {}  # each sleeps on its lock
        self._threads, self._is_closed = 1, False
        atexit.register(self._close)  # or a worker could be inside code that is being freed
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_workers)

    def wake(self, passed: Any = None) -> Any:
        """Wake the workers. Returns its argument, so that it can be a program's `start` with no call around it."""
        if self._threads != setting["threads"] and not self._is_closed:
            self._stop_workers()
            self._start_workers(setting["threads"])
        for wakeup in self._workers.values():
            if wakeup.locked():
                wakeup.release()
        return passed

    def _start_workers(self, threads: int) -> None:
        module, target = Module(), machine.host()
        name = _emit_worker(module, target)
        self._library = machine.compiled(str(module), target)
        # Looked up here: a worker that held LLVM's lock during a fork would leave it locked in the child.
        work = self._library.function(name, ctypes.c_void_p, ctypes.c_void_p)
        with suppress(RuntimeError):  # the system has no more threads to give, and fewer will do
            for _ in range(threads - 1):
                wakeup = threading.Lock()
                worker = threading.Thread(target=self._serve, args=(work, wakeup), name="minigrad", daemon=True)
                self._workers[worker] = wakeup
                worker.start()
        self._threads = threads

    def _serve(self, work: Callable[[int, int], int], wakeup: threading.Lock) -> None:
        scratch = np.empty(SCRATCH_BYTES + TUNING.workspace_bytes + 64, np.uint8)
        addresses = self.memory.ctypes.data, scratch.ctypes.data
        while wakeup.acquire() and not self.memory[_STOP]:
            work(*addresses)

    def _stop_workers(self) -> None:
        self._threads, self.memory[_STOP] = 0, 1
        for wakeup in self._workers.values():
            if wakeup.locked():
                wakeup.release()
        for worker in filter(threading.Thread.is_alive, self._workers):
            worker.join()
        self._forget_workers()

    def _forget_workers(self) -> None:
        self._workers, self._threads, self.memory[_STOP] = {}, 1, 0

    def _close(self) -> None:
        self._is_closed = True
        self._stop_workers()


pool = Pool()
