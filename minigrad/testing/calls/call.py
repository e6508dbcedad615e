"""A call of the user's function, as a flat function of its variables."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.op import Array
from ...tensors.transactions import sandbox
from ..frameworks import choice
from ..frameworks.base import BrokenRule, Exploration, Framework, Pass, Slot, is_inexact
from ..frameworks.pair import NumPyPair
from ..numerics.subject import OutOfEvaluations, Subject, join, norm, signed
from .coverage import Candidate, Coverage, as_list
from .generators import Generators
from .projection import Project, Projection, projections, pulled_through
from .reach import argument_names, is_jax_module, with_modules, within_reach
from .trees import ARGUMENTS, Tree, is_scipy_sparse, sparse_matrix

Function = Callable[..., Any]

_LARGEST_CONSTANT = 100_000  # elements; a larger array that a JAX function closes over is taken for data


class Budget:
    """How many more calls may be made."""

    def __init__(self, limit: int | None) -> None:
        self.limit, self._spent = limit, 0

    def spend(self) -> None:
        if self._spent == self.limit:
            raise OutOfEvaluations
        self._spent += 1


class Call:
    """A call of `fn`. Its variables are the float arrays among the arguments, then the parameters.

    Use it in a `with` block, at whose end the random generators are as they were.
    """

    def __init__(
        self,
        fn: Function,
        arguments: Sequence[Any],
        vjp: Function | None = None,
        *,
        kwargs: Mapping[str, Any] | None = None,
        wrt: Any = None,
        budget: Budget | None = None,
        plain: bool = False,  # whether only the arguments vary, and stay what they are, as no gradient is needed
    ) -> None:
        self.fn, self.vjp, self.budget, self._wrt = fn, vjp, budget or Budget(None), as_list(wrt)
        self._count, self._keywords, self._plain = len(arguments), list(kwargs or {}), plain
        named = [*zip(argument_names(fn, len(arguments)), arguments), *(kwargs or {}).items()]
        self.trees = [Tree(*each, [sparse_matrix, *ARGUMENTS] if vjp else ARGUMENTS) for each in named]
        self._leaves = [(at if at < self._count else None, x) for at, t in enumerate(self.trees) for x in t.leaves]
        self._reach = within_reach([("", fn), *[(x.name, x.value) for _, x in self._leaves if not is_inexact(x.value)]])
        self._objects = [value for _, value in self._reach.values()]
        self.generators = Generators([*self._objects, *[value for _, value in within_reach([("", vjp)]).values()]])

    def __enter__(self) -> "Call":
        return self

    def __exit__(self, *exception: object) -> None:
        self.generators.restore()

    # What there is to check

    def explore(self, outputs: Collection[int] = ()) -> "Call":
        """Run the function once, to find its framework, its parameters and its outputs, or these of them."""
        values = [leaf.value for _, leaf in self._leaves]
        known = choice.by_arrays(values)
        if self.vjp or (self._plain and not known and not choice.has_tensors(values)):
            known = NumPyPair() if self.vjp else Framework()
        if known:
            self.framework, found = known, self._first_run(known)
        else:
            self.framework, found = choice.by_trial(self._first_run, values, self._objects)
        self.generators.note_draws()
        if not (self._plain or self.vjp):
            self.coverage.add_parameters(found, self._reach, self._objects)
        if "immutable" in self.framework.features and not self._plain:
            self._add_modules()
        self.coverage.refuse_unknown_names()
        self._choose_outputs(found, outputs)
        return self

    def _first_run(self, framework: Framework) -> Exploration:
        self.framework, self.coverage = framework, Coverage(framework, self._wrt)
        self.coverage.add_arguments(self._leaves, has_rule=self.vjp is not None, is_plain=self._plain)
        self._constants = [framework.constant(leaf.value) for _, leaf in self._leaves]
        flat = self._flat(self.fn, [each for each in self.coverage.variables if not each.is_optional])

        def run() -> list[Any]:
            inputs = [framework.variable(array, slot) for array, slot in zip(flat.arrays, flat.slots)]
            self._results = flat.result(inputs).leaves
            return [leaf.value for leaf in self._results]

        return framework.explore(run, self._objects)

    def _add_modules(self) -> None:
        """The arrays of the modules that a JAX function uses are its parameters. Those in a dict or list may be."""
        tree, is_own = with_modules(self.fn), self.framework.is_own
        meant = {id(x.value) for each in self._objects if is_jax_module(each) for x in Tree("", each).leaves}
        held = {id(x.value): x for x in reversed(tree.leaves) if is_own(x.value) and is_inexact(x.value)}
        held = {key: leaf for key, leaf in held.items() if key in meant or leaf.value.size <= _LARGEST_CONSTANT}
        for key, (name, value, _) in reversed(held.items()):
            self.coverage.consider(Candidate(name, value, is_setting=key not in meant, is_optional=key not in meant))
        for key, (name, value) in self._reach.items():
            if is_own(value) and is_inexact(value) and key not in held and not self.coverage.has(name):
                reason = "the function closes over it; pass it as an argument to have it checked"
                self.coverage.skip(name, reason, is_meant=key in meant and self._wrt is None)

    def _choose_outputs(self, found: Exploration, wanted: Collection[int]) -> None:
        self.outputs: dict[int, str] = {}
        floats = [at for at, leaf in enumerate(self._results) if is_inexact(leaf.value)]
        for at, (name, value, is_attribute) in enumerate(self._results):
            if isinstance(value, Iterator):
                self.coverage.skip(name, "it is an iterator; return a list", is_meant=True)
            elif at not in floats or (is_attribute and type(value) is float):
                continue
            elif at in found.marked:
                self.coverage.skip(name, "it is marked as not differentiable")
            elif wanted and floats.index(at) not in wanted:
                self.coverage.skip(name, "no gradient came to it")
            elif obstacle := None if is_scipy_sparse(value) else self.framework.obstacle(value):
                self.coverage.skip(name, obstacle, is_meant=True)
            else:
                self.outputs[at] = name
        del self._results

    # The subject

    def subject(self, surrogate: Function | None = None, project: Project = None, noise: float = 0.0) -> Subject:
        def of(variables: Sequence[Candidate]) -> Subject:
            flat = self._flat(self.fn, variables, chosen)
            measured = self._flat(surrogate, variables, chosen) if surrogate else flat
            names, is_metered = list(self.outputs.values()), self.budget.limit is not None
            return Subject(self.framework, flat, measured, flat.arrays, flat.slots, names, noise, is_metered)

        arguments = [each for each in self.coverage.variables if each.place is not None]
        arrays = {
            each.name: self.framework.to_numpy(each.value) for each in arguments if project and not each.is_setting
        }
        chosen = projections(project, arrays, self.framework)
        self._excuse_optional(of)
        subject = of(self.coverage.variables)
        if surrogate:
            own = [y.shape for y in subject.run(f=subject.differentiated)]
            if own != (shapes := [y.shape for y in subject.outputs.arrays]):
                raise ValueError(f"gradcheck: the surrogate's results have shapes {shapes}, but the function's {own}")
        return subject

    def _excuse_optional(self, of: Callable[[Sequence[Candidate]], Subject]) -> None:
        """Skip the arguments that require no gradient and get none, unless that would leave none to check."""

        def without_gradient(tried: list[Candidate]) -> list[Candidate]:
            subject = of([*tried, *required])
            u = signed(np.random.default_rng(0), subject.outputs.values.size)
            pairs = zip(tried, subject.gradients(subject.x, subject.cotangent(u)))
            return [x for x, g in pairs if g is None or (x.is_setting and not 0 < norm(join([g])) < np.inf)]

        def raises(tried: list[Candidate]) -> bool:
            with suppress(Exception), warnings.catch_warnings(action="ignore"):
                excused.extend(without_gradient(tried))
                return False
            return True

        optional = [each for each in self.coverage.variables if each.is_optional]
        required, excused = [each for each in self.coverage.variables if not each.is_optional], list[Candidate]()
        if optional and raises(optional):
            is_broken = bool(required) and raises([])  # then the check will say why
            excused += [each for each in optional if (each.is_setting if is_broken else raises([each]))]
        for group in [each for each in excused if each.is_setting], [each for each in excused if not each.is_setting]:
            for each in group if self.coverage.can_spare(*[each.name for each in group]) else ():
                self.coverage.skip(each.name, "it requires no gradient, and backward gives it none")

    def _flat(self, fn: Function, variables: Sequence[Candidate], chosen: Mapping[str, Projection] = {}) -> "_Flat":
        slots = [self.framework.slot(each.name, each.value) for each in variables]
        firsts: dict[int, int] = {}
        for at, each in enumerate(variables):
            if each.place is None:
                slots[at] = slots[at]._replace(parameter=each.value)
            elif self.framework.is_own(each.value) and (first := firsts.setdefault(id(each.value), at)) != at:
                slots[at] = slots[at]._replace(alias=first)
        is_rebuilt = "immutable" in self.framework.features and any(each.place is None for each in variables)
        return _Flat(
            self,
            with_modules(fn) if is_rebuilt else Tree("", fn, []),
            [self.framework.to_numpy(each.value) for each in variables],
            slots,
            {x.place: at for at, x in enumerate(variables) if x.place is not None},
            {at: chosen[x.name] for at, x in enumerate(variables) if x.name in chosen},
        )

    def arguments(self, given: Mapping[int, Array]) -> tuple[list[Any], dict[str, Any]]:
        """The positional and keyword arguments, with other values for the leaves at some places."""
        leaves = (given[at] if at in given else self.framework.constant(x) for at, x in enumerate(self._constants))
        values = [tree.rebuilt(leaves) for tree in self.trees]
        return values[: self._count], dict(zip(self._keywords, values[self._count :]))

    def gradients_in(self, answer: Any) -> list[Any]:
        """The gradient of each leaf, from the answer of the user's `vjp`, which is nested like the arguments."""
        leaves, first = [leaf.value for _, leaf in self._leaves], self.trees[0].value
        is_one_sequence = self._count == 1 and isinstance(first, tuple | list)
        if not isinstance(answer, tuple | list) or (is_one_sequence and len(answer) != 1):
            answer = (answer,)
        if len(answer) in (self._count, len(self.trees)):
            parts = [*answer, *[None] * len(self._keywords)]
            return [leaf for tree, part in zip(self.trees, parts) for leaf in tree.spread(part)]
        floats = [at for at, (position, x) in enumerate(self._leaves) if is_inexact(x.value) and position is not None]
        for places in [at for at in floats if type(leaves[at]) is not float], floats:
            if len(answer) == len(places):  # nothing for the integers
                return [dict(zip(places, answer)).get(at) for at in range(len(leaves))]
        raise BrokenRule(f"backward returned {len(answer)} gradients for {self._count} inputs")


