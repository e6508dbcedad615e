"""Polynomials, as vectors of coefficients from the highest power down."""

from typing import Any

import numpy as np

from ..core import dtypes
from ..core.op import Array
from ..core.sizes import lenient, most
from ..ops.arrays.shape import at_least, concatenate
from ..ops.base.axes import as_integer
from ..ops.base.operands import cast, operand, promote
from ..ops.elementwise.family import where
from ..tensors.creation import asarray
from .calculus import convolve
from .common import check_choice, check_ndim, composes, double, floats
from .indexing import trim_zeros


def _coefficients(name: str, *polynomials: Array) -> list[Array]:
    vectors = [at_least(1, p) for p in promote(*polynomials)]
    check_ndim(name, 1, *vectors)
    return vectors


def _order(name: str, what: str, value: Any) -> int:
    if (number := as_integer(name, what, value)) < 0:
        raise ValueError(f"{name}: {what} cannot be negative, but is {number}")
    return number


@composes(np.polyval)
def polyval(p: Array, x: Array) -> Array:
    p, x = promote(p, x)
    y = np.zeros_like(x)
    for coefficient in p:
        y = y * x + coefficient
    return y


@composes(np.vander)
def vander(x: Array, N: int | None = None, increasing: bool = False) -> Array:
    check_ndim("vander", 1, x)
    count = _order("vander", "N", x.size if N is None else N)
    powers = np.cumprod(where(np.arange(count) == 0, True, x[:, None]), 1)
    return powers if increasing else powers[:, ::-1]


def _aligned(name: str, a: Array, b: Array) -> list[Array]:
    a, b = _coefficients(name, a, b)
    return [np.pad(p, (most(a.size, b.size) - p.size, 0)) for p in (a, b)]


@composes(np.polyadd)
def polyadd(a1: Array, a2: Array) -> Array:
    return np.add(*_aligned("polyadd", a1, a2))


@composes(np.polysub)
def polysub(a1: Array, a2: Array) -> Array:
    return np.subtract(*_aligned("polysub", a1, a2))


@composes(np.polymul)
def polymul(a1: Array, a2: Array) -> Array:
    """Leading zeros are dropped, as in NumPy. `np.convolve` keeps them, and so works under `vmap`."""
    a, b = [trim_zeros(p, "f") for p in _coefficients("polymul", a1, a2)]
    return convolve(a if a.size else np.pad(a, (0, 1)), b if b.size else np.pad(b, (0, 1)))


@composes(np.polydiv)
def polydiv(u: Array, v: Array) -> tuple[Array, Array]:
    (rest, v), quotient = _coefficients("polydiv", *floats(u, v)), []
    while rest.size >= v.size:
        quotient.append(rest[:1] / v[0])
        rest = (rest - np.pad(quotient[-1] * v, (0, rest.size - v.size)))[1:]
    while rest.size > 1 and abs(rest[0]) <= 1e-8:  # NumPy's tolerance
        rest = rest[1:]
    zero = np.zeros_like(rest, shape=1)
    return concatenate(quotient or [zero]), rest if rest.size else zero


@composes(np.polyder)
def polyder(p: Array, m: int = 1) -> Array:
    (p,) = _coefficients("polyder", p)
    for _ in range(_order("polyder", "m", m)):
        p = p[:-1] * np.arange(p.size - 1, 0, -1)
    return p


@composes(np.polyint)
def polyint(p: Array, m: int = 1, k: Array = None) -> Array:
    m, (integral, constants) = _order("polyint", "m", m), _coefficients("polyint", *floats(p, 0 if k is None else k))
    if constants.size != 1 and constants.size < m:
        raise ValueError(f"polyint: k must be one constant or {m}, not {constants.size}")
    for at in range(m):
        divisors = np.arange(integral.size, 0, -1).astype(integral.dtype)
        integral = concatenate([integral / divisors, constants[at % constants.size]], None)
    return integral if m else p


@composes(np.polyfit)
def polyfit(x: Array, y: Array, deg: int, rcond: Any = None, w: Array = None, cov: Any = False) -> Any:
    check_choice("polyfit", "cov", cov, False, True, "unscaled")
    dtype, terms = floats(x, y)[0].dtype, _order("polyfit", "deg", deg) + 1
    precision = x.dtype if getattr(x, "dtype", None) == dtypes.float32 else dtypes.float64
    x, y = promote(x, y, rule=double)
    if x.ndim != 1 or y.ndim not in (1, 2) or lenient(x.size != y.shape[0]) or not lenient(x.size):
        raise TypeError(
            f"polyfit needs a vector x, and a row of y for each element, not shapes {x.shape} and {y.shape}"
        )
    lhs, rhs = vander(x, terms), y if y.ndim == 2 else y[:, None]
    if w is not None:
        if (w := operand(w, dtypes.float64)).ndim != 1 or lenient(w.size != x.size):
            raise TypeError(f"polyfit: w must have shape {x.shape}, not {w.shape}")
        lhs, rhs = lhs * w[:, None], rhs * w[:, None]
    scale = np.linalg.norm(lhs, axis=0)
    inverse = np.linalg.pinv(lhs / scale, x.size * np.finfo(precision).eps if rcond is None else rcond) / scale[:, None]
    solution = inverse @ rhs
    coefficients = cast(solution if y.ndim == 2 else solution[:, 0], dtype)
    if not cov:
        return coefficients
    if cov != "unscaled" and x.size <= terms:
        raise ValueError(f"polyfit: to scale the covariance, {terms} coefficients need more than {x.size} points")
    noise = 1 if cov == "unscaled" else (abs(lhs @ solution - rhs) ** 2).sum(0) / (x.size - terms)
    covariance = (inverse @ inverse.T)[..., None] * noise
    return coefficients, cast(covariance if y.ndim == 2 else covariance[..., 0], dtype)


@composes(np.poly)
def poly(seq_of_zeros: Array) -> Array:
    given = at_least(1, *floats(seq_of_zeros))
    zeros = np.linalg.eigvals(given) if given.ndim == 2 else given
    check_ndim("poly", 1, zeros)
    p = np.ones_like(zeros, shape=1)
    for zero in zeros:
        p = np.pad(p, (0, 1)) - zero * np.pad(p, (1, 0))
    if given.dtype.kind == "c":  # as in NumPy, the values decide the type
        values = asarray(zeros).numpy()
        if not np.array_equal(np.sort(values), np.sort(values.conj())):
            return p
    return np.real(p) if zeros.size else np.real(p[0])


@composes(np.roots)
def roots(p: Array) -> Array:
    """Always complex, as `eigvals` is."""
    p = trim_zeros(_coefficients("roots", *floats(p))[0], "f")
    if (core := trim_zeros(p, "b")).size < 2:
        return np.zeros_like(p[1:], dtypes.common(p.dtype, dtypes.complex64))
    companion = concatenate([-core[None, 1:] / core[0], np.eye(core.size - 2, core.size - 1, dtype=p.dtype)])
    return np.pad(np.linalg.eigvals(companion), (0, p.size - core.size))
