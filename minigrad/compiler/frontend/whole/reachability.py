"""Guarding all the Python state that the lines of a call can reach, or else denying that the call is closed.

Each line is shown to `Reachable` before it first runs. From the variables that it loads, the walk follows the items of
containers, and those attributes that any line has named. So a line can get at no object that the walk has not seen, and
anything that guards do not understand is a `Denial`.
"""

import builtins
import collections
from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import nullcontext
from enum import Enum, EnumType
from functools import cached_property, partial
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from .... import nn
from ....core.quantized import CodedType
from ....core.sizes import Size
from ....ops.base.operands import LateArray
from ....optim.builtin import Builtin
from ....optim.grad_scaler import GradScaler
from ....optim.optimizer import Optimizer
from ....random import Generator
from ....tensors.tensor import Tensor
from . import guards as access
from .bytecode import Chain, Line, nested
from .guards import MISSING, PLAIN, Access, Guards, describe_key
from .purity import OWN_KINDS, OWN_VALUES, is_own, is_pure, is_safe_attribute

_MOST_ITEMS, _MOST_BYTES, _MOST_GUARDS = 256, 1 << 14, 50_000  # of a container, of an array, in all
_OWN_STATE = {  # what minigrad's code reads of an object
    nn.Module: {"training", "_hooks", "forward"},
    GradScaler: {"_enabled", "_settings", "_scale", "_growth_tracker", "_overflows", "_stepped"},
    Generator: {"_position"},
    nullcontext: {"enter_result"},
}
_SHOWS_SETTINGS = {"param_groups", "state_dict", "load_state_dict"}  # of an optimizer
_FIELD = type(collections.namedtuple("Sample", "field").field)  # type: ignore[attr-defined]
_INERT = (*PLAIN, CodedType, Size, LateArray)
_FORMATTERS = {"format", "format_map"}  # whose text may name any attribute
_FROZEN_INIT = "__dataclass_builtins_object__"  # whose `__setattr__` fills a new frozen dataclass
_DESCRIPTORS = (property, cached_property, staticmethod, classmethod)


class Denial(Exception):
    """Why a function is not closed."""


