"""`Module` and `Parameter`: how a model holds and names its tensors."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, Protocol, Self, TypeVar
from weakref import WeakValueDictionary

from ..autograd.modes import no_grad
from ..autograd.trace import TRACE
from ..core import dtypes
from ..core.contexts import context_variable
from ..core.devices import as_device, device_and_dtype
from ..core.dtypes import DTypeLike, as_dtype
from ..core.sizes import Alive
from ..core.threads import in_turn
from ..tensors.gradients import clear_gradients
from ..tensors.snapshot import Snapshot, in_c_order
from ..tensors.tensor import Tensor
from .cycles import without_cycles
from .hooks import Hook, RemovableHandle, add_hook, call_with_hooks
from .loading import IncompatibleKeys, load_tensors
from .unregistered import held, may_hold

R = TypeVar("R", covariant=True)
M = TypeVar("M", bound="Module")

_TABLES = {"_buffers", "_vacant", "_hooks"}
_PARENTS: WeakValueDictionary[int, "Module"] = WeakValueDictionary()  # by id, each module that may have children

# An `mg.Graph` names values after the modules that are running, innermost first. They are noted only while one exists.
NAMING_GRAPHS = Alive()
RUNNING: ContextVar[tuple[Any, ...]] = context_variable("running", ())


class Parameter(Tensor):
    """A tensor that a module trains. Assigning it to an attribute registers it."""

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        super().__init__(data, requires_grad=requires_grad)
        in_c_order(self)

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, value)
        in_c_order(self)

    def __reduce__(self) -> tuple[Any, ...]:
        kind, arguments, state = super().__reduce__()
        return kind, (*arguments, False), state


def _lacking(name: str, ours: str) -> Any:
    """A descriptor that raises for a method of PyTorch's. Unlike `__getattr__`, it does not slow other lookups."""

    class Lacking:
        def __get__(self, module: object, owner: type) -> Any:
            if module is None:
                return self
            raise AttributeError(f"modules have no .{name}(); use {ours}")

    return Lacking()


def _to(target: str) -> Callable[[M], M]:
    def convert(self: M) -> M:
        return self.to(target)

    convert.__doc__ = f"Short for `to({target!r})`."
    return convert


