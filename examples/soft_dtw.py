"""Write soft dynamic time warping as a custom op, check it, and use it to average series that are out of step.

Soft DTW (Cuturi and Blondel, 2017) is a smooth minimum of the cost over all ways to align two series.
"""

import argparse

import numpy as np
from matplotlib.figure import Figure

import minigrad as mg

FAR = 1e6  # the cost of a cell outside the table; with inf, differences would be NaN


def cells(n, m, diagonal):
    """The rows and columns of an antidiagonal, whose cells do not depend on each other."""
    rows = np.arange(max(1, diagonal - m), min(n, diagonal - 1) + 1)
    return rows, diagonal - rows


class SoftDTW(mg.Op):
    """From the costs of matching each pair of points, the total; and the table of partial totals, for `backward`."""

    gamma: float = 0.1

    def forward(self, costs):
        *batch, n, m = costs.shape
        table = np.full_like(costs, FAR, shape=(*batch, n + 1, m + 1))
        table[..., 0, 0] = 0
        for diagonal in range(2, n + m + 1):
            i, j = cells(n, m, diagonal)
            before = -table[..., [i - 1, i, i - 1], [j, j - 1, j - 1]] / self.gamma
            top = before.max(-2)
            soft_minimum = -self.gamma * (top + np.log(np.exp(before - top[..., None, :]).sum(-2)))
            table[..., i, j] = costs[..., i - 1, j - 1] + soft_minimum
        return table[..., n, m], table

    def backward(self, grad, out, costs):
        (n, m), table = costs.shape[-2:], out[1]
        shares = np.zeros_like(table)  # of each cell in the total
        shares[..., n, m] = grad[0]
        for diagonal in range(n + m, 1, -1):
            i, j = cells(n, m, diagonal)
            soft_minimum = table[..., i, j] - costs[..., i - 1, j - 1]
            for before in (..., i - 1, j), (..., i, j - 1), (..., i - 1, j - 1):
                shares[before] += shares[..., i, j] * np.exp((soft_minimum - table[before]) / self.gamma)
        return shares[..., 1:, 1:]


def soft_dtw(a, b):
    return SoftDTW()((a[..., :, None] - b[..., None, :]) ** 2)[0]


def heartbeats(count, length):
    """One shape, a peak and then a dip, at different times and speeds."""
    rng, t = np.random.default_rng(0), np.linspace(0, 1, length)
    t = (t - rng.uniform(0.25, 0.55, (count, 1))) / rng.uniform(0.05, 0.07, (count, 1))
    return (np.exp(-(t**2)) - 0.6 * np.exp(-((t - 3) ** 2))).astype(np.float32)


def barycenter(series, steps):
    """The series that is nearest to them all, by soft DTW."""
    center = mg.tensor(series.mean(0), requires_grad=True)
    optimizer = mg.optim.Adam([center], lr=0.05)

    @mg.jit  # it compiles the op for short series, and at this length calls it back
    def step(series):
        optimizer.zero_grad()
        loss = soft_dtw(center, series).mean()
        loss.backward()
        optimizer.step()
        return loss

    for number in range(steps):
        loss = step(mg.tensor(series))
        if number % 20 == 0:
            print(f"step {number:3}: loss {loss:.3f}")
    return center.numpy()


def plot(series, center, path):
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(series.T, color="0.85", linewidth=1)[0].set_label("Series")
    axes.plot(series.mean(0), color="tab:orange", linewidth=2, label="Mean at each time")
    axes.plot(center, color="tab:blue", linewidth=2, label="Mean by soft DTW")
    axes.set(title="Averaging series that are out of step", xlabel="Time", ylabel="Value")
    axes.legend()
    figure.savefig(path, dpi=150)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--steps", type=int, default=100, help="steps of the optimizer")
    parser.add_argument("--plot", default="soft_dtw.png", help="where to save the picture")
    args = parser.parse_args()

    a, b = np.array([0.1, 0.5, 0.3]), np.array([0.2, 0.4])
    print(mg.gradcheck(soft_dtw, a, b))
    print(mg.testing.check_op(soft_dtw, a, b))

    series = heartbeats(count=12, length=40)
    center = barycenter(series, args.steps)
    print(f"Height of the peak: {series.max(1).mean():.2f} in the series, {series.mean(0).max():.2f} in their mean,")
    print(f"and {center.max():.2f} by soft DTW")
    try:
        plot(series, center, args.plot)
    except (OSError, ValueError) as cause:
        raise SystemExit(f"Cannot save the picture: {cause}") from None
    print(f"Saved the picture to {args.plot}")


if __name__ == "__main__":
    main()
