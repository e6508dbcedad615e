"""Fit two overlapping peaks on a sloping background with `scipy.optimize.least_squares`, which gets our Jacobian.

There are thousands of residuals and eight parameters, so `mg.jacobian` goes by columns.
"""

import argparse

import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import least_squares

import minigrad as mg

NAMES = "height 1", "centre 1", "width 1", "height 2", "centre 2", "width 2", "offset", "slope"
TRUTH = np.array([3.0, 4.2, 0.6, 1.8, 5.6, 0.9, 0.5, -0.03])
GUESS = np.array([2.0, 3.5, 1.0, 2.0, 6.5, 1.0, 0.0, 0.0])


def spectrum(p, x):
    """A Gaussian peak, a Lorentzian one, and a line."""
    return p[0] * mg.exp(-(((x - p[1]) / p[2]) ** 2) / 2) + p[3] / (1 + ((x - p[4]) / p[5]) ** 2) + p[6] + p[7] * x


def fit(x, measured):
    """The parameters, and their standard errors."""

    def residuals(p):
        return spectrum(mg.tensor(p), x) - measured

    result = least_squares(mg.jit(residuals), GUESS, mg.jit(mg.jacobian(lambda p: spectrum(p, x))))
    variance = 2 * result.cost / (len(x) - len(GUESS))
    return result.x, np.sqrt(variance * np.diag(np.linalg.inv(result.jac.T @ result.jac)))


def plot(x, measured, found, path):
    figure = Figure(figsize=(7, 5), layout="constrained")
    curves, residuals = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    curves.plot(x, measured, ".", color="0.75", markersize=3, label="Measured")
    curves.plot(x, spectrum(GUESS, x), "--", color="0.3", linewidth=1, label="First guess")
    curves.plot(x, spectrum(found, x), color="tab:blue", label="Fit")
    curves.set(title="Two peaks, fitted with an exact Jacobian", ylabel="Intensity")
    curves.legend()
    residuals.plot(x, measured - spectrum(found, x), ".", color="0.75", markersize=3)
    residuals.set(xlabel="Position", ylabel="Residual")
    figure.savefig(path, dpi=150)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--points", type=int, default=2000, help="measurements")
    parser.add_argument("--seed", type=int, default=0, help="seed of the noise")
    parser.add_argument("--plot", default="least_squares.png", help="where to save the picture")
    args = parser.parse_args()
    if args.points < 20:
        parser.error(f"--points must be at least 20, not {args.points}")

    mg.set_default_dtype(mg.float64)
    mg.random.seed(args.seed)
    x = mg.linspace(0, 10, args.points)
    measured = spectrum(TRUTH, x) + mg.random.normal(scale=0.15, size=args.points)
    found, errors = fit(x, measured)
    for name, value, error, true in zip(NAMES, found, errors, TRUTH):
        print(f"{name:9} {value:7.3f} +- {error:.3f}   (true: {true})")
    try:
        plot(x, measured, found, args.plot)
    except (OSError, ValueError) as cause:
        raise SystemExit(f"Cannot save the picture: {cause}") from None
    print(f"Saved the picture to {args.plot}")


if __name__ == "__main__":
    main()
