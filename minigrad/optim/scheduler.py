"""The base class of schedulers, and how several share an optimizer.

Their effects multiply. A relative scheduler works from the current rates, and so keeps the effects of the others.
Any other computes its rates afresh, and those are multiplied by the `_factors` that the others keep count of.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from numbers import Real
from typing import Any
from weakref import WeakKeyDictionary, ref

from ..autograd.mode import TRACE
from ..autograd.tensor import Tensor
from ..errors import user_line
from .optimizer import Optimizer, plain

# Weak both ways: a scheduler that is dropped has no more say, and an optimizer pickles without its schedulers.
_SCHEDULERS: "WeakKeyDictionary[Optimizer, list[ref[LRScheduler]]]" = WeakKeyDictionary()
_OWN_KEYS = {"_optimizer_lrs", "_is_initial", "_factors", "_units", "_held"}  # which PyTorch's state dicts lack


def _is_builtin(definition: Any) -> bool:
    return bool(definition.__module__.startswith("minigrad."))


def _ratios(rates: Iterable[float], units: Iterable[float]) -> list[float]:
    return [float(rate / unit) if unit else 1.0 for rate, unit in zip(rates, units)]


def product(factors: Iterable[Sequence[float]], count: int) -> list[float]:
    """For each of `count` groups, the product of the factors that it has, to the same bits in any order."""
    rows = list(factors)
    return [math.prod(sorted(row[at] for row in rows if at < len(row))) for at in range(count)]


class LRScheduler:
    """The base of schedulers. Subclasses define `get_lr`, from `last_epoch` and `base_lrs` or the groups' rates.

    The constructor takes the first step, so a subclass sets its own attributes before calling it.
    """

    _is_relative = False
    _is_decay = False  # it only ever lowers the rates
    _is_initial = False  # during the constructor's step
    _factors: Sequence[float] = ()  # its effect so far on each group; empty while it has no say
    _units: Sequence[float] = ()  # the rates that a factor of 1 stands for
    _found: list[float] | None = None  # until it steps: the rates before it, and those built with it, changed them
    _loaded_factors: Sequence[float] = ()  # until it steps; building another to load it too must not end its say

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._is_relative = cls._is_relative and _is_builtin(cls.get_lr)

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self._attach(optimizer)
        groups = optimizer.param_groups
        if last_epoch != -1:
            has_start = all("initial_lr" in group for group in groups)
            self._require(has_start, f"last_epoch={last_epoch} resumes a run; load the optimizer's state dict first")
        self.base_lrs: list[float] = [group.setdefault("initial_lr", float(group["lr"])) for group in groups]
        self._units = list(self.base_lrs)
        self._join()
        self._take_over(last_epoch)
        self._start(last_epoch + 1)
        if not self._is_relative and (twins := [each for each in self._peers() if self._repeats(each)]):
            for twin in twins:
                twin._factors = ()
            self._show(self._found or ())
            self._start(last_epoch + 1)

    def _attach(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{type(self).__name__} needs an optimizer, not a {type(optimizer).__name__}")
        self.optimizer = optimizer
        self._last_lr = self._rates()

    def _join(self) -> None:
        """Become one of the optimizer's schedulers."""
        peers, rates = self._peers(), self._rates()
        _SCHEDULERS[self.optimizer] = [*map(ref, peers), ref(self)]
        is_built_with = peers and peers[-1]._last_lr == rates and not self.optimizer._has_loaded_rates
        self._found = (is_built_with and peers[-1]._found) or rates

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "optimizer" in state:
            _SCHEDULERS.setdefault(self.optimizer, []).append(ref(self))

    def _peers(self) -> list["LRScheduler"]:
        everyone = [each() for each in _SCHEDULERS.get(self.optimizer, ())]
        return [each for each in everyone if each is not None and each is not self]

    def _partners(self) -> list["LRScheduler"]:
        """The peers whose effects multiply with its own. A user's scheduler that holds others combines them itself."""
        partners = self._peers()
        for holder in [each for each in (self, *partners) if not _is_builtin(type(each))]:
            lists = [value if isinstance(value, list | tuple) else [value] for value in vars(holder).values()]
            if id(self) in (family := {id(holder), *map(id, chain(*lists))}):
                partners = [each for each in partners if id(each) not in family]
        return [each for each in partners if each._factors]

    def _others(self) -> list[float]:
        """The joint effect of its partners."""
        return product([each._factors for each in self._partners()], len(self.optimizer.param_groups))

    def _take_over(self, last_epoch: int) -> None:
        """End the say of the earlier schedulers that this one replaces."""
        for other in self._peers():
            if self._replaces(other, last_epoch):
                other._factors = ()

    def _replaces(self, other: "LRScheduler", last_epoch: int) -> bool:
        if last_epoch == -1:  # rates that start afresh end the schedules that have run
            return not self._is_relative and other._found is None
        return other._found is not self._found and hasattr(other, "base_lrs")  # a plateau cannot be rebuilt

    def _repeats(self, other: "LRScheduler") -> bool:
        """Whether this one is `other` built again, as when a notebook's cell runs twice."""
        is_like = type(other) is type(self) and other._found is not None and other._factors == self._factors
        return is_like and any(factor != 1 for factor in self._factors)

    def _require(self, condition: bool, message: str) -> None:
        if not condition:
            raise ValueError(f"{type(self).__name__}: {message}")

    def _for_each_group(self, name: str, value: Any) -> list[Any]:
        count = len(self.optimizer.param_groups)
        values = list(value) if isinstance(value, list | tuple) else [value] * count
        self._require(len(values) == count, f"{name} has {len(values)} entries, but the optimizer {count} groups")
        return values

    def _start(self, epoch: int) -> None:
        """Take the first step, which is to `epoch`."""
        self.last_epoch: Any = epoch - 1
        self._step_count, self._is_initial, self._factors = epoch, True, ()
        self.step()
        self._is_initial = False

    def _rejoin(self) -> None:
        """Start again, if it was taken to be replaced before it ever ran."""
        if self._found and not self._factors:
            self._start(self.last_epoch)

    def _rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def _show(self, rates: Iterable[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates):
            group["lr"] = rate

    def _set_rates(self, rates: Iterable[float]) -> None:
        if trace := TRACE.get():
            trace.refuse(f"it steps a scheduler at {user_line()}; do that outside, which costs nothing")
        self._last_lr = self._for_each_group("the list of learning rates", [float(rate) for rate in rates])
        self._show(self._last_lr)
        self.optimizer._has_loaded_rates = False

    def _rates_from(self, rates: Iterable[float], compute: Callable[[], list[float]]) -> list[float]:
        """What `compute` gives while the groups have these rates."""
        actual = [group["lr"] for group in self.optimizer.param_groups]
        self._show(rates)
        try:
            return self._for_each_group("the list of learning rates", list(compute()))
        finally:
            self._show(actual)

    def _set_afresh(self, compute: Callable[[], list[float]]) -> None:
        """Set the rates that `compute` would give without other schedulers, times the effect of those."""
        rates, others = self._rates(), self._others()
        for at, (group, unit) in enumerate(zip(self.optimizer.param_groups, self._units)):
            if unit and self._partners():
                others[at] *= group.get("initial_lr", unit) / unit  # a later `OneCycleLR` has its own
        kept = product([self._units, self._factors], len(rates))
        alone = self._rates_from([r / o if o else k for r, o, k in zip(rates, others, kept)], compute)
        self._factors = _ratios(alone, self._units)
        self._set_rates(rate * other for rate, other in zip(alone, others))

    def _set_relative(self, rates: list[float]) -> None:
        """Set rates that were worked out from the current ones."""
        before, factors = self._rates(), product([self._factors], len(self._units))
        self._set_rates(rates)
        self._factors = [
            factor * new / old if old else self._factor_at_zero(at, factor)
            for at, (factor, old, new) in enumerate(zip(factors, before, self._last_lr))
        ]

    def _factor_at_zero(self, at: int, factor: float) -> float:
        """What follows `factor` in a group whose rate of 0 shows no change."""
        before, now = (self._factors_at(epoch)[at] for epoch in (self.last_epoch - 1, self.last_epoch))
        return factor * now / before if before else now

    def _factors_at(self, epoch: int) -> list[float]:
        """The effect that an unbroken run has at `epoch`, if this scheduler works from the current rates."""
        if epoch < 0:
            return [1.0] * len(self._units)
        position = self.last_epoch, self._step_count, self._is_initial
        try:
            if self._is_relative:
                self.last_epoch = epoch
                return _ratios(self._get_closed_form_lr(), self._units)
            rates = list(self._units)
            for self.last_epoch in range(epoch + 1):
                self._step_count, self._is_initial = self.last_epoch + 1, self.last_epoch == 0
                rates = self._rates_from(rates, self.get_lr)
            return _ratios(rates, self._units)
        finally:
            self.last_epoch, self._step_count, self._is_initial = position

    def _reads_rates(self) -> bool:
        """Whether `get_lr` works from the current rates. Of a user's class, only trying tells."""
        if self._is_relative or _is_builtin(type(self).get_lr):
            return self._is_relative
        first, second = (self._rates_from([unit * k for unit in self._units], self.get_lr) for k in (1, 0.5))
        return first != second

    def _resume(self) -> None:
        """Go on from the rates that the optimizer came with, which already show this schedule."""
        self._factors = self._factors_at(self.last_epoch)
        found, count = self._found or self._rates(), len(self.optimizer.param_groups)
        built = [self, *[each for each in self._partners() if each._found]]
        starts = [group.get("initial_lr", rate) for group, rate in zip(self.optimizer.param_groups, found)]
        now = product([starts, self._factors, self._others()], count)
        if not all(each.last_epoch > 0 and each._reads_rates() for each in built):
            self._set_rates(now)
            return
        stale = product([starts, *[each._factors_at(each.last_epoch - 1) for each in built]], count)
        # A rate is behind if it was never scheduled, or saved before the scheduler's step. Any other is kept.
        self._set_rates(
            due if not math.isclose(rate, due) and (rate == start or math.isclose(rate, previous)) else rate
            for rate, start, previous, due in zip(found, starts, stale, now)
        )

    def get_lr(self) -> list[float]:
        """The rate of each group at `last_epoch`. It is for `step` to call; to look, use `get_last_lr`."""
        raise NotImplementedError(f"{type(self).__name__} defines no get_lr method")

    def _get_closed_form_lr(self) -> list[float]:
        """The rates after a jump to `last_epoch`."""
        return self.get_lr()

    def get_last_lr(self) -> list[float]:
        """The rate that the latest step gave each group."""
        return list(self._last_lr)

    def step(self, epoch: float | None = None) -> None:
        """Set the rates of the next epoch, or of the one given. Call it after the optimizer's step."""
        if epoch is None and not self._is_initial:
            self._rejoin()
        self._step_count += 1
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        if epoch is not None:
            self._set_afresh(self._get_closed_form_lr)
        elif self._is_initial and self.last_epoch > 0 and self._reads_rates():
            self._resume()
        elif self._is_relative:
            self._set_relative(self.get_lr())
        else:
            self._set_afresh(self.get_lr)
        if not self._is_initial:
            self._note_step()

    def _note_step(self) -> None:
        self._found, self._loaded_factors = None, ()

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of the attributes, other than the optimizer and functions."""
        own = {name: value for name, value in vars(self).items() if not callable(value)}
        own = {name: value for name, value in own.items() if name not in ("optimizer", "_found", "_loaded_factors")}
        # Not always `_last_lr`, since another scheduler or the user may have had the last word.
        snapshot: dict[str, Any] = plain(own | self._nested_state() | {"_optimizer_lrs": self._rates()})
        return snapshot

    def _nested_state(self) -> dict[str, list[Any]]:
        """Stands in for the attributes that are lists of objects."""
        return {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a `state_dict()`, before or after the optimizer does. If it does not fit, nothing changes."""
        state = plain(state_dict, Tensor)
        self._check_state(state)
        rates = self._for_each_group("the state dict's list of rates", state.get("_optimizer_lrs", state["_last_lr"]))
        self._take_state(state)
        for other in self._peers():
            other._factors = other._loaded_factors or other._factors
        if not self.optimizer._has_loaded_rates:  # they are still to come, or our constructor has replaced them
            self._show(rates)
            self._set_momenta()

    def _check_state(self, state: dict[str, Any]) -> None:
        own = self.state_dict()
        missing = own.keys() - state.keys() - _OWN_KEYS
        self._require(not missing, f"the state dict lacks {sorted(missing)}; is it from another kind of scheduler?")
        for name in own.keys() & state.keys():
            if isinstance(own[name], Real) and _is_builtin(type(self)):
                self._require(isinstance(state[name], Real | None), f"{name} must be a number, not {state[name]!r}")
        for name, items in self._nested_state().items():
            self._require(len(state[name]) == len(items), f"{name} has {len(state[name])} entries, not {len(items)}")

    def _take_state(self, state: dict[str, Any]) -> None:
        skipped = {"_optimizer_lrs", *self._nested_state()}
        vars(self).update({name: value for name, value in state.items() if name not in skipped})
        if state.get("last_epoch"):
            self._found = None
        if "_factors" not in state and "base_lrs" in state:
            self._units = list(self.base_lrs)
            is_relative = self._is_relative
            self._factors = self._factors_at(self.last_epoch) if is_relative else _ratios(self._last_lr, self._units)
        self._loaded_factors = self._factors

    def _set_momenta(self) -> None:
        """For a schedule that sets those too. A load calls it, since the state dict holds only rates."""
