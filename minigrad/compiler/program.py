"""From a graph to something that runs it: native code, or failing that, NumPy."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Protocol

from ..core import side_effects
from ..core.devices import DEVICE_ARRAYS
from ..core.errors import JitWarning, warn
from ..core.graph import Graph, Value
from ..core.interpreter import run
from ..core.op import Array
from ..core.threads import Overtaken, unlocked
from ..ops.base.broadcasts import is_huge
from ..ops.base.operands import Cast
from ..passes.common_subexpressions import eliminate_common_subexpressions
from ..passes.dead_code import eliminate_dead_code, is_observable
from ..passes.decomposition import decompose
from .cuda import program as cuda


class Program(Protocol):
    """Runs on a tuple of its `own_arrays`, the inputs and room for the outputs: all C-contiguous, as in the graph."""

    own_arrays: tuple[Array, ...]
    in_place: set[int]  # the outputs that may be given the very array that they replace

    def __init__(self, graph: Graph, replaces: Mapping[int, Value | None]) -> None:
        """`replaces` has the outputs that succeed an array: one of the inputs, or `None` for another."""

    @property
    def start(self) -> Callable[[tuple[Array, ...]], tuple[Array, ...] | None] | None:
        """Any part that needs Python. It overwrites nothing, and gives the arrays for `finish`, or `None` on a fault.

        A fault is a value that an op refuses.
        """

    @property
    def finish(self) -> Callable[[tuple[Array, ...]], int] | None:
        """Any rest, as one native call that no signal can interrupt. Gives 1 on a fault."""

    def describe(self) -> list[str]:
        """Lines for `explain`."""


class NumPyProgram:
    finish = None

    def __init__(self, graph: Graph, replaces: Mapping[int, Value | None]) -> None:
        self._graph = graph
        self.own_arrays: tuple[Array, ...] = ()
        self.in_place: set[int] = set()

    def start(self, arrays: tuple[Array, ...]) -> tuple[Array, ...]:
        for room, result in zip(arrays[len(self._graph.inputs) :], run(self._graph, arrays)):
            room[...] = result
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


def raise_fault(graph: Graph, skipped: int, arrays: tuple[Array, ...]) -> None:
    """Nothing has been overwritten yet, so NumPy can meet the fault again and word the error."""
    if any(isinstance(node.op, side_effects.Once) for node in graph.nodes):
        side_effects.rewind()
    with suppress(Overtaken):
        unlocked(run, graph, arrays[skipped:])
    raise IndexError("an index is out of range")  # one that NumPy trusts, as only a forged graph file can have


def build(graph: Graph, replaces: Mapping[int, Value | None]) -> Program:
    if DEVICE_ARRAYS and cuda.uses_gpu(graph):
        eliminate_common_subexpressions(graph)
        eliminate_dead_code(graph, is_observable)
        return cuda.CudaProgram(graph, replaces)
    backend = _backend(os.environ.get("MINIGRAD_CHECK_BUFFERS", "0") not in ("", "0"))
    if backend is not NumPyProgram:
        decompose(graph)
    # A cast with two users would be stored, and may be many times the size of its source.
    casts = {node.outputs[0] for node in graph.nodes if type(node.op) is Cast and is_huge(node.outputs[0])}
    eliminate_common_subexpressions(graph, apart=casts)
    eliminate_dead_code(graph, is_observable)
    return backend(graph, replaces)
