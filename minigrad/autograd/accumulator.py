"""Gradient accumulation: the sum of the gradients that reach one value."""

import numpy as np

from ..core import dtypes
from ..core.cpython import is_only_reference
from ..core.devices import DEVICE_ARRAYS, full_beside, make_current
from ..core.lazy import Lazy
from ..core.op import Array, Operand, Shape, Spec
from ..core.sizes import likely
from ..ops.arrays.index import AddAt, Assign, Erased, Patch
from ..ops.arrays.reduce import sum_to
from ..ops.arrays.shape import BroadcastTo
from ..ops.base.broadcasts import is_huge
from ..ops.base.operands import cast
from ..ops.elementwise.arithmetic import add
from .trace import TRACE


def is_sole_owner(holder: object, attribute: str) -> bool:
    """Whether nothing else can see the array in this attribute, so that it may be changed in place."""
    if not is_only_reference(holder, attribute):
        return False
    array = getattr(holder, attribute)
    if isinstance(array, Lazy):
        return False
    if isinstance(array, Operand):  # a tensor, which a trace may know by its array
        return TRACE.get() is None and is_sole_owner(array, "_data")
    return type(array) is np.ndarray and array.base is None and array.flags.writeable


def _zeros_beside(x: Array, like: Spec) -> Array:
    """Zeros of the kind and on the device of `x`. A trace gets a broadcast, which is one number in its graph."""
    if TRACE.get() is None or not isinstance(x, Operand):
        return full_beside(x, like.shape, 0, like.dtype)
    return BroadcastTo(like.shape)(np.zeros_like(x, like.dtype, shape=()))


class Accumulator:
    """A sum of gradients. It adds 16-bit floats in float32, and a sparse `Patch` in time linear in its own size."""

    __slots__ = ("like", "dense", "patches", "patched")

    def __init__(self, like: Spec, first: Array = None) -> None:
        self.like, self.dense = like if type(like) is Spec else Spec(like.shape, like.dtype), first
        self.patches: list[Patch] = []
        self.patched = 0  # elements in the patches, which wait until they are worth a pass over the whole

    def add(self, gradient: Array) -> None:
        if type(gradient) is Patch:
            self.patches.append(gradient)
            self.patched += gradient.values.size
            if likely(self.patched > self.like.size):
                self._apply_patches()
        elif self.dense is None:
            self.dense = gradient
        elif self._can_add_in_place(gradient):
            self.dense += gradient
        else:
            if DEVICE_ARRAYS:
                make_current([gradient])
            wide = dtypes.widened(self.like.dtype)
            a, b = cast(self.dense, wide), cast(gradient, wide)
            self.dense = add(a, b) if is_huge(a) else a + b  # the op keeps a broadcast, the operator is quicker

    def _can_add_in_place(self, gradient: Array) -> bool:
        if not (type(gradient) is np.ndarray is type(self.dense) and gradient.strides == self.dense.strides):
            return False
        return gradient.dtype == self.dense.dtype == dtypes.widened(self.like.dtype) and is_sole_owner(self, "dense")

    def undo_broadcast(self, source: Shape) -> None:
        """Sum over the axes that were broadcast from shape `source`, before any patch is made dense."""
        shape = (1,) * (self.like.ndim - len(source)) + source
        self.like, self.patches = Spec(shape, self.like.dtype), [patch.summed_to(shape) for patch in self.patches]
        if self.dense is not None:
            self.dense = sum_to(cast(self.dense, dtypes.widened(self.like.dtype)), shape)

    def total(self, *, may_be_wide: bool = False) -> Array:
        if self.patches:
            self._apply_patches()
        total = self.dense if may_be_wide else cast(self.dense, self.like.dtype)
        return np.asarray(total) if isinstance(total, np.generic) else total

    def erase(self, where: Erased) -> None:
        """Zero the gradient at an index that an assignment has overwritten."""
        zero = self.dense.dtype.type(0)
        self.dense = Assign(is_sole_owner(self, "dense"), where.key)(self.dense, zero, *where.arrays)

    def _apply_patches(self) -> None:
        patches, wide = self.patches, dtypes.widened(self.like.dtype)
        if self.dense is None:
            make_current([patches[0].values])
            self.dense = _zeros_beside(patches[0].values, Spec(self.like.shape, wide))
        self.dense = cast(self.dense, wide)
        inputs = [part for patch in patches for part in (cast(patch.values, wide), *patch.arrays)]
        add_at = AddAt(is_sole_owner(self, "dense"), tuple([patch.key for patch in patches]))
        self.dense, self.patches, self.patched = add_at(self.dense, *inputs), [], 0
