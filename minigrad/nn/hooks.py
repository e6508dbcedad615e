"""Forward hooks and pre-hooks: functions that run after and before a module's `forward`."""

import weakref
from collections.abc import Callable
from typing import Any, Self, TypeAlias

# "before" or "after", the function, and whether it takes the keyword arguments too.
Hook: TypeAlias = tuple[str, Callable[..., Any], bool]


class RemovableHandle:
    """A handle that takes a hook off its module, on `remove()` or at the end of a `with` block."""

    def __init__(self, module: Any, hook: Hook) -> None:
        self._module, self._hook = weakref.ref(module), hook

    def remove(self) -> None:
        """Stop calling the hook."""
        if (module := self._module()) is not None:
            module._hooks = tuple([hook for hook in module._hooks if hook is not self._hook])
            if not module._hooks:
                del module._hooks  # as it was before, so that the guards of code compiled then hold again

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def __reduce__(self) -> tuple[Any, ...]:
        return RemovableHandle, (self._module(), self._hook)  # a copy's handle acts on the copy


def add_hook(module: Any, hook: Hook, prepend: bool) -> RemovableHandle:
    if not callable(hook[1]):
        raise TypeError(f"a hook must be a function, not a {type(hook[1]).__name__}")
    module._hooks = (hook, *module._hooks) if prepend else (*module._hooks, hook)
    return RemovableHandle(module, hook)


def call_with_hooks(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    for when, function, with_kwargs in module._hooks:
        if when == "before" and with_kwargs:
            if (changed := function(module, args, kwargs)) is not None:
                if not (isinstance(changed, tuple) and len(changed) == 2 and isinstance(changed[1], dict)):
                    raise TypeError("a forward pre-hook with_kwargs must return None or (args, kwargs)")
                args, kwargs = changed
        elif when == "before" and (changed := function(module, args)) is not None:
            args = changed if isinstance(changed, tuple) else (changed,)
    output = module.forward(*args, **kwargs)
    for when, function, with_kwargs in module._hooks:
        if when == "after":
            changed = function(module, args, kwargs, output) if with_kwargs else function(module, args, output)
            output = output if changed is None else changed
    return output
