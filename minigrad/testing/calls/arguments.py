"""The arguments of a call, as a list of named leaves."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..frameworks.base import BrokenRule, is_inexact
from .reach import argument_names
from .trees import ARGUMENTS, Tree, sparse_matrix


class Arguments:
    def __init__(self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any], *, is_numpy: bool) -> None:
        self._count, self._keywords = len(args), list(kwargs)
        openers = [sparse_matrix, *ARGUMENTS] if is_numpy else ARGUMENTS
        self._trees = [Tree(*each, openers) for each in (*zip(argument_names(fn, len(args)), args), *kwargs.items())]
        self.leaves = [leaf for tree in self._trees for leaf in tree.leaves]
        self.values = [leaf.value for leaf in self.leaves]
        # For each leaf, that of its argument; a keyword has none.
        self.positions = [at if at < len(args) else None for at, tree in enumerate(self._trees) for _ in tree.leaves]

    def rebuilt(self, leaf_at: Callable[[int], Any]) -> tuple[list[Any], dict[str, Any]]:
        """The positional and the keyword arguments, with other leaves."""
        leaves = map(leaf_at, range(len(self.leaves)))
        values = [tree.rebuilt(leaves) for tree in self._trees]
        return values[: self._count], dict(zip(self._keywords, values[self._count :]))

    def gradients_in(self, answer: Any) -> list[Any]:
        """The gradient of each leaf, from the answer of the user's `vjp`, which is nested like the arguments."""
        is_one_sequence = self._count == 1 and isinstance(self._trees[0].value, tuple | list)
        if not isinstance(answer, tuple | list) or (is_one_sequence and len(answer) != 1):
            answer = (answer,)
        if len(answer) in (self._count, len(self._trees)):
            parts = [*answer, *[None] * len(self._keywords)]
            return [leaf for tree, part in zip(self._trees, parts) for leaf in tree.spread(part)]
        floats = [at for at, x in enumerate(self.values) if is_inexact(x) and self.positions[at] is not None]
        for places in [at for at in floats if type(self.values[at]) is not float], floats:
            if len(answer) == len(places):  # nothing for the integers
                return list(map(dict(zip(places, answer)).get, range(len(self.leaves))))
        raise BrokenRule(f"backward returned {len(answer)} gradients for {self._count} inputs")
