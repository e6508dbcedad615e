"""`detect_anomaly`: raising at the first NaN or inf, in the forward or the backward pass."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ..autograd.modes import holding
from ..autograd.repeated_eigenvalues import RepeatAware
from ..autograd.tape import Edge, Mark, Node
from ..autograd.trace import TRACE, Trace
from ..core import dtypes, pytree
from ..core.contexts import context_variable
from ..core.cpython import frame_at
from ..core.errors import user_line
from ..core.op import Array, Op, Primitive, Spec
from ..ops.arrays.index import Patch
from ..ops.base.batching import Broadcasting
from ..ops.base.operands import Cast
from ..tensors.tensor import Tensor
from ..transforms.vmap_levels import unwrapped

_CALLS: WeakKeyDictionary[Node, str] = WeakKeyDictionary()  # the forward call that made each node, in words
# Within an op or a backward rule, only what comes out counts.
_WITHIN = context_variable("within", False)
_WRAPPERS = {"forward", "__call__", "functional_call", "<lambda>"}


@contextmanager
def detect_anomaly() -> Iterator[None]:
    """A context manager and decorator under which the first NaN or inf raises `FloatingPointError`.

    The error names the op and the line that called it, also when it arises in the backward pass. An inf
    that was handed in, such as a mask's, may be passed on. It holds for the current thread, and is slow.

    >>> with mg.detect_anomaly():
    ...     mg.sqrt(mg.tensor(0.0, requires_grad=True)).backward()
    Traceback (most recent call last):
    FloatingPointError: inf in the gradient from sqrt, called at ...
    """
    detector = _Detector(TRACE.get())
    detector.suspend("it calls mg.detect_anomaly")
    with holding(TRACE, detector):
        yield


class _Detector(Trace):
    is_observer = True

    def intercept(self, op: Op, inputs: Sequence[Array]) -> Any:
        if (result := super().intercept(op, inputs)) is not None or _WITHIN.get():
            return result
        with holding(_WITHIN, True), np.errstate(all="ignore"):
            result = op(*inputs)
        call = f"{_public_name(op)}, called at {user_line()}"
        for y in pytree.flatten(result)[0]:
            if y._edge:
                _CALLS[y._edge[0]] = call
            if _is_inexact(y):
                self.escape(y, "detect_anomaly")
                _check_result(op, inputs, y._data, call)
        return result

    def backward_class(self, usual: Any) -> Any:
        return _CheckedBackpropagation


class _CheckedBackpropagation(RepeatAware):
    """A backward pass that checks each gradient it accumulates, after the NaN of unused elements is masked."""

    _sender = "given to backward"

    def run(self, seeds: Sequence[tuple[Edge, Array]]) -> dict[Edge, Array]:
        with holding(_WITHIN, True):
            return super().run(seeds)

    def _apply_rule(self, node: Node, parents: Sequence[Edge | None], grads: list[Any], mark: Mark = None) -> None:
        self._sender = f"from {_call_of(node)}"
        super()._apply_rule(node, parents, grads, mark)

    def _accumulate(self, edge: Edge, like: Spec, gradient: Array) -> None:
        _check_gradient(gradient.values if type(gradient) is Patch else gradient, self._sender)
        super()._accumulate(edge, like, gradient)

    def _finalize(self, node: Node, grads: list[Any]) -> None:
        super()._finalize(node, grads)
        for grad in grads:
            _check_gradient(grad, f"of {_call_of(node)}, after summing its parts and calling its hooks")


def _call_of(node: Node) -> str:
    return _CALLS.get(node, f"{node.op._name}, called outside detect_anomaly") if node.op else "a leaf"


def _is_inexact(x: Any) -> bool:
    return isinstance(x, float) or (hasattr(x, "dtype") and dtypes.is_differentiable(x.dtype))


def _array(x: Any) -> Array:
    return unwrapped(x)._data if isinstance(x, Tensor) else x


def _check_gradient(gradient: Array, which: str) -> None:
    if gradient is not None and not np.isfinite(array := _array(gradient)).all():
        raise FloatingPointError(f"{'NaN' if np.isnan(array).any() else 'inf'} in the gradient {which}")


def _check_result(op: Op, inputs: Sequence[Any], out: Array, call: str) -> None:
    if np.isfinite(out).all():
        return
    given = [_array(x) for x in (*inputs, *vars(op).values()) if isinstance(x, float) or hasattr(x, "shape")]
    given = list(filter(_is_inexact, given))

    def handed_in(test: Any) -> Array:
        found = [test(x) if isinstance(op, Broadcasting) else bool(np.any(test(x))) for x in given]
        return reduce(np.logical_or, found, np.False_)

    nan, old_nan = np.isnan(out), handed_in(np.isnan)
    if (nan & ~old_nan).any():
        raise FloatingPointError(f"NaN in the result of {call}")
    if nan.any() and not (op._is_view or isinstance(op, Cast)):
        raise FloatingPointError(f"NaN in the result of {call}; it was already in an input")
    # Beyond elementwise ops the sign counts too: a mask's -inf may pass, but not the loss of +inf that it can cause.
    kinds = [np.isinf] if isinstance(op, Broadcasting) else [lambda x: x == np.inf, lambda x: x == -np.inf]
    if any((test(out) & ~handed_in(test)).any() for test in kinds):
        raise FloatingPointError(f"inf in the result of {call}")


def _public_name(op: Op) -> str:
    """The function that the user called, which may be made of several ops."""
    name = ""
    frame: FrameType | None = frame_at()
    while frame and (module := frame.f_globals.get("__name__", "")).startswith("minigrad."):
        if module.startswith(("minigrad.ops.", "minigrad.nn.")) and frame.f_code.co_name not in _WRAPPERS:
            name = frame.f_code.co_name
        frame = frame.f_back
    is_telling = isinstance(op, Primitive) and name not in ("", "function") and not name.startswith("_")
    return name if is_telling else op._name
