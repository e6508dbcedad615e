"""Compiling a graph: the graph passes, and the choice of a back end (CPU, CUDA, or the NumPy interpreter)."""

import os
from collections.abc import Callable, Mapping
from functools import cache
from typing import Protocol

import numpy as np

from ..core.devices import DEVICE_ARRAYS
from ..core.errors import JitWarning, warn
from ..core.graph import Graph, Value
from ..core.interpreter import run
from ..core.op import Array
from ..core.threads import unlocked
from ..ops.arrays.index import Index
from ..ops.base.broadcasts import LARGE, is_huge
from ..ops.base.operands import Cast
from ..passes.common_subexpressions import eliminate_common_subexpressions
from ..passes.complex_pairs import split_complex
from ..passes.dead_code import eliminate_dead_code, is_observable
from ..passes.decomposition import decompose
from ..passes.identities import drop_identities
from ..passes.loops import optimize_loops
from ..passes.sparse_gradients import add_sparsely
from .cuda import program as cuda
from .schedule.patches import UndoLog, undo


class Program(Protocol):
    """A compiled graph. It runs on one tuple of arrays: `own_arrays`, the inputs, the output buffers.

    They are C-contiguous, but for inputs whose values have `strides`.
    """

    own_arrays: list[Array]  # which may be replaced between runs
    in_place: set[int]  # the outputs that may be given the very array that they replace
    patched: set[int]  # those of them that need that array or a copy, since only a part is written

    def __init__(self, graph: Graph, replaces: Mapping[int, Value | None]) -> None:
        """`replaces` maps each output that is new state to the input that it may overwrite (`None`: not an input)."""

    @property
    def start(self) -> Callable[..., tuple[Array, ...] | None] | None:
        """The part that needs Python, if any. It gives the arrays for `finish`, and overwrites only the `patched`.

        With such, it also takes an `UndoLog`, which the caller has to undo unless `finish` succeeds.
        It gives `None` on a fault: a value that an op refuses, such as an index out of range.
        """

    @property
    def finish(self) -> Callable[[tuple[Array, ...]], int] | None:
        """The native rest, if any, as one call that no signal can interrupt. Gives 1 on a fault."""

    def describe(self) -> list[str]:
        """Lines for `explain`."""


class NumPyProgram:
    """The back end without llvmlite: it interprets the graph."""

    finish = None

    def __init__(self, graph: Graph, replaces: Mapping[int, Value | None]) -> None:
        self._graph = graph
        self.own_arrays: list[Array] = []
        self.in_place = self.patched = set[int]()

    def start(self, arrays: tuple[Array, ...]) -> tuple[Array, ...]:
        for buffer, result in zip(arrays[len(self._graph.inputs) :], run(self._graph, arrays)):
            buffer[...] = result
        return arrays

    def describe(self) -> list[str]:
        return [f"{len(self._graph.nodes)} ops in NumPy, since there is no native code on this system"]


@cache
def _backend(is_checking: bool) -> type[Program]:
    try:
        from .cpu.program import NativeProgram
        from .cpu.sanitizer import CheckedProgram
    except (ImportError, OSError) as error:
        warn(f"jit cannot generate native code ({error}), and runs its graphs in NumPy", JitWarning)
        return NumPyProgram
    return CheckedProgram if is_checking else NativeProgram


def keep_strides(graph: Graph, arrays: Mapping[Value, Array]) -> None:
    """Have a program take those large inputs as they lie of which it only indexes a part. Others must be contiguous."""
    read_whole = {x for node in graph.nodes for x in node.inputs[isinstance(node.op, Index) :]} | {*graph.outputs}
    for value, x in arrays.items():
        is_large_view = type(x) is np.ndarray and x.size > LARGE and not x.flags.c_contiguous and x.dtype.kind != "c"
        if is_large_view and value not in read_whole and all(s >= 0 and not s % x.itemsize for s in x.strides):
            value.strides = x.strides


def is_too_large_to_fill(x: Array) -> bool:
    """Whether a broadcast of this size had better stay one. Compiled code gives it memory of its own."""
    return bool(x.size * x.dtype.itemsize > 1 << 30)


def after_fault(graph: Graph, skipped: int, arrays: tuple[Array, ...], log: UndoLog | None = None) -> list[Array]:
    """Run a graph in NumPy, on the inputs of a program that has met a fault, which are still intact.

    That raises the error, unless native code only had a doubt, as about a matrix that is nearly singular.
    """
    undo(log or [])
    return unlocked(run, graph, arrays[skipped:])


def build(graph: Graph, replaces: Mapping[int, Value | None]) -> Program:
    """Optimize the graph in place, and compile it with the back end for its device."""
    if DEVICE_ARRAYS and cuda.uses_gpu(graph):
        eliminate_common_subexpressions(graph)
        eliminate_dead_code(graph, is_observable)
        return cuda.CudaProgram(graph, replaces)
    backend = _backend(os.environ.get("MINIGRAD_CHECK_BUFFERS", "0") not in ("", "0"))
    if backend is not NumPyProgram:
        decompose(graph)
        drop_identities(graph)
    # A cast with two users would be stored, and may be many times the size of its source.
    casts = {node.outputs[0] for node in graph.nodes if type(node.op) is Cast and is_huge(node.outputs[0])}
    eliminate_common_subexpressions(graph, apart=casts)
    eliminate_dead_code(graph, is_observable)
    if backend is not NumPyProgram:
        optimize_loops(graph)
        split_complex(graph)
    if add_sparsely(graph):
        eliminate_dead_code(graph, is_observable)
    return backend(graph, replaces)
