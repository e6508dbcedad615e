"""Seeing each call of a `torch.autograd.Function`. PyTorch has no hook for that, so this relies on its insides."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .base import package_of

_FOR_CUSTOM_OP = "GeneratedBackwardFor_"  # what `torch.library.register_autograd` puts before the name of an op


@contextmanager
def around_functions(around: Callable[..., Any]) -> Iterator[None]:
    """A block in which `around(kind, apply, args, kwargs)` makes each call, outside the transforms of `torch.func`."""
    # In the base class, since users keep `Function.apply` under names of their own.
    base = sys.modules["torch"].autograd.Function.__base__
    outer = vars(base).get("apply")

    def apply(kind: type, *args: Any, **kwargs: Any) -> Any:
        return around(kind, outer.__get__(None, kind) if outer else super(base, kind).apply, args, kwargs)

    base.apply = classmethod(apply)
    try:
        yield
    finally:
        if outer:
            base.apply = outer
        else:
            del base.apply


@contextmanager
def before_transformed_functions(note: Callable[[Any, list[Any]], object]) -> Iterator[None]:
    """A block in which `note(kind, args)` is told of each call under `torch.func`, with one example's plain tensors."""
    torch = sys.modules["torch"]
    module, transforms = torch.autograd.function, torch._C._functorch
    outer = module.custom_function_call

    def plain(x: Any, requires_grad: bool = False) -> Any:
        if not torch.is_tensor(x):
            return x
        if not transforms.is_functorch_wrapped_tensor(x):
            return x.detach().requires_grad_(requires_grad or x.requires_grad)
        inner, axis = plain(transforms.get_unwrapped(x), requires_grad or x.requires_grad), transforms.maybe_get_bdim(x)
        return inner.select(axis, 0) if axis >= 0 and inner.numel() else inner

    def call(kind: type, *args: Any, **kwargs: Any) -> Any:
        with torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack():
            note(kind, list(map(plain, args)))
        return outer(kind, *args, **kwargs)

    module.custom_function_call = call
    try:
        yield
    finally:
        module.custom_function_call = outer


def users_name(kind: type) -> str | None:
    """The name that the user has given to this function; `None` if it is PyTorch's own."""
    if kind.__name__.startswith(_FOR_CUSTOM_OP):
        return kind.__name__.removeprefix(_FOR_CUSTOM_OP).removesuffix("_default")
    return None if package_of(kind) == "torch" else kind.__name__
