"""Complex numbers in native code, against NumPy."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minigrad as mg

UNARY = "abs sign sqrt square exp expm1 exp2 log log2 log10 tanh sinh cosh sin cos tan arcsin arccos arcsinh arccosh"

pytestmark = pytest.mark.native


def grid(sizes, dtype):
    parts = [sign * size for size in sizes for sign in (1, -1)]
    return np.array([complex(a, b) for a, b in itertools.product(parts, parts)], dtype)


def natively(function, *arrays):
    compiled = mg.jit(function, strict=True)
    compiled(*map(mg.tensor, arrays))
    results = compiled(*map(mg.tensor, arrays))
    assert "native" in compiled.explain() and "NumPy" not in compiled.explain()
    return results


def assert_close(actual, expected, name, ulps=8):
    """Relative to the magnitude, wherever that is in range."""
    limits, actual = np.finfo(actual.dtype), actual.numpy()
    fits = abs(expected) < limits.max
    assert_allclose(actual[fits], expected[fits], rtol=ulps * limits.eps, atol=limits.tiny, err_msg=name)
    assert not np.isfinite(actual[~np.isfinite(expected)]).any(), name


@pytest.mark.parametrize("dtype", ["complex64", pytest.param("complex128", marks=pytest.mark.large)])
@np.errstate(all="ignore")
def test_functions_from_tiny_to_huge_and_on_branch_cuts(dtype):
    limits = np.finfo(dtype)
    z = grid([0.0, limits.tiny * 8, 1e-9, 1e-3, 0.6, 0.8, 1, 1.5, 7, 88.9, limits.max**0.6, limits.max / 4], dtype)
    results = natively(lambda z: [getattr(mg, name)(z) for name in UNARY.split()], z)
    for name, result in zip(UNARY.split(), results):
        used = abs(z) < (10 if name == "exp2" else np.inf)  # there the angle is a rounded product
        assert_close(result[used], getattr(np, name)(z[used].astype("D")), name)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@np.errstate(all="ignore")
def test_division_neither_overflows_nor_underflows(dtype):
    limits = np.finfo(dtype)
    z = grid([0.0, limits.tiny**0.7, 0.3, 5, limits.max**0.7], dtype)
    assert_close(natively(lambda z: z[:, None] / z, z), z[:, None] / z, "divide")


@pytest.mark.parametrize("dtype", ["complex64", pytest.param("complex128", marks=pytest.mark.large)])
@np.errstate(all="ignore")
def test_infinities_and_nan_are_as_in_eager_mode(dtype):
    def f(z):
        results = {name: getattr(mg, name)(z) for name in UNARY.split()}
        results |= {f"**{n}": z**n for n in (2, 3, 6, -1, -2, 2.5)}
        return results | {"*": z[:, None] * z, "/": z[:, None] / z, "**": z[:, None] ** z}

    z = grid([0.0, 0.5, 2, np.inf, np.nan], dtype)
    expected = f(mg.tensor(z))
    for name, result in natively(f, z).items():
        actual, wanted = (np.stack([y.numpy().real, y.numpy().imag]) for y in (result, expected[name]))
        if name in ("sin", "sinh"):  # beside a NaN, C leaves the sign of an infinity open
            actual, wanted = (np.where(np.isnan(y).any(0), abs(y), y) for y in (actual, wanted))
        assert_allclose(actual, wanted, rtol=1e-5, atol=1e-4, err_msg=name)


def test_powers_sums_products_and_indices():
    def f(xp, z, a):
        y = z.copy()
        y[1::2] = (z**3 + z**-2 + z**0.3 + 2**z + z**z)[::2]
        return xp.cumsum(y[[2, 0, 2]]), (a @ a.T.conj() * 1j).mean(0), xp.where(z == z[1], 1j, z.real), z[0] * 0 + 2j

    rng = np.random.default_rng(0)
    z, a = (rng.normal(size=shape) + 1j * rng.normal(size=shape) for shape in (4, (5, 9)))
    for actual, expected in zip(natively(lambda z, a: f(mg, z, a), z, a), f(np, z, a)):
        assert_allclose(actual.numpy(), expected, rtol=1e-13, strict=True)


def test_the_gradient_of_a_loop_is_native():
    def loss(z, xs):
        return abs(mg.scan(lambda c, x: (c * mg.exp(1j * x * abs(c)) + z, None), z, xs)[0]).sum()

    z, xs = np.array([1 + 2j, 0.5j]), np.linspace(0, 1, 7)
    assert_allclose(natively(mg.grad(loss), z, xs).numpy(), mg.grad(loss)(z, xs).numpy())


def test_a_training_step_with_transforms_is_native():
    def train(transform):
        z = mg.tensor(np.exp(1j * np.arange(12.0)).reshape(3, 4), requires_grad=True)
        optimizer = mg.optim.Adam([z], 0.1)

        @transform
        def step():
            optimizer.zero_grad()
            ((abs(mg.fft.fft2(z * z)) - 2) ** 2).mean().backward()
            optimizer.step()

        for _ in range(4):
            step()
        return z.numpy(), step

    actual, step = train(mg.jit)
    assert_allclose(actual, train(lambda f: f)[0])
    assert "NumPy" not in step.explain()
