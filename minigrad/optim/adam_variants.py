"""Adam's relatives, which use the same two moments in other ways."""

from typing import Any

import numpy as np

from ..core.op import Array
from ..ops.base.operands import as_type
from ..ops.elementwise.arithmetic import maximum
from ..ops.elementwise.family import where
from ..tensors.tensor import Tensor, wrap
from .adam import WithMoments, flushed
from .builtin import decayed_gradient
from .optimizer import Group, Params
from .precision import add_square, nonzero


def _counted(step: Tensor, numbers: Array) -> Any:
    """Count a step. The count is a Python number if the hyperparameters are."""
    step += 1
    return step.item() if type(numbers) is tuple else step


class _Variant(WithMoments):
    def _advance(
        self, param: Tensor, weights: Tensor, grad: Tensor, group: Group, numbers: Array
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Update the moments. Gives the weights and the gradient after any weight decay, and both moments."""
        lr, beta1, beta2, _, decay, *_ = numbers
        if decoupled := group["decoupled_weight_decay"]:
            weights = weights * as_type(1 - lr * decay, weights.dtype)
        decay, beta1, rest1, beta2, rest2 = (
            as_type(number, weights.dtype) for number in (decay, beta1, 1 - beta1, beta2, 1 - beta2)
        )
        mean, square = self._state_of(param, ("exp_avg", "exp_avg_sq"))
        grad = decayed_gradient(weights, grad, group, 0 if decoupled else decay)
        new_square, grad = add_square(square * beta2, grad, rest2)
        new_mean = mean * beta1 + grad * rest1
        mean._rebind(flushed(new_mean))
        square._rebind(flushed(new_square))
        return weights, grad, new_mean, new_square


class RAdam(_Variant):
    """Rectified Adam (Liu and others, 2020): plain momentum, until the second moment has seen enough gradients."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
        **switches: bool | None,
    ) -> None:
        numbers = dict(zip(self._numbers, (lr, betas, eps, weight_decay)))
        super().__init__(
            params, {**numbers, "decoupled_weight_decay": decoupled_weight_decay, "maximize": maximize}, switches
        )

    def _update(self, param: Tensor, weights: Tensor, grad: Tensor, group: Group, numbers: Array) -> Array:
        lr, beta1, beta2, eps, _ = numbers
        step = _counted(self._state_of(param, ("step",))[0], numbers)
        weights, _, mean, square = self._advance(param, weights, grad, group, numbers)
        rate, correction, longest = lr / (1 - beta1**step), 1 - beta2**step, 2 / (1 - beta2) - 1
        length = longest - 2 * step * beta2**step / correction  # of the simple moving average that it resembles
        now, limit = np.maximum(length, 5), np.maximum(longest, 5)
        rectifier = ((now - 4) * (now - 2) * limit / ((limit - 4) * (limit - 2) * now) * correction) ** 0.5
        factors = rate * (length <= 5), rate * rectifier * (length > 5), nonzero(eps, weights.dtype)
        plain, adaptive, eps = (as_type(factor, weights.dtype) for factor in factors)
        return weights - (mean * plain + mean * adaptive / (square.sqrt() + eps))


class NAdam(_Variant):
    """Adam with Nesterov momentum (Dozat, 2016), which rises to the first beta at a pace set by `momentum_decay`."""

    _numbers = (*WithMoments._numbers, "momentum_decay")

    def __init__(
        self,
        params: Params,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
        **switches: bool | None,
    ) -> None:
        numbers = dict(zip(self._numbers, (lr, betas, eps, weight_decay, momentum_decay)))
        super().__init__(
            params, {**numbers, "decoupled_weight_decay": decoupled_weight_decay, "maximize": maximize}, switches
        )

    def _state_names(self, group: Group) -> tuple[str, ...]:
        return "step", "mu_product", "exp_avg", "exp_avg_sq"

    def _new_state(self, param: Tensor, name: str) -> Tensor:
        return wrap(np.ones(())) if name == "mu_product" else super()._new_state(param, name)

    def _update(self, param: Tensor, weights: Tensor, grad: Tensor, group: Group, numbers: Array) -> Array:
        lr, beta1, beta2, eps, _, pace = numbers
        count, momenta = self._state_of(param, ("step", "mu_product"))
        step = _counted(count, numbers)
        weights, grad, mean, square = self._advance(param, weights, grad, group, numbers)
        now, then = (beta1 * (1 - 0.96 ** (each * pace) / 2) for each in (step, step + 1))
        momenta *= now
        product, root = momenta.item() if type(numbers) is tuple else momenta, (1 - beta2**step) ** 0.5
        factors = (1 - now) / (1 - product), then / (1 - product * then), nonzero(eps * root, weights.dtype), lr * root
        of_grad, of_mean, eps, rate = (as_type(factor, weights.dtype) for factor in factors)
        return weights - (grad * of_grad + mean * of_mean) / (square.sqrt() + eps) * rate


class Adamax(WithMoments):
    """Adam that divides by a decaying maximum of the gradient's magnitude (Kingma and Ba, 2015)."""

    def __init__(
        self,
        params: Params,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        **switches: bool | None,
    ) -> None:
        numbers = dict(zip(self._numbers, (lr, betas, eps, weight_decay)))
        super().__init__(params, {**numbers, "maximize": maximize}, switches)

    def _state_names(self, group: Group) -> tuple[str, ...]:
        return "step", "exp_avg", "exp_inf"

    def _update(self, param: Tensor, weights: Tensor, grad: Tensor, group: Group, numbers: Array) -> Array:
        lr, beta1, beta2, eps, decay = numbers
        step, mean, peak = self._state_of(param, self._state_names(group))
        factors = lr / (1 - beta1 ** _counted(step, numbers)), beta1, 1 - beta1, beta2, nonzero(eps, weights.dtype)
        rate, beta1, rest1, beta2, eps, decay = (as_type(factor, weights.dtype) for factor in (*factors, decay))
        grad = decayed_gradient(weights, grad, group, decay)
        mean._rebind(flushed(mean * beta1 + grad * rest1))
        peak._rebind(maximum(peak * beta2, abs(grad) + eps))
        return weights - mean / peak * rate


class SparseAdam(WithMoments):
    """Adam for embeddings: a row whose gradient is all zeros keeps its weights and its moments."""

    _numbers = ("lr", "betas", "eps")
    _takes_complex = False

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "maximize": maximize}, {})

    def _update(self, param: Tensor, weights: Tensor, grad: Tensor, group: Group, numbers: Array) -> Array:
        lr, beta1, beta2, eps = numbers
        count, mean, square = self._state_of(param, self._state_names(group))
        step = _counted(count, numbers)
        factors = lr * (1 - beta2**step) ** 0.5 / (1 - beta1**step), beta1, 1 - beta1, beta2, 1 - beta2
        rate, beta1, rest1, beta2, rest2, eps = (as_type(factor, weights.dtype) for factor in (*factors, eps))
        is_used = (grad != 0).any(tuple(range(1, grad.ndim)), keepdims=True)
        new_square, grad = add_square(square * beta2, decayed_gradient(weights, grad, group, 0), rest2)
        mean._rebind(where(is_used, mean * beta1 + grad * rest1, mean))
        square._rebind(where(is_used, new_square, square))
        return where(is_used, weights - mean / (square.sqrt() + nonzero(eps, weights.dtype)) * rate, weights)
