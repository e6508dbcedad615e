"""The wrapper of a compiled call: it checks the guards, gathers arrays, runs the program and replays side effects.

A small step takes microseconds, and loops over tables would take several times as long as the step itself.
So the wrapper is generated for each trace, with a few lines for each tensor. In it, `t3` is tensor 3 in
the numbering of `Effects`, `g3` its gradient, and `a3` is array 3 among the program's inputs and outputs.
Most guards are first checked natively, by `Probes`; `passed` is how many of those have passed.

Python handles a signal such as Ctrl-C only at a call or a loop's end. There is neither from the start of the native
code to the last assignment of state, so a step is atomic.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from ....autograd.modes import AUTOCAST, RECORDING, without_autocast
from ....autograd.tape import Node
from ....core import pytree
from ....core.cpython import ALONE, refcount
from ....core.devices import CPU, device_of
from ....core.dtypes import PYTHON_DEFAULTS
from ....core.graph import Graph
from ....core.interpreter import SizeChanged
from ....core.lazy import forced
from ....core.op import Spec
from ....core.threads import Overtaken
from ....nn import Module
from ....ops.base.numpy_typing import is_numpy_lenient
from ....passes.sparse_gradients import Scattered
from ....tensors import views
from ....tensors.snapshot import Snapshot
from ....tensors.tensor import Tensor, wrap
from ...cuda import program as cuda
from ...program import Program, after_fault, build, keep_strides
from ...schedule.patches import undo
from ..arguments import Arguments
from .arrays import is_data
from .effects import Effects, Route
from .floats import FloatUses
from .guards import Guards, same
from .probes import Probes
from .source import Source
from .tracer import Tracer


class GuardFailure(NamedTuple):
    """What a compiled call returns if its code does not fit the arguments or the state. Nothing has changed."""

    reason: str
    varies: bool = False  # whether what has changed is likely to take many more values


NEW_SIGNATURE = GuardFailure("an argument, the grad mode, autocast or the default dtype was another")
NEW_NUMBER = GuardFailure("a number among its arguments varies, and it uses that in Python", varies=True)
NEW_OBJECT = GuardFailure("a text or an object among its arguments varies", varies=True)
# The code fits other calls, and only eager mode can do what this one has to.
EXCEPTIONAL = GuardFailure("a write to a view or an error of NumPy was at stake, or another thread overtook the call")


class Compiled(NamedTuple):
    call: Callable[[Sequence[Any]], Any]  # on the leaves of the arguments
    structure: pytree.Structure  # of the arguments
    program: Program


def compile_call(
    tracer: Tracer, effects: Effects, guards: Guards, arguments: Arguments, floats: FloatUses, backward: Any
) -> Compiled:
    """Compile a trace and its wrapper. `backward` is for the tape."""
    graph = tracer.graph
    replaced = [*[graph.inputs[number] for number in effects.written], *[None] * len(effects.plain_grads)]
    in_place = {
        number: old
        for number, (old, new) in enumerate(zip(replaced, graph.outputs))
        # A tape keeps old values. And a write may change the type, as after a model's `astype`.
        if old is None or (old not in effects.saved_inputs and (old.shape, old.dtype) == (new.shape, new.dtype))
    }
    given = [*[held.array for held in effects.held], *[x for x in arguments.leaves if is_data(x) or type(x) is float]]
    keep_strides(graph, {x: array for x, array in zip(graph.inputs, given) if x not in replaced})
    program = without_autocast(build)(graph, in_place)
    writer = _Writer(graph, effects, program)
    writer.check_arguments(arguments.leaves, floats)
    if tracer.does_numpy_arithmetic:
        writer.require(f"{writer.code.name(is_numpy_lenient)}()", EXCEPTIONAL)
    writer.check_python_state(guards)
    writer.find_tensors()
    writer.check_histories()
    writer.check_views()
    writer.pull(tracer.sources)
    writer.gather_state()
    writer.gather_gradients()
    writer.make_results(backward)
    writer.run()
    writer.update_state()
    writer.return_results()
    writer.code.define({"probe": writer.probes.compiled()})
    return Compiled(writer.code.function("leaves"), arguments.structure, program)


def _after_fault(*arguments: Any) -> GuardFailure:
    with suppress(Overtaken):
        after_fault(*arguments)
    return EXCEPTIONAL


def _listed(prefix: str, items: Iterable[Any]) -> str:
    return "".join(f"{prefix}{item}, " for item in items)


class _Writer:
    """Generates the wrapper's source, a section for each method that `compile_call` calls."""

    def __init__(self, graph: Graph, effects: Effects, program: Program) -> None:
        self.graph, self.effects, self.program = graph, effects, program
        self.arguments = len(effects.held) - len(effects.state) - len(effects.grads_read)
        self.values = [*graph.inputs, *graph.outputs]
        helpers: tuple[Any, ...] = (Tensor, GuardFailure, SizeChanged, wrap, same, np.array, np.empty, np.ndarray)
        self.code = Source(**{helper.__name__: helper for helper in helpers})
        self.probes = Probes()
        # The outputs that replace the value of a tensor or its gradient, by the number of that tensor.
        self.written = dict(zip(effects.written, count(len(graph.inputs))))
        self.grads = dict(zip(effects.plain_grads, count(len(graph.inputs) + len(self.written))))
        self.first_fresh = len(graph.inputs) + len(self.written) + len(self.grads)
        self.in_place = {len(graph.inputs) + number for number in program.in_place}
        self.state = dict(enumerate(effects.state, self.arguments))  # the tensors that are the same in every call
        self.renewed = {edge for _, edge in effects.old_edges} | effects.history.edges()
        self.updates: list[str] = []  # the lines that assign state, once the program has run

    def if_a_probe_failed(self) -> str:
        """The head of the slow path, which repeats the probes so far in Python."""
        return f"if passed < {len(self.probes)}:"

    def require(self, condition: str, reason: str | GuardFailure) -> None:
        failure = GuardFailure(reason) if isinstance(reason, str) else reason
        self.code.add(f"if not ({condition}): return {self.code.name(failure)}")

    def take(self, number: int, expression: str, reason: str | GuardFailure) -> None:
        """Make `expression` an input array. Native code relies on its shape, type and order."""
        value, name = self.values[number], self.code.name
        self.code.add(f"a{number} = {expression}")
        is_here = (
            f"isinstance(a{number}, ndarray) or isinstance(a{number} := {name(forced)}(a{number}), ndarray)"
            if value.device == CPU
            else f"{name(device_of)}(a{number}) == {value.device!r}"
        )
        self.require(is_here, "a tensor was on another device")
        self.require(f"a{number}.shape == {name(value.shape)} and a{number}.dtype == {name(value.dtype)}", reason)
        if value.strides:
            self.require(f"a{number}.strides == {value.strides}", "the layout of a large tensor was another")
        elif value.device == CPU:
            self.code.add(f"if not a{number}.flags.c_contiguous: a{number} = array(a{number}, order='C')")

    def allocation(self, number: int) -> str:
        value = self.values[number]
        if value.device != CPU:
            return f"{self.code.name(cuda.empty)}({self.code.name(value)})"
        return f"empty({self.code.name(value.shape)}, {self.code.name(value.dtype)})"

    def check_arguments(self, leaves: Sequence[Any], floats: FloatUses) -> None:
        name, new = self.code.name, NEW_SIGNATURE
        self.require(f"len(leaves) == {len(leaves)} and {name(RECORDING)}.get() is {RECORDING.get()}", new)
        self.require(f"{name(AUTOCAST)}.get() is {name(AUTOCAST.get())}", new)
        self.require(f"{name(PYTHON_DEFAULTS)}[float] is {name(PYTHON_DEFAULTS[float])}", new)
        tensors, others = iter(range(self.arguments)), iter(range(len(self.effects.held), len(self.values)))
        arrays: list[str] = []
        for position, leaf in enumerate(leaves):
            given = f"leaves[{position}]"
            if isinstance(leaf, Tensor):
                number = next(tensors)
                self.require(f"type(t{number} := {given}) is {name(type(leaf))}", new)
                self.take(number, f"t{number}._data", new)
            elif is_data(leaf):
                self.require(f"type({given}) is ndarray", new)
                self.take(next(others), given, new)
                self.require(" and ".join(["True", *[f"{given} is not {other}" for other in arrays]]), new)
                arrays.append(given)
            elif type(leaf) is float:
                self.require(f"type({given}) is float", NEW_NUMBER)
                self.code.add(f"a{next(others)} = array({given})")
                if position in floats.fixed:
                    self.require(f"same({given}, {name(leaf)})", NEW_NUMBER)
            else:
                is_mode, is_number = isinstance(leaf, bool | None | Module), isinstance(leaf, int | np.number)
                self.require(
                    f"same({given}, {name(leaf)})", new if is_mode else NEW_NUMBER if is_number else NEW_OBJECT
                )
        for (compare, position, other), outcome in floats.comparisons.items():
            self.require(f"{name(compare)}(leaves[{position}], {name(other)}) is {outcome}", NEW_NUMBER)

    def check_python_state(self, guards: Guards) -> None:
        probed, others = guards.probe(self.probes)
        on_failure = "if change: return GuardFailure(change.path + ' changed between calls', change.is_on_data)"
        # Taken first, or another thread could put other arrays in the place of those that were probed.
        self.code.add(*[f"a{number} = t{number}._data" for number in self.state], "passed = probe()")
        with self.code.block(self.if_a_probe_failed()):
            guards.write_test(self.code, probed)
            self.code.add(on_failure)
        if others:
            guards.write_test(self.code, others)
            self.code.add(on_failure)

    def find_tensors(self) -> None:
        effects, name, first_grad = self.effects, self.code.name, self.arguments + len(self.effects.state)
        self.code.define({f"t{number}": tensor for number, tensor in self.state.items()})
        for number, owner in enumerate(effects.grads_read, first_grad):
            self.require(f"(t{number} := t{owner}._grad) is not None", "a .grad had become None")
        for owner in effects.grads_absent:
            self.require(f"t{owner}._grad is None", "a .grad was no longer None")

        aliased = "other tensors were the same object"
        for number, original in effects.aliases:
            self.require(f"t{number} is t{original}", aliased)
        varying = {*range(self.arguments), *range(first_grad, len(effects.held))} - dict(effects.aliases).keys()
        listed = _listed("t", varying)
        if varying and effects.state:
            self.require(f"{name(frozenset(effects.state).isdisjoint)}(({listed}))", aliased)
        if len(varying) > 1:
            pair = " is not ".join(f"t{number}" for number in varying)
            self.require(pair if len(varying) == 2 else f"len({{{listed}}}) == {len(varying)}", aliased)

    def check_histories(self) -> None:
        def check(number: int) -> None:
            held, edge = self.effects.held[number], f"t{number}._edge"
            mode = f"{edge} is None"
            if held.edge:
                is_leaf, hooks = held.edge[0].op is None, self.code.name(held.hooks)
                mode = f"{edge} and ({edge}[0].op is None) is {is_leaf} and {edge}[0].hooks == {hooks}"
            self.require(mode, "requires_grad or the hooks of a tensor changed")

        probed = set()
        for number, held in enumerate(self.effects.held):
            if number not in self.state or (held.edge and held.edge[0].op):
                check(number)
                continue
            probed.add(number)
            edge = self.probes.at(self.state[number]).slot(Tensor, "_edge")
            if held.edge:
                node = edge.is_a(tuple).first_item()
                node.slot(Node, "op").is_(None)
                node.slot(Node, "hooks").is_(held.hooks)
            else:
                edge.is_(None)
        with self.code.block(self.if_a_probe_failed()):
            for number in probed:
                check(number)

    def check_views(self) -> None:
        """Fall back to eager mode if a write to a view is lost, or is about to be."""
        add, name, leave = self.code.add, self.code.name, f"return {self.code.name(EXCEPTIONAL)}"
        for tensor in self.state.values():
            self.probes.at(tensor).slot(Tensor, "_lost").is_(None)
        with self.code.block(self.if_a_probe_failed()):
            add(*[f"if t{number}._lost: {leave}" for number in self.state])
        add(*[f"if t{number}._lost: {leave}" for number in range(len(self.effects.held)) if number not in self.state])
        for number in self.written:
            if number not in self.state:
                add(f"if type(t{number}) is {name(Snapshot)}: {leave}", f"t{number}._is_state = True")
            if number not in self.state or self.state[number]._sources:
                add(f"if t{number}._sources and {name(views.would_lose)}(t{number}): {leave}")

    def pull(self, sources: Sequence[Callable[[], tuple[float, ...]]]) -> None:
        for number, source in enumerate(sources, len(self.graph.inputs) - len(sources)):
            last = self.code.name([None, None])  # the numbers, which seldom change, and their array
            with self.code.block(f"if (numbers := {self.code.name(source)}()) != {last}[0]:"):
                self.take(number, "array(numbers, float)", "a setting of an optimizer went to or from zero")
                self.code.add(f"{last}[:] = numbers, a{number}")
            self.code.add(f"a{number} = {last}[1]")

    def gather_state(self) -> None:
        """Gather the arrays of the state, and buffers for its new values: where possible, the same memory."""
        add, changed = self.code.add, "the shape or type of some state changed"
        kept = {number: out for number, out in self.written.items() if number in self.state and out in self.in_place}
        strided = [number for number in self.state if self.values[number].strides]
        for number, tensor in [each for each in self.state.items() if each[0] not in strided]:
            value, owners = self.values[number], 2 if number in kept else 0  # the tensor and our variable
            self.probes.at(tensor).slot(Tensor, "_data").is_array(value.shape, value.dtype, owners=owners)
        with self.code.block(self.if_a_probe_failed()):
            for number in self.state:
                self.take(number, f"t{number}._data", changed)
            if kept:
                self.updates += [self.if_a_probe_failed(), *["    " + self.find_buffer(number) for number in kept]]
        with self.code.block("else:"):
            add(*[f"a{out} = a{number}" for number, out in kept.items()])
        for number in (*strided, *range(self.arguments + len(self.state), len(self.effects.held))):
            self.take(number, f"t{number}._data", changed)
        self.updates += [self.find_buffer(number) for number in self.written if number not in kept]

    def find_buffer(self, number: int) -> str:
        """Choose the buffer for the new value of a tensor. Gives the line that assigns it."""
        out = self.written[number]
        # An array may be overwritten if only its tensor refers to it, besides our variable.
        alone = f"{self.code.name(refcount)}(t{number}._data) == {ALONE + 1} and t{number}._data is a{number}"
        alone += f" and a{number}.base is None"
        new = f"a{number}.copy()" if out - len(self.graph.inputs) in self.program.patched else self.allocation(out)
        self.code.add(f"a{out} = a{number} if {alone} else {new}" if out in self.in_place else f"a{out} = {new}")
        return f"t{number}._data = a{out}"

    def gather_gradients(self) -> None:
        """Choose buffers for the new gradients: the old ones, if the step does not read them and nobody has them."""
        add = self.code.add
        for number, out in self.grads.items():
            make = f"a{out} = {self.allocation(out)}; g{number} = wrap(a{out}); g{number}._is_state = True"
            assign = f"t{number}._grad = g{number}"
            if number in self.state and out in self.in_place and number not in self.effects.grads_read:
                grad = self.probes.at(self.state[number]).slot(Tensor, "_grad").is_a(Tensor).has_owners(1)
                grad.slot(Tensor, "_edge").is_(None)
                grad.slot(Tensor, "_lost").is_(None)
                grad.slot(Tensor, "_is_state").is_(True)
                grad.slot(Tensor, "_sources").is_(())
                grad.slot(Tensor, "_data").is_array(self.values[out].shape, self.values[out].dtype, owners=1)
                make, assign = [f"{self.if_a_probe_failed()} {line}" for line in (make, assign)]
                add(make, f"else: a{out} = t{number}._grad._data")
            else:
                add(make)
            self.updates.append(assign)

    def make_results(self, backward: Any) -> None:
        """Make the result tensors and their tape, around arrays that are yet to be filled."""
        effects, add, name = self.effects, self.code.add, self.code.name
        add(*[f"a{out} = {self.allocation(out)}" for out in range(self.first_fresh, len(self.values))])
        add(f"arrays = (*{name(self.program.own_arrays)}, {_listed('a', range(len(self.values)))})")
        for number, (op, _, (like,)), parts in effects.sparse_grads:
            make = partial(Scattered, op, Spec(like.shape, like.dtype))
            add(f"g{number} = wrap({name(make)}(({_listed('a', parts)})))")
            self.updates.append(f"t{number}._grad = g{number}")
        for number in range(effects.created):
            add(f"t{len(effects.held) + number} = wrap(a{self.first_fresh + number})")
        add(*[f"t{number}.__class__ = {name(Snapshot)}" for number in effects.snapshots])
        add(*[f"t{number}._sources = {self.sources(route)}" for number, route in effects.views.items()])
        if any(edge in self.renewed for _, edge, _ in effects.edges):
            old = ", ".join(f"{name(edge)}: t{number}._edge" for number, edge in effects.old_edges)
            saved = f"arrays[{len(self.program.own_arrays)}:]"
            add(f"edges = {name(effects.history.replay)}({{{old}}}, {saved}, {name(backward)})")

    def sources(self, route: Route) -> str:
        name, last = self.code.name, route[-1][0]
        dead, ref = name(type(None)), name(weakref.ref)
        links = [f"({dead if number is None else f'{ref}(t{number})'}, {name(op)}, ())" for number, op in route]
        if type(root := route[-1][1]) is views.ReadOnly:
            links[-1] = f"({name(root)}, None, ())"
        rest = f"*t{last}._sources" if last is not None and last < len(self.effects.held) else ""
        return f"({_listed('', links)}{rest})"

    def run(self) -> None:
        add, name, program = self.code.add, self.code.name, self.program
        given = "arrays, log" if program.patched else "arrays"
        on_failure = f"return {name(partial(_after_fault, self.graph, len(program.own_arrays)))}({given})"
        # Through `map`, so that Python sees no call.
        finish = [f"[fault] = map({name(program.finish)}, ({'ready' if program.start else 'arrays'},))"]
        finish = [*finish, f"if fault: {on_failure}"] if program.finish else []
        if not program.start:
            return add(*finish)
        add("log = []")
        with self.code.block("try:"):
            add(f"if (ready := {name(program.start)}({given})) is None: {on_failure}", *finish)
        add("except SizeChanged as error: return GuardFailure(str(error), varies=True)")
        add(f"except {name(Overtaken)}: return {name(EXCEPTIONAL)}")
        return add(f"except BaseException: {name(undo)}(log); raise")

    def update_state(self) -> None:
        effects, add, name = self.effects, self.code.add, self.code.name
        add(*self.updates)
        add(*[f"t{number}._grad = {None if grad is None else f't{grad}'}" for number, grad in effects.other_grads])
        for number, edge, _ in effects.edges:
            add(f"t{number}._edge = " + (f"edges[{name(edge)}]" if edge in self.renewed else name(edge)))

    def return_results(self) -> None:
        effects, add, name = self.effects, self.code.add, self.code.name
        add(*[f"t{number}.retain_grad()" for number, _, keeps_grad in effects.edges if keeps_grad])
        for route, function, place in effects.lost_writes:
            add(f"{name(views.lose)}({self.sources(route)}, {name(function)}, {name(place)})")
        results = [name(leaf) if number is None else f"t{number}" for number, leaf in effects.results]
        if effects.structure is None:
            add(f"return {results[0]}")
        else:
            add(f"return {name(pytree.unflatten)}({name(effects.structure)}, [{', '.join(results)}])")
