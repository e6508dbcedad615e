"""Hypothesis strategies for tensors, axes and indices."""

from typing import Any

import numpy as np

from ..core import dtypes
from ..core.dtypes import DTypeLike, as_dtype
from ..core.op import Shape
from ..tensors.tensor import Tensor

try:
    from hypothesis import strategies as st
    from hypothesis.extra import numpy as hnp
except ImportError as error:
    raise ImportError("mg.testing.strategies needs Hypothesis: pip install hypothesis") from error

__all__ = ["shapes", "tensors", "axes", "indices"]


def shapes(
    *, min_dims: int = 0, max_dims: int = 4, min_side: int = 0, max_side: int = 4
) -> st.SearchStrategy[tuple[int, ...]]:
    """Small shapes, by default with 0-d and empty ones among them."""
    sides = sorted(range(min_side, max_side + 1), key=lambda side: side < 2)  # the first are drawn most often
    return st.lists(st.sampled_from(sides), min_size=min_dims, max_size=max_dims).map(tuple)


@st.composite
def tensors(
    draw: st.DrawFn,
    shape: Shape | st.SearchStrategy[Shape] | None = None,
    dtype: DTypeLike | st.SearchStrategy[Any] = "float64",
    *,
    low: float = -3,
    high: float = 3,
    unique: bool = False,
    requires_grad: bool = False,
) -> Tensor:
    """Tensors with elements from `low` to `high`. The shape and the type may be strategies too.

    Floats lie on a grid of 1,025 points, so that they tie or differ clearly; with `unique`, none tie.
    """
    shape = draw(_strategy(shapes() if shape is None else shape))
    kind = as_dtype(draw(_strategy(dtype)))
    elements: st.SearchStrategy[Any]
    if kind.kind == "b":
        elements = st.booleans()
    elif dtypes.is_integer(kind):
        limits = np.iinfo(kind.name)
        elements = st.integers(max(int(np.ceil(low)), limits.min), min(int(np.floor(high)), limits.max))
    else:
        elements = st.sampled_from(sorted(set(np.linspace(low, high, 1025).astype(kind).tolist()), key=abs))
    array = draw(hnp.arrays(object, shape, elements=elements, fill=st.nothing(), unique=unique))
    return Tensor(np.array(array.tolist()).reshape(array.shape), kind, requires_grad=requires_grad)


def axes(ndim: int, *, several: bool = True) -> st.SearchStrategy[int | tuple[int, ...] | None]:
    """Valid `axis` arguments, negative ones too: an integer, and if `several`, also a tuple or `None`."""
    one = st.integers(-ndim, ndim - 1) if ndim else st.nothing()
    return one | hnp.valid_tuple_axes(ndim) | st.none() if several else one


@st.composite
def indices(draw: st.DrawFn, shape: Shape, *, valid: bool = True) -> tuple[Any, ...]:
    """Indices that mix integers, slices, `None`, `...`, integer arrays and masks.

    Unless `valid`, one that NumPy refuses comes now and then.
    """
    picked = draw(st.sampled_from([(2,), (3,), (2, 2), (1,), (0,)]))
    index: list[Any] = []
    axis, rest = 0, False
    for kind in draw(st.lists(st.sampled_from(["array", "slice", "int", "mask", "new", "rest"]), max_size=5)):
        if kind == "new":
            index.append(None)
        elif kind == "rest" and not rest:
            index.append(...)
            rest, axis = True, draw(st.integers(axis, len(shape)))
        elif kind == "mask":
            index.append(draw(hnp.arrays(bool, shape[axis : axis + draw(st.integers(0, 2))])))
            axis += index[-1].ndim
        elif axis < len(shape):
            size, axis = shape[axis], axis + 1
            places = st.integers(-size, max(size - 1, 0))
            arrays = hnp.arrays(np.int32, st.sampled_from([picked, picked[-1:], (1,), ()]), elements=places)
            index.append(draw(places if kind == "int" else arrays if kind == "array" else st.slices(size)))
    while valid and not _fits(tuple(index), shape):
        index.pop()
    return tuple(index)


def _fits(index: tuple[Any, ...], shape: Shape) -> bool:
    try:
        np.broadcast_to(0, shape)[index]
    except (IndexError, DeprecationWarning):
        return False
    return True


def _strategy(given: Any) -> st.SearchStrategy[Any]:
    return given if isinstance(given, st.SearchStrategy) else st.just(given)
