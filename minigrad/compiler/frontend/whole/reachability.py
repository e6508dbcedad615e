"""Finding the Python state that a function can reach, and so must be guarded.

From the function and its arguments, the walk follows the globals that the code loads, closures, the items
of containers, and those attributes whose names occur in any user code that it has come across.
"""

import array
import io
import os
import site
import sys
import sysconfig
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, MappingView
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache, partial, partialmethod
from types import BuiltinMethodType, FunctionType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from .... import nn
from ....core.devices import on_device
from ....core.op import Op
from ....data import DataLoader, Subset, TensorDataset
from ....optim.builtin import Builtin
from ....optim.grad_scaler import GradScaler
from ....optim.lbfgs import LBFGS
from ....optim.lr_scheduler import LRScheduler
from ....optim.optimizer import Optimizer
from ....random import Generator
from ....tensors.tensor import Tensor
from .bytecode import Mentions, mentions
from .guards import ATTRIBUTE, CELL, CODE, CONTENTS, ENTRY, LENGTH, MISSING, PLAIN, Access, Guards, describe_key
from .rngs import Generators, makes_generator, state_reader

_ALWAYS_NAMED = {"forward", "step", "__wrapped__"}
_OWN_STATE = {  # what minigrad's code reads of an object; the first class that fits counts
    nn.Module: {"training", "_hooks"},
    LBFGS: {"param_groups"},  # its step is never compiled, but its closure may be
    Optimizer: {"param_groups", "state"},
    GradScaler: {"_enabled", "_settings", "_scale", "_growth_tracker", "_overflows", "_stepped"},
    Generator: {"_position"},
    TensorDataset: {"tensors"},
    Subset: {"dataset", "indices"},
    DataLoader: {"batch_size", "drop_last"},
}
_CONSTRUCTORS = {"__new__", "__init__", "__post_init__"}
_CLASS_ACCESS = {"type", "__class__", "replace"}  # ways to call a class without naming it


@cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages()]
    return (*[folder + os.sep for folder in folders], "<frozen")


def _package(name: Any) -> str:
    return str(name).partition(".")[0]


def _slots(kind: type) -> set[str]:
    members = {name: value for base in reversed(kind.__mro__) for name, value in vars(base).items()}
    return {name for name, value in members.items() if isinstance(value, MemberDescriptorType) and name[:2] != "__"}


