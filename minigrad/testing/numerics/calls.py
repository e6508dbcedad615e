"""From the user's function and nested arguments to a `Subject`, with a name for every array."""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from ...autograd.modes import enable_grad
from ...core import pytree
from ...core.devices import CPU
from ...core.op import Array, Op
from ...nn.module import Module
from ...tensors.tensor import Tensor, independent
from ...tensors.transactions import sandbox
from .frameworks import Framework, Jax, Minigrad, NumPyPair, Torch, foreign_framework
from .op_log import logged_ops
from .report import BrokenBackward
from .subject import Subject

Function = Callable[..., Any]


class Call:
    """A call of `fn`. Its variables are the float arrays among the arguments, then the parameters."""

    def __init__(
        self,
        fn: Function,
        arguments: Sequence[Any],
        vjp: Function | None = None,
        *,
        names: Sequence[str] = (),
        plain: bool = False,  # whether NumPy arrays may stay what they are, as no gradient is needed
    ) -> None:
        self._fn, self._vjp = fn, vjp
        self._leaves, self._structure = pytree.flatten(tuple(arguments))
        own = list(fn.parameters()) if _is_torch_module(fn) else []  # type: ignore[attr-defined]
        self.framework = NumPyPair(self._backward) if vjp else foreign_framework([*self._leaves, *own]) or Minigrad()
        if plain and type(self.framework) is Minigrad and not any(isinstance(x, Tensor) for x in self._leaves):
            self.framework = Framework()
        self._places = [at for at, leaf in enumerate(self._leaves) if self.framework.is_float(leaf)]
        if not self._places:  # beside arrays, Python's floats are settings
            self._places = [at for at, leaf in enumerate(self._leaves) if type(leaf) is float]
        paths = [path for pair in zip(names or argument_names(fn, len(arguments)), arguments) for path in _paths(*pair)]
        self._names = [paths[at] for at in self._places]
        self._arrays = [self.framework.to_numpy(self._leaves[at]) for at in self._places]
        self._parameters: dict[Any, str] = {}
        # The checker works on the host. Arrays become tensors where they would have gone: to a GPU that is in use.
        tensors = [x for x in (*self._leaves, *dict(_named_tensors(fn, self._leaves))) if isinstance(x, Tensor)]
        self._device = next((x.device for x in tensors if x.device != CPU), CPU)

    def with_parameters(self) -> "Call":
        """Vary the parameters too: for minigrad, every outside leaf that requires a gradient and is read."""
        if isinstance(self.framework, Minigrad):
            inputs = [self.framework.from_numpy(array) for array in self._arrays]
            read = logged_ops(lambda: self._fn(*self._arguments(map(independent, inputs)))).parameters
            known = dict(_named_tensors(self._fn, self._leaves))
            self._parameters = {p: known.get(p, f"<parameter {at} of shape {p.shape}>") for at, p in enumerate(read)}
        elif _is_torch_module(self._fn):
            named = self._fn.named_parameters()  # type: ignore[attr-defined]
            self._parameters = {p: name for name, p in named if p.requires_grad}
        return self

    def subject(self, surrogate: Function | None = None) -> Subject:
        arrays = [*self._arrays, *map(self.framework.to_numpy, self._parameters)]
        if not arrays:
            raise TypeError("there is nothing to differentiate: no input is a float, and no parameter is used")
        differentiated, measured = partial(self._outputs, self._fn), partial(self._outputs, surrogate or self._fn)
        subject = Subject(self.framework, differentiated, measured, arrays, [*self._names, *self._parameters.values()])
        if surrogate:
            own = [tuple(y.shape) for y in differentiated(subject.native(subject.inputs, subject.x))]
            if own != (shapes := [y.shape for y in subject.outputs.arrays]):
                raise ValueError(f"gradcheck: the surrogate's results have shapes {shapes}, but the function's {own}")
        return subject

    def _arguments(self, variables: Any) -> Any:
        leaves = [leaf.copy() if isinstance(leaf, np.ndarray) else leaf for leaf in self._leaves]
        for at, variable in zip(self._places, variables):
            device = leaves[at].device if isinstance(leaves[at], Tensor) else self._device
            leaves[at] = variable.to(device) if isinstance(variable, Tensor) else variable
        return pytree.unflatten(self._structure, leaves)

    def _outputs(self, fn: Function, variables: Sequence[Array]) -> list[Array]:
        """The float results. Every run starts from the same state, random numbers included."""
        framework, count = self.framework, len(self._places)
        if isinstance(framework, Torch):
            return _floats(framework, self._run_in_torch(framework.torch, fn, variables))
        if isinstance(framework, Jax):
            return _floats(framework, sys.modules["jax"].tree.leaves(fn(*self._arguments(variables))))
        with enable_grad():
            replacements = {p: variable.to(p.device) for p, variable in zip(self._parameters, variables[count:])}
        with sandbox(replacements):
            result = fn(*self._arguments(map(_own, variables[:count])))
            return [_own(y) for y in _floats(framework, result)]

    def _run_in_torch(self, torch: Any, fn: Any, variables: Sequence[Array]) -> Any:
        # A function may write to its inputs, but not to leaves.
        arguments = self._arguments([x.clone() if x.is_leaf else x for x in variables[: len(self._places)]])
        with torch.random.fork_rng(devices=[x.device for x in variables[:1] if x.is_cuda]), torch.enable_grad():
            if not _is_torch_module(fn):
                return fn(*arguments)
            state = {name: buffer.clone() for name, buffer in fn.named_buffers()}
            state.update(zip(self._parameters.values(), variables[len(self._places) :]))
            return torch.func.functional_call(fn, state, arguments)

    def _backward(self, variables: Sequence[Array], grads: Sequence[Array]) -> list[Array]:
        """The user's `vjp`, whose `grad` is nested like the result, and whose answer like the arguments."""
        assert self._vjp is not None
        with sandbox():
            result = self._fn(*self._arguments([x.copy() for x in variables]))
        rest, arguments = iter(grads), self._arguments(variables)
        grad = pytree.map_leaves(lambda y: next(rest) if _floats(self.framework, y) else None, result)
        with sandbox():
            answer = self._vjp(grad, *arguments)
        is_one_sequence = len(arguments) == 1 and isinstance(arguments[0], tuple | list)
        if not isinstance(answer, tuple | list) or (is_one_sequence and len(answer) != 1):
            answer = (answer,)
        if len(answer) == len(arguments):
            found = pytree.spread("the answer of vjp", tuple(answer), arguments)
            return [found[at] for at in self._places]
        if len(answer) == len(self._places):  # nothing for the integers
            return list(answer)
        raise BrokenBackward(f"backward returned {len(answer)} gradients for {len(arguments)} inputs")


