"""Train a small network to read scikit-learn's handwritten digits, with a compiled training step."""

import argparse

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn

BATCH_SIZE = 64


def load_data():
    """The 8x8 images as rows of pixels from 0 to 1, and their labels; a quarter is held out."""
    pixels, labels = load_digits(return_X_y=True)
    parts = train_test_split((pixels / 16).astype(np.float32), labels, test_size=0.25, stratify=labels, random_state=0)
    return map(mg.tensor, parts)


def train(model, images, labels, epochs):
    """Fit the model, and return the mean loss of each epoch."""
    optimizer = mg.optim.Adam(model.parameters(), lr=3e-3)

    @mg.jit
    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y, label_smoothing=0.1)
        loss.backward()
        optimizer.step()
        return loss

    history = []
    for _ in (progress := trange(epochs, desc="Training", unit="epoch")):
        order = mg.random.permutation(len(images))
        batches = [order[end - BATCH_SIZE : end] for end in range(BATCH_SIZE, len(order) + 1, BATCH_SIZE)]
        history.append(np.mean([step(images[rows], labels[rows]).item() for rows in batches]))
        progress.set_postfix(loss=f"{history[-1]:.4f}", refresh=False)
    return history


def plot(history, accuracy, path):
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(range(1, len(history) + 1), history, color="tab:blue", linewidth=2)
    axes.set(title=f"Digits: {accuracy:.1%} held-out accuracy", xlabel="Epoch", ylabel="Training loss (cross-entropy)")
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=150)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--epochs", type=int, default=60, help="passes over the training images")
    parser.add_argument("--seed", type=int, default=0, help="seed of the first weights and the shuffling")
    parser.add_argument("--plot", default="digits-loss.png", help="where to save the loss curve")
    args = parser.parse_args()

    mg.random.seed(args.seed)
    train_images, test_images, train_labels, test_labels = load_data()
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
    history = train(model, train_images, train_labels, args.epochs)

    with mg.no_grad():
        accuracy = (model(test_images).argmax(axis=1) == test_labels).mean().item()
    print(f"Held-out accuracy: {accuracy:.1%} on {len(test_images)} images")
    plot(history, accuracy, args.plot)
    print(f"Saved the loss curve to {args.plot}")


if __name__ == "__main__":
    main()
