"""`Scan`, `While` and `Cond`: ops whose settings are bodies. Their backward and batching rules are such ops again.

None saves what its body computes. A backward pass runs the loop again to stack the carries, and then recomputes each
step from its carry. The compiler merges that second run with the first.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from ...autograd.modes import RECORDING
from ...autograd.trace import TRACE
from ...core.devices import beside
from ...core.dtypes import DType, bool_, is_differentiable
from ...core.errors import user_line
from ...core.graph import Graph, Node
from ...core.interpreter import interpret
from ...core.op import Array, Effect, OnComplex, Primitive, Spec, Symbol
from ...core.sizes import Size, same_shape
from ...core.verification import require
from ...ops.arrays.shape import Concatenate, broadcast_to, moveaxis
from ...ops.base.operands import Stack, or_zeros
from ...ops.elementwise.family import where
from ...tensors.tensor import Tensor
from ..vmap_levels import Shared, level_of
from .bodies import body_of, interned, on_examples, pulled_back, runner, with_tangents

Sources = frozenset[int]  # positions among an op's operands
_FLAT_STEPS = 256  # of a `while_loop`, beyond which its gradient skips the steps that were not taken in chunks


class Control(Primitive, family=True):
    """The base of ops with bodies. The results of a body are the op's, and its inputs are the op's last operands.

    A loop's first operands and first results are its carries.
    """

    _is_told_what_is_needed = True
    _on_complex = OnComplex.OWN_RULE
    _first: ClassVar[int] = 0  # the operand that is a body's first input

    if TYPE_CHECKING:

        @property
        def carries(self) -> int: ...

    @property
    def bodies(self) -> list[Graph]:
        return [setting for setting in self._settings if isinstance(setting, Graph)]

    def with_bodies(self, change: Callable[[Graph], Graph], **settings: Any) -> Any:
        bodies = {name: change(x) for name, x in zip(self._fields, self._settings) if isinstance(x, Graph)}
        return self._with(**bodies, **settings)

    def _inner_ops(self) -> list[Any]:
        return [node.op for body in self.bodies for node in body.nodes]

    @cached_property
    def _effect(self) -> Effect:
        return max([op._effect for op in self._inner_ops()], default=Effect.NONE)

    @cached_property
    def may_not_end(self) -> bool:
        """Whether it is or holds a `While` with no bound on its steps."""
        return any(isinstance(op, Control) and op.may_not_end for op in self._inner_ops())

    def work(self, *inputs: Any) -> int:
        """About how many ops it runs."""
        nodes = [node for body in self.bodies for node in body.nodes]
        return sum([op.work(*operands) if isinstance(op, Control) else 1 for op, operands, _ in nodes])

    @cached_property
    def sources(self) -> list[Sources]:
        """For each result, the operands to which it can send a gradient."""
        direct = [_union(each) for each in zip(*map(sources_of, self.bodies))]
        return [frozenset([at + self._first for at in self._through_carries(direct, each)]) for each in direct]

    def _through_carries(self, direct: list[Sources], found: Sources) -> Sources:
        while not found >= (further := _union([direct[at] for at in found if at < self.carries])):
            found |= further
        return found

    def _reached(self, grads: Sequence[Array | None]) -> Sources:
        return _union([each for each, grad in zip(self.sources, grads) if grad is not None])

    def jvp(self, tangents: Sequence[Array], out: Any, *inputs: Array) -> tuple[Array, ...]:
        """The same op on pairs: each operand and result that can have a tangent is followed by it."""
        given = {at for at, tangent in enumerate(tangents) if tangent is not None}
        moved = [bool(given & each) for each in self.sources]
        moving = [at in given or (at < self.carries and moved[at]) for at in range(len(inputs))]
        moved[: self.carries] = moving[: self.carries]
        pairs = [(x, or_zeros(t, x)) if flag else (x,) for x, t, flag in zip(inputs, tangents, moving)]
        op = self._for_pairs(list(map(len, pairs)))
        operands = [x for pair in pairs for x in pair]
        op = op.with_bodies(lambda body: body_of(with_tangents(body, moving[self._first :], moved), op.given(operands)))
        results = iter(op(*operands))
        return tuple([(next(results), next(results) if flag else None)[1] for flag in moved])

    def _for_pairs(self, counts: list[int]) -> Any:
        """The op with settings for so many operands in the place of each."""
        return self

    def __call__(self, *inputs: Array) -> Any:
        # Nothing tells how many carries the gradient of an endless loop would keep, so the tape records each step.
        tensors = [x for x in inputs if isinstance(x, Tensor)] if self.may_not_end and RECORDING.get() else []
        if any(x._edge for x in tensors) and not any(level_of(x) or isinstance(x._read(), Symbol) for x in tensors):
            if trace := TRACE.get():
                trace.note_effect(f"the gradient of the while_loop at {user_line()} needs max_steps to be compiled")
            return self.forward(*inputs)
        return super().__call__(*inputs)

    def given(self, inputs: Sequence[Any]) -> Sequence[Spec]:
        """What a body gets of these operands."""
        return inputs[self._first :]

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        body, shapes = self.bodies[0], [x.shape for x in self.given(inputs)]
        if not all(same_shape(shape, x.shape) for shape, x in zip(shapes, body.inputs, strict=True)):
            raise ValueError(f"{self._name}: its body takes the shapes {[x.shape for x in body.inputs]}, not {shapes}")
        return tuple([Spec(y.shape, y.dtype) for y in body.outputs])

    def _operand_types(self, *given: DType) -> list[DType]:
        return [*[bool_] * self._first, *[x.dtype for x in self.bodies[0].inputs]]

    def _alike(self, inputs: Sequence[Spec]) -> Iterator[tuple[Sequence[Any], Sequence[Any], str]]:
        """Pairs of lists that need the same shapes and types."""
        for body in self.bodies:
            yield self.given(inputs), body.inputs, "the operands that its body takes"
            yield body.inputs[: self.carries], body.outputs[: self.carries], "carries that keep their shapes and types"
            yield body.outputs, self.bodies[0].outputs, "branches that give the same shapes and types"

    def _check_form(self, *inputs: Spec) -> None:
        require(not any(x.ndim for x in inputs[: self._first]), "one boolean to choose by", TypeError)
        for *pair, needed in self._alike(inputs):
            first, second = ([(x.ndim, x.dtype) for x in each] for each in pair)
            require(first == second, needed, TypeError)

    def _check_sizes(self, *inputs: Spec) -> None:
        for first, second, needed in self._alike(inputs):
            require([x.shape for x in first] == [x.shape for x in second], needed)


def _union(sets: Iterable[Sources]) -> Sources:
    return frozenset().union(*sets)


def sources_of(body: Graph) -> list[Sources]:
    """For each result of a body, the inputs to which it can send a gradient."""

    def apply(node: Node, operands: list[Sources]) -> list[Sources]:
        if isinstance(node.op, Control):
            return [_union([operands[at] for at in each]) for each in node.op.sources]
        return [
            _union(operands if node.op._differentiable and is_differentiable(y.dtype) else ()) for y in node.outputs
        ]

    inputs = [frozenset([at] if is_differentiable(x.dtype) else ()) for at, x in enumerate(body.inputs)]
    return interpret(body, inputs, apply, lambda constant: frozenset())


def _with_batch_axis(x: Array, is_mapped: bool, size: int) -> Array:
    return x if is_mapped else broadcast_to(x, (size, *x.shape))


def _batch_size(inputs: Sequence[Array], mapped: Sequence[bool]) -> int:
    return next(compress(inputs, mapped)).shape[0]  # type: ignore[no-any-return]


def _batched_loop(
    body: Graph, carries: int, specs: Sequence[Spec], mapped: Sequence[bool], size: int
) -> tuple[Graph, list[bool]]:
    """A loop's body for a batch, and which results have a batch axis. A carry has one if any step gives it one."""
    given, results = list(mapped), list[bool]()

    def step(*inputs: Array) -> list[Array]:
        outputs, results[:] = on_examples(body, inputs, given)
        for at in compress(range(carries), given):
            outputs[at], results[at] = _with_batch_axis(outputs[at], results[at], size), True
        return outputs

    while True:
        batched = body_of(step, [Spec((size,) * flag + x.shape, x.dtype) for x, flag in zip(specs, given)])
        if results[:carries] == given[:carries]:
            return batched, results
        given[:carries] = results[:carries]


