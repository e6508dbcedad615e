"""Fused dot-product attention: the usual case as one op, which saves most passes over the scores."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core import dtypes
from ...core.dtypes import DType
from ...core.op import Array, Fused, Spec
from ..base.operands import or_zeros
from ..base.tangents import times_transposed, total_of
from ..elementwise.family import drop_unused, where
from .row_sums import Pooled
from .softmax import softmax


class Attention(Fused):
    """Attention's output and weights, for stacks of one shape. A boolean mask is true where a query may attend."""

    _reads_output = True

    def forward(self, query: Array, key: Array, value: Array, *masks: Array) -> tuple[Array, Array]:
        if type(query) is np.ndarray:
            weights = query @ key.mT
            np.exp(weights, weights)
            for mask in masks:
                weights *= mask.astype(weights.dtype)
            total = row_sums(weights)
            if np.all((total > 1e-15) & (total < np.inf)):  # else the scores need a shift, or a mask met inf or NaN
                weights /= total
                return weights @ value, weights
        return self.decompose(query, key, value, *masks)

    def decompose(self, query: Array, key: Array, value: Array, *masks: Array) -> tuple[Array, Array]:
        scores = query @ key.mT
        for mask in masks:
            scores = where(mask, scores, -np.inf)
        weights = softmax(scores)
        return weights @ value, weights

    def backward(
        self, grads: tuple[Any, Any], out: tuple[Array, Array], query: Array, key: Array, value: Array, *masks: Array
    ) -> tuple[Any, ...]:
        (grad, for_weights), (result, weights) = grads, out
        grad = or_zeros(grad, result)
        for_scores = grad @ value.mT
        for_scores -= row_sums(grad, result)  # its mean under the weights, from far fewer terms
        if for_weights is not None:
            for_scores += for_weights - row_sums(for_weights, weights)
        for_scores *= weights
        return lambda: for_scores @ key, lambda: for_scores.mT @ query, lambda: weights.mT @ grad

    def jvp(self, tangents: Sequence[Array], out: tuple[Array, Array], *inputs: Array) -> tuple[Any, ...]:
        (query, key, value), (along_query, along_key, along_value), (result, weights) = inputs[:3], tangents[:3], out
        direct = None if along_value is None else weights @ along_value
        if (scores := total_of(times_transposed(along_query, key), times_transposed(query, along_key))) is None:
            return direct, None
        weighted = drop_unused(weights, scores * weights)
        mean = row_sums(weighted)
        return total_of(weighted @ value - mean * result, direct), lambda: weighted - mean * weights

    def infer(self, query: Spec, key: Spec, value: Spec, *masks: Spec) -> tuple[Spec, Spec]:
        rows = query.shape[:-1]
        return Spec((*rows, value.shape[-1]), query.dtype), Spec((*rows, key.shape[-2]), query.dtype)

    def _operand_types(self, *given: DType) -> list[DType]:
        return [given[0]] * 3 + [dtypes.bool_] * (len(given) - 3)


def row_sums(*factors: Array) -> Array:
    return Pooled((factors[0].ndim - 1,))(*factors)
