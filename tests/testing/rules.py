"""Custom rules for PyTorch and JAX from plain functions, for the tests of the checker."""

import numpy as np
from peers import jax, torch

import minigrad as mg


def torch_op(forward, backward, jvp=None, name="Mine"):
    """`Function.apply` for `forward(ctx, *inputs)` and `backward(ctx, *grads, *inputs)`."""

    def saving(ctx, *inputs):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)
        return forward(ctx, *inputs)

    methods = {"forward": saving, "backward": lambda ctx, *grads: backward(ctx, *grads, *ctx.saved_tensors)}
    if jvp:
        methods["jvp"] = lambda ctx, *tangents: jvp(*tangents, *ctx.saved_tensors)
    return type(name, (torch.autograd.Function,), {key: staticmethod(each) for key, each in methods.items()}).apply


def torch_sine(factor=1.0, name="Sine"):
    return torch_op(lambda ctx, x: x.sin(), lambda ctx, g, x: factor * g * x.cos().conj(), name=name)


def jax_sine(factor=1.0, value=1.0):
    @jax.custom_vjp
    def sine(x):
        return jax.numpy.sin(x)

    sine.defvjp(lambda x: (value * jax.numpy.sin(x), x), lambda x, g: (factor * g * jax.numpy.cos(x),))
    return sine


class Sine(mg.Op):
    factor: float = 1.0

    def forward(self, x):
        return np.sin(x)

    def backward(self, grad, out, x):
        return self.factor * grad * np.cos(x)


def check(*args, **options):
    return mg.gradcheck(*args, raises=False, **options)


def failure(*args, **options):
    report = check(*args, **options)
    assert report.verdict == "fail", report
    return report
