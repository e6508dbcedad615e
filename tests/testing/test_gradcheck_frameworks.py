"""`gradcheck` on PyTorch's and JAX's own gradients."""

import numpy as np
import pytest
from peers import jax, torch

import minigrad as mg

X = np.random.default_rng(0).normal(size=8)


def torch_sine(rule):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            return rule(grad, *ctx.saved_tensors)

    return Sine.apply


def jax_sine(rule):
    sine = jax.custom_vjp(lambda x: jax.numpy.sin(x))
    sine.defvjp(lambda x: (jax.numpy.sin(x), x), lambda x, grad: (rule(grad, x),))
    return sine


def verdict(*args, **options):
    return mg.gradcheck(*args, raises=False, **options).verdict


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_a_torch_function(dtype):
    x = torch.tensor(X).to(getattr(torch, dtype))
    assert mg.gradcheck(torch_sine(lambda g, x: g * x.cos()), x)
    assert verdict(torch_sine(lambda g, x: 1.2 * g * x.cos()), x) == "fail"
    assert not x.requires_grad


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_jax_custom_vjp(dtype):
    x = jax.numpy.asarray(X, dtype)
    assert mg.gradcheck(jax_sine(lambda g, x: g * jax.numpy.cos(x)), x)
    assert verdict(jax_sine(lambda g, x: 1.2 * g * jax.numpy.cos(x)), x) == "fail"


def test_jax_narrows_float64_arrays_unless_in_64_bit_mode():
    assert mg.gradcheck(lambda a, b: a * b, jax.numpy.asarray(X), X)
    with jax.enable_x64():
        assert verdict(jax_sine(lambda g, x: 1.001 * g * jax.numpy.cos(x)), jax.numpy.asarray(X)) == "fail"


def test_second_derivatives():
    assert mg.gradcheck(torch_sine(lambda g, x: g * x.cos()), torch.tensor(X), order=2)
    assert verdict(torch_sine(lambda g, x: g * x.detach().cos()), torch.tensor(X), order=2) == "fail"
    assert mg.gradcheck(jax.numpy.sin, jax.numpy.asarray(X), order=2)


@pytest.mark.large
def test_a_wrong_second_derivative_in_jax():
    frozen = jax_sine(lambda g, x: g * jax.numpy.cos(jax.lax.stop_gradient(x)))
    assert verdict(frozen, jax.numpy.asarray(X), order=2) == "fail"


def test_a_torch_backward_that_writes_fails():
    report = mg.gradcheck(torch_sine(lambda g, x: g.mul_(x.cos())), torch.tensor(X), raises=False)
    assert report.verdict == "fail" and "writes into the gradient" in report.message


def test_a_torch_module_is_checked_and_left_as_it_was():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.ReLU(), torch.nn.Dropout())
    x = torch.randn(8, 3)

    def state():
        return [t.tolist() for t in (*model.state_dict().values(), torch.get_rng_state())]

    before = state()
    assert mg.gradcheck(model, x)
    assert state() == before and model[0].weight.grad is None


def test_a_wrong_gradient_of_a_torch_parameter_is_named():
    class Scale(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.ones(8))

        def forward(self, x):
            return x * self.gain * self.gain.detach()

    assert mg.gradcheck(Scale(), torch.tensor(X), raises=False).input == "gain"


def test_numeric_gradient():
    for x in torch.tensor(X), jax.numpy.asarray(X):
        np.testing.assert_allclose(mg.numeric_gradient(lambda x: (x * x).sum(), x)[0], 2 * X, rtol=1e-3)


def test_numeric_gradient_of_a_python_float():
    for x in (torch.tensor(X), jax.numpy.asarray(X)):
        np.testing.assert_allclose(mg.numeric_gradient(lambda x: (x * x).sum().item(), x)[0], 2 * X, rtol=1e-2)