class Reachable:
    """The `guards` on all that a function can reach, the `tensors` among it, and the random `generators`."""

    def __init__(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
        self.guards = Guards()
        self.tensors: dict[Tensor, None] = {}  # an ordered set
        self.convertible: dict[Tensor, str] = {}  # those of modules, which `astype` and `to` change, with their paths
        self._optimizers: list[tuple[Optimizer, dict[Tensor, Any]]] = []
        self._caches: list[tuple[str, Any, int]] = []  # each with its misses so far
        self.containers: list[Any] = []
        self.texts: set[str] = set()
        self.fallback_reason: str | None = None
        self.array_test: str | None = None  # where the code asks whether an argument is an array or a tensor
        self.generators = Generators()
        self._names, self._values, self._strings = set(_ALWAYS_NAMED), set[str](), set[str]()
        self._computes_names = False
        self._namespaces: dict[type, Mapping[str, Any]] = {}  # of the user's classes
        self._named_classes: set[type] = set()
        self._instances = Counter[type]()
        self._slots: Callable[[type], set[str]] = cache(_slots)  # for this walk only, so it keeps no class alive
        self._own_packages = {_package(getattr(function, "__module__", None))}
        self._seen: dict[int, Any] = {}
        self._holders: list[tuple[str, Any, Any]] = []  # looked at again whenever there are new names
        self._queue = deque([(getattr(function, "__name__", type(function).__name__), function), *arguments.items()])
        while self._queue:
            while self._queue:
                self._visit(*self._queue.popleft())
            for holder in self._holders:
                self._attributes(*holder)

    @property
    def asks_about_history(self) -> bool:
        """Whether the code may depend on a tensor in a way that no op shows."""
        return not self._names.isdisjoint(("requires_grad", "is_leaf"))

    def filled_cache(self) -> str | None:
        """The path of an `lru_cache` that has since got an entry. A tensor in that would be taken for a constant."""
        return next((path for path, cached, misses in self._caches if cached.cache_info().misses != misses), None)

    def forget_new_optimizer_state(self) -> None:
        """Drop the optimizer state that an undone call created. A trace restores only what existed before it."""
        for optimizer, state in self._optimizers:
            optimizer.state.clear()
            for param, (own, contents) in state.items():
                own.clear()
                own.update(contents)
                optimizer.state[param] = own

    def _follow(self, path: str, access: Access, holder: Any, key: Any = None) -> None:
        if self._is_new(value := self.guards.add(path, access, holder, key)):
            self._queue.append((path, value))

    def _is_new(self, item: Any) -> bool:
        if isinstance(item, str):
            return item not in self.texts
        return not (isinstance(item, PLAIN) or item is MISSING or id(item) in self._seen)

    def _visit(self, path: str, item: Any) -> None:
        if not self._is_new(item):
            return
        self._seen[id(item)] = item
        if isinstance(item, str):
            self.texts.add(item)
        elif isinstance(item, Tensor):
            self.tensors[item] = None
            self._holders.append((path, item, getattr(item, "__dict__", {})))
            self._queue += hooks_of(path, item).items()
        elif isinstance(item, np.ndarray):
            self.guards.add(path, CONTENTS, item)
            self._queue += [(f"an item of {path}", each) for each in (item.flat if item.dtype == object else ())]
        elif on_device(item):
            self.fallback_reason = f"it cannot see changes to the CuPy array {path}; make that a tensor"
        elif isinstance(item, FunctionType):
            self._function(path, item)
        elif isinstance(item, MethodType):
            self._queue += [(path, item.__func__), (f"{path}.__self__", item.__self__)]
        elif isinstance(item, partial | partialmethod):
            self._queue += [(path, item.func), (f"{path}.args", item.args), (f"{path}.keywords", item.keywords)]
        elif isinstance(item, property | staticmethod | classmethod):
            self._queue += [(path, getattr(item, part, None)) for part in ("fget", "fset", "__func__")]
            if isinstance(item, classmethod):  # it is handed its class, and may call that
                self._names.add("__class__")
        elif isinstance(item, weakref.ref):
            self._queue.append((f"{path}()", item()))
        elif isinstance(item, MappingView):
            self._queue.append((path, getattr(item, "mapping", None)))
        elif isinstance(item, type):
            self._named_classes.update(item.__mro__)
            self._classes(item)
        elif (read := state_reader(item)) is not None:
            self.generators.add(path, read)
        elif isinstance(item, Iterator) and not isinstance(item, io.IOBase):
            self.fallback_reason = f"it can advance the iterator {path}"
        elif isinstance(item, ModuleType):
            if self._is_users(item.__name__, vars(item).get("__file__")):
                self._holders.append((path, item, vars(item)))
        else:
            self._object(path, item)

    def _object(self, path: str, item: Any) -> None:
        if isinstance(item, dict | MappingProxyType | list | set | deque | bytearray | array.array):
            self.containers.append(item)
            self.guards.add_items(path, item)
        if isinstance(item, dict | MappingProxyType):
            self._queue += [(f"{path}[{describe_key(key)}]", value) for key, value in item.items()]
            self._queue += [(f"a key of {path}", key) for key in item]
        elif isinstance(item, list | tuple | set | frozenset | deque):
            self._queue += [(f"{path}[{position}]", value) for position, value in enumerate(item)]
        elif isinstance(item, BuiltinMethodType) and not isinstance(item.__self__, ModuleType):
            self._queue.append((f"{path}.__self__", item.__self__))  # such as `log.append`
        if isinstance(item, nn.Module | Optimizer):
            self._own_packages.update(_package(kind.__module__) for kind in type(item).__mro__)
        if isinstance(item, Optimizer):
            self._optimizers.append((item, {param: (own, {**own}) for param, own in item.state.items()}))
        if type(item) is type(_library_folders):  # any `lru_cache`
            self._caches.append((path, item, item.cache_info().misses))
        own = getattr(item, "__dict__", {})
        self._holders.append((path, item, own))
        if hasattr(item, "__dict__") and not isinstance(item, Op):
            self.containers.append(own)
            self.guards.add(f"the attributes of {path}", LENGTH, own)
        self._instances.update(type(item).__mro__)
        self._classes(type(item), item)

    def _classes(self, last: type, instance: Any = None) -> None:
        is_inline = issubclass(last, Op) and (last if instance is None else instance).inline
        for kind in filter(self._is_users_class, last.__mro__):
            if (own := self._namespaces.get(kind)) is None:
                own = self._namespaces[kind] = vars(kind)
                self._holders.append((kind.__name__, kind, own))
                self.guards.add(f"the attributes of {kind.__name__}", LENGTH, own)
            for name in ("forward", "backward") if is_inline else ():  # they are traced, so their reads are compiled in
                self._follow(f"{kind.__name__}.{name}", ENTRY, own, name)

    def _is_users(self, module: Any, file: str | None) -> bool:
        """Whether code is the user's: not installed, or from the package of the function or of a model."""
        if _package(module) in ("minigrad", "builtins", "numpy"):  # on tensors, NumPy's functions are ours
            return False
        return _package(module) in self._own_packages or (file is not None and not file.startswith(_library_folders()))

    def _is_users_class(self, kind: type) -> bool:
        module = sys.modules.get(kind.__module__)
        return self._is_users(kind.__module__, getattr(module, "__file__", None) if module else "<unlisted>")

    def _function(self, path: str, function: FunctionType) -> None:
        self._queue.append((path, wrapped := vars(function).get("__wrapped__")))
        if not self._is_users(function.__globals__.get("__name__"), function.__code__.co_filename):
            for cell in () if wrapped else function.__closure__ or ():  # a library's wrapper that does not say so
                with suppress(ValueError):  # an empty cell
                    if callable(cell.cell_contents):
                        self._queue.append((path, cell.cell_contents))
            return
        self.guards.add(f"the code of {path}", CODE, function)  # a notebook's autoreload replaces it
        self._holders.append((path, function, vars(function)))
        self._queue += [(f"a default of {path}", each) for each in (function.__defaults__, function.__kwdefaults__)]
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            self._follow(name, CELL, cell)
        self._code(mentions(function.__code__), function.__globals__)

    def _code(self, code: Mentions, namespace: dict[str, Any]) -> None:
        self._names |= code.names
        self._values |= code.values
        self._strings |= code.strings
        self.texts |= code.texts
        self._computes_names |= code.computes_names
        self.array_test = self.array_test or code.array_test
        package = str(namespace.get("__package__"))
        for name in code.imports:
            modules = name, _package(name), package, f"{package}.{name}"  # it may be relative
            self._queue += [(module, sys.modules.get(module)) for module in modules]
        for (name, *attributes), line in code.globals.items():
            self._follow(name, ENTRY, namespace, name)
            if makes_generator(namespace.get(name), attributes):
                self.fallback_reason = f"it draws from np.random at {line}; use mg.random"

    def _attributes(self, path: str, holder: Any, own: Mapping[str, Any]) -> None:
        if isinstance(holder, type):
            names = [name for name, value in own.items() if self._matters_in_class(holder, name, value)]
            if issubclass(holder, Op):  # unless inline, they are called back, and read what they reach afresh
                names = [name for name in names if name not in ("forward", "backward")]
        else:
            everything = not isinstance(holder, ModuleType) and self._may_read_anything(type(holder))
            names = [name for name in own if everything or self._matters(holder, name, own[name])]
            for name in self._slots(type(holder)) & self._names:
                self._follow(f"{path}.{name}", ATTRIBUTE, holder, name)
        if isinstance(holder, Builtin):
            self._settings(path, holder)
        for name in names:
            self._follow(f"{path}.{name}", ENTRY, own, name)
            if isinstance(holder, nn.Module) and isinstance(own[name], Tensor):
                self.convertible[own[name]] = f"{path}.{name}"

    def _matters_in_class(self, kind: type, name: str, value: Any) -> bool:
        if name in self._names:
            return True
        if not name.startswith("__"):
            return self._may_compute(name, value)
        if not isinstance(value, FunctionType):
            return False
        # Python calls special methods unnamed. But these name every attribute, even a counter that other code keeps.
        is_named = kind in self._named_classes or not self._names.isdisjoint(_CLASS_ACCESS)
        if name == "__eq__" and is_dataclass(kind):
            return is_named or self._instances[kind] > 1
        return is_named if name in _CONSTRUCTORS else name not in ("__repr__", "__str__", "__annotate_func__")

    def _may_compute(self, name: str, value: Any) -> bool:
        """Whether a computed name may reach this member of a class or module: a constant, or part of a literal."""
        parts = (part for size in range(2, len(name) + 1) for part in (name[:size], name[-size:]))
        return self._computes_names and (isinstance(value, PLAIN) or not self.texts.isdisjoint(parts))

    def _may_read_anything(self, kind: type) -> bool:
        """Whether attributes are used by computed names, or by a library's container: a `UserDict`, a `Queue`."""
        return self._computes_names or any(
            isinstance(method := getattr(kind, name, None), FunctionType)
            and _package(method.__module__) != "minigrad"
            and not self._is_users(method.__module__, method.__code__.co_filename)
            for name in ("__getitem__", "__getattr__", "put")
        )

    def _matters(self, holder: Any, name: str, value: Any) -> bool:
        """Whether the user's code or minigrad's may read this attribute."""
        if name in (self._values if isinstance(value, PLAIN) else self._names):  # `self.step` is not `opt.step()`
            return True
        if name in next((own for kind, own in _OWN_STATE.items() if isinstance(holder, kind)), ()):
            return True
        if isinstance(holder, nn.Module):
            is_layer = any(
                kind is not nn.Module and _package(kind.__module__) == "minigrad" for kind in type(holder).__mro__
            )
            return is_layer or isinstance(value, Tensor | nn.Module)
        if isinstance(holder, ModuleType):
            return not name.startswith("__") and self._may_compute(name, value)
        if isinstance(holder, LRScheduler):
            return name == "_last_lr" and "get_last_lr" in self._names
        # Tracing calls an op once more than eager mode does, which would use up draws.
        return isinstance(holder, Op) and state_reader(value) is not None

    def _settings(self, path: str, optimizer: Builtin) -> None:
        """The numbers of a built-in optimizer are inputs of the graph, unless the user's code names them too."""
        named = self.texts if "param_groups" in self._names else self._strings
        for position, group in enumerate(optimizer.param_groups):
            self._seen[id(group)] = group
            self.containers.append(group)
            self.guards.add(f"{path}.param_groups[{position}]", LENGTH, group)
            for key in group:
                if key not in optimizer._numbers or key in named:
                    self._follow(f"{path}.param_groups[{position}][{key!r}]", ENTRY, group, key)


def hooks_of(path: str, tensor: Tensor) -> dict[str, Any]:
    """By name, the user's functions that a backward pass would call at this tensor."""
    hooks = tensor._edge[0].hooks if tensor._edge else ()
    return {f"hook {number} of {path}": getattr(hook, "function", hook) for number, (_, hook) in enumerate(hooks)}
