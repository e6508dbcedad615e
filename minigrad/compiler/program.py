"""Compiling a graph: the graph passes, and the choice of a back end (CPU, CUDA, or the NumPy interpreter)."""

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
    """A compiled graph. It runs on one tuple of C-contiguous arrays: `own_arrays`, the inputs, the output buffers."""

    own_arrays: tuple[Array, ...]
    in_place: set[int]  # the outputs that may be given the very array that they replace

    def __init__(self, graph: Graph, replaces: Mapping[int, Value | None]) -> None:
        """`replaces` maps each output that is new state to the input that it may overwrite (`None`: not an input)."""

    @property
    def start(self) -> Callable[[tuple[Array, ...]], tuple[Array, ...] | None] | None:
        """The part that needs Python, if any. It overwrites nothing, and gives the arrays for `finish`.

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
        self.own_arrays: tuple[Array, ...] = ()
        self.in_place: set[int] = set()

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


def raise_fault(graph: Graph, skipped: int, arrays: tuple[Array, ...]) -> None:
    """Raise a compiled program's fault, by running its graph in NumPy on the inputs, which are still intact."""
    if any(isinstance(node.op, side_effects.Once) for node in graph.nodes):
        side_effects.rewind()
    with suppress(Overtaken):
        unlocked(run, graph, arrays[skipped:])
    raise IndexError("an index is out of range")  # one that NumPy trusts, as only a forged graph file can have


def build(graph: Graph, replaces: Mapping[int, Value | None]) -> Program:
    """Optimize the graph in place, and compile it with the back end for its device."""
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
