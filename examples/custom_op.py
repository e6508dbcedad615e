"""Write sparsemax as a custom op, let the checker find a mistake in its gradient, mend it, and train with it."""

import argparse

import numpy as np

import minigrad as mg


class Sparsemax(mg.Op):
    """Like softmax along the last axis, but low scores get exactly zero: the nearest point of the simplex."""

    def forward(self, scores):
        sums = np.cumsum(np.flip(np.sort(scores), -1), -1)
        counts = np.arange(1, scores.shape[-1] + 1, dtype=scores.dtype)
        threshold = np.max((sums - 1) / counts, -1, keepdims=True)
        return np.maximum(scores - threshold, 0)

    def backward(self, grad, out, scores):
        kept = (out > 0).astype(grad.dtype)
        return kept * (grad - np.sum(grad * kept, -1, keepdims=True) / np.sum(kept, -1, keepdims=True))


class FirstAttempt(Sparsemax):
    """It forgets that the threshold moves with the scores."""

    def backward(self, grad, out, scores):
        return (out > 0) * grad


def train(steps):
    """Find the 3 of 12 features that the targets are a mixture of. Gives the mixture."""
    features = mg.tensor(np.random.default_rng(0).normal(size=(256, 12)), mg.float32)
    targets = features[:, [1, 4, 9]] @ mg.tensor([0.5, 0.3, 0.2])
    scores = mg.zeros(12, requires_grad=True)
    optimizer = mg.optim.SGD([scores], lr=0.2)

    @mg.jit
    def step():
        optimizer.zero_grad()
        loss = mg.mean((features @ Sparsemax()(scores) - targets) ** 2)
        loss.backward()
        optimizer.step()
        return loss

    for number in range(steps):
        loss = step()
        if number % 10 == 0:
            print(f"step {number:3}: loss {loss:.2e}")
    return Sparsemax()(scores).numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40, help="training steps (default: %(default)s)")
    steps = parser.parse_args().steps

    scores = mg.tensor([[0.9, 0.5, -1.0, 0.3], [0.1, 0.3, 0.4, -0.6]])
    print(f"The first attempt:\n{mg.gradcheck(FirstAttempt(), scores, raises=False)}\n")
    print(f"Mended:\n{mg.testing.check_op(Sparsemax(), scores)}\n")
    print("Mixture:", *[f"{weight:.2f}" for weight in train(steps)])


if __name__ == "__main__":
    main()
