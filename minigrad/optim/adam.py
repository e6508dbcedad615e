"""Adam."""

import math

import numpy as np

from ..autograd.tensor import Tensor
from ..op import Array, Fused, Spec
from ..ops.elementwise import where
from ..ops.operands import cast, widen
from .optimizer import Builtin, Group, Params

# The moments of a dead unit decay into denormal numbers and stay there, which some CPUs are very slow on.
# Native code zeroes them at no cost; in NumPy, once in this many steps will do.
_FLUSH_EVERY = 32


def _flushed(moment: Array) -> Array:
    return where(abs(moment) < np.finfo(moment.dtype).tiny, 0, moment)


class AdamUpdate(Fused):
    """From a parameter, its gradient, the numbers and the state, the next parameter and state.

    With `amsgrad`, the state ends with the highest second moment so far.
    """

    _differentiable = False

    def forward(
        self, param: Array, grad: Array, numbers: Array, step: Array, mean: Array, square: Array, *peak: Array
    ) -> tuple[Array, ...]:
        if not param.ndim or peak:  # NumPy has no in-place ops on the scalars that 0-d arrays turn into
            return tuple(map(np.asarray, self.decompose(param, grad, numbers, step, mean, square, *peak)))
        lr, beta1, beta2, eps, decay = numbers.tolist()
        count = int(step) + 1
        if decay:
            grad = grad + decay * param
        work = grad * (1 - beta1)
        mean = mean * beta1
        mean += work
        np.multiply(grad, 1 - beta2, work)
        work *= grad
        square = square * beta2
        square += work
        if count % _FLUSH_EVERY == 0:
            for moment in (mean, square):
                moment *= np.abs(moment) >= np.finfo(moment.dtype).tiny
        correction = math.sqrt(1 - beta2**count)
        np.sqrt(square, work)
        work += eps * correction
        np.divide(mean, work, work)
        work *= lr * correction / (1 - beta1**count)
        return np.subtract(param, work, work), np.array(count, step.dtype), mean, square

    def decompose(
        self, param: Array, grad: Array, numbers: Array, step: Array, mean: Array, square: Array, *peak: Array
    ) -> tuple[Array, ...]:
        def narrow(number: Array) -> Array:
            return cast(number, param.dtype)

        lr, beta1, beta2, eps, decay = numbers
        step = step + 1
        grad = grad + narrow(decay) * param
        mean = mean * narrow(beta1) + grad * narrow(1 - beta1)
        square = square * narrow(beta2) + grad * narrow(1 - beta2) * grad
        peak = tuple([np.maximum(old, square) for old in peak])
        correction = np.sqrt(1 - beta2**step)
        direction = mean / (np.sqrt(peak[0] if peak else square) + narrow(eps * correction))
        updated = param - direction * narrow(lr * correction / (1 - beta1**step))
        return updated, step, _flushed(mean), _flushed(square), *peak

    def infer(self, param: Spec, grad: Spec, numbers: Spec, *state: Spec) -> tuple[Spec, ...]:
        return tuple([Spec(x.shape, x.dtype) for x in (param, *state)])


_adam_update = AdamUpdate()
_STATE = ("step", "exp_avg", "exp_avg_sq")


class Adam(Builtin):
    """Adam (Kingma and Ba, 2015). `weight_decay` is added to the gradient."""

    _numbers = ("lr", "betas", "eps", "weight_decay")

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        numbers = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**numbers, "amsgrad": amsgrad, "maximize": maximize})

    def _check_settings(self, group: Group) -> None:
        super()._check_settings(group)
        if np.shape(group["betas"]) != (2,) or max(group["betas"]) >= 1:
            raise ValueError(f"Adam: betas must be two numbers below 1, not {group['betas']}")

    def _pack(self, group: Group) -> tuple[float, ...]:
        beta1, beta2 = group["betas"]
        return float(group["lr"]), beta1, beta2, group["eps"], group["weight_decay"]

    def _update(self, param: Tensor, grad: Tensor, group: Group, numbers: Array) -> None:
        state = self._state_of(param, (*_STATE, "max_exp_avg_sq") if group["amsgrad"] else _STATE)
        updated, *new_state = _adam_update(widen(param), widen(-grad if group["maximize"] else grad), numbers, *state)
        param._rebind(cast(updated, param.dtype))
        for tensor, value in zip(state, new_state):
            tensor._rebind(value)
