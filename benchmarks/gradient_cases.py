"""Cases for scoring gradient checkers: wrong gradients, and right ones that are hard to confirm.

A right `backward` is the VJP at the inputs (at a kink, a mixture of those close by), up to the rounding of the
types that the case computes in. The labels are model-labelled. Where a case has a `reference`, the same function
written for PyTorch, the tests confirm its label against PyTorch's float64 gradient.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from ml_dtypes import bfloat16

f16, f32, f64 = np.float16, np.float32, np.float64


class Case(NamedTuple):
    name: str
    correct: bool
    forward: Callable  # from arrays to an array
    backward: Callable  # from the result's gradient and the arrays to a tuple of gradients
    inputs: Callable  # from a generator to a tuple of arrays
    reference: Callable | None  # from the module `torch` and tensors to a tensor


CASES = []


def family(name, inputs, forward, reference, right, **wrong):
    """One function with its right backward, and with each of the named mistakes."""
    for label, rule in {"right": right, **wrong}.items():

        def backward(grad, *arrays, rule=rule):
            found = rule(grad, *arrays)
            found = found if isinstance(found, tuple) else (found,)
            return tuple(np.asarray(each).astype(x.dtype) for each, x in zip(found, arrays))

        CASES.append(Case(f"{name}/{label}", rule is right, forward, backward, inputs, reference))


def normal(*shapes, dtype=f64, scale=1.0):
    return lambda rng: tuple((scale * rng.standard_normal(shape)).astype(dtype) for shape in shapes)


def uniform(shape, low, high, dtype=f64):
    return lambda rng: (rng.uniform(low, high, shape).astype(dtype),)


def in_float32(function):
    """As kernels for 16-bit types work: in float32, rounding once at the end."""

    def rounded(*arrays):
        result = function(*[x.astype(f32) for x in arrays])
        return result if isinstance(result, tuple) else np.asarray(result).astype(arrays[-1].dtype)

    return rounded


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def through_softmax(grad, p):
    return p * (grad - (grad * p).sum(-1, keepdims=True))


# 16-bit types

family(
    "bfloat16 tanh",
    normal(16, dtype=bfloat16),
    in_float32(np.tanh),
    lambda t, x: x.tanh(),
    in_float32(lambda g, x: g / np.cosh(x) ** 2),
    not_squared=in_float32(lambda g, x: g / np.cosh(x)),
)
family(
    "bfloat16 softmax",
    normal((4, 8), dtype=bfloat16),
    in_float32(softmax),
    lambda t, x: x.softmax(-1),
    in_float32(lambda g, x: through_softmax(g, softmax(x))),
    no_normalizer=in_float32(lambda g, x: g * softmax(x)),
)
family(
    "bfloat16 matmul",
    normal((6, 16), (16, 5), dtype=bfloat16),
    in_float32(np.matmul),
    lambda t, a, b: a @ b,
    in_float32(lambda g, a, b: (g @ b.T, a.T @ g)),
    last_row_dropped=in_float32(lambda g, a, b: (g @ b.T, a[:-1].T @ g[:-1])),
)
family(
    "bfloat16 mean square",
    normal(512, dtype=bfloat16),
    in_float32(lambda x: (x * x).mean()),
    lambda t, x: (x * x).mean(),
    in_float32(lambda g, x: 2 * g * x / x.size),
    a_quarter_more=in_float32(lambda g, x: 2.5 * g * x / x.size),
)


def rms(x):
    return np.sqrt((x * x).mean(-1, keepdims=True))


family(
    "float16 rms norm",
    normal((3, 16), dtype=f16),
    lambda x: x / rms(x),
    lambda t, x: x / (x * x).mean(-1, keepdim=True).sqrt(),
    lambda g, x: (g - x * (g * x).mean(-1, keepdims=True) / rms(x) ** 2) / rms(x),
    scale_held_fixed=lambda g, x: g / rms(x),
)
family(
    "float16 branch in float32",
    normal(12, dtype=f32),
    lambda x: x + np.tanh(x.astype(f16)),
    lambda t, x: x + x.tanh(),
    lambda g, x: g * (2 - np.tanh(x) ** 2),
    branch_forgotten=lambda g, x: g,
)
family(
    "bfloat16 product in float32",
    normal((4, 8), (8, 3), dtype=f32),
    lambda a, b: a.astype(bfloat16).astype(f32) @ b.astype(bfloat16).astype(f32),
    lambda t, a, b: a @ b,
    lambda g, a, b: (g @ b.T, a.T @ g),
    halved=lambda g, a, b: (g @ b.T, a.T @ g / 2),
)

# Noisy sums

family(
    "running float32 sum",
    normal(20_000, dtype=f32),
    lambda x: np.cumsum(x * x)[-1],
    lambda t, x: (x * x).sum(),
    lambda g, x: 2 * g * x,
    tail_dropped=lambda g, x: 2 * g * x * (np.arange(x.size) < 19_456),
)
family(
    "one-pass float32 variance",
    uniform(64, 29, 31, f32),
    lambda x: (x * x).mean() - x.mean() ** 2,
    lambda t, x: x.var(correction=0),
    lambda g, x: 2 * g * (x - x.mean()) / x.size,
    not_centered=lambda g, x: 2 * g * x / x.size,
)
family(
    "float32 loss with a large constant",
    normal(10, dtype=f32),
    lambda x: np.sin(x).sum() + f32(3000),
    lambda t, x: x.sin().sum(),
    lambda g, x: g * np.cos(x),
    small_angle=lambda g, x: g * (1 - x * x / 2),
)

# Saturation

family(
    "saturated tanh",
    uniform(8, 9, 13),
    np.tanh,
    lambda t, x: x.tanh(),
    lambda g, x: g / np.cosh(x) ** 2,
    doubled=lambda g, x: 2 * g / np.cosh(x) ** 2,
)
family(
    "float32 sigmoid, partly saturated",
    normal(32, dtype=f32, scale=12),
    sigmoid,
    lambda t, x: x.sigmoid(),
    lambda g, x: g * sigmoid(x) * sigmoid(-x),
    floor_on_slope=lambda g, x: g * np.maximum(sigmoid(x) * sigmoid(-x), 1e-3),
)
family(
    "naive softplus in its tail",
    uniform(8, -24, -18),
    lambda x: np.log(1 + np.exp(x)),
    lambda t, x: x.exp().log1p(),
    lambda g, x: g * sigmoid(x),
    cut_off=lambda g, x: g * sigmoid(x) * (x > -18),
)
family(
    "float32 softmax, nearly one-hot",
    normal((4, 6), dtype=f32, scale=15),
    softmax,
    lambda t, x: x.softmax(-1),
    lambda g, x: through_softmax(g, softmax(x)),
    negated=lambda g, x: -through_softmax(g, softmax(x)),
)
family(
    "float32 mish over a wide range",
    normal(64, dtype=f32, scale=8),
    lambda x: x * np.tanh(np.log(1 + np.exp(x))),
    lambda t, x: t.nn.functional.mish(x),
    lambda g, x: g * (np.tanh(np.logaddexp(0, x)) + x * sigmoid(x) / np.cosh(np.logaddexp(0, x)) ** 2),
    no_inner_slope=lambda g, x: g * (np.tanh(np.logaddexp(0, x)) + x / np.cosh(np.logaddexp(0, x)) ** 2),
)

# Ties and kinks. Where frameworks differ in the mixture that they choose, there is no reference.


def winners(x):
    return x == x.max(-1, keepdims=True)


def unsorted(grad, x):
    return grad[np.argsort(np.argsort(x, kind="stable"))]


family(
    "max of a 300-way tie",
    lambda rng: (np.full(300, rng.normal()),),
    np.max,
    lambda t, x: x.amax(),
    lambda g, x: g * winners(x) / winners(x).sum(),
    all_get_all=lambda g, x: g * winners(x),
    none_gets_any=lambda g, x: g * (x > np.sort(x)[-2]),
)
family(
    "float32 pooling of rectified values",
    lambda rng: (np.maximum(rng.normal(-1, 1, (64, 4)), 0).astype(f32),),
    lambda x: x.max(-1),
    lambda t, x: x.max(-1).values,
    lambda g, x: g[:, None] * (np.arange(4) == x.argmax(-1)[:, None]),
    all_get_all=lambda g, x: g[:, None] * winners(x),
)
family(
    "sort of three values",
    lambda rng: (rng.integers(1, 4, 200).astype(f64),),
    np.sort,
    lambda t, x: x.sort(stable=True).values,
    unsorted,
    first_of_equals=lambda g, x: g[np.searchsorted(np.sort(x), x)],
)
family(
    "total variation of a step",
    lambda rng: (np.repeat(rng.normal(size=3), 20),),
    lambda x: abs(np.diff(x)).sum(),
    lambda t, x: x.diff().abs().sum(),
    lambda g, x: -g * np.diff(np.sign(np.diff(x)), prepend=0, append=0),
    one_side_only=lambda g, x: g * np.append(0, np.sign(np.diff(x))),
)
family(
    "hinge at its margin",
    lambda rng: (rng.integers(-2, 4, 40) / 2,),
    lambda x: np.maximum(1 - x, 0).sum(),
    lambda t, x: (1 - x).relu().sum(),
    lambda g, x: -g * (x < 1),
    counted_twice=lambda g, x: -g * ((x < 1) + 2.0 * (x == 1)),
)
family(
    "bfloat16 relu with zeros",
    lambda rng: ((rng.normal(size=32) * (rng.random(32) < 0.7)).astype(bfloat16),),
    in_float32(lambda x: np.maximum(x, 0)),
    lambda t, x: x.relu(),
    in_float32(lambda g, x: g * (x > 0)),
    slope_of_abs=in_float32(lambda g, x: g * np.sign(x)),
)

# Iterative solvers, differentiated at the solution

COUPLING = np.random.default_rng(0).normal(size=(6, 6)) / 6


def fixed_point(x, tolerance):
    z = np.zeros_like(x)
    for _ in range(200):
        z, old = np.tanh(COUPLING.astype(x.dtype) @ z + x), z
        if abs(z - old).max() < tolerance:
            break
    return z


def through_fixed_point(grad, z, coupling=COUPLING):
    slope = 1 - z * z
    return slope * np.linalg.solve(np.eye(6) - coupling.T * slope, grad)


def unrolled(t, x):
    z = 0 * x
    for _ in range(100):
        z = (t.tensor(COUPLING) @ z + x).tanh()
    return z


for dtype, tolerance in [(f64, 1e-10), (f64, 1e-6), (f32, 1e-4)]:
    family(
        f"{dtype.__name__} fixed point to {tolerance:g}",
        normal(6, dtype=dtype),
        lambda x, tolerance=tolerance: fixed_point(x, tolerance),
        unrolled,
        lambda g, x, tolerance=tolerance: through_fixed_point(g, fixed_point(x, tolerance)),
        last_step_only=lambda g, x, tolerance=tolerance: g * (1 - fixed_point(x, tolerance) ** 2),
    )


def cube_root(x):
    low, high = np.zeros_like(x), np.full_like(x, 4)
    for _ in range(24):
        middle = (low + high) / 2
        low, high = np.where(middle**3 < x, middle, low), np.where(middle**3 < x, high, middle)
    return low


family(
    "root by bisection",
    uniform(5, 1, 8),
    cube_root,
    lambda t, x: x ** (1 / 3),
    lambda g, x: g / (3 * cube_root(x) ** 2),
    third_as_033=lambda g, x: 0.33 * g / cube_root(x) ** 2,
)

# Ordinary layers, with the mistakes that people make in them


def attention_backward(g, q, k, v, scale=0.5):
    p = softmax(q @ k.T / 2)
    scores = scale * through_softmax(g @ v.T, p)
    return scores @ k, scores.T @ q, p.T @ g


family(
    "float32 attention",
    normal((5, 4), (5, 4), (5, 4), dtype=f32),
    lambda q, k, v: softmax(q @ k.T / 2) @ v,
    lambda t, q, k, v: (q @ k.T / 2).softmax(-1) @ v,
    attention_backward,
    scale_forgotten=lambda g, q, k, v: attention_backward(g, q, k, v, 1),
)
family(
    "log determinant",
    lambda rng: (rng.normal(size=(5, 5)) + 4 * np.eye(5),),
    lambda a: np.linalg.slogdet(a)[1],
    lambda t, a: a.slogdet()[1],
    lambda g, a: g * np.linalg.inv(a).T,
    transposed=lambda g, a: g * np.linalg.inv(a),
)
family(
    "product with a zero",
    lambda rng: (np.append(rng.uniform(1, 2, 4), 0),),
    np.prod,
    lambda t, x: x.prod(),
    lambda g, x: g * np.array([np.delete(x, at).prod() for at in range(x.size)]),
    guarded_division=lambda g, x: g * x.prod() / np.where(x == 0, 1, x),
)
family(
    "float32 huber loss",
    normal(300, dtype=f32, scale=2),
    lambda x: np.where(abs(x) < 1.5, x * x / 2, 1.5 * abs(x) - 1.125).mean(),
    lambda t, x: t.nn.functional.huber_loss(x, 0 * x.detach(), delta=1.5),
    lambda g, x: g * x.clip(-1.5, 1.5) / x.size,
    delta_forgotten=lambda g, x: g * np.where(abs(x) < 1.5, x, np.sign(x)) / x.size,
)
