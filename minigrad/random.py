"""Random tensors from a counter-based generator.

Number `i` of a stream is SplitMix64's hash of `origin + i * GAMMA`. That takes only integer tensor ops
and a position that is itself a tensor, so `jit` compiles it like any other code and draws the same bits.
"""

import math
import os
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from .autograd.trace import TRACE
from .core import dtypes
from .core.devices import CPU, as_device, device_of
from .core.dtypes import DType, DTypeLike, as_dtype
from .core.errors import check_allocation
from .core.exports import no_such_name
from .core.op import Array, Operand, Shape
from .core.sizes import Size, lenient
from .core.threads import exclusively
from .ops.arrays.random_bits import GAMMA, WORD, Draws, mix
from .ops.base.axes import ShapeLike, as_integer, as_shape, broadcast_shapes, broadcasts_to
from .ops.base.operands import cast, detach, is_weak, operand, result_type, weak_or_operands
from .ops.elementwise.arithmetic import multiply, nextafter, sign, subtract
from .ops.elementwise.checks import Refuse
from .ops.elementwise.family import where
from .tensors.creation import asarray
from .tensors.snapshot import Snapshot
from .tensors.tensor import Tensor
from .transforms.vmap_levels import for_each_example

__all__ = [
    "Generator",
    "default_rng",
    "seed",
    "uniform",
    "normal",
    "randint",
    "bernoulli",
    "permutation",
    "categorical",
    "get_state",
    "set_state",
]


def _shape_for(name: str, size: ShapeLike | None, *settings: Array) -> Shape:
    natural = broadcast_shapes(name, *[getattr(setting, "shape", ()) for setting in settings])
    shape = natural if size is None else as_shape(name, size)
    if not broadcasts_to(natural, shape):
        raise ValueError(f"{name}: arguments of shape {natural} do not broadcast to size {shape}")
    check_allocation(name, shape, dtypes.float32)
    return shape


def _float_settings(name: str, dtype: DTypeLike, *settings: Any) -> tuple[DType, list[Array]]:
    """The type to draw in, by default that of the tensors among the settings, and those as operands."""
    operands = weak_or_operands(settings)
    typed = [x for x in operands if not is_weak(x)]
    result = dtypes.inexact(result_type(*typed)) if dtype is None else as_dtype(dtype)
    if not dtypes.is_float(result):
        raise TypeError(f"{name} draws floats, not {result}")
    wide = dtypes.widened(result)  # so that a draw is rounded only once
    return result, [x if is_weak(x) else cast(x, wide) for x in operands]


def _device_for(device: str | None, *settings: Any) -> str:
    """The device to draw on: by default, that of the tensors among the settings."""
    return (
        next((each for each in map(device_of, settings) if each != CPU), CPU) if device is None else as_device(device)
    )


def _is_known(x: Any) -> bool:
    """Whether `x` can be checked without branching on a tensor, which `jit` could not compile."""
    return not isinstance(x, Operand | Size)


def _past(count: Any) -> Any:
    """How far so many draws move a stream's position."""
    return count * GAMMA % WORD if type(count) is int else operand(count, dtypes.uint64) * GAMMA


