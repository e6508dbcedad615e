"""Adam and AdamW."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from operator import is_
from typing import Any, ClassVar

import numpy as np

from ..core.devices import on_device
from ..core.op import Array
from ..ops.base.operands import as_type
from ..ops.elementwise.arithmetic import maximum
from ..ops.elementwise.family import where
from ..tensors.tensor import Tensor
from .builtin import Builtin, decayed_gradient
from .flat_buffers import BLOCK, FlatBuffers, in_blocks, involves_views
from .optimizer import Group, Params
from .precision import NOTING_OVERFLOW, OVERFLOWED, add_clipped_square, add_square, nonzero

# The moments of a dead unit decay into denormal numbers and stay there, which some CPUs are very slow on.
# Native code zeroes them at no cost; in NumPy, once in this many steps will do.
_FLUSH_EVERY = 32
_STATE = ("step", "exp_avg", "exp_avg_sq")


def flushed(moment: Array) -> Array:
    return where(abs(moment) < np.finfo(moment.dtype).tiny, 0, moment)


def _factors(numbers: Sequence[Any], step: Any, decoupled: bool, dtype: Any) -> list[Any]:
    """The scalars of one update, with bias correction, from Python floats or from tensors."""
    lr, beta1, beta2, eps, decay = numbers
    correction = (1 - beta2**step) ** 0.5
    rate = lr * correction / (1 - beta1**step)
    eps = nonzero(eps * correction, dtype)
    return [1 - lr * decay if decoupled else decay, beta1, 1 - beta1, beta2, 1 - beta2, eps, rate]


def _step_pack(pack: FlatBuffers, numbers: tuple[float, ...], decoupled: bool) -> None:
    params, steps, means, squares = pack.flats
    count = steps.item(0) + 1
    steps.fill(count)
    grads, factors = pack.gradient(), _factors(numbers, count, decoupled, params.dtype)
    if params.dtype.kind == "c":  # each part is a parameter
        params, grads, means, squares = (x.view(x.real.dtype) for x in (params, grads.ravel(), means, squares))
    if params.size <= BLOCK:
        _update_in_place(params, grads, means, squares, factors, decoupled)
    else:
        factors = [np.array(factor, params.dtype) for factor in factors]  # once, instead of in every pass
        for start in range(0, params.size, BLOCK):
            block = slice(start, start + BLOCK)
            _update_in_place(params[block], grads[block], means[block], squares[block], factors, decoupled)
    if count % _FLUSH_EVERY == 0:
        for moment in (means, squares):
            moment *= np.abs(moment) >= np.finfo(moment.dtype).tiny


def _update_in_place(
    param: Array, grad: Array, mean: Array, square: Array, factors: list[Any], decoupled: bool
) -> None:
    """`Adam._update` in place on arrays, with one temporary."""
    decay, beta1, rest1, beta2, rest2, eps, rate = factors
    if not decoupled:
        grad = grad + decay * param if decay else grad
    elif decay != 1:
        param *= decay
    work = square * beta2
    np.multiply(grad, rest2, square)
    square *= grad
    square += work
    if OVERFLOWED.get():
        square[...], grad = add_clipped_square(work, grad, rest2)
    np.multiply(grad, rest1, work)
    mean *= beta1
    mean += work
    np.sqrt(square, work)
    work += eps
    np.divide(mean, work, work)
    work *= rate
    param -= work


class WithMoments(Builtin):
    """An optimizer with two moving averages of the gradient, which decay by its `betas`."""

    _numbers: ClassVar[tuple[str, ...]] = ("lr", "betas", "eps", "weight_decay")
    _squares = ("exp_avg_sq", "max_exp_avg_sq")

    def _check_settings(self, group: Group) -> None:
        super()._check_settings(group)
        if np.shape(group["betas"]) != (2,) or max(group["betas"]) >= 1:
            raise ValueError(f"{type(self).__name__}: betas must be two numbers below 1, not {group['betas']}")

    def _numbers_of(self, group: Group) -> tuple[float, ...]:
        beta1, beta2 = group["betas"]
        return float(group["lr"]), float(beta1), float(beta2), *[float(group[name]) for name in self._numbers[2:]]

    def _state_names(self, group: Group) -> tuple[str, ...]:
        return _STATE


class Adam(WithMoments):
    """Adam (Kingma and Ba, 2015). `weight_decay` is added to the gradient, unless it is decoupled as in `AdamW`."""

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
        decoupled_weight_decay: bool = False,
        **switches: bool | None,
    ) -> None:
        numbers = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        flags = {"amsgrad": amsgrad, "maximize": maximize, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, numbers | flags, switches)
        # By group: the tensors that were packed, their flat buffers, and the parameters that are in none.
        self._packed: dict[int, tuple[list[Any], list[FlatBuffers], list[Tensor]]] = {}

    def _numbers_of(self, group: Group) -> tuple[float, ...]:
        beta1, beta2 = group["betas"]  # spelled out, as a tiny compiled step would notice a loop
        return float(group["lr"]), float(beta1), float(beta2), float(group["eps"]), float(group["weight_decay"])

    def _update_group(self, params: list[Tensor], group: Group, numbers: Array) -> None:
        if type(numbers) is not tuple or group["amsgrad"] or group["maximize"] or involves_views(params):
            self._packed.clear()
            super()._update_group(params, group, numbers)
            return
        members, packs, others = self._packed.get(id(group)) or self._pack_state(params, group)
        now = self._members(params)
        if len(now) != len(members) or not all(map(is_, now, members)) or not all(map(FlatBuffers.is_intact, packs)):
            _, packs, others = self._pack_state(params, group)
        for pack in packs:
            NOTING_OVERFLOW.copy().run(_step_pack, pack, numbers, group["decoupled_weight_decay"])
        if others:
            super()._update_group(others, group, numbers)

    def _members(self, params: list[Tensor]) -> list[Any]:
        return [*params, *chain.from_iterable(map(dict.values, map(self.state.__getitem__, params)))]

    def _pack_state(self, params: list[Tensor], group: Group) -> tuple[list[Any], list[FlatBuffers], list[Tensor]]:
        """Put the parameters of one type and step count in flat buffers, unless they are 16-bit or off the host."""
        alike: defaultdict[Any, list[Tensor]] = defaultdict(list)
        others: list[Tensor] = []
        for param in params:
            step, mean, _ = self._state_of(param, _STATE)
            fits = param.dtype == mean.dtype and not on_device(param._data)
            (alike[param.dtype, step.item()] if fits else others).append(param)
        packs = [
            FlatBuffers([run, *zip(*[self._state_of(param, _STATE) for param in run])])
            for same in alike.values()
            for run in in_blocks(same)
        ]
        self._packed[id(group)] = self._members(params), packs, others
        return self._packed[id(group)]

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_packed": {}}

    def _state_names(self, group: Group) -> tuple[str, ...]:
        return (*_STATE, "max_exp_avg_sq") if group["amsgrad"] else _STATE

    def _update(self, param: Tensor, weights: Tensor, grad: Tensor, group: Group, numbers: Array) -> Array:
        step, mean, square, *peak = self._state_of(param, self._state_names(group))
        step += 1
        decoupled = group["decoupled_weight_decay"]
        factors = _factors(numbers, step.item() if type(numbers) is tuple else step, decoupled, weights.dtype)
        decay, beta1, rest1, beta2, rest2, eps, rate = (as_type(factor, weights.dtype) for factor in factors)
        grad = decayed_gradient(weights, grad, group, 0 if decoupled else decay)
        weights = weights * decay if decoupled else weights
        new_square, grad = add_square(square * beta2, grad, rest2)
        new_mean = mean * beta1 + grad * rest1
        for highest in peak:
            highest._rebind(maximum(highest, new_square))
        direction = new_mean / ((peak[0] if peak else new_square).sqrt() + eps)
        mean._rebind(flushed(new_mean))
        square._rebind(flushed(new_square))
        return weights - direction * rate


class AdamW(Adam):
    """Adam whose weight decay shrinks the parameters directly (Loshchilov and Hutter, 2019)."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        **switches: bool | None,
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize, decoupled_weight_decay=True, **switches
        )

    def _loaded_group(self, own: Group, saved: Group) -> Group:
        return super()._loaded_group(own, saved) | {"decoupled_weight_decay": True}  # even if Adam saved it
