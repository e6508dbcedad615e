"""Fit a neural ODE to a noisy spiral, by gradient descent through an adaptive solver.

The solver is a `while_loop`, which picks its own steps, within a `scan` over the times of the observations.
"""

import argparse

import numpy as np
from matplotlib.figure import Figure
from tqdm import trange

import minigrad as mg
from minigrad import nn

TIMES = np.linspace(0, 8, 81, dtype=np.float32)
WINDOW = 10  # intervals in each piece of the path that is trained on


def true_field(y):
    return y**3 @ mg.tensor([[-0.1, 1.0], [-1.0, -0.1]])


def solve(field, start, times, tolerance=1e-3):
    """The solution of y' = field(y) at each of `times`, by Bogacki and Shampine's pair of orders 3 and 2."""

    def advance(carry, end):
        def attempt(state):
            t, y, wanted = state
            h = mg.minimum(wanted, end - t)
            k1 = field(y)
            k2 = field(y + h / 2 * k1)
            k3 = field(y + 3 * h / 4 * k2)
            new = y + h * (2 * k1 + 3 * k2 + 4 * k3) / 9
            with mg.no_grad():  # the choice of steps is no part of the solution
                error = abs(h * (-5 * k1 + 6 * k2 + 8 * k3 - 9 * field(new)) / 72).max() / tolerance
                wanted = h * mg.clip(0.9 * error ** (-1 / 3), 0.2, 5)
            return mg.where(error <= 1, t + h, t), mg.where(error <= 1, new, y), wanted

        carry = mg.while_loop(lambda state: state[0] < end - 1e-6, attempt, carry, max_steps=30)
        return carry, carry[1]

    return mg.scan(advance, (times[0], start, 0.1), times)[1]


def train(field, observed, steps):
    optimizer = mg.optim.Adam(field.parameters(), lr=2e-2)
    schedule = mg.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    times = mg.tensor(TIMES[: WINDOW + 1])

    @mg.jit
    def step():
        pieces = observed[mg.arange(WINDOW + 1)[:, None] + mg.random.randint(len(observed) - WINDOW, size=32)]
        optimizer.zero_grad()
        loss = ((solve(field, pieces[0], times) - pieces) ** 2).mean()
        loss.backward()
        optimizer.step()
        return loss

    for _ in (progress := trange(steps, desc="Training", unit="step")):
        progress.set_postfix(loss=f"{step().item():.1e}", refresh=False)
        schedule.step()


def plot(field, observed, path, file):
    figure = Figure(figsize=(6, 6), layout="constrained")
    axes, grid = figure.subplots(), np.linspace(-2, 2, 25)
    arrows = field(mg.tensor(np.stack(np.meshgrid(grid, grid), -1), "float32")).numpy()
    axes.streamplot(grid, grid, arrows[..., 0], arrows[..., 1], color="0.85", linewidth=0.8)
    axes.plot(*observed.numpy().T, "o", color="0.3", markersize=4, label="Observations")
    axes.plot(*path.numpy().T, color="tab:blue", label="The model, from the true start")
    axes.set(title="A vector field, learned through an adaptive solver", xlabel="x", ylabel="y", aspect="equal")
    axes.legend()
    figure.savefig(file, dpi=150)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--steps", type=int, default=3000, help="steps of the optimizer")
    parser.add_argument("--seed", type=int, default=0, help="seed of the noise and the first weights")
    parser.add_argument("--plot", default="neural_ode.png", help="where to save the picture")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps must be at least 1, not {args.steps}")

    mg.random.seed(args.seed)
    start, times, path_of = mg.tensor([1.5, 0.0]), mg.tensor(TIMES), mg.no_grad()(solve)
    truth = path_of(true_field, start, times)
    observed = truth + mg.random.normal(scale=0.01, size=truth.shape)
    field = nn.Sequential(nn.Linear(2, 48), nn.Tanh(), nn.Linear(48, 2))
    train(field, observed, args.steps)

    path = path_of(field, start, times)
    print(f"Mean distance from the true path: {mg.linalg.norm(path - truth, axis=1).mean():.3f}")
    try:
        plot(field, observed, path, args.plot)
    except (OSError, ValueError) as cause:
        raise SystemExit(f"Cannot save the picture: {cause}") from None
    print(f"Saved the picture to {args.plot}")


if __name__ == "__main__":
    main()
