"""Gradient clipping, flattening a model's parameters into one vector, and reparametrized weights."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial, reduce
from itertools import accumulate
from typing import Any

from ...autograd.modes import no_grad
from ...autograd.trace import TRACE
from ...core import dtypes
from ...core.devices import DEVICE_ARRAYS
from ...core.op import Array
from ...core.sizes import lenient, same_shape
from ...ops.arrays.shape import concatenate
from ...ops.base.operands import cast, stack, widen
from ...ops.elementwise.arithmetic import add, clip, minimum, sqrt, square
from ...ops.elementwise.checks import Refuse
from ...ops.elementwise.logic import isfinite
from ...ops.linalg.norms import vector_norm
from ...tensors.creation import asarray, zeros
from ...tensors.tensor import Tensor
from . import parametrizations, parametrize, rnn
from .weight_norms import remove_spectral_norm, remove_weight_norm, spectral_norm, weight_norm

__all__ = ["rnn", "clip_grad_norm_", "clip_grad_value_", "parameters_to_vector", "vector_to_parameters"]
__all__ += ["weight_norm", "remove_weight_norm", "spectral_norm", "remove_spectral_norm"]
__all__ += ["parametrize", "parametrizations"]


def _listed(name: str, parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    if not isinstance(parameters, Iterable):
        raise TypeError(f"{name} takes tensors, such as model.parameters(), not a {type(parameters).__name__}")
    tensors = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    for each in tensors:
        if not isinstance(each, Tensor):
            raise TypeError(f"{name} takes tensors, such as model.parameters(), not a {type(each).__name__}")
    if not tensors and isinstance(parameters, Iterator):
        raise ValueError(
            f"{name} got an empty or used-up generator; call model.parameters() anew each time, or pass a list"
        )
    return tensors


def _gradients(name: str, parameters: Tensor | Iterable[Tensor], limit: Any) -> list[Tensor]:
    if isinstance(limit, int | float) and not limit >= 0:
        raise ValueError(f"{name}: the limit must be 0 or more, not {limit}")
    grads = [each.grad for each in _listed(name, parameters)]
    return list(dict.fromkeys(grad for grad in grads if grad is not None and lenient(grad.size)))


def _memoized(function: Callable[..., Any], settings: tuple[Any, ...], grads: list[Tensor], limit: Any) -> Any:
    """`function(*settings, grads, limit)`. A deferred call of `jit` goes through its many ops only once."""
    trace = TRACE.get()
    if not (trace and trace.gives_values and type(limit) in (int, float)) or DEVICE_ARRAYS:
        return function(*settings, grads, limit)
    limit = asarray(limit, dtypes.float64)  # an input, since it may vary
    return trace.memoized((function, *settings), [limit, *grads], partial(function, *settings, grads, limit))


def _beside(like: Tensor, x: Array) -> Array:
    """`x` on the device of `like`, since a model may lie on several."""
    return x.to(like.device) if DEVICE_ARRAYS else x


def _total_norm(grads: list[Tensor], order: float) -> Array:
    """The global norm of the gradients, in float64, which holds the square of any narrower float."""
    grads = [abs(grad) if grad.dtype.kind == "c" else grad for grad in grads]
    if order == 2 and TRACE.get() and all(grad.dtype.itemsize < 8 for grad in grads):
        # Compiled, this is one pass over each gradient, where a norm needs another to find a safe scale.
        return sqrt(reduce(add, [_beside(grads[0], square(cast(grad, dtypes.float64)).sum()) for grad in grads]))
    norms = [_beside(grads[0], vector_norm(cast(grad, dtypes.float64), ord=order)) for grad in grads]
    return vector_norm(stack(norms), ord=order)


@no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """Scale the gradients so that their norm, taken as one vector, is at most `max_norm`. Returns the norm before.

    >>> w = nn.Parameter([0.0, 0.0])
    >>> w.grad = mg.tensor([3e20, 4e20])
    >>> nn.utils.clip_grad_norm_(w, 1.0), mg.round(w.grad, 3)
    (Tensor(5.e+20), Tensor([0.6, 0.8]))
    """
    if not (grads := _gradients("clip_grad_norm_", parameters, max_norm)):
        return zeros(())
    if error_if_nonfinite:
        return _clip_norm(float(norm_type), True, grads, max_norm)
    total: Tensor = _memoized(_clip_norm, (float(norm_type), False), grads, max_norm)
    return total


def _clip_norm(order: float, error_if_nonfinite: bool, grads: list[Tensor], max_norm: Any) -> Tensor:
    total = _total_norm(grads, order)
    if error_if_nonfinite:
        message = "clip_grad_norm_: the norm of the gradients is {}, so they cannot be clipped"
        Refuse(message, "RuntimeError")(~isfinite(total), total)
    scale = minimum(max_norm / (total + 1e-6), 1)
    scales = {dtype: cast(scale, dtype) for dtype in dict.fromkeys(dtypes.widened(grad.dtype) for grad in grads)}
    for grad in grads:
        grad._update(_scaled, _beside(grad, scales[dtypes.widened(grad.dtype)]))
    return asarray(total, dtypes.real_type(reduce(dtypes.common, scales)))


def _scaled(grad: Array, scale: Array) -> Array:
    return widen(grad) * scale


@no_grad()
def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Limit each element of the gradients to the range from `-clip_value` to `clip_value`."""
    _memoized(_clip_values, (), _gradients("clip_grad_value_", parameters, clip_value), clip_value)


def _clip_values(grads: list[Tensor], bound: Any) -> None:
    for grad in grads:
        if grad.dtype.kind == "c":
            raise TypeError(f"clip_grad_value_: {grad.dtype} has no order; use clip_grad_norm_")
        own = cast(bound, grad.dtype) if isinstance(bound, Tensor) else bound
        grad._update(lambda x, limit: clip(x, -limit, limit), own)


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    """The elements of all parameters in one vector, differentiably."""
    return asarray(concatenate([each.ravel() for each in _listed("parameters_to_vector", parameters)]))


@no_grad()
def vector_to_parameters(vec: Any, parameters: Iterable[Tensor]) -> None:
    """Give the parameters the elements of `vec`, in the order of `parameters_to_vector`."""
    vec, tensors = asarray(vec), _listed("vector_to_parameters", parameters)
    starts = [0, *accumulate(each.size for each in tensors)]
    if not same_shape(vec.shape, (starts[-1],)):
        raise ValueError(
            f"vector_to_parameters: the parameters need a vector of shape ({starts[-1]},), not {vec.shape}"
        )
    for each, start in zip(tensors, starts):
        each[...] = vec[start : start + each.size].reshape(each.shape).to(each.device)
