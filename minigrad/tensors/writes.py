"""Writes to a tensor, by copy-on-write: it gets a new array, unless nothing else refers to its old one."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Self

import numpy as np

from ..autograd.accumulator import is_sole_owner
from ..autograd.modes import RECORDING
from ..autograd.trace import TRACE
from ..core import dtypes
from ..core.devices import DEVICE_ARRAYS, mixed
from ..core.op import Array, Operand, Shape, Symbol
from ..core.sizes import same_shape
from ..core.threads import exclusively, is_threaded
from ..ops.arrays import index
from ..ops.arrays.keys import ARRAY, Key
from ..ops.base.operands import cast
from . import views
from .conversions import Conversions
from .methods import Binary
from .spellings import TensorT
from .transfer import follows

# A thread's latest `update` of a view of state: that view, its sources and old array, the function and the operand.
_latest = threading.local()


class Writes(Conversions[TensorT]):
    __slots__ = ()

    def _beside(self, array: Array) -> TensorT:
        """A tensor with a copy of `array`, on this one's device."""
        raise NotImplementedError

    def _take_history(self, value: Any) -> None:
        raise NotImplementedError

    def _check_writable(self) -> None:
        if self._edge and self._edge[0].op is None and RECORDING.get():
            raise RuntimeError("a leaf that requires a gradient can be written only under mg.no_grad()")

    def _rebind(self, value: Any) -> None:
        """Take the value, and unless under `no_grad` the history, of another tensor."""
        self._write("assign", lambda: value)

    def _write(self, name: str, compute: Callable[..., Any], *arguments: Any) -> None:
        """Take the value that `compute` gives, with no step of another thread in between."""
        if self._is_state or not self._store(name, compute(*arguments), is_in_turn=False):
            exclusively(lambda: self._store(name, compute(*arguments), is_in_turn=True))

    def _store(self, name: str, value: Any, *, is_in_turn: bool) -> bool:
        """Store a value. False if the tensor has just become the state of another thread's step, and must wait."""
        array, trace = value._read(), TRACE.get()
        if self._sources and views.is_element(self):
            self._sources = ()  # type: ignore[misc]  # the slot is in `Tensor`
        if trace:
            trace.before_write(self)
        if self._sources:
            views.lose(self._sources, name)
        if self._is_state and not (is_in_turn or trace):  # no call between this and the store lets a thread in
            return False
        self._data = array
        if trace:
            trace.after_write(self)
        if RECORDING.get() and (self._edge or value._edge):
            self._take_history(value)
        return True

    def _on_own_device(self, name: str, result: Any) -> Any:
        if DEVICE_ARRAYS and result.device != self.device and not isinstance(result._data, Symbol):
            raise mixed(name, self.device, result.device)
        return result

    # Item assignment

    def __setitem__(self, key: Any, value: Any) -> None:
        self._check_writable()
        if self._sources:
            views.check_assignable(self)
        self._write("assign", self._assigned, key, value)

    def _assigned(self, key: Any, value: Any) -> Any:
        if DEVICE_ARRAYS and isinstance(value, Writes) and value.device != self.device:
            if not follows(value):
                raise mixed("assign", self.device, value.device)
            value = value.to(self.device)
        parsed, values, arrays, shape = index.assignment(self, key, value)
        if self._lost:
            views.settle(self, parsed, arrays, value)
        with views.excused(self) if self._lost else nullcontext():  # other views may yet be assigned back
            if self._is_state and (fresh := self._updated_again(parsed, arrays, value)) is not None:
                values = fresh
            return self._on_own_device("assign", self._with(parsed, values, arrays, shape))

    def _with(self, key: Key | None, values: Array, arrays: list[Array], shape: Shape) -> Any:
        """This tensor's value with `values` at an index; without a `key`, in place of all elements."""
        if key is None:
            result: Any = values if isinstance(values, Operand) else self._beside(values)
            if (self._edge or result._edge) and RECORDING.get():
                # A node of its own; and the old value stays connected, with a gradient of zero.
                return index.Assign(False, ())(self, result)
            return result
        if not same_shape(shape, self.shape):
            return index.Assign(False, key)(self.reshape(shape), values, *arrays).reshape(self.shape)
        # Were `self` also the values or the index, NumPy would read what it has just written.
        alone = is_sole_owner(self, "_data") and not any(x is self for x in (values, *arrays))
        return index.Assign(alone and TRACE.get() is None, key)(self, values, *arrays)

    def _updated_again(self, key: Key | None, arrays: list[Array], value: Any) -> Any:
        """`x[i] += 1` reads, adds and assigns. If another thread's step came in between, it reads and adds again."""
        if not (update := vars(_latest).pop("update", None)):
            return None
        view, sources, old, function, other = update
        if view is not value or sources[0][0]() is not self or np.may_share_memory(old, self._data):
            return None
        if not views.is_at(sources[0], key, arrays, self.shape):
            return None
        return sources[0][1](self, *arrays)._updated(function, other)

    # Augmented assignment

    def _update(self, function: Binary, other: Any) -> Self:
        self._check_writable()
        if is_threaded():
            is_of_state = self._sources and getattr(self._sources[0][0](), "_is_state", False)
            is_first = is_of_state and type(self._data) is np.ndarray and views.would_lose(self) and not TRACE.get()
            _latest.update = (self, self._sources, self._data, function, other) if is_first else None
        self._write(function.__name__, self._updated, function, other)
        return self

    def _update_element(self, function: Binary) -> Self:
        """`v[0].add_(1)`, as `v[0] += 1`. It starts from the element's present value."""
        reference, op, _ = (sources := self._sources)[0]
        key = op.key  # type: ignore[union-attr]
        if ARRAY in key or (whole := reference()) is None:
            views.check_assignable(self)
            return self._update(function, None)
        self._note_passing_on()
        whole[key] = element = whole[key]._update(function, None)
        self._rebind(element)
        self._sources = sources  # type: ignore[misc]
        return self

    def _note_passing_on(self) -> None:
        if (trace := TRACE.get()) and not trace.made(self):  # no guard would tell one owner from another
            trace.note_effect("it writes to a .data or an element that was taken outside")

    def _updated(self, function: Binary, other: Any) -> Any:
        result, name = function(self, other), function.__name__
        if not same_shape(result.shape, self.shape):
            raise ValueError(f"an in-place {name} cannot turn shape {self.shape} into {result.shape}")
        if dtypes.rank(result.dtype) > dtypes.rank(self.dtype):
            raise TypeError(f"an in-place {name} cannot store {result.dtype} in {self.dtype}; use .astype() first")
        return self._on_own_device(name, cast(result, self.dtype))
