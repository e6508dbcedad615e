"""Complex arithmetic on pairs of reals, which is all that kernels know.

Each op with a formula here becomes real ops between a `ComplexPart` and a `Complex`, and those cancel from one op to
the next. What is left of them is at the edges of the graph, and around ops that stay complex, such as a solver.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..core.dtypes import real_type
from ..core.graph import Graph, Node, Value
from ..core.interpreter import rewrite, run
from ..core.op import Array, Op, Spec
from ..ops.arrays import cumulative, index, reduce, shape, sorting, window
from ..ops.arrays.fourier import Fft
from ..ops.base.operands import Cast, Detach, Stack, cast
from ..ops.elementwise import arithmetic, family, kinks, logic, rounding, transcendental, trigonometry
from ..ops.elementwise.arithmetic import Complex, ComplexPart, copysign, hypot, maximum, minimum, sqrt
from ..ops.elementwise.family import where
from ..ops.elementwise.transcendental import exp, expm1, log, log1p, tanh
from ..ops.elementwise.trigonometry import arcsinh, arctan2, cos, cosh, sin, sinh
from ..ops.linalg.product import Matmul
from ..transforms.control.ops import Control, Scan
from ..transforms.staging import stage
from .common_subexpressions import eliminate_common_subexpressions
from .dead_code import eliminate_dead_code, is_observable
from .decomposition import expand
from .fourier import in_short_ffts


def split_complex(graph: Graph) -> None:
    """Rewrite the complex ops of a graph with static shapes and no fused ops, and those in the bodies of its loops."""
    if any(map(_has_complex, graph.nodes)):
        rewrite(graph, partial(_with_split_bodies, graph))
        expand(graph, _in_parts)
        _cancel(graph)
        eliminate_common_subexpressions(graph)
        eliminate_dead_code(graph, is_observable)


def _is_complex(x: Any) -> bool:
    return bool(x.dtype.kind == "c")


def _in_parts(node: Node) -> Graph | None:
    op, inputs, outputs = node
    formula: Any = _FORMULAS.get(type(op))
    if not any(map(_is_complex, inputs + outputs)):
        return None
    if isinstance(op, arithmetic.Power) and inputs[1].is_constant and not inputs[1].shape:
        formula = partial(_constant_power, complex(inputs[1].content))
    elif isinstance(op, Cast):
        formula = partial(_cast, op)
    elif isinstance(op, Fft) and outputs[0].size and outputs[0].dtype.char in "fdFD":
        formula = partial(in_short_ffts, op)
    elif isinstance(op, _PARTWISE):
        formula = partial(_partwise, op)
    return formula and stage(formula, [Spec(x.shape, x.dtype) for x in inputs]).graph


def _has_complex(node: Node) -> bool:
    bodies = node.op.bodies if isinstance(node.op, Control) else []
    inner = [each for body in bodies for each in body.nodes]
    return any(map(_is_complex, node.inputs + node.outputs)) or any(map(_has_complex, inner))


def _cancel(graph: Graph) -> None:
    """Replace a part of a number that was joined from parts, or of a constant, by that part."""
    joined: dict[Value, tuple[Value, ...]] = {}

    def cancelled(node: Node) -> Sequence[Value] | None:
        op, inputs, outputs = node
        if isinstance(op, Complex):
            joined[outputs[0]] = inputs
        elif isinstance(op, ComplexPart) and inputs[0].is_constant:
            return [graph.constant(inputs[0].content.imag if op.imaginary else inputs[0].content.real)]
        elif isinstance(op, ComplexPart) and inputs[0] in joined:
            part, like = joined[inputs[0]][op.imaginary], outputs[0]
            return [part if part.shape == like.shape else graph.apply(shape.BroadcastTo(like.shape), [part])]
        return None

    rewrite(graph, cancelled)


def _parts(z: Array) -> tuple[Array, Array]:
    return ComplexPart(False)(z), ComplexPart(True)(z)


_joined = Complex()


# Moving data, and sums

_PARTWISE = (
    arithmetic.Add, arithmetic.Subtract, arithmetic.Negative, family.Where, kinks.PastKinks, rounding.Rint, Detach,
    Stack, shape.View, shape.Concatenate, index.Index, index.Assign, index.AddAt, sorting.Pick, sorting.Place,
    window.Pad, window.Unfold, window.Fold, reduce.Sum, cumulative.Cumsum,
)  # fmt: skip


def _partwise(op: Op, *inputs: Array) -> Array:
    ops = [op._with(fill=part) for part in (op.fill.real, op.fill.imag)] if isinstance(op, window.Pad) else [op, op]
    return _joined(*[ops[at](*[_parts(x)[at] if _is_complex(x) else x for x in inputs]) for at in (0, 1)])


def _cast(op: Cast, x: Array) -> Array:
    a, b = _parts(x) if _is_complex(x) else (x, np.False_)
    if op.dtype.kind == "c":
        return _joined(cast(a, real_type(op.dtype)), cast(b, real_type(op.dtype)))
    return (a != 0) | (b != 0) if op.dtype.kind == "b" else op(a)


# Loops and branches


def _flat(values: Sequence[Any]) -> list[Array]:
    return [part for x in values for part in (_parts(x) if _is_complex(x) else [x])]


def _whole(parts: Sequence[Array], likes: Sequence[Any]) -> list[Array]:
    rest = iter(parts)
    return [_joined(next(rest), next(rest)) if _is_complex(like) else next(rest) for like in likes]


def _with_split_bodies(graph: Graph, node: Node) -> Sequence[Value] | None:
    """The same loop or branch, with two operands and two results for each complex one."""
    op, inputs, outputs = node
    if not (isinstance(op, Control) and _has_complex(node)):
        return None

    def split(body: Graph) -> Graph:
        specs = [Spec(x.shape, real_type(x.dtype)) for x in body.inputs for _ in range(1 + _is_complex(x))]
        new = stage(lambda *parts: _flat(run(body, _whole(parts, body.inputs))), specs).graph
        split_complex(new)
        return new

    counts = [len(each) + sum(map(_is_complex, each)) for each in op.split(inputs)] if isinstance(op, Scan) else []
    new = op.with_bodies(split, **dict(zip(["carries", "sequences"], counts)))
    parts = [ComplexPart(False), ComplexPart(True)]
    operands = [y for x in inputs for y in ([graph.apply(part, [x]) for part in parts] if _is_complex(x) else [x])]
    return _whole(graph.apply(new, operands), outputs)


# Arithmetic

_MOST_FACTORS = 99


def _product(times: Callable[[Array, Array], Array], z: Array, w: Array) -> Array:
    (a, b), (c, d) = _parts(z), _parts(w)
    return _joined(times(a, c) - times(b, d), times(a, d) + times(b, c))


def _divide(z: Array, w: Array) -> Array:
    """Smith's method, which squares nothing."""
    (a, b), (c, d) = _parts(z), _parts(w)
    is_wide = abs(c) >= abs(d)
    large, small = where(is_wide, c, d), where(is_wide, d, c)
    is_zero = is_wide & (c == 0)
    ratio = small / large
    size = where(is_zero, 0, large + small * ratio)
    real, imag = where(is_wide, a + b * ratio, a * ratio + b), where(is_wide, b - a * ratio, b * ratio - a)
    return _joined(where(is_zero, a, real) / size, where(is_zero, b, imag) / size)


