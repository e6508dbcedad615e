"""The adapter for minigrad itself."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import numpy as np

from ...autograd.modes import enable_grad, holding
from ...autograd.tape import Node
from ...autograd.trace import TRACE
from ...core.devices import CPU, to_host
from ...core.op import Array
from ...ops.arrays.shape import Reshape
from ...tensors.gradients import gradients
from ...tensors.tensor import Tensor, independent, recorded, wrap
from ...tensors.transactions import sandbox
from ...transforms.forward import jvp
from .base import Exploration, Flat, Framework, Pass, Slot, Use
from .op_log import OpWatch, logged
from .replay import Replay


class Minigrad(Framework):
    name = "minigrad"
    features = frozenset({"strides", "tape"})

    def __init__(self, device: str = CPU) -> None:
        self._device = device  # where NumPy's arrays go

    def is_own(self, leaf: Any) -> bool:
        return isinstance(leaf, Tensor)

    def slot(self, name: str, leaf: Any) -> Slot:
        array, device = (leaf._data, leaf.device) if isinstance(leaf, Tensor) else (leaf, self._device)
        return super().slot(name, array)._replace(device=device)

    def from_numpy(self, array: Array, slot: Slot) -> Array:
        return wrap(super().from_numpy(array, slot))

    def variable(self, array: Array, slot: Slot, is_needed: bool = True) -> Array:
        leaf = wrap(array := super().from_numpy(array, slot), (Node(), 0) if is_needed else None)
        with enable_grad():  # a history lets the function write to it, or take gradients of its own
            return recorded(Reshape(array.shape), [leaf], [array], array)

    def placed(self, variable: Array, slot: Slot) -> Array:
        # The checker works on the host.
        with enable_grad():
            return independent(variable.to(slot.device or CPU))

    def constant(self, leaf: Any) -> Any:
        return wrap(leaf._value()) if isinstance(leaf, Tensor) and leaf.requires_grad else super().constant(leaf)

    def kept(self, leaf: Any) -> Any:
        return independent(leaf) if isinstance(leaf, Tensor) else leaf

    def explore(self, run: Callable[[], list[Any]], reach: Collection[Any]) -> Exploration:
        with sandbox():
            log, results = logged(run)
        if any(hasattr(use.function.op, "jvp") for use in log.uses if use.is_custom):  # type: ignore[attr-defined]
            self.features |= {"forward mode"}  # without a rule of the user's, that follows from `backward`
        return Exploration(results, list(log.outside), [x for x in log.outside if x.requires_grad and x.is_leaf])

    def running(self, slots: Sequence[Slot], variables: Sequence[Array]) -> AbstractContextManager[Any]:
        pairs = [(slot, x) for slot, x in zip(slots, variables) if slot.parameter is not None]
        return sandbox({slot.parameter: self.placed(x, slot) for slot, x in pairs})

    def shortcut(self, f: Flat, plain: Flat, arrays: Sequence[Array], slots: Sequence[Slot]) -> Flat:
        inputs = list(map(self.variable, arrays, slots))
        replay = Replay([x._data for x in inputs])

        def replayed(arrays: Sequence[Array]) -> list[Array]:
            with sandbox():  # a custom op may write
                found = replay.run([Framework.from_numpy(self, *each) for each in zip(arrays, slots)], outputs)
            return plain(arrays) if found is None else list(map(to_host, found))

        # A checker takes nothing on trust, so the two must agree somewhere else too.
        nearby = [np.array(array * 0.98 + 0.001, array.dtype) for array in arrays]
        with suppress(Exception):
            with holding(TRACE, replay):
                outputs = [y._data for y in f(inputs)]
            if replay.is_complete and all(a.tobytes() == b.tobytes() for a, b in zip(replayed(nearby), plain(nearby))):
                return replayed
        return plain

    @contextmanager
    def watching(self, note: Callable[[Use], None]) -> Iterator[None]:
        watch = OpWatch(note)
        watch.suspend("it calls mg.testing.watch_gradients")
        with holding(TRACE, watch):
            yield

    def uses(self, run: Callable[[], object]) -> tuple[list[Use], list[str]]:
        with sandbox():
            log, _ = logged(run)
        return log.uses, log.cuts

    def knows_needs(self, f: Flat, inputs: Sequence[Array]) -> bool:
        return True

    def pullback(self, f: Flat, inputs: Sequence[Array], how: Pass) -> tuple[list[Array], Flat]:
        def pull(grads: Sequence[Array]) -> list[Array]:
            with sandbox():  # a rule may draw random numbers or write, too
                sources, retained = [inputs[at] for at in how.needed], how.retained or how.recorded
                return list(gradients(outputs, sources, list(grads), create_graph=how.recorded, retain_graph=retained))

        results = f(inputs)
        outputs = [results[at] for at in how.used]
        return outputs, pull

    def pushforward(self, f: Flat, inputs: Sequence[Array], tangents: dict[int, Array]) -> Sequence[Array]:
        def of_some(*duals: Array) -> list[Array]:
            given = dict(zip(tangents, duals))
            return f([given.get(at, x) for at, x in enumerate(inputs)])

        return jvp(of_some, [inputs[at] for at in tangents], list(tangents.values()))[1]  # type: ignore[no-any-return]
