"""Graphs as files. docs/files.md specifies the format, of which the names of ops and settings are part."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

import numpy as np

from ..autograd.custom_rules import OpaqueBackward
from ..core.devices import is_array, to_host
from ..core.dtypes import DType, as_dtype
from ..core.errors import FileFormatError
from ..core.graph import Graph, Node, Value
from ..core.op import BUILT_IN_OPS, Array, Op, Primitive, Spec
from ..core.quantized import CodedType, coded_type
from ..core.sizes import OPERATORS, Size, names_in, resolved, sizes_in
from ..core.verification import check_shape
from ..files import container, parsing, trees
from ..files.arrays import STORED_TYPES, can_store
from ..files.streams import File
from ..ops.arrays import fourier  # noqa: F401  (these define the ops that `import minigrad` does not)
from ..ops.arrays.index import Update
from ..ops.base import call  # noqa: F401
from ..ops.base.broadcasts import collapsed
from ..ops.base.dynamic import Require
from ..ops.neural import attention, convolution, gelu_silu, normalization, pooling, recurrent  # noqa: F401
from ..passes.verifier import at_sizes, check_node, check_settings, described
from ..transforms.control.bodies import Body
from ..transforms.control.ops import Control
from ..transforms.freezing import Frozen
from ..transforms.vmap import Mapped
from .feeding import Sink, Source
from .symbolic import SymbolicGraph

_KIND, _CUSTOM = "graph", "custom:"
_MAX_DEPTH, _MAX_DEGREE = 64, 32
_MAX_NESTING = 16  # of graphs in settings
_TOO_NESTED = f"loops and branches are nested past {_MAX_NESTING} levels"
_OUTLINE = rb'\s*\{\s*"(?:inputs|constants|nodes|outputs)"\s*:\s*\[\s*[]{].*'  # it starts with a list of objects


class Unsavable(TypeError):
    """A graph holds something that is not data."""


def settings_of(kind: type[Op]) -> list[str]:
    """The names of the settings that files hold for an op. None may ask to write into an input or a constant."""
    return [name for name in kind._fields if not (name == "in_place" and issubclass(kind, Update))]


def save(graph: Graph, file: File) -> None:
    inner = {graph}
    for _ in range(_MAX_NESTING + 1):  # a level at a time, since bodies may be shared
        inner = {x for each in inner for node in each.nodes for x in node.op._settings if isinstance(x, Graph)}
    if inner:
        raise ValueError(f"cannot save the graph: its {_TOO_NESTED}")
    writer = _Writer()
    document = writer.document(graph)
    try:
        _Reader(Graph(), writer.arrays.copy(), writer.custom.values()).fill(document)
    except FileFormatError as error:
        raise ValueError(f"cannot save the graph, since it would not load: {error}") from None
    container.write(file, _KIND, document, writer.arrays)


def load(graph: Graph, file: File, ops: Iterable[type[Op]]) -> None:
    """Fill an empty graph."""
    custom = list(ops)
    if not all(isinstance(kind, type) and issubclass(kind, Op) for kind in custom):
        raise TypeError(f"load: ops must be subclasses of mg.Op, as in ops=[MyOp], not {custom}")

    def interpret(contents: container.Contents) -> None:
        if contents.kind != _KIND:
            raise FileFormatError("it holds no graph; mg.load opens files of tensors")
        _Reader(graph, contents.arrays, custom).fill(parsing.document(contents.document, _OUTLINE))

    container.read(file, interpret)


class _Writer:
    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self.custom: dict[str, type[Op]] = {}

    def document(self, graph: Graph) -> dict[str, Any]:
        used = dict.fromkeys([*[x for node in graph.nodes for x in node.inputs], *graph.outputs])
        constants = [x for x in used if x.is_constant]
        results = [x for node in graph.nodes for x in node.outputs]
        numbers = dict(zip([*graph.inputs, *constants, *results], count()))
        names = graph.output_names or [""] * len(graph.outputs)  # the graph of a setting has none
        return {
            "inputs": [self._value(x) for x in graph.inputs],
            "constants": [self._constant(x) for x in constants],
            "nodes": [
                self._op(op) | {"inputs": [numbers[x] for x in inputs], "results": list(map(self._value, outputs))}
                for op, inputs, outputs in graph.nodes
            ],
            "outputs": [{"name": name, "value": numbers[x]} for name, x in zip(names, graph.outputs)],
        }

    def _value(self, x: Value) -> dict[str, Any]:
        return {"name": x.name, "dtype": _type_name(x.dtype), "shape": self._data(x.shape)}

    def _constant(self, x: Value) -> dict[str, Any]:
        if not is_array(x.content):
            return {"name": x.name, "content": self._data(x.content, x.name)}
        return {"name": x.name, "array": self._store(collapsed(to_host(x.content)), x.name), "shape": list(x.shape)}

    def _store(self, array: Array, wanted: str) -> str:
        _type_name(array.dtype)
        name = container.free_name(wanted or "constant", self.arrays)
        self.arrays[name] = array
        return name

    def _op(self, op: Op) -> dict[str, Any]:
        kind = type(op)
        if isinstance(op, Source | Sink):
            raise Unsavable("cannot save a graph with a source or a sink, which is code; use an input or an output")
        if (name := kind._file_name) is None:
            name = _CUSTOM + kind.__name__
            if self.custom.setdefault(name, kind) is not kind:
                raise Unsavable(f"cannot save two custom ops that are both named {kind.__name__}; rename one")
            others = vars(op).keys() - {*kind._fields, "_stash"}
            if others and (kind.__init__ is not Op.__init__ or "_stash" not in vars(op)):  # else `forward` set them
                raise Unsavable(f"cannot save {op._name}.{min(others)}: declare it as a setting, an annotated field")
        settings = {}
        for field in settings_of(kind):
            try:
                settings[field] = self._data(getattr(op, field), plain=isinstance(op, Primitive))
            except Unsavable as error:
                raise Unsavable(f"cannot save {op._name}.{field}: {error}") from None
        return {"op": name, "settings": settings}

    def _data(self, item: Any, name: str = "", depth: int = 0, *, plain: bool = False) -> Any:
        """Encode a setting as JSON. `plain`, for built-in ops, makes NumPy's integers Python's and types dtypes."""

        def each(items: Iterable[Any]) -> list[Any]:
            return [self._data(child, name, depth + 1, plain=plain) for child in items]

        if depth > _MAX_DEPTH:
            raise Unsavable(f"it is nested past {_MAX_DEPTH} levels")
        if isinstance(item, np.generic):
            is_plain = plain and item.dtype.kind in "biu"
            return item.item() if is_plain else {"scalar": self._store(np.asarray(item), name)}
        if item is None or type(item) in (bool, int, float, str):
            return trees.encode_plain(item)
        if type(item) in (tuple, list, dict):
            items = each([part for pair in item.items() for part in pair] if type(item) is dict else item)
            return items if type(item) is tuple else {type(item).__name__: items}
        match item:
            case complex():
                return {"complex": each([item.real, item.imag])}
            case _ if isinstance(item, np.dtype | CodedType) or (type(item) is type and issubclass(item, np.generic)):
                return {"dtype" if plain or isinstance(item, np.dtype) else "type": _type_name(item)}
            case Size():
                return {"size": each([item.expression])[0]}
            case Graph():
                return {"graph": self.document(item)}
            case Op():
                return {"op": self._op(item)}
        raise Unsavable(f"a {type(item).__name__} is not plain data: numbers, strings, dtypes, and nests of them")


def _type_name(given: Any) -> str:
    dtype = given.tagged if isinstance(given, CodedType) else np.dtype(given)
    if not can_store(dtype):
        raise Unsavable(f"files have no form for {dtype}")
    return (coded_type(dtype) or dtype).name


@contextmanager
def _at(place: str) -> Iterator[None]:
    """Turn any error into a `FileFormatError` that names `place`: given nonsense, a shape rule may fail in any way."""
    try:
        yield
    except FileFormatError:
        raise
    except Exception as error:
        raise FileFormatError(f"{place} is invalid: {error}") from None


def _parts(code: Any, **kinds: type) -> list[Any]:
    if type(code) is not dict or code.keys() != kinds.keys():
        raise ValueError(f"{code!r:.80} should have the entries {', '.join(kinds) or '(none)'}")
    for key, kind in kinds.items():
        if kind is not object and type(code[key]) is not kind:
            raise ValueError(f"its {key} cannot be {code[key]!r:.80}")
    return [code[key] for key in kinds]


class _Reader:
    def __init__(
        self, graph: Graph, arrays: dict[str, Array], custom: Collection[type[Op]], outer: "_Reader | None" = None
    ) -> None:
        self._graph, self._arrays, self._custom = graph, arrays, custom
        self._nesting: int = outer._nesting + 1 if outer else 0
        if self._nesting > _MAX_NESTING:
            raise FileFormatError(f"its {_TOO_NESTED}")
        # A body has the sizes of the graph around it, and is verified with the op that holds it.
        self._scope: _Reader = outer._scope if outer and isinstance(graph, Body) else self
        self._shapes: list[Any] = []  # of the values in this scope
        self._ops: dict[str, type[Op]] = (
            outer._ops if outer else BUILT_IN_OPS | {_CUSTOM + x.__name__: x for x in custom}
        )
        self._values: list[Value] = []
        self._sizes: dict[str, None] = {}  # the names that have a number by this point of a run

    def fill(self, document: Any) -> None:
        graph = self._graph
        with _at("its graph"):
            self._read(document)
            for names in [x.name for x in graph.inputs], graph.output_names:
                if repeated := [name for name, uses in Counter(names).items() if uses > 1]:
                    raise ValueError(f"the name {repeated[0]!r:.80} occurs twice")
            if self._arrays:
                raise ValueError(f"it has no place for the array {next(iter(self._arrays))!r:.80}")

    def _read(self, document: Any) -> Graph:
        lists = _parts(document, inputs=list, constants=list, nodes=list, outputs=list)
        adders = self._add_input, self._add_constant, self._add_node, self._add_output
        for what, add, codes in zip(("input", "constant", "node", "output"), adders, lists):
            for number, code in enumerate(codes):
                with _at(f"{what} {number}"):
                    add(code)
        if self._scope is self:
            _verify(self._graph, self._shapes, list(self._sizes))
        return self._graph

    def _add_input(self, code: Any) -> None:
        self._graph.inputs.extend(self._new_values([code]))

    def _add_constant(self, code: Any) -> None:
        if "content" in code:
            name, content = _parts(code, name=str, content=object)
            if not isinstance(content := self._data(content), int | float | complex | str | np.generic | None):
                raise ValueError(f"{content!r:.80} is no operand")
        else:
            name, array, shape = _parts(code, name=str, array=str, shape=list)
            check_shape(shape)
            content = self._take(array)
            content = content if content.shape == tuple(shape) else np.broadcast_to(content, shape)
        self._values.append(value := Value(self._graph, np.asarray(content)))  # type: ignore[arg-type]
        value.is_constant, value.content, value.name = True, content, name

    def _add_node(self, code: Any) -> None:
        name, settings, numbers, results = _parts(code, op=str, settings=dict, inputs=list, results=list)
        op, inputs = self._op(name, settings), tuple(map(self._earlier, numbers))
        if isinstance(op, Primitive) and not all(hasattr(x.content, "dtype") for x in inputs if x.is_constant):
            raise ValueError("only a custom op takes Python's values as operands")
        if not results:
            raise ValueError("it has no results")
        self._check_known(op._settings)
        self._graph.nodes.append(Node(op, inputs, self._new_values(results)))

    def _add_output(self, code: Any) -> None:
        name, number = _parts(code, name=str, value=int)
        if (x := self._earlier(number)).is_constant and not hasattr(x.content, "dtype"):
            raise ValueError("it is no array")
        self._graph.output_names.append(name)
        self._graph.outputs.append(x)

    def _earlier(self, number: Any) -> Value:
        if type(number) is not int or not 0 <= number < len(self._values):
            raise ValueError(f"it refers to value {number!r:.40}, but only {len(self._values)} come before it")
        return self._values[number]

    def _new_values(self, codes: list[Any]) -> tuple[Value, ...]:
        for code in codes:
            name, dtype, shape = _parts(code, name=str, dtype=str, shape=list)
            self._values.append(value := Value(self._graph, Spec(self._data(shape), _named_type(dtype))))
            value.name = name
            sizes: Sequence[Any] = value.shape
            check_shape([1 if type(size) is Size and size.is_integer else size for size in sizes])
            self._scope._shapes.append(sizes)
            self._sizes |= {size.expression: None for size in sizes_in(sizes) if type(size.expression) is str}
            self._check_known(value.shape)
        return tuple(self._values[-len(codes) :])

    def _check_known(self, data: Any) -> None:
        for name in names_in(data):
            if name not in self._scope._sizes:
                raise ValueError(f"no shape before it has the size {name!r:.80}")

    def _take(self, name: str) -> Array:
        if name not in self._arrays:
            raise ValueError(f"the array {name!r:.80} is missing, or used twice")
        return self._arrays.pop(name)

    def _op(self, name: str, codes: dict[str, Any], depth: int = 0) -> Op:
        if (kind := self._ops.get(name)) is None:
            if name.startswith(_CUSTOM):
                name = f"{name.removeprefix(_CUSTOM):.80}"
                raise FileFormatError(f"it needs the custom op {name}; pass its class, as in ops=[{name}]")
            raise FileFormatError(f"it has the unknown op {name!r:.80}; a newer minigrad may have written it")
        # A setting that was added after the file was written has its default.
        fields = [name for name in settings_of(kind) if name in codes or not hasattr(kind, name)]
        settings = zip(fields, _parts(codes, **dict.fromkeys(fields, object)))
        op = object.__new__(kind)  # so that not even a user's `__init__` runs
        vars(op).update({key: self._data(x, depth, Body if isinstance(op, Control) else Graph) for key, x in settings})
        if isinstance(op, Update):
            op.in_place = False
        if isinstance(op, OpaqueBackward | Mapped | Frozen):
            check_settings(op)
            if op.op._file_name and type(op.op) is not Mapped:
                raise ValueError("it needs a custom op")
        if isinstance(op, Frozen):
            vars(op)["_name"] = op.op._name
        if isinstance(op, Mapped):
            if not {0} <= set(op.axes) <= {0, None}:
                raise ValueError(f"its axes cannot be {op.axes!r:.80}")
            return Mapped(op.op, op.axes)  # which takes that op's name
        return op

    def _data(self, code: Any, depth: int = 0, graph_type: type[Graph] = Graph) -> Any:
        """Decode a setting: the inverse of `_Writer._data`."""
        if depth > _MAX_DEPTH:
            raise ValueError(f"it is nested past {_MAX_DEPTH} levels")
        if type(code) is list:
            return tuple([self._data(child, depth + 1) for child in code])
        match list(code.items()) if type(code) is dict else None:
            case None | [("float" | "int" | "str", _)]:
                return trees.decode(code, {}, 0)
            case [("list" | "dict" | "complex" as tag, list(children))]:
                items = self._data(children, depth)
                if tag == "dict":
                    return dict(zip(items[::2], items[1::2], strict=True))
                return list(items) if tag == "list" else complex(*items)
            case [("dtype" | "type" as tag, str(name))]:
                return _named_type(name) if tag == "dtype" else coded_type(name) or _named_type(name).type
            case [("scalar", str(name))]:
                return self._take(name).reshape(())[()]
            case [("size", str() | list() as expression)]:
                expression = self._data(expression, depth + 1)
                if _degree(expression) > _MAX_DEGREE:
                    raise ValueError(f"a size has more than {_MAX_DEGREE} factors")
                if not list(names_in(Size(expression))):  # no run would give it a number
                    raise ValueError(f"the size {expression!r:.80} has no name in it")
                return Size(expression, scope if isinstance(scope := self._scope._graph, SymbolicGraph) else None)
            case [("graph", inner)]:
                return _Reader(graph_type(), self._arrays, self._custom, self)._read(inner)
            case [("op", inner)]:
                return self._op(*_parts(inner, op=str, settings=dict), depth + 1)  # type: ignore[call-arg]
        raise ValueError(f"{code!r:.80} stands for no value")


def _named_type(name: str) -> DType:
    if name not in STORED_TYPES and not coded_type(name):
        raise ValueError(f"the type {name!r:.40} is unknown")
    return as_dtype(name, coded=True)


def _degree(expression: Any) -> float:
    """How many factors a size multiplies, which bounds the time that it takes to evaluate."""
    match expression:
        case str() | float():
            return 1
        case int() if abs(expression) < 2**63:
            return 1
        case ("**", base, int() | float() as exponent) if math.isfinite(exponent):
            return _degree(base) * max(abs(exponent), 1)
        case (str(symbol), left, right) if type(expression) is tuple and symbol in OPERATORS and symbol != "**":
            return _degree(left) + _degree(right) if symbol == "*" else max(_degree(left), _degree(right))
    raise ValueError(f"{expression!r:.80} is not a size")


def _verify(graph: Graph, shapes: Sequence[Any], names: Sequence[str]) -> None:
    """Check every built-in op, with trial numbers for the named sizes.

    If the graph's own conditions rule those out, only what holds at any size is asked of the nodes that have them.
    Each run and each compilation checks the rest at its own sizes.
    """
    trials = [dict(zip(names, count(first, step))) for first, step in ((48, 24), (48, 0), (2, 0), (3 << 16, 1 << 16))]
    sizes = next((trial for trial in trials if _allows(graph, shapes, trial)), None)
    for number, node in enumerate(graph.nodes):
        if isinstance(node.op, Primitive):
            excused = (ValueError, IndexError, ArithmeticError) if sizes is None and node.all_size_names else ()
            with _at(f"node {number}, {node.op._name} of {described(node.inputs)},"):
                parts = at_sizes(node, sizes or trials[-1])
                with suppress(*excused):
                    check_node(*parts)


def _allows(graph: Graph, shapes: Sequence[Any], sizes: dict[str, int]) -> bool:
    with suppress(ValueError, ArithmeticError):
        for shape in shapes:
            check_shape(resolved(shape, sizes))
        return not sizes or all(resolved(op.holds, sizes) for op, _, _ in graph.nodes if isinstance(op, Require))
    return False
