"""Loss scaling, which keeps small gradients from underflowing in float16."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from ..autograd.modes import holding, no_grad
from ..autograd.trace import TRACE, Trace
from ..core import dtypes, pytree
from ..ops.elementwise.arithmetic import maximum
from ..ops.elementwise.family import where
from ..ops.elementwise.logic import isfinite
from ..tensors.non_finite import check_non_finite
from ..tensors.tensor import Tensor, wrap
from ..tensors.transactions import Transaction
from .builtin import Builtin
from .optimizer import Optimizer

T = TypeVar("T")
_SETTINGS = ("growth_factor", "backoff_factor", "growth_interval")
_LEAST_SCALE = 2.0**-126  # below this its reciprocal overflows, and unscaling would make gradients NaN


def _undone_if(condition: Tensor, action: Callable[[], T], trace: Trace) -> T:
    """Call `action` so that the trace also holds for runs in which `condition` is true and it has no effect."""
    with holding(TRACE, transaction := Transaction(trace)):
        result = action()
    with no_grad():
        for tensor, held in transaction.held.items():
            if held.written:
                tensor._rebind(where(condition, wrap(held.placeholder), tensor))
    transaction.close()
    return result


def _check_settings(scale: float, growth_factor: float, backoff_factor: float, growth_interval: int) -> None:
    if not (0 < scale < np.inf and growth_factor > 1 and 0 < backoff_factor < 1 and growth_interval >= 1):
        raise ValueError(
            "GradScaler needs a positive scale, a growth_factor above 1, a backoff_factor between 0 and 1 and a "
            f"growth_interval of at least 1, not {scale}, {growth_factor}, {backoff_factor} and {growth_interval}"
        )


class GradScaler:
    """Dynamic loss scaling: the scale grows until gradients overflow, and the steps in which they do are skipped.

    One scaler serves every device, whatever `device` says. With `enabled=False`, `step` just steps.

    >>> w = nn.Parameter([1.0])
    >>> optimizer, scaler = mg.optim.SGD([w], lr=0.25), mg.optim.GradScaler()
    >>> for _ in range(2):  # the first gradient is too large for float16
    ...     optimizer.zero_grad()
    ...     with mg.autocast(mg.float16):
    ...         loss = w @ mg.ones(1)
    ...     scaler.scale(loss).backward()
    ...     scaler.step(optimizer)
    ...     scaler.update()
    >>> w.item(), scaler.get_scale()
    (0.75, 32768.0)
    """

    def __init__(
        self,
        device: str | None = None,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if not isinstance(device, str | None):
            raise TypeError(f"GradScaler takes a device first, not {device!r}; write init_scale={device!r}")
        _check_settings(init_scale, growth_factor, backoff_factor, growth_interval)
        self._settings = float(growth_factor), float(backoff_factor), int(growth_interval)
        self._enabled = enabled
        self._scale = Tensor(init_scale, dtypes.default_float())
        self._growth_tracker = Tensor(0)  # steps since the scale last changed
        # Since the last `update`: whose gradients are unscaled, and whether they overflowed; and who has stepped.
        self._overflows: dict[Optimizer, Tensor] = {}
        self._stepped: list[Optimizer] = []

    def scale(self, outputs: T) -> T:
        """A loss, or a list or tuple of them, times the scale."""
        scaled: T = pytree.map_leaves(self._scaled, outputs) if self._enabled else outputs
        return scaled

    def _scaled(self, loss: Tensor) -> Tensor:
        if not isinstance(loss, Tensor):
            raise TypeError(f"GradScaler scales tensors, not a {type(loss).__name__}")
        return loss * self._scale

    def unscale_(self, optimizer: Optimizer) -> None:
        """Divide the optimizer's gradients by the scale, to clip or inspect them. Otherwise `step` does it."""
        if not self._enabled:
            return
        if optimizer in self._overflows:
            raise RuntimeError("GradScaler: this optimizer's gradients have been unscaled since the last update()")
        grads = [param.grad for param in optimizer._parameters() if param.grad is not None]
        if any(grad.dtype == np.float16 for grad in grads):
            raise ValueError("GradScaler: float16 gradients would vanish again; keep the parameters in float32")
        with no_grad():
            self._overflows[optimizer] = check_non_finite(grads, 1 / self._scale).to("cpu")

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """`optimizer.step()` on the unscaled gradients, unless one of them is inf or NaN."""
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if "closure" in kwargs or any(map(callable, args)):
            raise RuntimeError("GradScaler cannot unscale the gradients of a closure; call backward() before step()")
        if optimizer in self._stepped:
            raise RuntimeError("GradScaler: this optimizer has stepped since the last update()")
        if optimizer not in self._overflows:
            self.unscale_(optimizer)
        self._stepped.append(optimizer)
        overflow, trace = self._overflows[optimizer], TRACE.get()
        is_plain = type(optimizer).step is Builtin.step and isinstance(optimizer, Builtin) and optimizer._prepare_step()
        if trace and is_plain:
            return _undone_if(overflow, optimizer.step, trace)
        return None if overflow else optimizer.step(*args, **kwargs)

    @no_grad()
    def update(self, new_scale: float | Tensor | None = None) -> None:
        """End an iteration: lower the scale after an overflow, and raise it after `growth_interval` without one."""
        if not self._enabled:
            return
        if new_scale is not None:
            self._scale[...] = new_scale.reshape(()).to("cpu") if isinstance(new_scale, Tensor) else new_scale
        elif not self._overflows:
            raise RuntimeError("GradScaler: update() needs a step() or unscale_() before it")
        else:
            growth, backoff, interval = self._settings
            count, grown = self._growth_tracker + 1, self._scale * growth
            scale, is_due = self._scale, count >= interval
            scale, count = where(is_due & isfinite(grown), grown, scale), where(is_due, 0, count)
            for overflow in self._overflows.values():
                scale, count = where(overflow, self._scale * backoff, scale), where(overflow, 0, count)
            self._scale._rebind(maximum(scale, _LEAST_SCALE))
            self._growth_tracker._rebind(count)
        self._overflows.clear()
        self._stepped.clear()

    def get_scale(self) -> float:
        """The current scale, or 1 if scaling is off."""
        return float(self._scale.item()) if self._enabled else 1.0

    def is_enabled(self) -> bool:
        """Whether scaling is on."""
        return self._enabled

    def state_dict(self) -> dict[str, Any]:
        """The scale and the settings, in PyTorch's layout. Empty if scaling is off."""
        state = {"scale": self.get_scale(), **dict(zip(_SETTINGS, self._settings))}
        return {**state, "_growth_tracker": self._growth_tracker.item()} if self._enabled else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from a `state_dict()`. If it does not fit, nothing changes."""
        if not self._enabled:
            return
        if missing := [key for key in self.state_dict() if key not in state_dict]:
            raise ValueError(f"GradScaler: the state dict lacks {missing}; was scaling off when it was saved?")
        scale, growth, backoff, interval = (float(state_dict[key]) for key in ("scale", *_SETTINGS))
        scale = scale or _LEAST_SCALE  # a long run of overflows takes PyTorch's to 0
        _check_settings(scale, growth, backoff, int(interval))
        self._growth_tracker[...] = int(state_dict["_growth_tracker"])
        self._scale[...], self._settings = scale, (growth, backoff, int(interval))
