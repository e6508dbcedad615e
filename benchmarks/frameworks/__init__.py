"""The adapters over which each of `benchmarks.programs` is written once.

`xp` has the array functions, `F` the activations and losses, and `func` the transforms. Axes are given by position,
which all three frameworks accept. Each adapter imports its framework itself, so that a process loads only its own.
"""

from collections.abc import Callable
from functools import partial

from .base import Framework, Function
from .for_jax import Jax
from .for_minigrad import Minigrad
from .for_torch import Torch

__all__ = ["FRAMEWORKS", "Framework", "Function", "Minigrad"]

FRAMEWORKS: dict[str, Callable[[], Framework]] = {
    "mg.eager": partial(Minigrad, compiled=False),
    "mg.jit": partial(Minigrad, compiled=True),
    "torch": partial(Torch, compiled=False),
    "torch.compile": partial(Torch, compiled=True),
    "jax.jit": partial(Jax, compiled=True),
}
