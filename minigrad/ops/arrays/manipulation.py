"""Splitting, joining, repeating, padding and diagonals: nearly all written with slices and `concatenate`.

Where NumPy gives a new array, the result here is no view of the argument either, so it can be written to.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from ...core import dtypes, pytree
from ...core.dtypes import DType
from ...core.op import Array, Operand, Primitive, Spec
from ...core.quantized import coded_type
from ...core.sizes import Size, least, lenient, most
from ..base import operands
from ..base.axes import (
    Axes,
    ShapeLike,
    along,
    as_integer,
    as_integers,
    as_shape,
    broadcasts_to,
    one_axis,
    several_axes,
    with_size,
)
from ..base.dynamic import positions
from ..base.numpy_api import implements
from ..base.operands import cast, copy, operand, promote
from ..elementwise.arithmetic import add, minimum, remainder, subtract
from ..elementwise.family import where
from ..elementwise.logic import not_equal
from .index import Select, getitem, take
from .keys import ARRAY, REST
from .shape import (
    at_least,
    axis_or_flat,
    broadcast_arrays,
    broadcast_to,
    concatenate,
    expand_dims,
    moveaxis,
    ravel,
    reshape,
)
from .window import Pad, Widths, may_pad


def _between(x: Array, axis: int, start: int | None, stop: int | None) -> Array:
    return getitem(x, along(axis, slice(start, stop)))


@implements(np.unstack)
def unstack(x: Array, /, *, axis: int = 0) -> tuple[Array, ...]:
    """The slices of `x` along `axis`, without that axis."""
    x = operand(x)
    axis = one_axis("unstack", axis, x.ndim)
    return tuple([getitem(x, along(axis, position)) for position in range(x.shape[axis])])


def _split(name: str, x: Array, indices_or_sections: ShapeLike, axis: int) -> list[Array]:
    x = operand(x)
    axis = one_axis(name, axis, x.ndim)
    cuts = as_integers(name, "indices_or_sections", indices_or_sections)
    if np.ndim(indices_or_sections) == 0:  # type: ignore[arg-type]
        (sections,) = cuts
        if lenient(sections < 1):
            raise ValueError(f"{name}: there must be at least one section, not {sections}")
        size, longer = divmod(x.shape[axis], sections)
        if name == "split" and lenient(longer):
            raise ValueError(
                f"split: axis {axis} of shape {x.shape} has no {sections} equal sections; array_split allows that"
            )
        cuts = tuple([section * size + least(section, longer) for section in range(1, sections)])
    return [_between(x, axis, start, stop) for start, stop in pairwise([None, *cuts, None])]


@implements(np.split)
def split(x: Array, indices_or_sections: ShapeLike, axis: int = 0) -> list[Array]:
    """`x` cut into that many equal sections, or at those indices. PyTorch's `split` takes sizes instead."""
    return _split("split", x, indices_or_sections, axis)


@implements(np.array_split)
def array_split(x: Array, indices_or_sections: ShapeLike, axis: int = 0) -> list[Array]:
    """`split`, but the first sections may be longer by one."""
    return _split("array_split", x, indices_or_sections, axis)


@implements(np.hstack)
def hstack(arrays: Sequence[Array]) -> Array:
    """Join arrays along axis 1, or vectors end to end."""
    parts = [at_least(1, part) for part in promote(*arrays)]
    return concatenate(parts, 1 if parts and parts[0].ndim > 1 else 0)


@implements(np.vstack)
def vstack(arrays: Sequence[Array]) -> Array:
    """Join arrays along axis 0, with vectors as rows."""
    return concatenate([at_least(2, part) for part in promote(*arrays)])


@implements(np.column_stack)
def column_stack(arrays: Sequence[Array]) -> Array:
    """Join arrays along axis 1, with vectors as columns."""
    return concatenate([part if part.ndim > 1 else at_least(2, part).T for part in promote(*arrays)], 1)


class RepeatedIndices(Primitive):
    """Each index of a vector of counts, as often as its count says."""

    def forward(self, counts: Array) -> Array:
        if (counts < 0).any():
            raise ValueError(f"repeat: repeats cannot be negative, but one is {counts.min()}")
        places = np.arange(int(counts.sum()), like=counts)
        return np.searchsorted(np.cumsum(counts), places, "right").astype(np.int64, copy=False)

    def infer(self, counts: Spec) -> Spec:
        return Spec((None,), dtypes.int64)

    def _operand_types(self, first: DType, *others: DType) -> list[DType]:
        return [first if dtypes.is_integer(first) else dtypes.int64]


