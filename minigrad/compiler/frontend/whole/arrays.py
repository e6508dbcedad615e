"""NumPy arrays among a closed function's arguments: inputs of the graph, for as long as they can mean what they do."""

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ....core import pytree
from ....core.op import Array
from ....ops.base.numpy_api import call_instead, check_stands_in
from ....ops.base.numpy_typing import call_ufunc
from ....ops.base.operands import LateArray
from ....tensors.tensor import Tensor, independent
from .floats import concrete

_METHODS = {"astype", "copy", "flatten", "ravel", "reshape", "squeeze", "swapaxes", "transpose"}
_METHODS |= {"clip", "max", "mean", "min", "std", "sum", "var"}


class Unsupported(BaseException):
    """Something that a proxy cannot do as the real argument would. No `except Exception` of the user's gets it."""


def is_data(leaf: Any) -> bool:
    """Whether this is a plain NumPy array of numbers, with axes."""
    return type(leaf) is np.ndarray and leaf.ndim > 0 and leaf.dtype.kind in "biufc" and leaf.dtype.isnative


def _unsupported(what: str) -> Callable[..., NoReturn]:
    def method(*args: Any, **kwargs: Any) -> NoReturn:
        raise Unsupported(f"it uses an array argument as only NumPy can ({what})")

    return method


class ArrayArgument(LateArray, NDArrayOperatorsMixin):
    """A proxy for an array argument, or for what NumPy computes from one.

    Each function is applied to the real array by NumPy and to a tensor by us. If they differ, it is `Unsupported`.
    """

    __slots__ = ("value", "_tensor")

    def __init__(self, value: Array, tensor: Tensor) -> None:
        self.value, self._tensor = value, tensor

    @property
    def operand(self) -> Tensor:
        if not self.value.ndim:  # a scalar of NumPy's is weakly typed, and no tensor is
            _unsupported("a scalar")()
        return independent(self._tensor)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for `isinstance`
        return type(self.value)

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self.value, name)
        if name in ("shape", "dtype", "ndim", "size"):
            return attribute
        if name in ("T", "mT"):
            return _both(getattr, getattr, self, name)
        if name not in _METHODS:
            _unsupported(f".{name}")()
        call = lambda x, *args, **kwargs: getattr(x, name)(*args, **kwargs)  # noqa: E731
        return lambda *args, **kwargs: _both(call, call, self, *args, **kwargs)

    def __len__(self) -> int:
        return len(self.value)

    def __getitem__(self, key: Any) -> Any:
        return _both(operator.getitem, operator.getitem, self, key)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(x, Tensor) for x in inputs):
            return NotImplemented
        if method != "__call__" or options or ufunc.nout != 1:
            _unsupported(f"np.{ufunc.__name__} with options")()
        return _both(ufunc, lambda *tensors: call_ufunc(ufunc, tensors, None), *inputs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if any(issubclass(kind, Tensor) for kind in types):
            return NotImplemented
        check_stands_in(function)
        return _both(function, lambda *args, **kwargs: call_instead(function, args, kwargs), *args, **kwargs)

    __array__, __bool__, __contains__ = _unsupported("a conversion"), _unsupported("a branch"), _unsupported("`in`")
    __repr__ = __format__ = _unsupported("formatting")
    __setitem__ = _unsupported("a write")


def real(x: Any) -> Any:
    """The array or the float that a proxy stands for; anything else as it is."""
    return x.value if type(x) is ArrayArgument else concrete(x)


def _both(numpys: Callable[..., Any], ours: Callable[..., Any], *args: Any, **kwargs: Any) -> ArrayArgument:
    leaves, structure = pytree.flatten((args, kwargs))
    if any(isinstance(x, Tensor) for x in leaves):
        _unsupported("with a tensor")()
    reals = pytree.unflatten(structure, map(real, leaves))
    tensors = pytree.unflatten(
        structure, [independent(x._tensor) if type(x) is ArrayArgument else concrete(x) for x in leaves]
    )
    with np.errstate(all="ignore"):
        expected, found = numpys(*reals[0], **reals[1]), ours(*tensors[0], **tensors[1])
    is_alike = isinstance(expected, np.ndarray | np.generic) and isinstance(found, Tensor)
    if not (is_alike and (found.shape, found.dtype) == (expected.shape, expected.dtype)):
        _unsupported("its type on tensors is another")()
    if not np.allclose(found._data, expected, 1e-3 * (expected.dtype.kind in "fc"), 1e-5, equal_nan=True):
        _unsupported("its value on tensors is another")()
    if not found._sources:  # more than a view
        found._born_in.does_numpy_arithmetic = True
    return ArrayArgument(expected, found)
