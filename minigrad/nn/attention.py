"""Scaled dot-product attention and multi-head attention."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..autograd.modes import without_autocast
from ..core import dtypes
from ..core.dtypes import DTypeLike
from ..core.op import Array
from ..core.sizes import lenient, same_shape, shape_rule
from ..ops.arrays.manipulation import pad, repeat, split
from ..ops.arrays.shape import broadcast_to, concatenate
from ..ops.base.axes import as_shape, broadcast_shapes, broadcasts_to
from ..ops.base.dynamic import positions
from ..ops.base.operands import cast, operand, promote, widen
from ..ops.base.precision import low_precision
from ..ops.elementwise.family import where
from ..ops.linalg.product import matmul
from ..ops.neural.attention import Attention
from ..ops.neural.blocked_attention import attention_in_blocks
from ..ops.neural.row_sums import real_floats
from ..ops.neural.softmax import softmax
from ..tensors.autocast import in_low_precision
from ..tensors.public import public
from ..tensors.tensor import Tensor
from . import init
from .dropout import check_probability, dropout
from .layer_helpers import add_parameters
from .layers import Linear, linear
from .module import Module, Parameter

_LONG, _BLOCK = 512, 128  # from so many keys on, attention takes so many queries at a time


def _as_mask(name: str, what: str, given: Any) -> Array:
    mask = operand(given)
    if dtypes.kind(mask.dtype) not in "bf":
        raise TypeError(f"{name}: {what} must be booleans or floats, not {mask.dtype}")
    return mask


def _causal(queries: int, keys: int) -> Array:
    return positions(keys) <= positions(queries)[:, None]


@without_autocast
def _attend(
    operands: Sequence[Array], masks: Sequence[Array], is_causal: bool, scale: float, dropout_p: float, *, weighs: bool
) -> tuple[Array, Array]:
    """The output, and if it `weighs` the attention weights.

    A boolean mask is true where a query may attend; a float one is added.
    """
    query, (q, k, v) = operands[0], (real_floats("attention", x) for x in promote(*operands))
    q, lengths = cast(q * scale, k.dtype), (q.shape[-2], k.shape[-2])
    is_one_batch = same_shape(q.shape[:-2], k.shape[:-2]) and same_shape(k.shape[:-2], v.shape[:-2])
    is_usual = not dropout_p and is_one_batch and all(m.dtype == dtypes.bool_ for m in masks)
    is_long = all(type(size) is int for size in lengths) and lengths[0] > _BLOCK and lengths[1] >= _LONG
    if is_usual and is_long and not weighs:
        return cast(attention_in_blocks(q, k, v, masks, is_causal, _BLOCK), query.dtype), None
    masks = [_causal(*lengths), *masks] if is_causal else masks
    if is_usual:
        out, weights = Attention()(q, k, v, *masks)
    else:
        scores = widen(matmul(q, k.mT))
        for mask in masks:
            if mask.dtype != dtypes.bool_:
                scores, mask = scores + cast(mask, scores.dtype), mask != -np.inf
            scores = where(mask, scores, -np.inf)  # adding would keep a NaN, and make one of inf
        weights = dropout(softmax(scores), dropout_p) if dropout_p else softmax(scores)
        out = matmul(weights, v)
    return cast(out, query.dtype), weights


@public
@low_precision
def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    """`softmax(scale * query @ key.mT + attn_mask) @ value`, by default with `scale = 1 / sqrt(query.shape[-1])`.

    A boolean mask is true where a query may attend, and with `is_causal` query `i` sees only keys up to `i`.
    A query that sees no key gives zeros. `enable_gqa` is grouped-query attention, with the heads along axis -3.
    Without dropout or a float mask, memory grows with the length and not with its square.

    >>> x = mg.zeros((3, 1))
    >>> F.scaled_dot_product_attention(x, x, [[2.0], [4.0], [6.0]], is_causal=True).ravel()
    Tensor([2., 3., 4.])
    """
    name = "scaled_dot_product_attention"
    q, k, v = promote(query, key, value, rule=dtypes.inexact)
    if min(q.ndim, k.ndim, v.ndim) < 2 + enable_gqa or not same_shape(
        (q.shape[-1], k.shape[-2]), (k.shape[-1], v.shape[-2])
    ):
        start = "..., heads" if enable_gqa else "..."
        raise ValueError(
            f"{name}: query, key and value must be ({start}, queries, width), ({start}, keys, width) and "
            f"({start}, keys, any width), not {q.shape}, {k.shape} and {v.shape}"
        )
    if enable_gqa:
        k, v = _shared_heads(name, k, q.shape[-3]), _shared_heads(name, v, q.shape[-3])
    shape = (*broadcast_shapes(name, q.shape[:-2], k.shape[:-2], v.shape[:-2]), q.shape[-2], k.shape[-2])
    masks: list[Array] = []
    if attn_mask is not None:
        masks.append(mask := _as_mask(name, "attn_mask", attn_mask))
        if not broadcasts_to(mask.shape, shape):
            raise ValueError(f"{name}: attn_mask of shape {mask.shape} does not broadcast to the scores' {shape}")
    scale = 1 / math.sqrt(q.shape[-1] or 1) if scale is None else scale
    return _attend((q, k, v), masks, bool(is_causal), scale, check_probability(name, dropout_p), weighs=False)[0]


def _shared_heads(name: str, x: Array, heads: int) -> Array:
    if lenient(x.shape[-3] == heads):
        return x
    if not lenient(x.shape[-3]) or lenient(heads % x.shape[-3]):
        raise ValueError(f"{name}: {heads} query heads cannot share {x.shape[-3]} key or value heads equally")
    return repeat(x, heads // x.shape[-3], -3)


class MultiheadAttention(Module):
    """Attention in `num_heads` heads, between linear maps. A call gives the result and the attention weights.

    Inputs are `(length, batch, width)`, `(batch, length, width)` with `batch_first`, or `(length, width)`.
    Here, as in PyTorch, a boolean mask is true where a query may *not* attend. `is_causal` needs no `attn_mask`.

    >>> x = mg.ones((5, 2, 8))
    >>> [part.shape for part in nn.MultiheadAttention(8, 4)(x, x, x)]
    [(5, 2, 8), (2, 5, 5)]
    """

    in_proj_weight: Parameter | None
    q_proj_weight: Parameter | None
    k_proj_weight: Parameter | None
    v_proj_weight: Parameter | None
    in_proj_bias: Parameter | None
    bias_k: Parameter | None
    bias_v: Parameter | None

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: str | None = None,
        dtype: DTypeLike = None,
    ) -> None:
        super().__init__()
        name, widths = "MultiheadAttention", [embed_dim if width is None else width for width in (kdim, vdim)]
        self.embed_dim, self.num_heads, self.kdim, self.vdim = as_shape(name, (embed_dim, num_heads, *widths))
        if not embed_dim or not num_heads or embed_dim % num_heads:
            raise ValueError(f"{name}: embed_dim {embed_dim} must be a positive multiple of num_heads {num_heads}")
        self.head_dim, self.dropout = embed_dim // num_heads, check_probability(name, dropout)
        self.add_zero_attn, self.batch_first = add_zero_attn, batch_first

        is_packed = embed_dim == self.kdim == self.vdim
        shapes = {
            "in_proj_weight": (3 * embed_dim, embed_dim) if is_packed else None,
            "q_proj_weight": None if is_packed else (embed_dim, embed_dim),
            "k_proj_weight": None if is_packed else (embed_dim, self.kdim),
            "v_proj_weight": None if is_packed else (embed_dim, self.vdim),
            "in_proj_bias": (3 * embed_dim,) if bias else None,
            "bias_k": (1, 1, embed_dim) if add_bias_kv else None,
            "bias_v": (1, 1, embed_dim) if add_bias_kv else None,
        }
        add_parameters(self, device, dtype, **shapes)
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        for name, each in self.named_parameters():
            if name.endswith("proj_weight"):
                init.xavier_uniform_(each)
            elif name in ("bias_k", "bias_v"):
                init.xavier_normal_(each)
            elif name.endswith("bias"):
                init.zeros_(each)

    @in_low_precision
    def forward(
        self,
        query: Any,
        key: Any,
        value: Any,
        key_padding_mask: Any = None,
        need_weights: bool = True,
        attn_mask: Any = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        inputs = [operand(x) for x in (query, key, value)]
        self._check_shapes(*inputs)
        is_batched = inputs[0].ndim == 3
        q, k, v = (
            x[None] if not is_batched else x if self.batch_first else x.swapaxes(0, 1)
            for x in self._projected(inputs, is_self_attention=query is key is value)
        )
        (batch, queries), keys = q.shape[:2], k.shape[1]
        is_causal = bool(is_causal) and attn_mask is None
        if is_causal and (self.bias_k is not None or self.add_zero_attn):  # every query sees the extra keys
            is_causal, attn_mask = False, ~_causal(queries, keys)
        masks = self._masks(attn_mask, key_padding_mask, batch, queries, keys, is_batched)
        k, v = self._extended(k, self.bias_k), self._extended(v, self.bias_v)
        if extra := k.shape[1] - keys:
            masks = [pad(m, [(0, 0)] * 3 + [(0, extra)], constant_values=m.dtype == dtypes.bool_) for m in masks]

        q, k, v = (x.reshape(*x.shape[:2], self.num_heads, self.head_dim).swapaxes(1, 2) for x in (q, k, v))
        scale, dropout_p = self.head_dim**-0.5, self.dropout if self.training else 0
        out, weights = _attend((q, k, v), masks, is_causal, scale, dropout_p, weighs=need_weights)
        out = out.transpose((0, 2, 1, 3) if self.batch_first else (2, 0, 1, 3))
        out = self.out_proj(out.reshape(inputs[0].shape))
        if not need_weights:
            return out, None
        weights = cast(weights.mean(1) if average_attn_weights else weights, out.dtype)
        return out, weights if is_batched else weights[0]

    @shape_rule
    def _check_shapes(self, q: Array, k: Array, v: Array) -> None:
        widths, batch = (self.embed_dim, self.kdim, self.vdim), 0 if self.batch_first else 1
        if (
            q.ndim not in (2, 3)
            or q.shape[-1:] + k.shape[-1:] + v.shape[-1:] != widths
            or (k.ndim, k.shape[:-1]) != (q.ndim, v.shape[:-1])
            or (q.ndim == 3 and q.shape[batch] != k.shape[batch])
        ):
            layout = "(batch, length, width)" if self.batch_first else "(length, batch, width)"
            raise ValueError(
                f"MultiheadAttention: query, key and value must be {layout} or (length, width), with the widths "
                f"{widths}, one batch size and as many keys as values, not {q.shape}, {k.shape} and {v.shape}"
            )

    def _projected(self, inputs: list[Array], is_self_attention: bool) -> list[Array]:
        packed, bias = self.in_proj_weight, self.in_proj_bias
        if packed is not None and is_self_attention:
            return split(linear(inputs[0], packed, bias), 3, -1)
        weights = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight] if packed is None else split(packed, 3)
        return list(map(linear, inputs, weights, [None] * 3 if bias is None else split(bias, 3)))

    @shape_rule
    def _masks(
        self, attn_mask: Any, padding_mask: Any, batch: int, queries: int, keys: int, is_batched: bool
    ) -> list[Array]:
        """The masks as `_attend` takes them, with axes for batch, head, query and key."""
        heads, masks = self.num_heads, []
        pairs = {(queries, keys): (1, 1, queries, keys), (batch * heads, queries, keys): (batch, heads, queries, keys)}
        padding = {(batch, keys) if is_batched else (keys,): (batch, 1, 1, keys)}
        for what, given, shapes in ("attn_mask", attn_mask, pairs), ("key_padding_mask", padding_mask, padding):
            if given is not None:
                mask = _as_mask("MultiheadAttention", what, given)
                if mask.shape not in shapes:
                    wanted = " or ".join(map(str, shapes))
                    raise ValueError(f"MultiheadAttention: {what} must have shape {wanted}, not {mask.shape}")
                masks.append((~mask if mask.dtype == dtypes.bool_ else mask).reshape(shapes[mask.shape]))
        return masks

    def _extended(self, x: Array, learned: Array) -> Array:
        """Keys or values with the extra positions of `add_bias_kv` and `add_zero_attn`."""
        if learned is not None:
            x = concatenate([x, broadcast_to(cast(learned, x.dtype), (x.shape[0], 1, self.embed_dim))], 1)
        return pad(x, [(0, 0), (0, 1), (0, 0)]) if self.add_zero_attn else x
