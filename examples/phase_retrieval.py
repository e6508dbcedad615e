"""Recover a complex image from the brightness of its diffraction patterns, by gradient descent through an FFT.

A detector records no phase. Patterns that are taken through a few random masks still determine it.
"""

import argparse

import numpy as np
from matplotlib.figure import Figure
from tqdm import trange

import minigrad as mg


def specimen(size):
    """Two dark discs, on a wave that twists like a screw."""
    y, x = mg.meshgrid(mg.linspace(-1, 1, size), mg.linspace(-1, 1, size), indexing="ij")
    discs = (mg.hypot(x - 0.4, y + 0.3) < 0.3) | (mg.hypot(x + 0.45, y - 0.35) < 0.2)
    return mg.where(discs, 0.4, 1.0) * mg.exp(1j * (2 * mg.arctan2(y, x) + 8 * mg.hypot(x, y)))


def patterns(image, masks):
    return abs(mg.fft.fft2(masks * image, norm="ortho"))


def retrieve(measured, masks, steps):
    image = mg.ones(measured.shape[1:], mg.complex64, requires_grad=True)
    optimizer = mg.optim.Adam([image], lr=0.2)
    schedule = mg.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    @mg.jit
    def step():
        optimizer.zero_grad()
        loss = ((patterns(image, masks) - measured) ** 2).mean()
        loss.backward()
        optimizer.step()
        return loss

    for _ in (progress := trange(steps, desc="Retrieving", unit="step")):
        progress.set_postfix(loss=f"{step().item():.1e}", refresh=False)
        schedule.step()
    return image.detach()


def plot(truth, measured, found, file):
    figure = Figure(figsize=(9, 6), layout="constrained")
    panels = figure.subplot_mosaic("mab\nmcd", subplot_kw={"xticks": [], "yticks": []})
    panels["m"].imshow(measured[0].numpy(), cmap="gray")
    panels["m"].set_title(f"One of {len(measured)} measured patterns")
    for (left, right), name, image in ("ab", "True", truth.numpy()), ("cd", "Recovered", found.numpy()):
        panels[left].imshow(abs(image), cmap="gray", vmin=0, vmax=1.2)
        panels[left].set_title(f"{name} amplitude")
        panels[right].imshow(np.angle(image), cmap="twilight", vmin=-np.pi, vmax=np.pi)
        panels[right].set_title(f"{name} phase")
    figure.savefig(file, dpi=150)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--steps", type=int, default=500, help="steps of the optimizer")
    parser.add_argument("--seed", type=int, default=0, help="seed of the masks and the noise")
    parser.add_argument("--plot", default="phase_retrieval.png", help="where to save the picture")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps must be at least 1, not {args.steps}")

    mg.random.seed(args.seed)
    truth = specimen(128)
    masks = mg.exp(2j * mg.pi * mg.random.uniform(size=(8, *truth.shape)))
    measured = patterns(truth, masks) + mg.random.normal(scale=0.02, size=masks.shape)
    found = retrieve(measured, masks, args.steps)
    found = found * mg.sign((truth * found.conj()).sum())  # no pattern shows a phase that all pixels share

    print(f"Relative error: {mg.linalg.norm(found - truth) / mg.linalg.norm(truth):.3f}")
    try:
        plot(truth, measured, found, args.plot)
    except (OSError, ValueError) as cause:
        raise SystemExit(f"Cannot save the picture: {cause}") from None
    print(f"Saved the picture to {args.plot}")


if __name__ == "__main__":
    main()
