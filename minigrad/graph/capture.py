"""Tracing for `mg.Graph`: the function gets symbolic tensors, and what it reads from outside becomes constants."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .. import random
from ..autograd.modes import RECORDING, holding
from ..core import pytree
from ..core.devices import to_host
from ..core.dtypes import is_differentiable, uint64
from ..core.graph import Value, as_tuple
from ..core.lazy import forced
from ..core.op import Array, Effect, Op, Primitive, Spec
from ..core.sizes import DynamicSizeError, names_in
from ..nn.module import RUNNING
from ..ops.arrays.random_bits import Draws
from ..ops.base.axes import one_axis
from ..ops.base.operands import detach, operand
from ..tensors.tensor import Tensor
from ..transforms.control.ops import Control
from ..transforms.staging import Staging, stage
from .symbolic import SymbolicGraph

DynamicAxes = Mapping[str, Sequence[int] | Mapping[int, str]]


class RandomState(Primitive):
    """Reads the position of `mg.random` when the graph runs."""

    _effect = Effect.EXTERNAL

    def forward(self) -> Array:
        return random.get_state().numpy()

    def infer(self) -> Spec:
        return Spec((), np.dtype(np.uint64))


class SetRandomState(RandomState):
    """Moves `mg.random` past the numbers that the graph has drawn."""

    def forward(self, state: Array) -> Array:  # type: ignore[override]
        random.set_state(state)
        return state

    def infer(self, state: Spec) -> Spec:  # type: ignore[override]
        return super().infer()


class _Capture(Staging):
    """The trace of `mg.Graph`. Outside tensors become constants, but the position of `mg.random` is read each run."""

    graph: SymbolicGraph

    def __init__(self, graph: SymbolicGraph) -> None:
        super().__init__(graph)
        self._modes_outside = RECORDING.depth()
        self._unrecorded: dict[Value, Value | None] = {}  # what was made under `no_grad`, and its detached form

    def _is_under_no_grad(self) -> bool:
        """Whether the function's own `no_grad` is on. Neither the caller's nor a backward pass detaches a graph."""
        return not RECORDING.get() and RECORDING.depth() > self._modes_outside

    def capture(self, tensor: Tensor) -> Value:
        if isinstance(tensor._data, Value):
            raise TypeError(f"{tensor._data} belongs to a graph, so neither jit nor another graph can take it")
        if tensor is random._default._position:
            return self.graph.apply(RandomState(), ())  # type: ignore[no-any-return]
        value = self.graph.constant(to_host(forced(tensor._data)))
        value.name = self.graph.new_name(self.graph.path_of(tensor) or "constant")
        return value

    def read(self, tensor: Tensor) -> Array:
        x = super().read(tensor)
        if isinstance(x, Value) and x in self._unrecorded and not self._is_under_no_grad():
            x = self._unrecorded[x] = self._unrecorded[x] or detach(x)
        return x

    def record(self, op: Op, inputs: Sequence[Array], out: Any) -> Any:
        if self._is_under_no_grad():
            self._unrecorded |= {x: None for x in as_tuple(out) if isinstance(x, Value) and is_differentiable(x.dtype)}
        return out

    def check_generators(self) -> None:
        """Refuse draws from an outside generator: only the position of `mg.random` moves from run to run."""
        moved = {x for tensor, x in self.captured.items() if x.is_constant and self.held[tensor].written}
        drawing = [node for node in self.graph.nodes if _draws(node.op)]
        nodes = [*drawing, *self.graph.ancestors([x for node in drawing for x in node.inputs if x.dtype == uint64])]
        if not moved.isdisjoint([x for node in nodes for x in node.inputs if x.dtype == uint64]):
            self.refuse(
                "it draws from a Generator that was made outside it, and each run would repeat those numbers; "
                "draw from mg.random, or pass the numbers as an input"
            )

    def escape(self, tensor: Tensor, how: str) -> None:
        """Do nothing, since a symbolic tensor raises by itself."""


def _draws(op: Op) -> bool:
    return isinstance(op, Draws) or (isinstance(op, Control) and any(map(_draws, op._inner_ops())))


def capture(
    fn: Callable[..., Any],
    args: Sequence[Any],
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
    dynamic_axes: DynamicAxes,
) -> SymbolicGraph:
    leaves, structure = pytree.flatten(tuple([_as_argument(x) for x in args]))
    examples = [x for x in leaves if x is not None]
    names = _checked("input", input_names, _default_input_names(fn, args))
    if unknown := [name for name in dynamic_axes if name not in (*names, *(output_names or ()))]:
        raise ValueError(f"dynamic_axes has {unknown[0]!r}, but the inputs are {names}")

    def traced(choices: dict[str, tuple[bool, str]]) -> SymbolicGraph:
        graph = SymbolicGraph()
        graph.is_drafting, graph.choices = False, choices
        for name, example in zip(names, examples):
            _add_input(graph, name, example, dynamic_axes.get(name, ()))
        trace, position = _Capture(graph), random._default._position

        def call(*tensors: Tensor) -> list[Array]:
            placeholders = iter([x.requires_grad_(y.requires_grad) for x, y in zip(tensors, examples)])
            result = fn(*pytree.unflatten(structure, [x if x is None else next(placeholders) for x in leaves]))
            results = _named_leaves("output", result)
            outputs = [graph.value_of(_content(x)) for _, x in results]
            graph.output_names = _checked("output", output_names, [name for name, _ in results])
            trace.check_generators()
            if position in trace.held and trace.held[position].written:
                graph.apply(SetRandomState(), (position._data,))
            return outputs

        try:
            with holding(RUNNING, ()):  # paths start in the function, whatever module called `trace`
                stage(call, graph.inputs, trace)
        finally:
            _restore_attributes(graph)
        return graph

    choices: dict[str, tuple[bool, str]] = {}
    graph = traced(choices)
    for condition, (answer, line) in choices.items():  # an assertion raises on its other way, and a branch does not
        try:
            traced({condition: (not answer, line)})
        except DynamicSizeError:
            pass
        except Exception as error:
            graph.explain(condition, error)
            continue
        raise DynamicSizeError(
            f"{line} depends on whether {condition}, which a graph cannot know before it runs; "
            "choose with mg.where, or leave the axis out of dynamic_axes"
        )
    graph.end_trace()
    return graph


def _restore_attributes(graph: SymbolicGraph) -> None:
    """Take back the symbolic tensors that modules have stored, as in `self.last_output = y`."""
    while graph.attributes:
        module, before = graph.attributes.pop()
        for name, item in list(vars(module).items()):
            if any(
                isinstance(x, Tensor) and isinstance(x._data, Value)
                for x in pytree.flatten(item, opens=pytree.never)[0]
            ):
                if name in before:
                    setattr(module, name, before[name])
                else:
                    delattr(module, name)


def _as_argument(given: Any) -> Any:
    """An example argument with tensors in place of its data. A pytree of arrays stays a pytree."""
    leaves, _ = pytree.flatten(given)
    if (
        given is None
        or isinstance(given, dict)
        or pytree.field_names(type(given))
        or any(getattr(x, "ndim", 0) or isinstance(x, Tensor) for x in leaves)
    ):
        return pytree.map_leaves(lambda x: x if x is None or isinstance(x, Tensor) else Tensor(x), given)
    return Tensor(given)


def _content(result: Any) -> Array:
    result = operand(result)
    return result._read() if isinstance(result, Tensor) else result


def _add_input(graph: SymbolicGraph, name: str, example: Tensor, axes: Sequence[int] | Mapping[int, str]) -> None:
    given = axes if isinstance(axes, Mapping) else dict.fromkeys([axes] if isinstance(axes, int) else axes)
    labels = {one_axis(f"dynamic_axes[{name!r}]", axis, example.ndim): label for axis, label in given.items()}
    if not all(label is None or isinstance(label, str) for label in labels.values()):
        raise TypeError(f"dynamic_axes[{name!r}] must list axes, or give each a name, but is {axes}")
    value = graph.add_input(name, [labels.get(axis, size) for axis, size in enumerate(example.shape)], example.dtype)
    graph.examples[value] = to_host(example._export("tracing"))
    for label, axis in zip(names_in(value.shape), sorted(labels)):
        if graph.hints.setdefault(label, example.shape[axis]) != example.shape[axis]:
            raise ValueError(f"the size {label!r} is {graph.hints[label]}, but {example.shape[axis]} in {name!r}")


def _named_leaves(name: str, item: Any, prefix: str = "") -> list[tuple[str, Any]]:
    """The leaves of a pytree other than `None`, named by key or field, or else by `name` and position."""
    structure = pytree.flatten(item)[1]
    if structure is None:
        return [] if item is None else [(name, item)]
    keys = structure[1] or getattr(item, "_fields", None)
    names = [f"{prefix}{key}" for key in keys] if keys else [f"{name}_{at}" for at in range(len(item))]
    children = (pytree.branches(item) or {}).values()
    return [pair for name, child in zip(names, children) for pair in _named_leaves(name, child, name + ".")]


def _default_input_names(fn: Callable[..., Any], args: Sequence[Any]) -> list[str]:
    """Names for a graph's inputs, taken from the function's parameters."""
    try:
        parameters = list(inspect.signature(getattr(fn, "forward", fn)).parameters.values())
    except ValueError:
        parameters = []
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    names += [f"input_{at}" for at in range(len(names), len(args))]
    return [name for name, _ in _named_leaves("input", dict(zip(names, map(_as_argument, args))))]


def _checked(role: str, given: Sequence[str] | None, default: list[str]) -> list[str]:
    names = default if given is None else [given] if isinstance(given, str) else list(given)
    if len(names) != len(default) or len(set(names)) != len(names) or not all(isinstance(x, str) for x in names):
        raise ValueError(f"{role}_names must be {len(default)} different strings, one for each {role}, not {names}")
    return names