class _Returning(Protocol[R]):
    """A protocol that tells type checkers that calling a module gives what its `forward` does."""

    _hooks: tuple[Hook, ...]

    @property
    def forward(self) -> Callable[..., R]: ...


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
    _vacant: Mapping[str, type] = {}  # the kinds of members that are None, and keep their place in the order
    _hooks: tuple[Hook, ...] = ()
    _former_keys: Mapping[str, str] = {}  # older keys of the state dict, with those that they load as
    _wide_buffers: tuple[str, ...] = ()  # buffers that stay in float32, as 16 bits would lose their small updates

    def __init__(self) -> None:
        self.training = True

    def _no_forward(self, *args: Any, **kwargs: Any) -> Any:
        """What calling the module computes."""
        raise NotImplementedError(f"{type(self).__name__} defines no forward method")

    forward: Callable[..., Any] = _no_forward  # a variable, so that subclasses may choose any signature

    def __call__(self: _Returning[R], /, *args: Any, **kwargs: Any) -> R:
        if not NAMING_GRAPHS:
            return call_with_hooks(self, args, kwargs) if self._hooks else self.forward(*args, **kwargs)
        token = RUNNING.set((self, *RUNNING.get()))
        try:
            return call_with_hooks(self, args, kwargs) if self._hooks else self.forward(*args, **kwargs)
        finally:
            RUNNING.reset(token)

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args)` before `forward`. A result other than `None` replaces the arguments.

        With `with_kwargs` it is `hook(module, args, kwargs)`, and a result is `(args, kwargs)`.
        """
        return add_hook(self, ("before", hook, with_kwargs), prepend)

    def register_forward_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args, output)` after `forward`. A result other than `None` replaces the output.

        With `with_kwargs` it is `hook(module, args, kwargs, output)`.
        """
        return add_hook(self, ("after", hook, with_kwargs), prepend)

    # Members

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Module):
            value = without_cycles(self, value, Module)
        old, new = self._kind_at(name), _kind_of(value)
        if old and value is None:
            self._vacant = {**self._vacant, name: old}
        elif old and new is not old:
            raise TypeError(
                f"{name!r} is a {old.__name__}, and a {type(value).__name__} in its place would drop out of "
                f"training; assign a {old.__name__} or None"
            )
        elif new and not old and name in self.__dict__:
            delattr(self, name)  # a new member comes last
        elif name in self._buffers:
            _check_kind(name, value, Tensor)
        object.__setattr__(self, name, value)
        if new is Module:
            _PARENTS[id(self)] = self

    def __setstate__(self, state: Any) -> None:
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        self.__dict__.update(attributes or {})
        for name, value in slots.items():
            setattr(self, name, value)
        _PARENTS[id(self)] = self

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name)
        for table in "_buffers", "_vacant":
            if name in (entries := getattr(self, table)):
                self.__dict__[table] = {key: entry for key, entry in entries.items() if key != name}

    def _kind_at(self, name: str) -> type | None:
        return _kind_of(self.__dict__.get(name)) or self._vacant.get(name)

    def _check_new_name(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a member's name must be a string, not {name!r}")
        if not name or "." in name or hasattr(self, name):
            raise KeyError(f"a member cannot be named {name!r}: the name is empty, has a dot or is taken")

    def _register(self, name: str, member: object, kind: type) -> None:
        _check_kind(name, member, kind)
        if self._kind_at(name) is not kind:
            self._check_new_name(name)
        if member is None:
            self._vacant = {**self._vacant, name: kind}
        setattr(self, name, member)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Hold a parameter under `name`, as assigning it does."""
        self._register(name, param, Parameter)

    def add_module(self, name: str, module: "Module | None") -> None:
        """Hold a module under `name`, as assigning it does."""
        self._register(name, module, Module)

    register_module = add_module

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Hold a tensor that is state but not trained. Unless `persistent`, it stays out of the state dict."""
        _check_kind(name, tensor, Tensor)
        if name not in self._buffers:
            self._check_new_name(name)
        self._buffers = {**self._buffers, name: persistent}
        setattr(self, name, Tensor(tensor) if isinstance(tensor, Parameter) else tensor)

    def get_submodule(self, target: str) -> "Module":
        """The module at a dotted path, such as `"blocks.0.attention"`."""
        module = self
        for name in target.split(".") if target else ():
            module = module._find("module", name, lambda owner: owner._members(Module))
        return module

    def get_parameter(self, target: str) -> Parameter:
        """The parameter at a dotted path."""
        return self._find("parameter", target, _own_parameters)

    def get_buffer(self, target: str) -> Tensor:
        """The buffer at a dotted path."""
        return self._find("buffer", target, Module._own_buffers)

    def _find(self, what: str, target: str, own: Callable[["Module"], list[tuple[str, R]]]) -> R:
        path, _, name = target.rpartition(".")
        owner = self.get_submodule(path)
        if name not in (found := dict(own(owner))):
            raise AttributeError(f"{type(owner).__name__} has no {what} {name!r}; it has {list(found)}")
        return found[name]

    # Traversal

    def named_children(self) -> Iterator[tuple[str, "Module"]]:
        """The modules directly inside this one, with their names."""
        return _distinct(self._members(Module))

    def children(self) -> Iterator["Module"]:
        """The modules directly inside this one."""
        return (child for _, child in self.named_children())

    def named_modules(
        self, memo: set["Module"] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, "Module"]]:
        """This module and all inside it, but for those in `memo`, with their dotted paths."""
        memo = set() if memo is None else memo
        if self not in memo:
            if remove_duplicate:
                memo.add(self)
            yield prefix, self
            for name, child in self._members(Module):
                yield from child.named_modules(memo, _dotted(prefix, name), remove_duplicate)

    def modules(self) -> Iterator["Module"]:
        """This module and all inside it, each once."""
        return (module for _, module in self.named_modules())

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """The parameters, with their dotted paths. A tied one comes once, unless `remove_duplicate` is false."""
        modules = self._walk(prefix, recurse, remove_duplicate)
        self._refuse_unregistered(modules)
        return _named(modules, _own_parameters, remove_duplicate)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """The parameters, each once: its own as they were assigned, then if `recurse` those of the modules inside."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """The buffers, with their dotted paths."""
        return _named(self._walk(prefix, recurse, remove_duplicate), Module._own_buffers, remove_duplicate)

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """The buffers, each once."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def _walk(self, prefix: str, recurse: bool, remove_duplicate: bool) -> list[tuple[str, "Module"]]:
        return list(self.named_modules(None, prefix, remove_duplicate)) if recurse else [(prefix, self)]

    def _members(self, kind: type | tuple[type, ...]) -> list[tuple[str, Any]]:
        return [(name, value) for name, value in self.__dict__.copy().items() if isinstance(value, kind)]

    def _places(self, kind: type) -> dict[str, Any]:
        """The members of a kind, with those that are `None`."""
        vacant = self._vacant
        return {
            name: each for name, each in self.__dict__.items() if isinstance(each, kind) or vacant.get(name) is kind
        }

    def _own_buffers(self) -> list[tuple[str, Tensor]]:
        return [(name, value) for name, value in self._members(Tensor) if name in self._buffers]

    def _held(self, afresh: bool = False) -> list[tuple[str, Any]]:
        """The modules and parameters in plain lists, dicts and the like, with their paths."""
        others = [(name, each) for name, each in self.__dict__.copy().items() if not isinstance(each, _NO_HOLDERS)]
        plain = {name: each for name, each in others if name not in _TABLES and may_hold(each)}
        return held(self, plain, (Module, Parameter), afresh=afresh) if plain else []

    def _refuse_unregistered(self, modules: Iterable[tuple[str, "Module"]], afresh: bool = False) -> None:
        """Raise if any of these holds a tensor that needs training or saving, and is no member of the model."""
        pending = [(_dotted(path, name), each) for path, module in modules for name, each in module._held(afresh)]
        pending += [
            (path, buffer)
            for path, item in pending
            if _has_no_parameters(item)  # else they are frozen with its parameters, or those raise
            for _, buffer in _named(item.named_modules(), Module._own_state, False)
        ]
        known: set[object] = set()
        ancestors = self._self_and_ancestors()
        for path, item in pending:
            if isinstance(item, Module):
                if item not in known:
                    known.add(item)
                    members = item._members((Module, Parameter)) + item._held(afresh)
                    pending += [(path, each) for _, each in members]
            elif item.requires_grad or not isinstance(item, Parameter):
                while item not in known:
                    if (ancestor := next(ancestors, None)) is None:
                        raise TypeError(
                            f"{path} is in a plain container, so this {type(self).__name__} would neither train nor "
                            "save it; use an nn.ModuleList, ModuleDict, ParameterList or ParameterDict, or else "
                            "freeze its parameters with requires_grad_(False), or give its buffers persistent=False"
                        )
                    known.update(each for _, each in _named(ancestor.named_modules(), Module._own_state, False))

    def _self_and_ancestors(self) -> Iterator["Module"]:
        """This module, and then its ancestors, from the inside out."""
        yield self
        parents: dict[int, list[Module]] = {}  # by `__dict__`, which a jitted module shares with its original
        for reference in _PARENTS.valuerefs():
            if (parent := reference()) is not None:
                for _, child in parent._members(Module):
                    parents.setdefault(id(vars(child)), []).append(parent)
        ancestors = parents.pop(id(vars(self)), [])
        for ancestor in ancestors:
            yield ancestor
            ancestors += parents.pop(id(vars(ancestor)), [])

    # Changing

    def train(self, mode: bool = True) -> Self:
        """Set `training` here and in all modules inside."""
        if not isinstance(mode, bool):
            raise ValueError(f"train: mode must be True or False, not {mode!r}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        for _, each in self._held():  # with no parameters, as dropout has none, nothing else would give it away
            if _has_no_parameters(each):
                for module in each.modules():
                    module.training = mode
        return self

    def eval(self) -> Self:
        """`train(False)`."""
        return self.train(False)

    def apply(self, fn: Callable[["Module"], object]) -> Self:
        """Call `fn` on each module inside, children first, and on this one."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients of all parameters."""
        clear_gradients(self.parameters(), set_to_none)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or unfreeze all parameters."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def _tensors_and_gradients(self) -> list[Tensor]:
        tensors = [*self.parameters(), *self.buffers()]
        return tensors + [each.grad for each in tensors if each.grad is not None]

    def astype(self, dtype: DTypeLike) -> Self:
        """Convert the float parameters, their gradients and the float buffers. Each stays the same object.

        Running statistics get no fewer than 32 bits.
        """
        if not dtypes.is_float(dtype := as_dtype(dtype)):
            raise TypeError(f"astype: a module's tensors can be converted only to a float type, not to {dtype}")
        wide = {getattr(module, name) for module in self.modules() for name in module._wide_buffers}
        with no_grad():
            for tensor in self._tensors_and_gradients():
                target = dtypes.widened(dtype) if tensor in wide else dtype
                if dtypes.is_float(tensor.dtype) and tensor.dtype != target:
                    if trace := TRACE.get():
                        trace.refuse("it changes the type of a module's tensors")
                    _convert(tensor, tensor.astype(target))
        return self

    def to(self, device: Any = None, dtype: DTypeLike = None, non_blocking: bool = False) -> Self:
        """Move the parameters, their gradients and the buffers, each of which stays one object. A type is `astype`."""
        device, dtype = device_and_dtype(device, dtype)
        device = None if device is None else as_device(device)
        if dtype is not None:
            self.astype(dtype)
        if device is None:
            return self
        tensors = self._tensors_and_gradients()
        with no_grad():
            # All copies first, so that a lack of memory leaves the module where it was.
            for tensor, moved in [(each, each.to(device)) for each in tensors if each.device != device]:
                if trace := TRACE.get():
                    trace.refuse("it moves a module to another device")
                _convert(tensor, moved)
        return self

    half, bfloat16, float, double = _to("float16"), _to("bfloat16"), _to("float32"), _to("float64")
    cpu, cuda = _to("cpu"), _to("cuda")
    register_full_backward_hook = _lacking("register_full_backward_hook", "output.register_hook in a forward hook")

    # Saving

    def _own_state(self) -> list[tuple[str, Tensor]]:
        return self._members(Parameter) + [(name, each) for name, each in self._own_buffers() if self._buffers[name]]

    def state_dict(self, *, prefix: str = "") -> dict[str, Tensor]:
        """A snapshot of the parameters and persistent buffers, under PyTorch's keys."""
        return in_turn(self._snapshot, prefix)  # so that it is of one step, while another thread trains

    def _snapshot(self, prefix: str) -> dict[str, Tensor]:
        for method in "get_extra_state", "_save_to_state_dict":
            if hasattr(self, method):
                raise NotImplementedError(f"{type(self).__name__}.{method} is not supported; keep the state in buffers")
        self._refuse_unregistered([(prefix.rstrip("."), self)], afresh=True)
        state: dict[str, Tensor] = {prefix + name: Snapshot(tensor) for name, tensor in self._own_state()}
        for name, child in self._members(Module):
            state |= child.state_dict(prefix=f"{prefix}{name}.")
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Load `state_dict`, of tensors, arrays or PyTorch's tensors. If anything does not fit, nothing changes."""
        modules = self._walk("", recurse=True, remove_duplicate=False)
        self._refuse_unregistered(modules)
        own = dict(_named(modules, Module._own_state, remove_duplicate=False))
        for path, module in modules:  # a second name, as of a tied tensor
            keys = [(_dotted(path, old), _dotted(path, new)) for old, new in module._former_keys.items()]
            own |= {old: own[new] for old, new in keys if new in own and old in state_dict}
        return load_tensors(type(self).__name__, own, state_dict, strict)

    def extra_repr(self) -> str:
        """The settings that `repr` shows."""
        return ""

    def _member_lines(self) -> list[str]:
        return [f"({name}): {child!r}" for name, child in self._places(Module).items()]

    def __repr__(self) -> str:
        lines, settings = self._member_lines(), self.extra_repr()
        if not lines and "\n" not in settings:
            return f"{type(self).__name__}({settings})"
        body = "\n".join(filter(None, [settings, *lines])).replace("\n", "\n  ")
        return f"{type(self).__name__}(\n  {body}\n)"


_NO_HOLDERS = int, float, str, type(None), Tensor, Module  # most attributes


def _has_no_parameters(item: object) -> bool:
    return isinstance(item, Module) and not any(map(_own_parameters, item.modules()))


def _own_parameters(module: Module) -> list[tuple[str, Parameter]]:
    return module._members(Parameter)


def _convert(tensor: Tensor, converted: Tensor) -> None:
    tensor._sources = ()  # a conversion is a copy, and no write to a view
    tensor._rebind(converted)


def _kind_of(value: object) -> type | None:
    return Parameter if isinstance(value, Parameter) else Module if isinstance(value, Module) else None


def _check_kind(name: str, value: object, kind: type) -> None:
    if not (value is None or isinstance(value, kind)):
        raise TypeError(f"{name!r} must be a {kind.__name__} or None, not {type(value).__name__}")


def _dotted(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _named(
    modules: Iterable[tuple[str, Module]], own: Callable[[Module], list[tuple[str, Any]]], remove_duplicate: bool
) -> Iterator[tuple[str, Any]]:
    named = ((_dotted(path, name), each) for path, module in modules for name, each in own(module))
    return _distinct(named) if remove_duplicate else named


def _distinct(named: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    seen = set()
    for name, item in named:
        if id(item) not in seen:
            seen.add(id(item))
            yield name, item
