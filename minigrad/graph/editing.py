"""`mg.Graph`: a computation that can be edited, run, saved and exported."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from types import MappingProxyType
from typing import Any, Self

from numpy.typing import NDArray

from ..core.dtypes import DTypeLike
from ..core.graph import Value
from ..core.interpreter import run
from ..core.lazy import forced
from ..core.op import Op
from ..core.threads import in_turn
from ..ops.base.axes import ShapeLike
from ..ops.base.operands import operand
from ..passes.optimize import optimize
from ..tensors.tensor import Tensor, wrap
from . import feeding, onnx
from .binding import Executor, as_inputs, as_results
from .capture import DynamicAxes, capture
from .file import load, save
from .listing import listing
from .symbolic import SymbolicGraph

# What else people call an op, or what it mostly does
_ALIASES = {"affine": ("matmul", "linear"), "convolution": ("conv",), "standardize": ("norm",), "batch_norm": ("norm",)}


class Graph:
    """A computation as data, with named inputs and outputs. Trace one, load one, or start from nothing.

    Its values are symbolic tensors, which work with the ordinary functions and layers.

    >>> graph = mg.Graph.trace(lambda a, b: a * b, mg.ones(2), mg.ones(2), output_names=["product"])
    >>> graph.add_output("sum", graph.inputs["a"] + graph.inputs["b"])
    >>> graph.run([1, 2], b=[3, 4])["sum"]
    array([4., 6.], dtype=float32)
    """

    def __init__(self) -> None:
        self._form = SymbolicGraph()

    @classmethod
    def trace(
        cls,
        fn: Callable[..., Any],
        /,
        *inputs: Any,
        input_names: Sequence[str] | None = None,
        output_names: Sequence[str] | None = None,
        dynamic_axes: DynamicAxes | None = None,
    ) -> Self:
        """The graph of a function or module, for inputs like these. Other tensors that it reads become constants.

        `dynamic_axes` has, by input name, the axes that may have any size: a list, or a dict that names the sizes.
        What a graph cannot capture, such as a branch on a tensor, raises `TypeError`.
        """
        graph = cls()
        graph._form = in_turn(capture, fn, inputs, input_names, output_names, dynamic_axes or {})
        return graph

    # Inspecting

    @property
    def inputs(self) -> Mapping[str, Tensor]:
        """The inputs by name, in the order that `run` takes them."""
        return MappingProxyType({x.name: wrap(x) for x in self._form.inputs})

    @property
    def outputs(self) -> Mapping[str, Tensor]:
        """The outputs by name."""
        return MappingProxyType(dict(zip(self._form.output_names, map(wrap, self._form.outputs))))

    def find(self, name: str = "*", op: str = "*") -> list[Tensor]:
        """The values whose name and op match these patterns, in order. `op` may be "input" or "constant" too."""
        form = self._form

        def matches(x: Value) -> bool:
            names = [x.name, *[label for label, y in zip(form.output_names, form.outputs) if y is x]]
            kind = form.producers[x].op._name if x in form.producers else "constant" if x.is_constant else "input"
            is_named = name in names or any(fnmatchcase(each, name) for each in names)
            return is_named and any(fnmatchcase(each, op) for each in (kind, *_ALIASES.get(kind, ())))

        return [wrap(x) for x in form.values() if matches(x)]

    def __repr__(self) -> str:
        return listing(self._form)

    # Editing

    def input(self, name: str, shape: Sequence[int | str | None], dtype: DTypeLike = None) -> Tensor:
        """Add an input. A size is a number, `None` for any, or a name: all sizes with one name are equal."""
        return wrap(self._form.add_input(name, shape, dtype))

    def constant(self, data: Any, dtype: DTypeLike = None, *, name: str | None = None) -> Tensor:
        """A symbolic tensor that holds a copy of `data`."""
        value = self._form.constant(Tensor(data, dtype)._export("making a constant"))
        value.name = self._form.new_name("constant")
        if name is not None:
            self._form.rename(value, name)
        return wrap(value)

    def add_output(self, name: str, value: Any) -> None:
        """Make `value` an output, and with it what it is computed from."""
        if not isinstance(name, str):
            raise TypeError(f"add_output takes a name and then a value, but the name is a {type(name).__name__}")
        if name in self._form.output_names:
            raise ValueError(f"the graph already has an output named {name!r}")
        self._form.outputs.append(self._form.commit(self._own(value)))
        self._form.output_names.append(name)
        self._form.refresh()

    def remove_output(self, name: str) -> None:
        """Remove an output. The values that led to it stay until `optimize`."""
        form = self._form
        if name not in form.output_names:
            raise KeyError(f"the graph has no output named {name!r}, only {form.output_names}")
        position = form.output_names.index(name)
        del form.outputs[position], form.output_names[position]

    def replace(self, old: Tensor, new: Any) -> None:
        """Use `new`, of the same shape and type, wherever `old` is used. `new` itself may be computed from `old`."""
        form, target = self._form, self._own(old)
        if target not in form.values():
            raise ValueError(f"replace: {target} is no part of the graph; take a value from find, inputs or outputs")
        value = self._own(new if hasattr(new, "dtype") else operand(new, target.dtype))
        if value.dtype != target.dtype:
            raise TypeError(f"replace: {target} and {value} differ in type")
        if value.ndim != target.ndim or not all(map(_may_be_equal, value.shape, target.shape)):
            raise ValueError(f"replace: {target} and {value} differ in shape")
        form.replace(target, value)

    def _own(self, x: Any) -> Value:
        x = operand(x)
        return self._form.value_of(forced(x._data) if isinstance(x, Tensor) else x)

    @contextmanager
    def _rewriting(self) -> Iterator[None]:
        """A block in which ops on values add nodes at once, as in a core graph, and make no drafts."""
        self._form.is_drafting = False
        try:
            yield
        finally:
            self._form.is_drafting = True
            self._form.refresh()

    def optimize(self, *, fold_norms: bool = False) -> None:
        """Drop dead code, compute repeats once and fold constants, which keeps every bit of the results.

        `fold_norms` also folds batch norm into the layer before it, which changes the rounding.
        """
        with self._rewriting():
            optimize(self._form, fold_norms)

    # Running

    def run(self, /, *inputs: Any, **named: Any) -> dict[str, NDArray[Any]]:
        """The outputs by name, for the inputs in order or by name. They equal eager mode's bit for bit."""
        return as_results(self._form.output_names, run(self._form, as_inputs(self._form, inputs, named)))

    def bind(self, /, **shapes: ShapeLike) -> Executor:
        """An executor for inputs of these shapes, with `.shapes`, `.forward` and `.backward`.

        The shapes of the other inputs follow from the sizes that they share.
        """
        return Executor(self._form.snapshot(), shapes)

    def source(self, callback: Callable[[], Any], shape: Sequence[Any], dtype: DTypeLike = None) -> Tensor:
        """A value that each run gets by calling `callback()`."""
        return wrap(feeding.source(self._form, callback, shape, dtype))

    def sink(self, callback: Callable[[NDArray[Any]], object], value: Tensor) -> None:
        """Have each run call `callback` with the array of `value`."""
        feeding.sink(self._form, callback, self._own(value))

    def start(self) -> feeding.Run:
        """Begin a run on a worker thread, before the inputs exist. It has `feed`, `result` and `wait`."""
        return feeding.Run(self._form)

    # Files

    def save(self, file: Any) -> None:
        """Write the graph to a path or a binary file."""
        save(self._form, file)

    @classmethod
    def load(cls, file: Any, ops: Sequence[type[Op]] = ()) -> Self:
        """Read what `save` wrote. `ops` has the classes of any custom ops; no code comes from the file."""
        graph = cls()
        with graph._rewriting():
            load(graph._form, file, ops)
        return graph

    def to_onnx(self, file: Any) -> None:
        """Write the graph as an ONNX model. This needs the `onnx` package."""
        onnx.export(self._form, file)


def _may_be_equal(a: Any, b: Any) -> bool:
    """Dynamic sizes are compared when the graph runs."""
    return type(a) is type(b) and (type(a) is not int or a == b)
