"""What the checker needs of minigrad, PyTorch, JAX or a pair of NumPy functions: arrays in and out, and a VJP."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from ...autograd.modes import enable_grad, holding
from ...autograd.tape import Node
from ...autograd.trace import TRACE
from ...core import dtypes
from ...core.devices import to_host
from ...core.op import Array
from ...tensors.gradients import gradients
from ...tensors.tensor import Tensor, independent, wrap
from ...tensors.transactions import sandbox
from .replay import Replay
from .report import BrokenBackward

Flat: TypeAlias = Callable[[Sequence[Array]], list[Array]]  # from a framework's float arrays to its float arrays


class Framework:
    """The adapter for an array library. This base class is that of plain NumPy."""

    def is_float(self, leaf: Any) -> bool:
        return isinstance(getattr(leaf, "dtype", None), np.dtype) and dtypes.is_float(leaf.dtype)

    def to_numpy(self, array: Array) -> Array:
        return np.array(to_host(array._data) if isinstance(array, Tensor) else array)

    def from_numpy(self, array: Array) -> Array:
        return array.copy()

    def on_arrays(self, f: Flat) -> Flat:
        return lambda arrays: [self.to_numpy(y) for y in f([self.from_numpy(array) for array in arrays])]

    def for_many_calls(self, f: Flat, arrays: Sequence[Array]) -> Flat:
        """Like `on_arrays`, but cheaper for a repeatable `f` near `arrays`."""
        return self.on_arrays(f)

    def vjp(self, f: Flat, inputs: Sequence[Array], grads: Sequence[Array], *, nested: bool) -> Sequence[Array]:
        """A gradient or `None` for each input. If `nested`, these will be differentiated again."""
        raise NotImplementedError


class NumPyPair(Framework):
    def __init__(self, backward: Callable[[Sequence[Array], Sequence[Array]], Sequence[Array]]) -> None:
        self._backward = backward

    def vjp(self, f: Flat, inputs: Sequence[Array], grads: Sequence[Array], *, nested: bool) -> Sequence[Array]:
        before = [array.tobytes() for array in (*inputs, *grads)]
        found = self._backward(inputs, grads)
        _refuse_writes([array.tobytes() != old for array, old in zip((*inputs, *grads), before)], len(inputs))
        return found


class Minigrad(Framework):
    def from_numpy(self, array: Array) -> Array:
        # With a history, so that the function may write to it, or take gradients of its own.
        with enable_grad():
            return independent(wrap(array, (Node(), 0)).reshape(array.shape))

    def for_many_calls(self, f: Flat, arrays: Sequence[Array]) -> Flat:
        plain, inputs = self.on_arrays(f), [self.from_numpy(array) for array in arrays]
        replay = Replay([x._data for x in inputs])

        def replayed(arrays: Sequence[Array]) -> list[Array]:
            with sandbox():  # a custom op may write
                found = replay.run(arrays, outputs)
            return plain(arrays) if found is None else list(map(to_host, found))

        # A checker takes nothing on trust, so the two must agree somewhere else too.
        nearby = [np.array(array * 0.98 + 0.001, array.dtype) for array in arrays]
        with suppress(Exception):
            with holding(TRACE, replay):
                outputs = [y._data if isinstance(y, Tensor) else y for y in f(inputs)]
            if replay.is_complete and all(a.tobytes() == b.tobytes() for a, b in zip(replayed(nearby), plain(nearby))):
                return replayed
        return plain

    def vjp(self, f: Flat, inputs: Sequence[Array], grads: Sequence[Array], *, nested: bool) -> Sequence[Array]:
        with enable_grad():
            pairs = [(y, grad) for y, grad in zip(f(inputs), grads) if isinstance(y, Tensor)]
            outputs, seeds = [y for y, _ in pairs], [grad for _, grad in pairs]
            with sandbox():  # a rule may draw random numbers or write, too
                return gradients(outputs, inputs, seeds, zeros=True, create_graph=nested)


class Torch(Framework):
    def __init__(self, device: Any) -> None:
        self.torch, self._device = sys.modules["torch"], device

    def is_float(self, leaf: Any) -> bool:
        return self.torch.is_tensor(leaf) and bool(leaf.is_floating_point())

    def to_numpy(self, array: Array) -> Array:
        array = array.detach().cpu().to_dense()
        if array.dtype == self.torch.bfloat16:
            import ml_dtypes

            return array.float().numpy().astype(ml_dtypes.bfloat16)
        return array.numpy().copy()

    def from_numpy(self, array: Array) -> Array:
        tensor = self.torch.from_numpy(array.astype(dtypes.widened(array.dtype)))
        return tensor.to(self._device, getattr(self.torch, array.dtype.name)).requires_grad_()

    def vjp(self, f: Flat, inputs: Sequence[Array], grads: Sequence[Array], *, nested: bool) -> Sequence[Array]:
        with self.torch.enable_grad():
            copies = [x.clone() for x in inputs]
            pairs = [(y, grad.clone()) for y, grad in zip(f(copies), grads) if y.requires_grad]
            outputs, seeds = [y for y, _ in pairs], [grad for _, grad in pairs]
            if not outputs:
                return [self.torch.zeros_like(x) for x in inputs]
            before = [self.to_numpy(x).tobytes() for x in (*copies, *seeds)]
            found: Sequence[Array] = self.torch.autograd.grad(
                outputs, inputs, seeds, create_graph=nested, materialize_grads=True
            )
        _refuse_writes([self.to_numpy(x).tobytes() != old for x, old in zip((*copies, *seeds), before)], len(inputs))
        return found


class Jax(Framework):
    def __init__(self) -> None:
        self._jax = sys.modules["jax"]

    def is_float(self, leaf: Any) -> bool:
        return isinstance(leaf, self._jax.Array | np.ndarray) and super().is_float(leaf)

    def from_numpy(self, array: Array) -> Array:
        return self._jax.numpy.asarray(array)

    def vjp(self, f: Flat, inputs: Sequence[Array], grads: Sequence[Array], *, nested: bool) -> Sequence[Array]:
        found: Sequence[Array] = self._jax.vjp(f, list(inputs))[1](list(grads))[0]
        return found


def _refuse_writes(changed: list[bool], inputs: int) -> None:
    if any(changed[:inputs]):
        raise BrokenBackward("backward writes into an input; work on a copy", changed.index(True))
    if any(changed):
        raise BrokenBackward("backward writes into the gradient that it is given; work on a copy")


def foreign_framework(leaves: Sequence[Any]) -> Framework | None:
    """PyTorch or JAX, if a leaf is one of its arrays. Whoever made such an array has imported its library."""
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    for leaf in leaves:
        if torch and torch.is_tensor(leaf):
            return Torch(leaf.device)
        if jax and isinstance(leaf, jax.Array):
            return Jax()
    return None
