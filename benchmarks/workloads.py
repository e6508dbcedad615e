"""The models and data that are timed. A new kind is a subclass of `Workload` and an entry in `WORKLOADS`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import cycle, islice, pairwise
from math import prod
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]

# Each input comes back with other labels. A model that learned its batches by heart would drift into denormal
# numbers, which slow some contenders down for reasons that real training does not have.
INPUTS, BATCHES = 16, 128


@dataclass(frozen=True, kw_only=True)
class Workload(ABC):
    batch: int
    jit_target: float  # times the speed of the fastest peer
    eager_target: float = 0.7  # times the speed of eager PyTorch
    goal: float | None = 0.7  # the share of the machine's limit

    @abstractmethod
    def weights(self, rng: np.random.Generator) -> Arrays:
        """The first weights, as a PyTorch state dict."""

    @abstractmethod
    def data(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """`INPUTS` batches of inputs, and `BATCHES` of labels: number `i` goes with input `i % INPUTS`."""

    @abstractmethod
    def module(self, lib: Any) -> Any:
        """The model in `lib`, which is minigrad or torch. It gives logits of shape (labels, classes)."""

    @abstractmethod
    def jax_params(self, weights: Arrays) -> Any:
        """The weights in the layout that is usual in JAX."""

    @abstractmethod
    def jax_logits(self, jax: Any, params: Any, x: Any) -> Any:
        """The model as a JAX function."""

    @abstractmethod
    def flops(self) -> int:
        """The operations in a step's matrix products. Each has one more for each operand that needs a gradient."""


def _layer(rng: np.random.Generator, name: str, *shape: int, suffix: str = "") -> Arrays:
    """A weight of `shape` and its bias, drawn as PyTorch draws them."""
    return {
        f"{name}.{part}{suffix}": (rng.uniform(-1, 1, size) / prod(shape[1:]) ** 0.5).astype(np.float32)
        for part, size in [("weight", shape), ("bias", shape[0])]
    }


def _norm(name: str, width: int) -> Arrays:
    return {f"{name}.weight": np.ones(width, np.float32), f"{name}.bias": np.zeros(width, np.float32)}


def _embedding(rng: np.random.Generator, name: str, *shape: int) -> Arrays:
    return {f"{name}.weight": rng.standard_normal(shape, np.float32)}


def _labels(rng: np.random.Generator, logits: np.ndarray) -> np.ndarray:
    """`BATCHES` batches of labels, drawn from `INPUTS` batches of logits."""
    return np.array([(each + rng.gumbel(size=each.shape)).argmax(-1) for each in islice(cycle(logits), BATCHES)])


def _dense(params: Any, name: str, x: Any) -> Any:
    return x @ params[f"{name}.weight"] + params[f"{name}.bias"]


