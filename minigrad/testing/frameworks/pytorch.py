"""The adapter for PyTorch."""

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from ...core.op import Array
from .base import BrokenRule, Exploration, Flat, Framework, Pass, Slot, Snapshot, Use, caller_outside, is_inexact
from .pytorch_functions import around_functions, before_transformed_functions, users_name
from .pytorch_state import Outside
from .strides import Strides, laid_out

_OFFSET = 1024  # as much of the room in front of a slice as is kept
_UNTOLD = "overwrites an input without telling PyTorch; work on a copy, or call ctx.mark_dirty on it and return it"


class Torch(Framework):
    name = "PyTorch"
    takes_numpy = False
    features = frozenset({"strides", "tape", "forward mode"})

    def __init__(self) -> None:
        self._torch, self._outside = sys.modules["torch"], Outside()
        self._leaves: dict[int, tuple[Any, Any]] = {}  # by `id`, each variable and the leaf that it is a copy of

    def is_own(self, leaf: Any) -> bool:
        return isinstance(leaf, self._torch.Tensor)

    def obstacle(self, leaf: Any) -> str | None:
        if self.is_own(leaf) and (leaf.is_nested or leaf.is_mkldnn or leaf.is_meta):
            return "its layout cannot be varied"
        if self.is_own(leaf) and leaf.element_size() < (8 if leaf.is_complex() else 2):
            return f"its type, {leaf.dtype}, is too narrow"
        return super().obstacle(leaf)

    def slot(self, name: str, leaf: Any) -> Slot:
        if not self.is_own(leaf):
            return Slot(name)
        is_plain = leaf.is_contiguous() and not leaf.storage_offset()
        strides = None if is_plain else Strides(leaf.stride(), min(leaf.storage_offset(), _OFFSET))
        return Slot(name, strides, device=leaf.device)

    def to_numpy(self, array: Array) -> Array:
        if not self.is_own(array):
            return np.array(array)
        array = array if array.layout == self._torch.strided else array.detach().to_dense()
        if array.dtype == self._torch.bfloat16:
            import ml_dtypes

            return array.float().numpy(force=True).astype(ml_dtypes.bfloat16, order="C")
        return array.numpy(force=True).copy()

    def from_numpy(self, array: Array, slot: Slot) -> Array:
        laid = laid_out(array, slot.strides)
        buffer = laid if laid.base is None else laid.base
        is_bfloat16 = array.dtype.name == "bfloat16" if array.dtype.kind == "V" else False
        tensor = self._torch.from_numpy(buffer.view(np.int16) if is_bfloat16 else buffer)
        tensor = (tensor.view(self._torch.bfloat16) if is_bfloat16 else tensor).to(slot.device)
        return tensor if buffer is laid else tensor.as_strided(array.shape, *slot.strides or ()).detach()

    def variable(self, array: Array, slot: Slot, is_needed: bool = True) -> Array:
        tensor = self.from_numpy(array, slot)
        if (parameter := slot.parameter) is not None:  # there is no other way into a closure
            parameter.data = tensor
            return parameter.requires_grad_(is_needed) if parameter.is_leaf else parameter
        leaf = tensor.requires_grad_(is_needed)
        leaf._is_a_variable = True
        if slot.strides and slot.strides.overlaps(array.shape):
            return leaf
        variable = self.from_numpy(array, slot).copy_(leaf) if slot.strides else leaf.clone()  # a leaf takes no writes
        self._leaves[id(variable)] = variable, leaf
        return variable

    def constant(self, leaf: Any) -> Any:
        return leaf.detach() if self.is_own(leaf) and leaf.requires_grad else super().constant(leaf)

    def result(self, leaf: Any) -> Array:
        return leaf.to_dense() if self.is_own(leaf) and leaf.layout != self._torch.strided else super().result(leaf)

    def explore(self, run: Callable[[], list[Any]], reach: Collection[Any]) -> Exploration:
        with self._torch.inference_mode(False):
            return self._outside.explore(run, reach)

    @contextmanager
    def isolated(self) -> Iterator[None]:
        self._leaves.clear()
        is_recording = self._torch.is_grad_enabled() and not self._torch.is_inference_mode_enabled()
        with nullcontext() if is_recording else self._torch.inference_mode(False), self._outside.restored():
            yield

    def running(self, slots: Sequence[Slot], variables: Sequence[Array]) -> AbstractContextManager[Any]:
        return nullcontext()

    @contextmanager
    def dirty_memory(self) -> Iterator[None]:
        torch, switch = self._torch, self._torch._C._set_deterministic_algorithms  # the public one loads the compiler
        before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
        switch(True, warn_only=True)  # which has `empty` fill its result
        try:
            with super().dirty_memory():
                yield
        finally:
            switch(before[0], warn_only=before[1])

    @contextmanager
    def watching(self, note: Callable[[Use], None]) -> Iterator[None]:
        def around(kind: Any, apply: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            if not users_name(kind) or kwargs:
                return apply(*args, **kwargs)
            note(use := self._use(kind, args))
            result = apply(*args)
            if isinstance(result, tuple):
                for at, y in enumerate(filter(is_inexact, result)):
                    if self.is_own(y) and y.requires_grad:
                        y.register_hook(partial(lambda at, grad: None if grad is None else use.reached.add(at), at))
            return result

        def transformed(kind: Any, args: list[Any]) -> None:
            if users_name(kind):
                note(self._use(kind, args))

        with around_functions(around), before_transformed_functions(transformed):
            yield

    def _use(self, kind: Any, args: Sequence[Any]) -> Use:
        torch, is_recording = self._torch, self._torch.is_grad_enabled()

        def kept(x: Any) -> Any:
            if x.layout != torch.strided or x.is_contiguous() or not is_inexact(x):
                return x.detach().clone().requires_grad_(x.requires_grad)
            return self.from_numpy(self.to_numpy(x), self.slot("", x)).requires_grad_(x.requires_grad)

        device = next((x.device.type for x in args if self.is_own(x)), "cpu")
        autocast = torch.autocast(device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        copies = {id(x): kept(x) for x in args if self.is_own(x) and is_recording}
        function, inputs = partial(autocast(kind.apply)), [copies.get(id(x), x) for x in args]
        function.forward = kind.apply  # type: ignore[attr-defined]
        needed = [x for x in inputs if self.is_own(x) and x.requires_grad and is_recording]
        return Use(name := str(users_name(kind)), f"{name}.backward", caller_outside("torch"), function, inputs, needed)

    def knows_needs(self, f: Flat, inputs: Sequence[Array]) -> bool:
        return not self._outside.is_reentrant  # which gives no gradient unless an argument needs one, and warns of it

    def pullback(self, f: Flat, inputs: Sequence[Array], how: Pass) -> tuple[list[Array], Flat]:
        def pull(grads: Sequence[Array]) -> list[Array]:
            pairs = [(y, grad.to(y.device)) for y, grad in zip(outputs, grads) if y.requires_grad]
            given = Snapshot(self, how, inputs=inputs, grads=[grad for _, grad in pairs], outputs=outputs)
            found = self._gradients(pairs, leaves, how)
            given.refuse_writes("backward")
            return found

        leaves = [self._leaves.get(id(inputs[at]), [inputs[at]])[-1] for at in how.needed]
        with self._refusing_untold_writes(inputs, how) if how.watched else nullcontext():
            results = f(inputs)
        outputs = [results[at] for at in how.used]
        return outputs, pull

    def _gradients(self, pairs: list[tuple[Array, Array]], leaves: list[Array], how: Pass) -> list[Array]:
        found = [None] * len(leaves)
        for leaf in leaves:
            leaf.grad = None
        if pairs:
            (outputs, grads), retained = zip(*pairs), how.retained or how.recorded or self._outside.has_history
            if self._outside.is_reentrant:
                self._torch.autograd.backward(outputs, grads, retained, how.recorded)
            else:
                found = self._torch.autograd.grad(outputs, leaves, grads, retained, how.recorded, allow_unused=True)
        # A rule that runs a backward pass of its own leaves gradients in `.grad`.
        aside = [leaf.grad if leaf.is_leaf else None for leaf in leaves]
        return [b if a is None else a if b is None else a + b for a, b in zip(found, aside)]

    @contextmanager
    def _refusing_untold_writes(self, inputs: Sequence[Array], how: Pass) -> Iterator[None]:
        """A write to an input must count up its version; and one in a `Function` must give it a new history."""

        def around(kind: Any, apply: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            tensors = [x for x in args if self.is_own(x) and x.requires_grad and self._torch.is_grad_enabled()]
            tensors = [x for x in tensors if not self._torch._C._functorch.is_functorch_wrapped_tensor(x)]
            given, histories = Snapshot(self, how, inputs=tensors), [x.grad_fn for x in tensors]
            result = apply(*args, **kwargs)
            results = result if isinstance(result, tuple) else (result,)
            for at in given.changed("inputs"):
                if tensors[at].grad_fn is histories[at] or not any(y is tensors[at] for y in results):
                    raise BrokenRule(f"{kind.__name__}.forward {_UNTOLD}")
            return result

        given, versions = Snapshot(self, how, inputs=inputs), [x._version for x in inputs]
        with around_functions(around):
            yield
        for at in given.changed("inputs"):
            if inputs[at]._version == versions[at] and id(inputs[at]) in self._leaves:
                raise BrokenRule(f"the forward pass {_UNTOLD}", at)

    def pushforward(self, f: Flat, inputs: Sequence[Array], tangents: dict[int, Array]) -> Sequence[Array]:
        duals = self._torch.autograd.forward_ad
        with duals.dual_level():
            given = list(inputs)
            for at, tangent in tangents.items():
                if hasattr(x := inputs[at], "_is_a_variable"):  # one whose elements overlap, which takes no writes
                    given[at] = duals.make_dual(x.contiguous(), tangent)
                    continue
                with self._torch.no_grad():  # in place, as a parameter must stay the same object
                    x.copy_(duals.make_dual(x.detach().clone(), tangent))
            return [duals.unpack_dual(y).tangent for y in f(given)]
