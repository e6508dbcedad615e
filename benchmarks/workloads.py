"""The models and data that are timed. A new kind is a subclass of `Workload` and an entry in `WORKLOADS`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]

# Each input comes back with other labels. A model that learned its batches by heart would drift into denormal
# numbers, which slow some contenders down for reasons that real training does not have.
INPUTS, BATCHES = 16, 128


@dataclass(frozen=True, kw_only=True)
class Workload(ABC):
    jit_target: float  # times the speed of the fastest peer
    eager_target: float  # times the speed of eager PyTorch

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


@dataclass(frozen=True, kw_only=True)
class MLP(Workload):
    sizes: tuple[int, int, int]
    batch: int

    def weights(self, rng: np.random.Generator) -> Arrays:
        return {
            f"{2 * layer}.{name}": (rng.uniform(-1, 1, shape) / fan_in**0.5).astype(np.float32)
            for layer, (fan_in, fan_out) in enumerate(pairwise(self.sizes))
            for name, shape in [("weight", (fan_out, fan_in)), ("bias", (fan_out,))]
        }

    def data(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        inputs = rng.standard_normal((INPUTS, self.batch, self.sizes[0]), np.float32)
        logits = np.tile(inputs[..., : self.sizes[-1]], (BATCHES // INPUTS, 1, 1))
        return inputs, (logits + rng.gumbel(size=logits.shape)).argmax(-1)

    def module(self, lib: Any) -> Any:
        features, hidden, classes = self.sizes
        return lib.nn.Sequential(lib.nn.Linear(features, hidden), lib.nn.ReLU(), lib.nn.Linear(hidden, classes))

    def jax_params(self, weights: Arrays) -> Any:
        return {key: np.ascontiguousarray(value.T) for key, value in weights.items()}

    def jax_logits(self, jax: Any, params: Any, x: Any) -> Any:
        return jax.nn.relu(x @ params["0.weight"] + params["0.bias"]) @ params["2.weight"] + params["2.bias"]


WORKLOADS: dict[str, Workload] = {
    "mlp-tiny": MLP(sizes=(64, 64, 10), batch=32, jit_target=2.5, eager_target=2.5),
    "mlp-tiny-odd": MLP(sizes=(61, 67, 11), batch=31, jit_target=2.5, eager_target=2.5),
    "mlp": MLP(sizes=(784, 256, 10), batch=128, jit_target=1.15, eager_target=0.8),
    "mlp-odd": MLP(sizes=(779, 251, 13), batch=127, jit_target=1.15, eager_target=0.8),
}
