"""Losses and distances. `test_losses.py` crosses their options against PyTorch."""

import numpy as np
from scipy import special

from .makers import FLOAT, LABELS, POSITIVE, Data, N, X, op

UNIT, SIGNS, ROWS = Data((N, 4), 0.1, 0.9), np.array([1, -1, -1]), Data((3, 4))


def distance(a, b):
    return np.linalg.norm(a - b + 1e-6, axis=-1)


def cosine(a, b):
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def binary(p, y):
    return -y * np.log(p) - (1 - y) * np.log(1 - p)


def one_label(first, second):
    """The CTC loss of two steps, which give the label unless both are blank."""
    return -np.log(first.sum() * second.sum() - first[0] * second[0])


def each(name, *inputs, ref):
    """A loss without its reduction."""
    return op(name, *inputs, ref=lambda *arrays, reduction: ref(*arrays), reduction="none", **FLOAT)


CASES = [
    op("nll_loss", ROWS, LABELS, ref=lambda x, labels: -x[np.arange(3), labels].mean(), **FLOAT),
    each("binary_cross_entropy", UNIT, UNIT, ref=binary),
    each("binary_cross_entropy_with_logits", X, UNIT, ref=lambda x, y: binary(special.expit(x), y)),
    each("mse_loss", X, X, ref=lambda x, y: (x - y) ** 2),
    each("l1_loss", X, X, ref=lambda x, y: abs(x - y)),
    each("smooth_l1_loss", X, X, ref=lambda x, y: special.huber(1, x - y)),
    each("huber_loss", X, X, ref=lambda x, y: special.huber(1, x - y)),
    each("kl_div", X, UNIT, ref=lambda x, y: special.rel_entr(y, np.exp(x))),
    each("poisson_nll_loss", X, POSITIVE, ref=lambda x, y: np.exp(x) - y * x),
    each("gaussian_nll_loss", X, X, POSITIVE, ref=lambda x, y, var: (np.log(var) + (x - y) ** 2 / var) / 2),
    each("margin_ranking_loss", Data((3,)), Data((3,)), SIGNS, ref=lambda a, b, y: np.maximum(y * (b - a), 0)),
    each("hinge_embedding_loss", Data((3,)), SIGNS, ref=lambda x, y: np.where(y == 1, x, np.maximum(1 - x, 0))),
    each(
        "cosine_embedding_loss",
        *(ROWS, ROWS, SIGNS),
        ref=lambda a, b, y: np.where(y == 1, 1 - cosine(a, b), np.maximum(cosine(a, b), 0)),
    ),
    each("triplet_margin_loss", X, X, X, ref=lambda a, p, n: np.maximum(distance(a, p) - distance(a, n) + 1, 0)),
    op("ctc_loss", Data((2, 1, 2), -2, 0), [[1]], [2], [1], ref=lambda x, *_: one_label(*np.exp(x[:, 0])), **FLOAT),
    op("embedding_bag", [2, 0, 1], ROWS, [0, 2], ref=lambda _, x, offsets: np.stack([x[::2].mean(0), x[1]]), **FLOAT),
    op("cosine_similarity", X, X, ref=cosine, **FLOAT),
    op("pairwise_distance", X, X, ref=distance, **FLOAT),
    op("bilinear", X, Data((N, 2)), Data((2, 4, 2)), ref=lambda *xyw: np.einsum("ni,nj,kij->nk", *xyw), **FLOAT),
]
