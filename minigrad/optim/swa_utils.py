"""Averages of a model's weights over training: stochastic weight averaging (SWA) and the exponential moving average.

>>> model = nn.Linear(2, 1)
>>> ema = mg.optim.swa_utils.AveragedModel(model, multi_avg_fn=mg.optim.swa_utils.get_ema_multi_avg_fn(0.99))
>>> ema.update_parameters(model)
>>> ema.n_averaged
Tensor(1)
"""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeAlias

from ..autograd.modes import no_grad
from ..core import dtypes
from ..nn.module import Module
from ..nn.normalization import _BatchNorm
from ..tensors.creation import zeros
from ..tensors.tensor import Tensor
from ..transforms.control.flow import cond
from .optimizer import Optimizer
from .scheduler import LRScheduler

__all__ = ["AveragedModel", "SWALR", "update_bn"]
__all__ += ["get_ema_avg_fn", "get_ema_multi_avg_fn", "get_swa_avg_fn", "get_swa_multi_avg_fn"]

Average: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]
MultiAverage: TypeAlias = Callable[[Sequence[Tensor], Sequence[Tensor], Tensor], None]


def _running_mean(average: Tensor, current: Tensor, count: Tensor) -> Tensor:
    return average + (current - average) / (count + 1)


def _moving_average(decay: float, average: Tensor, current: Tensor, count: Tensor) -> Tensor:
    return average + (current - average) * (1 - decay)


@no_grad()
def _update_each(function: Average, averages: Sequence[Tensor], currents: Sequence[Tensor], count: Tensor) -> None:
    for average, current in zip(averages, currents, strict=True):
        average[...] = function(average, current, count)


def get_swa_avg_fn() -> Average:
    """The `avg_fn` that gives all updates the same weight, which is the default."""
    return _running_mean


def get_ema_avg_fn(decay: float = 0.999) -> Average:
    """The `avg_fn` of an exponential moving average, which keeps `decay` of the average at each update."""
    if not 0 <= decay <= 1:
        raise ValueError(f"the decay of a moving average must be from 0 to 1, not {decay}")
    return partial(_moving_average, decay)


def get_swa_multi_avg_fn() -> MultiAverage:
    """`get_swa_avg_fn` as a `multi_avg_fn`."""
    return partial(_update_each, get_swa_avg_fn())


def get_ema_multi_avg_fn(decay: float = 0.999) -> MultiAverage:
    """`get_ema_avg_fn` as a `multi_avg_fn`."""
    return partial(_update_each, get_ema_avg_fn(decay))


class AveragedModel(Module):
    """A copy of `model`, as `module`, whose parameters are an average. A 16-bit model is averaged in float32.

    `avg_fn(average, current, count)` gives the next average of one tensor; `multi_avg_fn` takes lists, and writes to
    the first. Buffers are copied; with `use_buffers`, those of floats are averaged.
    """

    n_averaged: Tensor

    def __init__(
        self,
        model: Module,
        device: str | None = None,
        avg_fn: Average | None = None,
        multi_avg_fn: MultiAverage | None = None,
        use_buffers: bool = False,
    ) -> None:
        super().__init__()
        if avg_fn is not None and multi_avg_fn is not None:
            raise ValueError("AveragedModel: give avg_fn or multi_avg_fn, not both")
        self.module = copy.deepcopy(model).to(device)
        self.module.zero_grad()
        if any(each.dtype.itemsize == 2 for each in self.module.parameters()):  # which would lose each small update
            self.module.astype(dtypes.float32)
        self.register_buffer("n_averaged", zeros((), dtypes.int64, device=device))
        self.avg_fn, self.multi_avg_fn, self.use_buffers = avg_fn, multi_avg_fn, use_buffers

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @no_grad()
    def update_parameters(self, model: Module) -> None:
        """Take the present state of `model` into the average. The first call copies it."""
        own, given = ([*each.parameters(), *each.buffers()] for each in (self.module, model))
        if [x.shape for x in own] != [x.shape for x in given]:
            raise ValueError("update_parameters: this model's tensors differ in number or shape from the average's")
        buffers = set() if self.use_buffers else set(self.module.buffers())
        states = {x: y.detach().to(x.device).astype(x.dtype) for x, y in zip(own, given)}
        averages = [x for x in own if x not in buffers and dtypes.is_differentiable(x.dtype)]
        currents = [states.pop(x) for x in averages]
        update = self.multi_avg_fn or partial(_update_each, self.avg_fn or _running_mean)
        cond(self.n_averaged == 0, _copy_each, update, averages, currents, self.n_averaged)
        _copy_each(list(states), list(states.values()))
        self.n_averaged += 1


def _copy_each(targets: Sequence[Tensor], values: Sequence[Tensor], count: Tensor | None = None) -> None:
    for target, value in zip(targets, values):
        target[...] = value


@no_grad()
def update_bn(loader: Iterable[Any], model: Module, device: str | None = None) -> None:
    """Estimate the statistics of the batch norms anew, in one pass. Of a batch that is a tuple, the first is input."""
    momenta = {module: module.momentum for module in model.modules() if isinstance(module, _BatchNorm)}
    if not momenta:
        return
    modes = {module: module.training for module in model.modules()}
    try:
        for norm in momenta:
            norm.reset_running_stats()
            norm.momentum = None
        model.train()
        for batch in loader:
            x = batch[0] if isinstance(batch, list | tuple) else batch
            model(x if device is None else x.to(device))
    finally:
        for norm, momentum in momenta.items():
            norm.momentum = momentum
        for module, mode in modes.items():
            module.training = mode


class SWALR(LRScheduler):
    """Takes the rate to `swa_lr` in `anneal_epochs`, along half a cosine or a line, and holds it there."""

    _is_relative = True

    def __init__(
        self,
        optimizer: Optimizer,
        swa_lr: float | list[float],
        anneal_epochs: int = 10,
        anneal_strategy: str = "cos",
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        self._require(anneal_strategy in ("cos", "linear"), f"anneal_strategy is cos or linear, not {anneal_strategy}")
        self._require(anneal_epochs >= 0, f"anneal_epochs cannot be negative, but is {anneal_epochs}")
        for group, rate in zip(optimizer.param_groups, self._for_each_group("swa_lr", swa_lr)):
            group["swa_lr"] = rate
        self.anneal_epochs, self._anneal_strategy = anneal_epochs, anneal_strategy
        super().__init__(optimizer, last_epoch)

    def _left(self, epoch: float) -> float:
        """The share of the way to `swa_lr` that is still to go."""
        progress = min(max(epoch, 0) / self.anneal_epochs, 1) if self.anneal_epochs else 1
        return (1 + math.cos(math.pi * progress)) / 2 if self._anneal_strategy == "cos" else 1 - progress

    def _toward_the_end(self, rates: list[float], share: float) -> list[float]:
        ends = [group["swa_lr"] for group in self.optimizer.param_groups]
        return [end + (rate - end) * share for rate, end in zip(rates, ends)]

    def get_lr(self) -> list[float]:
        now = self._left(self.last_epoch)
        return self._toward_the_end(self._rates(), now and now / self._left(self.last_epoch - 1))

    def _get_closed_form_lr(self) -> list[float]:
        return self._toward_the_end(self.base_lrs, self._left(self.last_epoch))
