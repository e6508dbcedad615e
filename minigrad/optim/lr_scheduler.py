"""Schedules of the learning rate, with PyTorch's names, arguments and state.

>>> optimizer = mg.optim.SGD([nn.Parameter(0.0)], lr=1.0)
>>> scheduler = mg.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.5)
>>> for epoch in range(3):
...     optimizer.step()
...     scheduler.step()
>>> scheduler.get_last_lr()
[0.125]
"""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from inspect import signature
from itertools import pairwise
from types import FunctionType, MethodType
from typing import Any

from ..tensors.tensor import Tensor
from .optimizer import Group, Optimizer, plain
from .scheduler import LRScheduler, is_builtin

__all__ = [
    "LRScheduler",
    "StepLR",
    "MultiStepLR",
    "ExponentialLR",
    "ConstantLR",
    "LinearLR",
    "PolynomialLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "OneCycleLR",
    "CyclicLR",
    "ReduceLROnPlateau",
    "LambdaLR",
    "MultiplicativeLR",
    "SequentialLR",
    "ChainedScheduler",
]


class _Chainable(LRScheduler):
    """A scheduler that works from the current rates, so that the effects of several schedulers multiply."""

    _is_relative = True

    def _change(self) -> float:
        """The factor from the epoch before `last_epoch` to that one."""
        raise NotImplementedError

    def _total_change(self) -> float:
        """The factor from the start to `last_epoch`."""
        raise NotImplementedError

    def get_lr(self) -> list[float]:
        return [rate * self._change() for rate in self._rates()]

    def _get_closed_form_lr(self) -> list[float]:
        return [rate * self._total_change() for rate in self.base_lrs]


class StepLR(_Chainable):
    """Step decay: multiplies the rate by `gamma` every `step_size` epochs."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> None:
        self._require(step_size > 0, f"step_size must be positive, not {step_size}")
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def _change(self) -> float:
        return math.pow(self.gamma, self.last_epoch // self.step_size - max(self.last_epoch - 1, 0) // self.step_size)

    def _total_change(self) -> float:
        return math.pow(self.gamma, self.last_epoch // self.step_size)


class MultiStepLR(_Chainable):
    """Multiplies the rate by `gamma` at each of the epochs in `milestones`."""

    def __init__(
        self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        epochs = list(milestones)
        self._require(all(epoch == int(epoch) for epoch in epochs), f"milestones must be whole numbers, not {epochs}")
        self.milestones, self.gamma = dict(Counter(map(int, epochs))), gamma
        super().__init__(optimizer, last_epoch)

    def _change(self) -> float:
        return self.gamma ** self.milestones.get(self.last_epoch, 0)

    def _total_change(self) -> float:
        return math.pow(self.gamma, sum(count for epoch, count in self.milestones.items() if epoch <= self.last_epoch))


class ExponentialLR(_Chainable):
    """Multiplies the rate by `gamma` every epoch."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _change(self) -> float:
        return self.gamma if self.last_epoch else 1

    def _total_change(self) -> float:
        return math.pow(self.gamma, self.last_epoch)


class ConstantLR(_Chainable):
    """Holds the rate at `factor` times its value for the first `total_iters` epochs."""

    _held: Sequence[float] = ()  # the rates that a factor of 0 wiped out, where they are not `base_lrs`

    def __init__(self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5, last_epoch: int = -1) -> None:
        self._require(0 <= factor <= 1, f"factor must be between 0 and 1, not {factor}")
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _has_just_ended(self) -> bool:
        return bool(0 <= self.last_epoch - 1 < self.total_iters <= self.last_epoch)

    def get_lr(self) -> list[float]:
        if self.factor == 0 and self.last_epoch == 0:
            self._held = [rate or base for rate, base in zip(self._rates(), self.base_lrs)]
        elif self.factor == 0 and self._has_just_ended():
            held = self._held or self.base_lrs
            return [*held, *self._rates()[len(held) :]]  # a group that was added since was never held
        return super().get_lr()

    def _get_closed_form_lr(self) -> list[float]:
        self._held = ()  # a jump goes back to `base_lrs`
        return super()._get_closed_form_lr()

    def _rates_alone(self, ago: int = 0) -> list[float]:
        self._held = ()  # and so does a place in a chain
        return super()._rates_alone(ago)

    def _change(self) -> float:
        if self.last_epoch == 0:
            return self._total_change()
        return 1 / self.factor if self._has_just_ended() else 1

    def _total_change(self) -> float:
        return self.factor if self.last_epoch < self.total_iters else 1


