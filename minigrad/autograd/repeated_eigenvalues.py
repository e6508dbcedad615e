"""The backward pass that finds how a loss combines the values of `eigh` or `svd` with vectors, as no VJP can.

At repeated values, `V @ diag(log(w)) @ V.mT` may give `V` a gradient of zero, as if it were unused, and still have
terms there. And a loss that only adds a term in `w` to one in `V` has none, whatever it gives them.
"""

from collections.abc import Sequence
from typing import Any

from ..core.op import Array, Fused
from ..ops.arrays.reduce import sum_to
from ..ops.arrays.shape import BroadcastTo
from ..ops.base.operands import cast
from ..ops.elementwise.arithmetic import Add, Divide, Multiply, Subtract
from ..ops.elementwise.kinks import PastKinks
from ..ops.linalg.decompositions import Spectral
from ..ops.linalg.product import Matmul
from .kinks import KinkAware
from .probe import Probe
from .tape import Backpropagation, Edge, Lift, Mark, Node, ancestors

_PRODUCTS: dict[type, Multiply | Matmul] = {Multiply: Multiply(), Divide: Multiply(), Matmul: Matmul()}


def backpropagation(on_tensors: bool) -> type[Backpropagation]:
    """The simplest class of backward pass that is correct for the ops in use."""
    if Spectral.in_use:
        return RepeatAware
    return KinkAware if on_tensors or PastKinks.in_use else Backpropagation


class RepeatAware(KinkAware):
    """A backward pass that probes each decomposition, and if it can, differentiates values and vectors separately."""

    def run(self, seeds: Sequence[tuple[Edge, Array]]) -> dict[Edge, Array]:
        self._products = _Probe([edge[0] for edge, _ in seeds], self._lift)
        return super().run(seeds)

    def _apply_rule(self, node: Node, parents: Sequence[Edge | None], grads: list[Any], mark: Mark = None) -> None:
        self._products.meet(node, grads)
        if isinstance(node.op, Spectral) and self._products.are_apart:
            at, retain = node.op.values_at, self._retain
            if grads[at] is not None and sum(grad is not None for grad in grads) > 1:
                alone = [None] * len(grads)
                alone[at], grads[at], self._retain = grads[at], None, True
                super()._apply_rule(node, parents, alone)
                self._retain = retain
        super()._apply_rule(node, parents, grads)


class _Probe(Probe):
    """A probe from each product of eigenvalue terms with eigenvector terms, back to those eigenvalues."""

    def __init__(self, roots: list[Node], lift: Lift | None) -> None:
        self._of_values: set[Edge | None] = set()
        self._of_vectors: set[Edge | None] = set()
        self.are_apart = len(roots) == 1  # whether the two meet only in the sum that is the loss
        for node in ancestors(roots):
            results = [(node, position) for position in range(node.n_results)]
            kinds = [each for each in (self._of_values, self._of_vectors) if not each.isdisjoint(node.parents)]
            self.are_apart &= len(kinds) < 2 or type(node.op) in (Add, Subtract)
            if isinstance(node.op, Spectral):
                self._of_values.add(results.pop(node.op.values_at))
                kinds = [self._of_vectors]
            for each in kinds:
                each.update(results)
        self._of_values -= self._of_vectors
        super().__init__(self._of_values, lift)

    def meet(self, node: Node, grads: list[Any]) -> None:
        """Catch up with the main pass, which is about to take `grads` through `node`."""
        op, arrived = node.op, self.advance(node)
        if op is None or node.inputs is None:
            return  # the pass reports that
        if type(op) in _PRODUCTS or op._is_custom or isinstance(op, Fused):
            for at, edge in enumerate(node.parents):
                if edge and edge in self._of_values and not self._of_vectors.isdisjoint(node.parents):
                    factors, grad = self._saved(node)[0], next(grad for grad in grads if grad is not None)
                    self._start(edge, _used(node, at, factors, grad), factors[at].dtype)
        elif isinstance(op, Spectral) and arrived[op.values_at] is not None:
            (a,), out = self._saved(node)
            op.refuse_zero_columns(arrived[op.values_at], grads, out[op.values_at] if type(out) is tuple else out, a)


def _used(node: Node, at: int, factors: list[Array], grad: Array) -> Array:
    """Which elements of factor number `at` multiply more than zeros, and contribute to a result that is used."""
    if (product := _PRODUCTS.get(type(node.op))) is None:  # it may do anything with them
        return BroadcastTo(factors[at].shape)((grad != 0).any())

    def reached(results: Array, other: Array) -> Array:
        results, other = cast(results, grad.dtype), cast(other, grad.dtype)
        return sum_to(product.backward(results, None, other, other)[at](), factors[at].shape) != 0

    used, nonzero = grad != 0, factors[1 - at] != 0
    return reached(used, nonzero | True) & reached(used | True, nonzero)
