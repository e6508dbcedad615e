"""Embeddings: tables of vectors, looked up by index."""

from typing import Any, Self

from ..autograd.modes import no_grad
from ..core.dtypes import DTypeLike
from ..core.op import Array
from ..core.sizes import lenient
from ..ops.arrays import search
from ..ops.arrays.index import CheckRange, Index, as_indices
from ..ops.arrays.keys import ARRAY
from ..ops.base.axes import as_integer, as_shape
from ..ops.base.operands import detach, operand, widen
from ..ops.elementwise.family import where
from ..ops.linalg.norms import norm
from ..tensors.creation import zeros
from ..tensors.public import public
from ..tensors.tensor import Tensor
from . import init
from .layer_helpers import non_defaults
from .module import Module, Parameter


def padding_row(name: str, padding_idx: int | None, rows: int) -> int | None:
    if padding_idx is None:
        return None
    row = as_integer(name, "padding_idx", padding_idx)
    if not (lenient(-rows <= row) and lenient(row < rows)):
        raise ValueError(f"{name}: padding_idx {row} is out of range for {rows} embeddings")
    return row % rows


def _refuse_scaling(name: str, scale_grad_by_freq: bool) -> None:
    if scale_grad_by_freq:
        raise NotImplementedError(f"{name}: scale_grad_by_freq=True is not supported; the gradient is a plain sum")


@public
def embedding(
    input: Any,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Array:
    """The rows of `weight` at the indices `input`, of which none may be negative.

    Row `padding_idx` gets no gradient. With `max_norm`, longer rows are first renormalized in `weight` itself.
    `sparse` changes nothing: the gradient is a dense tensor, which `SparseAdam` takes too.

    >>> F.embedding([2, 0], mg.eye(3)).tolist()
    [[0.0, 0.0, 1.0], [1.0, 0.0, 0.0]]
    """
    _refuse_scaling("embedding", scale_grad_by_freq)
    table = operand(weight)
    if table.ndim != 2:
        raise ValueError(f"embedding: weight must be (num_embeddings, embedding_dim), not {table.shape}")
    padding = padding_row("embedding", padding_idx, len(table))
    indices = CheckRange("embedding", 0, len(table))(as_indices("embedding", input))
    if max_norm is not None:
        table = table if isinstance(table, Tensor) else Tensor(table)
        with no_grad():
            rows = widen(table[indices])
            lengths = norm(rows, norm_type, -1, True)
            table[indices] = where(lengths > max_norm, rows * (max_norm / (lengths + 1e-7)), rows)
    rows = Index((ARRAY,))(table, indices)
    return rows if padding is None else where((indices == padding)[..., None], detach(rows), rows)


@public
def one_hot(tensor: Any, num_classes: int = -1) -> Array:
    """`mg.one_hot`. By default the classes end at the largest label, which makes a jitted function run eagerly."""
    if lenient(num_classes == -1):
        if not lenient((labels := as_indices("one_hot", tensor)).size):
            raise ValueError("one_hot: there are no labels to count the classes by; give num_classes")
        num_classes = max(labels.max().item() + 1, 0)
    return search.one_hot(tensor, num_classes)


class Table(Module):
    """A layer whose weight has a row for each index."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Any = None,
        _freeze: bool = False,
        device: str | None = None,
        dtype: DTypeLike = None,
    ) -> None:
        super().__init__()
        _refuse_scaling(name := type(self).__name__, scale_grad_by_freq)
        self.num_embeddings, self.embedding_dim = shape = as_shape(name, (num_embeddings, embedding_dim))
        self.padding_idx = padding_row(name, padding_idx, num_embeddings)
        self.max_norm, self.norm_type, self.sparse = max_norm, norm_type, sparse
        self.weight = Parameter(zeros(shape, dtype, device=device) if _weight is None else _weight, not _freeze)
        if self.weight.shape != shape:
            raise ValueError(f"{name}: the weight must have shape {shape}, not {self.weight.shape}")
        if _weight is None:
            self.reset_parameters()

    @classmethod
    def _holding(cls, embeddings: Any, *args: Any, **options: Any) -> Self:
        table = operand(embeddings)
        if table.ndim != 2:
            raise ValueError(f"from_pretrained: embeddings must be (num_embeddings, embedding_dim), not {table.shape}")
        return cls(*table.shape, *args, **options | {"_weight": table})

    @no_grad()
    def reset_parameters(self) -> None:
        """Reinitialize the table."""
        init.normal_(self.weight)
        if self.padding_idx is not None:
            self.weight[self.padding_idx] = 0

    def extra_repr(self) -> str:
        changed = non_defaults(self, padding_idx=None, max_norm=None, norm_type=2)
        return ", ".join([f"{self.num_embeddings}, {self.embedding_dim}", *changed])


class Embedding(Table):
    """`F.embedding` in a table that starts standard normal, with zeros in row `padding_idx`."""

    @classmethod
    def from_pretrained(
        cls, embeddings: Any, freeze: bool = True, padding_idx: int | None = None, *args: Any, **options: Any
    ) -> Self:
        """A layer with a copy of this table, trained only if not `freeze`. The other options are the constructor's."""
        return cls._holding(embeddings, padding_idx, *args, **options, _freeze=freeze)

    def forward(self, input: Any) -> Tensor:
        return embedding(input, self.weight, self.padding_idx, self.max_norm, self.norm_type)