@implements(np.repeat)
def repeat(x: Array, repeats: Any, axis: int | None = None) -> Array:
    """Each element along `axis`, or of `x` flattened, `repeats` times: one number, or one for each element.

    >>> mg.repeat([1, 2, 3], [2, 0, 1])
    Tensor([1, 1, 3])
    """
    x, counts = operand(x), operand(repeats)
    x, axis = axis_or_flat("repeat", at_least(1, x), axis)
    length = x.shape[axis]
    if dtypes.kind(counts.dtype) in "fc" and lenient(counts.size):
        raise TypeError(f"repeat: repeats must be integers, not {counts.dtype}")
    if not broadcasts_to(counts.shape, (length,)):
        raise ValueError(f"repeat: repeats of shape {counts.shape} do not fit the {length} elements along axis {axis}")
    if type(repeats) is not Size and (isinstance(counts, Operand) or lenient(counts.size != 1) or counts.item() < 0):
        return take(x, RepeatedIndices()(broadcast_to(cast(counts, dtypes.int64), length)), axis)
    count: Any = repeats if type(repeats) is Size else int(counts.item())
    column = expand_dims(copy(x), axis + 1)
    repeated = broadcast_to(column, with_size(column.shape, axis + 1, count))
    return reshape(repeated, with_size(x.shape, axis, length * count))


@implements(np.tile)
def tile(x: Array, reps: ShapeLike) -> Array:
    """Whole copies of `x`, `reps` of them along each of the last axes."""
    counts = as_shape("tile", reps)
    x = at_least(len(counts), copy(x))
    pairs = list(zip((1,) * (x.ndim - len(counts)) + counts, x.shape))
    copies = broadcast_to(expand_dims(x, range(0, 2 * x.ndim, 2)), [size for pair in pairs for size in pair])
    return reshape(copies, [count * size for count, size in pairs])


@implements(np.roll)
def roll(x: Array, shift: ShapeLike, axis: Axes = None) -> Array:
    """`x` shifted along each `axis`, or flattened; what leaves at the end comes back at the start."""
    x = operand(x)
    if axis is None:
        return reshape(roll(ravel(x), shift, 0), x.shape)
    shifts = as_integers("roll", "a shift", shift)
    axes = [one_axis("roll", each, x.ndim) for each in as_integers("roll", "an axis", axis)]
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ValueError(f"roll: shift {shift} and axis {axis} differ in length")
    rolled = x
    for step, each in zip(shifts * len(axes) if len(shifts) == 1 else shifts, axes * len(shifts)):
        cut = -step % most(x.shape[each], 1)
        rolled = concatenate([_between(rolled, each, cut, None), _between(rolled, each, None, cut)], each)
    return copy(x) if rolled is x else rolled


def _zero(x: Array) -> Array:
    """Zero in the type of `x`. A quantized zero point cannot be a weak scalar, so it comes in an array."""
    if coded := coded_type(x.dtype):
        return operand([coded.qparams.zero_point if coded.qparams else 0], x.dtype)
    return x.dtype.type(0)


def _for_each_side(what: str, values: Array, ndim: int) -> Array:
    if not broadcasts_to(values.shape, (ndim, 2)):
        raise ValueError(
            f"pad: {what} must be one number, one pair or a pair for each of {ndim} axes, not of shape {values.shape}"
        )
    return np.broadcast_to(values, (ndim, 2))


def _pad_widths(pad_width: Any, ndim: int) -> Widths:
    if isinstance(pad_width, dict):
        named = dict(zip(several_axes("pad", list(pad_width), ndim), pad_width.values()))
        pad_width = [_pad_widths(named.get(axis, 0), 1)[0] for axis in range(ndim)]
    is_dynamic = Size in map(type, pytree.flatten(pad_width)[0])
    widths = np.array(pad_width, object) if is_dynamic else operand(pad_width)
    if not (is_dynamic or dtypes.is_integer(widths.dtype)):
        raise TypeError(f"pad: pad_width must hold integers, not {pad_width!r}")
    pairs = tuple(map(tuple, _for_each_side("pad_width", widths, ndim).tolist()))
    if any(least(*pair) < 0 for pair in pairs):
        raise ValueError(f"pad: pad_width cannot be negative, but is {pad_width}; slice to crop")
    return pairs


def _folded_back(places: Array, length: int, mode: str) -> Array:
    """The indices of the elements that padding repeats at these `places` outside an axis."""
    if mode == "edge":
        return minimum(np.maximum(places, 0), length - 1)
    if mode == "wrap":
        return remainder(places, length)
    period = 2 * length if mode == "symmetric" else most(2 * length - 2, 1)
    places = remainder(places, period)
    return minimum(places, subtract(period - (mode == "symmetric"), places))


