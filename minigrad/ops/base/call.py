"""`Call`: an op whose setting is a graph."""

from ...core.dtypes import DType
from ...core.graph import Graph
from ...core.interpreter import bound_sizes, run
from ...core.op import Array, Effect, Fused, Spec
from ...core.sizes import resolved_if_known


class Call(Fused):
    """Runs a graph on its operands. The graph is also the decomposition, which provides gradients, `vmap` and ONNX."""

    graph: Graph
    _is_decomposition_verified = False

    @property
    def _effect(self) -> Effect:
        return max([node.op._effect for node in self.graph.nodes], default=Effect.NONE)

    def forward(self, *inputs: Array) -> tuple[Array, ...]:
        return tuple(run(self.graph, inputs))

    decompose = forward

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        sizes = bound_sizes(self.graph, [x.shape for x in inputs])
        return tuple([Spec(resolved_if_known(y.shape, sizes), y.dtype) for y in self.graph.outputs])

    def _operand_types(self, *given: DType) -> list[DType]:
        return [x.dtype for x in self.graph.inputs]
