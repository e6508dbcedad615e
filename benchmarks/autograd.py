"""Time Jacobians and Hessians against PyTorch, and the growth of loops over rows: python -m benchmarks.autograd"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import minigrad as mg

from .report import table

VARIABLES, ROWS, ROUNDS = 100, 1000, 15


def medians(*calls: Callable[[], object]) -> list[float]:
    """Milliseconds for each call. They take turns, so that a slow spell of the machine hits all alike."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, own in zip(calls, times):
            start = time.perf_counter()
            call()
            own.append(1e3 * (time.perf_counter() - start))
    return [statistics.median(own) for own in times]


def network(lib: Any, w: Any, x: Any) -> Any:
    return lib.tanh(w @ lib.sin(w @ x)) * x


def energy(lib: Any, w: Any, x: Any) -> Any:
    return (network(lib, w, x) ** 2).sum()


def derivative_row(name: str, function: Callable[..., Any]) -> list[str]:
    rng = np.random.default_rng(0)
    w, x = (rng.normal(0, 0.1, shape).astype(np.float32) for shape in ((VARIABLES, VARIABLES), VARIABLES))
    ours = partial(getattr(mg, name)(partial(function, mg, mg.tensor(w))), mg.tensor(x))
    theirs = partial(
        getattr(torch.autograd.functional, name), partial(function, torch, torch.tensor(w)), torch.tensor(x)
    )
    np.testing.assert_allclose(ours().numpy(), theirs().numpy(), atol=1e-5)
    mine, peer = medians(ours, theirs)
    return [name, f"{mine:.2f}", f"{peer:.2f}", f"{peer / mine:.1f}x"]


def read_rows(x: mg.Tensor) -> mg.Tensor:
    return mg.stack([(row * row).sum() for row in x]).sum()


def write_rows(x: mg.Tensor) -> mg.Tensor:
    y = x.copy()
    for row in range(1, len(y)):
        y[row] = mg.tanh(y[row - 1] * x[row])
    return y.sum()


def growth_row(loop: Callable[[mg.Tensor], mg.Tensor]) -> list[str]:
    losses = [loop(mg.ones((rows, 256), requires_grad=True)) for rows in (ROWS, 10 * ROWS)]
    short, long = medians(*[partial(loss.backward, retain_graph=True) for loss in losses])
    return [loop.__name__.replace("_", " "), f"{short:.1f}", f"{long:.1f}", f"{long / short:.1f}x"]


if __name__ == "__main__":
    header = [f"{VARIABLES} variables (ms)", "minigrad", "torch", "Speed-up"]
    print(table([header, derivative_row("jacobian", network), derivative_row("hessian", energy)]), end="\n\n")
    header = ["Backward pass (ms)", f"{ROWS} rows", f"{10 * ROWS} rows", "Growth"]
    print(table([header, growth_row(read_rows), growth_row(write_rows)]))
