"""`Module` and `Parameter`: how a model holds and names its tensors."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

from .. import dtypes
from ..autograd.gradients import clear_gradients
from ..autograd.mode import no_grad
from ..autograd.snapshot import Snapshot
from ..autograd.tensor import Tensor
from ..devices import check_device


class Parameter(Tensor):
    """A tensor that a module trains. Assigning it to an attribute registers it."""

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        super().__init__(data, requires_grad=requires_grad)

    def __reduce__(self) -> tuple[Any, ...]:
        kind, arguments, state = super().__reduce__()
        return kind, (*arguments, False), state


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Module:
    """The base of layers and models: assign parameters and modules to attributes, and define `forward`.

    >>> class Scale(nn.Module):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.factor = nn.Parameter([2.0])
    ...
    ...     def forward(self, x):
    ...         return self.factor * x
    >>> Scale()(mg.tensor([3.0]))
    Tensor([6.], requires_grad=True)
    """

    # Members are plain attributes, found by their type. These defaults serve until an instance has its own.
    training: bool = True
    _buffers: Mapping[str, bool] = {}  # for each name, whether it belongs in the state dict

    def __init__(self) -> None:
        self.training = True

    def _no_forward(self, *args: Any, **kwargs: Any) -> Any:
        """What calling the module computes."""
        raise NotImplementedError(f"{type(self).__name__} defines no forward method")

    forward: Callable[..., Any] = _no_forward  # a variable, so that subclasses may choose any signature

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        old = self.__dict__.get(name)
        for kind in (Parameter, Module):
            if isinstance(old, kind) and not isinstance(value, kind | None):
                raise TypeError(
                    f"{name!r} is a {kind.__name__}, and a {type(value).__name__} in its place would drop out of "
                    f"training; assign a {kind.__name__} or None"
                )
        if name in self._buffers:
            _check_buffer(name, value)
        object.__setattr__(self, name, value)

    def _check_new_name(self, name: str) -> None:
        if not name or "." in name or hasattr(self, name):
            raise KeyError(f"a member cannot be named {name!r}: the name is empty, has a dot or is taken")

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Hold a tensor that is state but not trained. Unless `persistent`, it stays out of the state dict."""
        _check_buffer(name, tensor)
        if name not in self._buffers:
            self._check_new_name(name)
        self._buffers = {**self._buffers, name: persistent}
        setattr(self, name, tensor)

    # Walking

    def named_children(self) -> Iterator[tuple[str, "Module"]]:
        """The modules directly inside this one, with their names."""
        return _distinct(self._members(Module))

    def children(self) -> Iterator["Module"]:
        """The modules directly inside this one."""
        return (child for _, child in self.named_children())

    def named_modules(self) -> Iterator[tuple[str, "Module"]]:
        """This module and all inside it, each once, with their dotted paths."""
        return _distinct((prefix[:-1], module) for prefix, module in self._walk())

    def modules(self) -> Iterator["Module"]:
        """This module and all inside it, each once."""
        return (module for _, module in self.named_modules())

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        """All parameters, each once, with their dotted paths."""
        return _distinct(
            (prefix + name, each) for prefix, module in self._walk() for name, each in module._members(Parameter)
        )

    def parameters(self) -> Iterator[Parameter]:
        """All parameters, each once, in the order in which they were assigned."""
        return (parameter for _, parameter in self.named_parameters())

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        """All buffers, each once, with their dotted paths."""
        return _distinct(
            (prefix + name, each) for prefix, module in self._walk() for name, each in module._own_buffers()
        )

    def buffers(self) -> Iterator[Tensor]:
        """All buffers, each once."""
        return (buffer for _, buffer in self.named_buffers())

    def _members(self, kind: type) -> list[tuple[str, Any]]:
        return [(name, value) for name, value in self.__dict__.items() if isinstance(value, kind)]

    def _own_buffers(self) -> list[tuple[str, Tensor]]:
        return [(name, value) for name, value in self._members(Tensor) if name in self._buffers]

    def _walk(self, prefix: str = "") -> Iterator[tuple[str, "Module"]]:
        """Every path to a module, so a shared one comes up more than once."""
        yield prefix, self
        for name, child in self._members(Module):
            yield from child._walk(f"{prefix}{name}.")

    # Changing

    def train(self, mode: bool = True) -> Self:
        """Set `training` here and in all modules inside."""
        if not isinstance(mode, bool):
            raise ValueError(f"train: mode must be True or False, not {mode!r}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """`train(False)`."""
        return self.train(False)

    def apply(self, function: Callable[["Module"], object]) -> Self:
        """Call `function` on each module inside, children first, and on this one."""
        for child in self.children():
            child.apply(function)
        function(self)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the gradients of all parameters."""
        clear_gradients(self.parameters(), set_to_none)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or unfreeze all parameters."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def to(self, device: str) -> Self:
        """Move all parameters and buffers to `device`."""
        check_device(device)
        return self

    # Saving

    def _state(self, *, everything: bool = False) -> dict[str, Tensor]:
        return {
            prefix + name: tensor
            for prefix, module in self._walk()
            for name, tensor in module._members(Parameter) + module._own_buffers()
            if everything or module._buffers.get(name, True)
        }

    def state_dict(self) -> dict[str, Tensor]:
        """A snapshot of the parameters and persistent buffers, under PyTorch's keys."""
        return {key: Snapshot(tensor) for key, tensor in self._state().items()}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Take the values of `state_dict`, tensors or arrays. If anything does not fit, nothing changes."""
        own = self._state()
        keys = IncompatibleKeys([k for k in own if k not in state_dict], [k for k in state_dict if k not in own])
        values = {key: Tensor(state_dict[key]) for key in own if key in state_dict}
        faults = [f"{kind} keys {found}" for kind, found in zip(("missing", "unexpected"), keys) if found and strict]
        for key, value in values.items():
            if value.shape != own[key].shape:
                faults.append(f"{key!r} has shape {value.shape}, not {own[key].shape}")
            elif dtypes.rank(value.dtype) > dtypes.rank(own[key].dtype):
                faults.append(f"{key!r} has type {value.dtype}, not {own[key].dtype}")
        if faults:
            raise ValueError(f"the state dict does not fit this {type(self).__name__}: {'; '.join(faults)}")
        # Not from `values`, where Python floats have been rounded to float32.
        converted = {key: Tensor(state_dict[key], own[key].dtype) for key in values}
        with no_grad():
            for key, value in converted.items():
                own[key]._rebind(value)
        return keys

    def extra_repr(self) -> str:
        """The settings that `repr` shows."""
        return ""

    def __repr__(self) -> str:
        lines = [f"({name}): {child!r}" for name, child in self._members(Module)]
        if not lines:
            return f"{type(self).__name__}({self.extra_repr()})"
        body = "\n".join(filter(None, [self.extra_repr(), *lines])).replace("\n", "\n  ")
        return f"{type(self).__name__}(\n  {body}\n)"


def _check_buffer(name: str, value: object) -> None:
    if not isinstance(value, Tensor | None):
        raise TypeError(f"buffer {name!r} must be a Tensor or None, not {type(value).__name__}")


def _distinct(named: Any) -> Iterator[tuple[str, Any]]:
    seen = set()
    for name, item in named:
        if id(item) not in seen:
            seen.add(id(item))
            yield name, item
