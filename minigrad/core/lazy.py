"""`Lazy`: an array that is computed only when something needs its elements."""

from operator import attrgetter
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from .devices import CPU, is_array
from .op import Array, Op, Operand


class Lazy(Operand, NDArrayOperatorsMixin):
    """A future that a tensor or the tape holds in place of an array on the host.

    A subclass gives `shape`, `dtype`, `ndim` and `size`. Any other use acts on the array, so code that knows nothing
    of it stays right.
    """

    __slots__ = ("array", "__weakref__")
    array: Array  # `None` until it is computed
    device = CPU

    def force(self) -> Array:
        """The array, computed now if need be."""
        raise NotImplementedError

    @property
    def is_copy(self) -> bool:
        """Whether it is the result of a reshape for which NumPy would have copied."""
        return False

    def _apply(self, op: Op, inputs: tuple[Array, ...]) -> Any:
        return op(*map(forced, inputs))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.force(), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*map(forced, inputs), **options)


def forced(x: Array) -> Array:
    """The array of a `Lazy`; anything else as it is."""
    return x.force() if isinstance(x, Lazy) else x


def has_elements(x: Array) -> bool:
    """Whether `x` is an array, now or on demand."""
    return is_array(x) or isinstance(x, Lazy)


def _forwarded(name: str) -> property:
    get = attrgetter(name)
    return property(lambda self: get(self.force()))


# Not `__getattr__`, which would slow the lookups of `shape` and `dtype`.
for _name in [*[name for name in dir(np.ndarray) if name[0] != "_"], "__getitem__", "__len__", "__bool__"]:
    if not hasattr(Lazy, _name) and _name not in ("shape", "dtype", "ndim", "size"):
        setattr(Lazy, _name, _forwarded(_name))
