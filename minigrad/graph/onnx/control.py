"""Loops and branches, as ONNX's `Scan`, `Loop` and `If`. A check that fails in a body is handed out as a boolean."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ...core.dtypes import bool_, int64
from ...core.graph import Graph
from ...core.sizes import Expression, written
from ...transforms.control.ops import Scan, While
from .builder import Board, Wire, working_type

Inline = Callable[[Graph, Sequence[Wire]], list[Wire]]  # adds the steps of a body, for these inputs


def scan(board: Board, inline: Inline, node: Any, wires: Sequence[Wire], facts: Sequence[Expression]) -> list[Wire]:
    op: Scan = node.op
    (carries, sequences, invariants), steps, count = op.split(wires), op.steps(node.inputs), len(node.outputs)

    def step(*given: Wire) -> list[Wire]:
        return [*inline(op.body, [*given[: op.carries + op.sequences], *invariants]), *board.fault()]

    def of_some_steps() -> list[Wire]:
        results = board.scan(step, carries, sequences or [board.range(steps)], op.reverse)
        board.faults += [faults.any([0], False) for faults in results[count:]]
        return results[:count]

    def of_no_steps() -> list[Wire]:
        stacks = node.outputs[op.carries :]
        return [*carries, *[board.full((0, *y.shape[1:]), 0, working_type(y.dtype)).cast(y.dtype) for y in stacks]]

    if type(steps) is int and not steps:
        return of_no_steps()
    if type(steps) is int or ("<", 0, written(steps)) in facts:
        return of_some_steps()
    return _either(board, board.of(steps, int64) > 0, of_some_steps, of_no_steps)  # ONNX Runtime needs a step


def while_loop(board: Board, inline: Inline, op: While, wires: Sequence[Wire]) -> list[Wire]:
    """A fault ends the loop with its last carry still true."""
    carries, faults = wires[: op.carries], list[Wire]()

    def step(counter: Wire, condition: Wire, *given: Wire) -> list[Wire]:
        *results, going = inline(op.body, [*given, *wires[op.carries :]])
        faults.extend(board.fault())
        return [going & ~faults[0], *results, going | faults[0]] if faults else [going, *results, going]

    inputs = [Wire(board, x).of_rank(0) for x in (int64, bool_)] + [Wire(board, x.dtype) for x in carries]
    results = board.add(
        "Loop", [None, carries[-1], *carries], [x.dtype for x in carries], body=board.body(step, inputs)
    )
    board.faults += results[-1:] if faults else []
    return results


def cond(board: Board, inline: Inline, bodies: Sequence[Graph], wires: Sequence[Wire]) -> list[Wire]:
    return _either(board, wires[0], *[partial(inline, body, wires[1:]) for body in bodies])


def _either(board: Board, condition: Wire, *branches: Callable[[], list[Wire]]) -> list[Wire]:
    faults: list[Wire] = []

    def with_fault(branch: Callable[[], list[Wire]]) -> list[Wire]:
        results = branch()
        faults.extend(board.faults)
        return [*results, *(board.fault() or [board.of(False, bool_)])]

    bodies = [board.body(partial(with_fault, branch)) for branch in branches]
    first, second = bodies if faults else [body._replace(outputs=body.outputs[:-1]) for body in bodies]
    results = board.add("If", [condition], [y.dtype for y in first.outputs], then_branch=first, else_branch=second)
    board.faults += results[-1:] if faults else []
    return results[:-1] if faults else results
