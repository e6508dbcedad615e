"""`Tensor`: an array, and its edge to the tape.

The forward pass is `Tensor._apply`, and the backward pass starts in `differentiate`. The rest of the class is in its
bases, each in the module of its name: `Attributes`, `Advice`, `Spellings`, `Methods`, `Conversions` and `Writes`.

`Conversions` has the ways to get at `_data`: `_value` gives the array, `_read` also tells the current trace, and
`_export` is for data that leaves the library.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from ..autograd.complex_rules import lacks_rule
from ..autograd.custom_rules import custom_argument
from ..autograd.modes import RECORDING, holding, no_grad
from ..autograd.repeated_eigenvalues import backpropagation
from ..autograd.saved_inputs import pins_large_base, specs_of, to_save
from ..autograd.tape import Edge, Node
from ..autograd.trace import TRACE, Trace
from ..core import dtypes
from ..core.devices import (
    DEVICE_ARRAYS,
    as_device,
    device_of,
    is_array,
    make_current,
    mixed,
    on_device,
    to_device,
    to_host,
    together,
)
from ..core.dtypes import DTypeLike, as_dtype
from ..core.errors import warn
from ..core.lazy import has_elements
from ..core.op import Array, Fused, Op, Operand, Symbol
from ..core.sizes import lenient, same_shape
from ..core.threads import QUEUE
from ..ops.arrays import index
from ..ops.base import operands
from ..ops.base.broadcasts import keeping_broadcast
from ..ops.base.operands import cast, operand
from . import views
from .transfer import on_one_device
from .writes import Writes


class Tensor(Writes["Tensor"]):
    """An array that records the ops applied to it, so that gradients can flow back through them.

    The constructor copies `data`. A tensor is a value: a write such as `x[0] = 1` gives `x` a new value,
    and changes no other tensor, no array handed out earlier and nothing that the tape has saved.

    >>> x = mg.Tensor([1.0, 2.0, 3.0], requires_grad=True)
    >>> (x * x).sum().backward()
    >>> x.grad
    Tensor([2., 4., 6.])
    """

    __slots__ = ("_data", "_edge", "_grad", "_sources", "_lost", "_is_state", "_born_in", "__weakref__")

    # An array, copy-on-write: never changed while anything else refers to it.
    # Or an `Operand` in its place: a `Symbol` in a symbolic tensor, a batch under `vmap`, or a `Lazy` under `jit`.
    _data: Array
    _edge: Edge | None  # where its gradient goes; None if it requires none
    _grad: "Tensor | None"
    _sources: tuple[views.Source, ...]  # the tensors that it would be a view of in NumPy, nearest first
    _lost: dict[int, views.LostWrite] | None  # writes to its views that did not reach it; see `views.py`
    _is_state: bool  # whether `jit` writes to it, so that threads take turns on it
    _born_in: object  # the trace that made it, if any

    def __init__(
        self, data: Any, dtype: DTypeLike = None, *, requires_grad: bool = False, device: str | None = None
    ) -> None:
        value = operand(data, None if dtype is None else as_dtype(dtype, coded=True))
        if isinstance(value, Tensor):
            value = value if device is None else value.to(device)
            array = (value if has_elements(value._data) else value.detach())._read()
        elif isinstance(value, Symbol):
            array = value
        elif device is not None and (target := as_device(device)) != device_of(value):
            array = to_device(value, target)
        else:
            make_current([value])
            array = keeping_broadcast(lambda part: part.copy(order="C"), value)
        self._data, self._edge, self._grad, self._sources = array, None, None, ()
        self._lost, self._is_state, self._born_in = None, False, (trace := TRACE.get())
        if trace:
            trace.note_tensor(self)
        if requires_grad:
            self.requires_grad = True

    def _apply(self, op: Op, inputs: Sequence[Array]) -> Any:
        """Run `op`, and record it if a gradient may flow through it. Every op on a tensor comes here.

        This is the fast path, for a built-in op on NumPy arrays. `_apply_in_general` does the same for any case.
        """
        if op._is_custom or TRACE.get() is not None:
            return _apply_in_general(op, inputs)
        arrays: list[Array] = []
        parents: list[Edge | None] = []
        is_recording = RECORDING.get()
        for x in inputs:
            if isinstance(x, Tensor):
                array = x._data
                if type(array) is not np.ndarray or x._lost or (x._is_state and QUEUE):
                    return _apply_in_general(op, inputs)
                if is_recording and array.base is not None and pins_large_base(array):
                    return _apply_in_general(op, inputs)
                arrays.append(array)
                parents.append(x._edge)
            elif isinstance(x, np.generic):
                arrays.append(x)
                parents.append(None)
            else:
                return _apply_in_general(op, inputs)
        out = op._run(*arrays)
        edge = None
        if is_recording and any(parents) and op._differentiable:
            saved = arrays if op._reads_inputs else specs_of(arrays)
            if type(out) is tuple or out.dtype.kind != "f":
                results = _with_node(op, inputs, parents, saved, out)
                return views.as_view(results, op, inputs) if op._is_view else results
            edge = Node(op, parents, saved, out if op._reads_output else None), 0
        elif type(out) is tuple:
            return tuple(map(wrap, out))
        result = _new(Tensor)  # as in `wrap`, the call of which would be a tenth of a small op
        result._data, result._edge, result._sources = out, edge, ()
        result._grad = result._lost = result._born_in = None
        result._is_state = False
        if op._is_view:
            if self._sources or len(inputs) > 1:
                return views.as_view(result, op, inputs)
            result._sources = ((weakref.ref(self), op, ()),)
        return result

    def __iter__(self) -> Iterator["Tensor"]:
        return views.rows(self, len(self))

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"requires_grad": self.requires_grad, "grad": self.grad, **getattr(self, "__dict__", {})}
        place = {"device": self.device} if on_device(self._data) else {}
        return type(self), (to_host(self._export("pickling")),), place | state

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            if name == "device":
                self._data = to_device(self._data, as_device(value))
            else:
                setattr(self, name, value)

    def _beside(self, array: Array) -> "Tensor":
        return Tensor(array, device=self.device)

    # Gradients

    def _note_change(self, what: str) -> None:
        if trace := TRACE.get():
            trace.before_change(self, what)

    def _take_history(self, value: "Tensor") -> None:
        """After a write, send this tensor's gradient to the edge of its new `value`. A `retain_grad` carries over."""
        self._note_change("the history")
        old, self._edge = self._edge, value._edge
        if old and old[1] in old[0].retained and self._edge:
            self.retain_grad()

    @property
    def is_leaf(self) -> bool:
        """Whether this tensor has no recorded history."""
        return self._edge is None or self._edge[0].op is None

    @property
    def _has_history(self) -> bool:
        return self._edge is not None or (isinstance(self._data, Operand) and self._data._has_history)

    @property
    def requires_grad(self) -> bool:
        """Whether ops on this tensor are recorded. Can be assigned on a leaf."""
        return self._edge is not None

    @requires_grad.setter
    def requires_grad(self, flag: bool) -> None:
        if bool(flag) == self.requires_grad and has_elements(self._data):
            return
        if not self.is_leaf:
            raise RuntimeError("requires_grad can be changed only on a leaf; use .detach() to make one")
        if flag and not dtypes.is_differentiable(self.dtype):
            raise TypeError(f"only floating-point and complex tensors can require a gradient, not {self.dtype}")
        self._note_change("requires_grad")
        self._edge = (Node(), 0) if flag else None
        if flag:
            self.retain_grad()

    def requires_grad_(self, flag: bool = True) -> Self:
        """Set `requires_grad`, and return this tensor."""
        self.requires_grad = flag
        return self

    @property
    def grad(self) -> "Tensor | None":
        """The sum of the gradients that `backward` has brought here, or `None`."""
        if trace := TRACE.get():
            trace.before_grad(self, writing=False)
        return self._grad

    @grad.setter
    def grad(self, grad: "Tensor | None") -> None:
        if grad is not None:
            if not isinstance(grad, Tensor):
                raise TypeError(f".grad must be a Tensor or None, not {type(grad).__name__}")
            _check_gradient(".grad", grad, self)
        if trace := TRACE.get():
            trace.before_grad(self, writing=True)
        self._grad = grad

    def detach(self) -> "Tensor":
        """This tensor's value without its history."""
        result: Tensor = operands.detach(self)
        return result

    @property
    def data(self) -> "Tensor":
        """As `detach`, but a write to the result, or an assignment here, is made to this tensor under `no_grad`."""
        data = Data(self.detach(), self if isinstance(self, Data) else None)
        if data._sources:
            (_, op, indices), *further = data._sources
            data._sources = ((_Link(self), op, indices), *further)
        return data

    @data.setter
    def data(self, value: "Tensor") -> None:
        if not isinstance(value, Tensor) or not same_shape(value.shape, self.shape) or value.dtype != self.dtype:
            raise TypeError(
                f".data takes a tensor of shape {self.shape} and type {self.dtype}; "
                "for another, make a new parameter, or convert the module with .to(dtype)"
            )
        with no_grad():
            self.copy_(value)
        # In PyTorch this swaps the memory, so of the earlier `.data`, only the one assigned still leads here.
        if not (isinstance(value, Data) and value._owner() is self):  # else it is the end of `p.data -= step`
            for link in weakref.getweakrefs(self):
                if type(link) is _Link:
                    link.is_cut = not (value._sources and value._sources[0][0] is link)

    def _hook_edge(self, name: str) -> Edge:
        if self._edge is None:
            raise RuntimeError(f"{name} needs a tensor that requires a gradient")
        self._note_change("the hooks")
        return self._edge

    def retain_grad(self) -> None:
        """Have `backward` fill in `.grad` of this tensor, though it is not a leaf."""
        node, position = self._hook_edge("retain_grad")
        node.retained = {**node.retained, position: weakref.ref(self)}

    def register_hook(self, hook: Callable[["Tensor"], "Tensor | None"]) -> "HookHandle":
        """Call `hook(grad)` when this tensor's gradient is complete. A result replaces the gradient."""
        node, position = self._hook_edge("register_hook")
        entry = position, _Hook(hook)
        node.hooks = (*node.hooks, entry)
        return HookHandle(weakref.ref(node), entry)

    def backward(
        self, grad: Any = None, *, retain_graph: bool | None = None, create_graph: bool = False, gradient: Any = None
    ) -> None:
        """Add the gradient of this tensor into `.grad` of the leaves that it came from.

        `grad` weights its elements, and is needed unless there is only one. The tape is freed on the way,
        unless `retain_graph`. With `create_graph`, the backward pass is itself recorded, and the tape is kept.
        `gradient` is PyTorch's name for `grad`.
        """
        grad = gradient if grad is None else grad
        found = differentiate([self], [grad], None, retain_graph, create_graph)
        trace, sums = TRACE.get(), []
        if self._edge is None:
            warn("backward() did nothing: this result depends on no leaf that requires a gradient")
            if trace:
                trace.note_effect("it warns that backward() did nothing")
        for edge, gradient in found.items():
            tensor = edge[0].retained[edge[1]]()
            if tensor is not None and tensor._edge == edge:
                if trace:
                    trace.before_grad(tensor, writing=False)
                    trace.before_grad(tensor, writing=True)
                if (earlier := tensor._grad) is not None:
                    gradient = found[edge] = (earlier if create_graph else earlier.detach()) + gradient
                sums.append((tensor, gradient))
        for tensor, gradient in sums:  # only now, since a sum may run out of memory
            tensor._grad = gradient