def _sign(z: Array) -> Array:
    (a, b), size = _parts(z), abs(z)
    lost = np.isinf(a) & np.isinf(b)
    is_on_axis = (size == 0) | (np.isinf(size) & ~lost)
    return _joined(*[where(is_on_axis, where(np.isinf(x), np.sign(x), 0), x / size) for x in (a, b)])


def _sqrt(z: Array) -> Array:
    a, b = _parts(z)
    scale = where((abs(a) > 1) | (abs(b) > 1), a.dtype.type(0.5), 2.0**26)  # against overflow, and denormal numbers
    x, y = a * scale * scale, b * scale * scale
    large = where(np.isinf(b), math.inf, sqrt((abs(x) + abs(_joined(x, y))) / 2) / scale)
    small = where(np.isinf(b), math.inf, where(large == 0, 0, abs(b) / large / 2))
    return _joined(where(a < 0, small, large), copysign(where(a < 0, large, small), b))


def _power(z: Array, w: Array) -> Array:
    """As in NumPy, a small whole power is a product, whose order decides what an infinity becomes."""
    count, rest = _parts(w)
    is_whole = (rest == 0) & (count == np.rint(count)) & (abs(count) <= _MOST_FACTORS)
    bits = cast(where(is_whole, abs(count), 0), np.dtype(np.int32))
    product, square = z.dtype.type(1), z
    for bit in range(_MOST_FACTORS.bit_length()):
        product = where(bits & 2**bit != 0, product * square, product)
        square = square * square
    product = where(count == 1, z, where(count == 2, z * z, where(count == 3, z * z * z, product)))
    return _but_for_zeros(z, w, where(is_whole, where(count < 0, 1 / product, product), _by_logarithm(z, w)))


