"""Gradients of several tensors at once: computing them as results, and clearing `.grad`."""

from collections.abc import Iterable
from typing import Any

from ..autograd.trace import TRACE
from ..core import dtypes
from .creation import zeros_like
from .tensor import Tensor, differentiate, independent


def _as_tensors(role: str, given: Tensor | Iterable[Tensor]) -> list[Tensor]:
    tensors = list(given) if isinstance(given, Iterable) and not hasattr(given, "shape") else [given]
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"gradients: {role} must be tensors, not {type(tensor).__name__}")
    return tensors  # type: ignore[return-value]


def gradients(
    outputs: Tensor | Iterable[Tensor],
    inputs: Tensor | Iterable[Tensor],
    grads: Any = None,
    *,
    zeros: bool = False,
    retain_graph: bool | None = None,
    create_graph: bool = False,
) -> tuple[Tensor | None, ...]:
    """The gradient of the sum of `outputs`, weighted by `grads`, for each of `inputs`. `.grad` is untouched.

    An input that the outputs do not depend on differentiably gets `None`, or with `zeros`, if it is a
    float tensor, zeros. `retain_graph` and `create_graph` are as in `Tensor.backward`.

    >>> x, k = mg.tensor([1.0, 5.0, 3.0], requires_grad=True), mg.tensor(2)
    >>> mg.gradients(mg.topk(x, k).values.sum(), [x, k])
    (Tensor([0., 1., 1.]), None)
    """
    results, sources = _as_tensors("outputs", outputs), _as_tensors("inputs", inputs)
    if grads is None:
        grads = [None] * len(results)
    elif not isinstance(grads, (list, tuple)) or (isinstance(outputs, Tensor) and not _holds_one_array(grads)):
        grads = [grads]
    if len(grads) != len(results):
        raise ValueError(f"gradients: there are {len(results)} outputs but {len(grads)} grads")
    if any(x._dual() and not x._edge for x in sources):
        raise TypeError("gradients: under jvp, call .requires_grad_() on an input first, or use mg.grad")
    found = differentiate(results, grads, {x._edge for x in sources if x._edge}, retain_graph, create_graph)

    def gradient_of(x: Tensor) -> Tensor | None:
        if x._edge in found:
            return independent(found[x._edge])  # an input may be given twice
        return zeros_like(x) if zeros and dtypes.is_differentiable(x.dtype) else None

    return tuple(map(gradient_of, sources))


def _holds_one_array(grads: Any) -> bool:
    """Whether `grads` is `[grad]`, as opposed to the elements of one gradient."""
    return len(grads) == 1 and (grads[0] is None or hasattr(grads[0], "shape"))


def clear_gradients(tensors: Iterable[Tensor], set_to_none: bool) -> None:
    if set_to_none and TRACE.get() is None:  # bypass the property, which every step would pay for
        for each in tensors:
            each._grad = None
        return
    for each in tensors:
        each.grad = None if set_to_none or each.grad is None else zeros_like(each)
