"""Training steps of networks on vectors, graphs and tables."""

from typing import Any

import numpy as np

from ..frameworks import Framework
from .parts import Program, Sizes, classifier, labelled, mlp, normal


def mlp_wide(fw: Framework, batch: int = 256, widths: Sizes = (128, 2048, 2048, 10)) -> Program:
    """With plain SGD, so that the matrix products are nearly all of it."""
    return classifier(fw, mlp(fw, widths, fw.F.relu), "SGD", 0.05), labelled(widths[-1], batch, widths[0])


def gnn(fw: Framework, nodes: int = 2048, edges: int = 20000, width: int = 64) -> Program:
    """Two rounds of weighted messages, on another graph in each batch."""
    embed, head = fw.linear(32, width), fw.linear(width, 7)
    rounds = [(fw.linear(width, width), fw.linear(width, width, bias=False)) for _ in range(2)]

    def loss(features: Any, labels: Any, sources: Any, targets: Any, strengths: Any) -> Any:
        x = embed(features)
        for own, others in rounds:
            x = fw.F.relu(own(x) + others(fw.segment_sum(fw.rows(x, sources) * strengths, targets, nodes)))
        return fw.F.cross_entropy(head(x), labels)

    def draw(rng: np.random.Generator) -> Any:
        strengths = rng.random((edges, 1), np.float32) * (2 * nodes / edges)
        return *labelled(7, nodes, 32)(rng), *rng.integers(nodes, size=(2, edges)), strengths

    return fw.trainer(loss), draw


def recommender(fw: Framework, batch: int = 1024, rows: Sizes = (100000, 100000), width: int = 32) -> Program:
    """Matrix factorization. Gradients and Adam are dense, as by default in all three."""
    users, items = (fw.embedding(count, width) for count in rows)

    def loss(user: Any, item: Any, clicked: Any) -> Any:
        return fw.F.binary_cross_entropy_with_logits((users(user) * items(item)).sum(1), clicked)

    def draw(rng: np.random.Generator) -> Any:
        return *(rng.integers(count, size=batch) for count in rows), rng.integers(2, size=batch).astype(np.float32)

    return fw.trainer(loss), draw


def moe(fw: Framework, batch: int = 512, width: int = 64, hidden: int = 128, experts: int = 8, k: int = 2) -> Program:
    """Every expert sees every token, and those that are not chosen get a weight of zero."""
    xp, F = fw.xp, fw.F
    router, head = fw.linear(width, experts), fw.linear(width, 10)
    up = fw.parameter(fw.draw(experts, width, hidden, fan_in=width))
    down = fw.parameter(fw.draw(experts, hidden, width, fan_in=hidden))

    def loss(x: Any, labels: Any) -> Any:
        probabilities = F.softmax(router(x), 1)
        gates, chosen = fw.topk(probabilities, k)
        picks = F.one_hot(chosen, experts)
        weights = (gates[:, :, None] * picks).sum(1) / gates.sum(1, keepdims=True)
        inner = F.silu(xp.einsum("nd,edh->neh", x, up())) * weights[:, :, None]
        imbalance = experts * (picks.sum((0, 1)) / (batch * k) * probabilities.mean(0)).sum()
        return F.cross_entropy(head(x + xp.einsum("neh,ehd->nd", inner, down())), labels) + 0.01 * imbalance

    return fw.trainer(loss), labelled(10, batch, width)


def custom_op(fw: Framework, batch: int = 128, widths: Sizes = (64, 256, 256, 10)) -> Program:
    """The activation is Snake, with a rule of its own: in NumPy for minigrad, in their own functions for the peers."""
    snake = fw.custom(value=lambda xp, x: x + xp.sin(x) ** 2, slope=lambda xp, x: 1 + xp.sin(2 * x))
    return classifier(fw, mlp(fw, widths, snake)), labelled(widths[-1], batch, widths[0])


def ranking(fw: Framework, batch: int = 64, items: int = 1024, k: int = 100) -> Program:
    """ListMLE over each whole row, less the expected relevance of the `k` best-scored items."""
    xp, model = fw.xp, mlp(fw, (32, 32, items), fw.F.relu)

    def loss(queries: Any, relevance: Any) -> Any:
        scores = model(queries)
        rising = fw.take_along_axis(fw.F.log_softmax(scores, 1), xp.argsort(relevance, 1), 1)
        likelihood = (rising - xp.log(xp.cumsum(xp.exp(rising), 1))).mean()
        best, chosen = fw.topk(scores, k)
        return -likelihood - (fw.F.softmax(best, 1) * fw.take_along_axis(relevance, chosen, 1)).sum(1).mean()

    return fw.trainer(loss, lr=1e-2), lambda rng: (normal(rng, batch, 32), normal(rng, batch, items))