def _constant_power(exponent: complex, z: Array, w: Array) -> Array:
    """`_power`, with only the steps that this exponent takes."""
    if exponent not in range(-_MOST_FACTORS, _MOST_FACTORS + 1) or not exponent:
        return _but_for_zeros(z, w, _by_logarithm(z, w))
    count, square = abs(int(exponent.real)), z
    factors = [] if exponent in (1, 2, 3) else [z.dtype.type(1)]
    for bit in range(count.bit_length()):
        factors += [square] * (count >> bit & 1)
        square = square * square
    product = math.prod(factors[1:], start=factors[0])
    return product if exponent.real > 0 else _but_for_zeros(z, w, 1 / product)


def _by_logarithm(z: Array, w: Array) -> Array:
    logarithm = log(cast(z, np.dtype(np.complex128)))  # in single precision, it would lose digits
    product = logarithm * w
    # In C, an infinite factor counts even if its other part is NaN.
    is_lost = np.logical_and(*map(np.isnan, _parts(product))) & (np.isinf(logarithm) | np.isinf(w))
    return cast(exp(where(is_lost, _times(_direction(logarithm) * _direction(w), math.inf), product)), z.dtype)


def _direction(z: Array) -> Array:
    return _joined(*[where(np.isinf(x), np.sign(x), where(np.isinf(z) | np.isnan(x), 0, x)) for x in _parts(z)])


def _but_for_zeros(z: Array, w: Array, power: Array) -> Array:
    of_zero = where(_parts(w)[0] > 0, w.dtype.type(0), complex(math.nan, math.nan))
    return where(w == 0, 1, where(z == 0, of_zero, power))


def _drop_unused(upstream: Array, gradient: Array) -> Array:
    return where(np.isnan(gradient) & (upstream == 0), 0, gradient)


def _either(test: Callable[[Array], Array], z: Array) -> Array:
    return np.logical_or(*map(test, _parts(z)))


# Elementary functions. At infinities and NaN they follow Annex G of the C standard, as NumPy does.


def _scaled(factor: Array, x: Array) -> Array:
    """`factor * x`, where an exact zero stays one even if the other has overflowed."""
    return where(x == 0, x, factor * x)


def _is_adrift(a: Array, b: Array) -> Array:
    """Whether `exp(a + 1j * b)` is zero or infinite, with no known angle."""
    return np.isinf(a) & ~np.isfinite(b)


def _exp(z: Array) -> Array:
    a, b = _parts(z)
    half = exp(a / 2)  # the whole may overflow where the result does not
    real, imag = half * cos(b) * half, _scaled(half, _scaled(half, sin(b)))
    return _joined(where(_is_adrift(a, b), half, real), where(a == -math.inf, copysign(half, imag), imag))


def _expm1(z: Array) -> Array:
    a, b = _parts(z)
    return _joined(expm1(a) * cos(b) - 2 * sin(b / 2) ** 2, exp(a) * sin(b))


def _log(z: Array) -> Array:
    (a, b), size = _parts(z), abs(z)
    large, small = maximum(abs(a), abs(b)), minimum(abs(a), abs(b))
    near_one = log1p((large - 1) * (large + 1) + small * small) / 2
    return _joined(where(abs(size - 1) < 0.25, near_one, log(size)), arctan2(b, a))


def _sinh(z: Array) -> Array:
    a, b = _parts(z)
    return _joined(where(_is_adrift(a, b), abs(a), _scaled(cos(b), sinh(a))), _scaled(cosh(a), sin(b)))


def _cosh(z: Array) -> Array:
    a, b = _parts(z)
    return _joined(
        where(_is_adrift(a, b), abs(a), cosh(a) * cos(b)),
        where((a == 0) & ~np.isfinite(b), 0, _scaled(sinh(a), sin(b))),
    )


