"""Integer arithmetic, and the bits of integers and floats."""

import math
from typing import Any

import numpy as np

from ..core import dtypes
from ..core.op import Array
from ..core.sizes import most
from ..ops.arrays.index import take
from ..ops.arrays.shape import at_least, axis_or_flat
from ..ops.base.axes import as_integer
from ..ops.base.operands import cast, detach
from ..ops.elementwise.family import where
from ..transforms.control.flow import while_loop
from .common import check_choice, composes, floats, of_kinds

_UINT8 = np.dtype(np.uint8)
_LOWEST, _LOWEST_NORMAL, _HIGHEST = -1074, -1022, 1023  # exponents of float64
_POWERS = np.ldexp(1.0, np.arange(_LOWEST, _HIGHEST + 1))  # a table, since `exp2` need not be exact


def _magnitude(x: Array) -> Array:
    """`abs(x)` in an unsigned type, which holds that of the lowest integer too."""
    return cast(abs(x), np.dtype(f"u{x.dtype.itemsize}"))


def _euclid(a: Array, b: Array) -> Array:
    def step(pair: tuple[Array, Array]) -> tuple[Array, Array]:
        a, b = pair
        return where(b == 0, a, b), a % np.maximum(b, 1)

    return while_loop(lambda pair: np.any(pair[1] != 0), step, (a + 0 * b, b + 0 * a))[0]


@composes(np.gcd)
def gcd(a: Array, b: Array) -> Array:
    a, b = of_kinds("gcd", "iu", a, b)
    return cast(_euclid(_magnitude(a), _magnitude(b)), a.dtype)


@composes(np.lcm)
def lcm(a: Array, b: Array) -> Array:
    a, b = of_kinds("lcm", "iu", a, b)
    m, n = _magnitude(a), _magnitude(b)
    return cast(m // np.maximum(_euclid(m, n), 1) * n, a.dtype)


@composes(np.bitwise_count)
def bitwise_count(x: Array) -> Array:
    x = _magnitude(*of_kinds("bitwise_count", "biu", x))
    return np.sum((x[..., None] >> np.arange(8 * x.dtype.itemsize, dtype=x.dtype)) & 1, -1, _UINT8)


def _shifts(name: str, bitorder: str) -> Array:
    check_choice(name, "bitorder", bitorder, "big", "little")
    return np.arange(8, dtype=_UINT8)[:: -1 if bitorder == "big" else 1]


def _padded(x: Array, count: int) -> Array:
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, count)])


@composes(np.packbits)
def packbits(a: Array, axis: int | None = None, bitorder: str = "big") -> Array:
    a, axis = axis_or_flat("packbits", at_least(1, *of_kinds("packbits", "biu", a)), axis)
    bits = _padded(np.moveaxis(cast(a != 0, _UINT8), axis, -1), -a.shape[axis] % 8)
    octets = bits.reshape(*bits.shape[:-1], bits.shape[-1] // 8, 8)
    return np.moveaxis((octets << _shifts("packbits", bitorder)).sum(-1, _UINT8), -1, axis)


@composes(np.unpackbits)
def unpackbits(a: Array, axis: int | None = None, count: Any = None, bitorder: str = "big") -> Array:
    if a.dtype != _UINT8:
        raise TypeError(f"unpackbits takes uint8, not {a.dtype}")
    a, axis = axis_or_flat("unpackbits", at_least(1, a), axis)
    octets, length = (np.moveaxis(a, axis, -1)[..., None] >> _shifts("unpackbits", bitorder)) & 1, 8 * a.shape[axis]
    bits = octets.reshape(*octets.shape[:-2], length)
    if count is not None:
        if (count := as_integer("unpackbits", "count", count)) < -length:
            raise ValueError(f"unpackbits: count={count} drops more than the {length} bits that there are")
        bits = _padded(bits, most(count - length, 0))[..., :count]
    return np.moveaxis(bits, -1, axis)


@composes(np.ldexp)
def ldexp(x: Array, exponent: Array) -> Array:
    (x,), (exponent,) = floats(*of_kinds("ldexp", "biuf", x)), of_kinds("ldexp's exponent", "biu", exponent)
    rest, factors = cast(exponent, dtypes.int64), list[Array]()
    for _ in range(3):  # no one float64 spans the range
        part = np.clip(rest, _LOWEST_NORMAL, _HIGHEST)
        rest, factors = rest - part, [take(_POWERS, part - _LOWEST), *factors]
    return cast(math.prod(factors, start=cast(x, dtypes.float64)), x.dtype)


@composes(np.frexp)
def frexp(x: Array) -> tuple[Array, Array]:
    (x,) = floats(*of_kinds("frexp", "biuf", x))
    below = np.searchsorted(_POWERS, abs(cast(detach(x), dtypes.float64)), "right")
    exponent = where(np.isfinite(x) & (x != 0), below + _LOWEST, 0)
    return ldexp(x, -exponent), cast(exponent, np.dtype(np.int32))


@composes(np.spacing)
def spacing(x: Array) -> Array:
    x = detach(*floats(*of_kinds("spacing", "biuf", x)))
    goes_down = (x < 0) & (x.dtype != np.float16)  # NumPy's for float16 always goes up
    following = np.nextafter(x, cast(where(goes_down, -math.inf, math.inf), x.dtype))
    return where(np.isinf(x), math.nan, following - x)