@dataclass(frozen=True, kw_only=True)
class MLP(Workload):
    sizes: tuple[int, int, int]

    def weights(self, rng: np.random.Generator) -> Arrays:
        features, hidden, classes = self.sizes
        return _layer(rng, "0", hidden, features) | _layer(rng, "2", classes, hidden)

    def data(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        inputs = rng.standard_normal((INPUTS, self.batch, self.sizes[0]), np.float32)
        return inputs, _labels(rng, inputs[..., : self.sizes[-1]])

    def module(self, lib: Any) -> Any:
        features, hidden, classes = self.sizes
        return lib.nn.Sequential(lib.nn.Linear(features, hidden), lib.nn.ReLU(), lib.nn.Linear(hidden, classes))

    def jax_params(self, weights: Arrays) -> Any:
        return {key: np.ascontiguousarray(value.T) for key, value in weights.items()}

    def jax_logits(self, jax: Any, params: Any, x: Any) -> Any:
        return _dense(params, "2", jax.nn.relu(_dense(params, "0", x)))

    def flops(self) -> int:
        features, hidden, classes = self.sizes
        return 2 * self.batch * hidden * (2 * features + 3 * classes)


@dataclass(frozen=True, kw_only=True)
class CNN(Workload):
    """Two 3x3 convolutions, each with ReLU and a 2x2 max pool, and a linear layer, on images of one channel."""

    side: int
    channels: tuple[int, int]
    classes: int
    jit_target: float = 3.0

    @property
    def features(self) -> int:
        return self.channels[1] * (self.side // 4) ** 2

    def weights(self, rng: np.random.Generator) -> Arrays:
        first, second = self.channels
        convolutions = _layer(rng, "0", first, 1, 3, 3) | _layer(rng, "3", second, first, 3, 3)
        return convolutions | _layer(rng, "7", self.classes, self.features)

    def data(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        inputs = rng.standard_normal((INPUTS, self.batch, 1, self.side, self.side), np.float32)
        return inputs, _labels(rng, inputs[:, :, 0, 0, : self.classes])

    def module(self, lib: Any) -> Any:
        nn, layers = lib.nn, []
        for before, after in pairwise((1, *self.channels)):
            layers += [nn.Conv2d(before, after, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(self.features, self.classes))

    def jax_params(self, weights: Arrays) -> Any:
        """Channels come last, in the rows of the linear layer too."""
        params = weights | {key: weights[key].transpose(2, 3, 1, 0) for key in ("0.weight", "3.weight")}
        params["7.weight"] = weights["7.weight"].reshape(self.classes, self.channels[1], -1).T.reshape(-1, self.classes)
        return {key: np.ascontiguousarray(value) for key, value in params.items()}

    def jax_logits(self, jax: Any, params: Any, x: Any) -> Any:
        """It pools by reshaping, since `reduce_window` makes the whole step twice as slow."""
        x, layout = x.transpose(0, 2, 3, 1), ("NHWC", "HWIO", "NHWC")
        for name in "0", "3":
            x = jax.lax.conv_general_dilated(x, params[f"{name}.weight"], (1, 1), "SAME", dimension_numbers=layout)
            x, half = jax.nn.relu(x + params[f"{name}.bias"]), x.shape[1] // 2
            x = x[:, : 2 * half, : 2 * half].reshape(len(x), half, 2, half, 2, -1).max((2, 4))
        return _dense(params, "7", x.reshape(len(x), -1))

    def flops(self) -> int:
        first, second = self.channels
        convolutions = 9 * first * (2 * self.side**2 + 3 * second * (self.side // 2) ** 2)
        return 2 * self.batch * (convolutions + 3 * self.features * self.classes)


@dataclass(frozen=True, kw_only=True)
class LanguageModel(Workload):
    """Gives logits over `tokens` at each of `length` places."""

    tokens: int
    length: int
    width: int
    jit_target: float = 3.0

    def data(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        inputs = rng.integers(self.tokens, size=(INPUTS, self.batch, self.length))
        return inputs, _labels(rng, rng.standard_normal((self.tokens, self.tokens))[inputs.reshape(INPUTS, -1)])

    def jax_params(self, weights: Arrays) -> Any:
        return {key: value if "embedding" in key else np.ascontiguousarray(value.T) for key, value in weights.items()}


@dataclass(frozen=True, kw_only=True)
class GPT(LanguageModel):
    """Pre-norm blocks of causal attention and a feed-forward layer with the exact GELU."""

    heads: int
    blocks: int = 2

    def weights(self, rng: np.random.Generator) -> Arrays:
        width = self.width
        weights = _embedding(rng, "embedding", self.tokens, width)
        weights |= _embedding(rng, "place_embedding", self.length, width)
        for block in (f"blocks.{number}" for number in range(self.blocks)):
            weights |= _norm(f"{block}.norm", width) | _layer(rng, f"{block}.qkv", 3 * width, width)
            weights |= _layer(rng, f"{block}.mix", width, width) | _norm(f"{block}.mlp.0", width)
            weights |= _layer(rng, f"{block}.mlp.1", 4 * width, width) | _layer(rng, f"{block}.mlp.3", width, 4 * width)
        return weights | _norm("norm", width) | _layer(rng, "head", self.tokens, width)

    def module(self, lib: Any) -> Any:
        nn, tokens, length, width, heads, blocks = lib.nn, self.tokens, self.length, self.width, self.heads, self.blocks
        split = lib.chunk if lib.__name__ == "torch" else lib.split

        class Block(nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.norm = nn.LayerNorm(width)
                self.qkv = nn.Linear(width, 3 * width)
                self.mix = nn.Linear(width, width)
                self.mlp = nn.Sequential(
                    nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
                )

            def forward(self, x: Any) -> Any:
                parts = split(self.qkv(self.norm(x)), 3, -1)
                q, k, v = (part.reshape(-1, length, heads, width // heads).swapaxes(1, 2) for part in parts)
                attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
                x = x + self.mix(attended.swapaxes(1, 2).reshape(x.shape))
                return x + self.mlp(x)

        class Model(nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.embedding = nn.Embedding(tokens, width)
                self.place_embedding = nn.Embedding(length, width)
                self.blocks = nn.ModuleList([Block() for _ in range(blocks)])
                self.norm = nn.LayerNorm(width)
                self.head = nn.Linear(width, tokens)

            def forward(self, x: Any) -> Any:
                x = self.embedding(x) + self.place_embedding(lib.arange(length, device=x.device))
                for block in self.blocks:
                    x = block(x)
                return self.head(self.norm(x)).reshape(-1, tokens)

        return Model()

    def jax_logits(self, jax: Any, params: Any, x: Any) -> Any:
        def norm(name: str, x: Any) -> Any:
            return jax.nn.standardize(x, epsilon=1e-5) * params[f"{name}.weight"] + params[f"{name}.bias"]

        x = (params["embedding.weight"][x] + params["place_embedding.weight"]).reshape(-1, self.width)
        for block in (f"blocks.{number}" for number in range(self.blocks)):
            parts = jax.numpy.split(_dense(params, f"{block}.qkv", norm(f"{block}.norm", x)), 3, -1)
            q, k, v = (part.reshape(self.batch, self.length, self.heads, -1).swapaxes(1, 2) for part in parts)
            scores = jax.numpy.where(np.tri(self.length, dtype=bool), q @ k.mT * q.shape[-1] ** -0.5, -np.inf)
            x += _dense(params, f"{block}.mix", (jax.nn.softmax(scores) @ v).swapaxes(1, 2).reshape(x.shape))
            hidden = _dense(params, f"{block}.mlp.1", norm(f"{block}.mlp.0", x))
            x += _dense(params, f"{block}.mlp.3", jax.nn.gelu(hidden, approximate=False))
        return _dense(params, "head", norm("norm", x))

    def flops(self) -> int:
        """Attention counts in full, the masked half too."""
        block = 12 * self.width + 2 * self.length
        return 6 * self.batch * self.length * self.width * (self.blocks * block + self.tokens)


@dataclass(frozen=True, kw_only=True)
class LSTM(LanguageModel):
    def weights(self, rng: np.random.Generator) -> Arrays:
        weights = _embedding(rng, "embedding", self.tokens, self.width)
        for suffix in "_ih_l0", "_hh_l0":
            weights |= _layer(rng, "lstm", 4 * self.width, self.width, suffix=suffix)
        return weights | _layer(rng, "head", self.tokens, self.width)

    def module(self, lib: Any) -> Any:
        nn, tokens, width = lib.nn, self.tokens, self.width

        class Model(nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.embedding = nn.Embedding(tokens, width)
                self.lstm = nn.LSTM(width, width, batch_first=True)
                self.head = nn.Linear(width, tokens)

            def forward(self, x: Any) -> Any:
                states, _ = self.lstm(self.embedding(x))
                return self.head(states).reshape(-1, tokens)

        return Model()

    def jax_logits(self, jax: Any, params: Any, x: Any) -> Any:
        """The inputs of all steps are projected in one product, ahead of the loop."""
        sigmoid, tanh = jax.nn.sigmoid, jax.numpy.tanh

        def cell(state: Any, projected: Any) -> Any:
            h, c = state
            i, f, g, o = jax.numpy.split(projected + h @ params["lstm.weight_hh_l0"], 4, -1)
            c = sigmoid(f) * c + sigmoid(i) * tanh(g)
            h = sigmoid(o) * tanh(c)
            return (h, c), h

        bias = params["lstm.bias_ih_l0"] + params["lstm.bias_hh_l0"]
        projected = params["embedding.weight"][x.T] @ params["lstm.weight_ih_l0"] + bias
        zeros = jax.numpy.zeros((len(x), self.width))
        _, states = jax.lax.scan(cell, (zeros, zeros), projected)
        return _dense(params, "head", states.swapaxes(0, 1).reshape(-1, self.width))

    def flops(self) -> int:
        return 6 * self.batch * self.length * self.width * (8 * self.width + self.tokens)


WORKLOADS: dict[str, Workload] = {
    "mlp-tiny": MLP(sizes=(64, 64, 10), batch=32, jit_target=3.1, eager_target=2.5, goal=None),
    "mlp-tiny-odd": MLP(sizes=(61, 67, 11), batch=31, jit_target=3.1, eager_target=2.5, goal=None),
    "mlp": MLP(sizes=(784, 256, 10), batch=128, jit_target=1.7, eager_target=0.8),
    "mlp-odd": MLP(sizes=(779, 251, 13), batch=127, jit_target=1.7, eager_target=0.8),
    "cnn": CNN(side=28, channels=(16, 32), classes=10, batch=64),
    "cnn-odd": CNN(side=27, channels=(15, 33), classes=11, batch=61),
    "gpt": GPT(tokens=65, length=64, width=64, heads=4, batch=16),
    "gpt-odd": GPT(tokens=67, length=61, width=69, heads=3, batch=15),
    "lstm": LSTM(tokens=65, length=32, width=64, batch=32),
    "lstm-odd": LSTM(tokens=67, length=33, width=61, batch=31),
}
