"""Adagrad, RMSprop and Adadelta, which scale each gradient by its accumulated squares."""

from ..core.op import Array
from ..ops.base.operands import as_type, cast
from ..ops.elementwise.arithmetic import maximum
from ..tensors.tensor import Tensor
from .builtin import Builtin, decayed_gradient
from .optimizer import Group, Params
from .precision import add_square, nonzero


class Adagrad(Builtin):
    """Adagrad (Duchi, Hazan and Singer, 2011): divides by the root of the sum of all squared gradients."""

    _numbers = ("lr", "lr_decay", "weight_decay", "initial_accumulator_value", "eps")
    _squares = ("sum",)

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
        **switches: bool | None,
    ) -> None:
        numbers = dict(zip(self._numbers, (lr, lr_decay, weight_decay, initial_accumulator_value, eps)))
        super().__init__(params, {**numbers, "maximize": maximize}, switches)

    def _numbers_of(self, group: Group) -> tuple[float, ...]:
        return float(group["lr"]), float(group["lr_decay"]), float(group["weight_decay"]), float(group["eps"])

    def _state_names(self, group: Group) -> tuple[str, ...]:
        return "step", "sum"

    def _make_state(self, params: list[Tensor], group: Group) -> None:
        fresh = [param for param in params if "sum" not in self.state[param]]
        super()._make_state(params, group)
        for param in fresh:
            one = 1 + 1j if param.dtype.kind == "c" else 1
            self.state[param]["sum"] += group["initial_accumulator_value"] * one

    def _update(self, param: Tensor, weights: Tensor, grad: Tensor, group: Group, numbers: Array) -> Array:
        self._make_state([param], group)
        step, total = self._state_of(param, self._state_names(group))
        lr, lr_decay, decay, eps = numbers
        lr = lr / (1 + lr_decay * (step.item() if type(numbers) is tuple else step))
        lr, decay, eps = (as_type(number, weights.dtype) for number in (lr, decay, eps))
        grad = decayed_gradient(weights, grad, group, decay)
        step += 1
        new_total, grad = add_square(total, grad)
        total._rebind(new_total)
        return weights - lr * grad / (total.sqrt() + nonzero(eps, weights.dtype))


class RMSprop(Builtin):
    """RMSprop: divides by the root of a moving average of squared gradients; if `centered`, of their variance."""

    _numbers = ("lr", "alpha", "eps", "weight_decay", "momentum")
    _squares = ("square_avg",)

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        maximize: bool = False,
        **switches: bool | None,
    ) -> None:
        numbers = dict(zip(self._numbers, (lr, alpha, eps, weight_decay, momentum)))
        super().__init__(params, {**numbers, "centered": centered, "maximize": maximize}, switches)

    def _check_settings(self, group: Group) -> None:
        super()._check_settings(group)
        if group["alpha"] > 1:
            raise ValueError(f"RMSprop: alpha must be at most 1, not {group['alpha']}")

    def _numbers_of(self, group: Group) -> tuple[float, ...]:
        lr, alpha, eps, decay, momentum = (float(group[name]) for name in self._numbers)
        return lr, alpha, 1 - alpha, eps, decay, *([momentum] if momentum else [])  # its length varies as SGD's does

    def _state_names(self, group: Group) -> tuple[str, ...]:
        optional = {"grad_avg": group["centered"], "momentum_buffer": group["momentum"]}
        return "step", "square_avg", *filter(optional.get, optional)

    def _update(self, param: Tensor, weights: Tensor, grad: Tensor, group: Group, numbers: Array) -> Array:
        lr, alpha, rest, eps, decay, *momentum = numbers if type(numbers) is tuple else cast(numbers, weights.dtype)
        grad = decayed_gradient(weights, grad, group, decay)
        step, square = self._state_of(param, ("step", "square_avg"))
        step += 1
        new_square, grad = add_square(square * alpha, grad, rest)
        square._rebind(new_square)
        if group["centered"]:
            [mean] = self._state_of(param, ("grad_avg",))
            mean._rebind(mean * alpha + grad * rest)
            square = maximum(square - mean * mean, 0)  # rounding can make the variance of a steady gradient negative
        direction = grad / (square.sqrt() + nonzero(eps, weights.dtype))
        if momentum:
            [velocity] = self._state_of(param, ("momentum_buffer",))
            velocity._rebind(velocity * momentum[0] + direction)
            direction = velocity
        return weights - lr * direction


class Adadelta(Builtin):
    """Adadelta (Zeiler, 2012): RMSprop, times the root of a moving average of its own squared steps."""

    _numbers = ("lr", "rho", "eps", "weight_decay")
    _squares = ("square_avg",)

    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        **switches: bool | None,
    ) -> None:
        numbers = dict(zip(self._numbers, (lr, rho, eps, weight_decay)))
        super().__init__(params, {**numbers, "maximize": maximize}, switches)

    def _check_settings(self, group: Group) -> None:
        super()._check_settings(group)
        if group["rho"] > 1:
            raise ValueError(f"Adadelta: rho must be at most 1, not {group['rho']}")

    def _numbers_of(self, group: Group) -> tuple[float, ...]:
        lr, rho, eps, decay = (float(group[name]) for name in self._numbers)
        return lr, rho, 1 - rho, eps, decay

    def _state_names(self, group: Group) -> tuple[str, ...]:
        return "step", "square_avg", "acc_delta"

    def _update(self, param: Tensor, weights: Tensor, grad: Tensor, group: Group, numbers: Array) -> Array:
        lr, rho, rest, eps, decay = numbers if type(numbers) is tuple else cast(numbers, weights.dtype)
        step, square, moves = self._state_of(param, self._state_names(group))
        step += 1
        new_square, grad = add_square(square * rho, decayed_gradient(weights, grad, group, decay), rest)
        delta = grad / (new_square + nonzero(eps, weights.dtype)).sqrt() * (moves + eps).sqrt()
        square._rebind(new_square)
        moves._rebind(moves * rho + delta * delta * rest)
        return weights - lr * delta
