"""Weight initialization. Each function writes to its tensor, without need of `no_grad`, and returns it.

Random ones draw from `generator`, by default the stream that `mg.random.seed` governs.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, TypeVar

import numpy as np

from .. import linalg, random
from ..autograd.modes import no_grad
from ..core import dtypes
from ..ops.elementwise.family import where
from ..ops.elementwise.special import erfinv
from ..ops.elementwise.transcendental import expm1, log, log1p
from ..random import Generator
from ..tensors.creation import zeros
from ..tensors.tensor import Tensor

__all__ = [
    "calculate_gain",
    "constant_",
    "zeros_",
    "ones_",
    "eye_",
    "dirac_",
    "uniform_",
    "normal_",
    "trunc_normal_",
    "xavier_uniform_",
    "xavier_normal_",
    "kaiming_uniform_",
    "kaiming_normal_",
    "orthogonal_",
    "sparse_",
]

_T = TypeVar("_T", bound=Tensor)

_LINEAR = ["linear", "sigmoid", *[f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3)]]
_GAINS = dict.fromkeys(_LINEAR, 1.0) | {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on a weight's standard deviation for the nonlinearity after it. `param` is a `negative_slope`."""
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise ValueError(f"calculate_gain: nonlinearity must be one of {[*_GAINS, 'leaky_relu']}, not {nonlinearity!r}")
    return _GAINS[nonlinearity]


def _shape(name: str, tensor: object, fewest: int = 0, most: float = math.inf) -> tuple[int, ...]:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} writes to a tensor, not to a {type(tensor).__name__}")
    if not fewest <= tensor.ndim <= most:
        wanted = fewest if fewest == most else f"at least {fewest}"
        raise ValueError(f"{name} needs a tensor with {wanted} axes, not one of shape {tensor.shape}")
    return tensor.shape


def _stream(name: str, tensor: Tensor, generator: Generator | None) -> Any:
    if not dtypes.is_float(tensor.dtype):
        raise TypeError(f"{name} draws floats, not {tensor.dtype}")
    return generator or random


def _write(tensor: _T, values: Any) -> _T:
    with no_grad():
        # Drawn on the host, so that a seed gives the same weights on every device.
        tensor[...] = values.to(tensor.device) if isinstance(values, Tensor) else values
    return tensor


def _by_parts(tensor: _T, fill: Callable[[Tensor], Tensor]) -> _T:
    real, imag = fill(zeros((2, *tensor.shape), dtypes.real_type(tensor.dtype)))
    return _write(tensor, real + 1j * imag)


def constant_(tensor: _T, val: float) -> _T:
    """Fill with `val`."""
    _shape("constant_", tensor)
    return _write(tensor, val)


def zeros_(tensor: _T) -> _T:
    """Fill with 0."""
    return constant_(tensor, 0)


def ones_(tensor: _T) -> _T:
    """Fill with 1."""
    return constant_(tensor, 1)


def eye_(tensor: _T) -> _T:
    """Make a matrix the identity, as far as its shape allows."""
    rows, columns = _shape("eye_", tensor, 2, 2)
    return _write(tensor, np.eye(rows, columns))


