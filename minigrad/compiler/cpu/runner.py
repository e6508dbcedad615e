"""The native function that runs a program on a tuple of arrays: it goes through a schedule, and calls each kernel."""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ...core import lapack
from ...core.dtypes import int64
from . import machine, thread_pool
from .ir import Function, Module, Pointer, Reg, Variable
from .machine import TUNING, Target
from .objects import as_builtin, data_of

SCHEDULE, POOL, ARENA, FIRST_FREE_SLOT = range(4)  # places in the tuple


class Place(NamedTuple):
    slot: int
    offset: int = 0  # in bytes


class Call(NamedTuple):
    kernel: int  # its address
    tasks: int
    is_parallel: bool  # among threads
    operands: Sequence[Place]


def schedule(calls: Sequence[Call], *, calls_blas: bool = False) -> np.ndarray:
    """Encode kernel calls as the words that the runner reads. It keeps BLAS to one thread, which is one of ours."""
    assert all(len(call.operands) <= TUNING.max_loop_operands for call in calls)
    words = [word for *head, operands in calls for word in (*head, len(operands), *sum(operands, ()))]
    return np.array([len(calls), *(lapack.thread_controls() if calls_blas else (0, 0)), *words], int64)


def _emit_call(arrays: Pointer, call: Pointer, target: Target) -> tuple[Reg, Reg]:
    """Emit the code that makes one call of the schedule. Gives its faults, and the number of words that it takes."""
    code, pool = arrays.code, data_of(arrays, POOL).to(int64)
    kernel, (tasks, is_parallel, count) = call.follow(int64), [(call + field).load() for field in (1, 2, 3)]
    with code.loop(0, count) as number:
        slot, offset = [(call + (number * 2 + field)).load() for field in (4, 5)]
        (pool + thread_pool.OPERANDS + number).point_to(data_of(arrays, slot) + offset)
    faults = Variable(code.constant(int64, 0))
    with code.when(is_parallel != 0):
        faults.value = thread_pool.parallel_for(pool, kernel, tasks, target)
    with code.when(is_parallel == 0), code.loop(0, tasks) as task:
        faults.value += code.call(kernel, pool + thread_pool.OPERANDS, task, thread_pool.caller_scratch(pool))
    return faults.value, count * 2 + 4


@cache
def _library(target: Target) -> tuple[machine.Library, str]:
    code = Function(Module(), Pointer)
    (arrays,) = code.parameters
    words, pool = data_of(arrays, SCHEDULE).to(int64), data_of(arrays, POOL).to(int64)
    thread_pool.mark_running(pool, True)
    position, left, faults, threads = (Variable(x) for x in code.coerce(3, words.load(), 0, 1))
    with code.when((words + 1).load() != 0):
        threads.value = code.call((words + 1).follow(int64)) & 0xFFFFFFFF
    with code.when(threads.value != 1):
        code.call((words + 2).follow(int64), 1)
    with code.forever() as break_unless:
        break_unless((left.value > 0) & (faults.value == 0))
        faults.value, taken = _emit_call(arrays, words + position.value, target)
        position.value, left.value = position.value + taken, left.value - 1
    with code.when(threads.value != 1):
        code.call((words + 2).follow(int64), threads.value)
    thread_pool.mark_running(pool, False)
    code.ret((faults.value != 0).astype(int64))
    name = code.finish("run")
    return machine.compiled(str(code.module), target), name


def runner(target: Target, *, release_gil: bool) -> Any:
    """A function of the arrays, which returns 1 as soon as a kernel finds a fault."""
    library, name = _library(target)
    return library.function(name, ctypes.py_object) if release_gil else as_builtin(library, name)