def _tanh(z: Array) -> Array:
    a, b = _parts(z)
    b = where(_is_adrift(a, b), 0, b)
    slope, across = transcendental.TanhSlope()(a), cos(b)
    size = tanh(a) ** 2 + slope * across * across
    return _joined(where(a == 0, a, tanh(a) / size), where(b == 0, b, slope * across * sin(b) / size))


def _turned(z: Array, way: int = 1) -> Array:
    """`z` times `1j` or `-1j`, exactly."""
    a, b = _parts(z)
    return _joined(-b, a) if way > 0 else _joined(b, -a)


def _times(z: Array, factor: float) -> Array:
    return _joined(*[part * factor for part in _parts(z)])


def _roots(z: Array) -> tuple[Array, ...]:
    """The parts of `sqrt(1 - z)` and `sqrt(1 + z)`, for Kahan's formulas of the inverse functions."""
    a, b = _parts(z)
    return *_parts(sqrt(_joined(1 - a, -b))), *_parts(sqrt(_joined(1 + a, b)))


def _arcsin(z: Array) -> Array:
    (a, b), (p, q, r, s) = _parts(z), _roots(z)
    real = where(a == 0, a, arctan2(a, where(np.isinf(z), abs(b), p * r - q * s)))
    return _joined(real, where(np.isinf(z), copysign(abs(z), b), arcsinh(p * s - q * r)))


def _arccos(z: Array) -> Array:
    (a, b), (p, q, r, s) = _parts(z), _roots(z)
    real = where(a == 0, math.pi / 2, where(np.isinf(z), arctan2(abs(b), a), 2 * arctan2(p, r)))
    return _joined(real, where(np.isinf(z), copysign(abs(z), -b), arcsinh(q * r - p * s)))


def _arccosh(z: Array) -> Array:
    a, b = _parts(np.arccos(z))
    return _joined(abs(b), copysign(a, _parts(z)[1]))


_FORMULAS: dict[type[Op], Callable[..., Array]] = {
    Matmul: partial(_product, Matmul()),
    arithmetic.Multiply: partial(_product, arithmetic.Multiply()),
    arithmetic.Square: lambda z: z * z,
    arithmetic.Divide: _divide,
    arithmetic.Conjugate: lambda z: _joined(_parts(z)[0], -_parts(z)[1]),
    arithmetic.Abs: lambda z: hypot(*_parts(z)),
    arithmetic.Sign: _sign,
    arithmetic.Sqrt: _sqrt,
    arithmetic.Power: _power,
    family.DropUnused: _drop_unused,
    logic.Equal: lambda z, w: ~(z != w),
    logic.NotEqual: lambda z, w: np.logical_or(*map(np.not_equal, _parts(z), _parts(w))),
    logic.Isnan: partial(_either, np.isnan),
    logic.Isinf: partial(_either, np.isinf),
    logic.Isfinite: lambda z: np.logical_and(*map(np.isfinite, _parts(z))),
    transcendental.Exp: _exp,
    transcendental.Expm1: _expm1,
    transcendental.Exp2: lambda z: exp(_times(z, math.log(2))),
    transcendental.Log: _log,
    transcendental.Log1p: lambda z: log(z - -1),
    transcendental.Log2: lambda z: _times(log(z), math.log2(math.e)),
    transcendental.Log10: lambda z: _times(log(z), math.log10(math.e)),
    transcendental.Tanh: _tanh,
    transcendental.TanhSlope: lambda z: (2 / (exp(z) + 1 / exp(z))) ** 2,
    transcendental.Sigmoid: lambda z: 1 / (1 + exp(-z)),
    trigonometry.Sinh: _sinh,
    trigonometry.Cosh: _cosh,
    trigonometry.Sin: lambda z: _turned(sinh(_turned(z)), -1),
    trigonometry.Cos: lambda z: cosh(_turned(z)),
    trigonometry.Tan: lambda z: _turned(tanh(_turned(z)), -1),
    trigonometry.Arcsin: _arcsin,
    trigonometry.Arccos: _arccos,
    trigonometry.Arcsinh: lambda z: _turned(np.arcsin(_turned(z)), -1),
    trigonometry.Arccosh: _arccosh,
}
