"""The graph behind `mg.Graph`: values have names, sizes may be dynamic, and ops need no data."""

import itertools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..autograd.custom_rules import as_applied
from ..core.devices import to_host
from ..core.dtypes import as_dtype, default_float
from ..core.errors import user_line
from ..core.graph import Graph, Node, Value, as_tuple, names_in_shapes
from ..core.interpreter import interpret, run_node
from ..core.op import Array, Op, Primitive, Spec
from ..core.sizes import DYNAMIC_GRAPHS, DynamicSizeError, Size, names_in, resolved, shape_rule, sizes_in, written
from ..nn.module import NAMING_GRAPHS, RUNNING, Module
from ..ops.arrays.index import Update
from ..ops.arrays.shape import Transpose
from ..ops.base.axes import as_shape
from ..ops.base.broadcasts import collapsed
from ..ops.base.dynamic import AsSize, Require
from ..tensors.tensor import Tensor, wrap
from .shape_inference import infer_by_trial
from .size_comparisons import SMALL, estimate, matches, negated, ordered


class _Copies(dict[Any, tuple["weakref.ref[Array]", Value, Array]]):
    """For a stretch of memory: the array that owns it, the constant made of it, and that one's axes by stride."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Copies, ()  # addresses mean nothing to a copy of the graph


class SymbolicGraph(Graph):
    """A graph under edit. An op on its values gives a draft, which becomes a node once something depends on it."""

    def __init__(self) -> None:
        super().__init__()
        NAMING_GRAPHS.include(self)
        self.is_drafting = True
        self.producers: dict[Value, Node] = {}  # the node or draft that computes each value
        self.examples: dict[Value, Array] = {}  # while tracing, of the inputs and of what had to be tried
        self.hints: dict[str, int] = {}  # the dynamic sizes of those examples
        self.choices: dict[str, tuple[bool, str]] | None = None  # while tracing, each comparison's answer and line
        self._size_origins: dict[str, Value | None] = {}  # for each size, the first value that has it
        self._checks: dict[Value, list[Value]] = {}  # the guards that a draft depends on
        self._assumed: dict[str, Value] = {}  # the guard of each condition
        self._pending: dict[str, Value] = {}  # the guards that no draft has taken on yet
        self._names: dict[str, int] = {}  # those in use, and how often each was asked for
        self._user_named: set[Value] = set()  # the drafts that hold a name which the user chose
        self.attributes: list[tuple[Module, dict[str, Any]]] = []  # of the modules that ran, as they first were
        self._paths: dict[int, tuple[Module, dict[int, str]]] = {}
        self._copies = _Copies()
        self._applied: dict[Value, Any] = {}  # the settings that a user's op had, until its node is in the graph

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        NAMING_GRAPHS.include(self)
        if self._size_origins:
            DYNAMIC_GRAPHS.include(self)

    # Values and their names

    def values(self) -> list[Value]:
        """All values except those of drafts, in order of appearance."""
        of_nodes = [x for node in self.nodes for x in (*node.inputs, *node.outputs)]
        return list(dict.fromkeys([*self.inputs, *of_nodes, *self.outputs]))

    def snapshot(self) -> Graph:
        """A graph that later edits do not reach. The values are shared."""
        graph = Graph(self.inputs, self.nodes, self.outputs)
        graph.output_names = self.output_names.copy()
        return graph

    def refresh(self) -> None:
        """Update the producers, names and sizes after nodes and values were put in directly."""
        for at, node in enumerate(self.nodes):
            if node.outputs[0] in self._applied:
                self.nodes[at] = node._replace(op=_with_settings(node.op, self._applied.pop(node.outputs[0])))
        self.producers = {x: node for x, node in self.producers.items() if not x.is_constant}
        self.producers |= {x: node for node in self.nodes for x in node.outputs}
        values = self.values()
        self._user_named.difference_update(values)
        self._names |= {x.name: 0 for x in values if x.name not in self._names}
        holders: dict[str, Value] = {}
        for value in values:
            value.graph = self
            if not value.name or holders.setdefault(value.name, value) is not value:
                kind = self.producers[value].op._name if value in self.producers else "constant"
                value.name = self.new_name(value.name or kind)
            self.note_sizes(value)
        for size in sizes_in(tuple([node.op._settings for node in self.nodes if isinstance(node.op, Primitive)])):
            size.scope = self

    def end_trace(self) -> None:
        """Let go of the examples and the model."""
        self.is_drafting, self.choices, self.examples, self.hints, self._paths = True, None, {}, {}, {}
        self.refresh()

    def note_sizes(self, value: Value) -> None:
        for size in sizes_in(value.shape):
            size.scope = self
            DYNAMIC_GRAPHS.include(self)
            if type(size.expression) is str and not self._size_origins.get(size.expression):
                self._size_origins[size.expression] = value

    def new_name(self, wanted: str) -> str:
        name = wanted
        while name in self._names:
            self._names[wanted] += 1
            name = f"{wanted}_{self._names[wanted]}"
        self._names[name] = 0
        return name

    def check_name(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise (ValueError if name == "" else TypeError)(f"a name must be a string with some text, not {name!r}")
        if any(x.name == name for x in (*self.values(), *self._user_named)):
            raise ValueError(f"the graph already has a value named {name!r}")

    def rename(self, value: Value, name: str) -> None:
        if name != value.name:
            self.check_name(name)
            for draft in self.producers:
                if draft.name == name:
                    draft.name = self.new_name(name)
            value.name = name
            self._names.setdefault(name, 0)
            self._user_named.add(value)

    def path_of(self, tensor: Tensor | None = None) -> str:
        """The path of the module that is running, or of a tensor, within the outermost module that is running."""
        if not (running := RUNNING.get()):
            return ""
        root = running[-1]
        if id(root) not in self._paths:
            members = [*root.named_modules(), *root.named_parameters(), *root.named_buffers()]
            self.attributes += [(module, vars(module).copy()) for module in root.modules() if not self.is_drafting]
            self._paths[id(root)] = root, {id(member): path for path, member in members}
        paths = self._paths[id(root)][1]
        return next((paths[id(x)] for x in (running if tensor is None else [tensor]) if id(x) in paths), "")

    # Adding nodes

    def new_size(self, wanted: str) -> Size:
        names = itertools.chain([wanted], (f"{wanted}{number}" for number in itertools.count(1)))
        name = next(name for name in names if name not in self._size_origins)
        self._size_origins[name] = None
        return Size(name, self)

    def declared(self, what: str, stem: str, shape: Any, dtype: Any) -> Value:
        """A value that comes from outside. Each size is a number, a name or `None`."""

        def size_of(axis: int, size: Any) -> Any:
            if type(size) is tuple:
                raise ValueError(f"{what}: a size must be a number, a name or None, but the shape is {shape}")
            if size is None:
                return self.new_size(f"{stem}_{axis}")
            return Size(str(size), self) if isinstance(size, str) else as_shape(what, size)[0]

        sizes = written(tuple(shape) if isinstance(shape, Sequence) and not isinstance(shape, str) else (shape,))
        dtype = default_float() if dtype is None else as_dtype(dtype, coded=True)
        return Value(self, Spec(tuple(map(size_of, itertools.count(), sizes)), dtype))

    def add_input(self, name: str, shape: Sequence[int | str | None], dtype: Any) -> Value:
        value = self.declared("input", name, shape, dtype)
        self.rename(value, name)
        self.note_sizes(value)
        self.inputs.append(value)
        return value

    def value_of(self, x: Array) -> Value:
        return self._constant_for(x) if isinstance(x, np.ndarray) else super().value_of(to_host(x))

    def _constant_for(self, array: Array) -> Value:
        """A constant with a copy of `array`, shared with an unchanged array or transpose seen before: a tied weight."""
        if not array.ndim:
            return self.constant(array.copy())
        order, owner = np.argsort(array.strides), array.base if isinstance(array.base, np.ndarray) else array
        upright = array.transpose(order)
        key = array.ctypes.data, upright.shape, upright.strides, array.dtype
        if key in self._copies:
            reference, value, its_order = self._copies[key]
            if reference() is owner and _same_bits(value.content.transpose(its_order), upright):
                axes = tuple(its_order[np.argsort(order)].tolist())
                return value if list(axes) == sorted(axes) else self.apply(Transpose(axes), [value])
        value, copies = self.constant(_copied(array)), self._copies
        copies[key] = weakref.ref(owner, lambda _: copies.pop(key, None)), value, order
        return value

    def apply(self, op: Op, inputs: Sequence[Array]) -> Any:
        values = [self.value_of(x) for x in inputs]
        if not isinstance(op, Primitive):
            specs = infer_by_trial(op, values, [self.example_of(x) for x in values])
        else:
            if any(size.scope is not self for size in sizes_in(op._settings)):
                raise ValueError(f"{op._name}: a size in {op} belongs to another graph")
            op = op._with(in_place=False) if isinstance(op, Update) else op
            specs = self._inferred(op, values)
        outputs = tuple([self._result(op, spec) for spec in as_tuple(specs)])
        node = Node(op, tuple(values), outputs)
        self.producers |= dict.fromkeys(outputs, node)
        if not isinstance(op, Primitive):
            self._applied[outputs[0]] = _settings_of(op)
        if not self.is_drafting:
            self.nodes.append(node)
        elif self._pending and not isinstance(op, Require):
            self._take_checks(node)
        if isinstance(op, AsSize):
            shape = self.example_of(outputs[0]).shape if self.examples else (0, 1, 0)
            self.hints |= zip(names_in(outputs[0].shape), shape[1:])
        return outputs if type(specs) is tuple else outputs[0]

    def _inferred(self, op: Primitive, inputs: Sequence[Value]) -> Any:
        try:
            return shape_rule(op.infer)(*inputs)
        except Exception:  # what a failed edit has assumed must bind no later one
            self._pending.clear()
            raise

    def _take_checks(self, draft: Node) -> None:
        """Attach to a draft the pending guards on its sizes, since a function checks sizes and then computes."""
        nodes = self.ancestors(draft.outputs)
        names = set(names_in_shapes([x for node in nodes for x in (*node.inputs, *node.outputs)]))
        names.update(*[node.size_names for node in nodes])
        taken = [key for key, check in self._pending.items() if self.producers[check].size_names <= names]
        self._checks[draft.outputs[0]] = list(map(self._pending.pop, taken))

    def tensor(self, op: Op) -> Tensor:
        return wrap(self.apply(op, ()))

    def _result(self, op: Op, spec: Spec) -> Value:
        shape = tuple([self.new_size("n") if size is None else size for size in spec.shape])
        value = Value(self, Spec(shape, as_dtype(spec.dtype, coded=True)))
        self.note_sizes(value)
        value.name = self.new_name(f"{self.path_of()}.{op._name}".lstrip("."))
        return value

    def needs(self, node: Node) -> list[Value]:
        """A node's dependencies: its inputs, the values that bind its sizes, and the guards on those."""
        names = sorted(node.size_names.union(names_in_shapes(node.outputs)))
        origins = [x for name in names if (x := self._size_origins.get(name)) and x not in node.outputs]
        return [*self._checks.get(node.outputs[0], ()), *node.inputs, *origins]

    def ancestors(self, values: Iterable[Value], known: Any = ()) -> list[Node]:
        """The nodes that lead to these values from those that are `known`, in topological order."""
        found: dict[int, Node] = {}
        stack = [(x, False) for x in reversed(list(values))]
        while stack:
            value, is_ready = stack.pop()
            if value in known or (node := self.producers.get(value)) is None or id(node) in found:
                continue
            if is_ready:
                found[id(node)] = node
            else:
                stack += [(value, True), *[(x, False) for x in reversed(self.needs(node))]]
        return list(found.values())

    def commit(self, value: Value) -> Value:
        """Make nodes of the drafts that lead to a value."""
        present = {x for node in self.nodes for x in node.outputs}
        self.nodes += self.ancestors([value], present)
        self._pending.clear()
        return value

    def replace(self, old: Value, new: Value) -> None:
        """Have the nodes and outputs use `new` for `old`. The drafts that lead to `new` go on using `old`."""
        users = {id(node): node for node in self.nodes if old in node.inputs}
        earlier = self.ancestors([new])
        if cycle := [node for node in earlier if id(node) in users and new is not old]:
            raise ValueError(f"replace: {new} depends on {cycle[0].outputs[0]}, which uses {old}: that is a cycle")
        self.commit(new)
        # What `new` needs moves up to its first user.
        first = next((at for at, node in enumerate(self.nodes) if id(node) in users), len(self.nodes))
        nodes = {id(node): node for node in (*self.nodes[:first], *earlier, *self.nodes[first:])}
        for key, node in users.items():
            nodes[key] = node._replace(inputs=tuple([new if x is old else x for x in node.inputs]))
        self.nodes, self.outputs = list(nodes.values()), [new if x is old else x for x in self.outputs]
        self.refresh()

    # Trial runs

    def known_content(self, value: Value, how: str) -> Array:
        """The array of a value that depends on constants alone."""
        nodes = self.ancestors([value])
        leaves = [x for x in (value, *[x for node in nodes for x in node.inputs]) if x not in self.producers]
        if not all(x.is_constant for x in leaves) or any(node.size_names or not node.inputs for node in nodes):
            raise TypeError(
                f"{how} at {user_line()} needs a value that is not known until the graph runs; "
                "compute with tensors instead, and choose with mg.where"
            )
        return self.example_of(value)

    def example_of(self, value: Value) -> Array:
        """The array of a value for the traced inputs. An input without an example is ones."""
        sizes = self.hints.copy()

        def array_of(x: Value) -> Array:
            if x.is_constant or x in self.examples:
                return x.content if x.is_constant else self.examples[x]
            sizes.update({name: sizes.get(name, SMALL) for name in names_in(x.shape)})
            return np.ones(resolved(x.shape, sizes), x.dtype)

        def apply(node: Node, operands: list[Array]) -> Sequence[Array]:
            sizes.update({name: sizes.get(name, SMALL) for name in names_in_shapes(set(self.needs(node)) & unmade)})
            return run_node(node, operands, sizes)

        nodes = self.ancestors([value], self.examples)
        unmade = {x for node in nodes for x in self.needs(node) if x not in self.producers}
        [array] = interpret(Graph((), nodes, [value]), (), apply, array_of)
        if self.examples and not value.is_constant:
            self.examples[value], self.hints = array, sizes
        return array

    # Comparisons of sizes

    def guess(self, size: Size) -> Any:
        return estimate(size, self.hints)

    def decide(self, condition: Size, *, strict: bool) -> bool:
        """Answer a comparison from the traced sizes, or else assume that shapes fit; and add a guard for each run."""
        symbol = condition.expression[0]
        if symbol in ("!=", "<="):  # so that each question has one form
            return not self.decide(negated(condition), strict=strict)
        if symbol == "==":
            condition = ordered(condition)
        key = repr(condition)
        is_match = symbol == "==" and not (condition.expression[2] == 0 and "%" in key)
        if is_match and not strict and not matches(condition, self.hints):
            return False  # in a shape rule, "no" leads to an error or to the general case, which need no check
        if strict and self.choices is None:
            raise DynamicSizeError(f"whether {condition} at {user_line()} is not known until the graph runs")
        if self.choices is not None and key in self.choices:
            answer = self.choices[key][0]
        else:
            answer = matches(condition, self.hints) if is_match and not strict else bool(self.guess(condition))
            if self.choices is not None and answer and is_match and self._fixes_an_axis(condition):
                raise DynamicSizeError(f"{user_line()} works only if {condition}, so that cannot be dynamic")
            if self.choices is not None and (strict or not is_match):
                self.choices[key] = answer, user_line()
        if key not in self._assumed or self.is_drafting:
            holds = condition if answer else negated(condition)
            self._assumed[key] = self.apply(Require(holds, f"the graph needs sizes with {holds}"), ())
        if self.is_drafting:
            self._pending[key] = self._assumed[key]
        return answer

    def _fixes_an_axis(self, equation: Size) -> bool:
        of_inputs = all(self._size_origins[name] in self.inputs for name in names_in(equation))
        is_capped = "min(" in repr(equation) or "max(" in repr(equation) or "%" in repr(equation)
        return of_inputs and type(equation.expression[2]) is int and not is_capped

    def explain(self, condition: str, error: Exception) -> None:
        """Add to a guard's message the error that the traced code raises when its condition fails."""
        op = self.producers[self._assumed[condition]].op
        assert isinstance(op, Require)
        op.message += f", or else: {type(error).__name__}: {error}".rstrip(": ")


def _settings_of(op: Op) -> list[tuple[Any, Any]]:
    """Each setting of an op, paired with its own settings if it is an op too."""
    return [(x, _settings_of(x) if isinstance(x, Op) else None) for x in op._settings]


def _with_settings(op: Op, settings: list[tuple[Any, Any]]) -> Op:
    return as_applied(op, tuple([x if inner is None else _with_settings(x, inner) for x, inner in settings]))


def _copied(array: Array) -> Array:
    """A copy with the same memory order and broadcasts, on which the bits of sums and products depend."""
    return np.broadcast_to(collapsed(array).copy("K"), array.shape) if 0 in array.strides else array.copy("K")


def _same_bits(a: Array, b: Array) -> bool:
    return bool(collapsed(a).tobytes("F") == collapsed(b).tobytes("F"))
