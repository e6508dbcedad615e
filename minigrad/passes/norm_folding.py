"""Folding a batch norm with fixed statistics into the layer before it."""

from collections import Counter

import numpy as np

from ..core.graph import Graph, Node, Value
from ..core.op import QUIET, Spec
from ..ops.elementwise.arithmetic import Add
from ..ops.linalg.product import Affine, Matmul
from ..ops.neural.convolution import Convolution, TransposedConvolution
from ..ops.neural.normalization import BatchNorm


def fold_batch_norms(graph: Graph) -> None:
    """Put each batch norm with fixed statistics into the weights and bias of the layer that only it uses."""
    uses = Counter([*graph.outputs, *[x for node in graph.nodes for x in node.inputs]])
    producers = {node.outputs[0]: node for node in graph.nodes if node.outputs and uses[node.outputs[0]] == 1}
    changed: dict[tuple[Value, ...], list[Node]] = {}
    for norm in graph.nodes:
        if not (type(norm.op) is BatchNorm and all(x.is_constant for x in norm.inputs[1:])):
            continue
        layer = addition = producers.get(norm.inputs[0])
        if addition and type(addition.op) is Add and addition.inputs[0].is_shaped_as(addition.outputs[0]):
            layer = producers.get(addition.inputs[0])
        if layer and addition and layer.outputs not in changed:
            biases = [*layer.inputs[2:], *(addition.inputs[1:] if addition is not layer else ())]
            if nodes := QUIET.copy().run(_with_norm, graph, layer, biases, norm):
                if uses[layer.inputs[1]] == 1:
                    nodes[0].inputs[1].name = layer.inputs[1].name
                changed |= {layer.outputs: [], addition.outputs: [], norm.outputs: nodes}
    graph.nodes = [new for node in graph.nodes for new in changed.get(node.outputs, [node])]


def _with_norm(graph: Graph, layer: Node, biases: list[Value], norm: Node) -> list[Node]:
    """The nodes that replace a layer, its biases and a norm; none if they cannot be folded."""
    op, (out,) = layer.op, norm.outputs
    is_linear = type(op) in (Affine, Matmul) and out.ndim == 2
    if not (is_linear or type(op) in (Convolution, TransposedConvolution)):
        return []
    x, weight = layer.inputs[:2]
    if not all(each.is_constant for each in (weight, *biases)):
        return []
    mean, variance, gain, offset = (each.content.astype(np.float64) for each in norm.inputs[1:])
    scale = gain / np.sqrt(variance + norm.op._settings[0])
    channels = (len(scale), *[1] * (out.ndim - 2))
    bias = sum((each.content for each in biases), -mean.reshape(channels))
    if bias.size != scale.size or bias.shape[-len(channels) :] != channels or not np.isfinite(scale).all():
        return []
    bias = bias.reshape(channels) * scale.reshape(channels) + offset.reshape(channels)
    if isinstance(op, TransposedConvolution):  # its weight is (in, out / groups, ...)
        scale = scale.reshape(op.groups, -1).repeat(weight.shape[0] // op.groups, axis=0)
    elif type(op) is Matmul:
        scale = scale[None]
    scaled = weight.content * scale.reshape(scale.shape + (1,) * (weight.ndim - scale.ndim))
    new_weight, new_bias = (graph.constant(array.astype(out.dtype)) for array in (scaled, bias))
    if type(op) is Affine:
        return [Node(op, (x, new_weight, new_bias), (out,))]
    product = Value(graph, Spec(out.shape, out.dtype))
    product.name = layer.outputs[0].name
    return [Node(op, (x, new_weight), (product,)), Node(Add(), (product, new_bias), (out,))]
