"""A call of the user's function: a first run shows what there is to check, and that becomes a `Subject`."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ..frameworks import choice
from ..frameworks.base import Exploration, Framework, is_inexact
from ..frameworks.pair import NumPyPair
from ..numerics.subject import Subject, join, norm, signed
from .arguments import Arguments
from .coverage import Candidate, Coverage, as_list
from .flat import Budget, FlatFunction, Function, Setting
from .generators import Generators
from .projection import Project, projections
from .reach import within_reach


class Call:
    """Its variables are the float arrays among the arguments, then the parameters.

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
        self._fn, self._vjp, self._wrt, self._budget, self._plain = fn, vjp, as_list(wrt), budget or Budget(), plain
        self._arguments = Arguments(fn, arguments, kwargs or {}, is_numpy=vjp is not None)
        holders = [(name, value) for name, value, _ in self._arguments.leaves if not is_inexact(value)]
        self._reach = within_reach([("", fn), *holders])
        self._objects = [value for _, value in self._reach.values()]
        self._generators = Generators([*self._objects, *[value for _, value in within_reach([("", vjp)]).values()]])

    def __enter__(self) -> "Call":
        return self

    def __exit__(self, *exception: object) -> None:
        self._generators.restore()

    def explore(self, outputs: Collection[int] = ()) -> "Call":
        """Run the function once, to find its framework, its parameters and its outputs, or just these of them."""
        values = self._arguments.values
        known = NumPyPair() if self._vjp else choice.by_arrays(values)
        if self._plain and not (known or choice.has_tensors(values)):
            known = Framework()
        found = self._first_run(known) if known else choice.by_trial(self._first_run, values, self._objects)
        self._generators.note_draws()
        if not (self._plain or self._vjp):
            self.coverage.add_parameters(found, self._reach)
            if "immutable" in self.coverage.framework.features:
                self.coverage.add_modules(self._fn, self._reach)
        self.coverage.refuse_unknown_names()
        self.coverage.add_outputs(self._results, found.marked, outputs)
        self._setting.outputs = list(self.coverage.outputs)
        return self

    def _first_run(self, framework: Framework) -> Exploration:
        def run() -> list[Any]:
            self._results = flat.result(list(map(framework.variable, flat.arrays, flat.slots))).leaves
            return [leaf.value for leaf in self._results]

        self.coverage = Coverage(framework, self._wrt)
        self.coverage.add_arguments(self._arguments, has_rule=self._vjp is not None, is_plain=self._plain)
        self._setting = Setting(framework, self._arguments, self._vjp, self._generators, self._budget)
        flat = FlatFunction(self._setting, self._fn, [x for x in self.coverage.variables if not x.is_optional])
        return framework.explore(run, self._objects)

    def subject(self, surrogate: Function | None = None, project: Project = None, noise: float = 0.0) -> Subject:
        def of(variables: Sequence[Candidate]) -> Subject:
            flat = FlatFunction(self._setting, self._fn, variables, chosen)
            measured = FlatFunction(self._setting, surrogate, variables, chosen) if surrogate else flat
            names, is_metered = list(self.coverage.outputs.values()), self._budget.limit is not None
            return Subject(framework, flat, measured, flat.arrays, flat.slots, names, noise, is_metered)

        framework = self.coverage.framework
        arguments = [x for x in self.coverage.variables if project and x.place is not None and not x.is_setting]
        chosen = projections(project, {x.name: framework.to_numpy(x.value) for x in arguments}, framework)
        self._excuse_optional(of)
        subject = of(self.coverage.variables)
        if surrogate:
            own = [y.shape for y in subject.run(f=subject.differentiated)]
            if own != (shapes := [y.shape for y in subject.outputs.arrays]):
                raise ValueError(f"gradcheck: the surrogate's results have shapes {shapes}, but the function's {own}")
        return subject

    def _excuse_optional(self, of: Callable[[Sequence[Candidate]], Subject]) -> None:
        """Skip the arrays that require no gradient and get none, or for which asking for one raises."""

        def without_gradient(tried: list[Candidate]) -> list[Candidate] | None:
            """`None` if the attempt raises."""
            with suppress(Exception), warnings.catch_warnings(action="ignore"):
                subject = of([*tried, *required])
                u = subject.cotangent(signed(np.random.default_rng(0), subject.outputs.values.size))
                pairs = zip(tried, subject.gradients(subject.x, u))
                return [x for x, g in pairs if g is None or (x.is_setting and not 0 < norm(join([g])) < np.inf)]
            return None

        required = [each for each in self.coverage.variables if not each.is_optional]
        if not (optional := [each for each in self.coverage.variables if each.is_optional]):
            return
        if (excused := without_gradient(optional)) is None:
            is_broken = bool(required) and without_gradient([]) is None  # then the check will say why
            excused = [x for x in optional if (x.is_setting if is_broken else without_gradient([x]) != [])]
        for names in [x.name for x in excused if x.is_setting], [x.name for x in excused if not x.is_setting]:
            for name in names if self.coverage.can_spare(*names) else ():
                self.coverage.skip(name, "it requires no gradient, and backward gives it none")
