"""The base class of schedulers: stepping, resuming and state dicts."""

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

from ..autograd.trace import TRACE
from ..core.errors import user_line
from ..tensors.tensor import Tensor
from .optimizer import Optimizer, plain

_OPTIONAL_KEYS = {"_optimizer_lrs", "_is_initial", "_own_lrs", "_held"}  # PyTorch's state dicts lack them
_SERIAL_NUMBERS = itertools.count()


def is_builtin(definition: Any) -> bool:
    """Whether a class or function is minigrad's, not a user's."""
    return bool(definition.__module__.startswith("minigrad."))


class LRScheduler:
    """The base of schedulers. Subclasses define `get_lr`, from `last_epoch` and `base_lrs` or the groups' rates.

    The constructor takes the first step, so a subclass sets its own attributes before calling it.
    """

    _is_relative = False  # minigrad's `get_lr` for this class works from the current rates
    _is_initial = False  # during the constructor's step
    _found: tuple[int, list[float]] | None = None  # until it steps: when it was built, and the rates before that

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self._attach(optimizer)
        groups = optimizer.param_groups
        if last_epoch != -1:
            has_start = all("initial_lr" in group for group in groups)
            self._require(has_start, f"last_epoch={last_epoch} resumes a run; load the optimizer's state dict first")
        self.base_lrs: list[float] = [group.setdefault("initial_lr", float(group["lr"])) for group in groups]
        self.last_epoch: Any = last_epoch
        self._found = next(_SERIAL_NUMBERS), self._rates()
        self._start()

    def _attach(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{type(self).__name__} needs an optimizer, not a {type(optimizer).__name__}")
        self.optimizer = optimizer
        self._last_lr = self._rates()

    def _require(self, condition: bool, message: str) -> None:
        if not condition:
            raise ValueError(f"{type(self).__name__}: {message}")

    def _for_each_group(self, name: str, value: Any) -> list[Any]:
        count = len(self.optimizer.param_groups)
        values = list(value) if isinstance(value, list | tuple) else [value] * count
        self._require(len(values) == count, f"{name} has {len(values)} entries, but the optimizer {count} groups")
        return values

    def _start(self) -> None:
        self._step_count, self._is_initial = self.last_epoch + 1, True
        self.step()
        self._is_initial = False
        self._set_rates(self._rates())  # a subclass's `step` may have written to the groups itself

    def _rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def _initial_rates(self) -> list[float]:
        return [group["initial_lr"] for group in self.optimizer.param_groups if "initial_lr" in group]

    def _write_rates(self, rates: Iterable[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates):
            group["lr"] = rate

    def _set_rates(self, rates: Iterable[float]) -> None:
        if trace := TRACE.get():
            trace.refuse(f"it steps a scheduler at {user_line()}")
        self._last_lr = self._for_each_group("the list of learning rates", [float(rate) for rate in rates])
        self._write_rates(self._last_lr)
        self.optimizer._has_loaded_rates = False

    def _rates_from(self, rates: Iterable[float], compute: Callable[[], list[float]]) -> list[float]:
        """What `compute` gives while the groups have these rates."""
        actual = [group["lr"] for group in self.optimizer.param_groups]
        self._write_rates(rates)
        try:
            return [float(rate) for rate in compute()]
        finally:
            self._write_rates(actual)

    def _reads_rates(self) -> bool:
        """Whether this scheduler works from the current rates. Of a user's `get_lr`, only trying tells."""
        if is_builtin(type(self).get_lr):
            return self._is_relative
        whole, half = (self._rates_from([k * base for base in self.base_lrs], copy.copy(self).get_lr) for k in (1, 0.5))
        return whole != half

    def _rates_alone(self, ago: int = 0) -> list[float]:
        """The rates of an uninterrupted run with no other scheduler. `ago` looks back, if it reads the rates."""
        if type(self).get_lr is LRScheduler.get_lr:  # a subclass that does it all in `step`
            return list(self.base_lrs if self._found and self._found[1] == self._last_lr else self._last_lr)
        twin, epoch = copy.copy(self), max(self.last_epoch - ago, 0)
        if is_builtin(type(self).get_lr) or not self._reads_rates():
            twin.last_epoch = epoch
            return twin._get_closed_form_lr() if is_builtin(type(self).get_lr) else twin.get_lr()
        rates = self.base_lrs
        for twin.last_epoch in range(int(epoch) + 1):
            twin._step_count, twin._is_initial = twin.last_epoch + 1, twin.last_epoch == 0
            rates = self._rates_from(rates, twin.get_lr)
        return rates

    def _resume(self, found: Sequence[float], previous: Sequence[float], due: Sequence[float]) -> None:
        """Resume from the rates `found`, where an uninterrupted run steps from `previous` to `due`.

        A rate is behind if it was never scheduled, or was saved before the scheduler's step. Any other is kept, since
        it may hold changes by the user or by other schedulers.
        """
        self._set_rates(
            new if not math.isclose(rate, new) and (rate == start or math.isclose(rate, old)) else rate
            for rate, start, old, new in zip(found, self._initial_rates(), previous, due)
        )

    def get_lr(self) -> list[float]:
        """The rate of each group at `last_epoch`. Only `step` should call this; to look, use `get_last_lr`."""
        raise NotImplementedError(f"{type(self).__name__} defines no get_lr method")

    def _get_closed_form_lr(self) -> list[float]:
        """The rates after a jump to `last_epoch`."""
        return self.get_lr()

    def get_last_lr(self) -> list[float]:
        """The rate that the latest step gave each group."""
        return list(self._last_lr)

    def step(self, epoch: float | None = None) -> None:
        """Set the rates of the next epoch, or of the one given. Call it after the optimizer's step."""
        self._step_count += 1
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        if self._is_initial and self.last_epoch > 0 and self._reads_rates():
            self._resume(self._rates(), self._rates_alone(ago=1), self._rates_alone())
        else:
            self._set_rates(self.get_lr() if epoch is None else self._get_closed_form_lr())
        if not self._is_initial:
            self._found = None

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of the attributes, other than the optimizer and functions."""
        skipped = ("optimizer", "_found")
        own = {name: value for name, value in vars(self).items() if name not in skipped and not callable(value)}
        # Not always `_last_lr`, since another scheduler or the user may have had the last word.
        snapshot: dict[str, Any] = plain(own | self._nested_state() | {"_optimizer_lrs": self._rates()})
        return snapshot

    def _nested_state(self) -> dict[str, list[Any]]:
        """The state dict's entries for the attributes that are lists of objects."""
        return {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from a `state_dict()`, before or after the optimizer does. If it does not fit, nothing changes."""
        state = plain(state_dict, Tensor)
        self._check_state(state)
        rates = self._for_each_group("the state dict's list of rates", state.get("_optimizer_lrs", state["_last_lr"]))
        self._take_state(state)
        if not self.optimizer._has_loaded_rates:  # they are still to come, or our constructor has replaced them
            self._write_rates(rates)
            self._set_momenta()

    def _check_state(self, state: dict[str, Any]) -> None:
        own = self.state_dict()
        missing = own.keys() - state.keys() - _OPTIONAL_KEYS
        self._require(not missing, f"the state dict lacks {sorted(missing)}; is it from another kind of scheduler?")
        for name in own.keys() & state.keys():
            if isinstance(own[name], Real) and is_builtin(type(self)):
                self._require(isinstance(state[name], Real | None), f"{name} must be a number, not {state[name]!r}")
        for name, items in self._nested_state().items():
            self._require(len(state[name]) == len(items), f"{name} has {len(state[name])} entries, not {len(items)}")

    def _take_state(self, state: dict[str, Any]) -> None:
        skipped = {"_optimizer_lrs", *self._nested_state()}
        vars(self).update({name: value for name, value in state.items() if name not in skipped}, _found=None)

    def _set_momenta(self) -> None:
        """Set the momenta, for a schedule that has them. A load calls this, since the state dict holds only rates."""
