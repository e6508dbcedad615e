"""Dispatch of NumPy's functions on tensors: the registry behind `__array_ufunc__` and `__array_function__`."""

from collections.abc import Callable, Mapping
from functools import cache
from importlib import import_module
from inspect import Parameter, signature
from typing import Any, TypeVar

import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])

IMPLEMENTATIONS: dict[Callable[..., Any], Callable[..., Any]] = {}
# The rarer functions and the methods of ufuncs. The package `compositions` fills this, when it is first needed.
COMPOSITIONS: dict[Callable[..., Any], Callable[..., Any]] = {}


def implements(*originals: Callable[..., Any]) -> Callable[[Function], Function]:
    """Register the decorated function as the implementation of NumPy's `originals` for tensors."""

    def register(function: Function) -> Function:
        IMPLEMENTATIONS.update(dict.fromkeys(originals, function))
        return function

    return register


def implementation(original: Callable[..., Any]) -> Callable[..., Any]:
    if original in IMPLEMENTATIONS:
        return IMPLEMENTATIONS[original]
    if original not in COMPOSITIONS:
        import_module("minigrad.compositions")
    if original in IMPLEMENTATIONS:  # an FFT, which has loaded with those
        return IMPLEMENTATIONS[original]
    if original not in COMPOSITIONS:
        if isinstance(original, np.ufunc) and not hasattr(np, original.__name__):
            raise TypeError(
                f"the ufunc {original.__name__} takes no tensors. Those of scipy.special do if they are in "
                "minigrad.array_api.special, and a few more with SCIPY_ARRAY_API=1 set before SciPy is imported"
            )
        raise TypeError(
            f"minigrad has no {original.__name__}; call it on tensor.numpy(), which drops the gradient, "
            "or write it as an mg.Op"
        )
    return COMPOSITIONS[original]


def check_stands_in(original: Callable[..., Any]) -> None:
    """Raise unless our function may run where the user called NumPy's on arrays.

    A composition may not: it may write to its operand, take indices among its data, or pick another valid order.
    """
    if original not in IMPLEMENTATIONS:
        raise TypeError(f"minigrad has no {original.__name__} that can stand in for NumPy's on arrays")


def call_instead(original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call our function with arguments that are meant for NumPy's.

    The operands may have other names here, and options other places. One that we lack passes only at its default.
    """
    function = implementation(original)
    theirs, ours = _parameters(original), _parameters(function)
    if not (theirs and ours):
        return function(*args, **kwargs)
    given = dict(zip(theirs, args)) | kwargs
    required = [name for name, own in zip(theirs, ours.values()) if _is_operand(own)]
    operands = [given.pop(name) for name in required if name in given]
    options = {name: value for name, value in given.items() if name in ours or not _is_default(value, theirs.get(name))}
    return function(*operands, **options)


@cache
def _parameters(function: Callable[..., Any]) -> Mapping[str, Parameter]:
    """The parameters of `function`; empty if its positional arguments cannot be matched to names."""
    try:
        parameters = signature(function).parameters
    except ValueError:  # written in C
        return {}
    return {} if any(each.kind is each.VAR_POSITIONAL for each in parameters.values()) else parameters


def _is_operand(parameter: Parameter) -> bool:
    return parameter.default is parameter.empty and parameter.kind < parameter.VAR_POSITIONAL


def _is_default(value: Any, parameter: Parameter | None) -> bool:
    return parameter is not None and type(value) is type(parameter.default) and value == parameter.default