class _Link(weakref.ref[Tensor]):
    """The weak reference from a `.data` to its tensor, which can be cut."""

    is_cut = False

    def __call__(self) -> Tensor | None:
        return None if self.is_cut else super().__call__()


class Data(Tensor):
    """A tensor's `.data`, or a slice of that. A write starts from the tensor's present value, and is passed on."""

    __slots__ = ("_whole", "_key")  # the `Data` that it was taken from, if any, and the index into that

    def __init__(self, value: Tensor, whole: "Data | None" = None, key: Any = ...) -> None:
        super().__init__(value)
        self._sources, self._whole, self._key = value._sources, whole, key

    def __getitem__(self, key: Any) -> Tensor:
        part = super().__getitem__(key)
        return Data(part, self, key) if part._sources and _is_fixed_slice(key) and not part._edge else part

    def _owner(self) -> Tensor | None:
        return self._sources[0][0]() if self._sources else None

    def _present(self) -> Tensor:
        if self._whole is not None:
            return self._whole._present()[self._key]
        return (self if (owner := self._owner()) is None else owner).detach()

    def _passing_on(self, write: Callable[..., None], *arguments: Any) -> None:
        if (owner := self._owner()) is None:
            return write(*arguments)
        self._note_passing_on()
        sources, present, self._sources = self._sources, self._present(), ()
        try:
            with no_grad():
                self._rebind(present)
            write(*arguments)
            with no_grad():
                if self._whole is None:
                    owner._fill(independent(self))
                else:
                    owner[self._key] = independent(self)
        finally:
            self._sources = sources
        return None

    def _write(self, name: str, compute: Callable[..., Any], *arguments: Any) -> None:
        self._passing_on(super()._write, name, compute, *arguments)

    def __setitem__(self, key: Any, value: Any) -> None:
        if write := (self._lost or {}).get(
            id(getattr(value, "_sources", None))
        ):  # the end of `p.data[i] += 1`, for a tensor `i`
            parsed, _, arrays, _ = index.assignment(self, key, value)
            if views.is_at(write.way_from(self), parsed, arrays, self.shape):
                write.forget()
        self._passing_on(super().__setitem__, key, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor, *super().__reduce__()[1:]


def _is_fixed_slice(key: Any) -> bool:
    """Whether an index has no part that could change later, as a tensor can."""
    if type(key) in (tuple, slice):
        return all(map(_is_fixed_slice, key if type(key) is tuple else (key.start, key.stop, key.step)))
    return key is None or key is ... or type(key) is int or isinstance(key, np.integer)


def _apply_in_general(op: Op, inputs: Sequence[Array]) -> Any:
    """The general path of `Tensor._apply`: custom ops, traces, GPUs, lost writes and state shared by threads."""
    if op._is_custom:
        inputs = [custom_argument(x) for x in inputs]
    for x in inputs:
        if isinstance(x, Tensor) and x._lost:
            views.report(x)
    trace = TRACE.get()
    if trace and op._is_custom and trace.builds_graph() and (result := trace.inlined(op, inputs, trace)) is not None:
        return result
    if trace is None or (result := trace.intercept(op, inputs)) is None:
        arrays = [x._read() if isinstance(x, Tensor) else x for x in inputs]
        if DEVICE_ARRAYS and any(map(on_device, arrays)):
            if moved := on_one_device(op, inputs, arrays):
                return _apply_in_general(op, moved)
            arrays = together(arrays)  # the backward rule will need the constants there too
        out = _called_back(op, arrays, trace) if trace and op._is_custom else op(*arrays)
        result = recorded(op, inputs, arrays, trace.record(op, arrays, out) if trace else out)
    return views.as_view(result, op, inputs) if op._is_view else result


def _called_back(op: Op, arrays: Sequence[Array], trace: Trace) -> Any:
    with holding(TRACE, trace.for_callback()):
        return op(*arrays)


def recorded(op: Op, inputs: Sequence[Array], arrays: list[Array], out: Any) -> Any:
    """Wrap the result `out` of an op as tensors. If a gradient may flow, the tape gets a node."""
    parents = [x._edge if isinstance(x, Tensor) else None for x in inputs]
    if not (any(parents) and op._differentiable and RECORDING.get()):
        return tuple(map(wrap, out)) if type(out) is tuple else wrap(out)
    return _with_node(op, inputs, parents, to_save(op, inputs, arrays, TRACE.get() is None), out)


def _with_node(op: Op, inputs: Sequence[Array], parents: list[Edge | None], saved: list[Array], out: Any) -> Any:
    """Add a node to the tape, and wrap the op's results as tensors with edges to it."""
    if isinstance(op, Fused) and lacks_rule(op, saved):
        return op.decompose(*inputs)  # it has no rule; checked only now, to spare the fast path
    several = type(out) is tuple
    node = Node(op, parents, saved, out if op._reads_output else (None,) * len(out) if several else None)
    results = []
    for position, array in enumerate(out if several else (out,)):
        results.append(wrap(array, (node, position) if dtypes.is_differentiable(array.dtype) else None))
    return tuple(results) if several else results[0]


_new = object.__new__


def wrap(array: Array, edge: Edge | None = None) -> Tensor:
    """A tensor around an array, without a copy. Nobody may change that array afterwards."""
    tensor = _new(Tensor)
    tensor._data = array
    tensor._edge = edge
    tensor._grad = None
    tensor._sources = ()
    tensor._lost = None
    tensor._is_state = False
    tensor._born_in = trace = TRACE.get()
    if trace is not None:
        trace.note_tensor(tensor)
    return tensor


def is_being_edited(x: Array) -> bool:
    """Whether `x` is a symbolic tensor outside a trace, where nothing would undo a write of it to a model's state."""
    return isinstance(x, Tensor) and isinstance(x._data, Symbol) and TRACE.get() is None


def independent(tensor: Tensor) -> Tensor:
    """A new tensor with the value and history of this one. It counts as no view, so it can be written."""
    return wrap(tensor._read(), tensor._edge)


def _check_gradient(name: str, gradient: Array, like: Array) -> None:
    if not same_shape(gradient.shape, like.shape):
        raise ValueError(f"{name} must have the tensor's shape {like.shape}, not {gradient.shape}")
    if gradient.dtype != like.dtype:
        raise TypeError(f"{name} must have the tensor's type {like.dtype}, not {gradient.dtype}")
    if DEVICE_ARRAYS and TRACE.get() is None and device_of(gradient) != device_of(like):
        raise mixed(name, device_of(like), device_of(gradient))


class _Hook:
    """A user's hook, for a backward pass on tensors or on bare arrays."""

    def __init__(self, function: Callable[[Tensor], Tensor | None]) -> None:
        self.function = function

    def __call__(self, grad: Array) -> Array:
        given = independent(grad) if isinstance(grad, Tensor) else wrap(grad)
        result = self.function(given)
        result = given if result is None else result
        result = result if isinstance(result, Tensor) else Tensor(result, device=given.device)
        _check_gradient("the result of a hook", result, grad)
        return result if isinstance(grad, Tensor) else result._value()


class HookHandle:
    """What `register_hook` returns."""

    def __init__(self, node: "weakref.ref[Node]", entry: object) -> None:
        self._node, self._entry = node, entry

    def remove(self) -> None:
        """Stop calling the hook."""
        if node := self._node():
            node.hooks = tuple(entry for entry in node.hooks if entry is not self._entry)


def lift(saved: Any, edge: Edge | None) -> Any:
    """A value that the tape has saved, as a tensor with this edge."""
    return wrap(saved, edge) if is_array(saved) or isinstance(saved, Operand) else saved


def _seed(output: Tensor, grad: Any) -> Array:
    """The gradient that the backward pass starts from at `output`: `grad`, or by default one."""
    if grad is None:
        if lenient(output.size != 1):
            raise ValueError(
                f"the gradient of a result of shape {output.shape} needs a `grad` of that shape; "
                "or reduce the result first, with .sum() or .mean()"
            )
        if output.dtype.kind == "c":
            raise TypeError(
                f"the gradient of a {output.dtype} result needs a `grad`; or make the loss real, with abs() or .real"
            )
        one = np.array(1, output.dtype, ndmin=output.ndim)
        return wrap(to_device(one, output.device) if DEVICE_ARRAYS else one)
    seed: Tensor = cast(grad, output.dtype) if isinstance(grad, Tensor) else Tensor(grad, output.dtype)
    seed = seed.to(output.device)
    _check_gradient("grad", seed, output)
    return seed


@np.errstate(all="ignore")
def differentiate(
    outputs: Sequence[Tensor],
    grads: Iterable[Any],
    targets: set[Edge] | None,
    retain_graph: bool | None,
    create_graph: bool,
) -> dict[Edge, Tensor]:
    """Run the backward pass: on bare arrays, for speed, unless it must itself be recorded or traced.

    Gives the gradients at `targets`, or without those, at each edge whose tensor gets a `.grad`. It sets no `.grad`.
    """
    trace = TRACE.get()
    on_tensors = create_graph or trace is not None
    backward_class = backpropagation(on_tensors) if trace is None else trace.backward_class(backpropagation(True))
    retain = create_graph if retain_graph is None else retain_graph
    restore = RECORDING.set(bool(create_graph))
    try:
        seeds = []
        for output, grad in zip(outputs, grads):
            if isinstance(output._data, Symbol):
                if trace is None:
                    raise TypeError("gradients of a graph come from graph.bind, or from inside the traced function")
            elif not (has_elements(output._data) or output._data._is_dual):
                raise TypeError("under vmap, take gradients with mg.grad or mg.vjp")
            seed: Array = _seed(output, grad) if dtypes.is_differentiable(output.dtype) else None
            if output._edge:
                seeds.append((output._edge, seed if on_tensors else seed._value()))
        backward = backward_class(targets, retain=retain, lift=lift if on_tensors else None)
        found: dict[Edge, Any] = backward.run(seeds) if trace is None else trace.backpropagate(backward, seeds)
    finally:
        RECORDING.reset(restore)
    for edge, gradient in found.items():
        found[edge] = wrap(gradient._read(), gradient._edge if create_graph else None) if on_tensors else wrap(gradient)
    return found
