"""Gradient checkpointing: dropping what part of the tape saved, and recomputing it in the backward pass."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, TypeVar

import numpy as np

from ..autograd import tape
from ..autograd.modes import AUTOCAST, RECORDING, holding
from ..autograd.trace import TRACE, is_transformed
from ..core import pytree
from ..core.op import Array
from ..core.threads import in_turn
from ..ops.base.broadcasts import collapsed
from ..tensors.tensor import Tensor
from ..tensors.transactions import Transaction

R = TypeVar("R")
_CHECKSUMS = 1021  # a prime, so that no usual shape puts a whole column in one


class _Segment(Transaction):
    """One run of a checkpointed function. It notes the outside tensors as it found them, the generators' too."""

    sample = np.zeros(0)  # of its results, by which to tell that another run did the same

    def read(self, tensor: Tensor) -> Array:
        self.hold(tensor)
        return tensor._data

    def escape(self, tensor: Tensor, how: str) -> None:
        self.hold(tensor)

    def run(self, f: Callable[..., Any], args: Sequence[Any]) -> tuple[Any, list[tape.Node]]:
        """Call `f`. Returns its result, and the nodes of the tape that lead to it."""
        with holding(TRACE, self), holding(RECORDING, True):
            result = f(*args)
        ends = [(y._data, y._edge[0]) for y in pytree.flatten(result)[0] if isinstance(y, Tensor) and y._edge]
        samples = [_checksums(y) for y, _ in ends if type(y) is np.ndarray]  # a GPU would have to wait
        self.sample = np.concatenate([self.sample, *samples])
        nodes = tape.ancestors([node for _, node in ends], self.start)
        return result, [node for node in nodes if node.op and node.inputs is not None]


class _Recompute:
    """The placeholder for what the nodes of a segment had saved. Calling it recomputes those values."""

    def __init__(self, f: Callable[..., Any], args: Sequence[Any], segment: _Segment, nodes: list[tape.Node]) -> None:
        self._f, self._args, self._autocast = f, args, AUTOCAST.get()
        self._found = [(held.tensor, held.array, held.edge) for held in segment.held.values()]
        self._sample = segment.sample
        self._nodes = [(weakref.ref(node), type(node.op)) for node in nodes]

    def __call__(self) -> None:
        in_turn(self._run_again)  # or another thread could draw while the generator is rewound

    def _run_again(self) -> None:
        again = _Segment(None)
        with again.undone(), holding(AUTOCAST, self._autocast):
            for tensor, array, edge in self._found:
                again.replace(tensor, array, edge)
            _, nodes = again.run(self._f, self._args)
            sample = again.sample
        same_ops = [type(node.op) for node in nodes] == [kind for _, kind in self._nodes]
        if not (same_ops and _agree(sample, self._sample)):
            raise RuntimeError(
                "checkpoint: the function did something else when it was run again. Does it use np.random, or "
                "Python state that has changed since, such as a loop's variable? Pass that as an argument"
            )
        for (reference, _), new in zip(self._nodes, nodes):
            if (node := reference()) and node.inputs is self:
                node.inputs, node.out = new.inputs, new.out


def _checksums(y: Array) -> Array:
    """Strided sums that cover every element of `y`, by which to compare two runs."""
    flat = np.nan_to_num(collapsed(y).ravel(), nan=0, posinf=0, neginf=0)
    whole = len(flat) - len(flat) % _CHECKSUMS
    wide = complex if flat.dtype.kind == "c" else float
    return np.concatenate([flat[:whole].reshape(-1, _CHECKSUMS).sum(0, wide), flat[whole:].astype(wide)])


def _agree(a: Array, b: Array) -> bool:
    rounding = 1e-5 * np.max(abs(b), where=np.isfinite(b), initial=0)
    return bool(a.shape == b.shape and np.allclose(a, b, rtol=0, atol=rounding, equal_nan=True))


def checkpoint(f: Callable[..., R], *args: Any) -> R:
    """`f(*args)`, without keeping its intermediate values: the backward pass runs it again.

    The second run sees all tensors as the first did, draws the same numbers from `mg.random`, and its writes
    are discarded. Under `jit` and `vmap`, `f` is simply called.
    """
    if is_transformed() or not RECORDING.get():
        return f(*args)
    kept = pytree.map_leaves(lambda x: x.copy() if isinstance(x, np.ndarray) else x, args, opens=pytree.never)
    segment = _Segment(TRACE.get())
    result: R
    with closing(segment):
        result, nodes = in_turn(segment.run, f, args)
        recompute = _Recompute(f, kept, segment, nodes)
    for node in nodes:
        node.inputs, node.out = recompute, None
    return result
