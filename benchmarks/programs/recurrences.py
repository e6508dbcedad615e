"""Steps that are one long loop over small arrays."""

from typing import Any

import numpy as np

from ..frameworks import Framework
from .parts import Program, mlp, normal


def ode(fw: Framework, batch: int = 16, size: int = 2, hidden: int = 32, steps: int = 200) -> Program:
    """Trains a neural ODE on whole paths, through RK4."""
    field, h = mlp(fw, (size, hidden, size), fw.xp.tanh), 2 / steps

    def advance(y: Any, _: Any) -> Any:
        k1 = field(y)
        k2 = field(y + h / 2 * k1)
        k3 = field(y + h / 2 * k2)
        k4 = field(y + h * k3)
        y = y + h / 6 * (k1 + 2 * (k2 + k3) + k4)
        return y, y

    def draw(rng: np.random.Generator) -> Any:
        start = normal(rng, batch, size)
        return start, start * np.cos(h * np.arange(1, steps + 1, dtype=np.float32))[:, None, None]

    return fw.trainer(lambda start, path: fw.F.mse_loss(fw.scan(advance, start, length=steps)[1], path)), draw


def hmm(fw: Framework, batch: int = 4, states: int = 8, symbols: int = 16, steps: int = 500) -> Program:
    """Trains a hidden Markov model on the likelihood from the forward algorithm."""
    F = fw.F
    first, moves, emits = (fw.parameter(fw.draw(n, states, fan_in=1)) for n in (1, states, symbols))

    def loss(observed: Any) -> Any:
        transitions, emissions = F.log_softmax(moves(), 1), F.log_softmax(emits(), 0)[observed]

        def advance(alpha: Any, emission: Any) -> Any:
            return fw.logsumexp(alpha[:, :, None] + transitions, 1) + emission, None

        alpha, _ = fw.scan(advance, F.log_softmax(first(), 1) + emissions[0], emissions[1:])
        return -fw.logsumexp(alpha, 1).mean() / steps

    return fw.trainer(loss, lr=1e-2), lambda rng: (rng.zipf(1.5, (steps, batch)) % symbols,)


def kalman(fw: Framework, size: int = 4, observed: int = 2, steps: int = 300) -> Program:
    """Fits the dynamics of a Kalman filter by the likelihood."""
    xp, eye = fw.xp, fw.array(np.eye(size, dtype=np.float32))
    moves = fw.parameter(0.8 * np.eye(size, dtype=np.float32) + 0.1 * fw.draw(size, size))
    noise, zero = fw.parameter(np.full((), -1, np.float32)), fw.array(np.zeros(size, np.float32))

    def loss(readings: Any) -> Any:
        def advance(state: Any, reading: Any) -> Any:
            mean, spread = moves() @ state[0], moves() @ state[1] @ moves().T + xp.exp(noise()) * eye
            total, surprise = spread[:observed, :observed] + 0.5 * eye[:observed, :observed], reading - mean[:observed]
            gain = xp.linalg.solve(total, spread[:observed]).T
            cost = xp.linalg.slogdet(total)[1] + surprise @ xp.linalg.solve(total, surprise)
            return (mean + gain @ surprise, spread - gain @ spread[:observed]), cost

        return fw.scan(advance, (zero, eye), readings)[1].mean()

    return fw.trainer(loss, lr=1e-2), lambda rng: (normal(rng, steps, observed),)


