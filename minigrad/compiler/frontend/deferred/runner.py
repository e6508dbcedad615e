"""The compiled graph of a segment, and one run of it on arrays."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ....autograd.modes import holding, without_autocast
from ....autograd.trace import TRACE
from ....core.cpython import ALONE, refcount
from ....core.graph import Graph, Value
from ....passes.sparse_gradients import Scattered, scatters
from ...program import Program, keep_strides
from ...schedule.patches import UndoLog, undo
from ..bounded import BoundedProgram
from .paths import Slot, Step

Compile = Callable[[Graph, Mapping[int, Value]], Program | None]  # as `build`, but it may decline


class NoProgram(Exception):
    """There is no program for a path yet."""


class Runner:
    """The program that gives some `outputs` of a path. Each of those in `replaces` may overwrite that input."""

    def __init__(self, end: Step, outputs: Sequence[Slot], replaces: Mapping[Slot, int], compile: Compile) -> None:
        path: Any = end.graph(outputs)
        known = scatters(path)
        sparse = {x: known[x] for x in outputs if x in known}
        parts = [part for node in sparse.values() for part in node.inputs[1:]]
        path.outputs = list(dict.fromkeys([*[x for x in outputs if x not in sparse], *parts]))
        places = {slot: place for place, slot in enumerate([*path.outputs, *sparse])}
        self.places, self.replaces = places, {x: at for x, at in replaces.items() if x not in sparse}
        self._sparse: Any = [
            (node.op, x.spec, [places[part] for part in node.inputs[1:]]) for x, node in sparse.items()
        ]

        graph = path.copy()
        keep_strides(
            graph,
            {x: slot.layout for x, slot in zip(graph.inputs, path.inputs) if slot.position not in replaces.values()},
        )
        is_ready = [x.strides or slot.layout.flags.c_contiguous for x, slot in zip(graph.inputs, path.inputs)]
        self._to_copy = [position for position, flag in enumerate(is_ready) if not flag]
        with holding(TRACE, None):
            donors = {places[slot]: graph.inputs[position] for slot, position in self.replaces.items()}
            if (program := without_autocast(compile)(graph, donors)) is None:
                raise NoProgram
        self.program, in_place = program, program.in_place
        self.waste: int | None = program.waste if isinstance(program, BoundedProgram) else None
        if end.branch and isinstance(program, BoundedProgram):
            end.branch.kilobytes += program.kilobytes
        self._outputs: Any = [(*x.spec, replaces[x] if at in in_place else None) for at, x in enumerate(path.outputs)]

    def run(self, segment: Any) -> None:
        """Set `segment.outputs`, unless an op refuses a value. It may overwrite inputs that only that holds."""
        inputs, program, log = segment.arrays, self.program, UndoLog()
        for position in self._to_copy:
            inputs[position] = inputs[position].copy()
        outputs = [
            inputs[old]
            if old is not None and refcount(inputs[old]) == ALONE and inputs[old].base is None
            else np.empty(shape, dtype)
            for shape, dtype, old in self._outputs
        ]
        for at in program.patched:
            if outputs[at] is not (old := inputs[self._outputs[at][2]]):
                outputs[at][...] = old
        arrays: Any = (*program.own_arrays, *inputs, *outputs)
        for op, like, parts in self._sparse:
            outputs.append(Scattered(op, like, [outputs[at] for at in parts]))
        try:
            if program.start:
                arrays = program.start(arrays, log) if program.patched else program.start(arrays)
            # Through `map`, so that no signal is handled between overwriting the inputs and noting that.
            [fault] = map(program.finish, (arrays,)) if program.finish and arrays is not None else (arrays is None,)
            if not fault:
                segment.outputs, log = (self.places, outputs), []
        finally:
            if log:
                undo(log)