class Reachable:
    """The `guards` on all that the lines so far can reach, and the `tensors` among it."""

    def __init__(self, *, is_for_one_run: bool = False) -> None:
        """Guards that are only to watch one run, and to undo it, may be on far more than those for every call."""
        self.guards, self._is_for_one_run = Guards(), is_for_one_run
        self._most_items, self._most_bytes = (_MOST_GUARDS, 1 << 26) if is_for_one_run else (_MOST_ITEMS, _MOST_BYTES)
        self.tensors: dict[Tensor, None] = {}  # an ordered set
        self.convertible: dict[Tensor, str] = {}  # those of modules, which `astype` and `to` change, with their paths
        self.seen: dict[int, Any] = {}
        self._names: set[str] = set()  # of attributes
        self._methods: set[str] = set()  # those that are only called, which no number can be
        self._reads_anything = self._shows_namespaces = False
        self._holders: list[tuple[str, Any, Mapping[str, Any]]] = []  # looked at again whenever there are new names
        self._functions = defaultdict[int, list[FunctionType]](list)  # by the id of their code, or of code in it
        self._cells = defaultdict[int, set[Chain]](set)  # what each code has loaded of enclosing functions
        self._members = defaultdict[int, set[str]](set)  # the names under which classes hold each code
        self._entered: set[int] = set()
        self._queue = deque[tuple[str, Any]]()

    @property
    def asks_about_history(self) -> bool:
        """Whether the code may depend on a tensor in a way that no op shows."""
        return self._reads_anything or not self._names.isdisjoint(("requires_grad", "is_leaf"))

    def has_reached(self, code: CodeType) -> bool:
        return id(code) in self._functions

    def start_from(self, roots: Mapping[str, Any]) -> None:
        self._queue += roots.items()
        self._walk()

    def enter(self, code: CodeType) -> None:
        """Guard what makes this code run: a method may be called without being named, as `forward` is."""
        self._entered.add(id(code))
        for function in self._functions[id(code)]:
            self._guard_function(function)
        self._name(self._members[id(code)], self._methods)
        self._walk()

    def add_line(self, code: CodeType, namespace: dict[str, Any], line: Line) -> None:
        unsafe = [name for name in (*line.attributes, *line.methods) if not is_safe_attribute(name)]
        if unsafe and _FROZEN_INIT not in code.co_freevars:
            raise Denial(f"it uses .{unsafe[0]}")
        if line.other:
            raise Denial(f"it has {line.other}")
        for name, *attributes in line.globals:
            if (value := self.guards.add(name, access.ENTRY, namespace, name)) is MISSING:
                value = vars(builtins).get(name)
            self._follow_chain(name, value, attributes)
        for chain in line.cells:
            self._cells[id(code)].add(chain)
            for function in self._functions[id(code)]:
                self._follow_cell(function, chain)
        self._name(line.attributes, self._names)
        self._name(line.methods, self._methods)
        if line.matches_class or not _FORMATTERS.isdisjoint(line.methods):
            self._read_anything()
        if line.formats_or_compares:
            self._show_namespaces()
        self._walk()

    def read_fields(self, record: Any) -> None:
        self._name(set(getattr(record, "__dataclass_fields__", ())), self._names)
        self._walk()

    def take_state_anew(self, optimizer: Optimizer) -> None:
        """Guard an optimizer's state as it is now. Making it is no side effect that the next call would repeat."""
        if id(optimizer.state) in self.seen:
            for container in (optimizer.state, *optimizer.state.values()):
                self.guards.forget(container)
                self.seen.pop(id(container), None)
            self._optimizer(next(path for path, holder, _ in self._holders if holder is optimizer), optimizer)
            self._walk()

    def _name(self, names: set[str], known: set[str]) -> None:
        if new := names - known:
            known |= new
            for holder in self._holders:
                self._attributes(*holder, new)

    def _read_anything(self) -> None:
        if not self._reads_anything:
            self._reads_anything = True
            for holder in self._holders:
                self._attributes(*holder)

    def _show_namespaces(self) -> None:
        """Code in C shows and compares a `SimpleNamespace`, and so reads attributes that no line names."""
        if not self._shows_namespaces:
            self._shows_namespaces = True
            for holder in self._holders:
                self._attributes(*holder)

    def _walk(self) -> None:
        while self._queue:
            path, item = self._queue.popleft()
            if isinstance(item, Enum):
                self._queue.append((f"{path}.value", item.value))
            elif not (isinstance(item, _INERT) or item is MISSING or id(item) in self.seen):
                self.seen[id(item)] = item
                self._visit(path, item)
        if len(self.guards) > _MOST_GUARDS:
            raise Denial("it can reach too much to check on each call")

    def _follow(self, path: str, how: Access, holder: Any, key: Any = None) -> None:
        self._queue.append((path, self.guards.add(path, how, holder, key)))

    def _follow_chain(self, path: str, item: Any, attributes: list[str]) -> None:
        """Follow a variable. A module may only be gone through, so that just what is named of it counts."""
        for name in attributes:
            if not isinstance(item, ModuleType):
                break
            path, module = f"{path}.{name}", item
            if name not in vars(module) and module.__name__.partition(".")[0] in ("minigrad", "numpy"):
                getattr(module, name, None)  # they load parts on first use
            if (item := self.guards.add(path, access.ENTRY, vars(module), name)) is MISSING:
                raise Denial(f"it uses {path}")
        self._queue.append((path, item))

    def _follow_cell(self, function: FunctionType, chain: Chain) -> None:
        name, *attributes = chain
        if cell := dict(zip(function.__code__.co_freevars, function.__closure__ or ())).get(name):
            self._follow_chain(name, self.guards.add(name, access.CELL, cell), attributes)

    def _visit(self, path: str, item: Any) -> None:
        if is_pure(item) or (item is np.errstate and self._is_for_one_run):  # no callback is traced out of its block
            if item is getattr or item is hasattr:
                self._read_anything()
            if item is str or item is repr:
                self._show_namespaces()
            if isinstance(item, EnumType):
                self._queue += [(path, member) for member in list[Enum](item)]
            if isinstance(item, FunctionType) and "__wrapped__" in vars(item):  # such as the result of `mg.grad`
                self._queue.append((path, item.__wrapped__))  # type: ignore[attr-defined]
                self._hold_instance(path, item)
        elif isinstance(item, FunctionType) and not is_own(item):
            self._function(path, item)
        elif isinstance(item, type) and not is_own(item):
            self._class(path, item)
        elif type(item) is np.ndarray and item.nbytes <= self._most_bytes and not item.dtype.hasobject:
            self.guards.add(path, access.CONTENTS, item)
        elif isinstance(item, MethodType):
            self._queue += [(path, item.__func__), (path.rpartition(".")[0] or path, item.__self__)]
        elif isinstance(item, BuiltinMethodType) and isinstance(item.__self__, list | dict | set | deque | str):
            self._queue.append((f"{path}.__self__", item.__self__))  # such as `log.append`
        elif isinstance(item, partial):
            self._queue += [(path, item.func), (f"{path}.args", item.args), (f"{path}.keywords", item.keywords)]
        elif isinstance(item, _DESCRIPTORS):
            self._queue += [(path, each) for each in _functions_in(item)]
        elif isinstance(item, ModuleType) and item.__name__.partition(".")[0] in ("minigrad", "numpy"):  # as `xp`
            self._hold(path, item, vars(item))
        elif isinstance(item, type | FunctionType | BuiltinMethodType | ModuleType | np.ndarray):
            raise Denial(f"it uses {path}")
        elif not isinstance(item, MemberDescriptorType | _FIELD):
            self._object(path, item)

    def _function(self, path: str, function: FunctionType) -> None:
        self._hold_instance(path, function)
        for code in nested(function.__code__):
            self._functions[id(code)].append(function)
            for chain in self._cells.get(id(code), ()):
                self._follow_cell(function, chain)
        if id(function.__code__) in self._entered:  # as another closure
            self._guard_function(function)

    def _guard_function(self, function: FunctionType) -> None:
        name = function.__qualname__
        self.guards.add(f"the code of {name}", access.CODE, function)  # a notebook's autoreload replaces it
        self._follow(f"a default of {name}", access.DEFAULTS, function)
        self._queue.append((f"a default of {name}", function.__kwdefaults__))

    def _class(self, path: str, kind: type) -> None:
        own = vars(kind)
        self.guards.add(f"the attributes of {kind.__name__}", access.LENGTH, own)
        self._queue += [(path, base) for base in (*kind.__bases__, type(kind)) if not (is_own(base) or base is type)]
        for name, member in own.items():
            for function in _functions_in(member):
                self._members[id(function.__code__)].add(name)
                self._queue.append((f"{kind.__name__}.{name}", function))
            if name.startswith("__") and callable(member) and not _functions_in(member):  # such as a method in C
                raise Denial(f"it uses {path}" if "__call__" in own else f"it uses {path}, a {kind.__name__}")
        self._hold(kind.__name__, kind, own)

    def _object(self, path: str, item: Any) -> None:
        kind = type(item)
        if isinstance(item, dict | list | tuple | set | frozenset | deque):
            self._items(path, item, self._most_items)
        if any(is_own(base) for base in kind.__mro__) and not isinstance(item, (*OWN_KINDS, tuple)):
            raise Denial(f"it uses {path}, a {kind.__name__}")
        if not (is_own(kind) or is_pure(kind)):
            self._queue.append((path, kind))
            self.guards.add(f"the class of {path}", access.CLASS, item)
        elif kind is not object and not isinstance(
            item, (*OWN_KINDS, dict, list, tuple, set, frozenset, deque, SimpleNamespace, nullcontext)
        ):
            raise Denial(f"it uses {path}, a {kind.__name__}")  # an iterator, say
        if isinstance(item, Tensor):
            self.tensors[item] = None
            self._queue += hooks_of(path, item).items()
        if isinstance(item, nn.ModuleDict | nn.ParameterDict):
            self.guards.add(f"the order of {path}", access.ORDER, vars(item))
        if isinstance(item, nn.Module):
            layer = next(base for base in kind.__mro__ if "forward" in vars(base))
            self._follow(f"{layer.__name__}.forward", access.MEMBER, layer, "forward")  # ours too can be patched
        if hasattr(item, "__dict__") and not isinstance(item, Tensor | SimpleNamespace):
            self.guards.add(f"the attributes of {path}", access.ATTRIBUTE, item, "__dict__")
        self._hold_instance(path, item)

    def _hold_instance(self, path: str, item: Any) -> None:
        if hasattr(item, "__dict__"):
            self.guards.add(f"the attributes of {path}", access.LENGTH, vars(item))
        self._hold(path, item, getattr(item, "__dict__", {}))

    def _items(self, path: str, container: Any, most: int) -> None:
        if len(container) > most:
            raise Denial(f"it uses {path}, which has too many items to check on each call")
        if not isinstance(container, tuple | frozenset):
            self.guards.add_items(path, container)
        if isinstance(container, dict):
            self._queue += [(f"{path}[{describe_key(key)}]", value) for key, value in dict.items(container)]
            self._queue += [(f"a key of {path}", key) for key in dict.keys(container)]
            self._queue.append((path, container.default_factory if isinstance(container, defaultdict) else None))
            if len(container) > 1 and most == self._most_items:
                self.guards.add(f"the order of {path}", access.ORDER, container)
        else:
            self._queue += [(f"{path}[{position}]", value) for position, value in enumerate(container)]

    def _hold(self, path: str, holder: Any, own: Mapping[str, Any]) -> None:
        self._holders.append((path, holder, own))
        self._attributes(path, holder, own)

    def _attributes(self, path: str, holder: Any, own: Mapping[str, Any], new: set[str] | None = None) -> None:
        """Follow the attributes that may be read: all such, or only among the `new` names."""
        if isinstance(holder, Optimizer):
            self._optimizer(path, holder)
        if isinstance(holder, ModuleType):
            if self._reads_anything:
                raise Denial(f"it uses {path}")
            for name in (self._names | self._methods if new is None else new).intersection(dir(holder)):
                getattr(holder, name, None)  # it loads parts on first use
        for name in list(own) if new is None else new & own.keys():
            if self._may_read(holder, name, own[name]):
                how, where = (access.MEMBER, holder) if isinstance(holder, type) else (access.ENTRY, own)
                self._follow(f"{path}.{name}", how, where, name)
                if isinstance(holder, nn.Module) and isinstance(own[name], Tensor):
                    self.convertible[own[name]] = f"{path}.{name}"
            elif isinstance(holder, nn.Module) and (own[name] is None or callable(own[name])):
                self.guards.add(f"{path}.{name}", access.ENTRY, own, name)  # a member may take its place
        for name in () if isinstance(holder, (type, Tensor, FunctionType)) else _slots(type(holder)):
            if self._reads_anything or name in self._names or name in self._methods:
                self._follow(f"{path}.{name}", access.ATTRIBUTE, holder, name)
        if not (isinstance(holder, type) or is_pure(kind := type(holder))) and hasattr(holder, "__dict__"):
            for name in (self._names | self._methods if new is None else new) - own.keys():
                if name in vars(kind):  # an instance may come to shadow it
                    self.guards.add(f"{path}.{name}", access.ENTRY, own, name)

    def _may_read(self, holder: Any, name: str, value: Any) -> bool:
        """Whether the user's code or minigrad's may read this attribute."""
        if name in self._names or (name in self._methods and not isinstance(value, PLAIN)):
            return True
        if self._reads_anything and not name.startswith("__") and name not in ("_packed", "_abc_impl"):
            return True
        if isinstance(holder, type):
            return False
        if any(isinstance(holder, kind) and name in names for kind, names in _OWN_STATE.items()):
            return True
        if isinstance(holder, nn.Module):
            is_layer = any(kind is not nn.Module and is_own(kind) for kind in type(holder).__mro__)
            return is_layer or isinstance(value, Tensor | nn.Module)
        if isinstance(holder, SimpleNamespace):
            return self._shows_namespaces and isinstance(value, (*PLAIN, list, tuple, dict, SimpleNamespace))
        return isinstance(holder, OWN_VALUES)

    def _optimizer(self, path: str, optimizer: Optimizer) -> None:
        """The numbers of a built-in optimizer are inputs of the graph, unless the user's code may see them too."""
        groups = optimizer.param_groups
        named = self._names | self._methods
        is_shown = self._reads_anything or not _SHOWS_SETTINGS.isdisjoint(named)
        self.guards.add(f"{path}.param_groups", access.ENTRY, vars(optimizer), "param_groups")
        self.guards.add_items(f"{path}.param_groups", groups)
        large = {f"{path}.param_groups[{at}]['params']": group["params"] for at, group in enumerate(groups)}
        if is_shown or not named.isdisjoint(("step", "state")):
            large[f"{path}.state"] = self.guards.add(f"{path}.state", access.ENTRY, vars(optimizer), "state")
        for name, container in large.items():
            if id(container) not in self.seen:
                self.seen[id(container)] = container
                self._items(name, container, _MOST_GUARDS)
        hidden = optimizer._numbers if isinstance(optimizer, Builtin) and not is_shown else ()
        for position, group in enumerate(groups):
            self.guards.add(f"{path}.param_groups[{position}]", access.LENGTH, group)
            for key in group.keys() - {*hidden, "param_names"}:
                self._follow(f"{path}.param_groups[{position}][{key!r}]", access.ENTRY, group, key)


def _functions_in(member: Any) -> list[FunctionType]:
    """The Python functions that a member of a class runs, under any decorators that say what they wrap."""
    if isinstance(member, _DESCRIPTORS):
        parts = [getattr(member, name, None) for name in ("fget", "fset", "fdel", "func", "__func__")]
        return [function for part in parts for function in _functions_in(part)]
    if not isinstance(member, FunctionType):
        return []
    return [member, *_functions_in(vars(member).get("__wrapped__"))]


def _slots(kind: type) -> list[str]:
    members = [each for base in kind.__mro__ if not is_pure(base) for each in vars(base).items()]
    return [name for name, member in members if isinstance(member, MemberDescriptorType) and name[:2] != "__"]


def hooks_of(path: str, tensor: Tensor) -> dict[str, Any]:
    """By name, the user's functions that a backward pass would call at this tensor."""
    hooks = tensor._edge[0].hooks if tensor._edge else ()
    return {f"hook {number} of {path}": getattr(hook, "function", hook) for number, (_, hook) in enumerate(hooks)}
