"""Scatter, the reverse of `take_along_axis`: a new tensor, with values written, added or maximised at indices."""

import numpy as np

from ...core import dtypes
from ...core.op import Array, OnComplex
from ...core.sizes import lenient, shape_rule
from ..base.axes import broadcast_shapes, one_axis, with_size
from ..base.operands import cast, promote
from ..elementwise.family import where
from ..elementwise.logic import isnan
from .index import AddAt, Assign, CheckRange, Update, UpdateAt, as_indices, combine_at, index_along, read
from .keys import ARRAY, WHOLE, Key
from .shape import broadcast_to, reshape


class MaxAt(UpdateAt):
    """Raises the elements at an index to the values, which have the selected shape."""

    _reads_inputs = _reads_output = True
    _on_complex = OnComplex.OWN_RULE

    def write(self, out: Array, *inputs: Array) -> None:
        combine_at(np.maximum, out, self.key, inputs[0], inputs[1:])

    def backward(self, grad: Array, out: Array, x: Array, values: Array, *arrays: Array) -> tuple[Array, Array]:
        kept, won = (x == out) | isnan(x), (values == read(self.key, out, *arrays)) | isnan(values)
        share = grad / AddAt(False, (self.key,))(cast(kept, x.dtype), cast(won, x.dtype), *arrays)
        return where(kept, share, 0), where(won, read(self.key, share, *arrays), 0)


def _prepared(name: str, x: Array, indices: Array, values: Array, axis: int) -> tuple[Key, list[Array]]:
    """The key, and the inputs of an update: `x`, a value for each write, and the index arrays."""
    (x, values), indices = promote(x, values), as_indices(name, indices)
    axis = one_axis(name, axis, x.ndim)
    try:
        shape = broadcast_shapes(name, indices.shape, values.shape)
    except ValueError as error:
        raise ValueError(f"{error}; to send whole rows of a matrix, pass indices[:, None]") from None
    if len(shape) > x.ndim:
        raise ValueError(f"{name}: indices and values of shape {shape} have more axes than shape {x.shape}")
    in_range = CheckRange(name, -x.shape[axis], x.shape[axis])
    if _sends_slices(x, indices, values, axis):  # far less indexing than element by element
        return (*[WHOLE] * axis, ARRAY), [x, values, in_range(reshape(indices, (shape[axis],)))]
    indices, values = broadcast_to(indices, shape), broadcast_to(values, shape)
    if not lenient(indices.size):  # nothing to write, whichever axis is the empty one
        indices, values = [reshape(part, with_size(x.shape, axis, 0)) for part in (indices, values)]
    shape = broadcast_shapes(name, indices.shape, with_size(x.shape, axis, 1))
    indices = broadcast_to(in_range(indices), shape)
    return (ARRAY,) * x.ndim, [x, broadcast_to(values, shape), *index_along(name, x.shape, indices, axis)]


@shape_rule
def _sends_slices(x: Array, indices: Array, values: Array, axis: int) -> bool:
    """Whether the values are whole slices of `x` across the axis, with one index for each."""
    if not indices.ndim == values.ndim == x.ndim:
        return False
    count = values.shape[axis]
    return bool(
        indices.shape == with_size((1,) * x.ndim, axis, count) and values.shape == with_size(x.shape, axis, count)
    )


def _widely(update: Update, x: Array, values: Array, *arrays: Array) -> Array:
    """Apply `update` in at least 32 bits: small floats would lose terms, and a device has no smaller atomic ops."""
    wide = x.dtype if x.dtype.itemsize >= 4 else dtypes.float32 if dtypes.is_float(x.dtype) else np.dtype(np.int32)
    return cast(update(cast(x, wide), cast(values, wide), *arrays), x.dtype)


def scatter(x: Array, indices: Array, values: Array, axis: int) -> Array:
    """`x` with `values` at each row's `indices` along `axis`. Of repeats, the last wins and alone gets a gradient.

    `indices` and `values` broadcast against each other, and against the other axes of `x`.

    >>> mg.scatter(mg.zeros((2, 3)), [[2], [0]], 7, axis=1).tolist()
    [[0.0, 0.0, 7.0], [7.0, 0.0, 0.0]]
    """
    key, inputs = _prepared("scatter", x, indices, values, axis)
    return Assign(False, key)(*inputs)


def scatter_add(x: Array, indices: Array, values: Array, axis: int) -> Array:
    """As `scatter`, but the values are added to what is there, and repeats add up."""
    key, inputs = _prepared("scatter_add", x, indices, values, axis)
    return _widely(AddAt(False, (key,)), *inputs)


def scatter_max(x: Array, indices: Array, values: Array, axis: int) -> Array:
    """As `scatter`, but the largest stays, of the values and what is there. Ties share the gradient equally."""
    key, inputs = _prepared("scatter_max", x, indices, values, axis)
    return _widely(MaxAt(False, key), *inputs)
