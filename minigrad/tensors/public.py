"""Turns the functions of `ops`, which give arrays for arrays, into the public ones, which give tensors."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import numpy as np

from ..core import pytree
from ..core.op import Array
from ..ops.base.broadcasts import is_huge, repeats
from .autocast import with_policy
from .spellings import spelled
from .tensor import Tensor, wrap

if TYPE_CHECKING:
    from .signatures import Spelled

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S")


def _as_tensor(result: Array) -> Tensor:
    if isinstance(result, Tensor):
        return result
    # A view may be of the caller's array, which the caller may change.
    return wrap(result) if type(result) is np.ndarray and result.base is None else Tensor(result)


def public_any(function: Callable[P, Any]) -> Callable[P, Any]:
    return _on_tensors(with_policy(function))


def _on_tensors(function: Callable[P, Any]) -> Callable[P, Any]:
    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Any:
        if args and isinstance(args[0], Tensor):
            result = function(*args, **kwargs)
        else:
            given: Any = [Tensor(x) if type(x) is np.ndarray and is_huge(x) and repeats(x) else x for x in args]
            with np.errstate(all="ignore"):  # on arrays, the operators inside are NumPy's, which warn and fill
                result = function(*given, **kwargs)
        if isinstance(result, Tensor):
            return result
        if any(result is x for x in (*args, *kwargs.values())):
            return Tensor(result)
        return pytree.map_leaves(_as_tensor, result)

    return wrapper


def public(function: Callable[P, Array]) -> Callable[P, Tensor]:
    return public_any(function)


def public_as(kind: type[R], function: Callable[P, Any]) -> Callable[P, R]:
    """`public` for a function with several results, typed to return this `kind`."""
    return public_any(function)


def public_spelled(function: Callable[P, Array]) -> "Spelled[P, Tensor, Tensor]":
    """`public` for a function that also takes PyTorch's form of the call, such as `dim=` for its axis."""
    return public_spelled_as(Tensor, Tensor, function)


def public_spelled_as(ours: type[R], theirs: type[S], function: Callable[P, Any]) -> "Spelled[P, R, S]":
    """`public_spelled`, typed to return one kind for NumPy's form and one for PyTorch's."""
    return _on_tensors(spelled(function))  # type: ignore[return-value]


def making(function: Callable[P, Tensor]) -> "Spelled[P, Tensor, Tensor]":
    """A function that makes a tensor, with PyTorch's form of the call too."""
    return spelled(function)  # type: ignore[no-any-return]
