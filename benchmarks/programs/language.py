"""Training steps of language models, and sampling from one."""

from functools import partial
from typing import Any

import numpy as np

from ..frameworks import Framework, Function
from .parts import Program, classifier, sequence, text, transformer


def llama(
    fw: Framework,
    batch: int = 8,
    context: int = 64,
    vocabulary: int = 2048,
    width: int = 128,
    heads: int = 4,
    shared: int = 2,
    hidden: int = 352,
) -> Program:
    """Two blocks, with `shared` heads of keys and values."""
    size = width // heads
    angles = np.arange(context)[:, None, None] * 1e4 ** (-np.arange(0, size, 2) / size)
    cos, sin = (fw.array(f(angles).astype(np.float32)) for f in (np.cos, np.sin))

    def rotate(x: Any) -> Any:
        first, second = x[..., : size // 2], x[..., size // 2 :]
        return fw.xp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    def block() -> Function:
        norms = fw.rms_norm(width), fw.rms_norm(width)
        projections = [fw.linear(width, count * size, bias=False) for count in (heads, shared, shared)]
        mix, gate, up = (fw.linear(width, outputs, bias=False) for outputs in (width, hidden, hidden))
        down = fw.linear(hidden, width, bias=False)

        def forward(x: Any) -> Any:
            h = norms[0](x)
            q, k, v = (project(h).reshape(batch, context, -1, size) for project in projections)
            x = x + mix(fw.attention(rotate(q), rotate(k), v, causal=True).reshape(x.shape))
            h = norms[1](x)
            return x + down(fw.F.silu(gate(h)) * up(h))

        return forward

    body = sequence(fw.embedding(vocabulary, width), block(), block(), fw.rms_norm(width))
    model = sequence(body, fw.linear(width, vocabulary, bias=False), lambda x: x.reshape(-1, vocabulary))
    step = classifier(fw, model, "AdamW", clip=1.0, weight_decay=0.1)
    return step, lambda rng: text(rng, vocabulary, batch, context)


def attention_long(fw: Framework, batch: int = 1, context: int = 1024, width: int = 64, heads: int = 4) -> Program:
    model = transformer(fw, 65, context, width, heads, layers=1)
    return classifier(fw, model), lambda rng: text(rng, 65, batch, context)


def ragged(fw: Framework, batch: int = 16, lengths: range = range(16, 56), width: int = 64) -> Program:
    """A GRU on batches that are not padded to common lengths."""
    model = sequence(fw.embedding(65, width), fw.gru(width), fw.linear(width, 65), lambda x: x.reshape(-1, 65))

    def draw(rng: np.random.Generator) -> Any:
        ids, labels = text(rng, 65, batch, rng.choice(lengths))
        return ids.T.copy(), labels.reshape(batch, -1).T.flatten()

    return classifier(fw, model), draw


def decode(
    fw: Framework, count: int = 64, vocabulary: int = 512, width: int = 128, heads: int = 4, layers: int = 2
) -> Program:
    """A step samples `count` tokens, with Gumbel noise from the batch, and gives all their logits.

    With a compiled `scan`, the whole loop is compiled; without one, a token, given its position as a tensor. Both mask
    a cache of fixed size; eager code slices it.
    """
    model, positions = transformer(fw, vocabulary, count, width, heads, layers), fw.xp.arange(count)
    caches = [[fw.xp.zeros((1, count, heads, width // heads)) for _ in "kv"] for _ in range(layers)]

    def attend(cache: Any, at: Any, q: Any, k: Any, v: Any) -> Any:
        cache[:] = keys, values = fw.put(cache[0], at, k[:, 0]), fw.put(cache[1], at, v[:, 0])
        if isinstance(at, int):
            return fw.attention(q, keys[:, : at + 1], values[:, : at + 1])
        return fw.attention(q, keys, values, mask=(positions <= at)[None])

    def sample(caches: Any, token: Any, at: Any, noise: Any) -> Any:
        logits = model(token, at, [partial(attend, cache, at) for cache in caches])
        return (logits + noise).argmax(1)[None], logits

    def draw(rng: np.random.Generator) -> Any:
        return rng.integers(vocabulary, size=(1, 1)), rng.gumbel(size=(count, vocabulary)).astype(np.float32)

    if fw.has_scan:

        def advance(carry: Any, inputs: Any) -> Any:
            token, logits = sample(*carry, *inputs)
            return (carry[0], token), logits

        return fw.inference(lambda token, noises: fw.scan(advance, (caches, token), (positions, noises))[1]), draw

    following = fw.inference(lambda token, at, noise: sample(caches, token, at, noise))
    places = list(positions if fw.compiled else range(count))
    return lambda token, noises: fw.scan(lambda t, x: following(t, *x), token, zip(places, noises))[1], draw