def dirac_(tensor: _T, groups: int = 1) -> _T:
    """Make a convolution's weight pass on as many channels of each group as it can, unchanged."""
    outputs, inputs, *kernel = _shape("dirac_", tensor, 3)
    if groups < 1 or outputs % groups:
        raise ValueError(f"dirac_: {outputs} output channels do not split into {groups} groups")
    values: Any = np.zeros(tensor.shape)
    values[:, :, *[size // 2 for size in kernel]] = np.tile(np.eye(outputs // groups, inputs), (groups, 1))
    return _write(tensor, values)


def uniform_(tensor: _T, a: float = 0.0, b: float = 1.0, generator: Generator | None = None) -> _T:
    """Fill with uniform draws from `a` to `b`, in each part of a complex number."""
    shape = _shape("uniform_", tensor)
    if tensor.dtype.kind == "c":
        return _by_parts(tensor, lambda part: uniform_(part, a, b, generator))
    if a > b:
        raise ValueError(f"uniform_: a={a} is above b={b}")
    return _write(tensor, _stream("uniform_", tensor, generator).uniform(a, b, shape, dtype=tensor.dtype))


def normal_(tensor: _T, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None) -> _T:
    """Fill with normal draws. The parts of a complex number share the variance."""
    shape = _shape("normal_", tensor)
    if tensor.dtype.kind == "c":
        return _by_parts(tensor, lambda part: normal_(part, mean, std / math.sqrt(2), generator))
    return _write(tensor, _stream("normal_", tensor, generator).normal(mean, std, shape, dtype=tensor.dtype))


def trunc_normal_(
    tensor: _T, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0, generator: Generator | None = None
) -> _T:
    """Fill with normal draws that lie from `a` to `b`. The bounds are values, not multiples of `std`."""
    shape = _shape("trunc_normal_", tensor)
    if not (a <= b and std > 0):
        raise ValueError(f"trunc_normal_: needs a <= b and std > 0, not a={a}, b={b} and std={std}")
    stream = _stream("trunc_normal_", tensor, generator)
    if a - 6 * std <= mean <= b + 6 * std:
        unit = std * math.sqrt(2)
        low, high = math.erf((a - mean) / unit), math.erf((b - mean) / unit)
        draws = erfinv(stream.uniform(low, high, shape, dtype=dtypes.float64)) * unit + mean
    else:  # out here, `erf` has too few digits left
        near, step = (a, std) if mean < a else (b, -std)
        levels = stream.uniform(size=shape, dtype=dtypes.float64)
        draws = near + step * _tail_quantiles(levels, (near - mean) / step, (b - a) / std)
    return _write(tensor, draws.clip(a, b))


def _tail_quantiles(levels: Tensor, start: float, width: float) -> Any:
    """Quantiles of a standard normal truncated to `[start, start + width]`, less `start`, which is 6 or more."""

    def hazard(x: Any) -> Any:  # the density over the mass beyond `x`, by Laplace's continued fraction
        return reduce(lambda rest, term: x + term / rest, range(16, 0, -1), x)

    def decay(offset: Any) -> Any:  # minus the logarithm of the fraction of the tail that lies beyond `offset`
        return offset * (start + offset / 2) + log(hazard(start + offset) / hazard(start))

    wanted = -log1p(levels * expm1(-decay(Tensor(width, dtypes.float64))))
    offsets = wanted / start
    for _ in range(5):  # Newton's method
        offsets = offsets - (decay(offsets) - wanted) / hazard(start + offsets)
    return offsets


def _fans(name: str, tensor: Tensor) -> dict[str, int]:
    """The fan-in and the fan-out of a weight, each at least 1."""
    outputs, inputs, *kernel = _shape(name, tensor, 2)
    return {"fan_in": max(inputs * math.prod(kernel), 1), "fan_out": max(outputs * math.prod(kernel), 1)}


def _xavier_std(name: str, tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / sum(_fans(name, tensor).values()))


def _kaiming_std(name: str, tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    if mode not in (fans := _fans(name, tensor)):
        raise ValueError(f"{name}: mode must be 'fan_in' or 'fan_out', not {mode!r}")
    return calculate_gain(nonlinearity, a) / math.sqrt(fans[mode])


def xavier_uniform_(tensor: _T, gain: float = 1.0, generator: Generator | None = None) -> _T:
    """Uniform draws with a standard deviation of `gain * sqrt(2 / (fan_in + fan_out))`."""
    bound = math.sqrt(3) * _xavier_std("xavier_uniform_", tensor, gain)
    return uniform_(tensor, -bound, bound, generator)


def xavier_normal_(tensor: _T, gain: float = 1.0, generator: Generator | None = None) -> _T:
    """Normal draws with a standard deviation of `gain * sqrt(2 / (fan_in + fan_out))`."""
    return normal_(tensor, 0.0, _xavier_std("xavier_normal_", tensor, gain), generator)


def kaiming_uniform_(
    tensor: _T, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu", generator: Generator | None = None
) -> _T:
    """Uniform draws with a standard deviation of `calculate_gain(nonlinearity, a) / sqrt(fan)`."""
    bound = math.sqrt(3) * _kaiming_std("kaiming_uniform_", tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: _T, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu", generator: Generator | None = None
) -> _T:
    """Normal draws with a standard deviation of `calculate_gain(nonlinearity, a) / sqrt(fan)`."""
    return normal_(tensor, 0.0, _kaiming_std("kaiming_normal_", tensor, a, mode, nonlinearity), generator)


def orthogonal_(tensor: _T, gain: float = 1, generator: Generator | None = None) -> _T:
    """`gain` times a random matrix with orthonormal rows, or columns if those are fewer. Axes 1 and up count as one."""
    rows, *rest = _shape("orthogonal_", tensor, 2)
    sizes = rows, math.prod(rest)
    q, r = linalg.qr(_stream("orthogonal_", tensor, generator).normal(size=(max(sizes), min(sizes)), dtype=np.float64))
    q = q * where(r.diagonal() < 0, -1, 1) * gain  # without the signs, some directions would be likelier
    return _write(tensor, (q if q.shape == sizes else q.T).reshape(tensor.shape))


def sparse_(tensor: _T, sparsity: float, std: float = 0.01, generator: Generator | None = None) -> _T:
    """Normal draws, with the fraction `sparsity` of each column of the matrix, rounded up, set to 0."""
    shape = _shape("sparse_", tensor, 2, 2)
    if not 0 <= sparsity <= 1:
        raise ValueError(f"sparse_: sparsity must be from 0 to 1, not {sparsity}")
    stream = _stream("sparse_", tensor, generator)
    dropped = stream.uniform(size=shape, dtype=np.float64).argsort(axis=0) < math.ceil(sparsity * shape[0])
    return _write(tensor, where(dropped, 0, stream.normal(0.0, std, shape, dtype=tensor.dtype)))
