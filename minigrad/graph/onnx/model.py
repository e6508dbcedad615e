"""From steps to the bytes of an ONNX file."""

from collections import Counter
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from ...core import dtypes
from ...core.graph import Graph, Value
from .builder import Body, Step, Wire, reads

OPSET, IR_VERSION = 18, 8
_LIMIT = 2**31 - 1  # of a protocol buffer, in bytes


class Writer:
    """Gives each wire a name of its own when it first appears, and collects the constants."""

    def __init__(self, fixed: dict[Wire, str]) -> None:
        self.names, self.taken, self.counts = fixed, set(fixed.values()), Counter[str]()
        self.constants: list[Wire] = []

    def name(self, wire: Wire | None, default: str = "constant") -> str:
        if wire is None:
            return ""
        if wire not in self.names:
            name = stem = wire.name.encode(errors="replace").decode() or default
            while name in self.taken:
                self.counts[stem] += 1
                name = f"{stem}_{self.counts[stem]}"
            self.taken.add(name)
            self.names[wire] = name
            if wire.content is not None:
                self.constants.append(wire)
        return self.names[wire]

    def nodes(self, body: Body) -> list[Any]:
        needed, steps = set(body.outputs), []
        for step in reversed(body.steps):
            if not needed.isdisjoint(step.outputs):
                needed.update(reads(step))
                steps.append(step)
        return [self._node(step) for step in reversed(steps)]

    def _node(self, step: Step) -> Any:
        inputs, outputs = [self.name(x) for x in step.inputs], [self.name(x, step.kind.lower()) for x in step.outputs]
        attributes = {name: self._attribute(value) for name, value in step.attributes.items()}
        return helper.make_node(step.kind, inputs, outputs, outputs[0], **attributes)

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, Body):
            inputs, outputs = (list(map(self._declared, wires)) for wires in (value.inputs, value.outputs))
            return helper.make_graph(self.nodes(value), "step", inputs, outputs)
        return _type(value) if isinstance(value, np.dtype) else value

    def _declared(self, x: Wire) -> Any:
        shape = None if x.rank is None else [None] * x.rank
        return helper.make_tensor_value_info(self.name(x, "step"), _type(x.dtype), shape)


def _type(dtype: dtypes.DType) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype))


def _declared(name: str, value: Value) -> Any:
    if dtypes.kind(value.dtype) not in "buif":
        raise NotImplementedError(f"to_onnx: the type {value.dtype} of {name!r} has no ONNX form")
    shape = [size if type(size) is int else str(size) for size in value.shape]
    return helper.make_tensor_value_info(name, _type(value.dtype), shape)


def serialized(graph: Graph, body: Body) -> bytes:
    names = {wire: value.name for wire, value in zip(body.inputs, graph.inputs)}
    steps, outputs = list(body.steps), []
    for name, wire in zip(graph.output_names, body.outputs):
        if names.get(wire) != name:
            if name in names.values():
                raise ValueError(f"to_onnx: in ONNX an input and an output cannot both be named {name!r}; rename one")
            if wire in names or wire.content is not None:
                steps.append(Step("Identity", [wire], [wire := Wire(wire.board, wire.dtype)], {}))
            names[wire] = name
        outputs.append(wire)
    declared = [_declared(x.name, x) for x in graph.inputs], list(map(_declared, graph.output_names, graph.outputs))
    writer = Writer(names)
    nodes = writer.nodes(Body(body.inputs, steps, outputs))
    if (size := sum(x.content.nbytes for x in writer.constants)) > _LIMIT:
        raise ValueError(f"to_onnx: the constants take {size} bytes, and an ONNX file holds at most {_LIMIT}")
    model = helper.make_model(
        helper.make_graph(nodes, "minigrad", *declared),
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="minigrad",
    )
    model.graph.initializer.extend(numpy_helper.from_array(x.content, names[x]) for x in writer.constants)
    return bytes(model.SerializeToString())
