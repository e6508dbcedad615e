"""What all adapters share. Layers draw their first weights from one seeded generator, in PyTorch's layout."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

Function = Callable[..., Any]


class Framework:
    def __init__(self, compiled: bool) -> None:
        self.compiled, self.weights = compiled, []
        self.source = np.random.default_rng(0)

    def draw(self, *shape: int, fan_in: int | None = None) -> np.ndarray:
        return self.source.standard_normal(shape, np.float32) * (fan_in or prod(shape[1:])) ** -0.5

    def explain(self) -> str:
        return ""