def _own(x: Array) -> Array:
    return independent(x) if isinstance(x, Tensor) else x


def _floats(framework: Framework, result: Any) -> list[Array]:
    leaves = [framework.from_numpy(np.array(y)) if type(y) is float else y for y in pytree.flatten(result)[0]]
    if any("complex" in str(getattr(y, "dtype", "")) for y in leaves if not framework.is_float(y)):
        raise TypeError("complex results cannot be checked; return their real and imaginary parts")
    return [y for y in leaves if framework.is_float(y)]


def _is_torch_module(fn: Function) -> bool:
    return "torch" in sys.modules and isinstance(fn, sys.modules["torch"].nn.Module)


def argument_names(fn: Any, count: int) -> list[str]:
    names: list[str] = []
    with suppress(TypeError, ValueError):
        signature = inspect.signature(fn.forward if isinstance(fn, Op | Module) or _is_torch_module(fn) else fn)
        names = [name for name, each in signature.parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return [names[at] if at < len(names) else f"inputs[{at}]" for at in range(count)]


def _paths(name: str, value: Any) -> Iterator[str]:
    """The name of each leaf of `value`."""
    if pytree.flatten(value)[1] is None:
        yield name
    else:
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _paths(f"{name}[{key!r}]", child)


def _named_tensors(fn: Any, arguments: Sequence[Any]) -> Iterator[tuple[Tensor, str]]:
    """Names for the tensors within reach of `fn`, the best last."""
    holders = [("", each) for each in arguments]
    with suppress(TypeError, ValueError):
        outside = inspect.getclosurevars(inspect.unwrap(fn))
        holders += [*outside.globals.items(), *outside.nonlocals.items()]
    for name, holder in [*holders, ("", getattr(fn, "__self__", fn))]:
        if isinstance(holder, Module):
            yield from ((p, f"{name}.{path}".lstrip(".")) for path, p in holder.named_parameters())
        elif name:
            yield from (
                pair for pair in zip(pytree.flatten(holder)[0], _paths(name, holder)) if isinstance(pair[0], Tensor)
            )
