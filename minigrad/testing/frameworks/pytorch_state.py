"""What a PyTorch function finds outside itself: parameters, buffers and other tensors; and putting it all back."""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from .base import Exploration, is_inexact
from .pytorch_functions import around_functions


class Outside:
    """The outside tensors and modules that a function has been seen to use."""

    def __init__(self) -> None:
        self.torch = sys.modules["torch"]
        self.is_reentrant = False  # whether the graph refuses `torch.autograd.grad`
        self._tensors: list[Any] = []
        self._written: list[tuple[Any, Any]] = []  # with their first values
        self._modules: dict[Any, None] = {}

    def explore(self, run: Callable[[], list[Any]], reach: Collection[Any]) -> Exploration:
        """Run a function under watch, and undo what it does."""
        torch, sightings = self.torch, _Sightings(self.torch)
        registries: list[tuple[dict[str, Any], dict[str, Any]]] = []

        def meet(module: Any, *_: Any) -> None:
            for each in module.modules():
                if each not in self._modules:
                    self._modules[each] = None
                    registries.extend(self._registries(each))
                    sightings.see(list(each.buffers(recurse=False)))  # compiled code hides its ops

        for module in reach:
            if isinstance(module, torch.nn.Module):
                meet(module)
        try:
            with torch.nn.modules.module.register_module_forward_pre_hook(meet), sightings.mode(), torch.enable_grad():
                results = run()
            self._walk_graph(results, sightings)
        finally:
            _rebind(registries)
            self._written = sightings.undo()
        self._tensors = [x for x, *_ in sightings.outside.values()]
        marked = [at for at, y in enumerate(results) if id(y) in sightings.marked and not y.requires_grad]
        return Exploration(results, self._tensors, [x for x in self._tensors if id(x) in sightings.trained], marked)

    @property
    def has_history(self) -> bool:
        """Whether a backward pass may run into a graph of the user's, which it must not free."""
        return any(x.grad_fn for x in self._tensors)

    def _walk_graph(self, results: list[Any], sightings: "_Sightings") -> None:
        """Find the leaves that only compiled code has used."""
        nodes = [y.grad_fn for y in results if self.torch.is_tensor(y)]
        seen = {None, *nodes}
        for node in filter(None, nodes):  # grows as it goes
            self.is_reentrant |= node.name() == "CheckpointFunctionBackward"
            if hasattr(node, "variable"):
                sightings.see([node.variable])
            elif node._sequence_nr() > sightings.start:
                nodes += (new := [parent for parent, _ in node.next_functions if parent not in seen])
                seen.update(new)

    def _registries(self, module: Any) -> list[tuple[dict[str, Any], dict[str, Any]]]:
        """Where a module may rebind a tensor, with what is there now."""
        places = vars(module), module._buffers
        return [(place, {name: x for name, x in place.items() if self.torch.is_tensor(x)}) for place in places]

    @contextmanager
    def restored(self) -> Iterator[None]:
        """A block in which the tensors may get other data and gradients, and the modules other tensors."""
        registries = [each for module in self._modules for each in self._registries(module) if each[1]]
        states = [(x, x.data, x.requires_grad, x.grad if x.is_leaf else None, x._version) for x in self._tensors]
        # A tensor that was computed outside is varied by itself, so no gradient may flow on into its history.
        dams = [x.grad_fn.register_prehook(lambda grads: (None,) * len(grads)) for x in self._tensors if x.grad_fn]
        self.torch.clear_autocast_cache()  # which has the parameters' old values
        try:
            for x, *_ in states:
                x.grad = None
            yield
        finally:
            for x, data, requires_grad, grad, version in states:
                _put_back(self.torch, x, data, requires_grad, grad, version)
            for x, value in self._written:
                x.data.copy_(value)
            _rebind(registries)
            self.torch.clear_autocast_cache()
            for dam in dams:
                dam.remove()


def _rebind(registries: list[tuple[dict[str, Any], dict[str, Any]]]) -> None:
    for registry, old in registries:
        for name, x in old.items():
            registry[name] = x


def _put_back(torch: Any, x: Any, data: Any, requires_grad: bool, grad: Any, version: int) -> None:
    if x.layout == torch.strided:
        x.data = data
    if not requires_grad and x.grad_fn:
        x.detach_()
    if x.is_leaf:
        x.requires_grad, x.grad = requires_grad, grad
    if x._version != version:  # or a graph that the user still holds would refuse its backward pass
        torch._C._autograd._unsafe_set_version_counter((x,), (version,))


class _Sightings:
    """The tensors that pass through PyTorch's functions in one run."""

    def __init__(self, torch: Any) -> None:
        self._torch, self.start = torch, torch.autograd._get_sequence_nr() - 1
        self.outside: dict[int, tuple[Any, ...]] = {}  # each with its first state
        self.trained: set[int] = set()
        self.marked: set[int] = set()  # declared not differentiable, or computed from such a tensor
        self._made: dict[int, Any] = {}

    def tensors(self, nest: Any) -> list[Any]:
        return [x for x in self._torch.utils._pytree.tree_leaves(nest) if self._torch.is_tensor(x)]

    def see(self, tensors: list[Any]) -> None:
        with self._torch._C.DisableTorchFunction():
            for x in tensors:
                is_new = x.grad_fn is not None and x.grad_fn._sequence_nr() > self.start
                is_plain = not (x.is_inference() or self._torch._C._functorch.is_functorch_wrapped_tensor(x))
                is_plain = is_plain and not self._torch.nn.parameter.is_lazy(x) and not hasattr(x, "_is_a_variable")
                if is_plain and not is_new and id(x) not in self._made and id(x) not in self.outside:
                    grad = x.grad if x.is_leaf else None
                    self.outside[id(x)] = x, x.detach().clone(), x.data, x.requires_grad, grad, x._version
                    x.grad = None
                    self.trained.update([id(x)] * x.requires_grad)

    def made(self, inputs: list[Any], outputs: list[Any], is_custom: bool = False) -> None:
        """An op that gives a gradient for only some of its outputs has marked the others."""
        with self._torch._C.DisableTorchFunction():
            marks = self._torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
            marks = marks and (is_custom or any(y.requires_grad for y in outputs))
            if marks or any(id(x) in self.marked for x in inputs):
                self.marked.update(id(y) for y in outputs if is_inexact(y) and not y.requires_grad)
        self._made.update({id(y): y for y in outputs if id(y) not in self.outside})

    @contextmanager
    def mode(self) -> Iterator[None]:
        def call(function: Callable[..., Any], args: Any, kwargs: Any, is_custom: bool = False) -> Any:
            self.see(inputs := self.tensors((args, kwargs)))
            result = function(*args, **kwargs)
            self.made(inputs, self.tensors(result), is_custom)
            return result

        class Mode(self._torch.overrides.TorchFunctionMode):  # type: ignore[name-defined,misc]
            def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                return call(function, args, kwargs or {})

        with Mode(), around_functions(lambda kind, apply, args, kwargs: call(apply, args, kwargs, True)):
            yield

    def undo(self) -> list[tuple[Any, Any]]:
        """Put the outside tensors back. Gives those that were written, with their values."""
        written = []
        for x, value, *state in self.outside.values():
            _put_back(self._torch, x, *state)
            if x.layout == self._torch.strided and not x.is_nested and not ((x == value) | (value != value)).all():
                x.data.copy_(value)
                written.append((x, value))
        return written
