"""The base class of optimizers."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import chain, takewhile
from typing import Any, TypeAlias

import numpy as np

from ..core.threads import in_turn
from ..tensors.gradients import clear_gradients
from ..tensors.snapshot import Snapshot, copy_beside
from ..tensors.tensor import Tensor

Group: TypeAlias = dict[str, Any]
Params: TypeAlias = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Group]


def plain(value: Any, tensor: Callable[[Any], Tensor] = Snapshot) -> Any:
    """A copy made of what `mg.save` takes: dicts for mappings, Python's scalars for NumPy's, tensors for arrays."""
    if isinstance(value, Mapping):
        return {key: plain(item, tensor) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [plain(item, tensor) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, np.generic):
        return value.item()
    return tensor(value) if hasattr(value, "shape") else value


def _listed(params: Any) -> list[Any]:
    if isinstance(params, set):
        raise TypeError("parameters need an order that is the same in every run; pass a list, not a set")
    return list(params) if isinstance(params, Iterable) and not isinstance(params, Tensor) else [params]


def _names(groups: list[Group]) -> list[list[str]]:
    """The names in each group, less a prefix that all have, such as the "module." of a wrapper."""
    paths = [[str(name).split(".") for name in group.get("param_names", ())] for group in groups]
    shared = len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*[path[:-1] for path in chain(*paths)]))))
    return [[".".join(path[shared:]) for path in each] for each in paths]


def numbers_in_order(saved: list[Group], own: list[Group]) -> list[Any]:
    """The number that the `saved` groups have for each parameter of `own`: by name if both have names."""
    numbers = []
    all_theirs, all_ours = _names(saved), _names(own)
    for group, theirs, ours in zip(saved, all_theirs, all_ours):
        by_name = dict(zip(theirs, group["params"]))
        if ours and sorted(by_name) == sorted(ours):
            numbers += [by_name[name] for name in ours]
            continue
        for their, our in zip(theirs, ours):  # a name that only one side knows has been changed, not moved
            if their != our and (any(our in each for each in all_theirs) or any(their in each for each in all_ours)):
                raise ValueError(
                    f"the state dict has the parameter {their!r} where the optimizer has {our!r}; "
                    "give the optimizer the same groups of named parameters as the one that was saved"
                )
        numbers += group["params"]
    return numbers


class Optimizer:
    """The base of optimizers. Subclasses define `step`, which reads `param_groups` and keeps `state[p]`.

    `params` holds leaf tensors, with names or without; or dicts that each have "params" and settings of their own.
    """

    _has_loaded_rates = False  # until a scheduler sets others

    def __init__(self, params: Params, defaults: Mapping[str, Any]) -> None:
        if isinstance(params, Tensor):
            raise TypeError("an optimizer takes an iterable of tensors, such as [tensor], not a single tensor")
        self.defaults = dict(defaults)
        self.state: defaultdict[Tensor, dict[str, Any]] = defaultdict(dict)
        self.param_groups: list[Group] = []
        given = _listed(params)
        if not given:
            raise ValueError("the optimizer got no parameters")
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Group) -> None:
        """Add parameters, with settings of their own where they differ from the defaults."""
        if not (isinstance(param_group, dict) and "params" in param_group):
            raise TypeError(f'a group of parameters must be a dict with the key "params", not {param_group!r:.60}')
        params, names = _listed(param_group["params"]), {}
        if params and all(isinstance(each, tuple) for each in params):
            names, params = {"param_names": [name for name, _ in params]}, [param for _, param in params]
        for param in params:
            if not isinstance(param, Tensor):
                raise TypeError(
                    f"an optimizer updates tensors, such as model.parameters(), not a {type(param).__name__}"
                )
            if not param.is_leaf:
                raise ValueError("an optimizer can update only leaves; this tensor is the result of an op")
        everything = [*self._parameters(), *params]
        if len(set(everything)) < len(everything):
            raise ValueError("a parameter appears twice, and would be updated twice a step")
        group = {**self.defaults, **param_group, "params": params, **names}
        self._check_settings(group)
        param_group.update(group)  # the caller may keep the dict, to change a setting or for another optimizer
        self.param_groups.append(param_group)

    def _check_settings(self, group: Group) -> None:
        """Refuse settings that make no sense."""

    def _parameters(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients of all parameters."""
        clear_gradients(self._parameters(), set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters from their gradients. A `closure` computes those first, and gives the loss."""
        raise NotImplementedError(f"{type(self).__name__} defines no step method")

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of the state and the settings, in PyTorch's layout."""
        return in_turn(self._snapshot)

    def _snapshot(self) -> dict[str, Any]:
        numbers = {param: number for number, param in enumerate(self._parameters())}
        snapshot: dict[str, Any] = plain(
            {
                "state": {numbers[param]: self.state[param] for param in numbers if self.state.get(param)},
                "param_groups": [{**g, "params": [numbers[p] for p in g["params"]]} for g in self.param_groups],
            }
        )
        return snapshot

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from a `state_dict()`, by name if both have names. If anything does not fit, nothing changes."""
        if missing := [key for key in ("state", "param_groups") if key not in state_dict]:
            raise ValueError(f"this is not the state dict of an optimizer: it lacks {missing}")
        saved = plain(state_dict["param_groups"], Tensor)
        theirs, ours = ([len(group["params"]) for group in groups] for groups in (saved, self.param_groups))
        if theirs != ours:
            raise ValueError(f"the state dict has groups of {theirs} parameters, but the optimizer {ours}")
        params = dict(zip(numbers_in_order(saved, self.param_groups), self._parameters()))
        if unknown := [number for number in state_dict["state"] if number not in params]:
            raise ValueError(f"the state dict has state for parameters {unknown} that are in none of its groups")
        groups = [self._loaded_group(own, new) for own, new in zip(self.param_groups, saved)]
        for group in groups:
            self._check_settings(group)
        state = {params[number]: self._loaded(params[number], each) for number, each in state_dict["state"].items()}
        for own, new in zip(self.param_groups, groups):
            own.update(new)
        self.state.clear()
        self.state.update(state)
        self._has_loaded_rates = True

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__} ("]
        for number, group in enumerate(self.param_groups):
            lines.append(f"\nParameter Group {number}" if number else "Parameter Group 0")
            lines += [f"    {name}: {group[name]}" for name in sorted(group) if name != "params"]
        return "\n".join([*lines, ")"])

    def _loaded_group(self, own: Group, saved: Group) -> Group:
        return own | saved | {key: own[key] for key in ("params", "param_names") if key in own}

    def _loaded(self, param: Tensor, state: dict[str, Any]) -> dict[str, Any]:
        loaded: dict[str, Any] = plain(state, partial(copy_beside, param))
        return loaded
