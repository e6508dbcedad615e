"""The user's function as a flat one, from some variables to the outputs that are checked."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.op import Array
from ...tensors.transactions import sandbox
from ..frameworks.base import Flat, Framework, Pass
from ..numerics.subject import OutOfEvaluations
from .arguments import Arguments
from .coverage import Candidate
from .generators import Generators
from .projection import Projection, pulled_through
from .reach import with_modules
from .trees import Tree, is_scipy_sparse

Function = Callable[..., Any]


class Budget:
    """How many calls may be made."""

    def __init__(self, limit: int | None = None) -> None:
        self.limit, self._spent = limit, 0

    def spend(self) -> None:
        if self._spent == self.limit:
            raise OutOfEvaluations
        self._spent += 1


@dataclass
class Setting:
    """What all flat functions of one call share."""

    framework: Framework
    arguments: Arguments
    vjp: Function | None
    generators: Generators
    budget: Budget
    outputs: Collection[int] = ()  # among the leaves of the result

    def __post_init__(self) -> None:
        self.constants = list(map(self.framework.constant, self.arguments.values))


class FlatFunction:
    """Every call starts from the same random numbers, and is paid for from the budget."""

    def __init__(
        self, setting: Setting, fn: Function, variables: Sequence[Candidate], projections: Mapping[str, Projection] = {}
    ) -> None:
        self._setting, framework = setting, setting.framework
        self.arrays = [framework.to_numpy(each.value) for each in variables]
        self.slots = [framework.slot(each.name, each.value) for each in variables]
        firsts: dict[int, int] = {}
        for at, each in enumerate(variables):
            if each.place is None:
                self.slots[at] = self.slots[at]._replace(parameter=each.value)
            elif framework.is_own(each.value) and (first := firsts.setdefault(id(each.value), at)) != at:
                self.slots[at] = self.slots[at]._replace(alias=first)
        self._places = {each.place: at for at, each in enumerate(variables) if each.place is not None}
        self._projections = {at: projections[x.name] for at, x in enumerate(variables) if x.name in projections}
        is_rebuilt = "immutable" in framework.features and len(self._places) < len(variables)
        self._fn, self._modules = fn, with_modules(fn) if is_rebuilt else None

    def __call__(self, variables: Sequence[Array]) -> list[Array]:
        return self._outputs(self.result(variables))

    def result(self, variables: Sequence[Array]) -> Tree:
        setting = self._setting
        setting.budget.spend()
        setting.generators.rewind()
        fn = self._fn
        if self._modules:
            varied = {id(slot.parameter): x for slot, x in zip(self.slots, variables) if slot.parameter is not None}
            fn = self._modules.rebuilt(varied.get(id(leaf.value), leaf.value) for leaf in self._modules.leaves)
        with setting.framework.running(self.slots, variables):
            args, kwargs = self._arguments(variables)
            return Tree("output", fn(*args, **kwargs)).replace_leaves(setting.framework.kept)

    def _arguments(self, variables: Sequence[Array]) -> tuple[list[Any], dict[str, Any]]:
        def leaf_at(place: int) -> Any:
            if (at := self._places.get(place)) is None:
                return setting.framework.constant(setting.constants[place])
            variable = setting.framework.placed(variables[at], self.slots[at])
            return self._projections[at](variable) if at in self._projections else variable

        setting = self._setting
        return setting.arguments.rebuilt(leaf_at)

    def _outputs(self, result: Tree) -> list[Array]:
        values = [result.leaves[at].value for at in self._setting.outputs]
        return [self._setting.framework.result(y.toarray() if is_scipy_sparse(y) else y) for y in values]

    def with_pullback(self, variables: Sequence[Array], how: Pass) -> tuple[list[Array], Flat]:
        """The used outputs, and the user's `vjp` as a flat function. Its `grad` is nested like the result."""

        def pull(grads: Sequence[Array]) -> list[Array]:
            assert setting.vjp is not None
            given = dict(enumerate(map(np.zeros_like, outputs))) | dict(zip(how.used, grads))
            grad = result.rebuilt(map(dict(zip(setting.outputs, given.values())).get, range(len(result.leaves))))
            args, kwargs = self._arguments(variables)
            with sandbox():
                found = setting.arguments.gradients_in(setting.vjp(grad, *args, **kwargs))
            gradients = {at: found[place] for place, at in self._places.items()}
            for at, projection in self._projections.items():
                if gradients[at] is not None and np.shape(gradients[at]) == variables[at].shape:
                    gradients[at] = pulled_through(projection, variables[at], np.asarray(gradients[at]))
            return [gradients[at] for at in how.needed]

        setting, result = self._setting, self.result(variables)
        outputs = self._outputs(result)
        return [outputs[at] for at in how.used], pull
