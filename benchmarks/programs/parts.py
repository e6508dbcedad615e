"""The layers and the data that several programs share."""

from itertools import pairwise
from typing import Any

import numpy as np

from ..frameworks import Framework, Function

Sizes = tuple[int, ...]
Program = tuple[Function, Function]  # a step, and what draws a batch for it from a NumPy generator


def normal(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def labelled(classes: int, *shape: int) -> Function:
    return lambda rng: (normal(rng, *shape), rng.integers(classes, size=shape[0]))


def text(rng: np.random.Generator, vocabulary: int, batch: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Tokens by Zipf's law, and those that follow them."""
    ids = rng.zipf(1.2, (batch, length + 1)) % vocabulary
    return ids[:, :-1].copy(), ids[:, 1:].flatten()


def sequence(*layers: Function) -> Function:
    def forward(x: Any) -> Any:
        for layer in layers:
            x = layer(x)
        return x

    return forward


def mlp(fw: Framework, widths: Sizes, activation: Function) -> Function:
    layers = [layer for pair in pairwise(widths) for layer in (fw.linear(*pair), activation)]
    return sequence(*layers[:-1])


def classifier(fw: Framework, model: Function, *optimizer: Any, **settings: Any) -> Function:
    return fw.trainer(lambda x, labels: fw.F.cross_entropy(model(x), labels), *optimizer, **settings)


def conv_norm(fw: Framework, inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> Function:
    return sequence(fw.conv(inputs, outputs, kernel, stride, groups, bias=False), fw.batch_norm(outputs))


def transformer(fw: Framework, vocabulary: int, context: int, width: int, heads: int, layers: int) -> Function:
    """A pre-norm GPT. `places` picks the positions, and `attends` has each block's attention."""

    def block() -> Function:
        project = sequence(fw.layer_norm(width), fw.linear(width, 3 * width))
        mix = fw.linear(width, width)
        feed = sequence(fw.layer_norm(width), mlp(fw, (width, 4 * width, width), fw.F.gelu))

        def forward(x: Any, attend: Any) -> Any:
            q, k, v = fw.unstack(project(x).reshape(*x.shape[:2], 3, heads, -1), 2)
            x = x + mix(attend(q, k, v).reshape(x.shape))
            return x + feed(x)

        return forward

    def causal(q: Any, k: Any, v: Any) -> Any:
        return fw.attention(q, k, v, causal=True)

    embed, positions = fw.embedding(vocabulary, width), fw.parameter(fw.draw(context, width))
    blocks = [block() for _ in range(layers)]
    head = sequence(fw.layer_norm(width), fw.linear(width, vocabulary))

    def forward(ids: Any, places: Any = None, attends: Any = (causal,) * layers) -> Any:
        x = embed(ids) + positions()[slice(ids.shape[1]) if places is None else places]
        for block, attend in zip(blocks, attends):
            x = block(x, attend)
        return head(x).reshape(-1, vocabulary)

    return forward
