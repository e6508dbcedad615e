"""Steps whose work is in derivatives or in linear algebra."""

from itertools import pairwise
from typing import Any

import numpy as np

from ..frameworks import Framework
from .parts import Program, Sizes, labelled, mlp, normal


def pinn(fw: Framework, points: int = 1024, widths: Sizes = (32, 64, 64, 64, 1)) -> Program:
    """Burgers' equation in (x, t), for a solution that meets its initial condition by its form."""
    xp = fw.xp
    features, network = fw.linear(2, widths[0]), mlp(fw, widths, xp.tanh)

    def solution(at: Any) -> Any:
        u = at[:, 1] * network(xp.sin(features(at)))[:, 0] - xp.sin(np.pi * at[:, 0])
        return u.sum(), u  # each u depends on its own point alone, so the gradient of the sum holds all the slopes

    def slope(at: Any) -> Any:
        first, u = fw.nested_grad(solution)(at)
        return first[:, 0].sum(), (u, first)

    def loss(at: Any) -> Any:
        second, (u, first) = fw.nested_grad(slope)(at)
        return ((first[:, 1] + u * first[:, 0] - 0.1 * second[:, 0]) ** 2).mean()

    return fw.trainer(loss), lambda rng: (rng.random((points, 2), np.float32),)


def per_example(fw: Framework, batch: int = 64, widths: Sizes = (64, 128, 64, 10)) -> Program:
    """DP-SGD without its noise: each example's gradient is clipped to a norm of 1 before the mean."""
    xp, pairs = fw.xp, pairwise(widths)
    initial = [fw.array(w) for a, b in pairs for w in (fw.draw(a, b, fan_in=a), np.zeros(b, np.float32))]

    def loss(weights: Any, x: Any, label: Any) -> Any:
        for matrix, bias in zip(weights[:-2:2], weights[1::2]):
            x = xp.tanh(x @ matrix + bias)
        value = fw.F.cross_entropy(x @ weights[-2] + weights[-1], label)
        return value, value

    each = fw.func.vmap(fw.func.grad(loss, has_aux=True), (None, 0, 0))

    def update(weights: Any, x: Any, labels: Any) -> Any:
        grads, losses = each(weights, x, labels)
        norms = xp.sqrt(sum((grad**2).reshape(batch, -1).sum(1) for grad in grads))
        shares = 1 / (batch * norms.clip(min=1.0))
        return [w - 0.5 * xp.tensordot(shares, grad, 1) for w, grad in zip(weights, grads)], losses.mean()

    return fw.chain(update, initial), labelled(widths[-1], batch, widths[0])


def gp(fw: Framework, points: int = 200, inputs: int = 4) -> Program:
    """Fits the logarithms of an RBF kernel's settings by the marginal likelihood."""
    xp, identity = fw.xp, fw.array(np.eye(points, dtype=np.float32))
    lengths, signal, noise = (fw.parameter(np.full(*s, np.float32)) for s in [(inputs, 0.5), ((), 0), ((), -2)])

    def loss(x: Any, y: Any) -> Any:
        x = x * xp.exp(-lengths())
        squares = (x * x).sum(1)
        distances = squares[:, None] + squares - 2 * x @ x.T
        factor = xp.linalg.cholesky(xp.exp(signal() - 0.5 * distances) + xp.exp(noise()) * identity)
        return (0.5 * (fw.solve_lower(factor, y) ** 2).sum() + xp.log(xp.diagonal(factor)).sum()) / points + 0.919

    def draw(rng: np.random.Generator) -> Any:
        x = normal(rng, points, inputs)
        return x, np.sin(x.sum(1, keepdims=True)) + 0.3 * normal(rng, points, 1)

    return fw.trainer(loss, lr=1e-2), draw


def small_linalg(fw: Framework, batch: int = 1000, side: int = 4) -> Program:
    """Trains a layer that predicts a small linear system for each example."""
    xp, identity, predict = fw.xp, fw.array(np.eye(side, dtype=np.float32)), fw.linear(8, side * side)

    def loss(features: Any, b: Any, solutions: Any) -> Any:
        a = identity + 0.15 * xp.tanh(predict(features)).reshape(batch, side, side)
        return fw.F.mse_loss(xp.linalg.solve(a, b), solutions) + ((xp.linalg.det(a) - 1) ** 2).mean()

    return fw.trainer(loss, lr=1e-2), lambda rng: (normal(rng, batch, 8), *normal(rng, 2, batch, side, 1))


def fft(fw: Framework, batch: int = 8, side: int = 128) -> Program:
    """Phase retrieval: fits a complex image to the magnitudes of its transforms through random phase masks."""
    xp = fw.xp
    real, imag = (fw.parameter(fw.draw(side, side, fan_in=2)) for _ in range(2))

    def loss(angles: Any, measured: Any) -> Any:
        field = (real() + 1j * imag()) * xp.exp(1j * angles)
        return fw.F.mse_loss(xp.abs(xp.fft.fft2(field, norm="ortho")), measured)

    return fw.trainer(loss, lr=1e-2), lambda rng: (normal(rng, batch, side, side), abs(normal(rng, batch, side, side)))
