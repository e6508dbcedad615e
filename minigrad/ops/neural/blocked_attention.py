"""Attention over long sequences in linear memory, as in FlashAttention: a block of queries at a time.

No weights are kept. The backward pass computes them again, from each query's log-sum-exp of its scores.
"""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np

from ...core import dtypes
from ...core.dtypes import DType
from ...core.op import Array, Fused, Spec
from ...core.verification import require
from ..arrays.index import AddAt
from ..arrays.keys import REST, WHOLE
from ..arrays.shape import Concatenate
from ..base.axes import broadcasts_to
from ..base.operands import copy, or_zeros
from ..elementwise.family import where
from ..elementwise.transcendental import exp, log
from .attention import row_sums
from .softmax import Softmax

_EXTENTS = 4  # how many different numbers of keys causal blocks have, since each needs kernels of its own


class BlockedAttention(Fused):
    """Attention's output; and, for `backward` alone, the log-sum-exp and the `positions`, which are 0, 1, 2 and so on.

    Those are an operand, or compiled code would hold all of a causal mask as constants.
    """

    rows: int
    is_causal: bool
    _reads_output = True

    def _blocks(self, query: Array, key: Array, *others: Array) -> Iterator[tuple[slice, slice]]:
        """The queries of each block, and the keys that they may see.

        Arrays skip more keys than compiled code does, unless that would show: a weight of zero spreads inf and NaN.
        """
        queries, keys = query.shape[-2], key.shape[-2]
        is_tight = type(query) is np.ndarray and all(np.isfinite(x).all() for x in (query, key, *others))
        unit = self.rows * (1 if is_tight else math.ceil(keys / self.rows / _EXTENTS))
        for start in range(0, queries, self.rows):
            stop = min(start + self.rows, queries)
            yield slice(start, stop), slice(0, min(math.ceil(stop / unit) * unit, keys) if self.is_causal else keys)

    def _masks(self, rows: slice, seen: slice, positions: Array, masks: Sequence[Array], *, mT: bool = False) -> Any:
        own = [x[..., rows if x.shape[-2] > 1 else slice(1), seen if x.shape[-1] > 1 else slice(1)] for x in masks]
        if mT:
            return [x.mT for x in own] + ([positions[seen, None] <= positions[rows]] if self.is_causal else [])
        return own + ([positions[seen] <= positions[rows, None]] if self.is_causal else [])

    def forward(self, query: Array, key: Array, value: Array, positions: Array, *masks: Array) -> tuple[Array, ...]:
        # Weights that are not normalized must neither overflow nor underflow with the values.
        if type(query) is not np.ndarray or not 1e-12 < np.abs(value).max(initial=0) < 1e12:
            return self.decompose(query, key, value, positions, *masks)
        out, totals = (np.empty((*query.shape[:-1], width), query.dtype) for width in (value.shape[-1], 1))
        for rows, seen in self._blocks(query, key):
            weights = query[..., rows, :] @ key[..., seen, :].mT
            np.exp(weights, weights)
            for mask in self._masks(rows, seen, positions, masks):
                weights *= mask.astype(weights.dtype)
            totals[..., rows, :] = total = row_sums(weights)
            if not np.all((total > 1e-15) & (total < 1e25)):  # the scores need a shift, or a mask met inf or NaN
                return self.decompose(query, key, value, positions, *masks)
            out[..., rows, :] = weights @ value[..., seen, :] / total
        return out, np.log(totals), positions.copy()

    def decompose(self, query: Array, key: Array, value: Array, positions: Array, *masks: Array) -> tuple[Array, ...]:
        softmax, joined, outs, logs = Softmax(query.ndim - 1), Concatenate(query.ndim - 2), [], []
        for rows, seen in self._blocks(query, key, value):
            scores = query[..., rows, :] @ key[..., seen, :].mT
            for mask in self._masks(rows, seen, positions, masks):
                scores = where(mask, scores, -np.inf)
            weights = exp(softmax.shifted(scores, peak := softmax.peak(scores)))
            outs.append(weights @ value[..., seen, :] / (total := softmax.total(weights)))
            logs.append(log(total) + where(peak == -np.inf, 0, peak))
        return joined(*outs), joined(*logs), copy(positions)

    def backward(self, grads: Any, out: Any, query: Array, key: Array, value: Array, _: Array, *masks: Array) -> Any:
        (result, logs, positions), grad = out, or_zeros(grads[0], out[0])
        means = row_sums(grad, result)  # of the weights' gradient, under the weights
        means = means if grads[1] is None else means - grads[1]
        for_queries, for_key, for_value = [], np.zeros_like(key), np.zeros_like(value)
        for rows, seen in self._blocks(query, key, value, means):
            queries, upstream, keys = query[..., rows, :], grad[..., rows, :], key[..., seen, :]
            # Transposed, or the compiler would find the scores of the forward pass, and keep them all.
            scores = keys @ queries.mT
            scores -= logs[..., rows, :].mT
            weights = _masked_exp(scores, self._masks(rows, seen, positions, masks, mT=True))
            for_scores = value[..., seen, :] @ upstream.mT
            for_scores -= means[..., rows, :].mT
            for_scores *= weights
            add = AddAt(False, ((REST, (0, seen.stop, 1), WHOLE),))
            for_key, for_value = add(for_key, for_scores @ queries), add(for_value, weights @ upstream)
            for_queries.append(for_scores.mT @ keys)
        return Concatenate(query.ndim - 2)(*for_queries), for_key, for_value

    def infer(self, query: Spec, key: Spec, value: Spec, positions: Spec, *masks: Spec) -> tuple[Spec, ...]:
        rows, dtype = query.shape[:-1], query.dtype
        return Spec((*rows, value.shape[-1]), dtype), Spec((*rows, 1), dtype), Spec(positions.shape, positions.dtype)

    def _operand_types(self, *given: DType) -> list[DType]:
        return [*[given[0]] * 3, np.dtype(np.int32), *[dtypes.bool_] * (len(given) - 4)]

    def _check_sizes(self, query: Spec, key: Spec, value: Spec, positions: Spec, *masks: Spec) -> None:
        scores = (*query.shape[:-1], key.shape[-2])
        require(self.rows > 0 and min(scores[-2:]) > 0, "blocks, queries and keys that are not empty")
        require(query.shape[:-2] == key.shape[:-2] == value.shape[:-2], "stacks of one shape")
        require(positions.shape == (max(scores[-2:]),), "a position for each query and key")
        require(all(x.ndim > 1 and broadcasts_to(x.shape, scores) for x in masks), "masks that fit the scores")


def _masked_exp(scores: Array, masks: Sequence[Array]) -> Array:
    """An array is overwritten."""
    if type(scores) is not np.ndarray:
        return reduce(lambda weights, mask: where(mask, weights, 0), masks, exp(scores))
    np.exp(scores, scores)
    for mask in masks:
        np.copyto(scores, 0, where=~mask)
    return scores


def attention_in_blocks(
    query: Array, key: Array, value: Array, masks: Sequence[Array], is_causal: bool, rows: int
) -> Array:
    """Attention's output, for stacks of one shape. A boolean mask is true where a query may attend."""
    positions = np.arange(max(query.shape[-2], key.shape[-2]), dtype=np.int32)
    matrices = [x.reshape((1,) * (2 - x.ndim) + x.shape) for x in masks]
    return BlockedAttention(rows, is_causal)(query, key, value, positions, *matrices)[0]
