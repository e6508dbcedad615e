"""Bags of embeddings: the sum, mean or maximum of each group of rows."""

from typing import Any, Self

import numpy as np

from ..core import dtypes
from ..core.dtypes import DTypeLike
from ..core.op import Array
from ..core.sizes import lenient, same_shape
from ..ops.arrays.index import as_indices, take_along_axis
from ..ops.arrays.scatter import scatter_add, scatter_max
from ..ops.arrays.window import padded
from ..ops.base.dynamic import positions
from ..ops.base.operands import cast, operand, widen
from ..ops.elementwise.checks import Refuse
from ..ops.elementwise.family import where
from ..tensors.creation import asarray, full_like, zeros_like
from ..tensors.public import public
from ..tensors.tensor import Tensor
from .embedding import Table, embedding, padding_row

_MODES = ("sum", "mean", "max")


def _bags(indices: Tensor, offsets: Any, include_last_offset: bool) -> tuple[Array, int]:
    """The bag of each index, and the number of bags. An index after the last bag has that number."""
    if indices.ndim == 2 and offsets is None:
        return zeros_like(indices, dtypes.int64) + positions(len(indices))[:, None], len(indices)
    starts = None if offsets is None else asarray(as_indices("embedding_bag", offsets), device=indices.device)
    if starts is None or (indices.ndim, starts.ndim) != (1, 1) or lenient(len(starts) < include_last_offset):
        raise ValueError(
            "embedding_bag takes a matrix with a bag in each row, or a vector and a vector of offsets; "
            f"not shape {indices.shape} with offsets of {getattr(starts, 'shape', None)}"
        )
    is_late = where(positions(len(starts)) == 0, starts > 0, starts > len(indices))
    message = "embedding_bag: offsets must start at 0, never fall and stay within the input, but one is {}"
    Refuse(message)(is_late | (starts < padded(starts, ((1, 0),))[:-1]), starts)
    opened = scatter_add(zeros_like(indices, dtypes.int64, shape=(len(indices) + 1,)), starts, 1, 0)
    return np.maximum(opened.cumsum()[:-1] - 1, 0), len(starts) - include_last_offset


def _maxima(rows: Tensor, bags: Array, empty: Tensor) -> Array:
    """Of equal maxima, the first gets the gradient. A bag without rows reads a last one of zeros."""
    values, count = rows.detach(), len(rows)
    best = scatter_max(full_like(empty, -np.inf), bags[:, None], values, 0)
    earliness = where((values == best[bags]) | (values != values), count - positions(count)[:, None], 0)
    firsts = count - scatter_max(zeros_like(empty, dtypes.int64), bags[:, None], earliness, 0)
    return take_along_axis(padded(rows, ((0, 1), (0, 0))), firsts, 0)


@public
def embedding_bag(
    input: Any,
    weight: Any,
    offsets: Any = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Array:
    """The `"sum"`, `"mean"` or `"max"` of the `embedding` of each bag: a row of `input`, or a span from each offset.

    An empty bag gives zeros, and `padding_idx` is left out. With `include_last_offset`, the last offset starts no bag.

    >>> F.embedding_bag([0, 2, 2], [[1.0], [5.0], [3.0]], offsets=[0, 2]).tolist()
    [[2.0], [3.0]]
    """
    if mode not in _MODES:
        raise ValueError(f"embedding_bag: mode must be one of {list(_MODES)}, not {mode!r}")
    table = asarray(weight)
    indices = asarray(as_indices("embedding_bag", input), device=table.device)
    scales = None if per_sample_weights is None else operand(per_sample_weights)
    if scales is not None and (mode != "sum" or not same_shape(scales.shape, indices.shape)):
        raise ValueError(f"embedding_bag: per_sample_weights need mode='sum' and the input's shape {indices.shape}")
    bags, count = _bags(indices, offsets, bool(include_last_offset))
    rows = widen(embedding(indices, table, None, max_norm, norm_type, scale_grad_by_freq))
    if scales is not None:
        rows = rows * cast(scales, rows.dtype)[..., None]
    if padding_idx is not None:
        bags = where(indices == padding_row("embedding_bag", padding_idx, len(table)), count, bags)
    rows, bags = rows.reshape(indices.size, table.shape[1]), bags.reshape(indices.size)
    empty = zeros_like(rows, shape=(count + 1, table.shape[1]))  # the last bag takes what is left out
    pooled = _maxima(rows, bags, empty) if mode == "max" else scatter_add(empty, bags[:, None], rows, 0)
    if mode == "mean":
        sizes = scatter_add(zeros_like(bags, shape=(count + 1,)), bags, 1, 0)
        pooled = pooled / cast(np.maximum(sizes, 1), rows.dtype)[:, None]
    return pooled[:-1].astype(dtypes.inexact(table.dtype))


class EmbeddingBag(Table):
    """`F.embedding_bag` in a table that starts standard normal, with zeros in row `padding_idx`."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Any = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: str | None = None,
        dtype: DTypeLike = None,
    ) -> None:
        options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        super().__init__(num_embeddings, embedding_dim, *options, _weight, False, device, dtype)
        self.mode, self.include_last_offset = mode, include_last_offset

    @classmethod
    def from_pretrained(cls, embeddings: Any, freeze: bool = True, *args: Any, **options: Any) -> Self:
        """A layer with a copy of this table, trained only if not `freeze`. The other options are the constructor's."""
        return cls._holding(embeddings, *args, **options).requires_grad_(not freeze)

    def forward(self, input: Any, offsets: Any = None, per_sample_weights: Any = None) -> Tensor:
        settings = self.max_norm, self.norm_type, False, self.mode, self.sparse
        return embedding_bag(
            input, self.weight, offsets, *settings, per_sample_weights, self.include_last_offset, self.padding_idx
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"
