"""Dropout, embeddings and attention. Dropout's draws, which no reference can repeat, have tests of their own."""

import numpy as np

from minigrad.ops.neural.blocked_attention import attention_in_blocks
from minigrad.tensors.public import public

from .core import softmax
from .makers import FLOAT, MASK, Case, Data, N, X, op


def attention(query, key, value, mask, is_causal):
    scores = query @ key.mT / np.sqrt(query.shape[-1])
    return softmax(np.where(mask & np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)) @ value


@public
def in_blocks(query, key, value, mask):
    return attention_in_blocks(query, key, value, [mask], True, 2)


def embedding(indices, weight):
    return weight[indices, :]


def dropped(*ndims):
    def reference(x, p):
        if ndims and x.ndim not in ndims:
            raise ValueError("there are no channels")
        return np.zeros_like(x)

    return reference


CASES = [
    op("dropout", X, p=1, ref=dropped(), **FLOAT),
    op("dropout1d", X, p=1, ref=dropped(2), **FLOAT),
    op("dropout2d", Data((N, 2, 1, 2)), p=1, ref=dropped(4), **FLOAT),
    op("dropout3d", Data((N, 1, 1, 1, 2)), p=1, ref=dropped(5), **FLOAT),
    op("embedding", np.array([[2, 0], [2, 3]]), Data((4, N)), ref=embedding, **FLOAT),
    op(
        "scaled_dot_product_attention",
        *[Data(shape, -1, 1) for shape in [(N, 2, 2), (N, 4, 2), (N, 4, 1)]],
        MASK,
        is_causal=True,
        ref=attention,
        **FLOAT,
    ),
    Case(
        "scaled_dot_product_attention in blocks",
        in_blocks,
        lambda query, *others: attention(query * 2**0.5, *others, True),
        [*[Data(shape, -1, 1) for shape in [(N, 3, 2), (N, 4, 2), (N, 4, 1)]], MASK],
        **FLOAT,
    ),
]
