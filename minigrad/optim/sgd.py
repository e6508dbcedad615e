"""Stochastic gradient descent."""

from typing import Any

import numpy as np

from ..autograd.accumulator import is_sole_owner
from ..core.op import QUIET, Array
from ..ops.base.operands import cast
from ..tensors.tensor import Tensor
from .builtin import Builtin, decayed_gradient
from .flat_buffers import BLOCK, involves_views
from .optimizer import Group, Params


class SGD(Builtin):
    """Gradient descent, optionally with (Nesterov) momentum and weight decay."""

    _numbers = ("lr", "weight_decay", "momentum", "dampening")

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        **switches: bool | None,
    ) -> None:
        numbers = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, {**numbers, "nesterov": nesterov, "maximize": maximize}, switches)

    def _check_settings(self, group: Group) -> None:
        super()._check_settings(group)
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise ValueError("SGD: nesterov needs a momentum above 0 and no dampening")

    def _numbers_of(self, group: Group) -> tuple[float, ...]:
        # Shorter where there is less to do, which is how a compiled step notices that it needs other code.
        momentum = (float(group["momentum"]), 1 - float(group["dampening"])) if group["momentum"] else ()
        decay = (float(group["weight_decay"]),) if momentum or group["weight_decay"] else ()
        return float(group["lr"]), *decay, *momentum

    def _state_names(self, group: Group) -> tuple[str, ...]:
        return ("momentum_buffer",) if group["momentum"] else ()

    def _make_state(self, params: list[Tensor], group: Group) -> None:
        if not group["dampening"]:  # which the first step leaves out
            super()._make_state(params, group)

    def _update_group(self, params: list[Tensor], group: Group, numbers: Array) -> None:
        if type(numbers) is tuple and not (group["maximize"] or group["nesterov"] or involves_views(params)):
            params = [param for param in params if not QUIET.copy().run(self._update_in_place, param, *numbers)]
        super()._update_group(params, group, numbers)

    def _update_in_place(self, param: Any, lr: float, decay: float = 0, momentum: float = 0, share: float = 1) -> bool:
        """`_update` on arrays that nothing else can see, a block at a time. Tells whether they were such."""
        written: list[Any] = [param, self.state[param].get("momentum_buffer")] if momentum else [param]
        if not all(x is not None and is_sole_owner(x, "_data") and x.dtype.char in "fd" and x.ndim for x in written):
            return False
        weights, velocity, grad = param._data, written[-1]._data, param._grad._data
        if type(weights) is not np.ndarray or type(grad) is not np.ndarray or not weights.size:
            return False
        rows = max(BLOCK * len(weights) // weights.size, 1)
        for start in range(0, len(weights), rows):
            block = slice(start, start + rows)
            part, moving = weights[block], velocity[block]
            direction = grad[block] + decay * part if decay else grad[block]
            if momentum:
                moving *= momentum
                moving += direction if share == 1 else share * direction
            part -= lr * (moving if momentum else direction)
        return True

    def _update(self, param: Tensor, weights: Tensor, grad: Tensor, group: Group, numbers: Array) -> Array:
        lr, *others = numbers if type(numbers) is tuple else cast(numbers, weights.dtype)
        decay, *with_momentum = others or [0]
        direction = decayed_gradient(weights, grad, group, decay)
        if with_momentum:
            momentum, share = with_momentum
            state = self.state[param]
            if "momentum_buffer" in state:
                state["momentum_buffer"]._rebind(momentum * state["momentum_buffer"] + share * direction)
            else:
                state["momentum_buffer"] = Tensor(direction)
            velocity = state["momentum_buffer"]
            direction = direction + momentum * velocity if group["nesterov"] else velocity
        return weights - lr * direction
