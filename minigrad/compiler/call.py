"""The function that stands in for a traced call: it checks, gathers arrays, runs the program and hands out.

A small step takes microseconds, and loops over tables would take several times as long as the step itself.
So the function is written out for each trace, with a few lines for each tensor. In it, `t3` is tensor 3 in
the numbering of `Effects`, and `a3` is array 3 among the program's inputs and outputs.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from sys import getrefcount
from typing import Any, NamedTuple

import numpy as np

from .. import tree
from ..autograd.mode import RECORDING
from ..autograd.tensor import Tensor, wrap
from ..graph.form import Graph, Value
from ..graph.run import run
from ..op import Array
from .arguments import is_data
from .effects import Effects
from .guards import Guards, same
from .program import Program, build
from .source import Source


class Stale(NamedTuple):
    """Returned if the compiled code does not fit the call. Nothing has changed."""

    reason: str


class Compiled(NamedTuple):
    call: Callable[[Sequence[Any]], Any]  # on the leaves of the arguments
    program: Program


def compile_call(
    graph: Graph,
    effects: Effects,
    guards: Guards,
    leaves: Sequence[Any],
    pinned: set[int],
    sources: Sequence[Callable[[], tuple[float, ...]]],
) -> Compiled:
    """`pinned` are the float arguments that must keep their value; `sources` give the last inputs."""
    replaced = [*[graph.inputs[number] for number in effects.written], *[None] * len(effects.plain_grads)]
    program = build(graph, {} if effects.history.nodes else dict(enumerate(replaced)))  # a tape keeps old values
    writer = _Writer(graph, effects, program)
    writer.check_arguments(leaves, pinned)
    writer.check_python_state(guards)
    writer.find_tensors()
    writer.gather_inputs(sources)
    writer.run()
    writer.hand_out()
    return Compiled(writer.code.function("leaves"), program)


def _raise_fault(graph: Graph, skipped: int, arrays: tuple[Array, ...]) -> None:
    """Nothing has been overwritten yet, so NumPy can meet the fault again and word the error."""
    run(graph, arrays[skipped:])
    raise AssertionError("native code reported a fault that NumPy does not find")


def _never_seen() -> None:
    """Stands in for a dead weak reference."""


class _Writer:
    def __init__(self, graph: Graph, effects: Effects, program: Program) -> None:
        self.graph, self.effects, self.program = graph, effects, program
        self.arguments = len(effects.held) - len(effects.state) - len(effects.grads_read)
        self.values = [*graph.inputs, *graph.outputs]
        self.code = Source(
            **{
                each.__name__: each for each in (Tensor, Stale, wrap, same, getrefcount, np.array, np.empty, np.ndarray)
            },
            ref=weakref.ref,
            # Weakly, the arrays that have been found to fit and to own their memory, or that were made here.
            seen=[_never_seen] * len(self.values),
        )

    def require(self, condition: str, reason: str) -> None:
        self.code.add(f"if not ({condition}): return {self.code.name(Stale(reason))}")

    def take(self, number: int, expression: str, reason: str) -> None:
        """Make `expression` an input array. Native code relies on its shape, type and order."""
        value, name = self.values[number], self.code.name
        self.code.add(f"a{number} = {expression}")
        self.require(f"a{number}.shape == {name(value.shape)} and a{number}.dtype == {name(value.dtype)}", reason)
        self.code.add(f"if not a{number}.flags.c_contiguous: a{number} = array(a{number}, order='C')")

    def room_for(self, value: Value) -> str:
        return f"empty({self.code.name(value.shape)}, {self.code.name(value.dtype)})"

    def check_arguments(self, leaves: Sequence[Any], pinned: set[int]) -> None:
        name, new = self.code.name, "an argument's shape, type or value, or the grad mode, was new"
        self.require(f"len(leaves) == {len(leaves)} and {name(RECORDING.get)}() is {RECORDING.get()}", new)
        tensors, others = iter(range(self.arguments)), iter(range(len(self.effects.held), len(self.values)))
        for position, leaf in enumerate(leaves):
            given = f"leaves[{position}]"
            if isinstance(leaf, Tensor):
                number = next(tensors)
                self.require(f"isinstance(t{number} := {given}, Tensor)", new)
                self.take(number, f"t{number}._data", new)
            elif is_data(leaf):
                self.require(f"type({given}) is ndarray", new)
                self.take(next(others), given, new)
            elif isinstance(leaf, float):
                self.require(f"isinstance({given}, float)", new)
                self.code.add(f"a{next(others)} = array({given})")
                if position in pinned:
                    self.require(f"same({given}, {name(leaf)})", "a float that is used as a Python number changed")
            else:
                self.require(f"same({given}, {name(leaf)})", new)

    def check_python_state(self, guards: Guards) -> None:
        guards.write_test(self.code)
        self.code.add(
            f"if not unchanged and (change := next({self.code.name(guards.changes)}(), None)):",
            "    return Stale(change.path + ' changed')",
        )

    def find_tensors(self) -> None:
        effects, name, first_grad = self.effects, self.code.name, self.arguments + len(self.effects.state)
        self.code.add(*[f"t{number} = {name(t)}" for number, t in enumerate(effects.state, self.arguments)])
        for number, owner in enumerate(effects.grads_read, first_grad):
            self.require(f"(t{number} := t{owner}._grad) is not None", "a .grad had become None")
        for owner in effects.grads_absent:
            self.require(f"t{owner}._grad is None", "a .grad was no longer None")

        aliased = "other tensors were the same object"
        for number, original in effects.aliases:
            self.require(f"t{number} is t{original}", aliased)
        varying = {*range(self.arguments), *range(first_grad, len(effects.held))} - dict(effects.aliases).keys()
        if varying:
            listed = ", ".join(f"t{number}" for number in varying)
            self.require(f"len({{{listed}}} - {name(frozenset(effects.state))}) == {len(varying)}", aliased)

        for number, held in enumerate(effects.held):
            if held.edge is None:
                mode = f"t{number}._edge is None"
            else:
                is_leaf = "is None" if held.edge[0].op is None else "is not None"
                mode = f"(e := t{number}._edge) and e[0].op {is_leaf} and e[0].hooks == {name(held.hooks)}"
            self.require(mode, "requires_grad or the hooks of a tensor changed")

    def gather_inputs(self, sources: Sequence[Callable[[], tuple[float, ...]]]) -> None:
        for number in range(self.arguments, len(self.effects.held)):
            self.code.add(f"if (a{number} := t{number}._data) is not seen[{number}]():")
            with self.code.indented():
                self.take(number, f"a{number}", "the shape or type of some state changed")
                self.code.add(f"if a{number}.base is None: seen[{number}] = ref(a{number})")
                self.code.add(f"else: shared{number} = a{number}  # one more owner, so it is not overwritten")
        for number, source in enumerate(sources, len(self.graph.inputs) - len(sources)):
            last = self.code.name([None, None])  # the numbers, which seldom change, and their array
            self.code.add(f"if (numbers := {self.code.name(source)}()) != {last}[0]:")
            with self.code.indented():
                self.take(number, "array(numbers, float)", "a setting of an optimizer went to or from zero")
                self.code.add(f"{last}[:] = numbers, a{number}")
            self.code.add(f"a{number} = {last}[1]")

    def run(self) -> None:
        effects, add, first = self.effects, self.code.add, len(self.graph.inputs)
        for position, value in enumerate(self.graph.outputs):
            out, room = first + position, self.room_for(value)
            if position not in self.program.in_place:
                add(f"a{out} = {room}")
            elif position < len(effects.written):
                # Only its tensor may refer to an array that is overwritten, besides our variable and the argument.
                old = effects.written[position]
                is_own = f" and a{old}.base is None" * (old < self.arguments)
                add(f"a{out} = a{old} if getrefcount(t{old}._data) == 3{is_own} else {room}")
            else:  # likewise for the gradient that the last call made, and its tensor
                grad = f"t{effects.plain_grads[position - len(effects.written)]}._grad"
                add(
                    f"kept{out} = {grad} is not None and getrefcount({grad}) == 2 and {grad}._edge is None"
                    f" and getrefcount({grad}._data) == 2 and (a{out} := {grad}._data) is seen[{out}]()",
                    f"if not kept{out}: seen[{out}] = ref(a{out} := {room})",
                )
        arrays = [*map(self.code.name, self.program.own_arrays), *[f"a{n}" for n in range(len(self.values))]]
        add(f"arrays = ({''.join(array + ', ' for array in arrays)})")
        fail = partial(_raise_fault, self.graph, len(self.program.own_arrays))
        add(f"if {self.code.name(self.program.run)}(arrays): {self.code.name(fail)}(arrays)")

    def hand_out(self) -> None:
        effects, add, name = self.effects, self.code.add, self.code.name
        outputs = iter(range(len(self.graph.inputs), len(self.values)))
        for number, out in zip(effects.written, outputs):
            add(f"t{number}._data = a{out}")
        for owner, out in zip(effects.plain_grads, outputs):
            reusable = out - len(self.graph.inputs) in self.program.in_place
            add(f"if not kept{out}: " * reusable + f"t{owner}._grad = wrap(a{out})")
        for number, out in zip(range(len(effects.held), len(effects.held) + effects.created), outputs):
            add(f"t{number} = wrap(a{out})")
        for number, grad in effects.other_grads:
            add(f"t{number}._grad = {None if grad is None else f't{grad}'}")
        self._give_history()
        results = [
            f"t{number}" if number is not None else name(constant) + ".copy()" * isinstance(constant, np.ndarray)
            for number, constant in effects.results
        ]
        if effects.structure is None:
            add(f"return {results[0]}")
        else:
            add(f"return {name(tree.unflatten)}({name(effects.structure)}, [{', '.join(results)}])")

    def _give_history(self) -> None:
        effects, add, name = self.effects, self.code.add, self.code.name
        renewed = {edge for _, edge in effects.old_edges} | effects.history.edges()
        if any(edge in renewed for _, edge, _ in effects.edges):
            old = ", ".join(f"{name(edge)}: t{number}._edge" for number, edge in effects.old_edges)
            add(f"edges = {name(effects.history.replay)}({{{old}}}, arrays[{len(self.program.own_arrays)}:])")
        for number, edge, keeps_grad in effects.edges:
            add(f"t{number}._edge = " + (f"edges[{name(edge)}]" if edge in renewed else name(edge)))
            if keeps_grad:
                add(f"t{number}.retain_grad()")