@implements(np.pad)
def pad(
    x: Array,
    pad_width: Any,
    mode: Literal["constant", "edge", "reflect", "symmetric", "wrap"] = "constant",
    *,
    constant_values: Any = None,
) -> Array:
    """`x` with `pad_width` more elements before and after, along each axis from the first.

    `constant_values`, 0 by default, may be a tensor and gets a gradient. NumPy's other modes are missing.

    >>> mg.pad([1, 2, 3], (2, 1), "reflect")
    Tensor([3, 2, 1, 2, 3, 2])
    """
    x = padded = operand(x)
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise ValueError(f"pad: mode must be 'constant', 'edge', 'reflect', 'symmetric' or 'wrap', not {mode!r}")
    if mode != "constant" and constant_values is not None:
        raise ValueError(f"pad: constant_values need mode='constant', not {mode!r}")
    pairs = _pad_widths(pad_width, x.ndim)
    if mode == "constant":
        fill = operand(_zero(x) if constant_values is None else constant_values, x.dtype)
        if type(fill) is np.ndarray and not fill.ndim and not coded_type(x.dtype) and x.dtype.kind != "c":
            return Pad(pairs, fill.item())(x)
        fill = _for_each_side("constant_values", fill, x.ndim)
    for axis, widths in enumerate(pairs):
        if not may_pad((widths,)):
            continue
        length = x.shape[axis]
        if mode == "constant":
            before, after = [broadcast_to(fill[axis, i], with_size(padded.shape, axis, widths[i])) for i in (0, 1)]
        elif lenient(length):
            outside = positions(-widths[0], 0), positions(length, length + widths[1])
            before, after = [take(padded, _folded_back(places, length, mode), axis) for places in outside]
        else:
            raise ValueError(f"pad: axis {axis} of shape {x.shape} is empty, so only mode='constant' can extend it")
        padded = concatenate([before, padded, after], axis)
    return copy(x) if padded is x else padded


def _columns_and_diagonal(name: str, x: Array, k: int) -> tuple[Array, Array]:
    """The column of each element, and that of the `k`-th diagonal in its row."""
    if not x.ndim:
        raise ValueError(f"{name} needs a matrix or a vector, not shape ()")
    return positions(x.shape[-1]), add(positions(x.shape[-2:][0])[:, None], as_integer(name, "k", k))


@implements(np.tril)
def tril(x: Array, k: int = 0) -> Array:
    """The matrices in the last two axes, with zeros above the `k`-th diagonal."""
    x = operand(x)
    return where(np.less_equal(*_columns_and_diagonal("tril", x, k)), x, _zero(x))


@implements(np.triu)
def triu(x: Array, k: int = 0) -> Array:
    """The matrices in the last two axes, with zeros below the `k`-th diagonal."""
    x = operand(x)
    return where(np.greater_equal(*_columns_and_diagonal("triu", x, k)), x, _zero(x))


@implements(np.diagonal)
def diagonal(x: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """The elements `[i, i + offset]` of two axes, along a new last axis. The default axes are the first two."""
    x, offset = operand(x), as_integer("diagonal", "offset", offset)
    matrices = moveaxis(x, several_axes("diagonal", (axis1, axis2), x.ndim), (-2, -1))
    rows = positions(most(-offset, 0), least(matrices.shape[-2], matrices.shape[-1] - offset))
    return Select((REST, ARRAY, ARRAY))(matrices, rows, rows + offset)


@implements(np.diag)
def diag(x: Array, k: int = 0) -> Array:
    """The `k`-th diagonal of a matrix; or, of a vector, the matrix that has it there and zeros elsewhere."""
    x, k = operand(x), as_integer("diag", "k", k)
    if x.ndim == 2:
        return diagonal(x, k)
    if x.ndim != 1:
        raise ValueError(f"diag needs a vector or a matrix, not shape {x.shape}; diagonal takes a batch of matrices")
    row = pad(x, (max(k, 0), max(-k, 0)))
    return where(np.equal(*_columns_and_diagonal("diag", row, k)), row, _zero(x))


@implements(np.diff)
def diff(x: Array, n: int = 1, axis: int = -1, prepend: Array = None, append: Array = None) -> Array:
    """The differences of neighbours along `axis`, taken `n` times, after joining on `prepend` and `append`."""
    given, x, n = x, operand(x), as_integer("diff", "n", n)
    if n < 0:
        raise ValueError(f"diff: n cannot be negative, but is {n}")
    if n == 0:
        return x
    axis = one_axis("diff", axis, x.ndim)
    if prepend is not None or append is not None:
        parts = promote(*[part for part in (prepend, given, append) if part is not None])
        edge = with_size(x.shape, axis, 1)
        x = concatenate([part if part.ndim else broadcast_to(part, edge) for part in parts], axis)
    difference = not_equal if x.dtype == dtypes.bool_ else subtract
    for _ in range(n):
        x = difference(_between(x, axis, 1, None), _between(x, axis, None, -1))
    return x


@implements(np.meshgrid)
def meshgrid(
    *vectors: Array, copy: bool = True, sparse: bool = False, indexing: Literal["xy", "ij"] = "xy"
) -> tuple[Array, ...]:
    """The coordinates of a grid. `"xy"` swaps the first two axes. The results are broadcasts, and take no memory."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f"meshgrid: indexing must be 'xy' or 'ij', not {indexing!r}")
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    lines = [
        reshape(operands.copy(vector) if copy else vector, with_size((1,) * len(axes), axis, -1))
        for axis, vector in zip(axes, vectors)
    ]
    return tuple(lines) if sparse else broadcast_arrays(*lines)