def neurons(fw: Framework, cells: int = 4, steps: int = 150) -> Program:
    """Fits a ring of FitzHugh-Nagumo cells to a voltage. Each variable is a scalar of its own, as in simulators."""
    xp, h = fw.xp, 0.05
    rate, coupling = (fw.parameter(np.full((), value, np.float32)) for value in (0.1, 0.3))
    start = [fw.array(np.float32(0.1 * i)) for i in range(cells)]

    def loss(currents: Any, voltages: Any) -> Any:
        def advance(state: Any, current: Any) -> Any:
            vs, ws = state
            pulls = [coupling() * xp.tanh(vs[i - 1] - v) for i, v in enumerate(vs)]
            ws = [w + h * rate() * (v + 0.7 - 0.8 * w) for v, w in zip(vs, ws)]
            vs = [v + h * (v - v**3 / 3 - w + pull + current) for v, w, pull in zip(vs, ws, pulls)]
            return (vs, ws), vs[0]

        return fw.F.mse_loss(fw.scan(advance, (start, start), currents)[1], voltages)

    return fw.trainer(loss, lr=1e-2), lambda rng: tuple(normal(rng, 2, steps))


def scalar(fw: Framework, points: int = 100, size: int = 8, leaps: int = 20) -> Program:
    """A move of HMC on a logistic regression. The last coordinate is the logarithm of the prior's scale."""
    xp, h = fw.xp, 0.05
    x, y = fw.array(fw.draw(points, size, fan_in=1)), fw.array(np.arange(points, dtype=np.float32) % 2)

    def potential(q: Any) -> Any:
        weights, scale = q[:-1], q[-1]
        logits = x @ weights
        prior = 0.5 * (weights @ weights) * xp.exp(-2 * scale) + size * scale + 8 * scale**2
        return (fw.F.softplus(logits) - y * logits).sum() + prior

    gradient = fw.grad(potential)

    def leap(carry: Any, _: Any) -> Any:
        q, p, slope = carry
        p = p - h / 2 * slope
        q = q + h * p
        slope = gradient(q)
        return (q, p - h / 2 * slope, slope), None

    def update(start: Any, momentum: Any, chance: Any) -> Any:
        (q, p, _), _ = fw.scan(leap, (start, momentum, gradient(start)), length=leaps)
        gain = potential(start) - potential(q) + 0.5 * (momentum @ momentum - p @ p)
        return xp.where(xp.log(chance) < gain, q, start), q

    step = fw.chain(update, fw.array(np.zeros(size + 1, np.float32)))
    return step, lambda rng: (normal(rng, size + 1), rng.random((), np.float32))


def springs(fw: Framework, masses: int = 16, steps: int = 500) -> Program:
    """Simulates a damped chain of masses in the plane, after a kick. The forces are the gradient of its energy."""
    xp, h = fw.xp, 0.01
    straight = np.arange(masses, dtype=np.float32)[:, None] * np.float32([1, 0])
    rest = fw.array(straight)

    def energy(q: Any) -> Any:
        lengths = xp.sqrt(((q[1:] - q[:-1]) ** 2).sum(1))
        return 5 * ((lengths - 1) ** 2).sum() + 0.5 * ((q - rest) ** 2).sum()

    gradient = fw.grad(energy)

    def advance(state: Any, _: Any) -> Any:
        q, v = state
        v = v - h * (gradient(q) + 0.5 * v)
        return (q + h * v, v), None

    def update(start: Any, kick: Any) -> Any:
        (q, _), _ = fw.scan(advance, (start, kick), length=steps)
        return q, q - rest

    return fw.chain(update, fw.array(straight)), lambda rng: (0.5 * normal(rng, masses, 2),)


def garch(fw: Framework, steps: int = 10000) -> Program:
    """Fits GARCH(1, 1), a recurrence of one scalar, by the likelihood."""
    xp, start = fw.xp, fw.array(np.float32(1))
    logarithms = [fw.parameter(np.full((), np.log(value), np.float32)) for value in (0.2, 0.2, 0.7)]

    def loss(returns: Any) -> Any:
        base, shock, memory = (xp.exp(each()) for each in logarithms)

        def advance(variance: Any, square: Any) -> Any:
            return base + shock * square + memory * variance, xp.log(variance) + square / variance

        return fw.scan(advance, start, returns**2)[1].mean()

    return fw.trainer(loss, lr=1e-2), lambda rng: (normal(rng, steps),)
