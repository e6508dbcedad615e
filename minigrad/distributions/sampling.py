"""Samplers in float64, as tensor code that compiles. Each element takes one number from the generator.

So a sampler that rejects moves the stream by a fixed amount, and under `vmap` it draws what a loop would.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import random
from ..autograd.modes import no_grad
from ..core import dtypes
from ..core.dtypes import DType
from ..core.op import Array, Shape
from ..ops.arrays.index import take_along_axis
from ..ops.arrays.random_bits import GAMMA, WORD, mix
from ..ops.elementwise.incomplete_gamma import GammaDraw
from ..ops.elementwise.special import wide
from ..ops.kernels.gamma import stirling_rest
from ..tensors.creation import asarray, zeros_like
from ..tensors.tensor import Tensor
from ..transforms.control.flow import while_loop

_LARGE_RATE = 10  # from which on Poisson draws are by rejection
_MOST_STEPS = 128  # never reached; a loop around the sampler needs a bound to compile its gradient


def _open_unit(bits: Array) -> Array:
    return (wide((bits >> 12).astype(dtypes.int64)) + 0.5) * 2.0**-52


def units(shape: Shape, device: str) -> Array:
    """Uniform draws between 0 and 1, and never either."""
    return _open_unit(random._default._bits(shape, device))


def _until_accepted(attempt: Callable[..., tuple[Array, Array]], count: int, shape: Shape, device: str) -> Array:
    """For each element, the first candidate that `attempt` accepts. It gets `count` uniform draws each time."""

    def again(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        streams, is_pending, found = state
        candidate, is_accepted = attempt(*[_open_unit(mix(streams + at * GAMMA % WORD)) for at in range(count)])
        return streams + count * GAMMA % WORD, is_pending & ~is_accepted, np.where(is_pending, candidate, found)

    seeds = random._default._bits(shape, device)
    with no_grad():
        first = seeds, seeds == seeds, zeros_like(seeds, dtypes.float64)
        return while_loop(lambda state: state[1].any(), again, first, max_steps=_MOST_STEPS)[2].detach()


def log_gamma(concentration: Array, shape: Shape) -> Array:
    """The logarithms of standard gamma draws, which themselves underflow for a small concentration.

    The method is Marsaglia and Tsang's (2000), and the gradient that of the quantile.
    """
    concentration = wide(concentration)
    a = np.where(concentration > 0, concentration.detach(), math.nan)
    d = np.where(a < 1, a + 1, a) - 1 / 3
    c = 1 / np.sqrt(9 * d)

    def attempt(radius: Array, phase: Array, height: Array) -> tuple[Array, Array]:
        z = np.sqrt(-2 * np.log(radius)) * np.cos(2 * math.pi * phase)
        log_v = 3 * np.log1p(c * z)
        is_rejected = (c * z <= -1) | (np.log(height) >= z * z / 2 - d * (np.expm1(log_v) - log_v))
        return log_v, ~is_rejected  # NaN passes, so that the loop ends

    drawn = np.log(d) + _until_accepted(attempt, 3, shape, a.device)
    return GammaDraw()(concentration, drawn + np.where(a < 1, np.log(units(shape, a.device)) / a, 0))


def inside(x: Array, dtype: DType, *, below_one: bool = False) -> Tensor:
    """`x` in `dtype`, but rounded neither to 0 nor, if `below_one`, to 1. There its log density may be infinite."""
    limits: Any = np.finfo(dtypes.float32 if dtype.name == "bfloat16" else dtype)
    gap = 2.0**-8 if dtype.name == "bfloat16" else float(limits.epsneg)
    return asarray(np.clip(x, float(limits.tiny), 1 - gap if below_one else None), dtype)


def poisson(rate: Array, shape: Shape) -> Array:
    rate = wide(rate.detach())
    few, many = _by_inversion(np.minimum(rate, _LARGE_RATE), shape), _by_rejection(np.maximum(rate, _LARGE_RATE), shape)
    return np.where(rate < _LARGE_RATE, np.where(rate >= 0, few, math.nan), many)


def _by_inversion(rate: Array, shape: Shape) -> Array:
    """Poisson draws for small rates: take the probabilities of 0, 1, 2... from a uniform draw while it lasts."""

    def goes_on(state: tuple[Array, Array, Array]) -> Array:
        _, probability, rest = state
        return (rest > 0) & (probability > 1e-17 * np.minimum(rate, 1))  # rounding may leave a rest for good

    def advance(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (count, probability, rest), is_going = state, goes_on(state)
        probability = np.where(is_going, probability * rate / (count + 1), 0)
        return count + is_going, probability, rest - probability

    rest = units(shape, rate.device) - (of_none := np.exp(-rate))
    first = (nothing := zeros_like(rest)), nothing + of_none, rest
    return while_loop(lambda state: goes_on(state).any(), advance, first, max_steps=_MOST_STEPS)[0].detach()


def _by_rejection(rate: Array, shape: Shape) -> Array:
    """Poisson draws by Hörmann's transformed rejection (1993)."""
    b = 0.931 + 2.53 * np.sqrt(rate)
    a, hat, log_rate = 0.02483 * b - 0.059, 1.1239 + 1.1328 / (b - 3.4), np.log(rate)

    def log_probability(k: Array) -> Array:
        """By Stirling's formula for `n - 1`, whose large terms are made to cancel exactly."""
        is_small = k < _LARGE_RATE
        n = np.where(is_small, k + _LARGE_RATE, k) + 1
        far = (n - rate) - n * np.log1p((n - rate) / rate) + np.log(n / (2 * math.pi)) / 2 - stirling_rest(n) - log_rate
        steps = math.prod([k + step for step in range(1, _LARGE_RATE + 1)])
        return np.where(is_small, far + np.log(steps) - _LARGE_RATE * log_rate, far)

    def attempt(u: Array, v: Array) -> tuple[Array, Array]:
        margin = 0.5 - abs(u - 0.5)
        k = np.floor((2 * a / margin + b) * (u - 0.5) + rate + 0.43)
        return k, ~((k < 0) | (np.log(v * hat / (a / (margin * margin) + b)) > log_probability(k)))

    return _until_accepted(attempt, 2, shape, rate.device)


def categorical(probs: Array, shape: Shape) -> Array:
    """Indices along the last axis, from the running sums. Further samples bisect those, to save memory."""
    classes = probs.shape[-1]
    sums = wide(probs.detach()).cumsum(-1)[(None,) * (len(shape) + 1 - probs.ndim)]
    target = units((*shape, 1), probs.device) * sums[..., -1:]
    if len(shape) < probs.ndim:
        return (sums <= target).sum(-1)
    found: Array = zeros_like(target, dtypes.int64)
    for power in reversed(range((classes - 1).bit_length())):
        probe = np.minimum(found + (1 << power), classes)
        found = np.where(take_along_axis(sums, probe - 1) <= target, probe, found)
    return found[..., 0].copy()