class LinearLR(_Chainable):
    """Takes the rate from `start_factor` to `end_factor` times its value, in `total_iters` equal steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self._require(0 < start_factor <= 1, f"start_factor must be above 0 and at most 1, not {start_factor}")
        self._require(0 <= end_factor <= 1, f"end_factor must be between 0 and 1, not {end_factor}")
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor_at(self, epoch: float) -> float:
        return _line(self.start_factor, self.end_factor, epoch / self.total_iters if epoch < self.total_iters else 1)

    def _change(self) -> float:
        if self.last_epoch == 0:
            return self._total_change()
        if self.last_epoch - 1 >= self.total_iters:
            return 1
        return self._total_change() / self._factor_at(self.last_epoch - 1)

    def _total_change(self) -> float:
        return self._factor_at(self.last_epoch)


class PolynomialLR(_Chainable):
    """Lowers the rate to 0 in `total_iters` epochs, as a `power` of the share of them that is left."""

    def __init__(self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1) -> None:
        self._require(total_iters > 0, f"total_iters must be positive, not {total_iters}")
        self._require(power >= 0, f"power cannot be negative, but is {power}")
        self.total_iters, self.power = total_iters, power
        super().__init__(optimizer, last_epoch)

    def _left(self, epoch: float) -> float:
        return 1 - min(max(epoch, 0) / self.total_iters, 1)

    def _change(self) -> float:
        before = self._left(self.last_epoch - 1)
        return math.pow(self._left(self.last_epoch) / before, self.power) if before else 1

    def _total_change(self) -> float:
        return math.pow(self._left(self.last_epoch), self.power)


def _line(start: float, end: float, progress: float) -> float:
    return start + (end - start) * progress


def _cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


class CosineAnnealingLR(LRScheduler):
    """Lowers the rate to `eta_min` along half a cosine, over `T_max` epochs. After that it rises again."""

    _is_relative = True

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        self._require(T_max > 0, f"T_max must be positive, not {T_max}")
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if self.last_epoch == 0:
            return self._rates()
        before, now = (_cosine(1, 0, epoch / self.T_max) for epoch in (self.last_epoch - 1, self.last_epoch))
        if before == 0:  # at the bottom there is nothing left to scale
            return [rate + (base - self.eta_min) * now for rate, base in zip(self._rates(), self.base_lrs)]
        return [self.eta_min + (rate - self.eta_min) * now / before for rate in self._rates()]

    def _get_closed_form_lr(self) -> list[float]:
        return [_cosine(base, self.eta_min, self.last_epoch / self.T_max) for base in self.base_lrs]


class CosineAnnealingWarmRestarts(LRScheduler):
    """Cosine annealing that restarts after `T_0` epochs, each period `T_mult` times as long as the last."""

    def __init__(
        self, optimizer: Optimizer, T_0: int, T_mult: int = 1, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        for name, value in (("T_0", T_0), ("T_mult", T_mult)):
            self._require(value >= 1 and value == int(value), f"{name} must be a positive integer, not {value}")
        self.T_0, self.T_mult, self.eta_min = T_0, T_mult, eta_min
        self._locate(last_epoch)
        super().__init__(optimizer, last_epoch)

    def _locate(self, epoch: float) -> None:
        """Find `T_i`, the length of the period that `epoch` lies in, and `T_cur`, how far into it."""
        self.T_i, self.T_cur = self.T_0, epoch % self.T_0 if self.T_mult == 1 and epoch > 0 else epoch
        while self.T_cur >= self.T_i:
            self.T_i, self.T_cur = self.T_i * self.T_mult, self.T_cur - self.T_i

    def get_lr(self) -> list[float]:
        return [_cosine(base, self.eta_min, self.T_cur / self.T_i) for base in self.base_lrs]

    def step(self, epoch: float | None = None) -> None:
        """Set the rates of the next epoch, or of the one given, such as `epoch + batch / batches`."""
        epoch = self.last_epoch + 1 if epoch is None else epoch
        self._require(0 <= epoch < math.inf, f"the epoch must be finite and not negative, but is {epoch}")
        self._locate(epoch)
        super().step(math.floor(epoch))


class _WithMomenta(LRScheduler):
    """A scheduler that moves the momentum, or the first beta, against the rate."""

    cycle_momentum: bool

    def _momentum_levels(self, base_momentum: Any, max_momentum: Any) -> dict[str, list[float]]:
        defaults, kind = self.optimizer.defaults, type(self.optimizer).__name__
        has_momentum = "betas" in defaults or "momentum" in defaults
        self._require(has_momentum, f"{kind} has no momentum; pass cycle_momentum=False")
        given = {"max_momentum": max_momentum, "base_momentum": base_momentum}
        levels = {name: self._for_each_group(name, value) for name, value in given.items()}
        highest = max(map(max, levels.values()))
        self._require(highest < 1 or "betas" not in defaults, f"a beta must be below 1, not {highest}")
        return levels

    def _momenta(self) -> list[float]:
        raise NotImplementedError

    def _set_momenta(self) -> None:
        for group, momentum in zip(self.optimizer.param_groups, self._momenta() if self.cycle_momentum else ()):
            if "betas" in self.optimizer.defaults:
                group["betas"] = (momentum, *group["betas"][1:])
            else:
                group["momentum"] = momentum


class OneCycleLR(_WithMomenta):
    """Raises the rate to `max_lr` and lowers it far below its start, while the momentum does the opposite.

    Step it after every batch, `total_steps` or `epochs * steps_per_epoch` times. (Smith and Topin, 2017)
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | list[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | list[float] = 0.85,
        max_momentum: float | list[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        if total_steps is None:
            total_steps = max(epochs or 0, 0) * (steps_per_epoch or 0)
        self._require(total_steps > 0, "give a positive total_steps, or positive epochs and steps_per_epoch")
        self._require(0 <= pct_start <= 1, f"pct_start must be between 0 and 1, not {pct_start}")
        self._require(anneal_strategy in ("cos", "linear"), f"anneal_strategy is cos or linear, not {anneal_strategy}")
        self._require(div_factor > 0 and final_div_factor > 0, "div_factor and final_div_factor must be positive")
        self.total_steps, self._anneal_func_type, self.cycle_momentum = total_steps, anneal_strategy, cycle_momentum

        peaks = self._for_each_group("max_lr", max_lr)
        starts = [peak / div_factor for peak in peaks]
        levels = {"initial_lr": starts, "max_lr": peaks, "min_lr": [start / final_div_factor for start in starts]}
        if cycle_momentum:
            levels |= self._momentum_levels(base_momentum, max_momentum)
        if last_epoch == -1:
            for group, values in zip(optimizer.param_groups, zip(*levels.values())):
                group.update(zip(levels, values))

        # The step at which each phase ends, with the names of the rate and the momentum there.
        rise = pct_start * total_steps - 1
        corners = [(0.0, "initial_lr", "max_momentum"), (rise, "max_lr", "base_momentum")]
        if three_phase:
            corners.append((2 * rise, "initial_lr", "max_momentum"))
        corners.append((total_steps - 1, "min_lr", "max_momentum"))
        self._schedule_phases: list[dict[str, Any]] = [
            {"end_step": end[0], "start_lr": start[1], "end_lr": end[1]}
            | {"start_momentum": start[2], "end_momentum": end[2]}
            for start, end in pairwise(corners)
        ]
        super().__init__(optimizer, last_epoch)

    def _annealed(self, group: Group, setting: str) -> float:
        start = 0.0
        for phase in self._schedule_phases:
            if self.last_epoch <= phase["end_step"] or phase is self._schedule_phases[-1]:
                break
            start = phase["end_step"]
        progress = (self.last_epoch - start) / length if (length := phase["end_step"] - start) else 1
        curve = _cosine if self._anneal_func_type == "cos" else _line
        return curve(group[phase[f"start_{setting}"]], group[phase[f"end_{setting}"]], progress)

    def get_lr(self) -> list[float]:
        return [self._annealed(group, "lr") for group in self.optimizer.param_groups]

    def step(self, epoch: float | None = None) -> None:
        """Set the rates and momenta of the next batch, or of the one given."""
        number = self.last_epoch + 1 if epoch is None else epoch
        self._require(number <= self.total_steps, f"this is step {number}, but total_steps is {self.total_steps}")
        super().step(epoch)
        self._set_momenta()

    def _momenta(self) -> list[float]:
        return [self._annealed(group, "momentum") for group in self.optimizer.param_groups]


class CyclicLR(_WithMomenta):
    """Moves the rate from `base_lr` to `max_lr` and back, over and over, while the momentum does the opposite.

    Step it after every batch. Mode `"triangular2"` halves the height in each cycle, and `"exp_range"` multiplies it by
    `gamma` at each step. A `scale_fn` gives that factor instead, from the cycle or the step. (Smith, 2017)
    """

    def __init__(
        self,
        optimizer: Optimizer,
        base_lr: float | list[float],
        max_lr: float | list[float],
        step_size_up: int = 2000,
        step_size_down: int | None = None,
        mode: str = "triangular",
        gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: str = "cycle",
        cycle_momentum: bool = True,
        base_momentum: float | list[float] = 0.8,
        max_momentum: float | list[float] = 0.9,
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        up, down = step_size_up, step_size_up if step_size_down is None else step_size_down
        self._require(up > 0 and down >= 0, f"it needs steps up and 0 or more steps down, not {up} and {down}")
        modes = "triangular", "triangular2", "exp_range"
        self._require(scale_fn is not None or mode in modes, f"mode must be one of {modes}, not {mode!r}")
        self._require(scale_mode in ("cycle", "iterations"), f"scale_mode is cycle or iterations, not {scale_mode}")
        bases, self.max_lrs = self._for_each_group("base_lr", base_lr), self._for_each_group("max_lr", max_lr)
        self.total_size, self.step_ratio, self.mode, self.gamma = float(up + down), up / (up + down), mode, gamma
        self.scale_mode = scale_mode if scale_fn else "iterations" if mode == "exp_range" else "cycle"
        self._scale_fn_custom, self.cycle_momentum = scale_fn, cycle_momentum
        levels = self._momentum_levels(base_momentum, max_momentum) if cycle_momentum else {}
        if cycle_momentum:
            self.max_momentums, self.base_momentums = levels.values()
        if last_epoch == -1:
            for group, base, *momenta in zip(optimizer.param_groups, bases, *levels.values()):
                group.update(zip(levels, momenta), lr=base)
        super().__init__(optimizer, last_epoch)
        self.base_lrs = bases  # an earlier scheduler may have left another "initial_lr"
        self._set_rates(self.get_lr())

    def scale_fn(self, x: float) -> float:
        """The factor of the height in cycle `x`, from 1 on; or at step `x`."""
        if self._scale_fn_custom is not None:
            return self._scale_fn_custom(x)
        return math.pow(self.gamma, x) if self.mode == "exp_range" else 0.5 ** ((x - 1) * (self.mode == "triangular2"))

    def _height(self) -> float:
        done, phase = divmod(self.last_epoch / self.total_size, 1)
        height: float = phase / self.step_ratio if phase <= self.step_ratio else (1 - phase) / (1 - self.step_ratio)
        return height * self.scale_fn(int(done) + 1 if self.scale_mode == "cycle" else self.last_epoch)

    def get_lr(self) -> list[float]:
        height = self._height()
        return [_line(base, peak, height) for base, peak in zip(self.base_lrs, self.max_lrs)]

    def _momenta(self) -> list[float]:
        height = self._height()
        return [_line(peak, base, height) for peak, base in zip(self.max_momentums, self.base_momentums)]

    def step(self, epoch: float | None = None) -> None:
        """Set the rates and momenta of the next batch, or of the one given."""
        super().step(epoch)
        self._set_momenta()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"_scale_fn_custom": plain(_attributes(self._scale_fn_custom))}

    def _take_state(self, state: dict[str, Any]) -> None:
        super()._take_state(state | {"_scale_fn_custom": self._scale_fn_custom})
        if state["_scale_fn_custom"] and self._scale_fn_custom:
            vars(self._scale_fn_custom).update(state["_scale_fn_custom"])


def _attributes(function: object) -> dict[str, Any] | None:
    """What is saved of a function: nothing, unless it is a callable object."""
    return None if isinstance(function, FunctionType | MethodType) else getattr(function, "__dict__", None)


class ReduceLROnPlateau(LRScheduler):
    """Multiplies the rate by `factor` once a metric has not improved for more than `patience` epochs."""

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | list[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        self._attach(optimizer)
        self._require(0 <= factor < 1, f"factor must be at least 0 and below 1, not {factor}")
        self._require(mode in ("min", "max"), f"mode is min or max, not {mode}")
        self._require(threshold_mode in ("rel", "abs"), f"threshold_mode is rel or abs, not {threshold_mode}")
        self.mode, self.factor, self.patience, self.cooldown, self.eps = mode, factor, patience, cooldown, eps
        self.threshold, self.threshold_mode = threshold, threshold_mode
        self.min_lrs = self._for_each_group("min_lr", min_lr)
        self.default_min_lr = None if isinstance(min_lr, list | tuple) else min_lr  # for groups that are added later
        self.best = math.inf if mode == "min" else -math.inf
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0

    def _is_better(self, metric: float) -> bool:
        margin = -self.threshold if self.mode == "min" else self.threshold
        if self.threshold_mode == "abs" or math.isinf(self.best):
            bar = self.best + margin
        else:
            bar = self.best * (1 + margin if self.best >= 0 else 1 - margin)
        return metric < bar if self.mode == "min" else metric > bar

    def step(self, metrics: Any) -> None:  # type: ignore[override]
        """Note this epoch's metric, a number or a tensor of one element, and lower the rates if it is time."""
        metric = float(metrics.item() if isinstance(metrics, Tensor) else metrics)
        rates = self._rates()
        if len(rates) != len(self.min_lrs):
            min_lr = self.min_lrs if self.default_min_lr is None else self.default_min_lr
            self.min_lrs = self._for_each_group("min_lr", min_lr)
        self.last_epoch += 1
        self.num_bad_epochs += 1
        if self._is_better(metric):
            self.best, self.num_bad_epochs = metric, 0
        if self.cooldown_counter > 0:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            lowered = [max(rate * self.factor, least) for rate, least in zip(rates, self.min_lrs)]
            rates = [new if old - new > self.eps else old for old, new in zip(rates, lowered)]
        self._set_rates(rates)


class _WithFunctions(LRScheduler):
    """A scheduler with a function of the epoch for each group."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        self.lr_lambdas = self._for_each_group("lr_lambda", lr_lambda)
        super().__init__(optimizer, last_epoch)

    def _nested_state(self) -> dict[str, list[Any]]:
        return {"lr_lambdas": list(map(_attributes, self.lr_lambdas))}

    def _take_state(self, state: dict[str, Any]) -> None:
        super()._take_state(state)
        for function, attributes in zip(self.lr_lambdas, state["lr_lambdas"]):
            if attributes:
                vars(function).update(attributes)


class LambdaLR(_WithFunctions):
    """Sets the rate to its first value times `lr_lambda(epoch)`. There may be a function for each group."""

    def get_lr(self) -> list[float]:
        return [base * function(self.last_epoch) for base, function in zip(self.base_lrs, self.lr_lambdas)]


class MultiplicativeLR(_WithFunctions):
    """Multiplies the rate by `lr_lambda(epoch)` every epoch. There may be a function for each group."""

    _is_relative = True

    def get_lr(self) -> list[float]:
        if self._is_initial:
            return self._rates()
        return [rate * function(self.last_epoch) for rate, function in zip(self._rates(), self.lr_lambdas)]

    def _rates_alone(self, ago: int = 0) -> list[float]:
        epochs = range(1, int(self.last_epoch) - ago + 1)
        return [math.prod(map(function, epochs), start=base) for base, function in zip(self.base_lrs, self.lr_lambdas)]


class _Combination(LRScheduler):
    """A scheduler made of others."""

    def __init__(self, optimizer: Optimizer, schedulers: Sequence[LRScheduler]) -> None:
        self._attach(optimizer)
        for each in schedulers:
            self._require(not isinstance(each, ReduceLROnPlateau), "ReduceLROnPlateau needs a metric; step it yourself")
            self._require(each.optimizer is optimizer, f"its {type(each).__name__} belongs to another optimizer")
        self._schedulers = list(schedulers)
        if not optimizer._has_loaded_rates:
            self._found = min((each._found for each in schedulers if each._found), default=None)

    def _rates_found(self) -> list[float]:
        """The rates before the constructors of the inner schedulers changed them."""
        return self._found[1] if self._found else self._rates()

    def _running(self) -> list[LRScheduler]:
        return self._schedulers

    def _leaves(self) -> list[LRScheduler]:
        """The schedulers that are running, with combinations taken apart."""
        parts = (each._leaves() if isinstance(each, _Combination) else [each] for each in self._running())
        return [leaf for part in parts for leaf in part]

    def _reads_rates(self) -> bool:
        return all(each._reads_rates() for each in self._running())

    def _rates_alone(self, ago: int = 0) -> list[float]:
        return self._product([each._rates_alone(ago) for each in self._running()])

    def _product(self, own_lrs: list[list[float]]) -> list[float]:
        """The initial rates times the factor of each running scheduler, given the rates that each has alone."""
        rates = self._initial_rates()
        for each, own in zip(self._running(), own_lrs):
            bases = self._initial_rates() if isinstance(each, _Combination) else each.base_lrs
            rates = [rate / base * new if base else rate for rate, base, new in zip(rates, bases, own)]
        return rates

    def _rewind(self) -> None:
        """Put the inner schedulers back at their first epoch, whatever `last_epoch` they were built with."""
        for each in self._schedulers:
            if isinstance(each, _Combination):
                each._rewind()
            else:
                each.last_epoch, each._step_count = 0, 1

    def _start(self) -> None:
        for each in self._running():
            if not isinstance(each, _Combination):
                each.last_epoch -= 1  # to take its first step again
            each._start()

    def _restart(self) -> None:
        """Undo what the constructors of the inner schedulers did to the rates, and start those that run first."""
        self._set_rates(self._initial_rates())
        self._start()
        self._last_lr = self._rates()

    def _nested_state(self) -> dict[str, list[Any]]:
        return {"_schedulers": [each.state_dict() for each in self._schedulers]}

    def _check_state(self, state: dict[str, Any]) -> None:
        super()._check_state(state)
        for each, own in zip(self._schedulers, state["_schedulers"]):
            each._check_state(own)

    def _take_state(self, state: dict[str, Any]) -> None:
        super()._take_state(state)
        for each, own in zip(self._schedulers, state["_schedulers"]):
            each._take_state(own)

    def _set_momenta(self) -> None:
        for each in self._running():
            each._set_momenta()


class SequentialLR(_Combination):
    """Runs `schedulers` one after another. At each of the `milestones`, the next starts from its own beginning."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int], last_epoch: int = -1
    ) -> None:
        super().__init__(optimizer, schedulers)
        count = len(schedulers)
        self._require(len(milestones) == count - 1, f"{count} schedulers need {count - 1} milestones, not {milestones}")
        self._milestones, self.last_epoch = list(milestones), 0
        self._require(self._milestones == sorted(milestones), f"milestones must be in order, not {milestones}")
        if last_epoch == -1:
            self._restart()
        else:
            self._replay(last_epoch + 1)

    def _replay(self, epochs: int) -> None:
        """Resume by running from the start, which leaves every scheduler as an unbroken run does."""
        found = previous = self._rates_found()
        self._rewind()
        self._restart()
        for _ in range(epochs):
            previous = self._rates()
            self.step()
        if self._reads_rates():
            self._resume(found, previous, self._rates())

    def _rewind(self) -> None:
        self.last_epoch = 0
        super()._rewind()

    def _reads_rates(self) -> bool:
        return self.last_epoch not in (0, *self._milestones) and super()._reads_rates()

    def _running(self) -> list[LRScheduler]:
        return [self._schedulers[bisect_right(self._milestones, self.last_epoch)]]

    def step(self, epoch: float | None = None) -> None:
        """Step the scheduler that is active at this epoch."""
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        position = bisect_right(self._milestones, self.last_epoch)
        own_epoch = self.last_epoch - [0, *self._milestones][position]
        scheduler = self._schedulers[position]
        if epoch is None and own_epoch:
            scheduler.step()
        elif signature(scheduler.step).parameters:
            scheduler.step(own_epoch)
        else:  # a subclass's `step` need not take an epoch
            LRScheduler.step(scheduler, own_epoch)
        self._last_lr = self._rates()


class ChainedScheduler(_Combination):
    """Steps all of `schedulers` at once. The rate is its first value times the factor that each would give alone."""

    _own_lrs: list[list[float]] | None = None  # the rates of each scheduler, were it alone; worked out when needed

    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None) -> None:
        self._require(len(schedulers) > 0, "there must be at least one scheduler")
        super().__init__(optimizer or schedulers[0].optimizer, schedulers)
        self._combine()

    def _start(self) -> None:
        super()._start()
        self._combine()

    def _combine(self) -> None:
        """Set the first rates. The inner schedulers have each set theirs, and one may have wiped out another's."""
        self._own_lrs = [each._rates_alone() for each in self._schedulers]
        due = self._product(self._own_lrs)
        if not self._reads_rates():
            self._set_rates(due + self._rates()[len(due) :])
        elif any(leaf.last_epoch > 0 for leaf in self._leaves()):
            self._resume(self._rates_found(), self._rates_alone(ago=1), due)

    def step(self, epoch: float | None = None) -> None:
        """Step each scheduler on its own rates, and multiply their factors."""
        self._require(not epoch, "a chain cannot jump to an epoch")
        if epoch == 0:  # it becomes the active one in a `SequentialLR`
            self._restart()
            return
        self._own_lrs = self._own_lrs or [each._rates_alone() for each in self._schedulers]
        found, before = self._rates(), self._product(self._own_lrs)
        try:
            for each, own in zip(self._schedulers, self._own_lrs):
                self._write_rates(own)
                each.step()
                own[:] = self._rates()[: len(own)]
        finally:
            self._write_rates(found[: len(before)])
        rates = self._product(self._own_lrs)
        is_plain = all(is_builtin(type(leaf).get_lr) for leaf in self._leaves())
        if (is_plain or not all(map(math.isclose, found, before))) and self._reads_rates():
            # Keep what the user or a scheduler outside the chain has done to the rates.
            rates = [new * (rate / old) if old else new for rate, old, new in zip(found, before, rates)]
            if is_plain:  # and PyTorch's rounding, where stepping them one by one gives the product
                for leaf in self._leaves():
                    found = self._rates_from(found, leaf.get_lr)
                # A cosine's `eta_min` is a floor and no factor, so on its way down the others do not scale it.
                cosines = [leaf for leaf in self._leaves() if isinstance(leaf, CosineAnnealingLR) and leaf.eta_min]
                has_floor = bool(cosines) and all(before) and all(each.last_epoch <= each.T_max for each in cosines)
                rates = [near if has_floor or math.isclose(near, rate) else rate for near, rate in zip(found, rates)]
        self._set_rates(
            rates + self._rates()[len(rates) :]
        )  # a group that was added since is stepped by each scheduler
        for leaf in self._leaves():
            leaf._last_lr = self._rates()

    def _take_state(self, state: dict[str, Any]) -> None:
        super()._take_state({"_own_lrs": None} | state)
