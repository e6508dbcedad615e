"""What a function can reach from outside: through its closure, its globals, a `partial` or its object."""

import inspect
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

from ..frameworks.base import package_of
from .trees import LIBRARIES, RESULTS, Branches, Tree, attributes, branches, is_jax_node, is_module

Reach: TypeAlias = dict[int, tuple[str, Any]]  # objects with their names, by `id`

_OBJECTS, _CHILDREN = 2000, 200  # a function may reach a whole data set


def within_reach(roots: Iterable[tuple[str, Any]]) -> Reach:
    """Each object that these lead to, with its shortest name."""
    found: Reach = {}
    for name, value in (queue := list(roots)):  # grows as it goes
        if id(value) not in found and not isinstance(value, int | float | str | None):
            found[id(value)] = name.lstrip("."), value
            if len(found) < _OBJECTS:
                with suppress(Exception):  # any code may run, and names are only a convenience
                    queue += _members(name, value)
    return found


def _members(name: str, value: Any) -> list[tuple[str, Any]]:
    if is_module(value):
        own = [(f"{path}.{key}".lstrip("."), x) for path, m in value.named_modules() for key, x in vars(m).items()]
        members = [*value.named_parameters(), *[each for each in own if "._" not in f".{each[0]}"]]
        return [(f"{name}.{path}", x) for path, x in members]
    if isinstance(value, MethodType):
        return [(name, value.__self__), (name, value.__func__)]
    if isinstance(value, partial):
        return [
            (name, value.func),
            *zip(argument_names(value.func, len(value.args)), value.args),
            *value.keywords.items(),
        ]
    if hasattr(value, "__wrapped__"):
        return [(name, value.__wrapped__)]
    if isinstance(value, ModuleType) or (callable(value) and package_of(value) in LIBRARIES):
        return []
    if isinstance(value, type):
        return [(f"{value.__name__}.{key}", x) for key, x in vars(value).items() if not key.startswith("__")]
    if isinstance(value, FunctionType):
        return list(_variables(value).items())
    children = found.children if (found := branches(value, RESULTS)) else {}
    return [(name + key, x) for key, x in islice(children.items(), _CHILDREN)]


def _variables(function: FunctionType) -> dict[str, Any]:
    """The globals that a function names, its closure and its defaults."""

    def names(code: CodeType) -> list[str]:
        return [*code.co_names, *[name for each in code.co_consts if type(each) is CodeType for name in names(each)]]

    code, defaults = function.__code__, function.__defaults__ or ()
    found = {name: function.__globals__[name] for name in names(code) if name in function.__globals__}
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # not yet assigned
            found[name] = cell.cell_contents
    return found | dict(zip(code.co_varnames[code.co_argcount - len(defaults) :], defaults))


def argument_names(fn: Any, count: int) -> list[str]:
    names: list[str] = []
    if isinstance(fn, partial) and not hasattr(fn, "forward"):
        return argument_names(fn.func, len(fn.args) + count)[len(fn.args) :]
    with suppress(TypeError, ValueError):
        target = getattr(fn, "forward", fn)
        is_function = getattr(target, "__name__", "") == "apply" and hasattr(target, "__self__")  # one of PyTorch's
        parameters = inspect.signature(
            getattr(target.__self__, "forward", target) if is_function else target
        ).parameters
        names = [name for name, each in parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
        names = names[1:] if is_function and names[:1] == ["ctx"] else names
    return [names[at] if at < len(names) else f"inputs[{at}]" for at in range(count)]


# JAX's arrays never change, so to vary a module's, the function is rebuilt around another module.


def is_jax_module(value: Any) -> bool:
    """Whether this is a model, rather than data: an object that can be called, or a pytree of the user's own class."""
    if isinstance(value, type | FunctionType | MethodType | partial) or package_of(type(value)) in LIBRARIES:
        return False
    is_own_node = is_jax_node(value) and not isinstance(value, tuple | list | dict | None)
    return is_own_node or (callable(value) and bool(attributes(value)))


def _callable(value: Any) -> Branches | None:
    def with_variables(children: list[Any]) -> FunctionType:
        new, code = dict(zip(held, children)), value.__code__
        pairs = zip(code.co_freevars, value.__closure__ or ())
        cells = tuple([CellType(new[name]) if name in new else cell for name, cell in pairs])
        names = code.co_varnames[code.co_argcount - len(value.__defaults__ or ()) :]
        defaults = tuple([new.get(name, x) for name, x in zip(names, value.__defaults__ or ())])
        function = FunctionType(code, value.__globals__ | new, value.__name__, defaults, cells)
        function.__kwdefaults__ = value.__kwdefaults__
        return function

    def with_parts(children: list[Any]) -> Any:
        func, *values = (dict(parts) | dict(zip(held, children))).values()
        return partial(func, *values[: len(value.args)], **dict(zip(value.keywords, values[len(value.args) :])))

    def leads_on(x: Any) -> bool:
        is_small_container = isinstance(x, dict | list | tuple) and len(x) <= _CHILDREN
        return is_small_container or is_jax_module(x) or isinstance(x, FunctionType | MethodType | partial)

    if isinstance(value, MethodType):
        return Branches({"": value.__self__}, lambda children: MethodType(value.__func__, children[0]), True)
    if isinstance(value, partial) and not is_jax_node(value):
        parts = _members("", value)
        held = {name: x for name, x in parts if leads_on(x)}
        return Branches({f".{name}": x for name, x in held.items()}, with_parts, True)
    if isinstance(value, FunctionType) and package_of(value) not in LIBRARIES:
        held = {name: x for name, x in _variables(value).items() if leads_on(x)}
        return Branches({f".{name}": x for name, x in held.items()}, with_variables, True)
    return None


def with_modules(fn: Any) -> Tree:
    """A JAX function as a tree, whose leaves are those of the modules and containers that it uses."""
    return Tree("", fn, [_callable, *RESULTS])
