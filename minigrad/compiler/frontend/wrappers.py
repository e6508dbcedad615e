"""What `jit` returns for a module or another callable object: something that can be copied and pickled with it."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

from ...core.proxies import proxy
from ...nn import Module


def as_module(module: Module, jitted: Any, rebuild: Callable[[Any], Any]) -> Module:
    """A twin of `module` whose calls go to `jitted`. It shares the attributes, and so the members, mode and hooks."""
    return proxy(
        module,
        __call__=staticmethod(jitted),
        __wrapped__=module,
        __new__=lambda _, *args, **kwargs: type(module)(*args, **kwargs),  # for `type(self)(...)`
        __reduce_ex__=lambda *_: (rebuild, (module,)),
        _as_callable=lambda _: JittedCallable(jitted, partial(_rebuilt_as_callable, rebuild)),
        explain=getattr(type(module), "explain", staticmethod(jitted.explain)),
    )


def _rebuilt_as_callable(rebuild: Callable[[Any], Any], module: Module) -> Any:
    return rebuild(module)._as_callable()


class JittedCallable(partial[Any]):
    """A jitted bound method or callable object. Unlike a plain function, it is copied along with that object."""

    __wrapped__: Callable[..., Any]

    def __new__(cls, jitted: Any, rebuild: Callable[[Any], Any]) -> "JittedCallable":
        self = super().__new__(cls, jitted)
        update_wrapper(self, jitted.__wrapped__, updated=())
        vars(self).update(explain=jitted.explain, _rebuild=rebuild)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return vars(self)["_rebuild"], (self.__wrapped__,)
