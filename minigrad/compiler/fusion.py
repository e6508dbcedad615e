"""Grouping nodes into kernels, so that what passes between them never leaves the registers."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from ..graph.form import Node, Value
from ..op import Shape
from ..ops.product import Matmul
from ..ops.reduce import Reduction
from .layout import Layout


@dataclass(eq=False)
class Kernel:
    """One pass over `shape`: elementwise nodes, perhaps fed by a matrix product or feeding a reduction."""

    shape: Shape
    product: Node | None = None
    body: list[Node] = field(default_factory=list)
    reduction: Node | None = None
    stored: list[Value] = field(default_factory=list)  # the elementwise results that are needed outside

    @property
    def nodes(self) -> list[Node]:
        return [node for node in (self.product, *self.body, self.reduction) if node]

    @property
    def loaded(self) -> list[Value]:
        """What the elementwise nodes and the reduction read from memory."""
        made = {node.outputs[0] for node in self.nodes}
        read = [x for node in self.nodes if node is not self.product for x in node.inputs]
        return [x for x in dict.fromkeys(read) if x not in made]

    @property
    def inputs(self) -> list[Value]:
        return [*(self.product.inputs if self.product else ()), *self.loaded]

    @property
    def outputs(self) -> list[Value]:
        return [*self.stored, *(self.reduction.outputs if self.reduction else ())]


Step = Kernel | Node  # a node on its own runs in NumPy


def fuse(nodes: list[Node], layout: Layout, outputs: list[Value], is_native: Callable[[Node], bool]) -> list[Step]:
    """The steps, in order. From the last node back, each sinks into the first step that uses it, if it fits.

    Computing a value later, but before all its uses, is always valid, so no cycle can arise.
    """
    steps: list[Step] = []  # last first
    # For each buffer, the steps that read it, and whether a step reads just the element that it is at.
    readers: defaultdict[Value, dict[int, bool]] = defaultdict(dict)
    kept = set(outputs)

    for node in reversed(nodes):
        position = len(steps)
        if not is_native(node):
            steps.append(node)
        else:
            (result,) = node.outputs
            position = _home(node, steps, readers[result])
            if position == len(steps):
                steps.append(Kernel(node.inputs[0].shape if isinstance(node.op, Reduction) else result.shape))
            kernel = steps[position]
            assert isinstance(kernel, Kernel)
            if isinstance(node.op, Reduction):
                kernel.reduction = node
            else:
                if isinstance(node.op, Matmul):
                    kernel.product = node
                else:
                    kernel.body.insert(0, node)
                if result in kept or readers[result].keys() - {position}:
                    kernel.stored.append(result)
        step = steps[position]
        for x in node.inputs:
            base = layout[x].base
            in_step = isinstance(step, Kernel) and node is not step.product and x is base and x.shape == step.shape
            readers[base][position] = in_step and readers[base].get(position, True)
    return steps[::-1]


def _home(node: Node, steps: list[Step], readers: dict[int, bool]) -> int:
    """The position of the kernel that takes the node in; past the end if it needs a new one."""
    (result,) = node.outputs
    candidates = [max(readers)] if readers else []
    if steps and not isinstance(node.op, Matmul):  # failing that, its neighbour, which often has the same inputs
        candidates.append(len(steps) - 1)
    for position in candidates:
        kernel = steps[position]
        if not isinstance(kernel, Kernel) or kernel.shape != result.shape or not readers.get(position, True):
            continue
        if isinstance(node.op, Reduction) or (isinstance(node.op, Matmul) and (kernel.product or kernel.reduction)):
            continue
        return position
    return len(steps)
