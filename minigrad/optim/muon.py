"""Muon: momentum, orthogonalized by Newton-Schulz iteration."""

import math

import numpy as np

from ..core.op import Array
from ..ops.base.operands import as_type, widen
from ..ops.elementwise.arithmetic import maximum
from ..ops.linalg.norms import vector_norm
from ..tensors.tensor import Tensor
from .builtin import Builtin
from .optimizer import Group, Params
from .precision import nonzero


def _orthogonalized(matrix: Tensor, steps: int, a: Array, b: Array, c: Array, eps: Array) -> Tensor:
    """The matrix with its singular values taken to about 1, by `steps` times `a s + b s**3 + c s**5`."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    x: Tensor = (matrix.T if is_tall else matrix) / maximum(vector_norm(matrix), eps)
    for _ in range(steps):
        gram = x @ x.T
        x = x * a + (gram * b + gram @ gram * c) @ x
    return x.T if is_tall else x


class Muon(Builtin):
    """Muon (Jordan and others, 2024), for the matrices of hidden layers. Give the other parameters to `AdamW`.

    The rate is scaled by `sqrt(max(1, rows / columns))`, or with `adjust_lr_fn="match_rms_adamw"` by
    `0.2 * sqrt(max(rows, columns))`.
    """

    _numbers = ("lr", "weight_decay", "momentum", "eps", "ns_coefficients")
    _signed = ("ns_coefficients",)
    _takes_complex = False

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        numbers = dict(zip(self._numbers, (lr, weight_decay, momentum, eps, ns_coefficients)))
        super().__init__(
            params, {**numbers, "nesterov": nesterov, "ns_steps": ns_steps, "adjust_lr_fn": adjust_lr_fn}, {}
        )

    def _check_settings(self, group: Group) -> None:
        super()._check_settings(group)
        if odd := [param.shape for param in group["params"] if param.ndim != 2]:
            raise ValueError(f"Muon updates only matrices, not a parameter of shape {odd[0]}; give that one to AdamW")
        if np.shape(group["ns_coefficients"]) != (3,) or not np.isfinite(group["ns_coefficients"]).all():
            raise ValueError(f"Muon: ns_coefficients must be three numbers, not {group['ns_coefficients']}")
        if group["ns_steps"] not in range(100):
            raise ValueError(f"Muon: ns_steps must be a whole number from 0 to 99, not {group['ns_steps']!r}")
        if (rule := group["adjust_lr_fn"]) not in (None, "original", "match_rms_adamw"):
            raise ValueError(f"Muon: adjust_lr_fn must be None, 'original' or 'match_rms_adamw', not {rule!r}")

    def _numbers_of(self, group: Group) -> tuple[float, ...]:
        return tuple(map(float, (*[group[name] for name in self._numbers[:-1]], *group["ns_coefficients"])))

    def _state_names(self, group: Group) -> tuple[str, ...]:
        return ("momentum_buffer",)

    def _update(self, param: Tensor, weights: Tensor, grad: Tensor, group: Group, numbers: Array) -> Array:
        lr, decay, momentum, eps, a, b, c = numbers
        rows, columns = weights.shape
        is_matched = group["adjust_lr_fn"] == "match_rms_adamw"
        gain = 0.2 * math.sqrt(max(rows, columns)) if is_matched else math.sqrt(max(1, rows / max(columns, 1)))
        factors = lr * gain, 1 - lr * decay, momentum, 1 - momentum, a, b, c, nonzero(eps, weights.dtype)
        rate, kept, momentum, rest, *iteration = (as_type(factor, weights.dtype) for factor in factors)
        [velocity], share = self._state_of(param, self._state_names(group)), widen(grad) * rest
        velocity._rebind(velocity * momentum + share)
        direction = velocity * momentum + share if group["nesterov"] else velocity
        return weights * kept - _orthogonalized(direction, int(group["ns_steps"]), *iteration) * rate