class Generator:
    """A stream of random numbers. Without a seed, it starts from the system's entropy."""

    def __init__(self, seed: int | None = None) -> None:
        self._position = Tensor(0, dtypes.uint64)
        self.seed(seed)

    def seed(self, seed: int | None = None) -> None:
        """Start the stream anew. Equal seeds give equal streams."""
        if seed is None and (trace := TRACE.get()):
            trace.escape(_default._position, "seeding from the system's entropy")  # a new stream's is a constant
        number = int.from_bytes(os.urandom(8)) if seed is None else as_integer("seed", "the seed", seed)
        if not 0 <= number < WORD:
            raise ValueError(f"seed: the seed must be from 0 to 2**64 - 1, not {number}")
        self._position[...] = mix(np.array([number], np.uint64))

    def manual_seed(self, seed: int) -> Self:
        """`seed`, as PyTorch spells it. Returns this generator."""
        self.seed(seed)
        return self

    def get_state(self) -> Tensor:
        """The position of the stream, for `set_state`."""
        return Snapshot(self._position)

    def set_state(self, state: Any) -> None:
        """Resume the stream from a position that `get_state` gave."""
        position = operand(state)
        if position.shape != () or position.dtype != dtypes.uint64:
            raise ValueError(f"set_state: a state is one uint64, not {position.dtype} of shape {position.shape}")
        self._position[...] = position

    def _bits(self, shape: Shape, device: str, digits: int = 64) -> Tensor:
        return for_each_example(partial(exclusively, self._advance, device, digits), shape)

    def _advance(self, device: str, digits: int, shape: Shape) -> Tensor:
        if (trace := TRACE.get()) is None and Size in map(type, shape):
            raise TypeError("a graph can draw random numbers only in a traced function")
        example, examples = trace.before_draw(self) if trace else (None, 1)
        start, count = self._position.copy(), math.prod(shape)
        # The draws come first, since they may run out of memory.
        bits: Tensor = Draws(shape, digits)((start if example is None else start + example * _past(count)).to(device))
        self._position += _past(count * examples)
        return bits

    def _unit(self, shape: Shape, dtype: DType, device: str) -> Tensor:
        """Floats uniform on [0, 1), in steps that `dtype` holds exactly."""
        digits = 8 if dtype.name == "bfloat16" else min(np.finfo(dtype).nmant + 1, 53)
        return self._bits(shape, device, digits).astype(dtype) * 2.0**-digits

    def uniform(
        self,
        low: Any = 0.0,
        high: Any = 1.0,
        size: ShapeLike | None = None,
        *,
        dtype: DTypeLike = None,
        device: str | None = None,
    ) -> Tensor:
        """Floats spread evenly from `low` up to but not including `high`; differentiable in both."""
        dtype, (low, high) = _float_settings("uniform", dtype, low, high)
        draws = self._unit(_shape_for("uniform", size, low, high), dtype, _device_for(device, low, high))
        draws = cast(draws, dtypes.widened(dtype))
        draws = (draws * (high / 2 - low / 2) + low / 2) * 2  # halves, whose difference cannot overflow
        return asarray(_short_of(high, low, draws, dtype), dtype)

    def normal(
        self,
        loc: Any = 0.0,
        scale: Any = 1.0,
        size: ShapeLike | None = None,
        *,
        dtype: DTypeLike = None,
        device: str | None = None,
    ) -> Tensor:
        """Normal floats with mean `loc` and standard deviation `scale`; differentiable in both."""
        dtype, (loc, scale) = _float_settings("normal", dtype, loc, scale)
        if _is_known(scale) and np.any(scale < 0):
            raise ValueError(f"normal: scale cannot be negative, but is {scale}")
        # In float64, where the last bits of `log` and `cos`, which differ under `jit`, are rounded away.
        radius, phase = self._unit(
            (2, *_shape_for("normal", size, loc, scale)), dtypes.float64, _device_for(device, loc, scale)
        )
        draws = (-2 * (1 - radius).log()).sqrt() * (2 * math.pi * phase).cos()  # the Box-Muller transform
        return asarray(draws * scale + loc, dtype)

    def randint(
        self,
        low: int,
        high: int | None = None,
        size: ShapeLike | None = None,
        *,
        dtype: DTypeLike = np.int64,
        device: str | None = None,
    ) -> Tensor:
        """Integers from `low` up to but not including `high`; with one bound, from 0 up to that."""
        low, high = (as_integer("randint", "a bound", x) for x in ((0, low) if high is None else (low, high)))
        if not dtypes.is_integer(dtype := as_dtype(dtype)):
            raise TypeError(f"randint draws integers, not {dtype}")
        if not np.iinfo(dtype).min <= low < high <= np.iinfo(dtype).max + 1:
            raise ValueError(f"randint: the range from {low} to {high} is empty or does not fit {dtype}")
        upper, lower = self._bits((2, *_shape_for("randint", size)), _device_for(device))
        draws = _scaled(upper, lower, high - low)
        return (draws + low % WORD).astype(dtype)

    def bernoulli(self, p: Any = 0.5, size: ShapeLike | None = None, *, device: str | None = None) -> Tensor:
        """Booleans that are true with probability `p`."""
        dtype, (p,) = _float_settings("bernoulli", None, p)
        if _is_known(p) and not np.all((p >= 0) & (p <= 1)):
            raise ValueError(f"bernoulli: p must be from 0 to 1, not {p}")
        drawn: Tensor = self._unit(_shape_for("bernoulli", size, p), dtypes.widened(dtype), _device_for(device, p)) < p
        return drawn

    def permutation(self, x: Any, *, device: str | None = None) -> Tensor:
        """The integers below `x` in random order; or, given an array, its rows."""
        if is_weak(x) or getattr(x, "shape", None) == ():
            return self._bits(as_shape("permutation", x), _device_for(device)).argsort()
        rows = asarray(x, device=device)
        return rows[self.permutation(rows.shape[0], device=rows.device)]

    def categorical(self, logits: Any, size: ShapeLike | None = None) -> Tensor:
        """Indices along the last axis of `logits`, drawn with the probabilities `softmax(logits)`."""
        logits = asarray(logits).detach()
        if not logits.ndim or not lenient(logits.shape[-1]):
            raise ValueError(f"categorical: logits of shape {logits.shape} have no classes along a last axis")
        shape = (*_shape_for("categorical", size, logits[..., 0]), logits.shape[-1])
        best = logits.max(-1)
        Refuse("categorical: a row of logits has the maximum {}, so it gives no odds")(~(best > -math.inf), best)
        # The Gumbel-max trick, in float64 so that rounding hardly ever picks another winner under `jit`.
        noise = -(-(self._unit(shape, dtypes.float64, logits.device) + 2.0**-55).log()).log()
        drawn: Tensor = (logits + noise).argmax(-1)
        return drawn


