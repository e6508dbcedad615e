"""Checks around a user's op, so that it cannot mutate its arguments or alias its results."""

from typing import Any

import numpy as np

from .devices import on_device
from .dtypes import as_dtype
from .pytree import flatten, never

_COMPARED = 1 << 20  # bytes


def protected_call(op: Any, method: str, *arguments: Any) -> Any:
    """Call a method of a user's op, which must leave its arguments alone."""
    leaves = flatten(arguments, opens=never)[0]
    if any(hasattr(x, "requires_grad") for x in leaves):
        raise TypeError(f"{op._name} got tensors inside a list, tuple or dict; pass each as an argument: op(*tensors)")
    # `np.add.at`, LAPACK and other C code ignore the read-only flag. So compare the small, and hand over large copies.
    small = [(x, x.tobytes()) for x in leaves if type(x) is np.ndarray and x.nbytes <= _COMPARED]
    try:
        result = getattr(op, method)(*[read_only(_copied_if_large(x)) for x in arguments])
    except ValueError as error:
        if "read-only" not in str(error):
            raise
        raise WritesArgument(op._name, method) from error
    except TypeError as error:
        if method == "backward" and error.__traceback__ and not error.__traceback__.tb_next:  # the call itself failed
            error.add_note("It is called as backward(self, grad, out, *inputs), where `out` is the result of forward.")
        raise
    if written := [(x, before) for x, before in small if x.tobytes() != before]:
        for x, before in written:
            if x.flags.writeable:
                x[...] = np.frombuffer(before, x.dtype).reshape(x.shape)
        raise WritesArgument(op._name, method)
    return result


def _copied_if_large(x: Any) -> Any:
    if isinstance(x, tuple):
        return tuple(map(_copied_if_large, x))
    if type(x) is not np.ndarray or x.nbytes <= _COMPARED:
        return x
    distinct = x[tuple([slice(None if stride else 1) for stride in x.strides])]  # a broadcast stays one
    return np.broadcast_to(distinct.copy(order="K"), x.shape)


def owned(op: Any, result: Any) -> Any:
    """A copy of what a user's op has returned, which the op could otherwise change later."""
    if getattr(result, "requires_grad", False):
        raise TypeError(f"{op._name} uses a tensor that requires a gradient; pass it as an input, not as a setting")
    array = result if on_device(result) else np.asarray(result)
    if array.dtype.kind in "OSU":
        raise TypeError(f"{op._name} must return an array or a tuple of arrays, not {result!r}")
    return array.astype(as_dtype(array.dtype))


class WritesArgument(ValueError):
    """A user's op mutated an argument. `args` has the names of the op and of the method."""

    def __str__(self) -> str:
        return f"{'.'.join(self.args)} writes into one of its arguments; work on a .copy()"


def read_only(value: Any) -> Any:
    """A view of an array, or of each array in a tuple, that refuses writes. A device has only copies to offer."""
    if isinstance(value, tuple):
        return tuple(map(read_only, value))
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value.copy() if on_device(value) else value