@dataclass(eq=False)
class _Flat:
    """A function from some variables to the checked outputs. Every call starts from the same random numbers."""

    call: Call
    fn: Tree
    arrays: list[Array]
    slots: list[Slot]
    places: dict[int, int]  # for each leaf of the arguments that varies, its variable
    projections: dict[int, Projection]

    def __call__(self, variables: Sequence[Array]) -> list[Array]:
        return self._outputs(self.result(variables))

    def _arguments(self, variables: Sequence[Array]) -> tuple[list[Any], dict[str, Any]]:
        given = {place: self.call.framework.placed(variables[at], self.slots[at]) for place, at in self.places.items()}
        projected = {p: self.projections[at](given[p]) for p, at in self.places.items() if at in self.projections}
        return self.call.arguments(given | projected)

    def result(self, variables: Sequence[Array]) -> Tree:
        self.call.budget.spend()
        self.call.generators.rewind()
        varied = {id(slot.parameter): x for slot, x in zip(self.slots, variables) if slot.parameter is not None}
        fn = self.fn.rebuilt(varied.get(id(leaf.value), leaf.value) for leaf in self.fn.leaves)
        with self.call.framework.running(self.slots, variables):
            args, kwargs = self._arguments(variables)
            return Tree("output", fn(*args, **kwargs)).replace_leaves(self.call.framework.kept)

    def _outputs(self, result: Tree) -> list[Array]:
        values = [result.leaves[at].value for at in self.call.outputs]
        return [self.call.framework.result(y.toarray() if is_scipy_sparse(y) else y) for y in values]

    def with_pullback(self, variables: Sequence[Array], how: Pass) -> tuple[list[Array], Any]:
        """The used outputs, and the user's `vjp` as a flat function. Its `grad` is nested like the result."""

        def pull(grads: Sequence[Array]) -> list[Array]:
            assert self.call.vjp is not None
            given = dict(enumerate(map(np.zeros_like, outputs))) | dict(zip(how.used, grads))
            by_leaf = dict(zip(self.call.outputs, given.values()))
            args, kwargs = self._arguments(variables)
            with sandbox():
                answer = self.call.vjp(result.rebuilt(map(by_leaf.get, range(len(result.leaves)))), *args, **kwargs)
            found = self.call.gradients_in(answer)
            gradients = {at: found[place] for place, at in self.places.items()}
            for at, projection in self.projections.items():
                if np.shape(gradients[at]) == variables[at].shape and gradients[at] is not None:
                    gradients[at] = pulled_through(projection, variables[at], np.asarray(gradients[at]))
            return [gradients[at] for at in how.needed]

        result = self.result(variables)
        outputs = self._outputs(result)
        return [outputs[at] for at in how.used], pull