def _short_of(high: Any, low: Any, draws: Tensor, dtype: DType) -> Array:
    """The draws, with the last float before `high` for those that rounding to `dtype` would carry up to it."""
    high, low = (detach(operand(x, dtypes.float64)) for x in (high, low))
    way, end = sign(subtract(high, low)), cast(high, dtype)
    is_only_choice = (way == 0) | ((end == cast(low, dtype)) & (multiply(way, subtract(high, end)) > 0))
    last = where(is_only_choice, end, nextafter(end, cast(multiply(way, -math.inf), dtype)))
    last, way, fixed = cast(last, draws.dtype), cast(way, draws.dtype), detach(draws)
    return where(fixed * way > last * way, draws - fixed + last, draws)  # each keeps its gradient


def _high_half(bits: Tensor, factor: int) -> Tensor:
    """The upper 64 bits of a 128-bit product."""
    low, high, factor_low, factor_high = bits & 0xFFFFFFFF, bits >> 32, factor & 0xFFFFFFFF, factor >> 32
    cross = high * factor_low + ((low * factor_low) >> 32)
    if not factor_high:
        return cross >> 32
    return high * factor_high + (cross >> 32) + ((low * factor_high + (cross & 0xFFFFFFFF)) >> 32)


def _scaled(upper: Tensor, lower: Tensor, span: int) -> Tensor:
    """A 128-bit fraction times `span`, rounded down: off from uniform by at most 2**-64."""
    if span == WORD:
        return upper
    fraction = upper * span
    return _high_half(upper, span) + (fraction + _high_half(lower, span) < fraction)


def default_rng(seed: int | None = None) -> Generator:
    """A separate stream, with the functions of this module as methods."""
    return Generator(seed)


_default = Generator()
seed = _default.seed
uniform = _default.uniform
normal = _default.normal
randint = _default.randint
bernoulli = _default.bernoulli
permutation = _default.permutation
categorical = _default.categorical
get_state = _default.get_state
set_state = _default.set_state

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        raise no_such_name(__name__, name)
