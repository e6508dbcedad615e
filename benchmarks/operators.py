"""The gradient of `sum(f(x) ** 2)` for topk, sort and cumsum, against PyTorch."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

from .report import VERDICT, Report, mean, milliseconds, ratio, table
from .runner import bursts, race

CONTENDERS = "mg.eager", "mg.jit", "torch"
MEAN_TARGETS = {"mg.jit": 5, "mg.eager": 1.3}


class Operator(NamedTuple):
    name: str
    shape: tuple[int, int]
    setting: int = -1  # k for topk, and otherwise the axis

    def __str__(self) -> str:
        size = "x".join(map(str, self.shape))
        return f"topk {self.setting} of {size}" if self.name == "topk" else f"{self.name} {size}, axis {self.setting}"

    def loss(self, lib: Any, x: Any) -> Any:
        stable = {"stable": True} if (lib.__name__, self.name) == ("torch", "sort") else {}  # ours always is
        setting = {"k" if self.name == "topk" else "dim" if lib.__name__ == "torch" else "axis": self.setting}
        result = getattr(lib, self.name)(x, **setting, **stable)
        return ((result if self.name == "cumsum" else result.values) ** 2).sum()


GROUPS = {
    "round sizes": [
        Operator("topk", (256, 10_000), 10),
        Operator("topk", (64, 10_000), 1000),
        Operator("topk", (65_536, 16), 2),
        Operator("sort", (1024, 1024), 1),
        Operator("sort", (1, 1_000_000), 1),
        Operator("cumsum", (2048, 2048), 0),
        Operator("cumsum", (2048, 2048), 1),
    ],
    "odd sizes": [
        Operator("topk", (251, 9973), 7),
        Operator("sort", (1001, 1021), 1),
        Operator("cumsum", (2047, 2051), 0),
    ],
}


def _gradient(operator: Operator, contender: str) -> tuple[Callable[[Any], Any], Callable[[np.ndarray], Any]]:
    """The function, and that which makes its input from an array."""
    if contender == "torch":
        import torch

        return lambda x: torch.autograd.grad(operator.loss(torch, x), x)[0], partial(torch.tensor, requires_grad=True)
    import minigrad as mg

    gradient = mg.grad(lambda x: operator.loss(mg, x))
    return mg.jit(gradient, strict=True) if contender == "mg.jit" else gradient, mg.tensor


def _gradients(operator: Operator, contender: str, burst: float) -> Iterator[Any]:
    gradient, convert = _gradient(operator, contender)
    inputs = cycle(list(map(convert, np.random.default_rng(0).standard_normal((2, *operator.shape), np.float32))))
    gradient(next(inputs))
    yield gradient(next(inputs)).numpy()  # at values that a trace has not seen
    yield from bursts(lambda: gradient(next(inputs)), burst)


def section(report: Report, options: Namespace) -> Iterator[str]:
    rows = [["Gradient of `sum(f(x) ** 2)` (ms)", *CONTENDERS, "Eager over torch", "mg.jit over torch", *VERDICT]]
    means = [["Geometric mean", "Over torch", *VERDICT]]
    for group, operators in GROUPS.items():
        speed_ups = {ours: [] for ours in MEAN_TARGETS}
        for operator in operators:
            chosen = [each for each in CONTENDERS if each in options.contenders]
            contenders = {each: partial(_gradients, operator, each, options.burst) for each in chosen}
            times = report.note_failures(str(operator), race(str(operator), contenders, options.rounds))
            for ours, own in speed_ups.items():
                own.append(ratio(times.get("torch"), times.get(ours)))
            eager, jitted = speed_ups["mg.eager"][-1], speed_ups["mg.jit"][-1]
            cells = [milliseconds(times.get(each)) for each in CONTENDERS]
            rows.append([str(operator), *cells, f"{eager:.2f}x" if eager else "-", *report.judge(jitted, 1)])
            report.plot("A gradient: mg.jit over PyTorch", str(operator), jitted, 1)
        for ours, own in speed_ups.items():
            means.append([f"{ours}, {group}", *report.judge(mean(own), MEAN_TARGETS[ours])])
    yield table(rows)
    yield table(means)
