"""The passes that `Graph.optimize` runs."""

from ..core.graph import Graph, Node, Value
from ..core.op import Effect, Op
from ..ops.base.operands import Detach
from ..ops.linalg.product import Affine, Matmul, StackedAffine
from ..ops.neural.attention import Attention
from .common_subexpressions import eliminate_common_subexpressions
from .constant_folding import fold_constants, merge_constants
from .dead_code import eliminate_dead_code
from .norm_folding import fold_batch_norms


def _gram_factors(graph: Graph) -> set[Value]:
    """Factors of one product that may be equal. BLAS rounds `a @ a.T` differently if both are the same array."""
    bases: dict[Value, Value] = {}
    producers: dict[Value, type[Op]] = {}
    factors: set[Value] = set()
    for op, inputs, outputs in graph.nodes:
        producers.update(dict.fromkeys(outputs, type(op)))
        if op._is_view:
            bases[outputs[0]] = bases.get(inputs[0], inputs[0])
        elif isinstance(op, Matmul | Affine | StackedAffine | Attention):
            a, b = (bases.get(x, x) for x in inputs[:2])
            if a is not b and a.is_shaped_as(b) and producers.get(a) is producers.get(b):
                factors |= {a, b}
    return factors


def optimize(graph: Graph, fold_norms: bool = False) -> None:
    """Run dead code elimination, CSE and constant folding, which keep every bit. `fold_norms` changes rounding."""
    eliminate_dead_code(graph, _must_run)
    detached = {node.outputs[0] for node in graph.nodes if isinstance(node.op, Detach)}  # `bind` goes backward too
    apart = _gram_factors(graph) | detached
    merge_constants(graph, apart)
    eliminate_common_subexpressions(graph, apart)
    fold_constants(graph)
    eliminate_dead_code(graph, _must_run)
    if fold_norms:
        fold_batch_norms(graph)


def _must_run(node: Node) -> bool:
    return node.op._effect >= Effect.CHECK