def _of_one_example(inputs: Sequence[Array], mapped: Sequence[bool]) -> list[Spec]:
    return [Spec(x.shape[flag:], x.dtype) for x, flag in zip(inputs, mapped)]


def _where_chosen(chosen: Array, body: Graph, inputs: Sequence[Array], mapped: Sequence[bool]) -> list[Array]:
    """A body's results for a batch, of which only some examples, at least one, are `chosen` to run it.

    The others repeat one of those, so that they neither fail nor bring NaN into a gradient.
    """
    size, deputy = chosen.shape[0], np.argmax(Concatenate(0)(chosen, np.ones(1, bool)))  # the batch may be empty
    safe = [_select(chosen, x, x[deputy]) if flag else x for x, flag in zip(inputs, mapped)]
    return [_with_batch_axis(y, flag, size) for y, flag in zip(*on_examples(body, safe, mapped))]


def _select(chosen: Array, first: Array, second: Array) -> Array:
    return where(chosen.reshape(chosen.shape[0], *[1] * (first.ndim - 1)), first, second)


class Scan(Control):
    """Runs `body(*carries, *items, *invariants)` for each item of the sequences, and stacks the other results."""

    body: Graph
    carries: int
    sequences: int
    length: int | Size | None  # `None` if the sequences tell it
    reverse: bool

    def steps(self, inputs: Sequence[Any]) -> Any:
        return inputs[self.carries].shape[0] if self.sequences else self.length

    def split(self, inputs: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """The carries, the sequences and the invariants."""
        end = self.carries + self.sequences
        return list(inputs[: self.carries]), list(inputs[self.carries : end]), list(inputs[end:])

    def work(self, *inputs: Any) -> int:
        return int(self.steps(inputs) * super().work())

    def given(self, inputs: Sequence[Spec]) -> list[Spec]:
        carries, sequences, invariants = self.split(inputs)
        return [*carries, *[Spec(x.shape[1:], x.dtype) for x in sequences], *invariants]

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        results, steps = super().infer(*inputs), self.steps(inputs)
        return (*results[: self.carries], *[Spec((steps, *y.shape), y.dtype) for y in results[self.carries :]])

    def _check_form(self, *inputs: Spec) -> None:
        are_there = min(self.carries, self.sequences, len(inputs) - self.carries - self.sequences) >= 0
        require(are_there, "counts of carries and sequences that its operands have", TypeError)
        require((self.length is None) == bool(self.sequences), "either sequences or a length", TypeError)
        require(all(x.ndim for x in self.split(inputs)[1]), "sequences with an axis to go along", TypeError)
        super()._check_form(*inputs)

    def _check_sizes(self, *inputs: Spec) -> None:
        require(len({x.shape[0] for x in self.split(inputs)[1]}) < 2, "sequences of one length")
        super()._check_sizes(*inputs)

    def forward(self, *inputs: Array) -> tuple[Array, ...]:
        (carries, sequences, invariants), step, steps = self.split(inputs), runner(self.body), self.steps(inputs)
        if not steps:
            return (*carries, *[beside(inputs[0], np.zeros(*y)) for y in self.infer(*inputs)[self.carries :]])
        columns: list[list[Array]] = [[] for _ in self.body.outputs[self.carries :]]
        for time in range(steps)[:: -1 if self.reverse else 1]:
            results = step([*carries, *[x[time, ...] for x in sequences], *invariants])
            carries = results[: self.carries]
            for column, y in zip(columns, results[self.carries :]):
                column.append(y)
        return (*map(_as_array, carries), *[Stack(0)(*column[:: -1 if self.reverse else 1]) for column in columns])

    def _for_pairs(self, counts: list[int]) -> "Scan":
        carries, sequences, _ = map(sum, self.split(counts))
        return self._with(carries=carries, sequences=sequences)

    def with_history(self) -> "Scan":
        """The scan that also stacks the carries from which its steps start."""
        body = self.body
        missing = [x for x in body.inputs[: self.carries] if x not in body.outputs[self.carries :]]
        return self._with(body=interned(Graph(body.inputs, body.nodes, [*body.outputs, *missing])))

    def _history(self, inputs: Sequence[Array]) -> list[Array]:
        op = self.with_history()
        stacks = dict(zip(op.body.outputs[self.carries :], op(*inputs)[self.carries :]))
        return [stacks[x] for x in op.body.inputs[: self.carries]]

    def backward(self, grads: Sequence[Array], out: None, *inputs: Array, needed: Sequence[bool]) -> tuple[Any, ...]:
        n, end, specs = self.carries, self.carries + self.sequences, self.given(inputs)
        varying = [needed[at] or (at < n and any(needed[x] for x in self.sources[at])) for at in range(len(inputs))]
        reached = self._reached(grads) | {at for at in range(n) if grads[at] is not None}
        wanted = [at for at in sorted(reached) if varying[at]]
        # The backward loop carries the gradients of carries, and the running totals of those of invariants.
        flowing, totals = [at for at in wanted if at < n], [at for at in wanted if at >= end]
        seeded = [at for at in range(n, len(grads)) if grads[at] is not None]
        order = [*flowing, *totals, *[at for at in wanted if n <= at < end]]

        def step_back(*operands: Tensor) -> list[Array]:
            rest = iter(operands)
            cotangents, so_far, of_stacks = (dict(zip(places, rest)) for places in (flowing, totals, seeded))
            found = pulled_back(runner(self.body), list(rest), wanted, cotangents | of_stacks, so_far)
            return [found[at] for at in order]

        if not wanted:
            return ()
        first = [*[or_zeros(grads[at], inputs[at]) for at in flowing], *[np.zeros_like(inputs[at]) for at in totals]]
        items = [Spec(grads[at].shape[1:], grads[at].dtype) for at in seeded]
        body = body_of(step_back, [*first, *items, *specs], keeps_checks=False)
        back = Scan(body, len(first), len(seeded) + end, None if len(seeded) + end else self.length, not self.reverse)
        found = dict(zip(order, back(*first, *[grads[at] for at in seeded], *self._history(inputs), *inputs[n:])))
        return tuple(map(found.get, range(len(inputs))))

    def batch(self, inputs: Sequence[Array], mapped: Sequence[bool]) -> tuple[Array, ...]:
        n, size, specs = self.carries, _batch_size(inputs, mapped), self.given(_of_one_example(inputs, mapped))
        body, flags = _batched_loop(self.body, n, specs, mapped, size)
        carries, sequences, invariants = self.split(inputs)
        carries = [_with_batch_axis(x, had == has, size) for x, had, has in zip(carries, mapped, flags)]
        sequences = [moveaxis(x, 0, 1) if flag else x for x, flag in zip(sequences, mapped[n:])]
        results = self._with(body=body)(*carries, *sequences, *invariants)
        return tuple(
            [Shared(y) if not flags[at] else y if at < n else moveaxis(y, 1, 0) for at, y in enumerate(results)]
        )

    def in_chunks(self, *inputs: Array) -> Sequence[Array]:
        """The same as a scan of scans, each of about the square root of the steps, which is what its gradient keeps."""
        (carries, sequences, invariants), steps = self.split(inputs), self.steps(inputs)
        root = max(math.isqrt(steps), 1)
        size = next((size for size in range(root, root // 2, -1) if not steps % size), root)
        count, rest = divmod(steps, size)
        main, last = (
            (slice(rest, steps), slice(rest)) if self.reverse else (slice(steps - rest), slice(steps - rest, steps))
        )
        outer = self._of_length(count)
        operands = [*carries, *[x[main].reshape(count, size, *x.shape[1:]) for x in sequences], *invariants]
        results = outer._with(body=body_of(self._of_length(size), outer.given(operands)))(*operands)
        carries, stacks = (
            results[: self.carries],
            [y.reshape(steps - rest, *y.shape[2:]) for y in results[self.carries :]],
        )
        if not rest:
            return [*carries, *stacks]
        results = self._of_length(rest)(*carries, *[x[last] for x in sequences], *invariants)
        pairs = [pair[:: -1 if self.reverse else 1] for pair in zip(stacks, results[self.carries :])]
        return [*results[: self.carries], *[Concatenate(0)(*pair) for pair in pairs]]

    def _of_length(self, length: int) -> "Scan":
        return self._with(length=None if self.sequences else length)


def _as_array(x: Array) -> Array:
    return np.asarray(x) if isinstance(x, np.generic) else x


class While(Control):
    """Runs `body(*carries, *invariants)` for as long as the last carry, a boolean, is true."""

    body: Graph
    max_steps: int | None  # a bound that the body itself enforces, by raising in the step after that

    @property
    def carries(self) -> int:
        return len(self.body.outputs)

    @property
    def may_not_end(self) -> bool:
        return self.max_steps is None or super().may_not_end

    @property
    def _effect(self) -> Effect:
        return max(super()._effect, Effect.MAY_FAIL)  # it may have to be interrupted

    @property
    def sources(self) -> list[Sources]:
        own = [frozenset([at] if is_differentiable(x.dtype) else ()) for at, x in enumerate(self.body.outputs)]
        return [first | later for first, later in zip(own, super().sources)]  # it may take no step

    def work(self, *inputs: Any) -> int:
        return min(self.max_steps or 100, 100) * super().work()

    def _check_form(self, *inputs: Spec) -> None:
        last = [(y.ndim, y.dtype) for y in self.body.outputs[-1:]]
        require(last == [(0, bool_)], "one boolean as its last carry", TypeError)
        super()._check_form(*inputs)

    def forward(self, *inputs: Array) -> tuple[Array, ...]:
        carries, invariants, step = inputs[: self.carries], inputs[self.carries :], runner(self.body)
        while carries[-1]:
            carries = tuple(step([*carries, *invariants]))
        return tuple(map(_as_array, carries))

    def _as_scan(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """The same as a scan of the most steps that it can take, which skips those after its end."""
        if self.max_steps is None:
            raise TypeError("the gradient of a while_loop needs max_steps, to be compiled or to be part of a graph")
        n, steps, step = self.carries, self.max_steps + 1, self.body
        idle = body_of(lambda *operands: operands[:n], inputs)

        def scan_of(step: Graph, length: int) -> Scan:
            return Scan(body_of(lambda *given: Cond(step, idle)(given[n - 1], *given), inputs), n, 0, length, False)

        if steps > _FLAT_STEPS:
            steps = math.isqrt(steps) + 1
            step = body_of(scan_of(step, steps), inputs)
        return scan_of(step, steps)(*inputs)  # type: ignore[no-any-return]

    def backward(self, grads: Sequence[Array], out: None, *inputs: Array, needed: Sequence[bool]) -> tuple[Any, ...]:
        wanted = [at for at in sorted(self._reached(grads)) if needed[at]]
        seeds = {at: grad for at, grad in enumerate(grads) if grad is not None}
        operands = [*seeds.values(), *inputs]
        found = dict(zip(wanted, runner(_pullback(self._as_scan, list(seeds), wanted, operands))(operands)))
        return tuple(map(found.get, range(len(inputs))))

    def batch(self, inputs: Sequence[Array], mapped: Sequence[bool]) -> tuple[Array, ...]:
        n, size, specs = self.carries, _batch_size(inputs, mapped), _of_one_example(inputs, mapped)
        body, flags = _batched_loop(self.body, n, specs, mapped, size)
        flags = [True] * n if flags[-1] else flags
        operands = [*[_with_batch_axis(x, had == has, size) for x, had, has in zip(inputs, mapped, flags)], *inputs[n:]]
        if not flags[-1]:
            return tuple([y if flag else Shared(y) for y, flag in zip(self._with(body=body)(*operands), flags)])

        def step(*given: Array) -> list[Array]:
            going, carries, invariants = given[n - 1], given[:n], given[n + 1 :]
            results = _where_chosen(going, self.body, [*carries, *invariants], [*flags, *mapped[n:]])
            results = [_select(going, new, old) for new, old in zip(results, carries)]
            return [*results, results[-1].any()]

        operands.insert(n, operands[n - 1].any())
        return tuple(self._with(body=body_of(step, operands))(*operands)[:n])


def _pullback(function: Any, seeded: Sequence[int], wanted: Sequence[int], specs: Sequence[Spec]) -> Graph:
    """The body from the gradients of a function's `seeded` results, and then its inputs, to their gradients."""

    def backward(*operands: Tensor) -> list[Array]:
        return list(pulled_back(function, operands[len(seeded) :], wanted, dict(zip(seeded, operands))).values())

    return body_of(backward, specs, keeps_checks=False)


class Cond(Control):
    """Runs one of two bodies on the operands after the first, which is the boolean that chooses."""

    if_true: Graph
    if_false: Graph
    _first, carries = 1, 0

    def forward(self, predicate: Array, *inputs: Array) -> tuple[Array, ...]:
        return tuple(map(_as_array, runner(self.if_true if predicate else self.if_false)(inputs)))

    def backward(self, grads: Sequence[Array], out: None, *inputs: Array, needed: Sequence[bool]) -> tuple[Any, ...]:
        if not (wanted := [at - 1 for at in sorted(self._reached(grads)) if needed[at]]):
            return ()
        seeds = {at: grad for at, grad in enumerate(grads) if grad is not None}
        operands = [*seeds.values(), *inputs[1:]]
        back = Cond(*[_pullback(runner(body), list(seeds), wanted, operands) for body in self.bodies])
        found = dict(zip(wanted, back(inputs[0], *operands)))
        return None, *map(found.get, range(len(inputs) - 1))

    def batch(self, inputs: Sequence[Array], mapped: Sequence[bool]) -> tuple[Array, ...]:
        size, (predicate, *operands) = _batch_size(inputs, mapped), inputs
        if mapped[0]:
            sides = [
                self._if_any(chosen, body, operands, mapped[1:])
                for chosen, body in zip((predicate, ~predicate), self.bodies)
            ]
            return tuple([_select(predicate, *pair) for pair in zip(*sides)])
        flags = [False] * len(self.if_true.outputs)

        def batched(body: Graph) -> Graph:
            def branch(*given: Array) -> list[Array]:
                results, own = on_examples(body, given, mapped[1:])
                flags[:] = map(max, flags, own)
                return [_with_batch_axis(y, had == has, size) for y, had, has in zip(results, own, flags)]

            return body_of(branch, operands)

        _, if_false, if_true = map(
            batched, (self.if_true, self.if_false, self.if_true)
        )  # now knowing the other's flags
        return tuple([y if flag else Shared(y) for y, flag in zip(Cond(if_true, if_false)(*inputs), flags)])

    @staticmethod
    def _if_any(chosen: Array, body: Graph, operands: Sequence[Array], mapped: Sequence[bool]) -> Any:
        """A body's results for the `chosen` examples. Without any, it does not run."""
        given = [chosen, *operands]
        taken = body_of(lambda chosen, *others: _where_chosen(chosen, body, others, mapped), given)
        skipped = body_of(lambda *_: [broadcast_to(y.dtype.type(0), y.shape) for y in taken.outputs], given)
        return Cond(taken, skipped)(chosen.any(), *given)
