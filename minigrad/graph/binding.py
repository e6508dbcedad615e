"""Arrays for a graph's inputs, and `Executor`: a graph at fixed shapes that runs forward and backward."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..autograd.modes import STRICT_EXPORTS, enable_grad
from ..core import dtypes
from ..core.devices import to_host
from ..core.graph import Graph, Value
from ..core.interpreter import SizeChanged, check_input, run
from ..core.op import Array
from ..core.quantized import coded_type, codes_of
from ..core.sizes import Size, resolved_if_known
from ..ops.base.axes import ShapeLike, as_shape
from ..ops.base.dynamic import Require
from ..ops.base.operands import operand
from ..passes.specialization import specialized
from ..tensors.creation import asarray
from ..tensors.gradients import gradients
from ..tensors.tensor import Tensor, wrap


def as_input(value: Value, given: Any) -> Array:
    """The array for an input. Numbers and lists adapt to its type; an array or tensor must have it."""
    if isinstance(given, Tensor) and given._is_recorded() and STRICT_EXPORTS.get():
        raise TypeError(
            f"a graph gives arrays, which would drop the gradient of {value.name!r}; to do so, .detach() it"
        )
    given = given.item() if isinstance(given, np.number) else given
    array, coded = operand(given), coded_type(value.dtype)
    array = to_host(array._export("running a graph") if isinstance(array, Tensor) else array)
    if coded and not coded_type(array.dtype):
        return operand(array, value.dtype)
    if not hasattr(given, "dtype") and (dtypes.rank(array.dtype) <= dtypes.rank(value.dtype) or not array.size):
        return operand(given, value.dtype)
    if array.dtype != value.dtype:
        wanted, found = coded or value.dtype, coded_type(array.dtype) or array.dtype
        raise TypeError(f"the input {value.name!r} must be {wanted}, not {found}; convert it with .astype()")
    return array


def as_inputs(graph: Graph, by_order: Sequence[Any], by_name: Mapping[str, Any]) -> list[Array]:
    """An array for each input, in order."""
    names = [x.name for x in graph.inputs]
    if len(by_order) > len(names):
        raise TypeError(f"the graph has the {len(names)} inputs {names}, but got {len(by_order)}")
    for name in by_name:
        if name not in names[len(by_order) :]:
            fault = "was given twice" if name in names else "is not there"
            raise TypeError(f"the input {name!r} {fault}; the graph has the inputs {names}")
    given = dict(zip(names, by_order)) | dict(by_name)
    if missing := [name for name in names if name not in given]:
        raise TypeError(f"the input {missing[0]!r} is missing; the graph has the inputs {names}")
    return [as_input(x, given[x.name]) for x in graph.inputs]


def as_results(names: Sequence[str], arrays: Sequence[Array]) -> dict[str, NDArray[Any]]:
    """The outputs by name, as copies, since a result may be an input, a constant or a view of one."""
    return {name: np.array(codes_of(array)) for name, array in zip(names, arrays)}


class Executor:
    """What `graph.bind` gives. `.shapes` has the inputs and outputs, with `None` where the data decides."""

    def __init__(self, graph: Graph, given: Mapping[str, ShapeLike]) -> None:
        self._graph, inputs, sizes = graph, {x.name: x for x in graph.inputs}, dict[str, int]()
        for name, shape in given.items():
            if name not in inputs:
                raise TypeError(f"bind: the input {name!r} is not there; the graph has the inputs {list(inputs)}")
            check_input(inputs[name], as_shape("bind", shape), sizes)
        _add_equal_sizes(graph, sizes)
        self._input_shapes = [resolved_if_known(x.shape, sizes) for x in graph.inputs]
        for x, shape in zip(graph.inputs, self._input_shapes):
            if None in shape:
                raise ValueError(f"bind: nothing tells the shape {x.shape} of the input {x.name!r}; give it")
        with suppress(SizeChanged):
            specialized(graph, self._input_shapes)  # for its errors
        self.shapes = dict(zip(inputs, self._input_shapes))
        for name, y in zip(graph.output_names, graph.outputs):
            self.shapes.setdefault(name, resolved_if_known(y.shape, sizes))
        self._latest: tuple[list[Tensor], list[Tensor]] | None = None

    def forward(self, /, *inputs: Any, **named: Any) -> dict[str, NDArray[Any]]:
        """The outputs by name, for inputs of the bound shapes."""
        self._latest, arrays = None, as_inputs(self._graph, inputs, named)
        for x, array, shape in zip(self._graph.inputs, arrays, self._input_shapes):
            if array.shape != shape:
                raise ValueError(f"the input {x.name!r} was bound to shape {shape}, not {array.shape}")
        leaves = [wrap(x.copy("K")).requires_grad_(dtypes.is_differentiable(x.dtype)) for x in arrays]
        with enable_grad():
            outputs = [asarray(y) for y in run(self._graph, leaves)]
        self._latest = leaves, outputs
        return as_results(self._graph.output_names, [y._data for y in outputs])

    def backward(self, *grads: Any) -> dict[str, NDArray[Any]]:
        """The gradients of the float inputs by name, given one for each output of the latest `forward`.

        An output with one element, or of integers, needs none.
        """
        if self._latest is None:
            raise RuntimeError("backward needs a call of forward first")
        leaves, outputs = self._latest
        floats = [y for y in outputs if dtypes.is_differentiable(y.dtype)]
        outputs = floats if len(grads) == len(floats) else outputs
        found = gradients(outputs, leaves, list(grads) or None, zeros=True, retain_graph=True)
        named = {x.name: grad._data for x, grad in zip(self._graph.inputs, found) if grad is not None}
        return as_results(list(named), list(named.values()))


def _add_equal_sizes(graph: Graph, sizes: dict[str, int]) -> None:
    """Fill in the sizes that an op needs to be equal to a known one."""
    checks = [node.op.holds for node in graph.nodes if isinstance(node.op, Require)]
    conditions = [check.expression for check in checks if isinstance(check, Size) and check.is_comparison]
    pairs = [pair for symbol, a, b in conditions if symbol == "==" for pair in ((a, b), (b, a))]
    for name, other in pairs * len(pairs):  # often enough to reach a fixed point
        if type(name) is str and (type(other) is int or other in sizes):
            sizes.setdefault(name, sizes.get(other, other))
