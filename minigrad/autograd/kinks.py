"""The backward pass for second derivatives at kinks, where a subgradient would give a wrong one. See `Kinked`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..core import dtypes
from ..core.op import Array, Spec
from ..ops.arrays.reduce import sum_to
from ..ops.arrays.shape import BroadcastTo
from ..ops.base.axes import broadcast_shapes
from ..ops.base.operands import cast
from ..ops.elementwise.arithmetic import add, multiply
from ..ops.elementwise.family import where
from ..ops.elementwise.kinks import Kinked, PastKinks
from ..ops.linalg.product import matmul
from .complex_rules import as_gradient_of
from .modes import RECORDING
from .probe import Probe
from .tape import Backpropagation, Edge, Lift, Mark, Node, lifted
from .trace import TRACE


class KinkAware(Backpropagation):
    """A backward pass that marks recorded gradients where they pass a kink, and starts a `_Probe` at such a mark."""

    _probe: "_Probe | None" = None

    def run(self, seeds: Sequence[tuple[Edge, Array]]) -> dict[Edge, Array]:
        found = super().run(seeds)
        return self._probe.marked(found) if self._probe and self._lift and RECORDING.get() else found

    def _apply_rule(self, node: Node, parents: Sequence[Edge | None], grads: list[Any], mark: Mark = None) -> None:
        op = node.op
        if self._probe or type(op) is PastKinks:
            self._probe = self._probe or _Probe(self._needed, self._lift)
            for undefined in self._probe.meet(node, grads[0]):
                self._accumulate(*undefined)
        super()._apply_rule(node, parents, grads, _marker(node, grads, self._lift) if self._lift else None)


class _Probe(Probe):
    """Finds where differentiating a recorded gradient needs the subgradient at a kink twice.

    It starts from the gradient that came to each kink. If it arrives at a kink, then that gradient changes with the
    result there. It is a pass of its own, in finite numbers, so that unused elements come out as zeros.
    """

    def __init__(self, needed: set[Edge | None] | None, lift: Lift | None) -> None:
        super().__init__(needed, lift)
        self._carried: Array = np.zeros((), dtypes.default_float())  # the sum of what has come to marks

    def meet(self, node: Node, grad: Array) -> Iterator[tuple[Edge, Spec, Array]]:
        """Catch up with the main pass, about to take `grad` through `node`. Yields the NaN that it must send too."""
        op, arrived, parents = node.op, self.advance(node)[0], self._parents(node)
        if type(op) is PastKinks and node.inputs and parents[0]:
            # Behind an infinite derivative, even a change of the second order counts.
            moved, like = cast((grad != 0) | op.steep, dtypes.default_float()), node.inputs[0]
            self._start(parents[0], sum_to(moved, like.shape) != 0, like.dtype)
            self._carried = add(self._carried, sum_to(grad, ()))
        elif isinstance(op, Kinked) and arrived is not None:
            inputs, out = self._saved(node)
            if (kinks := op.kinks(out, *inputs)) is None:
                return
            hit, grad = (op.aligned(x, inputs[0]) for x in (cast(kinks & (arrived != 0), grad.dtype), grad))
            for edge, like in zip(parents, inputs):
                if edge:
                    nan = self._nan(op, hit, BroadcastTo(broadcast_shapes(op._name, grad.shape, like.shape))(grad))
                    yield edge, like, as_gradient_of(sum_to(where(hit, nan, 0), like.shape), like.dtype)

    def _nan(self, op: Kinked, hit: Array, grad: Array) -> Array:
        """NaN as a multiple of this pass's cotangent, so that `jvp`, which transposes the pass, finds it too."""
        nan = multiply(grad, np.nan)
        if op.steep:  # there the tangent may be 0, which only a matrix product does not take for unused
            nan = add(nan, matmul(where(hit, np.nan, 0)[..., None], self._carried[None]))
        return nan

    def marked(self, found: dict[Edge, Array]) -> dict[Edge, Array]:
        """Mark the gradients in `found` with what the probe brings them: their dependence on subgradients at kinks.

        The result of `jvp` is one of those, and this is all that its own derivative would know of the kinks.
        """
        for node in sorted({node for node, _ in found}, key=lambda node: -node.time):
            for position, arrived in enumerate(self.advance(node)):
                if arrived is not None and (node, position) in found:
                    found[node, position] = PastKinks(False)(arrived, found[node, position])
        return found

    def _apply_rule(self, node: Node, parents: Sequence[Edge | None], grads: list[Any], mark: Mark = None) -> None:
        super()._apply_rule(node, parents, grads, _marker(node, grads, self._lift) if self._lift else None)


def _marker(node: Node, grads: list[Any], lift: Lift) -> Mark:
    """The function that marks the gradients of a node's inputs; `None` if its kinks get no gradient with a history."""
    op, grad = node.op, grads[0]
    if not (isinstance(op, Kinked) and RECORDING.get() and node.inputs is not None and grad._has_history):
        return None
    inputs, out = lifted(node, lift)
    if (kinks := op.kinks(out, *inputs)) is None or not (TRACE.get() or kinks.any()):
        return None
    at_kinks = op.aligned(where(kinks, grad, 0), inputs[0])
    return lambda gradient: PastKinks(op.steep)(cast(at_kinks, gradient.dtype), gradient)
