"""What the optimizers that `jit` can compile have in common."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import repeat
from operator import attrgetter, is_
from typing import Any, ClassVar

import numpy as np

from ..autograd.modes import enable_grad, holding, no_grad
from ..autograd.trace import TRACE, Trace
from ..core import dtypes
from ..core.op import Array
from ..core.threads import in_turn
from ..ops.base.operands import cast, widen
from ..ops.elementwise.arithmetic import Complex, imag, minimum, real
from ..tensors.creation import asarray, zeros_like
from ..tensors.snapshot import copy_beside
from ..tensors.tensor import Tensor, wrap
from .optimizer import Group, Optimizer, Params
from .precision import MASTER, unrounded

_grad_of = attrgetter("_grad")


class Builtin(Optimizer):
    """An optimizer whose hyperparameters are inputs of a trace, so that a new learning rate needs no recompile."""

    _numbers: ClassVar[tuple[str, ...]]  # the settings that `_numbers_of` reads
    _squares: ClassVar[tuple[str, ...]] = ()  # the state that sums squared gradients
    _signed: ClassVar[tuple[str, ...]] = ()  # the numbers that may be negative
    _takes_complex: ClassVar[bool] = True

    def __init__(self, params: Params, defaults: Mapping[str, Any], switches: Mapping[str, bool | None]) -> None:
        """The `switches` choose among PyTorch's implementations of one update, so they mean nothing here."""
        if unknown := switches.keys() - {"foreach", "fused", "capturable", "differentiable"}:
            raise TypeError(f"{type(self).__name__} got an unexpected keyword argument {min(unknown)!r}")
        if switches.get("differentiable"):
            raise ValueError(f"{type(self).__name__}: a step cannot be differentiable; write the update with mg.grad")
        super().__init__(params, defaults)

    def _numbers_of(self, group: Group) -> tuple[float, ...]:
        """The hyperparameters of a group, which `_update` gets as they are, or under a trace as a float64 vector."""
        raise NotImplementedError

    def _state_names(self, group: Group) -> tuple[str, ...]:
        """The state that `_update` keeps for each parameter of a group."""
        raise NotImplementedError

    def _update(self, param: Tensor, weights: Tensor, grad: Tensor, group: Group, numbers: Array) -> Array:
        """Update the state of `param`, and give its next value. `weights` is the current one, in at least float32."""
        raise NotImplementedError

    def _check_settings(self, group: Group) -> None:
        for name in self._numbers:
            if (number := np.asarray(group[name])).dtype.kind not in "biuf":
                raise TypeError(f"{type(self).__name__}: {name} must be a number, not {group[name]!r}")
            if name not in self._signed and not np.all(number >= 0):
                raise ValueError(f"{type(self).__name__}: {name} cannot be negative or NaN, but is {group[name]}")
        if not self._takes_complex and any(param.dtype.kind == "c" for param in group["params"]):
            raise TypeError(f"{type(self).__name__} does not update complex parameters; use Adam for those")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters from their gradients. A `closure` computes those first, and gives the loss."""
        loss = None if closure is None else enable_grad()(closure)()
        in_turn(self._update_groups)  # so that no other thread's state dict has half a step
        return loss

    def _update_groups(self) -> None:
        for group in self.param_groups:
            if trace := TRACE.get():
                self._update_traced(group, trace)
            elif params := [param for param in group["params"] if param._grad is not None]:
                self._update_group(params, group, self._numbers_of(group))

    def _update_traced(self, group: Group, trace: Trace) -> None:
        params = [param for param in group["params"] if param.grad is not None]
        numbers = asarray(trace.pull(partial(self._numbers_of, group)))  # NumPy's scalars would count as float32
        state = self._whole_state(params, group)
        if not params:
            return None
        update = partial(self._update_group, params, group, numbers)
        if state is None:
            return update()
        others = [group[name] for name in self.defaults if name not in self._numbers]
        key: Any = (
            type(self),
            *[each if isinstance(each, (int, str, np.number, float)) else bool(each) for each in others],
        )
        return trace.memoized(key, [numbers, *params, *map(_grad_of, params), *state], update)

    def _whole_state(self, params: list[Tensor], group: Group) -> list[Tensor] | None:
        """The state that a step of these parameters updates, made now if need be; `None` if only a step can make it."""
        trace = TRACE.get()
        if (state := self._existing_state(params, group)) is not None or (trace and any(map(trace.made, params))):
            return state
        with holding(TRACE, None):
            self._make_state(params, group)
        if trace:
            trace.after_new_state(self)
        return self._existing_state(params, group)

    def _make_state(self, params: list[Tensor], group: Group) -> None:
        """Make the state that a first step would, so that this step can be compiled like all later ones."""
        for param in params:
            self._state_of(param, (*self._state_names(group), *[MASTER] * (param.dtype.itemsize <= 2)))

    def _existing_state(self, params: list[Tensor], group: Group) -> list[Tensor] | None:
        """The state that a step of these parameters would update; `None` if it would have to make some."""
        names, found = self._state_names(group), list[Any]()
        for param in params:
            found += map(self.state.get(param, {}).get, names if param._data.dtype.itemsize > 2 else (*names, MASTER))
        return None if any(map(is_, found, repeat(None))) else found

    def _prepare_step(self) -> bool:
        """Make the state that a step needs, and tell whether that would now do nothing but write to tensors."""
        stepped = [([p for p in group["params"] if p._grad is not None], group) for group in self.param_groups]
        return None not in [self._whole_state(*each) for each in stepped]

    @no_grad()
    def _update_group(self, params: list[Tensor], group: Group, numbers: Array) -> None:
        for param in params:
            grad: Any = param._grad
            if param.dtype.kind == "c":
                param._rebind(self._update_parts(param, grad, group, numbers))
            elif param.dtype.itemsize > 2:
                param._rebind(cast(self._update(param, widen(param), grad, group, numbers), param.dtype))
            else:
                [master] = self._state_of(param, (MASTER,))
                master._rebind(self._update(param, unrounded(param, master), grad, group, numbers))
                param._rebind(cast(master, param.dtype))

    def _update_parts(self, param: Tensor, grad: Tensor, group: Group, numbers: Array) -> Array:
        """`_update` for a complex parameter. As in PyTorch, each part is a parameter, and the state is complex."""
        results, states = [], []
        for part in real, imag:
            weights, state = part(param), self.state[param].items()
            self.state[weights] = {name: part(x) if x.dtype.kind == "c" else x.copy() for name, x in state}
            try:
                results.append(self._update(weights, weights, part(grad), group, numbers))
            finally:
                states.append(self.state.pop(weights))
        for name, x in zip(states[0], self._state_of(param, tuple(states[0]))):
            x._rebind(Complex()(states[0][name], states[1][name]) if x.dtype.kind == "c" else states[0][name])
        return Complex()(*results)

    def _loaded_group(self, own: Group, saved: Group) -> Group:
        if missing := [name for name in self._numbers if name not in saved]:
            raise ValueError(f"the state dict is from another optimizer than {type(self).__name__}: it lacks {missing}")
        return super()._loaded_group(own, saved)

    def _loaded(self, param: Tensor, state: dict[str, Any]) -> dict[str, Any]:
        loaded = {}
        for name, value in state.items():
            if value is not None and (name != MASTER or param.dtype.itemsize <= 2):
                like = self._new_state(param, name)
                loaded[name] = copy_beside(like, value, like.dtype)
                if loaded[name].shape != like.shape:
                    raise ValueError(f"the state dict has {name!r} of shape {loaded[name].shape}, not {like.shape}")
                if name in self._squares:  # one that has overflowed would never decay
                    loaded[name] = minimum(loaded[name], float(np.finfo(like.dtype).max))
        return loaded

    def _new_state(self, param: Tensor, name: str) -> Tensor:
        if name == "step":
            return wrap(np.zeros((), np.int64))
        return zeros_like(param, dtypes.widened(param.dtype))

    def _state_of(self, param: Tensor, names: tuple[str, ...]) -> list[Tensor]:
        """The named state of a parameter, which starts at zero."""
        state = self.state[param]
        for name in names:
            if name not in state:
                state[name] = self._new_state(param, name)
        return [state[name] for name in names]


def decayed_gradient(weights: Tensor, grad: Tensor, group: Group, decay: Any) -> Tensor:
    """The gradient to descend, in the type of `weights`, with weight decay added."""
    gradient: Tensor = -widen(grad) if group["maximize"] else widen(grad)
    return gradient + decay * weights if isinstance(decay, Tensor) or decay else gradient
